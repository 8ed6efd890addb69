"""`build`: from a source to a set on disk."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibprep.building.assembly import Assembly, BuildResult, StoredSample
from calibprep.problems import StrPath, boolean
from calibprep.recipes.canvas import OPENCV_FILTERS, Fitted, Steps
from calibprep.recipes.recipe import Recipe, steps_of
from calibprep.recipes.values import in_channel_order
from calibprep.sampling.frames import extremes
from calibprep.sampling.loading import Loader
from calibprep.sampling.options import Options
from calibprep.sampling.picking import Picker
from calibprep.sampling.preprocessing import Preprocessing, Transform
from calibprep.sampling.recorded import RecordedSet
from calibprep.sampling.regions import Origin
from calibprep.sets.writing import publishing
from calibprep.sources import as_list, open_sources
from calibprep.sources.source import Source
from calibprep.system.files import check_output
from calibprep.system.libraries import opencv
from calibprep.system.workers import Workers
from calibprep.targets.handover import head_warnings
from calibprep.targets.table import target_named
from calibprep.version import __version__


def build(
    source: Any,
    output: StrPath,
    recipe: Any = None,
    *,
    format: str | None = None,
    target: str | None = None,
    force: bool = False,
    like: StrPath | None = None,
    **options: Any,
) -> BuildResult:
    """Write a calibration set, as in `build("photos", "calib", preset="yolov8")`.

    Args:
        source: A folder, data set, list, archive, video or URL, or a list of such.
        output: The folder to write. It appears whole or not at all.
        recipe: The model's preprocessing: a Recipe, a recipe's file, or a transform.
        format: "ppm" (the default) or "png" for pixels; "npy" or "raw" for values. With a
            transform or `extra`, the default is "npy".
        target: The tool that will read the set, as `calibprep targets` lists them.
        force: Whether to replace a set that calibprep wrote.
        like: A set whose recipe, options and photos are used. An option that is given wins.

    The options, which every function that reads photos takes:
        preset, size: A model family and a size, in place of a Recipe. Any other field of a
            recipe, such as `scale` or `fit`, is an option too.
        transform: A function from an RGB PIL image to an array, or to a dict of arrays by name.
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
        exclude: Name patterns to leave out, or sets or INT8 models whose photos are left out.
        shares: Each source's part of the count, such as [70, 30].
        extra: Constants for the model's other inputs, by name and without a batch axis.
        model, input: An ONNX or TFLite file that the samples must suit, and its image input.
        workers: How many threads to use. The default is one for each core.
        progress: A function that gets how many samples are done, and of how many.
    """
    recorded = None if like is None else RecordedSet(like)
    keywords = options | {"recipe": recipe}
    chosen = recorded.options(keywords) if recorded else Options.of(keywords)
    recipe, transform, spec, _ = Preprocessing.of(chosen, target)
    if target is None and format is None and recorded:
        target, format = recorded.content.target, recorded.content.format
    elif target is None and format is None and (transform or spec.constants):
        format = "npy"
    assembly = Assembly(output, target, format, chosen.per_batch, recipe, spec)
    cut = target_named(target).cut if target else None
    of_the_model = head_warnings(chosen.model, cut) if chosen.model and cut else []
    given = as_list(source)
    check_output(output, None, [*given, chosen.images])
    with (
        publishing(assembly.folder, boolean("force", force or False)) as staging,
        (opened := open_sources(given, chosen.narrowing)).resources,
    ):
        check_output(output, None, opened.folders)
        result = _fill(assembly, staging, opened, chosen, transform, recorded)
    return replace(result, warnings=result.warnings + of_the_model)


def _fill(
    assembly: Assembly,
    staging: Path,
    source: Source,
    options: Options,
    transform: Transform | None,
    recorded: RecordedSet | None,
) -> BuildResult:
    """Each worker writes its samples straight into their files, so none is kept in memory."""
    recipe = assembly.recipe
    libraries = _libraries(recipe)
    jobs = min(options.most, len(source.names)) if recipe and source.is_forkable else 0
    loader = Loader(source, recipe, options, Workers(options.workers, jobs))
    repeated = recorded if recorded and recorded.is_chosen_by(options) else None
    picker = Picker(loader, only=repeated.origins_in(loader) if repeated else None)
    start = partial(assembly.start, staging, picker.wanted, assembly.spec.name)
    if transform:
        store = partial(_store_transformed, assembly, transform, start)
    else:
        assert assembly.stored_recipe
        start()
        store = partial(_store_fitted, assembly, steps_of(assembly.stored_recipe))
    picker.pick(store, assembly.keep, together=assembly.per_file or 1)
    if recorded:
        recorded.check_alike(picker.used, options, picker.skipped)
    origins = picker.finish()
    assembly.warnings += picker.warnings + (transform.warnings if transform else [])
    blanks = [problem for problem in picker.skipped if problem.code == "blank"]
    return assembly.finish(
        len(origins),
        loader.workers,
        repeated.skipped_in(source) + blanks if repeated else picker.skipped,
        seed=options.seed,
        choice=options.choice,
        libraries=libraries,
        classes=_coverage(source, origins),
        sources=_count_by_source(source, origins),
        excluded=sorted(options.excluded_hashes),
        transform=transform.name if transform else None,
    )


def _store_fitted(assembly: Assembly, steps: Steps, origin: Origin, fitted: Fitted) -> StoredSample:
    canvas, spec, values = steps.canvas(fitted), assembly.spec, steps.values
    sample = {spec.name: steps.tensor_of_canvas(canvas, fitted.placement), **spec.constants}
    if not values.scale or steps.pad_value is not None:
        return assembly.put(origin.place, sample, fitted.shown)
    if values.channels == "gray":
        levels = np.array(extremes(in_channel_order(canvas, "gray")))
    else:
        levels = in_channel_order(np.array(extremes(canvas)), values.channels)
    return assembly.put(origin.place, sample, fitted.shown, values.of(levels))


def _store_transformed(
    assembly: Assembly,
    transform: Transform,
    start: Callable[[], None],
    origin: Origin,
    fitted: Fitted,
) -> StoredSample:
    sample = transform(fitted.shown, str(origin))
    if not assembly.is_started:  # its first result shows the form
        start()
    return assembly.put(origin.place, sample, fitted.shown)


def _coverage(source: Source, origins: list[Origin]) -> dict[str, int]:
    labels = ([o.box_class] if o.box_class else source.labels(o.source) for o in origins)
    shown = Counter(label for of_sample in labels for label in of_sample)
    return {label: shown[label] for label in sorted({*source.classes, *shown})}


def _count_by_source(source: Source, origins: list[Origin]) -> dict[str, int]:
    counts = Counter(source.part_of(origin.source) for origin in origins)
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
