"""A mask for each box."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from calibprep.evaluation.answers.answer import (
    Answer,
    Drawing,
    Limits,
    Marks,
    Tally,
    numbers,
    scale_to_photo,
    wrong_shape,
)
from calibprep.evaluation.answers.boxes import Boxes, objects_in
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Detections, Labelled, mean_average_precision
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import AnnotatedObject, ClassId, Truth
from calibprep.system.arrays import Array

_NEAR_IOU = 0.1  # of two boxes. Below it, their masks cannot be the same object.


@dataclass
class InstanceMasks(Answer):
    """A mask is made only when it is needed, as most of a photo's 300 boxes are faint."""

    boxes: Boxes
    plane: Callable[[int], Array]  # a box's map over the input, which is positive on the object
    size: Size  # of the input
    is_cut_to_box: bool

    noun = "masks"
    limits = Limits(sound=0.07, broken=0.2)
    legend = "Each mask has the colour of its class."
    class_phrase = "{name} ({share} mask overlap)"

    def tally(self, other: "InstanceMasks", size: Size | None) -> Tally:
        """Objects that only one model sees are counted with the boxes."""
        total = Tally()
        for ours, theirs, weight in self.boxes.pairs(other.boxes):
            wanted, found = self._mask(ours), other._mask(theirs)
            if wanted.shape != found.shape:
                found = np.zeros_like(wanted)
            if not (union := np.count_nonzero(wanted | found)):
                continue
            iou = float(np.count_nonzero(wanted & found) / union)
            harm, kind = weight * (1 - iou), int(self.boxes.rows[ours, 5])
            tally = Tally(weight * iou, harm, weight=weight, harm=harm, drift=harm)
            tally.by_class[kind] = (iou, 1)
            total.add(tally)
        return total

    def _edges(self, row: int) -> Array:
        """The part of the input in which the mask may lie."""
        return self.boxes.rows[row, :4] if self.is_cut_to_box else np.array([0, 0, *self.size])

    def _mask(self, row: int) -> Array:
        plane = self.plane(row)
        cells_per_pixel = np.divide(plane.shape[::-1], self.size)
        edges = (self._edges(row).reshape(2, 2) * cells_per_pixel).round().clip(min=0)
        left, top, right, bottom = edges.astype(int).ravel()
        mask = np.zeros(plane.shape, bool)
        mask[top:bottom, left:right] = plane[top:bottom, left:right] > 0
        return mask

    def headline(self, total: Tally, samples: str) -> str:
        iou = percent(self.agreement(total))
        return f"On the objects that both find, INT8's masks overlap float's by {iou} (IoU)."

    def change(self, other: "InstanceMasks", tally: Tally, names: ClassNames) -> str:
        return f"overlaps float's masks by {percent(self.agreement(tally))}"

    def drawing(self, other: "InstanceMasks", names: ClassNames, is_float: bool) -> Drawing:
        ours, theirs = self._painted(other), other._painted(self)
        return Drawing(regions=ours, difference=ours != theirs)

    def _painted(self, other: "InstanceMasks") -> Array:
        regions = np.zeros(self.size[::-1], int)
        for row in reversed(self.boxes.shown(other.boxes)):
            is_object = self._enlarged(row, self.size, np.ones(2), np.zeros(2))
            regions[is_object > 0] = self.boxes.rows[row, 5] + 1
        return regions

    def _enlarged(self, row: int, size: Size, factors: Array, offsets: Array) -> Array:
        """The mask on a canvas of this size, to which the factors and offsets take the input."""
        canvas = np.zeros(size[::-1], np.uint8, order="F")  # the order that pycocotools wants
        edges = self._edges(row).reshape(2, 2).clip(0, self.size) * factors + offsets
        pixels = np.ceil(edges - 0.5).clip(0, size).astype(int)
        left, top, right, bottom = pixels.ravel().tolist()
        if right > left and bottom > top:
            plane = Image.fromarray(self.plane(row).astype(np.float32))
            cells = ((pixels - offsets) / factors / self.size).clip(0, 1) * plane.size
            part = plane.resize(
                (right - left, bottom - top), Image.Resampling.BILINEAR, tuple(cells.ravel())
            )
            canvas[top:bottom, left:right] = np.asarray(part) > 0
        return canvas

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        from pycocotools import mask as run_lengths

        objects, of_boxes = objects_in(truth, origin), self.boxes.marks(truth, origin)
        if objects is None or of_boxes is None or not all(each.outline for each in objects):
            return None
        assert origin.size
        rows, is_crowd = self.boxes.rows, [each.is_crowd for each in objects]
        near = np.flatnonzero(
            (self.boxes.overlaps(objects, origin) > _NEAR_IOU).any(axis=1)
        ).tolist()
        overlaps = np.zeros((len(rows), len(objects)))
        if near:
            masks = (self._enlarged(row, origin.size, *scale_to_photo(origin)) for row in near)
            found = [run_lengths.encode(mask) for mask in masks]
            wanted = [_run_lengths(each, origin.size) for each in objects]
            overlaps[near] = run_lengths.iou(found, wanted, is_crowd)
        return Marks(of_boxes.votes, Detections.of(rows, objects, overlaps))

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled | None:
        return mean_average_precision("mask mAP", reference, candidate, classes)


def _run_lengths(labelled: AnnotatedObject, size: Size) -> Any:
    from pycocotools import mask as run_lengths

    outline, (width, height) = labelled.outline, size
    if isinstance(outline, list):
        return run_lengths.merge(run_lengths.frPyObjects(outline, height, width))
    is_compressed = not isinstance(outline["counts"], list)
    return outline if is_compressed else run_lengths.frPyObjects(outline, height, width)


def from_prototypes(
    boxes: Boxes, coefficients: Array, prototypes: Array, size: Size
) -> InstanceMasks:
    """YOLO's masks: each is a weighted sum of the prototypes, which are P x H x W."""
    flat = prototypes.reshape(len(prototypes), -1).astype(np.float32, copy=False)

    def plane(row: int) -> Array:
        return np.reshape(coefficients[row] @ flat, prototypes.shape[1:])

    return InstanceMasks(boxes, plane, size, is_cut_to_box=True)


def parsed(value: Any, boxes: Boxes, size: Size | None) -> InstanceMasks:
    expected = f"N x H x W, one for each of the {len(boxes.rows)} boxes"
    masks = numbers("masks", value, expected, axes=3)
    if len(masks) != len(boxes.rows):
        raise wrong_shape("masks", masks, expected)
    shape = masks.shape[1:]
    threshold = 0 if masks.min(initial=0) < 0 else 0.5  # logits, or else probabilities or flags
    packed = [np.packbits(mask > threshold) for mask in masks]

    def plane(row: int) -> Array:
        return np.unpackbits(packed[row], count=math.prod(shape)).reshape(shape) - np.float32(0.5)

    return InstanceMasks(boxes, plane, size or (shape[1] or 1, shape[0] or 1), is_cut_to_box=False)
