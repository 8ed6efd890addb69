"""Device memory, against a stand-in for the driver."""

import ctypes
import sys

import numpy as np
import pytest
from tensorrt_driver import PRIMARY, installed

import calibprep as cp
from calibprep.tensorrt import network_inputs
from calibprep.tensorrt.network_inputs import DeviceBuffer


@pytest.fixture
def driver(monkeypatch):
    yield from installed(monkeypatch)


@pytest.mark.parametrize(
    ("device", "own_context", "expected"),
    [(None, None, PRIMARY), (1, None, PRIMARY + 1), (0, 7, 7)],
    ids=["nothing chosen", "a chosen GPU", "the program's own context"],
)
def test_memory_is_taken_where_tensorrt_will_work(driver, device, own_context, expected):
    driver.device, driver.own_context = device, own_context
    buffer = DeviceBuffer(4)
    driver.device = driver.own_context = None  # as on another thread
    buffer.write(np.array([1, 2, 3, 4], "u1"))
    assert driver.owners[buffer.address] == expected
    assert driver.held[buffer.address].raw == b"\1\2\3\4"
    buffer.free()


def test_a_dropped_buffer_is_freed(driver):
    DeviceBuffer(4)
    assert driver.allocations == 1 and not driver.held


def test_a_full_gpu_is_named(driver):
    with pytest.raises(cp.CalibprepError, match="cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY"):
        DeviceBuffer(driver.room + 1)


def test_nothing_is_written_past_a_buffer_or_after_its_end(driver):
    buffer = DeviceBuffer(4)
    with pytest.raises(cp.CalibprepError, match="5 bytes do not fit"):
        buffer.write(np.zeros(5, "u1"))
    buffer.free()
    with pytest.raises(cp.CalibprepError, match="was freed"):
        buffer.write(np.zeros(4, "u1"))


def test_a_missing_driver_is_named(monkeypatch):
    def missing(name):
        raise OSError("no such file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    network_inputs._driver.cache_clear()
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    with pytest.raises(cp.CalibprepError, match=f"{library} does not load.*calibprep calibrate"):
        DeviceBuffer(4)
