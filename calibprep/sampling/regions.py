"""Where a sample comes from: a photo, or one of its boxes or tiles."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calibprep.problems import DataError, Problem, UsageError, warning
from calibprep.problems.wording import dimensions
from calibprep.recipes.canvas import filled
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe
from calibprep.sets import manifest
from calibprep.sources.source import Box
from calibprep.system.arrays import Array

Size = tuple[int, int]  # width and height
_Edges = tuple[float, float, float, float]  # left, top, right and bottom

BOX_CODES = ("zero-box", "tiny-box", "outside-box", "unplaced-box")


class Region(NamedTuple):
    """A rectangle in the upright image. An `aspect` box can reach outside the image."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at {self.x},{self.y}"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a sample comes from. What is not known, or not known before decoding, is None."""

    place: int  # among all the samples of its set or source, from 0
    source: str  # the photo's name, or else the data file's
    region: Region | None = None  # None is the whole photo
    placement: Placement | None = None  # of the region, on the canvas
    size: Size | None = None  # the upright photo's width and height
    source_hash: str | None = None
    labelled_as: str | None = None  # the photo's name in the ground truth
    box_class: str | None = field(default=None, compare=False)  # if the region is a box

    def __str__(self) -> str:
        return f"{self.source} ({self.region})" if self.region else self.source

    def to_photo(self, boxes: Array) -> Array:
        """Maps N x 4 corners from the input's pixels to the photo's. It needs a placement."""
        assert self.placement
        left, top = (self.region.x, self.region.y) if self.region else (0, 0)
        in_region = self.placement.to_source(boxes).reshape(-1, 4)
        in_photo: Array = in_region + np.array([left, top, left, top])
        return in_photo

    @classmethod
    def of_entry(cls, place: int, entry: manifest.Image) -> "Origin":
        if not (entry.source_hash and entry.width and entry.height):  # it was not made from a photo
            return cls(place, entry.source)
        size, box, at = (entry.width, entry.height), entry.region, entry.placement
        region = Region(box.x, box.y, box.width, box.height) if box else None
        fitted_size = (region.width, region.height) if region else size
        placement = Placement(at.x, at.y, at.width, at.height, *fitted_size) if at else None
        return cls(place, entry.source, region, placement, size, entry.source_hash)

    def as_entry(self, file: str, checksum: str, recipe: Recipe | None) -> manifest.Image:
        """Describes the sample for a manifest. One that was given as an array fills the canvas."""
        (width, height), at = self.size or (None, None), self.placement
        placement = manifest.Rectangle(at.x, at.y, at.width, at.height) if at else None
        if recipe and not self.source_hash:
            width, height = recipe.width, recipe.height
            placement = manifest.Rectangle(0, 0, width, height)
        region = manifest.Rectangle(*self.region) if self.region else None
        source_hash = self.source_hash or ""
        return manifest.Image(
            self.source, width, height, file, placement, source_hash, checksum, region
        )


def check_tiles(tile: Size, recipe: Recipe | None) -> list[Problem]:
    """Refuses tiles so small that columns by rows must be meant, and warns of small ones."""
    size = dimensions(tile)
    hint = "--tiles takes a tile's width and height in pixels, such as 640x640, and not a grid."
    enlargement = min(recipe.width / tile[0], recipe.height / tile[1]) if recipe else 1
    if (max(tile) <= 16 and enlargement > 8) or (max(tile) < 8 and recipe is None):
        raise UsageError(f"tiles of {size} pixels are too small to show anything", hint)
    if enlargement <= 4:
        return []
    message = f"tiles of {size} pixels are enlarged {enlargement:.0f} times to fill the canvas"
    return [warning("tiny-tiles", "", message, hint)]


def margin_warnings(boxes: str, margin: float, recipe: Recipe | None) -> list[Problem]:
    """Warns if the recipe crops away what a box's margin has added."""
    if recipe is None or margin <= 1:
        return []
    if recipe.crop_fraction < 1:
        kept = recipe.crop_fraction
        loss = f"keeps only {kept:.0%} of each side, so a margin of {margin * kept:.2f} is left"
    elif recipe.fit == "crop" and boxes == "tight":
        loss = "cuts the ends off each box that has another shape than the canvas"
    else:
        return []
    message = f"--box-margin is {margin:g}, but the recipe's crop {loss}"
    hint = "If inference does not crop the boxes, add --fit stretch --crop-fraction 1."
    return [warning("margin-cropped", "", message, hint)]


