"""Writes and inspects the headers of files that hold tensors: NPY, .batch and ONNX's .pb."""

import math
import re
import struct
from typing import IO

import numpy as np

from calibprep.formats.header import Header, check_length, refuse
from calibprep.problems import Problem
from calibprep.system.arrays import Shape

NPY_MAGIC = b"\x93NUMPY"
MAX_NPY_HEADER_BYTES = 10_000  # NumPy's own limit

_DTYPE = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?(?:b1|[iu][1248]|f[248]))['"]""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(((?:\s*\d{1,18}L?\s*(?:,|(?=\)))){0,32})\s*\)""")

_SIDES = struct.Struct("<4i")

ONNX_DTYPES = {  # by TensorProto.DataType
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
    **{9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64"},
}
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA = 0x08, 0x10, 0x42, 0x4A  # protobuf field tags


# NumPy's NPY. The header is matched, never evaluated, and nothing is unpickled.


def npy_header(shape: Shape, dtype: str) -> bytes:
    """Makes an NPY header of a fixed length, so that the count can be filled in at the end."""
    text = repr({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)})
    length = 118 if len(shape) <= 6 else 502  # which ends it on a multiple of 64 bytes
    return (
        NPY_MAGIC
        + b"\x01\x00"
        + struct.pack("<H", length)
        + text.encode().ljust(length - 1)
        + b"\n"
    )


def inspect_npy(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    start = stream.read(12)
    if len(start) < 12 or not start.startswith(NPY_MAGIC) or start[6] not in (1, 2, 3):
        return refuse("bad-header", f"starts with {repr(start[:8])[1:]}, expected an NPY header")
    text_at = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:text_at], "little")
    if length > MAX_NPY_HEADER_BYTES:
        message = f"has a header of {length:,} bytes, over the limit of {MAX_NPY_HEADER_BYTES:,}"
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


# The .batch files of TensorRT's samples: N, C, H, W as int32, then float32 values.


def batch_header(shape: Shape, dtype: str) -> bytes:
    return _SIDES.pack(*shape)


def inspect_batch(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    head = stream.read(_SIDES.size)
    if len(head) < _SIDES.size or min(_SIDES.unpack(head)) < 0:
        return refuse("bad-header", "does not start with N, C, H and W as four int32")
    found = Header(_SIDES.unpack(head), np.dtype("<f4"), _SIDES.size)
    labels = 4 * found.shape[0]  # one optional float an image
    has_labels = size == found.offset + found.nbytes + labels
    return check_length(found, size - labels if has_labels else size)


# ONNX's TensorProto with its values in `raw_data`, which is a header and then the values.


def onnx_header(shape: Shape, dtype: str) -> bytes:
    data_type = next(number for number, name in ONNX_DTYPES.items() if name == dtype)
    length = math.prod(shape) * np.dtype(dtype).itemsize
    fields = [*((_DIMS, side) for side in shape), (_DATA_TYPE, data_type), (_RAW_DATA, length)]
    return b"".join(bytes([tag]) + _varint(value) for tag, value in fields)


def inspect_onnx(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    shape, dtype = [], None
    for _ in range(40):
        tag, value = _read_varint(stream), _read_varint(stream)
        if tag == _DIMS:
            shape.append(value)
        elif tag == _DATA_TYPE:
            dtype = ONNX_DTYPES.get(value)
        elif tag == _NAME:
            stream.seek(min(stream.tell() + value, size))
        elif tag == _RAW_DATA and dtype:
            return check_length(Header(tuple(shape), np.dtype(dtype), stream.tell()), size)
        else:
            break
    return refuse("bad-header", "is not an ONNX tensor with numbers as its raw data")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 63, 7):
        byte = int.from_bytes(stream.read(1), "little")
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value
