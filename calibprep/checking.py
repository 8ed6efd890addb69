"""The public `validate`, which takes a TensorRT cache as well as a set, and `report`."""

import os
from dataclasses import replace
from typing import Any

from calibprep.models.model import Model, optional_model
from calibprep.problems import StrPath, UsageError, boolean, checked_path
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.options import check_known
from calibprep.sampling.resolving import (
    RECIPE_OPTIONS,
    RecipeRequest,
    asked_recipe,
    batch_size_for,
    expected_fields,
)
from calibprep.sets.inventory import Expected
from calibprep.system.workers import Progress
from calibprep.targets.table import target_named
from calibprep.tensorrt.cache import is_cache
from calibprep.validation import Validation, examine


def validate(
    path: StrPath,
    *,
    width: int | None = None,
    height: int | None = None,
    recipe: Any = None,
    target: str | None = None,
    batch_size: int | None = None,
    model: StrPath | None = None,
    input: str | None = None,
    tensorrt: str | int | None = None,
    against: StrPath | None = None,
    strict: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Validation:
    """Find every problem in a set or a cache, as in `validate("calib").problems`.

    Args:
        path: A set of ours, calibration data made elsewhere, or a TensorRT calibration cache.
        width, height: The size that the images should have.
        recipe: The model's preprocessing, which must be able to give these values.
        target: The tool that will read the set, whose rules are then checked too.
        batch_size: The model's batch size.
        model, input: An ONNX or TFLite file that the data must suit, and its image input.
        tensorrt: For a cache, the version that will read it, such as "8.5.2".
        against: For a cache, a set from which its ranges are computed again. It needs `model`.
        strict: Whether a warning, too, makes the result not `ok`.
        progress: A function that gets how many samples are done, and of how many.
        options: `preset`, `size` and the other options of a recipe, as for `build`.
    """
    strict, loaded = boolean("strict", strict), optional_model(model)
    if (width is None) != (height is None):
        raise UsageError("only one of width and height is given", "Give both, or neither.")
    if width is not None:
        options["size"] = width, height
    expected = _expectation(recipe, options, loaded, input, target, batch_size)
    if _is_meant_as_cache(path, tensorrt, against):
        from calibprep.tensorrt.cache_checks import validate_cache

        found = validate_cache(
            path,
            model=loaded,
            tensorrt=tensorrt,
            against=against,
            recipe=RecipeRequest(expected.fields),
            progress=progress,
        )
    else:
        found, _ = examine(path, expected, progress)
    return replace(found, is_strict=strict)


def report(
    path: StrPath,
    output: StrPath,
    *,
    recipe: Any = None,
    target: str | None = None,
    batch_size: int | None = None,
    model: StrPath | None = None,
    input: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Validation:
    """Show a set's problems, and what the model will see, as in `report("calib", "report.html")`.

    Args:
        output: The file to write: an HTML page, or a PNG of the images alone.
        path, recipe, target, batch_size, model, input, progress, options: As for `validate`.
    """
    from calibprep.pages.page import write_report

    expected = _expectation(recipe, options, optional_model(model), input, target, batch_size)
    return write_report(path, checked_path("the output", output), expected, progress)


def _expectation(
    recipe: object,
    options: dict[str, Any],
    model: Model | None,
    input: str | None,
    target: str | None,
    batch_size: int | None,
) -> Expected:
    check_known(options, RECIPE_OPTIONS)
    asked = asked_recipe(recipe, options)
    image = model.likely_image(input) if model else None
    if model and image and isinstance(asked, Recipe):
        model.check_same(image, "the recipe's dtype", asked.dtype, image.dtype)
    return Expected(
        expected_fields(asked, model, input),
        target_named(target) if target else None,
        batch_size_for(model if image else None, batch_size),
        image.name if image else input,
        model,
    )


def _is_meant_as_cache(path: StrPath, tensorrt: object, against: object) -> bool:
    """Tells whether the user means a cache, even a damaged one.

    A model's suffix counts too, because the cache's reader then says where a model belongs.
    """
    path = checked_path("the set", path)
    suffixes = ".cache", ".table", ".onnx", ".tflite"
    is_named_so = path.suffix.lower() in suffixes and os.path.isfile(path)
    return is_named_so or is_cache(path) or tensorrt is not None or against is not None
