"""An ONNX or TFLite file, read once: its inputs, outputs and files, and whether a sample fits."""

import ast
import json
import math
import os
import re
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from calibprep.models.graph import MOST_BYTES, Graph, fed_inputs, onnx, ordered_graph, spec_of
from calibprep.models.tensors import TensorSpec, input_layouts
from calibprep.problems import (
    Problem,
    StrPath,
    UsageError,
    checked_path,
    error,
    one_of,
    reading,
    warning,
)
from calibprep.problems.wording import some
from calibprep.recipes.fields import PartialRecipe, parsed
from calibprep.recipes.values import DTYPES
from calibprep.system.arrays import UNNAMED, Array, Input
from calibprep.system.files import MIB
from calibprep.system.libraries import require

_LFS_HINT = "If it came from git, check that Git LFS fetched it."

# In the metadata of a model that we have quantized: how the hash of each calibration photo begins.
PHOTOS_KEY, SHORT_HASH = "calibprep.calibration_photos", 12

_FOUR_AXES = f"four axes of {', '.join(DTYPES)}"
_SHAPE_HINT = "Make the samples in that shape. For a recipe, check --size, --channels and --layout."
_DTYPE_HINT = "Give the model's --preset or --recipe, or make the samples in that dtype."
_RECIPE_HINT = "A recipe cannot feed it. Use --transform, or `calibprep convert` for your arrays."


# Reads what an ONNX or a TFLite file says of itself.


