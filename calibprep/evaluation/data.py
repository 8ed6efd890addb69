"""The user's data as a model's batches: labelled, and divided into calibration and check."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from calibprep.evaluation.labelling import with_labels_from, with_own_labels
from calibprep.models.model import PHOTOS_KEY, SHORT_HASH, Model
from calibprep.problems import CalibprepError, DataError, Problem, UsageError, warning
from calibprep.problems.wording import counted
from calibprep.recipes.geometry import Placement
from calibprep.sampling.options import DEFAULT_COUNT, MAX_COUNT, Options
from calibprep.sampling.regions import Origin
from calibprep.sampling.resolving import NO_RECIPE
from calibprep.sets.manifest import Manifest
from calibprep.sets.opening import first_look, is_surely_a_set
from calibprep.sources import Narrowing, open_sources
from calibprep.stream.opening import Kind, open_samples
from calibprep.stream.samples import Batches
from calibprep.system.files import checksum, file_checksum
from calibprep.validation import UnusableSet

__all__ = ["UnusableSet"]

MOST_CALIBRATING = 128  # photos. More cost time, and hardly change the ranges.
MOST_CHECKED = 64
# These say which part of one source is meant, and not what a sample shows.
_OF_ONE_SOURCE = ("split", "licenses", "shares", "select", "reshuffled")


class CalibrationData(NamedTuple):
    calibration: Batches
    check: Batches  # those on which INT8 is compared with float
    is_checked_on_the_set: bool
    problems: list[Problem]
    notes: list[str]
    # As many unseen samples as there are, up to this number. Those of `check` come first.
    larger_check: Callable[[int], Batches]


def open_batches(
    model: Model, data: Any, *, labels: Any = None, with_truth: bool = False, **choice: Any
) -> Batches:
    """Opens a set or photos as a model's batches. A faulty set raises UnusableSet.

    `with_truth` asks for the data's own labels, if it has any and `labels` names no others.
    """
    options = replace(_options(model, choice, DEFAULT_COUNT), wants_labels=with_truth)
    return _batches(model, data, options, labels)


def open_photos(model: Model, source: Any, recipe: Any, most: int, **choice: Any) -> Batches:
    """Opens up to `most` photos with their labels, also where they would pass as a set."""
    options = _options(model, choice | {"recipe": recipe}, most)
    return _batches(model, source, options, kind="photos")


def open_calibration(
    model: Model,
    data: Any,
    *,
    check: Any = None,
    labels: Any = None,
    most_checked: int = MOST_CHECKED,
    **choice: Any,
) -> CalibrationData:
    """Opens the samples to calibrate on, and those of any other photos to check on."""
    options = _options(model, choice, MOST_CALIBRATING)
    most_checked = _in_whole_batches(most_checked, options)
    if check is None:
        calibration, held_out = _divided(model, data, options, labels, most_checked)
        check_options = replace(options, count=None)
    else:
        own_options, check_options = _options_of_each(options, data, check)
        calibration = _batches(model, data, own_options)
        held_out = _held_out(calibration, check, check_options, labels, most_checked)
    problems = calibration.problems + held_out.problems
    checked = held_out or calibration.at_most(most_checked)
    if check is not None and not held_out:
        message = "has too few unseen photos for a batch, so the calibration's photos are used"
        problems.append(warning("check-overlaps", "--check", message, "Give it other photos."))

    @cache
    def larger_check(most: int) -> Batches:
        if held_out.samples < most_checked or most <= held_out.samples or check_options.count:
            return checked
        source = data if check is None else check
        larger = _held_out(calibration, source, check_options, labels, most)
        ranks = {(each.source, each.region): rank for rank, each in enumerate(checked.origins)}
        origins = sorted(larger.origins, key=lambda o: ranks.get((o.source, o.region), len(ranks)))
        return larger.only(origins) if larger.samples > checked.samples else checked

    problems = list(dict.fromkeys(problems))
    notes = calibration.notes
    return CalibrationData(calibration, checked, not held_out, problems, notes, larger_check)


def photo_record(calibration: Batches) -> dict[str, str]:
    """Gives the metadata by which an INT8 model tells `compare` which photos calibrated it."""
    hashes = {each.source_hash[:SHORT_HASH] for each in calibration.origins if each.source_hash}
    return {PHOTOS_KEY: " ".join(sorted(hashes))} if hashes else {}


def overlap_problems(int8: Model | None, batches: Batches) -> list[Problem]:
    """Warns if the model records that some of these samples' photos calibrated it."""
    known = int8.calibration_photos if int8 else frozenset()
    count = sum((each.source_hash or "")[:SHORT_HASH] in known for each in batches.origins)
    if not count:
        return []
    message = (
        f"was calibrated on the photos of {count:,} of these {counted(batches.samples, 'sample')}, "
        "which flatters the result"
    )
    hint = "Give other photos, or leave those out by naming this model with --exclude."
    return [warning("check-overlaps", str(int8), message, hint)]


