"""Stored images as pictures that people can look at."""

import io
import math
import re
from contextlib import suppress
from functools import cached_property

import numpy as np
from PIL import Image

from calibprep.decoding import open_picture
from calibprep.decoding.picture import Settings
from calibprep.formats import FORMATS
from calibprep.formats.picture_files import MAX_FILE_BYTES, MAX_PPM_HEADER_BYTES
from calibprep.problems import DataError, reading
from calibprep.problems.wording import where
from calibprep.recipes.values import Values, as_rgb, channels_last
from calibprep.sampling.frames import Place, sampled
from calibprep.sets import manifest
from calibprep.sets.inventory import DataFile, Inventory
from calibprep.system.arrays import Array
from calibprep.system.files import open_regular, read_bytes
from calibprep.targets.table import Target
from calibprep.validation import layout_in

SIDE = 160
MOST_SHOWN = 120
# Four tokens, and one byte that is skipped. Anything else in a number's place stops the reader.
_HEADER = re.compile(rb"\s*\S+\s+(\d{1,9})\s+(\d{1,9})\s+\d+.", re.DOTALL)


class Viewer:
    """Keeps an evenly spaced sample of a set's images, as the validation reads them."""

    def __init__(self, inventory: Inventory, values: Values | None, target: Target | None) -> None:
        self.inventory, self.values = inventory, values
        # The size of the buffer into which the target reads every file, if it has one.
        reads_these_ppms = target and target.format == inventory.main.format == "ppm"
        self.buffer_size = target.size if target and reads_these_ppms else None
        self._files = {file.name: file for file in inventory.main.files}
        places = [
            file.place(at) for file in inventory.main.files for at in range(file.apparent_count)
        ]
        numbers = np.linspace(0, len(places) - 1, min(len(places), MOST_SHOWN)).round().astype(int)
        captions = [where(*place) for place in places]
        if inventory.manifest and len(inventory.manifest.images) == len(places):
            captions = [_caption(image) for image in inventory.manifest.images]
        self._captions = {places[number]: captions[number] for number in numbers}
        self._kept: dict[Place, Array] = {}

    def watch(self, place: Place, image: Array) -> None:
        if place in self._captions:
            self._kept[place] = _reduced(image)

    def sheet(self) -> list[tuple[Image.Image, str]]:
        show = self._as_read if self.buffer_size else self.picture
        pictures = ((show(place), caption) for place, caption in self._captions.items())
        return [(picture, caption) for picture, caption in pictures if picture]

    def grids(self) -> list[Array]:
        """Some of each kept image's values, with a column for each channel."""
        grids = (sampled(image, 64).astype(np.float64) for image in self._kept.values())
        return [grid.reshape(-1, grid.shape[2]) for grid in grids]

    def picture(self, place: Place) -> Image.Image | None:
        if (file := self._files.get(place[0])) is None:
            return None
        with suppress(DataError):  # the validation has reported it
            picture = Image.fromarray(np.ascontiguousarray(self._pixels(file, place)))
            picture.thumbnail((SIDE, SIDE))
            return picture
        return None

    def _as_read(self, place: Place) -> Image.Image | None:
        assert self.buffer_size
        path = self._files[place[0]].path
        with suppress(DataError), reading(path), open_regular(path)[0] as file:
            data = file.read(MAX_PPM_HEADER_BYTES + 3 * math.prod(self.buffer_size))
            picture = Image.fromarray(_in_a_fixed_buffer(data, self.buffer_size))
            picture.thumbnail((SIDE, SIDE))
            return picture
        return None

    def _pixels(self, file: DataFile, place: Place) -> Array:
        if place in self._kept:
            return self._as_pixels(self._kept[place])
        if file.is_readable and (layout := layout_in(file, self.inventory)):
            image = next(file.images(place[1] or 0))
            return self._as_pixels(_reduced(channels_last(image, layout)))
        if not FORMATS[file.format].is_picture:
            raise DataError("damaged", file.name, "cannot be shown")
        # A faulty PPM is often still a picture.
        return open_picture(read_bytes(file.path, MAX_FILE_BYTES), Settings()).pixels()

    @cached_property
    def _usual_range(self) -> tuple[float, float]:
        finite = [grid for grid in self.grids() if np.isfinite(grid).all()] or [np.eye(2)]
        low, high = np.median([(grid.min(), grid.max()) for grid in finite], axis=0)
        return low, high

    def _as_pixels(self, image: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.values and len(self.values.mean) == image.shape[2]:
                levels = self.values.levels(image)
            else:
                low, high = self._usual_range
                levels = (image.astype(np.float64) - low) * 255 / ((high - low) or 1)
        pixels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
        colours = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., :1]
        return as_rgb(colours, self.values.channels if self.values else "rgb")


def _caption(entry: manifest.Image) -> str:
    """Names a sample. The file's own name comes first, as a long caption is cut off."""
    folder, _, name = entry.source.rpartition("/")
    region = f", {entry.region}" if entry.region else ""
    return f"{name}{region}" + (f" ({entry.source})" if folder else "")


def _reduced(image: Array) -> Array:
    stride = math.ceil(max(image.shape[:2]) / (2 * SIDE))
    return image[::stride, ::stride].copy()


def encoded(picture: Image.Image, format: str) -> bytes:
    out = io.BytesIO()
    picture.save(out, format)
    return out.getvalue()


def contact_sheet(viewer: Viewer) -> bytes:
    pictures = [picture for picture, _ in viewer.sheet()]
    if not pictures:
        message, hint = "has no image that can be shown", "An .html report gives the findings."
        raise DataError("no-data", viewer.inventory.root, message, hint)
    gap = 4
    width, height = (max(sides) + gap for sides in zip(*(p.size for p in pictures), strict=True))
    columns = min(len(pictures), math.ceil(math.sqrt(2.5 * len(pictures))))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (gap + number % columns * width, gap + number // columns * height))
    return encoded(sheet, "PNG")


def _in_a_fixed_buffer(data: bytes, size: tuple[int, int]) -> Array:
    """The PPM reader of TensorRT's samples pours the pixels into a black buffer, unchecked."""
    buffer = np.zeros((size[1], size[0], 3), np.uint8)
    if header := _HEADER.match(data):
        length = min(3 * int(header[1]) * int(header[2]), buffer.size)
        poured = np.frombuffer(data[header.end() : header.end() + length], np.uint8)
        buffer.reshape(-1)[: len(poured)] = poured
    return buffer
