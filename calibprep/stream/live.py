"""Samples straight from a source.

Only decoding shows whether a file is usable, so the source is gone through when the stream opens.
The fitted pixels are kept, at a quarter of the size of their tensors.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from calibprep.problems import DataError, checked_path, warning
from calibprep.problems.wording import counted, some
from calibprep.recipes.canvas import Fitted
from calibprep.recipes.doubts import doubts
from calibprep.recipes.recipe import Recipe, spelt_out, steps_of, values_of
from calibprep.sampling.jobs import Picked
from calibprep.sampling.loading import Loader
from calibprep.sampling.options import Options
from calibprep.sampling.picking import Picker
from calibprep.sampling.regions import Item
from calibprep.sampling.sample_spec import SampleSpec
from calibprep.sampling.transform import Transform
from calibprep.sets.writing import sample_checksum
from calibprep.sources.source import Source
from calibprep.stream.samples import Origin, Samples
from calibprep.system.arrays import Array, Sample
from calibprep.system.files import checksum, file_checksum
from calibprep.system.shelf import Shelf
from calibprep.system.workers import Progress, Workers

_MOST_SERVING = 4  # threads. So little is left to do that more only wait for each other.
# What fetches each array, and whatever else than the photo decides the sample.
_Kept = tuple[dict[str, Callable[[], Array]], str]


def anchored(source: Any) -> Any:
    """A path as an absolute one. URLs and other kinds of source stay as they are."""
    is_path = isinstance(source, str | os.PathLike) and source and "://" not in str(source)
    return checked_path("the source", source).absolute() if is_path else source


def live_samples(
    source: Source,
    recipe: Recipe | None,
    transform: Transform | None,
    spec: SampleSpec,
    options: Options,
    progress: Progress | None,
    shelf: Shelf,
) -> Samples:
    """The source may be closed afterwards."""
    steps = steps_of(recipe) if recipe else None

    def store(slot: int, item: Item, fitted: Fitted) -> _Kept:
        if transform is None:
            return {spec.name: shelf.put(fitted.shown)}, str(item.region or "")
        sample = transform(fitted.shown, str(item))
        mark = sample_checksum([checksum(sample[each.name]) for each in spec.inputs])
        return {name: shelf.put(array) for name, array in sample.items()}, mark

    picked: list[Picked[_Kept]] = []
    picker = Picker(Loader(source, recipe, options, Workers(options.workers)))
    picker.pick(store, picked.append, progress)
    del picked[picker.finish() :]
    spec.check_batch_size(options.batch_size)
    paths = [source.path_of(each.item.name) for each in picked]
    stamps = [_stamp(path) for path in paths]

    def fill(index: int, out: Sample) -> None:
        each, path = picked[index], paths[index]
        is_touched = _stamp(path) not in (None, stamps[index])
        if path and is_touched and file_checksum(path) != each.source_hash:
            message = "has changed since the stream was opened"
            raise DataError("checksum-mismatch", each.item.name, message, "Open the stream again.")
        for name, array in spec.constants.items():
            out[name][...] = array
        for name, fetch in each.stored[0].items():
            if steps:
                steps.tensor(Fitted(fetch(), each.placement), out[name])
            else:
                out[name][...] = fetch()

    def origin(index: int) -> Origin:
        each = picked[index]
        name, region, placement = (
            each.item.name,
            each.item.region,
            each.placement if recipe else None,
        )
        return Origin(index, name, region, placement, each.size, each.source_hash)

    warnings = doubts(values_of(recipe)) if recipe else []
    warnings += spec.warnings + picker.warnings + (transform.warnings if transform else [])
    if skipped := picker.skipped:
        named = some([f"{problem.file} ({problem.code})" for problem in skipped])
        message = f"skipped {counted(len(skipped), 'file')}: {named}"
        warnings.append(warning("skipped", "", message, f"The first: {skipped[0]}"))
    return Samples(
        fill,
        origin,
        checksums=[each.source_hash + each.stored[1] for each in picked],
        conversion=spelt_out(recipe) + "".join(map(checksum, spec.constants.values())),
        inputs=spec.inputs,
        main_input=spec.name,
        recipe=recipe,
        batch_size=options.batch_size,
        skipped=skipped,
        warnings=warnings,
        files=[Path(path) for path in paths if path],
        workers=min(options.workers, _MOST_SERVING),
    )


def _stamp(path: str | None) -> tuple[int, int] | None:
    with suppress(OSError):
        if path:
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None
