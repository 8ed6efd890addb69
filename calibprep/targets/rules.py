"""What a target makes of a recipe, in which form it wants files and lists, and what it refuses."""

import codecs
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibprep.formats import FORMATS
from calibprep.problems import Problem, UsageError, error, one_of, warning
from calibprep.problems.wording import counted, dimensions, some, spell
from calibprep.recipes.description import values_in_words
from calibprep.recipes.fields import SCALE_HINT
from calibprep.recipes.recipe import Recipe, plain_pixels, values_of
from calibprep.recipes.values import in_channel_order
from calibprep.system.arrays import Input, image_among
from calibprep.targets import tensorrt
from calibprep.targets.table import PLAIN, Target, target_named

LIST_NAME = "list.txt"
_STEM_LENGTH = 6
_DATA_FILE = re.compile(r"\.(jpe?g|png|bmp|ppm|np[yz]|raw|bin)$", re.IGNORECASE)


def choose_target(name: str | None, format: str | None) -> Target:
    if name is None:
        return PLAIN[one_of("the format", format or "ppm", PLAIN)]
    target = target_named(name)
    if format not in (None, target.format):
        message = f"{name} sets are {target.format}, but the format is {format}"
        raise UsageError(message, "Leave the format out.")
    return target


def check_size(target: Target, size: tuple[int, int]) -> None:
    if target.size and target.size != size:
        message = f"{target.about} reads only {dimensions(target.size)}, not {dimensions(size)}"
        raise UsageError(message, "For a model of another size, leave --for out.")


def stored_form(target: Target, recipe: Recipe) -> Recipe:
    """The recipe whose tensors go to disk."""
    check_size(target, (recipe.width, recipe.height))
    if FORMATS[target.format].is_picture:
        is_grey = recipe.channels == "gray" and target.format == "png"
        return replace(plain_pixels(recipe), layout="nhwc", channels="gray" if is_grey else "rgb")
    if target.normalises == "tool":
        recipe = plain_pixels(recipe)
        if target.dtype == "float32":
            recipe = replace(recipe, dtype="float32", scale=1)
    elif recipe.dtype is None:
        hint = f"{SCALE_HINT} For plain pixels, give --dtype uint8."
        raise UsageError(
            f"{target.format} files hold normalised values, but the recipe has no scale", hint
        )
    if target.dtype not in (None, recipe.dtype):
        message = f"{target.about} reads {target.dtype}, but the recipe gives {recipe.dtype}"
        raise UsageError(message, "Give --dtype float32, and the model's values.")
    return replace(recipe, layout=target.layout or recipe.layout)


def images_per_file(target: Target, batch_size: int) -> int | None:
    """None where one file holds them all."""
    if target.per_file == "image" and batch_size > 1:
        message = f"the batch size is {batch_size}, but this target quantizes at batch size 1"
        raise UsageError(message, "Leave it out, and export the model with a batch of 1.")
    if target.per_file == "all":
        return None
    return 1 if FORMATS[target.format].is_picture else batch_size


def value_warnings(target: Target, recipe: Recipe) -> list[Problem]:
    """Where the tool will not compute the recipe's values from our pixels."""
    problems: list[Problem] = []
    if target.about and target.normalises == "tool":
        problems += _pad_value_warnings(recipe)
    if target.values == "nvinfer":
        problems += _nvinfer_warnings(target, recipe)
    if target.values == "uff-ssd":
        problems += _ssd_warnings(recipe)
    return problems


def _pad_value_warnings(recipe: Recipe) -> Iterator[Problem]:
    if recipe.pad_value is None:
        return
    stand_in = values_of(recipe).of(in_channel_order(np.array([[recipe.fill]]), recipe.channels))
    if not np.allclose(stand_in, recipe.pad_value, atol=1e-6):
        message = f"no pixel gives the pad value {recipe.pad_value:g}, so the padding is "
        message += f"{spell(recipe.fill)}, the nearest colour"
        yield warning("target-values", "", message, "Pad with it at inference too.")


def _nvinfer_warnings(target: Target, recipe: Recipe) -> Iterator[Problem]:
    if len(set(recipe.std)) > 1:
        message = f"{target.about} has one scale for all channels, but the std differs by channel"
        raise UsageError(message, "Move the normalisation into the model, and give --std 1.")
    if any(recipe.mean):
        message = f"{target.about} misapplies offsets, so it will not see the recipe's values"
        hint = "Move the mean into the model, or build --for tensorrt and use `calibrate`."
        yield warning("target-values", "", message, hint)
    yield from tensorrt.canvas_warnings(recipe)


