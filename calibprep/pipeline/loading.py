"""One image of a source, read and fitted on its canvas. Runs on many threads at once."""

from dataclasses import replace
from typing import IO, NamedTuple

from calibprep import decoding
from calibprep.files import checksum
from calibprep.formats.signatures import HEAD_BYTES, MAX_FILE_BYTES
from calibprep.pipeline.options import Options
from calibprep.problems import CalibprepError, DataError, Problem, reading, warning
from calibprep.recipes.canvas import Fitted, fit_picture
from calibprep.recipes.recipe import Recipe, open_for
from calibprep.sources.source import Source
from calibprep.text import MIB, check_size
from calibprep.threads import Budget

FILE_BUDGET = 128 * MIB
PIXEL_BUDGET = 512 * MIB
CANVAS_BUDGET = 64 * MIB  # for finished images that wait their turn


class Loaded(NamedTuple):
    name: str
    fitted: Fitted
    source_hash: str
    warnings: list[Problem]


class Loader:
    def __init__(self, source: Source, recipe: Recipe, options: Options) -> None:
        self.source, self.recipe, self.options = source, recipe, options
        self._files, self._pixels = (
            Budget(total, options.workers) for total in (FILE_BUDGET, PIXEL_BUDGET)
        )
        fitting = CANVAS_BUDGET // (recipe.width * recipe.height * 3)
        self.most_in_flight = max(1, min(8 * options.workers, fitting))

    def load(self, name: str) -> Loaded:
        try:
            with reading(name):
                stream, size = self.source.open(name)
            with stream, self._files.claim(size):
                data = _read(stream, size)
                picture = open_for(
                    self.recipe, data, self.options.max_pixels, self.options.min_side
                )
                with self._pixels.claim(picture.width * picture.height * picture.bytes_per_pixel):
                    fitted = fit_picture(self.recipe, picture)
                source_hash = checksum(data)
        except DataError as cause:
            if cause.problem.code == "write-failed":  # of a temporary file, not this image's fault
                raise
            raise DataError.of(cause.problem, name) from cause
        notes = [replace(problem, file=name) for problem in picture.warnings]
        sides = fitted.placement.source_width, fitted.placement.source_height
        if (declared := self.source.declared_sizes.get(name, sides)) != sides:
            message = "is {}x{} upright, but the annotations say {}x{}".format(*sides, *declared)
            notes.append(warning("size-mismatch", name, message, "The file's own size is used."))
        return Loaded(name, fitted, source_hash, notes)


def _read(stream: IO[bytes], size: int) -> bytes:
    check_size("", size, MAX_FILE_BYTES)
    try:
        head = stream.read(HEAD_BYTES) if size > 16 * MIB else b""
        if head:  # a large file that is no image is not read on
            decoding.identify(head)
        return head + stream.read(size - len(head))
    except CalibprepError:
        raise
    except Exception as cause:  # archives and servers raise their own kinds
        message = f"cannot be read: {getattr(cause, 'strerror', None) or type(cause).__name__}"
        raise DataError("unreadable", "", message, "Fetch it again.") from cause
