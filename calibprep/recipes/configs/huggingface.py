"""The configs of Hugging Face's hub: transformers' Pillow-based processors, and timm's."""

import re
from typing import Any

from calibprep.problems import Problem, UsageError, one_of, warning
from calibprep.recipes.geometry import crop_fraction_for
from calibprep.recipes.presets import IMAGENET, OPENAI, SHORT_SIDE_CROP, TORCH_CROP, Fields

MARKS = {"image_processor_type", "feature_extractor_type", "image_mean", "do_resize"}

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_COMMON = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "do_center_crop": False,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": 2,
}
_CROP = {"do_center_crop": True, "crop_size": 224}
_CLIP = {
    **_CROP,
    "size": {"shortest_edge": 224},
    "resample": 3,
    "image_mean": OPENAI["mean"],
    "image_std": OPENAI["std"],
}
# What each class fills in. The form of its default size says what a bare number means.
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": {"size": {"height": 224, "width": 224}},
    "Siglip": {"size": {"height": 224, "width": 224}, "resample": 3},
    "DeiT": {**_CROP, "size": {"height": 256, "width": 256}, "resample": 3},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 3},
    "CLIP": _CLIP,
    "Bit": _CLIP,
    "MobileNetV1": {**_CROP, "size": {"shortest_edge": 256}},
    "MobileNetV2": {**_CROP, "size": {"shortest_edge": 256}},
    "RTDetr": {"size": {"height": 640, "width": 640}, "do_normalize": False},
}
_NO_EFFECT_ON_PIXELS = {"do_convert_rgb", "do_convert_annotations", "do_reduce_labels"}
_HINT = "Let `calibprep match` find a recipe, or run the processor itself with --transform."

_TIMM_FITS = {"center": "crop", "squash": "stretch", "border": "letterbox"}
_TIMM_DEFAULTS = {"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic", **IMAGENET}


def read(config: dict[str, Any]) -> tuple[Fields, list[Problem]]:
    given = {key: value for key, value in config.items() if value is not None}
    name, notes = _class_name(given)
    defaults = {**_COMMON, **_CLASSES[name]}
    config = {**defaults, **given}
    if name == "RTDetr" and config.get("pad_size", config["size"]) == config["size"]:
        config["do_pad"] = False  # it pads to the batch's largest image, and all have one size
    for key, value in config.items():
        if key.startswith("do_") and value and key not in {*_COMMON, *_NO_EFFECT_ON_PIXELS}:
            raise UsageError(f"sets {key}, which a recipe cannot express", _HINT)
    if not config["do_resize"]:
        raise UsageError("has do_resize off, so images have no fixed size", _HINT)
    if config["resample"] not in _FILTERS:
        raise UsageError(f"has resample {config['resample']!r}, expected 0, 1, 2 or 3", _HINT)
    fields = {
        **_geometry(name, config, "shortest_edge" in defaults["size"]),
        "filter": _FILTERS[config["resample"]],
        "draft": False,
        "scale": config["rescale_factor"] if config["do_rescale"] else 1,
    }
    if config["do_normalize"]:
        fields |= {"mean": config["image_mean"], "std": config["image_std"]}
    return fields, notes


def _class_name(given: dict[str, Any]) -> tuple[str, list[Problem]]:
    stated = given.get("image_processor_type") or given.get("feature_extractor_type")
    name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", stated or "ViT")
    if name not in _CLASSES or (not stated and "crop_pct" in given):
        found = f"is for {stated}" if stated else "has crop_pct but names no processor class"
        raise UsageError(f"{found}; a recipe can stand only for {', '.join(_CLASSES)}", _HINT)
    notes = []
    if not stated:
        notes.append("names no processor class, so it was read as ViT's")
    if name == "ConvNext" and "resample" not in given:
        notes.append(
            "names no filter: bicubic is used, as in transformers 5; version 4 has bilinear"
        )
    return name, [warning("recipe-assumed", "", note) for note in notes]


def _geometry(name: str, config: dict[str, Any], number_is_short_side: bool) -> Fields:
    size = _sides(config["size"], number_is_short_side)
    if name == "CLIP" and config.get("use_square_size"):  # as KOSMOS-2 has
        size = dict.fromkeys(("height", "width"), size["shortest_edge"])
    if name == "ConvNext":
        side = size["shortest_edge"]
        if config["crop_pct"] > 1:  # it would pad, and not as timm does
            raise UsageError("has a crop_pct over 1, which a recipe cannot express", _HINT)
        crop = {**SHORT_SIDE_CROP, "crop_fraction": config["crop_pct"]}
        return {"width": side, "height": side, **(crop if side < 384 else {"fit": "stretch"})}
    if not config["do_center_crop"] and size.keys() == {"height", "width"}:
        return {**size, "fit": "stretch"}
    if config["do_center_crop"] and size.keys() in ({"shortest_edge"}, {"height", "width"}):
        crop = _sides(config["crop_size"], False)
        fit = SHORT_SIDE_CROP if "shortest_edge" in size else {"fit": "stretch"}
        are_square = len(set(size.values())) == 1 and len(set(crop.values())) == 1
        if are_square:
            side, resized = crop["width"], max(size.values())
            if 0 < side <= resized:
                return {**crop, **fit, "crop_fraction": crop_fraction_for(side, resized)}
        if size == crop:
            return {**size, "fit": "stretch"}
    found = f"size {size} with " + (
        f"crop_size {config['crop_size']}" if config["do_center_crop"] else "no crop"
    )
    raise UsageError(f"has {found}, which a recipe cannot express", _HINT)


def _sides(size: Any, number_is_short_side: bool) -> dict[str, int]:
    if isinstance(size, int):
        return {"shortest_edge": size} if number_is_short_side else {"height": size, "width": size}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    return {key: side for key, side in size.items() if side is not None}


def read_timm(config: dict[str, Any]) -> Fields:
    config = {**_TIMM_DEFAULTS, **{key: value for key, value in config.items() if value}}
    channels, height, width = config["input_size"]
    fields = {
        **TORCH_CROP,
        "width": width,
        "height": height,
        "fit": _TIMM_FITS[one_of("crop_mode", config["crop_mode"], _TIMM_FITS)],
        "crop_fraction": config["crop_pct"],
        "filter": one_of("interpolation", config["interpolation"], _FILTERS.values()),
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
