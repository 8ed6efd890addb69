"""The options for judging a model, and how they and the model decide what its outputs mean."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from calibprep.evaluation import tasks
from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.class_order import ClassNames, names_in
from calibprep.evaluation.own_code import OwnDecoder
from calibprep.evaluation.probe import Decoder, Probe
from calibprep.evaluation.tasks import check_task
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, UsageError, boolean, checked_path, warning
from calibprep.problems.wording import counted
from calibprep.runtimes.runner import Outputs, described
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.datasets.lists import read_class_names
from calibprep.stream.samples import Batches
from calibprep.system.arrays import Shape
from calibprep.system.user_code import UserFunction, load_function, user_function

OWN_TASK = "custom"

_LARGEST = 1e9  # so that no product of two values overflows
_SELECTING_TYPES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


# The options with which `compare`, `quantize`, `calibrate` and `match` judge a model.


@dataclass(kw_only=True)
class Judging:
    """`compare` describes each field. They are checked at once, as the work may take minutes."""

    task: str | None = None
    decode: Any = None
    classes: Any = None
    metric: Any = None
    max_loss: float | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        check_task(self.task, self.decode)
        self.strict = boolean("strict", self.strict)
        self._check_max_loss()
        self.classes = _class_names(self.classes)
        self.decode = _function("--decode", self.decode, "decode-failed")
        self.metric = _function("--metric", self.metric, "function-failed")

    def _check_max_loss(self) -> None:
        most = 100 if self.metric is None else math.inf  # the user's metric has its own units
        is_in_range = isinstance(self.max_loss, Real) and 0 <= float(self.max_loss) <= most
        if self.max_loss is not None and (not is_in_range or isinstance(self.max_loss, bool)):
            raise UsageError(f"--max-loss is {self.max_loss!r}, expected points from 0 to 100")


def _class_names(given: object) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable):
        if not os.path.isfile(path := checked_path("--classes", given)):
            raise UsageError(
                "no such file", "Give --classes a file with a name on each line.", path
            )
        return read_class_names(path)
    return [str(name) for name in given]


def _function(flag: str, given: Any, code: str) -> UserFunction | None:
    if isinstance(given, str):
        return load_function(given, flag, code)
    if given is not None and not callable(given):
        raise UsageError(f"{flag} is {given!r}, expected a function or 'FILE.py:FUNCTION'")
    return None if given is None else user_function(given)


# Chooses how one model's outputs become answers: by a task, or by the user's function.


@dataclass(frozen=True)
class Interpretation:
    """`task` and `decoder` are None if the outputs cannot be decoded.

    selections: the outputs that are lists, in which a place means nothing.
    request: asks the user for the task, in case it is unknown or is not borne out.
    """

    photo_input: str | None
    size: Size | None  # of that input
    names: ClassNames
    selections: set[str]
    request: Problem
    task: str | None = None
    decoder: Decoder | None = None

    @property
    def classes(self) -> int | None:
        return self.decoder.classes if self.decoder else None

    @property
    def notes(self) -> list[str]:
        if self.decoder is None or self.task is None or self.task == OWN_TASK:
            return []
        reading = f"The outputs are read as {tasks.TASKS[self.task].about} (--task {self.task})."
        return list(filter(None, [reading, self.decoder.note]))

    def answers(self, outputs: Outputs, origin: Origin) -> Answers:
        """Takes one sample's outputs, which have a batch axis."""
        if self.decoder is None:
            return {}
        try:
            with np.errstate(all="ignore"):
                return self.decoder.decode(finite(outputs))
        except DataError as cause:
            fault = cause.problem
            message = f"{fault.message} (for {origin})"
            raise DataError(fault.code, fault.file, message, fault.hint) from cause.__cause__
        except (ValueError, IndexError):  # the shapes are not those of the first samples
            message = f"gives {described(outputs)}, which are not the outputs of {self.task}"
            hint = "Give another --task, or --decode FILE.py:FUNCTION."
            raise DataError("decode-failed", str(origin), message, hint) from None


def interpretation_of(
    model: Model, batches: Batches, probed: list[Outputs], judging: Judging, least_score: float
) -> Interpretation:
    """`probed` are the float model's outputs for the first batches."""
    photo_input, truth = _photo_input(model, batches), batches.truth
    size = _size_of(photo_input, batches)
    names = ClassNames(enumerate(judging.classes)) if judging.classes else names_in(model.metadata)
    samples = [each for outputs in probed for each in samples_of(outputs, batches.batch_size)]
    probe = Probe(
        _stacked(samples),
        size,
        model.metadata,
        names_in(model.metadata) or names,
        len(truth.classes) if truth and truth.kind in ("folders", "list") else 0,
        least_score,
        _unbatched(samples),
    )
    task, decoder = _task_and_decoder(probe, judging, str(model))
    if judging.classes and decoder and decoder.classes:
        _check_class_count(len(judging.classes), decoder.classes, str(model))
    selections = _selections(model) | set(decoder.selections if decoder else ())
    request = _request(probe, task, str(model))
    return Interpretation(photo_input, size, names, selections, request, task, decoder)


def _task_and_decoder(
    probe: Probe, judging: Judging, model: str
) -> tuple[str | None, Decoder | None]:
    if judging.decode is not None:
        return OWN_TASK, Decoder(OwnDecoder(judging.decode, probe.size), "certain", {})
    with np.errstate(all="ignore"):
        if judging.task:
            return judging.task, tasks.stated(judging.task, probe, model)
        return tasks.recognised(probe) or (None, None)


def _check_class_count(named: int, classes: int, model: str) -> None:
    if named != classes:
        message = f"has {counted(classes, 'class')}, but --classes names {named:,}"
        hint = "Give one name for each of the model's classes, and one for any background too."
        raise UsageError(message, hint, model)


def _request(probe: Probe, guessed: str | None, model: str) -> Problem:
    doubt = "and we cannot tell what that means"
    if guessed:
        doubt = f"which look like --task {guessed}, but the float model does not bear that out"
    hint = "Give --task NAME (see `calibprep tasks`), or --decode FILE.py:FUNCTION."
    return warning("task-unknown", model, f"gives {tasks.shapes_of(probe)}, {doubt}", hint)


def _selections(model: Model) -> set[str]:
    if model.format != "onnx":
        return set()
    graph = model.structure
    selecting = [node for node in graph.nodes if node.op_type in _SELECTING_TYPES]
    return graph.downstream([name for node in selecting for name in node.output], lambda _: True)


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
    if not _is_numeric(values) or values.dtype.kind != "f" or not values.size:
        return values
    if float(values.min()) >= -_LARGEST and float(values.max()) <= _LARGEST:
        return values
    return np.nan_to_num(values.astype(np.float32)).clip(-_LARGEST, _LARGEST)


def finite(outputs: Outputs) -> Outputs:
    """NaN and infinity decide the verdict by themselves, so no decoder needs to meet them."""
    return {name: _finite(values) for name, values in outputs.items()}


def _photo_input(model: Model, batches: Batches) -> str | None:
    if batches.recipe:
        return batches.image_input
    return model.photo_inputs[0].name if model.photo_inputs else None


def _size_of(name: str | None, batches: Batches) -> Size | None:
    if batches.recipe:
        return batches.recipe.width, batches.recipe.height
    if name is None:
        return None
    first, second, third = batches[0].feed[name].shape[-3:]
    return (third, second) if first in (1, 3) else (second, first)
