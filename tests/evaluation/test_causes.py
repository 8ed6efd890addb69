"""Each cause of a loss is named when it is there, and no other with it."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import colours
import numpy as np
import onnx
import onnxruntime
import pytest
from drawing import codes, onnx_model, write_photos
from packaging.version import Version
from PIL import Image, ImageOps

import calibprep as cp

CAUSES = {
    *"input-clipped input-coarse mixed-output other-preprocessing other-units".split(),
    *"outputs-stuck quantized-again weights-saturate".split(),
}
RECIPE = cp.Recipe(width=64, height=64, scale=1 / 255, mean=0.4, std=0.5)
RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.normal(0, 1, (12, 3, 16, 16)).astype("f4")


def named(result):
    """The causes. Each must stand beside the verdict too."""
    found = [problem for problem in result.problems if problem.code in CAUSES]
    assert len([r for r in result.reasons if r.startswith("Cause:")]) == len(set(codes(found)))
    return found


def rounding(tensor, result, step, zero_point):
    terms = [f"{result}_step", f"{result}_zero"]
    nodes = [
        ("QuantizeLinear", [tensor, *terms], f"{result}_steps", {}),
        ("DequantizeLinear", [f"{result}_steps", *terms], result, {}),
    ]
    return nodes, dict(zip(terms, (np.float32(step), np.uint8(zero_point)), strict=True))


def classifier(path, step=None, zero_point=0):
    """With a step, it rounds its float input first."""
    nodes, weights = rounding("images", "held", step, zero_point) if step else ([], {})
    nodes += [
        ("Conv", ["held" if step else "images", "w"], "maps", {"strides": [16, 16]}),
        ("GlobalMaxPool", ["maps"], "peaks", {}),
        ("Flatten", ["peaks"], "logits", {}),
        ("Softmax", ["logits"], "out", {}),
    ]
    weights["w"] = FILTERS / 8
    return onnx_model(path, {"images": [1, 3, 64, 64]}, nodes, weights)


def board(model, before=lambda x: x, after=lambda y: y):
    session = onnxruntime.InferenceSession(model)

    def run(feed):
        run.calls += 1
        (out,) = session.run(None, {"images": np.array(before(feed["images"]), "f4")})
        return {"result": np.float32(after(out))}

    run.calls = 0
    return run


def compared(second, model="float.onnx", recipe=RECIPE):
    return cp.compare(model, second, "photos", recipe=recipe)


@pytest.fixture
def photos():
    write_photos(Path("photos"), 24)
    classifier("float.onnx")


def noisy(values):
    return values * np.random.default_rng(1).normal(1, 0.03, values.shape)


@pytest.mark.parametrize(
    ("before", "word"),
    [
        (lambda x: x[:, ::-1].copy(), "BGR"),
        (lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape), "NHWC"),
        (lambda x: x.reshape(1, 64, 64, 3).transpose(0, 3, 1, 2).copy(), "NHWC"),
        (lambda x: (x * 0.5 + 0.4) * 255, "not normalised"),
        (lambda x: x * 0.5 + 0.4, "without the mean"),
    ],
)
def test_a_board_that_is_fed_otherwise(photos, before, word):
    function = board("float.onnx", before, noisy)
    (cause,) = named(compared(function))
    assert cause.code == "other-preprocessing" and word in cause.message
    assert function.calls == 24


def test_a_board_that_normalises_twice(photos):
    (cause,) = named(compared(board("float.onnx", lambda x: (x / 255 - 0.4) / 0.5)))
    assert cause.code == "other-preprocessing" and "twice" in cause.message


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


@pytest.mark.parametrize(
    ("after", "word"),
    [(np.log, "logits"), (lambda y: np.round(y * 255) - 128, "steps"), (softmax, "softmax")],
)
def test_outputs_in_other_units(photos, after, word):
    (cause,) = named(compared(board("float.onnx", after=after)))
    assert cause.code == "other-units" and word in cause.message


def test_a_stale_buffer_in_saved_outputs(photos):
    cp.build("photos", "set", RECIPE, format="npy")
    Path("outputs").mkdir()
    for number in range(24):
        np.save(f"outputs/{number}.npy", np.float32([softmax(np.arange(12))]))
    assert codes(named(cp.compare("float.onnx", "outputs", "set"))) == ["outputs-stuck"]


@pytest.mark.parametrize(
    ("step", "zero_point", "expected"),
    [(1 / 255, 0, ["input-clipped"]), (1, 128, ["input-coarse"]), (2 / 255, 102, [])],
)
def test_the_range_behind_a_float_input(photos, step, zero_point, expected):
    assert codes(named(compared(classifier("int8.onnx", step, zero_point)))) == expected


def test_a_clipped_input_behind_a_function(photos):
    result = compared(board(classifier("int8.onnx", 1 / 255)))
    assert codes(named(result)) == ["input-clipped"]


def test_the_range_behind_a_tflite_models_float_input(photos):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers

    graph, model = schema.SubGraphT(), schema.ModelT()
    graph.tensors = [schema.TensorT() for _ in range(3)]
    for tensor, name in zip(graph.tensors, ("images", "steps", "out"), strict=True):
        tensor.name, tensor.shape = name, [1, 64, 64, 3]
    steps = graph.tensors[1]
    steps.type, steps.quantization = schema.TensorType.INT8, schema.QuantizationParametersT()
    steps.quantization.scale, steps.quantization.zeroPoint = [1 / 255], [-128]
    graph.inputs, graph.outputs, graph.operators, model.operatorCodes = [0], [2], [], []
    for place, kind in enumerate(("QUANTIZE", "DEQUANTIZE")):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
        operator.opcodeIndex, operator.inputs, operator.outputs = place, [place], [place + 1]
        model.operatorCodes.append(code)
        graph.operators.append(operator)
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    Path("int8.tflite").write_bytes(builder.Output())
    (cause,) = named(compared("int8.tflite", onnx_model("same.onnx", {"images": [1, 3, 64, 64]})))
    assert cause.code == "input-clipped" and "holds values from 0 to 1" in cause.message


@pytest.mark.parametrize("is_a_file", [True, False])
def test_scores_that_share_a_scale_with_boxes(is_a_file):
    colours.coco("photos")
    model = onnx.load(colours.detector("float.onnx"))
    model.graph.node[-1].output[0] = "joined"
    nodes, weights = rounding("joined", "out", 1.7, 0)
    model.graph.node.extend(onnx.helper.make_node(op, ins, [out]) for op, ins, out, _ in nodes)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, "int8.onnx")
    second = "int8.onnx" if is_a_file else board("int8.onnx")
    result = compared(second, recipe=cp.Recipe(width=64, height=64, scale=1 / 255))
    assert codes(named(result)) == ["mixed-output"]


def test_lost_scores_beside_exact_boxes_are_not_called_mixed():
    colours.coco("photos")
    boxes_only = np.float32([1] * 4 + [0] * 3)[:, None]
    second = board(colours.detector("float.onnx"), after=lambda y: y * boxes_only)
    result = compared(second, recipe=cp.Recipe(width=64, height=64, scale=1 / 255))
    assert result.verdict == "broken" and "mixed-output" not in codes(result.problems)


def test_a_float_layer_that_the_runtime_quantizes_again(photos):
    """One huge filter, which nothing uses, leaves the others no steps under a shared scale."""
    filters = np.concatenate([FILTERS / 8, 1000 * FILTERS[:1]])
    weights = {"w": filters, "first": np.arange(12)}
    rest = [
        ("Gather", ["maps", "first"], "used", {"axis": 1}),
        ("GlobalMaxPool", ["used"], "peaks", {}),
        ("Flatten", ["peaks"], "logits", {}),
        ("Softmax", ["logits"], "out", {}),
    ]
    inputs, strides = {"images": [1, 3, 64, 64]}, {"strides": [16, 16]}
    onnx_model("float.onnx", inputs, [("Conv", ["images", "w"], "maps", strides), *rest], weights)
    before, terms = rounding("images", "held", 2 / 255, 102)
    after, more = rounding("sums", "maps", 0.1, 128)
    nodes = [*before, ("Conv", ["held", "w"], "sums", strides), *after, *rest]
    result = compared(onnx_model("int8.onnx", inputs, nodes, weights | terms | more))
    if Version(onnxruntime.__version__) < Version("1.21"):  # which leaves the layer in float
        assert named(result) == []
        return
    (cause,) = named(result)
    assert cause.code == "quantized-again" and "to_sums" in cause.message
    assert result.worst_layers == []


def test_saturation_is_named_on_an_old_processor(program, photos):
    if platform.machine() != "x86_64":
        pytest.skip("this Python is not for x86-64")
    cp.build("photos", "set", RECIPE, format="npy")
    weights = {"w": np.sign(FILTERS) / 8}
    nodes = [("Conv", ["images", "w"], "maps", {"strides": [16, 16]}), ("Relu", ["maps"], "on", {})]
    nodes += [("Conv", ["on", "mix"], "out", {})]
    weights["mix"] = np.eye(12, dtype="f4")[..., None, None]
    onnx_model("float.onnx", {"images": [1, 3, 64, 64]}, nodes, weights)
    cp.quantize("float.onnx", "set", "int8.onnx", float_layers=0, weight_bits=8)
    script = """
