"""Where an image lands on the canvas. Pure arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from calibprep.problems import UsageError
from calibprep.problems.wording import dimensions
from calibprep.system.arrays import Array

FITS = ("letterbox", "stretch", "crop")
ANCHORS = ("center", "top-left")
CROP_ROUNDINGS = ("floor", "even")

# A side's new length when `old` is scaled to `new`. Model families differ in the rounding and in
# the order of the float operations, and either can move an edge by a pixel.
ROUNDINGS: dict[str, Callable[[int, int, int], int]] = {
    "even": lambda side, old, new: round(side * (new / old)),
    "floor": lambda side, old, new: int(side * (new / old)),
    "floor-exact": lambda side, old, new: side * new // old,
    "half-up": lambda side, old, new: int(side * (new / old) + 0.5),
    "ceil": lambda side, old, new: math.ceil(side * (new / old)),
    "even-reciprocal": lambda side, old, new: round(side * (1 / (old / new))),
    "even-divided": lambda side, old, new: round(side / (old / new)),
}


@dataclass(frozen=True)
class Placement:
    """Where an image lies on the canvas.

    Attributes:
        x, y: The resized image's top left corner. A negative one means that it was cropped.
        width, height: The resized image's size.
        source_width, source_height: The upright image's own size.
    """

    x: int
    y: int
    width: int
    height: int
    source_width: int
    source_height: int

    def to_source(self, boxes: ArrayLike) -> Array:
        """Map x1, y1, x2, y2 boxes (or x, y points) from the canvas into the upright source."""
        mapped = np.array(boxes, dtype=np.float64)
        if mapped.shape != (0,) and mapped.shape[-1:] not in ((2,), (4,)):
            raise UsageError(
                f"boxes have the shape {dimensions(mapped.shape)}, expected a last axis of 4 or 2",
                "Pass the coordinates alone, as in detections[:, :4].",
            )
        source = (self.source_width, self.source_height)
        points = (mapped.reshape(-1, 2) - (self.x, self.y)) * source / (self.width, self.height)
        result: Array = points.clip(0, source).reshape(mapped.shape)
        return result


class Geometry(NamedTuple):
    """The part of a recipe that places an image."""

    width: int
    height: int
    fit: str
    anchor: str
    crop_fraction: float
    rounding: str = "even"
    crop_rounding: str = "floor"


def place(geometry: Geometry, width: int, height: int) -> Placement:
    box_width, box_height = resize_box(geometry.width, geometry.height, geometry.crop_fraction)
    new_width, new_height = box_width, box_height
    if geometry.fit != "stretch":
        limit = min if geometry.fit == "letterbox" else max
        by_width = limit(box_width / width, box_height / height) == box_width / width
        old, new = (width, box_width) if by_width else (height, box_height)
        scaled = ROUNDINGS[geometry.rounding]
        new_width = limit(max(1, scaled(width, old, new)), box_width)
        new_height = limit(max(1, scaled(height, old, new)), box_height)
    x = _offset(geometry, geometry.width - new_width)
    y = _offset(geometry, geometry.height - new_height)
    return Placement(x, y, new_width, new_height, width, height)


def resize_box(width: int, height: int, crop_fraction: float) -> tuple[int, int]:
    return max(1, math.floor(width / crop_fraction)), max(1, math.floor(height / crop_fraction))


def crop_fraction_for(side: int, resized: int) -> float:
    """The shortest decimal with which a canvas of `side` is cut from `resized` pixels."""
    shortened = (math.floor(side * 10**digits / resized) / 10**digits for digits in range(1, 12))
    return float(next(f for f in shortened if f and math.floor(side / f) == resized))


def visible_window(placement: Placement, width: int, height: int) -> tuple[slice, slice]:
    """The rows and columns of a canvas that show the image."""
    return (
        slice(max(placement.y, 0), min(placement.y + placement.height, height)),
        slice(max(placement.x, 0), min(placement.x + placement.width, width)),
    )


def _offset(geometry: Geometry, room: int) -> int:
    if geometry.anchor == "top-left":
        return 0
    if room >= 0:
        return room // 2
    surplus = -room
    return -(round(surplus / 2) if geometry.crop_rounding == "even" else surplus // 2)
