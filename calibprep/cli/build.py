"""`calibprep build`, `convert` and `relist`, and the lists of their presets and targets."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import terminal
from calibprep.cli.options import (
    BatchSize,
    Exclude,
    Extra,
    Json,
    Number,
    Quiet,
    RecipeOptions,
    SampleFlags,
    Switch,
    Target,
    Text,
    argument,
    choosing,
    common,
    rare,
)
from calibprep.problems import UsageError
from calibprep.problems.wording import counted

if TYPE_CHECKING:
    from calibprep.building.assembly import BuildResult


@dataclass(frozen=True)
class BuildFlags(SampleFlags, RecipeOptions):
    exclude: Exclude = None
    shares: Annotated[Text, choosing("--shares", "70,30", "Each source's part of the count.")] = (
        None
    )
    like: Annotated[Text, choosing("--like", "SET", "Build that set again.")] = None
    strict: Annotated[Switch, choosing("--strict", None, "Stop at a bad file; do not skip.")] = None
    workers: Annotated[Number, rare("--workers", "N", "The cores to use (all).")] = None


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
    samples: BuildFlags,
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
    from calibprep.decoding import lift_pillow_limit

    lift_pillow_limit()
    guard = terminal.users_code() if samples.transform else nullcontext()
    return _write(partial(from_images.build, sources), output, samples, guard)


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
    from calibprep.cli.recipe_options import constants_from

    job = partial(from_samples.convert, data, extra=constants_from(extra))
    return _write(job, output, preprocessing, nullcontext())


def relist(path: Annotated[str, argument("SET", "A set that calibprep built.")]) -> int:
    """Rewrite a set's list.txt, after the set has moved.

    Some tools need a list of absolute paths, which is wrong once the set lies elsewhere.

    \b
     calibprep relist calib
    """
    from pathlib import Path

    from calibprep.sets.manifest import read
    from calibprep.system.files import write_whole
    from calibprep.targets.rules import LIST_NAME

    folder = Path(path)
    if not folder.is_dir():
        raise UsageError("no such folder", "Give a set that calibprep built.", folder)
    content = read(folder)
    listing = content.encoded_list(folder)
    write_whole(folder / LIST_NAME, listing)
    terminal.say(f"Wrote {counted(len(listing.splitlines()), 'line')} to {folder / LIST_NAME}")
    return 0


def _write(
    job: Callable[..., "BuildResult"],
    output: OutputOptions,
    flags: RecipeOptions,
    guard: AbstractContextManager[None],
) -> int:
    from calibprep.cli.recipe_options import data_keywords
    from calibprep.cli.summary import next_steps, skip_lines, summary
    from calibprep.models.model import optional_model

    model = optional_model(flags.model)
    options = {name: getattr(output, name) for name in ("format", "target", "batch_size", "force")}
    options |= data_keywords(flags) | {"model": model}
    with terminal.progress_bar(output.quiet) as progress, guard:
        result = job(output.folder, **options, progress=progress)
    content = result.manifest
    steps = next_steps(result, content, model)
    terminal.note(*skip_lines(result.skipped, has_summary=not (output.json or output.quiet)))
    terminal.note(*terminal.problem_lines(result.warnings))
    if output.json:
        facts = {key: value for key, value in vars(result).items() if key != "manifest"}
        terminal.say_json({"ok": True, **facts, "sources": content.sources, "next": steps})
    elif not output.quiet:
        terminal.say(*summary(result, content), "Next:", *(f"  {step}" for step in steps))
    return 0


# `calibprep presets` and `calibprep targets`.


def presets() -> int:
    """List the presets, and what each does.

    Give one to build, validate or report:

    \b
     calibprep build photos/ -o calib --preset yolox --size 416
    """
    from calibprep.recipes.description import canvas_in_words, values_in_words
    from calibprep.recipes.presets import PRESETS
    from calibprep.recipes.recipe import Recipe

    for name, row in PRESETS.items():
        terminal.say(f"{name}: {row.about}")
        if row.fields:
            recipe = Recipe.preset(name)
            terminal.say(f"  {canvas_in_words(recipe)}", f"  {values_in_words(recipe)}")
        if row.aliases:
            terminal.say(f"  also called {', '.join(row.aliases)}")
    terminal.say("", "--size gives any of them another size.")
    terminal.say("opencv-linear is known to equal OpenCV on x86-64 only.")
    return 0


def targets() -> int:
    """List the tools that `build --for` writes for.

    After the build, it prints the command for that tool:

    \b
     calibprep build photos/ -o calib --preset yolov8 --for rknn
    """
    from calibprep.targets import table

    for name, row in table.TARGETS.items():
        facts = [
            f"one {row.format} file" if row.per_file == "all" else f"{row.format} files",
            row.archive and "in a zip archive",
            row.layout and row.layout.upper(),
            "pixels, which the tool normalises"
            if row.normalises == "tool"
            else "normalised values",
            row.lines and f"a list of {'absolute paths' if row.lines == 'absolute' else row.lines}",
            row.advised and f"{row.advised:,} images or more",
        ]
        terminal.say(f"{name}: {row.about}", f"  {'; '.join(str(fact) for fact in facts if fact)}")
    return 0
