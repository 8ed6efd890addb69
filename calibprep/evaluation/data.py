"""The one way from a model and the user's data to batches: a set, tensors or photos."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.evaluation.batches import Batches, Feed, Origin
from calibprep.evaluation.labelling import with_labels_from, with_own_labels
from calibprep.models.model import Model
from calibprep.problems import CalibprepError, DataError, Problem, StrPath, UsageError, warning
from calibprep.problems.wording import counted, dimensions, some
from calibprep.recipes.fields import PartialRecipe, parsed, size_in, without
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, checked_recipe, completed
from calibprep.sampling.options import DEFAULT_COUNT, MAX_COUNT, Options
from calibprep.sampling.resolving import (
    RecipeRequest,
    expected_fields,
    implied_options,
    implied_request,
    recipe_to_build,
)
from calibprep.sampling.sample_spec import SampleSpec
from calibprep.sampling.transform import recipe_or_transform
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.opening import Glance, glance_at
from calibprep.sources import as_list, open_sources
from calibprep.sources.source import Source
from calibprep.stream.live import live_samples
from calibprep.stream.samples import Samples, batch_warnings
from calibprep.stream.stored import stored_samples
from calibprep.system.arrays import one_or_all
from calibprep.system.files import MIB, checksum, file_checksum
from calibprep.system.shelf import Shelf
from calibprep.system.workers import Progress, check_progress
from calibprep.validation import Validation, examine

MOST_CALIBRATING = 128  # photos. More cost time, and hardly change the ranges.
MOST_CHECKED = 64
_PIXELS_IN_MEMORY = 64 * MIB  # the rest wait in a temporary file
_REGION_OPTIONS = ("boxes", "box_margin", "min_box", "tiles", "tile_overlap")


class UnusableSet(DataError):
    """The set's first error. `validation` has them all, and the repair."""

    def __init__(self, validation: Validation, path: Path) -> None:
        first = validation.problems[0]
        hint = f"{first.hint} `calibprep validate` lists every problem, and the repair.".strip()
        super().__init__(first.code, first.file or path, first.message, hint, first.index)
        self.args = (validation, path)  # for pickle
        self.validation = validation


class CalibrationData(NamedTuple):
    calibration: Batches
    check: Batches  # those on which INT8 is compared with float
    is_checked_on_the_set: bool
    problems: list[Problem]
    notes: list[str]
    # As many unseen samples as there are, up to this number. Those of `check` come first.
    larger_check: Callable[[int], Batches]


def open_batches(
    model: Model,
    data: Any,
    *,
    recipe: Any = None,
    transform: Any = None,
    labels: Any = None,
    with_truth: bool = False,
    progress: Progress | None = None,
    count: int | str | None = None,
    split: str | None = None,
) -> Batches:
    """Raises UnusableSet if a set has an error, and UsageError if it is not this model's.

    `with_truth` asks for the data's own labels, if it has any and `labels` names no others.
    """
    opener = _Opener(model, recipe, transform, progress)
    options = opener.options(count, split, DEFAULT_COUNT)
    wants_own_labels = with_truth and labels is None
    if (found := opener.as_set(data, options)) is None:
        batches = opener.from_photos(data, options, wants_own_labels).batches
        return batches if labels is None else with_labels_from(batches, labels, None)
    batches = _chosen(found, options if labels is None else replace(options, split=None))
    if labels is not None:
        return with_labels_from(_as_photos(batches, found) or batches, labels, split)
    if wants_own_labels and (photos := _as_photos(batches, found)):
        with suppress(CalibprepError):  # they have no labels
            return with_labels_from(photos, found.path, None)
    return batches


def open_photos(
    model: Model, source: Any, recipe: Any, most: int, progress: Progress | None = None
) -> Batches:
    """Up to `most` photos with their labels, also where they would pass as a set."""
    opener = _Opener(model, recipe, None, progress)
    return opener.from_photos(source, opener.options(None, None, most), with_truth=True).batches