def _ssd_warnings(recipe: Recipe) -> Iterator[Problem]:
    slopes = [(recipe.scale or 2 / 255) / std for std in recipe.std]
    starts = [mean / std for mean, std in zip(recipe.mean, recipe.std, strict=True)]
    same = all(math.isclose(slope, 2 / 255, rel_tol=1e-4) for slope in slopes) and (
        recipe.scale is None or all(math.isclose(start, 1, rel_tol=1e-4) for start in starts)
    )
    if not same or (recipe.channels, recipe.layout) != ("rgb", "nchw"):
        message = f"the sample computes RGB NCHW 2/255 * pixel - 1, not {values_in_words(recipe)}"
        yield warning("target-values", "", message, "Check that it suits your model.")


def count_warnings(target: Target, count: int) -> list[Problem]:
    if count >= target.advised:
        return []
    verb = "reads" if target.size else "advises"
    message = f"the set has {counted(count, 'image')}, and {target.about} {verb} {target.advised:,}"
    hint = "The tool stops with an error if the list is shorter. " if target.size else ""
    return [warning("few-images", "", message, f"{hint}Build with --count {target.advised}.")]


class StoredInput(NamedTuple):
    """One input of a set, and its files."""

    served: Input  # as the model takes it
    stored: Input
    format: str
    by_recipe: bool = False


def columns_for(target: Target, inputs: list[Input], by_recipe: Input | None) -> list[StoredInput]:
    """`by_recipe` is the stored form of the input that a recipe makes, if there is one."""
    if len(inputs) > 1 and not target.several:
        message = f"{_reader(target)} takes one input, but the samples have {len(inputs)}: "
        hint = "Write --format npy, or choose a target for several inputs."
        raise UsageError(message + some([each.name for each in inputs]), hint)
    return [
        StoredInput(each, by_recipe, target.format, by_recipe=True)
        if by_recipe and each.name == by_recipe.name
        else _column(target, each, is_alone=len(inputs) == 1)
        for each in inputs
    ]


def main_column(columns: list[StoredInput], name: str | None = None) -> StoredInput:
    """The image's input is the one that a recipe makes, or else the named or the largest one."""
    by_name = {column.served.name: column for column in columns}
    name = name if name in by_name else image_among(each.stored for each in columns).name
    return next((column for column in columns if column.by_recipe), by_name[name])


def file_names(target: Target, columns: list[StoredInput], number: int) -> list[str]:
    """Of the files with this number, one for each input."""
    stem = target.several.stem if target.several and len(columns) > 1 else target.stem
    return [stem.format(number, at) + FORMATS[c.format].suffix for at, c in enumerate(columns)]


def archive_for(target: Target, columns: list[StoredInput]) -> str | None:
    if target.several and target.several.archive and len(columns) > 1:
        return target.several.archive
    return target.archive


def member_name(archive: str, file_name: str, input_name: str) -> str:
    return f"{input_name}.npy" if archive.endswith(".npz") else file_name


def _column(target: Target, form: Input, is_alone: bool) -> StoredInput:
    found = f"{form.name or 'a sample'} is {form}"
    if target.normalises == "tool":
        if _are_pixels(target, form):
            pixels = form.in_layout("nhwc" if FORMATS[target.format].is_picture else target.layout)
            check_size(target, (pixels.shape[1], pixels.shape[0]))
            return StoredInput(form, pixels._replace(dtype=target.dtype or "uint8"), target.format)
        if not is_alone and target.several and target.several.other_format:
            return StoredInput(form, form, target.several.other_format)
        message = f"{_reader(target)} takes 8-bit pixels and normalises them itself, but {found}"
        hint = (
            "The pixels cannot be recovered without the recipe that made these values. "
            "Give that recipe, or give uint8 images, or choose a target that takes values."
        )
        raise UsageError(message, hint)
    # Whole numbers beside the image, such as sizes and masks, mean the same as floats.
    is_integer = not form.dtype.startswith("float")
    can_be_cast = is_integer and not is_alone and not _are_pixels(target, form)
    if target.dtype not in (None, form.dtype) and not can_be_cast:
        message = f"{_reader(target)} reads {target.dtype}, but {found}"
        raise UsageError(message, f"Give it the model's values as {target.dtype}.")
    if (target.layout and len(form.shape) > 3) or (target.format == "batch" and not form.layout):
        message = f"{_reader(target)} expects images, but {found}"
        raise UsageError(message, "Arrange the axes as the tool wants them, and write --format.")
    stored = form.in_layout(target.layout)._replace(dtype=target.dtype or form.dtype)
    return StoredInput(form, stored, target.format)


