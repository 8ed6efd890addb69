"""A set's data files, and reading images out of them."""

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from calibprep.decoding import open_picture
from calibprep.decoding.picture import Settings
from calibprep.formats import FORMATS
from calibprep.formats.axes import channels_of, image_shape, size_of
from calibprep.formats.header import Header, check_length
from calibprep.formats.signatures import MAX_FILE_BYTES
from calibprep.models.model import Model
from calibprep.models.tensors import TensorSpec
from calibprep.problems import DataError, Problem, reading
from calibprep.recipes.fields import PartialRecipe, size_in
from calibprep.recipes.recipe import Recipe
from calibprep.sets.manifest import Manifest
from calibprep.sources.storage.archives import open_zip_member
from calibprep.system.arrays import UNNAMED, Array, Input, Shape
from calibprep.system.files import Opened, SharedFile, check_size, open_regular
from calibprep.targets.table import Target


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
        """The model's input for the data of this name. An only input takes data of any name."""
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
        return (
            math.prod(self.header.shape) // math.prod(self.shape)
            if self.is_readable and self.header
            else 0
        )

    @property
    def is_photo(self) -> bool:
        """Whether it is in a format that only the decoders read."""
        return FORMATS[self.format].is_picture and not FORMATS[self.format].inspect

    @property
    def apparent_count(self) -> int:
        """An unreadable file stands for one image."""
        return self.count or 1

    def place(self, index: int) -> tuple[str, int | None]:
        """Its name, and the index unless it holds only one image."""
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
                    width, height = open_picture(stream.read(), Settings()).upright_size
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
        """As stored, each in a new array, with one in memory at a time.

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
                    codec.decode(data) if codec.decode else open_picture(data, Settings()).pixels()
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
        """Each image is scattered over the whole file."""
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
                        yield (
                            io.BufferedReader(SharedFile(stream.fileno(), *self.span)),
                            self.span[1],
                        )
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
class Inventory:
    """The files of one input. `shape`, `layout` and `dtype` are what one stored sample should have.

    A set is the inventory of its main input, the image, which has those of any others.
    """

    root: Path
    format: str
    files: list[DataFile]
    shape: Shape
    layout: str | None  # None unless it has channels, rows and columns
    dtype: str
    size_from: str  # who says so
    manifest: Manifest | None = None
    list_file: Path | None = None
    problems: list[Problem] = field(default_factory=list)
    name: str = UNNAMED
    position: int = 0  # among the inputs
    others: list["Inventory"] = field(default_factory=list)

    @property
    def inputs(self) -> list["Inventory"]:
        return sorted([self, *self.others], key=lambda each: each.position)

    @property
    def form(self) -> Input:
        return Input(self.name, self.shape, self.dtype, self.layout)

    @property
    def recipe(self) -> Recipe | None:
        """The one that the manifest says it was built with."""
        return self.manifest.recipe if self.manifest else None

    @property
    def is_picture(self) -> bool:
        return FORMATS[self.format].is_picture

    @property
    def size(self) -> tuple[int, int]:
        return size_of(self.shape, self.layout) if self.layout else (0, 0)

    @property
    def channels(self) -> int:
        return channels_of(self.shape, self.layout) if self.layout else 0

    @property
    def listed(self) -> list[DataFile]:
        return [file for file in self.files if file.is_listed]

    @property
    def count(self) -> int:
        return sum(file.count for file in self.listed)


def with_others(inputs: list[Inventory], main: int | None = None) -> Inventory:
    """The main input's inventory, holding the rest. Unless it is known, it is the largest image."""
    for position, each in enumerate(inputs):
        each.position = position
    largest = max(inputs, key=lambda each: (each.layout is not None, math.prod(each.shape)))
    chosen = largest if main is None else inputs[main]
    chosen.problems = [problem for each in inputs for problem in each.problems]
    chosen.others = [each for each in inputs if each is not chosen]
    return chosen


def _read_array(stream: IO[bytes], shape: Shape, dtype: "np.dtype[np.generic]") -> Array:
    assert isinstance(stream, io.RawIOBase | io.BufferedIOBase)
    array = np.empty(shape, dtype)
    left = array.reshape(-1).view(np.uint8).data
    while left:
        if not (filled := stream.readinto(left)):
            raise DataError("short-data", "", "ends early: it changed while it was being read")
        left = left[filled:]
    return array
