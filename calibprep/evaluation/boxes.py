"""Arithmetic on boxes, which are rows that begin with left, top, right and bottom."""

import numpy as np

from calibprep.system.arrays import Array

MOST_BOXES = 300
_MOST_CANDIDATES = 3000
_LARGEST = 1e6


def corners_of(centred: Array) -> Array:
    """From the centre's x and y, the width and the height."""
    centres, halves = centred[:, :2], centred[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def as_rows(corners: Array, scores: Array, classes: Array) -> Array:
    rows = np.column_stack([corners, scores, classes]).astype(np.float32)
    return np.fmax(np.fmin(rows, _LARGEST), -_LARGEST)  # a broken model gives anything


def iou(first: Array, second: Array) -> Array:
    """Intersection over union, along the last axis. The other axes broadcast."""
    shared = _shared_area(first, second)
    result: Array = shared / np.maximum(_area(first) + _area(second) - shared, 1e-12)
    return result


def share_inside(boxes: Array, others: Array) -> Array:
    result: Array = _shared_area(boxes, others) / np.maximum(_area(boxes), 1e-12)
    return result


def _shared_area(first: Array, second: Array) -> Array:
    left, top = (np.maximum(first[..., side], second[..., side]) for side in (0, 1))
    right, bottom = (np.minimum(first[..., side], second[..., side]) for side in (2, 3))
    area: Array = np.maximum(right - left, 0) * np.maximum(bottom - top, 0)
    return area


def _area(boxes: Array) -> Array:
    area: Array = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return area


def scores_over(scores: Array, least: float) -> tuple[Array, Array, Array]:
    """Of a table of candidates by classes: the rows, classes and scores of the best cells."""
    rows = np.flatnonzero(scores.max(axis=1) > least)
    likely = scores[rows]
    cells = np.flatnonzero(likely > least)
    found = likely.ravel()[cells]
    if len(found) > _MOST_CANDIDATES:
        best = np.argpartition(-found, _MOST_CANDIDATES)[:_MOST_CANDIDATES]
        cells, found = cells[best], found[best]
    places, classes = np.divmod(cells, scores.shape[1])
    return rows[places], classes, found


def best_first(rows: Array, most: int = MOST_BOXES) -> Array:
    return rows[np.argsort(-rows[:, 4], kind="stable")[:most]]


def suppressed(rows: Array, most_iou: float) -> Array:
    """Greedy non-maximum suppression within each class. The best box comes first."""
    rows = best_first(rows, _MOST_CANDIDATES)
    stronger, weaker = _overlapping_pairs(rows, most_iou)
    # A box stays unless one that stays covers it. Each round settles one more link of a chain.
    stays = np.ones(len(rows), bool)
    while True:
        next_stays = np.ones(len(rows), bool)
        next_stays[weaker[stays[stronger]]] = False
        if (next_stays == stays).all():
            return rows[stays][:MOST_BOXES]
        stays = next_stays


def _overlapping_pairs(rows: Array, most_iou: float) -> tuple[Array, Array]:
    """The lower and the higher row number of each pair of one class that overlaps too much.

    Such a pair's left edges are less than (1 - IoU) of a width apart. So, with the classes laid
    side by side and the boxes sorted from the left, only close neighbours need to be tried.
    """
    lefts, rights = (rows[:, side].astype(np.float64) for side in (0, 2))
    spacing = 2 * max(np.abs(lefts).max(initial=1), np.abs(rights).max(initial=1)) + 1
    starts = lefts + spacing * rows[:, 5].astype(np.float64)
    order = np.argsort(starts)
    reaches = starts + (1 - most_iou) * (rights - lefts)
    places = np.arange(len(rows))
    counts = (np.searchsorted(starts[order], reaches[order]) - places - 1).clip(min=0)
    first = np.repeat(places, counts)
    steps = np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)
    first, second = order[first], order[first + steps + 1]
    corners = rows[:, :4].copy()
    overlaps = iou(corners.take(first, axis=0), corners.take(second, axis=0))
    too_close = np.flatnonzero(overlaps > most_iou)
    first, second = first[too_close], second[too_close]
    return np.minimum(first, second), np.maximum(first, second)
