"""JPEG through simplejpeg, which reports the damage that other decoders fill with grey."""

import io
import re
import struct

import numpy as np
import simplejpeg

from calibprep.decoding.picture import DecodingSettings, Picture, exif_orientation
from calibprep.problems import warning
from calibprep.system.arrays import Array
from calibprep.system.libraries import strictly

_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_MARKER_OR_END = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _JFIF, _EXIF, _ADOBE = 0xDA, 0xE0, 0xE1, 0xEE
_END = b"\xff\xd9"
_MAX_SEGMENTS = 10_000

# What libjpeg also says of files whose picture may be whole.
_DOUBTFUL = re.compile("extraneous bytes|end of JPEG file|Invalid SOS|JFIF|Adobe|ICC|subsampling")


class Jpeg(Picture):
    kind = "JPEG"

    def __init__(self, data: bytes, settings: DecodingSettings) -> None:
        self._data = data
        self._segments, self._scan_at = _header_segments(data)
        frame = next((at for marker, at, _ in self._segments if marker in _FRAMES), None)
        if frame is None:
            raise ValueError("it has no frame header")
        height, width, components = struct.unpack_from(">HHB", data, frame + 5)
        super().__init__(width, height, settings)
        self._is_progressive, self._components = data[frame + 1] in (0xC2, 0xCA), components
        for marker, at, end in self._segments:
            if marker == _EXIF and data.startswith(b"Exif\0", at + 4):
                self.orientation = exif_orientation(data[at + 10 : end])
                break
        if components == 4 and all(marker != _ADOBE for marker, _, _ in self._segments):
            message = "is CMYK without an Adobe marker, so its colours may come out inverted"
            self.warnings.append(warning("ambiguous-cmyk", "", message, "Save it as RGB."))

    def peak_bytes(self, cover: int | None) -> int:
        scale = min(1, cover / min(self.width, self.height) + 1 / 8) if cover else 1
        return int(self.width * self.height * (12 * scale**2 + 6 * self._is_progressive))

    def _decode(self, cover: tuple[int, int] | None) -> Array:
        if self._is_progressive and not _has_every_scan(
            self._data, self._scan_at, self._components
        ):
            raise ValueError("its last scans are missing")
        try:
            return self._through_simplejpeg(self._data, cover, strict=True)
        except ValueError as complaint:
            if not _DOUBTFUL.search(str(complaint)):
                raise
            return self._decode_doubtful(cover, str(complaint))

    def _through_simplejpeg(
        self, data: bytes, cover: tuple[int, int] | None, strict: bool
    ) -> Array:
        shrinks = cover and cover[0] <= self.width and cover[1] <= self.height
        width, height = cover if cover and shrinks else (0, 0)
        pixels: Array = simplejpeg.decode_jpeg(
            data, min_width=width, min_height=height, strict=strict
        )
        return pixels

    def _decode_doubtful(self, cover: tuple[int, int] | None, complaint: str) -> Array:
        """libjpeg reports only its first complaint, so find out whether the picture is whole.

        It is whole if the decoder never reaches what follows the data: then two different
        endings give the same pixels.
        """
        tables = b"".join(
            self._data[at:end]
            for marker, at, end in self._segments
            if marker < _JFIF or marker == _ADOBE
        )
        scan = self._data[self._scan_at :].partition(_END)[0]
        scan = scan[: len(scan.rstrip(b"\0")) + 4]  # the last real bytes may be zeros too
        body = b"\xff\xd8" + tables + scan
        surplus = re.search(r"(\d+) extraneous bytes before marker 0xd[0-79]", complaint)
        padding = len(self._data) - self._scan_at - len(scan)
        lost_its_way = surplus and (
            bytes(256) in scan or int(surplus[1]) - padding > max(256, len(scan) // 50)
        )
        pixels = self._leniently(body + _END, cover)
        other_ending = self._leniently(body + bytes(range(1, 250, 7)) * 16 + _END, cover)
        if lost_its_way or not np.array_equal(pixels, other_ending):
            raise ValueError("part of the picture is missing")
        if "subsampling" not in complaint:
            message = f"is used because its picture is complete, although libjpeg says: {complaint}"
            self.warnings.append(warning("jpeg-oddity", "", message))
        return pixels

    def _leniently(self, data: bytes, cover: tuple[int, int] | None) -> Array:
        try:
            return self._through_simplejpeg(data, cover, strict=False)
        except ValueError:  # a rare chroma layout, for one
            from PIL import Image

            image = strictly(lambda: Image.open(io.BytesIO(data), formats=["JPEG"]).convert("RGB"))
            return np.asarray(image)


def _header_segments(data: bytes) -> tuple[list[tuple[int, int, int]], int]:
    """Each segment's marker, start and end, and where the first scan starts."""
    segments: list[tuple[int, int, int]] = []
    at = 2
    while len(segments) < _MAX_SEGMENTS and (found := _MARKER.search(data, at)):
        marker, start = found[1][0], found.start()
        if marker == _SCAN:
            return segments, start
        at = start + 2 + int.from_bytes(found[2], "big")
        segments.append((marker, start, at))
    return segments, len(data)


def _has_every_scan(data: bytes, at: int, components: int) -> bool:
    """A progressive file that is cut between two scans decodes without a word, but blurred."""
    finished: set[tuple[int, int]] = set()
    while (found := _MARKER_OR_END.search(data, at)) and found[0] != _END:
        start = found.end()
        at = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        if found[0][1] == _SCAN and (header := data[start + 3 : at]):
            *selectors, first, last, bits = header
            if bits & 15 == 0:
                finished |= {(id, n) for id in selectors[::2] for n in range(first, last + 1)}
    return len(finished) >= 64 * components
