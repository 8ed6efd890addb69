"""The one route from an image to its canvas."""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calibprep.decoding.picture import Picture
from calibprep.formats.header import Array
from calibprep.recipes.geometry import Placement, place, resize_box, visible_window
from calibprep.recipes.resampling import resize

if TYPE_CHECKING:
    from calibprep.recipes.recipe import Recipe


class Fitted(NamedTuple):
    """The part of a resized image that the canvas shows. It is padded only when it is used."""

    shown: Array
    placement: Placement

    def canvas(self, recipe: "Recipe") -> Array:
        """H x W x 3 RGB."""
        if self.shown.shape[:2] == (recipe.height, recipe.width):
            return self.shown
        canvas = np.empty((recipe.height, recipe.width, 3), np.uint8)
        canvas[:] = _filled_row(recipe.fill, recipe.width)
        canvas[visible_window(self.placement, recipe.width, recipe.height)] = self.shown
        return canvas


def peak_bytes(recipe: "Recipe", picture: Picture) -> int:
    """About as much as `fit_picture` takes."""
    box = resize_box(recipe.width, recipe.height, recipe.crop_fraction)
    return picture.peak_bytes(max(box) if recipe.draft else None) + 10 * box[0] * box[1]


def fit_picture(recipe: "Recipe", picture: Picture) -> Fitted:
    size = picture.upright_size
    placement = place(recipe, *size)
    pixels = picture.pixels((placement.width, placement.height) if recipe.draft else None)
    if picture.upright_size != size:
        placement = place(recipe, *picture.upright_size)
    return fit_pixels(recipe, pixels, placement)


def fit_pixels(recipe: "Recipe", pixels: Array, placement: Placement) -> Fitted:
    rows, columns = visible_window(placement, recipe.width, recipe.height)
    shown = resize(
        pixels,
        (placement.width, placement.height),
        recipe.filter,
        slice(rows.start - placement.y, rows.stop - placement.y),
        slice(columns.start - placement.x, columns.stop - placement.x),
    )
    is_cropped = shown.shape[:2] != (placement.height, placement.width)
    return Fitted(shown.copy() if is_cropped else shown, placement)  # which lets the rest go


@lru_cache(maxsize=8)
def _filled_row(fill: tuple[int, int, int], width: int) -> Array:
    # Copying whole rows is many times faster than broadcasting three bytes.
    return np.tile(np.array(fill, np.uint8), (width, 1))
