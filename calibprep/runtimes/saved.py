"""A folder of outputs that were saved elsewhere: a numbered entry for each sample, or stacked."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from calibprep.formats.tensor_files import inspect_npy
from calibprep.problems import CalibprepError, DataError, reading
from calibprep.problems.wording import counted, some
from calibprep.runtimes.runner import RAW, Candidate, Feed, Outputs, one_by_one
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, check_size, read_bytes
from calibprep.system.libraries import require
from calibprep.system.text import decode_text, parse_json

Numbers = tuple[int, ...]  # those in a name

MOST_BYTES = 256 * MIB

_NUMBER = re.compile(r"[0-9]+")
_ONNX_TEST_INPUT = re.compile(r"input_[0-9]+\.pb")
# C++ prints these as words that JSON does not have.
_NOT_FINITE = re.compile(r"(?<=[\[,])\s*-?(?:nan(?:\(\w+\))?|inf)(?=\s*[,\]])")


class SavedOutputs(Candidate):
    """An entry is a file or a folder. Files with the same number belong to one sample."""

    def __init__(self, folder: Path, set_size: int, compared: int) -> None:
        """Only the set's first samples may be `compared`, and only those need outputs."""
        self.name = os.fspath(folder)
        self.notes: list[str] = []
        with reading(folder):
            entries = [path for path in _children(folder) if _output_files(path)]
        is_one_each = len(set(map(_numbers, entries))) in (set_size, compared) and len(entries) > 1
        self._stacked = {} if is_one_each else _stacked_outputs(entries, set_size)
        if self._stacked:
            self.notes.append("Each saved array was read as the outputs of all the samples.")
            self._entries = [entries] * set_size
            self.saved_files = entries[:1] * set_size
            return
        numbered = [path for path in entries if _numbers(path) or len(entries) == 1]
        if not numbered:
            message = "holds no numbered outputs, such as 0.npy or Result_0/output.raw"
            hint = f"Save one entry for each sample, as {', '.join(_READERS)} files."
            raise DataError("bad-outputs", folder, message, hint)
        if others := [path.name for path in entries if not _numbers(path) and len(entries) > 1]:
            self.notes.append(f"Entries without a number were not used: {some(others)}.")
        samples = _by_sample(numbered, (set_size, compared))
        _check_count(folder, list(samples), set_size, compared)
        self._entries = list(samples.values())
        self.saved_files = [files[0] for files in self._entries]

    def run(self, feed: Feed, indices: Sequence[int]) -> Outputs:
        return one_by_one(self._read, feed, indices, self.name)

    def _read(self, feed: Feed, index: int) -> Outputs:
        if self._stacked:
            return {name: np.array(rows[index]) for name, rows in self._stacked.items()}
        outputs = {}
        for name, path in _named_files(self._entries[index]):
            arrays = _READERS[path.suffix.lower()](read_bytes(path, MOST_BYTES), path)
            for own_name, array in arrays.items():
                key = own_name or name
                outputs[f"{name}/{key}" if key in outputs else key] = array
        return outputs


def _stacked_outputs(entries: list[Path], set_size: int) -> Outputs:
    """Gives the arrays if each has a row for every sample, as Hailo's emulator returns them."""
    outputs: Outputs = {}
    for path in entries if set_size > 1 else ():
        if path.is_dir() or path.suffix.lower() not in (".npy", ".npz"):
            return {}
        if path.suffix.lower() == ".npz":
            arrays = _npz(read_bytes(path, MOST_BYTES), path)
        else:
            try:  # mapped, as it may be larger than the memory
                arrays = {path.stem: np.lib.format.open_memmap(path, "r")}
            except Exception:  # reading it as one sample's file says what is wrong
                return {}
        if any(rows.shape[:1] != (set_size,) for rows in arrays.values()):
            return {}
        for name, rows in arrays.items():
            outputs[f"{path.stem}/{name}" if name in outputs else name] = rows
    return outputs


def _children(folder: Path) -> list[Path]:
    """In the order of their numbers, without what a desktop leaves behind."""
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(paths, key=lambda path: (_numbers(path), path.name))


def _output_files(entry: Path) -> list[Path]:
    """SNPE makes folders of the slashes in an output's name."""
    if entry.is_dir():
        inside = [path for path in _children(entry) if not (path.is_symlink() and path.is_dir())]
        return [file for path in inside for file in _output_files(path)]
    is_output = entry.suffix.lower() in _READERS and not _ONNX_TEST_INPUT.fullmatch(entry.name)
    return [entry] if is_output else []


def _numbers(path: Path) -> Numbers:
    return tuple(map(int, _NUMBER.findall(path.name)))