def open_calibration(
    model: Model,
    data: Any,
    *,
    check: Any = None,
    recipe: Any = None,
    transform: Any = None,
    labels: Any = None,
    progress: Progress | None = None,
    most_checked: int = MOST_CHECKED,
    count: int | str | None = None,
    split: str | None = None,
) -> CalibrationData:
    """Samples to calibrate on, and those of other photos to check on, where there are any.

    `split` belongs to `check`, if that is given. `count` belongs to it only beside a set.
    """
    opener = _Opener(model, recipe, transform, progress)
    options, size = opener.options(count, split, MOST_CALIBRATING), opener.batch_size
    most_checked = max(size, most_checked - most_checked % size)
    if check is not None:
        if found := opener.as_set(data, None):
            check_options = replace(options, default_count=most_checked)
        else:
            found = opener.from_photos(data, replace(options, split=None), with_truth=False)
            check_options = replace(options, count=None, default_count=most_checked)
        calibration, held_out = found.batches, _held_out(opener, found, check, check_options)
    elif found := opener.as_set(data, options):
        calibration = _chosen(found, options)
        held_out = calibration.only([])
    else:
        calibration, held_out = _divided(opener, data, options, most_checked)
    problems = list(dict.fromkeys(calibration.problems + held_out.problems))
    if check is not None and not held_out:
        message = "has no batch of usable photos that are not in the set, so the set is used"
        problems.append(warning("check-overlaps", "--check", message, "Give it other photos."))
    checked = held_out or calibration.at_most(most_checked)
    notes = calibration.notes
    return CalibrationData(calibration, checked, not held_out, problems, notes, lambda _: checked)


class _Opened(NamedTuple):
    batches: Batches
    samples: Samples
    inventory: Inventory | None = None  # of a set
    path: Path = Path()


