"""What the samples of data made elsewhere look like, from the headers and the user's options."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from calibprep.formats import FORMATS
from calibprep.formats.header import Header
from calibprep.problems import Problem, UsageError, error, warning
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import without
from calibprep.recipes.values import channel_count, layout_of
from calibprep.sets.comparing import compare
from calibprep.sets.inventory import (
    DataFile,
    Expected,
    Inventory,
    channels_of,
    image_shape,
    size_of,
    with_others,
)
from calibprep.system.arrays import UNNAMED, Shape

Item = TypeVar("Item")


def inventory_of(
    root: Path,
    files_by_input: dict[str, list[DataFile]],
    format: str,
    expected: Expected,
    path: Path,
) -> Inventory:
    """The user's options describe the main input. The others must keep step with it."""
    raw = _raw_image(expected, path) if format == "raw" else None
    problems = {}
    for name, files in files_by_input.items():
        sample_of = partial(_sample_shape, expected, name, len(files))
        problems[name] = [problem for file in files for problem in file.inspect(raw, sample_of)]
    main_name = expected.input_name if expected.input_name in files_by_input else None
    main_name = main_name or max(files_by_input, key=lambda name: _bulk(files_by_input[name]))
    if main_name != next(iter(files_by_input)):  # whose format this is
        format = files_by_input[main_name][0].format
    main = _settle(root, format, files_by_input[main_name], expected)
    main.problems = problems[main_name] + _stack_warnings(main, expected)
    inputs = []
    for name, files in files_by_input.items():
        each = main if name == main_name else _beside(main, files, name, expected)
        if each:
            count = _batch_size(each.files, expected)
            each.problems += [p for file in each.files for p in compare(file, each, count)]
            is_named = len(files_by_input) > 1 or any(file.member for file in files)
            each.name = name if is_named else UNNAMED
            inputs.append(each)
    return with_others(inputs, next(at for at, each in enumerate(inputs) if each is main))


def _bulk(files: list[DataFile]) -> tuple[bool, int]:
    shape = files[0].header.shape if files and files[0].header else ()
    return len(shape) > 2, math.prod(shape)


def _batch_size(files: list[DataFile], expected: Expected) -> int | None:
    """What each file must hold. A numbered series can be converted although its last is short."""
    is_a_series = len({re.sub(r"\d+", "", file.name) for file in files}) == 1
    if expected.takes_any_form and is_a_series:
        return None
    return _commonest(file.count for file in files if file.is_readable)


def _rank(expected: Expected, name: str) -> int | None:
    """Of one sample of this input, if the model says."""
    if (model := expected.model) is None:
        return None
    found = model.inputs[0] if len(model.inputs) == 1 else model.input_named(name)
    return found.sample_rank if found else None


def _sample_shape(expected: Expected, name: str, file_count: int, shape: Shape) -> Shape:
    """Of one sample, in a file of this shape."""
    rank = _rank(expected, name)
    if rank is not None and rank != 3:
        return shape[max(0, len(shape) - rank) :]
    ends_in_an_image = len(shape) > 2 and {shape[-3], shape[-1]} & {1, 3}
    is_unstated = expected.takes_any_form and rank is None and not expected.size
    if len(shape) > 4 and (not ends_in_an_image or (is_unstated and shape[1] > 1)):
        return shape[1:]  # clips
    if is_unstated and len(shape) < 4:
        is_one = len(shape) < 3 or file_count > 1 or {shape[0], shape[2]} & {1, 3, 4}
        return shape if is_one else shape[1:]
    return image_shape(shape)


def _stack_warnings(inventory: Inventory, expected: Expected) -> list[Problem]:
    """Batches that were stacked look like clips with their frames first."""
    for file in inventory.files if inventory.layout and not expected.model else ():
        if file.header and len(file.header.shape) > 4 and 1 not in file.header.shape[:-3]:
            message = f"is {dimensions(file.header.shape)}, which is read as {file.count:,} images"
            hint = (
                "If these are clips, give --model, or make a set of them with `calibprep convert`."
            )
            return [warning("ambiguous-axes", file.name, message, hint)]
    return []


