"""Data made elsewhere: a folder of data files with or without a list, or one such file."""

import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from calibprep.formats import FORMATS, axes
from calibprep.formats.header import Header
from calibprep.models.tensors import TensorSpec
from calibprep.problems import DataError, Problem, UsageError, error, warning
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.fields import without
from calibprep.recipes.values import channel_count
from calibprep.sets.inventory import (
    DataFile,
    Expected,
    InputFiles,
    Inventory,
    files_in,
    follow_list,
    header_problems,
)
from calibprep.sources import read_list
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.arrays import UNNAMED, Input, Shape, image_among
from calibprep.system.shell import shell_path
from calibprep.targets.rules import LIST_NAME, entries_of

_Value = TypeVar("_Value")

_FORMAT_OF = {**{name: name for name in FORMATS}, "npz": "npy", "jpeg": "jpg"}  # by suffix
_PHOTOS = ("png", "jpg", "jpeg", "bmp")  # which tools take side by side
_MOST_INPUTS = 8  # an NPZ with more arrays holds them for one input


class FolderContents(NamedTuple):
    """What lies at a path, by the files' names alone."""

    root: Path
    list_file: Path | None
    names: list[str]
    suffixes: tuple[str, ...]  # of the data files, if there are any

    @property
    def format(self) -> str:
        return _FORMAT_OF[self.suffixes[0][1:]]

    @property
    def data_names(self) -> list[str]:
        return _without_originals([n for n in self.names if n.lower().endswith(self.suffixes)])


def contents_of(path: Path) -> FolderContents:
    root = path if path.is_dir() else path.parent
    list_file = path if suffix_of(path.name) == "txt" else path / LIST_NAME
    has_list = os.path.isfile(list_file)
    names = files_in(root) if path.is_dir() or has_list else [path.name]
    entries = _first_entries(list_file, path == list_file)
    # A list may hold bare stems, or name photos with a label behind each.
    named = [word for entry in entries for word in re.split(r"[\s,;]", entry)]
    suffixes = _data_suffixes(entries) or _data_suffixes(named)
    if not suffixes and not any(suffix_of(word) in IMAGE_SUFFIXES for word in named):
        suffixes = _data_suffixes(names)
    return FolderContents(root, list_file if has_list else None, names, suffixes)


def foreign_inventory(path: Path, expected: Expected) -> Inventory:
    contents, problems = contents_of(path), list[Problem]()
    if not contents.suffixes:
        raise _no_data(path, contents)
    files_by_input = _files_by_input(contents, expected, problems)
    if contents.suffixes == (".npz",):
        arrays = _arrays_in(next(iter(files_by_input.values())), expected, problems)
        files_by_input = _those_the_model_takes(arrays, expected, problems)
    inventory = _inventory_of(contents, files_by_input, expected, path)
    inventory.problems = problems + inventory.problems
    if not inventory.main.listed:
        hint = "Check the data files, and their list if there is one."
        inventory.problems.append(error("no-data", path.name, "has no images", hint))
    if contents.list_file or expected.target:
        _tolerate_photo_sizes(inventory)
    return inventory


# Which files are the data


def _no_data(path: Path, contents: FolderContents) -> DataError:
    kinds = ", ".join(f".{suffix}" for suffix in _FORMAT_OF)
    hint = "Headerless files must end in .raw."
    has_photos = any(suffix_of(name) in IMAGE_SUFFIXES for name in contents.names)
    if has_photos or suffix_of(path.name) == "txt":
        hint = f"`calibprep build {shell_path(path)} -o SET --preset NAME` makes a set."
    return DataError("no-data", path, f"holds no calibration data, expected {kinds}", hint)


def _files_by_input(
    contents: FolderContents, expected: Expected, problems: list[Problem]
) -> dict[str, list[DataFile]]:
    root, list_file, names, suffixes = contents
    everywhere = contents.data_names
    present = [name for name in everywhere if "/" not in name] or everywhere
    if list_file:
        columns, of_the_list = follow_list(list_file, present, suffixes, expected.target, False)
        problems += of_the_list
    elif not (columns := _onnx_test_inputs(root, present)):
        columns = {"input_0": _of_one_kind(names, present, suffixes[0], expected, problems)}
    on_list = {name for column in columns.values() for name in column}
    if below := sorted(set(everywhere) - set(present) - on_list):
        message = f"the files in subfolders are passed over: {some(below)}"
        problems.append(warning("unlisted", "", message, "To use a subfolder, give its own path."))
    if list_file:  # some tools read every file of a folder, so those beside the listed ones count
        folders = set(map(os.path.dirname, on_list or present))
        beside = [n for n in present if n not in on_list and os.path.dirname(n) in folders]
        next(iter(columns.values())).extend(beside)
    return {
        key: [data_file(root, name, name in on_list) for name in column]
        for key, column in _named_by_model(columns, expected).items()
    }


