"""A worker's job: read a photo, cut and fit it, and store each sample that is wanted of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, Generic, NamedTuple, TypeVar

from calibprep import decoding
from calibprep.decoding.picture import DecodingSettings, Picture
from calibprep.formats.picture_files import HEAD_BYTES, MAX_FILE_BYTES
from calibprep.problems import DataError, Problem, reading, warning
from calibprep.recipes.canvas import Fitted, Steps
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import Recipe, steps_of
from calibprep.sampling.frames import blank_warning, blankness
from calibprep.sampling.options import Options
from calibprep.sampling.regions import Origin, Region, cut
from calibprep.sources.source import Source
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, check_size, checksum, naming
from calibprep.system.workers import Workers

IN_A_REGION = " in its region "
FILE_BUDGET = 128 * MIB
PIXEL_BUDGET = 512 * MIB
Stored = TypeVar("Stored")
Result = TypeVar("Result")
Store = Callable[[Origin, Fitted], Stored]  # the origin's place is the slot to fill

_AHEAD = 32  # photos for each worker. What waits its turn is only a small record.
_DECODERS_FOR_A_TRANSFORM = 3  # their whole photos wait for it


class Photo(NamedTuple):
    picture: Picture
    source_hash: str
    # The image as a recipe fits it if it is used whole, and otherwise all of its pixels.
    fitted: Fitted


class Loader:
    """Reads and fits photos. Without a recipe it only decodes them, for a transform."""

    def __init__(
        self, source: Source, recipe: Recipe | None, options: Options, workers: Workers
    ) -> None:
        self.source, self.recipe, self.options, self.workers = source, recipe, options, workers
        self._steps = steps_of(recipe) if recipe else None
        self._settings = (
            DecodingSettings(recipe.fill, recipe.source_range) if recipe else DecodingSettings()
        )
        self._files, self._pixels = workers.budget(FILE_BUDGET), workers.budget(PIXEL_BUDGET)
        self._cuts = options.cuts_regions

    @contextmanager
    def header(self, name: str) -> Iterator[tuple[Picture, str]]:
        """Gives the picture before it is decoded, and its file's hash."""
        with ExitStack() as held:
            with naming(name), reading(name):
                stream, size = self.source.open(name)
                with stream:
                    check_size(name, size, MAX_FILE_BYTES)
                    if size > 16 * MIB:  # a large file that is no image is not read on
                        with self.source.open(name)[0] as second:
                            decoding.identify(_read(second, HEAD_BYTES))
                    held.enter_context(self._files.holding(size))
                    data = _read(stream, size)
                if self.options.excludes(source_hash := checksum(data)):
                    raise DataError("excluded", name, "is in an excluded set")
                limits = self.options.max_pixels, self.options.min_side
                picture = decoding.open_picture(data, self._settings, *limits)
            yield picture, source_hash

    @contextmanager
    def load(self, name: str) -> Iterator[Photo]:
        """Decodes a photo, whose memory counts against the budget until the block ends."""
        steps = None if self._cuts else self._steps
        with self.header(name) as (picture, source_hash):
            peak = steps.peak_bytes(picture) if steps else picture.peak_bytes(None)
            with self._pixels.holding(peak):
                planned_size = picture.upright_size
                with naming(name):
                    fitted = self._pixels.run(peak, partial(_decoded, picture, steps))
                if self._cuts and picture.upright_size != planned_size:
                    message = "stores its orientation after its pixels, so no region can be cut"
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
            message = "has more than 8 bits in each channel, but only 8 of them are used"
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


def _read(stream: IO[bytes], size: int) -> bytes:
    try:
        return stream.read(size)
    except MemoryError:
        raise
    except Exception as cause:  # archives and servers raise their own kinds
        message = f"cannot be read: {getattr(cause, 'strerror', None) or type(cause).__name__}"
        raise DataError("unreadable", "", message, "Fetch it again.") from cause


class PhotoJob(NamedTuple):
    name: str
    wanted: list[tuple[int, Origin]]  # each with its slot
    spares: list[Origin]  # the photo's regions that may be wanted later, in their order
    surveyed_hash: str | None  # of the file that its regions were planned on


