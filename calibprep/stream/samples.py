"""Finished samples that can be read in any order, from photos and as a model's batches."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import counted, some
from calibprep.recipes.canvas import Fitted
from calibprep.recipes.presets import doubts
from calibprep.recipes.recipe import Recipe, spelt_out, steps_of, values_of
from calibprep.recipes.values import as_rgb, channels_last
from calibprep.sampling.loading import Loader
from calibprep.sampling.options import Options
from calibprep.sampling.picking import Picker, remainder_warning, skips_in_words
from calibprep.sampling.preprocessing import Preprocessing
from calibprep.sampling.regions import Origin
from calibprep.sets.inventory import Inventory
from calibprep.sets.manifest import Manifest
from calibprep.sets.writing import sample_checksum
from calibprep.sources.source import Source, Truth
from calibprep.sources.storage.spool import Scratch
from calibprep.system.arrays import Array, Input, Sample, one_or_all
from calibprep.system.files import MIB, checksum, file_checksum
from calibprep.system.workers import Progress, Workers

_Self = TypeVar("_Self", bound="Samples")

_MOST_SERVING = 4  # threads. So little is left to do that more only wait for each other.
MEMORY_BUDGET, _BUDGET_BESIDE_A_MODEL = 512 * MIB, 64 * MIB

Feed = dict[str, Array]  # by the model's input names, ready for a runtime


@dataclass(frozen=True, eq=False)
class Samples:
    """The samples of a set or a source. To leave some out, filter their origins."""

    origins: Sequence[Origin]
    fill: Callable[[int, Sample], None]  # writes the checked sample of a place into these arrays
    checksums: list[str]  # by place
    conversion: str  # what `fill` does to the data that the checksums cover
    inputs: list[Input]
    image_input: str | None  # the one that a recipe makes, or else the largest
    recipe: Recipe | None  # None for a transform's samples and for bare tensors
    batch_size: int
    name: str
    skipped: list[Problem]
    problems: list[Problem]
    files: list[Path]  # which no output may replace
    notes: list[str] = field(default_factory=list)  # sentences on what was decided for the user
    inventory: Inventory | None = None  # None for photos
    workers: int = 1

    @property
    def manifest(self) -> Manifest | None:
        return self.inventory.manifest if self.inventory else None

    @property
    def fingerprint(self) -> str:
        """A checksum of all opened samples. Caches record it, so every release gives the same."""
        served = self.checksums[: self._in_batches(len(self.checksums))]
        shapes = {each.name: (self.batch_size, *each.shape) for each in self.inputs}
        dtypes = {each.name: each.dtype for each in self.inputs}
        parts = [one_or_all(shapes), one_or_all(dtypes), self.conversion, served]
        return checksum(json.dumps(parts).encode())

    def arrays(self, origins: Sequence[Origin]) -> dict[str, Array]:
        """Reads these samples into a new C-contiguous array for each input."""
        batch = {i.name: np.empty((len(origins), *i.shape), i.dtype) for i in self.inputs}
        for row, origin in enumerate(origins):
            self.fill(origin.place, {name: array[row, ...] for name, array in batch.items()})
        return batch

    def origins_of(self, batch: int) -> Sequence[Origin]:
        return self.origins[batch * self.batch_size : (batch + 1) * self.batch_size]

    def only(self: _Self, origins: Sequence[Origin]) -> _Self:
        """Keeps only these samples, less any that do not fill a batch."""
        return replace(self, origins=origins[: self._in_batches(len(origins))])

    def drawn(self: _Self, count: int, options: Options) -> _Self:
        """Draws up to `count` samples from all over a set, which may be sorted by class."""
        content = self.manifest
        is_shuffled = not self.inventory or (
            content and content.images[0].source_hash and content.choice.get("select") != "first"
        )
        if is_shuffled or options.select == "first":
            return self.only(self.origins[:count])

        def rank(origin: Origin) -> int:
            return xxh3_64_intdigest(ascii(str(origin)).encode(), options.seed)

        chosen = sorted(self.origins, key=rank)[: self._in_batches(count)]
        return self.only(sorted(chosen, key=lambda origin: origin.place))

    def with_count(self: _Self, count: int | None, options: Options) -> _Self:
        """Keeps `count` samples, or all for None, in whole batches. Too few are an error."""
        available, size = len(self.origins), self.batch_size
        wanted = available if count is None else count
        if not size <= self._in_batches(wanted) <= available:
            need = f"a batch of {size:,}" if count is None else f"a count of {count:,}"
            message = f"has {counted(available, 'usable sample')}, too few for {need}"
            raise DataError("too-few", self.name, message, "Add images, or ask for fewer.")
        problems = [problem for problem in self.problems if problem.code != "remainder"]
        problems += [remainder_warning(wanted, size)] if wanted % size else []
        chosen = self.only(self.origins) if count is None else self.drawn(count, options)
        return replace(chosen, problems=problems)

    def _in_batches(self, count: int) -> int:
        return count - count % self.batch_size


def photo_samples(source: Source, options: Options) -> Samples:
    """Makes samples of photos. All are decoded now, as only that shows which are usable.

    The fitted pixels are kept, at a quarter of the size of their tensors.
    """
    recipe, transform, spec, notes = Preprocessing.of(options)
    steps = steps_of(recipe) if recipe else None
    scratch = Scratch(memory=_BUDGET_BESIDE_A_MODEL if options.runs_model else MEMORY_BUDGET)
    fetchers: list[dict[str, Callable[[], Array]]] = []
    checksums: list[str] = []

    def store(origin: Origin, fitted: Fitted) -> tuple[dict[str, Callable[[], Array]], str]:
        """Keeps a sample. Gives its fetchers, and what sets it apart from its photo's others."""
        if transform is None:
            return {spec.name: scratch.keep(fitted.shown)}, str(origin.region or "")
        sample = transform(fitted.shown, str(origin))
        mark = sample_checksum([checksum(sample[each.name]) for each in spec.inputs])
        return {name: scratch.keep(array) for name, array in sample.items()}, mark

    def keep(origin: Origin, stored: tuple[dict[str, Callable[[], Array]], str]) -> None:
        fetchers.append(stored[0])
        checksums.append(f"{origin.source_hash}{stored[1]}")

    picker = Picker(Loader(source, recipe, options, Workers(options.workers)))
    picker.pick(store, keep)
    origins = picker.finish()
    spec.check_batch_size(options.per_batch)
    paths = [source.path_of(each.source) for each in origins]
    stamps = [_stamp(path) for path in paths]

    def fill(place: int, out: Sample) -> None:
        origin, path = origins[place], paths[place]
        is_touched = _stamp(path) not in (None, stamps[place])
        if path and is_touched and file_checksum(path) != origin.source_hash:
            message = "has changed since the stream was opened"
            raise DataError("checksum-mismatch", origin.source, message, "Open the stream again.")
        for name, array in spec.constants.items():
            out[name][...] = array
        for name, fetch in fetchers[place].items():
            if steps and origin.placement:
                steps.tensor(Fitted(fetch(), origin.placement), out[name])
            else:
                out[name][...] = fetch()

    problems = doubts(values_of(recipe)) if recipe else []
    problems += spec.warnings + picker.warnings + (transform.warnings if transform else [])
    if skipped := picker.skipped:
        message = f"skipped {skips_in_words(skipped)}"
        problems.append(warning("skipped", "", message, f"The first is {skipped[0]}"))
    return Samples(
        origins,
        fill,
        checksums,
        conversion=spelt_out(recipe) + "".join(map(checksum, spec.constants.values())),
        inputs=spec.inputs,
        image_input=spec.name,
        recipe=recipe,
        batch_size=options.per_batch,
        name=some(source.parts),
        skipped=skipped,
        problems=problems,
        files=[Path(path) for path in [*paths, *source.folders] if path],
        notes=notes,
        workers=min(options.workers, _MOST_SERVING),
    )


