"""Decides where a model computes in 8 bits. Each runtime wants its Q/DQ pairs in other places."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from calibprep.models.graph import MOVING_TYPES, Graph, Node, attribute, is_layer
from calibprep.quantization.ranges import EVERYTHING, Range

# ONNX Runtime has 8-bit kernels for these.
_BETWEEN_TYPES = MOVING_TYPES | frozenset(
    "Add AveragePool Clip Concat GlobalAveragePool LeakyRelu Mul Relu Sigmoid".split()
)
_FUSED_TYPES = ("Relu", "Clip")  # a range that starts at zero does their work
ACTIVATION_TYPES = frozenset(
    "BatchNormalization Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Mul PRelu Relu Sigmoid "
    "Softplus Tanh".split()
)
# Outside these ranges an activation is flat. The key is the types of all that read a tensor.
_USEFUL_RANGES = {
    frozenset({"Sigmoid"}): Range(-12, 12),
    frozenset({"HardSwish"}): Range(-3, math.inf),
    frozenset({"Relu"}): Range(0, math.inf),
}
_GATED_RANGES = {"Sigmoid": Range(-8, math.inf), "HardSigmoid": Range(-3, math.inf)}


@dataclass
class Placement:
    layers: set[str] = field(default_factory=set)  # the nodes whose weights are in 8 bits
    reads: set[tuple[str, str]] = field(default_factory=set)  # a node, and an input it rounds
    writes: set[str] = field(default_factory=set)  # tensors that exist only in 8 bits
    same_scale: dict[str, str] = field(default_factory=dict)  # a tensor, and whose scale it takes


def for_onnxruntime(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> Placement:
    """The layers, and the operators that lead from one 8-bit layer to the next.

    What comes before the first, after the last, or next to a float layer stays in float.
    """
    layers = _int8_layers(graph, ranged, in_float)

    def can_be_int8(node: Node) -> bool:
        if node.op_type not in _BETWEEN_TYPES or node.name in in_float or is_miscounted(node):
            return False
        has_constant = node.op_type in ("Add", "Mul", "Concat") and not all(
            name in graph.varying for name in node.input
        )
        return not has_constant and all(n in ranged for n in [*graph.operands(node), *node.output])

    after = graph.downstream((layer.output[0] for layer in layers), can_be_int8)
    before = graph.upstream((n for layer in layers for n in graph.operands(layer)), can_be_int8)
    between = [n for n in graph.nodes if can_be_int8(n) and (after & before) & set(n.output)]
    int8_nodes = {node.name for node in [*layers, *between]}
    placement, fused = Placement({layer.name for layer in layers}), set()
    for node in graph.nodes:
        if node.name not in int8_nodes or node.name in fused:
            continue
        placement.reads |= {(node.name, name) for name in graph.operands(node)}
        if node.op_type in MOVING_TYPES:
            source = placement.same_scale.get(node.input[0], node.input[0])
            placement.same_scale |= dict.fromkeys(node.output, source)
            placement.writes.update(node.output)
            continue
        result = node.output[0]
        reader = graph.only_reader(result)
        if reader and reader.op_type in _FUSED_TYPES and can_be_int8(reader):
            fused.add(reader.name)
            result = reader.output[0]
        # A matrix product can give float results, which keeps class scores from ending in ties.
        gives_float = node.op_type in ("Gemm", "MatMul") and result not in before
        if not gives_float:
            placement.writes.add(result)
    return placement


def is_miscounted(node: Node) -> bool:
    """ONNX Runtime's 8-bit average pool also counts what `ceil_mode` adds beyond the padding."""
    return node.op_type == "AveragePool" and all(
        attribute(node, name, 0) for name in ("ceil_mode", "count_include_pad")
    )


