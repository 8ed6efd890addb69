"""What the PPM reader of TensorRT's samples gets from a file, which need not be its picture."""

import re

import numpy as np

from calibprep.formats.ppm import MAX_HEADER_BYTES
from calibprep.system.arrays import Array

# Four tokens, and one byte that is skipped. Anything else in a number's place stops the reader.
_HEADER = re.compile(rb"\s*\S+\s+(\d{1,9})\s+(\d{1,9})\s+\d+.", re.DOTALL)


def most_bytes(size: tuple[int, int]) -> int:
    return MAX_HEADER_BYTES + 3 * size[0] * size[1]


def as_read(data: bytes, size: tuple[int, int]) -> Array:
    """It pours width x height x 3 bytes into a black buffer of its own size, and checks nothing."""
    buffer = np.zeros((size[1], size[0], 3), np.uint8)
    if header := _HEADER.match(data):
        length = min(3 * int(header[1]) * int(header[2]), buffer.size)
        poured = np.frombuffer(data[header.end() : header.end() + length], np.uint8)
        buffer.reshape(-1)[: len(poured)] = poured
    return buffer
