"""Runs the float model over the samples, and keeps a summary of every tensor."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.models.graph import Graph
from calibprep.quantization.ranges import Histogram
from calibprep.runtimes.onnx_runtime import Feed, Feeds, Session
from calibprep.system.arrays import Array, Shape
from calibprep.system.workers import usable_cores

_LEAST_RANGE = 1e-30  # below it, float32 cannot hold a bin's width


@dataclass(frozen=True)
class Observed:
    """`histograms` leaves out the tensors that have no range: integers, infinities, only zeros."""

    histograms: dict[str, Histogram]
    channel_peaks: dict[str, Array]  # the largest magnitude in each channel
    shapes: dict[str, Shape]  # for the first sample
    dtypes: dict[str, "np.dtype[Any]"]


def observe(graph: Graph, feeds: Feeds) -> Observed:
    """Go through the feeds twice: for each tensor's extremes, and then to count its values.

    Two feeds' tensors are in memory at a time, and all cores work on them.
    """
    made = [name for name in graph.varying if name not in graph.inputs]
    session = Session(graph.model, exposed=made, threads=max(1, usable_cores() - 1))
    convolutions = [layer for layer in graph.layers if layer.op_type.startswith("Conv")]
    channels_first = graph.downstream(
        (name for layer in convolutions for name in (layer.input[0], layer.output[0])),
        lambda node: node.op_type == "BatchNormalization",
    )
    extremes: dict[str, tuple[Array, Array]] = {}
    shapes: dict[str, Shape] = {}
    dtypes: dict[str, np.dtype[Any]] = {}

    def widen(name: str, values: Array) -> None:
        shapes.setdefault(name, values.shape)
        dtypes[name] = values.dtype
        if values.dtype in (np.float32, np.float16) and values.size:
            found = _extremes(values, by_channel=name in channels_first)
            low, high = extremes.get(name, found)
            extremes[name] = np.minimum(low, found[0]), np.maximum(high, found[1])

    def count(name: str, values: Array) -> None:
        if name in histograms:
            histograms[name].add(values)

    _for_each_tensor(session, feeds, widen)
    histograms, peaks = {}, {}
    for name in filter(extremes.__contains__, graph.varying):
        low, high = extremes[name]
        peaks[name] = np.maximum(-low, high)
        if _LEAST_RANGE < peaks[name].max() < math.inf:
            histograms[name] = Histogram(float(low.min()), float(high.max()))
    _for_each_tensor(session, feeds, count)
    return Observed(histograms, peaks, shapes, dtypes)


def _extremes(values: Array, by_channel: bool) -> tuple[Array, Array]:
    values = values.astype(np.float32, copy=False)
    rows = values.reshape(*values.shape[:2], -1) if by_channel else values.reshape(1, 1, -1)
    return rows.min(axis=2).min(axis=0), rows.max(axis=2).max(axis=0)


def _for_each_tensor(session: Session, feeds: Feeds, visit: Callable[[str, Array], None]) -> None:
    """One feed's tensors are visited while the next one runs, so no tensor is in two threads."""

    def run(feed: Feed | None) -> list[tuple[str, Array]]:
        """The largest come first, so that the threads finish together."""
        values = feed | session(feed) if feed else {}
        tensors = [pair for pair in values.items() if isinstance(pair[1], np.ndarray)]
        return sorted(tensors, key=lambda pair: -pair[1].size)

    def visit_each(shared: Iterator[tuple[str, Array]]) -> None:
        for name, values in shared:
            visit(name, values)

    cores, remaining = usable_cores(), iter(feeds)
    with ThreadPoolExecutor(cores, thread_name_prefix="calibprep") as pool:
        tensors = run(next(remaining, None))
        while tensors:
            coming = pool.submit(run, next(remaining, None))
            list(pool.map(visit_each, [iter(tensors)] * cores))
            tensors = coming.result()
