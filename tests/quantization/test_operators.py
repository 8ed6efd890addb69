"""What is counted as INT8 runs in INT8, and all other work is counted as float."""

import numpy as np
import onnx
import onnxruntime
import pytest
from drawing import onnx_model
from networks import IMAGES, kernels, random_weights, results, sqnr
from onnx import helper
from packaging.version import Version

import calibprep as cp

INT8_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")
WEIGHTS = random_weights(w=(4, 3, 1, 1), v=(4, 4, 1, 1), matrix=(1024, 1024), bias=1024)
WEIGHTS |= random_weights(row=(1, 1024), table=(4, 1024), stack=(1, 1024, 1024), one=1)
WEIGHTS |= {"rows": np.int64([4, 1024]), "maps": np.int64([1, 4, 32, 32])}
WEIGHTS |= {"twice": np.float32([1, 1, 2, 2]), "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1])}
WINDOW = {"kernel_shape": [2, 2]}


def between_two_layers(*nodes, opset=19):
    """The nodes lead from `a` to `b`."""
    first, last = ("Conv", ["images", "w"], "a", {}), ("Conv", ["b", "v"], "out", {})
    return onnx_model("m.onnx", IMAGES, [first, *nodes, last], WEIGHTS, opset=opset)


def on_rows(kind, *others, **attributes):
    return [
        ("Reshape", ["a", "rows"], "flat", {}),
        (kind, ["flat", *others], "middle", attributes),
        ("Reshape", ["middle", "maps"], "b", {}),
    ]


@pytest.mark.parametrize(
    ("nodes", "in_float"),
    [
        ([("ConvTranspose", ["a", "v"], "b", {})], ["to_b"]),
        (on_rows("Gemm", "matrix", "bias", alpha=0.5), ["to_middle"]),
        (on_rows("Gemm", "matrix", "bias", beta=2.0), ["to_middle"]),
        (on_rows("Gemm", "matrix", "table"), ["to_middle"]),
        (on_rows("Gemm", "matrix", "flat"), ["to_middle"]),
        (on_rows("Gemm", "matrix", "row"), []),
        (on_rows("Gemm", "matrix", "one"), []),
        (on_rows("Gemm", "matrix", transB=1), []),
        (on_rows("MatMul", "stack"), []),
        ([("AveragePool", ["a"], "b", WINDOW | {"dilations": [1, 1]})], []),
        ([("AveragePool", ["a"], "b", WINDOW | {"dilations": [2, 2]})], []),
        ([("AveragePool", ["a"], "b", WINDOW | {"auto_pad": "SAME_LOWER"})], []),
        ([("MaxPool", ["a"], "b", WINDOW | {"dilations": [2, 2]})], []),
        ([("Resize", ["a", "", "twice"], "b", {"mode": "linear", "antialias": 1})], []),
        (
            [
                ("DepthToSpace", ["a"], "c", {"blocksize": 2}),
                ("Concat", ["c"] * 4, "b", {"axis": 1}),
            ],
            [],
        ),
    ],
)
def test_the_count_is_that_of_onnx_runtimes_own_kernels(calib, nodes, in_float):
    result = cp.quantize(between_two_layers(*nodes), calib, "q.onnx", float_layers=0)
    run = kernels("q.onnx")
    assert (result.float_layers, result.layers) == (in_float, sum(run[k] for k in INT8_KERNELS))
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 28


def test_a_cubic_resize_stays_in_float(calib):
    model = between_two_layers(("Resize", ["a", "", "twice"], "b", {"mode": "cubic"}))
    if Version(onnxruntime.__version__) < Version("1.22"):
        # It moves the channels last for its 8-bit layers, and then refuses its own Resize.
        with pytest.raises(cp.CalibprepError, match="'Cubic' mode only support"):
            cp.quantize(model, calib, "q.onnx", float_layers=0)
        return
    result = cp.quantize(model, calib, "q.onnx", float_layers=0)
    assert (result.float_layers, result.layers, kernels("q.onnx")["QLinearConv"]) == ([], 2, 2)
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 28


def test_for_tensorrt_a_convtranspose_stays_in_float(calib):
    model = between_two_layers(("ConvTranspose", ["a", "v"], "b", {}))
    result = cp.quantize(model, calib, "q.onnx", target="tensorrt", float_layers=0)
    assert (result.float_layers, result.float_share) == (["to_b"], pytest.approx(16 / 44))
    nodes = onnx.load("q.onnx").graph.node
    assert [node.input for node in nodes if node.name == "to_b"] == [["a", "v"]]


@pytest.mark.parametrize("before", [("Pad", ["a", "pads"]), ("Dropout", ["a"])])
def test_a_float_layer_stays_so_when_the_node_before_it_is_optimised_away(calib, before):
    model = between_two_layers((*before, "c", {}), ("Conv", ["c", "v"], "b", {}))
    cp.quantize(model, calib, "q.onnx", exclude="to_b", float_layers=0)
    run = kernels("q.onnx")
    assert (run["QLinearConv"], run["Conv"]) == (2, 1)


def with_functions(*, has_own_layers=True):
    """Two calls of a block of two layers."""
    steps = [
        helper.make_node("Conv", ["x", "k"], ["c"]),
        helper.make_node("Relu", ["c"], ["r"]),
        helper.make_node("Conv", ["r", "k"], ["y"]),
    ]
    opset = helper.make_opsetid("", 13)
    block = helper.make_function("own", "Block", ["x", "k"], ["y"], steps, [opset])
    outer = ("Conv", ["b", "k"]) if has_own_layers else ("Neg", ["b"])
    nodes = [("Add", ["images", "k"], "a", {}), ("Add", ["a", "k"], "b", {}), (*outer, "out", {})]
    weights = {"k": np.abs(random_weights(k=(3, 3, 1, 1))["k"])}
    model = onnx.load(onnx_model("m.onnx", IMAGES, nodes, weights))
    for call in model.graph.node[:2]:
        call.op_type, call.domain = "Block", "own"
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.functions.append(block)
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.ir_version = 8
    onnx.save(model, "m.onnx")
    return "m.onnx"


def test_layers_in_local_functions_are_quantized(calib):
    result = cp.quantize(with_functions(has_own_layers=False), calib, "q.onnx", float_layers=0)
    assert result.layers == kernels("q.onnx")["QLinearConv"] == 4
    assert sqnr("m.onnx", "q.onnx", cp.BatchStream(calib)) > 30
    result = cp.quantize("m.onnx", calib, "q.onnx", float_layers=0, exclude="to_b")
    assert (result.layers, result.float_share) == (2, 0.5)


def test_a_cache_cannot_name_what_lies_in_a_function_so_that_is_counted_as_float(calib):
    result = cp.calibrate(with_functions(), calib, "m.cache", tensorrt="10.3.0")
    assert list(result.scales) == ["images", "a", "b", "out"]
    assert (result.layers, result.float_share) == (1, pytest.approx(4 / 5))


STATES = [
    ("Reshape", ["a", "steps"], "sequence", {}),
    ("LSTM", ["sequence", "gates", "loops"], "middle", {"hidden_size": 8}),
]
FUSED = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("nodes", "multiply_adds"),
    [
        (STATES, 128 * 4 * 8 * (32 + 8)),
        (on_rows("Einsum", "matrix", equation="...j, jk -> ...k")[:2], 4 * 1024 * 1024),
        (on_rows("FusedMatMul", "matrix", **FUSED)[:2], 4 * 1024 * 1024),
        ([("FusedConv", ["a", "v"], "middle", FUSED | {"activation": "Relu"})], 1024 * 4 * 4),
    ],
)
def test_work_outside_the_layers_is_counted_as_float(calib, nodes, multiply_adds):
    weights = WEIGHTS | random_weights(gates=(1, 32, 32), loops=(1, 32, 8))
    weights |= {"steps": np.int64([128, 1, 32])}
    nodes = [("Conv", ["images", "w"], "a", {}), *nodes]
    graph = helper.make_graph(
        [helper.make_node(op, ins, [out], f"to_{out}", **rest) for op, ins, out, rest in nodes],
        "test",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, IMAGES["images"])],
        [helper.make_tensor_value_info("middle", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    result = cp.quantize("m.onnx", calib, "q.onnx")
    assert (result.layers, result.float_layers) == (1, ["to_middle"])
    assert result.float_share == pytest.approx(multiply_adds / (multiply_adds + 1024 * 4 * 3))


def test_a_sequence_that_passes_a_layer(calib):
    model = between_two_layers(
        ("SequenceConstruct", ["a"], "some", {}),
        ("Conv", ["a", "v"], "c", {}),
        ("SequenceInsert", ["some", "c"], "more", {}),
        ("ConcatFromSequence", ["more"], "b", {"axis": 2}),
    )
    assert cp.quantize(model, calib, "q.onnx", float_layers=0).layers == 3
    assert sqnr(model, "q.onnx", cp.BatchStream(calib)) > 30


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize(
    "nodes",
    [
        [("Conv", ["images", "kernel"], "out", {})],
        [("Conv", ["images", "groups", "three"], "out", {"group": 3})],
        [("Flatten", ["images"], "x", {"axis": 3}), ("Gemm", ["x", "matrix", "three"], "out", {})],
        [
            ("Flatten", ["images"], "x", {"axis": 3}),
            ("Gemm", ["x", "turned"], "out", {"transB": 1}),
        ],
        [("MatMul", ["images", "matrix"], "x", {}), ("Add", ["three", "x"], "out", {})],
    ],
)
def test_the_bias_makes_up_for_weights_that_all_round_down(calib, nodes, target):
    """Beside one weight of 127, those of 0.45 become zero, which would shift every result."""

    def lopsided(size):
        return np.float32([[127] + [0.45] * (size - 1)] * 3)

    weights = {"kernel": lopsided(75).reshape(3, 3, 5, 5), "three": np.float32([1, 2, 3])}
    weights |= {"groups": lopsided(49).reshape(3, 1, 7, 7)}
    weights |= {"matrix": lopsided(32).T, "turned": lopsided(32)}
    cp.quantize(onnx_model("m.onnx", IMAGES, nodes, weights), calib, "q.onnx", target=target)
    stream = cp.BatchStream(calib)
    shift = (results("q.onnx", stream) - results("m.onnx", stream)).mean()
    least_without_correction = 31 * 0.45 * np.mean(list(stream))
    assert abs(shift) < least_without_correction / 10


def test_a_layer_that_leads_to_no_output_is_not_counted(calib):
    model = between_two_layers(("Conv", ["a", "v"], "unused", {}), ("Relu", ["a"], "b", {}))
    result = cp.quantize(model, calib, "q.onnx", float_layers=0)
    assert (result.layers, result.float_layers) == (2, [])
