"""The lines for nvinfer's config, and the preprocessing that nvinfer cannot do."""

from collections.abc import Iterator
from pathlib import Path

from calibprep.formats.axes import layout_of
from calibprep.problems import Problem, StrPath, warning
from calibprep.problems.wording import spell
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import CHANNELS
from calibprep.system.arrays import UNNAMED, Input, Shape
from calibprep.targets.handover import Pixels, pixels_of
from calibprep.targets.trtexec import engine_name


def config_lines(
    model: StrPath, cache: StrPath, image_shape: Shape | None, recipe: Recipe | None
) -> list[str]:
    """For the [property] group, which counts paths from its own folder. The shape is a batch's."""
    lines = [
        f"onnx-file={Path(model).name}",
        *int8_lines(Path(cache).name),
        "# The engine from trtexec. One that nvinfer builds runs the float layers in FP32.",
        f"model-engine-file={engine_name(model)}",
    ]
    if image_shape is None or len(image_shape) != 4:
        return lines
    batch_size, shape = image_shape[0], image_shape[1:]
    layout = recipe.layout if recipe else layout_of(shape)
    pixels = pixels_of(Input(UNNAMED, shape, "float32", layout), recipe)
    lines.append(f"batch-size={batch_size}")
    if recipe is None:
        remark = "# Set net-scale-factor, offsets and model-color-format to your preprocessing."
        return [*lines, *_size_lines(pixels), remark]
    lines += preprocessing_lines(pixels, recipe)
    return lines + [f"# {problem.message}." for problem in canvas_warnings(recipe)]


def int8_lines(cache: str) -> list[str]:
    return [f"int8-calib-file={cache}", "network-mode=1"]


def preprocessing_lines(pixels: Pixels, recipe: Recipe | None) -> Iterator[str]:
    yield from _size_lines(pixels)
    if len(set(pixels.norm)) > 1:
        yield "# nvinfer has one scale for all channels, so move the normalisation into the model."
    else:
        yield f"net-scale-factor={pixels.norm[0]}"
        yield f"offsets={';'.join(pixels.mean)}"
    yield f"model-color-format={CHANNELS.index(pixels.channels)}"
    if recipe:
        yield f"maintain-aspect-ratio={int(recipe.fit == 'letterbox')}"
        yield f"symmetric-padding={int(recipe.anchor == 'center')}"


def _size_lines(pixels: Pixels) -> Iterator[str]:
    """Without these a dynamic size fails to build. The channels come first in either layout."""
    yield f"infer-dims={pixels.channel_count};{pixels.height};{pixels.width}"
    if pixels.layout == "nhwc":
        yield "network-input-order=1"


def canvas_warnings(recipe: Recipe) -> Iterator[Problem]:
    if recipe.fit == "crop":
        message = "nvinfer cannot crop, so at inference it stretches the frame that this set crops"
        yield warning("target-canvas", "", message, "Give --fit stretch or --fit letterbox.")
    if recipe.fit == "letterbox" and any(recipe.fill):
        message = f"nvinfer pads with 0 at inference, but this set's fill is {spell(recipe.fill)}"
        yield warning("target-canvas", "", message, "Give --fill 0.")
