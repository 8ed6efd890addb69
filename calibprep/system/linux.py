"""Calls that Python lacks. Each is optional, and does nothing on other systems."""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import Any


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, and say whether that worked."""
    at_working_folder, swap = -100, 2
    arguments = at_working_folder, bytes(one), at_working_folder, bytes(other), swap
    return bool(_function("renameat2")(*arguments) == 0)


def reserve(descriptor: int, start: int, length: int) -> None:
    """Allocate a file's blocks in one go, which makes the write several times cheaper on ext4."""
    keep_size = 1
    _function("fallocate64")(descriptor, keep_size, ctypes.c_int64(start), ctypes.c_int64(length))


def keep_freed_memory(largest: int) -> None:
    """Reuse freed blocks up to this size, and hand larger ones back to the system at once."""
    trim_threshold, mmap_threshold = -1, -3
    _function("mallopt")(mmap_threshold, largest)
    _function("mallopt")(trim_threshold, 2 * largest)


def release_freed_memory() -> None:
    """Hand the freed blocks inside the heap back to the system. It changes no setting."""
    _function("malloc_trim")(0)


def die_with_parent() -> None:
    set_parent_death_signal, kill = 1, 9
    _function("prctl")(set_parent_death_signal, ctypes.c_ulong(kill))


@cache
def _function(name: str) -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return getattr(library, name, lambda *arguments: -1)
