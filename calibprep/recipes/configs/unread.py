"""Configs that people give as a recipe, and that we know but do not read."""

import re
from typing import NamedTuple

from calibprep.problems import UsageError

_MATCH = "`calibprep match MODEL PHOTOS -o recipe.json` finds the values that suit the model"


class _Config(NamedTuple):
    marks: tuple[str, ...]  # keys that it has, all of them. "a|b" is either.
    name: str
    hint: str


_UNREAD = (
    _Config(
        ("infer_config",),
        "a DeepStream nvinferserver config",
        "nvinfer and nvdspreprocess configs are read. For this one, give its `preprocess` as "
        "options: --scale is scale_factor, --mean is channel_offsets times that, and "
        "--fit is letterbox with maintain_aspect_ratio, or else stretch.",
    ),
    _Config(
        ("Preprocess|EvalReader|TestReader|_BASE_",),
        "a PaddleDetection config",
        "Give its Resize and NormalizeImage as --size, --fit, --scale, --mean and --std. "
        f"Otherwise, {_MATCH}.",
    ),
    _Config(
        ("pipeline|customs|codebase_config|onnx_config|backend_config",),
        "an MMDeploy config",
        f"For RTMDet give --preset rtmdet, and for YOLOX --preset yolox. For others, {_MATCH}.",
    ),
    _Config(
        ("imgsz|backbone",),
        "an Ultralytics config",
        "Give --preset ultralytics, or --preset ultralytics-classify for a classifier, and the "
        "size as --size.",
    ),
    _Config(
        ("names", "train|val"),
        "an Ultralytics data set's config",
        "Give it as the source, and --preset ultralytics as the recipe.",
    ),
)


def refuse_known(text: str) -> None:
    for marks, name, hint in _UNREAD:
        if all(_has_key(text, key) for key in marks):
            raise UsageError(f"is {name}, which is not read as a recipe", hint)


def _has_key(text: str, key: str) -> bool:
    """As YAML, JSON, Python and protobuf's text all write it."""
    return re.search(rf"""(?m)(^|[{{,])[ \t]*["']?({key})["']?[ \t]*[:={{]""", text) is not None
