"""The user's function as a runner: the door to a simulator, an emulator or an engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calibprep.problems import DataError
from calibprep.runtimes.runner import Candidate, Feed, Outputs, described, one_by_one
from calibprep.system.arrays import Array
from calibprep.system.user_code import UserFunction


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
