"""One image of a source, read and fitted on its canvas. Runs on many threads at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from calibprep import decoding
from calibprep.files import checksum
from calibprep.formats.header import Array
from calibprep.formats.signatures import HEAD_BYTES, MAX_FILE_BYTES
from calibprep.pipeline.options import Options
from calibprep.problems import CalibprepError, DataError, Problem, reading, warning
from calibprep.recipes.canvas import fit_picture
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, open_for
from calibprep.sources.source import Source
from calibprep.text import MIB, check_size
from calibprep.threads import Budget

FILE_BUDGET = 128 * MIB
PIXEL_BUDGET = 640 * MIB
CANVAS_BUDGET = 64 * MIB  # for finished images that wait their turn


class Loaded(NamedTuple):
    name: str
    canvas: Array
    placement: Placement
    source_hash: str
    warnings: list[Problem]


class Loader:
    def __init__(self, source: Source, recipe: Recipe, options: Options) -> None:
        self.source, self.recipe, self.options = source, recipe, options
        self._files, self._pixels = Budget(FILE_BUDGET), Budget(PIXEL_BUDGET)
        fitting = CANVAS_BUDGET // (recipe.width * recipe.height * 3)
        self.most_in_flight = max(1, min(8 * options.workers, fitting))

    def load(self, name: str) -> Loaded:
        try:
            with self._read(name) as data:
                picture = open_for(
                    self.recipe, data, self.options.max_pixels, self.options.min_side
                )
                with self._pixels.claim(picture.width * picture.height * picture.bytes_per_pixel):
                    canvas, placement = fit_picture(self.recipe, picture)
                source_hash = checksum(data)
        except DataError as cause:
            if cause.problem.code == "write-failed":  # of a temporary file, not this image's fault
                raise
            raise DataError.of(cause.problem, name) from cause
        notes = [replace(problem, file=name) for problem in picture.warnings]
        size = placement.source_width, placement.source_height
        if (declared := self.source.declared_sizes.get(name, size)) != size:
            message = "is {}x{} upright, but the annotations say {}x{}".format(*size, *declared)
            notes.append(warning("size-mismatch", name, message, "The file's own size is used."))
        return Loaded(name, canvas, placement, source_hash, notes)

    @contextmanager
    def _read(self, name: str) -> Iterator[bytes]:
        with reading(name):
            stream, size = self.source.open(name)
        with stream, self._files.claim(size):
            try:
                check_size(name, size, MAX_FILE_BYTES)
                head = stream.read(HEAD_BYTES) if size > 16 * MIB else b""
                if head:  # a large file that is no image is not read on
                    decoding.identify(head)
                data = head + stream.read(size - len(head))
            except CalibprepError:
                raise
            except Exception as cause:  # archives and servers raise their own kinds
                reason = getattr(cause, "strerror", None) or type(cause).__name__
                message = f"cannot be read: {reason}"
                raise DataError("unreadable", name, message, "Fetch it again.") from cause
            yield data
