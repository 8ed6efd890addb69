"""Counts a model's multiply-adds, so that the share which stays in float can be told."""

import math
from collections.abc import Mapping

from calibprep.models.graph import Graph, Node, attribute
from calibprep.system.arrays import Shape

_CONVOLUTIONS = ("Conv", "DeformConv", "FusedConv", "NhwcConv", "NhwcFusedConv")
_PRODUCTS = ("FusedGemm", "FusedMatMul", "Gemm", "MatMul")
_RECURRENT = ("GRU", "LSTM", "RNN")
_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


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
