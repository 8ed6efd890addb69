"""A recipe's fields: each is parsed once, and partial recipes are merged here."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict, cast

import numpy as np

from calibprep.problems import StrPath, UsageError, boolean, one_of, whole_number
from calibprep.problems.wording import nearest
from calibprep.recipes.canvas import FILTERS
from calibprep.recipes.geometry import ANCHORS, CROP_ROUNDINGS, FITS, ROUNDINGS
from calibprep.recipes.values import CHANNELS, DTYPES, LAYOUTS, Values, channel_count

MAX_SIDE = 16_384
SCALE_HINT = (
    "The value scale is never guessed: give a model's --preset, --recipe FILE or --scale "
    "(1/255 for 0..1, 1 for 0..255). `calibprep match` finds it from your inference code."
)


class PartialRecipe(TypedDict, total=False):
    """What a preset, a file, a model or the user says of a recipe. An absent field is unknown."""

    width: int
    height: int
    fit: str
    anchor: str
    fill: tuple[int, int, int]
    filter: str
    draft: bool
    rounding: str
    crop_fraction: float
    crop_rounding: str
    source_range: tuple[float, float] | None
    channels: str
    layout: str
    dtype: str | None
    scale: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad_value: float | None


def parsed(given: Mapping[str, Any], file: StrPath = "") -> PartialRecipe:
    """Checks each field, and gives it in its one canonical form."""
    for name in given:
        if name not in _PARSERS:
            hint = nearest(name, _PARSERS) or f"The fields are {', '.join(_PARSERS)}."
            raise UsageError(f"a recipe has no field {name!r}", hint, file)
    try:
        return cast(PartialRecipe, {name: _PARSERS[name](name, given[name]) for name in given})
    except UsageError as cause:
        raise UsageError(cause.problem.message, cause.problem.hint, file) from None


def merged(base: PartialRecipe, overrides: PartialRecipe) -> PartialRecipe:
    """Puts `overrides` on top of `base`, and drops the fields that they make pointless."""
    outdated: list[str] = []
    if overrides.get("dtype") == "uint8":  # such a model scales the pixels itself
        outdated += ["scale", "mean", "std", "pad_value"]
    if overrides.get("scale") and base.get("dtype") == "uint8":
        outdated.append("dtype")
    if "fit" in base and overrides.get("fit", base["fit"]) != base["fit"]:
        outdated.append("crop_fraction")
    if "fill" in overrides:
        outdated.append("pad_value")
    return without(base, *outdated) | overrides


def without(fields: PartialRecipe, *names: str) -> PartialRecipe:
    return cast(PartialRecipe, {name: value for name, value in fields.items() if name not in names})


def size_in(fields: PartialRecipe) -> tuple[int, int] | None:
    return (fields["width"], fields["height"]) if "width" in fields and "height" in fields else None


def values_in(fields: PartialRecipe) -> tuple[Values, str | None]:
    """The values and the dtype that these fields give together. No dtype means no values."""
    channels, scale, dtype = fields.get("channels", "rgb"), fields.get("scale"), fields.get("dtype")
    mean = numbers("mean", fields.get("mean", 0), channel_count(channels))
    std = numbers("std", fields.get("std", 1), channel_count(channels))
    values = Values(channels, scale, mean, std)
    if dtype == "uint8":
        if values.normalises or scale not in (None, 1):
            message = "uint8 holds plain pixels, so it cannot take a scale, mean or std"
            raise UsageError(message, "Leave them out, or choose a float dtype.")
        return values._replace(scale=None), dtype
    if scale is None:
        if values.normalises:
            raise UsageError("mean and std need a scale", SCALE_HINT)
        if dtype:
            raise UsageError(f"{dtype} needs a scale", SCALE_HINT)
        return values, None
    if min(scale, *std) < 1e-12:
        raise UsageError(f"scale is {scale:g} and std is {std}, expected numbers above 0")
    dtype = dtype or "float32"
    reach = (255 * scale + max(map(abs, mean))) / min(*std, 1)
    reach = max(reach, abs(fields.get("pad_value") or 0))
    if reach > float(np.finfo(dtype).max):
        raise UsageError(f"the values reach {reach:g}, which {dtype} cannot hold", "Check the std.")
    return values, dtype


def number(what: str, value: Any) -> float:
    """Parses a finite number, or text such as "0.5" or "1/255"."""
    try:
        top, slash, bottom = value.partition("/") if isinstance(value, str) else (value, "", "")
        result = float(top) / float(bottom) if slash else float(top)
    except (TypeError, ValueError, ArithmeticError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise UsageError(f"{what} has {value!r}, expected a number such as 0.5 or 1/255")
    return result


def numbers(what: str, value: Any, count: int) -> tuple[float, ...]:
    """Parses `count` numbers, or one that stands for them all."""
    found = _number_list(what, value)
    if len(found) in (1, 3) and len(set(found)) == 1:
        return (found[0],) * count
    if len(found) != count:
        expected = "1" if count == 1 else f"1 or {count}"
        hint = "Separate them with commas, and write decimals with a point."
        raise UsageError(f"{what} has {len(found)} numbers, expected {expected}", hint)
    return found


def _number_list(what: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = value.strip("[]() ").split(",")
    elif isinstance(value, np.ndarray):
        value = list(np.ravel(value))
    elif not isinstance(value, list | tuple):
        value = [value]
    return tuple(number(what, part) for part in value)


def _fill(what: str, value: Any) -> tuple[int, ...]:
    levels = numbers(what, value, 3)
    if not all(level.is_integer() and 0 <= level <= 255 for level in levels):
        raise UsageError(f"fill is {value!r}, expected whole numbers from 0 to 255")
    return tuple(map(int, levels))


def _crop_fraction(what: str, value: Any) -> float:
    fraction = number(what, value)
    if not 0.25 <= fraction <= 2:
        raise UsageError(f"crop_fraction is {fraction:g}, expected 0.25 to 2")
    return fraction


def _source_range(what: str, value: Any) -> tuple[float, float]:
    low, high = numbers(what, value, 2)
    if low >= high:
        raise UsageError(f"source_range is {value!r}, expected LOW,HIGH with LOW below HIGH")
    return low, high


_Parser = Callable[[str, Any], Any]


def _optional(parse: _Parser) -> _Parser:
    return lambda what, value: None if value is None else parse(what, value)


_PARSERS: dict[str, _Parser] = {
    "width": partial(whole_number, low=1, high=MAX_SIDE),
    "height": partial(whole_number, low=1, high=MAX_SIDE),
    "fit": partial(one_of, choices=FITS),
    "anchor": partial(one_of, choices=ANCHORS),
    "fill": _fill,
    "filter": partial(one_of, choices=FILTERS),
    "draft": boolean,
    "rounding": partial(one_of, choices=ROUNDINGS),
    "crop_fraction": _crop_fraction,
    "crop_rounding": partial(one_of, choices=CROP_ROUNDINGS),
    "source_range": _optional(_source_range),
    "channels": partial(one_of, choices=CHANNELS),
    "layout": partial(one_of, choices=LAYOUTS),
    "dtype": _optional(partial(one_of, choices=DTYPES)),
    "scale": _optional(number),
    "mean": _number_list,
    "std": _number_list,
    "pad_value": _optional(number),
}
