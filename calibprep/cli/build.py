"""The commands that write a set: `build`, `convert` and `relist`."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import terminal
from calibprep.cli.options import (
    BatchSize,
    Extra,
    Json,
    Quiet,
    RecipeOptions,
    Target,
    Text,
    argument,
    common,
    option,
    rare,
)
from calibprep.problems import UsageError
from calibprep.problems.wording import counted

if TYPE_CHECKING:
    from calibprep.building.assembly import BuildResult
    from calibprep.models.model import Model

_choice = partial(option, "Which images")
_regions = partial(option, "Boxes and tiles")

_Number = int | None
_Names = list[str] | None
_Switch = bool | None  # None unless it is given, so that --like can tell


@dataclass(frozen=True)
class ChoiceOptions:
    count: Annotated[
        Text, common("--count", "N|all", "How many samples. By default 512, or all if fewer.")
    ] = None
    seed: Annotated[_Number, _choice("--seed", "N", "Another seed takes other images.")] = None
    select: Annotated[Text, _choice("--select", "HOW", "random (default), first, balanced.")] = None
    split: Annotated[Text, _choice("--split", "NAME", "Such as train2017 (validation).")] = None
    categories: Annotated[_Names, _choice("--category", "NAME", "Only this class. Repeatable.")] = (
        None
    )
    exclude: Annotated[
        _Names,
        _choice(
            "--exclude", "PATTERN|SET", "Leave out these names, or that set's images. Repeatable."
        ),
    ] = None
    shares: Annotated[Text, _choice("--shares", "70,30", "Each source's part of the count.")] = None
    like: Annotated[Text, _choice("--like", "SET", "Build that set again, as it was built.")] = None
    images: Annotated[Text, _choice("--images", "DIR", "Where a data set's images are.")] = None
    strict: Annotated[_Switch, _choice("--strict", None, "Stop at a bad file; do not skip.")] = None
    boxes: Annotated[Text, _regions("--boxes", "tight|aspect", "One sample for each box.")] = None
    box_margin: Annotated[Text, _regions("--box-margin", "F", "Grow boxes by this factor (1).")] = (
        None
    )
    tiles: Annotated[
        Text, _regions("--tiles", "WxH", "One sample for each tile of this size in pixels.")
    ] = None
    min_box: Annotated[_Number, rare("--min-box", "N", "Skip smaller boxes (16).")] = None
    tile_overlap: Annotated[Text, rare("--tile-overlap", "F", "The tiles' overlap (0.2).")] = None
    licenses: Annotated[
        _Names, rare("--license", "ID", "Only this COCO licence id. Repeatable.")
    ] = None
    keep_duplicates: Annotated[_Switch, rare("--keep-duplicates", None, "Keep equal files.")] = None
    keep_blank: Annotated[_Switch, rare("--keep-blank", None, "Keep black or flat frames.")] = None
    max_pixels: Annotated[_Number, rare("--max-pixels", "N", "Skip larger images.")] = None
    min_side: Annotated[_Number, rare("--min-side", "N", "Skip narrower images.")] = None
    workers: Annotated[_Number, rare("--workers", "N", "The cores to use (all).")] = None


@dataclass(frozen=True)
class OutputOptions:
    folder: Annotated[str, common("-o --output", "SET", "The folder to write.")]
    target: Target = None
    format: Annotated[Text, common("--format", "FORMAT", "ppm or png for pixels, npy or raw.")] = (
        None
    )
    batch_size: BatchSize = None
    force: Annotated[bool, common("--force", None, "Replace a set that calibprep wrote.")] = False
    json: Json = False
    quiet: Quiet = False


def build(
    *,
    sources: Annotated[list[str], argument("SOURCE", "Where the images come from.")],
    output: OutputOptions,
    transform: Annotated[
        Text,
        option(
            "The model's preprocessing", "--transform", "FILE.py:FUNCTION", "Your own code for it."
        ),
    ] = None,
    preprocessing: RecipeOptions,
    extra: Extra = None,
    choice: ChoiceOptions,
) -> int:
    """Make a calibration set from images.

    A SOURCE is a folder, a COCO file, a YOLO data.yaml, a text list, a zip or tar
    file, a video, a quoted pattern such as "photos/*.jpg", or an s3:// URL.

    \b
     calibprep build coco/ -o calib --for tensorrt-ppm
     calibprep build photos/ -o calib --preset yolov8 --format npy
     calibprep build clip.mp4 -o calib --model net.onnx --scale 1/255 --for rknn
    """
    from calibprep.building import from_images
    from calibprep.cli import recipe_options
    from calibprep.decoding import lift_pillow_limit
    from calibprep.models.model import optional_model

    lift_pillow_limit()
    request, model = recipe_options.request_from(preprocessing), optional_model(preprocessing.model)
    options = dict(vars(choice))
    if choice.count and choice.count.isdecimal():
        options["count"] = int(choice.count[:30])
    if choice.tiles is not None:
        options["tiles"] = recipe_options.size_from("--tiles", choice.tiles)
    if transform and not request.is_empty:
        message = "--transform takes the place of a recipe, but recipe options are given too"
        raise UsageError(message, "Resize and normalise in the function, and leave those out.")
    guard = terminal.users_code() if transform else nullcontext()
    with terminal.progress_bar(output.quiet) as progress, guard:
        result = from_images.build(
            sources,
            output.folder,
            recipe_options.transform_from(transform) or request,
            format=output.format,
            target=output.target,
            force=output.force,
            batch_size=output.batch_size,
            extra=recipe_options.constants_from(extra),
            model=model,
            input=preprocessing.input,
            progress=progress,
            **options,
        )
    return _show(result, model, output)


def convert(
    *,
    data: Annotated[str, argument("DATA", "A set, or a file or folder of tensors made elsewhere.")],
    output: OutputOptions,
    preprocessing: RecipeOptions,
    extra: Extra = None,
) -> int:
    """Rewrite a set, or tensors made elsewhere, for another tool, without the photos.

    Nothing is resized again. The recipe options normalise a set of pixels, or
    say how tensors from elsewhere were normalised. The default format is npy.

    \b
     calibprep convert calib -o calib_hailo --for hailo
     calibprep convert tensors.npz -o calib --for qnn
    """
    from calibprep.building import from_samples
    from calibprep.cli import recipe_options
    from calibprep.models.model import optional_model

    model = optional_model(preprocessing.model)
    with terminal.progress_bar(output.quiet) as progress:
        result = from_samples.convert(
            data,
            output.folder,
            recipe_options.request_from(preprocessing),
            format=output.format,
            target=output.target,
            batch_size=output.batch_size,
            extra=recipe_options.constants_from(extra),
            model=model,
            input=preprocessing.input,
            force=output.force,
            progress=progress,
        )
    return _show(result, model, output)


def relist(path: Annotated[str, argument("SET", "A set that calibprep built.")]) -> int:
    """Rewrite a set's list.txt, after the set has moved.

    Some tools need a list of absolute paths, which is wrong once the set lies elsewhere.

    \b
     calibprep relist calib
    """
    from pathlib import Path

    from calibprep.sets.manifest import read
    from calibprep.system.files import write_whole
    from calibprep.targets import lists

    folder = Path(path)
    if not folder.is_dir():
        raise UsageError("no such folder", "Give a set that calibprep built.", folder)
    content = read(folder)
    listing = content.encoded_list(folder)
    write_whole(folder / lists.NAME, listing)
    terminal.say(f"Wrote {counted(len(listing.splitlines()), 'line')} to {folder / lists.NAME}")
    return 0


def _show(result: "BuildResult", model: "Model | None", output: OutputOptions) -> int:
    from calibprep.building.assembly import manifest_of
    from calibprep.cli.summary import next_steps, skip_lines, summary

    content = manifest_of(result)
    steps = next_steps(result, content, model)
    terminal.note(*skip_lines(result.skipped, has_summary=not (output.json or output.quiet)))
    terminal.note(*terminal.problem_lines(result.warnings))
    if output.json:
        facts = {key: value for key, value in vars(result).items() if not key.startswith("_")}
        terminal.say_json({"ok": True, **facts, "sources": content.sources, "next": steps})
    elif not output.quiet:
        terminal.say(*summary(result, content), "Next:", *(f"  {step}" for step in steps))
    return 0