def _stamp(path: str | None) -> tuple[int, int] | None:
    with suppress(OSError):
        if path:
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None


# Samples as one model takes them, each with where it came from.


class Batch(NamedTuple):
    feed: Feed
    origins: Sequence[Origin]

    @property
    def places(self) -> list[int]:
        return [origin.place for origin in self.origins]


@dataclass(frozen=True, eq=False, kw_only=True)
class Batches(Samples):
    """Samples in the batches that a model takes, read as they are needed. `len` counts batches."""

    model: Model
    truth: Truth | None = None
    progress: Progress | None = None

    @property
    def set_size(self) -> int | None:
        """How many samples a stored set has in all. It is None for photos."""
        return self.inventory.main.count if self.inventory else None

    @property
    def samples(self) -> int:
        return len(self.origins)

    def __len__(self) -> int:
        return self.samples // self.batch_size

    def __getitem__(self, number: int) -> Batch:
        origins = self.origins_of(range(len(self))[number])
        return Batch(self.read(origins), origins)

    def __iter__(self) -> Iterator[Batch]:
        for number in range(len(self)):
            yield self[number]
            self.report_done(number)

    def read(self, origins: Sequence[Origin]) -> Feed:
        return self.model.feed(self.arrays(origins))

    def report_done(self, number: int) -> None:
        if self.progress:
            self.progress((number + 1) * self.batch_size, self.samples)

    def feeds(self) -> Iterator[Feed]:
        return (batch.feed for batch in self)

    def at_most(self, samples: int) -> "Batches":
        """Keeps one batch at least, spread evenly over the samples, as a set may be sorted."""
        count = min(len(self), max(1, samples // self.batch_size))
        numbers = (number * len(self) // count for number in range(count))
        return self.only([origin for number in numbers for origin in self.origins_of(number)])

    def picture(self, origin: Origin) -> Array | None:
        """The canvas that the model saw, as H x W x 3 uint8 RGB. None without a recipe."""
        if self.recipe is None or self.image_input is None:
            return None
        tensor = self.read([origin] * self.batch_size)[self.image_input]
        image = channels_last(tensor.reshape(-1, *self.recipe.shape)[0], self.recipe.layout)
        pixels = values_of(self.recipe).levels(image).round().clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(as_rgb(pixels, self.recipe.channels))
