"""The recipe that turns a photo into the tensor that real inference code made of it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from calibprep.matching.evidence import Gap, PhotoAndTensor
from calibprep.matching.search import candidates
from calibprep.matching.value_fit import own_scaling
from calibprep.problems import UsageError
from calibprep.recipes.comparing import Difference, aspects, differences
from calibprep.recipes.fields import number
from calibprep.recipes.presets import PRESETS, Fields
from calibprep.recipes.recipe import Recipe

OTHER_BUILD = 2  # pixel levels by which OpenCV on Arm may differ from OpenCV on x86

_TRANSFORM = "If your code does what no recipe can, give it to `build` with --transform."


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
    differences: list[Difference] = field(default_factory=list)  # of the set in `against`

    @property
    def ok(self) -> bool:
        return self.fits and not self.differences

    def against(self, other: Recipe) -> list[Difference]:
        """Lists where `other` differs from inference, in ways that the photos can decide."""
        if self.tolerances.is_met_by(other):
            return []
        padding: Fields = {}
        if "fill" in self.undecided and (other.pad_value is None or self.recipe.scale):
            padding = {"fill": other.fill, "pad_value": other.pad_value}
        found = min((differences(other, replace(r, **padding)) for r in self.equals), key=len)
        if found or other.draft == self.recipe.draft:
            return found
        return [Difference("draft", str(other.draft).lower(), str(self.recipe.draft).lower())]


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
