"""The one route from an image to its canvas, and on to its tensor."""

from typing import NamedTuple

import numpy as np

from calibprep.decoding.picture import Picture
from calibprep.formats.axes import shape_of
from calibprep.recipes import resampling
from calibprep.recipes.geometry import Geometry, Placement, place, resize_box, visible_window
from calibprep.recipes.values import Values, channel_count, channels_last, in_channel_order
from calibprep.system.arrays import Array, Shape
from calibprep.system.opencv import opencv


class Fitted(NamedTuple):
    """The part of a resized image that the canvas shows. It is padded only when it is used."""

    shown: Array
    placement: Placement


class Steps(NamedTuple):
    """A whole recipe, in the parts that carry it out."""

    geometry: Geometry
    filter: str
    draft: bool
    fill: tuple[int, int, int]
    values: Values
    layout: str
    dtype: str
    pad_value: float | None

    @property
    def shape(self) -> Shape:
        size = self.geometry.width, self.geometry.height
        return shape_of(size, channel_count(self.values.channels), self.layout)

    def peak_bytes(self, picture: Picture) -> int:
        """Estimates the memory that `fit_picture` takes."""
        geometry = self.geometry
        width, height = resize_box(geometry.width, geometry.height, geometry.crop_fraction)
        return picture.peak_bytes(max(width, height) if self.draft else None) + 10 * width * height

    def fit_picture(self, picture: Picture) -> Fitted:
        size = picture.upright_size
        placement = place(self.geometry, *size)
        pixels = picture.pixels((placement.width, placement.height) if self.draft else None)
        if picture.upright_size != size:  # some formats show their orientation only when decoded
            placement = place(self.geometry, *picture.upright_size)
        return self.fit_at(pixels, placement)

    def fit_pixels(self, pixels: Array) -> Fitted:
        height, width = pixels.shape[:2]
        return self.fit_at(pixels, place(self.geometry, width, height))

    def fit_at(self, pixels: Array, placement: Placement) -> Fitted:
        rows, columns = self.window(placement)
        shown = resampling.resize(
            pixels,
            (placement.width, placement.height),
            self.filter,
            slice(rows.start - placement.y, rows.stop - placement.y),
            slice(columns.start - placement.x, columns.stop - placement.x),
        )
        is_cropped = shown.shape[:2] != (placement.height, placement.width)
        return Fitted(shown.copy() if is_cropped else shown, placement)  # which lets the rest go

    def window(self, placement: Placement) -> tuple[slice, slice]:
        return visible_window(placement, self.geometry.width, self.geometry.height)

    def canvas(self, fitted: Fitted) -> Array:
        """Pads a fitted image to the H x W x 3 RGB canvas."""
        width, height = self.geometry.width, self.geometry.height
        if fitted.shown.shape[:2] == (height, width):
            return fitted.shown
        canvas = filled(width, height, self.fill)
        canvas[self.window(fitted.placement)] = fitted.shown
        return canvas

    def tensor(self, fitted: Fitted, out: Array | None = None) -> Array:
        return self.tensor_of_canvas(self.canvas(fitted), fitted.placement, out)

    def tensor_of_canvas(
        self, canvas: Array, placement: Placement | None, out: Array | None = None
    ) -> Array:
        """Normalises a canvas, into `out` if it is given. Only a pad value needs the placement."""
        if out is None:
            out = np.empty(self.shape, self.dtype)
        self.values.write(self._arranged(canvas), self.layout, out)
        if self.pad_value is not None and placement:
            image, (rows, columns) = channels_last(out, self.layout), self.window(placement)
            image[: rows.start] = image[rows.stop :] = self.pad_value
            image[:, : columns.start] = image[:, columns.stop :] = self.pad_value
        return out

    def _arranged(self, canvas: Array) -> Array:
        """The pixels in the tensor's layout and channel order."""
        channels = self.values.channels
        if self.layout == "nhwc":
            return in_channel_order(canvas, channels)
        if channels == "gray":
            return in_channel_order(canvas, channels).transpose(2, 0, 1)
        planes = np.empty((3, *canvas.shape[:2]), np.uint8)
        if self.filter in resampling.OPENCV_FILTERS and (cv2 := opencv()):
            cv2.split(canvas, list(planes))  # where it is in use anyway, as it is twice as fast
        else:
            planes[...] = canvas.transpose(2, 0, 1)
        return planes[::-1] if channels == "bgr" else planes


def filled(width: int, height: int, colour: tuple[int, int, int]) -> Array:
    # Copying whole rows is many times faster than broadcasting three bytes.
    image = np.empty((height, width, 3), np.uint8)
    image[:] = np.frombuffer(bytes(colour) * width, np.uint8).reshape(width, 3)
    return image
