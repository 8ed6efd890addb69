"""A set's data files: which are listed, what they should hold, and how they are read."""

import io
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from calibprep.decoding import open_picture
from calibprep.decoding.picture import DecodingSettings
from calibprep.formats import FORMATS
from calibprep.formats.axes import image_shape, size_of
from calibprep.formats.header import Header, check_length
from calibprep.formats.picture_files import MAX_FILE_BYTES, UNSAFE
from calibprep.models.model import Model
from calibprep.models.tensors import TensorSpec
from calibprep.problems import DataError, Problem, error, reading, warning
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.fields import MAX_SIDE, PartialRecipe, size_in
from calibprep.recipes.recipe import Recipe
from calibprep.sets.manifest import Manifest
from calibprep.sources import find_listed, has_its_folder, read_list
from calibprep.sources.source import is_hidden, path_parts
from calibprep.sources.storage.archives import open_zip_member
from calibprep.system.arrays import UNNAMED, Array, Input, Shape
from calibprep.system.files import Opened, check_size, open_part, open_regular
from calibprep.targets.rules import entries_of
from calibprep.targets.table import Target

_MAX_IMAGE_VALUES = 3 * MAX_SIDE**2


class Expected(NamedTuple):
    """What the user says that the set should be. `fields` may be only part of a recipe."""

    fields: PartialRecipe
    target: Target | None = None
    batch_size: int | None = None
    input_name: str | None = None  # the main input's, among several
    model: Model | None = None
    # For converting: any layout and dtype will do, and arrays keep axes that no image has.
    takes_any_form: bool = False

    @property
    def size_from(self) -> str:
        image = self.model.likely_image(self.input_name) if self.model else None
        is_fixed = self.model and image and size_in(self.model.recipe_fields(image)) == self.size
        return "the model's input" if is_fixed else "as given"

    @property
    def model_inputs(self) -> list[str]:
        return [each.name for each in self.model.inputs] if self.model else []

    def spec(self, name: str) -> TensorSpec | None:
        """Gives the model's input for data of this name. An only input takes data of any name."""
        model = self.model
        return model.input_named(name if len(model.inputs) > 1 else UNNAMED) if model else None

    @property
    def size(self) -> tuple[int, int] | None:
        return size_in(self.fields) or (self.target.size if self.target else None)


