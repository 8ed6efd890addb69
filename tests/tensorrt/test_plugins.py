"""Models that need a TensorRT plugin."""

import numpy as np
import onnx
import pytest
from drawing import onnx_model
from onnx import helper

import calibprep as cp
from calibprep.models.graph import refuse_plugins
from calibprep.models.model import load_model

HEAD = [
    ("Conv", ["images", "w"], "boxes", {}),
    ("Conv", ["images", "w"], "logits", {}),
    ("Sigmoid", ["logits"], "scores", {}),
]


def ending_in(kind, domain, after=("Identity", ["kept"], "out", {}), functions=()):
    nodes = [*HEAD, ("Add", ["boxes", "scores"], "kept", {}), after]
    weights = {"w": np.ones((3, 3, 1, 1), "f4")}
    model = onnx.load(onnx_model("it's.onnx", {"images": [1, 3, 32, 32]}, nodes, weights))
    model.graph.node[3].op_type, model.graph.node[3].domain = kind, domain
    del model.graph.value_info[:]
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    model.functions.extend(functions)
    onnx.save(model, "it's.onnx")
    return "it's.onnx"


def refuse(path):
    refuse_plugins(load_model(path).structure, path)


@pytest.mark.parametrize(
    ("kind", "domain"),
    [
        ("EfficientNMS_TRT", "TRT"),
        ("EfficientNMS_TRT", ""),
        ("TRTBatchedNMS", "mmdeploy"),
        ("YoloLayer", ""),
    ],
)
def test_the_advice_cuts_the_plugin_off(calib, kind, domain):
    path = ending_in(kind, domain)
    with pytest.raises(cp.CalibprepError, match=f"TensorRT plugin .* for {kind},") as raised:
        refuse(path)
    exec(raised.value.problem.hint.partition("In Python: ")[2])
    assert [output.name for output in onnx.load("cut.onnx").graph.output] == ["boxes", "scores"]
    assert "images" in cp.calibrate("cut.onnx", calib, "c", tensorrt=8502, float_layers=0).scales


def test_a_plugin_among_the_layers_cannot_be_cut_off():
    with pytest.raises(cp.CalibprepError, match="Layers follow it"):
        refuse(ending_in("DCNv2", "", after=("Conv", ["kept", "w"], "out", {})))


def test_what_onnx_runtime_runs_is_no_plugin():
    body = [helper.make_node("Add", ["a", "b"], ["c"])]
    own = helper.make_function("own", "Block", "ab", "c", body, [helper.make_opsetid("", 13)])
    known = [("Add", ""), ("BiasGelu", "com.microsoft"), ("Block", "own"), ("ImageScaler", "")]
    for kind, domain in known:
        refuse(ending_in(kind, domain, functions=[own]))
    with pytest.raises(cp.CalibprepError, match="Other"):
        refuse(ending_in("Other", "own", functions=[own]))
