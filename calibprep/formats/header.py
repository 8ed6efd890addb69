"""What a data file's header declares."""

import math
from typing import Any, NamedTuple

import numpy as np

from calibprep.problems import Problem, error
from calibprep.problems.wording import dimensions
from calibprep.system.arrays import Shape


class Header(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    offset: int  # where the values start
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def refuse(code: str, message: str) -> tuple[None, list[Problem]]:
    return None, [error(code, "", message, "Write the file again.")]


def check_length(header: Header, size: int) -> tuple[Header | None, list[Problem]]:
    """Gives the header if all the file's values are there, and any fault in its length."""
    if 0 in header.shape:
        return refuse("zero-size", f"has the shape {dimensions(header.shape)}, which is empty")
    found = size - header.offset
    message = (
        f"holds {found:,} bytes of values, expected {header.nbytes:,} "
        f"for {dimensions(header.shape)} {header.dtype.name}"
    )
    if found < header.nbytes:
        return refuse("short-data", message)
    return header, refuse("surplus-data", message)[1] if found > header.nbytes else []
