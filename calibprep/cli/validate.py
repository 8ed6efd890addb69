"""`calibprep validate` and `calibprep report`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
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
    option,
    output,
)
from calibprep.problems.wording import counted, dimensions

if TYPE_CHECKING:
    from calibprep.sets.inventory import Expected, Inventory
    from calibprep.validation import Validation

Data = Annotated[str, argument("PATH", "A set, a folder of data files, their list, or one file.")]
_cache = partial(option, "For a TensorRT cache")


def validate(
    *,
    path: Data,
    target: Target = None,
    batch_size: BatchSize = None,
    tensorrt: Annotated[Text, _cache("--tensorrt", "VERSION", "The one that will read it.")] = None,
    against: Annotated[
        Text, _cache("--against", "SET", "Compute its ranges again from this.")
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
    from calibprep.checking import is_meant_as_cache
    from calibprep.tensorrt.cache_checks import validate_cache
    from calibprep.validation import examine

    expected = _expectation(preprocessing, target, batch_size)
    with terminal.progress_bar(quiet) as progress:
        if is_meant_as_cache(path, tensorrt, against):
            known = {"model": preprocessing.model, "tensorrt": tensorrt, "against": against}
            validation = validate_cache(path, **known, recipe=expected.fields, progress=progress)
            inventory = None
        else:
            validation, inventory = examine(path, expected, progress)
    validation = replace(validation, _is_strict=strict)
    if inventory and not quiet and not json:
        terminal.say(*_what_was_checked(path, inventory, expected))
    if validation.problems or json or not quiet:
        show(validation, json)
    return 0 if validation.ok else 1


def report(
    *,
    path: Data,
    page: Annotated[
        str, output("-o --output", "FILE", "An .html page, or a .png of the images alone.")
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
    from calibprep.report import write_report

    expected = _expectation(preprocessing, target, batch_size)
    with terminal.progress_bar(quiet) as progress:
        validation = write_report(path, Path(page), expected, progress)
    if not quiet:
        terminal.say(f"Wrote {page}", validation.verdict)
    return 0


def show(validation: "Validation", as_json: bool) -> None:
    if as_json:
        facts = {"problems": validation.problems, "repair": validation.repair}
        terminal.say_json({"ok": validation.ok, **facts})
        return
    terminal.say(*terminal.problem_lines(validation.problems), validation.verdict)
    if validation.repair:
        gap = ", with your original data as SOURCE" if validation._needs_source else ""
        terminal.say(f"To repair it{gap}:", f"  {validation.repair}")


def _what_was_checked(path: str, inventory: "Inventory", expected: "Expected") -> Iterator[str]:
    from calibprep.validation.fitness import stored_values

    noun = "image" if inventory.layout and not inventory.others else "sample"
    samples = counted(sum(file.apparent_count for file in inventory.files), noun)
    files = [file for each in inventory.inputs for file in each.files]
    formats = "/".join(sorted({file.format.upper() for file in files}))
    size = dimensions(inventory.size if inventory.layout else inventory.shape)
    where = f"{counted(len(files), f'{formats} file')} of {path}"
    yield f"Checked {samples} in {where} against {size} ({inventory.size_from})"
    if inventory.channels in (1, 3) and stored_values(inventory, expected) is None:
        yield "Values are only compared with each other. A --preset checks more."


def _expectation(options: RecipeOptions, target: str | None, batch_size: int | None) -> "Expected":
    from calibprep.cli.recipe_options import stated_fields
    from calibprep.models.model import inputs_at, likely_image
    from calibprep.sampling.shaping import batch_size_for
    from calibprep.sets.inventory import Expected
    from calibprep.targets.table import target_named

    inputs = inputs_at(options.model)
    image = likely_image(inputs, options.input)
    return Expected(
        stated_fields(options, image),
        target_named(target) if target else None,
        batch_size_for([image] if image else [], batch_size),
        image.name if image else options.input,
        inputs,
    )
