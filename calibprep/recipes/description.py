"""Puts a recipe into words and flags, and says where two recipes differ."""

from typing import NamedTuple

import numpy as np

from calibprep.problems.wording import spell
from calibprep.recipes.geometry import resize_box
from calibprep.recipes.recipe import Recipe, fields_of, steps_of, values_of
from calibprep.recipes.values import BLACK_AND_WHITE, Values

# These can still be chosen for a set of pixels. The other aspects are in the pixels for good.
TENSOR_ASPECTS = ("channels", "layout", "dtype", "values")


def canvas_in_words(recipe: Recipe) -> str:
    size = f"{recipe.width}x{recipe.height}"
    box = "{}x{}".format(*resize_box(recipe.width, recipe.height, recipe.crop_fraction))
    corner = "centred" if recipe.anchor == "center" else "top-left"
    padding = f"padded with {spell(recipe.fill)}"
    if recipe.pad_value is not None:
        padding = f"padded with the value {spell(recipe.pad_value)}"
    words = {
        "letterbox": f"letterbox to {box}, {corner}, {padding}",
        "stretch": f"stretch to {box}",
        "crop": f"resize to cover {box}",
    }[recipe.fit]
    if recipe.fit == "crop" or box != size:
        words += f", {corner} crop of {size}"
    if recipe.crop_fraction > 1 and recipe.fit != "letterbox":
        words += f", {padding}"
    return f"{words}, {recipe.filter} filter{', draft JPEG decoding' if recipe.draft else ''}"


def formula(values: Values) -> str:
    text = "pixels 0..255" if values.scale is None else "pixel"
    if values.scale not in (None, 1):
        text += f" * {spell(values.scale)}"
    if any(values.mean):
        text += f" - {_term(values.mean)}"
    return text if set(values.std) == {1} else f"({text}) / {_term(values.std)}"


def values_in_words(recipe: Recipe) -> str:
    form = f"{recipe.channels.upper()} {recipe.layout.upper()} {steps_of(recipe).dtype}"
    return f"{form}, {formula(values_of(recipe))}"


def as_flags(recipe: Recipe) -> str:
    """The options of `build` that give this recipe."""
    flags = [f"--size {recipe.width}x{recipe.height}"]
    defaults = vars(Recipe(width=recipe.width, height=recipe.height, channels=recipe.channels))
    defaults = defaults | {"channels": "rgb", "dtype": "float32" if recipe.scale else None}
    if recipe.pad_value is not None:
        defaults["fill"] = recipe.fill  # which follows from it
    for name, value in fields_of(recipe).items():
        if value != defaults[name]:
            flag = f"--{name.replace('_', '-')} {spell(value)}"
            flags.append("--no-draft" if name == "draft" else flag)
    return " ".join(flags)


def values_as_flags(values: Values) -> str:
    """Spells the channels, scale, mean and std as flags, which override any preset's."""
    return " ".join(f"--{name} {spell(value)}" for name, value in values._asdict().items())


def _term(numbers: tuple[float, ...]) -> str:
    text = spell(numbers)
    return f"[{text}]" if "," in text else text


# Where two recipes give different tensors. Streams, `validate` and `match` all go by this.


class RecipeDifference(NamedTuple):
    aspect: str
    one: str
    other: str


def differences(one: Recipe, other: Recipe) -> list[RecipeDifference]:
    """Lists where two recipes give other tensors. Fields with no effect do not count."""
    ours, theirs = aspects(one), aspects(other)
    return [
        RecipeDifference(aspect, ours[aspect], theirs[aspect])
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
