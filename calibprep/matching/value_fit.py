"""Fits value = slope * pixel + offset for each channel, and tells where the constants are from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from calibprep.matching.evidence import PhotoAndTensor
from calibprep.recipes.geometry import Placement, place, visible_window
from calibprep.recipes.presets import PRESETS, Fields
from calibprep.recipes.recipe import Recipe, geometry_of, values_of
from calibprep.recipes.values import BLACK_AND_WHITE, Values, in_channel_order
from calibprep.system.arrays import Array

_MOST_POINTS = 40_000
_KNOWN: list[Fields] = [
    *({"scale": 1, "mean": 0, "std": 1} | row.fields for row in PRESETS.values()),
    {"scale": 1 / 128, "mean": 1, "std": 1},
    {"scale": 1 / 256, "mean": 0, "std": 1},
]
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
_MOST_PIXELS = 1_000_000


class Line(NamedTuple):
    slope: Array
    offset: Array
    error: float  # root mean square, in pixel levels


def fit_line(pixels: Array, values: Array) -> Line:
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
    return Line(slope, y_mean - slope * x_mean, float(error if is_rising.all() else error + 255))


def on_whole_levels(line: Line, values: Array) -> Line:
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


def spell_values(line: Line, pair: PhotoAndTensor) -> Fields:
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


def _spellings(line: Line) -> Iterator[tuple[float, Array, Array]]:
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
