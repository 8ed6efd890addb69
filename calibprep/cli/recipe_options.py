"""From the recipe options to a recipe: the preset or file, then the model, then single options."""

import re

from calibprep.cli.options import NamedRecipe, RecipeOptions
from calibprep.models.model import ModelInput
from calibprep.problems import UsageError, warn, warning, whole_number
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import (
    MAX_SIDE,
    PartialRecipe,
    merged,
    number,
    parsed,
    size_in,
    values_in,
    without,
)
from calibprep.recipes.presets import preset_fields
from calibprep.recipes.recipe import Recipe, completed, fields_of, with_defaults
from calibprep.targets.table import target_named


def recipe_to_build(
    options: RecipeOptions, target: str | None, model: ModelInput | None, like: Recipe | None
) -> Recipe:
    """`like` is the recipe of the set that is being built again."""
    overrides = _overrides(options, model)
    is_named = options.preset is not None or options.recipe is not None
    base = fields_of(like) if like and not is_named else _base(options, overrides)
    # A preset's size is only the usual one, which a dynamic model need not be run at.
    base_has_own_size = options.preset is None and size_in(base)
    if model and model.exported_size and not size_in(overrides) and not base_has_own_size:
        width, height = model.exported_size
        overrides = PartialRecipe(width=width, height=height) | overrides
    if model and model.implied_options and not (is_named or like):
        message = f"was exported by Ultralytics, whose preprocessing is {model.implied_options}"
        warn(warning("implied-preset", model.model, message, "Add that, unless yours differs."))
    if target and (size := target_named(target).size) and not size_in(base):
        base = base | {"width": size[0], "height": size[1]}
    if model and not size_in(base | overrides if options.recipe or like else overrides):
        raise UsageError(f"its {model}, with no fixed size", "Give --size WxH.", model.model)
    recipe = completed(_merged(base, overrides, options), options.recipe or "")
    if model:
        model.check_shape(recipe.shape)
    return recipe


def stated_fields(options: NamedRecipe, model: ModelInput | None) -> PartialRecipe:
    """For checking a set, where the user may know only part of the recipe."""
    fields = _overrides(options, model)
    if options.preset or options.recipe:
        fields = with_defaults(_merged(_base(options, fields), fields, options))
        if fields["source_range"] is None:  # it belongs to the camera, not to the model
            del fields["source_range"]
        recipe = completed(fields) if size_in(fields) else None
        if recipe and model:
            model.check_shape(recipe.shape)
    elif fields.keys() & {"scale", "mean"}:
        values_in(fields)  # for its errors
    if fields.get("scale") is not None:
        fields = PartialRecipe(mean=(0.0,), std=(1.0,)) | fields
    return fields


def constants_from(settings: list[str] | None) -> dict[str, list[float]]:
    """From each NAME=V,V of --extra. Whole numbers stay whole, for lack of a model's dtype."""
    constants: dict[str, list[float]] = {}
    for setting in settings or ():
        name, _, text = setting.rpartition("=")
        if not name or name in constants:
            message = f"--extra is {setting!r}, expected NAME=V,V once for each input"
            raise UsageError(message, "For example, --extra orig_target_sizes=640,640.")
        parts = [part.strip() for part in text.strip("[]").split(",")]
        constants[name] = [
            int(part) if re.fullmatch(r"-?\d{1,18}", part) else number("--extra", part)
            for part in parts
        ]
    return constants


def describes_a_recipe(options: RecipeOptions) -> bool:
    given = {name for name, value in vars(options).items() if value is not None}
    return bool(given - {"model", "input"})


def _base(options: NamedRecipe, overrides: PartialRecipe) -> PartialRecipe:
    if options.preset is not None and options.recipe is not None:
        raise UsageError("--preset and --recipe are both given", "Give one of them.")
    if options.recipe is None:
        return preset_fields("letterbox" if options.preset is None else options.preset, overrides)
    from calibprep.recipes.configs import read_config

    fields, notes = read_config(options.recipe)
    for problem in notes:
        warn(problem)
    return fields


def _merged(base: PartialRecipe, overrides: PartialRecipe, options: NamedRecipe) -> PartialRecipe:
    has_values = (base | overrides).get("scale") is not None
    is_the_models = not vars(options).get("dtype")
    if is_the_models and not has_values and overrides.get("dtype") != "uint8":
        overrides = without(overrides, "dtype")  # pixels can still be stored for a float model
    return merged(base, overrides)


def _overrides(options: NamedRecipe, model: ModelInput | None) -> PartialRecipe:
    given = {
        name: value
        for name, value in vars(options).items()
        if name in PartialRecipe.__annotations__ and value is not None
    }
    if "fill" in given and "pad_value" in given:
        raise UsageError("--fill and --pad-value are both given", "Give one of them.")
    if options.size is not None:
        given["width"], given["height"] = size_from("--size", options.size)
    fields = parsed(given)
    if model is None:
        return fields
    fixed = model.fields()
    if (ours := size_in(fields)) and (theirs := size_in(fixed)):
        model.check("--size", dimensions(ours), dimensions(theirs))
    for name, value in fixed.items():
        model.check(name if name in ("width", "height") else f"--{name}", fields.get(name), value)
    return fixed | fields


def size_from(flag: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX\u00d7]\s*(\d{1,9}))?\s*", text)
    if not found:
        raise UsageError(
            f"{flag} is {text!r}, expected WIDTHxHEIGHT such as 640x384, or one number"
        )
    width, height = (
        whole_number(f"a side of {flag}", int(side), 1, MAX_SIDE) for side in found.groups(found[1])
    )
    return width, height
