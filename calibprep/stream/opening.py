"""The one door for data: a set, tensors made elsewhere or a source of photos, opened as samples."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from calibprep.models.model import Model
from calibprep.problems import Problem, UsageError, warning
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import PartialRecipe, size_in, without
from calibprep.recipes.recipe import Recipe, completed
from calibprep.sampling.options import Options
from calibprep.sampling.resolving import NO_RECIPE, expected_fields, with_implied
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.opening import FirstLook, first_look, take_inventory
from calibprep.sources import as_list, open_sources
from calibprep.sources.source import Source
from calibprep.stream.samples import Samples, photo_samples
from calibprep.stream.stored import stored_samples
from calibprep.validation import UnusableSet, examine

Kind = Literal["set", "photos"]


@contextmanager
def open_samples(
    data: Any, options: Options, kind: Kind | None = None
) -> Iterator[tuple[Samples, Source | None]]:
    """Gives the samples, and for photos their source, which stays open until the block ends.

    Without a `kind`, what may be either is a set if it passes as one for the options' model.
    """
    stored, passed_over = None, list[Problem]()
    if kind == "set":
        recipe = options.recipe if isinstance(options.recipe, Recipe) else None
        inventory = take_inventory(data, Expected(expected_fields(options.recipe, None)))
        stored = stored_samples(inventory, data, recipe, options.batch_size)
    elif kind is None and options.model and (look := first_look(data)):
        stored, passed_over = _as_a_set(look, options.model, options)
    if stored:
        if options.excluded_hashes and not stored.origins[0].source_hash:
            message = "does not record which photos it was made from, so none can be excluded"
            raise UsageError(message, "Leave --exclude out.", stored.name)
        kept = [each for each in stored.origins if not options.excludes(each.source_hash or "")]
        count = options.count if isinstance(options.count, int) else None
        yield replace(stored, origins=kept).with_count(count, options), None
        return
    with (source := open_sources(data, options.narrowing)).resources:
        samples = photo_samples(source, options)
        named = [Path(each) for each in as_list(data) if isinstance(each, str | os.PathLike)]
        problems, files = passed_over + samples.problems, named + samples.files
        yield replace(samples, problems=problems, files=files), source


def _as_a_set(
    look: FirstLook, model: Model, options: Options
) -> tuple[Samples | None, list[Problem]]:
    """Opens data as a set, or gives None if it is photos, with a warning about any data files."""
    flags = options.for_photos_only + ["--extra"] * bool(options.extra)
    if not look.may_be_photos:
        if flags:
            message = f"is a set of finished samples, and {flags[0]} is only for photos"
            raise UsageError(message, "Leave it out.", look.path)
        return _validated(look, model, options), []
    if flags or options.count or _has_other_sizes(look, model, options):
        return None, []
    try:
        return _validated(look, model, options), []
    except (UnusableSet, UsageError) as cause:
        if look.format == "ppm":  # such files are saved for calibration, not by cameras
            raise
        message = "is used as a source of photos, as it is not a usable set for this model"
        problem = warning("passed-over", str(look.path), message, f"As a set: {cause}")
        return None, [] if look.lacks_values else [problem]


def _has_other_sizes(look: FirstLook, model: Model, options: Options) -> bool:
    """Whether the first pictures show that these are photos, which saves reading all the rest."""
    if not look.picture_sizes or len(model.inputs) > 1:
        return False
    wanted = size_in(expected_fields(NO_RECIPE, model))
    wanted = wanted or size_in(expected_fields(with_implied(options.recipe, model)[0], model))
    if wanted is None:
        return len(look.picture_sizes) > 1
    if look.format == "ppm":  # an odd one among them is a fault of the set
        return wanted not in look.picture_sizes
    return look.picture_sizes != {wanted}


def _validated(look: FirstLook, model: Model, options: Options) -> Samples:
    asked, notes = with_implied(options.recipe, model if look.lacks_values else None)
    image, fields = model.likely_image(options.input), expected_fields(asked, model, options.input)
    # A float32 set serves a float16 model too, and the model itself refuses any other.
    takes_float16 = any(each.dtype == "float16" for each in model.inputs)
    checked_fields = without(fields, "dtype") if takes_float16 else fields
    expected = Expected(
        checked_fields, None, model.batch_size, image.name if image else None, model
    )
    validation, inventory = examine(look.path, expected, options.progress)
    problems = [p for p in validation.problems if not (takes_float16 and p.code == "wrong-dtype")]
    validation = replace(validation, problems=problems)
    if not validation.ok or inventory is None:
        raise UnusableSet(validation, look.path)
    recipe = _recipe_for(inventory, fields, look.path)
    samples = stored_samples(inventory, look.path, recipe, options.per_batch)
    codes = {problem.code for problem in problems}  # reading finds some of them again
    problems = problems + [problem for problem in samples.problems if problem.code not in codes]
    return replace(samples, problems=problems, notes=notes)


def _recipe_for(inventory: Inventory, fields: PartialRecipe, path: Path) -> Recipe | None:
    """Gives the recipe that the options apply to a set, or None if the set keeps its own."""
    if fields.get("scale") is None:
        if inventory.main.format == "raw" and not inventory.manifest:
            message = "holds raw files, which do not say how their values were made"
            raise UsageError(message, "Give --preset.", path)
        return None
    if inventory.form.layout is None:
        message = f"holds samples of {dimensions(inventory.form.shape)}, which are no images"
        raise UsageError(message, "Leave the recipe out.", path)
    width, height = inventory.form.size
    if fields.get("dtype") == "float16" and inventory.form.dtype == "float32":
        fields = without(fields, "dtype")
    return completed(PartialRecipe(width=width, height=height) | fields)
