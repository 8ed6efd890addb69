"""The samples that `convert` is given, from files or from an iterable, with their recipe."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from calibprep.problems import DataError, Problem, StrPath, UsageError, one_of, warning
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.fields import PartialRecipe, size_in
from calibprep.recipes.recipe import Recipe, completed, plain_pixels
from calibprep.recipes.values import DTYPES
from calibprep.sampling.shaping import Shaping
from calibprep.sets import manifest
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.opening import take_inventory
from calibprep.sets.publishing import check_apart
from calibprep.sets.reading import SetReader
from calibprep.stream import BatchStream
from calibprep.stream.stored import departures_from
from calibprep.system.arrays import UNNAMED, Input, Sample
from calibprep.validation.fitness import intended_recipe

_VALUE_FIELDS = ("channels", "layout", "dtype", "scale", "mean", "std")


class Given(NamedTuple):
    samples: Iterator[tuple[Sample, manifest.Image]]  # a recipe's array is still as it was stored
    total: int  # or 0, if it is not known
    recipe: Recipe | None = None
    recipe_so_far: Recipe | None = None  # the one whose tensors the samples are
    content: manifest.Manifest | None = None
    warnings: tuple[Problem, ...] = ()


def from_files(path: StrPath, output: StrPath, stated: PartialRecipe, shaping: Shaping) -> Given:
    expected = Expected(
        stated, input_name=shaping.asked_name, model=shaping.model, takes_any_form=True
    )
    reader = _opened(path, output, expected)
    content = reader.inventory.manifest
    recipe, so_far, oddities = _recipes(reader, expected, path)
    if content:
        shaping.constants = content.constants | shaping.constants
    forms = [column.served for column in content.columns] if content else reader.forms
    renamed = _renamed(forms, reader.inventory.name, shaping, expected.model_inputs)
    warnings = reader.warnings + oddities + _settle(list(renamed.values()), recipe, shaping)

    def samples() -> Iterator[tuple[Sample, manifest.Image]]:
        for index, arrays in enumerate(reader):
            sample = {form.name: arrays[name] for name, form in renamed.items()}
            entry = reader.entry(index)
            entry = msgspec.structs.replace(entry) if content else _entry(entry.source, recipe)
            yield sample | shaping.constants, entry

    return Given(samples(), reader.inventory.count, recipe, so_far, content, tuple(warnings))


def _opened(path: StrPath, output: StrPath, expected: Expected) -> SetReader:
    inventory = take_inventory(path, expected)
    check_apart(output, {file.path for each in inventory.inputs for file in each.files})
    if inventory.manifest and Path(output).resolve().is_relative_to(inventory.root.resolve()):
        message = "lies inside the set that is converted, which is never changed"
        raise UsageError(message, "Give a folder beside it.", output)
    reader = SetReader(inventory, path)
    for problem in reader.warnings:
        if problem.code == "unchecked-input" and problem.file.lower().endswith(".raw"):
            message = "is raw data for a further input, and does not say its shape"
            raise UsageError(message, "Save the inputs as NPY or NPZ files.", problem.file)
    return reader


def _renamed(
    forms: list[Input], main: str, shaping: Shaping, model_inputs: list[str]
) -> dict[str, Input]:
    """By its old name, each input that no constant replaces. An only one takes the asked name."""
    kept = [form for form in forms if form.name not in shaping.constants]
    is_misnamed = shaping.asked_name and len(kept) == 1 and main not in model_inputs
    if main == UNNAMED or is_misnamed:
        return {form.name: form._replace(name=shaping.name) for form in kept}
    shaping.name = main
    return {form.name: form for form in kept}


def _settle(given: list[Input], recipe: Recipe | None, shaping: Shaping) -> list[Problem]:
    """Fix the set's inputs. A recipe makes only one, so warn of a twin that it leaves behind."""
    if recipe is None:
        shaping.fix(given)
        return []
    image = manifest.input_of(recipe, shaping.name)
    shaping.fix([image if form.name == image.name else form for form in given], image.name)
    original = next((each for each in given if each.name == image.name), None)
    if original is None or not recipe.scale or image.has_form_of(original):
        return []
    twins = [each.name for each in given if each is not original and each.has_form_of(original)]
    if not twins:
        return []
    message = f"the recipe is applied only to {image.name}, and not to {some(twins)}"
    hint = "If it is meant for all, apply it yourself, and convert the finished arrays."
    return [warning("no-values", "", message, hint)]


