"""`calibprep quantize` and `calibprep calibrate`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from calibprep.cli import terminal
from calibprep.cli.compare import Decoding, judgement_lines
from calibprep.cli.options import (
    Json,
    Quiet,
    RecipeFlags,
    Strict,
    Text,
    argument,
    common,
    option,
    rare,
)
from calibprep.cli.validate import show
from calibprep.problems import Problem
from calibprep.problems.wording import counted, some
from calibprep.system.shell import shell_word

if TYPE_CHECKING:
    from calibprep.quantization.pipeline import Figures
    from calibprep.quantization.quantizing import Quantized
    from calibprep.tensorrt.calibrating import Calibrated

Result = TypeVar("Result")

_accuracy = partial(option, "Accuracy")
_Model = Annotated[str, argument("MODEL.onnx", "The float model.")]
_Data = Annotated[str, argument("DATA", "A calibration set, or any source of photos.")]
_METHODS = "How ranges are found: squared-error (default), minmax, percentile or entropy."
_VERSION = "The board's version, such as 8.5.2. Required."
_OF_THE_VERDICT = ("int8-broken", "int8-doubtful")
_BITS = "8 (default), or 7 for x86 processors without VNNI."


@dataclass(frozen=True)
class QuantizeFlags(Decoding):
    check: Annotated[
        list[str] | None,
        common("--check", "SOURCE", "Other photos to judge on, with or without labels."),
    ] = None
    count: Annotated[Text, common("--count", "N|all", "How many photos to take.")] = None
    split: Annotated[Text, common("--split", "NAME", "A data set's part, such as val.")] = None
    float_layers: Annotated[
        str, _accuracy("--float-layers", "auto|N", "How many layers stay in float. Default auto.")
    ] = "auto"
    exclude: Annotated[
        list[str] | None,
        _accuracy("--exclude", "NODE", "Keep this node in float too, or all that match '/head/*'."),
    ] = None
    method: Annotated[str, _accuracy("--method", "NAME", _METHODS)] = "squared-error"
    transform: Annotated[
        Text,
        rare("--transform", "FILE.py:FUNCTION", "Your own preprocessing, in place of a recipe."),
    ] = None


def quantize(
    *,
    model: _Model,
    path: _Data,
    written: Annotated[str, common("-o --output", "INT8.onnx", "The model to write.")],
    target: Annotated[
        str, common("--for", "RUNTIME", "onnxruntime (default) or tensorrt.")
    ] = "onnxruntime",
    options: QuantizeFlags,
    weight_bits: Annotated[int, _accuracy("--weight-bits", "8|7", _BITS)] = 8,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    preprocessing: RecipeFlags,
) -> int:
    """Make an INT8 ONNX model, and say whether it has kept its accuracy.

    Given photos, it calibrates on some and checks on others.

    \b
     calibprep quantize net.onnx photos/ -o int8.onnx --preset yolov8
     calibprep quantize net.onnx calib/ -o int8.onnx --for tensorrt --check coco/
    """
    import calibprep as cp

    job = partial(cp.quantize, model, path, written, target=target, weight_bits=weight_bits)
    result = _run(job, options, preprocessing, json, quiet)
    if result is None:
        return 1
    if not json and not quiet:
        terminal.say(f"Wrote {written}", *_quantize_lines(result))
        if not result.trtexec:
            terminal.say("For a page with the photos on which they differ most, run:")
            terminal.say(f"  {_compare_command([model, written, path], options, preprocessing)}")
    facts = {"sqnr_db": result.sqnr_db, "top1_agreement": result.top1_agreement}
    return _finish(result, facts if json else None, strict, quiet)


def calibrate(
    *,
    model: _Model,
    path: _Data,
    written: Annotated[str, common("-o --output", "MODEL.cache", "The cache to write.")],
    tensorrt: Annotated[Text, common("--tensorrt", "VERSION", _VERSION)] = None,
    options: QuantizeFlags,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    preprocessing: RecipeFlags,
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
    job = partial(cp.calibrate, loaded, path, written, tensorrt=tensorrt)
    result = _run(job, options, preprocessing, json, quiet)
    if result is None:
        return 1
    if not json and not quiet:
        terminal.say(f"Wrote {written}, with {counted(len(result.scales), 'scale')}")
        terminal.say(*_calibrate_lines(result, loaded.files[1:]))
    return _finish(result, {"simulated": True} if json else None, strict, quiet)


def _run(
    job: Callable[..., Result],
    options: QuantizeFlags,
    preprocessing: RecipeFlags,
    as_json: bool,
    quiet: bool,
) -> Result | None:
    """None if the set has errors, which are then shown."""
    from calibprep.cli.recipe_options import request_from, transform_from
    from calibprep.decoding import lift_pillow_limit
    from calibprep.evaluation.data import UnusableSet

    lift_pillow_limit()
    count, check = options.count, options.check
    try:
        with terminal.progress_bar(quiet) as progress, terminal.users_code():
            return job(
                method=options.method,
                float_layers=options.float_layers,
                exclude=options.exclude or (),
                check=check[0] if check and len(check) == 1 else check,
                recipe=request_from(preprocessing),
                transform=transform_from(options.transform),
                count=int(count) if count and count.isdecimal() else count,
                split=options.split,
                task=options.task,
                decode=options.decode,
                progress=progress,
            )
    except UnusableSet as cause:
        show(cause.validation, as_json)
        return None


def _finish(result: "Figures", facts: dict[str, Any] | None, strict: bool, quiet: bool) -> int:
    """Print the JSON if there is any, and the warnings last, where they are seen."""
    has_failed = strict and bool(result.problems)
    if facts is not None:
        content = asdict(result) | facts
        content["worst_layers"] = [drop._asdict() for drop in result.worst_layers]
        content["problems"] = result.problems
        terminal.say_json({"ok": not has_failed, **content})
    problems = [problem for problem in result.problems if problem not in terminal.warned]
    if facts is None and not quiet:  # the verdict has been said, so only the advice is new
        problems = [
            _advice_alone(each) if each.code in _OF_THE_VERDICT else each for each in problems
        ]
    terminal.note(*terminal.problem_lines(problems))
    return 1 if has_failed else 0


def _advice_alone(problem: Problem) -> Problem:
    return replace(problem, message=problem.hint.removesuffix("."), hint="")


def _compare_command(files: list[str], options: QuantizeFlags, preprocessing: RecipeFlags) -> str:
    """With the options that say how the data is prepared and decoded."""
    from calibprep.sets.opening import glance_at

    given = asdict(preprocessing) | {"task": options.task, "decode": options.decode}
    seen = glance_at(files[-1])
    if seen is None or seen.may_be_photos:  # beside a set, it was for --check
        given["transform"] = options.transform
    words = ["calibprep", "compare", *files]
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name.replace('_', '-')}", value]
    return " ".join(map(shell_word, [*words, "--report", "report.html"]))


def _quantize_lines(result: "Quantized") -> Iterator[str]:
    from calibprep.targets.trtexec import WORKSPACE_ADVICE

    yield from _layer_lines(result)
    if result.int8_ms is None or result.float_ms is None:
        yield from _verdict_lines(result, "A simulation of it")
        for versions, command in result.trtexec.items():
            yield f"To build the engine with TensorRT {versions}, run this in the model's folder:"
            yield f"  {command}"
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
    yield from _layer_lines(result)
    yield from _verdict_lines(result, "A simulation of these scales")
    if weights := [str(path) for path in weight_files]:
        yield f"The model's weights are in {some(weights)}, which must go wherever it goes."
    yield "Copy the model and the cache into one folder on the board, and run this in it:"
    yield f"  {result.trtexec}"
    yield "Check the --calib path. If it is mistyped, trtexec calibrates on noise and says nothing."
    yield "For DeepStream, put the files beside the nvinfer config, and these under [property]:"
    yield from (f"  {line}" for line in result.nvinfer)


def _layer_lines(result: "Figures") -> Iterator[str]:
    from calibprep.evaluation.agreement import percent

    layers, samples = counted(result.layers, "layer"), counted(result.calibration_images, "sample")
    yield f"  {layers} in INT8, with ranges by {result.method} on {samples}"
    if result.float_layers:
        share = f"{percent(result.float_share)} of the multiply-adds"
        yield f"  {len(result.float_layers):,} in float, with {share}: {some(result.float_layers)}"


def _verdict_lines(result: "Figures", subject: str) -> Iterator[str]:
    yield from result.notes
    samples = counted(result.images, "sample")
    if result.checked_on_the_set:
        yield f"{subject} was checked on {samples} that also calibrated it."
        yield "For a fairer check, give other photos with --check."
    else:
        yield f"{subject} was checked on {samples} of other photos."
    yield from judgement_lines(result)
    doubts_the_recipe = any(problem.code == "recipe-doubtful" for problem in result.problems)
    if result.verdict in ("doubtful", "broken") and result.worst_layers and not doubts_the_recipe:
        yield "The error grows most at:"
        for name, before, after in result.worst_layers:
            yield f"  {name}: SQNR falls from {before:.1f} to {after:.1f} dB"
