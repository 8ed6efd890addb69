"""A stream in the shape that each quantizer wants. No framework is imported until it is needed.

`extra` holds constant arrays for a model's other inputs. A uint8 stream is refused, as most tools
accept it for a float input without a word; say `uint8_input=True` if the model takes uint8.
"""

from collections.abc import Callable, Iterator
from typing import Any

from calibprep.problems import UsageError, one_of, whole_number
from calibprep.stream import (
    BatchStream,
    Extra,
    checked_stream,
    constant_feeds,
    input_names,
    suited_stream,
)
from calibprep.system.arrays import Array, Sample
from calibprep.tensorrt.calibrator import tensorrt_calibrator

__all__ = ["feed_dicts", "onnxruntime_reader", "representative_dataset", "tensorrt_calibrator"]


class FeedDicts:
    """A sequence of {input name: array}, which can be gone through any number of times."""

    def __init__(self, stream: BatchStream, input_name: str | None, extra: Extra) -> None:
        names = input_names(stream)
        if len(names) == 1:
            input_name = names[0] if input_name is None else input_name
            if not isinstance(input_name, str) or not input_name:
                message = (
                    f"the input's name is {input_name or None!r}, expected text such as 'images'"
                )
                raise UsageError(message, "This stream does not know it, so give input_name.")
            names = [input_name]
        elif input_name is not None:
            one_of("the input's name", input_name, names)
        self._stream, self._names, self.batch_size = stream, names, stream.batch_size
        self._extra = constant_feeds(extra, names)

    def __len__(self) -> int:
        return len(self._stream)

    def __getitem__(self, index: int) -> Sample:
        return self._feed(self._stream[index])

    def __iter__(self) -> Iterator[Sample]:
        return map(self._feed, self._stream)

    def _feed(self, batch: Array | Sample) -> Sample:
        own = batch if isinstance(batch, dict) else {self._names[0]: batch}
        return own | {name: array.copy() for name, array in self._extra.items()}


class DataReader:
    """ONNX Runtime's CalibrationDataReader, with the methods that ModelOpt adds."""

    def __init__(self, feeds: FeedDicts) -> None:
        self._feeds = feeds
        self.rewind()

    def get_next(self) -> Sample | None:
        if self._next >= self._end:
            return None
        feed = self._feeds[self._next]
        self._next += 1
        return feed

    def get_first(self) -> Sample:
        """The first feed, without moving on."""
        return self._feeds[0]

    def rewind(self) -> None:
        self.set_range(0, len(self))

    def set_range(self, start_index: int, end_index: int) -> None:
        """Serve only these batches next."""
        self._start = self._next = whole_number("start_index", start_index, 0)
        self._end = min(whole_number("end_index", end_index, 0), len(self))

    def __len__(self) -> int:
        return len(self._feeds)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._feeds.__getitem__, range(self._start, self._end))


def feed_dicts(
    stream: Any, input_name: str | None = None, *, extra: Extra = None, uint8_input: bool = False
) -> FeedDicts:
    """A sequence of {input name: batch}, for Polygraphy, NNCF, AIMET and ai-edge-quantizer.

    Args:
        stream: A BatchStream.
        input_name: The model's input. A stream that names its inputs needs none.
        extra: Constant arrays for the model's other inputs, each in that input's whole shape.
        uint8_input: Confirms that the model takes uint8. Otherwise such pixels are refused.
    """
    return FeedDicts(suited_stream(stream, uint8_input), input_name, extra)


def onnxruntime_reader(
    stream: Any, input_name: str | None = None, *, extra: Extra = None, uint8_input: bool = False
) -> DataReader:
    """A calibration data reader for ONNX Runtime, ModelOpt and Quark.

    `stream`, `input_name`, `extra` and `uint8_input` mean what they do for `feed_dicts`.
    """
    return DataReader(feed_dicts(stream, input_name, extra=extra, uint8_input=uint8_input))


def representative_dataset(
    stream: Any, input_name: str | None = None, *, extra: Extra = None, uint8_input: bool = False
) -> Callable[[], Iterator[list[Array] | Sample]]:
    """A generator function for LiteRT, TF-TRT and MCT. It yields [batch], or a dict by name.

    `stream`, `input_name`, `extra` and `uint8_input` mean what they do for `feed_dicts`.
    """
    stream = checked_stream(stream)
    names = input_names(stream)
    goes_by_name = bool(input_name or extra or len(names) > 1)
    if extra and not (input_name or names[0]):
        raise UsageError("with extra, the image's input needs a name too", "Give input_name.")
    name = input_name if goes_by_name else "image"
    feeds = feed_dicts(stream, name, extra=extra, uint8_input=uint8_input)

    def dataset() -> Iterator[list[Array] | Sample]:
        for feed in feeds:
            yield feed if goes_by_name else list(feed.values())

    return dataset
