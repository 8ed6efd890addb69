"""One model with its ranges, which can be quantized with any choice of float layers."""

import math
from collections.abc import Iterable, Mapping
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

from calibprep.models.graph import LAYER_TYPES, Graph, Node, attribute
from calibprep.models.model import Model
from calibprep.problems import UsageError
from calibprep.problems.wording import nearest, some
from calibprep.quantization import placing
from calibprep.quantization.observing import Observed, observe
from calibprep.quantization.preparing import prepared, with_batch_norms_folded, with_fixed_size
from calibprep.quantization.qdq import with_qdq
from calibprep.quantization.ranges import EVERYTHING, Range, clipped_range
from calibprep.quantization.schemes import Scheme
from calibprep.stream.samples import Batches
from calibprep.system.arrays import Shape

_MOST_LAST_SHARE = 0.05  # of the multiply-adds that can be in INT8

_CONVOLUTIONS = ("Conv", "DeformConv", "FusedConv", "NhwcConv", "NhwcFusedConv")
_PRODUCTS = ("FusedGemm", "FusedMatMul", "Gemm", "MatMul")
_RECURRENT = ("GRU", "LSTM", "RNN")
_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


class Quantizer:
    """
    graph: the float model, as it is quantized.
    ranges: of every tensor that has one.
    shares: of the multiply-adds, for each node that has any.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        scheme: Scheme,
        method: str,
        exclude: str | Iterable[str] = (),
    ) -> None:
        original = model.float_graph()
        graph, self.names_in_file = prepared(original, model, scheme.least_opset, batches[0].feed)
        if not graph.layers:
            hint = "If a runtime has optimised it, give the model as it was exported."
            raise UsageError(f"has no layer to quantize ({', '.join(LAYER_TYPES)})", hint, model)
        if scheme.has_fixed_size:
            graph = with_fixed_size(graph, batches[0].feed)
        self.scheme = scheme
        self.graph = graph if scheme.is_cache else with_batch_norms_folded(graph)
        self._excluded = _excluded_nodes(original, self.graph, exclude)
        self._excluded += placing.softmax_readers(self.graph)
        self.observed = observe(self.graph, batches, self._clipped(method), method == "entropy")
        self.ranges = ranges_for(self.graph, self.observed, method, scheme)
        self.shares = work_shares(self.graph, self.observed.shapes)
        self._scaled = set(self.ranges)
        self._last_layers = [] if scheme.is_cache else self._cheap_last_layers()
        if scheme.is_cache:
            # What TensorRT calls a tensor inside a local function is not known.
            self._scaled &= self.names_in_file.keys() - placing.decoding_tensors(self.graph)
            self._scaled -= placing.fragile_tensors(self.graph)

    def with_int8_head(self) -> "Quantizer":
        """For `--float-layers 0`, as DLA needs it. Boxes from a softmax still stay in float."""
        other = copy(self)
        other._last_layers = []
        if self.scheme.is_cache and not placing.softmax_readers(self.graph):
            other._scaled = self.ranges.keys() & self.names_in_file.keys()
        return other

    def plan(self, in_float: Iterable[str]) -> placing.QdqPlan:
        names = {*self._excluded, *self._last_layers, *in_float}
        return self.scheme.plan(self.graph, self._scaled, names)

    def quantized(self, in_float: Iterable[str]) -> Any:
        means = self.observed.input_means
        return with_qdq(self.graph, self.scheme, self.plan(in_float), self.ranges, means)

    def int8_layers(self, in_float: Iterable[str]) -> set[str]:
        return self.plan(in_float).layers & self.shares.keys()

    def float_share(self, in_float: Iterable[str]) -> float:
        int8_layers = self.int8_layers(in_float)
        return sum(share for name, share in self.shares.items() if name not in int8_layers)

    def cache_entries(self, in_float: Iterable[str]) -> dict[str, Range]:
        """By the tensors' names in the model's file."""
        left_out = placing.entries_left_out(self.graph, {*self._excluded, *in_float})
        kept = self._scaled - left_out
        return {self.names_in_file[n]: span for n, span in self.ranges.items() if n in kept}

    def _cheap_last_layers(self) -> list[str]:
        """Those that would round the answers themselves, so that near scores end in ties."""
        plan = self.scheme.plan(self.graph, self.ranges, self._excluded)
        decoding = placing.decoding_tensors(self.graph)
        int8_layers = plan.layers & self.shares.keys()
        last = [
            layer.name
            for layer in self.graph.layers
            if layer.name in int8_layers
            and layer.output[0] in plan.writes
            and all(
                decoding.issuperset(node.output) for node in self.graph.readers(layer.output[0])
            )
        ]
        work, whole = (sum(self.shares[name] for name in names) for names in (last, int8_layers))
        return last if work < _MOST_LAST_SHARE * whole else []

    def _clipped(self, method: str) -> set[str]:
        """The tensors that need a histogram."""
        if method == "minmax":
            return set()
        names = set(self.graph.varying)
        if not self.scheme.is_cache:
            names = self.scheme.plan(self.graph, names, self._excluded).rounded
        return names - _never_clipped(self.graph, method)


def ranges_for(graph: Graph, observed: Observed, method: str, scheme: Scheme) -> dict[str, Range]:
    whole, ranges = _never_clipped(graph, method), {}
    # Entropy follows TensorRT's own calibrator, which does not look ahead to a ReLU.
    ignores_clamps = scheme.is_cache and method == "entropy"
    for name, span in observed.spans.items():
        useful = placing.useful_range(graph, name)
        is_clamped = any(node.op_type in placing.CLAMPING_TYPES for node in graph.readers(name))
        if (ignores_clamps and is_clamped) or not span.within(useful).magnitude:
            useful = EVERYTHING
        if name in whole or name not in observed.histograms:
            ranges[name] = span.within(useful)
        else:
            histogram = observed.histograms[name]
            ranges[name] = clipped_range(histogram, method, scheme.is_symmetric, useful)
    return ranges


def _never_clipped(graph: Graph, method: str) -> set[str]:
    """The rare large values in a model's head are its answers."""
    names = graph.head_tensors()
    if method == "squared-error":  # a transformer also keeps much of what it knows in outliers
        names |= {layer.input[0] for layer in graph.layers if layer.op_type == "MatMul"}
    return names


