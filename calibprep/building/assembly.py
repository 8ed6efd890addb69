"""Puts finished samples together as a set. `build` and `convert` both end here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibprep.formats import FORMATS
from calibprep.problems import DataError, Problem, StrPath, checked_path, warning, writing
from calibprep.recipes.presets import doubts
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.recipes.values import channels_last
from calibprep.sampling.frames import Likeness, grid_of
from calibprep.sampling.preprocessing import SampleSpec
from calibprep.sampling.regions import Origin
from calibprep.sets import manifest
from calibprep.sets.manifest import Manifest
from calibprep.sets.writing import SampleChecksums, SetWriter, check_space, file_shape
from calibprep.system.arrays import Array, Sample, Shape
from calibprep.system.workers import Workers
from calibprep.targets import rules
from calibprep.targets.rules import (
    LIST_NAME,
    StoredInput,
    archive_for,
    columns_for,
    encode_list,
    main_column,
)

_OF_THIS_RUN_ONLY = ("output-name", "unfilled-input")  # they name paths, which a manifest does not


@dataclass(frozen=True)
class BuildResult:
    """What was written.

    Attributes:
        path, format: The set's folder, and the format of its data files.
        count, files: How many samples and data files it has.
        shape, dtype, value_range: Those of one data file as stored, for the image's input.
        classes: How many samples show each class, if the source has labels.
        skipped, warnings: What was left out and why, and what else was noticed.
        manifest: What the set's manifest.json holds. Its form is not part of the public API.
    """

    path: Path
    format: str
    count: int
    files: int
    shape: Shape
    dtype: str
    value_range: tuple[float, float]
    classes: dict[str, int]
    skipped: list[Problem]
    warnings: list[Problem]
    manifest: Manifest = field(repr=False, compare=False)


class StoredSample(NamedTuple):
    """The small record of a sample that has been written into a slot."""

    written: SampleChecksums
    grid: Array | None
    value_range: tuple[float, float]


class Assembly:
    """A set in the making. It refuses at once what the target is known not to take."""

    def __init__(
        self,
        output: StrPath,
        target: str | None,
        format: str | None,
        batch_size: int,
        recipe: Recipe | None,
        spec: SampleSpec,
    ) -> None:
        self.folder, self._target = checked_path("the output", output), target
        self.recipe, self.spec, self._batch_size = recipe, spec, batch_size
        self._tool = rules.choose_target(target, format)
        self.per_file = rules.images_per_file(self._tool, batch_size)
        self.stored_recipe = rules.stored_form(self._tool, recipe) if recipe else None
        self.warnings = _name_warnings(self.folder, self._tool.format)
        if recipe:
            self.warnings += doubts(values_of(recipe)) + rules.value_warnings(self._tool, recipe)
        first_file = self._tool.stem.format(0) + FORMATS[self._tool.format].suffix
        encode_list(self._tool, self.folder, [first_file])  # for its errors
        self._entries: list[manifest.Image] = []
        self._ranges: list[tuple[float, float]] = []
        self._likeness = Likeness()
        self.is_started = False

    def start(self, staging: Path, count: int, recipe_input: str) -> None:
        """Opens the files, once the samples' form is fixed. `count` is how many will come, or 0."""
        self.spec.check_batch_size(self._batch_size)
        self.warnings += self.spec.layout_warnings(self._tool.layout)
        recipe = self.stored_recipe
        stored = manifest.input_of(recipe, recipe_input) if recipe else None
        self._columns = columns = columns_for(self._tool, self.spec.inputs, stored)
        self._main = main_column(columns)
        self._staging, self._archive = staging, archive_for(self._tool, columns)
        needed = sum(c.stored.nbytes // (4 if FORMATS[c.format].encode else 1) for c in columns)
        check_space(staging, self.folder, count * needed * (2 if self._archive else 1))
        self._writer = SetWriter(staging, self.folder, self._tool, columns, self.per_file)
        self.is_started = True

    def put(
        self, slot: int, sample: Sample, shown: Array | None = None, ends: Array | None = None
    ) -> StoredSample:
        """Writes a sample into a slot, on any worker. A recipe's array is in its stored form.

        A caller that knows the image without its padding, or its extreme values, saves the search.
        """
        arrays = {c.stored.name: _as_stored(c, sample[c.stored.name]) for c in self._columns}
        main, layout = arrays[self._main.stored.name], self._main.stored.layout
        shown = channels_last(main, layout) if shown is None and layout else shown
        ends = main if ends is None else ends
        grid = None if shown is None else grid_of(shown)
        value_range = float(ends.min()), float(ends.max())
        return StoredSample(self._writer.put(slot, arrays), grid, value_range)

    def keep(self, origin: Origin, stored: StoredSample) -> None:
        """Makes the sample in the origin's slot the set's next."""
        self._writer.keep(origin.place, stored.written)
        number = len(self._entries) // self.per_file if self.per_file else 0
        file = self._writer.names(number)[0]
        self._entries.append(origin.as_entry(file, stored.written.checksum, self.recipe))
        self._ranges.append(stored.value_range)
        if stored.grid is not None:
            self._likeness.add(stored.grid)

    def finish(
        self, count: int, workers: Workers, skipped: list[Problem], **making: Any
    ) -> BuildResult:
        """Keeps the first `count` samples, and writes the manifest with `making` in it."""
        entries, files = self._entries[:count], self._writer.finish(count, workers)
        warnings = self.warnings + self.spec.warnings + rules.count_warnings(self._tool, count)
        warnings += self._likeness.warnings()
        warnings += _equal_samples(entries)
        stored, constants = self.stored_recipe, self.spec.constants
        inputs = [manifest.NamedInput.of(c, constants.get(c.served.name)) for c in self._columns]
        content = manifest.Manifest(
            format=self._tool.format,
            target=self._target,
            batch_size=self._batch_size,
            recipe=self.recipe,
            stored=manifest.StoredForm.of(stored) if stored else None,
            files=files,
            images=entries,
            skipped=[manifest.Note.of(problem) for problem in skipped],
            warnings=[manifest.Note.of(p) for p in warnings if p.code not in _OF_THIS_RUN_ONLY],
            inputs=[] if self.recipe and len(inputs) == 1 else inputs,
            archive=self._archive,
            **making,
        )
        with writing(self.folder):
            (self._staging / LIST_NAME).write_bytes(content.encoded_list(self.folder))
            (self._staging / manifest.NAME).write_bytes(manifest.encode(content))
        lows, highs = zip(*self._ranges[:count], strict=True)
        return BuildResult(
            path=self.folder,
            format=self._tool.format,
            count=count,
            files=len(content.names_on_disk),
            shape=file_shape(self._main, self.per_file or count),
            dtype=self._main.stored.dtype,
            value_range=(min(lows), max(highs)),
            classes=content.classes,
            skipped=skipped,
            warnings=warnings,
            manifest=content,
        )


def _equal_samples(entries: list[manifest.Image]) -> Iterator[Problem]:
    first_with: dict[str, manifest.Image] = {}
    for entry in entries:
        if (first := first_with.setdefault(entry.checksum, entry)) is entry:
            continue
        if entry.region or first.region:  # the rest of both photos may differ
            message = f"gives the same sample {_where(entry)} as {first.source} {_where(first)}"
            yield warning("duplicate", entry.source, message)
        else:
            yield warning("duplicate", entry.source, f"equals {first.source}", "Keep one of them.")


def _where(entry: manifest.Image) -> str:
    return f"in its region {entry.region}" if entry.region else "as a whole"


def _as_stored(column: StoredInput, array: Array) -> Array:
    if column.by_recipe:
        return array
    arranged = column.served.arranged_as(column.stored, array)
    stored = arranged.astype(column.stored.dtype, copy=False)
    if stored.dtype != array.dtype and not np.array_equal(stored.astype(array.dtype), arranged):
        message = f"{column.served.name} has values that the target's {stored.dtype} cannot hold"
        raise DataError("wrong-dtype", "", message, "Choose another target, or --format npy.")
    return stored


def _name_warnings(folder: Path, format: str) -> list[Problem]:
    suffix = folder.suffix.lower()
    if suffix not in (".npy", ".npz", ".raw", ".bin", ".txt", ".zip", ".tar", ".cache", ".onnx"):
        return []
    message = f"is a folder of {format.upper()} data, although it is named like a {suffix} file"
    hint = "For one NPY file with all samples in that folder, give --for modelopt."
    return [warning("output-name", os.fspath(folder), message, hint)]