class _Opener:
    """A model, and the user's word on the preprocessing."""

    def __init__(
        self, model: Model, recipe: Any, transform: Any, progress: Progress | None
    ) -> None:
        check_progress(progress)
        self.model, self.transform, self.progress = model, transform, progress
        self.batch_size = model.batch_size or 1
        if recipe is None or isinstance(recipe, Mapping):
            recipe = RecipeRequest(parsed(recipe or {}))
        self._recipe = recipe if isinstance(recipe, RecipeRequest) else checked_recipe(recipe)
        self._passed_over: list[Problem] = []

    def options(self, count: int | str | None, split: str | None, most: int) -> Options:
        """`most` is for where no count is given."""
        size = self.batch_size
        most = max(size, most - most % size)
        return Options.of(
            {"count": count, "split": split, "batch_size": size, "default_count": most}
        )

    def as_set(self, data: Any, options: Options | None) -> _Opened | None:
        """None for a source of photos. What may be either is a set if it passes as one.

        Without `options`, they and the transform are meant for other data.
        """
        if (seen := glance_at(data)) is None:
            return None
        has_transform = options is not None and self.transform is not None
        if seen.may_be_photos:
            chooses_photos = options is not None and (options.count or options.split)
            return None if has_transform or chooses_photos else self._if_it_passes(seen)
        if has_transform:
            message = "is a set, and --transform is only for photos, such as those of --check"
            raise UsageError(message, "Leave it out.", seen.path)
        return self.from_set(seen)

    def _if_it_passes(self, seen: Glance) -> _Opened | None:
        if seen.picture_sizes and len(self.model.inputs) == 1 and self._has_other_sizes(seen):
            return None  # without reading all the rest
        try:
            return self.from_set(seen)
        except (UnusableSet, UsageError) as cause:
            if seen.format == "ppm":  # such files are saved for calibration, not by cameras
                raise
            if not seen.lacks_values:
                message = "has data files that are no set for this model, so its photos are used"
                hint = f"As a set: {cause}"
                self._passed_over = [warning("passed-over", str(seen.path), message, hint)]
            return None

    def _has_other_sizes(self, seen: Glance) -> bool:
        wanted = size_in(expected_fields(None, self.model))
        wanted = wanted or size_in(expected_fields(self._recipe_for_pixels()[0], self.model))
        if wanted is None:
            return len(seen.picture_sizes) > 1
        if seen.format == "ppm":  # an odd one among them is a fault of the set
            return wanted not in seen.picture_sizes
        return seen.picture_sizes != {wanted}

    def from_set(self, seen: Glance, recipe: Recipe | None = None) -> _Opened:
        """`recipe` takes the place of the user's."""
        model, path = self.model, seen.path
        asked, notes = self._recipe_for_pixels() if seen.lacks_values else (self._recipe, [])
        image, fields = model.likely_image(), expected_fields(recipe or asked, model)
        expected = Expected(fields, None, model.batch_size, image.name if image else None, model)
        validation, inventory = _examined(path, expected, self.progress)
        given = _recipe_for(inventory, fields, path)
        samples = stored_samples(inventory, path, given, self.batch_size)
        # Reading finds some of them again, and knows that it drops a remainder.
        problems = [problem for problem in validation.problems if problem.code != "remainder"]
        codes = {problem.code for problem in problems}
        problems += [problem for problem in samples.warnings if problem.code not in codes]
        batches = self._batches(samples, path.resolve().name, problems)
        batches = replace(batches, notes=notes, set_size=len(samples))
        return _Opened(batches, samples, inventory, path)

    def from_photos(self, data: Any, options: Options, with_truth: bool) -> _Opened:
        notes: list[str] = []
        with _source(data, options, with_truth) as source:
            if self.transform is None:
                request, notes = self._recipe_for_pixels()
                preprocessing, name = _whole_recipe(request, self.model)
            elif isinstance(self._recipe, RecipeRequest) and self._recipe.is_empty:
                preprocessing, name = self.transform, None
            else:
                raise UsageError("both a recipe and --transform are given", "Give one of them.")
            found = self.prepared(
                source, preprocessing, SampleSpec(None, self.model, name), options
            )
        named = [Path(each) for each in as_list(data) if isinstance(each, str | os.PathLike)]
        batches = found.batches
        problems, files = self._passed_over + batches.problems, named + batches.files
        return found._replace(batches=replace(batches, notes=notes, problems=problems, files=files))

    def prepared(
        self, source: Source, preprocessing: Any, spec: SampleSpec, options: Options
    ) -> _Opened:
        recipe, transform = recipe_or_transform(preprocessing, spec)
        shelf = Shelf(_PIXELS_IN_MEMORY)
        samples = live_samples(source, recipe, transform, spec, options, self.progress, shelf)
        batches = self._batches(samples, some(source.parts), samples.warnings)
        return _Opened(with_own_labels(batches, source), samples)

    def _recipe_for_pixels(self) -> tuple[Recipe | RecipeRequest, list[str]]:
        """The user's, or else the one that the model's metadata settles, with a note on that."""
        given, implied = self._recipe, implied_request(self.model)
        if not implied or isinstance(given, Recipe) or given.is_named or "scale" in given.fields:
            return given, []
        note = f"The model's metadata settles the recipe, so {implied_options(self.model)} is used."
        return implied._replace(fields=implied.fields | given.fields), [note]

    def _batches(self, samples: Samples, name: str, problems: list[Problem]) -> Batches:
        model = self.model

        def read(origins: Sequence[Origin]) -> Feed:
            return model.feed(one_or_all(samples.batch([origin.place for origin in origins])))

        origins = [samples.origin(place) for place in range(len(samples))]
        read(origins[: self.batch_size])  # so that data for another model is refused at once
        is_only = len(model.inputs) == 1
        return Batches(
            origins,
            self.batch_size,
            read,
            recipe=samples.recipe,
            image_input=model.inputs[0].name if is_only else samples.main_input,
            problems=problems,
            name=name,
            fingerprint=samples.fingerprint,
            files=samples.files,
            progress=self.progress,
        ).only(origins)


# Sets


