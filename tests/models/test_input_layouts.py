import numpy as np
import onnx
import pytest
from drawing import onnx_model

from calibprep.models.tensors import input_layouts

CONV = ("Conv", ["near", "w"], "out", {})


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ([("Relu", ["x"], "near", {})], {"x": "nchw"}),
        ([("Mul", ["x", "x"], "a", {}), ("Add", ["x", "a"], "near", {})], {"x": "nchw"}),
        ([("Transpose", ["x"], "near", {"perm": [0, 3, 1, 2]})], {"x": "nhwc"}),
        ([("Transpose", ["x"], "near", {"perm": [0, 1, 3, 2]})], {"x": "nchw"}),
        ([("Transpose", ["x"], "near", {"perm": [0, 2, 1, 3]})], {}),
        (
            [
                ("Transpose", ["x"], "a", {"perm": [0, 2, 3, 1]}),
                ("Transpose", ["a"], "near", {"perm": [0, 3, 1, 2]}),
            ],
            {"x": "nchw"},
        ),
        ([("MatMul", ["x", "x"], "near", {})], {}),
    ],
)
def test_an_input_is_followed_to_its_first_layer(before, expected):
    weights = {"w": np.ones((2, 8, 1, 1), "f4")}
    path = onnx_model("m.onnx", {"x": [1, 8, 8, 8]}, [*before, CONV], weights)
    assert input_layouts(onnx.load(path)) == expected


@pytest.mark.parametrize(
    ("axis", "order", "expected"),
    [(0, [0, 1, 2, 3], {"x": "nchw"}), (0, [0, 3, 1, 2], {"x": "nhwc"}), (1, [0, 1, 2, 3], {})],
)
def test_an_image_may_get_its_batch_axis_inside_the_model(axis, order, expected):
    nodes = [("Unsqueeze", ["x", "at"], "a", {}), ("Transpose", ["a"], "near", {"perm": order})]
    weights = {"w": np.ones((2, 8, 1, 1), "f4"), "at": np.int64([axis])}
    path = onnx_model("m.onnx", {"x": [8, 8, 8]}, [*nodes, CONV], weights)
    assert input_layouts(onnx.load(path)) == expected