def _options(model: Model, keywords: dict[str, Any], most: int) -> Options:
    """Checks the options. `most` is how many photos are taken where no count is given."""
    options = Options.of(keywords | {"model": model})
    most = _in_whole_batches(most, options)
    return replace(options, default_count=most, runs_model=True, wants_labels=True)


def _in_whole_batches(count: int, options: Options) -> int:
    return max(options.per_batch, count - count % options.per_batch)


def _batches(
    model: Model, data: Any, options: Options, labels: Any = None, kind: Kind | None = None
) -> Batches:
    of_the_labels = Narrowing()
    if labels is not None and is_surely_a_set(data):
        of_the_labels = Narrowing(images=options.images, split=options.split)
        options = replace(options, images=None, split=None)
    options = replace(options, wants_labels=options.wants_labels and labels is None)
    with open_samples(data, options, kind) as (samples, source):
        batches = Batches(**vars(samples), model=model, progress=options.progress)
        if len(model.inputs) == 1:
            batches = replace(batches, image_input=model.inputs[0].name)
        batches.read(batches.origins_of(0))  # so that data for another model is refused at once
        if source:
            batches = with_own_labels(batches, source)
    if labels is not None:
        return with_labels_from(_as_photos(batches) or batches, labels, of_the_labels)
    if options.wants_labels and (photos := _as_photos(batches)):
        with suppress(CalibprepError):  # they have no labels
            return with_labels_from(photos, data, Narrowing())
    return batches


def _as_photos(batches: Batches) -> Batches | None:
    """Treats a set of pictures at the model's size as photos, which may have labels."""
    inventory = batches.inventory
    if not inventory or inventory.manifest or not inventory.main.is_picture:
        return None
    size, files = inventory.form.size, inventory.main.listed
    whole = Placement(0, 0, *size, *size)
    origins = [
        replace(each, placement=whole, size=size, source_hash=file_checksum(files[each.place].path))
        for each in batches.origins
    ]
    return replace(batches, origins=origins)


# Holding photos out


def _divided(
    model: Model, data: Any, options: Options, labels: Any, most_checked: int
) -> tuple[Batches, Batches]:
    """Divides photos: the first calibrate, as in a set, and the next check. A set stays whole.

    Unless a count is given, a source with too few for both gives a third of them to the check.
    """
    if options.count == "all" or is_surely_a_set(data):
        whole = _batches(model, data, options, labels)
        return whole, whole.only([])
    most = min(options.most + most_checked, MAX_COUNT)
    together = replace(options, count=None, default_count=most)
    whole = _batches(model, data, together, labels, "photos" if options.count else None)
    if whole.inventory:
        return whole, whole.only([])
    if options.count:
        calibration = whole.with_count(options.most, options)
    else:
        photos = list(dict.fromkeys(each.source_hash for each in whole.origins))
        a_third = len(photos) // whole.batch_size // 3 * whole.batch_size
        used = set(photos[: len(photos) - min(most_checked, a_third)])
        origins = [each for each in whole.origins if each.source_hash in used]
        calibration = whole.only(origins[: options.most])
    unseen = _unseen(replace(whole, problems=[]), calibration)
    return calibration, unseen.drawn(most_checked, options)


def _options_of_each(options: Options, data: Any, check: Any) -> tuple[Options, Options]:
    """Shares the user's options out between the calibration's data and that of the check."""
    if is_surely_a_set(data) and is_surely_a_set(check):  # which refuse any choice of photos
        return replace(options, count=None, split=None, transform=None), options
    if is_surely_a_set(data):  # so every option about photos is meant for the check
        return _for_a_set(options), options
    own = replace(options, split=None, images=None if _is_folder(data) else options.images)
    images = None if own.images and _is_folder(check) else options.images
    return own, replace(options, count=None, images=images)


