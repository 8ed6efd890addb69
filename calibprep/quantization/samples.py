"""MOVED to evaluation/data.py."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibprep.evaluation.batches import Batch
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, StrPath, UsageError, checked_path, warning
from calibprep.recipes.fields import PartialRecipe, parsed, without
from calibprep.recipes.recipe import Recipe, checked_recipe, completed, stated_fields
from calibprep.runtimes.onnx_runtime import Feed
from calibprep.sampling.resolving import expected_fields
from calibprep.sets import manifest
from calibprep.sets.inventory import Expected, Inventory
from calibprep.stream import BatchStream
from calibprep.system.files import checksum
from calibprep.system.workers import Progress
from calibprep.targets import lists
from calibprep.validation import Validation, examine

MOST_CHECKED = 64
_REGION_OPTIONS = ("boxes", "box_margin", "min_box", "tiles", "tile_overlap")


class UnusableSet(DataError):
    """The set's first error. `validation` has them all, and the repair."""

    def __init__(self, validation: Validation, path: Path) -> None:
        first = validation.problems[0]
        hint = f"{first.hint} `calibprep validate` lists every problem, and the repair.".strip()
        super().__init__(first.code, first.file or path, first.message, hint, first.index)
        self.args = (validation, path)  # for pickle
        self.validation = validation


