"""Which axis of an ONNX model's input holds the channels, as its own layers show."""

from collections import defaultdict, deque
from typing import Any

# ONNX defines these for N x C x H x W only.
_CHANNELS_FIRST = frozenset(
    "Conv ConvTranspose ConvInteger QLinearConv DeformConv BatchNormalization "
    "InstanceNormalization GroupNormalization LRN MaxPool AveragePool LpPool GlobalMaxPool "
    "GlobalAveragePool DepthToSpace SpaceToDepth GridSample RoiAlign".split()
)
# These leave every axis in its place.
_KEEPING = frozenset(
    "Identity Cast Dropout QuantizeLinear DequantizeLinear Add Sub Mul Div Pow Max Min Sum Mean "
    "Where Neg Abs Sqrt Exp Log Clip Relu LeakyRelu PRelu Elu Gelu Sigmoid HardSigmoid HardSwish "
    "Tanh Softmax Concat Split Slice Pad Resize Upsample Tile Transpose".split()
)
_LAYOUTS = {1: "nchw", 3: "nhwc"}  # by the axis that reaches a layer as its channels
_UNMOVED: tuple[int, ...] = (0, 1, 2, 3)


def input_layouts(model: Any) -> dict[str, str]:
    """For each input of four axes that leads to such a layer."""
    readers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    return {
        value.name: layout
        for value in model.graph.input
        if len(value.type.tensor_type.shape.dim) == 4
        if (layout := _layout_at_first_layer(value.name, readers))
    }


def _layout_at_first_layer(start: str, readers: dict[str, list[Any]]) -> str | None:
    waiting, seen = deque([(start, _UNMOVED)]), {start}
    while waiting:
        name, axes = waiting.popleft()
        for node in readers.get(name, ()):
            if node.op_type in _CHANNELS_FIRST and node.input[0] == name:
                return _LAYOUTS.get(axes[1])
            if node.op_type in _KEEPING and sorted(order := _order_of(node)) == list(_UNMOVED):
                moved = tuple(axes[at] for at in order)
                waiting += [(result, moved) for result in node.output if result not in seen]
                seen.update(node.output)
    return None


def _order_of(node: Any) -> tuple[int, ...]:
    """For each axis of its result, the axis of its input."""
    if node.op_type != "Transpose":
        return _UNMOVED
    stated = (tuple(each.ints) for each in node.attribute if each.name == "perm")
    return next(stated, _UNMOVED[::-1])
