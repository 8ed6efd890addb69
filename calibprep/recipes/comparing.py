"""Where two recipes give different tensors. Streams, `validate` and `match` all go by this."""

from typing import NamedTuple

import numpy as np

from calibprep.problems.wording import spell
from calibprep.recipes.description import formula
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.recipes.values import BLACK_AND_WHITE

# These can still be chosen for a set of pixels. The other aspects are in the pixels for good.
TENSOR_ASPECTS = ("channels", "layout", "dtype", "values")


class Difference(NamedTuple):
    aspect: str
    one: str
    other: str


def differences(one: Recipe, other: Recipe) -> list[Difference]:
    """Lists where two recipes give other tensors. Fields with no effect do not count."""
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
    pads = recipe.fit == "letterbox" or recipe.crop_fraction > 1
    matters = {
        "fit": True,
        "anchor": crops or pads,
        "fill": pads,
        "pad_value": pads,
        "filter": True,
        "rounding": recipe.fit != "stretch",
        "crop_fraction": True,
        "crop_rounding": crops and recipe.anchor == "center",
        "source_range": True,
        "channels": True,
        "layout": True,
    }
    return {
        "size": f"{recipe.width}x{recipe.height}",
        **{name: spell(getattr(recipe, name)) for name, does in matters.items() if does},
        "dtype": recipe.dtype or "uint8",
        "values": formula(values_of(recipe)),
    }


def same_values(one: Recipe, other: Recipe) -> bool:
    """Whether two recipes normalise alike, to within a hundredth of a pixel level."""
    ours, theirs = (values_of(recipe).of(BLACK_AND_WHITE) for recipe in (one, other))
    return bool((np.abs(ours - theirs) <= (ours[1] - ours[0]) / 25_500).all())
