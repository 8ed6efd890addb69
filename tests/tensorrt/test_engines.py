"""Every form that `quantize --for tensorrt` writes, built by NVIDIA's TensorRT for RTX.

The engines are never run, and no cache is loaded: it reads none.
"""

import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from downloading import download
from drawing import classifier, onnx_model
from networks import IMAGES, attention, detector, random_weights, residual
from onnx import helper

import calibprep as cp

pytestmark = pytest.mark.tools

VERSION = "1.7.1.116"
BUILDER = Path(__file__).with_name("engine_builder.py")
LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
STEM = [("Conv", ["images", "stem_weight"], "stem", {}), ("Relu", ["stem"], "x", {})]
ROWS = [("GlobalAveragePool", ["x"], "pooled", {}), ("Flatten", ["pooled"], "rows", {})]
PADDED = {"pads": [1, 1, 1, 1]}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14):
        pytest.skip("NVIDIA has no such wheel for this Python")
    folder = tmp_path_factory.mktemp("rtx")
    download(folder, *(f"tensorrt-rtx-cu12-{part}=={VERSION}" for part in ("libs", "bindings")))
    return folder


def after_a_stem(nodes, constants=None, opset=13, **sizes):
    """What writes a model in which these nodes read `x`, which has 16 channels."""
    weights = random_weights(stem_weight=(16, 3, 1, 1), **sizes) | (constants or {})
    return lambda path: onnx_model(path, IMAGES, [*STEM, *nodes], weights, opset=opset)


def in_float16(path):
    weights = random_weights(w0=(16, 3, 3, 3), b0=16, w1=(16, 16, 3, 3))
    nodes = [
        ("Conv", ["images", "w0", "b0"], "stem", {}),
        ("Relu", ["stem"], "x", {}),
        ("Conv", ["x", "w1"], "out", {}),
    ]
    halved = {name: array.astype("f2") for name, array in weights.items()}
    return onnx_model(path, {"images": ("float16", IMAGES["images"])}, nodes, halved)


def with_a_function(path):
    model = onnx.load(after_a_stem([("Conv", ["x", "w"], "out", {})], w=(8, 16, 1, 1))(path))
    body, call = helper.make_node("Conv", ["a", "b"], ["c"], "inner"), model.graph.node[-1]
    call.op_type, call.domain, model.ir_version = "Block", "own", 8
    block = helper.make_function("own", "Block", "ab", "c", [body], model.opset_import)
    model.functions.append(block)
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, path)
    return path


MODELS = {
    "residual": residual,
    "detector": detector,
    "attention": attention,
    "dynamic": lambda path: residual(path, {"images": ["n", 3, "h", "w"]}),
    "old opset": lambda path: classifier(path, opset=11),
    "new opset": lambda path: classifier(path, opset=21),
    "float16": in_float16,
    "local function": with_a_function,
    "grouped": after_a_stem(
        [
            ("Conv", ["x", "each"], "depthwise", {"group": 16, **PADDED}),
            ("Conv", ["depthwise", "some"], "grouped", {"group": 4, **PADDED}),
            ("Conv", ["grouped", "all"], "out", {"dilations": [2, 2], "strides": [2, 2]}),
        ],
        each=(16, 1, 3, 3),
        some=(16, 4, 3, 3),
        all=(8, 16, 3, 3),
    ),
    "shared weights": after_a_stem(
        [
            ("Conv", ["x", "w"], "once", PADDED),
            ("Concat", ["x", "once"], "both", {"axis": 2}),
            ("Conv", ["both", "w"], "out", {}),
        ],
        w=(16, 16, 3, 3),
    ),
    "transposed": after_a_stem(
        [
            ("ConvTranspose", ["x", "w"], "larger", {"strides": [2, 2]}),
            ("ConvTranspose", ["larger", "each"], "largest", {"group": 8}),
            ("Conv", ["largest", "last"], "out", {}),
        ],
        w=(16, 8, 2, 2),
        each=(8, 1, 2, 2),
        last=(4, 8, 1, 1),
    ),
    "one axis": after_a_stem(
        [("Reshape", ["x", "shape"], "line", {}), ("Conv", ["line", "w"], "out", {})],
        {"shape": np.int64([1, 16, -1])},
        w=(8, 16, 3),
    ),
    "three axes": after_a_stem(
        [("Reshape", ["x", "shape"], "clip", {}), ("Conv", ["clip", "w"], "out", {})],
        {"shape": np.int64([1, 16, 4, 16, 16])},
        w=(8, 16, 3, 3, 3),
    ),
    "gemm": after_a_stem(
        [
            *ROWS,
            ("Gemm", ["rows", "w0", "b"], "plain", {}),
            ("Gemm", ["plain", "w1", "b"], "out", {"alpha": 0.5, "beta": 2.0, "transB": 1}),
        ],
        w0=(16, 32),
        w1=(32, 32),
        b=32,
    ),
    "batched weights": after_a_stem([("MatMul", ["x", "w"], "out", {})], w=(16, 32, 8)),
}


def int8_in_engine(libraries, path):
    """The model's layers, and those whose data and weights the engine takes in 8 bits."""
    done = subprocess.run(
        [sys.executable, BUILDER, libraries, path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    layers = {node.name for node in onnx.load(path).graph.node if node.op_type in LAYER_TYPES}
    return layers, {
        node
        for layer in json.loads(done.stdout)
        if layer["kind"] != "kgen" and layer["types"].count("Int8") >= 2
        for node in layers.intersection(layer["nodes"])
    }


def check(libraries, model, data, **options):
    result = cp.quantize(model, data, "int8.onnx", target="tensorrt", **options)
    layers, in_int8 = int8_in_engine(libraries, "int8.onnx")
    assert layers - in_int8 == set(result.float_layers)
    assert len(in_int8) == result.layers > 0


@pytest.mark.parametrize("form", MODELS)
def test_the_layers_that_we_call_int8_are_so_in_the_engine(libraries, calib, form):
    check(libraries, MODELS[form]("m.onnx"), calib, float_layers=0)


@pytest.mark.parametrize("options", [{"float_layers": 2}, {"float_layers": 0, "exclude": "to_two"}])
def test_float_layers_stay_so(libraries, calib, options):
    check(libraries, residual("m.onnx"), calib, **options)


def test_a_float_model_has_no_int8_layer(libraries):
    layers, in_int8 = int8_in_engine(libraries, residual("m.onnx"))
    assert len(layers) == 5 and not in_int8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("yolox_nano", cp.Recipe.preset("yolox", width=416, height=416)),
        ("yolo11n", cp.Recipe.preset("ultralytics", width=32, height=32)),
        ("retinaface_mnet", cp.Recipe(width=32, height=32, scale=1)),
    ],
)
def test_real_models(libraries, data, name, recipe):
    cp.build(data / "coco/images", "set", recipe, count=2)
    # An engine lacks the branches that lead to no output, and RetinaFace's file has some.
    model = onnx.shape_inference.infer_shapes(onnx.load(data / f"models/{name}.onnx"))
    inputs, outputs = (
        [end.name for end in ends] for ends in (model.graph.input, model.graph.output)
    )
    onnx.save(onnx.utils.Extractor(model).extract_model(inputs, outputs), "m.onnx")
    check(libraries, "m.onnx", "set", float_layers=0)
