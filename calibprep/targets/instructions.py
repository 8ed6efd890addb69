"""The command or settings that hand a set to its tool, with mean and std in the tool's units."""

import os
from pathlib import Path

from calibprep.models.model import Model
from calibprep.recipes.recipe import Recipe
from calibprep.targets import lists
from calibprep.targets.handover import Feed, Handover, Pixels
from calibprep.targets.storage import Column, archive_for, file_names
from calibprep.targets.table import Target

_UNKNOWN_VALUES = ["MEAN"], ["STD"], ["1/STD"]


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
    archive, feeds = archive_for(target, columns), []
    for column, file_name in zip(columns, file_names(target, columns, 0), strict=True):
        served = column.served
        wanted = model.input_named(served.name) if model else None
        holds_pixels = target.normalises == "tool" and column.format == target.format
        feed = Feed(
            name=wanted.name if wanted else served.name or "INPUT_NAME",
            shape=(batch_size, *served.shape),
            first_file=folder / (archive or file_name),
            is_reordered=served.layout != column.stored.layout,
            is_dynamic=bool(wanted and None in wanted.shape),
            pixels=_pixels(column, recipe if column.by_recipe else None) if holds_pixels else None,
        )
        feeds.append(feed)
    listing = folder / lists.NAME
    if target.lines == "absolute":
        listing = Path(os.path.realpath(listing))
    path = str(model) if model else None
    given = Handover(folder, listing, count, file_count, batch_size, feeds, path, recipe)
    lines = list(target.instructions(given))
    has_gaps = any(feed.pixels and feed.pixels.mean == ["MEAN"] for feed in feeds)
    if has_gaps and target.values != "uff-ssd":
        remedy = " A --preset or --scale fills them in." if recipe else ""
        lines.append(f"# MEAN and STD are your model's, for pixels of 0..255.{remedy}")
    return lines


def _pixels(column: Column, recipe: Recipe | None) -> Pixels:
    height, width, channel_count = column.served.in_layout("nhwc").shape
    # Without a recipe the channels are in the model's order already, which "rgb" leaves alone.
    channels = recipe.channels if recipe else "gray" if channel_count == 1 else "rgb"
    values = _in_pixel_units(recipe) if recipe and recipe.dtype else _UNKNOWN_VALUES
    return Pixels(width, height, channels, column.served.layout or "nchw", *values)


def _in_pixel_units(recipe: Recipe) -> tuple[list[str], list[str], list[str]]:
    scale = recipe.scale or 1
    return (
        [_decimal(mean / scale) for mean in recipe.mean],
        [_decimal(std / scale) for std in recipe.std],
        [_decimal(scale / std) for std in recipe.std],
    )


def _decimal(number: float) -> str:
    """Always with a point: RKNN refuses a list that mixes whole numbers and floats."""
    return repr(float(f"{number:.9g}"))
