"""Scores of two models on the same labelled samples, and how sure their difference is."""

import builtins
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.boxes import iou, share_inside
from calibprep.system.arrays import Array

_NEAR_NOTHING = 5.0  # points
_Z_95 = 1.96
_RESAMPLES = 100
_RESAMPLES_AT_ONCE, _PHOTOS_AT_ONCE = 34, 200  # which bound the memory
_RECALLS = np.linspace(0, 1, 101)
_NEAR_IOU = 0.49  # just under the least that can match
_THRESHOLDS = 10  # of IoU, from 0.5 to 0.95
_MOST_OF_A_CLASS = 100  # in one photo, by COCO's rule


@dataclass(frozen=True)
class Labelled:
    """The two models' scores, in points from 0 to 100.

    Attributes:
        metric: "mAP" (COCO's, over IoU 0.5 to 0.95), "top-1" or "exact text".
        loss: `float` less `int8`.
        interval: The least and the most loss, with 95% confidence.
        samples: How many of the samples have labels.
    """

    metric: str
    float: builtins.float
    int8: builtins.float
    loss: builtins.float
    interval: tuple[builtins.float, builtins.float]
    samples: int

    @property
    def is_meaningful(self) -> bool:
        """Whether the float model scores enough to have something to lose."""
        return self.float >= _NEAR_NOTHING


def _labelled(metric: str, scores: Sequence[float], error: float, samples: int) -> Labelled:
    """From the two scores and the standard error of their difference, all as shares."""
    reference, candidate = (100 * float(score) for score in scores)
    loss, margin = reference - candidate, 100 * _Z_95 * error
    interval = max(loss - margin, -100.0), min(loss + margin, 100.0)
    return Labelled(metric, reference, candidate, loss, interval, samples)


def share_right(metric: str, reference: Sequence[bool], candidate: Sequence[bool]) -> Labelled:
    """Half a sample is added to each of the four outcomes (Agresti and Min), as a few samples
    without any change do not prove that there is none."""
    changes = np.subtract(reference, candidate, dtype=int)
    lost, gained, count = (changes > 0).sum() + 0.5, (changes < 0).sum() + 0.5, len(changes) + 2
    error = math.sqrt(lost + gained - (lost - gained) ** 2 / count) / count
    scores = [sum(rights) / len(changes) for rights in (reference, candidate)]
    return _labelled(metric, scores, error, len(changes))


def mean_average_precision(
    truth: Sequence[Array], reference: Sequence[Array], candidate: Sequence[Array]
) -> Labelled:
    """Each has an array for every photo, of corners, then a score or a crowd flag, then a class.

    The interval comes from resampling the photos, in the same way for both models.
    """
    photos = len(truth)
    draws = np.random.default_rng(0).multinomial(photos, np.full(photos, 1 / photos), _RESAMPLES)
    weights = np.vstack([np.ones(photos), draws]).astype(np.float32)
    scores = np.stack([_weighted_map(truth, found, weights) for found in (reference, candidate)])
    losses = scores[0, 1:] - scores[1, 1:]
    return _labelled("mAP", scores[:, 0].tolist(), float(losses.std(ddof=1)), photos)


class _Ranking(NamedTuple):
    """One class's detections in all photos, best first, down to the last that is matched."""

    photos: Array
    matched: Array  # the places in the ranking of those that match at some threshold of IoU
    is_right: Array  # thresholds by `matched`
    is_ignored: Array  # the same, for those that lie in a crowd
    photos_of_objects: Array


def _weighted_map(truth: Sequence[Array], found: Sequence[Array], weights: Array) -> Array:
    """For each row of `weights`, which says how often each photo counts."""
    sums, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for ranking in _rankings(truth, found):
        objects = weights[:, ranking.photos_of_objects].sum(axis=1, dtype=np.float64)
        classes += objects > 0
        for start in range(0, len(weights), _RESAMPLES_AT_ONCE):
            rows = slice(start, start + _RESAMPLES_AT_ONCE)
            sums[rows] += _average_precision(ranking, weights[rows], objects[rows])
    means: Array = sums / classes.clip(min=1)
    return means


