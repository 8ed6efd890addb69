"""Finished samples that can be read in any order, whether a set holds them or a source."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibprep.problems import DataError, Problem, StrPath
from calibprep.problems.wording import counted
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.picking import remainder_warning
from calibprep.sampling.regions import Region, Size
from calibprep.system.arrays import Array, Input, Sample, one_or_all
from calibprep.system.files import checksum


@dataclass(frozen=True)
class Origin:
    """Where a sample came from. What is not known is None."""

    place: int  # among all the samples of its set or source, from 0
    source: str  # the photo's name, or else the data file's
    region: Region | None = None  # None is the whole photo
    placement: Placement | None = None  # of the region, on the canvas
    size: Size | None = None  # the upright photo's width and height
    source_hash: str | None = None
    labelled_as: str | None = None  # the photo's name in the ground truth

    def __str__(self) -> str:
        return f"{self.source} ({self.region})" if self.region else self.source

    def to_photo(self, boxes: Array) -> Array:
        """N x 4 corners, from the input's pixels to the photo's. It needs a placement."""
        assert self.placement
        corner = (self.region.x, self.region.y) if self.region else (0, 0)
        mapped: Array = self.placement.to_source(boxes).reshape(-1, 4) + corner * 2
        return mapped


@dataclass(frozen=True)
class Samples:
    fill: Callable[[int, Sample], None]  # writes one checked sample into these arrays, or raises
    origin: Callable[[int], Origin]
    checksums: list[str]  # one for each sample
    conversion: str  # what `fill` does to the data that the checksums cover
    inputs: list[Input]
    main_input: str  # the one that a recipe makes
    recipe: Recipe | None
    batch_size: int
    skipped: list[Problem]
    warnings: list[Problem]
    files: list[Path]
    workers: int = 1

    def __len__(self) -> int:
        return len(self.checksums)

    def batch(self, places: Sequence[int]) -> dict[str, Array]:
        """New C-contiguous arrays, by input."""
        batch = {i.name: np.empty((len(places), *i.shape), i.dtype) for i in self.inputs}
        for row, place in enumerate(places):
            self.fill(place, {name: array[row, ...] for name, array in batch.items()})
        return batch

    @property
    def batch_shapes(self) -> dict[str, tuple[int, ...]]:
        return {each.name: (self.batch_size, *each.shape) for each in self.inputs}

    @property
    def fingerprint(self) -> str:
        """Caches record it, so the same samples must give the same one in every release."""
        served = self.checksums[: len(self) - len(self) % self.batch_size]
        shape, dtype = self.batch_shapes, {each.name: each.dtype for each in self.inputs}
        parts = [one_or_all(shape), one_or_all(dtype), self.conversion, served]
        return checksum(json.dumps(parts).encode())


def batch_warnings(count: int, batch_size: int, path: StrPath) -> list[Problem]:
    """Raises if the samples do not fill one batch."""
    if count < batch_size:
        message = f"has {counted(count, 'image')}, too few for a batch of {batch_size:,}"
        raise DataError("too-few", path, message, "Lower the batch size, or add images.")
    return [remainder_warning(count, batch_size)] if count % batch_size else []
