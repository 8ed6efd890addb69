"""Every name that `--for` takes, and one row for each tool that reads a set."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from calibprep.problems import UsageError, one_of
from calibprep.targets import commands, handover
from calibprep.targets.handover import Handover


class SeveralInputs(NamedTuple):
    """How a tool takes a model's several inputs. Each has files of its own."""

    stem: str = "{0:06d}_{1}"  # from the file's number and the input's
    separator: str | None = None  # between one sample's files, if they share a line of the list
    names_inputs: bool = False  # as in name:=path
    other_format: str | None = None  # for the inputs that are not pixels
    archive: str | None = None


class Target(NamedTuple):
    about: str
    format: str
    instructions: Callable[[Handover], Iterable[str]] | None = None
    result: commands.ToolResult = commands.SAVED_OUTPUTS
    # Who turns pixels into values. "tool" gets pixels, so that nothing is normalised twice.
    normalises: Literal["data", "tool"] = "data"
    layout: str | None = None  # None: the model's own
    dtype: str | None = None
    size: tuple[int, int] | None = None
    stem: str = "{:06d}"
    per_file: Literal["batch", "image", "all"] = "batch"
    feeds_whole_files: bool = False  # so that a file must hold one batch of the model's
    reads_whole_folder: bool = False  # every file there, so the data needs a folder of its own
    lines: Literal["names", "stems", "absolute"] | None = None  # None: it reads no list
    splits_at_spaces: bool = False
    longest_line: int | None = None
    advised: int = 0  # images
    values: Literal["any", "uff-ssd", "nvinfer"] = "any"  # what the tool can apply
    also_reads: tuple[str, ...] = ()
    archive: str | None = None  # the zip file that the data files are packed into
    since: int = 1  # the first format version whose readers know this target
    several: SeveralInputs | None = None  # None: it takes only one input
    # How it is told to cut a head off. None: it leaves a head in float, or quantizes nothing.
    cut: Callable[[handover.Cut], str] | None = None


_QUALCOMM = Target(
    "",
    "raw",
    result=commands.ToolResult("output", "give the same list to qnn-net-run, and"),
    dtype="float32",
    per_file="image",
    lines="absolute",
    splits_at_spaces=True,
    advised=50,
    several=SeveralInputs(separator=" ", names_inputs=True),
)

