"""Runs the float model over the samples, and keeps a summary of every tensor."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from calibprep.evaluation.batches import Batches, Feed
from calibprep.models.graph import Graph, Node, attribute
from calibprep.quantization.ranges import Histogram, Range
from calibprep.runtimes.stages import Stages
from calibprep.system.arrays import Array, Shape
from calibprep.system.workers import Workers, usable_cores

Result = TypeVar("Result")

_LEAST_RANGE = 1e-30  # below it, float32 cannot hold a bin's width
_MOST_BYTES = 400 << 20  # for the batches that run side by side
_LIVE_TENSORS = 6  # about how many times its largest tensor a running batch takes


@dataclass(frozen=True)
class Observed:
    """`spans` leaves out the tensors that have no range: integers, infinities, only zeros."""

    spans: dict[str, Range]
    histograms: dict[str, Histogram]
    channel_peaks: dict[str, Array]  # the largest magnitude in each channel
    input_means: dict[str, Array]  # by layer: the mean of each channel of its input
    shapes: dict[str, Shape]  # for the first batch


class _Summary(NamedTuple):
    """Of one batch."""

    shapes: dict[str, Shape]
    lows: dict[str, Array]
    highs: dict[str, Array]
    input_means: dict[str, Array]


def observe(
    graph: Graph,
    batches: Batches,
    needed: Callable[[Collection[str]], Collection[str]] = lambda ranged: ranged,
) -> Observed:
    """Go through the batches twice: for each tensor's extremes, and then to count its values.

    `needed` chooses, from the tensors that have a range, those whose values are counted.
    """
    stages = Stages(graph)
    convolutions = [layer for layer in graph.layers if layer.op_type.startswith("Conv")]
    channels_first = {name for layer in convolutions for name in (layer.input[0], layer.output[0])}
    layers = {layer.name for layer in graph.layers}

    def summarise(feed: Feed) -> _Summary:
        found = _Summary({}, {}, {}, {})
        for name, values in _arrays(stages, feed):
            found.shapes[name] = values.shape
            if values.dtype not in (np.float32, np.float16) or not values.size:
                continue
            rows = _as_rows(values, 1 if name in channels_first else None)
            found.lows[name], found.highs[name] = rows.min(axis=(0, 2)), rows.max(axis=(0, 2))
            for reader in graph.readers(name):
                if reader.name in layers and reader.input[0] == name:
                    found.input_means[reader.name] = _channel_means(reader, values)
        return found

    first = summarise(batches[0].feed)
    largest = 4 * max(map(math.prod, first.shapes.values()))
    workers = min(usable_cores(), max(1, _MOST_BYTES // (_LIVE_TENSORS * largest + 1)))
    lows, highs, means = _combined(_each(summarise, batches, workers))
    peaks = {name: np.maximum(-lows[name], highs[name]) for name in lows}
    spans = {
        name: Range(min(float(lows[name].min()), 0.0), max(float(highs[name].max()), 0.0))
        for name in graph.varying
        if name in peaks and _LEAST_RANGE < peaks[name].max() < math.inf
    }
    counted = needed(spans)
    histograms = {name: Histogram(*span) for name, span in spans.items() if name in counted}

    def count(feed: Feed) -> dict[str, Array]:
        tensors = _arrays(stages, feed)
        return {n: histograms[n].counts_of(values) for n, values in tensors if n in histograms}

    if histograms:
        for counts in _each(count, batches, workers):
            for name in counts:
                histograms[name].counts += counts[name]
    return Observed(spans, histograms, peaks, means, first.shapes)


def _arrays(stages: Stages, feed: Feed) -> Iterator[tuple[str, Array]]:
    return (pair for pair in stages.tensors(feed) if isinstance(pair[1], np.ndarray))


def _each(work: Callable[[Feed], Result], batches: Batches, workers: int) -> Iterator[Result]:
    with Workers(workers).in_order(work, batches.feeds(), ahead=workers) as results:
        yield from results


def _combined(
    summaries: Iterator[_Summary],
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    """The lows, the highs and the means of all batches."""
    lows: dict[str, Array] = {}
    highs: dict[str, Array] = {}
    sums: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for found in summaries:
        lows |= {n: np.minimum(lows.get(n, low), low) for n, low in found.lows.items()}
        highs |= {n: np.maximum(highs.get(n, high), high) for n, high in found.highs.items()}
        for name, mean in found.input_means.items():
            # In float64, so that the order of the batches does not show in the float32 result.
            with np.errstate(invalid="ignore"):
                sums[name] = sums.get(name, 0) + mean.astype(np.float64)
            counts[name] = counts.get(name, 0) + 1
    return lows, highs, {name: (sums[name] / counts[name]).astype(np.float32) for name in sums}


def _channel_means(layer: Node, values: Array) -> Array:
    if layer.op_type.startswith("Conv"):
        axis = 1
    else:
        axis = 0 if attribute(layer, "transA", 0) else values.ndim - 1
    with np.errstate(all="ignore"):  # a tensor with infinities is not quantized
        return np.asarray(_as_rows(values, axis).mean(axis=(0, 2)))


def _as_rows(values: Array, channel_axis: int | None) -> Array:
    """With three axes, and the channels in the middle. Without an axis there is one channel."""
    values = values.astype(np.float32, copy=False)
    if channel_axis is None:
        return values.reshape(1, 1, -1)
    return values.reshape(math.prod(values.shape[:channel_axis]), values.shape[channel_axis], -1)
