"""`match`: the recipe that turns a photo into the tensor that real inference code made of it."""

from dataclasses import dataclass, replace

from calibprep.matching.evidence import Evidence
from calibprep.matching.search import candidates
from calibprep.problems import UsageError
from calibprep.recipes.comparing import Difference, aspects, differences
from calibprep.recipes.presets import PRESETS, Fields
from calibprep.recipes.recipe import Recipe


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
    equals: list[Recipe]  # every recipe found that gives the same tensors for these photos

    def against(self, other: Recipe, pairs: list[Evidence]) -> list[Difference]:
        """Where `other` departs from inference. What the photos cannot decide is no departure."""
        if all(pair.fits(other) for pair in pairs):
            return []
        any_fill: Fields = {"fill": other.fill} if "fill" in self.undecided else {}
        found = min((differences(other, replace(r, **any_fill)) for r in self.equals), key=len)
        if found or other.draft == self.recipe.draft:
            return found
        return [Difference("draft", str(other.draft).lower(), str(self.recipe.draft).lower())]


def match(pairs: list[Evidence]) -> Match:
    if len({(pair.blank_recipe, pair.dtype) for pair in pairs}) > 1:
        raise UsageError("the tensors differ in shape or dtype", "Save them all from one model.")
    searches = [candidates(pair) for pair in pairs]
    found = list(dict.fromkeys(recipe for recipes, _ in searches for recipe in recipes))
    presets = {name: r for name, r in _presets(pairs[0]).items() if all(p.fits(r) for p in pairs)}
    equals = [recipe for recipe in found if all(pair.fits(recipe) for pair in pairs)]
    recipe = [*presets.values(), *equals, *found][0]
    errors = [pair.errors(recipe) for pair in pairs]
    notes = [note for pair in pairs for note in pair.notes]
    if not presets and not equals:
        doubts = [doubt for _, doubt in searches if doubt]
        notes += doubts or ["Each photo has a recipe, but no one recipe gives them all."]
    return Match(
        recipe,
        fits=bool(presets or equals),
        largest_error=max(float(levels.max()) for levels in errors),
        mean_error=sum(float(levels.mean()) for levels in errors) / len(errors),
        preset=next(iter(presets), None),
        undecided=_undecided(equals, pairs),
        notes=list(dict.fromkeys(notes)),
        equals=equals or [recipe],
    )


def _presets(pair: Evidence) -> dict[str, Recipe]:
    """The model presets, in the tensor's size, layout and dtype."""
    form = pair.blank_recipe
    given = {"width": form.width, "height": form.height, "layout": form.layout, "dtype": pair.dtype}
    names = [name for name, row in PRESETS.items() if row.fields and pair.dtype != "uint8"]
    return {name: Recipe.preset(name, **given) for name in names}


def _undecided(equals: list[Recipe], pairs: list[Evidence]) -> dict[str, list[str]]:
    options: dict[str, dict[str, None]] = {}
    for recipe in equals:
        for aspect, value in aspects(recipe).items():
            options.setdefault(aspect, {})[value] = None
    options.pop("values", None)  # several spellings of one line
    found = {aspect: list(values) for aspect, values in options.items() if len(values) > 1}
    if "fill" in options:
        repainted = replace(equals[0], fill=(equals[0].fill[0] ^ 128,) * 3)
        if all(pair.fits(repainted) for pair in pairs):
            found["fill"] = ["any"]
    return found
