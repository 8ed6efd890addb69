import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calibprep as cp
from calibprep.quantization.ranges import (
    Histogram,
    Range,
    clipped_range,
    entropy_limit,
    percentile_limit,
)


def histogram_of(*arrays):
    histogram = Histogram(min(a.min() for a in arrays).item(), max(a.max() for a in arrays).item())
    for array in arrays:
        histogram.add(array)
    return histogram


def entropy_cut_by_the_book(counts):
    counts = np.concatenate([counts[1:2], counts[1:]])
    divergences = {}
    for cut in range(128, 2049):
        p = counts[:cut].copy()
        p[-1] += counts[cut:].sum()
        if p[-1] and not counts[cut - 1]:
            continue
        levels = np.floor((np.arange(cut) + 0.5) * 127 / cut + 0.5).astype(int)
        filled = counts[:cut] > 0
        shares = np.bincount(levels, counts[:cut]) / np.bincount(levels, filled).clip(min=1)
        p, q = p[filled], shares[levels][filled]
        divergences[cut] = (p / p.sum() * np.log(p / p.sum() / (q / q.sum()))).sum()
    return min(divergences, key=lambda cut: (round(divergences[cut], 11), -cut))


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from(["normal", "laplace", "lognormal", "exponential"]))
def test_the_entropy_search_equals_the_plain_one(seed, distribution):
    histogram = histogram_of(getattr(np.random.default_rng(seed), distribution)(size=30_000))
    cut = entropy_cut_by_the_book(histogram.magnitudes())
    assert entropy_limit(histogram) == pytest.approx((cut + 0.5) * histogram.top / 2048)


@pytest.mark.parametrize(
    ("fields", "bits"),
    [
        ({"fit": "stretch", "scale": 1}, "4000890a"),
        ({"fit": "stretch", "scale": "1/255"}, "3c010a14"),
        ({"fit": "letterbox", "scale": "1/255", "fill": 114}, "3b66eddc"),
    ],
)
def test_the_input_scales_of_real_caches_to_the_bit(real_photos, fields, bits):
    recipe = cp.Recipe(width=160, height=160, **fields)
    histogram = histogram_of(*map(recipe.apply, real_photos))
    assert struct.pack(">f", entropy_limit(histogram) / 127).hex() == bits
    assert clipped_range(histogram, "entropy", True).high == pytest.approx(histogram.top, rel=1e-3)


def test_percentiles_are_numpys():
    values = np.random.default_rng(0).laplace(size=200_000).astype("f4")
    histogram = histogram_of(values)
    for percent in (50, 99, 99.9):
        wanted = np.percentile(np.abs(values), percent)
        assert percentile_limit(histogram, percent) == pytest.approx(
            wanted, abs=histogram.top / 1000
        )


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_no_range_has_much_less_squared_error(is_symmetric):
    values = np.random.default_rng(0).laplace(1, size=300_000).astype("f4")

    def error(low, high):
        if is_symmetric:
            low, high = -max(-low, high), max(-low, high)
        step = (high - low) / (254 if is_symmetric else 255)
        return np.mean(((values.clip(low, high) / step).round() * step - values) ** 2)

    found = clipped_range(histogram_of(values), "squared-error", is_symmetric)
    least = min(error(low, high) for low in range(-12, -5) for high in range(7, 14))
    assert error(*found) < 1.02 * least and error(*found) < error(values.min(), values.max())


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "squared-error"])
@pytest.mark.parametrize("values", [[3.0], [-3.0, -1.0], [0.0, 0.0, 1e-20], [-3e38, 1.0]])
def test_odd_tensors_get_a_range_that_holds_zero(method, values):
    low, high = clipped_range(histogram_of(np.float32(values)), method, False)
    assert low <= 0 <= high and low < high


def test_no_steps_are_spent_outside_the_useful_range():
    histogram = histogram_of(np.linspace(-100, 10, 9999, dtype="f4"))
    low, high = clipped_range(histogram, "squared-error", False, Range(-8, np.inf))
    assert (low, high) == pytest.approx((-8, 10), rel=0.02)


@pytest.mark.parametrize("tops", [(4, 4), (4, 64), (2**20, 4)])
def test_joined_histograms_are_that_of_all_their_values(tops):
    random = np.random.default_rng(0)
    # The middles of the finest bins, so that no value lies on an edge.
    arrays = [(random.integers(-2048, 2048, 999) + 0.5) * top / 2048 for top in tops]
    parts = [Histogram(a.min(), a.max(), top) for a, top in zip(arrays, tops, strict=True)]
    for part, array in zip(parts, arrays, strict=True):
        part.add(array)
    values, both = np.concatenate(arrays), parts[0].joined(parts[1])
    assert both.span == (values.min(), values.max())
    assert (both.counts == np.histogram(values, 4096, (-max(tops), max(tops)))[0]).all()
