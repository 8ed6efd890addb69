"""Finds the recipe that turns a photo into the tensor that real inference code made of it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from PIL import Image

from calibprep.matching.evidence import (
    FittedLine,
    Gap,
    PhotoAndTensor,
    fit_line,
    on_whole_levels,
    own_scaling,
    padding_of,
    spell_padding,
    spell_values,
)
from calibprep.problems import UsageError
from calibprep.recipes.canvas import FILTERS, usable_filters
from calibprep.recipes.description import RecipeDifference, aspects, differences
from calibprep.recipes.fields import number, parsed, values_in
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
from calibprep.recipes.presets import PRESETS, Fields
from calibprep.recipes.recipe import Recipe, completed, fields_of, steps_of
from calibprep.recipes.values import in_channel_order
from calibprep.system.arrays import Array

OTHER_BUILD = 2  # pixel levels by which OpenCV on Arm may differ from OpenCV on x86

_TRANSFORM = "If your code does what no recipe can, give it to `build` with --transform."

_LEAST_FRACTION = {"letterbox": 0.85, "stretch": 0.5, "crop": 0.5}
_MOST_PLACEMENTS = 8


class Tolerances(NamedTuple):
    """The errors that still count as a fit, for each photo."""

    pairs: list[PhotoAndTensor]
    allowed: list[Gap]

    def is_met_by(self, recipe: Recipe) -> bool:
        gaps = zip((pair.gap(recipe) for pair in self.pairs), self.allowed, strict=True)
        return all(gap.largest <= most.largest and gap.mean <= most.mean for gap, most in gaps)


@dataclass(frozen=True)
class Match:
    """The recipe that gives the tensors, or else the nearest. The errors are in pixel levels."""

    recipe: Recipe
    fits: bool
    largest_error: float
    mean_error: float
    preset: str | None
    undecided: dict[str, list[str]]
    notes: list[str]
    equals: list[Recipe]  # every recipe found that gives the same tensors for these photos
    tolerances: Tolerances
    differences: list[RecipeDifference] = field(default_factory=list)  # of the set in `against`

    @property
    def ok(self) -> bool:
        return self.fits and not self.differences

    def against(self, other: Recipe) -> list[RecipeDifference]:
        """Lists where `other` differs from inference, in ways that the photos can decide."""
        if self.tolerances.is_met_by(other):
            return []
        padding: Fields = {}
        if "fill" in self.undecided and (other.pad_value is None or self.recipe.scale):
            padding = {"fill": other.fill, "pad_value": other.pad_value}
        found = min((differences(other, replace(r, **padding)) for r in self.equals), key=len)
        if found or other.draft == self.recipe.draft:
            return found
        return [RecipeDifference("draft", str(other.draft).lower(), str(self.recipe.draft).lower())]


def match_tensors(pairs: list[PhotoAndTensor], tolerance: float | str | None = None) -> Match:
    """Finds the recipe. If none is exact, an error of `tolerance` pixel levels still fits."""
    limit = OTHER_BUILD if tolerance is None else number("the tolerance", tolerance)
    if limit < 0:
        raise UsageError(f"the tolerance is {limit:g}, expected 0 or more pixel levels")
    if len({(pair.blank_recipe, pair.dtype) for pair in pairs}) > 1:
        raise UsageError("the tensors differ in shape or dtype", "Save them all from one model.")
    searches = [candidates(pair) for pair in pairs]
    found = list(dict.fromkeys(recipe for recipes, _ in searches for recipe in recipes))
    presets = _presets(pairs[0])
    notes = [note for pair in pairs for note in pair.notes]

    tolerances = _exact(pairs, limit)
    is_exact = any(map(tolerances.is_met_by, [*found, *presets.values()]))
    if not is_exact:
        tolerances = _nearest(pairs, found, limit)
    presets = {name: recipe for name, recipe in presets.items() if tolerances.is_met_by(recipe)}
    equals = list(filter(tolerances.is_met_by, found))
    recipe = [*presets.values(), *equals, *found][0]
    gaps = [pair.gap(recipe) for pair in pairs]
    largest, fits = max(gap.largest for gap in gaps), bool(presets or equals)

    if objection := _objection(pairs, [recipes[0] for recipes, _ in searches], fits, limit):
        fits = False
        notes.append(objection)
    elif not fits:
        doubts = [doubt for _, doubt in searches if doubt]
        notes += doubts or ["Each photo has a recipe, but no one recipe gives them all."]
        notes.append(_TRANSFORM)
    elif not is_exact:
        notes.append(_inexact_note(largest))
    return Match(
        recipe,
        fits,
        largest_error=largest,
        mean_error=sum(gap.mean for gap in gaps) / len(gaps),
        preset=next(iter(presets), None),
        undecided=_undecided(equals, tolerances),
        notes=list(dict.fromkeys(notes)),
        equals=equals or [recipe],
        tolerances=tolerances,
    )


def _exact(pairs: list[PhotoAndTensor], limit: float) -> Tolerances:
    levels = [min(pair.tolerance, limit + pair.precision) for pair in pairs]
    return Tolerances(pairs, [Gap(largest, largest) for largest in levels])


def _nearest(pairs: list[PhotoAndTensor], found: list[Recipe], limit: float) -> Tolerances:
    """Allows only the recipes that come as near as the best one does, within the limit."""
    allowed = []
    for pair in pairs:
        least = min(pair.gap(recipe).mean for recipe in found)
        allowed.append(Gap(limit + pair.precision, 1.1 * least + pair.precision))
    return Tolerances(pairs, allowed)


def _objection(
    pairs: list[PhotoAndTensor], own: list[Recipe], fits: bool, limit: float
) -> str | None:
    """Says why the constants of each photo's `own` recipe may hold for that photo alone."""
    has_second_photo = any(not pair.shows_same_photo(pairs[0]) for pair in pairs)
    if fits and has_second_photo:
        return None
    scalings = [
        own_scaling(pair, recipe) if pair.gap(recipe).largest <= limit + pair.tolerance else None
        for pair, recipe in zip(pairs, own, strict=True)
    ]
    if not any(scalings):
        return None
    scaling = next(filter(None, scalings))
    if has_second_photo:
        return f"Each image is {scaling}, so no one recipe gives them all. {_TRANSFORM}"
    return (
        f"These constants are this photo's own: the tensor is {scaling}. "
        "Add a second pair, of another photo and its tensor, to show whether they are fixed. "
        "If they are not, give your code to `build` with --transform."
    )


