"""Finds the layers at which the quantization error grows most, by the names of their tensors."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.signal import decibels
from calibprep.models.graph import LAYER_TYPES, Graph, Node, copy_of, onnx
from calibprep.runtimes.onnx_runtime import SIMULATED, UNSATURATED, Session
from calibprep.runtimes.runner import Feed

_MOST_NAMED = 5
_CLEAN_DB = 48.0  # what 8 bits can hold
_LEAST_DROP_DB = 2.0
_CLAMPING_TYPES = ("Clip", "Relu")
# Quantizers merge these into the layer before, which may then bear their tensor's name.
_MERGED_TYPES = ("Add", "BatchNormalization", "Mul", *_CLAMPING_TYPES)
# Where an operator that gives integers has their scale and zero point among its inputs.
_SCALE_PLACES = {"QGemm": 7, "QLinearConv": 6, "QLinearMatMul": 6, "QuantizeLinear": 1}
_MOST_VALUES = 1 << 17  # that are kept of one tensor
_LEAST_SLICING_OPSET = 10
_LEAST_IR_VERSION = 4  # below it, constants must be listed as inputs
_OURS = "calibprep/"


class Drop(NamedTuple):
    layer: str
    before_db: float  # the lowest SQNR of any layer that feeds it
    after_db: float


class _Tensor(NamedTuple):
    name: str
    scale_and_zero: Sequence[str] = ()  # if it holds integers
    domain: str = ""  # of the operator that made them, which may know more types than ONNX's


def worst_layers(
    graph: Graph, quantized: Any, feeds: Iterable[Feed], int8_layers: Collection[str] | None = None
) -> list[Drop]:
    """SQNR rises and falls from layer to layer, so only a fall to a new low counts.

    `quantized` is a Graph or a ModelProto, in Q/DQ or operator form, that takes the same feeds.
    """
    candidate = quantized if isinstance(quantized, Graph) else Graph(quantized)
    found = sqnr_by_layer(graph, candidate, feeds)
    lowest: dict[str, float] = {}
    drops = []
    for node in graph.nodes:
        before = after = min((lowest.get(n, _CLEAN_DB) for n in node.input), default=_CLEAN_DB)
        if (sqnr := found.get(node.name)) is not None:
            may_be_named = int8_layers is None or node.name in int8_layers
            if may_be_named and before - sqnr >= _LEAST_DROP_DB:
                drops.append(Drop(node.name, before, sqnr))
            after = min(before, sqnr)
        lowest |= dict.fromkeys(node.output, after)
    return sorted(drops, key=lambda drop: drop.after_db - drop.before_db)[:_MOST_NAMED]


def sqnr_by_layer(
    reference: Graph, candidate: Graph, feeds: Iterable[Feed]
) -> dict[str, float | None]:
    """Of the layers whose tensors both models have, if they take the same inputs."""
    pairs = {
        layer.name: pair
        for layer in reference.layers
        if (pair := _pair(layer, reference, candidate))
    }
    if not pairs or _input_forms(reference) != _input_forms(candidate):
        return {}
    is_thinned = min(map(_opset, (reference, candidate))) >= _LEAST_SLICING_OPSET
    sessions = [
        _tracing_session(graph, [pair[side] for pair in pairs.values()], is_thinned)
        for side, graph in enumerate([reference, candidate])
    ]
    energies = {name: np.zeros(2) for name in pairs}  # of signal and of noise
    for feed in feeds:
        results = (session(feed).values() for session in sessions)
        for sums, signal, noisy in zip(energies.values(), *results, strict=True):
            if signal.shape == noisy.shape:
                with np.errstate(all="ignore"):
                    parts = signal, np.subtract(signal, noisy, dtype=np.float32)
                    sums += [np.square(part, dtype=np.float64).sum() for part in parts]
    return {name: decibels(*sums) for name, sums in energies.items()}


def _input_forms(graph: Graph) -> dict[str, tuple[int, int]]:
    tensors = {name: value.type.tensor_type for name, value in graph.inputs.items()}
    return {name: (each.elem_type, len(each.shape.dim)) for name, each in tensors.items()}


def _opset(graph: Graph) -> int:
    versions = (each.version for each in graph.model.opset_import if each.domain in ("", "ai.onnx"))
    return max(versions, default=0)


def _pair(layer: Node, reference: Graph, candidate: Graph) -> tuple[_Tensor, _Tensor] | None:
    """The last tensor that both have, of the layer and of what may be merged into it."""
    nodes = [layer]
    while reader := reference.only_reader(nodes[-1].output[0]):
        if reader.op_type not in _MERGED_TYPES or len(reference.operands(reader)) > 1:
            break
        nodes.append(reader)
    merged = None
    while not (counterpart := _counterpart(nodes[-1].output[0], candidate)):
        merged = nodes.pop()
        if not nodes:
            return None
    node = merged if merged and merged.op_type in _CLAMPING_TYPES else nodes[-1]
    # A Relu may be left to the rounding after the layer, whose range starts at zero.
    maker = candidate.producers[counterpart.name]
    is_unclamped = node.op_type in _CLAMPING_TYPES and maker.op_type in LAYER_TYPES
    reader = candidate.only_reader(counterpart.name)
    if is_unclamped and reader and reader.op_type == "QuantizeLinear":
        counterpart = _integers(reader) or counterpart
    return _Tensor(node.output[0]), counterpart


def _counterpart(name: str, candidate: Graph) -> _Tensor | None:
    if maker := candidate.producers.get(name):
        return _integers(maker) or _Tensor(name)
    return _integers(candidate.producers.get(f"{name}_quantized"))  # ONNX Runtime's name


def _integers(node: Node | None) -> _Tensor | None:
    if node is None or (place := _SCALE_PLACES.get(node.op_type)) is None:
        return None
    terms = node.input[place : place + 2]
    return _Tensor(node.output[0], terms, node.domain) if terms else None


def _tracing_session(graph: Graph, tensors: list[_Tensor], is_thinned: bool) -> Session:
    """Its outputs are these tensors. Large ones are thinned as they are made, to bound memory."""
    model = copy_of(graph.model)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    del model.graph.node[:], model.graph.output[:]
    taps: dict[str, list[Node]] = {}
    for number, tensor in enumerate(tensors):
        nodes = _tap(tensor, f"{_OURS}{number}/", is_thinned)
        taps.setdefault(tensor.name, []).extend(nodes)
        model.graph.output.add().name = nodes[-1].output[0]
    for node in graph.nodes:
        model.graph.node.extend([node, *taps.get(node.output[0], [])])
    constants = {"all": -1, "start": 0, "end": 2**62, "one": 1, "six": 6, "most": _MOST_VALUES}
    for name, value in constants.items():
        constant = onnx().numpy_helper.from_array(np.array([value], np.int64), _OURS + name)
        model.graph.initializer.append(constant)
    has_integer_layers = any(
        node.op_type.startswith(("QLinear", "QGemm")) or node.op_type.endswith("Integer")
        for node in graph.nodes
    )
    return Session(model, UNSATURATED if has_integer_layers else SIMULATED, in_order=True)


def _tap(tensor: _Tensor, prefix: str, is_thinned: bool) -> list[Node]:
    """The nodes that give a tensor's values as floats, or every nth of them."""
    nodes: list[Node] = []

    def add(op_type: str, *inputs: str, domain: str = "") -> str:
        name = f"{prefix}{len(nodes)}"
        nodes.append(onnx().helper.make_node(op_type, inputs, [name], name, domain=domain))
        return name

    values = add("Reshape", tensor.name, _OURS + "all")
    if is_thinned:
        # A step of 6k + 1 seldom divides a side, and so meets every row and column.
        sixes = add("Mul", add("Div", add("Shape", values), _OURS + "most"), _OURS + "six")
        step = add("Add", sixes, _OURS + "one")
        values = add("Slice", values, _OURS + "start", _OURS + "end", _OURS + "start", step)
    if tensor.scale_and_zero:
        add("DequantizeLinear", values, *tensor.scale_and_zero, domain=tensor.domain)
    return nodes
