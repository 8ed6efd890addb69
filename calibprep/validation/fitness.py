"""Whether a set suits the recipe, the batch size and the target that it is meant for."""

from calibprep.models.model import Model
from calibprep.problems import Problem, error, warning
from calibprep.problems.wording import counted, dimensions
from calibprep.recipes.comparing import TENSOR_ASPECTS, differences
from calibprep.recipes.doubts import doubts
from calibprep.recipes.fields import MAX_SIDE, PartialRecipe, merged, without
from calibprep.recipes.recipe import Recipe, completed, fields_of, values_of
from calibprep.recipes.values import DTYPES, Values, channel_count, pixel_values
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.manifest import Manifest
from calibprep.sets.own import surrounding_problems
from calibprep.targets.table import Target
from calibprep.validation.for_target import target_problems


def intended_recipe(inventory: Inventory, expected: Expected) -> Recipe:
    """What the user says, completed from the manifest or the data."""
    base = fields_of(inventory.recipe) if inventory.recipe else _evident(inventory)
    stated = expected.fields
    if not (base | stated).get("scale") and stated.get("dtype") != "uint8":
        stated = without(stated, "dtype")  # a model says that it takes floats, but not which
    becomes_grey = stated.get("channels") == "gray" and base.get("channels") != "gray"
    return completed(merged(without(base, "mean", "std") if becomes_grey else base, stated))


def _evident(inventory: Inventory) -> PartialRecipe:
    width, height = (min(max(side, 1), MAX_SIDE) for side in inventory.size)
    fields: PartialRecipe = {"width": width, "height": height}
    if inventory.layout and not inventory.is_picture:
        is_grey = inventory.channels == 1
        fields |= {"layout": inventory.layout, "channels": "gray" if is_grey else "rgb"}
    return fields


def stored_values(inventory: Inventory, expected: Expected) -> Values | None:
    """The values that the stored numbers should be, if they are known."""
    if inventory.manifest and inventory.recipe:
        return values_of(inventory.manifest.stored_recipe)
    recipe = intended_recipe(inventory, expected)
    if inventory.is_picture:
        return pixel_values("gray" if inventory.shape[2] == 1 else "rgb")
    if expected.target and expected.target.normalises == "tool":
        was_built_for_it = inventory.manifest and inventory.manifest.tool == expected.target
        is_other_input = was_built_for_it and inventory.format != expected.target.format
        return None if is_other_input else pixel_values(recipe.channels)
    return values_of(recipe) if recipe.dtype else None


def stated_fill(inventory: Inventory, expected: Expected) -> tuple[int, int, int] | None:
    """The padding to look for in the pixels. That of a set of ours is known without looking."""
    if inventory.recipe or not expected.fields.keys() & {"fit", "fill", "pad_value"}:
        return None
    recipe = intended_recipe(inventory, expected)
    return recipe.fill if recipe.fit == "letterbox" or recipe.crop_fraction > 1 else None


def fitness_problems(inventory: Inventory, expected: Expected) -> list[Problem]:
    content, target, problems = inventory.manifest, expected.target, []
    if content:
        problems += surrounding_problems(inventory, target or content.tool)
        target = target or (content.tool if content.target else None)
    if content and content.recipe:
        intended, dtype = intended_recipe(inventory, expected), expected.fields.get("dtype")
        if dtype not in (None, "uint8") and intended.scale is None:
            message = f"the set has no values, but {dtype} is expected"
            make = error if content.recipe.dtype else warning
            problems.append(make("no-values", "", message, "Build it with a --preset or --scale."))
        problems += departures(content, intended, is_converted=False)
    elif content and inventory.layout and not expected.model:
        problems += _form_problems(inventory, target or content.tool, expected.fields)
    if inventory.recipe or "scale" in expected.fields:
        problems += doubts(values_of(inventory.recipe or intended_recipe(inventory, expected)))
    if target:
        problems += target_problems(inventory, target)
    if inventory.dtype == "float64" or (not content and inventory.dtype in ("int32", "int64")):
        make = error if target and not content else warning
        message = f"the values are {inventory.dtype}, but models take {', '.join(DTYPES)}"
        problems.append(make("wrong-dtype", "", message, "Cast them with astype."))
    if expected.model:
        problems += _model_problems(inventory, expected.model, expected.input_name)
    return problems + _batch_problems(inventory, target, expected.batch_size)


