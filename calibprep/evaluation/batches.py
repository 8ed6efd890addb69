"""Samples as one model takes them, each with where it came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibprep.problems import Problem
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.recipes.values import as_rgb, channels_last
from calibprep.sources.source import Truth
from calibprep.stream.samples import Origin
from calibprep.system.arrays import Array
from calibprep.system.workers import Progress

__all__ = ["Batch", "Batches", "Feed", "Origin"]

Feed = dict[str, Array]  # by the model's input names, ready for a runtime


class Batch(NamedTuple):
    feed: Feed
    origins: Sequence[Origin]


@dataclass(frozen=True, eq=False)
class Batches:
    """Batches that are read as they are needed, any number of times. `len` counts batches."""

    origins: Sequence[Origin]  # of every sample, in whole batches
    batch_size: int
    read: Callable[[Sequence[Origin]], Feed]
    recipe: Recipe | None = None  # None for a transform's samples and for bare tensors
    image_input: str | None = None  # the model's input that the recipe feeds
    truth: Truth | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # sentences on what was decided for the user
    name: str = ""
    fingerprint: str = ""  # changes whenever a batch of the whole would
    files: list[Path] = field(default_factory=list)  # which no output may replace
    set_size: int | None = None  # all the samples of a stored set. None for photos.
    progress: Progress | None = None

    @property
    def is_a_set(self) -> bool:
        return self.set_size is not None

    @property
    def samples(self) -> int:
        return len(self.origins)

    def __len__(self) -> int:
        return self.samples // self.batch_size

    def __getitem__(self, number: int) -> Batch:
        origins = self._origins_of(range(len(self))[number])
        return Batch(self.read(origins), origins)

    def __iter__(self) -> Iterator[Batch]:
        for number in range(len(self)):
            yield self[number]
            self.report_done(number)

    def report_done(self, number: int) -> None:
        if self.progress:
            self.progress((number + 1) * self.batch_size, self.samples)

    def feeds(self) -> Iterator[Feed]:
        return (batch.feed for batch in self)

    def at_most(self, samples: int) -> "Batches":
        """One batch at least. They are spread evenly, as a set made elsewhere may be sorted."""
        count = min(len(self), max(1, samples // self.batch_size))
        numbers = (number * len(self) // count for number in range(count))
        return self.only([origin for number in numbers for origin in self._origins_of(number)])

    def only(self, origins: Sequence[Origin]) -> "Batches":
        """These samples, as far as they fill batches."""
        return replace(self, origins=origins[: len(origins) - len(origins) % self.batch_size])

    def picture(self, origin: Origin) -> Array | None:
        """The canvas that the model saw, as H x W x 3 uint8 RGB. None without a recipe."""
        if self.recipe is None or self.image_input is None:
            return None
        tensor = self.read([origin] * self.batch_size)[self.image_input]
        image = channels_last(tensor.reshape(-1, *self.recipe.shape)[0], self.recipe.layout)
        pixels = values_of(self.recipe).levels(image).round().clip(0, 255).astype(np.uint8)
        return np.ascontiguousarray(as_rgb(pixels, self.recipe.channels))

    def _origins_of(self, number: int) -> Sequence[Origin]:
        return self.origins[number * self.batch_size : (number + 1) * self.batch_size]