def for_tensorrt(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> Placement:
    """The layers' inputs, and each residual input, so that the sum is fused into its layer."""
    layers = _int8_layers(graph, ranged, in_float)
    placement = Placement({layer.name for layer in layers})
    placement.reads = {(layer.name, name) for layer in layers for name in graph.operands(layer)}
    fusable = graph.downstream(
        (layer.output[0] for layer in layers if layer.op_type.startswith("Conv")),
        lambda node: node.op_type in ACTIVATION_TYPES,
    )
    depths = dict.fromkeys(graph.varying, 0)  # the most layers that lie before each tensor
    for node in graph.nodes:
        operands = graph.operands(node)
        depth = max((depths[name] for name in operands), default=0) + is_layer(node)
        depths |= dict.fromkeys(node.output, depth)
        if node.op_type == "Add" and len(set(operands)) == 2 and node.name not in in_float:
            residual, main = sorted(operands, key=depths.__getitem__)
            if main in fusable and residual in ranged:
                placement.reads.add((node.name, residual))
    return placement


def for_cache(graph: Graph, entries: Collection[str]) -> Placement:
    """What TensorRT may do with a cache: round each layer's inputs and result, and each sum's."""
    layers = _int8_layers(graph, entries, in_float=())
    placement = Placement({layer.name for layer in layers})
    sums = [node for node in graph.nodes if node.op_type == "Add"]
    results = graph.after_the_layers()
    for node in [*layers, *sums]:
        operands = graph.operands(node)
        if all(name in entries for name in operands) and node.output[0] in entries:
            placement.reads |= {(node.name, name) for name in operands if name not in results}
    for layer in layers:
        reader = graph.only_reader(layer.output[0])
        if not (reader and reader.op_type in _FUSED_TYPES) and layer.output[0] not in results:
            placement.writes.add(layer.output[0])
    return placement


def entries_left_out(graph: Graph, in_float: Collection[str]) -> set[str]:
    """The tensors that a cache must lack for these nodes, and their activations, to stay float.

    TensorRT fuses a layer with its activation, so the layer's input has to go as well.
    """
    nodes = [node for node in graph.nodes if node.name in in_float]
    made = {name for node in nodes for name in node.output}
    activated = graph.downstream(made, lambda node: node.op_type in ACTIVATION_TYPES)
    inner = {
        name
        for name in activated
        if all(reader.op_type in ACTIVATION_TYPES for reader in graph.readers(name))
    }
    return made | inner | {name for node in nodes for name in graph.operands(node)}


def softmax_readers(graph: Graph) -> list[str]:
    """The layers that weigh a softmax's shares, as YOLOv8 does for its boxes' sides.

    They cost almost nothing in float, and 8 bits would move every box by pixels.
    """
    shares = [node.output[0] for node in graph.nodes if node.op_type == "Softmax"]
    moved = graph.downstream(shares, lambda node: node.op_type in MOVING_TYPES)
    return [layer.name for layer in graph.layers if layer.input[0] in moved]


def useful_range(graph: Graph, name: str) -> Range:
    """The values of a tensor that the activation after it tells apart."""
    if name in graph.outputs:
        return EVERYTHING
    readers = graph.readers(name)
    for gate in readers:
        product = graph.only_reader(gate.output[0])
        if gate.op_type in _GATED_RANGES and product and readers == [gate, product]:
            is_swish = product.op_type == "Mul" and _reaches_zero_by_minus_three(gate)
            return _GATED_RANGES[gate.op_type] if is_swish else EVERYTHING
    return _USEFUL_RANGES.get(frozenset(reader.op_type for reader in readers), EVERYTHING)


def _reaches_zero_by_minus_three(gate: Node) -> bool:
    """A HardSigmoid's slope and offset are the model's to choose."""
    if gate.op_type != "HardSigmoid":
        return True
    return bool(attribute(gate, "beta", 0.5) - 3 * attribute(gate, "alpha", 0.2) < 1e-4)


def _int8_layers(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> list[Node]:
    """A product of two activations stays in float: 8 bits cannot hold attention's small weights."""
    return [
        layer
        for layer in graph.layers
        if layer.name not in in_float
        and layer.input[1] in graph.weights
        and layer.input[0] in ranged
        and layer.output[0] in ranged
    ]
