"""`validate` for a TensorRT calibration cache."""

import math
import os
import re
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibprep.evaluation.data import UnusableSet, open_batches
from calibprep.models.graph import Graph, refuse_plugins
from calibprep.models.model import Model, optional_model
from calibprep.problems import DataError, Problem, StrPath, UsageError, checked_path, error, warning
from calibprep.problems.wording import counted, some
from calibprep.quantization.observing import Observed, observe
from calibprep.quantization.placing import useful_range
from calibprep.quantization.ranges import BINS, LEVELS, Histogram, Range
from calibprep.recipes.fields import PartialRecipe, values_in
from calibprep.recipes.values import in_channel_order
from calibprep.runtimes import onnx_runtime
from calibprep.sampling.resolving import RecipeRequest, asked_recipe, expected_fields
from calibprep.stream.samples import Batches
from calibprep.system.files import checksum, read_bytes
from calibprep.system.workers import Progress
from calibprep.targets.tensorrt import major_version, version_number
from calibprep.tensorrt.cache import (
    ALGORITHM,
    MOST_BYTES,
    REMAKE,
    Cache,
    CacheRecord,
    model_checksum,
    parse_cache,
    read_record,
)
from calibprep.tensorrt.calibrating import cache_ranges, mixed_output_problems
from calibprep.validation import Validation

# The tensors that TensorRT adds when it makes several layers of one node.
_INTERNAL = re.compile(r"\(Unnamed |ONNXTRT_|_output$")
_FIRST_STRICT_MAJOR = 10  # which has refused a cache for its version alone
_RECOMPUTED_SAMPLES = 32
# Median factors between a cache's ranges and ours. The right model and recipe give about 1.2.
_WRONG_FACTOR, _DOUBTFUL_FACTOR = 2.0, 1.35
# Of a tensor's sum of squares, in which its rare large values count, as a detector's scores do.
_MOST_CLIPPED = 0.1


def validate_cache(
    path: StrPath,
    *,
    model: StrPath | None = None,
    tensorrt: str | int | None = None,
    against: StrPath | None = None,
    recipe: Any = None,
    progress: Progress | None = None,
) -> Validation:
    """Find the faults of a TensorRT calibration cache. Each argument lets it find more.

    Args:
        path: The cache, ours or made elsewhere.
        model: The ONNX file that the cache is for. The tensors' names are compared.
        tensorrt: The version that will read the cache, such as "8.5.2".
        against: A set or photos, from which the ranges are computed again. It needs `model`.
        recipe: The model's preprocessing, with which the input's range is compared.
        progress: Called with the samples done and the samples in all.
    """
    file = os.fspath(checked_path("the cache", path))
    if os.path.isdir(file):
        hint = "For a set, leave out --tensorrt and --against."
        raise UsageError("is a folder, expected a TensorRT cache", hint, file)
    version = None if tensorrt is None else version_number(tensorrt)
    if against is not None and model is None:
        raise UsageError("--against needs the model, to compute its ranges", "Give --model too.")
    loaded = optional_model(model)
    graph = loaded.structure if loaded else None
    try:
        content = read_bytes(file, MOST_BYTES)
        cache = parse_cache(content, file)
    except DataError as cause:
        return Validation([cause.problem])
    record, problems = _own_record(content, file)
    problems += [*cache.problems, *_header_problems(cache, version, file)]
    problems += _scale_problems(cache, file)
    fields = expected_fields(asked_recipe(recipe, {}), None)
    if loaded and loaded.structure.is_quantized:
        message = "already has Q/DQ nodes, so TensorRT takes its scales from them, not from a cache"
        hint = "Build it without the cache, or give the float model."
        problems.append(error("model-quantized", str(loaded), message, hint))
    elif loaded and cache.entries:
        problems += _model_problems(cache, loaded, record, file)
        if against is not None:
            refuse_plugins(loaded.float_graph(), loaded)
            try:
                batches = open_batches(
                    loaded, against, recipe=RecipeRequest(fields), progress=progress
                )
            except UnusableSet as cause:
                return replace(cause.validation, problems=cause.validation.problems + problems)
            problems += [*batches.problems, *_data_problems(cache, loaded, batches, record, file)]
            if fields.get("scale") is None and batches.recipe:
                fields = expected_fields(batches.recipe, None)
    problems += _recipe_problems(_input_range(cache, graph, record), fields, file)
    return Validation(sorted(problems, key=lambda problem: problem.severity != "error"))


