"""Two calibrators: a cursor that needs no framework, and one for TensorRT 8 to 10.

Each ties its cache to what it was made from. The data's fingerprint is in NAME.fingerprint, in the
form that every release reads, and so the network's has a file of its own, NAME.network.
"""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from calibprep.problems import (
    CalibprepWarning,
    DataError,
    Problem,
    StrPath,
    UsageError,
    checked_path,
    one_of,
    warn,
    warning,
    whole_number,
    writing,
)
from calibprep.quantization.ranges import Histogram, entropy_limit, percentile_limit
from calibprep.stream import BatchStream, Extra, checked_stream, suited_stream
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, checksum, read_bytes, write_whole
from calibprep.system.text import read_text
from calibprep.tensorrt.network_inputs import NetworkInputs, by_name, has_implicit_batch

_MAX_CACHE_BYTES = 256 * MIB

# For each type of layer that holds weights: its class, and the attributes that give them.
WEIGHTS = {
    "CONSTANT": ("IConstantLayer", ("weights",)),
    "CONVOLUTION": ("IConvolutionLayer", ("kernel", "bias")),
    "DECONVOLUTION": ("IDeconvolutionLayer", ("kernel", "bias")),
    "FULLY_CONNECTED": ("IFullyConnectedLayer", ("kernel", "bias")),
    "SCALE": ("IScaleLayer", ("shift", "scale", "power")),
}

_BASES = {
    "entropy2": "IInt8EntropyCalibrator2",
    "entropy": "IInt8EntropyCalibrator",
    "minmax": "IInt8MinMaxCalibrator",
}
_MOST_SAMPLES = 256  # enough to know the share of padding

# Ordinary photos keep over 0.9 of their range, and photos with grey padding under 0.5.
_HARMLESS_SHARE = 0.8
_PERCENTILE = 99.9


# A cursor over a stream, with a calibration cache that is tied to what it was made from.
#
# The data's fingerprint is in NAME.fingerprint, in the form that every release reads. So the
# network's has a file of its own, NAME.network.


