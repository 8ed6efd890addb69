"""The photo and the tensor that a recipe has to connect."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calibprep.formats.axes import channels_of, layout_of, size_of
from calibprep.formats.signatures import MAX_FILE_BYTES
from calibprep.problems import DataError, StrPath, UsageError
from calibprep.problems.wording import dimensions
from calibprep.recipes.fields import MAX_SIDE
from calibprep.recipes.geometry import Placement, place
from calibprep.recipes.recipe import Recipe, geometry_of, open_for, steps_of
from calibprep.recipes.values import DTYPES, channels_last
from calibprep.sets.inventory import DataFile
from calibprep.system.arrays import Array
from calibprep.system.files import naming, read_bytes

_SAVE_HINT = "Save what the model gets for one photo: np.save('tensor.npy', x)."


class Gap(NamedTuple):
    """How far a recipe's tensor is from the real one, in pixel levels."""

    largest: float
    mean: float


class PhotoAndTensor:
    def __init__(self, image: StrPath, tensor: StrPath) -> None:
        for path in (image, tensor):
            if not os.path.isfile(path):
                raise UsageError("no such file", "Give a photo, then its NPY tensor.", path)
        self.notes: list[str] = []
        self._gaps: dict[tuple[Recipe, Placement], Gap] = {}
        array = self._read_tensor(Path(tensor))
        layout = layout_of(array.shape)
        width, height = size_of(array.shape, layout)
        self.values = channels_last(array, layout).astype(np.float64)
        self.dtype = array.dtype.name if array.dtype.name in DTYPES else "float32"
        # In pixel levels. float16 holds a value to about an eighth of one.
        self.precision = 0.3 if self.dtype == "float16" else 0.02
        self.tolerance = self.precision
        channels = "gray" if self.values.shape[2] == 1 else "rgb"
        if channels == "gray":
            self.tolerance = 2.1
            self.notes.append("Grey is matched to 2 levels: libraries convert it in other ways.")
        self.rms_tolerance = min(self.tolerance, 0.6)
        self.blank_recipe = Recipe(width=width, height=height, layout=layout, channels=channels)
        with naming(image):
            self._photo = read_bytes(image, MAX_FILE_BYTES)
            picture = open_for(self.blank_recipe, self._photo)
            self.pixels = picture.pixels()
        self.is_turned, self._is_jpeg = picture.orientation != 1, picture.kind == "JPEG"
        for path, content in ((image, self.pixels), (tensor, self.values)):
            if (content == content[0, 0]).all():
                message = "is one flat colour, which shows nothing of the preprocessing"
                raise DataError("flat-frame", path, message, "Use an ordinary colour photo.")

    def decodings(self, placement: Placement) -> dict[bool, Array]:
        """The photo's pixels without draft decoding, and with it where that differs."""
        if self._is_jpeg:
            cover = placement.width, placement.height
            draft = open_for(self.blank_recipe, self._photo).pixels(cover)
            if draft.shape != self.pixels.shape:
                return {False: self.pixels, True: draft}
        return {False: self.pixels}

    def errors(self, recipe: Recipe) -> Array:
        """How far each value of the recipe's tensor is from ours, in pixel levels."""
        steps = steps_of(recipe)
        if recipe.draft or recipe.source_range or not self._is_jpeg:  # these decode differently
            fitted = steps.fit_picture(open_for(recipe, self._photo))
        else:
            fitted = steps.fit_pixels(self.pixels)
        gap = np.abs(channels_last(steps.tensor(fitted), recipe.layout) - self.values)
        levels: Array = gap * np.array(recipe.std) / (recipe.scale or 1)
        return levels

    def fits(self, recipe: Recipe) -> bool:
        return self.gap(recipe).largest <= self.tolerance

    def shows_same_photo(self, other: "PhotoAndTensor") -> bool:
        return np.array_equal(self.pixels, other.pixels)

    def gap(self, recipe: Recipe) -> Gap:
        if (recipe.shape, steps_of(recipe).dtype) != (self.blank_recipe.shape, self.dtype):
            return Gap(math.inf, math.inf)
        # Many geometries put the photo in one place, and the gap is the same for them all.
        plain = replace(
            recipe,
            fit="stretch",
            anchor="center",
            rounding="even",
            crop_fraction=1,
            crop_rounding="floor",
        )
        height, width = self.pixels.shape[:2]
        key = plain, place(geometry_of(recipe), width, height)
        if key not in self._gaps:
            errors = self.errors(recipe)
            self._gaps[key] = Gap(float(errors.max()), float(errors.mean()))
        return self._gaps[key]

    def _read_tensor(self, path: Path) -> Array:
        file = DataFile(str(path), path, "npy")
        if problems := file.inspect(None):
            raise DataError(problems[0].code, path, problems[0].message, _SAVE_HINT)
        assert file.header
        layout = layout_of(file.shape)
        channels, size = channels_of(file.shape, layout), size_of(file.shape, layout)
        if file.count != 1 or channels not in (1, 3) or not 8 <= min(size) <= max(size) <= MAX_SIDE:
            message = f"is {dimensions(file.header.shape)}, expected one image of 1 or 3 channels"
            raise DataError("wrong-shape", path, message, _SAVE_HINT)
        array = next(file.images())
        if not (np.abs(array.astype(np.float64)) < 1e30).all():
            raise DataError("not-finite", path, "holds NaN or infinity", _SAVE_HINT)
        if array.dtype.name not in DTYPES:
            self.notes.append(f"The tensor is {array.dtype.name}; the recipe gives float32.")
        return array
