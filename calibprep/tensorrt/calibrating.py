"""`calibrate`: from a float ONNX model and samples to a TensorRT calibration cache."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from calibprep.evaluation.interpretation import Judging
from calibprep.models.graph import Graph
from calibprep.models.heads import COARSEST_FOR_SCORES, JOINING_TYPES, holding_scores
from calibprep.models.model import load_model
from calibprep.problems import Problem, StrPath, UsageError, checked_path, warning
from calibprep.quantization import pipeline
from calibprep.quantization.observing import Observed
from calibprep.quantization.pipeline import Quantization, QuantizeOptions
from calibprep.quantization.preparing import prepared
from calibprep.quantization.qdq import with_qdq
from calibprep.quantization.quantizer import ranges_for
from calibprep.quantization.ranges import LEVELS, Range
from calibprep.quantization.schemes import CACHE
from calibprep.system.files import checksum, write_whole
from calibprep.system.shell import shell_word
from calibprep.system.workers import Progress
from calibprep.targets import tensorrt as trtexec
from calibprep.targets.tensorrt import config_lines
from calibprep.tensorrt.cache import CacheRecord, model_checksum, new_cache, write_record


@dataclass(frozen=True)
class Calibrated(Quantization):
    """The result of `calibrate`: all that `Quantization` lists, from a simulation, and these.

    scales: the cache's scale for each tensor. A tensor's range is 127 times its scale.
    trtexec: the command that builds the engine.
    nvinfer: the lines for DeepStream's config.
    """

    scales: dict[str, float]
    trtexec: str
    nvinfer: list[str]


def calibrate(
    model: StrPath,
    data: Any,
    output: StrPath,
    *,
    tensorrt: str | int | None = None,
    method: str = "squared-error",
    float_layers: int | str = "auto",
    exclude: str | Iterable[str] = (),
    check: Any = None,
    labels: Any = None,
    recipe: Any = None,
    transform: Any = None,
    task: str | None = None,
    decode: Any = None,
    classes: Any = None,
    metric: Any = None,
    max_loss: float | None = None,
    strict: bool = False,
    progress: Progress | None = None,
    **choice: Any,
) -> Calibrated:
    """Write a calibration cache for `trtexec --calib` or DeepStream, with no TensorRT and no GPU.

    Args:
        model: The very ONNX file that will go to the device. It is not changed.
        data: A calibration set, or any source of photos, as for `quantize`.
        output: The cache to write. Its record is written beside it, as NAME.calibprep.json.
        tensorrt: The version that will read the cache, such as "8.5.2" or 8502. It is required.
        method: How ranges are found: "squared-error", "minmax", "percentile" or "entropy".
        float_layers: How many fragile layers stay in float, or "auto" to measure that.
        exclude: Names of further nodes that stay in float, or patterns such as "/head/*".
        check, labels, recipe, transform, choice: The data, as for `quantize`.
        task, decode, classes, metric, max_loss, strict: The judging, as for `compare`.
        progress: Called with the samples done and the samples in all, for each long step.

    Returns:
        The scales, the next step, and figures from a simulation of the cache in ONNX Runtime.
        The cache is written whatever the verdict, so look at that.

    Example:
        >>> result = cp.calibrate("model.onnx", "calib/", "model.cache", tensorrt="8.5.2")
        >>> result.trtexec
        'trtexec --onnx=model.onnx --int8 --fp16 --calib=model.cache --saveEngine=model.engine'
    """
    model, output = load_model(model), checked_path("the output", output)
    version = trtexec.version_number(tensorrt)
    judging = Judging(
        task=task, decode=decode, classes=classes, metric=metric, max_loss=max_loss, strict=strict
    )
    choice.update(check=check, labels=labels, recipe=recipe, transform=transform, progress=progress)
    options = QuantizeOptions(method, float_layers, exclude, judging, choice)
    trial, _, figures, batches = pipeline.run(model, data, output, CACHE, options)
    quantizer = trial.quantizer
    entries = quantizer.cache_entries(trial.layers)
    cache = new_cache(version, ((name, span.magnitude / LEVELS) for name, span in entries.items()))
    if unwritable := [name for name in cache.scales if "\n" in name or "\r" in name]:
        message = f"has a line break in the name of tensor {unwritable[0]!r}"
        raise UsageError(message, "A cache cannot hold that name, so rename the tensor.", model)
    content, graph = cache.to_bytes(), model.graph
    ranges, shapes = quantizer.ranges, quantizer.observed.shapes
    record = CacheRecord(
        cache_checksum=checksum(content),
        model=model.path.name,
        model_checksum=model_checksum(model),
        set=batches.name,
        set_fingerprint=batches.fingerprint,
        method=method,
        input_ranges={n: ranges[n].magnitude for n in graph.image_inputs if n in ranges},
        left_out=[name for name in graph.varying if name not in cache.scales],
    )
    write_whole(output, content)
    write_record(output, record)
    problems = mixed_output_problems(graph, cache.scales, str(output)) + figures.problems
    image = batches.image_input or next(iter(graph.image_inputs), "")
    dynamic_shapes = trtexec.dynamic_shapes(graph, shapes)
    return Calibrated(
        **vars(replace(figures, problems=problems)),
        scales=cache.scales,
        trtexec=trtexec.command_for_cache(model, output, dynamic_shapes, version),
        nvinfer=config_lines(model, output, shapes.get(image), batches.recipe),
    )


def cache_ranges(graph: Graph, observed: Observed, method: str) -> dict[str, Range]:
    return ranges_for(graph, observed, method, CACHE)


def simulation(model: StrPath, scales: Mapping[str, float]) -> Any:
    """The ONNX model by which `calibrate` judges a cache with these scales."""
    graph, names_in_file = prepared(load_model(model).float_graph(), model, CACHE.least_opset, None)
    limits = {
        n: LEVELS * scales[in_file] for n, in_file in names_in_file.items() if in_file in scales
    }
    ranges = {name: Range(-limit, limit) for name, limit in limits.items()}
    return with_qdq(graph, CACHE, CACHE.plan(graph, ranges, ()), ranges, {})


# Finds the tensors that put large and small numbers under one scale, as boxes and scores do.


def mixed_tensors(graph: Graph, scales: Mapping[str, float]) -> list[str]:
    """The tensors after the last layers that may hold scores, and whose step rounds them away."""
    suspects = holding_scores(graph) & graph.after_the_layers()
    return [
        name
        for name in graph.varying
        if name in suspects and scales.get(name, 0) > COARSEST_FOR_SCORES
    ]


def mixed_output_problems(graph: Graph, scales: Mapping[str, float], file: str) -> list[Problem]:
    mixed = mixed_tensors(graph, scales)
    # A part that is cut from such a tensor may be the boxes alone, so it raises no warning itself.
    joins = [name for name in mixed if graph.producers[name].op_type in JOINING_TYPES]
    sure = [name for name in mixed if name in graph.outputs] + joins
    if not sure:
        return []
    message = (
        f"{sure[0]!r} holds scores from 0 to 1 beside far larger numbers, such as boxes. Its one "
        f"step of {scales[sure[0]]:.3g} rounds the scores away wherever it is computed in INT8, "
        "as on DLA"
    )
    nodes = dict.fromkeys(graph.producers[name].name for name in mixed)
    flags = " ".join(f"--exclude {shell_word(node)}" for node in nodes)
    hint = f"Export them as separate outputs, or keep them in float with `calibrate {flags}`."
    return [warning("mixed-output", file, message, hint)]
