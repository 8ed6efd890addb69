"""Scores that share a scale with boxes, wherever a head puts them together."""

import re

import pytest
from onnx import TensorProto, ValueInfoProto, helper

from calibprep.models.graph import Graph
from calibprep.tensorrt.calibrating import mixed_output_problems, mixed_tensors

HEAD = "Conv images w > boxes; Conv images w > logits; Sigmoid logits > scores"
OUT = ValueInfoProto(name="out")
FINE, COARSE = 1 / 127, 640 / 127


def judged(steps, coarse):
    """Only the wiring counts, so the nodes have no attributes and the model is never run."""
    nodes = []
    for step in f"{HEAD}; {steps}".split(";"):
        kind, *inputs, _, result = step.split()
        nodes.append(helper.make_node(kind, inputs, [result], f"to_{result}"))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, 8, 8])
    graph = Graph(helper.make_model(helper.make_graph(nodes, "", [images], [OUT])))
    scales = dict.fromkeys(graph.varying, FINE) | dict.fromkeys(f"boxes {coarse}".split(), COARSE)
    return mixed_tensors(graph, scales), mixed_output_problems(graph, scales, "x.cache")


@pytest.mark.parametrize(
    ("steps", "mixed"),
    [
        ("Concat boxes scores > both; Reshape both k > out", "both out"),
        ("Mul scores scores > product; Sqrt product > root; Concat boxes root > out", "out"),
        ("ScatterND boxes k scores > out", "out"),
        ("Concat boxes scores > both; Slice both k k > part; Softplus part > out", "both part"),
        (
            "ReduceMax scores > best; TopK best k > top; Unsqueeze top k > column;"
            "Concat boxes column > out",
            "out",
        ),
        (
            "NonMaxSuppression boxes scores > places; Gather scores places > kept;"
            "Concat boxes kept > rows; Pad rows k > out",
            "rows out",
        ),
        (
            "Greater scores k > is_sure; Cast is_sure > mask; Mul scores mask > kept;"
            "Concat boxes kept > out",
            "out",
        ),
    ],
)
def test_mixed_tensors_are_named(steps, mixed):
    names, (problem,) = judged(steps, coarse=mixed)
    assert names == mixed.split() and problem.code == "mixed-output"
    assert re.findall(r"--exclude to_(\w+)", problem.hint) == names


@pytest.mark.parametrize(
    ("steps", "coarse"),
    [
        ("Concat boxes scores > out", ""),
        ("NonMaxSuppression boxes scores > places; Gather boxes places > out", "out"),
        ("Mul logits scores > swish; Concat boxes swish > out", "swish out"),
        ("Mul scores k > pixels; Concat boxes pixels > out", "pixels out"),
        ("Concat boxes scores > both; Conv both w > out", "both out"),
    ],
    ids=["boxes as shares", "boxes alone", "an activation", "scaled offsets", "before a layer"],
)
def test_other_tensors_are_not(steps, coarse):
    assert judged(steps, coarse) == ([], [])


def test_a_part_of_a_tensor_in_float_raises_no_warning():
    steps = "Concat boxes scores > both; Slice both k k > part; Softplus part > out"
    assert judged(steps, coarse="part") == (["part"], [])
