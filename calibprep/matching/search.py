"""The recipes that come nearest to one photo's tensor: its place, filter and values."""

import math
from collections import defaultdict
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from PIL import Image

from calibprep.matching.evidence import PhotoAndTensor
from calibprep.matching.value_fit import (
    Line,
    fit_line,
    on_whole_levels,
    padding_of,
    spell_padding,
    spell_values,
)
from calibprep.recipes.fields import parsed, values_in
from calibprep.recipes.geometry import (
    ANCHORS,
    CROP_ROUNDINGS,
    FITS,
    ROUNDINGS,
    Geometry,
    Placement,
    place,
    resize_box,
    visible_window,
)
from calibprep.recipes.presets import Fields
from calibprep.recipes.recipe import Recipe, completed, fields_of, steps_of
from calibprep.recipes.resampling import FILTERS, usable_filters
from calibprep.recipes.values import in_channel_order
from calibprep.system.arrays import Array

_LEAST_FRACTION = {"letterbox": 0.85, "stretch": 0.5, "crop": 0.5}
_MOST_PLACEMENTS = 8


class _Attempt(NamedTuple):
    line: Line
    placement: Placement
    geometries: list[Geometry]
    fields: Fields


def candidates(pair: PhotoAndTensor) -> tuple[list[Recipe], str | None]:
    """Gives the nearest recipes, the most usual first, and a likely cause if none fits."""
    attempts = _attempts(pair)
    best = min(attempts, key=lambda attempt: attempt.line.error)
    exact = [attempt for attempt in attempts if attempt.line.error <= pair.rms_tolerance]
    exact.sort(key=lambda attempt: round(attempt.line.error, 2))
    as_near = [attempt for attempt in attempts if attempt.line.error <= 1.02 * best.line.error]
    as_near.sort(key=lambda attempt: round(attempt.line.error, 2))
    recipes = [recipe for attempt in exact or as_near for recipe in _recipes(pair, attempt)]
    return recipes, None if pair.fits(recipes[0]) else _doubt(pair, best, recipes[0])


def _attempts(pair: PhotoAndTensor) -> list[_Attempt]:
    """Tries every filter and channel order on the likeliest placements, until one is exact."""
    attempts, base = [], pair.blank_recipe
    orders = ["gray"] if base.channels == "gray" else ["rgb", "bgr"]
    for placement, geometries in likely_placements(pair):
        window = visible_window(placement, base.width, base.height)
        for draft, pixels in pair.decodings(placement).items():
            for filter in usable_filters():
                shown = steps_of(base)._replace(filter=filter).fit_at(pixels, placement).shown
                for order in orders:
                    line = fit_line(in_channel_order(shown, order), pair.values[window])
                    fields = {"draft": draft, "filter": filter, "channels": order}
                    attempts.append(_Attempt(line, placement, geometries, fields))
            if any(attempt.line.error <= pair.rms_tolerance for attempt in attempts):
                return attempts
    return attempts


def _recipes(pair: PhotoAndTensor, attempt: _Attempt) -> list[Recipe]:
    form, line = pair.blank_recipe, attempt.line
    if pair.precision < line.error < 3:
        window = visible_window(attempt.placement, form.width, form.height)
        line = on_whole_levels(line, pair.values[window])
    fields = fields_of(form) | parsed(attempt.fields | spell_values(line, pair))
    if (padding := padding_of(pair, attempt.placement)) is not None:
        fields |= parsed(spell_padding(padding, values_in(fields)[0], pair.precision))
    return [completed(fields | parsed(geometry._asdict())) for geometry in attempt.geometries]


def _doubt(pair: PhotoAndTensor, best: _Attempt, nearest: Recipe) -> str:
    padding = padding_of(pair, best.placement)
    if best.line.error <= pair.rms_tolerance and padding is not None:
        return "Only the padding differs: it is neither one colour nor one value."
    if (largest := pair.gap(nearest).largest) <= 6:
        return (
            "So small an error comes from another build of the resizer or the decoder. "
            f"--tolerance {math.ceil(round(largest, 1))} accepts it."
        )
    if _is_grey_in_three_channels(pair):
        return "The tensor repeats a grey picture in three channels, which no recipe does."
    if best.line.error < 35 and len(usable_filters()) < len(FILTERS):
        return "The filter may be OpenCV's cubic or area one, which are tried only if cv2 imports."
    if best.line.error < 35:
        return "The filter may be one that calibprep lacks, such as OpenCV's nearest or Lanczos."
    if pair.is_turned:
        return "The photo has an EXIF rotation, which your code may ignore. Try one without."
    return "Check that the tensor was made from this very photo."


def _is_grey_in_three_channels(pair: PhotoAndTensor) -> bool:
    """Each channel may have its own mean and deviation."""
    values = pair.values
    if values.shape[2] == 1 or not np.ptp(pair.pixels, axis=2).any():
        return False
    return fit_line(values[..., :2], values[..., 1:]).error < 1e-3 * float(np.ptp(values))


