"""A tensor's histogram, and the searches for the range that 8 bits should cover. NumPy only."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

METHODS = ("minmax", "percentile", "entropy", "squared-error")
BINS = 2048  # on each side of zero
LEVELS = 127  # of symmetric int8, on each side of zero
PERCENTILE = 99.999
ENTROPY_FLOOR = 99.9  # a percentile. Without it, entropy clips everything brighter than padding.

_CHUNK = 1 << 17  # values at a time, so that the temporary arrays stay in the processor's cache
_CANDIDATES = 128  # for each end of a range, in the search for the least squared error

Floats = NDArray[np.float64]


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Range") -> "Range":
        return Range(max(self.low, other.low), min(self.high, other.high))


EVERYTHING = Range(-math.inf, math.inf)


class Histogram:
    """Counts of values from `low` to `high`, which must be finite and not both zero.

    The bins reach to `top` on both sides, which is the largest magnitude unless it is given.
    """

    def __init__(self, low: float, high: float, top: float | None = None) -> None:
        self.span = Range(min(low, 0.0), max(high, 0.0))
        self.top = top or self.span.magnitude
        self.bin_width = self.top / BINS
        self.counts = np.zeros(2 * BINS, np.int64)

    def add(self, values: NDArray[Any]) -> None:
        flat = values.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            places = np.divide(flat[start : start + _CHUNK], self.bin_width, dtype=np.float32)
            places += BINS
            found = np.bincount(places.astype(np.uint16), minlength=2 * BINS)
            self.counts += found[: 2 * BINS]
            self.counts[-1] += found[2 * BINS :].sum()  # the top itself belongs to the last bin

    def joined(self, other: "Histogram") -> "Histogram":
        """Adds the narrower of the two to the wider, and returns that.

        The larger top must be the smaller times a power of two. Then no count is split.
        """
        narrow, wide = (other, self) if other.top <= self.top else (self, other)
        wide.span = Range(min(self.span.low, other.span.low), max(self.span.high, other.span.high))
        bins = max(1, round(BINS * narrow.top / wide.top))  # that it fills, on each side
        merged = narrow.counts.reshape(2 * bins, -1).sum(axis=1) if bins < BINS else narrow.counts
        wide.counts[BINS - bins : BINS + bins] += merged
        return wide

    def magnitudes(self) -> Floats:
        """The counts without their signs, from zero upward."""
        return (self.counts[BINS:] + self.counts[:BINS][::-1]).astype(np.float64)


def clipped_range(
    histogram: Histogram, method: str, is_symmetric: bool, useful: Range = EVERYTHING
) -> Range:
    """The range by one of the methods. Nothing outside `useful` needs to be told apart."""
    span = histogram.span.within(useful)
    if method == "minmax" or span.low == span.high:
        return span
    if method == "squared-error":
        return _least_squared_error(histogram, span, is_symmetric)
    if method == "percentile":
        limit = percentile_limit(histogram, PERCENTILE)
    else:
        limit = max(entropy_limit(histogram), percentile_limit(histogram, ENTROPY_FLOOR))
    return span.within(Range(-limit, limit))


def percentile_limit(histogram: Histogram, percent: float) -> float:
    """The magnitude that this share of the values stays under."""
    running = histogram.magnitudes().cumsum()
    last_bin = int(np.searchsorted(running, running[-1] * percent / 100))
    return (last_bin + 1) * histogram.bin_width


def entropy_limit(histogram: Histogram) -> float:
    """The magnitude at which clipping loses the least information, as TensorRT reckons it.

    For each cut, P is the bins before it, with all later counts added to the last of them. Q is
    the same bins without that addition, merged into levels, and each level's count shared among
    its non-empty bins. The best cut has the least Kullback-Leibler divergence of Q from P.
    """
    counts = histogram.magnitudes()
    counts[0] = counts[1]  # or the zeros after a ReLU would pull the range far down
    total = counts.sum()
    cuts = np.arange(LEVELS + 1, BINS + 1)
    inside = _running(counts)[cuts]
    beyond, last = total - inside, counts[cuts - 1]

    # Bin j belongs to level round((j + 0.5) * LEVELS / cut). These are each level's first bins.
    halves = np.arange(LEVELS + 2) - 0.5
    edges = np.ceil(np.outer(cuts, halves) / LEVELS - 0.5).astype(np.intp).clip(0, cuts[:, None])
    level_counts = np.diff(_running(counts)[edges])
    filled_bins = np.diff(_running(counts > 0)[edges])
    log_q = _log(level_counts) - _log(filled_bins)

    p_log_p = _running(counts * _log(counts))[cuts - 1] + (last + beyond) * _log(last + beyond)
    p_log_q = (level_counts * log_q).sum(axis=1) + beyond * log_q[:, -1]
    divergence = (p_log_p - p_log_q) / max(total, 1) + _log(inside) - _log(total)
    divergence[(last == 0) & (beyond > 0)] = np.inf
    best = cuts[divergence <= divergence.min() + 1e-12][-1]
    return (int(best) + 0.5) * histogram.bin_width


def _least_squared_error(histogram: Histogram, span: Range, is_symmetric: bool) -> Range:
    """Weighs the error of clipping each end against that of rounding everything else."""
    centres = (np.arange(BINS) + 0.5) * histogram.bin_width
    shares = np.arange(1, _CANDIDATES + 1) / _CANDIDATES

    def clipping_error(counts: NDArray[Any], end: float, limits: Floats) -> Floats:
        """For each limit, the sum of (value - limit) ** 2 over the values beyond it."""
        values = np.minimum(centres, end)
        first_beyond = np.searchsorted(values, limits, side="right")
        sums = (_running(counts * values**power) for power in (0, 1, 2))
        number, total, squares = (running[-1] - running[first_beyond] for running in sums)
        return np.asarray(squares - 2 * limits * total + limits**2 * number)

    below, above = histogram.counts[:BINS][::-1], histogram.counts[BINS:]
    rounded = below.sum() + above[1:].sum()  # zero is exact
    if is_symmetric:
        limits = span.magnitude * shares
        error = clipping_error(below, -span.low, limits) + clipping_error(above, span.high, limits)
        limit = float(limits[np.argmin(error + rounded * (limits / LEVELS) ** 2 / 12)])
        return span.within(Range(-limit, limit))
    depths, heights = -span.low * shares, span.high * shares
    error = rounded * (np.add.outer(depths, heights) / 255) ** 2 / 12
    error += np.add.outer(
        clipping_error(below, -span.low, depths), clipping_error(above, span.high, heights)
    )
    row, column = np.unravel_index(np.argmin(error), error.shape)
    return Range(-float(depths[row]), float(heights[column]))


def _running(values: NDArray[Any]) -> Floats:
    """Element i is the sum of the first i values."""
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def _log(counts: Any) -> Floats:
    """Zero for a count of zero, whose term drops out of every sum."""
    return np.asarray(np.log(np.maximum(counts, 1)))