def _is_folder(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and os.path.isdir(data)


def _for_a_set(options: Options) -> Options:
    """Drops every option that is about photos."""
    kept = "recipe", "model", "input", "batch_size", "progress", "runs_model", "wants_labels"
    return Options(**{name: getattr(options, name) for name in kept})


def _held_out(used: Batches, check: Any, options: Options, labels: Any, most: int) -> Batches:
    """Opens up to `most` samples of `check`, from photos that gave none to `used`."""
    options = replace(options, default_count=_in_whole_batches(most, options))
    if (look := first_look(check)) and not look.may_be_photos:
        # Its recipe, if it has one, must agree with the calibration's.
        recipe = used.recipe if look.has_recipe or look.lacks_values else None
        as_a_set = replace(
            _for_a_set(options), recipe=recipe or options.recipe, split=options.split
        )
        return _unseen(_batches(used.model, check, as_a_set, labels), used).drawn(
            options.most, options
        )
    if used.inventory:
        options = _like_the_set(used, check, options)
    hashes = frozenset(each.source_hash for each in used.origins if each.source_hash)
    options = replace(options, excluded_hashes=options.excluded_hashes | hashes)
    open_check = partial(_batches, used.model, check, labels=labels, kind="photos")
    try:
        other = open_check(options)
        if (unseen := _unseen(other, used)).samples < other.samples:
            # Only their tensors show the set's photos, so the rest has to be looked for.
            more = replace(options, count=None, default_count=options.most + used.samples)
            unseen = _unseen(open_check(more), used)
    except DataError as cause:
        if cause.problem.code != "too-few" or isinstance(options.count, int):
            raise
        return used.only([])
    problems = [problem for problem in unseen.problems if problem.code != "exclude-unused"]
    return replace(unseen, problems=problems).drawn(options.most, options)


def _unseen(other: Batches, used: Batches) -> Batches:
    """Keeps the samples that `used` lacks, by their photos' hashes or else by their values."""
    has_hashes = all(each.source_hash for each in (*other.origins, *used.origins))

    def mark(batches: Batches, origin: Origin) -> Hashable:
        if has_hashes:
            return origin.source_hash
        return frozenset(map(checksum, batches.arrays([origin]).values()))

    seen = {mark(used, each) for each in used.origins}
    return other.only([each for each in other.origins if mark(other, each) not in seen])


def _like_the_set(used: Batches, check: Any, options: Options) -> Options:
    """Gives a check the set's own preprocessing, constants and choice of photos."""
    content, transform = used.manifest, options.transform
    if transform is None and content and content.transform:
        message = f"--check needs the transform {content.transform}, as a set never runs code"
        raise UsageError(message, "Give it again with --transform.")
    if transform is not None and content and content.recipe and content.images[0].placement:
        message = "--transform is given, but a recipe made this set"
        raise UsageError(message, "Leave it out: --check uses the set's own recipe.")
    if transform is None and used.recipe is None:
        hint = "Give --preset, --recipe or --transform."
        raise UsageError("--check needs the recipe, and this set was made elsewhere", hint)
    if content:
        given: dict[str, Any] = options.choice | ({"seed": options.seed} if options.seed else {})
        options = replace(options, **choice_for_check(content, check) | given)
    assert used.inventory
    recipe = NO_RECIPE if transform else used.recipe or NO_RECIPE
    name = used.inventory.form.name or None
    return replace(options, recipe=recipe, model=None, input=name, like=content)


def choice_for_check(content: Manifest, check: Any) -> dict[str, Any]:
    """The options with which other photos give the same kind of samples as this set has."""
    choice = {name: value for name, value in content.choice.items() if name not in _OF_ONE_SOURCE}
    if "categories" in choice and "boxes" not in choice:
        with (source := open_sources(check, Narrowing(needs_classes=True))).resources:
            if not set(choice["categories"]) <= set(source.classes):  # it has no such labels
                del choice["categories"]
    # In the set's own order, the first photos left are those that it had a reason to pass over.
    return choice | {"seed": content.seed ^ 1}
