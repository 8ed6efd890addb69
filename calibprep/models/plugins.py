"""Operators that only a TensorRT plugin computes, so that the model runs nowhere else."""

import os

from calibprep.models.graph import Graph, Node, names_read, onnx
from calibprep.problems import StrPath, UsageError
from calibprep.problems.wording import some

_RUNTIME_DOMAINS = ("ai.onnx.", "com.microsoft", "com.ms.")
# ONNX Runtime runs these in ONNX's own domain, although ONNX does not define them.
_RUNTIME_TYPES = frozenset(
    "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale ScaledTanh "
    "SimplifiedLayerNormalization".split()
)


def refuse_plugins(graph: Graph, model: StrPath) -> None:
    plugins = [node for node in graph.nodes if _is_plugin(graph, node)]
    if not plugins:
        return
    kinds = dict.fromkeys(node.op_type for node in plugins)
    message = (
        f"needs a TensorRT plugin or another custom operator for {some(kinds)}, "
        "so ONNX Runtime cannot run it to find its ranges"
    )
    raise UsageError(message, _how_to_cut(graph, plugins, os.fspath(model)), model)


def _is_plugin(graph: Graph, node: Node) -> bool:
    functions = {(function.domain, function.name) for function in graph.model.functions}
    if (node.domain, node.op_type) in functions or node.domain.startswith(_RUNTIME_DOMAINS):
        return False
    if node.domain not in ("", "ai.onnx") or node.op_type.endswith("_TRT"):
        return True
    # TensorRT's parser looks for a plugin of any name that it does not know.
    opsets = [each.version for each in graph.model.opset_import if each.domain in ("", "ai.onnx")]
    is_opset_known = max(opsets, default=0) <= onnx().defs.onnx_opset_version()
    is_defined = onnx().defs.has(node.op_type) or node.op_type in _RUNTIME_TYPES
    return is_opset_known and not is_defined


def _how_to_cut(graph: Graph, plugins: list[Node], model: str) -> str:
    beyond = graph.downstream((name for node in plugins for name in node.output), lambda _: True)
    cut_off = [node for node in graph.nodes if not beyond.isdisjoint(node.output)]
    if any(layer.output[0] in beyond for layer in graph.layers):
        return (
            "Layers follow it, so the operator cannot be cut off. Export the model with ONNX's own "
            "operators, or calibrate on the board with `calibprep.feeders.tensorrt_calibrator`."
        )
    needed = dict.fromkeys([*(n for node in cut_off for n in names_read(node)), *graph.outputs])
    ends = [n for n in needed if n in graph.varying and n not in beyond and n not in graph.inputs]
    reaching = graph.upstream(ends, lambda _: True)
    inputs = [name for name in graph.inputs if name in reaching]
    return (
        "Cut that operator off, and give cut.onnx instead. Its cache serves the whole model too. "
        f"In Python: import onnx; model = onnx.shape_inference.infer_shapes(onnx.load({model!r})); "
        f"onnx.save(onnx.utils.Extractor(model).extract_model({inputs}, {ends}), 'cut.onnx')"
    )
