"""Which axis of an ONNX model's input holds the channels, as its own layers show."""

from collections import defaultdict, deque
from contextlib import suppress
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
    "Tanh Softmax Concat Split Slice Pad Resize Upsample Tile".split()
)
_UNMOVED = (0, 1, 2, 3)
_Axes = tuple[int, ...]  # for each axis of a tensor, its place among the input's


def input_layouts(model: Any) -> dict[str, str]:
    """Gives the layout of each input that leads to a layer which needs its channels first."""
    readers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    layouts = {}
    for value in model.graph.input:
        rank = len(value.type.tensor_type.shape.dim)
        if rank in (3, 4):
            channels = _channel_axis(value.name, _UNMOVED[-rank:], readers, model.graph)
            if channels in (1, 3):
                layouts[value.name] = "nchw" if channels == 1 else "nhwc"
    return layouts


def _channel_axis(name: str, axes: _Axes, readers: dict[str, list[Any]], graph: Any) -> int | None:
    """Finds the axis that the nearest channels-first layer takes for its channels."""
    waiting, seen = deque([(name, axes)]), {name}
    while waiting:
        name, axes = waiting.popleft()
        for node in readers.get(name, ()):
            if node.op_type in _CHANNELS_FIRST and node.input[0] == name:
                return axes[1] if len(axes) == 4 else None
            if moved := _axes_after(node, axes, graph):
                waiting += [(result, moved) for result in node.output if result not in seen]
                seen.update(node.output)
    return None


def _axes_after(node: Any, axes: _Axes, graph: Any) -> _Axes | None:
    """Follows the input's axes through a node, or gives None where that is not possible."""
    lists = {each.name: list(each.ints) for each in node.attribute}
    if node.op_type == "Transpose":
        order = lists.get("perm", range(len(axes))[::-1])
        return tuple(axes[at] for at in order) if sorted(order) == [*range(len(axes))] else None
    if node.op_type == "Unsqueeze" and len(axes) == 3:
        added = lists.get("axes") or _whole_numbers(node.input[-1], graph)
        return (0, *axes) if added == [0] else None
    return axes if node.op_type in _KEEPING else None


def _whole_numbers(name: str, graph: Any) -> list[int]:
    """Gives the numbers of a constant, or an empty list for any other tensor."""
    from onnx.numpy_helper import to_array

    made = [node for node in graph.node if node.op_type == "Constant" and name in node.output]
    tensors = [each.t for node in made for each in node.attribute if each.name == "value"]
    tensors += [tensor for tensor in graph.initializer if tensor.name == name]
    with suppress(Exception):  # a damaged model is reported where it is run
        return [int(number) for number in to_array(tensors[0]).ravel()]
    return []
