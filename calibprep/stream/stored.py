"""The one reader of a stored set's samples, under the stream, `convert` and every model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from calibprep.problems import DataError, Problem, StrPath, UsageError, grouped
from calibprep.problems.wording import where
from calibprep.recipes.description import as_flags, same_values
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, spelt_out, steps_of, values_of
from calibprep.recipes.values import as_rgb, channels_last
from calibprep.sampling.regions import Origin
from calibprep.sets import manifest
from calibprep.sets.inventory import DataFile, Inventory
from calibprep.sets.writing import sample_checksum
from calibprep.stream.samples import Samples
from calibprep.system.arrays import Array, Sample
from calibprep.system.files import checksum
from calibprep.system.shell import shell_path
from calibprep.targets.rules import LIST_NAME
from calibprep.validation import audit
from calibprep.validation.audit import measure
from calibprep.validation.fitness import departures

# Only warnings for the tools that resize photos, but samples must have one shape.
_SIZE_CODES = ("oversized", "wrong-size")


class SetReader:
    """Reads a set's samples and checks each. Opening it raises the set's first error.

    A recipe's array comes as it is stored, for `Recasting`. Any other comes as it was given,
    before a target changed its layout or its dtype. `forms` has the form of each.
    """

    def __init__(self, inventory: Inventory, path: StrPath, recipe: Recipe | None = None) -> None:
        """`path` and `recipe` are what the user gave, for the command that an error suggests."""
        _raise_first_error(inventory, path, recipe)
        self.inventory, content = inventory, inventory.manifest
        self.warnings = _one_of_each_kind(inventory.problems)
        self.forms = [each.form for each in inventory.inputs]
        self.checksums: list[str] = []  # those of data made elsewhere are learnt as it is read
        if content:
            self.forms = [c.stored if c.by_recipe else c.served for c in content.columns]
            self.checksums = [image.checksum for image in content.images]
        self.main_form = next(form for form in self.forms if form.name == inventory.form.name)

    @property
    def stored_recipe(self) -> Recipe | None:
        """The recipe that gives the main input's stored arrays, if the set shows it."""
        inventory = self.inventory
        if inventory.manifest and inventory.recipe:
            return inventory.manifest.stored_recipe
        if not inventory.main.is_picture:
            return None
        (width, height), layout = inventory.form.size, self.main_form.layout
        channels = "gray" if inventory.form.channels == 1 else "rgb"
        return Recipe(width=width, height=height, channels=channels, layout=layout, dtype="uint8")

    def __iter__(self) -> Iterator[Sample]:
        """Reads the samples front to back, which suits compressed files too."""
        inputs = self.inventory.inputs
        columns = [(a for file in each.listed for a in file.images()) for each in inputs]
        for index, arrays in enumerate(zip(*columns, strict=True)):
            yield self._sample(index, list(arrays))

    def __getitem__(self, index: int) -> Sample:
        places = (column[index] for column in self._places)
        return self._sample(index, [next(file.images(place)) for file, place in places])

    @cached_property
    def origins(self) -> list[Origin]:
        """Where each sample came from. For data made elsewhere, that is its file's name."""
        if content := self.inventory.manifest:
            return [Origin.of_entry(*each) for each in enumerate(content.images)]
        names = (where(*file.place(at)) for file, at in self._places[0])
        return [Origin(*each) for each in enumerate(names)]

    @cached_property
    def _places(self) -> list[list[tuple[DataFile, int]]]:
        inputs = self.inventory.inputs
        return [[(f, at) for f in each.listed for at in range(f.count)] for each in inputs]

    def _sample(self, index: int, arrays: list[Array]) -> Sample:
        found = sample_checksum(list(map(checksum, arrays)))
        if index == len(self.checksums):
            self._check_finite(index, arrays)
            self.checksums.append(found)
        if found != self.checksums[index]:
            since = "written" if self.inventory.manifest else "first read"
            message = f"has changed since it was {since}"
            raise self._fault(index, "checksum-mismatch", message, "Copy or build it again.")
        return {
            form.name: stored.form.arranged_as(form, array).astype(form.dtype, copy=False)
            for stored, form, array in zip(self.inventory.inputs, self.forms, arrays, strict=True)
        }

    def _check_finite(self, index: int, arrays: list[Array]) -> None:
        for array in arrays:
            if not np.isfinite(array).all():
                low, high = np.fmin.reduce(array, None), np.fmax.reduce(array, None)
                message = f"holds NaN or infinity: it has values from {low:.4g} to {high:.4g}"
                raise self._fault(index, "not-finite", message, "Make it again, or remove it.")

    def _fault(self, index: int, code: str, message: str, hint: str) -> DataError:
        file, place = self._places[0][index]
        message = (
            f"this file, or that of another input, {message}" if self.inventory.others else message
        )
        return DataError(code, file.path, message, hint, file.place(place)[1])


def _raise_first_error(inventory: Inventory, path: StrPath, recipe: Recipe | None) -> None:
    unserved = {file.name for file in inventory.main.files if not file.is_listed}
    for problem in inventory.problems:
        is_fatal = problem.severity == "error" or problem.code in _SIZE_CODES
        if is_fatal and problem.file not in unserved:
            command = f"calibprep validate {shell_path(path)} {as_flags(recipe) if recipe else ''}"
            hint = f"{problem.hint} `{command.strip()}` lists every problem, and the repair."
            raise DataError.of(replace(problem, hint=hint), inventory.root / problem.file)


