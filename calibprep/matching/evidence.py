"""A photo and the tensor that was made of it, and the scale, mean and std that connect them."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibprep.formats.axes import channels_of, layout_of, size_of
from calibprep.formats.picture_files import MAX_FILE_BYTES
from calibprep.problems import DataError, StrPath, UsageError
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import MAX_SIDE
from calibprep.recipes.geometry import Placement, place, visible_window
from calibprep.recipes.presets import PRESETS, Fields
from calibprep.recipes.recipe import Recipe, geometry_of, open_for, steps_of, values_of
from calibprep.recipes.values import (
    BLACK_AND_WHITE,
    DTYPES,
    Values,
    channels_last,
    in_channel_order,
)
from calibprep.sets.inventory import DataFile
from calibprep.system.arrays import Array
from calibprep.system.files import naming, read_bytes

_SAVE_HINT = "Save what the model gets for one photo: np.save('tensor.npy', x)."

_MOST_POINTS = 40_000
_KNOWN: list[Fields] = [
    *({"scale": 1, "mean": 0, "std": 1} | row.fields for row in PRESETS.values()),
    {"scale": 1 / 128, "mean": 1, "std": 1},
    {"scale": 1 / 256, "mean": 0, "std": 1},
]
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
_MOST_PIXELS = 1_000_000


class Gap(NamedTuple):
    """How far a recipe's tensor is from the real one, in pixel levels."""

    largest: float
    mean: float


class PhotoAndTensor:
    def __init__(self, image: StrPath, tensor: StrPath) -> None:
        for path in (image, tensor):
            if not os.path.isfile(path):
                raise UsageError("no such file", "Give a photo, then its NPY tensor.", path)
        self.notes: list[str] = []
        self._gaps: dict[tuple[Recipe, Placement], Gap] = {}
        array = self._read_tensor(Path(tensor))
        layout = layout_of(array.shape)
        width, height = size_of(array.shape, layout)
        self.values = channels_last(array, layout).astype(np.float64)
        self.dtype = array.dtype.name if array.dtype.name in DTYPES else "float32"
        # In pixel levels. float16 holds a value to about an eighth of one.
        self.precision = 0.3 if self.dtype == "float16" else 0.02
        self.tolerance = self.precision
        channels = "gray" if self.values.shape[2] == 1 else "rgb"
        if channels == "gray":
            self.tolerance = 2.1
            self.notes.append("Grey is matched to 2 levels: libraries convert it in other ways.")
        self.rms_tolerance = min(self.tolerance, 0.6)
        self.blank_recipe = Recipe(width=width, height=height, layout=layout, channels=channels)
        with naming(image):
            self._photo = read_bytes(image, MAX_FILE_BYTES)
            picture = open_for(self.blank_recipe, self._photo)
            self.pixels = picture.pixels()
        self.is_turned, self._is_jpeg = picture.orientation != 1, picture.kind == "JPEG"
        for path, content in ((image, self.pixels), (tensor, self.values)):
            if (content == content[0, 0]).all():
                message = "is one flat colour, which shows nothing of the preprocessing"
                raise DataError("flat-frame", path, message, "Use an ordinary colour photo.")

    def decodings(self, placement: Placement) -> dict[bool, Array]:
        """The photo's pixels without draft decoding, and with it where that differs."""
        if self._is_jpeg:
            cover = placement.width, placement.height
            draft = open_for(self.blank_recipe, self._photo).pixels(cover)
            if draft.shape != self.pixels.shape:
                return {False: self.pixels, True: draft}
        return {False: self.pixels}

    def errors(self, recipe: Recipe) -> Array:
        """How far each value of the recipe's tensor is from ours, in pixel levels."""
        steps = steps_of(recipe)
        if recipe.draft or recipe.source_range or not self._is_jpeg:  # these decode differently
            fitted = steps.fit_picture(open_for(recipe, self._photo))
        else:
            fitted = steps.fit_pixels(self.pixels)
        gap = np.abs(channels_last(steps.tensor(fitted), recipe.layout) - self.values)
        levels: Array = gap * np.array(recipe.std) / (recipe.scale or 1)
        return levels

    def fits(self, recipe: Recipe) -> bool:
        return self.gap(recipe).largest <= self.tolerance

    def shows_same_photo(self, other: "PhotoAndTensor") -> bool:
        return np.array_equal(self.pixels, other.pixels)

    def gap(self, recipe: Recipe) -> Gap:
        if (recipe.shape, steps_of(recipe).dtype) != (self.blank_recipe.shape, self.dtype):
            return Gap(math.inf, math.inf)
        # Many geometries put the photo in one place, and the gap is the same for them all.
        plain = replace(
            recipe,
            fit="stretch",
            anchor="center",
            rounding="even",
            crop_fraction=1,
            crop_rounding="floor",
        )
        height, width = self.pixels.shape[:2]
        key = plain, place(geometry_of(recipe), width, height)
        if key not in self._gaps:
            errors = self.errors(recipe)
            self._gaps[key] = Gap(float(errors.max()), float(errors.mean()))
        return self._gaps[key]

    def _read_tensor(self, path: Path) -> Array:
        file = DataFile(str(path), path, "npy")
        if problems := file.inspect(None):
            raise DataError(problems[0].code, path, problems[0].message, _SAVE_HINT)
        assert file.header
        layout = layout_of(file.shape)
        channels, size = channels_of(file.shape, layout), size_of(file.shape, layout)
        if file.count != 1 or channels not in (1, 3) or not 8 <= min(size) <= max(size) <= MAX_SIDE:
            message = f"is {dimensions(file.header.shape)}, expected one image of 1 or 3 channels"
            raise DataError("wrong-shape", path, message, _SAVE_HINT)
        array = next(file.images())
        if not (np.abs(array.astype(np.float64)) < 1e30).all():
            raise DataError("not-finite", path, "holds NaN or infinity", _SAVE_HINT)
        if array.dtype.name not in DTYPES:
            self.notes.append(f"The tensor is {array.dtype.name}; the recipe gives float32.")
        return array


