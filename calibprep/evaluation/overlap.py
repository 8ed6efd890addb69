"""Arithmetic on boxes.

A box is a row of left, top, right, bottom, score and class. A rotated box has a seventh number:
the angle in radians by which it is then turned about its centre, from the x axis towards y.
"""

import numpy as np

from calibprep.system.arrays import Array

MOST_BOXES = 300
SAME_OBJECT_IOU = 0.5
_MOST_CANDIDATES = 3000
_LARGEST = 1e6
_PAIRS_AT_ONCE = 100_000  # which bounds the memory


def corners_of(centred: Array) -> Array:
    """Left, top, right and bottom, from the centre's x and y, the width and the height."""
    centres, halves = centred[:, :2], centred[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def as_rows(*columns: Array) -> Array:
    rows = np.column_stack(columns).astype(np.float32)
    return np.fmax(np.fmin(rows, _LARGEST), -_LARGEST)  # a broken model gives anything


def is_rotated(rows: Array) -> bool:
    return bool(rows.shape[-1] > 6)


def outlines(rows: Array) -> Array:
    """N x 4 x 2: the four corners of each box, in turn."""
    corners = rows[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2).astype(np.float64)
    if not is_rotated(rows):
        return corners
    centres = corners.mean(axis=1, keepdims=True)
    cosines, sines = np.cos(rows[:, 6]), np.sin(rows[:, 6])
    turns = np.stack([cosines, sines, -sines, cosines], axis=1).reshape(-1, 2, 2)
    turned: Array = (corners - centres) @ turns + centres
    return turned


def upright_around(outlines: Array) -> Array:
    return np.hstack([outlines.min(axis=1), outlines.max(axis=1)])


def iou(first: Array, second: Array) -> Array:
    """Intersection over union of upright boxes, along the last axis. The other axes broadcast."""
    shared = _shared_area(first, second)
    result: Array = shared / np.maximum(area_of(first) + area_of(second) - shared, 1e-12)
    return result


def share_inside(boxes: Array, others: Array) -> Array:
    result: Array = _shared_area(boxes, others) / np.maximum(area_of(boxes), 1e-12)
    return result


def _shared_area(first: Array, second: Array) -> Array:
    left, top = (np.maximum(first[..., side], second[..., side]) for side in (0, 1))
    right, bottom = (np.minimum(first[..., side], second[..., side]) for side in (2, 3))
    area: Array = np.maximum(right - left, 0) * np.maximum(bottom - top, 0)
    return area


def area_of(boxes: Array) -> Array:
    area: Array = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return area


def outline_ious(first: Array, second: Array) -> Array:
    """The intersection over union of each convex outline of `first` with each of `second`."""
    ious = iou(upright_around(first)[:, None], upright_around(second))
    rows, columns = np.nonzero(ious)
    ious[rows, columns] = _paired_outline_iou(first[rows], second[columns])
    return ious


def _paired_outline_iou(first: Array, second: Array) -> Array:
    """The shared area is bounded by those parts of each outline that lie inside the other."""
    centres = first.mean(axis=1, keepdims=True)
    # One shrinks by a hair, so that an edge which both have is counted once.
    first, second = _wound_alike(first - centres) * (1 - 1e-7), _wound_alike(second - centres)
    shared = sum(
        (_edge_areas(one) * _edge_shares_inside(one, other)).sum(axis=1)
        for one, other in ((first, second), (second, first))
    )
    first_area, second_area = (_edge_areas(each).sum(axis=1) for each in (first, second))
    shared = np.clip(shared, 0, np.minimum(first_area, second_area))
    result: Array = shared / np.maximum(first_area + second_area - shared, 1e-12)
    return result


def _cross(first: Array, second: Array) -> Array:
    result: Array = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    return result


def _edge_areas(outlines: Array) -> Array:
    """The signed area between each edge and the origin. They sum to the outline's own."""
    return _cross(outlines, np.roll(outlines, -1, axis=1)) / 2


def _wound_alike(outlines: Array) -> Array:
    is_reversed = _edge_areas(outlines).sum(axis=1) < 0
    return np.where(is_reversed[:, None, None], outlines[:, ::-1], outlines)


def _edge_shares_inside(outlines: Array, others: Array) -> Array:
    """For each edge of an outline, the share of its length that lies inside the other outline."""
    walls = (np.roll(others, -1, axis=1) - others)[:, None]
    starts = _cross(walls, outlines[:, :, None] - others[:, None])  # negative outside that wall
    ends = np.roll(starts, -1, axis=1)
    crossings = starts / np.where(starts == ends, 1, starts - ends)
    entering = np.where(starts < 0, np.where(ends < 0, 1, crossings), 0).max(axis=2)
    leaving = np.where(ends < 0, np.where(starts < 0, 0, crossings), 1).min(axis=2)
    shares: Array = (leaving - entering).clip(min=0)
    return shares


def ious(first: Array, second: Array) -> Array:
    """The intersection over union of each box of `first` with each of `second`."""
    if is_rotated(first):
        return outline_ious(outlines(first), outlines(second))
    return iou(first[:, None], second)


def matched(wanted: Array, found: Array) -> tuple[list[int], list[int], Array]:
    """The rows of each that show the same objects, and their IoU. The surest choose first."""
    first, second, overlaps = [], [], []
    order, is_free = best_first(wanted, len(wanted)), np.ones(len(found), bool)
    step = max(1, _PAIRS_AT_ONCE // max(1, len(found)))
    for start in range(0, len(order), step):
        places = order[start : start + step]
        rows = wanted[places]
        table = ious(rows, found)
        is_same = (table >= SAME_OBJECT_IOU) & (rows[:, 5:6] == found[:, 5])
        likeness = is_same * table * np.minimum(rows[:, 4:5], found[:, 4])
        for at in np.flatnonzero(is_same.any(axis=1)).tolist():
            partner = int((likeness[at] * is_free).argmax())
            if is_free[partner] and is_same[at, partner]:
                is_free[partner] = False
                first.append(int(places[at]))
                second.append(partner)
                overlaps.append(table[at, partner])
    return first, second, np.array(overlaps)


def scores_over(scores: Array, least: float) -> tuple[Array, Array, Array]:
    """The rows, classes and scores of the best cells in a table of candidates by classes."""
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
    """The numbers of the rows with the highest scores."""
    return np.argsort(-rows[:, 4], kind="stable")[:most]


def unsuppressed(rows: Array, most_iou: float) -> Array:
    """The numbers of the rows that greedy NMS within each class keeps, the best first."""
    order = best_first(rows, _MOST_CANDIDATES)
    if is_rotated(rows):
        return _unsuppressed_rotated(rows, order, most_iou)
    stronger, weaker = _overlapping_pairs(rows[order], most_iou)
    # A box stays unless one that stays covers it. Each round settles one more link of a chain.
    stays = np.ones(len(order), bool)
    while True:
        next_stays = np.ones(len(order), bool)
        next_stays[weaker[stays[stronger]]] = False
        if (next_stays == stays).all():
            return order[stays][:MOST_BOXES]
        stays = next_stays


def _unsuppressed_rotated(rows: Array, order: Array, most_iou: float) -> Array:
    corners, kept = outlines(rows), list[int]()
    while len(order) and len(kept) < MOST_BOXES:
        best, order = order[0], order[1:]
        rivals = np.flatnonzero(rows[order, 5] == rows[best, 5])
        is_covered = outline_ious(corners[[best]], corners[order[rivals]])[0] > most_iou
        order = np.delete(order, rivals[is_covered])
        kept.append(best)
    return np.array(kept, int)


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
