"""Recipe fields from a file: ours, or the config that came with a model."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.formats import MAX_MANIFEST_BYTES, check_format_version
from calibprep.problems import Problem, StrPath, UsageError
from calibprep.recipes.configs import deepstream, huggingface
from calibprep.recipes.fields import PartialRecipe, parsed
from calibprep.recipes.presets import Fields
from calibprep.system.files import MIB
from calibprep.system.text import parse_json, read_text, split_lines
from calibprep.version import FORMAT_VERSION

MAX_BYTES = 8 * MIB  # a timm config can list 22,000 class names

_EXPECTED = (
    "Give a recipe or manifest of calibprep, a timm config.json, a Hugging Face "
    "preprocessor_config.json or a DeepStream nvinfer or nvdspreprocess config."
)

_MATCH = "`calibprep match MODEL PHOTOS -o recipe.json` finds the values that suit the model"


def read_config(path: StrPath) -> tuple[PartialRecipe, list[Problem]]:
    """Reads a file's recipe fields, with warnings about what the file leaves open."""
    if os.path.isdir(path):
        path = _config_in(Path(path))
    if not os.path.isfile(path):
        raise UsageError("no such recipe file", _EXPECTED, path)
    text = read_text(path, MAX_MANIFEST_BYTES if Path(path).name == "manifest.json" else MAX_BYTES)
    try:
        fields, notes = _from_text(text, Path(path))
    except UsageError as cause:
        raise UsageError(cause.problem.message, cause.problem.hint, path) from None
    except (KeyError, TypeError, ValueError, AttributeError) as cause:
        message = f"has a missing or malformed setting ({type(cause).__name__}: {cause})"
        raise UsageError(message, _EXPECTED, path) from cause
    return parsed(fields, path), [replace(note, file=Path(path).name) for note in notes]


def _config_in(folder: Path) -> Path:
    names = ["manifest.json", "preprocessor_config.json", "config.json"]
    processor = folder / "processor_config.json"
    # transformers 5 keeps the image processor in there, and prefers it to the older file.
    if os.path.isfile(processor) and '"image_processor"' in read_text(processor, MAX_BYTES):
        names.insert(1, processor.name)
    for name in names:
        if os.path.exists(folder / name):
            return folder / name
    raise UsageError("is a folder that holds no recipe file", _EXPECTED, folder)


def _from_text(text: str, path: Path) -> tuple[Fields, list[Problem]]:
    start = text.lstrip()[:1]
    if start != "{":
        text = "\n".join(split_lines(text))
        is_yaml = start != "[" and path.suffix != ".json" and deepstream.is_yaml(text)
        if not deepstream.has_group(text):
            _refuse_unread(text)
        if is_yaml or deepstream.is_key_file(text):
            return deepstream.read(text, path, _EXPECTED)
    is_json = start in ("{", "[", "") or path.suffix == ".json"
    if is_json and (found := _from_json(parse_json(text, path), path)):
        return found
    _refuse_unread(text)
    raise UsageError("holds no recipe", _EXPECTED)


def _from_json(config: Any, path: Path) -> tuple[Fields, list[Problem]] | None:
    if isinstance(config, dict):
        check_format_version(config.pop("format_version", FORMAT_VERSION), path)
        if "recipe" in config:
            return dict(config["recipe"]), []
        if isinstance(config.get("image_processor"), dict):
            return huggingface.read(config["image_processor"])
        if "pretrained_cfg" in config or "input_size" in config:
            return huggingface.read_timm(config.get("pretrained_cfg", config)), []
        if config.keys() & huggingface.MARKS:
            return huggingface.read(config)
        if "model_type" in config or "processor_class" in config:
            hint = "Give the preprocessor_config.json that lies beside it."
            raise UsageError("describes a Hugging Face model, not its image preprocessing", hint)
        if config.keys() & {"width", "height", "fit", "scale"}:
            return config, []
    return None


class _Unread(NamedTuple):
    marks: tuple[str, ...]  # keys that it has, all of them. "a|b" is either.
    name: str
    hint: str


_UNREAD = (
    _Unread(
        ("infer_config",),
        "a DeepStream nvinferserver config",
        "nvinfer and nvdspreprocess configs are read. For this one, give its `preprocess` as "
        "options: --scale is scale_factor, --mean is channel_offsets times that, and "
        "--fit is letterbox with maintain_aspect_ratio, or else stretch.",
    ),
    _Unread(
        ("Preprocess|EvalReader|TestReader|_BASE_",),
        "a PaddleDetection config",
        "Give its Resize and NormalizeImage as --size, --fit, --scale, --mean and --std. "
        f"Otherwise, {_MATCH}.",
    ),
    _Unread(
        ("pipeline|customs|codebase_config|onnx_config|backend_config",),
        "an MMDeploy config",
        f"For RTMDet give --preset rtmdet, and for YOLOX --preset yolox. For others, {_MATCH}.",
    ),
    _Unread(
        ("imgsz|backbone",),
        "an Ultralytics config",
        "Give --preset ultralytics, or --preset ultralytics-classify for a classifier, and the "
        "size as --size.",
    ),
    _Unread(
        ("names", "train|val"),
        "an Ultralytics data set's config",
        "Give it as the source, and --preset ultralytics as the recipe.",
    ),
)


def _refuse_unread(text: str) -> None:
    """Names a config that people give as a recipe, and that we know but do not read."""
    for marks, name, hint in _UNREAD:
        if all(_has_key(text, key) for key in marks):
            raise UsageError(f"is {name}, which is not read as a recipe", hint)


def _has_key(text: str, key: str) -> bool:
    """Whether a text has a key, as YAML, JSON, Python and protobuf's text write it."""
    return re.search(rf"""(?m)(^|[{{,])[ \t]*["']?({key})["']?[ \t]*[:={{]""", text) is not None
