"""Gives every tensor of a graph, in about the memory of one inference.

A session that exposes them all must hold them all. So the graph runs a few nodes at a time, and a
tensor is let go once its last reader has run.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from calibprep.models.graph import Graph, Node, is_layer, names_read, onnx
from calibprep.runtimes.onnx_runtime import Session
from calibprep.runtimes.runner import Feed
from calibprep.system.linux import release_freed_memory

_MOST_NODES = 8  # in a stage
_LARGE_BYTES, _BYTES_BETWEEN_RELEASES = 5 << 20, 64 << 20
_LEAST_IR_VERSION = 4  # below it, weights must be listed as inputs


class Stages:
    """Runs on one thread, without optimisation. Several threads may use it at once."""

    def __init__(self, graph: Graph) -> None:
        self._stages = [_Stage(graph, nodes) for nodes in _cut(graph)]
        self._last_readers = {name: stage for stage in self._stages for name in stage.inputs}
        self._bytes_made = 0

    def tensors(self, feed: Feed) -> Iterator[tuple[str, Any]]:
        """The inputs, and all that depends on them, in the order in which it is made."""
        yield from feed.items()
        live: dict[str, Any] = dict(feed)
        for stage in self._stages:
            made = stage.run({name: live[name] for name in stage.inputs})
            self._count_memory(made)
            yield from made.items()
            live |= {name: made[name] for name in made if name in self._last_readers}
            for name in stage.inputs:
                if self._last_readers[name] is stage:
                    del live[name]

    def _count_memory(self, made: dict[str, Any]) -> None:
        """glibc seldom reuses the aligned blocks that ONNX Runtime frees, and keeps them all."""
        sizes = (getattr(values, "nbytes", 0) for values in made.values())
        # Small blocks are reused more often, and a release costs the time to get memory again.
        self._bytes_made += sum(size if size > _LARGE_BYTES else size // 8 for size in sizes)
        if self._bytes_made > _BYTES_BETWEEN_RELEASES:
            self._bytes_made = 0
            release_freed_memory()


class _Stage:
    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self._graph, self._nodes = graph, nodes
        self._outputs = [name for node in nodes for name in node.output if name]
        self._read = dict.fromkeys(name for node in nodes for name in names_read(node))
        self.inputs = [n for n in self._read if n in graph.varying and n not in self._outputs]
        self._session: Session | None = None

    def run(self, feed: Feed) -> dict[str, Any]:
        if self._session is None:  # only now are the inputs' types known
            self._session = Session(self._model(feed), exposed=self._outputs, threads=1)
        return self._session(feed)

    def _model(self, feed: Feed) -> Any:
        graph, whole = self._graph, self._graph.model
        fixed = graph.upstream(self._read.keys() - graph.varying.keys(), lambda node: True)
        model = onnx().ModelProto(
            ir_version=max(whole.ir_version, _LEAST_IR_VERSION),
            opset_import=whole.opset_import,
            functions=whole.functions,
        )
        part = model.graph
        part.input.extend(_described(name, values) for name, values in feed.items())
        part.initializer.extend(graph.weights[name] for name in fixed & graph.weights.keys())
        sparse = whole.graph.sparse_initializer
        part.sparse_initializer.extend(tensor for tensor in sparse if tensor.values.name in fixed)
        part.node.extend(node for node in graph.nodes if not fixed.isdisjoint(node.output))
        part.node.extend(self._nodes)
        return model


def _cut(graph: Graph) -> list[list[Node]]:
    """Each stage starts at a layer, or where the one before is full."""
    stages: list[list[Node]] = []
    for node in graph.nodes:
        if graph.varying.keys().isdisjoint(node.output):
            continue
        if not stages or is_layer(node) or len(stages[-1]) == _MOST_NODES:
            stages.append([])
        stages[-1].append(node)
    return stages


def _described(name: str, values: Any) -> Any:
    helper = onnx().helper
    if isinstance(values, list):
        dtype = values[0].dtype if values else np.dtype(np.float32)
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), None)