def _one_of_each_kind(problems: list[Problem]) -> list[Problem]:
    return [
        replace(first, file=f"{first.file} (and {len(rest):,} more)") if rest else first
        for first, *rest in grouped(p for p in problems if p.severity == "warning")
    ]


class Recasting:
    """Turns one recipe's tensors into those of another with the same canvas, without resizing."""

    def __init__(self, stored: Recipe, wanted: Recipe) -> None:
        self._stored, self._wanted = steps_of(stored), steps_of(wanted)
        forms = [(r.channels, r.dtype, r.pad_value) for r in (stored, wanted)]
        self._is_a_copy = forms[0] == forms[1] and same_values(stored, wanted)

    def __call__(
        self, tensor: Array, placement: Placement | None, out: Array | None = None
    ) -> Array:
        stored, wanted = self._stored, self._wanted
        out = np.empty(wanted.shape, wanted.dtype) if out is None else out
        image = channels_last(tensor, stored.layout)
        if self._is_a_copy:
            np.copyto(channels_last(out, wanted.layout), image)
            return out
        pixels = image if image.dtype == np.uint8 else self._recovered(image, placement)
        return wanted.tensor_of_canvas(as_rgb(pixels, stored.values.channels), placement, out)

    def _recovered(self, image: Array, placement: Placement | None) -> Array:
        """Recovers the 8-bit pixels, and proves them right by normalising them again."""
        stored, values = self._stored, self._stored.values
        pixels: Array = values.levels(image).round().clip(0, 255).astype(np.uint8)
        again = stored.tensor_of_canvas(as_rgb(pixels, values.channels), placement)
        gap = np.abs(channels_last(again, stored.layout).astype(np.float32) - image)
        if not gap.max() <= 0.02 * (values.scale or 1) / min(values.std):
            message = "has values that this recipe cannot make from pixels, so none are recovered"
            hint = "Check the recipe. If it was resized in floats, build the set from the photos."
            raise DataError("no-pixels", "", message, hint)
        return pixels


def stored_samples(
    inventory: Inventory, path: Path, given: Recipe | None, batch_size: int | None
) -> Samples:
    """Serves a set. The given recipe normalises pixels, and tensors must have its values."""
    content = inventory.manifest
    if content and given and not content.recipe:
        hint = "Leave the recipe out. `calibprep convert` gives values to uint8 pixels."
        raise UsageError("was not built with a recipe, so none can be applied", hint, path)
    warnings = departures_from(content, given, path) if content and given else []
    reader = SetReader(inventory, path, given)
    if not content:
        _read_through(reader, given, path)
    recipe = given or _own_recipe(inventory)
    inputs, recast = list(reader.forms), None
    if recipe and reader.stored_recipe:
        recast = Recasting(reader.stored_recipe, recipe)
        inputs[inputs.index(reader.main_form)] = manifest.input_of(recipe, inventory.form.name)

    def fill(index: int, out: Sample) -> None:
        for name, array in reader[index].items():
            if recast and name == inventory.form.name:
                recast(array, reader.origins[index].placement, out[name])
            else:
                out[name][...] = array

    channels = content.stored_recipe.channels if content and recipe else "rgb"
    data_files = [file.path for file in inventory.all_files]
    return Samples(
        reader.origins,
        fill,
        reader.checksums,
        conversion=f"({channels!r}, {inventory.form.layout!r}, {spelt_out(recipe)})",
        inputs=inputs,
        image_input=inventory.form.name,
        recipe=recipe,
        batch_size=batch_size or _own_batch_size(inventory),
        name=path.resolve().name,
        skipped=[note.as_warning() for note in content.skipped] if content else [],
        problems=warnings + reader.warnings,
        files=[inventory.root / manifest.NAME, inventory.root / LIST_NAME, *data_files],
        inventory=inventory,
    )


def departures_from(content: manifest.Manifest, recipe: Recipe, path: StrPath) -> list[Problem]:
    """Refuses a recipe that a set cannot be served with, and warns of lesser differences."""
    problems = departures(content, recipe, is_converted=True)
    for problem in problems:
        if problem.severity == "error":
            raise UsageError(problem.message, problem.hint, path)
    return [replace(problem, file=str(path)) for problem in problems]


def _own_recipe(inventory: Inventory) -> Recipe | None:
    if inventory.main.is_picture and not inventory.manifest:
        return Recipe(width=inventory.form.size[0], height=inventory.form.size[1])
    return inventory.recipe


def _own_batch_size(inventory: Inventory) -> int:
    if inventory.manifest:
        return inventory.manifest.batch_size
    return inventory.main.listed[0].count if len(inventory.main.listed) > 1 else 1


def _read_through(reader: SetReader, recipe: Recipe | None, path: StrPath) -> None:
    """Learn the checksums of data made elsewhere, unless the audit proves its values wrong."""
    inventory = reader.inventory
    if inventory.main.listed[0].member:
        hint = "Make a set of it with `calibprep convert`, and open that."
        raise UsageError("is NPZ, which cannot be read a sample at a time", hint, path)
    places = [file.place(at) for file in inventory.main.listed for at in range(file.count)]
    measures = []
    for place, sample in zip(places, reader, strict=True):
        image = sample[inventory.form.name]
        if inventory.form.layout and image.dtype.kind == "f":
            measures.append(measure(place, image, inventory.form.layout))
    values = values_of(recipe) if recipe and recipe.dtype else None
    for problem in audit.judge(measures, values, None):
        if problem.code == "out-of-range":
            hint = f"{problem.hint} `calibprep validate` says more."
            raise DataError.of(replace(problem, hint=hint), inventory.root / problem.file)
