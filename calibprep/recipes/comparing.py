"""Where two recipes give different tensors."""

from typing import NamedTuple

import numpy as np

from calibprep.recipes.description import formula, spell
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import BLACK_AND_WHITE, dtype_of, value_of

TENSOR_ASPECTS = ("channels", "layout", "dtype", "values")


class Difference(NamedTuple):
    aspect: str
    one: str
    other: str


def differences(one: Recipe, other: Recipe) -> list[Difference]:
    """Fields with no effect do not count, and neither do two spellings of the same values."""
    ours, theirs = aspects(one), aspects(other)
    return [
        Difference(aspect, ours[aspect], theirs[aspect])
        for aspect in ours
        if theirs.get(aspect, ours[aspect]) != ours[aspect]
        and not (aspect == "values" and same_values(one, other))
    ]


def aspects(recipe: Recipe) -> dict[str, str]:
    """The choices that shape this recipe's tensors."""
    crops = recipe.fit == "crop" or recipe.crop_fraction < 1
    matters = {
        "fit": True,
        "anchor": crops or recipe.fit == "letterbox",
        "fill": recipe.fit == "letterbox",
        "filter": True,
        "rounding": recipe.fit != "stretch",
        "crop_fraction": True,
        "crop_rounding": crops and recipe.anchor == "center",
        "channels": True,
        "layout": True,
    }
    return {
        "size": f"{recipe.width}x{recipe.height}",
        **{name: spell(getattr(recipe, name)) for name, does in matters.items() if does},
        "dtype": dtype_of(recipe),
        "values": formula(recipe),
    }


def same_values(one: Recipe, other: Recipe) -> bool:
    """To within a hundredth of a pixel level."""
    ours, theirs = (value_of(recipe, BLACK_AND_WHITE) for recipe in (one, other))
    return bool((np.abs(ours - theirs) <= (ours[1] - ours[0]) / 25_500).all())