@dataclass
class JobResult(Generic[Stored]):
    """Each slot has an origin, warnings and a record, or the reason why it stays empty."""

    by_slot: dict[int, tuple[Origin, list[Problem], Stored] | Problem]
    blank_spares: dict[Origin, Problem] = field(default_factory=dict)


@contextmanager
def results_of(
    loader: Loader, store: Store[Stored], jobs: list[PhotoJob], together: int
) -> Iterator[Iterator[JobResult[Stored]]]:
    """Gives each job's result in turn. Where it can, one worker does `together` jobs in a row."""
    workers = loader.workers
    if loader.recipe:
        work = partial(_with_photo, loader, partial(_store_parts, loader, store))
        ahead = max(_AHEAD, 4 * together) * workers.count
        with workers.in_order(work, jobs, ahead, together) as results:
            yield results
        return
    # A transform need not be thread-safe, so the workers only decode for it.
    workers = Workers(min(workers.count, _DECODERS_FOR_A_TRANSFORM))
    decode = partial(_with_photo, loader, lambda job, photo: (job, photo))
    with workers.in_order(decode, jobs, workers.count + 1) as photos:
        yield (
            _store_parts(loader, store, *each) if isinstance(each, tuple) else each
            for each in photos
        )


def _with_photo(
    loader: Loader, use: Callable[[PhotoJob, Photo], Result], job: PhotoJob
) -> Result | JobResult[Any]:
    """Loads a job's photo and hands it to `use`, or says for each slot why it is unusable."""
    with ExitStack() as held:
        try:
            photo = held.enter_context(loader.load(job.name))
            if job.surveyed_hash not in (None, photo.source_hash):
                message = "changed after its regions were planned"
                hint = "Build from files that nothing writes to."
                raise DataError("checksum-mismatch", job.name, message, hint)
        except DataError as cause:
            return JobResult({slot: cause.problem for slot, _ in job.wanted})
        return use(job, photo)


def _store_parts(
    loader: Loader, store: Store[Stored], job: PhotoJob, photo: Photo
) -> JobResult[Stored]:
    by_slot: dict[int, tuple[Origin, list[Problem], Stored] | Problem] = {}
    for slot, item in job.wanted:
        fitted = loader.part(photo, item.region)
        notes = loader.warnings(item.source, photo.picture)
        blank = blankness(fitted.shown)
        if blank and not loader.options.keep_blank:
            by_slot[slot] = _skipped_as_blank(item, blank, notes)
            continue
        if blank:
            recipe = loader.recipe
            canvas = steps_of(recipe).canvas(fitted) if recipe else fitted.shown
            notes.append(blank_warning(item.source, canvas))
        placement = fitted.placement if loader.recipe else None
        size, source_hash = photo.picture.upright_size, photo.source_hash
        origin = replace(item, place=slot, placement=placement, size=size, source_hash=source_hash)
        by_slot[slot] = origin, notes, store(origin, fitted)
    lost = sum(isinstance(each, Problem) for each in by_slot.values())
    return JobResult(by_slot, _blank_spares(loader, job, photo, lost))


def _blank_spares(
    loader: Loader, job: PhotoJob, photo: Photo, needed: int
) -> dict[Origin, Problem]:
    """Look ahead until `needed` spares are usable, or each try would decode the photo again."""
    found = {}
    for item in job.spares:
        if not needed:
            break
        if blank := blankness(loader.part(photo, item.region).shown):
            found[item] = _skipped_as_blank(
                item, blank, loader.warnings(item.source, photo.picture)
            )
        else:
            needed -= 1
    return found


def _skipped_as_blank(item: Origin, blank: str, notes: list[Problem]) -> Problem:
    where = f"{IN_A_REGION}{item.region}" if item.region else ""
    causes = "".join(f" (it {note.message})" for note in notes)
    return warning("blank", item.source, f"is {blank}{where}{causes}", "--keep-blank keeps it.")
