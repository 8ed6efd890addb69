import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibprep as cp

RECIPE = cp.Recipe(width=8, height=6, scale=1)


@pytest.fixture(scope="module")
def folder(photos, tmp_path_factory):
    return cp.build(photos, tmp_path_factory.mktemp("sets") / "set", RECIPE, format="npy").path


@pytest.mark.filterwarnings("ignore:.*dropped")
@given(
    size=st.integers(1, 12),
    calls=st.lists(st.sampled_from(["get", "get", "reset"]) | st.integers(0, 14)),
)
def test_no_order_of_calls_leaves_the_bounds(folder, size, calls):
    images = np.concatenate([np.load(path) for path in sorted(folder.glob("*.npy"))])
    calibrator, start = cp.Calibrator(cp.BatchStream(folder, size)), 0
    for call in calls:
        if call == "reset":
            calibrator.reset()
            start = 0
        elif call != "get":
            calibrator.skip(call)
            start += call * size
        elif start + size > len(images):
            assert calibrator.get_batch() is None
        else:
            assert np.array_equal(calibrator.get_batch(), images[start : start + size])
            start += size
    assert calibrator.get_batch_size() == size


def test_it_can_be_subclassed_and_refuses_nonsense(folder):
    class Halving(cp.Calibrator):
        def get_batch(self):
            return super().get_batch() / 2

    calibrator = Halving(cp.BatchStream(folder))
    assert np.array_equal(calibrator.get_batch() * 2, calibrator.stream[0])
    for call in (
        lambda: calibrator.skip(-1),
        lambda: cp.Calibrator("set"),
        lambda: calibrator.write_calibration_cache("text"),
    ):
        with pytest.raises(cp.CalibprepError):
            call()


def test_the_cache_is_used_with_the_same_data_wherever_it_lies(folder):
    first = cp.Calibrator(cp.BatchStream(folder), "model.cache")
    assert first.read_calibration_cache() is None
    first.write_calibration_cache(memoryview(b"scales"))
    moved = cp.BatchStream(shutil.copytree(folder, "moved"))
    assert cp.Calibrator(moved, "model.cache").read_calibration_cache() == b"scales"


@pytest.mark.parametrize("change", ["images", "batch size", "values", "the cache"])
def test_a_cache_of_other_data_is_not_used(photos, change):
    cp.build(photos, "set", RECIPE, count=4)
    cp.Calibrator(cp.BatchStream("set"), "model.cache").write_calibration_cache(b"scales")
    cp.build(photos, "set", RECIPE, count=4, seed=int(change == "images"), force=True)
    recipe = replace(RECIPE, scale=2) if change == "values" else None
    stream = cp.BatchStream("set", 2 if change == "batch size" else 1, recipe)
    if change == "the cache":
        Path("model.cache").write_bytes(b"scal")
    with pytest.warns(cp.CalibprepWarning, match="not used"):
        assert cp.Calibrator(stream, "model.cache").read_calibration_cache() is None


def test_a_cache_from_elsewhere_is_neither_used_nor_lost(folder):
    Path("model.cache").write_bytes(b"theirs")
    calibrator = cp.Calibrator(cp.BatchStream(folder), "model.cache")
    with pytest.warns(cp.CalibprepWarning, match="its data is unknown"):
        assert calibrator.read_calibration_cache() is None
    calibrator.write_calibration_cache(b"ours")
    assert calibrator.read_calibration_cache() == b"ours"
    assert Path("model.cache.old1").read_bytes() == b"theirs"


def test_a_cache_is_stale_when_two_inputs_have_swapped_their_arrays():
    dark, bright = np.zeros(2, "f4"), np.ones(2, "f4")
    cp.convert([{"left": dark, "right": bright}], "one")
    cp.convert([{"left": bright, "right": dark}], "swapped")
    cp.Calibrator(cp.BatchStream("one"), "cache").write_calibration_cache(b"ranges")
    assert cp.Calibrator(cp.BatchStream("one"), "cache").read_calibration_cache()
    with pytest.warns(cp.CalibprepWarning, match="other data"):
        assert not cp.Calibrator(cp.BatchStream("swapped"), "cache").read_calibration_cache()
