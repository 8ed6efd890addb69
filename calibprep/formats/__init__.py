"""The file formats of a set, each a row in `FORMATS`, and the version of our own files."""

from collections.abc import Callable
from typing import IO, Any, NamedTuple

from calibprep.formats.header import Header
from calibprep.formats.picture_files import (
    decode_png,
    encode_png,
    inspect_png,
    inspect_ppm,
    ppm_header,
)
from calibprep.formats.tensor_files import (
    batch_header,
    inspect_batch,
    inspect_npy,
    inspect_onnx,
    npy_header,
    onnx_header,
)
from calibprep.problems import DataError, Problem, StrPath
from calibprep.system.arrays import Array, Shape
from calibprep.system.files import MIB
from calibprep.version import FORMAT_VERSION

MAX_MANIFEST_BYTES = 512 * MIB


def _no_header(shape: Shape, dtype: str) -> bytes:
    return b""


class Format(NamedTuple):
    """A file is a header, then each image's bytes in C order or through `encode`."""

    suffix: str
    header: Callable[[Shape, str], bytes] = _no_header
    inspect: Callable[[IO[bytes], int], tuple[Header | None, list[Problem]]] | None = None
    is_picture: bool = False  # one image a file, as pixels
    encode: Callable[[Array], bytes] | None = None
    decode: Callable[[bytes], Array] | None = None


FORMATS = {
    "ppm": Format(".ppm", ppm_header, inspect_ppm, is_picture=True),
    "npy": Format(".npy", npy_header, inspect_npy),
    "png": Format(".png", _no_header, inspect_png, True, encode_png, decode_png),
    "raw": Format(".raw"),
    "batch": Format(".batch", batch_header, inspect_batch),
    "pb": Format(".pb", onnx_header, inspect_onnx),
    # Photos, which some tools take as they are. They are checked but never written.
    "jpg": Format(".jpg", is_picture=True),
    "bmp": Format(".bmp", is_picture=True),
}


# What a manifest and a recipe file share: their format version, and a manifest's limit.


def check_format_version(version: Any, file: StrPath) -> None:
    if type(version) is not int or version < 1:
        message = f"has the format_version {version!r}, expected a whole number"
        raise DataError("bad-manifest", file, message, "Restore the file, or make it again.")
    if version > FORMAT_VERSION:
        message = f"has format version {version}, newer than this calibprep's {FORMAT_VERSION}"
        raise DataError("newer-format", file, message, "Upgrade calibprep.")
