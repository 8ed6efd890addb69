"""What a tool must be told about a set."""

from pathlib import Path
from typing import NamedTuple

from calibprep.recipes.recipe import Recipe
from calibprep.system.arrays import Input

_UNKNOWN_VALUES = ["MEAN"], ["STD"], ["1/STD"]


class Pixels(NamedTuple):
    """An image that the tool normalises: (pixel - mean) / std, or (pixel - mean) * norm."""

    width: int
    height: int
    channels: str
    layout: str  # the model's
    mean: list[str]
    std: list[str]
    norm: list[str]

    @property
    def channel_count(self) -> int:
        return 1 if self.channels == "gray" else 3

    @property
    def has_values(self) -> bool:
        return (self.mean, self.std, self.norm) != _UNKNOWN_VALUES


class ToolInput(NamedTuple):
    """What a tool's command says of one input."""

    name: str
    shape: tuple[int, ...]  # of a batch, in the model's order
    first_file: Path
    layout: str | None  # the model's, if it has channels, rows and columns
    is_reordered: bool  # the files hold it channels last, and the model takes it channels first
    is_dynamic: bool  # the model leaves a side open
    pixels: Pixels | None  # None: the files hold finished values


class Handover(NamedTuple):
    folder: Path
    list_file: Path
    sample_count: int
    file_count: int
    batch_size: int
    inputs: list[ToolInput]
    model: str | None
    recipe: Recipe | None

    @property
    def pixels(self) -> Pixels:
        """For a tool that takes one input, and normalises it."""
        assert self.inputs[0].pixels
        return self.inputs[0].pixels


def pixels_of(image: Input, recipe: Recipe | None) -> Pixels:
    # Without a recipe the channels are in the model's order already, which "rgb" leaves alone.
    channels = recipe.channels if recipe else "gray" if image.channels == 1 else "rgb"
    values = _in_pixel_units(recipe) if recipe and recipe.dtype else _UNKNOWN_VALUES
    return Pixels(*image.size, channels, image.layout or "nchw", *values)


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
