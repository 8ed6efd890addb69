"""The public `compare`: what any INT8 model has lost against its float model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibprep.evaluation.causes import Case, proved_causes, unguarded_float_layers
from calibprep.evaluation.consistency import check_recipe
from calibprep.evaluation.data import open_batches, overlap_problems
from calibprep.evaluation.interpretation import Judging
from calibprep.evaluation.judge import AT_ONCE, Judge
from calibprep.evaluation.layers import Drop, worst_layers
from calibprep.evaluation.pairing import Pairing
from calibprep.evaluation.verdict import Findings, verdict_problems
from calibprep.models.model import Model, load_model
from calibprep.problems import Problem, StrPath, UsageError, warning
from calibprep.problems.codes import MEANINGS
from calibprep.recipes.recipe import values_of
from calibprep.runtimes import Candidate, named_model, onnx_runtime, open_runner
from calibprep.runtimes.model_file import ModelRunner
from calibprep.runtimes.runner import RuntimeFailure
from calibprep.stream.samples import Batches
from calibprep.system.files import check_output
from calibprep.system.workers import Progress, announce, meanwhile
from calibprep.targets.table import TAKE_MODELS

_STAGES = ("reading photos", "running both models", "checking the recipe")
_TRACED_SAMPLES = 8
_GUESSED_CAUSE = "outputs-unrelated"  # which a proved cause overrules
_ENOUGH_FOR_A_LONG_CHECK = 96  # samples, beside which a long check of the recipe costs little


def compare(
    float_model: StrPath,
    int8: StrPath | Callable[[dict[str, Any]], Any],
    data: Any,
    *,
    recipe: Any = None,
    transform: Any = None,
    task: str | None = None,
    decode: Callable[[dict[str, Any]], Any] | str | None = None,
    classes: Any = None,
    metric: Any = None,
    labels: Any = None,
    max_loss: float | None = None,
    report: StrPath | None = None,
    no_saturation: bool = False,
    strict: bool = False,
    progress: Progress | None = None,
    **choice: Any,
) -> Findings:
    """Say what an INT8 model has lost against its float model, whoever made it.

    Args:
        float_model: An ONNX or a TFLite file.
        int8: Another such file; or a function from one sample's inputs to its outputs, each a
            dict of arrays with a batch axis; or a folder of the outputs for each sample of a set.
        data: A set, or any source of images. A source's labels are used, if it has any.
        recipe, transform: The preprocessing. A set has its own.
        task: How the outputs are decoded, where we cannot tell. `calibprep tasks` lists them.
        decode: In place of a task, a function from one sample's outputs to a dict of answers,
            such as "label", "boxes" or "mask". `calibprep tasks` lists the keys.
        classes: The model's class names in its own order, as a list or a file with one on a line.
        metric: A function from one sample's outputs and its photo's name to your own score.
        choice: Which photos are taken from a source, such as `count` and `split`, as for `build`.
        no_saturation: Whether to judge as on a processor that does not saturate, such as Arm.
        labels: For a set, the labelled source that it was built from.
        max_loss: The most points that may be lost for the result to be `ok`. It needs labels.
        report: An HTML file to write, with both models' answers on the worst photos.
        strict: Whether a warning, too, makes the result not `ok`.
        progress: Called with the samples done and the samples in all, for each long step.

    Example:
        >>> result = cp.compare("float.onnx", "int8.tflite", "coco/", recipe=recipe)
        >>> result.verdict, round(result.agreement, 2), round(result.labelled.loss, 1)
        ('sound', 0.96, 0.4)
    """
    judging = Judging(
        task=task, decode=decode, classes=classes, metric=metric, max_loss=max_loss, strict=strict
    )
    page, model = _checked_page(report), load_model(float_model)
    int8_model = named_model(int8)  # a mistyped name fails before the photos are read
    announce(progress, "reading photos", _STAGES)
    with meanwhile(lambda: _file_runner(int8_model, model, no_saturation)) as loading:
        batches = open_batches(
            model,
            data,
            recipe=recipe,
            transform=transform,
            labels=labels,
            with_truth=True,
            progress=progress,
            **choice,
        )
    candidate = loading.result() or open_runner(int8, model, batches.set_size, batches.samples)
    judge = Judge(model, batches, judging, ModelRunner(model, at_once=AT_ONCE), keep=False)
    judge.check_gate()
    announce(progress, "running both models", _STAGES)
    pairing = Pairing(model, candidate)
    judgement = judge.judge(candidate, pairing.aligned, runs_ahead=candidate.model is not None)
    findings = judgement.findings
    announce(progress, "checking the recipe", _STAGES)
    causes = [] if findings.verdict == "sound" else _causes(model, judge, candidate, pairing)
    with meanwhile(lambda: [] if causes else _worst_layers(model, candidate, batches)) as layers:
        recipe_check = check_recipe(judge, is_brief=batches.samples < _ENOUGH_FOR_A_LONG_CHECK)
    if causes:
        remedy = "Fix the cause above, and compare again."
    else:
        remedy = "Check the recipe first." if recipe_check.problems else _advice(candidate.model)
    reasons = [*dict.fromkeys(f"Cause: {MEANINGS[cause.code]}" for cause in causes)]
    problems = [
        *batches.problems,
        *overlap_problems(int8_model, batches),
        *(each for each in pairing.problems if not causes or each.code != _GUESSED_CAUSE),
        *recipe_check.problems,
        *findings.problems,
        *([] if labels is None else _unused_labels_problems(findings)),
        *causes,
        *verdict_problems(findings.verdict, candidate.name, remedy),
    ]
    notes = [*_swapped_notes(model), *batches.notes, *pairing.notes, *findings.notes]
    result = replace(
        findings,
        reasons=reasons + findings.reasons,
        summary=findings.summary + reasons,
        notes=notes + recipe_check.notes,
        problems=problems,
        worst_layers=layers.result(),
    )
    if page:
        from calibprep.pages.comparison import write_comparison

        judgement = replace(judgement, findings=result)
        write_comparison(page, judgement, judge, (str(model), candidate.name))
    return result


def _file_runner(int8: Model | None, like: Model, no_saturation: bool) -> Candidate | None:
    """Other runners need the samples first, or the caller's thread."""
    return ModelRunner(int8, like, AT_ONCE, no_saturation) if int8 else None


