"""What every runner is and what runners share, and the user's own function as a runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from calibprep.models.model import Model
from calibprep.problems import DataError, StrPath
from calibprep.problems.wording import dimensions, some
from calibprep.system.arrays import Array
from calibprep.system.user_code import UserFunction

Feed = dict[str, Array]
Outputs = dict[str, Any]  # mostly arrays, but an ONNX model can give sequences too

RAW = np.dtype("V1")  # of an output whose type and shape nobody has stated: just its bytes


class Runner(Protocol):
    """Anything that gives a model's outputs for a batch."""

    name: str
    notes: list[str]  # sentences on what was done to its inputs and outputs

    def run(self, feed: Feed, indices: Sequence[int]) -> Outputs:
        """`indices` are the samples' places in their set, by which saved outputs are found."""


class Candidate(Runner):
    """A runner that the user has given to be judged, with what else is known of it."""

    model: Model | None = None  # the file that it runs
    saved_files: Sequence[Path] = ()  # where each sample's outputs lie

    def input_steps(self) -> dict[str, Array]:
        """The values that each rounded input can hold, by the feed's names. It must have run."""
        return {}


class RuntimeFailure(Exception):
    """Of a runtime, which does not know the model's file. `running` names it."""


@contextmanager
def calling(runtime: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as cause:  # they raise many kinds
        reason = f"{type(cause).__name__}: {str(cause)[:500].strip()}"
        raise RuntimeFailure(f"{runtime} failed on it ({reason})") from cause


@contextmanager
def running(model: StrPath, code: str, hint: str) -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as cause:
        raise DataError(code, model, str(cause), hint) from cause


def one_by_one(
    run_one: Callable[[Feed, int], Outputs], feed: Feed, indices: Sequence[int], name: str
) -> Outputs:
    """A batch's outputs, from what takes single samples."""
    if len(indices) == 1:
        return run_one(feed, indices[0])
    results = [run_one(_row(feed, row, len(indices)), index) for row, index in enumerate(indices)]
    for index, outputs in zip(indices, results, strict=True):
        if _forms(outputs) != _forms(results[0]):
            message = (
                f"gives {described(outputs)} for sample {index}, "
                f"but {described(results[0])} for sample {indices[0]} of the same batch"
            )
            hint = "If these may differ, use a float model with a batch size of 1."
            raise DataError("unpaired-outputs", name, message, hint)
    return {key: _stacked([outputs[key] for outputs in results]) for key in results[0]}


def _row(feed: Feed, row: int, count: int) -> Feed:
    return {
        name: array[row : row + 1] if array.shape[:1] == (count,) else array
        for name, array in feed.items()
    }


def _forms(outputs: Outputs) -> dict[str, str]:
    return {name: form_of(values) for name, values in outputs.items()}


def _stacked(arrays: list[Array]) -> Array:
    has_batch_axis = arrays[0].shape[:1] == (1,)
    return np.concatenate(arrays) if has_batch_axis else np.stack(arrays)


def bytes_of(arrays: Outputs) -> int:
    return sum(getattr(values, "nbytes", 0) for values in arrays.values())


def form_of(values: Any) -> str:
    if not isinstance(values, np.ndarray):
        return "a sequence"
    if values.dtype == RAW:
        return f"{values.size:,} bytes"
    return f"{dimensions(values.shape) or 'one'} {values.dtype.name}"


def described(arrays: Outputs) -> str:
    """Such as "'boxes' (1x100x4 float32), 'scores' (400 bytes)"."""
    forms = _forms(arrays).items()
    return some([f"{name!r} ({form})" if name else form for name, form in forms], 12)


# The user's function as a runner: the door to a simulator, an emulator or an engine.


class FunctionRunner(Candidate):
    """Arrays are copied both ways, as a function may work in place or use its buffers again."""

    def __init__(self, function: UserFunction) -> None:
        self.name = function.name
        self.notes: list[str] = []
        self._function = function

    def run(self, feed: Feed, indices: Sequence[int]) -> Outputs:
        return one_by_one(self._run_one, feed, indices, self.name)

    def _run_one(self, feed: Feed, index: int) -> Outputs:
        try:
            result = self._function({name: array.copy() for name, array in feed.items()})
        except MemoryError:
            raise
        except (Exception, SystemExit) as cause:
            message = f"raised {type(cause).__name__} for sample {index}: {str(cause)[:500]}"
            hint = f"It gets one dict, with {described(feed)}."
            raise DataError("function-failed", self.name, message, hint) from cause
        if not isinstance(result, Mapping) or not result:
            raise self._wrong_form(f"returned {_kind_of(result)} for sample {index}")
        return {str(name): self._numbers(name, values) for name, values in result.items()}

    def _numbers(self, name: object, values: Any) -> Array:
        message = f"returned {_kind_of(values)} as {name!r}"
        try:
            array = np.asarray(values).copy()
        except Exception as cause:  # a tensor on a GPU, or a ragged list
            raise self._wrong_form(f"{message} ({str(cause)[:200]})") from cause
        if array.dtype.kind not in "biuf":
            raise self._wrong_form(message)
        return array

    def _wrong_form(self, found: str) -> DataError:
        message = f"{found}, expected a dict of arrays of numbers"
        hint = 'Return each output by its name, with a batch axis, as in {"output0": array}.'
        return DataError("function-failed", self.name, message, hint)


def _kind_of(value: Any) -> str:
    if isinstance(value, Mapping) and not value:
        return "an empty dict"
    return "None" if value is None else f"an object of type {type(value).__name__}"
