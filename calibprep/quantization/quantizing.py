"""`quantize`: from a float ONNX model and samples to a model with Q/DQ nodes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibprep.evaluation.judge import Judgement
from calibprep.evaluation.options import Judging
from calibprep.evaluation.signal import worst_db
from calibprep.models.model import load_model
from calibprep.problems import Problem, StrPath, UsageError, checked_path, one_of, warning
from calibprep.quantization import pipeline, schemes
from calibprep.quantization.pipeline import Quantization, QuantizeOptions
from calibprep.runtimes import onnx_runtime
from calibprep.system.files import write_whole
from calibprep.system.workers import Progress
from calibprep.targets import trtexec

TARGETS = {"onnxruntime": schemes.ONNXRUNTIME, "tensorrt": schemes.TENSORRT}

_NOTICEABLE_DB = 1.0


@dataclass(frozen=True)
class Quantized(Quantization):
    """The result of `quantize`: all that `Quantization` lists, and the following.

    float_ms, int8_ms: one inference on one thread of this machine. None for TensorRT.
    float_bytes, int8_bytes: the sizes of the files.
    trtexec: the command that builds the engine, for each range of TensorRT's versions.
    """

    float_ms: float | None
    int8_ms: float | None
    float_bytes: int
    int8_bytes: int
    trtexec: dict[str, str]


def quantize(
    model: StrPath,
    data: Any,
    output: StrPath,
    *,
    target: str = "onnxruntime",
    method: str = "squared-error",
    float_layers: int | str = "auto",
    exclude: str | Iterable[str] = (),
    weight_bits: int = 8,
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
        target: "onnxruntime", or "tensorrt" for symmetric int8 in the places that it wants.
        method: How ranges are found: "squared-error", "minmax", "percentile" or "entropy".
        float_layers: How many fragile layers stay in float, or "auto" to measure that.
        exclude: Names of further nodes that stay in float, or patterns such as "/head/*".
        weight_bits: 8, or 7 for x86 processors without VNNI.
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
    trial, quantized, figures, _, judge = pipeline.run(model, data, output, scheme, options)
    here, float_ms, int8_ms, commands = trial.judgement, None, None, {}
    if target == "tensorrt":
        shapes = trtexec.dynamic_shapes(model.graph, trial.quantizer.observed.shapes)
        commands = trtexec.commands_for_qdq(output, shapes)
    else:
        with onnx_runtime.running(model):
            if onnx_runtime.saturates():
                here = judge.judge(onnx_runtime.Session(quantized), labelled=False)
            first = judge.batches[0].feed
            float_ms, int8_ms = onnx_runtime.milliseconds([model.graph.model, quantized], first)
    content = quantized.SerializeToString()
    write_whole(output, content)
    problems = figures.problems + _saturation_problems(trial.judgement, here, output)
    return Quantized(
        **vars(replace(figures, problems=problems)),
        float_ms=float_ms,
        int8_ms=int8_ms,
        float_bytes=model.nbytes,
        int8_bytes=len(content),
        trtexec=commands,
    )


def _scheme(target: str, weight_bits: int) -> schemes.Scheme:
    scheme = TARGETS[one_of("--for", target, TARGETS)]
    if weight_bits not in (7, 8):
        raise UsageError(f"--weight-bits is {weight_bits!r}, expected 8 or 7")
    if target == "tensorrt" and weight_bits == 7:
        hint = "Leave it out: a GPU does not saturate 8-bit weights."
        raise UsageError("--weight-bits 7 is for x86 processors, not for TensorRT", hint)
    return scheme._replace(weight_bits=weight_bits)


def _saturation_problems(exact: Judgement, here: Judgement, output: Path) -> list[Problem]:
    pairs = [(exact.outputs[name].sqnr_db, here.outputs[name].sqnr_db) for name in exact.outputs]
    pairs.append((worst_db(exact.outputs), worst_db(here.outputs)))
    loss = max((a - b for a, b in pairs if a is not None and b is not None), default=0.0)
    if loss < _NOTICEABLE_DB:
        return []
    message = (
        f"loses another {loss:.1f} dB on this processor, which saturates sums of 8-bit weights. "
        f"That is not quantization error. With it, the verdict is '{here.verdict}'"
    )
    hint = "If the model is to run on x86 without VNNI, as here, add --weight-bits 7."
    return [warning("weights-saturate", str(output), message, hint)]
