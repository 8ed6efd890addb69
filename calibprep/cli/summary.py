"""What `build` and `convert` say about the set that they wrote."""

import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from calibprep.building.assembly import BuildResult
from calibprep.cli.terminal import problem_lines
from calibprep.formats import FORMATS
from calibprep.models.model import Model
from calibprep.problems import Problem
from calibprep.problems.wording import counted, dimensions, some
from calibprep.recipes.description import canvas_in_words, values_in_words
from calibprep.sampling.picking import ROUTINE_SKIPS, skips_in_words
from calibprep.sets.manifest import Manifest
from calibprep.system.shell import shell_path
from calibprep.targets import commands
from calibprep.targets.handover import Handover, ToolInput, pixels_of
from calibprep.targets.rules import LIST_NAME, archive_for, file_names, main_column


def summary(result: BuildResult, content: Manifest) -> Iterator[str]:
    recipe = content.recipe
    noun = "image" if recipe and not content.inputs else "sample"
    yield f"Wrote {counted(result.count, noun)} to {result.path}"
    if any(image.region for image in content.images):
        photos = counted(len({image.source for image in content.images}), "photo")
        yield f"  regions  {'tiles' if 'tiles' in content.choice else 'boxes'}, cut from {photos}"
    if content.sources:
        yield f"  sources  {', '.join(f'{n:,} from {name}' for name, n in content.sources.items())}"
    yield f"  files    {_files_in_words(result, content)}"
    if recipe:
        yield f"  canvas   {canvas_in_words(recipe)}"
    batches = f"{result.count // content.batch_size:,}, each of {counted(content.batch_size, noun)}"
    if recipe or content.transform:
        batches += f": {values_in_words(recipe) if recipe else f'made by {content.transform}'}"
    yield f"  batches  {batches}"
    for each in content.inputs:
        form = f"{dimensions(each.shape) or 'one'} {each.dtype}"
        yield f"  input    {each.name}: {form}" if each.name else f"  sample   {form}"
    if classes := _classes_asked_for(content):
        absent = [name for name in classes if not content.classes[name]]
        coverage = f"{len(classes) - len(absent):,} of {len(classes):,} covered"
        yield f"  classes  {coverage}" + (f"; absent: {some(absent)}" if absent else "")
    if result.skipped:
        yield f"  skipped  {_with_an_example(result.skipped)}"


def skip_lines(skipped: list[Problem], has_summary: bool) -> Iterator[str]:
    """For stderr. Routine skips get one line in all, which is the summary's if that is shown."""
    routine = [problem for problem in skipped if problem.code in ROUTINE_SKIPS]
    yield from problem_lines((p for p in skipped if p.code not in ROUTINE_SKIPS), "skipped")
    if routine and not has_summary:
        yield f"skipped {_with_an_example(routine)}"


def _with_an_example(skipped: list[Problem]) -> str:
    example = next((problem for problem in skipped if problem.code in ROUTINE_SKIPS), None)
    return skips_in_words(skipped) + (f", such as {example}" if example else "")


def _files_in_words(result: BuildResult, content: Manifest) -> str:
    """A picture's size is width x height. An array's axes are in another order, and are named."""
    formats = "/".join(dict.fromkeys(column.format.upper() for column in content.columns))
    files = content.archive or f"{result.files:,} {formats}"
    files += ", with the main input" if len(content.inputs) > 1 else ""
    main, (low, high) = main_column(content.columns), result.value_range
    form = f"{dimensions(result.shape)} {result.dtype}"
    if FORMATS[main.format].is_picture:
        form = f"{dimensions(main.stored.size)} pixels"
    elif main.by_recipe and main.stored.layout:
        form = f"{main.stored.layout.upper()} {form}"
    return f"{files} of {form}, values {low:.4g} to {high:.4g}"


def _classes_asked_for(content: Manifest) -> list[str]:
    """Without those that --category leaves out, and the class folders that --exclude names."""
    wanted = content.choice.get("categories") or content.classes
    parts = [part for pattern in content.choice.get("exclude", ()) for part in pattern.split("/")]
    patterns = [part for part in parts if part.strip("*")]
    return [
        name
        for name, count in content.classes.items()
        if name in wanted and (count or not any(fnmatch(name, each) for each in patterns))
    ]


def next_steps(result: BuildResult, content: Manifest, model: Model | None) -> list[str]:
    if content.target:
        return _instructions(result, content, model)
    path, lacks_values = str(result.path), content.recipe and not content.recipe.dtype
    values = f", recipe=calibprep.Recipe.load({path!r}, scale=SCALE)" if lacks_values else ""
    steps = [f"calibprep report {shell_path(path)} -o report.html"]
    if model and str(model).lower().endswith(".onnx") and not lacks_values:
        steps.append(f"calibprep quantize {shell_path(str(model))} {shell_path(path)} -o int8.onnx")
    return [*steps, f"# In Python: calibprep.BatchStream({path!r}{values})"]


def _instructions(result: BuildResult, content: Manifest, model: Model | None) -> list[str]:
    """The lines that hand a set to its tool, with mean and std in the tool's units."""
    target, columns, recipe, folder = content.tool, content.columns, content.recipe, result.path
    assert target.instructions
    archive, inputs = archive_for(target, columns), []
    for column, file_name in zip(columns, file_names(target, columns, 0), strict=True):
        served = column.served
        wanted = model.input_named(served.name) if model else None
        holds_pixels = target.normalises == "tool" and column.format == target.format
        own_recipe = recipe if column.by_recipe else None
        inputs.append(
            ToolInput(
                name=wanted.name if wanted else served.name or "INPUT_NAME",
                shape=(content.batch_size, *served.shape),
                first_file=folder / (archive or file_name),
                layout=served.layout,
                is_reordered=served.layout != column.stored.layout,
                is_dynamic=bool(wanted and None in wanted.shape),
                pixels=pixels_of(served, own_recipe) if holds_pixels else None,
            )
        )
    listing = folder / LIST_NAME
    if target.lines == "absolute":
        listing = Path(os.path.realpath(listing))
    path = str(model) if model else None
    given = Handover(
        folder, listing, result.count, result.files, content.batch_size, inputs, path, recipe
    )
    lines = list(target.instructions(given))
    has_gaps = any(one.pixels and not one.pixels.has_values for one in inputs)
    if has_gaps and target.values != "uff-ssd":
        remedy = " A --preset or --scale fills them in." if recipe else ""
        lines.append(f"# MEAN and STD are your model's, for pixels of 0..255.{remedy}")
    return [*lines, *commands.comparison(given, target.result)]