def _first_entries(list_file: Path, is_given: bool) -> list[str]:
    """Gives a list's first column, if the user gave the list or it has several inputs."""
    try:
        rows = [entries_of(line) for line in read_list(list_file)]
    except DataError:
        if is_given:
            raise
        return []  # following the list reports it
    return [row[0] for row in rows if is_given or len(row) > 1]


def _onnx_test_inputs(root: Path, present: list[str]) -> dict[str, list[str]]:
    """Finds the inputs in ONNX's test data, which has a folder for each sample."""
    is_one_sample = os.path.basename(os.path.abspath(root)).startswith("test_data_set")
    columns = defaultdict(list)
    for name in present:
        found = re.fullmatch(r"(.+/)?((?:in|out)put_\d+)\.pb", name)
        if not found or not (found[1] or is_one_sample):
            return {}
        columns[found[2]].append(name)
    return {key: files for key, files in columns.items() if key.startswith("input")}


def _of_one_kind(
    names: list[str], present: list[str], suffix: str, expected: Expected, problems: list[Problem]
) -> list[str]:
    """Keeps one kind of file in a folder with no list, and warns of other data files there."""
    if suffix == ".png" and not expected.target:
        strays = [name for name in present if not name.lower().endswith(suffix)]
        present = [name for name in present if name.lower().endswith(suffix)]
        hint = "Name them in a list.txt to use them."
    else:
        other_kinds = _FORMAT_OF.keys() - {*_PHOTOS, suffix[1:]}
        strays = [name for name in names if suffix_of(name) in other_kinds]
        hint = "Give each kind a folder of its own."
    if strays:
        message = f"the files that are not {suffix[1:].upper()} are passed over: {some(strays)}"
        problems.append(warning("unlisted", "", message, hint))
    return present


def _named_by_model(columns: dict[str, list[str]], expected: Expected) -> dict[str, list[str]]:
    """Gives numbered inputs the names of the model's, in their order."""
    names = expected.model_inputs
    if list(columns) != [f"input_{at}" for at in range(len(names))] or set(names) == set(columns):
        return columns
    return dict(zip(names, columns.values(), strict=True))


def _those_the_model_takes(
    arrays: dict[str, list[DataFile]], expected: Expected, problems: list[Problem]
) -> dict[str, list[DataFile]]:
    """Leaves out an NPZ's other arrays, such as labels, unless a target's tool would feed them."""
    names = set(expected.model_inputs)
    if expected.target or not names or not names < arrays.keys():
        return arrays
    message = f"the model has no input for {some(sorted(arrays.keys() - names))}, so it is left out"
    problems.append(warning("unchecked-input", "", message))
    return {name: files for name, files in arrays.items() if name in names}


def _data_suffixes(names: list[str]) -> tuple[str, ...]:
    """Finds the data files' suffixes. Tensors count before photos, and top files before deeper."""
    counts = Counter(("/" not in name, suffix_of(name)) for name in names)
    ranked = [(s not in _PHOTOS, top, n, s) for (top, s), n in counts.items() if s in _FORMAT_OF]
    if not ranked:
        return ()
    commonest = max(ranked)[3]
    alike = dict.fromkeys([commonest, *_PHOTOS]) if commonest in _PHOTOS else [commonest]
    return tuple(f".{suffix}" for suffix in alike)


def _without_originals(names: list[str]) -> list[str]:
    """Leaves out each photo beside a PNG of the same stem, which was converted from it."""
    converted = {name.rpartition(".")[0] for name in names if suffix_of(name) == "png"}
    return [n for n in names if suffix_of(n) == "png" or n.rpartition(".")[0] not in converted]


def _tolerate_photo_sizes(inventory: Inventory) -> None:
    """Makes warnings of photos' wrong sizes, as the tools that read photos resize them."""
    photos = {file.name for file in inventory.main.files if file.is_photo and file.is_readable}
    for at, problem in enumerate(inventory.problems):
        if problem.file in photos and problem.code in ("oversized", "wrong-size"):
            inventory.problems[at] = replace(problem, severity="warning")


def data_file(root: Path, name: str, is_listed: bool) -> DataFile:
    return DataFile(name, root / name, _FORMAT_OF.get(suffix_of(name), "raw"), is_listed=is_listed)


