"""The one route from an image to its canvas, and on to its tensor."""

from typing import NamedTuple

import numpy as np

from calibprep.decoding.picture import Picture
from calibprep.formats.axes import shape_of
from calibprep.problems import UsageError
from calibprep.recipes.geometry import Geometry, Placement, place, resize_box, visible_window
from calibprep.recipes.values import Values, channel_count, channels_last, in_channel_order
from calibprep.system.arrays import Array, Shape
from calibprep.system.libraries import opencv

OPENCV_FILTERS = {
    "opencv-linear": "INTER_LINEAR",
    "opencv-cubic": "INTER_CUBIC",
    "opencv-area": "INTER_AREA",
}
FILTERS = ("bilinear", "bicubic", "lanczos", "nearest", *OPENCV_FILTERS)
# Only cv2 has these. For a sliver's window, which it cannot compute, one of Pillow's stands in.
_ONLY_IN_OPENCV = {"opencv-cubic": "bicubic", "opencv-area": "bilinear"}

# Cropping a sliver would first enlarge it to gigabytes. Past this, only the window is computed.
_MAX_RESIZED_PIXELS = 32_000_000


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
        shown = resize(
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
        if self.filter in OPENCV_FILTERS and (cv2 := opencv()):
            cv2.split(canvas, list(planes))  # where it is in use anyway, as it is twice as fast
        else:
            planes[...] = canvas.transpose(2, 0, 1)
        return planes[::-1] if channels == "bgr" else planes


def filled(width: int, height: int, colour: tuple[int, int, int]) -> Array:
    # Copying whole rows is many times faster than broadcasting three bytes.
    image = np.empty((height, width, 3), np.uint8)
    image[:] = np.frombuffer(bytes(colour) * width, np.uint8).reshape(width, 3)
    return image


# Resizing with Pillow's filters or OpenCV's.


def usable_filters() -> list[str]:
    return [name for name in FILTERS if name not in _ONLY_IN_OPENCV or opencv()]


def resize(pixels: Array, size: tuple[int, int], filter: str, rows: slice, columns: slice) -> Array:
    """The given rows and columns of `pixels` resized to `size` (width, height)."""
    if filter in _ONLY_IN_OPENCV and not opencv():
        hint = "Run `pip install opencv-python-headless`, or use the OpenCV of your inference code."
        raise UsageError(f"the filter {filter} needs cv2, which does not import", hint)
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels[rows, columns]
    window = (columns.stop - columns.start, rows.stop - rows.start)
    whole = window == size or size[0] * size[1] <= _MAX_RESIZED_PIXELS
    if filter in OPENCV_FILTERS:
        if whole and (cv2 := opencv()):
            resized: Array = cv2.resize(
                pixels, size, interpolation=getattr(cv2, OPENCV_FILTERS[filter])
            )
            return resized[rows, columns]
        if filter == "opencv-linear":
            return linear_in_numpy(pixels, size, rows, columns)
        filter = _ONLY_IN_OPENCV[filter]
    from PIL import Image

    image, kernel = Image.fromarray(pixels), Image.Resampling[filter.upper()]
    if whole:
        return np.asarray(image.resize(size, kernel))[rows, columns]
    left, right = (at * width / size[0] for at in (columns.start, columns.stop))
    top, bottom = (at * height / size[1] for at in (rows.start, rows.stop))
    return np.asarray(image.resize(window, kernel, (left, top, right, bottom)))


def linear_in_numpy(pixels: Array, size: tuple[int, int], rows: slice, columns: slice) -> Array:
    """OpenCV's INTER_LINEAR on uint8, with its 11-bit weights and its order of rounding."""
    left, right, left_weight, right_weight = _taps(pixels.shape[1], size[0], columns, across=True)
    top, bottom, top_weight, bottom_weight = _taps(pixels.shape[0], size[1], rows, across=False)

    def weighted(lines: Array, weight: Array) -> Array:
        picked = pixels.take(lines, axis=0)
        summed: Array = picked.take(left, axis=1) * left_weight[:, None]
        summed += picked.take(right, axis=1) * right_weight[:, None]
        summed >>= 4
        summed *= weight[:, None, None]
        summed >>= 16
        return summed

    total = weighted(top, top_weight) + weighted(bottom, bottom_weight)
    result: Array = ((total + 2) >> 2).astype(np.uint8)
    return result


def _taps(old: int, new: int, window: slice, across: bool) -> tuple[Array, Array, Array, Array]:
    """The two neighbours of each output position, and their weights out of 2048."""
    centres = np.arange(window.start, window.stop) + 0.5
    position = (centres * (1 / (new / old)) - 0.5).astype(np.float32)
    before = np.floor(position)
    fraction = position - before
    if across:  # OpenCV leaves the vertical weights alone at the edges
        fraction[(before < 0) | (before >= old - 1)] = 0
    first, second = (np.clip(before.astype(np.intp) + step, 0, old - 1) for step in (0, 1))
    near, far = (np.rint(share * 2048).astype(np.int32) for share in (1 - fraction, fraction))
    return first, second, near, far
