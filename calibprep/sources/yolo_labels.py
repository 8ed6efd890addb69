"""YOLO label files: one for each image, with a line for each object."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibprep.problems import DataError, Problem, warning
from calibprep.sources.source import (
    AnnotatedObject,
    Box,
    ClassId,
    Source,
    Truth,
    class_number,
    numbered_up_to,
)
from calibprep.sources.tree import Tree, text_in
from calibprep.system.files import MIB
from calibprep.system.text import split_lines

_WHOLE_IMAGE = (1.0, 1.0)
_IMAGES = ("/images/", "/JPEGImages/")  # Ultralytics' folder, and Darknet's
_LINES_JUDGED = 200
_MOST_FRACTION = 4  # a box may reach outside the image, but a larger number is in pixels


class _Line(NamedTuple):
    id: str
    numbers: list[float]


class _Form(NamedTuple):
    """What follows the box in a data set's long lines."""

    has_poses: bool
    has_tracks: bool


class Labels:
    """The label files of the images below `root`."""

    def __init__(self, tree: Tree, root: Path) -> None:
        self._tree, self._root = tree, Path(os.path.abspath(root)).as_posix()

    def file_of(self, name: str) -> str | None:
        image = os.path.splitext(f"{self._root}/{name}")[0] + ".txt"
        folder, _, base = image.rpartition("/")
        places = ["/labels/".join(image.rsplit(each, 1)) for each in _IMAGES if each in image]
        places += [image, f"{folder}/labels/{base}"]
        places.append(f"{self._root}/labels{image.removeprefix(self._root)}")
        return next(filter(self._tree.is_file, places), None)

    def exist_for(self, names: Sequence[str]) -> bool:
        return any(map(self.file_of, names))

    def added_to(
        self, source: Source, class_names: dict[str, str], needs_boxes: bool, has_poses: bool
    ) -> Source:
        """The source with classes, and boxes if they are needed and there are label files."""

        def labels(name: str) -> set[str]:
            return {class_names.get(id, id) for id in self._ids(name)}

        source = replace(source, classes=list(class_names.values()), labels=labels)
        if not needs_boxes or not self.exist_for(source.names):
            return source
        form, notes = self._form(source.names, has_poses)

        @cache
        def boxes(name: str) -> list[Box]:
            return [_box(line, form, class_names) for line in self._lines(name)]

        return replace(source, boxes=boxes).noting(*notes)

    def with_truth(self, source: Source, class_names: dict[str, str], has_poses: bool) -> Source:
        """An image without a label file shows no object, as YOLO's own code has it."""
        try:
            classes = self._classes(source.names, class_names)
            if not classes:
                return source
            form, notes = self._form(source.names, has_poses)
        except DataError as cause:
            return source.without_truth(cause.problem)

        def objects(name: str) -> list[AnnotatedObject]:
            found = []
            for line in self._lines(name):
                if (id := class_number(line.id)) is None or id not in classes:
                    message = f"has the class {line.id!r}, expected one from 0 to {max(classes)}"
                    raise DataError("bad-label", self.file_of(name) or name, message, "Correct it.")
                found.append(AnnotatedObject(_box(line, form, class_names), id))
            return found

        unsaid = [note for note in notes if note not in source.warnings]
        return replace(source, truth=Truth("yolo", classes, objects=objects)).noting(*unsaid)

    def numbered_classes(self, names: Sequence[str]) -> dict[str, str]:
        """For labels that come without names."""
        ids = {id for name in names for id in self._ids(name) if id.isdecimal()}
        return {id: id for id in sorted(ids, key=lambda id: (len(id), id))}

    def _classes(self, names: Sequence[str], class_names: dict[str, str]) -> dict[ClassId, str]:
        if not self.exist_for(names):
            return {}
        stated = class_names or self.numbered_classes(names)
        named = {number: stated[id] for id in stated if (number := class_number(id)) is not None}
        return numbered_up_to(named) | named

    def _form(self, names: Sequence[str], has_poses: bool) -> tuple[_Form, list[Problem]]:
        if has_poses:
            return _Form(has_poses=True, has_tracks=False), []
        every_line = (line.numbers for name in names for line in self._lines(name))
        first = list(islice(every_line, 20 * _LINES_JUDGED))
        has_poses, notes = _are_poses(first)
        return _Form(has_poses, _end_in_track_ids(first)), notes

    def _rows(self, name: str) -> Iterator[tuple[str, int, list[str]]]:
        if file := self.file_of(name):
            for number, line in enumerate(split_lines(text_in(self._tree, file, 64 * MIB)), 1):
                if (words := line.replace("\ufeff", " ").split()) and not words[0].startswith("#"):
                    yield file, number, words

    def _ids(self, name: str) -> set[str]:
        return {_class_id(words[0]) for _, _, words in self._rows(name)}

    def _lines(self, name: str) -> list[_Line]:
        lines = []
        for file, number, words in self._rows(name):
            numbers = []
            with suppress(ValueError):
                numbers = [float(word) for word in words[1:]]
            if hint := _fault_of(numbers):
                found = f"line {number} is {' '.join(words)[:80]!r}"
                raise DataError("bad-label", file, f"{found}, expected a YOLO label", hint)
            lines.append(_Line(_class_id(words[0]), numbers))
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


