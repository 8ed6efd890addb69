"""A YOLO data.yaml, or Darknet's .data file, and label files. A `download` key is never used."""

import configparser
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import some
from calibprep.sources.datasets.lists import open_list
from calibprep.sources.guessing import layout
from calibprep.sources.guessing.layout import choose_split, split_kind
from calibprep.sources.guessing.masks import without_mask_folders
from calibprep.sources.guessing.paths import YamlFinder
from calibprep.sources.guessing.yolo_lines import LineForm, form_of
from calibprep.sources.source import (
    AnnotatedObject,
    Box,
    ClassId,
    Narrowing,
    Source,
    Truth,
    class_number,
    combine,
    composed,
    path_parts,
)
from calibprep.sources.storage.tree import Tree, check_allowed, images_in, passed_over, text_in
from calibprep.system.files import MIB
from calibprep.system.text import split_lines
from calibprep.system.yaml_text import parse_yaml

MAX_BYTES = 1 * MIB

_NOTHING: tuple[object, ...] = ("", "null", "~", [], {})
_LABELS_SOUGHT = 200
_WHOLE_IMAGE = (1.0, 1.0)
_IMAGES = ("/images/", "/JPEGImages/")  # Ultralytics' folder, and Darknet's
_MOST_FRACTION = 4  # a box may reach outside the image, but a larger number is in pixels


def open_yolo(tree: Tree, path: Path, narrowing: Narrowing) -> Source:
    is_darknet = path.suffix.lower() == ".data"
    text = text_in(tree, path, MAX_BYTES)
    config = _parse_darknet(text, path) if is_darknet else parse_yaml(text, path)
    splits = {
        key: _entries(value, path)
        for key, value in config.items()
        if (split_kind(key) or key == narrowing.split) and value not in _NOTHING
    }
    if not splits:
        hint = "A YOLO data.yaml gives a folder or a list for train, val or test."
        raise DataError("bad-yaml", path, "names no split of images", hint)
    stated_root = config.get("path", "")
    stated_root = "" if stated_root in _NOTHING else _path_text(stated_root, path)
    finder = YamlFinder(tree, path, stated_root, narrowing.images)
    places, notes = _choose(finder, splits, narrowing.split)
    names = _darknet_names(finder, config) if is_darknet else _class_names(config)
    form = _stated_form(config, path)
    parts = [(place.name, _open_split(finder, place, names, narrowing, form)) for place in places]
    source = combine(parts)
    if not source.names:
        message = f"holds no images, but {path.name} names it as a split"
        raise DataError("no-images", places[0], message, "Choose another --split.")
    source.warnings[:0] = notes
    return source


def _stated_form(config: dict[str, Any], path: Path) -> LineForm | None:
    if (shape := config.get("kpt_shape", "")) in _NOTHING:
        return None
    if not isinstance(shape, list) or shape[1:] not in (["2"], ["3"]):
        message = "has a kpt_shape that is not the number of points, and then 2 or 3"
        raise DataError("bad-yaml", path, message, "For COCO's people, write kpt_shape: [17, 3].")
    return LineForm(point_size=int(shape[1]))


def _choose(
    finder: YamlFinder, splits: dict[str, list[str]], wanted: str | None
) -> tuple[list[Path], list[Problem]]:
    """The places of the split to use. Unless one was asked for, an absent one gives way."""
    found = {entry: finder.find(entry) for entries in splits.values() for entry in entries}
    for entry, place in found.items():
        # Another split's images are no stand-in for a path that is missing.
        rivals = [other for other in found if found[other] == place]
        if place and any(_fits_better(other, entry, place) for other in rivals):
            found[entry] = None
    present = [split for split, entries in splits.items() if all(found[e] for e in entries)]
    chosen, notes = choose_split(splits, wanted)
    if chosen not in present:
        absent = next(entry for entry in splits[chosen] if not found[entry])
        check_allowed(finder.as_stated(absent))
        message = f"names {absent!r} for {chosen}, which was not found"
        if wanted or not present:
            hint = "Give the data set's folder with --images. Nothing is downloaded."
            if present:
                hint = f"Fetch it, or choose a --split that is there: {some(present)}."
            raise DataError("missing-file", finder.file, message, hint)
        chosen = choose_split(present, None)[0]
        message, hint = f"{message}; {chosen} is used", "Choose another with --split NAME."
        notes = [warning("split-chosen", finder.file.name, message, hint)]
    places = {entry: place for entry in splits[chosen] if (place := found[entry])}
    notes += [note for entry, place in places.items() for note in finder.remarks(entry, place)]
    return list(places.values()), notes


