"""A set, or a source and a recipe, as a sequence of equal batches."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from calibprep.decoding import MAX_PIXELS
from calibprep.models.model import optional_model
from calibprep.problems import DataError, Problem, StrPath, checked_path, warn, whole_number
from calibprep.problems.wording import counted
from calibprep.recipes.recipe import Recipe, checked_recipe, stated_fields
from calibprep.sampling.options import Options
from calibprep.sampling.resolving import batch_size_for
from calibprep.sampling.sample_spec import SampleSpec
from calibprep.sampling.transform import recipe_or_transform
from calibprep.sets.inventory import Expected
from calibprep.sets.opening import take_inventory
from calibprep.sources import as_list, open_sources
from calibprep.stream.live import anchored, live_samples
from calibprep.stream.stored import stored_samples
from calibprep.system.arrays import Input, one_or_all
from calibprep.system.files import MIB
from calibprep.system.shelf import Shelf
from calibprep.system.workers import Progress, Workers

_READ_AHEAD_BYTES = 64 * MIB


class BatchStream:
    """A set as a sequence of equal batches, with `len`, indexing and iteration.

    Every batch is a new C-contiguous array of `shape`, and is checked as it is read.
    For a model with several inputs, a batch is a dict of such arrays, by input name.

        for batch in BatchStream("calib", batch_size=8): ...

    Args:
        path: A set of ours, or calibration data made elsewhere.
        batch_size: The samples in a batch. The default is the set's own.
        recipe: Gives the values for a set of pixels. A set of values is checked against it.
    """

    def __init__(
        self, path: StrPath, batch_size: int | None = None, recipe: Recipe | None = None
    ) -> None:
        if batch_size is not None:
            batch_size = whole_number("the batch size", batch_size, 1)
        recipe = recipe and checked_recipe(recipe)
        path = checked_path("the set", path).absolute()  # as the working folder may change
        inventory = take_inventory(path, Expected(stated_fields(recipe) if recipe else {}))
        self._samples = stored_samples(inventory, path, recipe, batch_size)
        self._again: Callable[[], BatchStream] = partial(BatchStream, path, self.batch_size, recipe)
        for problem in self._samples.warnings:
            warn(problem)

    @classmethod
    def from_images(
        cls,
        source: Any,
        recipe: Recipe | Callable[[Any], Any],
        batch_size: int | None = None,
        *,
        count: int | str | None = None,
        seed: int = 0,
        select: str = "random",
        keep_duplicates: bool = False,
        keep_blank: bool = False,
        images: StrPath | None = None,
        split: str | None = None,
        categories: str | Sequence[str] = (),
        licenses: int | str | Sequence[int | str] = (),
        strict: bool = False,
        max_pixels: int = MAX_PIXELS,
        min_side: int = 1,
        boxes: str | None = None,
        box_margin: float = 1.0,
        min_box: int = 16,
        tiles: tuple[int, int] | None = None,
        tile_overlap: float = 0.2,
        exclude: StrPath | Sequence[StrPath] = (),
        shares: Sequence[float] = (),
        extra: Mapping[str, Any] | None = None,
        model: StrPath | None = None,
        input: str | None = None,
        workers: int | None = None,
        progress: Progress | None = None,
        **unknown: Any,
    ) -> "BatchStream":
        """The batches that `build` would write, without writing a set.

        Each image is decoded once, now. Its pixels wait in memory, or in a temporary file.
        All arguments mean what they do for `calibprep.build`.
        """
        spec = SampleSpec(extra, optional_model(model), input)
        batch_size = batch_size_for(spec.model, batch_size)
        options = Options.of(locals(), unknown)
        # So that a copy finds the same files from any working folder.
        sources, options.images = [anchored(each) for each in as_list(source)], anchored(images)
        return _live(cls, sources, recipe, spec, options, progress)

    @property
    def batch_size(self) -> int:
        """The samples in one batch."""
        return self._samples.batch_size

    @property
    def shape(self) -> Any:
        """The shape of one batch. For several inputs, a dict of shapes."""
        return one_or_all(self._samples.batch_shapes)

    @property
    def dtype(self) -> Any:
        """The NumPy dtype of the batches. For several inputs, a dict of dtypes."""
        return one_or_all({each.name: np.dtype(each.dtype) for each in self._samples.inputs})

    @property
    def recipe(self) -> Recipe | None:
        """None for a transform's samples, and for tensors made elsewhere unless one was given."""
        return self._samples.recipe

    @property
    def skipped(self) -> list[Problem]:
        """The source's files that were left out, and why."""
        return list(self._samples.skipped)

    @property
    def fingerprint(self) -> str:
        """Changes whenever any batch would."""
        return self._samples.fingerprint

    def __len__(self) -> int:
        return len(self._samples) // self.batch_size

    def __getitem__(self, index: SupportsIndex) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no batch {number} in a stream of {len(self)}")
        (batch,) = self._batches([number % len(self)])
        return batch

    def __iter__(self) -> Iterator[Any]:
        return self._batches(range(len(self)))

    def __repr__(self) -> str:
        return f"<BatchStream: {counted(len(self), 'batch')} of {self.shape} {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process opens the data again."""
        return _reopened, (self._again, self.fingerprint)

    def _batches(self, numbers: range | list[int]) -> Iterator[Any]:
        samples, size = self._samples, self.batch_size

        def read(number: int) -> Any:
            return one_or_all(samples.batch(range(number * size, (number + 1) * size)))

        batch_bytes = size * sum(each.nbytes for each in samples.inputs)
        ahead = min(8 * samples.workers, _READ_AHEAD_BYTES // batch_bytes)
        with Workers(samples.workers if ahead > 1 else 1).in_order(read, numbers, ahead) as batches:
            yield from batches


def inputs_of(stream: BatchStream) -> list[Input]:
    """The form of each input's samples, with its name if the set knows it."""
    return stream._samples.inputs


def _live(
    kind: type[BatchStream],
    sources: list[Any],
    preprocessing: object,
    spec: SampleSpec,
    options: Options,
    progress: Progress | None = None,
) -> BatchStream:
    again = partial(_live, BatchStream, sources, preprocessing, spec, options)
    spec = copy.deepcopy(spec)  # which its first sample changes
    recipe, transform = recipe_or_transform(preprocessing, spec)
    source = open_sources(sources, options.narrowing)
    with source.resources:
        samples = live_samples(source, recipe, transform, spec, options, progress, Shelf())
    stream = kind.__new__(kind)
    stream._samples, stream._again = samples, again
    for problem in samples.warnings:
        warn(problem)
    return stream


def _reopened(again: Callable[[], BatchStream], fingerprint: str) -> BatchStream:
    stream = again()
    if stream.fingerprint != fingerprint:
        message = "the data has changed since the stream was opened"
        raise DataError("checksum-mismatch", "", message, "Open the stream again.")
    return stream