def _range_factors(ours: Mapping[str, float], theirs: Mapping[str, float]) -> list[float]:
    """Gives the larger scale over the smaller, for each tensor that both caches have."""
    pairs = [(scale, theirs[name]) for name, scale in ours.items() if name in theirs]
    return [max(pair) / min(pair) for pair in pairs if all(0 < s < math.inf for s in pair)]


def _own_record(content: bytes, file: str) -> tuple[CacheRecord | None, list[Problem]]:
    try:
        record = read_record(file)
    except DataError as cause:
        found = cause.problem
        return None, [warning("cache-record", found.file, found.message, found.hint)]
    if record and record.cache_checksum != checksum(content):
        message = "has changed since `calibprep calibrate` wrote it, so its record is not used"
        return None, [warning("cache-record", file, message, f"If that was not meant: {REMAKE}")]
    return record, []


def _header_problems(cache: Cache, target: int | None, file: str) -> Iterator[Problem]:
    version, algorithm = cache.version_and_algorithm
    if algorithm != ALGORITHM:
        made_by = algorithm or "a TensorRT older than 5.1"
        message = (
            f"was made by {made_by}, but trtexec, DeepStream and DLA take only {ALGORITHM} and "
            "drop any other cache"
        )
        wanted = f"TRT-{target or version or 'VERSION'}-{ALGORITHM}"
        hint = f"Unless your own calibrator reads it, change its first line to {wanted}."
        yield warning("cache-algorithm", file, message, hint)
    if target is None or version == str(target):
        return
    major = major_version(int(version.replace("X", "0"))) if version else None
    is_other_major = major != major_version(target)
    is_strict = major_version(target) >= _FIRST_STRICT_MAJOR
    if is_other_major or is_strict:
        message = f"is for TensorRT {version or 'before 5.1'}, expected {target}"
        hint = f"Make it again, or change its first line to TRT-{target}-{ALGORITHM}."
        finding = error if is_other_major and is_strict else warning
        yield finding("cache-version", file, message, hint)


def _scale_problems(cache: Cache, file: str) -> Iterator[Problem]:
    for entry in cache.entries:
        if not 0 <= entry.scale < math.inf:
            message = f"{entry.name!r} has the scale {entry.scale:g}, expected a positive number"
            hint = f"Validate the data that it was made from. {REMAKE}"
            yield error("cache-scale", file, message, hint)


def _model_problems(
    cache: Cache, model: Model, record: CacheRecord | None, file: str
) -> Iterator[Problem]:
    scales, graph = cache.scales, model.structure
    if record and record.model_checksum != model_checksum(model):
        message = f"was made for the model {record.model}, and {model} has other contents"
        yield error("stale-cache", file, message, REMAKE)
    needed = [name for layer in graph.layers for name in [*graph.operands(layer), layer.output[0]]]
    accounted_for = {*scales, *(record.left_out if record else ())}
    missing = [name for name in dict.fromkeys(needed) if name not in accounted_for]
    hint = f"Exporting or simplifying a model again changes its names. {REMAKE}"
    # Unrelated models often share the names of their inputs and outputs.
    results = set(needed) - graph.inputs.keys()
    if missing and scales.keys().isdisjoint(results.difference(graph.outputs) or results):
        message = f"has no scale for the layers of {model}, so they would stay in float"
        yield error("cache-other-model", file, message, hint)
        return
    if missing:
        message = (
            f"has no scale for {counted(len(missing), 'tensor')}, so the layers around them may "
            f"stay in float: {some(missing)}"
        )
        yield warning("cache-missing-names", file, message, hint)
    known = {*graph.inputs, *graph.producers, *graph.weights}
    if foreign := [name for name in scales if name not in known and not _INTERNAL.search(name)]:
        message = f"names {counted(len(foreign), 'tensor')} that the model lacks: {some(foreign)}"
        yield warning("cache-foreign-names", file, message, hint)
    # What is made of shapes alone is a constant to TensorRT, and constants do have scales of zero.
    from_data = graph.downstream(graph.inputs, lambda node: node.op_type not in ("Shape", "Size"))
    if zeros := [name for name, scale in scales.items() if scale == 0 and name in from_data]:
        message = f"has a scale of zero for {some(zeros)}, on which TensorRT's build fails"
        yield error("cache-scale", file, message, f"Its data was probably all zeros. {REMAKE}")
    yield from mixed_output_problems(graph, scales, file)


