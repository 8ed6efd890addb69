"""What `quantize` and `calibrate` share: their options, and how a verdict is shown."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from calibprep.cli import terminal
from calibprep.cli.options import NamedRecipe, argument, option
from calibprep.cli.validate import show
from calibprep.problems.wording import counted, some
from calibprep.system.shell import shell_word

if TYPE_CHECKING:
    from calibprep.evaluation.signal import OutputFigures
    from calibprep.quantization.study import Figures

Result = TypeVar("Result")

accuracy = partial(option, "Accuracy")
Model = Annotated[str, argument("MODEL.onnx", "The float model.")]
Set = Annotated[str, argument("SET", "The calibration set.")]

_MEANINGS = {
    "sound": "sound. The error is as small as in models that kept their accuracy.",
    "doubtful": "DOUBTFUL. Some models with this much error have lost accuracy.",
    "broken": "BROKEN. Do not ship it.",
    "cannot tell": "cannot tell for these outputs, or from so few images. Measure it with labels.",
}
_SHOWN_AS_THE_SET_IS_OPENED = ("remainder",)


@dataclass(frozen=True)
class Judging:
    float_layers: Annotated[
        str,
        accuracy(
            "--float-layers", "auto|N", "How many fragile layers stay in float. Default auto."
        ),
    ] = "auto"
    exclude: Annotated[
        list[str] | None,
        accuracy("--exclude", "NODE", "Keep this node in float too, or all that match '/head/*'."),
    ] = None
    check: Annotated[
        list[str] | None,
        accuracy("--check", "SOURCE", "Compare with float on photos that are not in the set."),
    ] = None
    transform: Annotated[
        str | None,
        accuracy("--transform", "FILE.py:FUNCTION", "For --check, if a transform made the set."),
    ] = None


def run(
    job: Callable[..., Result],
    model: str,
    judging: Judging,
    preprocessing: NamedRecipe,
    as_json: bool,
    quiet: bool,
) -> Result | None:
    """None if the set has errors, which are then shown."""
    from calibprep.cli.recipe_options import request_from, transform_from
    from calibprep.decoding import lift_pillow_limit
    from calibprep.quantization.samples import UnusableSet

    lift_pillow_limit()
    recipe = request_from(preprocessing)
    try:
        with terminal.progress_bar(quiet) as progress, terminal.users_code():
            return job(
                float_layers=judging.float_layers,
                exclude=judging.exclude or (),
                check=judging.check,
                transform=transform_from(judging.transform),
                recipe=recipe,
                progress=progress,
            )
    except UnusableSet as cause:
        show(cause.validation, as_json)
        return None


def finish(result: "Figures", facts: dict[str, Any] | None, strict: bool) -> int:
    """Print the JSON if there is any, and the warnings last, where they are seen."""
    has_failed = strict and bool(result.problems)
    if facts is not None:
        content = asdict(result) | facts
        content["worst_layers"] = [drop._asdict() for drop in result.worst_layers]
        content["problems"] = result.problems
        terminal.say_json({"ok": not has_failed, **content})
    unshown = [p for p in result.problems if p.code not in _SHOWN_AS_THE_SET_IS_OPENED]
    terminal.note(*terminal.problem_lines(unshown))
    return 1 if has_failed else 0


def layer_lines(result: "Figures") -> Iterator[str]:
    images = counted(result.calibration_images, "image")
    yield f"  {counted(result.layers, 'layer')} in INT8, with ranges by {result.method} on {images}"
    if result.float_layers:
        share = f"{result.float_share:.0%} of the multiply-adds"
        yield f"  {len(result.float_layers):,} in float, with {share}: {some(result.float_layers)}"
    else:
        yield "  none in float, so 0% of the multiply-adds"


def verdict_lines(result: "Figures", subject: str) -> Iterator[str]:
    images = counted(result.images, "image")
    if result.checked_on_the_set:
        yield f"{subject} against float, on {images} of the set itself (--check SOURCE is fairer):"
    else:
        yield f"{subject} against float, on {images} that are not in the set:"
    for name, figures in result.outputs.items():
        yield f"  {name}: {', '.join(_phrases(figures))}"
    yield f"Verdict: {_MEANINGS[result.verdict]}"
    if result.verdict != "sound" and result.worst_layers:
        yield "The error grows most at:"
        for name, before, after in result.worst_layers:
            yield f"  {name}: SQNR falls from {before:.1f} to {after:.1f} dB"
        yield "To leave these in float, add:"
        yield "  " + " ".join(f"--exclude {shell_word(drop.layer)}" for drop in result.worst_layers)
    yield "This cannot see a wrong recipe, as both get the same input. `calibprep match` can."


def _phrases(figures: "OutputFigures") -> Iterator[str]:
    if figures.sqnr_db is None:
        yield "cannot be compared value by value"
        return
    if figures.kind != "other":  # a guess that sets the thresholds, so the user must see it
        yield f"judged as {'an embedding' if figures.kind == 'embedding' else figures.kind}"
    if figures.column_snr_db is not None:
        yield f"column SNR {figures.column_snr_db:.1f} dB"
    yield f"SQNR {figures.sqnr_db:.1f} dB"
    if figures.top1_agreement is not None:
        yield f"top-1 agreement {figures.top1_agreement:.0%}"
    if figures.cosine_similarity is not None:
        yield f"cosine similarity {figures.cosine_similarity:.3f}"
