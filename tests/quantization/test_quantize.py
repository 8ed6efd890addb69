import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from drawing import classifier, input_scale, onnx_model, write_photos
from outliers import write_images

import calibprep as cp
from calibprep.models.model import load_model


@pytest.fixture
def ready(cli):
    write_images("in", bright=7)
    cli("build in -o set --size 32 --scale 1/255 --select first")
    return classifier("m.onnx", opset=11)


def outputs(model, batches):
    session = onnxruntime.InferenceSession(model)
    return np.concatenate([session.run(None, {"images": batch})[0] for batch in batches])


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
def test_the_figures_are_those_of_the_written_model(ready, cli, method):
    original = ready.read_bytes()
    result = cli("quantize m.onnx set -o q.onnx --json --method", method).json
    exact, rough = (outputs(model, cp.BatchStream("set")) for model in ("m.onnx", "q.onnx"))
    sqnr = 10 * np.log10((exact**2).sum() / ((exact - rough) ** 2).sum())
    assert (
        result["outputs"]["out"]["sqnr_db"] == pytest.approx(sqnr, abs=0.01)
        and result["checked_on_the_set"]
    )
    if method != "entropy":  # which may clip the last image's bright patch
        assert input_scale(onnx.load("q.onnx")) == pytest.approx(250 / 255 / 255, rel=0.02)
    assert ready.read_bytes() == original and sorted(os.listdir()) == [
        "in",
        "m.onnx",
        "q.onnx",
        "set",
    ]


def test_check_leaves_out_the_sets_own_images(ready, cli):
    assert "check-overlaps" in cli("quantize m.onnx set -o q.onnx --check in").err
    write_photos("in", 3)
    printed = cli("quantize m.onnx set -o q.onnx --check in").out
    assert "3 samples of other photos" in printed and "calibprep compare m.onnx q.onnx" in printed


def test_the_model_records_the_photos_that_calibrated_it(ready):
    cp.quantize("m.onnx", "set", "q.onnx")
    assert len(load_model("q.onnx").calibration_photos) == 8


def test_for_tensorrt_every_zero_point_is_an_int8_zero(ready, cli):
    cli("quantize m.onnx set -o q.onnx --for tensorrt --exclude to_second")
    graph = onnx.load("q.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    made_by = {node.output[0]: node.op_type for node in graph.node}
    zeros = [constants[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type]
    assert len(zeros) == 8 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    fed = {node.name: [made_by.get(name) for name in node.input] for node in graph.node}
    assert fed["to_first"] == ["DequantizeLinear", "DequantizeLinear", None]
    assert fed["to_second"] == ["Relu", None]


def test_a_faulty_set_is_not_quantized(ready, cli):
    tensors = np.concatenate(list(cp.BatchStream("set")))
    np.save("sound.npy", tensors)
    cli("quantize m.onnx sound.npy -o sound.onnx")
    tensors[3] *= 255
    np.save("x.npy", tensors)
    assert "x.npy[3]" in cli("quantize m.onnx x.npy -o q.onnx", status=1).out
    cli("build in -o large --size 48 --scale 1/255")
    assert "expected 32x32" in cli("quantize m.onnx large -o q.onnx", status=1).out
    assert not Path("q.onnx").exists()


def test_pixels_need_values(ready, cli):
    cli("build in -o pixels --size 32")
    assert "--preset" in cli("quantize m.onnx pixels -o q.onnx", status=2).err
    cli("quantize m.onnx pixels -o q.onnx --preset uff-ssd")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("m.onnx set -o m.onnx", "an input"),
        ("m.onnx set -o set/manifest.json", "an input"),
        ("m.onnx set -o q.onnx --exclude to_frist", "Did you mean 'to_first'"),
        ("m.onnx set -o q.onnx --method mse", "minmax, percentile"),
        ("m.onnx set -o q.onnx --check nowhere", "no such file"),
        ("two.onnx set -o q.onnx", "--extra NAME"),
        ("done.onnx set -o q.onnx", "quantized already"),
    ],
)
def test_mistaken_calls(ready, cli, arguments, words):
    nodes, weights = [("Conv", ["images", "w"], "out", {})], {"w": np.ones((2, 3, 1, 1), "f4")}
    onnx_model("two.onnx", {"images": [1, 3, 32, 32], "size": [2]}, nodes, weights)
    cli("quantize m.onnx set -o done.onnx")
    assert words in cli("quantize", arguments, status=2).err


def test_a_model_that_does_not_run_publishes_nothing(ready, cli):
    nodes = [("Conv", ["images", "w"], "out", {})]
    onnx_model("bad.onnx", {"images": [1, 3, 32, 32]}, nodes, {"w": np.ones((2, 5, 1, 1), "f4")})
    assert "ONNX Runtime failed" in cli("quantize bad.onnx set -o q.onnx", status=1).err
    assert not Path("q.onnx").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude": 3}, "matches no node"),
        ({"check": ""}, "no such file"),
        ({"check": np.ones((2, 2))}, "expected a path"),
        ({"check": "in", "transform": np.float32}, "a recipe made this set"),
    ],
)
def test_mistaken_calls_from_python(ready, options, words):
    with pytest.raises(cp.CalibprepError, match=words):
        cp.quantize("m.onnx", "set", "q.onnx", **options)
