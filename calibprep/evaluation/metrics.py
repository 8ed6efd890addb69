"""Scores of two models on the same labelled samples, and how sure their difference is."""

import builtins
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.boxes import iou
from calibprep.system.arrays import Array

_NEAR_NOTHING = 5.0  # points
_Z_95 = 1.96
_RESAMPLES = 200
_RESAMPLES_AT_ONCE = 20  # which bounds the memory
_RECALLS = np.linspace(0, 1, 101)
_LEAST_IOU = 0.5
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
    object_photos, photos = (np.repeat(range(len(a)), [len(r) for r in a]) for a in (truth, found))
    is_right, is_ignored = np.hstack([_matches(*pair) for pair in zip(truth, found, strict=True)])
    is_single = objects[:, 4] == 0
    for kind in np.unique(objects[is_single, 5]):
        own = np.flatnonzero(detections[:, 5] == kind)
        own = own[np.argsort(-detections[own, 4], kind="stable")]
        matched = np.flatnonzero((is_right[own] | is_ignored[own]).any(axis=1))
        yield _Ranking(
            photos[own[: matched.max(initial=-1) + 1]],
            matched,
            is_right[own[matched]].T,
            is_ignored[own[matched]].T,
            object_photos[is_single & (objects[:, 5] == kind)],
        )


def _best_of_each_class(rows: Array) -> Array:
    rows = rows[np.lexsort((-rows[:, 4], rows[:, 5]))]
    ranks = np.arange(len(rows)) - np.searchsorted(rows[:, 5], rows[:, 5])
    best: Array = rows[ranks < _MOST_OF_A_CLASS]
    return best


def _matches(objects: Array, found: Array) -> Array:
    """Whether each detection is right, and whether it is ignored: 2 x detections x thresholds."""
    matches = np.zeros((2, len(found), _THRESHOLDS), bool)
    # Only what is near an object can match it, and pycocotools is slow to find that out.
    rows, places = np.nonzero(found[:, 5:] == objects[:, 5])
    is_near = (iou(found[rows], objects[places]) > _LEAST_IOU - 0.01) | (objects[places, 4] > 0)
    rows, places = rows[is_near], places[is_near]
    for result in _evaluated(objects, np.unique(places), found, np.unique(rows)):
        is_matched, is_ignored = result["dtMatches"].T > 0, result["dtIgnore"].T.astype(bool)
        matches[:, np.array(result["dtIds"], int) - 1] = is_matched & ~is_ignored, is_ignored
    return matches


def _evaluated(objects: Array, places: Array, found: Array, rows: Array) -> list[dict[str, Any]]:
    """COCOeval's matches for some of one photo's objects and detections. Its ids start at 1."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def as_coco(boxes: Array, chosen: Array, fifth: str) -> Any:
        coco = COCO()
        coco.dataset["annotations"] = [
            {"id": place + 1, "image_id": 1, "category_id": int(kind), "area": 1, fifth: value}
            | {"bbox": [left, top, right - left, bottom - top]}
            for place, (left, top, right, bottom, value, kind) in zip(
                chosen.tolist(), boxes[chosen].tolist(), strict=True
            )
        ]
        coco.createIndex()
        return coco

    if not len(rows):
        return []
    with redirect_stdout(io.StringIO()):
        truth, detections = as_coco(objects, places, "iscrowd"), as_coco(found, rows, "score")
        evaluation = COCOeval(truth, detections, "bbox")
        settings = evaluation.params
        settings.imgIds, settings.catIds = [1], sorted({int(kind) for kind in found[rows, 5]})
        settings.areaRng, settings.maxDets = [[0, math.inf]], [_MOST_OF_A_CLASS]
        evaluation.evaluate()
    return list(filter(None, evaluation.evalImgs))
