"""A model's inputs and outputs, and which axis of an input holds the channels."""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

from calibprep.problems.wording import dimensions
from calibprep.recipes.values import DTYPES
from calibprep.system.arrays import Shape

Sides = tuple[int | None, ...]  # a free side is None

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


class TensorSpec(NamedTuple):
    name: str
    shape: Sides  # four free sides, if the model does not state its rank
    dtype: str  # as we give and get it: float32 for integers that have a scale
    has_rank: bool = True
    layout: str | None = None  # "nchw" or "nhwc", where the layers that read it show that
    quantization: tuple[float, int] | None = None  # the scale and the zero point
    stored_dtype: str = ""  # of integers that have a scale

    def __str__(self) -> str:
        sides = dimensions("?" if side is None else side for side in self.shape)
        return f"input {self.name!r} is {sides or 'one'} {self.dtype}"

    @property
    def is_bare_image(self) -> bool:
        """Whether it takes an image without a batch axis, as Faster R-CNN's 3xHxW does."""
        return len(self.shape) == 3 and (self.layout is not None or self.shape[0] == 3)

    @property
    def takes_photos(self) -> bool:
        """Whether a recipe can feed it. This is the one rule for what an image input is."""
        has_image_axes = len(self.shape) == 4 or self.is_bare_image
        if not has_image_axes or self.dtype not in DTYPES:
            return False
        return bool({self.shape[-3], self.shape[-1]} & {1, 3, None})

    @property
    def batch_size(self) -> int | None:
        return self.shape[0] if self.shape and not self.is_bare_image else None

    @property
    def sample_rank(self) -> int:
        """How many axes one sample has, unless the data shows that there is no batch axis."""
        return 3 if self.is_bare_image else max(0, len(self.shape) - 1)

    def accepts(self, sample: Shape) -> bool:
        """Whether a sample of this shape fits, in a batch or as it is."""
        return self.batches(sample) or _fits(self.shape, sample)

    def batches(self, sample: Shape) -> bool:
        """Whether a sample of this shape fits behind a batch axis."""
        return not self.has_rank or (bool(self.shape) and _fits(self.shape[1:], sample))


def _fits(sides: Sides, shape: Shape) -> bool:
    if len(sides) != len(shape):
        return False
    return all(side in (None, given) for side, given in zip(sides, shape, strict=True))


# Which axis of an ONNX model's input holds the channels, as its own layers show.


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
