"""TensorRT's version numbers, and what takes our files to an engine: trtexec and DeepStream."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from calibprep.formats.axes import layout_of
from calibprep.problems import Problem, StrPath, UsageError, warning
from calibprep.problems.wording import dimensions, spell
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import CHANNELS
from calibprep.system.arrays import UNNAMED, Input, Shape
from calibprep.system.shell import sh_word
from calibprep.targets.handover import Pixels, pixels_of

if TYPE_CHECKING:
    from calibprep.models.graph import Graph

_FIND_THE_VERSION = (
    "On the board, `dpkg -l | grep libnvinfer` shows it, such as 8.5.2. Then give --tensorrt 8.5.2."
)
_OLDEST, _FIRST_WITH_SIX_DIGITS, _FIRST_WITHOUT_CACHES = 5, 10, 11

# Before 8.4, trtexec gives the builder 16 MiB, too little for many layers. 10 refuses the flag.
_FIRST_WITH_WHOLE_WORKSPACE = 8400
_WORKSPACE = "--workspace=1024"
WORKSPACE_ADVICE = f"With TensorRT 8.0 or 8.2, add {_WORKSPACE}."


# TensorRT's version numbers, and the commands that take our files to an engine.


def version_number(given: object) -> int:
    """As a cache's header has it: 8.5.2 is 8502, and 10.3.0 is 100300."""
    if given is None:
        message = "--tensorrt is missing: the version of TensorRT that will read the cache"
        raise UsageError(message, _FIND_THE_VERSION)
    text, number = str(given).strip(), 0
    # A package's version goes on, as in 8.5.2.2-1+cuda11.4.
    if dotted := re.fullmatch(r"v?(\d\d?)\.(\d\d?)\.(\d\d?)([-.+].*)?", text):
        major, minor, patch = map(int, dotted.groups()[:3])
        number = major * (10_000 if major >= _FIRST_WITH_SIX_DIGITS else 1000) + minor * 100 + patch
    elif re.fullmatch(r"[1-9](\d{3}|\d{5})", text):
        number = int(text)
    elif re.fullmatch(r"(1[1-9])(\.\d+)?", text):
        number = int(text.partition(".")[0]) * 10_000
    if major_version(number) < _OLDEST:
        message = f"--tensorrt is {text!r}, expected a whole version, such as 8.5.2 or 8502"
        raise UsageError(message, _FIND_THE_VERSION)
    if major_version(number) >= _FIRST_WITHOUT_CACHES:
        hint = "Use `calibprep quantize MODEL.onnx SET -o INT8.onnx --for tensorrt` instead."
        raise UsageError(f"TensorRT {major_version(number)} reads no calibration cache", hint)
    return number


def major_version(number: int) -> int:
    return number // (10_000 if number >= 10_000 else 1000)


def command_for_cache(
    model: StrPath, cache: StrPath, shapes: Mapping[str, Shape], version: int
) -> str:
    """With --fp16, so that the layers which have no scales do not fall back to float32."""
    flags = ["--int8", "--fp16", f"--calib={Path(cache).name}"]
    if version < _FIRST_WITH_WHOLE_WORKSPACE:
        flags.append(_WORKSPACE)
    return _trtexec(model, flags, shapes)


def commands_for_qdq(model: StrPath, shapes: Mapping[str, Shape]) -> dict[str, str]:
    """TensorRT 11 takes every precision from the model, and refuses the flags."""
    return {
        "8 to 10": _trtexec(model, ["--int8", "--fp16"], shapes),
        "11": _trtexec(model, [], shapes),
    }


def dynamic_shapes(graph: "Graph", fed: Mapping[str, Shape]) -> dict[str, Shape]:
    """For --shapes, without which trtexec takes 1 for a free side.

    It refuses the flag for a model of fixed shape. With --calib it looks up every input there.
    """
    sides = [graph.input_form(name)[0] for name in graph.inputs]
    is_dynamic = any(each is None or None in each for each in sides)
    return {name: fed[name] for name in graph.inputs} if is_dynamic else {}


def engine_name(model: StrPath) -> str:
    return f"{Path(model).stem}.engine"


def shapes_value(shapes: Mapping[str, Shape]) -> str:
    return by_input({name: dimensions(shape) or "scalar" for name, shape in shapes.items()})


def by_input(values: Mapping[str, str]) -> str:
    """NAME:VALUE for each. trtexec splits at colons, unless the name is in single quotes."""
    return ",".join(
        f"'{name}':{value}" if ":" in name + value else f"{name}:{value}"
        for name, value in values.items()
    )


def _trtexec(model: StrPath, flags: list[str], shapes: Mapping[str, Shape]) -> str:
    """To be run on the device, in the folder that the files were copied to."""
    words = ["trtexec", f"--onnx={Path(model).name}", *flags]
    if shapes:
        words.append(f"--shapes={shapes_value(shapes)}")
    return " ".join(map(sh_word, [*words, f"--saveEngine={engine_name(model)}"]))


# The lines for nvinfer's config, and the preprocessing that nvinfer cannot do.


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
