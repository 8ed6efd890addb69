"""The public `validate`, which takes a TensorRT cache as well as a set."""

import os
from dataclasses import replace

from calibprep.models.model import inputs_at, likely_image
from calibprep.problems import StrPath, UsageError, boolean, checked_path, whole_number
from calibprep.recipes.fields import PartialRecipe, parsed
from calibprep.recipes.recipe import Recipe, checked_recipe, stated_fields
from calibprep.sampling.shaping import batch_size_for
from calibprep.sets.inventory import Expected
from calibprep.system.workers import Progress
from calibprep.targets.table import target_named
from calibprep.tensorrt.cache import is_cache
from calibprep.tensorrt.cache_checks import validate_cache
from calibprep.validation import Validation, examine


def validate(
    path: StrPath,
    *,
    width: int | None = None,
    height: int | None = None,
    recipe: Recipe | None = None,
    target: str | None = None,
    batch_size: int | None = None,
    model: StrPath | None = None,
    input: str | None = None,
    tensorrt: str | int | None = None,
    against: StrPath | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Find every problem in a set or a cache, as in `validate("calib").problems`.

    Args:
        path: A set of ours, calibration data made elsewhere, or a TensorRT calibration cache.
        width, height: The size that the images should have.
        recipe: The model's preprocessing, which must be able to give these values.
        target: The tool that will read the set, whose rules are then checked too.
        batch_size: The model's batch size.
        model, input: An ONNX file that the data must suit, and the name of the image's input.
        tensorrt: For a cache, the version that will read it, such as "8.5.2".
        against: For a cache, a set from which its ranges are computed again. It needs `model`.
        strict: Whether a warning, too, makes the result not `ok`.
        progress: A function that gets how many samples are done, and of how many.
    """
    fields = stated_fields(checked_recipe(recipe)) if recipe else PartialRecipe()
    if (width is None) != (height is None):
        raise UsageError("only one of width and height is given", "Give both, or neither.")
    if width is not None:
        fields |= parsed({"width": width, "height": height})
    if batch_size is not None:
        batch_size = whole_number("the batch size", batch_size, 1)
    if is_meant_as_cache(path, tensorrt, against):
        found = validate_cache(
            path, model=model, tensorrt=tensorrt, against=against, recipe=fields, progress=progress
        )
    else:
        inputs = inputs_at(model)
        if image := likely_image(inputs, input):
            if recipe:
                image.check_shape(recipe.shape)
            fixed = image.fields()
            image.check("width", width, fixed.get("width"))
            image.check("height", height, fixed.get("height"))
            fields, batch_size = fields | fixed, batch_size_for([image], batch_size)
        tool = target_named(target) if target else None
        expected = Expected(fields, tool, batch_size, image.name if image else input, inputs)
        found = examine(path, expected, progress)[0]
    return replace(found, _is_strict=boolean("strict", strict))


def is_meant_as_cache(path: StrPath, tensorrt: object, against: object) -> bool:
    """A cache's own options and suffixes count too, so that a damaged one is judged as a cache."""
    path = checked_path("the set", path)
    is_named_so = path.suffix.lower() in (".cache", ".table") and os.path.isfile(path)
    return is_named_so or is_cache(path) or tensorrt is not None or against is not None
