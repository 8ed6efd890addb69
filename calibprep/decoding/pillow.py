"""The other formats through Pillow, steering clear of what it gets silently wrong."""

import io
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, __version__

from calibprep.decoding.picture import (
    ORIENTATION_TAG,
    RANGE_HINT,
    DecodingSettings,
    Picture,
    exif_orientation,
    turned_upright,
)
from calibprep.problems import DataError, warning
from calibprep.system.arrays import Array
from calibprep.system.libraries import strictly

_BITS, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339  # TIFF tags
_BMP_RLE4 = 2
# By a WebP file's first chunk: the bits at which its width and height start, and their length.
_WEBP_SIDES = {b"VP8 ": (48, 64, 14), b"VP8L": (8, 22, 14), b"VP8X": (32, 56, 24)}
_NATIVE = "16L" if sys.byteorder == "little" else "16B"


class PillowPicture(Picture):
    def __init__(self, kind: str, data: bytes, settings: DecodingSettings) -> None:
        self.kind, self._data = kind, data
        try:
            self._image = strictly(self._open)
        except OSError:
            if kind == "WEBP":
                _check_memory_for_webp(data)
            raise
        super().__init__(self._image.width, self._image.height, settings)
        if kind != "TIFF":  # Pillow turns a TIFF as it loads it
            block = _png_exif(data) if kind == "PNG" else self._image.info.get("exif")
            self.orientation = exif_orientation(block) if isinstance(block, bytes) else 1
        is_rle4 = kind == "BMP" and self._image.info["compression"] == _BMP_RLE4
        if is_rle4 and int(__version__.split(".")[0]) < 13:
            message = f"is a 4-bit run-length BMP, which Pillow {__version__} garbles"
            raise DataError("needs-pillow-13", "", message, "Save it as a PNG, or use Pillow 13.")

    def _open(self) -> Any:
        # From memory, never by path: Pillow's memory-mapped route garbles rotated TIFFs.
        image: Any = Image.open(io.BytesIO(self._data), formats=[self.kind])
        tags = getattr(image, "tag_v2", {})
        if tags.get(_PLANAR) == 2 and set(tags.get(_BITS, ())) == {16}:
            # Pillow reads uncompressed 16-bit planes as 8-bit ones.
            order = "16L" if self._data.startswith(b"II") else "16B"
            _change_raw_modes(image, lambda mode: f"{mode};{order}" if len(mode) == 1 else mode)
        return image

    def _decode(self, cover: tuple[int, int] | None) -> Array:
        return strictly(self._read_pixels)

    def _read_pixels(self) -> Array:
        image, self._image = self._image or self._open(), None
        raw_mode = _raw_mode(image.tile[0]) if image.tile else ""
        self._note_further_frames(image)
        image.load()
        self.width, self.height = image.size
        if self.kind != "TIFF":
            self.orientation = _orientation(image)
        key = image.info.get("transparency")
        if image.mode[0] in "IF":
            return self._deep_grey(image, key)
        if getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT) == (2,):
            return self._signed_bytes(np.asarray(image))
        if ";16" in raw_mode and raw_mode[:2] != "BG" and image.mode in ("RGB", "RGBA"):
            return self._deep_colour(image, key, raw_mode)
        if image.mode == "L" and key is not None:
            # Pillow scales 2- and 4-bit samples, but not their colour key.
            grey, step = np.asarray(image), {"L;2": 85, "L;4": 17}.get(raw_mode, 1)
            return self._rgb(grey, (grey != key * step) * np.uint8(255))
        if image.has_transparency_data:
            rgba = np.asarray(image.convert("RGBA"))
            return self._rgb(rgba[..., :3], rgba[..., 3])
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def class_indices(self) -> Array | None:
        """A PNG's upright palette indices or grey levels. None if it holds colours instead."""
        try:
            stored = strictly(lambda: np.array(self._open()))
        except Exception as cause:  # Pillow raises many kinds
            raise self.failure(self.kind, cause) from cause
        if stored.ndim == 3:
            colour = stored[..., :3] if stored.shape[2] > 2 else stored[..., :1]
            if np.ptp(colour, axis=2).any():
                return None
            stored = colour[..., 0]
        indices = stored.astype(np.uint16 if stored.max() > 255 else np.uint8)
        return turned_upright(indices, self.orientation)

    def _note_further_frames(self, image: Any) -> None:
        with suppress(Exception):  # a damaged later frame does not matter
            if getattr(image, "is_animated", False):
                message = "has several frames or pages; the first is used"
                self.warnings.append(warning("first-frame", "", message))

    def _signed_bytes(self, grey: Array) -> Array:
        if self.settings.source_range:
            return self._rgb(self._eight_bits(grey.view(np.int8), None))
        message = "has signed 8-bit samples, which were read as unsigned"
        self.warnings.append(warning("unknown-range", "", message, RANGE_HINT))
        return self._rgb(grey)

    def _deep_grey(self, image: Any, key: int | None) -> Array:
        samples = np.asarray(image)
        tags = getattr(image, "tag_v2", {})
        maxval = None
        if image.mode.startswith("I;16") or self.kind == "PPM":
            maxval = 4095 if tags.get(_BITS) == (12,) else 65535
        grey = self._eight_bits(samples, maxval)
        if tags.get(_PHOTOMETRIC) == 0:  # white is zero
            grey = 255 - grey
        return self._rgb(grey, None if key is None else (samples != key) * np.uint8(255))

    def _deep_colour(self, image: Any, key: tuple[int, ...] | None, raw_mode: str) -> Array:
        """Pillow keeps each sample's high byte. Where the low one matters, read it as well."""
        high, self.is_deep = np.asarray(image), True
        colour, alpha = high[..., :3], high[..., 3] if image.mode == "RGBA" else None
        if key is None and self.settings.source_range is None and colour.max() >= 64:
            return self._rgb(colour, alpha)
        samples = colour.astype(np.uint16) << 8
        if not raw_mode.startswith(("LA", "RGBa")):  # Pillow cannot give these two's low bytes
            again = self._open()
            _change_raw_modes(again, _other_byte)
            samples |= np.asarray(again)[..., :3]
        if key is not None:
            alpha = (samples != key).any(axis=2) * np.uint8(255)
        return self._rgb(self._eight_bits(samples, 65535), alpha)


