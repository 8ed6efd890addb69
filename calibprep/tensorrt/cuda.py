"""Device memory straight from NVIDIA's driver, with every return code checked.

These calls are the same in CUDA 11, 12 and 13, so no package has to match the board's version.
"""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from calibprep.problems import DataError, UsageError
from calibprep.system.arrays import Array

_SUCCESS = 0


class DeviceBuffer:
    """Memory on the GPU that TensorRT will use. Any thread may write to it and free it."""

    def __init__(self, size: int) -> None:
        self._size = size
        with ExitStack() as resources:
            self._context = resources.enter_context(_tensorrts_context())
            self.address = resources.enter_context(_allocated(self._context, size))
            # Also runs if the buffer is dropped without `free`, and never twice.
            self.free = weakref.finalize(self, resources.pop_all().close)
        self.free.atexit = False

    def write(self, array: Array) -> None:
        if not self.free.alive:
            raise DataError("cuda", "", "the buffer was freed")
        if array.nbytes != self._size or not array.flags.c_contiguous:
            message = f"{array.nbytes:,} bytes do not fit a device buffer of {self._size:,}"
            raise DataError("cuda", "", message)
        source = c_void_p(array.ctypes.data)
        with _made_current(self._context):
            _call("cuMemcpyHtoD_v2", c_uint64(self.address), source, c_size_t(self._size))
            # The copy can return before it lands, and TensorRT reads on a stream of its own.
            _call("cuCtxSynchronize")


@contextmanager
def _tensorrts_context() -> Iterator[c_void_p]:
    """Choose as CUDA's runtime does: this thread's context, or else its GPU's primary one."""
    _call("cuInit", 0)
    context, device = c_void_p(), c_int()
    has_working_context = _driver().cuCtxSynchronize() == _SUCCESS
    if has_working_context:
        _call("cuCtxGetCurrent", byref(context))
        yield context
        return
    # CUDA 11's cudaSetDevice chooses a GPU without starting its context.
    has_chosen_device = _driver().cuCtxGetDevice(byref(device)) == _SUCCESS
    if not has_chosen_device:
        _call("cuDeviceGet", byref(device), 0)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        yield context
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


@contextmanager
def _allocated(context: c_void_p, size: int) -> Iterator[int]:
    address = c_uint64()
    with _made_current(context):
        _call("cuMemAlloc_v2", byref(address), c_size_t(size))
    try:
        yield address.value
    finally:
        with _made_current(context):
            _call("cuMemFree_v2", address)


@contextmanager
def _made_current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status != _SUCCESS:
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        reason = name.value.decode() if name.value else f"error {status}"
        message = f"{function.removesuffix('_v2')} failed: {reason}"
        hint = "Check that this process can see a GPU, and that the GPU has free memory."
        raise DataError("cuda", "", message, hint)


@cache
def _driver() -> Any:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError as cause:
        message = f"a TensorRT calibrator needs NVIDIA's driver, but {name} does not load ({cause})"
        hint = "Run this on the machine with the GPU. Without one, use `calibprep calibrate`."
        raise UsageError(message, hint) from cause
