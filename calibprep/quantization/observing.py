"""Runs the float model over the samples, and keeps a summary of every tensor."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from calibprep.models.graph import Graph, Node, attribute, is_layer
from calibprep.quantization.ranges import Histogram, Range
from calibprep.runtimes.stages import Stages
from calibprep.stream.samples import Batches, Feed
from calibprep.system.arrays import Array, Shape
from calibprep.system.workers import Workers, usable_cores

_LEAST_RANGE = 1e-30  # below it, float32 cannot hold a bin's width
_MOST_BYTES = 300 << 20  # for the batches that run side by side
_LIVE_TENSORS = 6  # about how many times its largest tensor a running batch takes


@dataclass(frozen=True)
class Observed:
    """`spans` leaves out the tensors that have no range: integers, infinities, only zeros."""

    spans: dict[str, Range]
    histograms: dict[str, Histogram]
    channel_peaks: dict[str, Array]  # the largest magnitude in each channel
    input_means: dict[str, Array]  # by layer: the mean of each channel of its input
    shapes: dict[str, Shape]  # for the first batch


class _Summary:
    """Of one batch or of many. The order in which summaries are added does not show."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.lows: dict[str, Array] = {}
        self.highs: dict[str, Array] = {}
        self.histograms: dict[str, Histogram] = {}
        # For each layer, its input's channel means in float64, summed, and how many they are.
        self.means: dict[str, tuple[Array, int]] = {}

    def add(self, other: "_Summary") -> None:
        for name, low in other.lows.items():
            self.lows[name] = np.minimum(self.lows.get(name, low), low)
            self.highs[name] = np.maximum(self.highs.get(name, low), other.highs[name])
        for name, histogram in other.histograms.items():
            ours = self.histograms.get(name)
            self.histograms[name] = ours.joined(histogram) if ours else histogram
        for name, (means, count) in other.means.items():
            sums, before = self.means.get(name, (0, 0))
            self.means[name] = sums + means, before + count


def observe(
    graph: Graph, batches: Batches, counted: Collection[str] | None = None, is_exact: bool = False
) -> Observed:
    """Only the `counted` tensors get a histogram, or else all.

    A histogram's bins reach to a power of two, which takes one pass. With `is_exact` they reach to
    the tensor's largest magnitude, as TensorRT's do, and that takes two.
    """
    observer = _Observer(graph, batches)
    counted = graph.varying.keys() if counted is None else counted
    found = observer.summary({} if is_exact else dict.fromkeys(counted))
    peaks = {name: np.maximum(-found.lows[name], found.highs[name]) for name in found.lows}
    spans = {
        name: Range(float(found.lows[name].min(initial=0)), float(found.highs[name].max(initial=0)))
        for name in graph.varying
        if name in peaks and _LEAST_RANGE < peaks[name].max() < math.inf
    }
    if is_exact:
        found = observer.summary({n: span.magnitude for n, span in spans.items() if n in counted})
    histograms = {name: found.histograms[name] for name in spans if name in counted}
    means = {name: (sums / count).astype(np.float32) for name, (sums, count) in found.means.items()}
    return Observed(spans, histograms, peaks, means, found.shapes)


class _Observer:
    def __init__(self, graph: Graph, batches: Batches) -> None:
        self._graph, self._batches, self._stages = graph, batches, Stages(graph)
        self._channel_axes: dict[str, int] = {}
        for layer in graph.layers:
            if _has_fixed_channels(graph, layer):
                axes = zip((layer.input[0], layer.output[0]), _channel_axes(layer), strict=True)
                self._channel_axes.update(axes)

    def summary(self, tops: Mapping[str, float | None]) -> _Summary:
        """`tops` has the tensors to count, each with how far its bins reach, if that is known."""
        feeds, summarise = self._batches.feeds(), partial(self._of_batch, tops)
        whole = summarise(next(feeds))
        largest = 4 * max(map(math.prod, whole.shapes.values()))
        workers = min(usable_cores(), max(1, _MOST_BYTES // (_LIVE_TENSORS * largest + 1)))
        with Workers(workers).in_order(summarise, feeds, ahead=2 * workers) as summaries:
            for each in summaries:
                whole.add(each)
        return whole

    def _of_batch(self, tops: Mapping[str, float | None], feed: Feed) -> _Summary:
        found = _Summary()
        for name, values in self._stages.tensors(feed):
            if not isinstance(values, np.ndarray):
                continue
            found.shapes[name] = values.shape
            if values.dtype not in (np.float32, np.float16) or not values.size:
                continue
            rows = _as_rows(values, self._channel_axes.get(name))
            found.lows[name], found.highs[name] = rows.min(axis=(0, 2)), rows.max(axis=(0, 2))
            low, high = float(found.lows[name].min()), float(found.highs[name].max())
            if not math.isfinite(high - low):
                continue
            if name in tops:
                power_of_two = 2.0 ** math.ceil(math.log2(max(-low, high, _LEAST_RANGE)))
                found.histograms[name] = Histogram(low, high, tops[name] or power_of_two)
                found.histograms[name].add(rows)
            for layer in filter(is_layer, self._graph.readers(name)):
                if layer.input[0] == name and layer.input[1] in self._graph.weights:
                    found.means[layer.name] = _channel_means(layer, values), 1
        return found


def _has_fixed_channels(graph: Graph, layer: Node) -> bool:
    """A product of two activations, or with a vector, may have other sides in each batch."""
    weight = graph.weights.get(layer.input[1])
    return weight is not None and len(weight.dims) > 1


def _channel_axes(layer: Node) -> tuple[int, int]:
    """Those of its input and of its result."""
    if layer.op_type.startswith("Conv"):
        return 1, 1
    return 0 if attribute(layer, "transA", 0) else -1, -1


def _channel_means(layer: Node, values: Array) -> Array:
    axis, _ = _channel_axes(layer)
    return np.asarray(_as_rows(values, axis).mean(axis=(0, 2)), np.float64)


def _as_rows(values: Array, channel_axis: int | None) -> Array:
    """With three axes, and the channels in the middle. Without an axis there is one channel."""
    values = values.astype(np.float32, copy=False)
    if channel_axis is None:
        return values.reshape(1, 1, -1)
    return values.reshape(math.prod(values.shape[:channel_axis]), values.shape[channel_axis], -1)
