"""`quantize --for` RKNN, QNN and OpenVINO. scripts/check_quantizers.py runs the first two."""

import sys
from unittest import mock

import numpy as np
import onnx
import pytest
from drawing import ROOT
from networks import attention_on_maps, perceptron, residual, results
from printed import follow_printed_steps

import calibprep as cp
from calibprep.quantization.schemes import SCHEMES
from calibprep.targets.table import TAKE_MODELS

sys.path.append(str(ROOT / "scripts"))
from scoring import npus

DYNAMIC = {"images": ["batch", 3, "height", "width"]}


def sides(value):
    return [side.dim_value for side in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("target", ["rknn", "qnn"])
def test_an_npu_gets_a_fixed_size_with_its_shapes_folded(calib, target):
    cp.quantize(attention_on_maps("m.onnx", DYNAMIC), calib, "q.onnx", target=target)
    onnx.checker.check_model("q.onnx", full_check=True)
    graph = onnx.load("q.onnx").graph
    assert (sides(graph.input[0]), sides(graph.output[0])) == ([1, 3, 32, 32], [1, 16, 4, 4])
    assert "Shape" not in {node.op_type for node in graph.node}


def test_rknn_gets_all_of_an_attention_in_float(calib):
    def in_float(target):
        model = attention_on_maps("m.onnx")
        return set(cp.quantize(model, calib, "q.onnx", target=target, float_layers=0).float_layers)

    assert in_float("qnn") == {"to_alike", "to_mixed"}
    assert in_float("rknn") == {"to_alike", "to_mixed", "to_qkv", "to_places", "to_projected"}


def test_for_rknn_no_float_node_shares_its_input_with_an_int8_layer(calib):
    """The residual sum stays in float, since only float layers follow it."""
    options = {"target": "rknn", "float_layers": 0, "exclude": "to_three,to_out"}
    cp.quantize(residual("m.onnx"), calib, "q.onnx", **options)
    nodes = onnx.load("q.onnx").graph.node
    assert sorted(node.op_type for node in nodes if "small" in node.input) == ["Clip", "Conv"]


@pytest.mark.parametrize("network", [residual, perceptron])
def test_every_int8_product_of_an_npu_has_an_int8_result(calib, network):
    cp.quantize(network("m.onnx"), calib, "q.onnx", target="qnn", float_layers=0)
    nodes = onnx.load("q.onnx").graph.node
    rounded = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    products = {node.output[0] for node in nodes if node.op_type in ("Gemm", "MatMul")}
    assert products and products <= rounded


@pytest.mark.parametrize("target", ["rknn", "qnn", "openvino"])
def test_compare_simulates_the_form_that_the_file_records(calib, target):
    made = cp.quantize(residual("m.onnx"), calib, "q.onnx", target=target, float_layers=1)
    feeds = list(cp.BatchStream(calib))
    exact, rough = results("m.onnx", feeds), results("q.onnx", feeds, "disable_quant_qdq")
    sqnr = 10 * np.log10((exact**2).sum() / ((exact - rough) ** 2).sum())
    for result in (made, cp.compare("m.onnx", "q.onnx", calib)):
        assert result.outputs["out"].sqnr_db == pytest.approx(sqnr, abs=0.01)


def test_rknn_is_told_the_mean_and_std_in_pixels(photos):
    """With a stand-in for RKNN, which only notes its calls."""
    recipe = cp.Recipe(width=32, height=32, scale="1/255", mean=(0.2, 0.4, 0.6), std=0.5)
    result = cp.quantize(residual("m.onnx"), photos, "it's.onnx", target="rknn", recipe=recipe)
    api = mock.Mock()
    with mock.patch.dict(sys.modules, {"rknn": api, "rknn.api": api}):
        exec("\n".join(result.script), {})
    settings = api.RKNN().config.call_args.kwargs
    assert (settings["mean_values"], settings["std_values"]) == ([[51, 102, 153]], [[127.5] * 3])
    api.RKNN().load_onnx.assert_called_once_with("it's.onnx")


@pytest.mark.tools
def test_the_printed_steps_compare_the_model_in_openvino(calib):
    pytest.importorskip("openvino")
    residual("m.onnx", DYNAMIC)
    compared = follow_printed_steps(f"m.onnx {calib} -o q.onnx --for openvino")
    assert 30 < compared["outputs"]["out"]["sqnr_db"] < 60  # a float model would give more


@pytest.mark.parametrize("network", [residual, perceptron])
@pytest.mark.tools
def test_openvino_runs_every_layer_in_int8(calib, network):
    pytest.importorskip("openvino")
    cp.quantize(network("m.onnx"), calib, "q.onnx", target="openvino", float_layers=0)
    layers = list(npus.openvino_layers(npus.openvino_compiled("q.onnx", (1, 3, 32, 32))))
    assert len(layers) > 1 and all(is_int8 for _, is_int8 in layers)


def test_the_output_says_what_float_layers_counts(calib, cli):
    command = ["quantize", attention_on_maps("m.onnx"), calib, "-o", "q.onnx"]
    assert "--float-layers counts only the 1 " in cli(command, "--float-layers", "1").out


def test_every_tool_that_takes_models_has_a_form():
    assert tuple(SCHEMES) == TAKE_MODELS


def test_a_tool_named_to_the_wrong_command_is_sent_to_the_right_one(calib, cli):
    residual("m.onnx")
    said = cli(f"quantize m.onnx {calib} -o q.onnx --for hailo", status=2).err
    assert "calibprep build --for hailo" in " ".join(said.split())
    said = cli(f"convert {calib} -o other --for openvino", status=2).err
    assert "calibprep quantize --for openvino" in " ".join(said.split())
