"""`convert` makes a set of finished samples, with no photo and no second resize.

It reads them once, front to back, as a generator or a compressed file allows nothing else. So it
uses the sets' reader directly: `open_samples` would first read and keep them all.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibprep.building.assembly import Assembly, BuildResult
from calibprep.formats import axes
from calibprep.problems import DataError, Problem, StrPath, UsageError, boolean, one_of, warning
from calibprep.problems.wording import counted, dimensions, some
from calibprep.recipes.fields import PartialRecipe
from calibprep.recipes.recipe import Recipe, completed, plain_pixels, values_of
from calibprep.recipes.values import DTYPES
from calibprep.sampling.options import MAX_COUNT, Options, check_known
from calibprep.sampling.picking import remainder_warning
from calibprep.sampling.preprocessing import SampleSpec
from calibprep.sampling.regions import Origin
from calibprep.sampling.resolving import RECIPE_OPTIONS, check_layout, expected_fields
from calibprep.sets import manifest
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.opening import take_inventory
from calibprep.sets.writing import publishing
from calibprep.stream import BatchStream
from calibprep.stream.stored import Recasting, SetReader, departures_from
from calibprep.system.arrays import UNNAMED, Input, Sample, image_among
from calibprep.system.files import check_output, naming
from calibprep.system.workers import Progress, Workers, usable_cores
from calibprep.targets.rules import choose_target
from calibprep.validation import audit
from calibprep.validation.audit import ImageFigures, measure
from calibprep.validation.fitness import intended_recipe
from calibprep.version import __version__

# Warnings about a set's target, its batches or its final samples. The new set gets its own.
_FOUND_AGAIN = (
    "implausible-values target-values target-canvas few-images remainder "
    "duplicate near-duplicates wrong-dtype"
).split()

_VALUE_FIELDS = ("channels", "layout", "dtype", "scale", "mean", "std")


class _GivenSamples(NamedTuple):
    samples: Iterator[tuple[Origin, Sample]]  # a recipe's array is still as it was stored
    total: int  # or 0, if it is not known
    recipe: Recipe | None = None
    current_recipe: Recipe | None = None  # the one whose tensors the samples are
    content: manifest.Manifest | None = None
    warnings: tuple[Problem, ...] = ()

    @property
    def claimed_recipe(self) -> Recipe | None:
        """The recipe that only the user vouches for, which is checked before it is recorded."""
        is_on_record = self.content and self.content.recipe
        has_values = self.current_recipe and self.current_recipe.scale
        return self.current_recipe if has_values and not is_on_record else None


def convert(
    data: StrPath | Iterable[Any],
    output: StrPath,
    recipe: Any = None,
    *,
    format: str | None = None,
    target: str | None = None,
    force: bool = False,
    **options: Any,
) -> BuildResult:
    """Write finished samples as a set, as in `convert("calib", "calib_hailo", target="hailo")`.

    Args:
        data: A set, tensors made elsewhere, or any iterable of samples. A sample is an array, or
            a dict of arrays by input name, of any rank and numeric dtype and with no batch axis.
        output: The folder to write. It appears whole or not at all.
        recipe: The values to give to pixels, or those that tensors from elsewhere have already.
        format, target: The format ("npy" by default), or the tool that will read the set.
        force: Whether to replace a set that calibprep wrote.
        options: `batch_size` (by default the set's own), `extra`, `model`, `input`, `progress`,
            and `preset` with the other options of a recipe, all as for `build`.
    """
    check_known(options, {*RECIPE_OPTIONS, "batch_size", "extra", "model", "input", "progress"})
    chosen = Options.of(options | {"recipe": recipe})
    if chosen.transform:
        raise UsageError("a transform is for photos, not for finished samples", "Use `build`.")
    asked, model, input, batch_size = chosen.recipe, chosen.model, chosen.input, chosen.batch_size
    check_layout(asked, target)
    format = format or (None if target else "npy")
    takes_batches = choose_target(target, format).per_file != "image"
    if isinstance(data, str | os.PathLike):
        image = model.likely_image(input) if model else None
        spec = SampleSpec(chosen.extra, model, image.name if image else input)
        found = _from_files(data, output, expected_fields(asked, model, input), spec)
    else:  # the model says nothing of the arrays that a recipe has yet to change
        spec = SampleSpec(chosen.extra, model, input)
        found = _from_iterable(data, expected_fields(asked, None), spec)
    content = found.content
    if batch_size is None:
        batch_size = content.batch_size if content and takes_batches else 1
    assembly = Assembly(output, target, format, batch_size, found.recipe, spec)
    inherited = [note.as_warning() for note in content.warnings] if content else []
    assembly.warnings += [*found.warnings, *(p for p in inherited if p.code not in _FOUND_AGAIN)]
    recast = _recasting(found.current_recipe, assembly.stored_recipe)
    with publishing(assembly.folder, boolean("force", force)) as staging:
        assembly.start(staging, found.total, spec.name)
        count = _write(found, spec, recast, assembly, chosen.progress)
        if count < batch_size:
            message = f"found {counted(count, 'sample')}, too few for a batch of {batch_size:,}"
            raise DataError("too-few", "", message, "Lower --batch-size.")
        if count % batch_size:
            assembly.warnings.append(remainder_warning(count, batch_size))
        skipped = [note.as_warning() for note in content.skipped] if content else []
        whole = count - count % batch_size
        return assembly.finish(whole, Workers(usable_cores()), skipped, **_making(content, whole))


def _write(
    found: _GivenSamples,
    spec: SampleSpec,
    recast: Recasting | None,
    assembly: Assembly,
    progress: Progress | None,
) -> int:
    """Write and audit every sample, and say how many there were."""
    audited, count, measures = _audited_input(found, spec), 0, []
    for origin, sample in found.samples:
        if count == MAX_COUNT:
            message = f"there are more samples than the limit of {MAX_COUNT:,}"
            raise DataError("too-many", "", message, "Give fewer.")
        if audited and audited.layout:
            measures.append(measure((origin.source, None), sample[audited.name], audited.layout))
        if recast:
            with naming(origin.source):
                sample[spec.name] = recast(sample[spec.name], origin.placement)
        assembly.keep(origin, assembly.put(origin.place, sample))
        count += 1
        if progress:
            progress(count, found.total)
    if audited and audited.layout:
        assembly.warnings += _check_values(measures, audited.layout, found.claimed_recipe)
    return count


def _audited_input(found: _GivenSamples, spec: SampleSpec) -> Input | None:
    """Chooses the input to audit: the recipe's, or else the largest with colour photos."""
    if found.content and not found.claimed_recipe:  # it was audited when it was written
        return None
    if found.current_recipe:
        return manifest.input_of(found.current_recipe, spec.name)
    images = [
        form
        for form in spec.inputs
        if form.channels == 3 and form.dtype.startswith(("float", "uint8"))
    ]
    return image_among(images) if images else None


def _check_values(
    measures: list[ImageFigures], layout: str, claimed: Recipe | None
) -> list[Problem]:
    """Refuses samples that contradict their recipe. Without a recipe, it only warns."""
    problems = audit.judge(measures, values_of(claimed) if claimed else None, None)
    problems += audit.judge_structure(measures, layout, problems)
    fault = next((problem for problem in problems if problem.severity == "error"), None)
    if claimed and fault:
        if fault.code in ("out-of-range", "narrow-range"):
            fault = replace(fault, hint="Give the recipe that made the samples, or none.")
        raise DataError.of(fault, fault.file)
    telling = ("range-outlier", "narrow-range", "wrong-layout")
    return [replace(each, severity="warning") for each in problems if each.code in telling]


def _recasting(current: Recipe | None, wanted: Recipe | None) -> Recasting | None:
    if current is None or wanted is None:
        return None
    if current.channels == "gray" and wanted.channels != "gray":
        message = "the data is grey, but the new set would store colour pixels"
        raise UsageError(message, "Build the set from the photos, or write --format png.")
    return Recasting(current, wanted)


def _making(content: manifest.Manifest | None, count: int) -> dict[str, Any]:
    if content is None:
        libraries = {"calibprep": __version__, "numpy": np.__version__}
        return {"seed": 0, "choice": {}, "libraries": libraries, "classes": {}}
    kept = ("seed", "choice", "libraries", "classes", "sources", "excluded", "transform")
    making = {key: getattr(content, key) for key in kept}
    if count < len(content.images):  # a manifest does not say what the dropped ones counted for
        making |= {"classes": {}, "sources": {}}
    return making


# The samples that are given


def _from_files(
    path: StrPath, output: StrPath, stated: PartialRecipe, spec: SampleSpec
) -> _GivenSamples:
    expected = Expected(stated, input_name=spec.asked_name, model=spec.model, takes_any_form=True)
    reader = _opened(path, output, expected)
    content = reader.inventory.manifest
    recipe, current, oddities = _recipes(reader, expected, path)
    if content:
        spec.constants = content.constants | spec.constants
    forms = [column.served for column in content.columns] if content else reader.forms
    renamed = _renamed(forms, reader.inventory.form.name, spec, expected.model_inputs)
    warnings = reader.warnings + oddities + _settle(list(renamed.values()), recipe, spec)

    samples = (
        (origin, {form.name: arrays[name] for name, form in renamed.items()} | spec.constants)
        for origin, arrays in zip(reader.origins, reader, strict=True)
    )
    return _GivenSamples(samples, len(reader.origins), recipe, current, content, tuple(warnings))


def _opened(path: StrPath, output: StrPath, expected: Expected) -> SetReader:
    inventory = take_inventory(path, expected)
    check_output(output, None, {file.path for file in inventory.all_files})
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
    forms: list[Input], main: str, spec: SampleSpec, model_inputs: list[str]
) -> dict[str, Input]:
    """Maps old names to the new set's inputs. An only input takes the name that is asked for."""
    kept = [form for form in forms if form.name not in spec.constants]
    is_misnamed = spec.asked_name and len(kept) == 1 and main not in model_inputs
    if main == UNNAMED or is_misnamed:
        return {form.name: form._replace(name=spec.name) for form in kept}
    spec.name = main
    return {form.name: form for form in kept}


