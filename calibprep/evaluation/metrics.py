"""Scores of two models on the same labelled samples, and how sure their difference is."""

import builtins
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.overlap import SAME_OBJECT_IOU
from calibprep.sources.source import AnnotatedObject, ClassId
from calibprep.system.arrays import Array

_Z_95 = 1.96
_RESAMPLES = 100
_RESAMPLES_AT_ONCE, _PHOTOS_AT_ONCE = 34, 200  # which bound the memory
_RECALLS = np.linspace(0, 1, 101)
_THRESHOLDS = 10  # of overlap, from 0.5 to 0.95
_MOST_OF_A_CLASS = 100  # in one photo, by COCO's rule


@dataclass(frozen=True)
class Labelled:
    """The two models' scores.

    Attributes:
        metric: "mAP", "mask mAP" or "keypoint AP" (COCO's, over overlaps from 0.5 to 0.95),
            "mIoU", "top-1", "exact text", or the name of your own function.
        loss: `float` less `int8`.
        interval: The least and the most loss, with 95% confidence.
        samples: How many of the samples have labels.
        in_points: Whether the scores run from 0 to 100. Your own function keeps its units.
    """

    metric: str
    float: builtins.float
    int8: builtins.float
    loss: builtins.float
    interval: tuple[builtins.float, builtins.float]
    samples: int
    in_points: bool = True


def _labelled(metric: str, scores: Sequence[float], error: float, samples: int) -> Labelled:
    """Takes the two scores and the standard error of their difference, all as shares."""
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


def mean_score(metric: str, reference: Sequence[float], candidate: Sequence[float]) -> Labelled:
    losses, count = np.subtract(reference, candidate), len(reference)
    loss = float(losses.mean())
    spread = float(losses.std(ddof=1)) if count > 1 else abs(loss)
    margin = _Z_95 * spread / math.sqrt(count)
    means = float(np.mean(reference)), float(np.mean(candidate))
    return Labelled(metric, *means, loss, (loss - margin, loss + margin), count, in_points=False)


def _resampled(photos: int) -> Array:
    """How often each photo counts: once in the first row, and by chance in the others."""
    draws = np.random.default_rng(0).multinomial(photos, np.full(photos, 1 / photos), _RESAMPLES)
    return np.vstack([np.ones(photos), draws]).astype(np.float32)


def _bootstrapped(metric: str, reference: Array, candidate: Array, photos: int) -> Labelled:
    """Takes each model's score for each row of `_resampled`."""
    error = float((reference[1:] - candidate[1:]).std(ddof=1))
    return _labelled(metric, [reference[0], candidate[0]], error, photos)


def mean_iou(
    reference: Sequence[Array], candidate: Sequence[Array], classes: Mapping[int, ClassId]
) -> Labelled | None:
    """Each photo has rows of a class, a label and their pixels. The mean is over the labels."""
    labels = np.unique(np.concatenate(reference)[:, 1])
    if len(labels) < 2:
        return None
    weights = _resampled(len(reference))

    def pixels(rows: Array) -> Array:
        """For each label: those that are right, those that have it, and those that get it."""
        is_given = np.array([classes.get(kind, -1) for kind in rows[:, 0]]) == labels[:, None]
        is_labelled = rows[:, 1] == labels[:, None]
        counts: Array = np.stack([is_given & is_labelled, is_labelled, is_given]) @ rows[:, 2]
        return counts

    def scores(photos: Sequence[Array]) -> Array:
        right, labelled, given = weights @ np.stack(list(map(pixels, photos)), axis=1)
        ious = right / (labelled + given - right).clip(min=1)
        means: Array = ious.sum(axis=1) / (labelled > 0).sum(axis=1).clip(min=1)
        return means

    return _bootstrapped("mIoU", scores(reference), scores(candidate), len(reference))


class Detections(NamedTuple):
    """What one model finds in one photo, the best first, beside the photo's labelled objects."""

    scores: Array
    classes: Array
    labels: list[ClassId]  # of the objects
    is_crowd: Array
    is_ignored: Array  # an object that need not be found, and is no mistake to find
    near: Array  # the detections that overlap some object enough to match it
    overlaps: Array  # of those, with each object

    @classmethod
    def of(
        cls,
        rows: Array,
        objects: Sequence[AnnotatedObject],
        overlaps: Array,
        is_ignored: Sequence[bool] | bool = False,
        most_of_a_class: int = _MOST_OF_A_CLASS,
    ) -> "Detections":
        by_class = np.lexsort((-rows[:, 4], rows[:, 5]))
        kinds = rows[by_class, 5]
        kept = by_class[np.arange(len(rows)) - np.searchsorted(kinds, kinds) < most_of_a_class]
        kept = kept[np.argsort(-rows[kept, 4], kind="stable")]
        near = np.flatnonzero((overlaps[kept] >= SAME_OBJECT_IOU).any(axis=1))
        is_crowd = np.array([each.is_crowd for each in objects], bool)
        return cls(
            rows[kept, 4],
            rows[kept, 5].astype(np.int32),
            [each.class_id for each in objects],
            is_crowd,
            is_crowd | np.array(is_ignored, bool),
            near,
            overlaps[kept[near]],
        )