# Fits value = slope * pixel + offset for each channel, and tells where the constants are from.


class FittedLine(NamedTuple):
    slope: Array
    offset: Array
    error: float  # root mean square, in pixel levels


def fit_line(pixels: Array, values: Array) -> FittedLine:
    stride = int(np.sqrt(pixels.shape[0] * pixels.shape[1] / _MOST_POINTS)) + 1
    x, y = (
        image[::stride, ::stride].transpose(2, 0, 1).reshape(image.shape[2], -1).astype(np.float64)
        for image in (pixels, values)
    )
    x_mean, y_mean = x.mean(axis=1), y.mean(axis=1)
    x, y = x - x_mean[:, None], y - y_mean[:, None]
    slope = (x * y).sum(axis=1) / ((x * x).sum(axis=1) + 1e-12)
    is_rising = slope > 1e-9
    slope = np.where(is_rising, slope, np.ptp(y) / 255 + 1e-6)
    error = np.sqrt(((y / slope[:, None] - x) ** 2).mean())
    return FittedLine(
        slope, y_mean - slope * x_mean, float(error if is_rising.all() else error + 255)
    )


def on_whole_levels(line: FittedLine, values: Array) -> FittedLine:
    """Corrects a line that another build's resizer has tilted a little.

    Where the values show such levels, this is the exact line through them.
    """
    levels = (values - line.offset) / line.slope
    turn = np.exp(2j * np.pi * levels).mean(axis=(0, 1))
    shift = np.angle(turn) / (2 * np.pi)  # of the levels against whole numbers
    exact = fit_line(np.rint(levels - shift), values)
    return exact if exact.error < 0.01 else line


def padding_of(pair: PhotoAndTensor, placement: Placement) -> Array | None:
    """The padding's values, if the tensor has any."""
    height, width = pair.values.shape[:2]
    is_padding = np.ones((height, width), bool)
    is_padding[visible_window(placement, width, height)] = False
    if not is_padding.any():
        return None
    padding: Array = np.median(pair.values[is_padding], axis=0)
    return padding


