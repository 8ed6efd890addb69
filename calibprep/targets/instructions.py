"""The command or settings that hand a set to its tool, with mean and std in the tool's units."""

import os
from pathlib import Path

from calibprep.models.model import Model
from calibprep.recipes.recipe import Recipe
from calibprep.targets import commands, lists
from calibprep.targets.handover import Handover, ToolInput, pixels_of
from calibprep.targets.storage import Column, archive_for, file_names
from calibprep.targets.table import Target


def instructions(
    target: Target,
    folder: Path,
    columns: list[Column],
    *,
    recipe: Recipe | None,
    count: int,
    file_count: int,
    batch_size: int,
    model: Model | None,
) -> list[str]:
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
                shape=(batch_size, *served.shape),
                first_file=folder / (archive or file_name),
                layout=served.layout,
                is_reordered=served.layout != column.stored.layout,
                is_dynamic=bool(wanted and None in wanted.shape),
                pixels=pixels_of(served, own_recipe) if holds_pixels else None,
            )
        )
    listing = folder / lists.NAME
    if target.lines == "absolute":
        listing = Path(os.path.realpath(listing))
    path = str(model) if model else None
    given = Handover(folder, listing, count, file_count, batch_size, inputs, path, recipe)
    lines = list(target.instructions(given))
    has_gaps = any(one.pixels and not one.pixels.has_values for one in inputs)
    if has_gaps and target.values != "uff-ssd":
        remedy = " A --preset or --scale fills them in." if recipe else ""
        lines.append(f"# MEAN and STD are your model's, for pixels of 0..255.{remedy}")
    return [*lines, *commands.comparison(given, target.result)]
