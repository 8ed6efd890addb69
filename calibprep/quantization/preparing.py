"""Readies a copy of a model for Q/DQ nodes. Its results and its tensors' names stay the same."""

from typing import Any

import numpy as np

from calibprep.models.graph import Graph, attribute, copy_of, name_nodes, names_read, onnx
from calibprep.problems import StrPath, UsageError
from calibprep.runtimes.onnx_runtime import Feed, Session

_PER_CHANNEL_OPSET = 13  # below it, a model with per-channel scales is written but does not load
_FLOAT16_OPSET = 19
_REPLACED_TYPES = ("Scatter", "Upsample")  # the converter gives their results new names


def prepared(graph: Graph, path: StrPath, feed: Feed | None = None) -> Graph:
    """With a feed, it is checked that a raised opset has not changed the results."""
    model = _with_opset_for_scales(graph, path, feed)
    # Weights that are listed as inputs count as variable, and would stay in float.
    del model.graph.input[:]
    model.graph.input.extend(graph.inputs.values())
    least_version = onnx().helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, least_version)
    _fold_constants(Graph(model))
    _fold_batch_norms(Graph(model))
    drop_unused(model)
    return Graph(model)


def drop_unused(model: Any) -> None:
    """Remove the weights that nothing reads, and the descriptions of tensors that are gone."""
    used = {name for node in model.graph.node for name in names_read(node)}
    used |= {output.name for output in model.graph.output}
    for entries in (model.graph.initializer, model.graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in used:
                del entries[index]


def _with_opset_for_scales(graph: Graph, path: StrPath, feed: Feed | None) -> Any:
    model = graph.model
    constants = [entry.t for node in graph.nodes for entry in node.attribute]
    types = {tensor.data_type for tensor in [*graph.weights.values(), *constants]}
    types |= {attribute(node, "to", None) for node in graph.nodes if node.op_type == "Cast"}
    least = _FLOAT16_OPSET if onnx().TensorProto.FLOAT16 in types else _PER_CHANNEL_OPSET
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset >= least:
        return copy_of(model)
    message = f"has opset {opset}, which cannot be raised to {least}"
    hint = f"Export it with opset {least} or later."
    try:
        raised = _converted(graph, least)
    except Exception as cause:  # the converter raises its own kinds
        raise UsageError(f"{message} ({cause})", hint, path) from cause
    if feed is not None and (changed := _changed_output(graph, raised, feed)):
        message += f" without changing its output {changed!r}"
        raise UsageError(message, f"{hint} A newer onnx package may also convert it.", path)
    return raised


def _converted(graph: Graph, opset: int) -> Any:
    model = copy_of(graph.model)
    for node in graph.nodes:
        if node.op_type in _REPLACED_TYPES and node.output[0] not in graph.outputs:
            model.graph.output.add().name = node.output[0]  # an output keeps its name
    model = onnx().version_converter.convert_version(model, opset)
    del model.graph.output[len(graph.outputs) :]
    name_nodes(model)
    return model


def _changed_output(graph: Graph, raised: Any, feed: Feed) -> str | None:
    """The converter changes the meaning of some operators, such as opset 10's Resize."""
    drawn = [name for node in graph.nodes if "Random" in node.op_type for name in node.output]
    random = graph.downstream(drawn, lambda node: True)
    before, after = (Session(model, exposed=graph.outputs)(feed) for model in (graph.model, raised))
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


def _fold_batch_norms(graph: Graph) -> None:
    """Every runtime merges them into the convolution before, but not across a Q/DQ pair."""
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


def _can_fold(graph: Graph, layer: Any, norm: Any) -> bool:
    if norm.op_type != "BatchNormalization" or len(norm.output) > 1:
        return False
    return all(name in graph.weights for name in [*layer.input[1:], *norm.input[1:]] if name)
