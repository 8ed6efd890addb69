"""`convert`: from finished samples to a set, with no photo and no second resize."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibprep.building.assembly import Assembly, BuildResult
from calibprep.building.given_samples import Given, from_files, from_iterable
from calibprep.models.model import optional_model
from calibprep.problems import (
    DataError,
    Problem,
    StrPath,
    UsageError,
    boolean,
    warning,
    whole_number,
)
from calibprep.problems.wording import counted
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.sampling.options import MAX_COUNT
from calibprep.sampling.picking import remainder_warning
from calibprep.sampling.resolving import (
    RecipeRequest,
    batch_size_for,
    check_layout,
    expected_fields,
)
from calibprep.sampling.shaping import Shaping
from calibprep.sets import manifest
from calibprep.sets.publishing import publishing
from calibprep.sets.reading import Recasting
from calibprep.system.arrays import Input
from calibprep.system.workers import Progress, Workers, check_progress, usable_cores
from calibprep.targets.rules import choose_target
from calibprep.validation import audit
from calibprep.validation.measuring import Measure, measure
from calibprep.version import __version__

# Warnings about a set's target, its batches or its final samples. The new set gets its own.
_FOUND_AGAIN = (
    "implausible-values target-values target-canvas few-images remainder "
    "duplicate near-duplicates wrong-dtype"
).split()


def convert(
    data: StrPath | Iterable[Any],
    output: StrPath,
    recipe: Recipe | RecipeRequest | None = None,
    *,
    format: str | None = None,
    target: str | None = None,
    batch_size: int | None = None,
    extra: Mapping[str, Any] | None = None,
    model: StrPath | None = None,
    input: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> BuildResult:
    """Write finished samples as a set, as in `convert("calib", "calib_hailo", target="hailo")`.

    Args:
        data: A set, tensors made elsewhere, or any iterable of samples. A sample is an array, or
            a dict of arrays by input name, of any rank and numeric dtype and with no batch axis.
        output: The folder to write. It appears whole or not at all.
        recipe: The values to give to pixels, or those that tensors from elsewhere have already.
        format, target: The format ("npy" by default), or the tool that will read the set.
        batch_size: The samples in a batch. The default is the set's own, or 1.
        extra: Constants for the model's other inputs, by name and without a batch axis.
        model, input: An ONNX or TFLite file that the samples must suit, and its image input.
        force: Whether to replace a set that calibprep wrote.
        progress: A function that gets how many samples are done, and of how many (0 if unknown).
    """
    check_progress(progress)
    check_layout(recipe, target)
    loaded = optional_model(model)
    batch_size = batch_size_for(loaded, batch_size)
    format = format or (None if target else "npy")
    takes_batches = choose_target(target, format).per_file != "image"
    if isinstance(data, str | os.PathLike):
        image = loaded.likely_image(input) if loaded else None
        shaping = Shaping(extra, loaded, image.name if image else input)
        found = from_files(data, output, expected_fields(recipe, loaded, input), shaping)
    else:  # the model says nothing of the arrays that a recipe has yet to change
        shaping = Shaping(extra, loaded, input)
        found = from_iterable(data, expected_fields(recipe, None), shaping)
    content = found.content
    if batch_size is None:
        batch_size = content.batch_size if content and takes_batches else 1
    batch_size = whole_number("the batch size", batch_size, 1, MAX_COUNT)
    assembly = Assembly(output, target, format, batch_size, found.recipe, shaping)
    assembly.warnings += [*found.warnings, *_inherited_warnings(content)]
    recast = _recasting(found.recipe_so_far, assembly.stored_recipe)
    # Values that only the user vouches for are checked before their recipe goes on record.
    so_far, is_ours = found.recipe_so_far, bool(content and content.recipe)
    claimed = so_far if so_far and so_far.scale and not is_ours else None
    audited = _audited_input(found, shaping) if claimed or not content else None
    with publishing(assembly.folder, boolean("force", force)) as staging:
        assembly.start(staging, found.total, shaping.name)
        count, measures = 0, []
        for sample, entry in found.samples:
            if count == MAX_COUNT:
                message = f"there are more samples than the limit of {MAX_COUNT:,}"
                raise DataError("too-many", "", message, "Give fewer.")
            if audited and audited.layout:
                measures.append(measure((entry.source, None), sample[audited.name], audited.layout))
            try:
                if recast:
                    sample[shaping.name] = recast(sample[shaping.name], entry)
            except DataError as cause:
                raise DataError.of(cause.problem, entry.source) from cause
            assembly.keep(count, assembly.put(count, sample), entry)
            count += 1
            if progress:
                progress(count, found.total)
        if audited and audited.layout:
            assembly.warnings += _check_values(measures, audited.layout, claimed)
        if count < batch_size:
            message = f"found {counted(count, 'sample')}, too few for a batch of {batch_size:,}"
            raise DataError("too-few", "", message, "Lower --batch-size.")
        if count % batch_size:
            assembly.warnings.append(remainder_warning(count, batch_size))
        skipped = [warning(n.code, n.source, n.message) for n in content.skipped] if content else []
        whole = count - count % batch_size
        return assembly.finish(whole, Workers(usable_cores()), skipped, **_origin(content, whole))


def _inherited_warnings(content: manifest.Manifest | None) -> list[Problem]:
    notes = content.warnings if content else []
    return [warning(n.code, n.source, n.message) for n in notes if n.code not in _FOUND_AGAIN]


def _audited_input(found: Given, shaping: Shaping) -> Input | None:
    """The recipe's input as it is given, or else the largest that may hold colour photos."""
    if found.recipe_so_far:
        return manifest.input_of(found.recipe_so_far, shaping.name)
    images = [
        form
        for form in shaping.inputs
        if form.layout and form.in_layout("nchw").shape[0] == 3
        if form.dtype.startswith(("float", "uint8"))
    ]
    return max(images, key=lambda form: form.nbytes, default=None)


def _check_values(measures: list[Measure], layout: str, claimed: Recipe | None) -> list[Problem]:
    """Samples that contradict their recipe are refused. Without one they are stored as they are."""
    problems = audit.judge(measures, values_of(claimed) if claimed else None, None)
    problems += audit.judge_structure(measures, layout, problems)
    fault = next((problem for problem in problems if problem.severity == "error"), None)
    if claimed and fault:
        if fault.code in ("out-of-range", "narrow-range"):
            fault = replace(fault, hint="Give the recipe that made the samples, or none.")
        raise DataError.of(fault, fault.file)
    telling = ("range-outlier", "narrow-range", "wrong-layout")
    return [replace(each, severity="warning") for each in problems if each.code in telling]


def _recasting(so_far: Recipe | None, wanted: Recipe | None) -> Recasting | None:
    if so_far is None or wanted is None:
        return None
    if so_far.channels == "gray" and wanted.channels != "gray":
        message = (
            "the data is grey, so the colour pixels that the new set stores cannot be recovered"
        )
        raise UsageError(message, "Build the set from the photos, or write --format png.")
    return Recasting(so_far, wanted)


def _origin(content: manifest.Manifest | None, count: int) -> dict[str, Any]:
    if content is None:
        libraries = {"calibprep": __version__, "numpy": np.__version__}
        return {"seed": 0, "choice": {}, "libraries": libraries, "classes": {}}
    kept = ("seed", "choice", "libraries", "classes", "sources", "excluded", "transform")
    origin = {key: getattr(content, key) for key in kept}
    if count < len(content.images):  # a manifest does not say what the dropped ones counted for
        origin |= {"classes": {}, "sources": {}}
    return origin
