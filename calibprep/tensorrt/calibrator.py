"""A calibrator for TensorRT 8 to 10.

TensorRT takes an exception in a callback for the end of the data, and 8.0 and 8.2 abort on one.
So no callback raises: the first error is kept, and raised when the calibrator is closed.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import islice
from typing import Any

from calibprep.problems import (
    CalibprepWarning,
    DataError,
    Problem,
    StrPath,
    UsageError,
    one_of,
    warn,
    warning,
)
from calibprep.quantization.ranges import Histogram, entropy_limit, percentile_limit
from calibprep.stream import BatchStream, Extra, suited_stream
from calibprep.system.arrays import Array
from calibprep.system.files import checksum
from calibprep.tensorrt.cursor import Calibrator, NetworkCursor, network_fingerprint
from calibprep.tensorrt.network_inputs import NetworkInputs, by_name, has_implicit_batch

_BASES = {
    "entropy2": "IInt8EntropyCalibrator2",
    "entropy": "IInt8EntropyCalibrator",
    "minmax": "IInt8MinMaxCalibrator",
}
_MOST_SAMPLES = 256  # enough to know the share of padding

# Ordinary photos keep over 0.9 of their range, and photos with grey padding under 0.5.
_HARMLESS_SHARE = 0.8
_PERCENTILE = 99.9


def tensorrt_calibrator(
    stream: Any,
    cache: StrPath | None = None,
    *,
    method: str = "entropy2",
    input_name: str | None = None,
    network: Any = None,
    profile: Any = None,
    extra: Extra = None,
) -> Any:
    """A calibrator for `config.int8_calibrator`. Build the engine inside its `with` block.

    Args:
        stream: A BatchStream.
        cache: The file for TensorRT's ranges, which is tied to the data and to `network`.
        method: "entropy2", "entropy" or "minmax".
        input_name: The input that a stream of one feeds. By default, the one not in `extra`.
        network: Always pass it. TensorRT reads as many bytes as it says, whatever a batch holds.
        profile: For a dynamic input, the one that you give to `config.set_calibration_profile`.
        extra: Constant arrays for the model's other inputs, each in that input's whole shape.

    Example:
        with tensorrt_calibrator(stream, "model.cache", network=network) as calibrator:
            config.int8_calibrator = calibrator
            engine = builder.build_serialized_network(network, config)
    """
    base_name = _BASES[one_of("the method", method, _BASES)]
    tensorrt = _tensorrt_with_calibrators()
    base = getattr(tensorrt, base_name)
    stream = suited_stream(stream, uint8_input=False)
    inputs = NetworkInputs(stream, input_name, extra, network, profile)
    is_explicit = profile is not None if network is None else not has_implicit_batch(network)

    constants = sorted((name, checksum(a.tobytes())) for name, a in inputs.constants.items())
    is_default = method == "entropy2" and not constants
    settings = "" if is_default else checksum(repr([method, constants]).encode())
    is_tied = network is not None and cache is not None
    fingerprint = network_fingerprint(tensorrt, network) if is_tied else None
    cursor = NetworkCursor(stream, cache, settings, fingerprint)

    floats = [name for name, dtype in by_name(stream.dtype).items() if dtype.kind == "f"]
    for name in floats:
        if method != "minmax" and (problem := _clipping_warning(stream, name)):
            warn(problem)

    # Ours must come first: TensorRT does not find methods that come after its own.
    class TensorRTCalibrator(_Callbacks, base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            _Callbacks.__init__(self, cursor, inputs, is_explicit)

    return TensorRTCalibrator()


class _Callbacks:
    def __init__(self, cursor: Calibrator, inputs: NetworkInputs, is_explicit: bool) -> None:
        self._cursor, self._inputs, self._is_explicit = cursor, inputs, is_explicit
        self._error: BaseException | None = None
        self._served = 0
        self._is_complete = self._used_cache = self._is_closed = False
        self._buffers = inputs.allocate()

    def get_batch_size(self) -> int:
        """With an explicit batch, the input's shape already counts the images."""
        return 1 if self._is_explicit else self._cursor.get_batch_size()

    def get_batch(self, names: Sequence[str]) -> list[int] | None:
        with self._keeping_errors():
            if self._error is None and (batch := self._cursor.get_batch()) is not None:
                addresses = self._inputs.addresses(names)
                self._inputs.write(by_name(batch))
                self._served += 1
                self._is_complete = self._served == len(self._cursor.stream)
                return addresses
        return None

    def read_calibration_cache(self) -> bytes | None:
        with self._keeping_errors():
            if self._is_complete:  # a calibration starts with this call, so a second can follow
                self._cursor.reset()
                self._served = 0
            data = self._cursor.read_calibration_cache()
            self._used_cache |= data is not None
            return data
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        with self._keeping_errors():
            if self._error is None and self._is_complete:
                self._cursor.write_calibration_cache(cache)

    def close(self) -> None:
        """Free the device memory, and raise what went wrong in the calibration."""
        was_closed, self._is_closed = self._is_closed, True
        self._buffers.close()
        if was_closed:
            return
        if self._error:
            raise self._error
        total = len(self._cursor.stream)
        if not self._is_complete and (self._served or not self._used_cache):
            message = f"TensorRT took {self._served} of {total} batches, so no cache was written"
            hint = "Do not use the engine. Check the INT8 flag, config.int8_calibrator and the log."
            raise DataError("incomplete-calibration", "", message, hint)

    def __enter__(self) -> "_Callbacks":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if raised is None or self._error:  # ours is the cause of whatever followed it
            self.close()
        self._is_closed = True
        self._buffers.close()

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            self._error = self._error or cause
            with suppress(BaseException):  # for a program that never closes the calibrator
                message = f"calibration failed, so do not use the engine: {cause}"
                warnings.warn(message, CalibprepWarning, stacklevel=1)


