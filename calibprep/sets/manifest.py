"""manifest.json: what a set holds, and how it was made."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from calibprep.formats import FORMATS, MAX_MANIFEST_BYTES, check_format_version
from calibprep.formats.tensor_files import ONNX_DTYPES
from calibprep.problems import DataError, Problem, StrPath, UsageError, warning
from calibprep.recipes.fields import parsed
from calibprep.recipes.recipe import Recipe, completed, fields_of, format_version_of, plain_pixels
from calibprep.system.arrays import UNNAMED, Array, Input, Sample
from calibprep.system.files import checksum
from calibprep.system.text import parse_json, read_text
from calibprep.targets.rules import LIST_NAME, StoredInput, encode_list
from calibprep.targets.table import PLAIN, TARGETS, Target

NAME = "manifest.json"

_Count = Annotated[int, msgspec.Meta(ge=1)]
_MALFORMED = (ValueError, TypeError, OverflowError, RecursionError)
_INSIDE = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Rectangle(msgspec.Struct):
    x: int
    y: int
    width: _Count
    height: _Count

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at {self.x},{self.y}"


class Image(msgspec.Struct, omit_defaults=True):
    """One sample. What was not made from a photo has no size, placement or source hash."""

    source: str
    width: _Count | None
    height: _Count | None
    file: str
    placement: Rectangle | None
    source_hash: str
    checksum: str  # of its own bytes in the files, so that one sample can be read and checked
    region: Rectangle | None = None


class File(msgspec.Struct):
    name: str
    checksum: str


class Note(msgspec.Struct):
    source: str
    code: str
    message: str

    @classmethod
    def of(cls, problem: Problem) -> "Note":
        return cls(problem.file, problem.code, problem.message)

    def as_warning(self) -> Problem:
        return warning(self.code, self.source, self.message)


class StoredForm(msgspec.Struct):
    """The form on disk. uint8 holds pixels; a float type holds the recipe's values."""

    channels: str
    layout: str
    dtype: str

    @classmethod
    def of(cls, recipe: Recipe) -> "StoredForm":
        return cls(recipe.channels, recipe.layout, recipe.dtype or "uint8")


class Form(msgspec.Struct):
    shape: tuple[_Count, ...]
    dtype: str
    layout: Annotated[str, msgspec.Meta(pattern="^(nchw|nhwc)$")] | None


class NamedInput(Form, omit_defaults=True):
    name: str
    format: str
    stored: Form
    by_recipe: bool = False
    constant: list[int | float | bool] | None = None

    @classmethod
    def of(cls, column: StoredInput, constant: Array | None) -> "NamedInput":
        served, stored = column.served, column.stored
        return cls(
            shape=served.shape,
            dtype=served.dtype,
            layout=served.layout,
            name=served.name,
            format=column.format,
            stored=Form(stored.shape, stored.dtype, stored.layout),
            by_recipe=column.by_recipe,
            constant=None if constant is None else constant.ravel().tolist(),
        )


class Manifest(msgspec.Struct, omit_defaults=True):
    format: str
    target: str | None
    batch_size: _Count
    recipe: Any  # a Recipe or None, once read
    stored: StoredForm | None  # for the recipe's input
    seed: int
    choice: dict[str, Any]  # the options that chose the images, where they are not the default
    libraries: dict[str, str]
    classes: dict[str, int]
    files: list[File]
    images: list[Image]
    skipped: list[Note]
    warnings: list[Note]
    sources: dict[str, int] = {}  # how many samples each gave, if there are several
    excluded: list[str] = []  # the source hashes of the sets whose images were left out
    inputs: list[NamedInput] = []  # unless the recipe's is the only one
    transform: str | None = None  # only its name, which is never imported
    archive: str | None = None  # the zip file that holds the files

    @property
    def tool(self) -> Target:
        return TARGETS[self.target] if self.target else PLAIN[self.format]

    @property
    def holds_pixels(self) -> bool:
        """Whether a reader has yet to apply the recipe's values."""
        return self.tool.normalises == "tool" or bool(self.stored and self.stored.dtype == "uint8")

    @property
    def stored_recipe(self) -> Recipe:
        """The recipe whose tensors are the stored bytes."""
        assert self.stored
        recipe: Recipe = self.recipe
        form = msgspec.structs.asdict(self.stored)
        if not self.holds_pixels:
            return replace(recipe, **form)
        return replace(plain_pixels(recipe), **form, scale=1)

    @property
    def columns(self) -> list[StoredInput]:
        if not self.inputs:
            forms = input_of(self.recipe, UNNAMED), input_of(self.stored_recipe, UNNAMED)
            return [StoredInput(*forms, self.format, by_recipe=True)]
        return [
            StoredInput(
                _named(each.name, each), _named(each.name, each.stored), each.format, each.by_recipe
            )
            for each in self.inputs
        ]

    @property
    def constants(self) -> Sample:
        return {
            each.name: np.array(each.constant, each.dtype).reshape(each.shape)
            for each in self.inputs
            if each.constant is not None
        }

    @property
    def names_on_disk(self) -> list[str]:
        return [self.archive] if self.archive else [file.name for file in self.files]

    def encoded_list(self, folder: Path) -> bytes:
        inputs = [UNNAMED] if self.archive else [column.served.name for column in self.columns]
        return encode_list(self.tool, folder, self.names_on_disk, inputs)

    @property
    def format_version(self) -> int:
        """The lowest version that can hold this set, so that older installs read it."""
        if self.inputs or self.archive or any(i.region or not i.placement for i in self.images):
            return 2
        return max(self.tool.since, format_version_of(self.recipe))


