"""An ONNX model's graph: what leads to what, and which operators only a plugin computes."""

import os
from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from calibprep.formats.tensor_files import ONNX_DTYPES
from calibprep.models.tensors import Sides, TensorSpec
from calibprep.problems import StrPath, UsageError
from calibprep.problems.wording import some
from calibprep.system.arrays import Array
from calibprep.system.libraries import require

Node = Any  # an onnx.NodeProto

LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# These move values about, and change none.
MOVING_TYPES = frozenset(
    "DepthToSpace Flatten Identity MaxPool Reshape Resize Slice Split Squeeze Transpose "
    "Unsqueeze".split()
)
MOST_BYTES = 2_000_000_000  # protobuf holds no more in one message
_QUANTIZED_TYPES = frozenset(
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul ConvInteger "
    "MatMulInteger".split()
)

_RUNTIME_DOMAINS = ("ai.onnx.", "com.microsoft", "com.ms.")
# ONNX Runtime runs these in ONNX's own domain, although ONNX does not define them.
_RUNTIME_TYPES = frozenset(
    "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh "
    "SimplifiedLayerNormalization".split()
)


def onnx() -> Any:
    return require("onnx", "onnx", "reading a model")


class Graph:
    """An index of a model's main graph. It is out of date once the model is changed."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.nodes: list[Node] = list(model.graph.node)
        self.inputs = fed_inputs(model)
        self.outputs: list[str] = [output.name for output in model.graph.output]
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self._readers: dict[str, list[Node]] = {}
        # The tensors that depend on an input, in the order in which they are made.
        self.varying = dict.fromkeys(self.inputs)
        for node in self.nodes:
            read = dict.fromkeys(names_read(node))
            for name in read:
                self._readers.setdefault(name, []).append(node)
            if any(name in self.varying for name in read) or "Random" in node.op_type:
                self.varying |= dict.fromkeys(filter(None, node.output))
        self.layers = [n for n in self.nodes if is_layer(n) and n.output[0] in self.varying]

    @property
    def inner_nodes(self) -> list[Node]:
        """The nodes in the branches of an If or the body of a Loop, at any depth."""
        return [inner for node in self.nodes for inner in _nodes_inside(node)]

    @property
    def is_quantized(self) -> bool:
        return any(node.op_type in _QUANTIZED_TYPES for node in self.nodes)

    @property
    def image_inputs(self) -> list[str]:
        """The names of the inputs that a recipe can feed."""
        return [name for name, value in self.inputs.items() if spec_of(value).takes_photos]

    def input_form(self, name: str) -> tuple[Sides | None, str]:
        """Gives an input's sides, or None if its rank is not stated, and its dtype."""
        spec = spec_of(self.inputs[name])
        return spec.shape if spec.has_rank else None, spec.dtype

    def readers(self, name: str) -> list[Node]:
        return self._readers.get(name, [])

    def only_reader(self, name: str) -> Node | None:
        """Gives a tensor's one reader, or None if it has several or is an output."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def operands(self, node: Node) -> list[str]:
        """The varying tensors that a node computes with. Biases, shapes and axes are not."""
        if node.op_type in MOVING_TYPES:
            names = node.input[:1]
        else:
            names = node.input[:2] if is_layer(node) else node.input
        return [name for name in names if name in self.varying]

    def constant(self, name: str) -> Array:
        array: Array = onnx().numpy_helper.to_array(self.weights[name])
        return array

    def downstream(self, names: Iterable[str], through: Callable[[Node], bool]) -> set[str]:
        """These tensors, and all that is made of them by the nodes that `through` accepts."""
        reached = set(names)
        for node in self.nodes:
            if through(node) and not reached.isdisjoint(names_read(node)):
                reached.update(filter(None, node.output))
        return reached

    def upstream(self, names: Iterable[str], through: Callable[[Node], bool]) -> set[str]:
        """These tensors, and all that they are made of by the nodes that `through` accepts."""
        reached = set(names)
        for node in reversed(self.nodes):
            if through(node) and not reached.isdisjoint(node.output):
                reached.update(names_read(node))
        return reached

    def head_tensors(self) -> set[str]:
        """The tensors that reach an output without passing a layer, such as a head's scores."""
        ends = [*self.outputs, *self.after_the_layers()]
        return self.upstream(ends, lambda node: not is_layer(node))

    def after_the_layers(self) -> set[str]:
        """The tensors from which no way leads to a layer."""
        operands = [name for layer in self.layers for name in self.operands(layer)]
        return self.varying.keys() - self.upstream(operands, lambda node: True)


def is_layer(node: Node) -> bool:
    return node.op_type in LAYER_TYPES and node.domain in ("", "ai.onnx")


def names_read(node: Node) -> Iterator[str]:
    """A node's inputs, and what the branches of an If or the body of a Loop read."""
    yield from filter(None, node.input)
    for branch in _branches(node):
        yield from (output.name for output in branch.output)
        for inner in branch.node:
            yield from names_read(inner)


