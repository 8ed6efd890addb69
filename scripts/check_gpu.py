"""On a real GPU: reads every batch back from the pointer that TensorRT gets, and looks for leaks.

    python scripts/check_gpu.py BINDINGS LIBCUDART

BINDINGS is a folder with NVIDIA's tensorrt-cu12-bindings 10, from `pip install --no-deps --target`.
The bindings run over empty libraries, so no engine is built. LIBCUDART is a CUDA runtime library,
such as libcudart.so.12 from the nvidia-cuda-runtime-cu12 package. TensorRT reaches the memory
through that runtime, so this script does too. Run it once for each version of CUDA.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests/helpers")]

from tensorrt_rig import Builder, load, make_empty_libraries  # noqa: E402

import calibprep as cp  # noqa: E402
from calibprep.feeders import tensorrt_calibrator  # noqa: E402
from calibprep.tensorrt.network_inputs import DeviceBuffer  # noqa: E402

DEVICE_TO_HOST = 2
CONTEXT_OF_POINTER = 1
SIZE = np.array([640, 640], "f4")

bindings, runtime = sys.argv[1], ctypes.CDLL(sys.argv[2])
driver = ctypes.CDLL("libcuda.so.1")


def succeed(status):
    assert status == 0, f"CUDA's status is {status}"


def free_bytes():
    free, total = c_size_t(), c_size_t()
    succeed(runtime.cudaMemGetInfo(byref(free), byref(total)))
    return free.value


def current_context():
    context = c_void_p()
    succeed(driver.cuCtxGetCurrent(byref(context)))
    return context.value


def assert_holds(address, expected):
    """The memory has these values, and belongs to the context in which the runtime works."""
    found, owner = np.empty_like(expected), c_void_p()
    places = c_void_p(found.ctypes.data), c_void_p(address)
    succeed(runtime.cudaMemcpy(*places, c_size_t(found.nbytes), DEVICE_TO_HOST))
    assert np.array_equal(found, expected)
    succeed(driver.cuPointerGetAttribute(byref(owner), CONTEXT_OF_POINTER, c_void_p(address)))
    assert owner.value == current_context()


def calibrate(stream, batches, call=lambda function, *arguments: function(*arguments)):
    """Plays TensorRT's part once, and returns the bytes that were free meanwhile."""
    with tensorrt_calibrator(stream, extra={"size": SIZE}) as calibrator:
        builder = Builder(calibrator)
        for batch in batches:
            image_at, size_at = call(builder.batch, "images", "size")
            assert_holds(image_at, batch)
            assert_holds(size_at, SIZE)
        assert builder.batch("images", "size") is None
        return free_bytes()


def main():
    make_empty_libraries(bindings)
    version = load(bindings).__version__
    recipe = cp.Recipe.preset("yolov8", fit="stretch")
    stream = cp.BatchStream.from_images(ROOT / "sample_data/coco", recipe, 8)
    batches = list(stream)

    calibrate(stream, batches)
    print("Read back equal: a calibrator made before the runtime had started.")

    succeed(runtime.cudaDeviceReset())
    succeed(runtime.cudaSetDevice(0))
    calibrate(stream, batches)
    print("Read back equal: a calibrator made just after cudaSetDevice.")

    with ThreadPoolExecutor(1) as pool:
        calibrate(stream, batches, lambda *call: pool.submit(*call).result())
    print("Read back equal: batches asked for on another thread.")

    own = c_void_p()
    succeed(driver.cuCtxCreate_v2(byref(own), 0, 0))
    calibrate(stream, batches)
    assert current_context() == own.value
    succeed(driver.cuCtxDestroy_v2(own))
    print("Read back equal: inside the program's own context, as with PyCUDA.")

    before = free_bytes()
    while_open = [calibrate(stream, batches) for _ in range(25)]
    held, lost = before - while_open[-1], before - free_bytes()
    print(f"Read back equal: {25 * len(batches)} batches of {stream.shape}.")
    print(f"An open calibrator holds {held:,} bytes; 25 closed ones lost {lost:,}.")
    assert held >= batches[0].nbytes and lost == 0

    try:
        DeviceBuffer(1 << 40)
    except cp.CalibprepError as error:
        assert "CUDA_ERROR_OUT_OF_MEMORY" in str(error)
        print(f"Asking for a terabyte: {error}")
    else:
        raise AssertionError("a terabyte was allocated")

    cuda = c_int()
    succeed(runtime.cudaRuntimeGetVersion(byref(cuda)))
    print(f"Passed, with TensorRT's bindings {version} and CUDA's runtime {cuda.value}.")


if __name__ == "__main__":
    main()
