"""A depth or a disparity for each pixel. It is judged against float's alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Drawing, Limits, Tally, numbers
from calibprep.evaluation.class_order import ClassNames
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_CLOSE_RATIO = 1.25  # which defines delta1
_FLOOR = 0.02  # of the mean. The sky's disparity is about 0, and any ratio with it is noise.
_COLOURS = np.array([(0.05, 0.02, 0.25), (0.7, 0.2, 0.45), (1.0, 0.9, 0.5)])  # from low to high


@dataclass
class Depth(Answer):
    values: Array  # H x W

    noun = "depths"
    limits = Limits(sound=0.02, broken=0.12, most_unscored=0.1)
    unscored_phrase = "Its scale is {} off float's, on average."
    legend = "Both maps have float's colour scale, on which light is high. Full orange is 25% off."

    def _ratios(self, other: "Depth") -> tuple[Array, float]:
        """Each pixel's ratio of 1 or more, once both medians are equal, and that of the medians."""
        # Some models give logarithms or relative depths, which can be negative.
        lift = -2 * float(self.values.min(initial=0))
        floor = max(_FLOOR * float(np.abs(self.values).mean()), 1e-30)
        is_alike = self.values.shape == other.values.shape
        wanted = (self.values + lift).clip(min=floor)
        found = (other.values + lift).clip(min=floor) if is_alike else np.full_like(wanted, floor)
        scale = float(np.median(found) / np.median(wanted))
        ratios = found / scale / wanted
        return np.maximum(ratios, 1 / ratios), scale

    def tally(self, other: "Depth", size: Size | None) -> Tally:
        if not self.values.any():
            return Tally()
        ratios, scale = self._ratios(other)
        kept = float((ratios < _CLOSE_RATIO).mean())
        drift = float(np.log(ratios).clip(max=1).mean())
        off_scale = min(1, abs(math.log(scale)))
        return Tally(kept, 1 - kept, weight=1, harm=1 - kept, drift=drift, unscored=off_scale)

    def headline(self, total: Tally, samples: str) -> str:
        close = percent(self.agreement(total))
        return (
            f"INT8's depth is within 25% of float's (delta1) at {close} of the pixels in {samples}."
        )

    def change(self, other: "Depth", tally: Tally, names: ClassNames) -> str:
        return f"is over 25% off float's depth at {percent(tally.missed)} of the pixels"

    def drawing(self, other: "Depth", names: ClassNames, is_float: bool) -> Drawing:
        reference, candidate = (self, other) if is_float else (other, self)
        if not reference.values.size:
            return Drawing()
        low, high = np.percentile(reference.values, [1, 99])
        stops = np.linspace(low, high, len(_COLOURS))
        picture = np.dstack([np.interp(self.values, stops, channel) for channel in _COLOURS.T])
        ratios, _ = reference._ratios(candidate)
        return Drawing(picture=picture, difference=(ratios - 1) / (_CLOSE_RATIO - 1))


def parsed(value: Any, size: Size | None) -> Depth:
    return Depth(numbers("depth", value, "H x W", axes=2).astype(np.float32))