TARGETS = {
    "tensorrt": Target(
        "TensorRT, through calibrate or quantize",
        "npy",
        commands.tensorrt,
        commands.ToolResult("int8.onnx", "with that file or with an engine's saved outputs,"),
        also_reads=("npz",),
        several=SeveralInputs(),
        dtype="float32",
        since=2,
    ),
    "tensorrt-ppm": Target(
        "TensorRT's sampleUffSSD",
        "ppm",
        commands.tensorrt_ppm,
        normalises="tool",
        size=(300, 300),
        lines="stems",
        advised=100,
        values="uff-ssd",
        result=commands.SAVED_OUTPUTS._replace(values="--scale 2/255 --mean 1"),
    ),
    "modelopt": Target(
        "NVIDIA ModelOpt",
        "npy",
        commands.modelopt,
        commands.ToolResult("int8.onnx"),
        also_reads=("npz",),
        several=SeveralInputs("calibration_{1}", archive="calibration.npz"),
        stem="calibration",
        per_file="all",
    ),
    "onnx2tf": Target(
        "onnx2tf",
        "npy",
        commands.onnx2tf,
        commands.ToolResult("saved_model/{stem}_full_integer_quant.tflite"),
        several=SeveralInputs("calibration_{1}"),
        layout="nhwc",
        dtype="float32",
        stem="calibration",
        per_file="all",
        cut=handover.onnx2tf,
    ),
    "hailo": Target(
        "Hailo Dataflow Compiler",
        "npy",
        commands.hailo,
        commands.run_by("Hailo's emulator"),
        also_reads=("npz",),
        normalises="tool",
        layout="nhwc",
        stem="calibration",
        per_file="all",
        advised=1024,
        cut=handover.hailo,
    ),
    "rknn": Target(
        "Rockchip rknn-toolkit2",
        "png",
        commands.rknn,
        commands.run_by("RKNN's simulator"),
        normalises="tool",
        lines="names",
        splits_at_spaces=True,
        advised=20,
        also_reads=("npy", "jpg", "bmp"),
        several=SeveralInputs(separator=" ", other_format="npy"),
        cut=handover.rknn,
    ),
    "qnn": _QUALCOMM._replace(
        about="Qualcomm's QNN or SNPE converter",
        instructions=commands.qnn,
        cut=handover.qnn,
        layout="nhwc",
    ),
    "qairt": _QUALCOMM._replace(
        about="Qualcomm's qairt-converter",
        instructions=commands.qairt,
        cut=handover.qairt,
    ),
    "ncnn": Target(
        "ncnn2table",
        "png",
        commands.ncnn,
        commands.run_by("ncnn"),
        normalises="tool",
        lines="absolute",
        splits_at_spaces=True,
        longest_line=255,
        advised=5000,
        also_reads=("ppm", "jpg", "bmp"),
    ),
    "deepstream-yolo": Target(
        "DeepStream-Yolo's calibrator",
        "png",
        commands.deepstream_yolo,
        normalises="tool",
        lines="absolute",
        advised=500,
        values="nvinfer",
        also_reads=("ppm", "jpg", "bmp"),
    ),
    "tensorrt-batch": Target(
        "BatchStream in TensorRT's C++ samples",
        "batch",
        commands.tensorrt_batch,
        dtype="float32",
        stem="batch_calibration{}",
    ),
    "trtexec": Target(
        "trtexec",
        "raw",
        commands.trtexec,
        several=SeveralInputs(),
        feeds_whole_files=True,
    ),
    "onnx-test-data": Target(
        "an NVIDIA ONNX sample",
        "pb",
        commands.onnx_test_data,
        stem="test_data_set_{}/input_0",
        several=SeveralInputs("test_data_set_{0}/input_{1}"),
        feeds_whole_files=True,
    ),
    "pulsar2": Target(
        "Axera's Pulsar2",
        "png",
        commands.pulsar2,
        normalises="tool",
        per_file="image",
        archive="calibration.zip",
        cut=handover.with_onnx,
        since=2,
    ),
    "tpu-mlir": Target(
        "Sophgo's tpu-mlir",
        "png",
        commands.tpu_mlir,
        normalises="tool",
        advised=100,
        cut=handover.tpu_mlir,
        since=2,
    ),
    "mnn": Target(
        "MNN's quantizer",
        "png",
        commands.mnn,
        commands.run_by("MNN"),
        normalises="tool",
        stem="images/{:06d}",
        reads_whole_folder=True,
        per_file="image",
        advised=100,
        cut=handover.with_onnx,
        since=2,
    ),
    "d-robotics": Target(
        "D-Robotics' hb_mapper",
        "raw",
        commands.d_robotics,
        normalises="tool",
        dtype="float32",
        stem="images/{:06d}",
        reads_whole_folder=True,
        per_file="image",
        advised=20,
        cut=handover.with_onnx,
        since=2,
    ),
}

# A set built for no tool in particular.
PLAIN = {
    "ppm": Target("", "ppm", normalises="tool", lines="stems"),
    "npy": Target("", "npy", several=SeveralInputs()),
    "png": Target("", "png", normalises="tool"),
    "raw": Target("", "raw", several=SeveralInputs()),
}


# The tools that take their scales from a model of ours. Each has a form in `quantization.schemes`.
TAKE_MODELS = ("onnxruntime", "tensorrt", "rknn", "qnn", "openvino")


def target_named(name: str) -> Target:
    if name in TAKE_MODELS and name not in TARGETS:
        hint = f"Make its INT8 model with `calibprep quantize --for {name}`, or leave --for out."
        raise UsageError(f"{name} needs no set of its own kind", hint)
    return TARGETS[one_of("the target", name, TARGETS)]


def tool_that_takes_models(name: str) -> str:
    if name in TARGETS and name not in TAKE_MODELS:
        hint = (
            f"Build a set for its own quantizer with `calibprep build --for {name} --model MODEL`. "
            f"`quantize` is for {', '.join(TAKE_MODELS)}."
        )
        raise UsageError(f"calibprep makes no INT8 model for {name}", hint)
    return one_of("--for", name, TAKE_MODELS)
