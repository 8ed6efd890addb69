"""A class for each pixel: semantic segmentation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import (
    Answer,
    Drawing,
    Limits,
    Marks,
    Tally,
    numbers,
    scale_to_photo,
)
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Labelled, mean_iou
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import ClassId, Truth
from calibprep.system.arrays import Array

_IGNORED = 255  # in a label
_MOST_CLASSES = 1000
# A region comes and goes with any noise if it is under this share of the mask and so many pixels.
_LEAST_SHARE, _LEAST_PIXELS = 0.002, 130


@dataclass
class Mask(Answer):
    classes: Array  # H x W over the input, with 0 for the background
    input_size: Size | None = None
    logits: Array | None = None  # H x W x C, where the model gives scores

    noun = "masks"
    legend = "Each class has a colour of its own."
    class_phrase = "{name} ({share} overlap)"

    def __post_init__(self) -> None:
        # Without scores, each changed pixel counts in full.
        self.limits = Limits(sound=0.1 if self.logits is None else 0.05, broken=0.3)

    def tally(self, other: "Mask", size: Size | None) -> Tally:
        wanted, found = self.classes, other._shaped_like(self)
        is_changed = wanted != found
        lost, gained = wanted[is_changed], found[is_changed]
        costs = self._costs(is_changed, lost, gained)
        areas, tally = _areas(wanted), Tally()
        for kind in areas.keys() | _areas(gained).keys():
            area, is_lost, is_gained = areas.get(kind, 0), lost == kind, gained == kind
            missed, added = int(is_lost.sum()), int(is_gained.sum())
            union = area + added
            # By its side and not its area, so that the road does not hide the people on it.
            weight = math.sqrt(union / wanted.size)
            harm = float(costs[is_lost | is_gained].sum()) / union
            drift = (missed + added) / union
            tally.add(Tally(area - missed, missed, added, weight, weight * harm, weight * drift))
            if area >= min(_LEAST_SHARE * wanted.size, _LEAST_PIXELS):
                tally.by_class[kind] = (1 - drift, 1)
        return tally

    def _costs(self, is_changed: Array, lost: Array, gained: Array) -> Array:
        """A changed pixel costs as much as the float model thought its own class the likelier."""
        if self.logits is None:
            return np.ones(len(lost))
        logits, pixels = self.logits[is_changed], np.arange(len(lost))
        costs: Array = 1 - np.exp(logits[pixels, gained] - logits[pixels, lost])
        return costs

    def lean(self) -> "Mask":
        return Mask(self.classes)

    def _shaped_like(self, other: "Mask") -> Array:
        is_alike = self.classes.shape == other.classes.shape
        return self.classes if is_alike else np.zeros_like(other.classes)

    def headline(self, total: Tally, samples: str) -> str:
        iou = percent(self.agreement(total))
        return f"INT8's masks overlap float's by {iou} (IoU) in {samples}."

    def change(self, other: "Mask", tally: Tally, names: ClassNames) -> str:
        return f"overlaps float's mask by {percent(self.agreement(tally))}"

    def drawing(self, other: "Mask", names: ClassNames, is_float: bool) -> Drawing:
        return Drawing(regions=self.classes, difference=self.classes != other._shaped_like(self))

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        """The details are rows of a class, a label, and the pixels that have both."""
        if not (origin.placement and origin.size and self.input_size and self.classes.size):
            return None
        if (labels := truth.mask(str(origin.labelled_as))) is None:
            return None
        factors, offsets = scale_to_photo(origin)

        def cells(axis: int, count: int) -> Array:
            """For each row or column of the label, the mask's own. It is -1 outside the input."""
            assert origin.size and self.input_size
            own_count = self.classes.shape[1 - axis]
            in_photo = (np.arange(count) + 0.5) * origin.size[axis] / count
            shares = (in_photo - offsets[axis]) / factors[axis] / self.input_size[axis]
            return np.where((shares >= 0) & (shares < 1), shares * own_count, -1).astype(int)

        columns, rows = cells(0, labels.shape[1]), cells(1, labels.shape[0])
        labels = labels[rows >= 0][:, columns >= 0]
        found = self.classes[rows[rows >= 0]][:, columns[columns >= 0]]
        counts = []
        for label in np.unique(labels[labels != _IGNORED]).tolist():
            kinds, pixels = np.unique(found[labels == label], return_counts=True)
            counts.append(np.column_stack([kinds, np.full(len(kinds), label), pixels]))
        commonest = [each[each[:, 2].argmax()].tolist() for each in counts]
        votes = [(kind, label) for kind, label, _ in commonest]
        return Marks(votes, np.concatenate([np.zeros((0, 3), int), *counts]))

    def label_names(self, truth: Truth) -> Mapping[ClassId, str]:
        return {index: str(index) for index in range(_MOST_CLASSES)}

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled | None:
        return mean_iou(reference, candidate, classes)


def _areas(classes: Array) -> dict[int, int]:
    kinds, counts = np.unique(classes[classes != 0], return_counts=True)
    return dict(zip(kinds.tolist(), counts.tolist(), strict=True))


def parsed(value: Any, size: Size | None) -> Mask:
    expected = "H x W class indices"
    classes = numbers("mask", value, expected, axes=2)
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(f"returned a mask of fractions, expected {expected}, such as `map > 0.5`")
    return Mask(classes.astype(np.int32), size)