def _nodes_inside(node: Node) -> Iterator[Node]:
    for branch in _branches(node):
        for inner in branch.node:
            yield inner
            yield from _nodes_inside(inner)


def _branches(node: Node) -> list[Any]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def attribute(node: Node, name: str, default: Any) -> Any:
    values = (onnx().helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def copy_of(model: Any) -> Any:
    copy = onnx().ModelProto()
    copy.CopyFrom(model)
    return copy


def fed_inputs(model: Any) -> dict[str, Any]:
    """Gives the inputs that need data. Old exporters list the weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {value.name: value for value in model.graph.input if value.name not in weights}


def spec_of(value: Any) -> TensorSpec:
    """Describes one of a graph's inputs or outputs."""
    tensor = value.type.tensor_type
    dtype = ONNX_DTYPES.get(tensor.elem_type) or onnx().TensorProto.DataType.Name(tensor.elem_type)
    if not tensor.HasField("shape"):
        return TensorSpec(value.name, (None,) * 4, dtype.lower(), has_rank=False)
    shape = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
    return TensorSpec(value.name, shape, dtype.lower())


def name_nodes(model: Any) -> None:
    """Gives each node a name of its own, as ONNX lets names be missing or repeated."""
    taken = {node.name for node in model.graph.node}
    seen = {""}
    for number, node in enumerate(model.graph.node):
        if node.name in seen:
            while node.name in taken:
                node.name = f"{node.name or node.op_type}_{number}"
            taken.add(node.name)
        seen.add(node.name)


def ordered_graph(model: Any, path: StrPath) -> Graph:
    """Gives the graph with a name for every node, and each node after those that feed it."""
    name_nodes(model)
    nodes = model.graph.node
    makers = {name: node.name for node in nodes for name in node.output}
    feeding = {node.name: [makers[n] for n in names_read(node) if n in makers] for node in nodes}
    places = {name: place for place, name in enumerate(feeding)}
    # Converters to float16 put their Cast nodes last, which ONNX forbids and runtimes forgive.
    if any(places[maker] > places[name] for name in feeding for maker in feeding[name]):
        try:
            places = {n: place for place, n in enumerate(TopologicalSorter(feeding).static_order())}
        except CycleError as cause:
            raise UsageError("has nodes that feed each other", "Export it again.", path) from cause
        nodes.sort(key=lambda node: places[node.name])
    return Graph(model)


# Operators that only a TensorRT plugin computes, so that the model runs nowhere else.


def refuse_plugins(graph: Graph, model: StrPath) -> None:
    plugins = [node for node in graph.nodes if _is_plugin(graph, node)]
    if not plugins:
        return
    kinds = dict.fromkeys(node.op_type for node in plugins)
    message = (
        f"needs a TensorRT plugin or another custom operator for {some(kinds)}, "
        "so ONNX Runtime cannot run it to find its ranges"
    )
    raise UsageError(message, _how_to_cut(graph, plugins, os.fspath(model)), model)


def _is_plugin(graph: Graph, node: Node) -> bool:
    functions = {(function.domain, function.name) for function in graph.model.functions}
    if (node.domain, node.op_type) in functions or node.domain.startswith(_RUNTIME_DOMAINS):
        return False
    if node.domain not in ("", "ai.onnx") or node.op_type.endswith("_TRT"):
        return True
    # TensorRT's parser looks for a plugin of any name that it does not know.
    opsets = [each.version for each in graph.model.opset_import if each.domain in ("", "ai.onnx")]
    is_opset_known = max(opsets, default=0) <= onnx().defs.onnx_opset_version()
    is_defined = onnx().defs.has(node.op_type) or node.op_type in _RUNTIME_TYPES
    return is_opset_known and not is_defined


def _how_to_cut(graph: Graph, plugins: list[Node], model: str) -> str:
    beyond = graph.downstream((name for node in plugins for name in node.output), lambda _: True)
    cut_off = [node for node in graph.nodes if not beyond.isdisjoint(node.output)]
    if any(layer.output[0] in beyond for layer in graph.layers):
        return (
            "Layers follow it, so the operator cannot be cut off. Export the model with ONNX's own "
            "operators, or calibrate on the board with `calibprep.feeders.tensorrt_calibrator`."
        )
    needed = dict.fromkeys([*(n for node in cut_off for n in names_read(node)), *graph.outputs])
    ends = [n for n in needed if n in graph.varying and n not in beyond and n not in graph.inputs]
    reaching = graph.upstream(ends, lambda _: True)
    inputs = [name for name in graph.inputs if name in reaching]
    return (
        "Cut that operator off, and give cut.onnx instead. Its cache serves the whole model too. "
        f"In Python: import onnx; model = onnx.shape_inference.infer_shapes(onnx.load({model!r})); "
        f"onnx.save(onnx.utils.Extractor(model).extract_model({inputs}, {ends}), 'cut.onnx')"
    )
