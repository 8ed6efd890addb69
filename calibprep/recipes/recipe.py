"""The recipe: everything that happens to one image."""

import json
import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from calibprep import decoding
from calibprep.decoding.picture import DecodingSettings, Picture
from calibprep.formats.picture_files import MAX_FILE_BYTES
from calibprep.problems import StrPath, UsageError, checked_path, warn
from calibprep.problems.wording import dimensions
from calibprep.recipes.canvas import Fitted, Steps
from calibprep.recipes.fields import PartialRecipe, merged, parsed, size_in, values_in, without
from calibprep.recipes.geometry import Geometry, Placement
from calibprep.recipes.presets import doubts, preset_fields
from calibprep.recipes.values import Values, as_rgb
from calibprep.system.arrays import Array
from calibprep.system.files import naming, read_bytes, write_whole

_NEWER_FIELDS = ("pad_value",)
_NEWER_FILTERS = ("opencv-cubic", "opencv-area")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Our preprocessing, as data: fit an image on a canvas, then turn its pixels into values.

    Each value is `(pixel * scale - mean) / std`. One number stands for all channels.

        recipe = Recipe(width=640, height=384, fill=114, scale=1 / 255)

    Args:
        width, height: The size of the canvas, which is the model's input size.
        fit: "letterbox" pads, "stretch" distorts, and "crop" cuts the image to that size.
        anchor: Whether the image lies in the "center" or at the "top-left".
        fill: The colour of the padding, as one level or as R, G, B.
        filter: "bilinear", "bicubic", "lanczos", "nearest" or "opencv-linear". With cv2
            installed, also "opencv-cubic" and "opencv-area".
        draft: Whether large JPEGs are decoded at a reduced scale, which is faster.
        rounding, crop_rounding: How the resized sides and a crop's offset are rounded.
        crop_fraction: The image is fitted to size / crop_fraction, and the canvas cut from that.
        source_range: The samples that mean 0 and 255 in 16-bit and float images.
        channels, layout, dtype: "rgb", "bgr" or "gray"; "nchw" or "nhwc"; the tensor's type.
        scale, mean, std: The values, in the order of `channels`. No scale gives uint8 pixels.
        pad_value: The padding's value after normalising, in place of `fill`.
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
    pad_value: float | None = None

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
        fields = parsed(vars(self))
        values, dtype = values_in(fields)
        vars(self).update(fields, **values._asdict(), dtype=dtype)
        if self.pad_value is not None:
            if self.scale is None:
                raise UsageError("a pad value needs a scale", "For plain pixels, give a fill.")
            # Where pixels are stored, the nearest colour stands in for it.
            levels = values.levels(np.array([[[self.pad_value]]])).round().clip(0, 255)
            vars(self)["fill"] = tuple(map(int, as_rgb(levels, self.channels).ravel()))

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "Recipe":
        """A model family's preprocessing, such as `Recipe.preset("yolox", width=416, height=416)`.

        Args:
            name: One of those that `calibprep presets` lists.
            overrides: Any of the recipe's fields.
        """
        if ("width" in overrides) != ("height" in overrides):
            raise UsageError("only one of width and height is given", "Give both, or neither.")
        stated = parsed(overrides)
        return completed(merged(preset_fields(name, stated), stated))

    @classmethod
    def load(cls, path: StrPath, **overrides: Any) -> "Recipe":
        """Read a recipe from a file, such as `Recipe.load("calib", layout="nhwc")`.

        Args:
            path: Our JSON, a set, or a timm, Hugging Face or DeepStream config.
            overrides: Any of the recipe's fields.
        """
        from calibprep.recipes.configs import read_config

        fields, notes = read_config(checked_path("the recipe file", path))
        recipe = completed(merged(fields, parsed(overrides)), path)
        for problem in [*notes, *doubts(values_of(recipe))]:
            warn(problem)
        return recipe

    def save(self, path: StrPath) -> None:
        """Write the JSON that `load` and `--recipe` read to `path`."""
        fields = {"format_version": format_version_of(self), **fields_of(self)}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    @property
    def shape(self) -> tuple[int, int, int]:
        """One image's tensor shape, without a batch axis."""
        first, second, third = steps_of(self).shape
        return first, second, third

    def apply(self, image: StrPath | Array) -> Array:
        """The tensor for `image`, which is a file or an H x W x 3 uint8 RGB array."""
        return self.apply_with_placement(image)[0]

    def apply_with_placement(self, image: StrPath | Array) -> tuple[Array, Placement]:
        """The tensor for `image`, and the placement that maps the model's boxes back to it."""
        steps = steps_of(self)
        if isinstance(image, str | os.PathLike):
            fitted = _fit_file(self, image)
        else:
            fitted = steps.fit_pixels(_checked_pixels(image))
        return steps.tensor(fitted), fitted.placement