def folder_of(given: StrPath) -> Path:
    """Gives a set's folder, for which the user may have given its manifest or its list."""
    path = Path(given)
    return path.parent if path.name in (NAME, LIST_NAME) else path


def input_of(recipe: Recipe, name: str) -> Input:
    return Input(name, recipe.shape, recipe.dtype or "uint8", recipe.layout)


def _named(name: str, form: Form) -> Input:
    return Input(name, form.shape, form.dtype, form.layout)


def encode(manifest: Manifest) -> bytes:
    """Writes a manifest as JSON, with one line for each entry of a list."""
    fields = manifest.recipe and fields_of(manifest.recipe)
    content = msgspec.to_builtins(msgspec.structs.replace(manifest, recipe=fields))
    head = {"generator": "calibprep", "format_version": manifest.format_version}
    lines = []
    for key, value in {**head, "fingerprint": _fingerprint(head | content), **content}.items():
        text = json.dumps(value)
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"
        lines.append(f'  "{key}": {text}')
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read(folder: Path) -> Manifest:
    path = folder / NAME
    content = parse_json(read_text(path, MAX_MANIFEST_BYTES), path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(version, path)
    try:
        return _checked(content)
    except (msgspec.ValidationError, UsageError, *_MALFORMED) as cause:
        detail = cause.problem.message if isinstance(cause, UsageError) else cause
        hint = "Copy the set again, or build it anew. Do not edit a manifest."
        raise DataError("bad-manifest", path, f"is damaged: {detail}", hint) from cause


def _checked(content: dict[str, Any]) -> Manifest:
    manifest = msgspec.convert(content, Manifest)
    names = [file.name for file in manifest.files]
    for name in [*names, *manifest.names_on_disk, *(image.file for image in manifest.images)]:
        if not _INSIDE.fullmatch(name):
            raise ValueError(f"it names {name!r}, which lies outside the set")
    if content.pop("fingerprint", None) != _fingerprint(content):
        raise ValueError("its content does not match its fingerprint")
    kinds = [(None, name) for name in PLAIN] + [(name, row.format) for name, row in TARGETS.items()]
    if (manifest.target, manifest.format) not in kinds:
        raise ValueError(f"this calibprep knows no {manifest.format} set for {manifest.target}")
    images_by_file = Counter(image.file for image in manifest.images)
    input_count = len(manifest.inputs) or 1
    has_a_file_for_each_input = bool(names) and len(names) % input_count == 0
    images_name_the_files = list(images_by_file) == names[::input_count]
    files_are_equally_full = len(set(images_by_file.values())) <= 1
    if not (has_a_file_for_each_input and images_name_the_files and files_are_equally_full):
        raise ValueError("its images and its files disagree")
    if manifest.recipe is not None:
        manifest.recipe = completed(parsed(dict(manifest.recipe)))
    _check_inputs(manifest)
    return manifest


def _check_inputs(manifest: Manifest) -> None:
    has_recipe = manifest.recipe is not None
    made = sum(each.by_recipe for each in manifest.inputs) if manifest.inputs else 1
    if has_recipe != (manifest.stored is not None) or made != int(has_recipe):
        raise ValueError("its recipe and its inputs disagree")
    columns = manifest.columns
    for served, stored, format, by_recipe in columns:
        is_known = format in FORMATS and {served.dtype, stored.dtype} <= {*ONNX_DTYPES.values()}
        are_images = len(served.shape) == len(stored.shape) == 3 and served.layout and stored.layout
        if not is_known or not (are_images or served.layout is stored.layout is None):
            raise ValueError(f"the input {served.name!r} has an unknown form")
        if by_recipe:
            is_consistent = stored == input_of(manifest.stored_recipe, stored.name)
        else:
            is_consistent = served.in_layout(stored.layout).shape == stored.shape
        if not is_consistent:
            raise ValueError(f"the input {served.name!r} is not stored in its own shape")
    if len({column.served.name for column in columns}) < len(columns):
        raise ValueError("two of its inputs have one name")
    _ = manifest.constants


def _fingerprint(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())
