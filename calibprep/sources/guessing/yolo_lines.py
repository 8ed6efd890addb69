"""What the numbers of a YOLO label are: a box, perhaps with more behind it, or a polygon."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from calibprep.problems import Problem, warning

_LINES_READ = 4000
_LINES_JUDGED = 200


class LineForm(NamedTuple):
    """What follows the box in a data set's long lines."""

    has_poses: bool
    has_tracks: bool = False

    def bounds(self, numbers: list[float]) -> tuple[float, float, float, float]:
        """A confidence, a track's id or a pose may follow a box. Anything longer is a polygon."""
        if len(numbers) >= 6 and (self.has_tracks or _is_track_id(numbers[-1])):
            numbers = numbers[:-1]
        if len(numbers) < 6 or self.has_poses or _lacks_points(numbers):
            x, y, width, height = numbers[:4]
            return x - width / 2, y - height / 2, width, height
        points = numbers[: len(numbers) // 2 * 2]  # without a confidence
        xs, ys = points[0::2], points[1::2]
        return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def form_of(lines: Iterable[list[float]]) -> tuple[LineForm, list[Problem]]:
    """By a data set's first lines, each without its class."""
    first = list(islice(lines, _LINES_READ))
    has_poses, notes = _are_poses(first)
    return LineForm(has_poses, _end_in_track_ids(first)), notes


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
    hint = "A data.yaml with `kpt_shape` settles it."
    return True, [warning("labels-guessed", "", message, hint)]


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
