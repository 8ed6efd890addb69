"""Data made elsewhere: a folder of data files with or without a list, or one such file."""

import os
import re
import zipfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from calibprep.formats import FORMATS
from calibprep.problems import DataError, Problem, error, warning
from calibprep.problems.wording import some
from calibprep.sets.foreign_forms import inventory_of
from calibprep.sets.inventory import DataFile, Expected, Inventory
from calibprep.sets.listing import files_in, follow_list
from calibprep.sources.lists import read_list
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.arrays import UNNAMED
from calibprep.system.shell import shell_path
from calibprep.targets import lists

_FORMAT_OF = {**{name: name for name in FORMATS}, "npz": "npy", "jpeg": "jpg"}  # by suffix
_PHOTOS = ("png", "jpg", "jpeg", "bmp")  # which tools take side by side
_MOST_INPUTS = 8  # an NPZ with more arrays holds them for one input


class Contents(NamedTuple):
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


def contents_of(path: Path) -> Contents:
    root = path if path.is_dir() else path.parent
    list_file = path if suffix_of(path.name) == "txt" else path / lists.NAME
    has_list = os.path.isfile(list_file)
    names = files_in(root) if path.is_dir() or has_list else [path.name]
    suffixes = _data_suffixes(_first_entries(list_file, path == list_file)) or _data_suffixes(names)
    return Contents(root, list_file if has_list else None, names, suffixes)


def foreign_inventory(path: Path, expected: Expected) -> Inventory:
    contents = root, list_file, names, suffixes = contents_of(path)
    has_list = list_file is not None
    if not suffixes:
        kinds = ", ".join(f".{suffix}" for suffix in _FORMAT_OF)
        hint = "Headerless files must end in .raw."
        if any(suffix_of(name) in IMAGE_SUFFIXES for name in names) or path == list_file:
            hint = f"`calibprep build {shell_path(path)} -o SET --preset NAME` makes a set."
        raise DataError("no-data", path, f"holds no calibration data, expected {kinds}", hint)
    everywhere = contents.data_names
    present = [name for name in everywhere if "/" not in name] or everywhere
    problems = list[Problem]()
    if list_file:
        columns, problems = follow_list(list_file, present, suffixes, expected.target, False)
    else:
        columns = _onnx_test_inputs(root, present) or {
            "input_0": _of_one_kind(names, present, suffixes[0], expected, problems)
        }
    on_list = {name for column in columns.values() for name in column}
    if below := sorted(set(everywhere) - set(present) - on_list):
        message = f"the files in subfolders are passed over: {some(below)}"
        problems.append(warning("unlisted", "", message, "Give such a folder by itself."))
    if has_list:  # some tools read every file of a folder, so those beside the listed ones count
        folders = set(map(os.path.dirname, on_list or present))
        beside = [n for n in present if n not in on_list and os.path.dirname(n) in folders]
        next(iter(columns.values())).extend(beside)
    files_by_input = {
        key: [data_file(root, name, name in on_list) for name in column]
        for key, column in _named_by_model(columns, expected).items()
    }
    if suffixes == (".npz",):
        arrays = _arrays_in(next(iter(files_by_input.values())), expected, problems)
        files_by_input = _those_the_model_takes(arrays, expected, problems)
    inventory = inventory_of(root, files_by_input, _FORMAT_OF[suffixes[0][1:]], expected, path)
    inventory.list_file = list_file if has_list else None
    inventory.problems = problems + inventory.problems
    if not inventory.listed:
        hint = "Check it, and any list."
        inventory.problems.append(error("no-data", path.name, "has no images", hint))
    if has_list or expected.target:
        _tolerate_photo_sizes(inventory)
    return inventory


def _first_entries(list_file: Path, is_given: bool) -> list[str]:
    """They say which files are the data, if the user gave the list or it has several inputs."""
    try:
        rows = [lists.entries_of(line) for line in read_list(list_file)]
    except DataError:
        if is_given:
            raise
        return []  # following the list reports it
    return [row[0] for row in rows if is_given or len(row) > 1]


def _onnx_test_inputs(root: Path, present: list[str]) -> dict[str, list[str]]:
    """ONNX's test data has a folder for each sample, with its inputs and its expected outputs."""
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
    """The data of a folder with no list. Other data files there are named, but photos are not."""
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
    """Inputs that are only numbered are in the model's order."""
    names = expected.model_inputs
    if list(columns) != [f"input_{at}" for at in range(len(names))] or set(names) == set(columns):
        return columns
    return dict(zip(names, columns.values(), strict=True))


def _those_the_model_takes(
    arrays: dict[str, list[DataFile]], expected: Expected, problems: list[Problem]
) -> dict[str, list[DataFile]]:
    """An NPZ often has labels too. A target's tool would feed those to the model."""
    names = set(expected.model_inputs)
    if expected.target or not names or not names < arrays.keys():
        return arrays
    message = f"the model has no input for {some(sorted(arrays.keys() - names))}, so it is left out"
    problems.append(warning("unchecked-input", "", message))
    return {name: files for name, files in arrays.items() if name in names}


def _data_suffixes(names: list[str]) -> tuple[str, ...]:
    """Files at the top go before those below. Photos beside other data files are their sources."""
    counts = Counter(("/" not in name, suffix_of(name)) for name in names)
    ranked = [(s not in _PHOTOS, top, n, s) for (top, s), n in counts.items() if s in _FORMAT_OF]
    if not ranked:
        return ()
    commonest = max(ranked)[3]
    alike = dict.fromkeys([commonest, *_PHOTOS]) if commonest in _PHOTOS else [commonest]
    return tuple(f".{suffix}" for suffix in alike)


def _without_originals(names: list[str]) -> list[str]:
    """A photo beside a PNG of the same stem is what that was converted from."""
    converted = {name.rpartition(".")[0] for name in names if suffix_of(name) == "png"}
    return [n for n in names if suffix_of(n) == "png" or n.rpartition(".")[0] not in converted]


def _tolerate_photo_sizes(inventory: Inventory) -> None:
    """The tools that read photos resize them, and their makers' own lists mix sizes."""
    photos = {file.name for file in inventory.files if file.is_photo and file.is_readable}
    for at, problem in enumerate(inventory.problems):
        if problem.file in photos and problem.code in ("oversized", "wrong-size"):
            inventory.problems[at] = replace(problem, severity="warning")


def data_file(root: Path, name: str, is_listed: bool) -> DataFile:
    return DataFile(name, root / name, _FORMAT_OF.get(suffix_of(name), "raw"), is_listed=is_listed)


def _arrays_in(
    archives: list[DataFile], expected: Expected, problems: list[Problem]
) -> dict[str, list[DataFile]]:
    """The arrays of NPZ files, by the input that they are named after."""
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
            hint = "Name it after the model's input."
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
