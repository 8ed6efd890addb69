"""From a canvas to a tensor and back: channel order, layout and (pixel * scale - mean) / std."""

from typing import NamedTuple

import numpy as np

from calibprep.system.arrays import Array

CHANNELS = ("rgb", "bgr", "gray")
LAYOUTS = ("nchw", "nhwc")
DTYPES = ("float32", "float16", "uint8")
BLACK_AND_WHITE = np.array([[0], [255]])


class Values(NamedTuple):
    """The part of a recipe that turns pixels into numbers. Without a scale they stay pixels."""

    channels: str = "rgb"
    scale: float | None = None
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @property
    def normalises(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def limits(self) -> tuple[float, float]:
        ends = self.of(BLACK_AND_WHITE)
        return float(ends.min()), float(ends.max())

    def of(self, levels: Array) -> Array:
        """The values of pixel levels, channels last."""
        values: Array = (levels * float(self.scale or 1) - np.array(self.mean)) / self.std
        return values

    def levels(self, values: Array) -> Array:
        """The pixel levels that values stand for, channels last."""
        levels: Array = (values * np.array(self.std) + self.mean) / (self.scale or 1)
        return levels

    def write(self, pixels: Array, layout: str, out: Array) -> None:
        """Fill `out` from pixels that are in its layout and channel order already."""
        if self.scale is None:
            out[...] = pixels
            return
        values = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        values[...] = pixels
        # Dividing by 255, as training code does, differs in the last bit from multiplying by 1/255.
        divisor = round(1 / self.scale, 1)
        if divisor > 1 and 1 / divisor == self.scale:
            values /= np.float32(divisor)
        elif self.scale != 1:
            values *= np.float32(self.scale)
        if any(self.mean):
            values -= _spread(self.mean, layout, out)
        if set(self.std) != {1}:
            values /= _spread(self.std, layout, out)
        if values is not out:
            out[...] = values


def pixel_values(channels: str) -> Values:
    count = channel_count(channels)
    return Values(channels, None, (0.0,) * count, (1.0,) * count)


def channel_count(channels: str) -> int:
    return 1 if channels == "gray" else 3


def in_channel_order(canvas: Array, channels: str) -> Array:
    """RGB pixels, channels last. NumPy is many times faster on one channel at a time."""
    if channels == "rgb":
        return canvas
    red, green, blue = canvas[..., 0], canvas[..., 1], canvas[..., 2]
    if channels == "bgr":
        return np.stack([blue, green, red], axis=-1)
    # ITU-R 601 out of 65536, as Pillow has it
    luma = red.astype(np.uint32) * 19595 + green.astype(np.uint32) * 38470
    luma += blue.astype(np.uint32) * 7471
    grey: Array = ((luma + 32768) >> 16).astype(np.uint8)
    return grey[..., None]


def as_rgb(pixels: Array, channels: str) -> Array:
    """The inverse of `in_channel_order`."""
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    return pixels[..., 2::-1] if channels == "bgr" else pixels[..., :3]


def channels_last(tensor: Array, layout: str) -> Array:
    return tensor.transpose(1, 2, 0) if layout == "nchw" else tensor


def _spread(numbers: tuple[float, ...], layout: str, tensor: Array) -> Array:
    """One number for each channel, in the shape that NumPy applies fastest."""
    per_channel = np.array(numbers, np.float32)
    if layout == "nchw":
        return per_channel[:, None, None]
    width = tensor.shape[1]
    return np.tile(per_channel, (width, 1))
