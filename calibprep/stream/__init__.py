"""A set, or a source and a recipe, as a sequence of equal batches."""

import operator
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np

from calibprep.problems import DataError, Problem, StrPath, UsageError, checked_path, warn
from calibprep.problems.wording import counted
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.options import Options
from calibprep.sources import as_list
from calibprep.stream.opening import Kind, open_samples
from calibprep.system.arrays import Array, Sample, one_or_all
from calibprep.system.files import MIB
from calibprep.system.workers import Workers

Extra = Mapping[str, Array] | None  # constant arrays for a model's other inputs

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
        if not isinstance(recipe, Recipe | None):
            hint = "Make one with Recipe(...), Recipe.preset(name) or Recipe.load(path)."
            raise UsageError(f"recipe is {recipe!r}, expected a Recipe", hint)
        options = Options.of({"batch_size": batch_size, "recipe": recipe})
        self._open(checked_path("the set", path).absolute(), options, "set")

    @classmethod
    def from_images(
        cls, source: Any, recipe: Any = None, batch_size: int | None = None, **options: Any
    ) -> "BatchStream":
        """Serves the batches that `build` would write, without writing a set.

        Each image is decoded once, now. Its pixels wait in memory, or in a temporary file.
        All arguments and options mean what they do for `calibprep.build`.
        """
        chosen = Options.of(options | {"recipe": recipe, "batch_size": batch_size})
        chosen.images = _absolute(chosen.images)
        stream = cls.__new__(cls)
        stream._open([_absolute(each) for each in as_list(source)], chosen, "photos")
        return stream

    def _open(self, data: Any, options: Options, kind: Kind) -> None:
        with open_samples(data, options, kind) as (self._samples, _):
            self._arguments = data, replace(options, progress=None), kind
        for problem in self._samples.problems:
            warn(problem)

    @property
    def batch_size(self) -> int:
        """The samples in one batch."""
        return self._samples.batch_size

    @property
    def shape(self) -> Any:
        """The shape of one batch. For several inputs, a dict of shapes."""
        return one_or_all({i.name: (self.batch_size, *i.shape) for i in self._samples.inputs})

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
        """A checksum that changes whenever any batch would."""
        return self._samples.fingerprint

    def __len__(self) -> int:
        return len(self._samples.origins) // self.batch_size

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
        return _reopened, (self._arguments, self.fingerprint)

    def _batches(self, numbers: range | list[int]) -> Iterator[Any]:
        samples, size = self._samples, self.batch_size

        def read(number: int) -> Any:
            return one_or_all(samples.arrays(samples.origins_of(number)))

        batch_bytes = size * sum(each.nbytes for each in samples.inputs)
        ahead = min(8 * samples.workers, _READ_AHEAD_BYTES // batch_bytes)
        with Workers(samples.workers if ahead > 1 else 1).in_order(read, numbers, ahead) as batches:
            yield from batches


def _absolute(source: Any) -> Any:
    """Makes a path absolute, so that a copy finds it from any folder. A URL stays as it is."""
    is_path = isinstance(source, str | os.PathLike) and source and "://" not in str(source)
    return checked_path("the source", source).absolute() if is_path else source


def _reopened(arguments: tuple[Any, Options, Kind], fingerprint: str) -> BatchStream:
    stream = BatchStream.__new__(BatchStream)
    stream._open(*arguments)
    if stream.fingerprint != fingerprint:
        message = "the data has changed since the stream was opened"
        raise DataError("checksum-mismatch", "", message, "Open the stream again.")
    return stream


# What the feeders ask of a stream


def checked_stream(stream: object) -> BatchStream:
    if not isinstance(stream, BatchStream):
        hint = "Open one with calibprep.BatchStream(path). calibprep.convert makes a set of arrays."
        raise UsageError(f"the stream is a {type(stream).__name__}, expected a BatchStream", hint)
    return stream


def input_names(stream: BatchStream) -> list[str]:
    """Gives the names of a stream's inputs. A name that is not known is empty."""
    return [each.name for each in stream._samples.inputs]


def suited_stream(given: Any, uint8_input: bool) -> BatchStream:
    stream = checked_stream(given)
    dtypes, is_pixels = [stream.dtype], stream.dtype == np.uint8
    if isinstance(stream.dtype, dict):  # beside other inputs, uint8 may well be a mask
        dtypes = list(stream.dtype.values())
        images = [name for name, shape in stream.shape.items() if len(shape) > 3 and 3 in shape[1:]]
        is_pixels = any(stream.dtype[name] == np.uint8 for name in images)
    if is_pixels and not uint8_input:
        hint = (
            "Build the set with the model's --preset or --scale, or open it with recipe=. "
            "If the model really takes uint8, pass uint8_input=True (not for TensorRT)."
        )
        raise UsageError("the stream gives uint8 pixels, which are not normalised", hint)
    if np.dtype("float64") in dtypes:
        message = "the stream gives float64, which quantizers do not take"
        raise UsageError(message, "Save the tensors in the model's dtype.")
    if uint8_input and np.dtype("uint8") not in dtypes:
        message = f"uint8_input is set, but the stream gives {stream.dtype}"
        raise UsageError(message, "Build the set with --dtype uint8.")
    return stream


def constant_feeds(extra: Extra, fed: Collection[str | None]) -> Sample:
    if extra is not None and not isinstance(extra, Mapping):
        raise UsageError(f"extra is a {type(extra).__name__}, expected a dict of arrays by name")
    for name, array in (extra or {}).items():
        if name in fed:
            raise UsageError(f"extra has {name!r}, which the stream feeds already", "Leave it out.")
        if not isinstance(array, np.ndarray | np.generic):
            message = f"extra[{name!r}] is a {type(array).__name__}, expected a NumPy array"
            raise UsageError(message, "Give it that input's shape and dtype.")
    return {name: np.array(array, order="C") for name, array in (extra or {}).items()}
