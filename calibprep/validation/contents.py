"""Reads every file once: its checksum, and the audit of its values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from calibprep.formats.axes import layout_of
from calibprep.problems import DataError, Problem, error
from calibprep.recipes.values import channels_last
from calibprep.sampling.frames import Likeness, Place, duplicate_warnings, grid_of
from calibprep.sets.inventory import DataFile, Expected, Inventory
from calibprep.system.arrays import Array
from calibprep.system.files import checksum, file_checksum
from calibprep.system.workers import Progress, Workers, usable_cores
from calibprep.validation import audit
from calibprep.validation.audit import ImageFigures, measure
from calibprep.validation.fitness import stated_fill, stored_values

Watcher = Callable[[Place, Array], object]  # is shown each image, channels last

_Stored = tuple[Place, Array, str | None]  # with its layout
_MOST_WORKERS = 4
_LEAST_SIDE = 8  # of a photo. Anything smaller is readings or matrices, unless the user says.
_LEAST_SIDE_OF_A_STRIP = 16  # a line of text has more, and a window of a dozen sensors has not


class _Reading(NamedTuple):
    place: Place
    checksum: str
    measure: ImageFigures | None
    is_finite: bool  # where there is no measure to say so
    image: Array | None  # channels last


def content_problems(
    inventory: Inventory, expected: Expected, progress: Progress | None, watch: Watcher | None
) -> list[Problem]:
    problems: list[Problem] = []
    likeness, done = Likeness(), 0
    total = sum(file.count for file in inventory.all_files)
    workers = Workers(min(usable_cores(), _MOST_WORKERS))
    readings_by_input = []
    for each in [inventory.main, *inventory.others]:
        is_main, readings = each is inventory.main, []
        as_main, wanted = replace(inventory, main=each), expected if is_main else None
        read = partial(_read, is_audited=_holds_photos(as_main, wanted))
        with workers.in_order(read, _arrays(as_main, problems), 2 * workers.count) as results:
            for found in results:
                readings.append(found._replace(image=None))
                if is_main and found.image is not None:
                    likeness.add(grid_of(found.image))
                    if watch:
                        watch(found.place, found.image)
                if progress:
                    progress(done := done + 1, total)
        problems += _value_problems(as_main, wanted, readings)
        readings_by_input.append(readings)
    samples = list(zip(*readings_by_input, strict=False))
    checksums = ["".join(array.checksum for array in sample) for sample in samples]
    problems += duplicate_warnings([sample[0].place for sample in samples], checksums)
    return problems + likeness.warnings()


def layout_in(file: DataFile, inventory: Inventory) -> str | None:
    if file.shape == inventory.form.shape:
        return inventory.form.layout
    return layout_of(file.shape) if len(file.shape) == 3 else None


def _holds_photos(inventory: Inventory, expected: Expected | None) -> bool:
    """Whether an input holds 8-bit photos. The audit knows no masks, depth or sensor values.

    `expected` is None for an input beside the main one.
    """
    if inventory.form.dtype != "uint8" and not inventory.form.dtype.startswith("float"):
        return False
    short, long = sorted(inventory.form.size)
    is_strip = inventory.form.channels == 1 and long > 4 * short
    is_large_enough = short >= (_LEAST_SIDE_OF_A_STRIP if is_strip else _LEAST_SIDE)
    if expected is None:
        return inventory.form.channels == 3 and is_large_enough
    is_said_to = inventory.recipe or inventory.main.is_picture or "scale" in expected.fields
    channel_counts = (1, 3) if inventory.manifest else (1, 3, 4)
    return inventory.form.channels in channel_counts and bool(is_large_enough or is_said_to)


def _value_problems(
    inventory: Inventory, expected: Expected | None, readings: list[_Reading]
) -> list[Problem]:
    message, hint = "holds NaN or infinity", "Make it again, or remove it."
    spoilt = [reading.place for reading in readings if not reading.is_finite]
    problems = [error("not-finite", file, message, hint, index) for file, index in spoilt]
    measures = [reading.measure for reading in readings if reading.measure]
    values = stored_values(inventory, expected) if expected else None
    channels = len(values.mean) if values else inventory.form.channels
    alike = [m for m in measures if len(m.low) == channels]
    judged = audit.judge(alike, values, stated_fill(inventory, expected) if expected else None)
    content = inventory.manifest
    if content and not values and (content.transform or inventory.form.channels == 1):
        # Differences prove nothing if one function made them all, or if they may be depth maps.
        judged = [replace(problem, severity="warning") for problem in judged]
    is_by_recipe = expected and inventory.recipe
    if not inventory.form.layout or inventory.main.is_picture or is_by_recipe:
        return problems + judged
    for problem in audit.judge_structure(measures, inventory.form.layout, judged):
        if content and problem.code == "noise":
            continue  # a set of ours may hold arrays that are no photos
        # A transform is what the model gets at inference too, however it looks.
        is_meant = content and content.transform
        judged.append(replace(problem, severity="warning") if is_meant else problem)
    return problems + judged


def _arrays(inventory: Inventory, problems: list[Problem]) -> Iterator[_Stored]:
    for file in inventory.main.files:
        digest, found = xxh3_128() if file.checksum else None, None
        try:
            if file.is_readable:
                for index, array in enumerate(file.images(digest=digest)):
                    yield file.place(index), array, layout_in(file, inventory)
                found = digest and digest.hexdigest()
        except DataError as cause:
            problems.append(cause.problem.about(file.name))
        with suppress(OSError):  # already reported, by the reader of its header
            if file.checksum and not found and not file.member:
                found = file_checksum(file.path)
        if found and found != file.checksum:
            message = f"has the checksum {found}, but the manifest says {file.checksum}"
            problems.append(error("checksum-mismatch", file.name, message, "Copy it again."))


def _read(stored: _Stored, is_audited: bool) -> _Reading:
    place, array, layout = stored
    image = channels_last(array, layout) if layout else None
    if layout and is_audited:
        return _Reading(place, checksum(array), measure(place, array, layout), True, image)
    return _Reading(place, checksum(array), None, bool(np.isfinite(array).all()), image)
