"""The calls into ONNX Runtime."""

import statistics
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import numpy as np

from calibprep.models.graph import Graph, copy_of, onnx
from calibprep.problems import StrPath
from calibprep.runtimes import runner
from calibprep.runtimes.runner import Feed, Outputs, RuntimeFailure, calling
from calibprep.system.libraries import require
from calibprep.system.workers import usable_cores

# Settings of a session. The first keeps the integer kernels, but never lets their sums saturate.
UNSATURATED = {"session.x64quantprecision": "1"}
SIMULATED = {"session.disable_quant_qdq": "1"}  # Q/DQ only round, and all else runs in float

TARGET_KEY = "calibprep.for"  # in the metadata of a model that `quantize` made: its --for

_FATAL_ONLY = 4  # of its log: every failure is raised as well
_MOST_ROUNDS, _LEAST_ROUNDS, _TIMING_SECONDS = 9, 3, 0.5


class Session:
    """Runs a model on the processor.

    With `exposed`, it gives those tensors in place of the outputs, and runs the graph as it is.
    `in_order` runs the nodes in the graph's order, so that a tensor is let go when it says so.
    """

    def __init__(
        self,
        model: Any,
        settings: Mapping[str, str] | None = None,
        *,
        exposed: Iterable[str] | None = None,
        threads: int | None = None,
        in_order: bool = False,
    ) -> None:
        ort = require("onnxruntime", "onnx", "running a model")
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or usable_cores()
        if settings == UNSATURATED and not saturates():
            settings = None  # the usual kernels are exact then, and faster
        # Several sessions take turns, and idle ones must not keep the cores busy.
        for key, value in {"session.intra_op.allow_spinning": "0", **(settings or {})}.items():
            options.add_session_config_entry(key, value)
        options.enable_mem_pattern = False  # which takes a second block beside the first run's
        if in_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            # A change of layout adds nodes at the end, for which every tensor would wait.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        if exposed is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.name = "the model"
        self.notes: list[str] = []
        self._names = [output.name for output in model.graph.output]
        if exposed is not None:
            options.enable_cpu_mem_arena = False  # or each of many sessions would keep its peak
            model, present, self._names = copy_of(model), set(self._names), list(exposed)
            for name in self._names:
                if name not in present:
                    model.graph.output.add().name = name
        with calling("ONNX Runtime"):
            self._session = ort.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )

    def __call__(self, feed: Feed) -> Outputs:
        with calling("ONNX Runtime"):
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))

    def run(self, feed: Feed, indices: Sequence[int]) -> Outputs:
        return self(feed)


@cache
def saturates() -> bool:
    """Whether this processor adds two 8-bit products in 16 bits, as x86 without VNNI does."""
    feed: Feed = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    model = onnx().parser.parse_model(
        """<ir_version: 7, opset_import: ["": 13]>
        probe (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] sums) { sums = MatMulInteger(a, b) }"""
    )
    return bool((Session(model, threads=1)(feed)["sums"] != 4 * 255 * 127).any())


def session_for(graph: Graph, threads: int, no_saturation: bool) -> Session:
    """Runs a model as a default session does here, or simulates it if it is for another tool."""
    if not is_for_another_tool(graph):
        with suppress(RuntimeFailure):  # its integer kernels refuse some sound models
            return Session(graph.model, UNSATURATED if no_saturation else None, threads=threads)
    return Session(graph.model, SIMULATED, threads=threads)


def is_for_another_tool(graph: Graph) -> bool:
    """Whether the file says so, or rounds its own float weights, as models for TensorRT do.

    ONNX Runtime's integer kernels would quantize more of such a model than it says.
    """
    metadata = {entry.key: entry.value for entry in graph.model.metadata_props}
    if TARGET_KEY in metadata:
        return bool(metadata[TARGET_KEY] != "onnxruntime")
    rounded = (node.input[0] for node in graph.nodes if node.op_type == "QuantizeLinear")
    return any(name not in graph.varying for name in rounded)


def running(model: StrPath) -> AbstractContextManager[None]:
    """Name the model in ONNX Runtime's failures, while it is being quantized."""
    hint = "Nothing was written. Check that the float model runs on this set."
    return runner.running(model, "quantize-failed", hint)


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
