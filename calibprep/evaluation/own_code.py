"""The user's own decode and metric functions, and which outputs they really read."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from calibprep.evaluation.answers import answers_from
from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.metrics import Labelled, mean_score
from calibprep.evaluation.signal import Columns
from calibprep.problems import DataError
from calibprep.runtimes.runner import Outputs
from calibprep.sampling.regions import Origin, Size
from calibprep.system.arrays import Array
from calibprep.system.user_code import UserFunction

_GETS = "It gets one sample's outputs, as a dict of arrays with a batch axis"
_MOST_GROUPS = 256  # of an output's columns, which are tried one by one
_SPARSE_STEP = 61  # a prime, so that no grid lines up with it


def _called(function: UserFunction, code: str, hint: str, outputs: Outputs, *more: Any) -> Any:
    # The float model's outputs are used again, and decoding code often works in place.
    copies = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in outputs.items()}
    try:
        return function(copies, *more)
    except MemoryError:
        raise
    except (Exception, SystemExit) as cause:
        message = f"raised {type(cause).__name__}: {cause}"
        raise DataError(code, function.name, message, hint) from cause


class OwnDecoder:
    def __init__(self, function: UserFunction, size: Size | None) -> None:
        self._function, self._size = function, size
        self._form: str | None = None  # of its first answers, which the others must have too

    def __call__(self, outputs: Outputs) -> Answers:
        returned = self.returned(outputs)
        try:
            answers = answers_from(returned, self._size)
        except ValueError as cause:
            raise self._failure(str(cause)) from None
        is_text = isinstance(returned.get("label"), str)
        form = ", ".join("a text" if is_text and key == "label" else repr(key) for key in answers)
        self._form = self._form or form
        if form != self._form:
            raise self._failure(f"returned {form}, but {self._form} before")
        return answers

    def returned(self, outputs: Outputs, origin: Origin | None = None) -> Any:
        return _called(self._function, "decode-failed", f"{_GETS}.", outputs)

    def _failure(self, message: str) -> DataError:
        return DataError("decode-failed", self._function.name, message, f"{_GETS}.")


class OwnMetric:
    """Collects the user's score of both models, for each sample that has a label."""

    _HINT = f"{_GETS}, and its photo's name. It returns a number, or None for an unlabelled photo."

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._scores: list[tuple[float, float]] = []

    def returned(self, outputs: Outputs, origin: Origin) -> float | None:
        try:
            score = _called(self._function, "function-failed", self._HINT, outputs, origin.source)
        except DataError as cause:
            raise self._failure(cause.problem.message, origin) from cause.__cause__
        if isinstance(score, np.ndarray | np.generic) and score.size == 1:
            score = score.item()
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise self._failure(f"returned {repr(score)[:60]}, expected a finite number", origin)
        return None if score is None else float(score)

    def add(self, reference: Outputs, candidate: Outputs, origin: Origin) -> bool:
        """Whether the sample has a label."""
        wanted, found = self.returned(reference, origin), self.returned(candidate, origin)
        if (wanted is None) != (found is None):
            raise self._failure("returned a number for one model and None for the other", origin)
        if wanted is not None and found is not None:
            self._scores.append((wanted, found))
        return wanted is not None

    def score(self) -> Labelled | None:
        name = self._function.name.rpartition(":")[2].rpartition(".")[2]
        return mean_score(name, *zip(*self._scores, strict=True)) if self._scores else None

    def _failure(self, message: str, origin: Origin) -> DataError:
        message = f"{message} (for {origin})"
        return DataError("function-failed", self._function.name, message, self._HINT)


def unread_columns(
    functions: Sequence[Callable[[Outputs, Origin], Any]],
    samples: Sequence[tuple[Outputs, Origin]],
    name: str,
    view: Columns | None,
) -> Array:
    """Flags the columns of an output that can change without changing what any function returns.

    Without a view, the whole output is one column.
    """
    count = len(view) if view else 1
    trials = [
        (function, *sample, returned)
        for function in functions
        for sample in samples
        # A function that differs from itself proves nothing.
        if _are_alike(returned := function(*sample), function(*sample))
    ]

    def is_read(columns: slice) -> bool:
        for function, outputs, origin, before in trials:
            if not isinstance(outputs[name], np.ndarray):  # a sequence is read whole, or not at all
                variants: list[Any] = [[]]
            else:
                axis = view.axis if view and count > 1 else None
                variants = _variants(outputs[name], axis, columns)
            for values in variants:
                try:
                    with np.errstate(all="ignore"):
                        if not _are_alike(function(outputs | {name: values}, origin), before):
                            return True
                except DataError:
                    return True
        return False

    is_unread = np.zeros(count, bool)
    step = math.ceil(count / _MOST_GROUPS)
    for start in range(0, count, step):
        is_unread[start : start + step] = not is_read(slice(start, start + step))
    return is_unread


def _variants(values: Array, axis: int | None, columns: slice) -> list[Array]:
    """Copies in which these columns are lowest, highest here and there, and highest throughout.

    The last comes last as it can give a detector thousands of boxes.
    """
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if values.dtype.kind == "f":
        low, high = (0, 1) if low == 0 and high <= 1 else (2 * low - 1, 2 * high + 1)
    variants = []
    for level, step in ((low, 1), (high, _SPARSE_STEP), (high, 1)):
        variant = values.copy()
        part = variant if axis is None else np.moveaxis(variant, axis, 0)[columns]
        part.flat[::step] = level
        variants.append(variant)
    return variants


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_are_alike(one[key], other[key]) for key in one)
    return np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f")
