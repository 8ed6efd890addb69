"""DeepStream configs, as key files or YAML. Many kinds have a [property] group, so keys decide."""

import configparser
import re
from typing import Any, TypeVar

from calibprep.problems import Problem, StrPath, UsageError, one_of, warning
from calibprep.problems.wording import some
from calibprep.recipes.fields import number
from calibprep.recipes.presets import Fields
from calibprep.system.text import split_lines

_Group = dict[str, str]
_Groups = dict[str, _Group]
_Choice = TypeVar("_Choice")

_SWITCH = {"0": False, "1": True, "false": False, "true": True}
_CHANNELS = {"0": "rgb", "1": "bgr", "2": "gray"}
_LAYOUTS = {"0": "nchw", "1": "nhwc"}
_DTYPES = {"0": "float32", "5": "float16"}
# The nearest of ours. 3 averages over an area, and 5 is the best filter of a Jetson's scaler.
_FILTERS = {
    "0": "nearest",
    "1": "opencv-linear",
    "2": "bicubic",
    "3": "bilinear",
    "4": "lanczos",
    "5": "lanczos",
    "6": "nearest",
}
_SIZE_KEYS = ("infer-dims", "uff-input-dims", "input-dims")
_NVINFER_KEYS = {
    *_SIZE_KEYS,
    *"net-scale-factor offsets mean-file model-color-format input-tensor-from-meta gie-unique-id "
    "onnx-file model-engine-file model-file uff-file tlt-encoded-model custom-network-config "
    "network-mode network-type num-detected-classes".split(),
}
_PREPROCESS_KEYS = {"network-input-shape", "network-color-format", "processing-width"}
_STOCK_LIBRARY = "libcustom2d_preprocess.so"

_SCALER_NOTE = warning(
    "inexact-scaler",
    "",
    "was read as the recipe, but DeepStream resizes with its own scaler, so its pixels differ a "
    "little from ours. It also trims one pixel from a frame with an odd width or height",
)


def is_key_file(text: str) -> bool:
    return re.search(r"(?m)^[ \t]*\[[A-Za-z][\w -]*\]\s*(#|$)", text) is not None


def has_group(text: str) -> bool:
    """Whether a text has the property group of nvinfer and nvdspreprocess configs."""
    return re.search(r"(?m)^[ \t]*(\[property\]|property:)", text) is not None


def is_yaml(text: str) -> bool:
    return re.search(r"(?m)^[ \t]*[\w-]+:(\s|$)", text) is not None


def read(text: str, file: StrPath, expected: str) -> tuple[Fields, list[Problem]]:
    groups = _key_file_groups(text) if is_key_file(text) else _yaml_groups(text, file)
    keys = groups.get("property", {}).keys()
    if keys & _PREPROCESS_KEYS:
        return _read_preprocess(groups)
    if keys & _NVINFER_KEYS:
        return _read_nvinfer(groups["property"])
    _refuse_application(groups)
    if "property" in groups:
        message = "is a DeepStream config that names no model and no preprocessing"
        raise UsageError(message, "Give the config of the nvinfer or nvdspreprocess element.")
    raise UsageError("holds no recipe", expected)


def _read_nvinfer(settings: _Group) -> tuple[Fields, list[Problem]]:
    if _choice(settings, "input-tensor-from-meta", _SWITCH):
        message = "sets input-tensor-from-meta, so another element preprocesses"
        raise UsageError(message, "Give the nvdspreprocess config.")
    fields = _geometry(settings) | _values(settings, "net-scale-factor")
    fields["channels"] = _choice(settings, "model-color-format", _CHANNELS)
    if key := next((key for key in _SIZE_KEYS if key in settings), None):
        sides = _parts(settings[key])[:3]
        is_channels_last = fields["layout"] == "nhwc" and sides[0] not in ("1", "3")
        fields |= _size(key, settings[key], sides, is_channels_last, fields["channels"])
    notes = [_SCALER_NOTE]
    if settings.get("process-mode") == "2":
        notes.append(_crops_note("process-mode=2", "objects"))
    return fields, notes


