"""The one place that settles the recipe and the batch size from the user's word and the model.

A `Recipe` is the user's last word, and one that contradicts the model is an error. A
`RecipeRequest` is only a start: the model overrules its preset or file, but not its single fields.
"""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from calibprep.models.model import Model
from calibprep.models.tensors import TensorSpec
from calibprep.problems import UsageError, warn, warning, whole_number
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.fields import (
    MAX_SIDE,
    PartialRecipe,
    merged,
    parsed,
    size_in,
    values_in,
    without,
)
from calibprep.recipes.presets import preset_fields
from calibprep.recipes.recipe import (
    Recipe,
    completed,
    fields_of,
    stated_fields,
    with_defaults,
)
from calibprep.sources import as_list
from calibprep.system.arrays import Input
from calibprep.targets.table import TARGETS, target_named

RECIPE_OPTIONS = {"preset", "size", *PartialRecipe.__annotations__} - {"width", "height"}


class RecipeRequest(NamedTuple):
    """A recipe as options ask for it: a preset or a file, and single fields on top."""

    fields: PartialRecipe
    preset: str | None = None
    file: str | None = None

    @property
    def is_named(self) -> bool:
        return self.preset is not None or self.file is not None


NO_RECIPE = RecipeRequest({})


def asked_recipe(recipe: object, options: Mapping[str, Any]) -> Recipe | RecipeRequest:
    """Joins a Recipe, a recipe's file or None with those of the options that describe a recipe."""
    given = {name: options[name] for name in RECIPE_OPTIONS if options.get(name) is not None}
    if isinstance(recipe, Recipe | RecipeRequest):
        if given:
            message = f"{some(given)} is given beside a Recipe, which is complete"
            raise UsageError(message, "Set it in that Recipe instead.")
        return recipe
    if not isinstance(recipe, str | os.PathLike | None):
        hint = "Give Recipe(...), Recipe.preset(name), a recipe's file, or your own function."
        raise UsageError(f"recipe is {recipe!r}, expected a Recipe or a transform", hint)
    preset = given.pop("preset", None)
    if preset is not None and recipe is not None:
        raise UsageError("--preset and --recipe are both given", "Give one of them.")
    if "fill" in given and "pad_value" in given:
        raise UsageError("--fill and --pad-value are both given", "Give one of them.")
    if "size" in given:
        given["width"], given["height"] = size_from("--size", given.pop("size"))
    return RecipeRequest(parsed(given), preset, None if recipe is None else os.fspath(recipe))


def size_from(flag: str, given: Any) -> tuple[int, int]:
    """Takes "640x384", a width and a height, or one side of a square."""
    text = "x".join(map(str, as_list(given)))
    found = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX\u00d7]\s*(\d{1,9}))?\s*", text)
    if not found:
        message = f"{flag} is {given!r}, expected WIDTHxHEIGHT such as 640x384, or one number"
        raise UsageError(message)
    width, height = (
        whole_number(f"a side of {flag}", int(side), 1, MAX_SIDE) for side in found.groups(found[1])
    )
    return width, height


def implied_request(model: Model) -> RecipeRequest | None:
    """Gives the recipe that a model's metadata settles, if it does."""
    if model.implied_preset is None:
        return None
    preset, fields = model.implied_preset
    return RecipeRequest(fields, preset)


def with_implied(
    given: Recipe | RecipeRequest, model: Model | None
) -> tuple[Recipe | RecipeRequest, list[str]]:
    """Takes the recipe from the model's metadata, with a note, unless the user named the values."""
    implied = implied_request(model) if model else None
    if not implied or isinstance(given, Recipe) or given.is_named or "scale" in given.fields:
        return given, []
    flags = "".join(f" --{name} {value}" for name, value in implied.fields.items())
    note = f"The model's metadata settles the recipe, so --preset {implied.preset}{flags} is used."
    return implied._replace(fields=implied.fields | given.fields), [note]


def recipe_to_build(
    request: RecipeRequest,
    model: Model | None,
    input: str | None = None,
    *,
    filled: Collection[str] = (),
    target: str | None = None,
    like: Recipe | None = None,
) -> tuple[Recipe, str | None]:
    """Gives the whole recipe, and the name of the input that it feeds.

    Constants have `filled` other inputs. `like` is the recipe of a set that is being built again.
    """
    image = model.image_input(input, filled) if model else None
    overrides = _overrides(request, model, image)
    base = fields_of(like) if like and not request.is_named else _base(request, overrides)
    if model and image:
        # A preset's size is only the usual one, which a dynamic model need not be run at.
        own = PartialRecipe() if request.preset else base
        _warn_if_overruled(request, own, model, image)
        overrides = _with_a_size(overrides, own, model, image)
    if target and (size := target_named(target).size) and not size_in(base):
        base = base | {"width": size[0], "height": size[1]}
    recipe = completed(_merged(base, overrides, request), request.file or "")
    check_layout(request, target)
    return recipe, image.name if image else input


