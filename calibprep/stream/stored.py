"""Samples from a set on disk."""

from dataclasses import replace
from pathlib import Path

from calibprep.problems import DataError, Problem, StrPath, UsageError
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, spelt_out, values_of
from calibprep.sampling.regions import Region
from calibprep.sets import manifest
from calibprep.sets.inventory import Inventory
from calibprep.sets.reading import Recasting, SetReader, skipped_of
from calibprep.stream.samples import Origin, Samples, batch_warnings
from calibprep.system.arrays import Sample
from calibprep.targets import lists
from calibprep.validation import audit
from calibprep.validation.fitness import departures
from calibprep.validation.measuring import measure


def stored_samples(
    inventory: Inventory, path: Path, given: Recipe | None, batch_size: int | None
) -> Samples:
    """`given` has the values for pixels, or those that tensors must have."""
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
        inputs[inventory.position] = manifest.input_of(recipe, inventory.name)

    def fill(index: int, out: Sample) -> None:
        for name, array in reader[index].items():
            if recast and name == inventory.name:
                recast(array, content.images[index] if content else None, out[name])
            else:
                out[name][...] = array

    batch_size = batch_size or _own_batch_size(inventory)
    channels = content.stored_recipe.channels if content and recipe else "rgb"
    data_files = [file.path for each in inventory.inputs for file in each.files]
    return Samples(
        fill,
        origin=lambda index: _origin(index, reader.entry(index)),
        checksums=reader.checksums,
        conversion=f"({channels!r}, {inventory.layout!r}, {spelt_out(recipe)})",
        inputs=inputs,
        main_input=inventory.name,
        recipe=recipe,
        batch_size=batch_size,
        skipped=skipped_of(content),
        warnings=warnings + reader.warnings + batch_warnings(inventory.count, batch_size, path),
        files=[inventory.root / manifest.NAME, inventory.root / lists.NAME, *data_files],
    )


def departures_from(content: manifest.Manifest, recipe: Recipe, path: StrPath) -> list[Problem]:
    """Pixels can be given other values. Nothing else can be changed afterwards."""
    problems = departures(content, recipe, is_converted=True)
    for problem in problems:
        if problem.severity == "error":
            raise UsageError(problem.message, problem.hint, path)
    return [replace(problem, file=str(path)) for problem in problems]


def _own_recipe(inventory: Inventory) -> Recipe | None:
    if inventory.is_picture and not inventory.manifest:
        return Recipe(width=inventory.size[0], height=inventory.size[1])
    return inventory.recipe


def _own_batch_size(inventory: Inventory) -> int:
    if inventory.manifest:
        return inventory.manifest.batch_size
    return inventory.listed[0].count if len(inventory.listed) > 1 else 1


def _origin(place: int, entry: manifest.Image) -> Origin:
    if not (entry.source_hash and entry.width and entry.height):  # it was not made from a photo
        return Origin(place, entry.source)
    size, cut, at = (entry.width, entry.height), entry.region, entry.placement
    region = Region(cut.x, cut.y, cut.width, cut.height) if cut else None
    fitted_size = (region.width, region.height) if region else size
    placement = Placement(at.x, at.y, at.width, at.height, *fitted_size) if at else None
    return Origin(place, entry.source, region, placement, size, entry.source_hash)


def _read_through(reader: SetReader, recipe: Recipe | None, path: StrPath) -> None:
    """Learn the checksums of data made elsewhere, unless the audit proves its values wrong."""
    inventory = reader.inventory
    if inventory.listed[0].member:
        hint = "Make a set of it with `calibprep convert`, and open that."
        raise UsageError("is NPZ, which cannot be read a sample at a time", hint, path)
    places = [file.place(at) for file in inventory.listed for at in range(file.count)]
    measures = []
    for place, sample in zip(places, reader, strict=True):
        image = sample[inventory.name]
        if inventory.layout and image.dtype.kind == "f":
            measures.append(measure(place, image, inventory.layout))
    values = values_of(recipe) if recipe and recipe.dtype else None
    for problem in audit.judge(measures, values, None):
        if problem.code == "out-of-range":
            hint = f"{problem.hint} `calibprep validate` says more."
            raise DataError.of(replace(problem, hint=hint), inventory.root / problem.file)