class Calibrator:
    """Serves whole batches, then None. It needs no framework, and is meant to be subclassed.

    Args:
        stream: A BatchStream.
        cache: The file for the calibration cache, which is then tied to the stream's data.
    """

    def __init__(self, stream: Any, cache: StrPath | None = None) -> None:
        self.stream = checked_stream(stream)
        self.cache = None if cache is None else checked_path("the cache", cache)
        self._next = 0

    def get_batch_size(self) -> int:
        """The samples in one batch."""
        return self.stream.batch_size

    def get_batch(self, names: Sequence[str] | None = None) -> Any:
        """The next batch, or None. One that cannot be read raises. `names` is not used."""
        if self._next >= len(self.stream):
            return None
        batch = self.stream[self._next]
        self._next += 1
        return batch

    def reset(self) -> None:
        """Start again from the first batch."""
        self._next = 0

    def skip(self, n: int) -> None:
        """Pass over `n` batches, or as many as are left."""
        self._next += whole_number("the number of batches to skip", n, 0)

    def read_calibration_cache(self) -> bytes | None:
        """The cache, if it was made from this stream's data. If it was not, a warning and None."""
        if self.cache is None or not os.path.exists(self.cache):
            return None
        data, seal = read_bytes(self.cache, _MAX_CACHE_BYTES), _seal_of(self.cache)
        words = read_text(seal, MIB).split() if seal.exists() else None
        if words == [self._fingerprint(), checksum(data)]:
            return data
        if words is None:
            reason = f"has no {seal.name} beside it, so its data is unknown"
        elif words[:1] == [self._fingerprint()]:
            reason = "has changed since it was written"
        else:
            reason = "was made from other data, or with another batch size or method"
        warn(warning("stale-cache", str(self.cache), reason, "It is not used."))
        return None

    def write_calibration_cache(self, data: bytes | bytearray | memoryview) -> None:
        """Write `data` and its fingerprint. A cache that is not ours is kept as NAME.old1."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"the cache's data is a {type(data).__name__}, expected bytes")
        if self.cache is None:
            return
        if 0 < self._next < len(self.stream):
            message = f"is written after only {self._next} of {len(self.stream)} batches"
            warn(warning("incomplete-calibration", str(self.cache), message))
        content, seal = bytes(data), _seal_of(self.cache)
        if os.path.isfile(self.cache) and not seal.exists():
            names = (f"{self.cache}.old{number}" for number in count(1))
            with writing(self.cache):
                self.cache.rename(next(name for name in names if not os.path.lexists(name)))
        write_whole(self.cache, content)
        write_whole(seal, f"{self._fingerprint()} {checksum(content)}\n".encode())

    def _fingerprint(self) -> str:
        return self.stream.fingerprint


class NetworkCursor(Calibrator):
    """Also ties the cache to the calibration's settings and to the network, by their checksums."""

    def __init__(
        self, stream: Any, cache: StrPath | None, settings: str, network: str | None
    ) -> None:
        super().__init__(stream, cache)
        self._settings, self._network = settings, network
        self._record = Path(f"{self.cache}.network")

    def read_calibration_cache(self) -> bytes | None:
        data = super().read_calibration_cache()
        if data is None or self._network is None:
            return data
        words = read_text(self._record, MIB).split() if self._record.exists() else []
        is_about_this_cache = words[1:] == [checksum(data)]
        if not is_about_this_cache:
            message = "was made from this data, but does not record for which network"
            hint = "It is used. If the model has changed since, delete the cache and build again."
            warn(warning("cache-network-unknown", str(self.cache), message, hint))
        elif words[0] != self._network:
            message = "was made for another network, or for other weights"
            warn(warning("stale-cache", str(self.cache), message, "It is not used."))
            return None
        return data

    def write_calibration_cache(self, data: bytes | bytearray | memoryview) -> None:
        super().write_calibration_cache(data)
        if self.cache and self._network:
            write_whole(self._record, f"{self._network} {checksum(data)}\n".encode())

    def _fingerprint(self) -> str:
        return super()._fingerprint() + self._settings


def _seal_of(cache: Path) -> Path:
    return Path(f"{cache}.fingerprint")


def network_fingerprint(tensorrt: Any, network: Any) -> str:
    """Gives a checksum of the layers, the names of their tensors and their weights."""
    layers = (network.get_layer(index) for index in range(network.num_layers))
    described = [
        (layer.type.name, _tensor_names(layer), _weight_checksums(tensorrt, layer))
        for layer in layers
    ]
    return checksum(repr(described).encode())


def _tensor_names(layer: Any) -> list[str | None]:
    tensors = [layer.get_input(index) for index in range(layer.num_inputs)]
    tensors += [layer.get_output(index) for index in range(layer.num_outputs)]
    return [None if tensor is None else tensor.name for tensor in tensors]


def _weight_checksums(tensorrt: Any, layer: Any) -> list[str]:
    if layer.type.name not in WEIGHTS:
        return []
    class_name, attributes = WEIGHTS[layer.type.name]
    # TensorRT hands every layer over as an ILayer, and this is how its users cast one.
    given_class, layer.__class__ = layer.__class__, getattr(tensorrt, class_name)
    try:
        arrays = [getattr(layer, attribute) for attribute in attributes]
    finally:
        layer.__class__ = given_class
    # Weights of a type that NumPy lacks, such as bfloat16, do not come as arrays.
    return [checksum(array.tobytes()) for array in arrays if isinstance(array, np.ndarray)]


# A calibrator for TensorRT 8 to 10.
#
# TensorRT takes an exception in a callback for the end of the data, and 8.0 and 8.2 abort on one.
# So no callback raises: the first error is kept, and raised when the calibrator is closed.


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