def likely_placements(pair: PhotoAndTensor) -> list[tuple[Placement, list[Geometry]]]:
    """Gives the likeliest placements first, each with every geometry that gives it."""
    height, width = pair.pixels.shape[:2]
    form = pair.blank_recipe
    fractions = _fractions(form.width, form.height)
    rough = [
        Geometry(form.width, form.height, fit, anchor, fraction)
        for fit, anchor, fraction in product(FITS, ANCHORS, fractions)
        if fraction >= _LEAST_FRACTION[fit]
    ]
    scorer = _Scorer(pair)
    misfits = scorer.misfits([place(geometry, width, height) for geometry in rough], points=400)
    near: set[Geometry] = set()
    for index in np.argsort(misfits)[:12]:
        near.update(rough[max(0, index - 4) : index + 5])
    giving = defaultdict(list)
    for geometry, rounding, crop_rounding in product(near, ROUNDINGS, CROP_ROUNDINGS):
        exact = geometry._replace(rounding=rounding, crop_rounding=crop_rounding)
        giving[place(exact, width, height)].append(exact)
    placements = sorted(giving, key=repr)
    ranks = np.argsort(scorer.misfits(placements, points=6000))[:_MOST_PLACEMENTS]
    return [(placements[at], sorted(giving[placements[at]], key=_rarity)) for at in ranks]


def _rarity(geometry: Geometry) -> tuple[object, ...]:
    """Sorts the usual geometries first: torchvision's for crops, and otherwise Ultralytics'."""
    is_crop = geometry.fit == "crop"
    return (
        len(repr(geometry.crop_fraction)) if geometry.crop_fraction < 1 else 0,
        geometry.rounding not in ("even", "floor", "floor-exact"),
        geometry.crop_fraction < 1 and not is_crop,
        FITS.index(geometry.fit),
        ANCHORS.index(geometry.anchor),
        not (is_crop and geometry.rounding == "floor-exact"),
        list(ROUNDINGS).index(geometry.rounding),
        geometry.crop_rounding != ("even" if is_crop else "floor"),
        -geometry.crop_fraction,
    )


def _fractions(width: int, height: int) -> list[float]:
    """The shortest crop fraction for each size that the image can be resized to first."""
    steps = {side / resized for side in (width, height) for resized in range(side, 2 * side + 1)}
    fractions = []
    for high, low in pairwise(sorted(steps, reverse=True)):
        box = resize_box(width, height, (high + low) / 2)
        shortened = (math.floor(high * 10**digits) / 10**digits for digits in range(1, 9))
        fractions += [f for f in shortened if resize_box(width, height, f) == box][:1]
    return fractions


class _Scorer:
    def __init__(self, pair: PhotoAndTensor) -> None:
        values, pixels = pair.values, pair.pixels
        self._values = values[..., values.shape[2] // 2]
        # Green is the middle channel in RGB and in BGR.
        green = in_channel_order(pixels, "gray")[..., 0] if values.shape[2] == 1 else pixels[..., 1]
        image = Image.fromarray(np.ascontiguousarray(green))
        image.thumbnail((3 * max(values.shape),) * 2, Image.Resampling.BILINEAR)
        self._photo = np.asarray(image, np.float32)

    def misfits(self, placements: list[Placement], points: int) -> Array:
        """What each placement leaves unexplained: by the photo inside, by one colour outside."""
        rows, columns = np.random.default_rng(0).integers(self._values.shape, size=(points, 2)).T
        boxes = np.array([(p.x, p.y, p.width, p.height) for p in placements], np.float32)
        found = self._values[rows, columns]
        found = (found - found.mean()) / (found.std() or 1)
        chunks = np.array_split(boxes, 1 + len(boxes) * points // 200_000)
        return np.concatenate(
            [self._misfits(c, rows + 0.5, columns + 0.5, found) for c in chunks if len(c)]
        )

    def _misfits(self, boxes: Array, rows: Array, columns: Array, found: Array) -> Array:
        x, y, width, height = boxes.T[..., None]
        across, down = (columns - x) / width, (rows - y) / height
        inside = (across > 0) & (across < 1) & (down > 0) & (down < 1)
        photo, values = _centred(self._at(across, down), inside), _centred(found, inside)
        shared = np.maximum((photo * values).sum(axis=1), 0)
        explained = shared**2 / ((photo**2).sum(axis=1) + 1e-9)
        left: Array = (values**2 + _centred(found, ~inside) ** 2).sum(axis=1) - explained
        return left

    def _at(self, across: Array, down: Array) -> Array:
        """Bilinear samples at positions from 0 to 1."""
        photo = self._photo
        height, width = photo.shape
        x, y = (across * width - 0.5).clip(0, width - 1), (down * height - 0.5).clip(0, height - 1)
        left, top = x.astype(np.intp), y.astype(np.intp)
        right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
        upper, lower = (
            photo[row, left] + (photo[row, right] - photo[row, left]) * (x - left)
            for row in (top, bottom)
        )
        samples: Array = upper + (lower - upper) * (y - top)
        return samples


def _centred(numbers: Array, mask: Array) -> Array:
    mean = (numbers * mask).sum(axis=1, keepdims=True) / np.maximum(
        mask.sum(axis=1, keepdims=True), 1
    )
    centred: Array = (numbers - mean) * mask
    return centred
