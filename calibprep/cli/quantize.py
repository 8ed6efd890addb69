"""`calibprep quantize` and `calibprep calibrate`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from calibprep.cli.compare import JudgingFlags, OutputFlags, findings_lines, run_and_show
from calibprep.cli.options import DataFlags, Text, argument, common, option
from calibprep.problems.wording import counted, percent, some
from calibprep.system.shell import shell_path

if TYPE_CHECKING:
    from calibprep.quantization.pipeline import Quantization
    from calibprep.quantization.quantizing import Quantized
    from calibprep.tensorrt.calibrating import Calibrated

_accuracy = partial(option, "Accuracy")
_Model = Annotated[str, argument("MODEL.onnx", "The float model.")]
_Data = Annotated[str, argument("DATA", "A calibration set, or any source of photos.")]
_METHODS = "How ranges are found: squared-error (default), minmax, percentile or entropy."
_TOOLS = "What will run it: onnxruntime (default), tensorrt, rknn, qnn or openvino."
_FLOAT_LAYERS = (
    "How many fragile layers the search leaves in float. Default auto. Others, such as the last "
    "layers and attention, stay in float besides."
)
_VERSION = "The board's version, such as 8.5.2. Required."
_BITS = "The default is safe on every x86 processor. 8 is for Arm, or x86 with VNNI."


@dataclass(frozen=True)
class QuantizeFlags:
    check: Annotated[
        list[str] | None,
        common("--check", "SOURCE", "Other photos to judge on, with or without labels."),
    ] = None
    float_layers: Annotated[str, _accuracy("--float-layers", "auto|N", _FLOAT_LAYERS)] = "auto"
    exclude: Annotated[
        list[str] | None,
        _accuracy("--exclude", "NODE", "Keep this node in float too, or all that match '/head/*'."),
    ] = None
    method: Annotated[str, _accuracy("--method", "NAME", _METHODS)] = "squared-error"

    @property
    def keywords(self) -> dict[str, Any]:
        check = self.check[0] if self.check and len(self.check) == 1 else self.check
        return vars(self) | {"check": check, "exclude": self.exclude or ()}


def quantize(
    *,
    model: _Model,
    path: _Data,
    written: Annotated[str, common("-o --output", "INT8.onnx", "The model to write.")],
    target: Annotated[str, common("--for", "TOOL", _TOOLS)] = "onnxruntime",
    options: QuantizeFlags,
    weight_bits: Annotated[int | None, _accuracy("--weight-bits", "8|7", _BITS)] = None,
    judging: JudgingFlags,
    samples: DataFlags,
    output: OutputFlags,
) -> int:
    """Make an INT8 ONNX model, and say whether it has kept its accuracy.

    Given photos, it calibrates on some and checks on others.

    \b
     calibprep quantize net.onnx photos/ -o int8.onnx --preset yolov8
     calibprep quantize net.onnx calib/ -o int8.onnx --for tensorrt --check coco/
    """
    import calibprep as cp
    from calibprep.cli.recipe_options import compare_command

    def lines(result: "Quantized") -> Iterator[str]:
        yield f"Wrote {written}"
        yield from _layer_lines(result, options.float_layers)
        yield from _quantize_lines(result)
        if result.trtexec:
            return
        check, held_out = options.check or [], not result.checked_on_the_set
        command = compare_command([model, written], path, check, samples, vars(judging), held_out)
        if result.script:
            file = f"run_in_{target}.py"  # the tool's own name would hide its package
            yield f"To load it in that tool, save these lines as {file}:"
            yield from (f"  {line}" for line in result.script)
            yield "To see what it loses there, run this in that tool's environment:"
            start = f"compare {shell_path(model)} "
            command = command.replace(start + shell_path(written), f"{start}{file}:run", 1)
        else:
            yield "For a page with the photos on which they differ most, run:"
        yield f"  {command}"

    job = partial(cp.quantize, model, path, written, **options.keywords)
    job = partial(job, target=target, weight_bits=weight_bits)
    return run_and_show(job, samples, judging, output, lines)


def calibrate(
    *,
    model: _Model,
    path: _Data,
    written: Annotated[str, common("-o --output", "MODEL.cache", "The cache to write.")],
    tensorrt: Annotated[Text, common("--tensorrt", "VERSION", _VERSION)] = None,
    options: QuantizeFlags,
    judging: JudgingFlags,
    samples: DataFlags,
    output: OutputFlags,
) -> int:
    """Write a TensorRT calibration cache, with no TensorRT and no GPU.

    It is for `trtexec --calib` and DeepStream, up to TensorRT 10. Give the very ONNX file that
    will go to the board, where `dpkg -l | grep libnvinfer` shows the version.

    \b
     calibprep calibrate net.onnx photos/ -o net.cache --preset yolov8 --tensorrt 8.5.2
    """
    import calibprep as cp
    from calibprep.models.model import load_model

    loaded = load_model(model)

    def lines(result: "Calibrated") -> Iterator[str]:
        yield f"Wrote {written}, with {counted(len(result.scales), 'scale')}"
        yield from _layer_lines(result, options.float_layers)
        yield from _calibrate_lines(result, loaded.files[1:])

    job = partial(cp.calibrate, loaded, path, written, tensorrt=tensorrt, **options.keywords)
    return run_and_show(job, samples, judging, output, lines)


def _quantize_lines(result: "Quantized") -> Iterator[str]:
    from calibprep.targets.tensorrt import WORKSPACE_ADVICE

    if result.int8_ms is None or result.float_ms is None:
        yield from _verdict_lines(result, "A simulation of it")
        for versions, command in result.trtexec.items():
            yield f"To build the engine with TensorRT {versions}, run this in the model's folder:"
            yield f"  {command}"
        if result.trtexec:
            yield f"{WORKSPACE_ADVICE} TensorRT 11 runs the float layers in FP32."
        return
    yield f"  {result.int8_bytes / 1e6:.2f} MB, against {result.float_bytes / 1e6:.2f} MB in float"
    yield (
        f"  {result.int8_ms:.3g} ms, against {result.float_ms:.3g} ms in float, "
        "on one thread of this machine"
    )
    if result.int8_ms > result.float_ms:
        yield "  INT8 is slower than float here. Time both on the device before you choose."
    yield from _verdict_lines(result, "It")


def _calibrate_lines(result: "Calibrated", weight_files: list[Path]) -> Iterator[str]:
    yield from _verdict_lines(result, "A simulation of these scales")
    if weights := [str(path) for path in weight_files]:
        yield f"The model's weights are in {some(weights)}, which must go wherever it goes."
    yield "Copy the model and the cache into one folder on the board, and run this in it:"
    yield f"  {result.trtexec}"
    yield "Check the --calib path. If it is mistyped, trtexec calibrates on noise and says nothing."
    yield "For DeepStream, put the files beside the nvinfer config, and these under [property]:"
    yield from (f"  {line}" for line in result.nvinfer)


def _layer_lines(result: "Quantization", asked: str) -> Iterator[str]:
    layers, samples = counted(result.layers, "layer"), counted(result.calibration_samples, "sample")
    yield f"  {layers} in INT8, with ranges by {result.method} on {samples}"
    if result.float_layers:
        share = f"{percent(result.float_share)} of the multiply-adds"
        yield f"  {len(result.float_layers):,} in float, with {share}: {some(result.float_layers)}"
    if asked.isdecimal() and len(result.float_layers) > int(asked):
        yield (
            f"  --float-layers counts only the {asked} that the search chose. The others stay in "
            "float for their kind or their place, or by --exclude."
        )


def _verdict_lines(result: "Quantization", subject: str) -> Iterator[str]:
    samples = counted(result.samples, "sample")
    if result.checked_on_the_set:
        yield f"{subject} was checked on {samples} that also calibrated it."
        yield "For a fairer check, give other photos with --check."
    else:
        yield f"{subject} was checked on {samples} of other photos."
    yield from findings_lines(result)