@dataclass
class DataFile:
    name: str
    path: Path
    format: str
    member: str | None = None  # of an archive
    is_listed: bool = True
    header: Header | None = None
    shape: Shape = ()  # of one sample
    is_readable: bool = False
    span: tuple[int, int] | None = None  # where a member lies uncompressed, and its length
    checksum: str | None = None  # as the manifest states it

    @property
    def count(self) -> int:
        if not (self.is_readable and self.header):
            return 0
        return math.prod(self.header.shape) // math.prod(self.shape)

    @property
    def is_photo(self) -> bool:
        """Whether it is in a format that only the decoders read."""
        return FORMATS[self.format].is_picture and not FORMATS[self.format].inspect

    @property
    def apparent_count(self) -> int:
        """How many images the file holds, where an unreadable file counts as one."""
        return self.count or 1

    def place(self, index: int) -> tuple[str, int | None]:
        """Gives the file's name, and the index unless the file holds only one image."""
        return self.name, index if self.count > 1 else None

    def inspect(
        self, raw: Header | None, sample_of: Callable[[Shape], Shape] | None = None
    ) -> list[Problem]:
        """Read the header. `raw` describes one sample of a format that has none.

        `sample_of` gives a sample's shape from the file's. The default is that of an image.
        """
        problems: list[Problem] = []
        try:
            with self._opened() as (stream, size):
                if inspect := FORMATS[self.format].inspect:
                    self.header, problems = inspect(stream, size)
                elif self.is_photo:
                    check_size(self.path, size, MAX_FILE_BYTES)
                    width, height = open_picture(stream.read(), DecodingSettings()).upright_size
                    self.header = Header((height, width, 3), np.dtype("uint8"), 0)
                elif raw:
                    count = max(1, round(size / raw.nbytes))
                    self.header, problems = check_length(
                        raw._replace(shape=(count, *raw.shape)), size
                    )
        except DataError as cause:
            problems = [cause.problem]
        if self.header and FORMATS[self.format].is_picture:
            self.shape = self.header.shape
        elif self.header:
            self.shape = (sample_of or image_shape)(self.header.shape)
        self.is_readable = self.header is not None and not problems
        return [problem.about(self.name) for problem in problems]

    def images(self, start: int = 0, digest: Any = None) -> Iterator[Array]:
        """Reads the stored images one at a time, each into a new array.

        `digest` gets every byte of the file, so that checking it needs no second read.
        """
        assert self.header
        with self._opened() as (stream, _):
            codec = FORMATS[self.format]
            if codec.decode or self.is_photo:
                data = stream.read()
                if digest:
                    digest.update(data)
                yield (
                    codec.decode(data)
                    if codec.decode
                    else open_picture(data, DecodingSettings()).pixels()
                )
            elif self.header.fortran:
                yield from self._fortran_images(stream, self.header, start)
            else:
                if digest:
                    digest.update(stream.read(self.header.offset))
                stream.seek(self.header.offset + start * (self.header.nbytes // self.count))
                for _ in range(start, self.count):
                    image = _read_array(stream, self.shape, self.header.dtype)
                    if digest:
                        digest.update(image)
                    yield image
                if digest:
                    digest.update(stream.read())

    def _fortran_images(self, stream: IO[bytes], header: Header, start: int) -> Iterator[Array]:
        """Reads a file in Fortran order, over all of which each image is scattered."""
        if self.member:
            stream.seek(header.offset)
            whole = _read_array(stream, header.shape[::-1], header.dtype).T
        else:
            whole = np.memmap(self.path, header.dtype, "r", header.offset, header.shape, "F")
        leading = header.shape[: max(0, len(header.shape) - len(self.shape))] or (self.count,)
        whole = whole.reshape(*leading, *self.shape)
        for index in range(start, self.count):
            yield np.array(whole[np.unravel_index(index, leading)], order="C")

    @contextmanager
    def _opened(self) -> Iterator[Opened]:
        try:
            with reading(self.path):
                stream, size = open_regular(self.path)
                with stream:
                    if self.member is None:
                        yield stream, size
                    elif self.span:
                        yield open_part(stream.fileno(), *self.span)
                    else:
                        archive = zipfile.ZipFile(stream)
                        yield open_zip_member(archive, archive.getinfo(self.member))
        except DataError as cause:
            raise DataError.of(cause.problem, self.path) from cause
        except MemoryError:
            raise
        except Exception as cause:  # zip and zlib raise their own kinds
            message = f"cannot be read ({cause or type(cause).__name__})"
            raise DataError("damaged", self.path, message, "Write the file again.") from cause


@dataclass
class InputFiles:
    """The files of one input, and the form that each sample in them should have."""

    form: Input
    format: str
    files: list[DataFile]
    size_from: str  # who says so

    @property
    def is_picture(self) -> bool:
        return FORMATS[self.format].is_picture

    @property
    def listed(self) -> list[DataFile]:
        return [file for file in self.files if file.is_listed]

    @property
    def count(self) -> int:
        return sum(file.count for file in self.listed)


@dataclass
class Inventory:
    """A set's inputs, in the model's order. `main` is that of the image, which options describe."""

    root: Path
    inputs: list[InputFiles]
    main: InputFiles
    problems: list[Problem]
    list_file: Path | None
    manifest: Manifest | None = None

    @property
    def others(self) -> list[InputFiles]:
        return [each for each in self.inputs if each is not self.main]

    @property
    def form(self) -> Input:
        return self.main.form

    @property
    def all_files(self) -> list[DataFile]:
        return [file for each in self.inputs for file in each.files]

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that the manifest says the set was built with."""
        return self.manifest.recipe if self.manifest else None


def _read_array(stream: IO[bytes], shape: Shape, dtype: "np.dtype[np.generic]") -> Array:
    assert isinstance(stream, io.RawIOBase | io.BufferedIOBase)
    array = np.empty(shape, dtype)
    left = array.reshape(-1).view(np.uint8).data
    while left:
        if not (filled := stream.readinto(left)):
            raise DataError("short-data", "", "ends early: it changed while it was being read")
        left = left[filled:]
    return array


def header_problems(file: DataFile, input: InputFiles, count: int | None) -> list[Problem]:
    """Finds where a header departs from its input's form, or from `count` images in a file."""
    if not file.header or not math.prod(file.header.shape):
        return []
    faults = _picture_faults if FORMATS[file.format].is_picture else _tensor_faults
    problems = faults(file, input)
    if math.prod(file.shape) > _MAX_IMAGE_VALUES or (
        input.form.layout and len(file.header.shape) < 2
    ):
        file.is_readable = False
        found = f"has the shape {dimensions(file.header.shape) or '()'}"
        message = f"{found}, expected images of up to {MAX_SIDE:,} a side"
        return problems or [error("wrong-shape", file.name, message, "Check that it holds images.")]
    if file.is_readable and count not in (None, file.count):
        message = f"holds a batch of {file.count}, but the others hold {count}"
        problems.append(error("wrong-shape", file.name, message, "Quantizers need equal batches."))
    if file.header.fortran:
        hint = "A reader that ignores the flag scrambles it. Save np.ascontiguousarray(x)."
        problems.append(warning("fortran-order", file.name, "is in Fortran order", hint))
    return problems


def _picture_faults(file: DataFile, input: InputFiles) -> list[Problem]:
    if file.shape == input.form.shape:
        return []
    found, wanted = size_of(file.shape, "nhwc"), input.form.size
    if found == wanted:
        message = f"has {file.shape[2]} channels, but the others have {input.form.shape[2]}"
        return [error("wrong-shape", file.name, message, "Convert them all alike.")]
    message = f"it is {dimensions(found)}, expected {dimensions(wanted)} ({input.size_from})"
    is_larger = math.prod(found) > math.prod(wanted)
    hint = "The tool will resize it in its own way, not as your inference code does."
    if input.size_from == "the model's input":
        hint = "Build the set at the model's size."
    elif file.format == "ppm":
        message = f"{UNSAFE}: {message}" if file.is_readable else message
        hint = "Such a reader " + ("overruns its buffer." if is_larger else "gets a skewed image.")
    file.is_readable = file.is_readable and file.is_photo  # which is still checked for damage
    return [error("oversized" if is_larger else "wrong-size", file.name, message, hint)]


def _tensor_faults(file: DataFile, input: InputFiles) -> list[Problem]:
    assert file.header
    problems = []
    found, wanted = file.shape, input.form.shape
    message = f"holds samples of {dimensions(found)}, expected {dimensions(wanted)}"
    if found != wanted:
        other_layout = "nhwc" if input.form.layout == "nchw" else "nchw"
        if input.form.layout and found == input.form.in_layout(other_layout).shape:
            hint = "Transpose them: a reshape scrambles them."
            message = f"{message} ({input.form.layout.upper()})"
            problems.append(error("wrong-layout", file.name, message, hint))
        else:
            hint = "Make it at the model's size. If the expected size is wrong, give --size."
            problems.append(error("wrong-shape", file.name, f"{message} ({input.size_from})", hint))
    dtype = file.header.dtype
    if dtype.name != input.form.dtype or not dtype.isnative:
        name = dtype.name if dtype.isnative else f"big-endian {dtype.name}"
        message, hint = f"holds {name}, expected {input.form.dtype}", "Cast it with astype."
        if dtype.name == "uint8":
            hint = "These are pixels, which a cast does not normalise. Build a set from the photos."
        problems.append(error("wrong-dtype", file.name, message, hint))
    return problems


# Sets a list's lines against the data files that are there.


def files_in(folder: Path) -> list[str]:
    """Lists the visible files of a folder and of its direct subfolders, in numeric order."""

    def refuse(cause: OSError) -> None:
        if cause.filename == str(folder):  # one further down need not be part of the set
            raise cause

    names = []
    with reading(folder):
        for top, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
            prefix = "" if top == str(folder) else f"{os.path.basename(top)}/"
            names += [prefix + name for name in files if not is_hidden(name)]
            folders[:] = [name for name in folders if not prefix and not is_hidden(name)]
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def follow_list(
    path: Path, present: list[str], suffixes: tuple[str, ...], target: Target | None, is_ours: bool
) -> tuple[dict[str, list[str]], list[Problem]]:
    """Gives each input's listed files, once each and in the list's order, and the list's faults.

    An input is called input_0, input_1 and so on, unless the list names it.
    """
    try:
        lines = read_list(path)
    except DataError as cause:
        return {"input_0": present}, [cause.problem.about(path.name)]
    known, root = set(present), os.path.abspath(path.parent)
    rows: dict[frozenset[tuple[str, str]], dict[str, str]] = {}
    problems, needs_true_paths = [], target and target.lines in ("names", "absolute")
    for line in lines:
        row = {}
        for column, written in enumerate(entries_of(line)):
            input_name, _, entry = written.rpartition(":=")  # Qualcomm's name:=path
            wanted = suffixes if is_ours or not column else (Path(entry).suffix.lower(),)
            name = _find(entry, root, known, wanted, is_ours)
            if name is None and not line.startswith(("#", "%")):
                name = entry if entry.lower().endswith(wanted) else entry + wanted[0]
                message, hint = (
                    f"is in {path.name}, but does not exist",
                    "Restore it, or delete its line.",
                )
                problems.append(error("missing-file", name[:300], message, hint))
            elif name:
                row[input_name or f"input_{column}"] = name
                if needs_true_paths and not _is_same(entry, name, root):
                    hint = "Run `calibprep relist` on the set." if is_ours else "Correct the line."
                    message = f"is listed as {entry!r}, but that path does not lead to it"
                    problems.append(error("list-path", name, message, hint))
        if frozenset(row.items()) in rows:
            first, message = next(iter(row.values())), f"is in {path.name} more than once"
            problems.append(warning("repeated-entry", first, message, "Keep one of its lines."))
        if row:
            rows[frozenset(row.items())] = row
    listed = {name for row in rows.values() for name in row.values()}
    message, hint = f"is not in {path.name}", "Tools that follow the list will not see it."
    problems += [warning("unlisted", name, message, hint) for name in present if name not in listed]
    is_whole = not any(problem.code == "missing-file" for problem in problems)
    columns, gaps = _by_input(list(rows.values()), path.name)
    return columns, problems + (gaps if is_whole else [])


def _by_input(
    rows: list[dict[str, str]], list_name: str
) -> tuple[dict[str, list[str]], list[Problem]]:
    """Groups the rows' files by input, and reports the lines that lack one."""
    if all(len(row) == 1 for row in rows):
        return {"input_0": [name for row in rows for name in row.values()]}, []
    inputs = dict.fromkeys(key for row in rows for key in row)
    gaps = []
    for row in rows:
        if lacking := [key for key in inputs if key not in row]:
            message = f"is on a line of {list_name} that has no file for {some(lacking)}"
            hint = "Give every line one file for each input."
            gaps.append(error("missing-file", next(iter(row.values())), message, hint))
    return {key: [row[key] for row in rows if key in row] for key in inputs}, gaps


def _find(
    entry: str, root: str, known: set[str], suffixes: tuple[str, ...], is_ours: bool
) -> str | None:
    if not is_ours:
        file = find_listed(entry, [root], suffixes)
        if file and file.lower().endswith(suffixes):
            return os.path.relpath(file, root).replace(os.sep, "/")
        if "/" in entry.replace("\\", "/") and has_its_folder(entry, [root]):
            return None
    # By its ending, for a list that was written before the set moved.
    endings = ["/".join(path_parts(entry)[-length:]) for length in (2, 1)]
    spellings = (ending + suffix for ending in endings for suffix in ("", *suffixes))
    return next((name for name in spellings if name in known), None)


def _is_same(one: str, other: str, root: str) -> bool:
    return len({os.path.realpath(os.path.join(root, path)) for path in (one, other)}) == 1