def _examined(
    path: Path, expected: Expected, progress: Progress | None
) -> tuple[Validation, Inventory]:
    takes_float16 = expected.model and "float16" in [i.dtype for i in expected.model.inputs]
    if takes_float16:  # a float32 set serves it too, and the model refuses any other
        expected = expected._replace(fields=without(expected.fields, "dtype"))
    validation, inventory = examine(path, expected, progress)
    if takes_float16:
        problems = [problem for problem in validation.problems if problem.code != "wrong-dtype"]
        validation = replace(validation, problems=problems)
    if not validation.ok or inventory is None:
        raise UnusableSet(validation, path)
    return validation, inventory


def _recipe_for(inventory: Inventory, fields: PartialRecipe, path: Path) -> Recipe | None:
    """None leaves the set its own."""
    if fields.get("scale") is None:
        if inventory.format == "raw" and not inventory.manifest:
            message = "holds raw files, which say nothing of themselves"
            raise UsageError(message, "Give --preset.", path)
        return None
    if inventory.layout is None:
        message = f"holds samples of {dimensions(inventory.shape)}, which are no images"
        raise UsageError(message, "Leave the recipe out.", path)
    width, height = inventory.size
    if fields.get("dtype") == "float16" and inventory.dtype == "float32":
        fields = without(fields, "dtype")
    return completed(PartialRecipe(width=width, height=height) | fields)


def _chosen(found: _Opened, options: Options) -> Batches:
    """The part of a set that the options leave."""
    batches = found.batches
    if options.split is not None:
        raise UsageError("is a set, so it has no splits", "Leave --split out.", found.path)
    return _first(batches, options.count, found.path) if isinstance(options.count, int) else batches


def _first(batches: Batches, count: int, path: StrPath) -> Batches:
    if count - count % batches.batch_size > batches.samples:
        found = counted(batches.samples, "usable sample")
        message = f"has {found}, too few for a count of {count:,}"
        raise DataError("too-few", path, message, "Lower --count, or leave it out.")
    problems = [problem for problem in batches.problems if problem.code != "remainder"]
    problems += batch_warnings(count, batches.batch_size, path)
    return replace(batches, problems=problems).only(batches.origins[:count])


def _as_photos(batches: Batches, found: _Opened) -> Batches | None:
    """Pictures at the model's size pass as a set, and may be labelled photos all the same."""
    inventory = found.inventory
    if not inventory or inventory.manifest or not inventory.is_picture:
        return None
    size, files = inventory.size, inventory.listed
    whole = Placement(0, 0, *size, *size)
    origins = [
        replace(each, placement=whole, size=size, source_hash=file_checksum(files[each.place].path))
        for each in batches.origins
    ]
    return replace(batches, origins=origins)


# Photos


@contextmanager
def _source(data: Any, options: Options, with_truth: bool) -> Iterator[Source]:
    source = open_sources(data, options.narrowing._replace(wants_truth=with_truth))
    with source.resources:
        yield source


def _whole_recipe(given: Recipe | RecipeRequest, model: Model) -> tuple[Recipe, str]:
    """And the input that it feeds."""
    if len(model.inputs) > 1:
        names = some([each.name for each in model.inputs], 10)
        message = f"has the inputs {names}, and a recipe makes only one"
        hint = "Give a --transform that returns them all, or a set built with --extra NAME=V,V."
        raise UsageError(message, hint, model.path)
    image = model.image_input()
    recipe = given if isinstance(given, Recipe) else recipe_to_build(given, model)[0]
    if recipe.scale is None and image.dtype != "uint8":
        message = f"takes {image.dtype} values, and their scale is never guessed"
        hint = "Give --preset, --recipe, --scale or --transform. `calibprep match` can find it."
        raise UsageError(message, hint, model.path)
    model.check_recipe_shape(image, recipe.shape)
    return replace(recipe, dtype="float16") if image.dtype == "float16" else recipe, image.name


# Holding photos out