def _fits_better(one: str, other: str, place: Path) -> bool:
    """Whether a place has all of one entry's folders, and lacks some of the other's."""

    def fits(entry: str) -> bool:
        parts = tuple(path_parts(entry))
        return place.parts[len(place.parts) - len(parts) :] == parts

    return fits(one) and not fits(other)


def _open_split(
    finder: YamlFinder,
    place: Path,
    names: dict[str, str],
    narrowing: Narrowing,
    form: LineForm | None,
) -> Source:
    tree = finder.tree
    if tree.is_folder(place):
        listing, root = tree.listing(place), place
        source = without_mask_folders(images_in(tree, place, listing))
        source = source.noting(*passed_over(listing.files, "video", "unread"))
    else:
        source, root = open_list(tree, place, [place.parent, *finder.bases], narrowing.wants_truth)
    labels = LabelFiles(tree, root, form)
    if narrowing.wants_truth:
        source = labels.with_truth(source, names)
        source = layout.with_folder_truth(source, source.names, list(names.values()))
    if not narrowing.needs_boxes and not labels.exist_for(source.names[:_LABELS_SOUGHT]):
        by_folder = layout.with_folder_classes(source)
        is_named = not names or not set(by_folder.classes).isdisjoint(names.values())
        if by_folder.classes and is_named:
            return by_folder
    if narrowing.needs_classes and not names:
        names = labels.numbered_classes(source.names)
    return labels.added_to(source, names, narrowing.needs_boxes)


