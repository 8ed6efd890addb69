"""What every decoder gives, and the steps that they share."""

import re
from typing import NamedTuple

import numpy as np

from calibprep.problems import CalibprepError, DataError, Problem, warning
from calibprep.system.arrays import Array

ORIENTATION_TAG = 0x0112
RANGE_HINT = "Give the camera's range with --source-range LOW,HIGH."

_OUT_OF_MEMORY = re.compile(
    r"out of memory|insufficient memory|memory allocation (error|fail)|bad_alloc|decoder error -9",
    re.IGNORECASE,
)


class DecodingSettings(NamedTuple):
    background: tuple[int, int, int] = (0, 0, 0)
    source_range: tuple[float, float] | None = None


class Picture:
    """An image whose header has been read. `width` and `height` are as stored."""

    kind = ""

    def __init__(self, width: int, height: int, settings: DecodingSettings) -> None:
        self.width, self.height, self.settings = width, height, settings
        self.warnings: list[Problem] = []
        self.orientation = 1
        # Whether the file has more than 8 bits a sample. Final once the pixels are decoded.
        self.is_deep = False

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height once turned upright. Some formats settle it only when decoded."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def peak_bytes(self, cover: int | None) -> int:
        """Estimates the memory to decode and resize it. `cover` is the longest side needed."""
        return 24 * self.width * self.height

    def pixels(self, cover: tuple[int, int] | None = None) -> Array:
        """Decodes to upright H x W x 3 uint8. A JPEG may shrink, but never below `cover`."""
        if cover and self.orientation > 4:
            cover = cover[1], cover[0]
        try:
            return turned_upright(self._decode(cover), self.orientation)
        except CalibprepError:
            raise
        except Exception as cause:  # image libraries raise many kinds
            raise self.failure(self.kind, cause) from cause

    def _decode(self, cover: tuple[int, int] | None) -> Array:
        raise NotImplementedError

    @staticmethod
    def failure(kind: str, cause: Exception) -> Exception:
        """What to raise for a decoder's error. Running out of memory is not the file's fault."""
        if is_out_of_memory(cause):
            return MemoryError(f"there is too little memory to decode a {kind} file")
        if type(cause).__name__ == "DecompressionBombError":
            hint = "To use it, raise --max-pixels (in Python, PIL.Image.MAX_IMAGE_PIXELS too)."
            return DataError("oversized", "", str(cause).split(", could be")[0], hint)
        # Pillow's text for this one holds a memory address, which would change the manifest.
        unknown = type(cause).__name__ == "UnidentifiedImageError"
        detail = "its header cannot be read" if unknown else str(cause).strip()
        message = f"is a damaged or unsupported {kind} file ({detail or type(cause).__name__})"
        return DataError("damaged", "", message, "Fetch it again, or save it as an 8-bit image.")

    def _eight_bits(self, samples: Array, maxval: int | None) -> Array:
        """Scale samples to 0..255. `maxval` is None where the format implies no range."""
        if maxval == 255:
            return samples.astype(np.uint8, copy=False)
        self.is_deep = samples.itemsize > 1
        if samples.dtype.kind == "f" and not np.isfinite(samples).all():
            raise DataError("not-finite", "", "holds NaN or infinity", "Fill those pixels.")
        if self.settings.source_range and (maxval is None or maxval > 255):
            low, high = self.settings.source_range
        elif maxval is None:
            found = f"{samples.dtype.name} samples from {samples.min():g} to {samples.max():g}"
            raise DataError(
                "unknown-range", "", f"holds {found}, and no range is given for them", RANGE_HINT
            )
        else:
            low, high = 0, maxval
            if maxval == 65535 and 0 < (top := int(samples.max())) < 1 << 14:
                message = f"has 16-bit samples that reach only {top}, so it comes out dark"
                self.warnings.append(warning("unknown-range", "", message, RANGE_HINT))
        scaled = np.subtract(samples, low, dtype=np.float32)
        scaled *= 255 / (high - low)
        return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)

    def _rgb(self, colour: Array, alpha: Array | None = None) -> Array:
        """Grey or RGB uint8 as RGB, composited on the background."""
        colour = np.atleast_3d(colour)
        if alpha is None or alpha.min() == 255:
            return np.repeat(colour, 3, axis=2) if colour.shape[2] == 1 else colour
        cover = alpha.astype(np.uint16)[..., None]
        mixed = (255 - cover) * np.array(self.settings.background, np.uint16)
        mixed += colour * cover
        mixed += 127
        mixed //= 255
        result: Array = mixed.astype(np.uint8)
        return result


def is_out_of_memory(cause: Exception) -> bool:
    """C libraries say so only in words. libheif uses the same ones for its own limits."""
    says_so = _OUT_OF_MEMORY.search(str(cause)) and "limit" not in str(cause).lower()
    return isinstance(cause, MemoryError) or bool(says_so)


def exif_orientation(block: bytes) -> int:
    """The orientation in an EXIF block. Odd metadata counts as none."""
    tiff = block.removeprefix(b"Exif\0\0")

    def number(at: int, size: int) -> int:
        return int.from_bytes(tiff[at : at + size], "little" if tiff[:2] == b"II" else "big")

    table = number(4, 4)
    for entry in range(table + 2, min(table + 2 + 12 * number(table, 2), len(tiff)), 12):
        if number(entry, 2) == ORIENTATION_TAG:
            value = number(entry + 8, {1: 1, 4: 4, 9: 4}.get(number(entry + 2, 2), 2))
            return value if 1 <= value <= 8 else 1
    return 1


def turned_upright(pixels: Array, orientation: int) -> Array:
    """Applies an EXIF orientation."""
    if orientation == 1:
        return np.ascontiguousarray(pixels)
    from PIL import Image  # several times faster than copying a transposed array

    steps = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270"]
    step = [*steps, "TRANSVERSE", "ROTATE_90"][orientation - 2]
    return np.asarray(Image.fromarray(pixels).transpose(Image.Transpose[step]))