def mean_average_precision(
    metric: str,
    reference: Sequence[Detections],
    candidate: Sequence[Detections],
    classes: Mapping[int, ClassId],
) -> Labelled | None:
    """COCO's, for any kind of overlap. Objects of a class that the model lacks are left out."""
    weights = _resampled(len(reference))
    scores = []
    for photos in (reference, candidate):
        sums, counts = np.zeros(len(weights)), np.zeros(len(weights))
        for ranking in _rankings(photos, classes):
            objects = weights[:, ranking.photos_of_objects].sum(axis=1, dtype=np.float64)
            counts += objects > 0
            for start in range(0, len(weights), _RESAMPLES_AT_ONCE):
                rows = slice(start, start + _RESAMPLES_AT_ONCE)
                sums[rows] += _average_precision(ranking, weights[rows], objects[rows])
        if not counts[0]:
            return None
        scores.append(sums / counts.clip(min=1))
    return _bootstrapped(metric, scores[0], scores[1], len(reference))


class _RankedDetections(NamedTuple):
    """One class's detections in all photos, best first, down to the last that is matched."""

    photos: Array
    matched: Array  # the places in the ranking of those that match at some threshold of IoU
    is_right: Array  # thresholds by `matched`
    is_ignored: Array  # the same, for those that lie in a crowd
    photos_of_objects: Array


def _average_precision(ranking: _RankedDetections, weights: Array, objects: Array) -> Array:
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


def _rankings(
    photos: Sequence[Detections], classes: Mapping[int, ClassId]
) -> Iterator[_RankedDetections]:
    photos_of_objects = defaultdict(list)
    for number, photo in enumerate(photos):
        for place in np.flatnonzero(~photo.is_ignored):
            photos_of_objects[photo.labels[place]].append(number)
    scores = np.concatenate([photo.scores for photo in photos])
    kinds = np.concatenate([photo.classes for photo in photos])
    owners = np.repeat(range(len(photos)), [len(photo.scores) for photo in photos])
    parts = (photos[at : at + _PHOTOS_AT_ONCE] for at in range(0, len(photos), _PHOTOS_AT_ONCE))
    is_right, is_ignored = np.hstack([_matches(part, classes) for part in parts])
    can_count = ~is_ignored.all(axis=1)
    for kind, label in classes.items():
        if label not in photos_of_objects:
            continue
        own = np.flatnonzero((kinds == kind) & can_count)
        own = own[np.argsort(-scores[own], kind="stable")]
        matched = np.flatnonzero((is_right[own] | is_ignored[own]).any(axis=1))
        yield _RankedDetections(
            owners[own[: matched.max(initial=-1) + 1]],
            matched,
            is_right[own[matched]].T,
            is_ignored[own[matched]].T,
            np.array(photos_of_objects[label]),
        )


def _matches(photos: Sequence[Detections], classes: Mapping[int, ClassId]) -> Array:
    """Whether each detection is right, and whether it is ignored: 2 x detections x thresholds.

    COCOeval does the matching. It would try every class in every photo, so each class of each
    photo that can have a match is given to it as an image of its own.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    overlaps: list[Array] = []  # for each such image
    objects: list[dict[str, Any]] = []
    detections, first_id = [], 1
    for photo in photos:
        for kind in np.unique(photo.classes[photo.near]).tolist():
            places = [at for at, label in enumerate(photo.labels) if label == classes.get(kind)]
            if not places:
                continue
            is_own = photo.classes[photo.near] == kind
            entry = {"image_id": len(overlaps), "category_id": 1, "area": 1}
            overlaps.append(photo.overlaps[is_own][:, places])
            for row in photo.near[is_own].tolist():
                detections.append(entry | {"id": first_id + row, "score": -row})
            for place in places:
                area = -1 if photo.is_ignored[place] else 1  # it ignores an area out of range
                facts = {"id": len(objects) + 1, "iscrowd": photo.is_crowd[place], "area": area}
                objects.append(entry | facts)
        first_id += len(photo.scores)

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {"annotations": annotations, "categories": [{"id": 1}]}
        coco.dataset["images"] = [{"id": image} for image in range(len(overlaps))]
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation: Any = COCOeval(indexed(objects), indexed(detections), "bbox")
        evaluation.params.areaRng = [[0, math.inf]]
        evaluation.computeIoU = lambda image, category: overlaps[image]
        evaluation.evaluate()
    matches = np.zeros((2, first_id - 1, _THRESHOLDS), bool)
    for result in evaluation.evalImgs:
        is_matched, is_ignored = result["dtMatches"].T > 0, result["dtIgnore"].T
        matches[:, np.array(result["dtIds"]) - 1] = is_matched & ~is_ignored, is_ignored
    return matches