class _Interface(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    metadata: dict[str, str]
    weight_files: list[Path]


def _format_of(path: Path) -> str:
    if not os.path.isfile(path):
        raise UsageError("no such model file", "Give the path of an .onnx or .tflite file.", path)
    with reading(path), open(path, "rb") as file:
        has_signature = file.read(8)[4:] == b"TFL3"
    return "tflite" if has_signature or path.suffix.lower() == ".tflite" else "onnx"


def _parse_onnx(path: Path) -> Any:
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


def _describe_onnx(proto: Any, path: Path) -> _Interface:
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    places = {entry.value for entry in entries if entry.key == "location"}
    inputs = [spec_of(value) for value in fed_inputs(proto).values()]
    layouts = input_layouts(proto)
    return _Interface(
        [each._replace(layout=layouts.get(each.name)) for each in inputs],
        [spec_of(value) for value in proto.graph.output],
        {entry.key: entry.value for entry in proto.metadata_props},
        [path.parent / place for place in sorted(places)],
    )


def _load_weights(proto: Any, path: Path) -> None:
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


def _describe_tflite(path: Path) -> _Interface:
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
    return _Interface(inputs, outputs, _appended_metadata(path), [])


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


# A model file, read once: its inputs, outputs and files, and whether a sample fits it.


class Model:
    def __init__(self, path: Path) -> None:
        self.path, self.format = path, _format_of(path)
        self._absolute_path = path.absolute()
        if self.format == "tflite":
            description = _describe_tflite(path)
        else:
            self._proto = _parse_onnx(path)
            description = _describe_onnx(self._proto, path)
        self.inputs, self.outputs = description.inputs, description.outputs
        self.metadata = description.metadata
        self.files = [path, *description.weight_files]

    def __getstate__(self) -> dict[str, Any]:
        """A stream is copied to other processes with its model, but needs no weights there."""
        heavy = ("_proto", "structure", "graph")
        return {name: value for name, value in vars(self).items() if name not in heavy}

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return str(self.path)

    # The graph

    @cached_property
    def structure(self) -> Graph:
        """The graph, for which weights in other files are not needed."""
        if self.format != "onnx":
            hint = "Give the ONNX file. For TFLite, give a set to LiteRT's own quantizer."
            raise UsageError("is a TFLite model, expected an ONNX model", hint, self.path)
        return ordered_graph(self._proto, self.path)

    @cached_property
    def graph(self) -> Graph:
        """The graph with all its weights. Copy it before you change it."""
        if missing := [file for file in self.files[1:] if not file.is_file()]:
            message = f"keeps its weights in {missing[0]}, which is missing"
            raise UsageError(message, "Copy that file along with the model.", self.path)
        if self.nbytes > MOST_BYTES:
            megabytes = math.ceil(self.nbytes / 1e6)
            message = f"is {megabytes:,} MB with its weights, expected 2,000 MB at most"
            hint = "Split the model, or use ONNX Runtime's own quantizer."
            raise UsageError(message, hint, self.path)
        graph = self.structure
        try:
            _load_weights(graph.model, self._absolute_path)
        except Exception as cause:  # onnx raises its own kinds
            message = f"has weights in other files that cannot be read ({cause})"
            raise UsageError(message, "Copy the model's files again.", self.path) from cause
        return graph

    @property
    def nbytes(self) -> int:
        return sum(map(os.path.getsize, self.files))

    def float_graph(self) -> Graph:
        """Gives the graph, and refuses a model that is quantized already."""
        if self.graph.is_quantized:
            hint = "Give the float model. TensorRT builds a Q/DQ model as it is, with no cache."
            raise UsageError("is quantized already", hint, self.path)
        return self.graph

    @property
    def calibration_photos(self) -> frozenset[str]:
        """The short hashes of the photos that calibrated it, if we made it."""
        return frozenset(self.metadata.get(PHOTOS_KEY, "").split())

    # Which input is the image

    def input_named(self, name: str) -> TensorSpec | None:
        """Finds an input by its name. The data for a model's only input needs no name."""
        found = [each for each in self.inputs if name in (UNNAMED, each.name)]
        return found[0] if len(found) == 1 else None

    @property
    def photo_inputs(self) -> list[TensorSpec]:
        """The inputs that a recipe can feed."""
        return [each for each in self.inputs if each.takes_photos]

    def likely_image(self, name: str | None = None) -> TensorSpec | None:
        """Gives the named input, or else the only image input, if a recipe can feed it."""
        if name:
            one_of("--input", name, [each.name for each in self.inputs])
        found = [each for each in self.photo_inputs if not name or each.name == name]
        return found[0] if len(found) == 1 else None

    def image_input(self, name: str | None = None, filled: Collection[str] = ()) -> TensorSpec:
        """Gives the input that a recipe feeds, or raises why there is no one such input."""
        unfilled = [each for each in self.inputs if each.name not in filled] or self.inputs
        if name is None and len(unfilled) > 1:
            message = f"has {len(unfilled)} inputs: {some([each.name for each in unfilled], 10)}"
            hint = (
                "Name the image's with --input NAME, and give the others with --extra NAME=V,V. "
                "For several images or planes, use --transform or `calibprep convert`."
            )
            raise UsageError(message, hint, self.path)
        name = name or unfilled[0].name
        if image := self.likely_image(name):
            return image
        found = next(each for each in self.inputs if each.name == name)
        has_the_form = len(found.shape) == 4 and found.dtype in DTYPES
        expected = "1 or 3 channels, first or last" if has_the_form else _FOUR_AXES
        raise UsageError(f"its {found}, expected {expected}", _RECIPE_HINT, self.path)

    # What it says of the recipe

    def recipe_fields(self, image: TensorSpec) -> PartialRecipe:
        """Gives the recipe's fields that this input fixes: all but the fit and the values."""
        first, second, third = image.shape[-3:]
        fields: dict[str, Any] = {"dtype": image.dtype}
        if first in (1, 3):
            channels = first
            fields |= {"layout": "nchw", "height": second, "width": third}
        elif third in (1, 3):
            channels = third
            fields |= {"layout": "nhwc", "height": first, "width": second}
        else:
            return parsed(fields)
        if channels == 1:
            fields["channels"] = "gray"
        return parsed({name: value for name, value in fields.items() if value is not None})

    @property
    def is_ultralytics(self) -> bool:
        credits = f"{self.metadata.get('author')} {self.metadata.get('description')}"
        return "ultralytics" in credits.lower()

    @property
    def exported_size(self) -> tuple[int, int] | None:
        """The width and height that the metadata says it was exported for."""
        sides = [int(side) for side in re.findall(r"\d{1,5}", self.metadata.get("imgsz", ""))]
        if not self.is_ultralytics or len(sides) not in (1, 2):
            return None
        return sides[-1], sides[0]  # it gives the height first

    @property
    def implied_preset(self) -> tuple[str, PartialRecipe] | None:
        """The preset that its metadata settles, and the fields that differ from that."""
        if not self.is_ultralytics:
            return None
        family = f"{self.metadata.get('description')} {self.metadata.get('head')}"
        if re.search("rt-?detr", family, re.IGNORECASE):
            return "rtdetr", {"filter": "opencv-linear"}
        is_classifier = self.metadata.get("task") == "classify"
        return "ultralytics-classify" if is_classifier else "ultralytics", {}

    def check_same(self, image: TensorSpec, what: str, given: object, fixed: object) -> None:
        if given is not None and fixed is not None and given != fixed:
            message = f"{what} is {given}, but the model's is {fixed}: its {image}"
            raise UsageError(message, "Leave the option out, or use another model.", self.path)

    # Whether samples fit

    @property
    def main_input(self) -> TensorSpec:
        """The image's input, or else the one with the most axes. It sets the batch size."""
        return self.likely_image() or max(self.inputs, key=lambda each: len(each.shape))

    @property
    def batch_size(self) -> int | None:
        """The batch size that the model fixes, or None."""
        return 1 if self.main_input.is_bare_image else self.main_input.batch_size

    def problems(
        self, forms: list[Input], by_recipe: str | None = None, known: Collection[str] = ()
    ) -> list[Problem]:
        """Finds where samples of these forms do not fit the model. Every command asks here.

        The pixels of the input `by_recipe` may get their values later. Those inputs that are
        `known` to fit need no form.
        """
        path, problems = str(self.path), []
        by_name = {each.name: each for each in self.inputs if each.name not in known}
        if len(by_name) == 1 and [form.name for form in forms] == [UNNAMED]:
            forms = [forms[0]._replace(name=next(iter(by_name)))]
        for form in forms:
            if (wanted := by_name.get(form.name)) is None:
                found = f"the input {form.name!r}" if form.name else "an array with no name"
                message = f"has the inputs {some(by_name, 10)}, but the samples have {found}"
                hint = "Name it after the model's input, with --input NAME or as a dict's key."
                problems.append(error("wrong-key", path, message, hint))
                continue
            awaits_values = (form.name, form.dtype) == (by_recipe, "uint8")
            message = f"its {wanted}, but a sample is {form}"
            if not wanted.accepts(form.shape):
                problems.append(error("wrong-shape", path, message, _SHAPE_HINT))
            elif wanted.dtype != form.dtype and not awaits_values:
                problems.append(error("wrong-dtype", path, message, _DTYPE_HINT))
        if unfilled := by_name.keys() - {form.name for form in forms}:
            message = f"has inputs that the set does not fill: {some(sorted(unfilled))}"
            hint = "Give a constant with --extra NAME=V,V, or return it from a transform."
            problems.append(warning("unfilled-input", path, message, hint))
        return problems

    def check_fit(self, forms: list[Input], by_recipe: str | None = None) -> list[Problem]:
        """Raises the first error that `problems` finds, and otherwise returns its warnings."""
        problems = self.problems(forms, by_recipe)
        for problem in problems:
            if problem.severity == "error":
                raise UsageError(problem.message, problem.hint, self.path)
        return problems

    def check_batch_size(self, forms: list[Input], size: int, constants: Collection[str]) -> None:
        """An input without a batch axis takes one sample, or a constant that all samples share."""
        for form in forms:
            if (wanted := self.input_named(form.name)) is None:
                continue
            if wanted.batches(form.shape):
                needed, reason = wanted.shape[0], f"its {wanted}"
            else:
                needed = None if form.name in constants else 1
                reason = f"its {wanted}, with no batch axis"
            if needed not in (None, size):
                message = f"the batch size is {size}, but {reason}"
                raise UsageError(message, f"Give --batch-size {needed}.", self.path)

    def feed(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Checks a batch, and arranges it as a runtime takes it. Float32 serves for float16."""
        if len(batch) == 1 and (len(self.inputs) == 1 or UNNAMED in batch):
            batch = {self.main_input.name: next(iter(batch.values()))}
        halves = [each.name for each in self.inputs if each.dtype == "float16"]
        arrays = {
            name: array.astype("float16") if name in halves and array.dtype == "float32" else array
            for name, array in batch.items()
        }
        forms = [Input(name, array.shape[1:], array.dtype.name) for name, array in arrays.items()]
        for unfilled in self.check_fit(forms):
            raise UsageError(unfilled.message, unfilled.hint, self.path)
        unbatched = [i.name for i in self.inputs if not i.batches(arrays[i.name].shape[1:])]
        constants = [name for name in unbatched if (arrays[name] == arrays[name][0]).all()]
        self.check_batch_size(forms, len(arrays[self.main_input.name]), constants)
        return arrays | {name: arrays[name][0, ...] for name in unbatched}


def load_model(model: StrPath) -> Model:
    """A Model stands for its path, so that a caller who has read it can hand it on."""
    return model if isinstance(model, Model) else Model(checked_path("the model", model))


def optional_model(model: StrPath | None) -> Model | None:
    return None if model is None else load_model(model)
