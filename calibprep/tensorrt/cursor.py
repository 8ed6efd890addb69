"""A cursor over a stream, with a calibration cache that is tied to what it was made from.

The data's fingerprint is in NAME.fingerprint, in the form that every release reads. So the
network's has a file of its own, NAME.network.
"""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from calibprep.problems import (
    StrPath,
    UsageError,
    checked_path,
    warn,
    warning,
    whole_number,
    writing,
)
from calibprep.stream import checked_stream
from calibprep.system.files import MIB, checksum, read_bytes, write_whole
from calibprep.system.text import read_text

_MAX_CACHE_BYTES = 256 * MIB

# For each type of layer that holds weights: its class, and the attributes that give them.
WEIGHTS = {
    "CONSTANT": ("IConstantLayer", ("weights",)),
    "CONVOLUTION": ("IConvolutionLayer", ("kernel", "bias")),
    "DECONVOLUTION": ("IDeconvolutionLayer", ("kernel", "bias")),
    "FULLY_CONNECTED": ("IFullyConnectedLayer", ("kernel", "bias")),
    "SCALE": ("IScaleLayer", ("shift", "scale", "power")),
}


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
