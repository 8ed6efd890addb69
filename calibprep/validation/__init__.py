"""`validate` finds every problem of a set, ours or made elsewhere. It reads each file once."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from calibprep.formats.axes import layout_of
from calibprep.problems import DataError, Problem, StrPath, error
from calibprep.problems.wording import counted, dimensions
from calibprep.recipes.values import channels_last
from calibprep.sampling.frames import Likeness, Place, duplicate_warnings, grid_of
from calibprep.sets.inventory import DataFile, Expected, Inventory
from calibprep.sets.manifest import NAME
from calibprep.sets.opening import take_inventory
from calibprep.system.arrays import Array
from calibprep.system.files import checksum, file_checksum
from calibprep.system.workers import Progress, Workers, check_progress, usable_cores
from calibprep.targets.rules import check_size
from calibprep.validation import audit
from calibprep.validation.audit import ImageFigures, measure
from calibprep.validation.fitness import (
    blind_rebuild,
    fitness_problems,
    repair_command,
    stated_fill,
    stored_values,
)

Watcher = Callable[[Place, Array], object]  # is shown each image, channels last

_Stored = tuple[Place, Array, str | None]  # with its layout
_MOST_WORKERS = 4
_LEAST_SIDE = 8  # of a photo. Anything smaller is readings or matrices, unless the user says.
_LEAST_SIDE_OF_A_STRIP = 16  # a line of text has more, and a window of a dozen sensors has not


@dataclass(frozen=True)
class Validation:
    """Every finding, errors first. `repair` is the command that mends the errors, if any."""

    problems: list[Problem]
    repair: str | None = None
    is_strict: bool = field(default=False, repr=False)
    scope: tuple[str, ...] = field(default=(), repr=False, compare=False)  # what was checked

    @property
    def ok(self) -> bool:
        """Whether there is no error and, if the check was strict, no warning either."""
        if self.is_strict:
            return not self.problems
        return all(problem.severity != "error" for problem in self.problems)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        """The result in one line."""
        errors = [problem for problem in self.problems if problem.severity == "error"]
        warnings = counted(len(self.problems) - len(errors), "warning")
        if not errors and not self.ok:
            return f"Not accepted, as the check is strict: {warnings}"
        if not errors:
            return f"OK, with {warnings}" if self.problems else "OK: no problem found"
        files = {problem.file for problem in errors} - {""}
        others = f", and {warnings}" if len(errors) < len(self.problems) else ""
        where = f" in {counted(len(files), 'file')}" if files else ""
        return f"Not usable: {counted(len(errors), 'error')}{where}{others}"


class UnusableSet(DataError):
    """The set's first error. `validation` has them all, and the repair."""

    def __init__(self, validation: Validation, path: Path) -> None:
        first = validation.problems[0]
        hint = f"{first.hint} `calibprep validate` lists every problem, and the repair.".strip()
        super().__init__(first.code, first.file or path, first.message, hint, first.index)
        self.args = (validation, path)  # for pickle
        self.validation = validation


def examine(
    path: StrPath,
    expected: Expected,
    progress: Progress | None = None,
    watcher: Callable[[Inventory], Watcher] | None = None,
) -> tuple[Validation, Inventory | None]:
    check_progress(progress)
    if expected.target and expected.size:
        check_size(expected.target, expected.size)
    try:
        inventory = take_inventory(path, expected)
    except DataError as cause:
        is_damaged = (
            os.path.basename(cause.problem.file) == NAME and cause.problem.code != "newer-format"
        )
        repair = blind_rebuild(Path(path)) if is_damaged else None
        return Validation([cause.problem], repair), None
    problems = inventory.problems + fitness_problems(inventory, expected)
    problems += content_problems(
        inventory, expected, progress, watcher(inventory) if watcher else None
    )
    problems.sort(key=lambda problem: problem.severity != "error")
    found = Validation(problems, scope=tuple(_scope(path, inventory, expected)))
    if found.ok:
        return found, inventory
    return replace(found, repair=repair_command(inventory, expected, problems)), inventory


def _scope(path: StrPath, inventory: Inventory, expected: Expected) -> Iterator[str]:
    noun = "image" if inventory.form.layout and not inventory.others else "sample"
    samples = counted(sum(file.apparent_count for file in inventory.main.files), noun)
    files = inventory.all_files
    formats = "/".join(sorted({file.format.upper() for file in files}))
    size = dimensions(inventory.form.size if inventory.form.layout else inventory.form.shape)
    where = f"{counted(len(files), f'{formats} file')} of {path}"
    yield f"Checked {samples} in {where} against {size} ({inventory.main.size_from})"
    if inventory.form.channels in (1, 3) and stored_values(inventory, expected) is None:
        yield "The values were only compared with each other. Give --preset to check more."


# The files' contents: their checksums, and the audit of their values


class _SampleFigures(NamedTuple):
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
    inventory: Inventory, expected: Expected | None, readings: list[_SampleFigures]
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


def _read(stored: _Stored, is_audited: bool) -> _SampleFigures:
    place, array, layout = stored
    image = channels_last(array, layout) if layout else None
    if layout and is_audited:
        return _SampleFigures(place, checksum(array), measure(place, array, layout), True, image)
    return _SampleFigures(place, checksum(array), None, bool(np.isfinite(array).all()), image)
