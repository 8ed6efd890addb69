"""Reads what an ONNX or a TFLite file says of itself."""

import ast
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from calibprep.models.graph import fed_inputs, onnx, spec_of
from calibprep.models.tensors import TensorSpec, input_layouts
from calibprep.problems import UsageError, reading
from calibprep.system.extras import require
from calibprep.system.files import MIB

_LFS_HINT = "If it came from git, check that Git LFS fetched it."


class Description(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    metadata: dict[str, str]
    weight_files: list[Path]


def format_of(path: Path) -> str:
    if not os.path.isfile(path):
        raise UsageError("no such model file", "Give the path of an .onnx or .tflite file.", path)
    with reading(path), open(path, "rb") as file:
        has_signature = file.read(8)[4:] == b"TFL3"
    return "tflite" if has_signature or path.suffix.lower() == ".tflite" else "onnx"


def parse_onnx(path: Path) -> Any:
    """Reads an ONNX file, without the weights that lie in other files."""
    load = onnx().load
    try:
        proto = load(os.fspath(path), format="protobuf", load_external_data=False)
        if not fed_inputs(proto):
            raise ValueError("it has no inputs")
    except Exception as cause:  # protobuf and onnx raise their own kinds
        message = f"cannot be read as an ONNX model ({cause})"
        raise UsageError(message, f"Export the model to ONNX. {_LFS_HINT}", path) from cause
    return proto


def describe_onnx(proto: Any, path: Path) -> Description:
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    places = {entry.value for entry in entries if entry.key == "location"}
    inputs = [spec_of(value) for value in fed_inputs(proto).values()]
    layouts = input_layouts(proto)
    return Description(
        [each._replace(layout=layouts.get(each.name)) for each in inputs],
        [spec_of(value) for value in proto.graph.output],
        {entry.key: entry.value for entry in proto.metadata_props},
        [path.parent / place for place in sorted(places)],
    )


def load_weights(proto: Any, path: Path) -> None:
    """Reads the weights that lie in other files into the model.

    onnx refuses every link, so that a model cannot name any file on the disk. But Hugging Face's
    cache holds only links, so we follow those that lead to the folder where the model really lies.
    """
    real_folder = Path(os.path.realpath(path)).parent
    for tensor in proto.graph.initializer:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            stated = PurePath(entry.value)
            is_below = not stated.anchor and ".." not in stated.parts
            if is_below and os.path.islink(path.parent / stated):
                target = Path(os.path.realpath(path.parent / stated))
                if target.parent != real_folder:
                    raise ValueError(f"{stated} is a link that leads out of the model's folder")
                entry.value = target.name
                onnx().external_data_helper.load_external_data_for_tensor(tensor, str(real_folder))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
                break
    onnx().load_external_data_for_model(proto, os.fspath(path.parent))


def describe_tflite(path: Path) -> Description:
    litert = require("ai_edge_litert.interpreter", "litert", "reading a TFLite model")
    try:
        interpreter = litert.Interpreter(os.fspath(path))
        inputs, outputs = (
            [_tflite_tensor(name, details) for name, details in tensors.items()]
            for tensors in tflite_tensors(interpreter)
        )
    except MemoryError:
        raise
    except Exception as cause:  # LiteRT raises many kinds
        message = f"cannot be read as a TFLite model ({str(cause).strip()})"
        raise UsageError(message, f"Export it again. {_LFS_HINT}", path) from cause
    return Description(inputs, outputs, _appended_metadata(path), [])


def tflite_tensors(interpreter: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives LiteRT's details of the inputs and of the outputs, each under a name of its own."""
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    if not inputs or not outputs:
        raise ValueError(f"it has no {'outputs' if inputs else 'inputs'}")
    return _by_name(inputs), _by_name(outputs)


def _by_name(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    """Gives each tensor a name of its own, as a stripped file lacks or repeats names."""
    named: dict[str, Any] = {}
    for place, details in enumerate(tensors):
        name = details["name"]
        named[f"{name}#{place}" if name in named else name] = details
    return named


def _tflite_tensor(name: str, details: dict[str, Any]) -> TensorSpec:
    shape = tuple(int(side) if side > 0 else None for side in details["shape_signature"])
    plain = TensorSpec(name, shape, np.dtype(details["dtype"]).name)
    scale, zero_point = details["quantization"]
    if not scale:
        return plain
    quantization = float(scale), int(zero_point)
    return plain._replace(dtype="float32", quantization=quantization, stored_dtype=plain.dtype)


def _appended_metadata(path: Path) -> dict[str, str]:
    """Reads the zip archive that Ultralytics appends, with one dict as JSON or as Python."""
    # Any other archive is somebody else's, and zipfile and the parsers raise many kinds for it.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        with archive.open(archive.namelist()[0]) as member:
            text = member.read(MIB).decode()
        try:
            notes = json.loads(text)
        except ValueError:
            notes = ast.literal_eval(text)
        return {str(key): str(value) for key, value in notes.items()}
    return {}
