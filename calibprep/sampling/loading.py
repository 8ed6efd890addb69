"""One image of a source, read, cut and fitted on its canvas. Runs on many workers at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

from calibprep import decoding
from calibprep.decoding.picture import Picture, Settings
from calibprep.formats.signatures import HEAD_BYTES, MAX_FILE_BYTES
from calibprep.problems import DataError, Problem, reading, warning
from calibprep.recipes.canvas import Fitted, Steps
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, steps_of
from calibprep.sampling.options import Options
from calibprep.sampling.regions import Region, cut
from calibprep.sources.source import Source
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, check_size, checksum
from calibprep.system.workers import Workers

FILE_BUDGET = 128 * MIB
PIXEL_BUDGET = 512 * MIB


class Photo(NamedTuple):
    picture: Picture
    source_hash: str
    # The image as a recipe fits it if it is used whole, and otherwise all of its pixels.
    fitted: Fitted


class Loader:
    """Without a recipe it fits nothing, as a transform gets the pixels as they are."""

    def __init__(
        self, source: Source, recipe: Recipe | None, options: Options, workers: Workers
    ) -> None:
        self.source, self.recipe, self.options, self.workers = source, recipe, options, workers
        self._steps = steps_of(recipe) if recipe else None
        self._settings = Settings(recipe.fill, recipe.source_range) if recipe else Settings()
        self._files, self._pixels = workers.budget(FILE_BUDGET), workers.budget(PIXEL_BUDGET)
        self._cuts = options.cuts_regions

    @contextmanager
    def header(self, name: str) -> Iterator[tuple[Picture, str]]:
        """The picture before it is decoded, and its file's hash."""
        with ExitStack() as held:
            with _naming(name), reading(name):
                stream, size = self.source.open(name)
                with stream:
                    check_size(name, size, MAX_FILE_BYTES)
                    if size > 16 * MIB:  # a large file that is no image is not read on
                        with self.source.open(name)[0] as second:
                            decoding.identify(_read(second, HEAD_BYTES))
                    held.enter_context(self._files.holding(size))
                    data = _read(stream, size)
                if (source_hash := checksum(data)) in self.options.excluded_hashes:
                    raise DataError("excluded", name, "is in an excluded set")
                limits = self.options.max_pixels, self.options.min_side
                picture = decoding.open_picture(data, self._settings, *limits)
            yield picture, source_hash

    @contextmanager
    def load(self, name: str) -> Iterator[Photo]:
        """Its memory counts against the budget until the block ends."""
        steps = None if self._cuts else self._steps
        with self.header(name) as (picture, source_hash):
            peak = steps.peak_bytes(picture) if steps else picture.peak_bytes(None)
            with self._pixels.holding(peak):
                planned_size = picture.upright_size
                with _naming(name):
                    fitted = self._pixels.run(peak, partial(_decoded, picture, steps))
                if self._cuts and picture.upright_size != planned_size:
                    message = "keeps its orientation behind its pixels, where regions cannot follow"
                    raise DataError("damaged", name, message, "Save it upright.")
                yield Photo(picture, source_hash, fitted)

    def part(self, photo: Photo, region: Region | None) -> Fitted:
        if not self._cuts:
            return photo.fitted
        pixels = photo.fitted.shown
        pixels = cut(pixels, region, self._settings.background) if region else pixels
        return self._steps.fit_pixels(pixels) if self._steps else _as_it_is(pixels)

    def warnings(self, name: str, picture: Picture) -> list[Problem]:
        notes = [problem.about(name) for problem in picture.warnings]
        sides = picture.upright_size
        if (declared := self.source.declared_sizes.get(name, sides)) != sides:
            message = "is {}x{} upright, but the annotations say {}x{}".format(*sides, *declared)
            notes.append(warning("size-mismatch", name, message, "The file's own size is used."))
        if picture.is_deep and (self.recipe is None or self.recipe.scale):
            message = "has more than 8 bits a sample, of which only 8 reach the set's values"
            hint = (
                "If the model sees the deeper values, give them as arrays to `calibprep convert`."
            )
            notes.append(warning("eight-bits", name, message, hint))
        return notes


def _decoded(picture: Picture, steps: Steps | None) -> Fitted:
    return steps.fit_picture(picture) if steps else _as_it_is(picture.pixels())


def _as_it_is(pixels: Array) -> Fitted:
    height, width = pixels.shape[:2]
    return Fitted(pixels, Placement(0, 0, width, height, width, height))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except DataError as cause:
        raise DataError.of(cause.problem, name) from cause


def _read(stream: IO[bytes], size: int) -> bytes:
    try:
        return stream.read(size)
    except MemoryError:
        raise
    except Exception as cause:  # archives and servers raise their own kinds
        message = f"cannot be read: {getattr(cause, 'strerror', None) or type(cause).__name__}"
        raise DataError("unreadable", "", message, "Fetch it again.") from cause
