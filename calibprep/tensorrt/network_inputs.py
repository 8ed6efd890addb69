"""A network's inputs on the GPU: those that a stream feeds, and the constant ones.

They are held against the network first, which TensorRT itself never does.
"""

import ctypes
import math
import sys
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from calibprep.problems import DataError, UsageError
from calibprep.problems.wording import dimensions, some
from calibprep.stream import BatchStream, Extra, constant_feeds, input_names
from calibprep.system.arrays import UNNAMED, Array, Shape

# Every other type of input, FP16 and INT8 included, is calibrated on float32.
_DTYPES = {"BOOL": "bool", "INT32": "int32", "INT64": "int64", "UINT8": "uint8"}

_SUCCESS = 0


def by_name(batch: Any) -> dict[str, Any]:
    """A stream's batch, shape or dtype as a dict, whether it has one input or several."""
    return batch if isinstance(batch, dict) else {UNNAMED: batch}


class NetworkInputs:
    """The inputs, checked against the network. They take device memory only in `allocate`."""

    def __init__(
        self, stream: BatchStream, input_name: str | None, extra: Extra, network: Any, profile: Any
    ) -> None:
        self._input_name = input_name
        self._shapes, self._dtypes = dict(by_name(stream.shape)), dict(by_name(stream.dtype))
        for name, dtype in self._dtypes.items():
            _check_dtype(name, dtype)
        self.constants = constant_feeds(extra, [input_name, *self._shapes])
        for name, array in self.constants.items():
            if network is None and array.dtype.kind == "f" and array.dtype != np.float32:
                message = f"extra[{name!r}] is {array.dtype}, but TensorRT calibrates on float32"
                raise UsageError(message, "Give it as float32, even for an FP16 input.")
            self._shapes[name], self._dtypes[name] = array.shape, array.dtype
        self._buffers: dict[str, DeviceBuffer] = {}
        if network is not None:
            self._suit_network(network, profile, stream.batch_size)
        elif profile is not None:
            only_name = input_name or input_names(stream)[0]
            if not only_name:
                raise UsageError(
                    "the input's name is needed to find its shape in the profile",
                    "Give input_name or network.",
                )
            _check_profile(profile, {name or only_name: s for name, s in self._shapes.items()})

    def allocate(self) -> ExitStack:
        """Takes the device memory. Closing the result frees it."""
        with ExitStack() as memory:
            for name, shape in self._shapes.items():
                self._buffers[name] = DeviceBuffer(math.prod(shape) * self._dtypes[name].itemsize)
                memory.callback(self._buffers[name].free)
            self.write(self.constants)
            return memory.pop_all()

    def write(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            self._buffers[name].write(_converted(name, array, self._dtypes[name]))

    def addresses(self, names: Sequence[str]) -> list[int]:
        matched = _matched_inputs(names, self._shapes, self._input_name)
        return [self._buffers[name].address for name in matched]

    def _suit_network(self, network: Any, profile: Any, batch_size: int) -> None:
        tensors, shapes = _input_tensors(network), {}
        matched = _matched_inputs(tensors, self._shapes, self._input_name)
        for tensor, name in zip(tensors.values(), matched, strict=True):
            shapes[tensor.name] = self._shapes[name]
            self._dtypes[name] = np.dtype(_DTYPES.get(tensor.dtype.name, "float32"))
        _check_network(network, profile, shapes, batch_size)


def _check_dtype(name: str, dtype: "np.dtype[Any]") -> None:
    """Refuses all but float32. Beside other inputs, whole numbers may be sizes or masks."""
    may_be_whole = name != UNNAMED
    if dtype != np.float32 and (dtype.kind == "f" or not may_be_whole):
        given = f"{dtype} for {name!r}" if name else dtype
        message = f"the stream gives {given}, but TensorRT calibrates on float32"
        raise UsageError(message, "Build the set with --dtype float32, even for an FP16 input.")


def _converted(name: str, array: Array, dtype: "np.dtype[Any]") -> Array:
    """Casts to the network's dtype, as TensorRT 8 reads a model's int64 inputs as int32."""
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if not np.array_equal(converted, array):
        message = f"TensorRT reads {name or 'the input'} as {dtype}, which cannot hold its values"
        raise UsageError(message, f"They are {array.dtype}. Give them in the input's own dtype.")
    return converted


def _matched_inputs(names: Collection[str], fed: Collection[str], wanted: str | None) -> list[str]:
    """For each of the network's inputs, its name among those that are fed.

    A stream of one input has no name there. It feeds `wanted`, or else the one input that is left.
    """
    matched = [name if name in fed else UNNAMED for name in names]
    is_wanted_missing = wanted is not None and wanted not in names
    if sorted(matched) != sorted(fed) or is_wanted_missing:
        ours = some([name or wanted or "the image" for name in fed], 10)
        message = f"the network's inputs are {some(names, 10)}, but the calibrator feeds {ours}"
        hint = "Check the names and input_name, and give every other input in extra=."
        raise UsageError(message, hint)
    return matched


def _input_tensors(network: Any) -> dict[str, Any]:
    tensors = (network.get_input(index) for index in range(network.num_inputs))
    return {tensor.name: tensor for tensor in tensors}


def has_implicit_batch(network: Any) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return bool(getattr(network, "has_implicit_batch_dimension", False))


def _check_network(network: Any, profile: Any, shapes: dict[str, Shape], batch_size: int) -> None:
    for name, tensor in _input_tensors(network).items():
        expected: Shape | None = tuple(tensor.shape)
        if has_implicit_batch(network):
            expected = (batch_size, *tensor.shape)
        if -1 in tuple(tensor.shape):
            expected = _usual_shape(profile, name)
        _check_shape(name, shapes[name], expected)


def _check_profile(profile: Any, shapes: dict[str, Shape]) -> None:
    """Checks the shapes that a profile has. An input that it lacks may well be static."""
    usual = {name: _usual_shape(profile, name) for name in shapes}
    in_profile = [name for name in shapes if usual[name] is not None]
    for name in in_profile or shapes:
        _check_shape(name, shapes[name], usual[name])


def _usual_shape(profile: Any, name: str) -> Shape | None:
    """Gives a profile's OPT shape, which is the one that calibration uses."""
    shapes = profile.get_shape(name) if profile is not None else []
    return tuple(shapes[1]) if len(shapes) == 3 else None


def _check_shape(name: str, ours: Shape, expected: Shape | None) -> None:
    if expected is None:
        hint = "Give the profile that you pass to config.set_calibration_profile."
        raise UsageError(f"the input {name!r} is dynamic, and no profile has it", hint)
    if expected != ours:
        message = (
            f"TensorRT will read {dimensions(expected)} for {name!r}, but gets {dimensions(ours)}"
        )
        raise UsageError(message, "Open the stream at that batch size, or build at that size.")


# Device memory straight from NVIDIA's driver, with every return code checked.
#
# These calls are the same in CUDA 11, 12 and 13, so no package has to match the board's version.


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