def _form_problems(inventory: Inventory, target: Target, stated: PartialRecipe) -> list[Problem]:
    """For a set of ours that has no recipe to compare. A tool may want its own form."""
    faults = []
    if "channels" in stated and channel_count(stated["channels"]) != inventory.channels:
        faults.append(("wrong-shape", stated["channels"]))
    if target.normalises == "data":
        if not target.layout and stated.get("layout") not in (None, inventory.layout):
            faults.append(("wrong-layout", stated["layout"].upper()))
        if stated.get("dtype") not in (None, inventory.dtype):
            faults.append(("wrong-dtype", str(stated["dtype"])))
    found = f"the samples are {dimensions(inventory.shape)} {inventory.dtype}"
    hint = "Make them in the model's form, or correct the options."
    return [error(code, "", f"{found}, expected {wanted}", hint) for code, wanted in faults]


def _model_problems(inventory: Inventory, model: Model, image: str | None) -> list[Problem]:
    content = inventory.manifest
    if content and content.inputs:
        served = [column.served for column in content.columns]
        return model.problems(served, inventory.name if content.recipe else None)
    if image is None:
        return model.problems([each.form for each in inventory.inputs])
    # The recipe's fields have compared the image already. Only an archive names other inputs.
    is_unnamed = inventory.others and not inventory.files[0].member
    if is_unnamed or len(model.inputs) == 1:
        return []
    return model.problems([each.form for each in inventory.others], known=[image])


def _batch_problems(
    inventory: Inventory, target: Target | None, batch_size: int | None
) -> list[Problem]:
    if batch_size is None:
        return []
    count, problems = inventory.count, []
    sizes = {file.count for file in inventory.files if file.is_readable} - {batch_size}
    if target and target.feeds_whole_files and sizes:
        message = f"{target.about} feeds whole files: {max(sizes)} images, not {batch_size}"
        problems.append(error("wrong-shape", "", message, "Build it at the model's batch size."))
    if 0 < count < batch_size:
        message = f"{counted(count, 'image')} are too few for a batch of {batch_size}"
        problems.append(error("too-few", "", message, "Add images."))
    elif count % batch_size:
        message = f"{counted(count, 'image')} do not divide into batches of {batch_size}"
        hint = "A stream drops the rest, but some tools crash on it."
        problems.append(warning("remainder", "", message, hint))
    return problems


def departures(content: Manifest, recipe: Recipe, is_converted: bool) -> list[Problem]:
    """Where a set of ours differs from a recipe.

    `is_converted` is for a reader that gives it the recipe's layout, and pixels its values.
    """
    problems = []
    for aspect, built, wanted in differences(content.recipe, recipe):
        lacks_colour = aspect == "channels" and content.stored_recipe.channels == "gray"
        if is_converted:
            can_change = aspect == "layout" or (content.holds_pixels and not lacks_colour)
        else:
            can_change = content.recipe.dtype is None
        if (aspect in TENSOR_ASPECTS and can_change) or (aspect == "size" and not is_converted):
            continue  # another size is reported with the inventory
        changes_values = aspect in (*TENSOR_ASPECTS, "size", "source_range")
        code = {"layout": "wrong-layout", "fill": "padding-colour"}.get(aspect, "recipe-mismatch")
        versus = "but the given recipe has" if is_converted else "expected"
        message = f"the set was built with {aspect} {built}, {versus} {wanted}"
        hint = "Build it again, or give the recipe that it was built with."
        problems.append((error if changes_values else warning)(code, "", message, hint))
    return problems
