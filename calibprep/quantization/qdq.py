"""Writes QuantizeLinear and DequantizeLinear nodes into a copy of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from calibprep.models.graph import (
    MOVING_TYPES,
    Graph,
    Node,
    attribute,
    copy_of,
    is_layer,
    onnx,
)
from calibprep.quantization.placing import Placement, is_miscounted
from calibprep.quantization.preparing import drop_unused
from calibprep.quantization.ranges import LEVELS, Range
from calibprep.system.arrays import Array

_MOST_BIAS_STEPS = 2**30  # half of int32, which leaves room for the sum of the products


class Scheme(NamedTuple):
    """TensorRT's scheme is symmetric int8 with float biases. ONNX Runtime's is uint8 and int32."""

    is_tensorrt: bool
    weight_bits: int = 8


def with_qdq(
    graph: Graph,
    placement: Placement,
    ranges: Mapping[str, Range],
    dtypes: Mapping[str, Any],
    scheme: Scheme,
) -> Any:
    return _Writer(graph, placement, ranges, dtypes, scheme).written()


class _Writer:
    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        ranges: Mapping[str, Range],
        dtypes: Mapping[str, Any],
        scheme: Scheme,
    ) -> None:
        self._graph, self._placement, self._scheme = graph, placement, scheme
        self._ranges, self._dtypes = ranges, dtypes
        self._model = copy_of(graph.model)
        self._taken = {*graph.weights, *graph.varying, *(node.name for node in graph.nodes)}
        self._taken.update(name for node in graph.inner_nodes for name in node.output)
        self._rounded: dict[str, str] = {}  # a tensor, and its name after a Q/DQ pair
        self._biases: dict[tuple[str, str], str] = {}  # a node and its bias, and the int32 one
        self._dequantized = graph.downstream(placement.writes, lambda n: n.op_type in MOVING_TYPES)

    def written(self) -> Any:
        del self._model.graph.node[:]
        for original in self._graph.nodes:
            node = onnx().NodeProto()
            node.CopyFrom(original)
            self._write(node)
        drop_unused(self._model)
        return self._model

    def _write(self, node: Node) -> None:
        needs_guard = (is_layer(node) or is_miscounted(node)) and not self._scheme.is_tensorrt
        if node.name in self._placement.layers:
            self._quantize_weights(node)
        elif needs_guard and node.input[0] in self._dequantized:
            # ONNX Runtime quantizes a float layer by itself when it finds it between a DQ and a
            # Q node. A sum of one term changes no value, and is not optimised away as Identity is.
            node.input[0] = self._add("Sum", [node.input[0]], f"{node.name}_keeps_float")
        node.input[:] = [self._biases.get((node.name, name), name) for name in node.input]
        for index, name in enumerate(node.input):
            if (node.name, name) in self._placement.reads:
                if name not in self._rounded:
                    self._rounded[name] = self._add_pair(name, name, None)
                node.input[index] = self._rounded[name]
        # The rounded tensor takes the name, so that every reader and output gets it.
        renamed = {n: self._new(f"{n}_exact") for n in node.output if n in self._placement.writes}
        node.output[:] = [renamed.get(name, name) for name in node.output]
        self._model.graph.node.append(node)
        for name, exact in renamed.items():
            self._rounded[name] = self._add_pair(name, exact, name)

    def _scale_and_zero(self, name: str) -> tuple[Array, Array]:
        span = self._ranges[self._placement.same_scale.get(name, name)]
        if self._scheme.is_tensorrt:
            return _storable(span.magnitude / LEVELS, self._dtypes[name]), np.array(0, np.int8)
        scale = _storable((span.high - span.low) / 255, self._dtypes[name])
        return scale, np.array(min(255, round(-span.low / float(scale))), np.uint8)

    def _add_pair(self, name: str, source: str, result: str | None) -> str:
        terms = self._store_terms(name, *self._scale_and_zero(name))
        steps = self._add("QuantizeLinear", [source, *terms], f"{name}_quantized")
        return self._add("DequantizeLinear", [steps, *terms], f"{name}_dequantized", result)

    def _quantize_weights(self, layer: Node) -> None:
        name = layer.input[1]
        weight = self._graph.constant(name)
        axis = _channel_axis(layer, weight)
        others = tuple(n for n in range(weight.ndim) if n != axis)
        levels = 2 ** (self._scheme.weight_bits - 1) - 1
        scales = np.abs(weight.astype(np.float32)).max(axis=others) / levels
        adder, bias_name = self._integer_bias(layer, scales)
        bias = self._graph.constant(bias_name) if bias_name else None
        input_scale = self._scale_and_zero(layer.input[0])[0]
        if bias is not None:  # a channel with almost no weights must hold its bias
            scales = np.maximum(scales, np.abs(bias) / input_scale / _MOST_BIAS_STEPS)
        scales = _storable(scales, weight.dtype)
        terms = self._store_terms(name, scales, np.zeros(scales.shape, np.int8))
        per_channel: dict[str, Any] = {} if axis is None else {"axis": axis}
        if self._scheme.is_tensorrt:  # it wants the float weights, behind a pair of their own
            steps = self._add("QuantizeLinear", [name, *terms], f"{name}_quantized", **per_channel)
        else:
            exact = weight / np.expand_dims(scales, others).astype(np.float32)
            rounded = exact.round().clip(-levels, levels).astype(np.int8)
            steps = self._store(f"{name}_quantized", rounded)
        inputs = [steps, *terms]
        layer.input[1] = self._add("DequantizeLinear", inputs, f"{name}_dequantized", **per_channel)
        if bias is not None:
            bias_scales = _storable(scales * input_scale, bias.dtype)
            self._biases[adder.name, bias_name] = self._add_bias(bias_name, bias, bias_scales)

    def _integer_bias(self, layer: Node, scales: Array) -> tuple[Node, str]:
        """The node that adds the layer's bias, and the bias's name if it is to be stored as int32.

        ONNX Runtime merges a MatMul with the Add after it, and runs both in float unless that
        bias is int32 too.
        """
        adder, names = layer, layer.input[2:]
        reader = self._graph.only_reader(layer.output[0])
        if layer.op_type == "MatMul" and reader and reader.op_type == "Add":
            adder, names = reader, reader.input
        for name in names:
            if name in self._graph.weights and not self._scheme.is_tensorrt:
                bias = self._graph.constant(name)
                if bias.ndim == 1 and bias.shape == scales.shape:
                    return adder, name
        return adder, ""

    def _add_bias(self, name: str, bias: Array, scales: Array) -> str:
        steps = self._store(f"{name}_quantized", (bias / scales).round().astype(np.int32))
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


def _storable(scales: Any, dtype: Any) -> Array:
    """No scale may be zero, in its own type or when multiplied by another."""
    least = max(float(np.finfo(dtype).smallest_subnormal), 1e-30)
    return np.asarray(np.maximum(scales, least), dtype)