def completed(fields: PartialRecipe, file: StrPath = "") -> Recipe:
    """The recipe with the defaults for what is unknown. `file` is where the fields came from."""
    if not size_in(fields):
        hint = "Give --size WxH (in Python, width and height), --model, or a preset with a size."
        raise UsageError("the model's input size is not known", hint, file)
    try:
        return Recipe(**fields)
    except UsageError as cause:
        raise UsageError(cause.problem.message, cause.problem.hint, file) from None


def geometry_of(recipe: Recipe) -> Geometry:
    return Geometry(*(getattr(recipe, name) for name in Geometry._fields))


def values_of(recipe: Recipe) -> Values:
    return Values(recipe.channels, recipe.scale, recipe.mean, recipe.std)


def steps_of(recipe: Recipe) -> Steps:
    return Steps(
        geometry_of(recipe),
        recipe.filter,
        recipe.draft,
        recipe.fill,
        values_of(recipe),
        recipe.layout,
        recipe.dtype or "uint8",
        recipe.pad_value,
    )


def fields_of(recipe: Recipe) -> PartialRecipe:
    """Gives the fields as files hold them. One newer than format 1 appears only when it is set.

    So a new field changes no existing file, and voids no calibration cache.
    """
    unset = [name for name in _NEWER_FIELDS if getattr(recipe, name) is None]
    return without(cast(PartialRecipe, vars(recipe)), *unset)


def format_version_of(recipe: Recipe) -> int:
    """Gives the lowest format version that can hold a recipe."""
    has_newer_field = any(name in fields_of(recipe) for name in _NEWER_FIELDS)
    has_newer_value = recipe.filter in _NEWER_FILTERS or recipe.crop_fraction > 1
    return 2 if has_newer_field or has_newer_value else 1


def spelt_out(recipe: Recipe | None) -> str:
    """The text that stands for a recipe in a stream's fingerprint. It must never change."""
    if recipe is None:
        return "None"
    return f"Recipe({', '.join(f'{name}={value!r}' for name, value in fields_of(recipe).items())})"


def stated_fields(recipe: Recipe) -> PartialRecipe:
    return with_defaults(fields_of(recipe))


def with_defaults(fields: PartialRecipe) -> PartialRecipe:
    """Adds the defaults that a preset or a file implies. Without a scale, values stay unknown."""
    defaults = {
        name: field.default
        for name, field in Recipe.__dataclass_fields__.items()
        if field.default is not MISSING
    }
    full = cast(PartialRecipe, defaults) | fields
    full["dtype"] = values_in(full)[1]
    return full if full["dtype"] else without(full, "dtype", "scale", "mean", "std", "pad_value")


def plain_pixels(recipe: Recipe) -> Recipe:
    return replace(recipe, dtype="uint8", scale=None, mean=(0.0,), std=(1.0,), pad_value=None)


def open_for(recipe: Recipe, data: bytes, *limits: int) -> Picture:
    return decoding.open_picture(data, DecodingSettings(recipe.fill, recipe.source_range), *limits)


def _fit_file(recipe: Recipe, path: StrPath) -> Fitted:
    with naming(path):
        picture = open_for(recipe, read_bytes(path, MAX_FILE_BYTES))
        fitted = steps_of(recipe).fit_picture(picture)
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
