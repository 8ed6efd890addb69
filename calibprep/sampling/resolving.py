"""The one place that settles the recipe and the batch size from the user's word and the model.

A `Recipe` is the user's last word, and one that contradicts the model is an error. A
`RecipeRequest` is only a start: the model overrules its preset or file, but not its single fields.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from calibprep.models.model import Model
from calibprep.models.tensors import TensorSpec
from calibprep.problems import UsageError, warn, warning, whole_number
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import PartialRecipe, merged, parsed, size_in, values_in, without
from calibprep.recipes.presets import preset_fields
from calibprep.recipes.recipe import (
    Recipe,
    checked_recipe,
    completed,
    fields_of,
    stated_fields,
    with_defaults,
)
from calibprep.targets.table import TARGETS, target_named


class RecipeRequest(NamedTuple):
    """A recipe as the command line asks for it: a preset or a file, and single fields on top."""

    fields: PartialRecipe
    preset: str | None = None
    file: str | None = None

    @property
    def is_named(self) -> bool:
        return self.preset is not None or self.file is not None

    @property
    def is_empty(self) -> bool:
        return not self.is_named and not self.fields


def implied_request(model: Model) -> RecipeRequest | None:
    """What the model's metadata settles, if it does."""
    if model.implied_preset is None:
        return None
    preset, fields = model.implied_preset
    return RecipeRequest(fields, preset)


def implied_options(model: Model) -> str | None:
    """The same, as options of the command line."""
    if (request := implied_request(model)) is None:
        return None
    fields = (f"--{name} {value}" for name, value in request.fields.items())
    return " ".join([f"--preset {request.preset}", *fields])


def recipe_to_build(
    request: RecipeRequest,
    model: Model | None,
    input: str | None = None,
    *,
    filled: Collection[str] = (),
    target: str | None = None,
    like: Recipe | None = None,
) -> tuple[Recipe, str | None]:
    """The whole recipe, and the name of the input that it feeds.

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
        if (options := implied_options(model)) and not (request.is_named or like):
            message = f"was exported by Ultralytics, whose preprocessing is {options}"
            warn(warning("implied-preset", str(model), message, "Add that, unless yours differs."))
    if target and (size := target_named(target).size) and not size_in(base):
        base = base | {"width": size[0], "height": size[1]}
    recipe = completed(_merged(base, overrides, request), request.file or "")
    if model and image:
        model.check_recipe_shape(image, recipe.shape)
    check_layout(request, target)
    return recipe, image.name if image else input


def expected_fields(
    given: object, model: Model | None, input: str | None = None, *, model_dtype_wins: bool = False
) -> PartialRecipe:
    """For reading a set, where the user may know only a part of the recipe, or nothing.

    `given` is None, a Recipe, a RecipeRequest or a dict of fields.
    """
    image = model.likely_image(input) if model else None
    if isinstance(given, RecipeRequest):
        return _requested_fields(given, model, image)
    fixed = model.recipe_fields(image) if model and image else PartialRecipe()
    if given is None or isinstance(given, Mapping):
        return fixed | parsed(given or {})
    recipe = checked_recipe(given)
    if model and image:
        model.check_recipe_shape(image, recipe.shape)
    return stated_fields(recipe) | fixed if model_dtype_wins else fixed | stated_fields(recipe)


def batch_size_for(model: Model | None, size: int | None) -> int | None:
    """The given size, which must suit the model, or else the model's own."""
    if size is None:
        return model.batch_size if model else None
    size = whole_number("the batch size", size, 1)
    # Of three axes the first may be no batch, which only a sample can show.
    if model and not (len(model.main_input.shape) == 3 and 3 in model.main_input.shape):
        model.check_same(model.main_input, "--batch-size", size, model.batch_size)
    return size


def check_layout(given: object, target: str | None) -> None:
    """A target that has a layout of its own overrules a recipe's, but not a single option."""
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
            model.check_recipe_shape(image, recipe.shape)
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
    """The single fields, and those that the model fixes. The two must agree."""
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
    """`stated` are the fields of the recipe file, or of the set that is being built again."""
    changes = [
        f"{name} {value} in place of {stated.get(name)}"
        for name, value in model.recipe_fields(image).items()
        if stated.get(name) not in (None, value) and name not in request.fields
    ]
    if changes:
        message = f"is overruled by {model}, whose {image}: {', '.join(changes)}"
        hint = "Check that this recipe is meant for this model."
        warn(warning("recipe-overruled", request.file or "--like", message, hint))
