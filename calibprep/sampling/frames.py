"""Checks cheap enough for every build: blank, repeated and nearly repeated frames.

Images are H x W x C here, of pixels or of values.
"""

from functools import lru_cache

import numpy as np

from calibprep.problems import Problem, warning
from calibprep.problems.wording import where
from calibprep.system.arrays import Array

Place = tuple[str, int | None]  # a file, and the index in it

BLACK_LEVEL = 4  # a flat 4 still widened a detector's ranges sevenfold; a flat 16 did not
BLACK_HINT = "One black frame can widen a model's ranges several times. Remove it."
FLAT_HINT = "It tells the quantizer nothing. Remove it."

_GRID = 32
_MOST_COMPARED = 256
_ALIKE = 0.9  # correlation of two 8 x 8 sketches


def extremes(image: Array) -> tuple[Array, Array]:
    """Gives each channel's lowest and highest value. Rows go first, which NumPy does faster."""
    return image.min(axis=0).min(axis=0), image.max(axis=0).max(axis=0)


def blankness(pixels: Array) -> str | None:
    """Describes how an image is blank, or gives None if it is not."""
    first, middle = pixels[0, 0].tolist(), pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist()
    if first != middle and max(first + middle) > BLACK_LEVEL:
        return None
    low, high = extremes(pixels)
    if high.max() <= BLACK_LEVEL:
        return "black throughout"
    return "one flat colour" if np.array_equal(low, high) else None


def blank_warning(name: str, canvas: Array) -> Problem:
    if canvas.max() <= BLACK_LEVEL:
        return warning("black-frame", name, "is black throughout", BLACK_HINT)
    return warning("flat-frame", name, "is one flat colour", FLAT_HINT)


def duplicate_warnings(places: list[Place], checksums: list[str]) -> list[Problem]:
    first_with: dict[str, Place] = {}
    warnings = []
    for (file, index), checksum in zip(places, checksums, strict=True):
        if (first := first_with.get(checksum)) is None:
            first_with[checksum] = file, index
        else:
            is_same_file = first == (file, index)
            message = "gives two equal samples" if is_same_file else f"equals {where(*first)}"
            warnings.append(warning("duplicate", file, message, "Keep one of them.", index))
    return warnings


def sampled(image: Array, side: int = _GRID) -> Array:
    """Takes an evenly spaced grid of single pixels from an image."""
    grid: Array = image[_centres(len(image), side)][:, _centres(image.shape[1], side)]
    return grid


def grid_of(image: Array) -> Array:
    return sampled(image[..., image.shape[2] // 2])


@lru_cache(maxsize=256)
def _centres(length: int, parts: int) -> Array:
    return (np.arange(parts) * 2 + 1) * length // (2 * parts)


class Likeness:
    """Compares an evenly spaced sample of a set's images with each other."""

    def __init__(self) -> None:
        self._grids: list[Array] = []
        self._count, self._stride = 0, 1

    def add(self, grid: Array) -> None:
        """Adds one image, in the form that `grid_of` gives."""
        if self._count % self._stride == 0:
            self._grids.append(grid)
        self._count += 1
        if len(self._grids) > _MOST_COMPARED:
            self._grids, self._stride = self._grids[::2], self._stride * 2

    def warnings(self) -> list[Problem]:
        if len(self._grids) < 8:
            return []
        sketches = _sketches(np.array(self._grids, np.float64))
        share = (np.tril(sketches @ sketches.T, -1) > _ALIKE).any(axis=1).mean()
        if share <= 0.5:
            return []
        message = f"about {share:.0%} of the images are nearly the same as another one"
        hint = "Take frames from more scenes, unless the camera will see only this one."
        return [warning("near-duplicates", "", message, hint)]


def _sketches(grids: Array) -> Array:
    """Reduces each grid to 8 x 8 means without its padding, centred and of unit length."""
    grids = np.nan_to_num(grids, posinf=0, neginf=0).clip(-1e30, 1e30)
    grids = _without_flat_rows(_without_flat_rows(grids).swapaxes(1, 2))
    means = grids.reshape(len(grids), 8, _GRID // 8, 8, -1).mean(axis=(2, 4)).reshape(-1, 64)
    means -= means.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(means, axis=1, keepdims=True)
    units: Array = means / np.where(lengths > 0, lengths, 1)
    return units


def _without_flat_rows(grids: Array) -> Array:
    """Drops each grid's flat rows and stretches the rest. A wholly flat grid stays as it is."""
    is_flat = np.ptp(grids, axis=2) == 0
    others_first = np.argsort(is_flat, axis=1, kind="stable")
    places = np.array([_centres(int(count) or _GRID, _GRID) for count in (~is_flat).sum(axis=1)])
    rows = np.take_along_axis(others_first, places, axis=1)
    stretched: Array = grids[np.arange(len(grids))[:, None], rows]
    return stretched
