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
CLAMPING_TYPES = ("Relu", "Clip")  # a range that starts at zero does their work
ACTIVATION_TYPES = frozenset(
    "BatchNormalization Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Mul PRelu Relu Sigmoid "
    "Softplus Tanh".split()
)
_NEVER_INT8_IN_TENSORRT = frozenset(
    "Cast GRU GroupNormalization InstanceNormalization LRN LSTM LayerNormalization LogSoftmax RNN "
    "Softmax".split()
)
# Outside these ranges an activation is flat. The key is the types of all that read a tensor.
_USEFUL_RANGES = {
    frozenset({"Sigmoid"}): Range(-12, 12),
    frozenset({"HardSwish"}): Range(-3, math.inf),
    frozenset({"Relu"}): Range(0, math.inf),
}
_GATED_RANGES = {"Sigmoid": Range(-8, math.inf), "HardSigmoid": Range(-3, math.inf)}


@dataclass
class QdqPlan:
    layers: set[str] = field(default_factory=set)  # the nodes whose weights are in 8 bits
    reads: set[tuple[str, str]] = field(default_factory=set)  # a node, and an input it rounds
    writes: set[str] = field(default_factory=set)  # tensors that exist only in 8 bits
    same_scale: dict[str, str] = field(default_factory=dict)  # a tensor, and whose scale it takes
    guards: set[tuple[str, str]] = field(default_factory=set)  # a node, and an input behind a Clip

    @property
    def rounded(self) -> set[str]:
        """The tensors whose ranges are used."""
        names = self.writes | {name for _, name in self.reads}
        return {self.same_scale.get(name, name) for name in names}


def for_onnxruntime(
    graph: Graph,
    ranged: Collection[str],
    in_float: Collection[str],
    between_types: Collection[str] = _BETWEEN_TYPES,
) -> QdqPlan:
    """The layers, and the operators that lead from one 8-bit layer to the next.

    What comes before the first, after the last, or next to a float layer stays in float.
    """
    layers = [n for n in _int8_layers(graph, ranged, in_float) if not lacks_int8_kernel(graph, n)]

    def can_be_int8(node: Node) -> bool:
        if node.op_type not in between_types or node.name in in_float:
            return False
        if lacks_int8_kernel(graph, node):
            return False
        has_constant = node.op_type in ("Add", "Mul", "Concat") and not all(
            name in graph.varying for name in node.input
        )
        return not has_constant and all(n in ranged for n in [*graph.operands(node), *node.output])

    after = graph.downstream((layer.output[0] for layer in layers), can_be_int8)
    before = graph.upstream((n for layer in layers for n in graph.operands(layer)), can_be_int8)
    between = [n for n in graph.nodes if can_be_int8(n) and (after & before) & set(n.output)]
    int8_nodes = {node.name for node in [*layers, *between]}
    plan, fused = QdqPlan({layer.name for layer in layers}), set()
    for node in graph.nodes:
        if node.name not in int8_nodes or node.name in fused:
            continue
        plan.reads |= {(node.name, name) for name in graph.operands(node)}
        if node.op_type in MOVING_TYPES:
            source = plan.same_scale.get(node.input[0], node.input[0])
            plan.same_scale |= dict.fromkeys(node.output, source)
            plan.writes.update(node.output)
            continue
        result = node.output[0]
        reader = graph.only_reader(result)
        if reader and reader.op_type in CLAMPING_TYPES and can_be_int8(reader):
            fused.add(reader.name)
            result = reader.output[0]
        # A matrix product can give float results, which keeps class scores from ending in ties.
        gives_float = node.op_type in ("Gemm", "MatMul") and result not in before
        if not gives_float:
            plan.writes.add(result)
    return plan


def for_npu(
    graph: Graph,
    ranged: Collection[str],
    in_float: Collection[str],
    between_types: Collection[str] = _BETWEEN_TYPES,
) -> QdqPlan:
    """As for ONNX Runtime, but an NPU runs a matrix product in INT8 only if its result is too."""
    plan = for_onnxruntime(graph, ranged, in_float, between_types)
    products = (n for n in graph.layers if n.name in plan.layers and n.op_type != "Conv")
    for result in (product.output[0] for product in products):
        reader = graph.only_reader(result)
        if not (reader and reader.op_type in CLAMPING_TYPES and reader.output[0] in plan.writes):
            plan.writes.add(result)
    return plan


