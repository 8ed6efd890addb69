"""Checks a recipe's fields, and puts each in its one canonical form."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from calibprep.problems import UsageError, one_of, whole_number
from calibprep.recipes.geometry import ANCHORS, CROP_ROUNDINGS, FITS, ROUNDINGS
from calibprep.recipes.resampling import FILTERS
from calibprep.recipes.values import CHANNELS, DTYPES, LAYOUTS

MAX_SIDE = 16_384
SCALE_HINT = (
    "The value scale is never guessed: give a model's --preset, --recipe FILE or --scale "
    "(1/255 for 0..1, 1 for 0..255). `calibprep match` finds it from your inference code."
)

_CHOICES: dict[str, Collection[str]] = {
    "fit": FITS,
    "anchor": ANCHORS,
    "filter": FILTERS,
    "rounding": ROUNDINGS,
    "crop_rounding": CROP_ROUNDINGS,
    "channels": CHANNELS,
    "layout": LAYOUTS,
}


def canonical(fields: dict[str, Any]) -> dict[str, Any]:
    for name, choices in _CHOICES.items():
        one_of(name, fields[name], choices)
    if not isinstance(fields["draft"], bool):
        raise UsageError(f"draft is {fields['draft']!r}, expected true or false")
    crop_fraction = number("crop_fraction", fields["crop_fraction"])
    if not 0.25 <= crop_fraction <= 1:
        raise UsageError(f"crop_fraction is {crop_fraction:g}, expected 0.25 to 1")
    fill = numbers("fill", fields["fill"], 3)
    if not all(level.is_integer() and 0 <= level <= 255 for level in fill):
        raise UsageError(f"fill is {fields['fill']!r}, expected whole numbers from 0 to 255")
    return {
        "width": whole_number("width", fields["width"], 1, MAX_SIDE),
        "height": whole_number("height", fields["height"], 1, MAX_SIDE),
        "fill": tuple(map(int, fill)),
        "crop_fraction": crop_fraction,
        "source_range": _source_range(fields["source_range"]),
        **_values(fields),
    }


def number(what: str, value: Any) -> float:
    """A finite number, or text such as "0.5" or "1/255"."""
    try:
        top, slash, bottom = value.partition("/") if isinstance(value, str) else (value, "", "")
        result = float(top) / float(bottom) if slash else float(top)
    except (TypeError, ValueError, ArithmeticError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise UsageError(f"{what} has {value!r}, expected a number such as 0.5 or 1/255")
    return result


def numbers(what: str, value: Any, count: int) -> tuple[float, ...]:
    """`count` numbers, from as many or from one that stands for all."""
    if isinstance(value, str):
        value = value.strip("[]() ").split(",")
    parts = list(np.ravel(value)) if isinstance(value, np.ndarray) else value
    found = [number(what, part) for part in (parts if isinstance(parts, list | tuple) else [parts])]
    if len(found) in (1, 3) and len(set(found)) == 1:
        return (found[0],) * count
    if len(found) != count:
        expected = "1" if count == 1 else f"1 or {count}"
        hint = "Separate them with commas, and write decimals with a point."
        raise UsageError(f"{what} has {len(found)} numbers, expected {expected}", hint)
    return tuple(found)


def _source_range(value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    low, high = numbers("source_range", value, 2)
    if low >= high:
        raise UsageError(f"source_range is {value!r}, expected LOW,HIGH with LOW below HIGH")
    return low, high


def _values(fields: dict[str, Any]) -> dict[str, Any]:
    count = 1 if fields["channels"] == "gray" else 3
    mean, std = numbers("mean", fields["mean"], count), numbers("std", fields["std"], count)
    dtype = None if fields["dtype"] is None else one_of("dtype", fields["dtype"], DTYPES)
    scale = None if fields["scale"] is None else number("scale", fields["scale"])
    normalises = any(mean) or set(std) != {1}
    if dtype == "uint8" and (normalises or scale not in (None, 1)):
        hint = "Leave them out, or choose a float dtype."
        raise UsageError("uint8 holds plain pixels, so it cannot take a scale, mean or std", hint)
    if scale is None and (normalises or dtype not in (None, "uint8")):
        raise UsageError(
            f"{'mean and std need' if normalises else f'{dtype} needs'} a scale", SCALE_HINT
        )
    if scale is None or dtype == "uint8":
        return {"scale": None, "mean": mean, "std": std, "dtype": dtype}
    if min(scale, *std) < 1e-12:
        raise UsageError(f"scale is {scale:g} and std is {std}, expected numbers above 0")
    dtype = dtype or "float32"
    reach = (255 * scale + max(map(abs, mean))) / min(*std, 1)
    if reach > float(np.finfo(dtype).max):
        raise UsageError(f"the values reach {reach:g}, which {dtype} cannot hold", "Check the std.")
    return {"scale": scale, "mean": mean, "std": std, "dtype": dtype}
