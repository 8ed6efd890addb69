"""The temporary store, for downloads, for sources that are read front to back, and for samples."""

import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO

import numpy as np

from calibprep.problems import DataError, WriteError
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, Opened, open_part


class Scratch:
    """A nameless temporary file, which leaves no debris. It is made when it is first needed.

    It is closed with `resources`, or else when nothing refers to it any more. `memory` is how many
    bytes of arrays are kept in memory first.
    """

    def __init__(self, resources: ExitStack | None = None, memory: int = 0) -> None:
        self._room, self._lock, self._closing = memory, threading.Lock(), ExitStack()
        close = weakref.finalize(self, self._closing.close)
        if resources:
            resources.callback(close)

    @cached_property
    def _file(self) -> IO[bytes]:
        with _writing_temporary():
            return self._closing.enter_context(tempfile.TemporaryFile(buffering=0))

    def keep(self, array: Array) -> Callable[[], Array]:
        """Gives the function that fetches the array again, on any thread and after a fork too."""
        with self._lock:
            if array.nbytes <= self._room:
                self._room -= array.nbytes
                return lambda: array
            start, size = self.add(io.BytesIO(array.tobytes()))
        shape, dtype = array.shape, array.dtype  # so that the array can go
        return lambda: np.frombuffer(self.open(start, size)[0].read(size), dtype).reshape(shape)

    def add(self, stream: IO[bytes]) -> tuple[int, int]:
        """Copy a stream to the end, and give its start and size there."""
        start = self._file.seek(0, io.SEEK_END)
        while chunk := stream.read(MIB):
            with _writing_temporary():
                while chunk:
                    chunk = chunk[self._file.write(chunk) :]
        return start, self._file.tell() - start

    def open(self, start: int, size: int) -> Opened:
        return open_part(self._file.fileno(), start, size)


class Spool:
    """Keeps the files that each pass over the source was asked for."""

    def __init__(
        self, scan: Callable[[set[str]], Iterable[tuple[str, IO[bytes]]]], resources: ExitStack
    ) -> None:
        self._scan, self._scratch = scan, Scratch(resources)
        self._places: dict[str, tuple[int, int] | None] = {}
        self._lock = threading.Lock()

    def keep(self, name: str, stream: IO[bytes]) -> None:
        self._places[name] = self._scratch.add(stream)

    def prefetch(self, names: Sequence[str]) -> None:
        with self._lock:
            wanted = {name for name in names if name not in self._places}
            for name, stream in self._scan(wanted) if wanted else ():
                self.keep(name, stream)
            for name in wanted:
                self._places.setdefault(name, None)

    def open(self, name: str) -> Opened:
        """Opens a file without a lock and without writing, so that forked processes can call it."""
        if place := self._places.get(name):
            return self._scratch.open(*place)
        if name not in self._places:
            for _, stream in self._scan({name}):
                data = stream.read()
                return io.BytesIO(data), len(data)
        raise DataError(
            "damaged", name, "cannot be read from its archive or video", "Fetch that file again."
        )


@contextmanager
def _writing_temporary() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        reason = f"{cause.strerror} (this is the temporary folder, and TMPDIR chooses another)"
        raise WriteError(tempfile.tempdir or "TMPDIR", reason) from cause