def for_rknn(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> QdqPlan:
    """RKNN crashes on an attention that is partly in INT8, or rewrites it wrongly.

    Its build also fails where a float node reads the very tensor that an INT8 layer reads, and
    where a float Pad lies between INT8 nodes.
    """
    plan = for_npu(graph, ranged, {*in_float, *_attention_nodes(graph)}, _BETWEEN_TYPES | {"Pad"})
    shared = plan.writes & {layer.input[0] for layer in graph.layers if layer.name in plan.layers}
    readings = {(node.name, name) for name in shared for node in graph.readers(name)}
    plan.guards = readings - plan.reads
    return plan


def _attention_nodes(graph: Graph) -> set[str]:
    """The layers that feed a product of two activations, and all up to the layer that it feeds."""
    products = [n for n in graph.layers if n.op_type == "MatMul" and n.input[1] in graph.varying]
    operands = [name for product in products for name in product.input]
    inside = graph.upstream(operands, lambda node: node.op_type in MOVING_TYPES | {"Mul", "Div"})
    inside |= graph.downstream(inside, lambda node: not is_layer(node) or node in products)
    touching = (node for node in graph.nodes if not inside.isdisjoint([*node.input, *node.output]))
    return {node.name for node in touching}


def lacks_int8_kernel(graph: Graph, node: Node) -> bool:
    """Whether ONNX Runtime would run this node in float after all, refuse it, or get it wrong."""
    if node.op_type == "AveragePool":
        # Its 8-bit kernel also counts what `ceil_mode` adds beyond the padding.
        overhangs = attribute(node, "ceil_mode", 0) and attribute(node, "count_include_pad", 0)
        return bool(overhangs or attribute(node, "dilations", None))
    if node.op_type == "Resize":
        return bool(attribute(node, "mode", b"nearest") == b"cubic")
    if node.op_type in ("Conv", "Gemm"):
        return not is_plain(graph, node)
    return bool(node.op_type == "ConvTranspose")


def is_plain(graph: Graph, layer: Node) -> bool:
    """Whether it adds at most one constant to each channel of its products, and scales nothing."""
    if attribute(layer, "alpha", 1) != 1 or attribute(layer, "beta", 1) != 1:
        return False
    return all(is_bias(graph, name) for name in layer.input[2:] if name)


def is_bias(graph: Graph, name: str) -> bool:
    """A constant that varies along its last axis at most."""
    return name in graph.weights and math.prod(graph.weights[name].dims[:-1]) == 1


def for_tensorrt(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> QdqPlan:
    """The layers' inputs, and each residual input, so that the sum is fused into its layer.

    A ConvTranspose is built in float all the same, or refused by TensorRT 8.4.
    """
    layers = [n for n in _int8_layers(graph, ranged, in_float) if n.op_type != "ConvTranspose"]
    plan = QdqPlan({layer.name for layer in layers})
    plan.reads = {(layer.name, name) for layer in layers for name in graph.operands(layer)}
    fusable = graph.downstream(
        (layer.output[0] for layer in layers if layer.op_type == "Conv"),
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
                plan.reads.add((node.name, residual))
    return plan


def for_cache(graph: Graph, ranged: Collection[str], in_float: Collection[str]) -> QdqPlan:
    """The worst that TensorRT or DLA may do with a cache: run in INT8 each node that has scales.

    An engine does better where it fuses a layer with what follows, but which it fuses is its own
    choice.
    """
    entries = set(ranged) - entries_left_out(graph, in_float)
    layers = _int8_layers(graph, entries, in_float=())
    others = [
        node
        for node in graph.nodes
        if node.op_type not in _NEVER_INT8_IN_TENSORRT
        and entries.issuperset([*graph.operands(node), *node.output])
    ]
    return QdqPlan(
        layers={layer.name for layer in layers},
        reads={(node.name, name) for node in [*layers, *others] for name in graph.operands(node)},
        writes={name for node in [*layers, *others] for name in node.output},
    )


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
    shares = _softmax_shares(graph)
    return [layer.name for layer in graph.layers if layer.input[0] in shares]


def _softmax_shares(graph: Graph) -> set[str]:
    shares = [node.output[0] for node in graph.nodes if node.op_type == "Softmax"]
    return graph.downstream(shares, lambda node: node.op_type in MOVING_TYPES)


def decoding_tensors(graph: Graph) -> set[str]:
    """Those that a head makes of its last layers' results, as it turns them into boxes."""
    weighing = softmax_readers(graph)
    layers = [layer for layer in graph.layers if layer.name not in weighing]
    used = graph.upstream((n for layer in layers for n in graph.operands(layer)), lambda node: True)
    return graph.varying.keys() - used - {layer.output[0] for layer in layers}


def fragile_tensors(graph: Graph) -> set[str]:
    """Those that 8 bits cannot hold, and that no layer needs in 8 bits.

    A transformer's residual sums hold its largest outliers, beside which all else would be rounded
    to zero. So do the steps of the norm after such a sum. Attention's shares are too small.
    """
    inputs = (layer.input[0] for layer in graph.layers if layer.input[1] in graph.weights)
    passing_types = _BETWEEN_TYPES | ACTIVATION_TYPES
    feeding = graph.upstream(inputs, lambda node: node.op_type in passing_types)
    results = {layer.output[0] for layer in graph.layers}

    def adds_a_bias(node: Node) -> bool:
        return len(graph.operands(node)) == 1 and graph.operands(node)[0] in results

    sums = (node for node in graph.nodes if node.op_type == "Add" and not adds_a_bias(node))
    apart = {node.output[0] for node in sums} - feeding
    normed = graph.downstream(apart, lambda node: not is_layer(node))
    return (normed | _softmax_shares(graph)) - feeding


def useful_range(graph: Graph, name: str) -> Range:
    """The values of a tensor that the activation after it tells apart."""
    if name in graph.outputs:
        return EVERYTHING
    readers = graph.readers(name)
    if len(readers) == 1 and readers[0].op_type == "Clip" and readers[0].input[0] == name:
        return _limits_of_clip(graph, readers[0])
    for gate in readers:
        product = graph.only_reader(gate.output[0])
        if gate.op_type in _GATED_RANGES and product and readers == [gate, product]:
            is_swish = product.op_type == "Mul" and _reaches_zero_by_minus_three(gate)
            return _GATED_RANGES[gate.op_type] if is_swish else EVERYTHING
    return _USEFUL_RANGES.get(frozenset(reader.op_type for reader in readers), EVERYTHING)


def _limits_of_clip(graph: Graph, clip: Node) -> Range:
    """They are attributes up to opset 10, and then inputs. A range must hold zero."""
    limits = [attribute(clip, "min", -math.inf), attribute(clip, "max", math.inf)]
    for side, name in enumerate(clip.input[1:]):
        if name in graph.weights:
            limits[side] = graph.constant(name).item()
    return Range(min(limits[0], 0.0), max(limits[1], 0.0))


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