def _tensorrt_with_calibrators() -> Any:
    try:
        tensorrt = import_module("tensorrt")
    except ImportError as cause:
        hint = "On a Jetson it comes with JetPack: make the venv with --system-site-packages."
        raise UsageError(f"tensorrt does not import ({cause})", hint) from cause
    if not hasattr(tensorrt, _BASES["entropy2"]):
        hint = (
            "Put Q/DQ nodes in the model instead, with `calibprep quantize MODEL.onnx SET "
            "-o INT8.onnx --for tensorrt` or with ModelOpt, and build the engine from that file."
        )
        raise UsageError(
            f"TensorRT {tensorrt.__version__} has no calibrators: 11 removed them", hint
        )
    return tensorrt


def _first_batches(stream: BatchStream, name: str) -> Iterator[Array]:
    count = math.ceil(_MOST_SAMPLES / stream.batch_size)
    return (by_name(batch)[name] for batch in islice(stream, count))


def _clipping_warning(stream: BatchStream, name: str) -> Problem | None:
    """Foresees that entropy calibration will clip an input, as it does with letterbox padding."""
    ends = []
    for batch in _first_batches(stream, name):
        ends += [float(batch.min()), float(batch.max())]
    if not any(ends) or not all(map(math.isfinite, ends)):
        return None
    histogram = Histogram(min(ends), max(ends))
    for batch in _first_batches(stream, name):
        histogram.add(batch)
    limit, needed = entropy_limit(histogram), percentile_limit(histogram, _PERCENTILE)
    if limit >= _HARMLESS_SHARE * needed:
        return None
    counts = histogram.magnitudes()
    clipped = counts[math.ceil(limit / histogram.bin_width) :].sum() / counts.sum()
    message = (
        f"entropy calibration is likely to clip {name or 'the input'} at {limit:.3g}, although the "
        f"values reach {histogram.top:.3g} and {clipped:.1%} of them lie beyond that limit"
    )
    hint = (
        "The usual cause is a lot of padding in one colour. Make the cache with `calibprep "
        "calibrate MODEL.onnx SET -o model.cache --tensorrt VERSION`, which guards against this, "
        'and build the engine with trtexec. Or pass method="minmax".'
    )
    return warning("entropy-clips", "", message, hint)
