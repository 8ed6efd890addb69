"""`calibrate`: from a float ONNX model and a set to a TensorRT calibration cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from calibprep.models.graph import Graph
from calibprep.models.model import load_model
from calibprep.problems import StrPath, UsageError, checked_path, one_of
from calibprep.quantization import placing
from calibprep.quantization.float_layers import checked_count, excluded_nodes
from calibprep.quantization.observing import Observed, observe
from calibprep.quantization.preparing import prepared
from calibprep.quantization.qdq import Scheme
from calibprep.quantization.ranges import LEVELS, Range, clipped_range
from calibprep.quantization.samples import open_samples
from calibprep.quantization.study import Figures, Study, check_output, verdict_problems
from calibprep.runtimes import onnx_runtime
from calibprep.system.files import checksum, write_whole
from calibprep.system.workers import Progress
from calibprep.targets import trtexec
from calibprep.tensorrt.cache import new_cache
from calibprep.tensorrt.cache_record import Record, model_checksum, write_record
from calibprep.tensorrt.mixed_outputs import mixed_output_problems

METHODS = ("entropy", "percentile", "minmax")


@dataclass(frozen=True)
class Calibrated(Figures):
    """The result of `calibrate`: all that `Figures` lists, from a simulation, and the following.

    scales: the cache's scale for each tensor. A tensor's range is 127 times its scale.
    trtexec: the command that builds the engine.
    nvinfer: the lines for DeepStream's config.
    """

    scales: dict[str, float]
    trtexec: str
    nvinfer: list[str]


def calibrate(
    model: StrPath,
    set: StrPath,
    output: StrPath,
    *,
    tensorrt: str | int | None = None,
    method: str = "entropy",
    float_layers: int | str = "auto",
    exclude: str | Iterable[str] = (),
    check: Any = None,
    recipe: Any = None,
    transform: Any = None,
    progress: Progress | None = None,
) -> Calibrated:
    """Write a calibration cache for `trtexec --calib` or DeepStream, with no TensorRT and no GPU.

    Args:
        model: The very ONNX file that will go to the device. It is not changed.
        set: The calibration set. It is validated first, and an error in it is a DataError.
        output: The cache to write. Its record is written beside it, as NAME.calibprep.json.
        tensorrt: The version that will read the cache, such as "8.5.2" or 8502. It is required.
        method: How ranges are found: "entropy", "percentile" or "minmax".
        float_layers: How many fragile layers stay in float, or "auto" to measure that.
        exclude: Names of further nodes that stay in float, or patterns such as "/head/*".
        check: A source of other images, on which the simulation is compared with float.
        recipe: The values for a set that holds plain pixels or was made elsewhere.
        transform: The transform that made the set, which `check` needs again.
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
    version, count = trtexec.version_number(tensorrt), checked_count(float_layers)
    one_of("--method", method, METHODS)
    graph = model.float_graph()
    excluded = excluded_nodes(graph, exclude)
    samples = open_samples(model, set, recipe, progress, check, transform)
    check_output(output, [*model.files, *samples.files], "model.cache")
    with onnx_runtime.running(model):
        simulated = prepared(graph, model)
        observed = observe(graph, samples.feeds)
        ranges = _without_flat_tails(graph, cache_ranges(graph, observed, method))

        def entries(in_float: list[str]) -> dict[str, float]:
            left_out = placing.entries_left_out(graph, in_float)
            return {n: span.magnitude / LEVELS for n, span in ranges.items() if n not in left_out}

        def place(in_float: list[str]) -> placing.Placement:
            return placing.for_cache(simulated, entries(in_float))

        study = Study(simulated, observed, ranges, Scheme(is_tensorrt=True), place)
        in_float = study.with_fragile_layers(excluded, count, samples)
        figures = study.figures(study.quantized(in_float), in_float, samples, method)
    cache = new_cache(version, entries(in_float).items())
    if unwritable := [name for name in cache.scales if "\n" in name or "\r" in name]:
        message = f"has a line break in the name of tensor {unwritable[0]!r}"
        raise UsageError(message, "A cache cannot hold that name, so rename the tensor.", model)
    content = cache.to_bytes()
    record = Record(
        cache_checksum=checksum(content),
        model=model.path.name,
        model_checksum=model_checksum(model),
        set=samples.name,
        set_fingerprint=samples.fingerprint,
        method=method,
        input_ranges={n: ranges[n].magnitude for n in graph.image_inputs if n in ranges},
        left_out=[name for name in graph.varying if name not in cache.scales],
    )
    write_whole(output, content)
    write_record(output, record)
    problems = figures.problems + mixed_output_problems(graph, cache.scales, str(output))
    problems += verdict_problems(figures, output)
    shapes = trtexec.dynamic_shapes(graph, observed.shapes)
    return Calibrated(
        **vars(replace(figures, problems=problems)),
        scales=cache.scales,
        trtexec=trtexec.command_for_cache(model, output, shapes),
        nvinfer=trtexec.nvinfer_lines(model, output),
    )


def cache_ranges(graph: Graph, observed: Observed, method: str) -> dict[str, Range]:
    """The rare large values of a model's results are its answers, so those are never clipped."""
    results = graph.results()
    return {
        name: clipped_range(histogram, "minmax" if name in results else method, is_symmetric=True)
        for name, histogram in observed.histograms.items()
    }


def _without_flat_tails(graph: Graph, ranges: dict[str, Range]) -> dict[str, Range]:
    """SiLU and its kin are flat far below zero, and steps that are spent there are lost."""
    narrowed = {}
    for name, span in ranges.items():
        is_fused = any(reader.op_type == "Relu" for reader in graph.readers(name))
        narrowed[name] = span if is_fused else span.within(placing.useful_range(graph, name))
    return narrowed