def _divided(
    opener: _Opener, data: Any, options: Options, most_checked: int
) -> tuple[Batches, Batches]:
    """The first photos calibrate, as they would in a set, and the next check.

    Unless a count is given, a source with too few for both gives a third of them to the check.
    """
    if options.count == "all":
        whole = opener.from_photos(data, options, with_truth=True).batches
        return whole, whole.only([])
    most = min(options.most + most_checked, MAX_COUNT)
    together = replace(options, count=None, default_count=most)
    whole = opener.from_photos(data, together, with_truth=True).batches
    a_third = len(whole) // 3 * whole.batch_size
    count = options.most if options.count else whole.samples - min(most_checked, a_third)
    calibration = _first(whole, count, whole.name)
    return calibration, calibration.only(whole.origins[calibration.samples :][:most_checked])


def _held_out(opener: _Opener, used: _Opened, check: Any, options: Options) -> Batches:
    """The samples of `check` from photos that gave none to `used`."""
    seen = glance_at(check)
    if seen and not seen.may_be_photos:
        other = opener.from_set(seen, _shared_recipe(used, seen))
        unseen = _unseen(other._replace(batches=_chosen(other, replace(options, count=None))), used)
        return unseen.at_most(options.most)
    hashes = frozenset(filter(None, (origin.source_hash for origin in used.batches.origins)))
    options = replace(options, excluded_hashes=hashes)
    try:
        other = _prepared_like(opener, used, check, options)
        if (unseen := _unseen(other, used)).samples < other.batches.samples:
            # Only their tensors show the set's photos, so the rest has to be looked for.
            more = replace(options, count=None, default_count=options.most + len(used.samples))
            unseen = _unseen(_prepared_like(opener, used, check, more), used)
    except DataError as cause:
        if cause.problem.code != "too-few" or isinstance(options.count, int):
            raise
        return used.batches.only([])
    return unseen.only(unseen.origins[: options.most])


def _shared_recipe(used: _Opened, seen: Glance) -> Recipe | None:
    """The calibration's, which a set to check on must agree with if it has a recipe of its own."""
    return used.samples.recipe if seen.has_recipe or seen.lacks_values else None


def _unseen(other: _Opened, used: _Opened) -> Batches:
    """By the photo's hash, or where one side has none, by the sample's own."""
    origins = other.batches.origins
    if all(origin.source_hash for origin in (*origins, *used.batches.origins)):
        hashes = {origin.source_hash for origin in used.batches.origins}
        return other.batches.only([each for each in origins if each.source_hash not in hashes])
    tensors = {_checksums(used.samples, origin) for origin in used.batches.origins}
    return other.batches.only([o for o in origins if _checksums(other.samples, o) not in tensors])


def _checksums(samples: Samples, origin: Origin) -> frozenset[str]:
    return frozenset(map(checksum, samples.batch([origin.place]).values()))


def _prepared_like(opener: _Opener, used: _Opened, data: Any, options: Options) -> _Opened:
    """With a set's own preprocessing, constants and regions."""
    if used.inventory is None:
        return opener.from_photos(data, options, with_truth=True)
    content, transform = used.inventory.manifest, opener.transform
    if transform is None and content and content.transform:
        message = f"--check needs the transform {content.transform}, which a set never runs itself"
        raise UsageError(message, "Give it again with --transform.")
    if transform is not None and content and content.recipe and content.images[0].placement:
        message = "--transform is given, but a recipe made this set"
        raise UsageError(message, "Leave it out: --check uses the set's own recipe.")
    preprocessing = used.samples.recipe if transform is None else transform
    if preprocessing is None:
        hint = "Give --preset, --recipe or --transform."
        raise UsageError("--check needs the recipe, and this set was made elsewhere", hint)
    if content:
        regions = {name: content.choice[name] for name in _REGION_OPTIONS if name in content.choice}
        # In the set's own order, the first photos left are those that it had a reason to pass over.
        options = replace(options, seed=content.seed ^ 1, **regions)
    spec = SampleSpec(None, None, used.inventory.name or None, content)
    with _source(data, options, with_truth=True) as source:
        return opener.prepared(source, preprocessing, spec, options)
