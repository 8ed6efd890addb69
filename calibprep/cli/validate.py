"""`calibprep validate` and `calibprep report`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import terminal
from calibprep.cli.options import (
    BatchSize,
    Json,
    Quiet,
    RecipeOptions,
    Strict,
    Target,
    Text,
    argument,
    common,
    option,
)

if TYPE_CHECKING:
    from calibprep.validation import Validation

Data = Annotated[str, argument("PATH", "A set, a folder of data files, their list, or one file.")]
_cache = partial(option, "For a TensorRT cache")


def validate(
    *,
    path: Data,
    target: Target = None,
    batch_size: BatchSize = None,
    tensorrt: Annotated[Text, _cache("--tensorrt", "VERSION", "The version that reads it.")] = None,
    against: Annotated[
        Text, _cache("--against", "SET", "Compare its ranges with those of this data.")
    ] = None,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    preprocessing: RecipeOptions,
) -> int:
    """Find every problem in a set or a TensorRT cache, whoever made it.

    Given the model's preprocessing, it also checks that the values are the model's.

    \b
     calibprep validate old_ppms/ --for tensorrt-ppm
     calibprep validate tensors.npy --preset torchvision
     calibprep validate model.cache --model net.onnx --tensorrt 8.5.2
    """
    from calibprep import checking

    with terminal.progress_bar(quiet) as progress:
        validation = checking.validate(
            path,
            **vars(preprocessing),
            target=target,
            batch_size=batch_size,
            tensorrt=tensorrt,
            against=against,
            strict=strict,
            progress=progress,
        )
    if not quiet and not json:
        terminal.say(*validation.scope)
    if validation.problems or json or not quiet:
        show(validation, json)
    return 0 if validation.ok else 1


def report(
    *,
    path: Data,
    page: Annotated[
        str, common("-o --output", "FILE", "An .html page, or a .png of the images alone.")
    ],
    target: Target = None,
    batch_size: BatchSize = None,
    quiet: Quiet = False,
    preprocessing: RecipeOptions,
) -> int:
    """Show a set's problems, and what the model will see, on one page.

    It takes the same data as `validate`. The page is one file that needs no network.

    \b
     calibprep report calib -o report.html
     calibprep report tensors/ -o sheet.png --preset yolox --size 416
    """
    from calibprep import checking

    with terminal.progress_bar(quiet) as progress:
        validation = checking.report(
            path,
            page,
            **vars(preprocessing),
            target=target,
            batch_size=batch_size,
            progress=progress,
        )
    if not quiet:
        terminal.say(f"Wrote {page}", validation.verdict)
    return 0


def show(validation: "Validation", as_json: bool) -> None:
    if as_json:
        facts = {"problems": validation.problems, "repair": validation.repair}
        terminal.say_json({"ok": validation.ok, **facts})
        return
    terminal.say(*terminal.problem_lines(validation.problems), validation.verdict)
    if repair := validation.repair:
        gap = ", with your original data as SOURCE" if " SOURCE -o " in repair else ""
        terminal.say(f"To repair it{gap}:", f"  {repair}")