def expected_fields(
    given: Recipe | RecipeRequest, model: Model | None, input: str | None = None
) -> PartialRecipe:
    """Gives what is known of a set's recipe, which may be only a part of it, or nothing."""
    image = model.likely_image(input) if model else None
    if isinstance(given, RecipeRequest):
        return _requested_fields(given, model, image)
    if not (model and image):
        return stated_fields(given)
    model.check_fit([Input(image.name, given.shape, image.dtype)])
    return model.recipe_fields(image) | stated_fields(given)


def batch_size_for(model: Model | None, size: int | None) -> int | None:
    """Checks the given batch size against the model, or else gives the model's own."""
    if size is None:
        return model.batch_size if model else None
    size = whole_number("the batch size", size, 1)
    # Of three axes the first may be no batch, which only a sample can show.
    if model and not (len(model.main_input.shape) == 3 and 3 in model.main_input.shape):
        model.check_same(model.main_input, "--batch-size", size, model.batch_size)
    return size


def check_layout(given: object, target: str | None) -> None:
    """Refuses a --layout that the target cannot read. A recipe's layout just gives way."""
    asked = given.fields.get("layout") if isinstance(given, RecipeRequest) else None
    fixed = TARGETS[target].layout if target and target in TARGETS else None
    if fixed and asked not in (None, fixed):
        raise UsageError(f"--layout is {asked}, but {target} reads {fixed}", "Leave --layout out.")


def _requested_fields(
    request: RecipeRequest, model: Model | None, image: TensorSpec | None
) -> PartialRecipe:
    fields = _overrides(request, model, image)
    if request.is_named:
        base = _base(request, fields)
        fields = with_defaults(_merged(base, fields, request))
        if fields["source_range"] is None:  # it belongs to the camera, not to the model
            del fields["source_range"]
        recipe = completed(fields) if size_in(fields) else None
        if recipe and model and image:
            model.check_fit([Input(image.name, recipe.shape, image.dtype)])
            _warn_if_overruled(request, base if request.file else {}, model, image)
    elif fields.keys() & {"scale", "mean"}:
        values_in(fields)  # for its errors
    if fields.get("scale") is not None:
        fields = PartialRecipe(mean=(0.0,), std=(1.0,)) | fields
    return fields


def _base(request: RecipeRequest, overrides: PartialRecipe) -> PartialRecipe:
    if request.file is None:
        return preset_fields("letterbox" if request.preset is None else request.preset, overrides)
    from calibprep.recipes.configs import read_config

    fields, notes = read_config(request.file)
    for problem in notes:
        warn(problem)
    return fields


def _overrides(
    request: RecipeRequest, model: Model | None, image: TensorSpec | None
) -> PartialRecipe:
    """Joins the user's single fields with those that the model fixes. The two must agree."""
    if not (model and image):
        return request.fields
    fixed = model.recipe_fields(image)
    if (asked := size_in(request.fields)) and (fixed_size := size_in(fixed)):
        model.check_same(image, "--size", dimensions(asked), dimensions(fixed_size))
    for name, value in fixed.items():
        option = name if name in ("width", "height") else f"--{name}"
        model.check_same(image, option, request.fields.get(name), value)
    return fixed | request.fields


def _with_a_size(
    overrides: PartialRecipe, own: PartialRecipe, model: Model, image: TensorSpec
) -> PartialRecipe:
    if size_in(own | overrides):
        return overrides
    if model.exported_size is None:
        raise UsageError(f"its {image}, with no fixed size", "Give --size WxH.", model.path)
    width, height = model.exported_size
    return PartialRecipe(width=width, height=height) | overrides


def _merged(base: PartialRecipe, overrides: PartialRecipe, request: RecipeRequest) -> PartialRecipe:
    has_values = (base | overrides).get("scale") is not None
    dtype_comes_from_model = "dtype" not in request.fields
    if dtype_comes_from_model and not has_values and overrides.get("dtype") != "uint8":
        overrides = without(overrides, "dtype")  # pixels can still be stored for a float model
    return merged(base, overrides)


def _warn_if_overruled(
    request: RecipeRequest, stated: PartialRecipe, model: Model, image: TensorSpec
) -> None:
    """Warns if the model overrules the `stated` fields of a recipe file or of a recorded set."""
    changes = [
        f"{name} {value} in place of {stated.get(name)}"
        for name, value in model.recipe_fields(image).items()
        if stated.get(name) not in (None, value) and name not in request.fields
    ]
    if changes:
        message = f"is overruled by {model}, whose {image}: {', '.join(changes)}"
        hint = "Check that this recipe is meant for this model."
        warn(warning("recipe-overruled", request.file or "--like", message, hint))
