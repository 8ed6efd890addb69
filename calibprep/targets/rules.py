"""What a target makes of a recipe, and what it refuses."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibprep.formats import FORMATS
from calibprep.problems import Problem, UsageError, one_of, warning
from calibprep.problems.wording import counted, dimensions, spell
from calibprep.recipes.description import values_in_words
from calibprep.recipes.fields import SCALE_HINT
from calibprep.recipes.recipe import Recipe, plain_pixels, values_of
from calibprep.recipes.values import in_channel_order
from calibprep.targets import deepstream
from calibprep.targets.table import PLAIN, Target, target_named


def choose_target(name: str | None, format: str | None) -> Target:
    if name is None:
        return PLAIN[one_of("the format", format or "ppm", PLAIN)]
    target = target_named(name)
    if format not in (None, target.format):
        message = f"{name} sets are {target.format}, but the format is {format}"
        raise UsageError(message, "Leave the format out.")
    return target


def check_size(target: Target, size: tuple[int, int]) -> None:
    if target.size and target.size != size:
        message = f"{target.about} reads only {dimensions(target.size)}, not {dimensions(size)}"
        raise UsageError(message, "For a model of another size, leave --for out.")


def stored_form(target: Target, recipe: Recipe) -> Recipe:
    """The recipe whose tensors go to disk."""
    check_size(target, (recipe.width, recipe.height))
    if FORMATS[target.format].is_picture:
        is_grey = recipe.channels == "gray" and target.format == "png"
        return replace(plain_pixels(recipe), layout="nhwc", channels="gray" if is_grey else "rgb")
    if target.normalises == "tool":
        recipe = plain_pixels(recipe)
        if target.dtype == "float32":
            recipe = replace(recipe, dtype="float32", scale=1)
    elif recipe.dtype is None:
        hint = f"{SCALE_HINT} For plain pixels, give --dtype uint8."
        raise UsageError(f"{target.format} files hold values, and the recipe has none", hint)
    if target.dtype not in (None, recipe.dtype):
        message = f"{target.about} reads {target.dtype}, but the recipe gives {recipe.dtype}"
        raise UsageError(message, "Give --dtype float32, and the model's values.")
    return replace(recipe, layout=target.layout or recipe.layout)


def images_per_file(target: Target, batch_size: int) -> int | None:
    """None where one file holds them all."""
    if target.per_file == "image" and batch_size > 1:
        message = f"the batch size is {batch_size}, but this target quantizes at batch size 1"
        raise UsageError(message, "Leave it out, and export the model with a batch of 1.")
    if target.per_file == "all":
        return None
    return 1 if FORMATS[target.format].is_picture else batch_size


def file_name(target: Target, number: int) -> str:
    return target.stem.format(number) + FORMATS[target.format].suffix


def value_warnings(target: Target, recipe: Recipe) -> list[Problem]:
    """Where the tool will not compute the recipe's values from our pixels."""
    problems: list[Problem] = []
    if target.about and target.normalises == "tool":
        problems += _pad_value_warnings(recipe)
    if target.values == "nvinfer":
        problems += _nvinfer_warnings(target, recipe)
    if target.values == "uff-ssd":
        problems += _ssd_warnings(recipe)
    return problems


def _pad_value_warnings(recipe: Recipe) -> Iterator[Problem]:
    if recipe.pad_value is None:
        return
    stand_in = values_of(recipe).of(in_channel_order(np.array([[recipe.fill]]), recipe.channels))
    if not np.allclose(stand_in, recipe.pad_value, atol=1e-6):
        message = f"no pixel gives the pad value {recipe.pad_value:g}, so the padding is "
        message += f"{spell(recipe.fill)}, the nearest colour"
        yield warning("target-values", "", message, "Pad with it at inference too.")


def _nvinfer_warnings(target: Target, recipe: Recipe) -> Iterator[Problem]:
    if len(set(recipe.std)) > 1:
        message = f"{target.about} has one scale for all channels, but the std differs by channel"
        raise UsageError(message, "Move the normalisation into the model, and give --std 1.")
    if any(recipe.mean):
        message = f"{target.about} misapplies offsets, so it will not see the recipe's values"
        hint = "Move the mean into the model, or build --for tensorrt and use `calibrate`."
        yield warning("target-values", "", message, hint)
    yield from deepstream.canvas_warnings(recipe)


def _ssd_warnings(recipe: Recipe) -> Iterator[Problem]:
    slopes = [(recipe.scale or 2 / 255) / std for std in recipe.std]
    starts = [mean / std for mean, std in zip(recipe.mean, recipe.std, strict=True)]
    same = all(math.isclose(slope, 2 / 255, rel_tol=1e-4) for slope in slopes) and (
        recipe.scale is None or all(math.isclose(start, 1, rel_tol=1e-4) for start in starts)
    )
    if not same or (recipe.channels, recipe.layout) != ("rgb", "nchw"):
        message = f"the sample computes RGB NCHW 2/255 * pixel - 1, not {values_in_words(recipe)}"
        yield warning("target-values", "", message, "Check that it suits your model.")


def count_warnings(target: Target, count: int) -> list[Problem]:
    if count >= target.advised:
        return []
    verb = "reads" if target.size else "advises"
    message = f"the set has {counted(count, 'image')}, and {target.about} {verb} {target.advised:,}"
    hint = "It exits at the end of a shorter list. " if target.size else ""
    return [warning("few-images", "", message, f"{hint}Build with --count {target.advised}.")]
