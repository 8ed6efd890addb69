"""Opening, checksumming and replacing single files."""

import errno
import io
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from calibprep.problems import DataError, StrPath, UsageError, checked_path, reading, writing

Opened = tuple[IO[bytes], int]  # a stream and its length

MIB = 1 << 20

_SEEKING = threading.Lock()
# How each kind of file that we write begins.
_BEGINNINGS = {
    "ONNX model": rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",  # its IR version comes first
    "TensorRT cache": rb"(?s).{0,3}T\0?R\0?T\0?-",
    "recipe": rb'\s*\{\s*"(format_version|width)"',
    "HTML page": rb"(?i)\s*<(!doctype )?html",
    "PNG picture": rb"\x89PNG",
}


def open_regular(path: StrPath) -> Opened:
    """Open a file without ever waiting on a pipe or a device."""
    flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
    try:
        descriptor = os.open(path, flags)
    except ValueError as cause:
        raise OSError(errno.EINVAL, "not a possible file name") from cause
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file")
    return open(descriptor, "rb", buffering=0), status.st_size


def check_size(file: StrPath, size: int, limit: int) -> None:
    if size > limit:
        message = f"is {size:,} bytes long, over the limit of {limit // MIB:,} MiB for such a file"
        raise DataError("too-large", file, message, "Check that it is the right file, or split it.")


def read_bytes(path: StrPath, limit: int) -> bytes:
    with reading(path):
        stream, size = open_regular(path)
        with stream:
            check_size(path, size, limit)
            return stream.read()


@contextmanager
def naming(file: StrPath) -> Iterator[None]:
    """Puts the file's name into the errors of code that sees only its content."""
    try:
        yield
    except DataError as cause:
        raise DataError.of(cause.problem, file) from cause


def open_part(descriptor: int, start: int, size: int) -> Opened:
    return io.BufferedReader(_FilePart(descriptor, start, size)), size


class _FilePart(io.RawIOBase):
    """A part of an open file, with its own position, which threads and forks do not disturb."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._at = descriptor, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        length = max(0, min(len(buffer), self._size - self._at))
        data = read_at(self._descriptor, length, self._start + self._at)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def read_at(descriptor: int, length: int, position: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, length, position)
    with _SEEKING:
        os.lseek(descriptor, position, os.SEEK_SET)
        return os.read(descriptor, length)


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(path: StrPath) -> str:
    digest = xxhash.xxh3_128()
    with open_regular(path)[0] as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def check_output(output: object, kind: str | None, inputs: Iterable[object] = ()) -> Path:
    """Refuse an output that would replace an input, or an existing file of another kind.

    The kind is None for a set's folder, of which `publishing` replaces only an earlier set.
    Inputs that are no paths are passed over, so a caller may hand on all of its arguments.
    """
    path = checked_path("the output", output)
    final, hint = Path(os.path.realpath(path)), "Give the output another name."
    named = [each for each in inputs if isinstance(each, str | os.PathLike)]
    used = [Path(os.path.realpath(each)) for each in named if os.path.exists(each)]
    if any(each.is_relative_to(final) for each in used):
        what = "holds the source" if os.path.isdir(final) else "is an input"
        raise UsageError(f"{what}, which is never changed", hint, path)
    if kind is None:
        return path
    if any(os.path.isfile(folder) for folder in final.parents):
        raise UsageError("has a file where a folder should be", hint, path)
    if os.path.isdir(final):
        raise UsageError("is a folder, expected the name of a file", hint, path)
    with suppress(OSError), open_regular(final)[0] as stream:  # otherwise writing it will tell
        start = stream.read(256)
        is_placeholder = not start and not any(map(final.is_relative_to, used))  # as from mktemp
        if not is_placeholder and not re.match(_BEGINNINGS[kind], start):
            raise UsageError(f"exists and is no {kind}, so it is not replaced", hint, path)
    return path


@contextmanager
def _replacing(path: StrPath) -> Iterator[Path]:
    """Gives a temporary name that becomes `path` if the block succeeds."""
    final = Path(os.path.realpath(path))
    temporary = final.parent / f".{final.name}.{os.urandom(4).hex()}.tmp"
    with writing(path):
        if final.exists() and not final.is_file():
            raise OSError(errno.EINVAL, "not a regular file")
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if final.exists():
                shutil.copymode(final, temporary)
            os.replace(temporary, final)
        finally:
            temporary.unlink(missing_ok=True)


def is_left_by_replacing(name: str, final_name: str) -> bool:
    return re.fullmatch(rf"\.{re.escape(final_name)}\.[0-9a-f]{{8}}\.tmp", name) is not None


def write_whole(path: StrPath, data: bytes) -> None:
    with _replacing(path) as temporary, temporary.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
