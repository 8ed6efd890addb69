"""What `build` and `convert` say about the set that they wrote."""

from collections.abc import Iterator

from calibprep.building.assembly import BuildResult
from calibprep.models.model import Model
from calibprep.problems import tallied
from calibprep.problems.wording import counted, dimensions, some
from calibprep.recipes.description import canvas_in_words, values_in_words
from calibprep.sets.manifest import Manifest
from calibprep.system.shell import shell_path
from calibprep.targets.instructions import instructions


def summary(result: BuildResult, content: Manifest) -> Iterator[str]:
    recipe, (low, high) = content.recipe, result.value_range
    stored = f"{dimensions(result.shape)} {result.dtype}, values {low:.4g} to {high:.4g}"
    noun = "image" if recipe and not content.inputs else "sample"
    yield f"Wrote {counted(result.count, noun)} to {result.path}"
    if any(image.region for image in content.images):
        photos = counted(len({image.source for image in content.images}), "photo")
        yield f"  regions  {'tiles' if 'tiles' in content.choice else 'boxes'}, cut from {photos}"
    if content.sources:
        yield f"  sources  {', '.join(f'{n:,} from {name}' for name, n in content.sources.items())}"
    formats = "/".join(dict.fromkeys(column.format.upper() for column in content.columns))
    files = content.archive or f"{result.files:,} {formats}"
    files += ", with the main input" if len(content.inputs) > 1 else ""
    yield f"  files    {files} of {stored}"
    if recipe:
        yield f"  canvas   {canvas_in_words(recipe)}"
    batches = f"{result.count // content.batch_size:,} of {content.batch_size:,}"
    if recipe or content.transform:
        batches += f": {values_in_words(recipe) if recipe else f'made by {content.transform}'}"
    yield f"  batches  {batches}"
    for each in content.inputs:
        form = f"{dimensions(each.shape) or 'one'} {each.dtype}"
        yield f"  input    {each.name}: {form}" if each.name else f"  sample   {form}"
    if result.classes:
        absent = [name for name, count in result.classes.items() if not count]
        coverage = f"{len(result.classes) - len(absent):,} of {len(result.classes):,} covered"
        yield f"  classes  {coverage}" + (f"; absent: {some(absent)}" if absent else "")
    yield f"  skipped  {tallied(result.skipped) or 'none'}"


def next_steps(result: BuildResult, content: Manifest, model: Model | None) -> list[str]:
    if content.target:
        return instructions(
            content.tool,
            result.path,
            content.columns,
            recipe=content.recipe,
            count=result.count,
            file_count=result.files,
            batch_size=content.batch_size,
            model=model,
        )
    path, lacks_values = str(result.path), content.recipe and not content.recipe.dtype
    values = f", recipe=calibprep.Recipe.load({path!r}, scale=SCALE)" if lacks_values else ""
    return [
        f"calibprep report {shell_path(result.path)} -o report.html",
        f"# In Python: calibprep.BatchStream({path!r}{values})",
    ]
