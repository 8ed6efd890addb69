"""What an ONNX model's input says about the recipe: everything but the values."""

import os
import re
from typing import Any, NamedTuple

from calibprep.formats.onnx_tensor import DTYPES as ONNX_DTYPES
from calibprep.problems import StrPath, UsageError, checked_path, one_of
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.fields import PartialRecipe, parsed
from calibprep.recipes.values import DTYPES
from calibprep.system.extras import require


class ModelInput(NamedTuple):
    """A dynamic side is None."""

    model: str
    name: str
    shape: tuple[int | None, ...]
    dtype: str
    exported_size: tuple[int, int] | None = None  # both from the model's metadata
    implied_options: str | None = None

    def __str__(self) -> str:
        sides = dimensions("?" if side is None else side for side in self.shape)
        return f"input {self.name!r} is {sides} {self.dtype}"

    @property
    def batch_size(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def takes_images(self) -> bool:
        return len(self.shape) == 4 and self.dtype in DTYPES

    def fields(self) -> PartialRecipe:
        """The recipe fields that the model fixes."""
        _, *sides = self.shape
        fields: dict[str, Any] = {"dtype": self.dtype}
        first, last = sides[0] in (1, 3), sides[2] in (1, 3)
        if not first and not last and None not in (sides[0], sides[2]):
            raise UsageError(f"{self}, expected 1 or 3 channels, first or last", "", self.model)
        if not first and not last:
            return parsed(fields)
        count, height, width = sides if first else (sides[2], *sides[:2])
        fields |= {"layout": "nchw" if first else "nhwc", "width": width, "height": height}
        if count == 1:
            fields["channels"] = "gray"
        return parsed({key: value for key, value in fields.items() if value is not None})

    def check(self, what: str, given: object, fixed: object) -> None:
        if given is not None and fixed is not None and given != fixed:
            message = f"{what} is {given}, but the model's is {fixed}: its {self}"
            raise UsageError(message, "Leave the option out, or use another model.", self.model)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of a recipe's images."""
        if not self.accepts(shape):
            message = f"the recipe gives images of {dimensions(shape)}, but its {self}"
            raise UsageError(message, "Check --size, --channels and --layout.", self.model)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether one sample's shape fits."""
        pairs = zip(self.shape[1:], shape, strict=False)
        return len(self.shape) == len(shape) + 1 and all(
            side in (None, ours) for side, ours in pairs
        )


def load_model(path: StrPath, with_weights: bool = False) -> Any:
    if not os.path.isfile(path):
        raise UsageError("no such model file", "Give the path of an .onnx file.", path)
    onnx = require("onnx", "onnx", "reading a model")
    try:
        model = onnx.load(os.fspath(path), format="protobuf", load_external_data=with_weights)
        if not fed_inputs(model):
            raise ValueError("it has no inputs")
    except Exception as cause:  # protobuf and onnx raise their own kinds
        message = f"cannot be read as an ONNX model ({cause})"
        hint = "Export the model to ONNX. If it came from git, check that Git LFS fetched it."
        raise UsageError(message, hint, path) from cause
    return model


def fed_inputs(model: Any) -> dict[str, Any]:
    """Old exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {value.name: value for value in model.graph.input if value.name not in weights}


def inputs_of(model: Any, path: StrPath) -> list[ModelInput]:
    notes = {entry.key: entry.value for entry in model.metadata_props}
    found = []
    for name, value in fed_inputs(model).items():
        tensor = value.type.tensor_type
        shape = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
        shape = shape if tensor.HasField("shape") else (None,) * 4
        dtype = ONNX_DTYPES.get(tensor.elem_type) or _type_name(tensor)
        found.append(ModelInput(os.fspath(path), name, shape, dtype, *_from_ultralytics(notes)))
    return found


def image_input(model: Any, path: StrPath, name: str | None = None) -> ModelInput:
    return image_among(inputs_of(model, path), name)


def image_among(inputs: list[ModelInput], name: str | None) -> ModelInput:
    """The one that a recipe feeds."""
    by_name, path = {each.name: each for each in inputs}, inputs[0].model
    if name is None and len(inputs) != 1:
        message = f"has {len(inputs)} inputs: {some(by_name, 10)}"
        hint = "Name the image's with --input NAME, and give the others with --extra NAME=V,V."
        raise UsageError(message, hint, path)
    found = inputs[0] if name is None else by_name[one_of("--input", name, by_name)]
    if not found.takes_images:
        message = f"its {found}, expected four axes of {', '.join(DTYPES)}"
        raise UsageError(message, "A recipe cannot feed it. Use --transform or `convert`.", path)
    return found


def likely_image(inputs: list[ModelInput], name: str | None) -> ModelInput | None:
    """The named input, or else the only one that can take a photo, if a recipe can feed it."""
    named = one_of("--input", name, [each.name for each in inputs]) if inputs and name else None
    found = [
        each
        for each in inputs
        if named in (None, each.name)
        and each.takes_images
        and {each.shape[1], each.shape[3]} & {1, 3, None}
    ]
    return found[0] if len(found) == 1 else None


def _from_ultralytics(notes: dict[str, str]) -> tuple[tuple[int, int] | None, str | None]:
    """The width and height that a model was exported for, and the options that its task implies."""
    if "ultralytics" not in f"{notes.get('author')} {notes.get('description')}".lower():
        return None, None
    sides = [int(side) for side in re.findall(r"\d{1,5}", notes.get("imgsz", ""))]
    size = (sides[-1], sides[0]) if len(sides) in (1, 2) else None  # it gives the height first
    if re.search("rt-?detr", f"{notes.get('description')} {notes.get('head')}", re.IGNORECASE):
        return size, "--preset rtdetr --filter opencv-linear"
    is_classifier = notes.get("task") == "classify"
    return size, "--preset ultralytics-classify" if is_classifier else "--preset ultralytics"


def _type_name(tensor: Any) -> str:
    from onnx import TensorProto

    return str(TensorProto.DataType.Name(tensor.elem_type)).lower()


def inputs_at(model: StrPath | None) -> list[ModelInput]:
    return [] if model is None else inputs_of(load_model(checked_path("model", model)), model)
