"""What a tool must be told about a set, and about where a model should end."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from calibprep.models import heads
from calibprep.models.model import Model
from calibprep.problems import Problem, warning
from calibprep.recipes.recipe import Recipe
from calibprep.system.arrays import Input
from calibprep.system.shell import shell_path, shell_word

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
    values = in_pixel_units(recipe) if recipe and recipe.dtype else _UNKNOWN_VALUES
    return Pixels(*image.size, channels, image.layout or "nchw", *values)


def in_pixel_units(recipe: Recipe) -> tuple[list[str], list[str], list[str]]:
    """The mean, the std and 1 / std, for pixels from 0 to 255."""
    scale = recipe.scale or 1
    return (
        [_decimal(mean / scale) for mean in recipe.mean],
        [_decimal(std / scale) for std in recipe.std],
        [_decimal(scale / std) for std in recipe.std],
    )


def _decimal(number: float) -> str:
    """Always with a point: RKNN refuses a list that mixes whole numbers and floats."""
    return repr(float(f"{number:.9g}"))


# How each tool is told to end a model early, before scores and coordinates are joined.


class Cut(NamedTuple):
    model: str
    inputs: list[str]
    tensors: list[str]
    nodes: list[str]  # those that make the tensors


def head_warnings(model: Model, in_its_words: Callable[[Cut], str]) -> list[Problem]:
    if model.format != "onnx" or model.structure.is_quantized:
        return []
    graph = model.structure
    if not (joins := heads.mixing_joins(graph)):
        return []
    tensors = heads.ends_before(graph, joins)
    nodes = list(dict.fromkeys(graph.producers[name].name for name in tensors))
    cut = Cut(str(model), list(graph.inputs), tensors, nodes)
    message = (
        f"joins scores from 0 to 1 with coordinates in {joins[0]!r}. If the tool gives them one "
        "INT8 scale, the scores are rounded away"
    )
    hint = (
        "Cut the head off, and compute it in float in your program. `calibprep compare` takes the "
        f"cut model. To cut it, use {in_its_words(cut)}"
    )
    return [warning("mixed-output", str(model), message, hint)]


def with_onnx(cut: Cut) -> str:
    """For any tool, as this writes a new file."""
    return f"`onnx.utils.extract_model({cut.model!r}, 'cut.onnx', {cut.inputs}, {cut.tensors})`"


def hailo(cut: Cut) -> str:
    return f"`hailo parser onnx {shell_path(cut.model)} --end-node-names {_words(cut.nodes)}`"


def rknn(cut: Cut) -> str:
    return f"`rknn.load_onnx(model={cut.model!r}, outputs={cut.tensors})`"


def onnx2tf(cut: Cut) -> str:
    return f"onnx2tf's `-onimc {_words(cut.tensors)}`"


def qnn(cut: Cut) -> str:
    return f"qnn-onnx-converter's `{_words(cut.tensors, '--out_node ')}`"


def qairt(cut: Cut) -> str:
    return f"qairt-converter's `{_words(cut.tensors, '--out_tensor_node ')}`"


def tpu_mlir(cut: Cut) -> str:
    return f"model_transform's `--output_names {shell_word(','.join(cut.tensors))}`"


def _words(names: list[str], flag: str = "") -> str:
    return " ".join(flag + shell_word(name) for name in names)