def _box(line: _Line, form: _Form, class_names: dict[str, str]) -> Box:
    """A confidence, a track's id or a pose may follow a box. Anything longer is a polygon."""
    numbers, label = line.numbers, class_names.get(line.id, line.id)
    if len(numbers) >= 6 and (form.has_tracks or _is_track_id(numbers[-1])):
        numbers = numbers[:-1]
    if len(numbers) < 6 or form.has_poses or _lacks_points(numbers):
        x, y, width, height = numbers[:4]
        return Box(x - width / 2, y - height / 2, width, height, label, _WHOLE_IMAGE)
    points = numbers[: len(numbers) // 2 * 2]  # without a confidence
    xs, ys = points[0::2], points[1::2]
    return Box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys), label, _WHOLE_IMAGE)


def _lacks_points(numbers: list[float]) -> bool:
    """No polygon is like this. A missing point is 0 or -1, which some divide by the width."""
    points = numbers[4:]
    return -1 in points or (len(points) >= 4 and max(points) <= 0)


def _is_track_id(number: float) -> bool:
    return number >= 2 and number.is_integer()


def _end_in_track_ids(lines: list[list[float]]) -> bool:
    """The id 1 could be a polygon's point on the image's edge, so the other lines decide."""
    long = [numbers for numbers in lines if len(numbers) >= 6]
    if not all(numbers[-1].is_integer() for numbers in long):
        return False
    return all(len(numbers) == 6 for numbers in long) or any(_is_track_id(n[-1]) for n in long)


def _are_poses(lines: list[list[float]]) -> tuple[bool, list[Problem]]:
    """Whether long lines are poses or polygons. Only a data.yaml's kpt_shape says for sure."""
    long = [numbers for numbers in lines if len(numbers) > 6]
    if len({len(numbers) for numbers in long[:_LINES_JUDGED]}) != 1:
        return False, []  # every pose has the same number of points
    if any(map(_lacks_points, long)) or all(map(_has_visibility_flags, long[:_LINES_JUDGED])):
        return True, []
    long = long[:_LINES_JUDGED]
    is_rotated_box = len(long[0]) in (8, 9)
    if is_rotated_box or not any(_mostly(_points_in_box(size), long) for size in (2, 3)):
        return False, []
    message = "the long lines of the label files were read as boxes with poses, not as polygons"
    return True, [
        warning("labels-guessed", "", message, "A data.yaml with `kpt_shape` settles it.")
    ]


def _has_visibility_flags(numbers: list[float]) -> bool:
    return (len(numbers) - 4) % 3 < 2 and set(numbers[6::3]) <= {0, 1, 2}


def _mostly(holds: Callable[[list[float]], bool], lines: list[list[float]]) -> bool:
    return sum(map(holds, lines)) >= 0.8 * len(lines)


def _points_in_box(numbers_a_point: int) -> Callable[[list[float]], bool]:
    """A test of whether a line is a box inside the image, with points spread over that box."""

    def holds(numbers: list[float]) -> bool:
        centre, size, rest = np.array(numbers[:2]), np.array(numbers[2:4]), numbers[4:]
        whole = len(rest) // numbers_a_point * numbers_a_point
        points = np.reshape(rest[:whole], (-1, numbers_a_point))[:, :2]
        points = points[points.any(axis=1)]  # an unseen point is at 0, 0
        if not len(points) or (np.abs(centre - 0.5) + size / 2 > 0.52).any():
            return False
        is_inside = (np.abs(points - centre) <= 0.6 * size).all(axis=1)
        return bool(is_inside.mean() >= 0.8 and (np.ptp(points, axis=0) >= 0.3 * size).any())

    return holds
