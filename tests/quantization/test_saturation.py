"""x86 without VNNI adds two 8-bit products in 16 bits. qemu gives us such a processor."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest
from drawing import onnx_model
from networks import results

import calibprep as cp

CHANNELS, SIDE = 12, 6
# Each layer's type, the tensor that it reads, its weights' shape and its attributes.
LAYERS = {
    "plain": ("Conv", "x", (16, 12, 3, 3), {}),
    "pointwise": ("Conv", "x", (16, 12, 1, 1), {}),
    "odd_groups": ("Conv", "x", (8, 3, 3, 3), {"group": 4}),
    "even_groups": ("Conv", "x", (8, 6, 3, 3), {"group": 2}),
    "doubling": ("Conv", "x", (24, 1, 3, 3), {"group": 12}),
    "depthwise": ("Conv", "x", (12, 1, 3, 3), {"group": 12}),
    "gemm": ("Gemm", "rows", (36, 8), {}),
    "turned_gemm": ("Gemm", "rows", (8, 36), {"transB": 1}),
    "matrix": ("MatMul", "rows", (36, 8), {}),
    "stack": ("MatMul", "x", (12, 6, 8), {}),
}

IN_THE_OLD_PROCESSOR = """
import json, numpy as np, onnxruntime
from calibprep.models.model import load_model
from calibprep.runtimes.onnx_runtime import saturates, session_for

feed = {"x": np.load("x.npy")[:1]}
found = {"saturates": saturates()}
for name in ("None", "7", "8"):
    found[name] = onnxruntime.InferenceSession(f"{name}.onnx").run(None, feed)[0].tolist()
for name, no_saturation in (("as it runs", False), ("unsaturated", True)):
    found[name] = session_for(load_model("8.onnx").graph, 1, no_saturation)(feed)["out"].tolist()
print(json.dumps(found))
"""


@pytest.fixture
def quantized():
    """Writes BITS.onnx for each choice of bits. Nearly all inputs are at the top of their range."""
    random = np.random.default_rng(0)
    weights = {"by_rows": np.int64([-1, 36]), "flat": np.int64([1, -1])}
    nodes = [("Reshape", ["x", "by_rows"], "rows", {})]
    for name, (kind, source, shape, attributes) in LAYERS.items():
        weights[f"{name}_w"] = random.uniform(-0.3, 1, shape).astype("f4")
        nodes.append((kind, [source, f"{name}_w"], name, attributes))
        nodes.append(("Reshape", [name, "flat"], f"{name}_flat", {}))
    nodes.append(("Concat", [f"{name}_flat" for name in LAYERS], "out", {"axis": 1}))
    onnx_model("m.onnx", {"x": [1, CHANNELS, SIDE, SIDE]}, nodes, weights)
    np.save("x.npy", random.uniform(0.9, 1, (8, CHANNELS, SIDE, SIDE)).astype("f4"))
    for bits in (None, 7, 8):
        result = cp.quantize("m.onnx", "x.npy", f"{bits}.onnx", float_layers=0, weight_bits=bits)
        assert result.layers == len(LAYERS)


def test_only_full_8_bit_weights_saturate_on_an_old_processor(program, quantized):
    if platform.machine() != "x86_64":
        pytest.skip("this Python is not for x86-64")
    command = [program("qemu-x86_64-static"), "-cpu", "Haswell", sys.executable]
    printed = subprocess.check_output([*command, "-c", IN_THE_OLD_PROCESSOR], text=True)
    found, feeds = json.loads(printed), [{"x": np.load("x.npy")[:1]}]

    def error(name, model):
        return np.abs(found[name] - results(model, feeds)).max()

    assert found["saturates"] and error("8", "8.onnx") > 1
    assert error("None", "None.onnx") < 1e-4 and error("7", "7.onnx") < 1e-4
    assert found["as it runs"] == found["8"] and error("unsaturated", "8.onnx") < 1e-4


@pytest.mark.tools
def test_only_full_8_bit_weights_saturate_in_openvino(quantized):
    """Its library, oneDNN, can be held to the instructions of an old processor."""
    pytest.importorskip("openvino")
    if platform.machine() != "x86_64":
        pytest.skip("this Python is not for x86-64")

    def error(bits):
        options = {"target": "openvino", "float_layers": 0, "weight_bits": bits}
        lines = cp.quantize("m.onnx", "x.npy", "q.onnx", **options).script
        lines += ["import numpy as np", "np.save('out', run({'x': np.load('x.npy')[:1]})['out'])"]
        held = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
        subprocess.run([sys.executable, "-c", "\n".join(lines)], env=held, check=True)
        exact = results("q.onnx", [{"x": np.load("x.npy")[:1]}], "disable_quant_qdq")
        return np.abs(np.load("out.npy") - exact).max()

    assert error(None) < 1e-3 and error(8) > 1


def test_the_default_gives_up_fewer_steps_than_7_bits(quantized):
    def largest_steps(bits):
        stored = {t.name: t for t in onnx.load(f"{bits}.onnx").graph.initializer}
        steps = {name: onnx.numpy_helper.to_array(stored[f"{name}_w_quantized"]) for name in LAYERS}
        return {name: np.abs(each).max() for name, each in steps.items()}

    default = largest_steps(None)
    assert set(largest_steps(7).values()) == {63} and set(largest_steps(8).values()) == {127}
    assert default.pop("depthwise") == 127 and min(default.values()) > 63