def _arrays_in(
    archives: list[DataFile], expected: Expected, problems: list[Problem]
) -> dict[str, list[DataFile]]:
    """Groups the arrays of NPZ files by the input that they are named after."""
    by_key: dict[str, list[DataFile]] = defaultdict(list)
    wanted, misnamed = expected.input_name, []
    for file in archives:
        try:
            with zipfile.ZipFile(file.path) as archive:
                members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        except Exception as cause:  # zipfile raises many kinds
            problems.append(error("damaged", file.name, f"is no NPZ ({cause})", "Write it again."))
            continue
        if wanted not in (None, *members):
            message = f"has no array {wanted!r}, only {some(members)}"
            hint = "Name the array after the model's input."
            misnamed.append(error("wrong-key", file.name, message, hint))
        for key, member in members.items():
            array = DataFile(f"{file.name}:{key}", file.path, "npy", member, file.is_listed)
            by_key[key].append(array)
    are_samples = len(by_key) > max(_MOST_INPUTS, len(expected.model_inputs))
    if are_samples or all(re.fullmatch(r"arr_\d+", key) for key in by_key):
        by_key = {UNNAMED: [array for arrays in by_key.values() for array in arrays]}
    if not expected.takes_any_form or len(by_key) > 1:  # converting renames an only input
        problems += misnamed
    return by_key


# What its samples look like


def _inventory_of(
    contents: FolderContents,
    files_by_input: dict[str, list[DataFile]],
    expected: Expected,
    path: Path,
) -> Inventory:
    """Inspects every input's files. The user's options describe only the main input."""
    raw = _raw_image(expected, path) if contents.format == "raw" else None
    faults = {name: _inspect(files, raw, expected, name) for name, files in files_by_input.items()}
    main_name = expected.input_name
    if main_name is None or main_name not in files_by_input:
        main_name = image_among(_first_form(*each) for each in files_by_input.items()).name
    main_files = files_by_input[main_name]
    is_first = main_name == next(iter(files_by_input))
    format = contents.format if is_first else main_files[0].format
    main = _settle(format, main_files, expected, expected.spec(main_name))
    problems = faults[main_name] + _stack_warnings(main, expected)
    inputs = []
    for name, files in files_by_input.items():
        if each := main if name == main_name else _beside(main, files, name, expected, problems):
            count = _batch_size(each.files, expected)
            problems += [p for file in each.files for p in header_problems(file, each, count)]
            if len(files_by_input) > 1 or any(file.member for file in files):
                each.form = each.form._replace(name=name)
            inputs.append(each)
    return Inventory(contents.root, inputs, main, problems, contents.list_file)


def _inspect(
    files: list[DataFile], raw: Header | None, expected: Expected, name: str
) -> list[Problem]:
    may_be_anything = expected.takes_any_form and not expected.size
    hints = axes.AxisHints(_rank(expected.spec(name)), may_be_anything, is_alone=len(files) <= 1)
    sample_of = partial(axes.sample_shape, hints=hints)
    return [problem for file in files for problem in file.inspect(raw, sample_of)]


def _rank(spec: TensorSpec | None) -> int | None:
    return spec.sample_rank if spec else None


def _first_form(name: str, files: list[DataFile]) -> Input:
    """The form of an input's first file as a whole, which is enough to tell the image's input."""
    shape = files[0].header.shape if files and files[0].header else ()
    return Input(name, shape, "", axes.layout_of(shape[-3:]) if len(shape) > 2 else None)


def _batch_size(files: list[DataFile], expected: Expected) -> int | None:
    """Gives how many samples each file must hold. A converted series may end in a short one."""
    is_a_series = len({re.sub(r"\d+", "", file.name) for file in files}) == 1
    if expected.takes_any_form and is_a_series:
        return None
    return _commonest(file.count for file in files if file.is_readable)


def _stack_warnings(main: InputFiles, expected: Expected) -> list[Problem]:
    for file in main.files if main.form.layout and not expected.model else ():
        if file.header and axes.may_be_clips(file.header.shape):
            message = f"is {dimensions(file.header.shape)}, which is read as {file.count:,} images"
            hint = (
                "If these are clips, give --model, or make a set of them with `calibprep convert`."
            )
            return [warning("ambiguous-axes", file.name, message, hint)]
    return []


