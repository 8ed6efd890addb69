"""A recipe in words and as flags, and doubts about its values."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from calibprep.problems import Problem, warning
from calibprep.recipes.geometry import resize_box
from calibprep.recipes.presets import IMAGENET, OPENAI
from calibprep.recipes.values import dtype_of, value_limits

if TYPE_CHECKING:
    from calibprep.recipes.recipe import Recipe

_FRACTIONS = {1 / 255: "1/255", 2 / 255: "2/255", 1 / 128: "1/128", 1 / 256: "1/256"}


def spell(value: Any) -> str:
    """A field's value as its flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(spell, value[:1] if len(set(value)) == 1 else value))
    if isinstance(value, float):
        return _FRACTIONS.get(value) or repr(value).removesuffix(".0")
    return "none" if value is None else str(value).lower()


def canvas_in_words(recipe: "Recipe") -> str:
    size = f"{recipe.width}x{recipe.height}"
    box = "{}x{}".format(*resize_box(recipe.width, recipe.height, recipe.crop_fraction))
    corner = "centred" if recipe.anchor == "center" else "top-left"
    words = {
        "letterbox": f"letterbox to {box}, {corner}, padded with {spell(recipe.fill)}",
        "stretch": f"stretch to {box}",
        "crop": f"resize to cover {box}",
    }[recipe.fit]
    if recipe.fit == "crop" or box != size:
        words += f", {corner} crop of {size}"
    return f"{words}, {recipe.filter} filter{', draft JPEG decoding' if recipe.draft else ''}"


def formula(recipe: "Recipe") -> str:
    text = "pixels 0..255" if recipe.scale is None else "pixel"
    if recipe.scale not in (None, 1):
        text += f" * {spell(recipe.scale)}"
    if any(recipe.mean):
        text += f" - {_term(recipe.mean)}"
    return text if set(recipe.std) == {1} else f"({text}) / {_term(recipe.std)}"


def values_in_words(recipe: "Recipe") -> str:
    form = f"{recipe.channels.upper()} {recipe.layout.upper()} {dtype_of(recipe)}"
    return f"{form}, {formula(recipe)}"


def as_flags(recipe: "Recipe") -> str:
    """The options of `build` that give this recipe."""
    flags = [f"--size {recipe.width}x{recipe.height}"]
    plain = type(recipe)(width=1, height=1, channels=recipe.channels, scale=recipe.scale)
    for field in fields(recipe)[2:]:
        value = getattr(recipe, field.name)
        default = (
            getattr(plain, field.name) if field.name in ("dtype", "mean", "std") else field.default
        )
        if value != default:
            flag = f"--{field.name.replace('_', '-')} {spell(value)}"
            flags.append("--no-draft" if field.name == "draft" else flag)
    return " ".join(flags)


def doubts(recipe: "Recipe") -> list[Problem]:
    """Warnings about values that no common model expects."""
    if recipe.scale is None:
        return []
    top = 255 * recipe.scale
    low, high = value_limits(recipe)
    mean, std = np.array(recipe.mean), np.array(recipe.std)
    if mean.max() > 1.01 * top or mean.min() < -top:
        doubt = f"the mean {spell(recipe.mean)} lies outside the scaled pixels, 0..{top:g}"
    elif top > 100 and 0 < mean.max() <= 1:
        doubt = f"the mean {spell(recipe.mean)} suits pixels of 0..1, but they reach {top:g}"
    elif not 0.5 <= top / std.max() <= top / std.min() <= 256:
        doubt = f"the values span {low:.3g} to {high:.3g}, which is unusual"
    elif recipe.channels == "bgr" and recipe.mean in (IMAGENET["mean"], OPENAI["mean"]):
        doubt = "the channels are BGR, but the mean is in RGB order"
    else:
        return []
    hint = "A value is (pixel * scale - mean) / std, with mean and std in the channels' order."
    return [warning("implausible-values", "", doubt, hint)]


def _term(numbers: tuple[float, ...]) -> str:
    text = spell(numbers)
    return f"[{text}]" if "," in text else text