def _recipes(
    reader: SetReader, expected: Expected, path: StrPath
) -> tuple[Recipe | None, Recipe | None, list[Problem]]:
    """The new set's recipe, the one whose tensors are stored, and what is odd about them."""
    inventory, content, served = reader.inventory, reader.inventory.manifest, reader.main_form
    if content and content.recipe:
        intended = intended_recipe(inventory, expected)
        # The canvas is in the pixels for good, so the set's own stays on record.
        recipe = replace(
            content.recipe, **{name: getattr(intended, name) for name in _VALUE_FIELDS}
        )
        oddities = [replace(each, file="") for each in departures_from(content, intended, path)]
        return recipe, reader.stored_recipe, oddities  # with no path, as a manifest holds none
    if inventory.is_picture and (not content or expected.fields.keys() & _VALUE_FIELDS):
        recipe = intended_recipe(inventory, expected)
        if inventory.channels == 1 and "channels" not in expected.fields:
            recipe = replace(recipe, channels="gray")
        return recipe, reader.stored_recipe, []
    # The arrays as they were given, before a target changed their layout or their dtype.
    inventory = replace(inventory, shape=served.shape, dtype=served.dtype, layout=served.layout)
    if not (served.layout and expected.fields.get("scale")):
        _check_nothing_is_asked(inventory, expected, path)
        return None, None, []
    recipe = intended_recipe(inventory, expected)
    return recipe, _so_far(recipe, served), _order_warnings(recipe, served)


def _check_nothing_is_asked(inventory: Inventory, expected: Expected, path: StrPath) -> None:
    """Samples without a recipe are stored as they are. A model's demands are checked elsewhere."""
    channels = "gray" if inventory.channels == 1 else "rgb"
    as_they_are = {"channels": channels, "layout": inventory.layout, "dtype": inventory.dtype}
    for name in ("scale", *_VALUE_FIELDS):
        asked = expected.fields.get(name)
        is_the_models = expected.model and (name in ("layout", "dtype") or asked == "gray")
        if asked not in (None, as_they_are.get(name)) and not is_the_models:
            form = f"{dimensions(inventory.shape)} {inventory.dtype}"
            message = f"has samples of {form} and no recipe, so --{name} cannot be applied"
            hint = "Leave it out, or say which values the images have, with --preset or --scale."
            if not inventory.layout:
                hint = "Leave it out. If these are grey images, give --size and --channels gray."
            raise UsageError(message, hint, path)


def _order_warnings(recipe: Recipe, form: Input) -> list[Problem]:
    if form.dtype != "uint8" or recipe.channels != "bgr":
        return []
    message = "the pixels are taken to be BGR already, as arrays do not say their channel order"
    hint = "If they are RGB, convert them to --format png first."
    return [warning("assumed-order", "", message, hint)]


def _so_far(recipe: Recipe, form: Input) -> Recipe:
    """uint8 arrays are still pixels, and floats are the recipe's values already."""
    base = plain_pixels(recipe) if form.dtype == "uint8" else recipe
    if form.layout and form.dtype in DTYPES:
        so_far = replace(base, layout=form.layout, dtype=form.dtype)
        if so_far.shape == form.shape:
            return so_far
    message = f"the samples are {dimensions(form.shape)} {form.dtype}, "
    message += f"but the recipe gives {dimensions(recipe.shape)} {recipe.dtype}"
    raise UsageError(message, "Correct the recipe, or leave it out to store them as they are.")


def from_iterable(data: Any, stated: PartialRecipe, shaping: Shaping) -> Given:
    is_one_number = isinstance(data, np.ndarray) and not data.ndim
    if is_one_number or isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        message = f"the data is a {type(data).__name__}, expected a path or an iterable of samples"
        raise UsageError(message, "For one dict of whole arrays, give a dict for each sample.")
    count = len(data) if isinstance(data, Sized) else 0
    if isinstance(data, BatchStream):
        count, data = count * data.batch_size, chain.from_iterable(map(_samples_in, data))
    recipe = completed(stated) if size_in(stated) else None
    # The model must suit what a recipe makes of the samples, and not the samples themselves.
    reading = Shaping(None, None, shaping.name) if recipe else shaping
    names = (f"sample {number}" for number in itertools.count())
    samples = (
        (reading.sample(each, name) | shaping.constants, name)
        for each, name in zip(data, names, strict=False)
    )
    if (first := next(samples, None)) is None:
        raise DataError(
            "too-few", "", "the iterable gives no sample", "A generator runs only once."
        )
    so_far, warnings = None, []
    if recipe:
        given = {form.name: form for form in reading.inputs}
        image = max(given.values(), key=lambda form: (bool(form.layout), form.nbytes))
        if shaping.asked_name:
            image = given[one_of("the image's input", shaping.asked_name, given)]
        shaping.name, so_far = image.name, _so_far(recipe, image)
        warnings = _order_warnings(recipe, image) + _settle(reading.inputs, recipe, shaping)
    entries = ((sample, _entry(name, recipe)) for sample, name in chain([first], samples))
    return Given(entries, count, recipe, so_far, None, tuple(warnings))


def _samples_in(batch: Any) -> Iterable[Any]:
    if not isinstance(batch, dict):
        return list(batch)
    return [dict(zip(batch, arrays, strict=True)) for arrays in zip(*batch.values(), strict=True)]


def _entry(name: str, recipe: Recipe | None) -> manifest.Image:
    if recipe is None:
        return manifest.Image(name, None, None, "", None, "", "")
    whole = manifest.Box(0, 0, recipe.width, recipe.height)
    return manifest.Image(name, recipe.width, recipe.height, "", whole, "", "")
