"""Recipe fields from a file: ours, or the config that came with a model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibprep.formats.versions import MAX_MANIFEST_BYTES, check_format_version
from calibprep.problems import Problem, StrPath, UsageError
from calibprep.recipes.configs import deepstream, huggingface, timm, unread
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


def read_config(path: StrPath) -> tuple[PartialRecipe, list[Problem]]:
    """The fields, and warnings about what the file leaves open."""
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
            unread.refuse_known(text)
        if is_yaml or deepstream.is_key_file(text):
            return deepstream.read(text, path, _EXPECTED)
    is_json = start in ("{", "[", "") or path.suffix == ".json"
    if is_json and (found := _from_json(parse_json(text, path), path)):
        return found
    unread.refuse_known(text)
    raise UsageError("holds no recipe", _EXPECTED)


def _from_json(config: Any, path: Path) -> tuple[Fields, list[Problem]] | None:
    if isinstance(config, dict):
        check_format_version(config.pop("format_version", FORMAT_VERSION), path)
        if "recipe" in config:
            return dict(config["recipe"]), []
        if isinstance(config.get("image_processor"), dict):
            return huggingface.read(config["image_processor"])
        if "pretrained_cfg" in config or "input_size" in config:
            return timm.read(config.get("pretrained_cfg", config)), []
        if config.keys() & huggingface.MARKS:
            return huggingface.read(config)
        if "model_type" in config or "processor_class" in config:
            hint = "Give the preprocessor_config.json that lies beside it."
            raise UsageError("describes a Hugging Face model, not its image preprocessing", hint)
        if config.keys() & {"width", "height", "fit", "scale"}:
            return config, []
    return None
