"""Tells image formats by their first bytes, and writes and inspects a set's PPM and PNG files."""

import io
import re
import struct
from typing import IO, NamedTuple

import numpy as np

from calibprep.formats.header import Header, refuse
from calibprep.problems import DataError, Problem, error
from calibprep.system.arrays import Array, Shape
from calibprep.system.libraries import strictly

HEAD_BYTES = 64
MAX_FILE_BYTES = 512 << 20  # a 120-megapixel RGB image takes 360 MB uncompressed

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<BMP>BM.{13}\0\0\0)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<AVIF>....ftyp(?:....){0,8}avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:he[iv][cxms]|m[is]f1))"
    rb"|(?P<PPM>P[1-7][\s#])",
    re.DOTALL,
)

MAX_PPM_HEADER_BYTES = 1 << 18  # a comment copied from a JPEG can be 64 KiB long
INVALID = "invalid Netpbm"
UNSAFE = "valid Netpbm, but unsafe for a fixed-buffer reader"

_GAP = re.compile(rb"\s+|#[^\r\n]*")
_NUMBER = re.compile(rb"\d{1,12}(?=[\s#])")
_PLAIN = re.compile(rb"P6(\s\d{1,12}){3}\s")
_KINDS = {
    b"P1": "a text bitmap",
    b"P2": "a text greymap",
    b"P3": "a text pixmap",
    b"P4": "a bitmap",
    b"P5": "a greymap",
    b"P7": "a PAM file",
}

_MAX_PNG_PIXELS = 16_384**2  # the largest canvas
_CHANNELS = {0: 1, 2: 3}  # by colour type


def image_format(head: bytes) -> str | None:
    """Names the format that these first bytes show. No other format is ever opened."""
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None


# Binary PPM. Image libraries open files that break fixed-buffer readers, so we parse it.


class Netpbm(NamedTuple):
    channels: int
    width: int
    height: int
    maxval: int
    offset: int
    has_comment: bool = False
    ends_in_crlf: bool = False

    @property
    def nbytes(self) -> int:
        return self.width * self.height * self.channels * (1 if self.maxval < 256 else 2)


def ppm_header(shape: Shape, dtype: str) -> bytes:
    return b"P6\n%d %d\n255\n" % (shape[1], shape[0])


def parse_netpbm(head: bytes) -> Netpbm:
    """Reads the header of a P5 or P6 file."""
    head = head[:MAX_PPM_HEADER_BYTES]
    at, numbers = 2, []
    for field in ("width", "height", "maxval"):
        start = at
        while gap := _GAP.match(head, at):
            at = gap.end()
        number = _NUMBER.match(head, at)
        if number is None or at == start:
            found = repr(head[at : at + 12])[1:] if at < len(head) else "the end of the file"
            if at == MAX_PPM_HEADER_BYTES:
                found = f"a header over the limit of {MAX_PPM_HEADER_BYTES:,} bytes"
            raise DataError("bad-header", "", f"{INVALID}: found {found}, expected the {field}")
        numbers.append(int(number[0]))
        at = number.end()
    if head[at] == ord("#") and (comment := _GAP.match(head, at)):
        at = comment.end()
    width, height, maxval = numbers
    channels = 3 if head.startswith(b"P6") else 1
    # Exactly one byte follows maxval: the first pixel may well look like white space.
    crlf = head[at : at + 2] == b"\r\n"
    return Netpbm(channels, width, height, maxval, at + 1, b"#" in head[:at], crlf)


def inspect_ppm(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    """Finds all that would mislead a reader of four tokens and width x height x 3 bytes."""
    head = stream.read(64)
    if not _PLAIN.match(head):
        head += stream.read(MAX_PPM_HEADER_BYTES)
    if not head.startswith(b"P6"):
        return None, [_not_p6(head)]
    try:
        found = parse_netpbm(head)
    except DataError as cause:
        return None, [cause.problem]
    stream.seek(min(found.offset + found.nbytes, size))
    problems = _faults(found, size - found.offset, after_pixels=stream.read(64))
    return Header((found.height, found.width, 3), np.dtype("uint8"), found.offset), problems


def _not_p6(head: bytes) -> Problem:
    kind = image_format(head)
    if kind == "PPM":
        message = f"{UNSAFE}: it is {_KINDS[head[:2]]} ({head[:2].decode()})"
    elif kind:
        message = f"{INVALID}: it is a {kind} file"
    else:
        message = f"{INVALID}: it " + (f"starts with {repr(head[:8])[1:]}" if head else "is empty")
    return error("not-p6", "", f"{message}, expected P6", "A simple reader loads noise.")


def _faults(found: Netpbm, length: int, after_pixels: bytes) -> list[Problem]:
    faults = []
    if not found.width or not found.height:
        message = f"{INVALID}: its size is {found.width}x{found.height}"
        faults.append(error("zero-size", "", message, "The converter failed on this image."))
    if found.has_comment:
        message = f"{UNSAFE}: its header has a # comment"
        hint = "Such a reader takes the size for 0x0, and calibrates on a black image."
        faults.append(error("header-comment", "", message, hint))
    if found.maxval != 255:
        verdict = UNSAFE if 0 < found.maxval < 65536 else INVALID
        message = f"{verdict}: its maxval is {found.maxval}, expected 255"
        faults.append(error("bad-maxval", "", message, "Such a reader gets wrong pixel values."))
    amount = f"it has {max(length, 0):,} bytes of pixels, expected {found.nbytes:,}"
    if length < found.nbytes:
        faults.append(error("short-data", "", f"{INVALID}: {amount}", "The file was cut short."))
    elif length > found.nbytes:
        verdict, hint = INVALID, "Something was appended, or the header is wrong."
        if found.ends_in_crlf:
            hint = "Its header ends in CR LF, which shifts every pixel and rotates the channels."
        elif image_format(after_pixels) == "PPM":
            verdict, hint = UNSAFE, "It holds more than one image."
        faults.append(error("surplus-data", "", f"{verdict}: {amount}", hint))
    return faults


# PNG with 8-bit RGB or grey pixels.


def encode_png(pixels: Array) -> bytes:
    from PIL import Image

    out = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(out, "PNG", compress_level=1)
    return out.getvalue()


def decode_png(data: bytes) -> Array:
    from PIL import Image

    try:
        pixels = strictly(lambda: np.asarray(Image.open(io.BytesIO(data), formats=["PNG"])))
        return np.atleast_3d(pixels)
    except MemoryError:
        raise
    except Exception as cause:  # Pillow's decoders raise many kinds
        raise DataError("damaged", "", f"is a damaged PNG ({cause})", "Write it again.") from cause


def inspect_png(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    head = stream.read(26)
    if len(head) < 26 or image_format(head) != "PNG":
        return refuse("bad-header", f"starts with {repr(head[:8])[1:]}, expected a PNG header")
    width, height, depth, colour_type = struct.unpack(">IIBB", head[16:])
    if not 0 < width * height <= _MAX_PNG_PIXELS:
        code = "oversized" if width * height else "zero-size"
        return refuse(code, f"is {width}x{height}, expected 1 to {_MAX_PNG_PIXELS:,} pixels")
    if depth != 8 or colour_type not in _CHANNELS:
        message = f"has {depth} bits and colour type {colour_type}, expected 8-bit RGB or grey"
        return refuse("wrong-dtype", message)
    return Header((height, width, _CHANNELS[colour_type]), np.dtype("uint8"), 0), []
