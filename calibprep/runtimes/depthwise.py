"""Gives depthwise layers signed weights, with which ONNX Runtime runs them much faster.

Unsigned weights keep sums from saturating on x86 without VNNI. Depthwise kernels never saturate.
"""

from typing import Any

import numpy as np

from calibprep.models.graph import Graph, Node, attribute, onnx

_WEIGHTS, _WEIGHTS_ZERO = 3, 5  # among the inputs of a QLinearConv


def with_signed_depthwise(graph: Graph) -> Any:
    """The graph's own model, changed in place. It gives the same values as before."""
    for node in graph.nodes:
        if not _is_unsigned_depthwise(node, graph):
            continue
        for place in (_WEIGHTS, _WEIGHTS_ZERO):
            signed = (graph.constant(node.input[place]).astype(np.int16) - 128).astype(np.int8)
            name = node.input[place] = f"calibprep/{node.output[0]}/{place}"
            graph.model.graph.initializer.append(onnx().numpy_helper.from_array(signed, name))
    return graph.model


def _is_unsigned_depthwise(node: Node, graph: Graph) -> bool:
    if node.op_type != "QLinearConv" or node.input[_WEIGHTS_ZERO] not in graph.weights:
        return False
    weights, groups = graph.weights.get(node.input[_WEIGHTS]), attribute(node, "group", 1)
    if weights is None or weights.data_type != weights.UINT8:
        return False
    outputs, inputs_of_each = weights.dims[:2]
    return bool(groups > 1 and outputs == groups and inputs_of_each == 1)