def _causes(model: Model, judge: Judge, candidate: Candidate, pairing: Pairing) -> list[Problem]:
    reading, recipe = judge.interpretation, judge.batches.recipe
    case = Case(
        model,
        judge.reference,
        candidate,
        pairing.firsts,
        reading.selections,
        reading.decoder.reads if reading.decoder else {},
        judge.interpretation.photo_input,
        values_of(recipe) if recipe else None,
    )
    return proved_causes(case)


def _advice(int8: Model | None) -> str:
    """What to try when no cause is proved."""
    in_float = "keep the layers where the error grows in float"
    if int8 is None:
        return (
            f"Try `calibprep quantize --for TOOL`, where TOOL is one of {', '.join(TAKE_MODELS)}. "
            "In another tool, keep more layers in float, and `calibprep validate` its set."
        )
    if int8.format == "tflite":
        return "Keep more layers in float or in 16 bits, and `calibprep validate` its set."
    if onnx_runtime.TARGET_KEY in int8.metadata:
        return f"Quantize it again with --max-loss, or {in_float} with --exclude."
    tool = "tensorrt" if onnx_runtime.is_for_another_tool(int8.graph) else "onnxruntime"
    return f"Try `calibprep quantize --for {tool}`, or {in_float}."


def _checked_page(report: StrPath | None) -> Path | None:
    """Before the work, which may take minutes."""
    if report is None:
        return None
    page = check_output(report, "HTML page")
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError("is not the name of an HTML file", "Give --report page.html.", page)
    return page.absolute()


def _swapped_notes(model: Model) -> list[str]:
    has_scales = any(each.quantization for each in [*model.inputs, *model.outputs])
    if has_scales or (model.format == "onnx" and model.structure.is_quantized):
        return [f"{model} is quantized, but it was given first and so counts as the float model."]
    return []


def _unused_labels_problems(findings: Findings) -> list[Problem]:
    """For labels that were asked for. Those that a source happens to have need no word."""
    if findings.labelled or any(
        each.code in ("labels-unused", "float-scores-low") for each in findings.problems
    ):
        return []
    message = "cannot score this model's answers, so they are not used"
    return [warning("labels-unused", "--labels", message, _how_to_score(findings))]


def _how_to_score(findings: Findings) -> str:
    if findings.task is None:
        return "Give --task or --decode, because the outputs could not be decoded."
    return "A detector needs labelled boxes, and a classifier one of its classes for each photo."


def _worst_layers(model: Model, candidate: Candidate, batches: Batches) -> list[Drop]:
    if candidate.model is None or "tflite" in (model.format, candidate.model.format):
        return []
    feeds = replace(batches, progress=None).at_most(_TRACED_SAMPLES).feeds()
    graph, int8 = model.graph, candidate.model.graph
    in_int8 = {layer.name for layer in graph.layers}.difference(unguarded_float_layers(int8))
    try:
        return worst_layers(graph, int8, feeds, in_int8)
    except RuntimeFailure:  # some models run only with their inner tensors hidden
        return []
