import numpy as np
import pytest

from calibprep.evaluation.signal import Signal

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(40, 1, 50, 4)).astype("f4")
NOISE = RANDOM.normal(size=VALUES.shape).astype("f4")
PLACES = 30 * RANDOM.normal(size=(50, 4)).astype("f4")  # the same in every sample


def signal_of(reference, candidate):
    signal = Signal((), {"out": -1})
    for wanted, found in zip(reference, candidate, strict=True):
        signal.add({"out": wanted}, {"out": found})
    return signal.outputs["out"]


def test_a_small_variance_beside_a_large_mean_is_measured():
    figures = signal_of(1000 + 0.1 * VALUES, 1000 + 0.1 * VALUES + 0.01 * NOISE).figures()
    assert (figures.sqnr_db, figures.column_snr_db) == pytest.approx((100, 20), abs=0.3)


@pytest.mark.parametrize(("noise", "is_clean"), [(0.030, True), (0.034, False)])
def test_an_output_is_clean_from_30_db(noise, is_clean):
    assert signal_of(VALUES, VALUES + noise * NOISE).is_clean == is_clean


def test_one_ruined_column_is_not_hidden_by_thousands_of_clean_ones():
    wide = RANDOM.normal(size=(12, 1, 5000)).astype("f4")
    signal = signal_of(wide, wide * (np.arange(5000) > 0))
    assert not signal.is_clean and signal.views[0].are_clean(slice(1, None))


def test_a_column_that_never_varies_must_keep_its_value():
    steady = VALUES * [1, 1, 1, 0] + [0, 0, 0, 5]
    assert not signal_of(steady, steady * [1, 1, 1, 0.9]).is_clean


@pytest.mark.parametrize(
    ("candidate", "is_stuck", "is_unrelated", "gain"),
    [
        (PLACES + 0 * VALUES, True, False, None),
        (PLACES + 9 * NOISE, False, True, None),
        (PLACES + 9 * VALUES + 60 * NOISE, False, False, None),
        ((PLACES + 9 * VALUES) / 640, False, False, pytest.approx(1 / 640)),
    ],
)
def test_what_all_samples_share_does_not_relate_two_models(candidate, is_stuck, is_unrelated, gain):
    signal = signal_of(PLACES + 9 * VALUES, candidate)
    assert (signal.is_stuck, signal.is_unrelated, signal.gain) == (is_stuck, is_unrelated, gain)


def test_scores_near_zero_may_all_be_rounded_to_it():
    assert not signal_of(np.abs(VALUES) / 1000, 0 * VALUES).is_stuck