def _settle(given: list[Input], recipe: Recipe | None, spec: SampleSpec) -> list[Problem]:
    """Fixes the set's inputs, and warns of a second image that the recipe does not reach."""
    if recipe is None:
        spec.fix(given)
        return []
    image = manifest.input_of(recipe, spec.name)
    spec.fix([image if form.name == image.name else form for form in given], image.name)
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
    """Gives the new set's recipe, the recipe of the stored tensors, and warnings about them."""
    inventory, content, served = reader.inventory, reader.inventory.manifest, reader.main_form
    if content and content.recipe:
        intended = intended_recipe(inventory, expected)
        # The canvas is in the pixels for good, so the set's own stays on record.
        recipe = replace(
            content.recipe, **{name: getattr(intended, name) for name in _VALUE_FIELDS}
        )
        oddities = [replace(each, file="") for each in departures_from(content, intended, path)]
        return recipe, reader.stored_recipe, oddities  # with no path, as a manifest holds none
    if inventory.main.is_picture and (not content or expected.fields.keys() & _VALUE_FIELDS):
        recipe = intended_recipe(inventory, expected)
        if inventory.form.channels == 1 and "channels" not in expected.fields:
            recipe = replace(recipe, channels="gray")
        return recipe, reader.stored_recipe, []
    # The arrays as they were given, before a target changed their layout or their dtype.
    inventory = replace(inventory, main=replace(inventory.main, form=served))
    if not (served.layout and expected.fields.get("scale")):
        _check_nothing_is_asked(inventory, expected, path)
        return None, None, []
    recipe = intended_recipe(inventory, expected)
    return recipe, _current_recipe(recipe, served), _order_warnings(recipe, served)


