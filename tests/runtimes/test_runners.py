"""Model files and functions as the second model."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import codes, onnx_model
from pairs import heads, outputs_of, paired, random_images

from calibprep.models.model import load_model
from calibprep.problems import DataError, UsageError
from calibprep.runtimes import open_runner
from calibprep.runtimes.model_file import ModelRunner

IMAGES = random_images()


def identity(path="float.onnx", shape=(1, 3, 8, 8), dtype="float32"):
    return onnx_model(path, {"images": (dtype, list(shape))})


def tflite_relu(path, dtype="float32", scale=None, zero_point=0, shape=(1, 8, 8, 3)):
    """LiteRT has no wheel for some Pythons."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    import flatbuffers

    def tensor(name):
        made = schema.TensorT()
        made.name, made.shape = name, list(shape)
        made.type = getattr(schema.TensorType, dtype.upper())
        if scale:
            made.quantization = schema.QuantizationParametersT()
            made.quantization.scale, made.quantization.zeroPoint = [scale], [zero_point]
        return made

    code, operator, graph = schema.OperatorCodeT(), schema.OperatorT(), schema.SubGraphT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.RELU
    operator.inputs = graph.inputs = [0]
    operator.outputs = graph.outputs = [1]
    graph.tensors, graph.operators = [tensor("serving_default_x:0"), tensor("Identity")], [operator]
    model = schema.ModelT()
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT()]
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    Path(path).write_bytes(builder.Output())
    return path


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("float32", None, 0), ("int8", 1 / 255, -128), ("uint8", 1 / 128, 100), ("int16", 1e-4, 0)],
)
@pytest.mark.parametrize("batch_size", [1, 4])
def test_tflite_is_converted_by_its_own_scales(dtype, scale, zero_point, batch_size):
    second = tflite_relu("second.tflite", dtype, scale, zero_point)
    result = paired(identity(shape=(batch_size, 3, 8, 8)), second, IMAGES, batch_size)
    result.assert_equal(0.51 * (scale or 0))
    assert "'images' was transposed to channels last" in result.notes
    assert ("own scales" in result.notes) == bool(scale)
    assert result.problems == []


def test_tflite_can_be_the_float_model():
    reference = tflite_relu("float.tflite")
    images = {"serving_default_x:0": IMAGES.transpose(0, 2, 3, 1)}
    paired(reference, identity("second.onnx"), images).assert_equal()


def test_an_integer_input_for_other_values_is_named():
    second = tflite_relu("second.tflite", "int8", 1 / 255, -128)
    (problem,) = paired(identity(), second, 2 * IMAGES - 1).problems
    assert problem.code == "input-clipped"
    assert "from 0 to 1, which cuts off 4" in problem.message


def test_the_shared_tflite_files_give_what_a_plain_loop_gives(data):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    path, images = data / "models/mobilenet_v1_int8.tflite", random_images(2, (3, 128, 128))
    result = paired(data / "models/mobilenet_v1.onnx", path, images)
    plain = litert.Interpreter(str(path))
    plain.allocate_tensors()
    (input,), (output,) = plain.get_input_details(), plain.get_output_details()
    for image, found in zip(images, result.candidate, strict=True):
        steps = np.rint(image.transpose(1, 2, 0) / input["quantization"][0]) - 128
        plain.set_tensor(input["index"], steps.astype("i1")[None])
        plain.invoke()
        expected = (plain.get_tensor(output["index"]) + 128.0) / 256
        np.testing.assert_array_equal(found["predictions"], expected)


def test_an_onnx_model_with_integer_ends_is_converted_by_its_own_scales():
    weights = {"scale": np.array(1 / 200, "f4"), "zero": np.array(20, "u1")}
    nodes = [
        ("DequantizeLinear", ["images", "scale", "zero"], "values", {}),
        ("QuantizeLinear", ["values", "scale", "zero"], "out", {}),
    ]
    second = onnx_model("second.onnx", {"images": ("uint8", [1, 3, 8, 8])}, nodes, weights)
    result = paired(identity(), second, IMAGES)
    result.assert_equal(0.51 / 200)
    assert result.problems == []


def test_a_float16_model_gets_float16():
    paired(identity(), identity("second.onnx", dtype="float16"), IMAGES).assert_equal(1e-3)


def test_inputs_with_other_names_are_found():
    def difference(path, inputs, left, right):
        shapes = {name: [1, 3, 8, 8] for name in inputs}
        return onnx_model(path, shapes, [("Sub", [left, right], "out", {})])

    model = difference("float.onnx", ["left", "right"], "left", "right")
    second = difference("second.onnx", ["in_right:0", "in_left:0"], "in_left:0", "in_right:0")
    result = paired(model, second, {"left": IMAGES, "right": IMAGES**2})
    result.assert_equal()
    assert "'left' to 'in_left:0'" in result.notes


