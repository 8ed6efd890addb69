"""The recipe: everything that happens to one image."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from calibprep import decoding
from calibprep.decoding.picture import Picture, Settings
from calibprep.files import write_whole
from calibprep.formats.header import Array
from calibprep.formats.signatures import MAX_FILE_BYTES
from calibprep.problems import DataError, StrPath, UsageError, checked_path, warn
from calibprep.recipes.canvas import Fitted, fit_picture, fit_pixels
from calibprep.recipes.description import doubts
from calibprep.recipes.fields import canonical
from calibprep.recipes.geometry import Placement, place
from calibprep.recipes.presets import preset_fields
from calibprep.recipes.values import to_tensor
from calibprep.text import read_bytes
from calibprep.version import FORMAT_VERSION
from calibprep.wording import dimensions, nearest


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Fit an image on a uint8 canvas, then compute `(pixel * scale - mean) / std`.

    `fill` is RGB. `mean` and `std` are in the order of `channels`. One number stands for all
    channels. Without `scale` the recipe has no values, and gives uint8 pixels.
    """

    width: int
    height: int
    fit: str = "letterbox"
    anchor: str = "center"
    fill: tuple[int, int, int] = (0, 0, 0)
    filter: str = "bilinear"
    draft: bool = True
    rounding: str = "even"
    crop_fraction: float = 1.0
    crop_rounding: str = "floor"
    source_range: tuple[float, float] | None = None
    channels: str = "rgb"
    layout: str = "nchw"
    dtype: str | None = None
    scale: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    if TYPE_CHECKING:  # the arguments take more forms than the fields keep

        def __init__(
            self,
            *,
            width: int,
            height: int,
            fill: int | Sequence[int] = ...,
            scale: float | str | None = ...,
            mean: float | Sequence[float] = ...,
            std: float | Sequence[float] = ...,
            **fields: Any,
        ) -> None: ...

    def __post_init__(self) -> None:
        vars(self).update(canonical(vars(self)))

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "Recipe":
        """A model family's preprocessing. Any field overrides it."""
        if ("width" in overrides) != ("height" in overrides):
            raise UsageError("only one of width and height is given", "Give both, or neither.")
        return combine(preset_fields(name, overrides), overrides)

    @classmethod
    def load(cls, path: StrPath, **overrides: Any) -> "Recipe":
        """Read our JSON, a manifest, or a timm, Hugging Face or nvinfer config."""
        from calibprep.recipes.configs import read_config

        fields, notes = read_config(checked_path("the recipe file", path))
        recipe = combine(fields, overrides, path)
        for problem in [*notes, *doubts(recipe)]:
            warn(problem)
        return recipe

    def save(self, path: StrPath) -> None:
        """Write the JSON that `load` and `--recipe` read."""
        fields = {"format_version": FORMAT_VERSION, **fields_of(self)}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    @property
    def shape(self) -> tuple[int, int, int]:
        """One image's tensor shape, without a batch axis."""
        count = 1 if self.channels == "gray" else 3
        if self.layout == "nchw":
            return count, self.height, self.width
        return self.height, self.width, count

    def apply(self, image: StrPath | Array) -> Array:
        """The tensor for an image file, or for an H x W x 3 uint8 RGB array."""
        return self.apply_with_placement(image)[0]

    def apply_with_placement(self, image: StrPath | Array) -> tuple[Array, Placement]:
        """The tensor, and the placement that maps the model's boxes back to the image."""
        if isinstance(image, str | os.PathLike):
            fitted = _fit_file(self, image)
        else:
            pixels = _checked_pixels(image)
            fitted = fit_pixels(self, pixels, place(self, pixels.shape[1], pixels.shape[0]))
        return to_tensor(self, fitted.canvas(self)), fitted.placement


def combine(base: dict[str, Any], overrides: dict[str, Any], file: StrPath = "") -> Recipe:
    """The recipe of a preset's or a file's fields, with single options on top."""
    if overrides.get("dtype") == "uint8":  # such a model scales the pixels itself
        base = {key: base[key] for key in base if key not in ("scale", "mean", "std")}
    elif overrides.get("scale") is not None and base.get("dtype") == "uint8":
        base = {**base, "dtype": None}
    if overrides.get("fit", base.get("fit")) != base.get("fit", overrides.get("fit")):
        base = {key: base[key] for key in base if key != "crop_fraction"}  # it went with that fit
    fields = {**base, **overrides}
    known = Recipe.__dataclass_fields__
    for name in fields:
        if name not in known:
            hint = nearest(name, known) or f"The fields are {', '.join(known)}."
            raise UsageError(f"a recipe has no field {name!r}", hint, file)
    if "width" not in fields or "height" not in fields:
        hint = "Give --size WxH (in Python, width and height), --model, or a preset with a size."
        raise UsageError("the model's input size is not known", hint, file)
    try:
        return Recipe(**fields)
    except UsageError as cause:
        raise UsageError(cause.problem.message, cause.problem.hint, file) from None


def fields_of(recipe: Recipe) -> dict[str, Any]:
    return dict(vars(recipe))


def stated_fields(recipe: Recipe) -> dict[str, Any]:
    """A recipe without values says nothing about them."""
    unstated = () if recipe.dtype else ("dtype", "scale", "mean", "std")
    return {name: value for name, value in vars(recipe).items() if name not in unstated}


def plain_pixels(recipe: Recipe) -> Recipe:
    return replace(recipe, dtype="uint8", scale=None, mean=(0.0,), std=(1.0,))


def checked_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        hint = "Make one with Recipe(...), Recipe.preset(name) or Recipe.load(path)."
        raise UsageError(f"recipe is {recipe!r}, expected a Recipe", hint)
    return recipe


def open_for(recipe: Recipe, data: bytes, *limits: int) -> Picture:
    return decoding.open_picture(data, Settings(recipe.fill, recipe.source_range), *limits)


def _fit_file(recipe: Recipe, path: StrPath) -> Fitted:
    try:
        picture = open_for(recipe, read_bytes(path, MAX_FILE_BYTES))
        fitted = fit_picture(recipe, picture)
    except DataError as cause:
        raise DataError.of(cause.problem, path) from cause
    for problem in picture.warnings:
        warn(replace(problem, file=os.fspath(path)))
    return fitted


def _checked_pixels(image: object) -> Array:
    found = f"a {type(image).__name__}"
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.size and image.ndim in (2, 3):
            pixels = np.atleast_3d(image)
            if pixels.shape[2] in (1, 3):
                return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        found = f"a {dimensions(image.shape)} {image.dtype} array"
    message = f"the image is {found}, expected a path or an H x W x 3 uint8 RGB array"
    raise UsageError(message, "For a frame from OpenCV, pass frame[..., ::-1].")
