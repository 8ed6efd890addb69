"""Writes QuantizeLinear and DequantizeLinear nodes into a copy of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from calibprep.models.graph import Graph, Node, attribute, copy_of, is_layer, onnx
from calibprep.quantization import placing
from calibprep.quantization.preparing import drop_unused
from calibprep.quantization.ranges import LEVELS, Range
from calibprep.quantization.schemes import Scheme
from calibprep.system.arrays import Array

_MOST_BIAS_STEPS = 2**30  # half of int32, which leaves room for the sum of the products
_LEAST_SCALE = 1e-30


class _Bias(NamedTuple):
    adder: Node  # the layer, or the Add after a MatMul
    place: int  # among the adder's inputs
    values: Array  # one for each channel


def with_qdq(
    graph: Graph,
    scheme: Scheme,
    plan: placing.QdqPlan,
    ranges: Mapping[str, Range],
    input_means: Mapping[str, Array],
) -> Any:
    """The layers in `input_means` get their biases corrected for the rounding of their weights."""
    return _Writer(graph, scheme, plan, ranges, input_means).written()


class _Writer:
    def __init__(
        self,
        graph: Graph,
        scheme: Scheme,
        plan: placing.QdqPlan,
        ranges: Mapping[str, Range],
        input_means: Mapping[str, Array],
    ) -> None:
        self._graph, self._scheme, self._plan = graph, scheme, plan
        self._ranges, self._input_means = ranges, input_means
        self._model = copy_of(graph.model)
        self._taken = {*graph.weights, *graph.varying, *(node.name for node in graph.nodes)}
        self._taken.update(name for node in graph.inner_nodes for name in node.output)
        self._rounded: dict[str, str] = {}  # a tensor, and its name after a Q/DQ pair
        self._biases: dict[str, tuple[int, str]] = {}  # a node, and its new bias's place and name
        # A runtime may optimise away any node with one operand, as it merges a Pad into a Conv.
        self._dequantized = graph.downstream(
            plan.writes, lambda node: len(graph.operands(node)) == 1 and not is_layer(node)
        )

    def written(self) -> Any:
        del self._model.graph.node[:]
        for original in self._graph.nodes:
            node = onnx().NodeProto()
            node.CopyFrom(original)
            self._write(node)
        drop_unused(self._model)
        return self._model

    def _write(self, node: Node) -> None:
        if node.name in self._plan.layers:
            self._quantize_weights(node)
        elif self._needs_guard(node):
            node.input[0] = self._add_guard(node, node.input[0])
        if node.name in self._biases:
            place, name = self._biases[node.name]
            node.input[:] = [*node.input[:place], name, *node.input[place + 1 :]]
        for index, name in enumerate(node.input):
            if (node.name, name) in self._plan.reads:
                if name not in self._rounded:
                    self._rounded[name] = self._add_pair(name, name, None)
                node.input[index] = self._rounded[name]
            elif (node.name, name) in self._plan.guards:
                node.input[index] = self._add_guard(node, name)
        # The rounded tensor takes the name, so that every reader and output gets it.
        renamed = {n: self._new(f"{n}_exact") for n in node.output if n in self._plan.writes}
        node.output[:] = [renamed.get(name, name) for name in node.output]
        self._model.graph.node.append(node)
        for name, exact in renamed.items():
            self._rounded[name] = self._add_pair(name, exact, name)

    def _add_guard(self, node: Node, name: str) -> str:
        """A Clip without limits changes no value, and is not optimised away as Identity is."""
        return self._add("Clip", [name], f"{node.name}_keeps_float")

    def _needs_guard(self, node: Node) -> bool:
        """ONNX Runtime quantizes a node by itself when it finds it between a DQ and a Q node."""
        if not self._scheme.has_guards:
            return False
        must_stay_float = is_layer(node) or placing.lacks_int8_kernel(self._graph, node)
        return must_stay_float and node.input[0] in self._dequantized

    def _scale_and_zero(self, name: str) -> tuple[Array, Array]:
        span = self._ranges[self._plan.same_scale.get(name, name)]
        if self._scheme.is_symmetric:
            return _storable(span.magnitude / LEVELS), np.array(0, np.int8)
        scale = _storable((span.high - span.low) / 255)
        return scale, np.array(min(255, round(-span.low / float(scale))), np.uint8)

    def _add_pair(self, name: str, source: str, result: str | None) -> str:
        terms = self._store_terms(name, *self._scale_and_zero(name))
        steps = self._add("QuantizeLinear", [source, *terms], f"{name}_quantized")
        return self._add("DequantizeLinear", [steps, *terms], f"{name}_dequantized", result)

    def _quantize_weights(self, layer: Node) -> None:
        weight = self._graph.constant(layer.input[1])
        axis = _channel_axis(layer, weight)
        others = tuple(n for n in range(weight.ndim) if n != axis)
        levels = 2 ** ((self._scheme.weight_bits or 8) - 1) - 1
        scales = np.abs(weight).max(axis=others) / levels
        if self._scheme.weight_bits is None and not _is_depthwise(layer, weight):
            scales = np.maximum(scales, _largest_pairs(layer, weight, axis) / levels)
        bias = None if axis is None else self._bias_of(layer, len(scales))
        input_scale = self._scale_and_zero(layer.input[0])[0]
        if bias and self._scheme.weights == "integers":
            # A channel with almost no weights must hold its bias.
            scales = np.maximum(scales, np.abs(bias.values) / input_scale / _MOST_BIAS_STEPS)
        scales = _storable(scales)
        steps = (weight / np.expand_dims(scales, others)).round().clip(-levels, levels)
        rounded = steps * np.expand_dims(scales, others)
        if self._scheme.weights == "rounded":
            layer.input[1] = self._store(f"{layer.input[1]}_rounded", rounded)
            return
        layer.input[1] = self._add_weight(layer.input[1], steps, scales, axis)
        if bias:
            values = bias.values
            if layer.name in self._input_means:
                values = values - _response(layer, rounded - weight, self._input_means[layer.name])
            name, scales = f"{layer.name}_bias", _storable(scales * input_scale)
            is_apart = bias.adder is not layer and layer.output[0] in self._plan.writes
            if self._scheme.weights == "integers" and not is_apart:
                name = self._add_bias(name, values, scales)
            else:
                name = self._store(name, values)
            self._biases[bias.adder.name] = bias.place, name

    def _bias_of(self, layer: Node, channels: int) -> _Bias | None:
        """A Conv or a Gemm without a bias can be given one.

        ONNX Runtime merges a MatMul with the Add after it, and runs both in float unless that
        bias is int32 too.
        """
        graph = self._graph
        if layer.op_type == "MatMul":
            adder = graph.only_reader(layer.output[0])
            if not adder or adder.op_type != "Add":
                return None
            place = 1 - list(adder.input).index(layer.output[0])
            stored = graph.weights.get(adder.input[place])
            if stored is None or list(stored.dims) != [channels]:
                return None
            return _Bias(adder, place, graph.constant(stored.name))
        if layer.op_type == "ConvTranspose" or not placing.is_plain(graph, layer):
            return None
        given = [graph.constant(name).reshape(-1) for name in layer.input[2:] if name]
        return _Bias(layer, 2, sum(given, np.zeros(channels, np.float32)))

    def _add_weight(self, name: str, steps: Array, scales: Array, axis: int | None) -> str:
        terms = self._store_terms(name, scales, np.zeros(scales.shape, np.int8))
        per_channel: dict[str, Any] = {} if axis is None else {"axis": axis}
        if self._scheme.weights == "integers":
            stored = self._store(f"{name}_quantized", steps.astype(np.int8))
        else:
            stored = self._add("QuantizeLinear", [name, *terms], f"{name}_quantized", **per_channel)
        return self._add("DequantizeLinear", [stored, *terms], f"{name}_dequantized", **per_channel)

    def _add_bias(self, name: str, values: Array, scales: Array) -> str:
        steps = self._store(f"{name}_quantized", (values / scales).round().astype(np.int32))
        terms = self._store_terms(name, scales, np.zeros(scales.shape, np.int32))
        return self._add("DequantizeLinear", [steps, *terms], f"{name}_dequantized", axis=0)

    def _store_terms(self, name: str, scale: Array, zero: Array) -> list[str]:
        return [self._store(f"{name}_scale", scale), self._store(f"{name}_zero_point", zero)]

    def _store(self, name: str, array: Array) -> str:
        name = self._new(name)
        self._model.graph.initializer.append(onnx().numpy_helper.from_array(array, name))
        return name

    def _add(
        self, kind: str, inputs: list[str], name: str, result: str | None = None, **attributes: Any
    ) -> str:
        """Add a node, and give the name of its result."""
        name = self._new(name)
        node = onnx().helper.make_node(kind, inputs, [result or name], name, **attributes)
        self._model.graph.node.append(node)
        return result or name

    def _new(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _channel_axis(layer: Node, weight: Array) -> int | None:
    """The weights' axis of output channels. None if one scale has to serve them all."""
    if layer.op_type == "Gemm":
        return 0 if attribute(layer, "transB", 0) else 1
    if layer.op_type == "MatMul":
        return 1 if weight.ndim == 2 else None
    return 1 if layer.op_type == "ConvTranspose" else 0


