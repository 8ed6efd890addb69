"""`match`: the recipe that turns one photo into the tensor that real inference code made of it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibprep.formats.header import Array
from calibprep.matching.evidence import Evidence
from calibprep.matching.geometry_search import likely_placements
from calibprep.matching.value_fit import Line, fill_of, fit_line, spell_values
from calibprep.recipes.canvas import fit_pixels
from calibprep.recipes.comparing import Difference, aspects, differences
from calibprep.recipes.geometry import Geometry, Placement, visible_window
from calibprep.recipes.presets import PRESETS
from calibprep.recipes.recipe import Recipe, combine, fields_of
from calibprep.recipes.resampling import FILTERS
from calibprep.recipes.values import in_channel_order


@dataclass(frozen=True)
class Match:
    """If nothing fits, `recipe` is the nearest. The errors are in pixel levels."""

    recipe: Recipe
    fits: bool
    largest_error: float
    mean_error: float
    preset: str | None
    undecided: dict[str, list[str]]
    notes: list[str]
    equals: list[Recipe]  # every recipe found that gives the same tensor for this photo

    def against(self, other: Recipe, evidence: Evidence) -> list[Difference]:
        """Where `other` departs from inference. What the photo cannot decide is no departure."""
        if evidence.fits(other):
            return []
        rivals = [
            replace(r, fill=other.fill) if "fill" in self.undecided else r for r in self.equals
        ]
        found = min((differences(other, rival) for rival in rivals), key=len)
        if found or other.draft == self.recipe.draft:
            return found
        return [Difference("draft", str(other.draft).lower(), str(self.recipe.draft).lower())]


class _Trial(NamedTuple):
    line: Line
    placement: Placement
    geometries: list[Geometry]
    fields: dict[str, object]


def match(evidence: Evidence) -> Match:
    trials = _search(evidence)
    best = min(trials, key=lambda trial: trial.line.error)
    exact = [trial for trial in trials if trial.line.error <= evidence.tolerance]
    equals = [recipe for trial in exact or [best] for recipe in _recipes(evidence, trial)]
    presets = {name: recipe for name, recipe in _presets(evidence).items() if evidence.fits(recipe)}
    preset = next(iter(presets), None)
    recipe = presets[preset] if preset else equals[0]
    errors = evidence.errors(recipe)
    fits = bool(errors.max() <= evidence.tolerance)
    undecided = _undecided(equals, best.placement) if fits else {}
    notes = evidence.notes + ([] if fits else _doubts(evidence, best, errors))
    return Match(
        recipe, fits, float(errors.max()), float(errors.mean()), preset, undecided, notes, equals
    )


def _search(evidence: Evidence) -> list[_Trial]:
    """Every filter and channel order on the likeliest placements, until one is exact."""
    trials, base = [], evidence.blank_recipe
    orders = ["gray"] if base.channels == "gray" else ["rgb", "bgr"]
    for placement, geometries in likely_placements(evidence):
        window = visible_window(placement, base.width, base.height)
        for draft, pixels in evidence.decodings(placement).items():
            for filter in FILTERS:
                shown = fit_pixels(replace(base, filter=filter), pixels, placement)[window]
                for order in orders:
                    line = fit_line(in_channel_order(shown, order), evidence.values[window])
                    fields: dict[str, object] = {
                        "draft": draft,
                        "filter": filter,
                        "channels": order,
                    }
                    trials.append(_Trial(line, placement, geometries, fields))
            if any(trial.line.error <= evidence.tolerance for trial in trials):
                return trials
    return trials


def _recipes(evidence: Evidence, trial: _Trial) -> list[Recipe]:
    fields = {**trial.fields, **spell_values(trial.line, evidence)}
    if (fill := fill_of(evidence, trial.placement, trial.line)) is not None:
        levels = np.rint(fill).clip(0, 255)
        fields["fill"] = levels[::-1] if fields["channels"] == "bgr" else levels
    base = fields_of(evidence.blank_recipe)
    return [combine(base, fields | geometry._asdict()) for geometry in trial.geometries]


def _presets(evidence: Evidence) -> dict[str, Recipe]:
    """The model presets, in the tensor's size, layout and dtype."""
    form = evidence.blank_recipe
    given = {
        "width": form.width,
        "height": form.height,
        "layout": form.layout,
        "dtype": evidence.dtype,
    }
    names = [name for name, row in PRESETS.items() if row.fields and evidence.dtype != "uint8"]
    return {name: Recipe.preset(name, **given) for name in names}


def _undecided(equals: list[Recipe], placement: Placement) -> dict[str, list[str]]:
    options: dict[str, dict[str, None]] = {}
    for recipe in equals:
        for aspect, value in aspects(recipe).items():
            options.setdefault(aspect, {})[value] = None
    found = {aspect: list(values) for aspect, values in options.items() if len(values) > 1}
    first = equals[0]
    rows, columns = visible_window(placement, first.width, first.height)
    if "fill" in options and (rows, columns) == (slice(0, first.height), slice(0, first.width)):
        found["fill"] = ["any"]
    return found


def _doubts(evidence: Evidence, best: _Trial, errors: Array) -> list[str]:
    """What may keep the nearest recipe from fitting."""
    fill = fill_of(evidence, best.placement, best.line)
    if best.line.error <= evidence.tolerance and fill is not None:
        levels = ", ".join(f"{level:.4g}" for level in fill)
        return [
            f"Only the padding differs: it stands for {levels}, so it was added after normalising."
        ]
    if errors.max() <= 3:
        return ["So small an error comes from another resizer build, or from resizing in floats."]
    if best.line.error < 12:
        return ["The filter may be one that calibprep lacks, such as OpenCV's area or cubic."]
    if evidence.is_turned:
        return ["The photo has an EXIF rotation, which your code may ignore. Try one without."]
    return ["Check that the tensor was made from this very photo."]
