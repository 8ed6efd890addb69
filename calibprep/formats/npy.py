"""NumPy's NPY. The header is matched, never evaluated, and nothing is unpickled."""

import re
import struct
from typing import IO

import numpy as np

from calibprep.formats.header import Header, check_length, refuse
from calibprep.problems import Problem
from calibprep.system.arrays import Shape

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000  # NumPy's own limit

_DTYPE = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?(?:b1|[iu][1248]|f[248]))['"]""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(((?:\s*\d{1,18}L?\s*(?:,|(?=\)))){0,32})\s*\)""")


def header(shape: Shape, dtype: str) -> bytes:
    """Makes an NPY header of a fixed length, so that the count can be filled in at the end."""
    text = repr({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)})
    length = 118 if len(shape) <= 6 else 502  # which ends it on a multiple of 64 bytes
    return MAGIC + b"\x01\x00" + struct.pack("<H", length) + text.encode().ljust(length - 1) + b"\n"


def inspect(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    start = stream.read(12)
    if len(start) < 12 or not start.startswith(MAGIC) or start[6] not in (1, 2, 3):
        return refuse("bad-header", f"starts with {repr(start[:8])[1:]}, expected an NPY header")
    text_at = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:text_at], "little")
    if length > MAX_HEADER_BYTES:
        message = f"has a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
        return refuse("bad-header", message)
    stream.seek(text_at)
    text = stream.read(length)
    dtype, order, shape = _DTYPE.search(text), _ORDER.search(text), _SHAPE.search(text)
    if not order or not shape or len(text) < length:
        return refuse("bad-header", "has a damaged NPY header")
    if not dtype:
        kind = "pickled Python objects, which are never loaded" if b"|O" in text else "another type"
        return refuse("wrong-dtype", f"holds {kind}, expected plain integers or floats")
    sides = tuple(map(int, re.findall(rb"\d+", shape[1])))
    found = Header(sides, np.dtype(dtype[1].decode()), text_at + length, order[1] == b"True")
    return check_length(found, size)