def _beside(
    main: InputFiles, files: list[DataFile], name: str, expected: Expected, problems: list[Problem]
) -> InputFiles | None:
    """Takes another input's files, if they have one array for each of the main input's samples."""
    faults, files, spec = [], [file for file in files if file.is_listed], expected.spec(name)
    if not files:
        return None
    for file, leader in zip(files, main.listed, strict=False):
        if file.format != "raw":
            faults += file.inspect(None, partial(_shape_beside, leader, _rank(spec)))
    counts = [file.count for file in files], [file.count for file in main.listed]
    if files[0].format == "raw" or (counts[0] != counts[1] and not faults):
        reason = "is raw" if files[0].format == "raw" else "has another number of samples"
        message = f"{reason}, so the input {name!r} is passed over"
        problems.append(warning("unchecked-input", files[0].name, message))
        problems += _uneven_lengths([file for file in files if file.format == "raw"])
        return None
    problems += faults
    return _settle(files[0].format, files, Expected({}), spec)


def _shape_beside(leader: DataFile, rank: int | None, shape: Shape) -> Shape:
    """Gives a sample's shape. By default, a file has a batch axis if the main input's has one."""
    if leader.count > 1:
        return shape[1:]
    has_batch = not leader.header or leader.header.shape != leader.shape
    has_batch = has_batch or FORMATS[leader.format].is_picture  # which could not show one
    return shape[1:] if axes.is_batch_of_one(shape, rank, if_unknown=has_batch) else shape


def _uneven_lengths(files: list[DataFile]) -> list[Problem]:
    """Finds raw files of an odd length, which is the only check where their shape is unknown."""
    lengths = {file.name: file.path.stat().st_size for file in files}
    usual, hint = _commonest(lengths.values()), "Write the file again."
    return [
        error("wrong-size", name, f"has {length:,} bytes, but most like it have {usual:,}", hint)
        for name, length in lengths.items()
        if length != usual
    ]


def _raw_image(expected: Expected, path: Path) -> Header:
    if not expected.size:
        hint = "Give --size. --layout, --channels and --dtype default to NCHW, RGB and float32."
        raise UsageError("holds raw files, which do not say their shape", hint, path)
    channels, layout = _channel_count(expected) or 3, _layout(expected) or "nchw"
    shape = axes.shape_of(expected.size, channels, layout)
    return Header(shape, np.dtype(expected.fields.get("dtype") or "float32"), 0)


def _settle(
    format: str, files: list[DataFile], expected: Expected, spec: TensorSpec | None
) -> InputFiles:
    """Decides the samples' form: as the user or the model says, or else as most files have it."""
    if expected.takes_any_form:
        expected = expected._replace(fields=without(expected.fields, "layout", "dtype"))
    deciding = [file for file in files if file.is_listed and file.header] or files
    known = [(f.shape, f.header.dtype.name) for f in deciding if f.header and all(f.shape)]
    usual = _commonest(shape for shape, _ in known)
    dtype = _commonest(dtype for _, dtype in known) or "uint8"
    is_picture = FORMATS[format].is_picture
    if not is_picture:
        dtype = _tensor_dtype(expected) or dtype
    if usual is not None and len(usual) != 3 and not expected.size:
        return InputFiles(Input(UNNAMED, usual, dtype), format, files, "the commonest shape")
    if usual is None or len(usual) != 3:
        usual = axes.shape_of((0, 0), 3, "nhwc" if is_picture else "nchw")
    layout = "nhwc" if is_picture else _own_layout(usual, spec)
    size, channels = expected.size or axes.size_of(usual, layout), axes.channels_of(usual, layout)
    if not is_picture:
        layout, channels = _layout(expected) or layout, _channel_count(expected) or channels
    size_from = expected.size_from if expected.size else "the commonest size"
    shape = axes.shape_of(size, channels, layout)
    return InputFiles(Input(UNNAMED, shape, dtype, layout), format, files, size_from)


def _own_layout(shape: Shape, spec: TensorSpec | None) -> str:
    """Gives the model's layout if arrays of this shape suit it, and otherwise a guess."""
    return spec.layout if spec and spec.layout and spec.accepts(shape) else axes.layout_of(shape)


def _tensor_dtype(expected: Expected) -> str | None:
    """Gives the dtype that tensors must have. A tool that normalises by itself takes any."""
    target = expected.target
    if target and target.normalises != "data":
        return None
    return (target.dtype if target else None) or expected.fields.get("dtype")


def _layout(expected: Expected) -> str | None:
    return (expected.target and expected.target.layout) or expected.fields.get("layout")


def _channel_count(expected: Expected) -> int | None:
    if "channels" in expected.fields:
        return channel_count(expected.fields["channels"])
    image = expected.model.likely_image(expected.input_name) if expected.model else None
    return 3 if image and 3 in (image.shape[-3], image.shape[-1]) else None


def _commonest(items: Iterable[_Value]) -> _Value | None:
    return next((item for item, _ in Counter(items).most_common(1)), None)
