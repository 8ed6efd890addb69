"""`build`: from a source to a set on disk."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibprep.building.assembly import Assembly, BuildResult, StoredSample
from calibprep.decoding import MAX_PIXELS
from calibprep.models.model import optional_model
from calibprep.problems import StrPath, boolean
from calibprep.recipes.canvas import Fitted, Steps
from calibprep.recipes.recipe import Recipe, steps_of
from calibprep.recipes.resampling import OPENCV_FILTERS
from calibprep.recipes.values import in_channel_order
from calibprep.sampling.frames import extremes
from calibprep.sampling.jobs import Picked
from calibprep.sampling.loading import Loader
from calibprep.sampling.options import Options, none_unless_given
from calibprep.sampling.picking import Picker
from calibprep.sampling.recorded import RecordedSet
from calibprep.sampling.regions import Item
from calibprep.sampling.resolving import RecipeRequest, batch_size_for, recipe_to_build
from calibprep.sampling.sample_spec import SampleSpec
from calibprep.sampling.transform import Transform, recipe_or_transform
from calibprep.sets import manifest
from calibprep.sets.publishing import check_apart, publishing
from calibprep.sources import as_list, open_sources
from calibprep.sources.source import Source
from calibprep.system.opencv import opencv
from calibprep.system.workers import Progress, Workers
from calibprep.version import __version__


@none_unless_given
def build(
    source: Any,
    output: StrPath,
    recipe: Recipe | RecipeRequest | Callable[[Any], Any] | None = None,
    *,
    format: str | None = None,
    target: str | None = None,
    force: bool = False,
    batch_size: int | None = None,
    count: int | str | None = None,
    seed: int = 0,
    select: str = "random",
    keep_duplicates: bool = False,
    keep_blank: bool = False,
    images: StrPath | None = None,
    split: str | None = None,
    categories: str | Sequence[str] = (),
    licenses: int | str | Sequence[int | str] = (),
    strict: bool = False,
    max_pixels: int = MAX_PIXELS,
    min_side: int = 1,
    boxes: str | None = None,
    box_margin: float = 1.0,
    min_box: int = 16,
    tiles: tuple[int, int] | None = None,
    tile_overlap: float = 0.2,
    exclude: StrPath | Sequence[StrPath] = (),
    shares: Sequence[float] = (),
    extra: Mapping[str, Any] | None = None,
    model: StrPath | None = None,
    input: str | None = None,
    like: StrPath | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **unknown: Any,
) -> BuildResult:
    """Write a calibration set, as in `build("photos", "calib", Recipe.preset("yolov8"))`.

    Args:
        source: A folder, data set, list, archive, video or URL, or a list of such.
        output: The folder to write. It appears whole or not at all.
        recipe: The model's preprocessing: a Recipe, or a transform. That is a function from an
            RGB PIL image to an array, or to a dict of arrays by input name.
        format: "ppm" (the default) or "png" for pixels; "npy" or "raw" for values. With a
            transform or `extra`, the default is "npy".
        target: The tool that will read the set, as `calibprep targets` lists them.
        force: Whether to replace a set that calibprep wrote.
        batch_size: The samples in a batch: 1, unless `model` or `like` has another size.
            A remainder is dropped, with a warning.
        count: Exactly so many samples, or "all". The default is up to 512.
        seed, select: Which images are taken: "random" ones, the "first", or "balanced" classes.
        keep_duplicates, keep_blank: Whether to keep equal files, and black or flat frames.
        images, split: Where a data set's images are, and which of its splits is used.
        categories, licenses: Only images of these classes, or with these COCO licence ids.
        strict: Whether a bad file is an error. Otherwise the next one takes its place.
        max_pixels, min_side: Images that are larger or smaller are skipped.
        boxes: "tight" or "aspect", for one sample from each annotated box.
        box_margin, min_box: The factor that a box is grown by, and the least side that it needs.
        tiles, tile_overlap: A width and a height, for one sample from each tile; their overlap.
        exclude: Name patterns to leave out, or sets whose images are left out.
        shares: Each source's part of the count, such as [70, 30].
        extra: Constants for the model's other inputs, by name and without a batch axis.
        model, input: An ONNX or TFLite file that the samples must suit, and its image input.
        like: A set whose recipe, options and photos are used. An option that is given wins.
        workers: How many threads to use. The default is one for each core.
        progress: A function that gets how many samples are done, and of how many.
    """
    arguments = dict(locals())
    loaded = optional_model(model)
    has_preprocessing = recipe is not None and not isinstance(recipe, RecipeRequest)
    recorded = None if like is None else RecordedSet(like, has_preprocessing)
    original = recorded.content if recorded else None
    if isinstance(recipe, RecipeRequest):
        filled = {*(extra or ()), *(original.constants if original else ())}
        earlier = original.recipe if original else None
        recipe, input = recipe_to_build(
            recipe, loaded, input, filled=filled, target=target, like=earlier
        )
    arguments["batch_size"] = batch_size_for(loaded, batch_size)
    options = Options.of(arguments, unknown, like=original)
    if original:
        recipe = recipe or original.recipe
        made = [each.name for each in original.inputs if each.name not in original.constants]
        input = input or (made[0] if len(made) == 1 else None)
        if target is None and format is None:
            target, format = original.target, original.format
    spec = SampleSpec(extra, loaded, input, original)
    recipe, transform = recipe_or_transform(recipe, spec)
    if target is None and format is None and (transform or spec.constants):
        format = "npy"
    assembly = Assembly(output, target, format, options.batch_size, recipe, spec)
    given = as_list(source)
    check_apart(output, (p for p in [*given, images] if isinstance(p, str | os.PathLike)))
    with (
        publishing(assembly.folder, boolean("force", force or False)) as staging,
        (opened := open_sources(given, options.narrowing)).resources,
    ):
        check_apart(output, opened.folders)
        return _fill(assembly, staging, opened, options, transform, recorded, progress)


def _fill(
    assembly: Assembly,
    staging: Path,
    source: Source,
    options: Options,
    transform: Transform | None,
    recorded: RecordedSet | None,
    progress: Progress | None,
) -> BuildResult:
    recipe = assembly.recipe
    libraries = _libraries(recipe)
    jobs = min(options.most, len(source.names)) if recipe and source.is_forkable else 0
    loader = Loader(source, recipe, options, Workers(options.workers, jobs))
    repeated = recorded if recorded and recorded.is_chosen_by(options) else None
    picker = Picker(loader, only=repeated.items_in(loader) if repeated else None)
    start = partial(assembly.start, staging, picker.wanted, assembly.spec.name)
    if transform:
        store = partial(_store_transformed, assembly, transform, start)
    else:
        assert assembly.stored_recipe
        start()
        store = partial(_store_fitted, assembly, steps_of(assembly.stored_recipe))
    entries = []

    def keep(picked: Picked[StoredSample]) -> None:
        entries.append(_entry(picked, is_fitted=transform is None))
        assembly.keep(picked.slot, picked.stored, entries[-1])

    picker.pick(store, keep, progress, together=assembly.per_file or 1)
    if recorded:
        recorded.check_alike(entries, options, picker.skipped)
    count = picker.finish()
    assembly.warnings += picker.warnings + (transform.warnings if transform else [])
    return assembly.finish(
        count,
        loader.workers,
        repeated.skipped_in(source) if repeated else picker.skipped,
        seed=options.seed,
        choice=options.choice,
        libraries=libraries,
        classes=_coverage(source, picker.used[:count]),
        sources=_count_by_source(source, picker.used[:count]),
        excluded=sorted(options.excluded_hashes),
        transform=transform.name if transform else None,
    )


def _store_fitted(
    assembly: Assembly, steps: Steps, slot: int, item: Item, fitted: Fitted
) -> StoredSample:
    canvas, spec, values = steps.canvas(fitted), assembly.spec, steps.values
    sample = {spec.name: steps.tensor_of_canvas(canvas, fitted.placement), **spec.constants}
    if not values.scale or steps.pad_value is not None:
        return assembly.put(slot, sample, fitted.shown)
    if values.channels == "gray":
        levels = np.array(extremes(in_channel_order(canvas, "gray")))
    else:
        levels = in_channel_order(np.array(extremes(canvas)), values.channels)
    return assembly.put(slot, sample, fitted.shown, values.of(levels))


def _store_transformed(
    assembly: Assembly,
    transform: Transform,
    start: Callable[[], None],
    slot: int,
    item: Item,
    fitted: Fitted,
) -> StoredSample:
    sample = transform(fitted.shown, str(item))
    if not assembly.is_started:  # its first result shows the form
        start()
    return assembly.put(slot, sample, fitted.shown)


def _entry(picked: Picked[StoredSample], is_fitted: bool) -> manifest.Image:
    at, (name, region, _) = picked.placement, picked.item
    placement = manifest.Box(at.x, at.y, at.width, at.height) if is_fitted else None
    box = manifest.Box(*region) if region else None
    return manifest.Image(name, *picked.size, "", placement, picked.source_hash, "", box)


def _coverage(source: Source, items: list[Item]) -> dict[str, int]:
    labels = ([item.label] if item.label else source.labels(item.name) for item in items)
    shown = Counter(label for of_item in labels for label in of_item)
    return {label: shown[label] for label in sorted({*source.classes, *shown})}


def _count_by_source(source: Source, items: list[Item]) -> dict[str, int]:
    counts = Counter(source.part_of(item.name) for item in items)
    return {label: counts[at] for at, label in enumerate(source.parts)} if source.parts[1:] else {}


def _libraries(recipe: Recipe | None) -> dict[str, str]:
    """Their versions. The one that resizes is imported here, and so not in each forked worker."""
    import PIL
    import simplejpeg

    versions = {"calibprep": __version__, "numpy": np.__version__, "pillow": PIL.__version__}
    versions["simplejpeg"] = simplejpeg.__version__
    if recipe and recipe.filter in OPENCV_FILTERS:
        versions[recipe.filter] = f"opencv {opencv().__version__}" if opencv() else "numpy"
    else:
        import PIL.ImageFile
    return versions
