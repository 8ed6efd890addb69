"""What the numbers of a YOLO label are: a box, perhaps with more behind it, or a polygon."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from calibprep.problems import Problem, warning
from calibprep.sources.source import bounds_of_polygon
from calibprep.system.arrays import Array

_LINES_READ = 4000
_LINES_JUDGED = 200
_VISIBLE = 2  # as COCO has it


class LineForm(NamedTuple):
    """What follows the box in a data set's long lines."""

    point_size: int  # how many numbers a pose has for each point: 2, 3, or 0 without poses
    has_tracks: bool = False

    def polygon(self, numbers: list[float]) -> list[float] | None:
        """A confidence, a track's id or a pose may follow a box. Anything longer is a polygon."""
        if len(numbers) >= 6 and (self.has_tracks or _is_track_id(numbers[-1])):
            numbers = numbers[:-1]
        if len(numbers) < 6 or self.point_size or _lacks_points(numbers):
            return None
        return numbers[: len(numbers) // 2 * 2]  # without a confidence

    def bounds(self, numbers: list[float]) -> tuple[float, float, float, float]:
        if polygon := self.polygon(numbers):
            return bounds_of_polygon(polygon)
        x, y, width, height = numbers[:4]
        return x - width / 2, y - height / 2, width, height

    def keypoints(self, numbers: list[float]) -> list[float] | None:
        """Three numbers for each point. A point at 0, 0 or a negative one is not labelled."""
        if not self.point_size:
            return None
        flat: list[float] = []
        for x, y, *rest in _points(numbers, self.point_size).tolist():
            is_missing = min(x, y) < 0 or x == y == 0
            visibility = max(rest[0], 0) if rest else 0 if is_missing else _VISIBLE
            flat += [x, y, visibility]
        return flat or None


def form_of(lines: Iterable[list[float]]) -> tuple[LineForm, list[Problem]]:
    """Judges by a data set's first lines, each without its class."""
    first = list(islice(lines, _LINES_READ))
    has_poses, notes = _are_poses(first)
    return LineForm(_point_size(first) if has_poses else 0, _end_in_track_ids(first)), notes


def _point_size(poses: list[list[float]]) -> int:
    judged = [pose for pose in poses if len(pose) > 6 and not _lacks_points(pose)][:_LINES_JUDGED]
    if judged and all(map(_has_visibility_flags, judged)):
        return 3
    return max((2, 3), key=lambda size: sum(map(_points_in_box(size), judged)))


def _points(numbers: list[float], point_size: int) -> Array:
    """A row for each whole point behind the box."""
    rest = numbers[4:]
    return np.reshape(rest[: len(rest) // point_size * point_size], (-1, point_size))


def _lacks_points(numbers: list[float]) -> bool:
    """Whether a line has missing points, as no polygon has. They are 0 or -1, perhaps scaled."""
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
    long = [numbers for numbers in lines if len(numbers) >= 6]
    whole = [numbers for numbers in long if not _lacks_points(numbers)]
    if len(whole) < len(long) and len(set(map(len, whole))) == 1:
        return True, []
    judged = [numbers for numbers in whole if len(numbers) > 6][:_LINES_JUDGED]
    if len(set(map(len, judged))) != 1:  # every pose has as many points
        return False, []
    if all(map(_has_visibility_flags, judged)):
        return True, []
    is_rotated_box = len(judged[0]) in (8, 9)
    if is_rotated_box or not any(_mostly(_points_in_box(size), judged) for size in (2, 3)):
        return False, []
    message = "the long lines of the label files were read as boxes with poses, not as polygons"
    hint = "If they are poses, state `kpt_shape` in a data.yaml to remove this warning."
    return True, [warning("labels-guessed", "", message, hint)]


def _has_visibility_flags(numbers: list[float]) -> bool:
    return (len(numbers) - 4) % 3 < 2 and set(numbers[6::3]) <= {0, 1, 2}


def _mostly(holds: Callable[[list[float]], bool], lines: list[list[float]]) -> bool:
    return sum(map(holds, lines)) >= 0.8 * len(lines)


def _points_in_box(point_size: int) -> Callable[[list[float]], bool]:
    """A test of whether a line is a box inside the image, with points spread over that box."""

    def holds(numbers: list[float]) -> bool:
        centre, size = np.array(numbers[:2]), np.array(numbers[2:4])
        points = _points(numbers, point_size)[:, :2]
        points = points[points.any(axis=1)]  # an unseen point is at 0, 0
        if not len(points) or (np.abs(centre - 0.5) + size / 2 > 0.52).any():
            return False
        is_inside = (np.abs(points - centre) <= 0.6 * size).all(axis=1)
        return bool(is_inside.mean() >= 0.8 and (np.ptp(points, axis=0) >= 0.3 * size).any())

    return holds
