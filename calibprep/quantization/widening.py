"""Makes an FP16 model compute in float32.

ONNX Runtime's 8-bit kernels take only float32 scales. With FP16 ones it is slow, lets biases
overflow, or refuses the model, depending on the operator and the processor.
"""

from typing import Any

import numpy as np

from calibprep.models.graph import Graph, name_nodes, onnx


def widened(graph: Graph) -> Graph:
    """This changes the graph's model. Its inputs and outputs keep their names and their types."""
    main, kinds = graph.model.graph, onnx().TensorProto
    ends = [*main.input, *main.output]
    half = [end.name for end in ends if end.type.tensor_type.elem_type == kinds.FLOAT16]
    taken = {*graph.weights, *graph.inputs, *graph.producers}
    inside = {name: f"{name}_float32" for name in half}
    while not taken.isdisjoint(inside.values()):
        inside = {name: f"{wide}_" for name, wide in inside.items()}
    _widen_graph(main, inside)
    for name, wide in inside.items():
        if name in graph.inputs:
            main.node.insert(0, onnx().helper.make_node("Cast", [name], [wide], to=kinds.FLOAT))
        else:
            main.node.append(onnx().helper.make_node("Cast", [wide], [name], to=kinds.FLOAT16))
    name_nodes(graph.model)
    return Graph(graph.model)


def _widen_graph(graph: Any, renamed: dict[str, str]) -> None:
    for weight in graph.initializer:
        _widen_tensor(weight)
        weight.name = renamed.get(weight.name, weight.name)
    for value in graph.value_info:
        _widen_description(value, renamed)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for entry in node.attribute:
            _widen_tensor(entry.t)
            if entry.name in ("to", "dtype") and entry.i == onnx().TensorProto.FLOAT16:
                entry.i = onnx().TensorProto.FLOAT
            if entry.HasField("g"):
                _widen_graph(entry.g, renamed)
                for value in [*entry.g.input, *entry.g.output]:
                    _widen_description(value, renamed)


def _widen_tensor(tensor: Any) -> None:
    if tensor.data_type == onnx().TensorProto.FLOAT16:
        values = onnx().numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(onnx().numpy_helper.from_array(values, tensor.name))


def _widen_description(value: Any, renamed: dict[str, str]) -> None:
    value.name = renamed.get(value.name, value.name)
    if value.type.tensor_type.elem_type == onnx().TensorProto.FLOAT16:
        value.type.tensor_type.elem_type = onnx().TensorProto.FLOAT
