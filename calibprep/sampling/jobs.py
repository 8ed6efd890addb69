"""A worker's job: load one photo, and store each sample that is wanted of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from calibprep.problems import DataError, Problem, warning
from calibprep.recipes.canvas import Fitted
from calibprep.recipes.geometry import Placement
from calibprep.recipes.recipe import steps_of
from calibprep.sampling.frames import blank_warning, blankness
from calibprep.sampling.loading import Loader, Photo
from calibprep.sampling.regions import Item, Size
from calibprep.system.workers import Workers

Stored = TypeVar("Stored")
Result = TypeVar("Result")
Store = Callable[[int, Item, Fitted], Stored]  # gets a slot, and what goes into it

_AHEAD = 32  # photos for each worker. What waits its turn is only a small record.
_DECODERS_FOR_A_TRANSFORM = 3  # their whole photos wait for it


class Task(NamedTuple):
    name: str
    wanted: list[tuple[int, Item]]  # each with its slot
    spares: list[Item]  # the photo's regions that may be wanted later, in their order
    surveyed_hash: str | None  # of the file that its regions were planned on


@dataclass
class Picked(Generic[Stored]):
    """What a worker hands back for one sample."""

    slot: int
    item: Item
    size: Size  # of the upright photo
    placement: Placement
    source_hash: str
    warnings: list[Problem]
    stored: Stored


@dataclass
class Outcome(Generic[Stored]):
    by_slot: dict[int, Picked[Stored] | Problem]
    blank_spares: dict[Item, Problem] = field(default_factory=dict)


@contextmanager
def outcomes_of(
    loader: Loader, store: Store[Stored], tasks: list[Task], together: int
) -> Iterator[Iterator[Outcome[Stored]]]:
    """For each task in turn. One worker does each run of `together` tasks, where it can."""
    workers = loader.workers
    if loader.recipe:
        job = partial(_with_photo, loader, partial(_store_parts, loader, store))
        ahead = max(_AHEAD, 4 * together) * workers.count
        with workers.in_order(job, tasks, ahead, together) as results:
            yield results
        return
    # A transform need not be thread-safe, so the workers only decode for it.
    workers = Workers(min(workers.count, _DECODERS_FOR_A_TRANSFORM))
    decode = partial(_with_photo, loader, lambda task, photo: (task, photo))
    with workers.in_order(decode, tasks, workers.count + 1) as photos:
        yield (
            _store_parts(loader, store, *each) if isinstance(each, tuple) else each
            for each in photos
        )


def _with_photo(
    loader: Loader, use: Callable[[Task, Photo], Result], task: Task
) -> Result | Outcome[Any]:
    """What `use` makes of the photo, or for each slot why it cannot be used."""
    with ExitStack() as held:
        try:
            photo = held.enter_context(loader.load(task.name))
            if task.surveyed_hash not in (None, photo.source_hash):
                message = "changed after its regions were planned"
                hint = "Build from files that nothing writes to."
                raise DataError("checksum-mismatch", task.name, message, hint)
        except DataError as cause:
            return Outcome({slot: cause.problem for slot, _ in task.wanted})
        return use(task, photo)


def _store_parts(loader: Loader, store: Store[Stored], task: Task, photo: Photo) -> Outcome[Stored]:
    by_slot: dict[int, Picked[Stored] | Problem] = {}
    for slot, item in task.wanted:
        fitted = loader.part(photo, item.region)
        notes = loader.warnings(item.name, photo.picture)
        blank = blankness(fitted.shown)
        if blank and not loader.options.keep_blank:
            by_slot[slot] = _skipped_as_blank(item, blank, notes)
            continue
        if blank:
            recipe = loader.recipe
            canvas = steps_of(recipe).canvas(fitted) if recipe else fitted.shown
            notes.append(blank_warning(item.name, canvas))
        size, stored = photo.picture.upright_size, store(slot, item, fitted)
        by_slot[slot] = Picked(slot, item, size, fitted.placement, photo.source_hash, notes, stored)
    lost = sum(isinstance(each, Problem) for each in by_slot.values())
    return Outcome(by_slot, _blank_spares(loader, task, photo, lost))


def _blank_spares(loader: Loader, task: Task, photo: Photo, needed: int) -> dict[Item, Problem]:
    """Look ahead until `needed` spares are usable, or each try would decode the photo again."""
    found = {}
    for item in task.spares:
        if not needed:
            break
        if blank := blankness(loader.part(photo, item.region).shown):
            found[item] = _skipped_as_blank(item, blank, loader.warnings(item.name, photo.picture))
        else:
            needed -= 1
    return found


def _skipped_as_blank(item: Item, blank: str, notes: list[Problem]) -> Problem:
    where = f" in its region {item.region}" if item.region else ""
    causes = "".join(f" (it {note.message})" for note in notes)
    return warning("blank", item.name, f"is {blank}{where}{causes}", "--keep-blank keeps it.")
