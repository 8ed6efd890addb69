"""Bytes to upright 8-bit RGB pixels, by content. The size is known before any pixel is decoded."""

from calibprep.decoding import jpeg
from calibprep.decoding.picture import DecodingSettings, Picture
from calibprep.formats.picture_files import image_format
from calibprep.problems import CalibprepError, DataError
from calibprep.system.arrays import Array

MAX_PIXELS = 120_000_000

_lifts_pillow_limit = False  # put off until Pillow is needed, as its import takes 20 ms


def lift_pillow_limit() -> None:
    """Lifts Pillow's global limit, which would overrule --max-pixels. Only the CLI may do so."""
    global _lifts_pillow_limit
    _lifts_pillow_limit = True


def identify(head: bytes) -> str:
    if kind := image_format(head):
        return kind
    found = f"starts with {repr(head[:12])[1:]}" if head else "is empty"
    expected = "JPEG, PNG, TIFF, WebP, BMP, GIF, AVIF, HEIC or Netpbm"
    raise DataError("not-an-image", "", f"{found}, expected {expected}", "Convert or remove it.")


def open_picture(
    data: bytes, settings: DecodingSettings, max_pixels: int = MAX_PIXELS, min_side: int = 1
) -> Picture:
    """Read and check the header. Errors leave the file's name for the caller to fill in."""
    kind = identify(data)
    try:
        picture = _open(kind, data, settings)
    except CalibprepError:
        raise
    except Exception as cause:  # image libraries raise many kinds
        raise Picture.failure(kind, cause) from cause
    size = f"{picture.width}x{picture.height}"
    if min(picture.width, picture.height) < 1:
        raise DataError("zero-size", "", f"has the size {size}", "Convert the original again.")
    if picture.width * picture.height > max_pixels:
        message = f"is {size}, over the limit of {max_pixels:,} pixels"
        raise DataError("oversized", "", message, "To use it, raise --max-pixels.")
    if min(picture.width, picture.height) < min_side:
        raise DataError("too-small", "", f"is {size}, under --min-side {min_side}")
    return picture


def read_index_mask(data: bytes) -> Array:
    """Gives the H x W class indices of a PNG file, upright."""
    from calibprep.decoding.pillow import PillowPicture

    picture = open_picture(data, DecodingSettings())
    if isinstance(picture, PillowPicture) and picture.kind == "PNG":
        if (indices := picture.class_indices()) is not None:
            return indices
        found = "in colours"
    else:
        found = f"in {picture.kind} format"
    hint = "Save each mask as a grey or palette PNG file whose values are the model's classes."
    raise DataError("annotations-unused", "", f"is a mask {found}, expected class indices", hint)


def _open(kind: str, data: bytes, settings: DecodingSettings) -> Picture:
    if kind == "JPEG":
        return jpeg.Jpeg(data, settings)
    if kind == "PPM" and data[1] in b"567":
        from calibprep.decoding.other_formats import BinaryNetpbm

        return BinaryNetpbm(data, settings)
    if kind == "HEIF":
        from calibprep.decoding.other_formats import Heif

        return Heif(data, settings)
    from PIL import Image

    from calibprep.decoding.pillow import PillowPicture

    if _lifts_pillow_limit:
        Image.MAX_IMAGE_PIXELS = None
    return PillowPicture(kind, data, settings)
