"""What a feeder may be given: a stream, or the user's own collection of batches in its place."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any

import numpy as np

from calibprep.problems import DataError, UsageError
from calibprep.stream import BatchStream, inputs_of
from calibprep.system.arrays import UNNAMED, Array, Sample, one_or_all
from calibprep.system.files import checksum


class UserBatches:
    """Each batch is an array or a dict of arrays, and is checked against the first."""

    def __init__(self, collection: Any) -> None:
        self._collection = collection
        self._cursor: Iterator[Any] = iter(())
        self._next = len(self)
        if not len(self):
            raise UsageError("the collection has no batch", "Give at least one.")
        self._first = _arrays(next(iter(collection)), 0)
        self.batch_size = len(max(self._first.values(), key=np.size))
        self.names = list(self._first)
        self.shape = one_or_all({name: array.shape for name, array in self._first.items()})
        self.dtype = one_or_all({name: array.dtype for name, array in self._first.items()})

    def __len__(self) -> int:
        return len(self._collection)

    def __iter__(self) -> Iterator[Any]:
        count = 0
        for count, batch in enumerate(self._collection, 1):
            arrays = _arrays(batch, count - 1)
            if _forms(arrays) != _forms(self._first):
                message = (
                    f"batch {count - 1} is {_forms(arrays)}, but the first is {_forms(self._first)}"
                )
                hint = (
                    "Quantizers need equal batches. Drop a short last one, as drop_last=True does."
                )
                raise DataError("wrong-shape", "", message, hint)
            if not all(np.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"):
                message = f"batch {count - 1} holds NaN or infinity"
                raise DataError("not-finite", "", message, "Look for a division by zero.")
            yield one_or_all(arrays)
        if count != len(self):
            message = f"the collection gave {count:,} batches, but its length is {len(self):,}"
            raise DataError("too-few", "", message, "Give one that can be gone through again.")

    def __getitem__(self, index: int) -> Any:
        """Quick in order, as a collection need not have an index of its own."""
        index = range(len(self))[index]
        if index < self._next:
            self._cursor, self._next = iter(self), 0
        steps = index - self._next + 1
        self._next = len(self)  # an error ends the cursor, so the next call must start a new one
        for _ in range(steps):
            batch = next(self._cursor)
        self._next = index + 1
        return batch

    @cached_property
    def fingerprint(self) -> str:
        marks = [{name: checksum(a) for name, a in _arrays(batch, 0).items()} for batch in self]
        return checksum(json.dumps([_forms(self._first), marks], sort_keys=True).encode())


Stream = BatchStream | UserBatches
Extra = Mapping[str, Array] | None  # constant arrays for a model's other inputs


def checked_stream(stream: object) -> Stream:
    if isinstance(stream, BatchStream | UserBatches):
        return stream
    if hasattr(stream, "__array__"):
        message = "the stream is one array, whose first axis may count samples or batches"
        raise UsageError(message, "Give a list of batches, such as np.split(array, len(array)).")
    is_collection = isinstance(stream, Sized) and isinstance(stream, Iterable)
    if not is_collection or isinstance(stream, str | bytes | Mapping | Iterator):
        message = f"the stream is a {type(stream).__name__}, expected a BatchStream"
        hint = "Open one with calibprep.BatchStream(path), or give a list of batches."
        raise UsageError(f"{message} or another collection of batches with a length", hint)
    return UserBatches(stream)


def input_names(stream: Stream) -> list[str]:
    """An input whose name is not known has an empty one."""
    if isinstance(stream, UserBatches):
        return stream.names
    return [each.name for each in inputs_of(stream)]


def suited_stream(given: Any, uint8_input: bool) -> Stream:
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
        raise UsageError("the stream gives uint8 pixels, but a float input needs values", hint)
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


def _arrays(batch: Any, number: int) -> Sample:
    if isinstance(batch, list | tuple) and len(batch) == 1:  # as a DataLoader gives one tensor
        (batch,) = batch
    given = dict(batch) if isinstance(batch, Mapping) else {UNNAMED: batch}
    if not given:
        raise UsageError(f"batch {number} is an empty dict", "Give an array for each input.")
    for value in given.values():
        if not hasattr(value, "__array__") or not np.ndim(value):
            message = f"batch {number} holds a {type(value).__name__}, expected an array"
            raise UsageError(message, "Give an array or a dict of arrays, without the labels.")
    return {name: np.asarray(value).copy(order="C") for name, value in given.items()}


def _forms(arrays: Sample) -> str:
    return ", ".join(f"{n} {a.shape} {a.dtype}".strip() for n, a in sorted(arrays.items()))
