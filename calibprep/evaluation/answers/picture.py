"""A picture that a model has enlarged or restored. It is judged against float's alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Drawing, Limits, Tally, numbers
from calibprep.evaluation.class_order import ClassNames
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_VISIBLE = 8 / 255  # a difference that the eye notices
_DRIFT_PER_ERROR = 10  # which puts 40 dB at a drift of 0.1, like that of other sound answers


@dataclass
class PictureAnswer(Answer):
    pixels: Array  # H x W x C, from 0 to 1

    noun = "pictures"
    legend = "Full orange is a difference of 16 levels in 255, or more."
    agreement_means = "of the values lie within 8 levels of float's"
    limits = Limits(sound=10**-4.0, broken=10**-3.4)  # mean squared errors, of 40 and 34 dB

    def _errors(self, other: "PictureAnswer") -> Array:
        if self.pixels.shape != other.pixels.shape:
            return np.ones_like(self.pixels)
        errors: Array = np.abs(self.pixels - other.pixels)
        return errors

    def tally(self, other: "PictureAnswer", size: Size | None) -> Tally:
        if not self.pixels.size or self.pixels.min() == self.pixels.max():
            return Tally()  # such as values of 0 to 255, all cut off at 1
        errors = self._errors(other)
        kept, squared = float((errors < _VISIBLE).mean()), float(np.square(errors).mean())
        drift = _DRIFT_PER_ERROR * math.sqrt(squared)
        return Tally(kept, 1 - kept, weight=1, harm=squared, drift=drift)

    def headline(self, total: Tally, samples: str) -> str:
        if not total.harm:
            return f"INT8's pictures are the same as float's in {samples}."
        return f"INT8's pictures have a PSNR of {_psnr(total):.1f} dB against float's in {samples}."

    def change(self, other: "PictureAnswer", tally: Tally, names: ClassNames) -> str:
        return f"has a PSNR of {_psnr(tally):.1f} dB against float"

    def drawing(self, other: "PictureAnswer", names: ClassNames, is_float: bool) -> Drawing:
        if not self.pixels.size:
            return Drawing()
        channels = [0, 1, 2] if self.pixels.shape[2] >= 3 else [0, 0, 0]
        difference = self._errors(other).max(axis=2) / (2 * _VISIBLE)
        return Drawing(picture=self.pixels[..., channels], difference=difference)


def _psnr(tally: Tally) -> float:
    return 10 * math.log10(tally.weight / tally.harm)


def parsed(value: Any, size: Size | None) -> PictureAnswer:
    expected = "H x W x C, from 0 to 1"
    pixels = numbers("picture", value, expected)
    pixels = numbers("picture", pixels[..., None] if pixels.ndim == 2 else pixels, expected, axes=3)
    if pixels.shape[2] > 4:
        raise ValueError(f"returned a picture with {pixels.shape[2]} channels, expected {expected}")
    if pixels.dtype == np.uint8:
        pixels = pixels / 255
    return PictureAnswer(pixels.astype(np.float32).clip(0, 1))