def _by_sample(entries: list[Path], counts: Collection[int]) -> dict[Numbers, list[Path]]:
    """In names such as 12_output0.npy and 12_output1.npy, only one number counts the samples."""
    keys = [_numbers(path) for path in entries]
    columns = zip(*keys, strict=False)
    counter = max(columns, key=lambda column: len(set(column)), default=())
    if len(set(keys)) not in counts and len(set(counter)) > 1:
        keys = [(number,) for number in counter]
    samples: dict[Numbers, list[Path]] = {}
    for key, path in zip(keys, entries, strict=True):
        samples.setdefault(key, []).append(path)
    return dict(sorted(samples.items()))


def _check_count(folder: Path, keys: list[Numbers], set_size: int, compared: int) -> None:
    message = f"holds the outputs of {counted(len(keys), 'sample')}, but the set has {set_size:,}"
    if len(keys) > set_size:
        hint = "Give the set that the board ran, and remove what earlier runs left in the folder."
        raise DataError("surplus-outputs", folder, message, hint)
    if len(keys) == set_size:
        return
    hint = "Run every sample of the set, one at a time, and give each result its own number."
    numbers = {key[-1] for key in keys if key}
    if len(keys) == 1:
        message = f"holds one entry, but the set has {set_size:,} samples"
        hint += f" Or save all the results as one NPY array whose first axis has {set_size:,} rows."
    elif max(numbers, default=0) <= set_size:
        if gaps := sorted({*range(1, max(numbers, default=0))} - numbers):
            message += f"; these numbers are missing: {some(gaps)}"
            raise DataError("too-few-outputs", folder, message, hint)
        hint += f" If these are its first samples, give --count {len(keys)} --select first."
    if len(keys) < compared:
        raise DataError("too-few-outputs", folder, message, hint)


def _named_files(entries: list[Path]) -> Iterator[tuple[str, Path]]:
    """Each file of one sample, with a name for its output that is the same in all samples."""
    for place, entry in enumerate(entries, 1):
        if not entry.is_dir():
            words = _NUMBER.sub("", entry.stem).strip("_-. ")
            yield f"{words} (file {place})" if len(entries) > 1 else "", entry
            continue
        with reading(entry):
            files = _output_files(entry)
        for file in files:
            name = file.relative_to(entry).with_suffix("").as_posix()
            yield name if len(files) + len(entries) > 2 else "", file


@contextmanager
def _read_as(what: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (CalibprepError, MemoryError):
        raise
    except Exception as cause:  # zipfile, zlib and protobuf raise their own kinds
        message = f"cannot be read as {what} ({type(cause).__name__}: {str(cause)[:200]})"
        hint = "It may be cut short. Save or copy it again."
        raise DataError("bad-outputs", path, message, hint) from cause


def _raw(data: bytes, path: Path) -> dict[str, Array]:
    return {"": np.frombuffer(data, RAW)}


def _npy(data: bytes, path: Path) -> dict[str, Array]:
    _, problems = inspect_npy(io.BytesIO(data), len(data))
    # An output may be empty, as when no box is left after NMS.
    if faults := [problem for problem in problems if problem.code != "zero-size"]:
        raise DataError.of(faults[0], path)
    with _read_as("an NPY file", path):
        return {"": np.load(io.BytesIO(data), allow_pickle=False)}


def _npz(data: bytes, path: Path) -> dict[str, Array]:
    with _read_as("an NPZ file", path), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()), MOST_BYTES)
        return {
            name.removesuffix(".npy"): _npy(archive.read(name), path)[""]
            for name in archive.namelist()
        }


def _onnx_tensor(data: bytes, path: Path) -> dict[str, Array]:
    onnx = require("onnx", "onnx", "reading ONNX's test data")
    with _read_as("an ONNX tensor", path):
        tensor = onnx.load_tensor_from_string(data)
        if tensor.external_data or tensor.data_type == onnx.TensorProto.STRING:
            raise ValueError("it holds no numbers")
        return {tensor.name: onnx.numpy_helper.to_array(tensor)}


def _trtexec_json(data: bytes, path: Path) -> dict[str, Array]:
    text = decode_text(data, path)
    if "nan" in text or "inf" in text:
        text = _NOT_FINITE.sub("NaN", text)
    outputs = parse_json(text, path)
    keys = {"name", "dimensions", "values"}
    is_list = isinstance(outputs, list)
    if not is_list or not all(isinstance(each, dict) and keys <= each.keys() for each in outputs):
        message = "is not a list of outputs, each with a name, dimensions and values"
        hint = "Give what trtexec's --exportOutput writes, or save NPY files."
        raise DataError("bad-outputs", path, message, hint)
    arrays = {}
    with _read_as("trtexec's outputs", path), np.errstate(over="ignore"):
        for each in outputs:
            shape = [int(side) for side in _NUMBER.findall(str(each["dimensions"]))]
            arrays[str(each["name"])] = np.array(each["values"], np.float32).reshape(shape)
    return arrays


_READERS: dict[str, Callable[[bytes, Path], dict[str, Array]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".raw": _raw,
    ".bin": _raw,
    ".dat": _raw,
    ".pb": _onnx_tensor,
    ".json": _trtexec_json,
}
