import subprocess
import sys

import numpy as np
import pytest

import calibprep as cp
from calibprep import feeders


@pytest.fixture
def stream(photos):
    return cp.BatchStream.from_images(photos, cp.Recipe(width=8, height=8, scale=1), 3)


def same(feeds, batches):
    return np.array_equal([feed["x"] for feed in feeds], batches)


def test_the_reader_has_every_method_that_quantizers_call(stream):
    reader, batches = feeders.onnxruntime_reader(stream, "x"), list(stream)
    assert len(reader) == 4 and same([reader.get_first()], batches[:1])
    assert same(iter(reader.get_next, None), batches) and reader.get_next() is None
    reader.set_range(start_index=2, end_index=9)
    assert same(iter(reader.get_next, None), batches[2:])
    reader.rewind()
    assert same(iter(reader.get_next, None), batches)


def test_feeds_can_be_gone_through_again_with_their_extras(stream):
    feeds = feeders.feed_dicts(stream, "x", extra={"size": np.array([8, 8])})
    next(iter(feeds))["size"][:] = 0
    assert same(feeds, list(stream)) and same(feeds, list(stream))
    assert [feed["size"].tolist() for feed in feeds] == [[8, 8]] * 4


def test_a_representative_dataset_is_a_callable_of_lists_or_dicts(stream):
    dataset = feeders.representative_dataset(stream)
    for _ in range(2):
        assert np.array_equal(list(dataset()), [[batch] for batch in stream])
    assert same(feeders.representative_dataset(stream, "x")(), list(stream))


@pytest.mark.parametrize(
    "feeder", [feeders.feed_dicts, feeders.onnxruntime_reader, feeders.representative_dataset]
)
def test_uint8_is_refused_unless_the_model_takes_it(photos, feeder):
    pixels = cp.BatchStream.from_images(photos, cp.Recipe(width=8, height=8))
    with pytest.raises(cp.CalibprepError, match="uint8 pixels"):
        feeder(pixels, "x")
    assert feeder(pixels, "x", uint8_input=True)


def test_bad_extras_are_refused(stream):
    for extra in ({"x": np.ones(1)}, {"size": [8, 8]}, [np.ones(1)]):
        with pytest.raises(cp.CalibprepError, match="extra"):
            feeders.feed_dicts(stream, "x", extra=extra)


def test_no_framework_is_imported_early():
    code = "import sys, calibprep.feeders; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"tensorrt", "cuda", "onnx", "onnxruntime", "cv2", "av", "fsspec"}.isdisjoint(loaded)


def test_what_is_no_stream_is_refused_with_the_way_to_make_one():
    with pytest.raises(cp.CalibprepError, match=r"calibprep\.convert"):
        feeders.feed_dicts([np.ones((2, 3), "f4")], "x")