@pytest.mark.parametrize(
    ("inputs", "shown"),
    [
        ({"images": [1, 3, 16, 16]}, "1x3x16x16 float32"),
        ({"images": [8, 3, 8, 8]}, "8x3x8x8 float32"),
        ({"images": ("uint8", [1, 8, 8, 3])}, "1x8x8x3 uint8"),
        ({"images": [1, 3, 8, 8], "sizes": [1, 2]}, "'sizes' is 1x2"),
    ],
)
def test_other_inputs_are_refused_with_both_sides(inputs, shown):
    with pytest.raises(DataError) as caught:
        paired(identity(), onnx_model("second.onnx", inputs), IMAGES)
    problem = caught.value.problem
    assert (problem.code, problem.file) == ("other-inputs", "second.onnx")
    assert shown in problem.message and "'images' (1x3x8x8 float32)" in problem.message


def test_a_model_that_does_not_load_or_run_is_named():
    unknown = onnx.load(identity("unknown.onnx"))
    unknown.graph.node[0].op_type = "NoSuchOperator"
    onnx.save(unknown, "unknown.onnx")
    nodes, weights = [("Reshape", ["images", "shape"], "out", {})], {"shape": np.int64([5, 7])}
    onnx_model("failing.onnx", {"images": [1, 3, "h", "w"]}, nodes, weights)
    for second in ("unknown.onnx", "failing.onnx"):
        with pytest.raises(DataError, match="ONNX Runtime failed") as caught:
            paired(identity(), second, IMAGES)
        assert (caught.value.problem.code, caught.value.problem.file) == ("model-failed", second)


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_each_of_several_threads_gets_its_own_outputs(kind):
    shape = (1, 128, 128, 3)
    path = identity("b.onnx", shape) if kind == "onnx" else tflite_relu("b.tflite", shape=shape)
    like = load_model(identity(shape=(1, 3, 128, 128)))
    runner = ModelRunner(load_model(path), like, at_once=2)

    def values_for(number):
        [output] = runner.run({"images": np.full((1, 3, 128, 128), number, "f4")}, [0]).values()
        return np.unique(output).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(values_for, range(200))) == [[number] for number in range(200)]
    assert runner.notes == ["The input 'images' was transposed to channels last."]


@pytest.mark.parametrize("name", ["model.rknn", "model.engine", "outputs.npy"])
def test_a_file_of_another_runtime_is_told_the_ways(name):
    Path(name).write_bytes(b"RKNN" + bytes(range(200)))
    with pytest.raises(UsageError, match=r"no ONNX or TFLite model.*FILE\.py:FUNCTION"):
        open_runner(name)


def test_a_function_gets_each_sample_once_with_a_batch_axis():
    seen, buffer = [], np.zeros((1, 3, 8, 8), "f4")

    def engine(inputs):
        seen.append(inputs["images"].copy())
        buffer[:] = inputs["images"]
        inputs["images"][:] = 0
        return {"out": buffer}

    paired(identity(shape=(4, 3, 8, 8)), engine, IMAGES, 4).assert_equal()
    np.testing.assert_array_equal(np.stack(seen), IMAGES[:, None])


def test_a_function_in_a_file_may_change_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    os.mkdir("vendor")
    code = "import os\nos.chdir('vendor')\ndef run(inputs):\n    return {'y': inputs['images']}"
    Path("vendor/board.py").write_text(code)
    before = os.getcwd()
    paired(identity(), "vendor/board.py:run", IMAGES).assert_equal()
    assert os.getcwd() == before


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda inputs: inputs["input"], "raised KeyError for sample 0: 'input'"),
        (lambda inputs: sys.exit(3), "raised SystemExit"),
        (lambda inputs: None, "returned None"),
        (lambda inputs: [inputs["images"]], "of type list"),
        (lambda inputs: {}, "an empty dict"),
        (lambda inputs: {"out": "cat"}, "of type str as 'out'"),
        (lambda inputs: {"out": [[1], [2, 3]]}, "of type list as 'out'"),
    ],
)
def test_a_function_that_fails_or_returns_another_form_is_named(function, said):
    with pytest.raises(DataError, match=said) as caught:
        paired(identity(), function, IMAGES)
    assert codes([caught.value.problem]) == ["function-failed"]


def test_the_float_model_gives_what_onnx_runtime_gives():
    found = open_runner(heads()).run({"images": IMAGES[:1]}, [0])
    np.testing.assert_equal(found, outputs_of("float.onnx", IMAGES[:1])[0])