def spell_padding(padding: Array, values: Values, precision: float) -> Fields:
    """Gives the padding as a fill colour, or as a pad value if no colour explains it."""
    levels = values.levels(padding)
    whole = np.rint(levels).clip(0, 255)
    is_colour = np.abs(levels - whole).max() <= precision
    if not is_colour and values.scale and np.ptp(padding) == 0:
        return {"pad_value": float(f"{padding[0]:.6g}")}
    return {"fill": whole[::-1] if values.channels == "bgr" else whole}


def spell_values(line: FittedLine, pair: PhotoAndTensor) -> Fields:
    """The simplest scale, mean and std that the line's own precision allows."""
    if pair.dtype == "uint8":
        return {"dtype": "uint8"}
    allowed = max(0.001, min(line.error, 3))
    ends = BLACK_AND_WHITE
    for scale, mean, std in _spellings(line):
        with np.errstate(all="ignore"):
            gap = ((ends * scale - mean) / std - (ends * line.slope + line.offset)) / line.slope
        if np.abs(gap).max() <= allowed:
            break
    return {"scale": scale, "mean": mean, "std": std, "dtype": pair.dtype}


def is_well_known(values: Values) -> bool:
    ours = values.of(BLACK_AND_WHITE)
    return any(
        np.allclose(ours, (BLACK_AND_WHITE * scale - mean) / std, atol=1e-5)
        for scale, mean, std in _well_known(len(values.mean))
    )


def _well_known(channels: int) -> Iterator[tuple[float, Array, Array]]:
    for fields in _KNOWN:
        mean, std = np.ravel(fields["mean"]), np.ravel(fields["std"])
        if max(len(mean), len(std)) <= channels:
            yield fields["scale"], mean, std
            yield fields["scale"], mean[::-1], std[::-1]


def _spellings(line: FittedLine) -> Iterator[tuple[float, Array, Array]]:
    yield from _well_known(len(line.slope))
    for digits in range(1, 10):
        one_slope = float(_rounded(line.slope[:1], digits)[0])
        for scale in (1 / 255, 1, one_slope):
            std = scale / line.slope
            mean = np.where(np.abs(line.offset / line.slope) < 1e-3, 0, -line.offset * std)
            yield scale, _rounded(mean, digits), _rounded(std, digits)


def _rounded(numbers: Array, digits: int) -> Array:
    return np.array([float(f"{number:.{digits}g}") for number in numbers])


def own_scaling(pair: PhotoAndTensor, recipe: Recipe) -> str | None:
    """Describes the per-image scaling that gives the recipe's constants, if one does."""
    values = values_of(recipe)
    if recipe.scale is None or is_well_known(values):
        return None
    black, white = values.of(BLACK_AND_WHITE)
    level = float((white - black).mean()) / 255
    is_round = all(float(f"{mean:.3g}") == mean for mean in values.mean)

    def near(found: Array, wanted: float, levels: float) -> bool:
        return bool((np.abs(found - wanted) <= levels * level).all())

    for points in _stages(pair, recipe):
        for axis in (None, 0):  # all channels together, or each by itself
            low, high, mean = points.min(axis), points.max(axis), points.mean(axis)
            if near(mean, 0, 0.1) and np.allclose(points.std(axis), 1, atol=0.003):
                return "standardised to a mean of 0 and a deviation of 1"
            if near(mean, 0, 0.02) and not is_round:
                return "centred on its own mean"
            for bottom, top in _USUAL_RANGES:
                starts_there = near(low, bottom, 0.1) or near(black, bottom, 0.1)
                if starts_there and near(high, top, 0.1):
                    return f"stretched by its own extremes to {bottom}..{top}"
    return None


def _stages(pair: PhotoAndTensor, recipe: Recipe) -> Iterator[Array]:
    """The values as rows of channels: of the tensor, without its padding, and before resizing."""
    height, width = pair.pixels.shape[:2]
    window = visible_window(place(geometry_of(recipe), width, height), recipe.width, recipe.height)
    channels = pair.values.shape[2]
    yield pair.values.reshape(-1, channels)
    yield pair.values[window].reshape(-1, channels)
    pixels = in_channel_order(pair.pixels, recipe.channels).reshape(-1, channels)
    sample = pixels[:: len(pixels) // _MOST_PIXELS + 1]
    yield values_of(recipe).of(np.vstack([sample, pixels.min(axis=0), pixels.max(axis=0)]))
