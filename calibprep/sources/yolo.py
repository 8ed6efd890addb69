"""A YOLO data.yaml, or Darknet's .data file. A `download` key is never acted on."""

import configparser
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import some
from calibprep.sources import layout
from calibprep.sources.combined import combine
from calibprep.sources.folder import check_allowed
from calibprep.sources.kinds import passed_over
from calibprep.sources.layout import choose_split, split_kind
from calibprep.sources.lists import open_list, without_dots
from calibprep.sources.locating import composed, path_endings, path_parts
from calibprep.sources.roots import YAML_NAMES
from calibprep.sources.source import Narrowing, Source
from calibprep.sources.tree import Tree, images_in, text_in
from calibprep.sources.yolo_labels import Labels
from calibprep.system.files import MIB
from calibprep.system.text import split_lines
from calibprep.system.yaml_text import parse_yaml

MAX_BYTES = 1 * MIB

_NOTHING: tuple[object, ...] = ("", "null", "~", [], {})
_LABELS_SOUGHT = 200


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
        raise DataError("bad-yaml", path, "names no split", hint)
    stated_root = config.get("path", "")
    stated_root = "" if stated_root in _NOTHING else _path_text(stated_root, path)
    finder = _Finder(tree, path, stated_root, narrowing.images)
    places, notes = _choose(finder, splits, narrowing.split)
    names = _darknet_names(finder, config) if is_darknet else _class_names(config)
    parts = [
        (place.name, _open_split(finder, place, names, narrowing, "kpt_shape" in config))
        for place in places
    ]
    source = combine(parts)
    if not source.names:
        message = f"holds no images, though {path.name} names it"
        raise DataError("no-images", places[0], message, "Choose another --split.")
    source.warnings[:0] = notes
    return source


class _Finder:
    """Finds the paths that a file states, wherever its author meant them to start."""

    def __init__(self, tree: Tree, file: Path, stated_root: str, given_root: Any) -> None:
        self.tree, self.file, self._stated_root = tree, file, stated_root
        here = Path(os.path.abspath(file)).parent
        self._plain_root = Path(os.path.abspath(given_root)) if given_root else here / stated_root
        self.bases = [self._plain_root] if given_root else self._likely_bases(here)

    def find(self, entry: str) -> Path | None:
        return next(filter(self._exists, self._candidates(entry)), None)

    def as_stated(self, entry: str) -> Path:
        return self._plain(self._plain_root / entry)

    def remark(self, entry: str, place: Path) -> list[Problem]:
        if place == self.as_stated(entry):
            return []
        stated = os.path.join(self._stated_root, entry).replace(os.sep, "/")
        folder = os.path.dirname(os.path.abspath(self.file))
        used = os.path.relpath(place, folder).replace(os.sep, "/")
        message = f"names {stated!r}; seen from that file's folder, {used!r} is used for it"
        hint = "If those are other images, give the data set's folder with --images."
        return [warning("path-replaced", self.file.name, message, hint)]

    def _likely_bases(self, here: Path) -> list[Path]:
        # YOLOv5, v6 and v7 keep the file in data/, and start its paths from the repository.
        scripts = ("train.py", "tools/train.py")
        is_in_repository = any(self.tree.is_file(here.parent / script) for script in scripts)
        starts = [here.parent, here] if is_in_repository else [here, here.parent]
        bases = [start / self._stated_root for start in starts]
        bases += [start / "datasets" / self._stated_root for start in starts]
        return [*bases, here] if self._is_data_sets_folder(here) else bases

    def _is_data_sets_folder(self, here: Path) -> bool:
        """A repository's data/ folder has images too, but those are its demo pictures."""
        if self.file.name in YAML_NAMES or [here.name] == path_parts(self._stated_root)[-1:]:
            return True
        return here.name != "data" or self.tree.is_folder(here / "labels")

    def _candidates(self, entry: str) -> Iterator[Path]:
        # Roboflow writes ../train/images for train/images; others write another machine's path.
        parts = path_parts(entry)
        is_telling = bool(parts) and ("." in parts[-1] or split_kind(parts[-1]) is not None)
        endings = ["/".join(parts), *path_endings(parts, shortest=1 if is_telling else 2)]
        inside = Path(os.path.abspath(self.file)).parent
        yield self._plain(self.bases[0] / entry)
        if entry.startswith("../") and self.file.name in YAML_NAMES and inside in self.bases:
            yield inside / endings[0]
        for spelling in [entry, *filter(None, endings)]:
            yield from (self._plain(base / spelling) for base in self.bases)

    def _plain(self, path: Path) -> Path:
        return Path(without_dots(path) if self.tree.is_local else os.path.abspath(path))

    def _exists(self, path: Path) -> bool:
        return self.tree.is_folder(path) or self.tree.is_file(path)


def _choose(
    finder: _Finder, splits: dict[str, list[str]], wanted: str | None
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
    notes += [note for entry, place in places.items() for note in finder.remark(entry, place)]
    return list(places.values()), notes


def _fits_better(one: str, other: str, place: Path) -> bool:
    """Whether a place has all of one entry's folders, and lacks some of the other's."""

    def fits(entry: str) -> bool:
        parts = tuple(path_parts(entry))
        return place.parts[len(place.parts) - len(parts) :] == parts

    return fits(one) and not fits(other)


def _open_split(
    finder: _Finder, place: Path, names: dict[str, str], narrowing: Narrowing, has_poses: bool
) -> Source:
    tree = finder.tree
    if tree.is_folder(place):
        listing, root = tree.listing(place), place
        source, masks = layout.without_mask_folders(images_in(tree, place, listing))
        source = source.noting(
            *layout.masks_ignored(masks), *passed_over(listing.files, "video", "unread")
        )
    else:
        source, root = open_list(tree, place, [place.parent, *finder.bases], narrowing.wants_truth)
    labels = Labels(tree, root)
    if narrowing.wants_truth and not source.truth:
        source = labels.with_truth(source, names, has_poses)
    if narrowing.wants_truth and not source.truth:
        source = layout.with_folder_truth(source, source.names, list(names.values()))
    if not narrowing.needs_boxes and not labels.exist_for(source.names[:_LABELS_SOUGHT]):
        by_folder = layout.with_folder_classes(source)
        is_named = not names or not set(by_folder.classes).isdisjoint(names.values())
        if by_folder.classes and is_named:
            return by_folder
    if narrowing.needs_classes and not names:
        names = labels.numbered_classes(source.names)
    return labels.added_to(source, names, narrowing.needs_boxes, has_poses)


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


def _darknet_names(finder: _Finder, config: dict[str, Any]) -> dict[str, str]:
    """Without its names file, classes go by their numbers."""
    names = []
    file = finder.find(config.get("names", "").replace("\\", "/"))
    if file and finder.tree.is_file(file):
        names = list(filter(None, map(str.strip, split_lines(text_in(finder.tree, file, MIB)))))
    return _class_names({"names": names, "nc": config.get("classes")})
