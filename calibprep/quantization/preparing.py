"""Readies a copy of a model for Q/DQ nodes. Its results and its tensors' names stay the same."""

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from calibprep.models.graph import Graph, attribute, copy_of, name_nodes, names_read, onnx
from calibprep.problems import StrPath, UsageError
from calibprep.runtimes.onnx_runtime import Session
from calibprep.runtimes.runner import Feed

_REPLACED_TYPES = ("Scatter", "Upsample")  # the converter gives their results new names


class Prepared(NamedTuple):
    graph: Graph
    names_in_file: dict[str, str]  # of the tensors that the original has too


def prepared(original: Graph, path: StrPath, least_opset: int, feed: Feed | None) -> Prepared:
    """Without local functions, in float32, and with every constant as a weight.

    With a feed, it is checked that ONNX's own rewriting has not changed the results.
    """
    model = _rewritten(original, path, least_opset, feed)
    # Weights that are listed as inputs count as variable, and would stay in float.
    del model.graph.input[:]
    model.graph.input.extend(original.inputs.values())
    least_version = onnx().helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, least_version)
    _fold_constants(Graph(model))
    renamed = _widen(Graph(model))
    drop_unused(model)
    return Prepared(Graph(model), {renamed.get(name, name): name for name in original.varying})


def with_fixed_size(graph: Graph, feed: Feed) -> Graph:
    """Gives the inputs the feed's shapes, and makes a constant of each shape that then is known.

    This changes the graph's model.
    """
    model = graph.model
    for name, value in graph.inputs.items():
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx().helper.make_tensor_type_proto(kind, feed[name].shape))
    while True:  # a shape that is worked out from another is known only in the next round
        del model.graph.value_info[:]
        model = onnx().shape_inference.infer_shapes(model)
        if not _replace_known_shapes(model.graph):
            drop_unused(model)
            return Graph(model)
        _fold_constants(Graph(model))


def _replace_known_shapes(main: Any) -> bool:
    """Turns Shape nodes into Constant nodes, and says whether there were any to turn."""
    described = (*main.input, *main.value_info, *main.output)
    sides = {v.name: [side.dim_value for side in v.type.tensor_type.shape.dim] for v in described}
    shapes = (node for node in main.node if node.op_type == "Shape")
    known = [node for node in shapes if all(sides.get(node.input[0]) or [0])]
    for node in known:
        part = slice(attribute(node, "start", 0), attribute(node, "end", None))
        value = onnx().numpy_helper.from_array(np.array(sides[node.input[0]][part], np.int64))
        node.CopyFrom(onnx().helper.make_node("Constant", [], node.output, node.name, value=value))
    return bool(known)


