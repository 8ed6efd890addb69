"""Weights behind links, and TFLite files that are damaged or stripped."""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from drawing import classifier

from calibprep.models.model import _describe_tflite, _load_weights, _parse_onnx
from calibprep.problems import UsageError
from calibprep.runtimes.model_file import Interpreter

LINKED = Path("snapshots/main/model.onnx")


def weights_of(model):
    return [onnx.numpy_helper.to_array(tensor).tolist() for tensor in model.graph.initializer]


@pytest.fixture
def cached():
    """A model as Hugging Face's cache keeps it, and its weights."""
    model = onnx.load(classifier("whole.onnx"))
    weights = weights_of(model)
    LINKED.parent.mkdir(parents=True)
    Path("blobs").mkdir()
    onnx.save(model, LINKED, save_as_external_data=True, location="weights", size_threshold=0)
    for file in list(LINKED.parent.iterdir()):
        file.rename(f"blobs/hash_of_{file.stem}")
        file.symlink_to(f"../../blobs/hash_of_{file.stem}")
    return weights


@pytest.mark.posix
def test_weights_that_are_linked_beside_the_model_are_read(cached):
    _load_weights(model := _parse_onnx(LINKED), LINKED)
    assert weights_of(model) == cached


@pytest.mark.posix
@pytest.mark.parametrize("location", ["outward", "../../private", "{}/private", "../main/weights"])
def test_a_model_cannot_name_another_file(cached, tmp_path, location):
    Path("private").write_bytes(Path("blobs/hash_of_weights").read_bytes())
    LINKED.with_name("outward").symlink_to("../../private")
    model = _parse_onnx(LINKED)
    tensor = model.graph.initializer[0]
    tensor.external_data[0].value = location.format(tmp_path)
    with pytest.raises((ValueError, onnx.checker.ValidationError)):
        _load_weights(model, LINKED)
    assert not tensor.raw_data


def tflite(names=(b"x", b"absolute", b"negative"), inputs=(0,), outputs=(1, 2)):
    model, graph = schema.ModelT(), schema.SubGraphT()
    graph.inputs, graph.outputs, graph.tensors, graph.operators = inputs, outputs, [], []
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    model.operatorCodes = []
    for name in names:
        graph.tensors.append(tensor := schema.TensorT())
        tensor.name, tensor.shape = name, [1, 2]
    for place, kind in enumerate([schema.BuiltinOperator.ABS, schema.BuiltinOperator.NEG]):
        model.operatorCodes.append(code := schema.OperatorCodeT())
        code.builtinCode = code.deprecatedBuiltinCode = kind
        graph.operators.append(step := schema.OperatorT())
        step.opcodeIndex, step.inputs, step.outputs = place, [0], [place + 1]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path("model.tflite").write_bytes(builder.Output())
    return Path("model.tflite")


@pytest.mark.parametrize(
    "damage",
    [{"names": (b"x", b"\xff", b"z")}, {"outputs": [-1]}, {"inputs": []}, {"outputs": []}],
)
def test_a_damaged_tflite_file_is_named(damage):
    with pytest.raises(UsageError) as raised:
        _describe_tflite(tflite(**damage))
    assert raised.value.problem.file == "model.tflite"


def test_outputs_of_one_name_are_all_kept():
    path = tflite(names=(b"x", b"y", b"y"))
    outputs = Interpreter(path)({"x": np.float32([[-1, 2]])})
    assert list(outputs) == [each.name for each in _describe_tflite(path).outputs]
    assert [values.tolist() for values in outputs.values()] == [[[1, 2]], [[1, -2]]]