def _are_pixels(target: Target, form: Input) -> bool:
    if form.dtype != "uint8" or form.layout is None:
        return False
    allowed = {"ppm": (3,), "png": (1, 3)}.get(target.format, (1, 3, 4))
    return form.channels in allowed


def _reader(target: Target) -> str:
    return target.about or f"a {target.format.upper()} set"


# list.txt in the form that each tool reads. Their readers forgive nothing.


def encode_list(
    target: Target, folder: Path, names: list[str], inputs: Sequence[str] = ("",)
) -> bytes:
    """`names` are the data files, by number and then by input."""
    entries = [name.rpartition(".")[0] for name in names] if target.lines == "stems" else names
    if target.lines == "absolute":
        real = os.path.realpath(folder)
        entries = [os.path.join(real, name) for name in names]
    if faults := _line_faults(target, os.fsencode(entries[0])):
        message = f"the list would name {entries[0]!r}, which {faults[0][1]}"
        raise UsageError(message, "Keep the set under a short path without spaces.", folder)
    several = target.several
    if several and several.separator and len(inputs) > 1:
        if several.names_inputs and all(len(name.split()) == 1 for name in inputs):
            entries = [f"{name}:={entry}" for name, entry in zip(cycle(inputs), entries)]
        starts = range(0, len(entries), len(inputs))
        entries = [several.separator.join(entries[at : at + len(inputs)]) for at in starts]
    return b"".join(os.fsencode(entry) + b"\n" for entry in entries)


def entries_of(line: str) -> list[str]:
    """The files on a line. It has several if it is one sample of a model with several inputs."""
    parts = re.split(r"(?<=\.\w{3})[ \t,]+|(?<=\.jpeg)[ \t,]+", line)
    return parts if all(_DATA_FILE.search(part) for part in parts) else [line]


def list_problems(target: Target, data: bytes, file: str) -> list[Problem]:
    """Every place where the tool would misread this list."""
    hint = "The tool reads the list byte for byte: one name a line, LF, no BOM, no blank line."
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        return [error("list-encoding", file, "is UTF-16, expected plain UTF-8", hint)]
    problems = []
    if data.startswith(codecs.BOM_UTF8):
        message = r"starts with a byte order mark (\xef\xbb\xbf)"
        problems.append(error("list-bom", file, message, hint))
    lines = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")
    several = target.several
    is_qualcomm = several and several.names_inputs
    for number, line in enumerate(lines, 1):
        text = line.removesuffix(b"\r").decode(errors="surrogateescape")
        if is_qualcomm and number <= 2 and text.startswith(("#", "%")):
            continue  # Qualcomm's names of the outputs
        place = f"line {number}, {line[:300].decode(errors='surrogateescape')!r}"
        if b"\r" in line:
            # A reader that cuts its lines at white space may well cut this off too.
            finding = warning if target.splits_at_spaces and "\r" not in text else error
            problems.append(finding("list-cr", file, f"{place}, holds a carriage return", hint))
        for entry in entries_of(text) if several and several.separator else [text]:
            for code, what in _line_faults(target, entry.encode(errors="surrogateescape")):
                # Where Qualcomm's tools start a relative path from has not been verified.
                if code == "list-path" and not is_qualcomm and os.path.isfile(entry):
                    remedy = "Run the tool in this folder, or write absolute paths."
                    problems.append(warning(code, file, f"{place}, {what}", remedy))
                else:
                    problems.append(error(code, file, f"{place}, {what}", hint))
    return problems


def _line_faults(target: Target, line: bytes) -> list[tuple[str, str]]:
    if not line.strip():
        return [("list-blank-line", "is blank")]
    faults = []
    if target.lines == "stems" and len(line) != _STEM_LENGTH:
        expected = f"expected {_STEM_LENGTH}: the reader jumps {_STEM_LENGTH + 1} bytes an image"
        faults.append(("list-name-length", f"is {len(line)} bytes long, {expected}"))
    if target.lines == "stems" and line.lower().endswith(b".ppm"):
        faults.append(("list-suffix", "ends in .ppm, which the reader adds itself"))
    if target.lines == "absolute" and not os.path.isabs(line.rpartition(b":=")[2]):
        faults.append(("list-path", "is no absolute path, so it depends on the working folder"))
    if line != line.strip() or b"\n" in line or (target.splits_at_spaces and len(line.split()) > 1):
        faults.append(("list-space", "holds white space that the tool misreads"))
    if target.longest_line and len(line) > target.longest_line:
        faults.append(("list-name-length", f"is over the tool's {target.longest_line} bytes"))
    return faults
