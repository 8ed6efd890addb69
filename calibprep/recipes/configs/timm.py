"""timm's config.json, as its evaluation transform reads it."""

from typing import Any

from calibprep.problems import one_of
from calibprep.recipes.presets import IMAGENET, TORCH_CROP, Fields

_FITS = {"center": "crop", "squash": "stretch", "border": "letterbox"}
_FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
_DEFAULTS = {"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic", **IMAGENET}


def read(config: dict[str, Any]) -> Fields:
    config = {**_DEFAULTS, **{key: value for key, value in config.items() if value}}
    channels, height, width = config["input_size"]
    fields = {
        **TORCH_CROP,
        "width": width,
        "height": height,
        "fit": _FITS[one_of("crop_mode", config["crop_mode"], _FITS)],
        "crop_fraction": config["crop_pct"],
        "filter": one_of("interpolation", config["interpolation"], _FILTERS),
        "draft": False,
        "channels": "gray" if one_of("input_size[0]", str(channels), ("1", "3")) == "1" else "rgb",
        "scale": 1 / 255,
        "mean": config["mean"],
        "std": config["std"],
    }
    if fields["fit"] == "letterbox" or width != height:
        fields["rounding"] = "even-divided"
    if fields["fit"] == "letterbox":
        fields["fill"] = [round(255 * mean) for mean in config["mean"]]
    return fields
