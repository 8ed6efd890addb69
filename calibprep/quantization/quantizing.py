"""`quantize`: from a float ONNX model and a set to a model with Q/DQ nodes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from calibprep.evaluation.signal import Comparison, worst_db
from calibprep.evaluation.verdict import verdict_of
from calibprep.models.graph import Graph
from calibprep.models.model import load_model
from calibprep.problems import Problem, StrPath, UsageError, checked_path, one_of, warning
from calibprep.quantization import placing
from calibprep.quantization.float_layers import checked_count, excluded_nodes
from calibprep.quantization.observing import Observed, observe
from calibprep.quantization.preparing import prepared
from calibprep.quantization.qdq import Scheme
from calibprep.quantization.ranges import Range, clipped_range
from calibprep.quantization.samples import open_samples
from calibprep.quantization.study import Figures, Study, check_output, verdict_problems
from calibprep.quantization.widening import widened
from calibprep.runtimes import onnx_runtime
from calibprep.system.files import write_whole
from calibprep.system.workers import Progress
from calibprep.targets import trtexec

METHODS = ("minmax", "percentile", "entropy", "squared-error")
TARGETS = ("onnxruntime", "tensorrt")

_NOTICEABLE_DB = 1.0


@dataclass(frozen=True)
class Quantized(Figures):
    """The result of `quantize`: all that `Figures` lists, and the following.

    outputs_here: as `outputs`, but as this processor computes them, saturation included.
    float_ms, int8_ms: one inference on one thread of this machine. None for TensorRT.
    float_bytes, int8_bytes: the sizes of the files.
    trtexec: the command that builds the engine, for each range of TensorRT's versions.
    """

    outputs_here: Comparison
    float_ms: float | None
    int8_ms: float | None
    float_bytes: int
    int8_bytes: int
    trtexec: dict[str, str]

    @property
    def sqnr_db(self) -> dict[str, float | None]:
        """Of each output, on this processor. None if it cannot be compared value by value."""
        return {name: found.sqnr_db for name, found in self.outputs_here.items()}

    @property
    def top1_agreement(self) -> dict[str, float]:
        """Of each output that holds class scores, on this processor."""
        shares = {name: found.top1_agreement for name, found in self.outputs_here.items()}
        return {name: share for name, share in shares.items() if share is not None}


def quantize(
    model: StrPath,
    set: StrPath,
    output: StrPath,
    *,
    target: str = "onnxruntime",
    method: str = "squared-error",
    float_layers: int | str = "auto",
    exclude: str | Iterable[str] = (),
    weight_bits: int = 8,
    check: Any = None,
    recipe: Any = None,
    transform: Any = None,
    progress: Progress | None = None,
) -> Quantized:
    """Write an INT8 model with Q/DQ nodes, and say whether it has kept its accuracy.

    Args:
        model: The float ONNX file, which is not changed.
        set: The calibration set. It is validated first, and an error in it is a DataError.
        output: The ONNX file to write.
        target: "onnxruntime", or "tensorrt" for symmetric int8 in the places that it wants.
        method: How ranges are found: "squared-error", "minmax", "percentile" or "entropy".
        float_layers: How many fragile layers stay in float, or "auto" to measure that.
        exclude: Names of further nodes that stay in float, or patterns such as "/head/*".
        weight_bits: 8, or 7 for x86 processors without VNNI.
        check: A source of other images, on which INT8 is compared with float.
        recipe: The values for a set that holds plain pixels or was made elsewhere.
        transform: The transform that made the set, which `check` needs again.
        progress: Called with the samples done and the samples in all, for each long step.

    Returns:
        The figures. The model is written whatever the verdict, so look at that.

    Example:
        >>> result = cp.quantize("model.onnx", "calib/", "int8.onnx", check="photos/")
        >>> result.verdict, result.int8_ms / result.float_ms
        ('sound', 0.55)
    """
    model, output = load_model(model), checked_path("the output", output)
    one_of("--method", method, METHODS)
    scheme, count = _scheme(target, weight_bits), checked_count(float_layers)
    original = model.float_graph()
    excluded = excluded_nodes(original, exclude) + placing.softmax_readers(original)
    samples = open_samples(model, set, recipe, progress, check, transform)
    check_output(output, [*model.files, *samples.files], "int8.onnx")
    with onnx_runtime.running(model):
        graph = prepared(original, model, samples.feeds.feed(0))
        excluded = _successors(original, graph, excluded)
        if not scheme.is_tensorrt:
            graph = widened(graph)
        observed = observe(graph, samples.feeds)
        ranges = ranges_for(graph, observed, method, scheme)
        place = placing.for_tensorrt if scheme.is_tensorrt else placing.for_onnxruntime
        study = Study(graph, observed, ranges, scheme, partial(place, graph, ranges))
        in_float = study.with_fragile_layers(excluded, count, samples)
        quantized = study.quantized(in_float)
        figures = study.figures(quantized, in_float, samples, method)
        here, float_ms, int8_ms = figures.outputs, None, None
        if not scheme.is_tensorrt:
            here = study.compare(quantized, samples.checked, with_saturation=True)
            first = next(iter(samples.checked))
            float_ms, int8_ms = onnx_runtime.milliseconds([original.model, quantized], first)
    content = quantized.SerializeToString()
    write_whole(output, content)
    saturation = _saturation_problems(figures.outputs, here, output)
    problems = [*figures.problems, *saturation, *verdict_problems(figures, output)]
    shapes = trtexec.dynamic_shapes(graph, observed.shapes)
    return Quantized(
        **vars(replace(figures, problems=problems)),
        outputs_here=here,
        float_ms=float_ms,
        int8_ms=int8_ms,
        float_bytes=sum(map(os.path.getsize, model.files)),
        int8_bytes=len(content),
        trtexec=trtexec.commands_for_qdq(output, shapes) if scheme.is_tensorrt else {},
    )


def _scheme(target: str, weight_bits: int) -> Scheme:
    is_tensorrt = one_of("--for", target, TARGETS) == "tensorrt"
    if weight_bits not in (7, 8):
        raise UsageError(f"--weight-bits is {weight_bits!r}, expected 8 or 7")
    if is_tensorrt and weight_bits == 7:
        hint = "Leave it out: a GPU does not saturate 8-bit weights."
        raise UsageError("--weight-bits 7 is for x86 processors, not for TensorRT", hint)
    return Scheme(is_tensorrt, weight_bits)


def _successors(original: Graph, graph: Graph, names: list[str]) -> list[str]:
    """These nodes, and those that now give their results, as a Conv does for its batch norm."""
    results = [result for node in original.nodes if node.name in names for result in node.output]
    return names + [graph.producers[name].name for name in results if name in graph.producers]


def ranges_for(graph: Graph, observed: Observed, method: str, scheme: Scheme) -> dict[str, Range]:
    # The rare large values of a model's results are its answers.
    unclipped = graph.results()
    if method == "squared-error":  # a transformer also keeps much of what it knows in outliers
        unclipped |= {layer.input[0] for layer in graph.layers if layer.op_type == "MatMul"}
    return {
        name: clipped_range(
            histogram,
            "minmax" if name in unclipped else method,
            scheme.is_tensorrt,
            placing.useful_range(graph, name),
        )
        for name, histogram in observed.histograms.items()
    }


def _saturation_problems(exact: Comparison, here: Comparison, output: Path) -> list[Problem]:
    pairs = [(exact[name].sqnr_db, here[name].sqnr_db) for name in exact]
    pairs.append((worst_db(exact), worst_db(here)))
    loss = max((a - b for a, b in pairs if a is not None and b is not None), default=0.0)
    if loss < _NOTICEABLE_DB:
        return []
    message = (
        f"loses another {loss:.1f} dB on this processor, which saturates sums of 8-bit weights. "
        f"That is not quantization error. With it, the verdict is '{verdict_of(here)}'"
    )
    hint = "If the model is to run on x86 without VNNI, as here, add --weight-bits 7."
    return [warning("weights-saturate", str(output), message, hint)]