def tiles_of(image: Size, tile: Size, overlap: float) -> list[Region]:
    """Lays tiles row by row. The last of a row or a column is moved back to end at the edge."""

    def starts(length: int, side: int) -> list[int]:
        step, last = side - _down(side * overlap), max(0, length - side)
        return [*range(0, last, max(1, step)), last]

    width, height = min(tile[0], image[0]), min(tile[1], image[1])
    columns, rows = starts(image[0], tile[0]), starts(image[1], tile[1])
    return [Region(x, y, width, height) for y in rows for x in columns]


def region_of_box(
    box: Box, image: Size, orientation: int, margin: float, min_side: int, canvas: Size | None
) -> Region:
    """Cuts a box to the image, or grows it to the `canvas`'s shape. An unusable box raises."""
    is_finite = math.isfinite(box.x + box.y + box.width + box.height)
    if not (is_finite and box.width > 0 and box.height > 0):
        raise DataError("zero-box", "", f"has a box of {box.label} with no area")
    left, top, right, bottom = upright_edges(box, image, orientation)
    width, height = right - left, bottom - top
    inside = min(right, image[0]) - max(left, 0), min(bottom, image[1]) - max(top, 0)
    if min(inside) <= 0 or width > 4 * image[0] or height > 4 * image[1]:
        raise DataError("outside-box", "", f"has a box of {box.label} outside the image")
    if round(min(inside), 6) < min_side:
        message = f"has a box of {box.label} of only {inside[0]:.4g}x{inside[1]:.4g}"
        raise DataError("tiny-box", "", message, "Lower --min-box to use such boxes.")
    new_width, new_height = width, height
    if canvas:
        shape = canvas[0] / canvas[1]
        new_width, new_height = max(width, height * shape), max(height, width / shape)
    across, down = (new_width * margin - width) / 2, (new_height * margin - height) / 2
    x, y = _down(left - across), _down(top - down)
    x_end, y_end = _up(right + across), _up(bottom + down)
    if not canvas:
        x, y, x_end, y_end = max(x, 0), max(y, 0), min(x_end, image[0]), min(y_end, image[1])
    if x_end <= max(x, 0) or y_end <= max(y, 0) or x >= image[0] or y >= image[1]:
        raise DataError("outside-box", "", f"has a box of {box.label} outside the image")
    return Region(x, y, x_end - x, y_end - y)


def cut(pixels: Array, region: Region, fill: tuple[int, int, int]) -> Array:
    """Copies a region, so that the image can be freed. What lies outside it gets the fill."""
    x, y, width, height = region
    inside = pixels[max(y, 0) : y + height, max(x, 0) : x + width]
    if inside.shape[:2] == (height, width):
        return inside.copy()
    result = filled(width, height, fill)
    top, left = max(-y, 0), max(-x, 0)
    result[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return result


def upright_edges(box: Box, image: Size, orientation: int) -> _Edges:
    """Places a box in the upright photo, even if it was drawn on a resized or sideways copy."""
    edges = box.x, box.y, box.x + box.width, box.y + box.height
    width, height = box.frame or image
    is_relative = box.frame == (1, 1)
    if not is_relative and not _has_shape(image, width, height):
        if orientation <= 4 or not _has_shape(image, height, width):
            message = f"is {image[0]}x{image[1]}, but its boxes are for {width:g}x{height:g}"
            raise DataError("unplaced-box", "", message, "Give the images that were labelled.")
        left, top, right, bottom = edges[1], edges[0], edges[3], edges[2]
        width, height = height, width
        if orientation in (6, 7):
            left, right = width - right, width - left
        if orientation in (7, 8):
            top, bottom = height - bottom, height - top
        edges = left, top, right, bottom
    across, down = image[0] / width, image[1] / height
    return edges[0] * across, edges[1] * down, edges[2] * across, edges[3] * down


def _has_shape(image: Size, width: float, height: float) -> bool:
    """Whether an image has this aspect ratio, to within the pixel that resizing rounds away."""
    return abs(image[0] * height - image[1] * width) <= max(width, height, *image)


def _down(position: float) -> int:
    return math.floor(round(position, 6))  # so that 9.9999999 counts as 10


def _up(position: float) -> int:
    return -_down(-position)
