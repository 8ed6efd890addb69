"""`cp.quantize` on the kinds of model that people have."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import classifier, onnx_model
from networks import IMAGES, attention, kernels, random_weights, residual, results, sqnr
from onnx import helper, numpy_helper

import calibprep as cp

HEAD = [("Conv", ["images", "w"], "maps", {})]
WEIGHT = random_weights(w=(8, 3, 3, 3))


def test_the_operators_between_the_layers_run_in_int8_too(calib):
    result = cp.quantize(residual("m.onnx"), calib, "q.onnx", float_layers=0)
    onnx.checker.check_model("q.onnx", full_check=True)
    run = kernels("q.onnx")
    assert (run["QLinearConv"], run["QGemm"], run["QuantizeLinear"]) == (4, 1, 1)
    assert not {"Relu", "Add", "Mul", "Sigmoid", "BatchNormalization", "DequantizeLinear"} & set(
        run
    )
    assert (result.layers, result.float_layers, result.float_share) == (5, [], 0)
    measured = sqnr("m.onnx", "q.onnx", cp.BatchStream(calib))
    assert measured > 30 and result.outputs["out"].sqnr_db == pytest.approx(measured, abs=0.01)
    assert (result.float_bytes, result.int8_bytes) == tuple(
        map(os.path.getsize, ["m.onnx", "q.onnx"])
    )


@pytest.mark.parametrize("layer", ["to_stem", "to_one", "to_two", "to_three", "to_out"])
def test_onnx_runtime_leaves_an_excluded_layer_in_float(calib, layer):
    result = cp.quantize(residual("m.onnx"), calib, "q.onnx", exclude=layer, float_layers=0)
    run = kernels("q.onnx")
    assert result.float_layers == [layer] and run["QLinearConv"] + run["QGemm"] == 4
    assert run["Conv"] + run["FusedConv"] + run["Gemm"] == 1
    ready = onnx.load("optimised.onnx").graph
    (kept,) = [node for node in ready.node if node.op_type in ("Conv", "FusedConv", "Gemm")]
    assert kept.input[1] in {w.name for w in ready.initializer if w.data_type == w.FLOAT}


def test_the_share_in_float_counts_multiply_adds(calib):
    result = cp.quantize(classifier("m.onnx"), calib, "q.onnx", exclude=["*_f?rst"])
    first, second, last = 30 * 30 * 8 * 27, 28 * 28 * 8 * 72, 80
    assert result.float_share == pytest.approx(first / (first + second + last))


def test_a_fragile_layer_is_found_and_left_in_float(calib):
    """Its first channel is a thousand times the others, and the next layer undoes that."""
    weights = random_weights(**{f"w{n}": (4, 4 if n else 3, 1, 1) for n in range(9)})
    weights["w5"][0] *= 1000
    weights["w6"][:, 0] /= 1000
    names = ["images", *(f"t{n}" for n in range(8)), "out"]
    nodes = [("Conv", [names[n], f"w{n}"], names[n + 1], {}) for n in range(9)]
    onnx_model("m.onnx", IMAGES, nodes, weights)
    cp.quantize("m.onnx", calib, "plain.onnx", float_layers=0)
    assert cp.quantize("m.onnx", calib, "q.onnx").float_layers == ["to_t5", "to_t6"]
    stream = cp.BatchStream(calib)
    assert sqnr("m.onnx", "q.onnx", stream) > sqnr("m.onnx", "plain.onnx", stream) + 10
    assert len(cp.quantize("m.onnx", calib, "q.onnx", float_layers=3).float_layers) == 3


@pytest.mark.parametrize("method", ["squared-error", "entropy", "percentile"])
def test_the_order_of_the_images_changes_no_byte(calib, method):
    tensors = np.concatenate(list(cp.BatchStream(calib)))
    tensors[0] *= 0.6
    residual("m.onnx")
    for name, ordered in (("a", tensors), ("b", tensors[::-1])):
        np.save(f"{name}.npy", ordered)
        cp.quantize("m.onnx", f"{name}.npy", f"{name}.onnx", method=method)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_for_tensorrt_a_residual_input_is_quantized_and_the_other_is_not(calib):
    model = residual("m.onnx", {"images": ["batch", 3, "height", "width"]})
    result = cp.quantize(model, calib, "q.onnx", target="tensorrt", float_layers=0)
    nodes = onnx.load("q.onnx").graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    (added,) = [node.input for node in nodes if node.op_type == "Add"]
    assert [made_by[name] for name in added] == ["DequantizeLinear", "Conv"]
    ending = "--shapes=images:1x3x32x32 --saveEngine=q.engine"
    assert result.trtexec["8 to 10"] == f"trtexec --onnx=q.onnx --int8 --fp16 {ending}"
    assert result.trtexec["11"] == f"trtexec --onnx=q.onnx {ending}"
    assert result.int8_ms is None and results("q.onnx", [np.ones((2, 3, 20, 24), "f4")]).shape == (
        2,
        10,
    )


def test_a_transformer_runs_its_weights_in_int8_and_its_attention_in_float(calib):
    result = cp.quantize(attention("m.onnx"), calib, "q.onnx", float_layers=0)
    run = kernels("q.onnx")
    assert run["QGemm"] + run["MatMulIntegerToFloat"] + run["QLinearMatMul"] == 3
    assert result.float_layers == ["to_alike", "to_mixed"]
    exact, rough = (results(model, cp.BatchStream(calib)) for model in ("m.onnx", "q.onnx"))
    lengths = np.linalg.norm(exact, axis=1) * np.linalg.norm(rough, axis=1)
    cosine = np.mean((exact * rough).sum(axis=1) / lengths)
    assert cosine > 0.99


@pytest.mark.parametrize("padding", [0, 1])
def test_an_average_pool_whose_last_windows_overhang(calib, padding):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [padding] * 4}
    nodes = [
        *HEAD,
        ("AveragePool", ["maps"], "small", window | {"ceil_mode": 1, "count_include_pad": 1}),
        ("Conv", ["small", "v"], "out", {}),
    ]
    onnx_model("m.onnx", IMAGES, nodes, WEIGHT | random_weights(v=(8, 8, 1, 1)))
    assert cp.quantize("m.onnx", calib, "q.onnx", float_layers=0).layers == 2
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 30


def results_type(model):
    return onnx.load(model).graph.output[0].type.tensor_type.elem_type


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_a_float16_model(calib, target):
    model = onnx.load(classifier("m.onnx"))
    for weight in model.graph.initializer:
        weight.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(weight).astype("f2"), weight.name)
        )
    for value in [*model.graph.input, *model.graph.output, *model.graph.value_info]:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, "m.onnx")
    assert cp.quantize("m.onnx", calib, "q.onnx", target=target).layers == 3
    onnx.checker.check_model("q.onnx", full_check=True)
    written = onnx.load("q.onnx")  # TensorRT 8 knows no later opset, and only float32 scales
    assert written.opset_import[0].version == 13
    assert onnx.TensorProto.FLOAT16 not in {w.data_type for w in written.graph.initializer}
    feeds = [batch.astype("f2") for batch in cp.BatchStream(calib)]
    assert sqnr("m.onnx", "q.onnx", feeds) > 30
    assert results_type("q.onnx") == onnx.TensorProto.FLOAT16


@pytest.mark.parametrize(
    "layer",
    [
        [("Conv", ["flat", "w", "b"], "two", {})],
        [("ConvTranspose", ["flat", "halves", "b"], "two", {"group": 2})],
        [("Gemm", ["row", "matrix", "b"], "two", {})],
        [("MatMul", ["row", "matrix"], "product", {}), ("Add", ["product", "b"], "two", {})],
    ],
)
def test_a_float16_bias_of_more_steps_than_float16_can_count(calib, layer):
    weights = random_weights(v=(4, 3, 1, 1), w=(4, 4, 1, 1), halves=(4, 2, 1, 1), matrix=(4, 4))
    weights |= random_weights(last=(4, 4)) | {"b": np.array([9, -7, 0, 8])}
    nodes = [
        ("Conv", ["images", "v"], "one", {}),
        ("GlobalAveragePool", ["one"], "flat", {}),
        ("Flatten", ["flat"], "row", {}),
        *layer,
        ("Flatten", ["two"], "features", {}),
        ("MatMul", ["features", "last"], "out", {}),
    ]
    inputs = {"images": ("float16", [1, 3, 32, 32])}
    onnx_model("m.onnx", inputs, nodes, {name: w.astype("f2") for name, w in weights.items()})
    result = cp.quantize("m.onnx", calib, "q.onnx", float_layers=0)
    assert result.layers == (2 if layer[0][0] == "ConvTranspose" else 3)
    feeds = [batch.astype("f2") for batch in cp.BatchStream(calib)]
    assert sqnr("m.onnx", "q.onnx", feeds) > 30


@pytest.mark.parametrize("exclude", [[], ["to_both"]])
def test_a_float16_model_with_a_concat(calib, exclude):
    weights = random_weights(w=(4, 3, 1, 1), v=(4, 3, 1, 1), last=(4, 8, 1, 1))
    nodes = [
        ("Conv", ["images", "w"], "one", {}),
        ("Conv", ["images", "v"], "two", {}),
        ("Concat", ["one", "two"], "both", {"axis": 1}),
        ("Conv", ["both", "last"], "out", {}),
    ]
    inputs = {"images": ("float16", [1, 3, 32, 32])}
    onnx_model("m.onnx", inputs, nodes, {name: w.astype("f2") for name, w in weights.items()})
    assert cp.quantize("m.onnx", calib, "q.onnx", float_layers=0, exclude=exclude).layers == 3
    feeds = [batch.astype("f2") for batch in cp.BatchStream(calib)]
    assert sqnr("m.onnx", "q.onnx", feeds) > 30


def test_float16_inside_with_its_casts_out_of_order_and_a_layer_in_float(calib):
    weights = random_weights(w=(4, 3, 1, 1), v=(4, 4, 1, 1))
    nodes = [
        ("Conv", ["half", "w"], "one", {}),
        ("Conv", ["one", "v"], "two", {}),
        ("Conv", ["two", "v"], "three", {}),
        ("Cast", ["three"], "out", {"to": onnx.TensorProto.FLOAT}),
        ("Cast", ["images"], "half", {"to": onnx.TensorProto.FLOAT16}),
    ]
    onnx_model("m.onnx", IMAGES, nodes, {name: w.astype("f2") for name, w in weights.items()})
    assert cp.quantize("m.onnx", calib, "q.onnx", exclude="to_two").layers == 2
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 30


def test_a_float16_model_with_a_branch_that_reads_its_input(calib):
    result = helper.make_tensor_value_info("sum", onnx.TensorProto.FLOAT16, None)
    nodes = [
        helper.make_node("Constant", [], ["one"], value=numpy_helper.from_array(np.float16(1))),
        helper.make_node("Sum", ["images", "maps", "one"], ["sum"]),
    ]
    branch = helper.make_graph(nodes, "branch", [], [result])
    choice = ("If", ["yes"], "out", {"then_branch": branch, "else_branch": branch})
    weights = {"w": random_weights(w=(3, 3, 1, 1))["w"].astype("f2"), "yes": np.array(True)}
    inputs = {"images": ("float16", [1, 3, 32, 32])}
    onnx_model("m.onnx", inputs, [("Conv", ["images", "w"], "maps", {}), choice], weights)
    cp.quantize("m.onnx", calib, "q.onnx")
    onnx.checker.check_model("q.onnx", full_check=True)
    assert sqnr("m.onnx", "q.onnx", [batch.astype("f2") for batch in cp.BatchStream(calib)]) > 30


def test_external_weights(calib):
    cp.quantize(residual("whole.onnx"), calib, "wanted.onnx")
    os.mkdir("parts")
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("whole.onnx"), "parts/m.onnx", **external)
    cp.quantize("parts/m.onnx", calib, "q.onnx")
    with pytest.raises(cp.CalibprepError, match="an input"):
        cp.quantize("parts/m.onnx", calib, "parts/weights")
    os.truncate("parts/weights", 2_100_000_000)
    with pytest.raises(cp.CalibprepError, match="2,000 MB at most"):
        cp.quantize("parts/m.onnx", calib, "never.onnx")
    os.remove("parts/weights")
    with pytest.raises(cp.CalibprepError, match="weights, which is missing"):
        cp.quantize("parts/m.onnx", calib, "never.onnx")
    stream = cp.BatchStream(calib)
    assert np.array_equal(results("q.onnx", stream), results("wanted.onnx", stream))


def test_a_head_like_yolov8s_keeps_its_rare_high_scores_and_its_box_layer_in_float():
    """Its class scores pass through one tensor with the boxes, which go on to another layer."""
    weights = random_weights(wb=(4, 3, 1, 1)) | {"parts": np.int64([4, 1])}
    weights |= {"ws": np.full((1, 3, 1, 1), 10, "f4"), "bs": np.float32([-26])}
    weights |= {"bins": np.arange(4, dtype="f4").reshape(1, 4, 1, 1)}
    nodes = [
        ("Conv", ["images", "wb"], "sides", {}),
        ("Conv", ["images", "ws", "bs"], "logits", {}),
        ("Concat", ["sides", "logits"], "both", {"axis": 1}),
        ("Split", ["both", "parts"], "of_boxes", {"axis": 1}),
        ("Softmax", ["of_boxes"], "shares", {"axis": 1}),
        ("Conv", ["shares", "bins"], "boxes", {}),
        ("Sigmoid", ["of_classes"], "scores", {}),
    ]
    inputs = {"images": [1, 3, 256, 256]}
    model = onnx.load(onnx_model("m.onnx", inputs, nodes, weights, outputs=["scores", "boxes"]))
    model.graph.node[3].output.append("of_classes")
    onnx.save(model, "m.onnx")
    tensors = np.random.default_rng(0).uniform(0, 1, (4, 3, 256, 256)).astype("f4")
    tensors[:, 1:] *= 0.5
    tensors[:, :, 0, 0] = 1  # the one object
    np.save("x.npy", tensors)
    assert cp.quantize("m.onnx", "x.npy", "q.onnx", float_layers=0).float_layers == ["to_boxes"]
    steps = {w.name: numpy_helper.to_array(w) for w in onnx.load("q.onnx").graph.initializer}
    assert (255 - int(steps["logits_zero_point"])) * steps["logits_scale"] > 3.9


def test_a_fixed_batch(calib):
    with pytest.warns(cp.CalibprepWarning, match="2 images of 12 dropped"):
        result = cp.quantize(classifier("m.onnx", (5, 3, 32, 32)), calib, "q.onnx")
    assert (result.calibration_samples, result.samples) == (10, 10)


def test_a_branch_reads_a_quantized_tensor(calib):
    def branch(kind):
        result = helper.make_tensor_value_info(kind, onnx.TensorProto.FLOAT, None)
        return helper.make_graph(
            [helper.make_node(kind, ["maps", "bias"], [kind])], kind, [], [result]
        )

    branches = {"then_branch": branch("Add"), "else_branch": branch("Sub")}
    constants = {"bias": np.float32(1), "yes": np.array(True)}
    onnx_model("m.onnx", IMAGES, [*HEAD, ("If", ["yes"], "out", branches)], WEIGHT | constants)
    cp.quantize("m.onnx", calib, "q.onnx")
    assert 30 < sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) < 80


def test_layers_inside_a_branch_are_said_to_stay_in_float(calib):
    name = "images_quantized"  # which is also what the quantized input would be called
    result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Conv", ["maps", "v"], [name])], "b", [], [result])
    choice = ("If", ["yes"], "out", {"then_branch": branch, "else_branch": branch})
    constants = {"v": np.ones((2, 8, 1, 1), "f4"), "yes": np.array(True)}
    onnx_model("m.onnx", IMAGES, [*HEAD, choice], WEIGHT | constants)
    problems = cp.quantize("m.onnx", calib, "q.onnx").problems
    assert any(p.code == "inner-layers" and "2 float layers" in p.message for p in problems)
    onnx.checker.check_model("q.onnx")


def test_a_channel_without_weights_keeps_its_bias(calib):
    weights = {"w": WEIGHT["w"].copy(), "b": np.full(8, 0.5, "f4")}
    weights["w"][0], weights["w"][1] = 0, 1e-20
    onnx_model("m.onnx", IMAGES, [("Conv", ["images", "w", "b"], "out", {})], weights)
    cp.quantize("m.onnx", calib, "q.onnx")
    assert results("q.onnx", cp.BatchStream(calib))[:, :2] == pytest.approx(0.5, abs=0.02)


def test_a_layer_beside_an_infinite_tensor_stays_in_float(calib):
    nodes = [*HEAD, ("Div", ["maps", "zero"], "wild", {}), ("Conv", ["wild", "v"], "out", {})]
    onnx_model(
        "m.onnx", IMAGES, nodes, WEIGHT | random_weights(v=(2, 8, 1, 1)) | {"zero": np.float32(0)}
    )
    result = cp.quantize("m.onnx", calib, "q.onnx")
    assert (result.float_layers, result.verdict) == (["to_out"], "cannot tell")


def test_what_comes_after_a_selection_is_not_judged(calib):
    nodes = [*HEAD, ("ArgMax", ["maps"], "best", {"axis": 1}), ("Cast", ["best"], "out", {"to": 1})]
    result = cp.quantize(onnx_model("m.onnx", IMAGES, nodes, WEIGHT), calib, "q.onnx")
    assert (result.verdict, result.outputs["out"].sqnr_db) == ("cannot tell", None)


def test_an_old_opset_whose_nodes_are_replaced(calib):
    nodes = [
        *HEAD,
        ("Upsample", ["maps", "factors"], "large", {}),
        ("Conv", ["large", "v"], "logits", {}),
        ("Softmax", ["logits"], "out", {"axis": 1}),
    ]
    weights = WEIGHT | random_weights(v=(4, 8, 1, 1)) | {"factors": np.float32([1, 1, 2, 2])}
    model = onnx.load(onnx_model("m.onnx", IMAGES, nodes, weights, opset=9))
    helper.set_model_props(model, {"names": "cat"})
    onnx.save(model, "m.onnx")
    assert cp.quantize("m.onnx", calib, "q.onnx").layers == 2
    written = onnx.load("q.onnx")
    assert [output.name for output in written.graph.output] == ["out"]
    assert written.metadata_props[0] == model.metadata_props[0]
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 30
    assert cp.calibrate("m.onnx", calib, "m.cache", tensorrt=8502).layers == 2


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 0.7), ("linear", 2)])
def test_a_raised_opset_never_changes_the_model_in_silence(calib, mode, factor):
    """Whether the converter gets these right depends on its version."""
    nodes = [*HEAD, ("Resize", ["maps", "factors"], "out", {"mode": mode})]
    weights = WEIGHT | {"factors": np.float32([1, 1, factor, factor])}
    onnx_model("m.onnx", IMAGES, nodes, weights, opset=10)
    try:
        cp.quantize("m.onnx", calib, "q.onnx")
    except cp.CalibprepError as cause:
        assert "without changing its output 'out'" in str(cause) and not Path("q.onnx").exists()
    else:
        assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 30


def test_a_made_up_name_is_never_that_of_another_node(calib):
    model = onnx.load(classifier("m.onnx"))
    model.graph.node[0].name, model.graph.node[2].name = "", "Conv_0"
    onnx.save(model, "m.onnx")
    result = cp.quantize("m.onnx", calib, "q.onnx", exclude="Conv_0")
    assert result.float_share == pytest.approx(451_584 / (194_400 + 451_584 + 80))


def test_an_excluded_batch_norm_keeps_the_layer_that_absorbs_it_in_float(calib):
    result = cp.quantize(residual("m.onnx"), calib, "q.onnx", exclude="to_normed", float_layers=0)
    assert result.float_layers == ["to_two"] and kernels("q.onnx")["QLinearConv"] == 3


@pytest.mark.parametrize(("channels", "in_float"), [(1, ["to_out"]), (2, [])])
def test_a_last_layer_that_costs_little_does_not_round_the_answers(calib, channels, in_float):
    """With one channel it has a 28th of the multiply-adds, and with two a 14th."""
    nodes = [*HEAD, ("Conv", ["maps", "v"], "out", {})]
    onnx_model("m.onnx", IMAGES, nodes, WEIGHT | random_weights(v=(channels, 8, 1, 1)))
    assert cp.quantize("m.onnx", calib, "q.onnx").float_layers == in_float
    values = np.unique(results("q.onnx", cp.BatchStream(calib)))
    assert (len(values) > 256) == bool(in_float)
    assert cp.quantize("m.onnx", calib, "q.onnx", float_layers=0).float_layers == []