def _excluded_nodes(original: Graph, graph: Graph, exclude: str | Iterable[str]) -> list[str]:
    """The nodes of `graph` that --exclude names, or that have taken the place of one that it names.

    A Conv takes its batch norm's place, and a function's own nodes take that of its call.
    """
    names = _matching(exclude, [*original.nodes, *graph.nodes], graph.layers)
    results = {result for node in original.nodes if node.name in names for result in node.output}

    def is_in_its_place(node: Node) -> bool:
        return all(name in results or name not in original.producers for name in node.output)

    made = graph.upstream(results, is_in_its_place)
    names += [n.name for n in graph.nodes if is_in_its_place(n) and not made.isdisjoint(n.output)]
    if {layer.name for layer in graph.layers} <= set(names):
        raise UsageError("--exclude names every layer, so nothing is left to quantize")
    return names


def _matching(exclude: str | Iterable[str], nodes: list[Node], layers: list[Node]) -> list[str]:
    """Each entry is a node's name, a pattern such as `/head/*`, or several with commas between."""
    known = list(dict.fromkeys(node.name for node in nodes))
    found = []
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    for entry in map(str, [exclude] if is_one else exclude):
        for part in [entry] if entry in known else entry.split(","):
            matches = [part] if part in known else [n for n in known if fnmatchcase(n, part)]
            if not matches:
                first = some([layer.name for layer in layers])
                hint = nearest(part, known) or f"The first layers are {first}."
                raise UsageError(f"--exclude names {part!r}, which matches no node", hint)
            found += matches
    return found


# Counts a model's multiply-adds, so that the share which stays in float can be told.


def work_shares(graph: Graph, observed_shapes: Mapping[str, Shape]) -> dict[str, float]:
    """The share of each layer, and of each other node that does a layer's work.

    Runtimes drop the nodes that lead to no output, so those are left out.
    """
    shapes = {name: tuple(t.dims) for name, t in graph.weights.items()} | dict(observed_shapes)
    used = graph.upstream(graph.outputs, lambda node: True) & graph.varying.keys()
    running = (node for node in graph.nodes if not used.isdisjoint(node.output))
    work = {node.name: _multiply_adds(node, graph, shapes) for node in running}
    layers = {layer.name for layer in graph.layers}
    total = sum(work.values()) or 1
    return {name: amount / total for name, amount in work.items() if amount or name in layers}


def _multiply_adds(node: Node, graph: Graph, shapes: Mapping[str, Shape]) -> int:
    inputs = [shapes.get(name, ()) for name in node.input]
    if not inputs or not inputs[0]:
        return 0
    data, results = inputs[0], math.prod(shapes.get(node.output[0], ()))
    if node.op_type in _CONVOLUTIONS:
        return results * math.prod(inputs[1][1:])
    if node.op_type == "ConvTranspose":
        return math.prod(data) * math.prod(inputs[1][1:])
    if node.op_type in _PRODUCTS:
        return results * data[-2 if attribute(node, "transA", 0) else -1]
    if node.op_type == "Einsum":
        return _of_einsum(attribute(node, "equation", b"").decode(), inputs)
    is_foreign = node.domain not in ("", "ai.onnx")
    if not (is_foreign or node.op_type in _RECURRENT + _ATTENTION):
        return 0
    # Every row of the data passes through each of the node's matrices.
    weights = (shapes[name] for name in node.input[1:] if name in graph.weights)
    work = math.prod(data[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) > 1)
    if node.op_type in _ATTENTION:  # and each token meets every other twice
        work += 2 * results * data[-2]
    return work


def _of_einsum(equation: str, inputs: list[Shape]) -> int:
    """One for each combination of its indices. With one operand it multiplies nothing."""
    sizes: dict[str, int] = {}
    for term, shape in zip(
        equation.replace(" ", "").split("->")[0].split(","), inputs, strict=True
    ):
        first, _, last = term.partition("...")
        end = len(shape) - len(last)
        sizes |= dict(zip(first + last, shape[: len(first)] + shape[end:], strict=True))
        sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(first) : end]))
    return math.prod(sizes.values()) if len(inputs) > 1 else 0