def _inexact_note(largest: float) -> str:
    amount = f"{round(largest, 1):g} pixel level{'' if round(largest, 1) == 1 else 's'}"
    if round(largest) > OTHER_BUILD:
        return f"The tensor differs by up to {amount}, which your --tolerance allows."
    return (
        f"The resizer differs by up to {amount}, as another build of it does (OpenCV on Arm) or "
        "resizing in floats. That counts as a fit; --tolerance 0 asks for an exact one."
    )


def _presets(pair: PhotoAndTensor) -> dict[str, Recipe]:
    """The model presets, in the tensor's size, layout and dtype."""
    form = pair.blank_recipe
    given = {"width": form.width, "height": form.height, "layout": form.layout, "dtype": pair.dtype}
    names = [name for name, row in PRESETS.items() if row.fields and pair.dtype != "uint8"]
    return {name: Recipe.preset(name, **given) for name in names}


def _undecided(equals: list[Recipe], tolerances: Tolerances) -> dict[str, list[str]]:
    options: dict[str, dict[str, None]] = {}
    for recipe in equals:
        for aspect, value in aspects(recipe).items():
            options.setdefault(aspect, {})[value] = None
    options.pop("values", None)  # several spellings of one line
    found = {aspect: list(values) for aspect, values in options.items() if len(values) > 1}
    if "fill" in options:
        other_level = (equals[0].fill[0] + 128) % 256
        if tolerances.is_met_by(replace(equals[0], fill=(other_level,) * 3, pad_value=None)):
            found["fill"] = ["any"]
    return found


# The recipes that come nearest to one photo's tensor: its place, filter and values.


class _Attempt(NamedTuple):
    line: FittedLine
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