@dataclass(frozen=True)
class Batches:
    """Feeds that are read as they are needed, so that memory does not grow with their number."""

    feed: Callable[[int], Feed]
    count: int
    size: int
    progress: Progress | None

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Feed]:
        for number in range(self.count):
            yield self.feed(number)
            if self.progress:
                self.progress((number + 1) * self.size, self.count * self.size)

    def __getitem__(self, number: int) -> Batch:
        return Batch(self.feed(number), [])

    def feeds(self) -> Iterator[Feed]:
        return iter(self)

    def at_most(self, samples: int) -> "Batches":
        """Spread evenly, since a set that was made elsewhere may be sorted."""
        count = min(self.count, max(1, samples // self.size))
        return replace(self, feed=lambda n: self.feed(n * self.count // count), count=count)


@dataclass(frozen=True)
class Samples:
    feeds: Batches
    checked: Batches  # those on which INT8 is compared with float
    is_checked_on_the_set: bool
    problems: list[Problem]
    recipe: Recipe | None
    name: str
    fingerprint: str
    files: list[Path]


def partial_recipe(recipe: Any) -> PartialRecipe:
    """The command line gives fields, as its user may know only a part of the recipe."""
    if isinstance(recipe, Mapping):
        return parsed(recipe)
    return {} if recipe is None else stated_fields(checked_recipe(recipe))


def open_samples(
    model: Model,
    path: StrPath,
    recipe: Any,
    progress: Progress | None,
    check: Any = None,
    transform: Any = None,
) -> Samples:
    """Raises UnusableSet if the set has an error, and UsageError if it is not this model's."""
    path = checked_path("the set", path)
    if transform is not None and check is None:
        raise UsageError("--transform is only for the photos of --check", "Give both, or neither.")
    image, fields = model.likely_image(), expected_fields(recipe, model)
    batch_size = model.batch_size
    expected = Expected(fields, None, batch_size, image.name if image else None, model)
    validation, inventory = _examined(path, expected, progress)
    stream = BatchStream(path, batch_size or 1, _recipe_for(inventory, fields, path))

    def feed(number: int) -> Feed:
        return model.feed(stream[number])

    feed(0)  # so that a set for another model is refused before the long part
    feeds = Batches(feed, len(stream), stream.batch_size, progress)
    problems = list(validation.problems)
    unseen = [] if check is None else _unseen(stream, inventory, check, transform)
    checked = Batches(
        lambda number: model.feed(unseen[number]()),
        len(unseen),
        stream.batch_size,
        progress,
    )
    if check is not None and not unseen:
        message = "has no batch of images that are not in the set, so the set is used"
        problems.append(warning("check-overlaps", "--check", message, "Give it other photos."))
    files = [inventory.root / manifest.NAME, inventory.root / lists.NAME]
    return Samples(
        feeds=feeds,
        checked=checked if unseen else feeds.at_most(MOST_CHECKED),
        is_checked_on_the_set=not unseen,
        problems=problems,
        recipe=stream.recipe,
        name=path.resolve().name,
        fingerprint=stream.fingerprint,
        files=files + [file.path for each in inventory.inputs for file in each.files],
    )


def _examined(
    path: Path, expected: Expected, progress: Progress | None
) -> tuple[Validation, Inventory]:
    takes_float16 = expected.model and "float16" in [i.dtype for i in expected.model.inputs]
    if takes_float16:  # a float32 set serves it too, and the model refuses any other
        expected = expected._replace(fields=without(expected.fields, "dtype"))
    validation, inventory = examine(path, expected, progress)
    if takes_float16:
        problems = [problem for problem in validation.problems if problem.code != "wrong-dtype"]
        validation = replace(validation, problems=problems)
    if not validation.ok or inventory is None:
        raise UnusableSet(validation, path)
    return validation, inventory


def _recipe_for(inventory: Inventory, fields: PartialRecipe, path: Path) -> Recipe | None:
    """None leaves the set its own."""
    if fields.get("scale") is None:
        if inventory.format == "raw" and not inventory.manifest:
            message = "holds raw files, which say nothing of themselves"
            raise UsageError(message, "Give --preset.", path)
        return None
    width, height = inventory.size
    if fields.get("dtype") == "float16" and inventory.dtype == "float32":
        fields = without(fields, "dtype")
    return completed(PartialRecipe(width=width, height=height) | fields)


def _unseen(
    stream: BatchStream, inventory: Inventory, source: Any, transform: Any
) -> list[Callable[[], Any]]:
    """What reads each batch of a source's samples, without those that are in the set."""
    size = stream.batch_size
    seen = {_checksum(batch, place) for batch in stream for place in range(size)}
    wanted = max(size, MOST_CHECKED)
    like_the_set = _source_opener(stream, inventory, source, transform)
    try:
        other = like_the_set(count=len(seen) + wanted)
    except DataError as cause:
        if cause.problem.code != "too-few":
            raise
        other = like_the_set(count="all")
    new = [number for number, batch in enumerate(other) if _checksum(batch, 0) not in seen][:wanted]

    def read(numbers: list[int]) -> Any:
        samples = [other[number] for number in numbers]
        if isinstance(samples[0], Mapping):
            return {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}
        return np.concatenate(samples)

    starts = range(0, len(new) - size + 1, size)
    return [partial(read, new[start : start + size]) for start in starts]


def _source_opener(
    stream: BatchStream, inventory: Inventory, source: Any, transform: Any
) -> Callable[..., BatchStream]:
    """Makes samples as the set's were made: with its preprocessing, constants and regions."""
    content = inventory.manifest
    if transform is None and content and content.transform:
        message = f"--check needs the transform {content.transform}, which a set never runs itself"
        raise UsageError(message, "Give it again with --transform.")
    if transform is not None and content and content.recipe and content.images[0].placement:
        message = "--transform is given, but a recipe made this set"
        raise UsageError(message, "Leave it out: --check uses the set's own recipe.")
    preprocessing: Any = stream.recipe if transform is None else transform
    if preprocessing is None:
        hint = "Give --preset, --recipe or --transform."
        raise UsageError("--check needs the recipe, and this set was made elsewhere", hint)
    choice = content.choice if content else {}
    return partial(
        BatchStream.from_images,
        source,
        preprocessing,
        extra=content.constants if content else None,
        **{name: choice[name] for name in _REGION_OPTIONS if name in choice},
        input=inventory.name or None,
    )


def _checksum(batch: Any, place: int) -> str:
    """Of one sample, whatever the order of its inputs."""
    arrays = [batch[name] for name in sorted(batch)] if isinstance(batch, Mapping) else [batch]
    return " ".join(checksum(array[place].tobytes()) for array in arrays)
