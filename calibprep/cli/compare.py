"""`calibprep compare` and `calibprep tasks`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from calibprep.cli import terminal
from calibprep.cli.options import Json, Quiet, RecipeFlags, Strict, Text, argument, common, option
from calibprep.cli.validate import show

if TYPE_CHECKING:
    from calibprep.comparison import Comparison
    from calibprep.evaluation.signal import OutputFigures

_MOST_SAMPLES_SHOWN = 3


@dataclass(frozen=True)
class Decoding:
    task: Annotated[Text, common("--task", "NAME", "How outputs are decoded: see `tasks`.")] = None
    decode: Annotated[
        Text, common("--decode", "FILE.py:FUNCTION", "Your own decoding, in place of a task.")
    ] = None


def compare(
    *,
    float_model: Annotated[str, argument("FLOAT", "An ONNX or TFLite file.")],
    int8: Annotated[
        str, argument("INT8", "Another such file, FILE.py:FUNCTION, or a folder of saved outputs.")
    ],
    data: Annotated[list[str], argument("DATA", "A set, or photos with or without labels.")],
    count: Annotated[
        Text, common("--count", "N|all", "How many photos to take. Default 512.")
    ] = None,
    split: Annotated[Text, common("--split", "NAME", "A data set's part, such as val.")] = None,
    labels: Annotated[Text, common("--labels", "SOURCE", "For a set: its labelled source.")] = None,
    max_loss: Annotated[
        float | None, common("--max-loss", "POINTS", "With labels: exit 1 if more is lost.")
    ] = None,
    decoding: Decoding,
    report: Annotated[
        Text, common("--report", "PAGE.html", "Write a page with the worst photos.")
    ] = None,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    transform: Annotated[
        Text,
        option(
            "The model's preprocessing",
            "--transform",
            "FILE.py:FUNCTION",
            "Your own preprocessing, in place of a recipe.",
        ),
    ] = None,
    preprocessing: RecipeFlags,
) -> int:
    """Say what an INT8 model has lost against its float model, whoever made it.

    It compares their answers, and with labels it gives the points of mAP or top-1 that are lost.

    \b
     calibprep compare float.onnx int8.onnx coco/ --preset yolov8
     calibprep compare float.onnx outputs/ set/ --labels coco/ --max-loss 1
    """
    import calibprep as cp
    from calibprep.cli.recipe_options import request_from, transform_from
    from calibprep.decoding import lift_pillow_limit
    from calibprep.evaluation.data import UnusableSet

    lift_pillow_limit()
    try:
        with terminal.progress_bar(quiet) as progress, terminal.users_code():
            result = cp.compare(
                float_model,
                int8,
                data if len(data) > 1 else data[0],
                recipe=request_from(preprocessing),
                transform=transform_from(transform),
                task=decoding.task,
                decode=decoding.decode,
                count=int(count) if count and count.isdecimal() else count,
                split=split,
                labels=labels,
                max_loss=max_loss,
                report=report,
                strict=strict,
                progress=progress,
            )
    except UnusableSet as cause:
        show(cause.validation, json)
        return 1
    if json:
        layers = [drop._asdict() for drop in result.worst_layers]
        terminal.say_json(asdict(result) | {"worst_layers": layers, "problems": result.problems})
    elif not quiet:
        terminal.say(*_lines(result), *([f"Wrote {report}"] if report else []))
    terminal.note(*terminal.problem_lines(result.problems))
    return 0 if result.ok else 1


def tasks() -> int:
    """List the ways in which a model's outputs can be decoded.

    Most are recognised. Name one where `compare` or `quantize` cannot tell:

    \b
     calibprep compare float.onnx int8.onnx set/ --task yolox
    """
    from calibprep.evaluation.tasks import TASKS

    for name, row in TASKS.items():
        terminal.say(f"{name}: {row.about}", f"  {row.outputs}")
    terminal.say(
        "",
        "N is the number of candidates, and C that of the classes.",
        "For any other model, --decode FILE.py:FUNCTION gets one sample's outputs, and returns",
        "a dict with one key: label, boxes, mask, points or embedding.",
    )
    return 0


def judgement_lines(result: Any) -> Iterator[str]:
    """Of any result with `summary`, `agreement`, `outputs` and `verdict`."""
    from calibprep.evaluation.verdict import MEANINGS

    yield from result.summary
    if result.agreement is None:
        yield "The outputs were not decoded, so there are only signal figures:"
        yield from (f"  {name}: {_figures(figures)}" for name, figures in result.outputs.items())
    word = result.verdict.upper() if result.verdict in ("doubtful", "broken") else result.verdict
    yield f"Verdict: {word}. {MEANINGS[result.verdict]}"


def _figures(figures: "OutputFigures") -> str:
    if figures.sqnr_db is None:
        return "cannot be compared value by value"
    by_column = figures.column_snr_db
    return f"SQNR {figures.sqnr_db:.1f} dB" + (
        "" if by_column is None else f", column SNR {by_column:.1f} dB"
    )


def _lines(result: "Comparison") -> Iterator[str]:
    yield from judgement_lines(result)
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