def _is_depthwise(layer: Node, weight: Array) -> bool:
    """Such a layer has kernels of its own, which add in 32 bits on every processor."""
    return bool(attribute(layer, "group", 1) == len(weight) > 1 and weight.shape[1] == 1)


def _largest_pairs(layer: Node, weight: Array, axis: int | None) -> Array:
    """For each channel, the largest sum of a pair of weights, without its sign.

    x86 without VNNI adds the products of each two neighbouring input channels in 16 bits. Inputs
    reach 255, so that sum cannot saturate while the two weights add up to at most 128 steps.
    Scaling the sum to 127 leaves one step for rounding.
    """
    if layer.op_type == "Conv":
        inputs_last = np.moveaxis(weight, 1, -1)
    elif axis is None:  # a vector, or a stack of matrices
        inputs_last = np.moveaxis(weight, max(0, weight.ndim - 2), -1)[None]
    else:
        inputs_last = np.moveaxis(weight, axis, 0)
    rows = inputs_last.reshape(len(inputs_last), -1)
    sums = np.abs(rows[:, :-1] + rows[:, 1:])
    # With an odd number of input channels, each runtime starts its pairs in other places.
    if inputs_last.shape[-1] % 2 == 0:
        sums = sums[:, ::2]
    return np.asarray(sums.max(axis=1, initial=0).reshape(() if axis is None else -1))


def _response(layer: Node, weight: Array, means: Array) -> Array:
    """What the layer gives, with these weights, for an input whose channels have these values."""
    if layer.op_type != "Conv":
        return np.asarray(weight @ means if attribute(layer, "transB", 0) else means @ weight)
    groups = attribute(layer, "group", 1)
    sums = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
    return np.asarray((sums * means.reshape(groups, 1, -1)).sum(axis=2).reshape(-1))


def _storable(scales: Any) -> Array:
    """No scale may be zero, alone or when multiplied by another."""
    return np.asarray(np.maximum(scales, _LEAST_SCALE), np.float32)
