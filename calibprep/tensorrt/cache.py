"""Reads and writes TensorRT's calibration caches.

The first line is `TRT-<version>-<algorithm>`. Each other line is a tensor's name, a colon, a space
and the bits of its float32 scale in hexadecimal. A tensor's range is 127 times its scale.
"""

import codecs
import json
import os
import re
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from calibprep.models.model import load_model
from calibprep.problems import DataError, Problem, StrPath, error, reading, warning
from calibprep.problems.wording import counted, some
from calibprep.system.files import (
    MIB,
    checksum,
    file_checksum,
    open_regular,
    read_bytes,
    write_whole,
)

ALGORITHM = "EntropyCalibration2"  # the only one that trtexec, nvinfer and DLA accept
MOST_BYTES = 16 << 20  # room for some 300,000 tensors
REMAKE = "Make it again with `calibprep calibrate`."

_HEADER = re.compile(r"TRT-(?P<version>[0-9X]{1,9})-(?P<algorithm>\w{1,40})|1", re.ASCII)
_BITS = re.compile(r" ?[0-9a-fA-F]{1,8} *")
# How a cache begins, and then what is often taken for one: a list of names and numbers, such as
# ncnn's or ONNX Runtime's table, and a JSON object of ranges.
_NUMBER = r"-?\d+(\.\d*)?([eE][-+]?\d+)?"
_BEGINNING = re.compile(
    r"TRT-[0-9X]+-\w*[ \t]*(\r?\n|\r|$)|(1\r?\n)?[^\n]+: [0-9a-f]{8}\r?\n"
    r"|\S+_param_\d+ \d+\.\d"
    rf"|[^\n]+ -?\d+\.\d+([eE][-+]?\d+)?\r?\n[^\n]+ {_NUMBER}\r?\n"
    rf'|\s*\{{(\s*"[^"\n]+"\s*:\s*\{{){{0,2}}\s*"[^"\n]+"\s*:[\s\[]*-?\d+\.\d'
)
_SNIFFED_BYTES = 1024
_CONTROL = r"[\0-\x08\x0e-\x1f]"  # in no text

_UNREADABLE = f"TensorRT cannot read it. {REMAKE}"
_FOR_ITS_OWN_TOOL = "Only its own tool reads it. To check its data, give the set instead."
# How a file begins, what it then is, and what to do. The first that fits counts.
_LOOKALIKES = (
    (r"\s*\Z", "is empty", _UNREADABLE),
    (r"(?s)\x08[\x01-\x1f]|.{4}TFL3", "is a model", "Give the cache, and this file with --model."),
    (rf"(?s).*{_CONTROL}", "is binary", "Check that it is the right file."),
    (r"\s*\{", "is JSON", _UNREADABLE),
    (
        rf" *({_HEADER.pattern})[ \t]*([\r\n]|\Z)",
        "has a header with spaces around it, or with only a CR after it",
        _UNREADABLE,
    ),
    (rf"\S+_param_\d+ {_NUMBER}", "is ncnn's table of scales", _FOR_ITS_OWN_TOOL),
    (rf"(#.*\n+)*\S+( {_NUMBER}){{2}}", "is another quantizer's table", _FOR_ITS_OWN_TOOL),
    (
        rf"[^\n]*[^:\n] {_NUMBER}\s*([\r\n]|\Z)",
        "is a table of decimal ranges, as ONNX Runtime writes for its own TensorRT provider",
        _UNREADABLE,
    ),
)


class Entry(NamedTuple):
    name: str
    bits: int

    @classmethod
    def of(cls, name: str, scale: float) -> "Entry":
        return cls(name, int.from_bytes(struct.pack(">f", scale), "big"))

    @property
    def scale(self) -> float:
        return float(struct.unpack(">f", self.bits.to_bytes(4, "big"))[0])


@dataclass(frozen=True)
class Cache:
    """A parsed cache, with the problems of the file's form."""

    header: str
    entries: list[Entry]
    problems: list[Problem] = field(default_factory=list)

    @property
    def scales(self) -> dict[str, float]:
        return {entry.name: entry.scale for entry in self.entries}

    @property
    def version_and_algorithm(self) -> tuple[str | None, str | None]:
        """What the header states. Files from before TensorRT 5.1 state neither."""
        match = _HEADER.fullmatch(self.header)
        return (match["version"], match["algorithm"]) if match else (None, None)

    def to_bytes(self) -> bytes:
        lines = [self.header, *(f"{name}: {bits:x}" for name, bits in self.entries)]
        return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")


def new_cache(version: int, scales: Iterable[tuple[str, float]]) -> Cache:
    return Cache(f"TRT-{version}-{ALGORITHM}", [Entry.of(*pair) for pair in scales])


