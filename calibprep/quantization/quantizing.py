"""`quantize`: from a float ONNX model and samples to a model with Q/DQ nodes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibprep.evaluation.data import photo_record
from calibprep.evaluation.interpretation import Judging
from calibprep.models.graph import Graph, onnx
from calibprep.models.model import load_model
from calibprep.problems import Problem, StrPath, UsageError, checked_path, warning
from calibprep.quantization import pipeline
from calibprep.quantization.pipeline import Quantization, QuantizeOptions
from calibprep.quantization.schemes import SCHEMES, Scheme, Written
from calibprep.runtimes import onnx_runtime
from calibprep.system.files import write_whole
from calibprep.system.workers import Progress
from calibprep.targets import tensorrt
from calibprep.targets.table import tool_that_takes_models


@dataclass(frozen=True)
class Quantized(Quantization):
    """The result of `quantize`: all that `Quantization` lists, and the following.

    float_ms, int8_ms: one inference on one thread of this machine. None for another tool.
    float_bytes, int8_bytes: the sizes of the files.
    trtexec: the command that builds the engine, for each range of TensorRT's versions.
    script: for RKNN, QNN and OpenVINO, lines of Python that load the model in that tool. They
        define `run`, which `compare` takes.
    """

    float_ms: float | None
    int8_ms: float | None
    float_bytes: int
    int8_bytes: int
    trtexec: dict[str, str]
    script: list[str]


def quantize(
    model: StrPath,
    data: Any,
    output: StrPath,
    *,
    target: str = "onnxruntime",
    method: str = "squared-error",
    float_layers: int | str = "auto",
    exclude: str | Iterable[str] = (),
    weight_bits: int | None = None,
    check: Any = None,
    labels: Any = None,
    recipe: Any = None,
    transform: Any = None,
    task: str | None = None,
    decode: Any = None,
    classes: Any = None,
    metric: Any = None,
    max_loss: float | None = None,
    strict: bool = False,
    progress: Progress | None = None,
    **choice: Any,
) -> Quantized:
    """Write an INT8 model with Q/DQ nodes, and say whether it has kept its accuracy.

    Args:
        model: The float ONNX file, which is not changed.
        data: A calibration set, which is validated first: an error in it is a DataError. Or any
            source of photos, of which some calibrate and others check.
        output: The ONNX file to write.
        target: What will run it: "onnxruntime", "tensorrt", "rknn", "qnn" or "openvino".
        method: How ranges are found: "squared-error", "minmax", "percentile" or "entropy".
        float_layers: How many fragile layers stay in float, or "auto" to measure that.
        exclude: Names of further nodes that stay in float, or patterns such as "/head/*".
        weight_bits: 8 or 7. By default, weights get as many steps as cannot saturate on any x86.
        check: Other photos, or a set of them, on which INT8 is compared with float. If they have
            labels, the result has the points lost.
        recipe: The preprocessing of photos, or of a set of plain pixels or from elsewhere.
        transform: Your own preprocessing of photos. `check` needs the one that made the set.
        labels: For a set that is checked, the labelled source that it was built from.
        choice: Which photos are taken from a source, such as `count` and `split`, as for `build`.
        task, decode, classes, metric, max_loss, strict: The judging, as for `compare`.
        progress: Called with the samples done and the samples in all, for each long step.

    Returns:
        The figures. The model is written whatever the verdict, so look at that.

    Example:
        >>> result = cp.quantize("model.onnx", "photos/", "int8.onnx", recipe=recipe)
        >>> result.verdict, result.int8_ms / result.float_ms
        ('sound', 0.55)
    """
    model, output = load_model(model), checked_path("the output", output)
    scheme = _scheme(target, weight_bits)
    judging = Judging(
        task=task, decode=decode, classes=classes, metric=metric, max_loss=max_loss, strict=strict
    )
    choice.update(check=check, labels=labels, recipe=recipe, transform=transform, progress=progress)
    options = QuantizeOptions(method, float_layers, exclude, judging, choice)
    outcome = pipeline.run(model, data, output, scheme, options)
    trial, quantized, figures = outcome.trial, outcome.quantized, outcome.result
    float_ms, int8_ms, commands, script = None, None, {}, []
    if scheme.script:
        recipe, image_input = outcome.calibration.recipe, outcome.calibration.image_input
        script = list(scheme.script(Written(output, Graph(quantized), recipe, image_input)))
    elif target == "tensorrt":
        shapes = tensorrt.dynamic_shapes(model.graph, trial.quantizer.observed.shapes)
        commands = tensorrt.commands_for_qdq(output, shapes)
    else:
        with onnx_runtime.running(model):
            first = outcome.calibration[0].feed
            float_ms, int8_ms = onnx_runtime.milliseconds([model.graph.model, quantized], first)
    record = {onnx_runtime.TARGET_KEY: target, **photo_record(outcome.calibration)}
    onnx().helper.set_model_props(quantized, {**model.metadata, **record})
    content = quantized.SerializeToString()
    write_whole(output, content)
    problems = list(figures.problems)
    if target == "onnxruntime" and weight_bits == 8 and figures.verdict != "sound":
        problems += _saturation_problems(output)
    return Quantized(
        **vars(replace(figures, problems=problems)),
        float_ms=float_ms,
        int8_ms=int8_ms,
        float_bytes=model.nbytes,
        int8_bytes=len(content),
        trtexec=commands,
        script=script,
    )


def _scheme(target: str, weight_bits: int | None) -> Scheme:
    scheme = SCHEMES[tool_that_takes_models(target)]
    if weight_bits not in (None, 7, 8):
        raise UsageError(f"--weight-bits is {weight_bits!r}, expected 8 or 7")
    if scheme.weight_bits == 8 and weight_bits == 7:
        hint = "Leave it out: that hardware does not saturate 8-bit weights."
        raise UsageError(f"--weight-bits 7 is for x86 processors, not for --for {target}", hint)
    return scheme._replace(weight_bits=weight_bits or scheme.weight_bits)


def _saturation_problems(output: Path) -> list[Problem]:
    if not onnx_runtime.saturates():
        return []
    message = "was judged on this processor, which can saturate sums of 8-bit weights"
    hint = (
        "Leave out --weight-bits 8. If the model is for another processor, judge it with "
        "`compare --no-saturation`."
    )
    return [warning("weights-saturate", str(output), message, hint)]