def _data_problems(
    cache: Cache, model: Model, batches: Batches, record: CacheRecord | None, file: str
) -> Iterator[Problem]:
    # From photos, `calibrate` holds some out, so only a set can be told by its fingerprint.
    if record and batches.inventory and record.set_fingerprint != batches.fingerprint:
        message = f"was made from {record.set}, and {batches.name} now gives other samples"
        yield warning("stale-cache", file, message, REMAKE)
    graph = model.graph
    with onnx_runtime.running(model):
        observed = observe(graph, batches.at_most(_RECOMPUTED_SAMPLES))
    is_minmax = cache.version_and_algorithm[1] == "MinMaxCalibration"
    method = "minmax" if is_minmax else "entropy"
    ranges = cache_ranges(graph, observed, record.method if record else method)
    ours = {name: span.magnitude / LEVELS for name, span in ranges.items()}
    median = statistics.median(_range_factors(ours, cache.scales) or [1])
    message = (
        f"its ranges differ from those of {batches.name} by a factor of {median:.2f} at the "
        "median, expected about 1.2"
    )
    if median > _WRONG_FACTOR:
        hint = f"It was made from noise, or at another value scale. {REMAKE}"
        yield error("cache-ranges", file, message, hint)
        return
    if median > _DOUBTFUL_FACTOR:
        hint = "It may have been made with other weights, pictures or another method."
        yield warning("cache-ranges", file, message, hint)
    yield from _clipping_problems(cache, graph, observed, file)


def _clipping_problems(
    cache: Cache, graph: Graph, observed: Observed, file: str
) -> Iterator[Problem]:
    """Warns of each tensor that the cache clips badly, the worst first."""
    found = []
    for name, scale in cache.scales.items():
        if name in observed.histograms and scale > 0:
            histogram, limit = observed.histograms[name], LEVELS * scale
            span = histogram.span.within(useful_range(graph, name))
            found.append((_clipped_share(histogram, span, limit), name, limit, span.magnitude))
    for share, name, limit, reach in sorted(found, reverse=True):
        if share > _MOST_CLIPPED:
            message = (
                f"cuts {name!r} off at {limit:.3g}, but its values reach {reach:.3g}, so "
                f"{share:.0%} of its signal is lost"
            )
            hint = f"{REMAKE} Or delete that line, so that the tensor stays in float."
            yield warning("cache-clips", file, message, hint)


def _clipped_share(histogram: Histogram, span: Range, limit: float) -> float:
    """The squared error of clipping at `limit`, over the sum of squares. Only `span` counts."""
    centres = (np.arange(-BINS, BINS) + 0.5) * histogram.bin_width
    magnitudes = np.abs(centres.clip(*span))
    signal = float(histogram.counts @ magnitudes**2)
    lost = float(histogram.counts @ (magnitudes - limit).clip(min=0) ** 2)
    return lost / signal if signal else 0.0


def _input_range(
    cache: Cache, graph: Graph | None, record: CacheRecord | None
) -> tuple[str, float] | None:
    """The image's input and its range. TensorRT lists the input first, from 5.1 on."""
    ranges = {name: LEVELS * scale for name, scale in cache.scales.items()}
    names = list(ranges)[:1] if cache.version_and_algorithm[0] else []
    if record:
        ranges |= record.input_ranges
        names = list(record.input_ranges)[:1]
    if graph:
        names = graph.image_inputs
    return next(((name, ranges[name]) for name in names if name in ranges), None)


def _recipe_problems(
    found: tuple[str, float] | None, fields: PartialRecipe, file: str
) -> Iterator[Problem]:
    if fields.get("scale") is None:
        return
    if found is None:
        message = "has no scale that is known to be the input's, so the recipe is not checked"
        yield warning("cache-input-unknown", file, message, "With --model, it is found by name.")
        return
    values = values_in(fields)[0]
    (name, limit), reach = found, max(map(abs, values.limits))
    message = f"input {name!r} has a range of {limit:.4g}"
    fill = in_channel_order(np.array([fields.get("fill", (0, 0, 0))], np.uint8), values.channels)
    pad_value = fields.get("pad_value")
    paddings = np.abs(values.of(fill) if pad_value is None else pad_value)
    is_at_padding = fields.get("fit") == "letterbox" and np.isclose(paddings, limit, 0.01).any()
    if is_at_padding and limit < 0.9 * reach:
        message += f", which is the padding's value, so values up to {reach:.4g} are clipped"
        hint = f"Entropy calibration does that to letterboxed pictures. {REMAKE}"
        yield warning("cache-clips-at-padding", file, message, hint)
    elif not reach / 4 <= limit <= reach * 1.5:
        # Entropy clips to a sixteenth at most, and dark pictures leave room for a little more.
        is_possible = reach / 50 <= limit <= reach
        message += f", but the recipe's values reach {reach:.4g}"
        hint = f"It was made at another value scale. {REMAKE}"
        yield (warning if is_possible else error)("cache-input-range", file, message, hint)