def _parse_darknet(text: str, path: Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    try:
        parser.read_string("\n".join(["[data]", *map(str.strip, split_lines(text))]))
    except configparser.Error as cause:
        message = "is not a Darknet .data file, expected lines such as `valid = valid.txt`"
        raise DataError("bad-yaml", path, message, "Give its list of images instead.") from cause
    return dict(parser["data"])


def _entries(value: Any, file: Path) -> list[str]:
    """A split is a path, a mapping that has one under `images`, or a list of these."""
    if isinstance(value, dict) and "images" in value:
        value = value["images"]
    listed = value if isinstance(value, list) else [value]
    return [_path_text(e.get("images", e) if isinstance(e, dict) else e, file) for e in listed]


def _path_text(value: Any, file: Path) -> str:
    if not isinstance(value, str):
        message = f"has a {'mapping' if isinstance(value, dict) else 'list'} where a path belongs"
        hint = "Give a split as a path, a list of paths, or a mapping with `images`."
        raise DataError("bad-yaml", file, message, hint)
    if any(character < " " for character in value):
        message = f"has the path {value!r}: in double quotes, a backslash starts an escape"
        raise DataError("bad-yaml", file, message, "Use single quotes or forward slashes.")
    return value.replace("\\", "/")


def _class_names(config: dict[str, Any]) -> dict[str, str]:
    names, count = config.get("names"), config.get("nc")
    if not names and isinstance(count, str) and count.isdecimal() and len(count) < 6:
        names = [str(number) for number in range(int(count))]
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = names.items() if isinstance(names, dict) else ()
    return {str(number): composed(name) for number, name in pairs if isinstance(name, str)}


def _darknet_names(finder: YamlFinder, config: dict[str, Any]) -> dict[str, str]:
    """Without its names file, classes go by their numbers."""
    names = []
    file = finder.find(config.get("names", "").replace("\\", "/"))
    if file and finder.tree.is_file(file):
        names = list(filter(None, map(str.strip, split_lines(text_in(finder.tree, file, MIB)))))
    return _class_names({"names": names, "nc": config.get("classes")})


class _LabelLine(NamedTuple):
    id: str
    numbers: list[float]


class LabelFiles:
    """The label files of the images below `root`. `form` is what a data.yaml says of them."""

    def __init__(self, tree: Tree, root: Path, form: LineForm | None = None) -> None:
        self._tree, self._root = tree, Path(os.path.abspath(root)).as_posix()
        self._stated_form = form

    def file_of(self, name: str) -> str | None:
        image = os.path.splitext(f"{self._root}/{name}")[0] + ".txt"
        folder, _, base = image.rpartition("/")
        places = ["/labels/".join(image.rsplit(each, 1)) for each in _IMAGES if each in image]
        places += [image, f"{folder}/labels/{base}"]
        places.append(f"{self._root}/labels{image.removeprefix(self._root)}")
        return next(filter(self._tree.is_file, places), None)

    def exist_for(self, names: Sequence[str]) -> bool:
        return any(map(self.file_of, names))

    def added_to(self, source: Source, class_names: dict[str, str], needs_boxes: bool) -> Source:
        """The source with classes, and boxes if they are needed and there are label files."""

        def labels(name: str) -> set[str]:
            return {class_names.get(id, id) for id in self._ids(name)}

        source = replace(source, classes=list(class_names.values()), labels=labels)
        if not needs_boxes or not self.exist_for(source.names):
            return source
        form, notes = self._form(source.names)

        @cache
        def boxes(name: str) -> list[Box]:
            return [_box(line, form, class_names) for line in self._lines(name)]

        return replace(source, boxes=boxes).noting(*notes)

    def with_truth(self, source: Source, class_names: dict[str, str]) -> Source:
        """An image without a label file shows no object, as YOLO's own code has it."""
        if source.truth:  # a list's own column
            return source
        try:
            classes = self._classes(source.names, class_names)
            if not classes:
                return source
            form, notes = self._form(source.names)
        except DataError as cause:
            return source.without_truth(cause.problem)

        def objects(name: str) -> list[AnnotatedObject]:
            found = []
            for line in self._lines(name):
                if (id := class_number(line.id)) is None or id not in classes:
                    message = f"has the class {line.id!r}, expected one from 0 to {max(classes)}"
                    hint = "Correct the label, or the names in the data.yaml."
                    raise DataError("bad-label", self.file_of(name) or name, message, hint)
                found.append(_object(line, form, class_names, id))
            return found

        unsaid = [note for note in notes if note not in source.warnings]
        return replace(source, truth=Truth("yolo", classes, objects=objects)).noting(*unsaid)

    def numbered_classes(self, names: Sequence[str]) -> dict[str, str]:
        """Names classes by their numbers, for labels that come without names."""
        ids = {id for name in names for id in self._ids(name) if id.isdecimal()}
        return {id: id for id in sorted(ids, key=lambda id: (len(id), id))}

    def _classes(self, names: Sequence[str], class_names: dict[str, str]) -> dict[ClassId, str]:
        if not self.exist_for(names):
            return {}
        stated = class_names or self.numbered_classes(names)
        named = {number: stated[id] for id in stated if (number := class_number(id)) is not None}
        # The unused numbers count too, so that each class keeps its place.
        return {id: named.get(id, str(id)) for id in range(max(named, default=-1) + 1)}

    def _form(self, names: Sequence[str]) -> tuple[LineForm, list[Problem]]:
        if self._stated_form:
            return self._stated_form, []
        return form_of(line.numbers for name in names for line in self._lines(name))

    def _rows(self, name: str) -> Iterator[tuple[str, int, list[str]]]:
        if file := self.file_of(name):
            for number, line in enumerate(split_lines(text_in(self._tree, file, 64 * MIB)), 1):
                if (words := line.replace("\ufeff", " ").split()) and not words[0].startswith("#"):
                    yield file, number, words

    def _ids(self, name: str) -> set[str]:
        return {_class_id(words[0]) for _, _, words in self._rows(name)}

    def _lines(self, name: str) -> list[_LabelLine]:
        lines = []
        for file, number, words in self._rows(name):
            numbers = []
            with suppress(ValueError):
                numbers = [float(word) for word in words[1:]]
            if hint := _fault_of(numbers):
                found = f"line {number} is {' '.join(words)[:80]!r}"
                raise DataError("bad-label", file, f"{found}, expected a YOLO label", hint)
            lines.append(_LabelLine(_class_id(words[0]), numbers))
        return lines


def _fault_of(numbers: list[float]) -> str | None:
    if len(numbers) < 4 or not math.isfinite(sum(numbers)):
        return "A line is `class x y width height`, with spaces and decimal points."
    if max(numbers[3], *numbers[2:-1]) > _MOST_FRACTION:  # the last may be a track's id
        return (
            "YOLO's numbers are fractions of the image. Convert labels in pixels, as KITTI's are."
        )
    return None


def _class_id(word: str) -> str:
    number = class_number(word)
    return word if number is None else str(number)


def _box(line: _LabelLine, form: LineForm, class_names: dict[str, str]) -> Box:
    return Box(*form.bounds(line.numbers), class_names.get(line.id, line.id), _WHOLE_IMAGE)


def _object(
    line: _LabelLine, form: LineForm, class_names: dict[str, str], id: int
) -> AnnotatedObject:
    box = _box(line, form, class_names)
    if not (polygon := form.polygon(line.numbers)):
        return AnnotatedObject(box, id, keypoints=form.keypoints(line.numbers))
    xs, ys = polygon[0::2], polygon[1::2]
    area = abs(sum(xs[at - 1] * ys[at] - xs[at] * ys[at - 1] for at in range(len(xs)))) / 2
    return AnnotatedObject(box, id, area=area, outline=[polygon])
