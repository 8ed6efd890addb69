"""The forms of INT8 that we make, one to a row, and the Python that loads each in its tool."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from calibprep.models.graph import Graph
from calibprep.quantization import placing
from calibprep.recipes.recipe import Recipe
from calibprep.runtimes.onnx_runtime import SIMULATED
from calibprep.targets.handover import in_pixel_units

_FAULTY_RKNN_RULES = [
    "fuse_concat_conv",  # which splits an INT8 convolution into two in FP16
    # These raise errors even in float: on MobileNetV1, on FastestDet, and on newer YOLO11s.
    "fuse_pad_into_conv",
    "fuse_pad_into_avgpool",
    "seperate_conv_rs_split",
    "fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa",
]

_PER_TENSOR_OPSET = 10  # the first with Q/DQ nodes
_PER_CHANNEL_OPSET = 13  # below it, a model with per-channel scales is written but does not load


# For each tool, the Python that loads our model in it and gives `compare` a function, `run`.


class Written(NamedTuple):
    """A model that `quantize` has made."""

    path: Path
    graph: Graph
    recipe: Recipe | None
    image_input: str | None  # the input that the recipe feeds


def rknn(model: Written) -> Iterator[str]:
    inputs = list(model.graph.inputs)
    yield "from rknn.api import RKNN"
    yield "rknn = RKNN()"
    yield from _rknn_config(model)
    yield f"rknn.load_onnx({str(model.path)!r})"
    yield "rknn.build(do_quantization=False)  # which keeps the model's own scales"
    yield f"rknn.export_rknn({str(model.path.with_suffix('.rknn'))!r})"
    yield "rknn.init_runtime()  # with no target, this is the simulator"
    yield "def run(inputs):  # these are normalised already, so they pass by the mean and std"
    yield f"    arrays = [inputs[name] for name in {inputs!r}]"
    yield (
        f"    outputs = rknn.inference(arrays, data_format={['nchw'] * len(inputs)!r}, "
        f"inputs_pass_through={[1] * len(inputs)!r})"
    )
    yield f"    return dict(zip({model.graph.outputs!r}, outputs))"


def _rknn_config(model: Written) -> Iterator[str]:
    """RKNN can normalise pixels, but takes an input's second axis for their channels."""
    recipe, settings = model.recipe, "target_platform='rk3588', disable_rules=faulty"
    yield "# In RKNN 2.5, the first of these rules moves layers to FP16, and the others can fail."
    yield f"faulty = {_FAULTY_RKNN_RULES!r}"
    if recipe and recipe.scale and recipe.layout == "nchw":
        mean, std, _ = in_pixel_units(recipe)
        for name, values in (("std_values", std), ("mean_values", mean)):
            in_pixels = list(map(float, values))
            by_input = [in_pixels if n == model.image_input else [] for n in model.graph.inputs]
            settings = f"{name}={by_input}, {settings}"
        yield f"# Name your chip. On it, feed {recipe.channels.upper()} pixels from 0 to 255."
    else:
        yield "# Name your chip. On it, feed the values that the float model takes."
    yield f"rknn.config({settings})"


def qnn(model: Written) -> Iterator[str]:
    yield "import onnxruntime as ort, onnxruntime_qnn as qnn"
    yield "ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())"
    yield "devices = [each for each in ort.get_ep_devices() if each.ep_name == qnn.EP_NAME]"
    yield "# Name your chip: these numbers are the Snapdragon 8 Gen 3's. On x86 it is simulated."
    yield "settings = {'soc_model': '57', 'htp_arch': '75', 'enable_htp_fp16_precision': '1'}"
    yield "settings['backend_path'] = qnn.get_qnn_htp_path()"
    yield "options = ort.SessionOptions()"
    yield "options.add_provider_for_devices(devices, settings)"
    yield f"session = ort.InferenceSession({str(model.path)!r}, options)"
    yield "def run(inputs):  # the values that the float model takes"
    yield f"    return dict(zip({model.graph.outputs!r}, session.run(None, inputs)))"


def openvino(model: Written) -> Iterator[str]:
    yield "import openvino"
    yield "# Without this setting, some processors run the float layers in 16 bits."
    yield "settings = {'INFERENCE_PRECISION_HINT': 'f32'}"
    yield f"compiled = openvino.Core().compile_model({str(model.path)!r}, 'CPU', settings)"
    yield "def run(inputs):  # the values that the float model takes"
    yield f"    return dict(zip({model.graph.outputs!r}, compiled(inputs).to_tuple()))"


# The forms of INT8 that we make, one to a row.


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
    script: Callable[[Written], Iterable[str]] | None = None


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
        script=rknn,
    ),
    "qnn": Scheme(
        placing.for_npu,
        False,
        "integers",
        has_guards=True,
        has_fixed_size=True,
        script=qnn,
    ),
    "openvino": Scheme(placing.for_tensorrt, False, "integers", weight_bits=None, script=openvino),
}
CACHE = Scheme(placing.for_cache, True, "rounded", least_opset=_PER_TENSOR_OPSET, is_cache=True)