def _read_preprocess(groups: _Groups) -> tuple[Fields, list[Problem]]:
    settings, user_settings = groups["property"], groups.get("user-configs", {})
    if "pixel-normalization-factor" not in user_settings:
        message = "is an nvdspreprocess config with no pixel-normalization-factor"
        hint = "Its custom library sets the values, so give them with --scale, --mean and --std."
        raise UsageError(message, hint)
    fields = _geometry(settings) | _values(user_settings, "pixel-normalization-factor")
    fields["channels"] = _choice(settings, "network-color-format", _CHANNELS)
    fields["dtype"] = _choice(settings, "tensor-data-type", _DTYPES)
    if shape := settings.get("network-input-shape"):
        sides, is_channels_last = _parts(shape)[1:], fields["layout"] == "nhwc"
        fields |= _size("network-input-shape", shape, sides, is_channels_last, fields["channels"])
    elif {"processing-width", "processing-height"} <= settings.keys():
        fields |= {side: int(settings[f"processing-{side}"]) for side in ("width", "height")}
    notes = [_SCALER_NOTE]
    library = settings.get("custom-lib-path", _STOCK_LIBRARY).rpartition("/")[2]
    if library != _STOCK_LIBRARY:
        message = f"makes its tensors with {library}, which is assumed to work like NVIDIA's own"
        notes.append(warning("recipe-assumed", "", message, "`calibprep match` can check it."))
    if not _choice(settings, "process-on-frame", _SWITCH, default="1"):
        notes.append(_crops_note("process-on-frame=0", "objects"))
    elif any(_choice(group, "process-on-roi", _SWITCH) for group in groups.values()):
        notes.append(_crops_note("process-on-roi=1", "regions"))
    return fields, notes


def _refuse_application(groups: _Groups) -> None:
    files = [
        f"{file} ({name})"
        for name, group in groups.items()
        if re.match("(primary|secondary)-gie|(secondary-)?pre-process", name)
        and (file := group.get("config-file") or group.get("config-file-path"))
    ]
    if files or groups.keys() & {"application", "streammux", "primary-gie"}:
        hint = f"Give the model's own config: {some(files) or 'the config-file of primary-gie'}."
        raise UsageError("is a deepstream-app config, which holds no preprocessing", hint)


def _geometry(settings: _Group) -> Fields:
    return {
        "fit": "letterbox" if _choice(settings, "maintain-aspect-ratio", _SWITCH) else "stretch",
        "anchor": "center" if _choice(settings, "symmetric-padding", _SWITCH) else "top-left",
        "rounding": "floor-exact",
        "filter": _choice(settings, "scaling-filter", _FILTERS),
        "draft": False,
        "layout": _choice(settings, "network-input-order", _LAYOUTS),
    }


def _values(settings: _Group, scale_key: str) -> Fields:
    """DeepStream computes scale * (pixel - offset)."""
    if settings.get("mean-file"):
        raise UsageError("sets mean-file, a mean for each pixel, which a recipe cannot express")
    scale = number(scale_key, settings.get(scale_key, "1"))
    offsets = [number("offsets", part) for part in _parts(settings.get("offsets") or "0")]
    return {"scale": scale, "mean": [scale * offset for offset in offsets]}


def _size(key: str, value: str, sides: list[str], is_channels_last: bool, colours: str) -> Fields:
    count = "1" if colours == "gray" else "3"
    if len(sides) == 3 and all(map(str.isdecimal, sides)):
        channels, height, width = [sides[2], *sides[:2]] if is_channels_last else sides
        if channels == count:
            return {"height": int(height), "width": int(width)}
    expected = f"the sides of one image with a channel count of {count}"
    raise UsageError(f"{key} is {value!r}, expected {expected}, as the colour format is {colours}")


def _crops_note(setting: str, what: str) -> Problem:
    message = f"sets {setting}, so the model sees crops of {what} and not whole frames"
    return warning("model-sees-crops", "", message, "Give such crops, or cut them with --boxes.")


def _choice(settings: _Group, key: str, choices: dict[str, _Choice], default: str = "0") -> _Choice:
    return choices[one_of(key, settings.get(key, default).lower(), choices)]


def _parts(value: str) -> list[str]:
    return [part.strip() for part in value.strip("; ").split(";")]


def _key_file_groups(text: str) -> _Groups:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    # In a key file, an indented line is no continuation, and notes may stand above the first group.
    lines = [line.partition("#")[0].strip() for line in split_lines(text)]
    try:
        parser.read_string("\n".join(["[notes]", *lines]))
    except configparser.Error as cause:
        raise UsageError("has a line with no key, expected key=value") from cause
    groups = {name: dict(parser.items(name, raw=True)) for name in parser.sections()}
    for name in groups.keys() & {"property", "user-configs"}:
        for key, value in groups[name].items():
            if value is None or not re.fullmatch(r"[\w.-]+", key):
                raise UsageError(f"has {key[:60]!r} in [{name}], expected key=value")
    return {name: _plain(group) for name, group in groups.items()}


def _yaml_groups(text: str, file: StrPath) -> _Groups:
    from calibprep.system.yaml_text import parse_yaml

    content = parse_yaml(text, file)
    return {name: _plain(group) for name, group in content.items() if isinstance(group, dict)}


def _plain(group: dict[str, Any]) -> _Group:
    """Keys in lower case, and values as a key file has them."""
    plain = {}
    for key, value in group.items():
        parts = value if isinstance(value, list) else [value]
        plain[key.lower()] = ";".join(part for part in parts if isinstance(part, str)).strip("\"'")
    return plain
