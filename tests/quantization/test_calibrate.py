import os
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import onnx_model
from networks import (
    IMAGES,
    attention_on_maps,
    detector,
    random_weights,
    read_cache,
    residual,
    results,
    softmax_head,
)

import calibprep as cp
from calibprep.tensorrt.calibrating import simulation


def test_every_tensor_of_the_file_as_it_is_gets_a_scale(calib, cli):
    nodes = onnx.load(residual("m.onnx")).graph.node
    printed = cli("calibrate m.onnx", calib, "-o m.cache --tensorrt 8.5.2 --method minmax").out
    header, scales = read_cache("m.cache")
    assert header == "TRT-8502-EntropyCalibration2"
    assert list(scales) == ["images", *(n.output[0] for n in nodes if n.op_type != "Identity")]
    brightest = max(batch.max() for batch in cp.BatchStream(calib))
    assert scales["images"] == pytest.approx(brightest / 127)
    assert sorted(os.listdir()) == ["m.cache", "m.cache.calibprep.json", "m.onnx"]
    for words in (
        "trtexec --onnx=m.onnx --int8 --fp16 --calib=m.cache --saveEngine=m.engine",
        "int8-calib-file=m.cache",
        "network-mode=1",
        "simulation",
        "calibrates on noise",
    ):
        assert words in printed


@pytest.mark.parametrize(
    ("given", "number"),
    [
        ("8502", 8502),
        (7103, 7103),
        ("10.3.0", 100300),
        ("10.16.1", 101601),
        ("8.5.2.2-1+cuda11.4", 8502),
    ],
)
def test_versions(calib, given, number):
    cp.calibrate(residual("m.onnx"), calib, "m.cache", tensorrt=given)
    assert read_cache("m.cache")[0] == f"TRT-{number}-EntropyCalibration2"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("m.onnx -o c", "dpkg -l"),
        ("m.onnx -o c --tensorrt 8.5", "a whole version"),
        ("m.onnx -o c --tensorrt 11.0.0", "calibprep quantize"),
        ("m.onnx -o c --tensorrt 11", "calibprep quantize"),
        ("m.onnx -o m.onnx --tensorrt 8502", "an input"),
        ("m.onnx -o c --tensorrt 8502 --float-layers some", "auto or a number"),
        ("m.onnx -o c --tensorrt 8502 --float-layers 5", "smaller number"),
        ("m.onnx -o c --tensorrt 8502 --exclude to_*", "every layer"),
        ("q.onnx -o c --tensorrt 8502", "quantized already"),
    ],
)
def test_mistaken_calls(calib, cli, arguments, words):
    cp.quantize(residual("m.onnx"), calib, "q.onnx", target="tensorrt")
    assert words in cli("calibrate", arguments, calib, status=2).err
    assert not Path("c").exists()


def test_a_faulty_set_gives_no_cache(calib):
    tensors = np.concatenate(list(cp.BatchStream(calib)))
    tensors[3] *= 255
    np.save("x.npy", tensors)
    with pytest.raises(cp.CalibprepError, match=r"x.npy\[3\]"):
        cp.calibrate(residual("m.onnx"), "x.npy", "m.cache", tensorrt=8502)
    assert not Path("m.cache").exists()


def test_a_float_layer_has_no_entries_nor_has_its_activation(calib):
    options = {"tensorrt": 8502, "float_layers": 0}
    every = cp.calibrate(residual("m.onnx"), calib, "m.cache", **options).scales
    result = cp.calibrate("m.onnx", calib, "m.cache", exclude="to_three", **options)
    assert every.keys() - read_cache("m.cache")[1].keys() == {"sum", "three", "gate"}
    assert result.float_layers == ["to_three"]


@pytest.mark.parametrize(
    "norm",
    [
        [("LayerNormalization", ["sum", "gain"], "normed", {})],
        [  # as exporters write it before opset 17
            ("Mul", ["sum", "sum"], "squares", {}),
            ("ReduceMean", ["squares"], "power", {"axes": [2]}),
            ("Sqrt", ["power"], "spread", {}),
            ("Div", ["sum", "spread"], "normed", {}),
        ],
    ],
)
def test_a_transformers_residual_sum_with_its_outlier_stays_in_float(calib, norm):
    """Beside one token's 2,000, all others would be rounded to zero, whichever layer is float."""
    weights = random_weights(w=(64, 64), b=64, v=(64, 16), places=(48, 64))
    weights["places"][0, 0] = 2000
    weights |= {"shape": np.int64([1, 48, 64]), "gain": np.ones(64, "f4")}
    nodes = [
        ("Reshape", ["images", "shape"], "tokens", {}),
        ("Add", ["tokens", "places"], "placed", {}),
        ("MatMul", ["tokens", "w"], "product", {}),
        ("Add", ["b", "product"], "block", {}),
        ("Add", ["placed", "block"], "sum", {}),
        *norm,
        ("MatMul", ["normed", "v"], "out", {}),
    ]
    model = onnx_model("m.onnx", IMAGES, nodes, weights, opset=17)
    result = cp.calibrate(model, calib, "m.cache", tensorrt=8502)
    feeds = list(cp.BatchStream(calib))
    exact = results(model, feeds)
    simulated = simulation(model, result.scales).SerializeToString()
    rounded = results(simulated, feeds, "disable_quant_qdq")
    assert np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    assert "sum" not in result.scales and result.float_layers == []
    assert "sum" in cp.calibrate(model, calib, "m.cache", tensorrt=8502, float_layers=0).scales