def drop_unused(model: Any) -> None:
    """Remove the weights that nothing reads, and the descriptions of tensors that are gone."""
    used = {name for node in model.graph.node for name in names_read(node)}
    used |= {output.name for output in model.graph.output}
    for entries in (model.graph.initializer, model.graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in used:
                del entries[index]


def _rewritten(graph: Graph, path: StrPath, least_opset: int, feed: Feed | None) -> Any:
    model = copy_of(graph.model)
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < least_opset:
        message = f"has opset {opset}, which cannot be raised to {least_opset}"
        hint = f"Export it with opset {least_opset} or later."
    elif model.functions:
        message = "has local functions, which cannot be inlined"
        hint = "Export it without them."
    else:
        return model
    try:
        if model.functions:
            model = import_module("onnx.inliner").inline_local_functions(model, True)
        if opset < least_opset:
            model = _converted(model, least_opset)
    except Exception as cause:  # onnx raises its own kinds
        raise UsageError(f"{message} ({cause})", hint, path) from cause
    name_nodes(model)
    if feed is not None and (changed := _changed_output(graph, model, feed)):
        message += f" without changing its output {changed!r}"
        raise UsageError(message, f"{hint} A newer onnx package may also convert it.", path)
    return model


def _converted(model: Any, opset: int) -> Any:
    outputs = [output.name for output in model.graph.output]
    for node in model.graph.node:
        if node.op_type in _REPLACED_TYPES and node.output[0] not in outputs:
            model.graph.output.add().name = node.output[0]  # an output keeps its name
    model = onnx().version_converter.convert_version(model, opset)
    del model.graph.output[len(outputs) :]
    return model


def _changed_output(graph: Graph, rewritten: Any, feed: Feed) -> str | None:
    """The converter changes the meaning of some operators, such as opset 10's Resize."""
    drawn = [name for node in graph.nodes if "Random" in node.op_type for name in node.output]
    random = graph.downstream(drawn, lambda node: True)
    models = (graph.model, rewritten)
    before, after = (Session(model, exposed=graph.outputs)(feed) for model in models)
    for name, old in before.items():
        if name in random or not isinstance(old, np.ndarray) or old.dtype.kind not in "biuf":
            continue
        new = after[name]
        if old.shape != new.shape or not np.allclose(old, new, 1e-3, 1e-4, equal_nan=True):
            return name
    return None


def _fold_constants(graph: Graph) -> None:
    """Exporters hide weights behind Constant, Identity, Cast and Transpose nodes."""
    fixed = [node for node in graph.nodes if graph.varying.keys().isdisjoint(node.output)]
    names = [name for node in fixed for name in node.output if name]
    if not names:
        return
    alone = copy_of(graph.model)
    for entries in (alone.graph.node, alone.graph.input, alone.graph.output):
        del entries[:]
    alone.graph.node.extend(fixed)
    drop_unused(alone)
    values = Session(alone, exposed=names)({})
    if not all(isinstance(value, np.ndarray) for value in values.values()):
        return  # a sequence cannot be stored as a weight
    main = graph.model.graph
    main.initializer.extend(onnx().numpy_helper.from_array(v, name) for name, v in values.items())
    for index in reversed(range(len(main.node))):
        if not values.keys().isdisjoint(main.node[index].output):
            del main.node[index]


def with_batch_norms_folded(graph: Graph) -> Graph:
    """Every runtime merges them into the convolution before, but not across a Q/DQ pair.

    This changes the graph's model.
    """
    main, folded = graph.model.graph, set()
    for layer in (layer for layer in graph.layers if layer.op_type == "Conv"):
        while (norm := graph.only_reader(layer.output[0])) and _can_fold(graph, layer, norm):
            gain, shift, mean, variance = (graph.constant(n).astype("f8") for n in norm.input[1:])
            gain /= np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
            weight, *bias = (graph.constant(name) for name in layer.input[1:] if name)
            merged = {
                f"{norm.output[0]}_folded_weight": (weight.T * gain).T,
                f"{norm.output[0]}_folded_bias": (sum(bias) - mean) * gain + shift,
            }
            for name, array in merged.items():
                tensor = onnx().numpy_helper.from_array(array.astype(weight.dtype), name)
                main.initializer.append(tensor)
                graph.weights[name] = tensor
            layer.input[1:] = list(merged)
            layer.output[0] = norm.output[0]
            folded.add(norm.name)
    for index in reversed(range(len(main.node))):
        if main.node[index].name in folded:
            del main.node[index]
    drop_unused(graph.model)
    return Graph(graph.model)


def _can_fold(graph: Graph, layer: Any, norm: Any) -> bool:
    if norm.op_type != "BatchNormalization" or len(norm.output) > 1:
        return False
    return all(name in graph.weights for name in [*layer.input[1:], *norm.input[1:]] if name)


def _widen(graph: Graph) -> dict[str, str]:
    """Make an FP16 model compute in float32, and give the inner names of its inputs and outputs.

    Those keep their own names and types. Neither ONNX Runtime's 8-bit kernels nor TensorRT 8 take
    FP16 scales.
    """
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
    return inside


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