def is_cache(path: StrPath) -> bool:
    """Whether a file begins as a TensorRT calibration cache does, or as one of its lookalikes."""
    try:
        with open_regular(path)[0] as stream:
            start = _as_text(stream.read(_SNIFFED_BYTES))
    except OSError:
        return False
    # A model's metadata or an image's header can hold such lines too.
    found = _BEGINNING.match(start)
    return bool(found and not re.search(_CONTROL, found[0]))


def parse_cache(data: bytes, file: str) -> Cache:
    """Parses a cache, and raises a DataError for a file that is no cache at all."""
    text = _as_text(data)
    header, *lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    if not _HEADER.fullmatch(header):
        found, hint = _what_it_is(text)
        message = f"{found}, expected a TensorRT cache, which begins as TRT-8502-{ALGORITHM} does"
        raise DataError("not-a-cache", file, message, hint)
    entries, problems, unreadable = [], _editing_traces(data, text, file), []
    for number, line in enumerate(lines, 2):
        name, _, value = line.rpartition(":")  # names hold colons too
        if name and _BITS.fullmatch(value):
            entries.append(Entry(name, int(value, 16)))
        elif line.strip():
            unreadable.append((number, line))
    if unreadable:
        number, line = unreadable[0]
        message = (
            f"line {number} is {line[:80]!r}, expected a name and a scale's bits in hexadecimal, "
            f"such as 'input: 3c010204' ({counted(len(unreadable), 'such line')})"
        )
        is_only_cut = unreadable == [(len(lines) + 1, line)] and not text.endswith("\n")
        problems.append((warning if is_only_cut else error)("cache-line", file, message, REMAKE))
    if not entries and not any(problem.severity == "error" for problem in problems):
        problems.append(error("cache-empty", file, "has a header, but no scales", REMAKE))
    if repeated := [name for name, n in Counter(e.name for e in entries).items() if n > 1]:
        message = f"has more than one scale for {some(repeated)}"
        problems.append(warning("cache-repeats", file, message, "Keep one line for each tensor."))
    return Cache(header, entries, problems)


def _as_text(data: bytes) -> str:
    if _is_utf16(data):
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "surrogateescape")


def _is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _what_it_is(text: str) -> tuple[str, str]:
    """What a file with no header is, and what to do."""
    start = text[:_SNIFFED_BYTES]
    for pattern, found, hint in _LOOKALIKES:
        if re.match(pattern, start):
            return found, hint
    return f"begins with {start.splitlines()[0][:40]!r}", _UNREADABLE


def _editing_traces(data: bytes, text: str, file: str) -> list[Problem]:
    """Finds traces of an editor. TensorRT never writes them, and may not read them."""
    hint = "Copy the original again, or save it as UTF-8 with LF line ends and no byte order mark."
    if _is_utf16(data):
        return [error("cache-encoding", file, "is UTF-16, expected plain ASCII or UTF-8", hint)]
    traces = {
        "begins with a byte order mark": data.startswith(codecs.BOM_UTF8),
        "has CR LF line ends": "\r\n" in text,
        "has no line end after its last line, so it may be cut short": not text.endswith("\n"),
    }
    return [warning("cache-encoding", file, trace, hint) for trace, seen in traces.items() if seen]


# The record beside one of our caches. The cache itself says nothing of its model or its data.


class CacheRecord(msgspec.Struct, frozen=True):
    cache_checksum: str
    model: str
    model_checksum: str
    set: str
    set_fingerprint: str
    method: str
    input_ranges: dict[str, float]  # of the images. A first layer in float has none in the cache.
    left_out: list[str]  # the tensors that have no entry on purpose


def record_path(cache: StrPath) -> Path:
    return Path(f"{os.fspath(cache)}.calibprep.json")


def model_checksum(model: StrPath) -> str:
    """Gives the checksum of a model, with its external weights."""
    checksums = []
    for file in load_model(model).files:
        with reading(file):
            checksums.append(file_checksum(file))
    return checksum(" ".join(checksums).encode())


def write_record(cache: StrPath, record: CacheRecord) -> None:
    content = json.dumps(msgspec.structs.asdict(record), indent=2)
    write_whole(record_path(cache), f"{content}\n".encode())


def read_record(cache: StrPath) -> CacheRecord | None:
    path = record_path(cache)
    if not path.exists():
        return None
    try:
        return msgspec.convert(json.loads(read_bytes(path, 16 * MIB)), CacheRecord)
    except (ValueError, RecursionError, msgspec.ValidationError) as cause:
        message = f"cannot be read as a cache's record ({cause})"
        raise DataError("cache-record", path, message, "Copy it again, or delete it.") from cause
