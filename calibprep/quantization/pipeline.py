"""The steps that `quantize` and `calibrate` share: samples, ranges, float layers and a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.evaluation.batches import Batches
from calibprep.evaluation.data import CalibrationData, open_calibration
from calibprep.evaluation.judge import Findings, Judge
from calibprep.evaluation.layers import worst_layers
from calibprep.evaluation.options import Judging
from calibprep.evaluation.recipe_doubt import RecipeCheck, check_recipe
from calibprep.evaluation.verdict import verdict_problems
from calibprep.models.graph import Graph, is_layer
from calibprep.models.model import Model
from calibprep.models.plugins import refuse_plugins
from calibprep.problems import Problem, UsageError, one_of, warn, warning
from calibprep.problems.wording import counted
from calibprep.quantization import float_layers
from calibprep.quantization.float_layers import Trial, Trials
from calibprep.quantization.quantizer import Quantizer
from calibprep.quantization.ranges import METHODS
from calibprep.quantization.schemes import Scheme
from calibprep.runtimes import onnx_runtime
from calibprep.system.linux import release_freed_memory

_TUNING_SAMPLES = 32
_TRACED_SAMPLES = 2


@dataclass(frozen=True)
class Quantization(Findings):
    """What `quantize` and `calibrate` both report: all that `Findings` lists, and the following.

    checked_on_the_set: whether the `samples` were the set's own, which flatters the result.
    calibration_samples: how many samples gave the ranges.
    layers: how many layers (Conv, ConvTranspose, Gemm, MatMul) are in INT8.
    float_layers: the names of the others, and of nodes that do a layer's work, such as an LSTM.
    float_share: their share of the multiply-adds, from 0 to 1.
    """

    checked_on_the_set: bool
    calibration_samples: int
    method: str
    layers: int
    float_layers: list[str]
    float_share: float


@dataclass(frozen=True)
class QuantizeOptions:
    """The arguments that `quantize` and `calibrate` share."""

    method: str
    float_layers: int | str
    exclude: str | Iterable[str]
    judging: Judging
    data: dict[str, Any]  # the keywords of `open_calibration`


class Outcome(NamedTuple):
    trial: Trial  # the one that was chosen
    quantized: Any  # its model
    result: Quantization
    calibration: Batches
    judge: Judge  # of the samples that the figures are from


def run(
    model: Model, source: Any, output: Path, scheme: Scheme, options: QuantizeOptions
) -> Outcome:
    """Everything but writing the output."""
    one_of("--method", options.method, METHODS)
    float_layers.checked_count(options.float_layers)
    refuse_plugins(model.float_graph(), model)
    data = _opened(model, source, output, options)
    with onnx_runtime.running(model):
        # A cache is judged on the check's samples only once, unless the search uses them too.
        is_reused = not scheme.is_cache or _tuning_batches(data) is data.check
        judge = Judge(
            model, data.check, options.judging.task, options.judging.decode, keep=is_reused
        )
        trial, advice, recipe_check = _searched(model, data, judge, scheme, options, output)
        quantizer, in_float, judgement = trial
        quantized, int8_layers = quantizer.quantized(in_float), quantizer.int8_layers(in_float)
        release_freed_memory()
        traced = data.check.at_most(_TRACED_SAMPLES).feeds()
        drops = worst_layers(quantizer.graph, quantized, traced, int8_layers)
    # An unknown task is no fault of the model, so it is a note that --strict lets pass.
    requests = [problem for problem in judgement.problems if problem.code == "task-unknown"]
    problems = data.problems + recipe_check.problems + _inner_layer_problems(quantizer.graph)
    problems += [problem for problem in judgement.problems if problem not in requests]
    problems += verdict_problems(judgement.verdict, output, advice)
    findings = replace(
        judgement.findings,
        notes=[*data.notes, *judgement.notes, *recipe_check.notes, *map(str, requests)],
        worst_layers=drops,
        problems=problems,
        strict=options.judging.strict,
    )
    result = Quantization(
        **vars(findings),
        checked_on_the_set=data.is_checked_on_the_set,
        calibration_samples=data.calibration.samples,
        method=options.method,
        layers=len(int8_layers),
        float_layers=[name for name in quantizer.shares if name not in int8_layers],
        float_share=quantizer.float_share(in_float),
    )
    return Outcome(trial, quantized, result, data.calibration, judge)


def _opened(model: Model, source: Any, output: Path, options: QuantizeOptions) -> CalibrationData:
    data = open_calibration(model, source, **options.data)
    inputs = [*model.files, *data.calibration.files, *data.check.files]
    is_an_input = output.exists() and any(p.exists() and output.samefile(p) for p in inputs)
    if output.is_dir() or is_an_input:
        raise UsageError("is a folder or an input", "Give the name of a new file.", output)
    for problem in data.problems:
        if problem.code == "remainder":  # as a stream does
            warn(problem)
    return data


def _searched(
    model: Model,
    data: CalibrationData,
    judge: Judge,
    scheme: Scheme,
    options: QuantizeOptions,
    output: Path,
) -> tuple[Trial, str, RecipeCheck]:
    """The chosen float layers, the advice, and whether the recipe is in doubt."""
    batches, tuner = _tuning_batches(data), judge
    if batches is not data.check:
        tuner = Judge(model, batches, options.judging.task, options.judging.decode, judge.reference)
    recipe_check = check_recipe(max(tuner, judge, key=lambda each: each.batches.samples))
    quantizer = Quantizer(model, data.calibration, scheme, options.method, options.exclude)
    checking = Trials(quantizer, judge, str(output), labelled=True)
    tuning = checking if tuner is judge else Trials(quantizer, tuner, str(output), labelled=False)
    count = float_layers.checked_count(options.float_layers)
    trial, advice = float_layers.chosen(count, tuning, checking)
    return trial, "Check the recipe first." if recipe_check.problems else advice, recipe_check


def _tuning_batches(data: CalibrationData) -> Batches:
    """The search runs on the calibration's samples, so that those of the check stay unseen."""
    batches = data.calibration.at_most(_TUNING_SAMPLES)
    is_same = data.is_checked_on_the_set and batches.origins == data.check.origins
    return data.check if is_same else batches


def _inner_layer_problems(graph: Graph) -> list[Problem]:
    if not (count := sum(map(is_layer, graph.inner_nodes))):
        return []
    message = f"the figures leave out {counted(count, 'float layer')} inside If or Loop nodes"
    hint = "To quantize them, export the model without such nodes, as a fixed input size may do."
    return [warning("inner-layers", "", message, hint)]