def test_no_steps_are_spent_where_silu_is_flat(calib):
    nodes = [
        ("Conv", ["images", "w"], "low", {}),
        ("Sigmoid", ["low"], "gate", {}),
        ("Mul", ["low", "gate"], "out", {}),
    ]
    onnx_model("m.onnx", {"images": [1, 3, 32, 32]}, nodes, {"w": np.full((1, 3, 1, 1), -20, "f4")})
    scales = cp.calibrate("m.onnx", calib, "m.cache", tensorrt=8502).scales
    assert scales["low"] == pytest.approx(8 / 127)


def test_boxes_and_scores_never_share_a_scale_in_silence(calib, cli):
    command = ["calibrate", detector("m.onnx"), calib, "-o", "m.cache", "--tensorrt", "8502"]
    problems = cli(command, "--float-layers 0 --json", status=None).json["problems"]
    (problem,) = (each for each in problems if each["code"] == "mixed-output")
    assert {"joined", "out"} < read_cache("m.cache")[1].keys()
    cli(command, shlex.split(problem["hint"].split("`")[1])[1:], "--float-layers 0 --strict")
    assert not {"joined", "out"} & read_cache("m.cache")[1].keys()
    cli(command, "--strict")
    assert list(read_cache("m.cache")[1]) == ["images", "stem", "offsets", "logits"]


@pytest.mark.parametrize("float_layers", ["auto", 0])
def test_boxes_from_a_softmax_are_decoded_in_float(calib, float_layers):
    options = {"tensorrt": 8502, "float_layers": float_layers}
    result = cp.calibrate(softmax_head("m.onnx"), calib, "m.cache", **options)
    assert list(result.scales) == ["images", "sides", "logits"]
    assert result.float_layers == ["to_distances"]


@pytest.mark.parametrize("activation", [("Relu", []), ("Clip", ["zero", "six"])])
def test_only_entropy_spends_steps_on_what_is_clamped_away(calib, activation):
    kind, limits = activation
    weights = {"w": np.float32([[-20] * 3, [1] * 3]).reshape(2, 3, 1, 1)}
    weights |= random_weights(v=(2, 2, 1, 1)) | {"zero": np.float32(0), "six": np.float32(6)}
    nodes = [
        ("Conv", ["images", "w"], "low", {}),
        (kind, ["low", *limits], "active", {}),
        ("Conv", ["active", "v"], "out", {}),
    ]
    calibrate = partial(cp.calibrate, onnx_model("m.onnx", IMAGES, nodes, weights), calib, "c")
    assert calibrate(tensorrt=8502).scales["low"] <= 3 / 127
    assert calibrate(tensorrt=8502, method="entropy").scales["low"] > 20 / 127


def test_a_tensor_that_a_relu_makes_zero_has_no_scale_of_zero(calib):
    nodes = [
        ("Conv", ["images", "w"], "low", {}),
        ("Relu", ["low"], "nothing", {}),
        ("Add", ["nothing", "images"], "out", {}),
    ]
    onnx_model("m.onnx", IMAGES, nodes, {"w": np.full((3, 3, 1, 1), -1, "f4")})
    assert cp.calibrate("m.onnx", calib, "m.cache", tensorrt=8502).scales["low"] > 0


