"""The calls into ONNX Runtime."""

import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from calibprep.models.graph import copy_of
from calibprep.problems import DataError, StrPath
from calibprep.system.arrays import Array
from calibprep.system.extras import require
from calibprep.system.workers import usable_cores

Feed = dict[str, Array]
Outputs = dict[str, Any]  # mostly arrays, but a model can give sequences too

# Settings of a session. The first keeps the integer kernels, but never lets their sums saturate.
UNSATURATED = {"session.x64quantprecision": "1"}
SIMULATED = {"session.disable_quant_qdq": "1"}  # Q/DQ only round, and all else runs in float

_FATAL_ONLY = 4  # of its log: every failure is raised as well
_MOST_ROUNDS, _LEAST_ROUNDS, _TIMING_SECONDS = 25, 3, 2.0


class Feeds(Protocol):
    """What the model is given, one inference at a time. It can be gone through again."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Feed]: ...


class _RuntimeFailure(Exception):
    pass


class Session:
    """Runs a model on the processor.

    With `exposed`, it gives those tensors in place of the outputs, and runs the graph as it is.
    """

    def __init__(
        self,
        model: Any,
        settings: Mapping[str, str] | None = None,
        *,
        exposed: Iterable[str] | None = None,
        threads: int | None = None,
    ) -> None:
        ort = require("onnxruntime", "onnx", "running a model")
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or usable_cores()
        # Several sessions take turns, and idle ones must not keep the cores busy.
        for key, value in {"session.intra_op.allow_spinning": "0", **(settings or {})}.items():
            options.add_session_config_entry(key, value)
        self._names = [output.name for output in model.graph.output]
        if exposed is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            model, present, self._names = copy_of(model), set(self._names), list(exposed)
            for name in self._names:
                if name not in present:
                    model.graph.output.add().name = name
        with _failing_as_ours():
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )

    def __call__(self, feed: Feed) -> Outputs:
        with _failing_as_ours():
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))


@contextmanager
def _failing_as_ours() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as cause:  # it raises many kinds
        raise _RuntimeFailure(f"{type(cause).__name__}: {str(cause)[:500].strip()}") from cause


@contextmanager
def running(model: StrPath) -> Iterator[None]:
    """Name the model in ONNX Runtime's failures."""
    try:
        yield
    except _RuntimeFailure as cause:
        hint = "Nothing was written. Check that the float model runs on this set."
        message = f"ONNX Runtime failed on it ({cause})"
        raise DataError("quantize-failed", model, message, hint) from cause


def milliseconds(models: list[Any], feed: Feed) -> list[float]:
    """Each model's median processor time on one thread. They take turns, to share any load."""
    sessions = [Session(model, threads=1) for model in models]
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        rounds.append([_seconds(session, feed) for session in sessions])
        if len(rounds) > _LEAST_ROUNDS and sum(map(sum, rounds)) > _TIMING_SECONDS:
            break
    warm_rounds = rounds[1:]
    return [1000 * statistics.median(times) for times in zip(*warm_rounds, strict=True)]


def _seconds(session: Session, feed: Feed) -> float:
    # Windows counts processor time in steps of 16 ms, which is too coarse.
    clock = time.perf_counter if sys.platform == "win32" else time.thread_time
    start = clock()
    session(feed)
    return clock() - start