def _average_precision(ranking: _Ranking, weights: Array, objects: Array) -> Array:
    """As COCOeval accumulates it. Its own loops are too slow to repeat for every resample."""
    counted = weights[:, ranking.photos]
    own = counted[:, None, ranking.matched]
    right = (own * ranking.is_right).cumsum(axis=2)
    ignored = (own * ranking.is_ignored).cumsum(axis=2)
    precisions = right / (counted.cumsum(axis=1)[:, None, ranking.matched] - ignored).clip(min=1)
    best_from_here = np.maximum.accumulate(precisions[..., ::-1], axis=2)[..., ::-1]
    recalls_reached = np.searchsorted(_RECALLS, right / objects.clip(min=1)[:, None, None], "right")
    steps = np.diff(recalls_reached, axis=2, prepend=0)
    result: Array = (steps * best_from_here).sum(axis=(1, 2)) / (len(_RECALLS) * _THRESHOLDS)
    return result


def _rankings(truth: Sequence[Array], found: Sequence[Array]) -> Iterator[_Ranking]:
    found = [_best_of_each_class(rows) for rows in found]
    objects, detections = np.concatenate(truth), np.concatenate(found)
    object_photos, photos = _photo_of_each_row(truth), _photo_of_each_row(found)
    parts = (slice(at, at + _PHOTOS_AT_ONCE) for at in range(0, len(truth), _PHOTOS_AT_ONCE))
    is_right, is_ignored = np.hstack([_matches(truth[part], found[part]) for part in parts])
    is_single, can_count = objects[:, 4] == 0, ~is_ignored.all(axis=1)
    for kind in np.unique(objects[is_single, 5]):
        own = np.flatnonzero((detections[:, 5] == kind) & can_count)
        own = own[np.argsort(-detections[own, 4], kind="stable")]
        matched = np.flatnonzero((is_right[own] | is_ignored[own]).any(axis=1))
        yield _Ranking(
            photos[own[: matched.max(initial=-1) + 1]],
            matched,
            is_right[own[matched]].T,
            is_ignored[own[matched]].T,
            object_photos[is_single & (objects[:, 5] == kind)],
        )


def _photo_of_each_row(tables: Sequence[Array]) -> Array:
    return np.repeat(range(len(tables)), [len(rows) for rows in tables])


def _best_of_each_class(rows: Array) -> Array:
    rows = rows[np.lexsort((-rows[:, 4], rows[:, 5]))]
    ranks = np.arange(len(rows)) - np.searchsorted(rows[:, 5], rows[:, 5])
    best: Array = rows[ranks < _MOST_OF_A_CLASS]
    return best


def _matches(truth: Sequence[Array], found: Sequence[Array]) -> Array:
    """Whether each detection is right, and whether it is ignored: 2 x detections x thresholds."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # COCOeval tries every class in every photo. So each class of each photo that can have a match
    # becomes an image of its own, with only the detections that are near an object.
    images: dict[tuple[int, float], int] = {}
    objects: list[dict[str, Any]] = []
    detections, first_id = [], 1
    for photo, (wanted, rows) in enumerate(zip(truth, found, strict=True)):
        near = _near_an_object(rows, wanted)
        for place, (*corners, score, kind) in zip(near.tolist(), rows[near].tolist(), strict=True):
            image = images.setdefault((photo, kind), len(images))
            detections.append(_annotation(first_id + place, image, corners) | {"score": score})
        for *corners, is_crowd, kind in wanted.tolist():
            if (photo, kind) in images:
                entry = _annotation(len(objects) + 1, images[photo, kind], corners)
                objects.append(entry | {"iscrowd": is_crowd})
        first_id += len(rows)

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {"annotations": annotations, "categories": [{"id": 1}]}
        coco.dataset["images"] = [{"id": image} for image in images.values()]
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(objects), indexed(detections), "bbox")
        evaluation.params.areaRng = [[0, math.inf]]
        evaluation.evaluate()
    matches = np.zeros((2, first_id - 1, _THRESHOLDS), bool)
    for result in evaluation.evalImgs:
        is_matched, is_ignored = result["dtMatches"].T > 0, result["dtIgnore"].T
        matches[:, np.array(result["dtIds"]) - 1] = is_matched & ~is_ignored, is_ignored
    return matches


def _near_an_object(rows: Array, objects: Array) -> Array:
    places, others = np.nonzero(rows[:, 5:] == objects[:, 5])
    boxes, others = rows[places], objects[others]
    # In a crowd, what counts is how much of the detection lies inside.
    overlaps = np.where(others[:, 4] > 0, share_inside(boxes, others), iou(boxes, others))
    return np.unique(places[overlaps > _NEAR_IOU])


def _annotation(id: int, image: int, corners: list[float]) -> dict[str, Any]:
    left, top, right, bottom = corners
    box = [left, top, right - left, bottom - top]
    return {"id": id, "image_id": image, "category_id": 1, "bbox": box, "area": 1}
