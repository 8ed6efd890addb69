"""Samples as one model takes them, each with where it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibprep.models.model import Model
from calibprep.recipes.recipe import values_of
from calibprep.recipes.values import as_rgb, channels_last
from calibprep.sampling.regions import Origin
from calibprep.sources.source import Truth
from calibprep.stream.samples import Samples
from calibprep.system.arrays import Array
from calibprep.system.workers import Progress

__all__ = ["Batch", "Batches", "Feed", "Origin"]

Feed = dict[str, Array]  # by the model's input names, ready for a runtime


class Batch(NamedTuple):
    feed: Feed
    origins: Sequence[Origin]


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
