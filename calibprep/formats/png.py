"""PNG with 8-bit RGB or grey pixels."""

import io
import struct
from typing import IO

import numpy as np

from calibprep.formats.header import Header, refuse
from calibprep.formats.signatures import image_format
from calibprep.problems import DataError, Problem
from calibprep.system.arrays import Array
from calibprep.system.pillow import strictly

MAX_PIXELS = 16_384**2  # the largest canvas
_CHANNELS = {0: 1, 2: 3}  # by colour type


def encode(pixels: Array) -> bytes:
    from PIL import Image

    out = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(out, "PNG", compress_level=1)
    return out.getvalue()


def decode(data: bytes) -> Array:
    from PIL import Image

    try:
        pixels = strictly(lambda: np.asarray(Image.open(io.BytesIO(data), formats=["PNG"])))
        return np.atleast_3d(pixels)
    except MemoryError:
        raise
    except Exception as cause:  # Pillow's decoders raise many kinds
        raise DataError("damaged", "", f"is a damaged PNG ({cause})", "Write it again.") from cause


def inspect(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    head = stream.read(26)
    if len(head) < 26 or image_format(head) != "PNG":
        return refuse("bad-header", f"starts with {repr(head[:8])[1:]}, expected a PNG header")
    width, height, depth, colour_type = struct.unpack(">IIBB", head[16:])
    if not 0 < width * height <= MAX_PIXELS:
        code = "oversized" if width * height else "zero-size"
        return refuse(code, f"is {width}x{height}, expected 1 to {MAX_PIXELS:,} pixels")
    if depth != 8 or colour_type not in _CHANNELS:
        message = f"has {depth} bits and colour type {colour_type}, expected 8-bit RGB or grey"
        return refuse("wrong-dtype", message)
    return Header((height, width, _CHANNELS[colour_type]), np.dtype("uint8"), 0), []
