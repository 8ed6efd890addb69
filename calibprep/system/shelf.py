"""Keeps arrays for later: in memory up to a budget, and then in a nameless temporary file."""

import io
import tempfile
import threading
import weakref
from collections.abc import Callable

import numpy as np

from calibprep.problems import writing
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, read_at

MEMORY_BUDGET = 512 * MIB


class Shelf:
    def __init__(self, budget: int | None = None) -> None:
        self._room = MEMORY_BUDGET if budget is None else budget
        self._lock = threading.Lock()
        self._file: io.BufferedRandom | None = None

    def put(self, array: Array) -> Callable[[], Array]:
        """Gives the function that fetches it, on any thread and after a fork too."""
        with self._lock:
            if array.nbytes <= self._room:
                self._room -= array.nbytes
                return lambda: array
            with writing(f"the temporary folder {tempfile.gettempdir()} (TMPDIR)"):
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.raw.close)
                start = self._file.tell()
                self._file.write(np.ascontiguousarray(array).data)
                self._file.flush()
        shape, dtype, size = array.shape, array.dtype, array.nbytes  # so that the array can go
        return lambda: np.frombuffer(self._read(start, size), dtype).reshape(shape)

    def _read(self, start: int, size: int) -> bytes:
        assert self._file
        return read_at(self._file.fileno(), size, start)