def _check_nothing_is_asked(inventory: Inventory, expected: Expected, path: StrPath) -> None:
    """Refuses options that would change samples without a recipe, which are stored as they are."""
    channels = "gray" if inventory.form.channels == 1 else "rgb"
    as_they_are = {
        "channels": channels,
        "layout": inventory.form.layout,
        "dtype": inventory.form.dtype,
    }
    for name in ("scale", *_VALUE_FIELDS):
        asked = expected.fields.get(name)
        comes_from_model = expected.model and (name in ("layout", "dtype") or asked == "gray")
        if asked not in (None, as_they_are.get(name)) and not comes_from_model:
            message = (
                f"has samples of {inventory.form} and no recipe, so --{name} cannot be applied"
            )
            hint = "Leave it out, or say which values the images have, with --preset or --scale."
            if inventory.main.count > 1 and axes.may_be_grey(inventory.form.shape):
                hint = "Leave it out. If these are grey images, give --size and --channels gray."
            elif not inventory.form.layout:
                hint = "Leave it out, as these are no images."
            raise UsageError(message, hint, path)


def _order_warnings(recipe: Recipe, form: Input) -> list[Problem]:
    if form.dtype != "uint8" or recipe.channels != "bgr":
        return []
    message = "the pixels are taken to be BGR already, as arrays do not say their channel order"
    hint = "If they are RGB, convert them to --format png first."
    return [warning("assumed-order", "", message, hint)]