import json, calibprep as cp
results = [cp.compare("float.onnx", "int8.onnx", "set", no_saturation=n) for n in (False, True)]
print(json.dumps([[problem.code for problem in each.problems] for each in results]))
"""
    command = [program("qemu-x86_64-static"), "-cpu", "Haswell", sys.executable, "-c", script]
    as_it_runs, unsaturated = json.loads(subprocess.check_output(command))
    assert CAUSES & {*as_it_runs} == {"weights-saturate"} and not CAUSES & {*unsaturated}


def test_plain_noise_has_no_cause_and_gets_the_general_advice(photos):
    random = np.random.default_rng(2)
    result = compared(board("float.onnx", lambda x: x + random.normal(0, 1, x.shape)))
    (verdict,) = (each for each in result.problems if each.code.startswith("int8-"))
    assert named(result) == [] and "--for" in verdict.hint and "rknn" in verdict.hint


def test_no_cause_is_tried_for_a_sound_model(photos, monkeypatch):
    monkeypatch.setattr("calibprep.comparison.proved_causes", pytest.fail)
    assert compared(board("float.onnx")).verdict == "sound"


def test_one_sample_alone_proves_no_other_input(photos):
    write_photos(Path("few"), 8)
    for number, path in enumerate(sorted(Path("few").iterdir())):
        grey = Image.open(path).convert("L")  # swapping does nothing to a grey photo
        ImageOps.colorize(grey, "black", "white" if number else "red").save(path)
    noise = np.random.default_rng(1)
    run = board("float.onnx", lambda x: x[:, ::-1], lambda y: y * noise.uniform(0.99, 1, y.shape))
    result = cp.compare("float.onnx", run, "few", recipe=RECIPE)
    assert result.verdict != "sound"
    assert named(result) == []
