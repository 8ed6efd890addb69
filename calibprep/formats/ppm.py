"""Binary PPM. Image libraries open files that break fixed-buffer readers, so we parse it."""

import re
from typing import IO, NamedTuple

import numpy as np

from calibprep.formats.header import Header
from calibprep.formats.signatures import image_format
from calibprep.problems import DataError, Problem, error
from calibprep.system.arrays import Shape

MAX_HEADER_BYTES = 1 << 18  # a comment copied from a JPEG can be 64 KiB long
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


def header(shape: Shape, dtype: str) -> bytes:
    return b"P6\n%d %d\n255\n" % (shape[1], shape[0])


def parse(head: bytes) -> Netpbm:
    """Reads the header of a P5 or P6 file."""
    head = head[:MAX_HEADER_BYTES]
    at, numbers = 2, []
    for field in ("width", "height", "maxval"):
        start = at
        while gap := _GAP.match(head, at):
            at = gap.end()
        number = _NUMBER.match(head, at)
        if number is None or at == start:
            found = repr(head[at : at + 12])[1:] if at < len(head) else "the end of the file"
            if at == MAX_HEADER_BYTES:
                found = f"a header over the limit of {MAX_HEADER_BYTES:,} bytes"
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


def inspect(stream: IO[bytes], size: int) -> tuple[Header | None, list[Problem]]:
    """Finds all that would mislead a reader of four tokens and width x height x 3 bytes."""
    head = stream.read(64)
    if not _PLAIN.match(head):
        head += stream.read(MAX_HEADER_BYTES)
    if not head.startswith(b"P6"):
        return None, [_not_p6(head)]
    try:
        found = parse(head)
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
