"""Random access to a source that can only be read front to back."""

import io
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

from calibprep.files import Opened
from calibprep.problems import DataError, writing

Scan = Callable[[set[str]], Iterator[tuple[str, bytes]]]


class Spool:
    """Keeps each pass's wanted images in one nameless temporary file, which leaves no debris."""

    def __init__(self, scan: Scan, resources: ExitStack) -> None:
        self._scan = scan
        self._file: IO[bytes] = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._places: dict[str, tuple[int, int] | None] = {}
        self._lock = threading.Lock()

    def prefetch(self, names: Sequence[str]) -> None:
        with self._lock:
            wanted = set(names) - self._places.keys()
            for name, data in self._scan(wanted) if wanted else ():
                with writing(tempfile.gettempdir()):
                    self._places[name] = self._file.seek(0, io.SEEK_END), len(data)
                    self._file.write(data)
                    self._file.flush()
            self._places |= dict.fromkeys(wanted - self._places.keys())

    def open(self, name: str) -> Opened:
        self.prefetch([name])
        if (place := self._places[name]) is None:
            raise DataError("damaged", name, "cannot be read from its file", "Fetch it again.")
        return io.BufferedReader(_Window(self._file, self._lock, *place)), place[1]


class _Window(io.RawIOBase):
    """A part of a shared file, read only when the reader has room for it."""

    def __init__(self, file: IO[bytes], lock: threading.Lock, start: int, size: int) -> None:
        self._file, self._lock, self._at, self._end = file, lock, start, start + size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            self._file.seek(self._at)
            data = self._file.read(min(len(buffer), self._end - self._at))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
