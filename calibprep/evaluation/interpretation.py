"""Chooses how one model's outputs become answers: by a task, or by the user's function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibprep.evaluation import tasks
from calibprep.evaluation.answers import Answer, Label, answer_from
from calibprep.evaluation.batches import Batches, Origin
from calibprep.evaluation.output_kinds import Kind, kinds_of
from calibprep.evaluation.probe import Probe
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, UsageError, warning
from calibprep.runtimes.runner import Feed, Outputs, described
from calibprep.system.arrays import Shape
from calibprep.system.user_code import UserFunction, load_function, user_function

OWN_TASK = "custom"

_LARGE = 1e4  # in place of infinity


@dataclass(frozen=True)
class Interpretation:
    """`task` is None if the outputs cannot be decoded, and `problems` then says what to do."""

    kinds: dict[str, Kind]
    size: tuple[int, int] | None  # the input picture's width and height
    task: str | None = None
    decode: Callable[[Outputs], Answer] | None = None
    classes: int | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def answer(self, outputs: Outputs, origin: Origin) -> Answer:
        """Of one sample's outputs, which have a batch axis."""
        assert self.decode
        try:
            with np.errstate(all="ignore"):
                return self.decode({name: _finite(values) for name, values in outputs.items()})
        except DataError as cause:
            fault = cause.problem
            message = f"{fault.message} (for {origin})"
            raise DataError(fault.code, fault.file, message, fault.hint) from cause.__cause__
        except (ValueError, IndexError):  # the shapes are not those of the first samples
            message = f"gives {described(outputs)}, which are not the outputs of {self.task}"
            hint = "Give another --task, or --decode FILE.py:FUNCTION."
            raise DataError("decode-failed", str(origin), message, hint) from None


def interpretation_of(
    model: Model,
    batches: Batches,
    feed: Feed,
    probed: list[Outputs],
    task: str | None,
    decode: Any,
    least_score: float,
) -> Interpretation:
    """`probed` are the float model's outputs for the first batches, and `feed` is one of those."""
    tasks.check_task(task, decode)
    kinds = kinds_of(model.structure if model.format == "onnx" else None, probed[0])
    undecoded = Interpretation(kinds, _input_size(model, batches, feed))
    if decode is not None:
        return replace(undecoded, task=OWN_TASK, decode=_UserDecoder(decode_function(decode)))
    truth = batches.truth
    samples = [each for outputs in probed for each in samples_of(outputs, batches.batch_size)]
    probe = Probe(
        _stacked(samples),
        undecoded.size,
        model.metadata,
        kinds,
        len(truth.classes) if truth and truth.kind in ("folders", "list") else 0,
        least_score,
        _unbatched(samples),
    )
    with np.errstate(all="ignore"):
        found = (task, tasks.stated(task, probe, str(model))) if task else tasks.recognised(probe)
    if found is None:
        message = f"gives {tasks.shapes_of(probe)}, and we cannot tell what that means"
        hint = "Give --task NAME (see `calibprep tasks`), or --decode FILE.py:FUNCTION."
        return replace(undecoded, problems=[warning("task-unknown", str(model), message, hint)])
    name, decoder = found
    row = tasks.TASKS[name]
    if row.kind and len(kinds) == 1:
        kinds = dict.fromkeys(kinds, row.kind)
    notes = [f"The outputs are read as {row.about} (--task {name}).", decoder.note]
    return Interpretation(
        kinds, undecoded.size, name, decoder.decode, decoder.classes, list(filter(None, notes))
    )


def decode_function(decode: Any) -> UserFunction:
    if isinstance(decode, str):
        return load_function(decode, "--decode", "decode-failed")
    if not callable(decode):
        raise UsageError(f"decode is {decode!r}, expected a function or 'FILE.py:FUNCTION'")
    return user_function(decode)


class _UserDecoder:
    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._form: str | None = None  # of its first answer, which the others must have too

    def __call__(self, outputs: Outputs) -> Answer:
        # The float model's outputs are used again, and decoding code often works in place.
        copies = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in outputs.items()}
        try:
            returned = self._function(copies)
        except MemoryError:
            raise
        except (Exception, SystemExit) as cause:
            raise self._failure(f"raised {type(cause).__name__}: {cause}") from cause
        try:
            answer = answer_from(returned)
        except ValueError as cause:
            raise self._failure(str(cause)) from None
        is_text = isinstance(answer, Label) and isinstance(answer.value, str)
        form = "a text" if is_text else repr(next(iter(returned)))
        self._form = self._form or form
        if form != self._form:
            raise self._failure(f"returned {form}, but {self._form} before")
        return answer

    def _failure(self, message: str) -> DataError:
        hint = "It gets one sample's outputs, as a dict of arrays with a batch axis."
        return DataError("decode-failed", self._function.name, message, hint)


def samples_of(outputs: Outputs, count: int) -> list[Outputs]:
    """Each sample's part of a batch's outputs. One that has no batch axis is given whole."""

    def part(values: Any, row: int) -> Any:
        return values[row : row + 1] if getattr(values, "shape", ())[:1] == (count,) else values

    return [{name: part(values, row) for name, values in outputs.items()} for row in range(count)]


def _stacked(samples: list[Outputs]) -> dict[str, Any]:
    """The arrays of all samples, or of the largest alone if their shapes differ."""
    names = [name for name, values in samples[0].items() if _is_numeric(values)]
    if any(each[name].shape != samples[0][name].shape for each in samples for name in names):
        samples = [max(samples, key=lambda each: sum(each[name].size for name in names))]
    arrays = {name: [np.atleast_1d(_finite(each[name])) for each in samples] for name in names}
    return {name: np.concatenate(parts) for name, parts in arrays.items()}


def _unbatched(samples: list[Outputs]) -> dict[str, Shape]:
    return {
        name: values.shape
        for outputs in samples
        for name, values in outputs.items()
        if _is_numeric(values) and values.shape[:1] != (1,)
    }


def _is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _finite(values: Any) -> Any:
    if not _is_numeric(values) or np.isfinite(values).all():
        return values
    return np.nan_to_num(values, posinf=_LARGE, neginf=-_LARGE)


def _input_size(model: Model, batches: Batches, feed: Mapping[str, Any]) -> tuple[int, int] | None:
    if batches.recipe:
        return batches.recipe.width, batches.recipe.height
    if not model.photo_inputs:
        return None
    first, second, third = feed[model.photo_inputs[0].name].shape[-3:]
    return (third, second) if first in (1, 3) else (second, first)
