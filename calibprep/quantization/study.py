"""What `quantize` and `calibrate` share: ranges from the samples, and a judgement of the result."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibprep.evaluation.layers import Drop, worst_layers
from calibprep.evaluation.signal import Comparison, compare
from calibprep.evaluation.verdict import Verdict, verdict_of
from calibprep.models.graph import Graph, is_layer
from calibprep.problems import Problem, StrPath, UsageError, warning
from calibprep.problems.wording import counted
from calibprep.quantization import float_layers
from calibprep.quantization.observing import Observed
from calibprep.quantization.placing import Placement
from calibprep.quantization.qdq import Scheme, with_qdq
from calibprep.quantization.ranges import Range
from calibprep.quantization.samples import Batches, Samples
from calibprep.runtimes.onnx_runtime import SIMULATED, UNSATURATED, Outputs, Session

_TUNING_SAMPLES = 32
_TRACED_SAMPLES = 8
_MOST_KEPT_BYTES = 200 << 20


@dataclass(frozen=True)
class Figures:
    """What `quantize` and `calibrate` both report.

    verdict: "sound", "doubtful", "broken" or "cannot tell". It needs no labels.
    outputs: each output's kind and figures, on `images` samples.
    checked_on_the_set: whether those were the set's own, which flatters the result.
    layers: how many layers (Conv, ConvTranspose, Gemm, MatMul) are in INT8.
    float_layers: the names of the others.
    float_share: their share of the multiply-adds, from 0 to 1.
    worst_layers: up to five layers at which the error grows most.
    problems: every warning, those about the set included.
    """

    verdict: Verdict
    outputs: Comparison
    images: int
    checked_on_the_set: bool
    calibration_images: int
    method: str
    layers: int
    float_layers: list[str]
    float_share: float
    worst_layers: list[Drop]
    problems: list[Problem]


class Study:
    """One model with its ranges, quantized in whichever way is asked for.

    `place` says where the Q/DQ pairs go, given the nodes that are to stay in float.
    """

    def __init__(
        self,
        graph: Graph,
        observed: Observed,
        ranges: Mapping[str, Range],
        scheme: Scheme,
        place: Callable[[list[str]], Placement],
    ) -> None:
        self._graph, self._observed, self._ranges = graph, observed, ranges
        self._scheme, self._place = scheme, place
        self._shares = float_layers.work_shares(graph, observed)
        self._exact = Session(graph.model)
        self._kept_for: Batches | None = None
        self._kept: list[Outputs] = []

    def quantized(self, in_float: list[str]) -> Any:
        placement = self._place(in_float)
        return with_qdq(self._graph, placement, self._ranges, self._observed.dtypes, self._scheme)

    def compare(self, model: Any, feeds: Batches, with_saturation: bool = False) -> Comparison:
        """The error of quantization alone, unless this processor's own is asked for too."""
        settings = SIMULATED if self._scheme.is_tensorrt else UNSATURATED
        rough = Session(model, None if with_saturation else settings)
        return compare(self._graph, zip(self._float_outputs(feeds), map(rough, feeds), strict=True))

    def _float_outputs(self, feeds: Batches) -> Iterator[Outputs]:
        """Those of the last feeds are kept, as far as they are small, for the next comparison."""
        if feeds is not self._kept_for:
            self._kept_for, self._kept = feeds, []
        for number in range(len(feeds)):
            if number < len(self._kept):
                yield self._kept[number]
                continue
            outputs = self._exact(feeds.feed(number))
            size = sum(getattr(values, "nbytes", 0) for values in outputs.values())
            if number == len(self._kept) and size * (number + 1) <= _MOST_KEPT_BYTES:
                self._kept.append(outputs)
            yield outputs

    def with_fragile_layers(
        self, excluded: list[str], count: int | None, samples: Samples
    ) -> list[str]:
        """The excluded nodes, and the layers that are better left in float as well."""
        quantizable = self._place(excluded).layers
        layers = [layer for layer in self._graph.layers if layer.name in quantizable]
        if not layers:
            hint = "Check that the float model runs on this set, and exclude fewer nodes."
            raise UsageError("no layer is left whose tensors have a range to quantize", hint)
        # An early error passes through every later layer, so the first are always worth a try.
        orders = [
            float_layers.by_fragility(layers, self._observed, self._ranges),
            [layer.name for layer in layers],
        ]

        tuning = samples.feeds.at_most(_TUNING_SAMPLES)

        def trial(chosen: list[str]) -> Comparison:
            return self.compare(self.quantized([*excluded, *chosen]), tuning)

        fragile = float_layers.choose(count, orders, trial, self._shares)
        # In a cache, a float layer can take its neighbours with it.
        if not self._place([*excluded, *fragile]).layers:
            message = f"with {len(fragile)} in float, none of the {len(layers)} layers is quantized"
            raise UsageError(message, "Give --float-layers a smaller number.")
        return [*excluded, *fragile]

    def figures(self, model: Any, in_float: list[str], samples: Samples, method: str) -> Figures:
        checked, int8_layers = samples.checked, self._place(in_float).layers
        comparison = self.compare(model, checked)
        traced = checked.at_most(_TRACED_SAMPLES)
        left = [name for name in self._shares if name not in int8_layers]
        return Figures(
            verdict=verdict_of(comparison),
            outputs=comparison,
            images=len(checked) * samples.feeds.size,
            checked_on_the_set=samples.is_checked_on_the_set,
            calibration_images=len(samples.feeds) * samples.feeds.size,
            method=method,
            layers=len(int8_layers),
            float_layers=left,
            float_share=sum(self._shares[name] for name in left),
            worst_layers=worst_layers(self._graph, model, int8_layers, traced),
            problems=samples.problems + _inner_layer_problems(self._graph),
        )


def _inner_layer_problems(graph: Graph) -> list[Problem]:
    if not (count := sum(map(is_layer, graph.inner_nodes))):
        return []
    message = f"the figures leave out {counted(count, 'float layer')} inside If or Loop nodes"
    hint = "To quantize them, export the model without such nodes, as a fixed input size may do."
    return [warning("inner-layers", "", message, hint)]


def verdict_problems(figures: Figures, output: StrPath) -> list[Problem]:
    more = max(4, 2 * len(figures.float_layers))
    remedy = "--exclude the layers at which the error grows most"
    if more < figures.layers:
        remedy += f", or try --float-layers {more}"
    file = os.fspath(output)
    if figures.verdict == "broken":
        message = "is BROKEN: in INT8 the model's outputs are mostly noise"
        return [warning("int8-broken", file, message, f"Do not ship it. Instead, {remedy}.")]
    if figures.verdict == "doubtful":
        message = "is doubtful: in INT8 the model may have lost some accuracy"
        hint = f"Measure it on labelled data. To improve it, {remedy}."
        return [warning("int8-doubtful", file, message, hint)]
    return []


def check_output(output: Path, inputs: Iterable[Path], example: str) -> None:
    is_an_input = output.exists() and any(
        path.exists() and output.samefile(path) for path in inputs
    )
    if output.is_dir() or is_an_input:
        raise UsageError("is a folder or an input", f"Give a new file, such as {example}.", output)