def _beside(
    main: Inventory, files: list[DataFile], name: str, expected: Expected
) -> Inventory | None:
    """Another input's inventory, if it has one array for each of the main input's samples."""
    problems, files = [], [file for file in files if file.is_listed]
    if not files:
        return None
    for file, leader in zip(files, main.listed, strict=False):
        if file.format != "raw":
            problems += file.inspect(None, partial(_shape_beside, leader, _rank(expected, name)))
    counts = [file.count for file in files], [file.count for file in main.listed]
    if files[0].format == "raw" or (counts[0] != counts[1] and not problems):
        reason = "is raw" if files[0].format == "raw" else "has another number of samples"
        message = f"{reason}, so the input {name!r} is passed over"
        main.problems.append(warning("unchecked-input", files[0].name, message))
        main.problems += _uneven_lengths([file for file in files if file.format == "raw"])
        return None
    other = _settle(main.root, files[0].format, files, Expected({}))
    other.problems = problems
    return other


def _shape_beside(leader: DataFile, rank: int | None, shape: Shape) -> Shape:
    """Of one sample. Unless the model says, a file has a batch axis if the main input's has one."""
    if leader.count > 1:
        return shape[1:]
    has_batch = not leader.header or leader.header.shape != leader.shape
    has_batch = has_batch or FORMATS[leader.format].is_picture  # which could not show one
    is_batch = has_batch if rank is None else len(shape) > rank
    return shape[1:] if is_batch and shape[:1] == (1,) else shape


def _uneven_lengths(files: list[DataFile]) -> list[Problem]:
    """All that can be said of raw files of an unknown shape."""
    lengths = {file.name: file.path.stat().st_size for file in files}
    usual, hint = _commonest(lengths.values()), "Write the file again."
    return [
        error("wrong-size", name, f"has {length:,} bytes, but most like it have {usual:,}", hint)
        for name, length in lengths.items()
        if length != usual
    ]


def _raw_image(expected: Expected, path: Path) -> Header:
    if not expected.size:
        hint = "Give --size, and --layout, --channels and --dtype unless NCHW, RGB and float32."
        raise UsageError("holds raw files, which do not say their shape", hint, path)
    shape = _shape(expected.size, _layout(expected) or "nchw", _channel_count(expected) or 3)
    return Header(shape, np.dtype(expected.fields.get("dtype") or "float32"), 0)


def _settle(root: Path, format: str, files: list[DataFile], expected: Expected) -> Inventory:
    """What every sample should be: as the user says, else as most are."""
    if expected.takes_any_form:
        expected = expected._replace(fields=without(expected.fields, "layout", "dtype"))
    deciding = [file for file in files if file.is_listed and file.header] or files
    known = [(f.shape, f.header.dtype.name) for f in deciding if f.header and all(f.shape)]
    usual = _commonest(shape for shape, _ in known)
    dtype = _commonest(dtype for _, dtype in known) or "uint8"
    is_picture = FORMATS[format].is_picture
    if not is_picture and (not expected.target or expected.target.normalises == "data"):
        dtype = (expected.target and expected.target.dtype) or expected.fields.get("dtype") or dtype
    if usual is not None and len(usual) != 3 and not expected.size:
        return Inventory(root, format, files, usual, None, dtype, "the commonest shape")
    usual = usual if usual and len(usual) == 3 else None
    layout = "nhwc" if is_picture else layout_of(usual or (3, 0, 0))
    size = expected.size or (size_of(usual, layout) if usual else (0, 0))
    channels = channels_of(usual, layout) if usual else 3
    if not is_picture:
        layout, channels = _layout(expected) or layout, _channel_count(expected) or channels
    size_from = expected.size_from if expected.size else "the commonest size"
    return Inventory(root, format, files, _shape(size, layout, channels), layout, dtype, size_from)


def _layout(expected: Expected) -> str | None:
    return (expected.target and expected.target.layout) or expected.fields.get("layout")


def _channel_count(expected: Expected) -> int | None:
    return channel_count(expected.fields["channels"]) if "channels" in expected.fields else None


def _shape(size: tuple[int, int], layout: str, channels: int) -> Shape:
    return (channels, size[1], size[0]) if layout == "nchw" else (size[1], size[0], channels)


def _commonest(items: Iterable[Item]) -> Item | None:
    return next((item for item, _ in Counter(items).most_common(1)), None)
