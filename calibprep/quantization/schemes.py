"""The forms of INT8 that we make, one to a row."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from calibprep.models.graph import Graph
from calibprep.quantization import loading, placing
from calibprep.runtimes.onnx_runtime import SIMULATED

_PER_TENSOR_OPSET = 10  # the first with Q/DQ nodes
_PER_CHANNEL_OPSET = 13  # below it, a model with per-channel scales is written but does not load


class Scheme(NamedTuple):
    """
    plan: where the Q/DQ pairs go, given the tensors with a range and the nodes to keep in float.
    is_symmetric: int8 activations around zero, or else uint8 with a zero point.
    weights: stored as "integers" with int32 biases, as floats "behind a pair" of Q/DQ nodes, or
        as floats that are "rounded" already.
    settings: those of the session in which the result is judged.
    is_cache: only scales are handed over, so the model's own weights and tensors must stay.
    weight_bits: 8 or 7, or None for as many steps as no x86 processor saturates with.
    has_guards: a Clip stands before each float layer, or ONNX Runtime would quantize that layer
        by itself, and RKNN's build would fail.
    has_fixed_size: the tool takes no dynamic shape.
    script: the Python that runs the model in its tool.
    """

    plan: Callable[[Graph, Collection[str], Collection[str]], placing.QdqPlan]
    is_symmetric: bool
    weights: Literal["integers", "behind a pair", "rounded"]
    settings: Mapping[str, str] = SIMULATED
    least_opset: int = _PER_CHANNEL_OPSET
    is_cache: bool = False
    weight_bits: int | None = 8
    has_guards: bool = False
    has_fixed_size: bool = False
    script: Callable[[loading.Written], Iterable[str]] | None = None


# By the names that `quantize --for` takes.
SCHEMES = {
    "onnxruntime": Scheme(
        placing.for_onnxruntime, False, "integers", {}, weight_bits=None, has_guards=True
    ),
    "tensorrt": Scheme(placing.for_tensorrt, True, "behind a pair"),
    "rknn": Scheme(
        placing.for_rknn,
        False,
        "integers",
        has_guards=True,
        has_fixed_size=True,
        script=loading.rknn,
    ),
    "qnn": Scheme(
        placing.for_npu,
        False,
        "integers",
        has_guards=True,
        has_fixed_size=True,
        script=loading.qnn,
    ),
    "openvino": Scheme(
        placing.for_tensorrt, False, "integers", weight_bits=None, script=loading.openvino
    ),
}
CACHE = Scheme(placing.for_cache, True, "rounded", least_opset=_PER_TENSOR_OPSET, is_cache=True)
