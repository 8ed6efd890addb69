"""From a canvas to a tensor and back: channel order, layout and (pixel * scale - mean) / std."""

import math
from typing import TYPE_CHECKING

import numpy as np

from calibprep.formats.header import Array
from calibprep.recipes import resampling

if TYPE_CHECKING:
    from calibprep.recipes.recipe import Recipe

CHANNELS = ("rgb", "bgr", "gray")
LAYOUTS = ("nchw", "nhwc")
DTYPES = ("float32", "float16", "uint8")
BLACK_AND_WHITE = np.array([[0], [255]])

_LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R 601 out of 65536, as Pillow has it


def to_tensor(recipe: "Recipe", canvas: Array, out: Array | None = None) -> Array:
    """One image's tensor, written into `out` if that is given."""
    if out is None:
        out = np.empty(recipe.shape, dtype_of(recipe))
    pixels = (
        _planes(recipe, canvas)
        if recipe.layout == "nchw"
        else in_channel_order(canvas, recipe.channels)
    )
    if recipe.scale is None:
        out[...] = pixels
        return out
    values = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
    values[...] = pixels
    # Dividing by 255, as training code does, differs in the last bit from multiplying by 1/255.
    divisor = round(1 / recipe.scale, 1)
    if divisor > 1 and 1 / divisor == recipe.scale:
        values /= np.float32(divisor)
    elif recipe.scale != 1:
        values *= np.float32(recipe.scale)
    if any(recipe.mean):
        values -= _spread(recipe, recipe.mean)
    if any(std != 1 for std in recipe.std):
        values /= _spread(recipe, recipe.std)
    if values is not out:
        out[...] = values
    return out


def dtype_of(recipe: "Recipe") -> str:
    return recipe.dtype or "uint8"


def tensor_bytes(recipe: "Recipe") -> int:
    return math.prod(recipe.shape) * np.dtype(dtype_of(recipe)).itemsize


def in_channel_order(canvas: Array, channels: str) -> Array:
    if channels == "gray":
        grey: Array = ((canvas @ _LUMA + 32768) >> 16).astype(np.uint8)
        return grey[..., None]
    return canvas[..., ::-1] if channels == "bgr" else canvas


def as_rgb(pixels: Array, channels: str) -> Array:
    """The inverse of `in_channel_order`."""
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    return pixels[..., 2::-1] if channels == "bgr" else pixels[..., :3]


def channels_last(tensor: Array, layout: str) -> Array:
    return tensor.transpose(1, 2, 0) if layout == "nchw" else tensor


def value_of(recipe: "Recipe", pixels: Array) -> Array:
    """Values for pixel levels, channels last."""
    values: Array = (pixels * float(recipe.scale or 1) - np.array(recipe.mean)) / recipe.std
    return values


def level_of(recipe: "Recipe", values: Array) -> Array:
    """The pixel levels that values stand for, channels last."""
    levels: Array = (values * np.array(recipe.std) + recipe.mean) / (recipe.scale or 1)
    return levels


def value_limits(recipe: "Recipe") -> tuple[float, float]:
    ends = value_of(recipe, BLACK_AND_WHITE)
    return float(ends.min()), float(ends.max())


def _planes(recipe: "Recipe", canvas: Array) -> Array:
    """Where OpenCV is in use anyway, splitting with it halves the time of a float tensor."""
    cv2 = (
        resampling.opencv() if recipe.filter == resampling.OPENCV_LINEAR and recipe.scale else None
    )
    if cv2 is None or recipe.channels == "gray":
        return in_channel_order(canvas, recipe.channels).transpose(2, 0, 1)
    planes = np.empty((3, *canvas.shape[:2]), np.uint8)
    cv2.split(canvas, list(planes))
    return planes[::-1] if recipe.channels == "bgr" else planes


def _spread(recipe: "Recipe", numbers: tuple[float, ...]) -> Array:
    per_channel = np.array(numbers, np.float32)
    if recipe.layout == "nchw":
        return per_channel[:, None, None]
    return np.tile(per_channel, (recipe.width, 1))
