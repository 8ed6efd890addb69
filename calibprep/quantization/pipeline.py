"""The steps that `quantize` and `calibrate` share: samples, ranges, float layers and a verdict."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.evaluation.consistency import RecipeCheck, check_recipe
from calibprep.evaluation.data import CalibrationData, open_calibration
from calibprep.evaluation.interpretation import Judging
from calibprep.evaluation.judge import Judge
from calibprep.evaluation.layers import worst_layers
from calibprep.evaluation.verdict import Findings, verdict_problems
from calibprep.models.graph import Graph, is_layer, refuse_plugins
from calibprep.models.model import Model
from calibprep.problems import Problem, one_of, warn, warning
from calibprep.problems.wording import counted
from calibprep.quantization import float_layers
from calibprep.quantization.float_layers import Trial, Trials
from calibprep.quantization.quantizer import Quantizer
from calibprep.quantization.ranges import METHODS
from calibprep.quantization.schemes import Scheme
from calibprep.runtimes import onnx_runtime
from calibprep.stream.samples import Batches
from calibprep.system.files import check_output
from calibprep.system.linux import release_freed_memory
from calibprep.system.workers import announce

_TUNING_SAMPLES = 32
_LEAST_TO_MEASURE = 40  # labelled samples, on which the search can aim at --max-loss
_LARGER_CHECKS = (192, 512)  # samples
_TRACED_SAMPLES = 2
_STAGES = ("reading photos", "finding ranges", "choosing float layers", "checking the result")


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

    def begin(self, stage: str) -> None:
        announce(self.data["progress"], stage, _STAGES)


class Outcome(NamedTuple):
    trial: Trial  # the one that was chosen
    quantized: Any  # its model
    result: Quantization
    calibration: Batches


def run(
    model: Model, source: Any, output: Path, scheme: Scheme, options: QuantizeOptions
) -> Outcome:
    """Everything but writing the output."""
    one_of("--method", options.method, METHODS)
    float_layers.checked_count(options.float_layers)
    refuse_plugins(model.float_graph(), model)
    options.begin("reading photos")
    data = _opened(model, source, output, scheme, options)
    with onnx_runtime.running(model):
        trial, advice, recipe_check = _searched(model, data, scheme, options, output)
        quantizer, in_float, findings = trial.quantizer, trial.layers, trial.judgement.findings
        quantized, int8_layers = quantizer.quantized(in_float), quantizer.int8_layers(in_float)
        release_freed_memory()
        traced = data.check.at_most(_TRACED_SAMPLES).feeds()
        drops = worst_layers(quantizer.graph, quantized, traced, int8_layers)
    # An unknown task is no fault of the model, so it is a note that --strict lets pass.
    requests = [problem for problem in findings.problems if problem.code == "task-unknown"]
    problems = data.problems + recipe_check.problems + _inner_layer_problems(quantizer.graph)
    problems += [problem for problem in findings.problems if problem not in requests]
    problems += verdict_problems(findings.verdict, output, advice)
    findings = replace(
        findings,
        notes=[*data.notes, *findings.notes, *recipe_check.notes, *map(str, requests)],
        worst_layers=drops,
        problems=problems,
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
    return Outcome(trial, quantized, result, data.calibration)


def _opened(
    model: Model, source: Any, output: Path, scheme: Scheme, options: QuantizeOptions
) -> CalibrationData:
    data = open_calibration(model, source, **options.data)
    inputs = [*model.files, *data.calibration.files, *data.check.files, *options.data.values()]
    check_output(output, "TensorRT cache" if scheme.is_cache else "ONNX model", inputs)
    for problem in data.problems:
        if problem.code == "remainder":  # as a stream does
            warn(problem)
    return data


def _searched(
    model: Model, data: CalibrationData, scheme: Scheme, options: QuantizeOptions, output: Path
) -> tuple[Trial, str, RecipeCheck]:
    """The chosen float layers, the advice, and whether the recipe is in doubt."""
    judging = options.judging
    to_tune, to_check = _tuning_and_check(data, judging)
    # A cache is judged on the check's samples only once, unless the search uses them too.
    judge = Judge(model, to_check, judging, keep=not scheme.is_cache or to_tune is to_check)
    judge.check_gate()
    tuner = judge
    if to_tune is not to_check:
        # A guess about the task may steer the search, as the verdict comes from the check.
        aim = replace(judging, task=None if judging.decode else judge.interpretation.task)
        if judging.max_loss is None:
            to_tune = replace(to_tune, truth=None)
        tuner = Judge(model, to_tune, aim, judge.reference)

    def larger_judges() -> Iterator[Judge]:
        samples = to_check.samples
        for most in _LARGER_CHECKS if judging.max_loss is None else ():
            if (larger := data.larger_check(most)).samples > samples:
                samples = larger.samples
                yield Judge(model, larger, judging, judge.reference)

    recipe_check = check_recipe(max(tuner, judge, key=lambda each: each.batches.samples))
    options.begin("finding ranges")
    quantizer = Quantizer(model, data.calibration, scheme, options.method, options.exclude)
    checking = Trials(quantizer, judge, str(output), larger_judges())
    tuning = checking if tuner is judge else Trials(quantizer, tuner, str(output))
    count = float_layers.checked_count(options.float_layers)
    options.begin("choosing float layers")
    search = float_layers.Search(tuning)
    layers = search.automatic() if count is None else search.exactly(count)
    options.begin("checking the result")
    trial, advice = float_layers.checked(layers, count, search, checking)
    if tuning is checking and not data.is_checked_on_the_set:
        recipe_check.notes.append(
            "The float layers were chosen on the samples of the check, as too few others have "
            "labels. That flatters the loss a little."
        )
    return trial, "Check the recipe first." if recipe_check.problems else advice, recipe_check


def _tuning_and_check(data: CalibrationData, judging: Judging) -> tuple[Batches, Batches]:
    """The search runs on other samples than the check, where it can, so that those stay unseen."""
    calibration = data.calibration
    if judging.max_loss is None:
        to_tune = calibration.at_most(_TUNING_SAMPLES)
        is_same = data.is_checked_on_the_set and to_tune.origins == data.check.origins
        return data.check if is_same else to_tune, data.check
    unseen = data.larger_check(_LARGER_CHECKS[-1])
    labelled = sum(bool(judging.metric or each.labelled_as) for each in calibration.origins)
    if labelled >= _LEAST_TO_MEASURE and not data.is_checked_on_the_set:
        return calibration, unseen
    if unseen.samples >= 2 * _LEAST_TO_MEASURE and not data.is_checked_on_the_set:
        return unseen.only(unseen.origins[1::2]), unseen.only(unseen.origins[::2])
    return unseen, unseen


def _inner_layer_problems(graph: Graph) -> list[Problem]:
    if not (count := sum(map(is_layer, graph.inner_nodes))):
        return []
    message = f"the figures leave out {counted(count, 'float layer')} inside If or Loop nodes"
    hint = "To quantize them, export the model without such nodes, as a fixed input size may do."
    return [warning("inner-layers", "", message, hint)]