def _current_recipe(recipe: Recipe, form: Input) -> Recipe:
    """Gives the recipe that made these arrays: uint8 ones are pixels, and floats are normalised."""
    base = plain_pixels(recipe) if form.dtype == "uint8" else recipe
    if form.layout and form.dtype in DTYPES:
        current = replace(base, layout=form.layout, dtype=form.dtype)
        if current.shape == form.shape:
            return current
    message = f"the samples are {form}, "
    message += f"but the recipe gives {dimensions(recipe.shape)} {recipe.dtype}"
    raise UsageError(message, "Correct the recipe, or leave it out to store them as they are.")


def _from_iterable(data: Any, stated: PartialRecipe, spec: SampleSpec) -> _GivenSamples:
    is_one_number = isinstance(data, np.ndarray) and not data.ndim
    if is_one_number or isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        message = f"the data is a {type(data).__name__}, expected a path or an iterable of samples"
        raise UsageError(message, "For one dict of whole arrays, give a dict for each sample.")
    count = len(data) if isinstance(data, Sized) else 0
    if isinstance(data, BatchStream):
        count, data = count * data.batch_size, itertools.chain.from_iterable(map(_samples_in, data))
    recipe = completed(stated) if stated else None
    # The model must suit what a recipe makes of the samples, and not the samples themselves.
    reading = SampleSpec(None, None, spec.name) if recipe else spec
    origins = (Origin(place, f"sample {place}") for place in itertools.count())
    samples = (
        (origin, reading.sample(each, origin.source) | spec.constants)
        for each, origin in zip(data, origins, strict=False)
    )
    if (first := next(samples, None)) is None:
        hint = "A generator can be read only once, so make it anew."
        raise DataError("too-few", "", "the iterable gives no sample", hint)
    current, warnings = None, []
    if recipe:
        given = {form.name: form for form in reading.inputs}
        image = image_among(given.values())
        if spec.asked_name:
            image = given[one_of("the image's input", spec.asked_name, given)]
        spec.name, current = image.name, _current_recipe(recipe, image)
        warnings = _order_warnings(recipe, image) + _settle(reading.inputs, recipe, spec)
    samples_again = itertools.chain([first], samples)
    return _GivenSamples(samples_again, count, recipe, current, None, tuple(warnings))


def _samples_in(batch: Any) -> Iterable[Any]:
    if not isinstance(batch, dict):
        return list(batch)
    return [dict(zip(batch, arrays, strict=True)) for arrays in zip(*batch.values(), strict=True)]