def _orientation(image: Any) -> int:
    """Reads the EXIF orientation. Like OpenCV and ImageMagick, we ignore one in XMP."""
    if isinstance(block := image.info.get("exif"), bytes):
        return exif_orientation(block)
    with suppress(Exception):  # odd metadata counts as none
        if "Raw profile type exif" in image.info:  # how ImageMagick keeps EXIF in a PNG
            return range(1, 9).index(image.getexif()[ORIENTATION_TAG]) + 1
    return 1


def _check_memory_for_webp(data: bytes) -> None:
    """libwebp has the same words for a damaged file and for lack of memory, so ask for some."""
    header = int.from_bytes(data[20:30], "little")
    first_bit, second_bit, bits = _WEBP_SIDES.get(data[12:16], (0, 0, 0))
    width, height = ((header >> start) % 2**bits for start in (first_bit, second_bit))
    if max(width, height) < 2**14:  # no sound frame is larger
        np.empty((height, width, 8), np.uint8)  # it holds two RGBA canvases


def _png_exif(data: bytes) -> bytes | None:
    """Pillow finds an EXIF block that follows the pixels only by decoding them."""
    at = 8
    while len(header := data[at : at + 8]) == 8 and header[4:].isalpha():
        start, length = at + 8, int.from_bytes(header[:4], "big")
        if header[4:] == b"eXIf":
            return data[start : start + length]
        at = start + length + 4
    return None


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _other_byte(mode: str) -> str:
    bands, _, order = mode.replace("16N", _NATIVE).partition(";")
    return f"{bands};{'16B' if order == '16L' else '16L'}"


def _change_raw_modes(image: Any, change: Any) -> None:
    for place, tile in enumerate(image.tile):
        mode = change(_raw_mode(tile))
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[place] = tile._replace(args=args)