def test_the_simulation_rounds_every_tensor_of_each_layer_and_sum(calib):
    weights = random_weights(w=(3, 3, 1, 1), v=(2, 3, 1, 1))
    nodes = [
        ("Conv", ["images", "w"], "one", {}),
        ("Relu", ["one"], "active", {}),
        ("Add", ["active", "images"], "sum", {}),
        ("Conv", ["sum", "v"], "out", {}),
    ]
    result = cp.calibrate(onnx_model("m.onnx", IMAGES, nodes, weights), calib, "c", tensorrt=8502)
    scales = read_cache("c")[1]

    def rounded(values, name):
        return (values / scales[name]).round().clip(-128, 127) * scales[name]

    def convolved(values, name):
        weight = weights[name][:, :, 0, 0]
        step = np.abs(weight).max(axis=1, keepdims=True) / 127
        return np.einsum("oi,nihw->nohw", (weight / step).round() * step, values)

    images = rounded(np.concatenate(list(cp.BatchStream(calib))), "images")
    active = rounded(rounded(convolved(images, "w"), "one").clip(min=0), "active")
    wanted = rounded(convolved(rounded(active + images, "sum"), "v"), "out")
    onnx.save(simulation("m.onnx", scales), "s.onnx")
    found = results("s.onnx", cp.BatchStream(calib), "disable_quant_qdq")
    assert np.isclose(found, wanted, atol=1e-5).mean() > 0.97  # a tie may round either way
    exact = results("m.onnx", cp.BatchStream(calib))
    measured = 10 * np.log10((exact**2).sum() / ((exact - found) ** 2).sum())
    assert result.outputs["out"].sqnr_db == pytest.approx(measured, abs=0.01)


def test_the_simulation_rounds_a_head_that_has_scales(calib):
    result = cp.calibrate(detector("m.onnx"), calib, "c", tensorrt=8502, float_layers=0)
    simulated = simulation("m.onnx", result.scales).SerializeToString()
    found = results(simulated, cp.BatchStream(calib), "disable_quant_qdq")
    steps = found / result.scales["out"]
    np.testing.assert_allclose(steps, steps.round(), atol=1e-3)
    assert not found[:, 4:].any() and result.verdict != "sound"  # the scores are gone


def test_attentions_shares_get_no_scale(calib):
    scales = cp.calibrate(attention_on_maps("m.onnx"), calib, "c", tensorrt=8502).scales
    assert "mixed" in scales and not {"shares", "turned"} & scales.keys()


def test_a_float16_model_has_scales_under_its_own_names(calib):
    weights = {name: w.astype("f2") for name, w in random_weights(w=(3, 3, 1, 1)).items()}
    nodes = [("Conv", ["images", "w"], "one", {}), ("Conv", ["one", "w"], "out", {})]
    onnx_model("m.onnx", {"images": ("float16", IMAGES["images"])}, nodes, weights)
    result = cp.calibrate("m.onnx", calib, "m.cache", tensorrt=8502)
    assert (list(result.scales), result.layers) == (["images", "one", "out"], 2)


def test_the_deepstream_lines_have_the_recipe(photos):
    recipe = cp.Recipe(width=32, height=32, scale="1/255", channels="bgr", fit="stretch")
    model = residual("m.onnx", {"images": [1, 3, "height", "width"]})
    lines = cp.calibrate(model, photos, "m.cache", tensorrt=8502, recipe=recipe).nvinfer
    keys = dict(line.split("=") for line in lines if not line.startswith("#"))
    assert float(keys["net-scale-factor"]) == pytest.approx(1 / 255)
    assert (keys["model-color-format"], keys["infer-dims"]) == ("1", "3;32;32")


def test_the_command_is_safe_for_a_shell_and_has_a_dynamic_models_shapes(calib):
    nodes, weights = [("Conv", ["in:0", "w"], "out", {})], random_weights(w=(2, 3, 1, 1))
    onnx_model("my net.onnx", {"in:0": ["n", 3, "h", "w"]}, nodes, weights)
    command = cp.calibrate("my net.onnx", calib, "$a.cache", tensorrt=8502).trtexec
    assert {"--onnx=my net.onnx", "--shapes='in:0':1x3x32x32"} < set(shlex.split(command))
    assert "'--calib=$a.cache'" in command


def test_a_cache_that_leaves_no_layer_in_int8_is_not_written(calib):
    """Two layers in float take away the scales on both sides of the third."""
    names = ["images", "one", "two", "out"]
    nodes = [("Conv", [names[n], "w"], names[n + 1], {}) for n in range(3)]
    onnx_model("m.onnx", {"images": [1, 3, 32, 32]}, nodes, random_weights(w=(3, 3, 1, 1)))
    with pytest.raises(cp.CalibprepError, match="none of the 3 layers"):
        cp.calibrate("m.onnx", calib, "m.cache", tensorrt=8502, float_layers=2)
    assert not Path("m.cache").exists()


def test_the_next_step_names_external_weights(calib, cli):
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(onnx.load(residual("whole.onnx")), "m.onnx", **external)
    assert "m.data" in cli("calibrate m.onnx", calib, "-o m.cache --tensorrt 8.5.2").out
