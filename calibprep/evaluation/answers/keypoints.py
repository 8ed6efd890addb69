"""Points with their visibility for each box, such as the joints of each person."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from calibprep.evaluation import overlap
from calibprep.evaluation.answers.answer import (
    Answer,
    Drawing,
    Limits,
    Marks,
    Outline,
    Tally,
    numbers,
    wrong_shape,
)
from calibprep.evaluation.answers.boxes import Boxes, edges_of, objects_in
from calibprep.evaluation.answers.points import are_in_shares
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Detections, Labelled, mean_average_precision
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import AnnotatedObject, ClassId, Truth
from calibprep.system.arrays import Array

_VISIBLE = 0.5
_AREA_OF_A_BOX = 0.53  # the share that an object fills, as Ultralytics reckons it
_MOST_OF_A_CLASS = 20  # in one photo, by COCO's rule
# How far COCO's annotators differ on each of a body's 17 points, and the lines that join them.
_BODY_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
)
_BODY_CHAINS = [(3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)]


@dataclass
class Keypoints(Answer):
    boxes: Boxes
    points: Array  # N x K x 3: x and y in the input's pixels, and visibility from 0 to 1

    noun = "keypoints"
    limits = Limits(sound=0.025, broken=0.12, most_unscored=0.08, is_doubt_costly=True)
    legend = "The dots are the keypoints that a model calls visible."
    unscored_phrase = "It changes the visibility of {} of the keypoints."
    class_phrase = "keypoint {index} ({share} alike)"

    def tally(self, other: "Keypoints", size: Size | None) -> Tally:
        """Objects that only one model sees are counted with the boxes."""
        total = Tally()
        for ours, theirs, weight in self.boxes.pairs(other.boxes):
            wanted, found = self.points[ours], other.points[theirs]
            if wanted.shape != found.shape:
                found = np.zeros_like(wanted)
            area = _AREA_OF_A_BOX * float(overlap.area_of(self.boxes.rows[ours]))
            likeness = _likeness(found[:, :2] - wanted[:, :2], area)
            # As with boxes, points count by how sure float is of them, and no threshold decides.
            oks = float(np.average(likeness, weights=wanted[:, 2].clip(1e-6, 1)))
            flips = (wanted[:, 2] > _VISIBLE) != (found[:, 2] > _VISIBLE)
            harm = weight * (1 - oks)
            tally = Tally(weight * oks, harm, weight=weight, harm=harm, drift=harm)
            tally.unscored = weight * float(flips.mean())
            tally.float_level, tally.int8_level = (weight * p[:, 2].sum() for p in (wanted, found))
            visible = np.flatnonzero(wanted[:, 2] > _VISIBLE).tolist()
            tally.by_class = {point: (float(likeness[point]), 1) for point in visible}
            total.add(tally)
        return total

    def headline(self, total: Tally, samples: str) -> str:
        oks, same = percent(self.agreement(total)), percent(1 - total.unscored / total.weight)
        return (
            f"On the objects that both find, INT8's keypoints are {oks} like float's (OKS), "
            f"and {same} have the same visibility."
        )

    def change(self, other: "Keypoints", tally: Tally, names: ClassNames) -> str:
        return f"gives keypoints that are {percent(self.agreement(tally))} like float's"

    def drawing(self, other: "Keypoints", names: ClassNames, is_float: bool) -> Drawing:
        bones, dots = [], []
        for points in self.points[list(self.boxes.shown(other.boxes))]:
            is_visible = points[:, 2] > _VISIBLE
            dots += points[is_visible, :2].tolist()
            for chain in _BODY_CHAINS if len(points) == len(_BODY_SIGMAS) else ():
                ends = (list(pair) for pair in pairwise(chain))
                bones += [Outline(points[pair, :2]) for pair in ends if is_visible[pair].all()]
        return Drawing(outlines=bones, dots=dots)

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        objects, of_boxes = objects_in(truth, origin), self.boxes.marks(truth, origin)
        if objects is None or of_boxes is None:
            return None
        assert origin.placement
        found = (
            origin.placement.to_source(self.points[..., :2]) if self.points.size else self.points
        )
        overlaps, is_ignored = np.zeros((len(found), len(objects))), []
        for place, each in enumerate(objects):
            wanted = np.reshape(each.keypoints or (), (-1, 3))
            is_ignored.append(not wanted[:, 2].any())
            if len(found) and len(wanted) and len(wanted) != found.shape[1]:
                return None  # the labels have other points than the model
            if len(found):
                overlaps[:, place] = _oks(found, wanted, each)
        detections = Detections.of(self.boxes.rows, objects, overlaps, is_ignored, _MOST_OF_A_CLASS)
        return Marks(of_boxes.votes, detections)

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled | None:
        return mean_average_precision("keypoint AP", reference, candidate, classes)


def _likeness(offsets: Array, area: float) -> Array:
    """From 0 to 1 for each point, by how far it is off. The last axes are points, and x and y."""
    count = offsets.shape[-2]
    sigmas = _BODY_SIGMAS if count == len(_BODY_SIGMAS) else np.full(count, 1 / count)
    squares = np.square(offsets, dtype=np.float64).sum(axis=-1)
    likeness: Array = np.exp(-squares / (8 * sigmas**2 * max(area, 1e-9)))
    return likeness


def _oks(found: Array, wanted: Array, labelled: AnnotatedObject) -> Array:
    """COCO's object keypoint similarity, of each found object with this labelled one."""
    box = labelled.box
    area = labelled.area or _AREA_OF_A_BOX * box.width * box.height
    if (is_labelled := wanted[:, 2] > 0).any():
        likeness = _likeness(found - wanted[:, :2], area)[:, is_labelled]
    else:  # any points near an object without labelled ones are taken for its own
        low, high = edges_of([labelled]).reshape(2, 2)
        likeness = _likeness(found - found.clip(2 * low - high, 2 * high - low), area)
    similarities: Array = likeness.mean(axis=1)
    return similarities


def parsed(value: Any, boxes: Boxes, size: Size | None) -> Keypoints:
    expected = f"N x K x 3, with x, y and visibility, for each of the {len(boxes.rows)} boxes"
    points = numbers("keypoints", value, expected, axes=3).astype(np.float32)
    if len(points) != len(boxes.rows) or (len(points) and points.shape[2] != 3):
        raise wrong_shape("keypoints", points, expected)
    if size and len(points) and are_in_shares(points[..., :2]):
        points[..., :2] *= size
    return Keypoints(boxes, points)
