"""`calibprep compare` and `tasks`, and the options and output that other commands share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from calibprep.cli import terminal
from calibprep.cli.options import (
    CompareDataFlags,
    DataFlags,
    Json,
    Quiet,
    Strict,
    Text,
    argument,
    common,
    rare,
)
from calibprep.cli.validate import show
from calibprep.problems import Problem

if TYPE_CHECKING:
    from calibprep.evaluation.signal import OutputFigures
    from calibprep.evaluation.verdict import Findings

Result = TypeVar("Result", bound="Findings")

_MOST_SAMPLES_SHOWN, _MOST_REASONS_SHOWN = 3, 4


# What `compare`, `quantize` and `calibrate` share: their options, and how a result is shown.


@dataclass(frozen=True)
class DecodingFlags:
    task: Annotated[Text, common("--task", "NAME", "How outputs are decoded: see `tasks`.")] = None
    classes: Annotated[
        Text, rare("--classes", "FILE", "The model's class names, one on a line, in its order.")
    ] = None
    decode: Annotated[
        Text, rare("--decode", "FILE.py:FUNCTION", "Your own decoding, in place of a task.")
    ] = None


@dataclass(frozen=True)
class JudgingFlags(DecodingFlags):
    max_loss: Annotated[
        float | None, common("--max-loss", "POINTS", "With labels: exit 1 if more is lost.")
    ] = None
    metric: Annotated[
        Text, rare("--metric", "FILE.py:FUNCTION", "Your own score for one sample.")
    ] = None


@dataclass(frozen=True)
class OutputFlags:
    strict: Strict = False
    json: Json = False
    quiet: Quiet = False


def run_and_show(
    job: Callable[..., Result],
    data: DataFlags,
    judging: JudgingFlags,
    output: OutputFlags,
    lines: Callable[[Result], Iterable[str]],
) -> int:
    """The exit status. `lines` gives what is printed of the result."""
    from calibprep.cli.recipe_options import data_keywords
    from calibprep.decoding import lift_pillow_limit
    from calibprep.evaluation.data import UnusableSet

    lift_pillow_limit()
    try:
        with terminal.progress_bar(output.quiet) as progress, terminal.users_code():
            options = data_keywords(data) | vars(judging)
            result = job(**options, strict=output.strict, progress=progress)
    except UnusableSet as cause:
        show(cause.validation, output.json)
        return 1
    if output.json:
        terminal.say_json(_as_json(result))
    elif not output.quiet:
        terminal.say(*lines(result))
    unsaid = [problem for problem in result.problems if problem not in terminal.warned]
    if not output.json and not output.quiet:
        unsaid = list(map(_without_the_verdict, unsaid))
    terminal.note(*terminal.problem_lines(unsaid))  # last, where they are seen
    return 0 if result.ok else 1


def _without_the_verdict(problem: Problem) -> Problem:
    """The verdict has been printed, so only the advice is new."""
    from calibprep.evaluation.verdict import VERDICT_CODES

    if problem.code not in VERDICT_CODES:
        return problem
    return replace(problem, message=problem.hint.removesuffix("."), hint="")


def _as_json(result: "Findings") -> dict[str, Any]:
    layers = [drop._asdict() for drop in result.worst_layers]
    return {"ok": result.ok, **asdict(result), "worst_layers": layers, "problems": result.problems}


def findings_lines(result: "Findings") -> Iterator[str]:
    from calibprep.evaluation.verdict import MEANINGS

    yield from (sentence for sentence in result.summary if sentence not in result.reasons)
    if result.agreement is None:
        yield "The outputs were not decoded, so there are only signal figures:"
        yield from (f"  {name}: {_figures(figures)}" for name, figures in result.outputs.items())
    word = result.verdict.upper() if result.verdict in ("doubtful", "broken") else result.verdict
    yield f"Verdict: {word}. {MEANINGS[result.verdict]}"
    yield from (f"  {reason}" for reason in result.reasons[:_MOST_REASONS_SHOWN])
    if result.worst:
        yield "The samples that suffer most:"
        for sample in result.worst[:_MOST_SAMPLES_SHOWN]:
            yield f"  {sample.source}: INT8 {sample.change}"
    doubts_the_recipe = any(problem.code == "recipe-doubtful" for problem in result.problems)
    if result.verdict != "sound" and result.worst_layers and not doubts_the_recipe:
        yield "The error grows most at:"
        for name, before, after in result.worst_layers:
            yield f"  {name}: SQNR falls from {before:.1f} to {after:.1f} dB"
    yield from result.notes


def _figures(figures: "OutputFigures") -> str:
    if figures.sqnr_db is None:
        return "cannot be compared value by value"
    by_column = figures.column_snr_db
    return f"SQNR {figures.sqnr_db:.1f} dB" + (
        "" if by_column is None else f", column SNR {by_column:.1f} dB"
    )


# `calibprep compare` and `calibprep tasks`.


def compare(
    *,
    float_model: Annotated[str, argument("FLOAT", "An ONNX or TFLite file.")],
    int8: Annotated[
        str, argument("INT8", "Another such file, FILE.py:FUNCTION, or a folder of saved outputs.")
    ],
    data: Annotated[list[str], argument("DATA", "A set, or photos with or without labels.")],
    report: Annotated[
        Text, common("--report", "PAGE.html", "Write a page with the worst photos.")
    ] = None,
    judging: JudgingFlags,
    samples: CompareDataFlags,
    no_saturation: Annotated[
        bool, rare("--no-saturation", None, "Judge as on Arm or an NPU, which do not saturate.")
    ] = False,
    output: OutputFlags,
) -> int:
    """Say what an INT8 model has lost against its float model, whoever made it.

    It compares their answers, and with labels it gives the points of mAP or top-1 that are lost.

    \b
     calibprep compare float.onnx int8.onnx coco/ --preset yolov8
     calibprep compare float.onnx outputs/ set/ --labels coco/ --max-loss 1
    """
    import calibprep as cp

    def lines(result: "Findings") -> Iterator[str]:
        yield from findings_lines(result)
        if report:
            yield f"Wrote {report}"

    given = data if len(data) > 1 else data[0]
    job = partial(cp.compare, float_model, int8, given, report=report, no_saturation=no_saturation)
    return run_and_show(job, samples, judging, output, lines)


def tasks() -> int:
    """List the ways in which a model's outputs can be decoded.

    Most are recognised. Name one where `compare` or `quantize` cannot tell:

    \b
     calibprep compare float.onnx int8.onnx set/ --task yolox
    """
    from calibprep.evaluation.answers import KEYS
    from calibprep.evaluation.tasks import TASKS

    for name, row in TASKS.items():
        terminal.say(f"{name}: {row.about}", f"  {row.outputs}")
    terminal.say(
        "",
        "N is the number of candidates, and C that of the classes.",
        "For any other model, --decode FILE.py:FUNCTION gets one sample's outputs, and returns",
        f"a dict with some of the keys {', '.join(KEYS)}.",
    )
    return 0
