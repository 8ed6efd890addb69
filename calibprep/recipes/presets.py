"""Each model family's preprocessing as a row, and warnings about values that none expects."""

from typing import Any, NamedTuple

import numpy as np

from calibprep.problems import Problem, UsageError, warning
from calibprep.problems.wording import nearest, spell
from calibprep.recipes.fields import PartialRecipe, parsed
from calibprep.recipes.values import Values

Fields = dict[str, Any]  # as written down, before `parsed` checks them

IMAGENET: Fields = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
OPENAI: Fields = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
SHORT_SIDE_CROP: Fields = {"fit": "crop", "rounding": "floor-exact"}
TORCH_CROP: Fields = {**SHORT_SIDE_CROP, "crop_rounding": "even"}
_GREY_LETTERBOX: Fields = {"filter": "opencv-linear", "fill": 114}
_KERAS: Fields = {"fit": "stretch", "filter": "nearest", "layout": "nhwc"}


class Preset(NamedTuple):
    about: str
    fields: Fields
    aliases: tuple[str, ...] = ()
    non_square: Fields | None = None  # where the upstream code takes another route


def _model(side: int, **fields: Any) -> Fields:
    return {"width": side, "height": side, "draft": False, **fields}


PRESETS = {
    "letterbox": Preset("the default: centred, bilinear and on black, with no size or values", {}),
    "uff-ssd": Preset("TensorRT's SSD sample", _model(300, scale=2 / 255, mean=1)),
    "ultralytics": Preset(
        "Ultralytics YOLO detect, segment and pose, as predict does it",
        _model(640, **_GREY_LETTERBOX, scale=1 / 255),
        ("yolov5", "yolov8", "yolov9", "yolov10", "yolo11", "yolov11", "yolo12", "yolo26"),
    ),
    "ultralytics-classify": Preset(
        "Ultralytics YOLO classifiers",
        _model(224, **TORCH_CROP, scale=1 / 255),
        non_square={"fit": "stretch"},
    ),
    "yolox": Preset(
        "YOLOX",
        _model(
            640, **_GREY_LETTERBOX, anchor="top-left", rounding="floor", channels="bgr", scale=1
        ),
    ),
    "rtmdet": Preset(
        "MMDetection's RTMDet",
        _model(
            640,
            **_GREY_LETTERBOX,
            anchor="top-left",
            rounding="half-up",
            channels="bgr",
            scale=1,
            mean=(103.53, 116.28, 123.675),
            std=(57.375, 57.12, 58.395),
        ),
    ),
    "efficientdet": Preset(
        "EfficientDet, as TensorRT's sample feeds it",
        _model(
            512,
            anchor="top-left",
            fill=(124, 116, 104),
            rounding="even-reciprocal",
            layout="nhwc",
            scale=1,
        ),
    ),
    "rtdetr": Preset(
        "RT-DETR, as Hugging Face does it (for Ultralytics', add --filter opencv-linear)",
        _model(640, fit="stretch", scale=1 / 255),
    ),
    "torchvision": Preset(
        "torchvision's ImageNet classifiers (for V2 weights, add --crop-fraction 0.965)",
        _model(224, **TORCH_CROP, crop_fraction=0.875, scale=1 / 255, **IMAGENET),
    ),
    "clip": Preset(
        "CLIP, as Hugging Face does it (for OpenAI's, add --crop-rounding even)",
        _model(224, **SHORT_SIDE_CROP, filter="bicubic", scale=1 / 255, **OPENAI),
    ),
    "keras-caffe": Preset(
        "Keras ResNet v1 and VGG",
        _model(224, **_KERAS, channels="bgr", scale=1, mean=(103.939, 116.779, 123.68)),
    ),
    "keras-tf": Preset(
        "Keras MobileNet, Inception and ResNet v2",
        _model(224, **_KERAS, scale=2 / 255, mean=1),
    ),
}


def preset_fields(name: str, overrides: PartialRecipe) -> PartialRecipe:
    """A preset's fields, for the size that `overrides` may give."""
    by_name = {alias: row for main, row in PRESETS.items() for alias in (main, *row.aliases)}
    preset = by_name.get(str(name).lower())
    if preset is None:
        hint = f"{nearest(str(name), by_name)} The presets are {', '.join(PRESETS)}."
        raise UsageError(f"there is no preset {name!r}", hint.strip())
    size = {**preset.fields, **overrides}
    if preset.non_square and size["width"] != size["height"]:
        return parsed(preset.fields | preset.non_square)
    return parsed(preset.fields)


# Warnings about values that no common model expects.


def doubts(values: Values) -> list[Problem]:
    if values.scale is None:
        return []
    top = 255 * values.scale
    low, high = values.limits
    mean, std = np.array(values.mean), np.array(values.std)
    if mean.max() > 1.01 * top or mean.min() < -top:
        doubt = f"the mean {spell(values.mean)} lies outside the scaled pixels, 0..{top:g}"
    elif top > 100 and 0 < mean.max() <= 1:
        doubt = f"the mean {spell(values.mean)} suits pixels of 0..1, but they reach {top:g}"
    elif not 0.5 <= top / std.max() <= top / std.min() <= 256:
        doubt = f"the values span {low:.3g} to {high:.3g}, which is unusual"
    elif values.channels == "bgr" and values.mean in (IMAGENET["mean"], OPENAI["mean"]):
        doubt = "the channels are BGR, but the mean is in RGB order"
    else:
        return []
    hint = "A value is (pixel * scale - mean) / std, with mean and std in the channels' order."
    return [warning("implausible-values", "", doubt, hint)]
