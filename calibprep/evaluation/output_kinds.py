"""What kind of thing each output looks like by itself, which decides its signal figures."""

import re
from typing import Any, Literal

import numpy as np

from calibprep.models.graph import MOVING_TYPES, Graph, Node, is_layer
from calibprep.system.arrays import Array, Shape

Kind = Literal["class scores", "embedding", "detections", "other", "selection"]

_SELECTING_TYPES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")
_SCORE_WORDS = re.compile("logit|prob|score|class", re.IGNORECASE)
EMBEDDING_WORDS = re.compile("embed|feat|pool|hidden|descriptor", re.IGNORECASE)
_EMBEDDING_STEP = 64  # embeddings are 128, 384 or 512 wide, and counts of classes seldom are
_LEAST_CANDIDATES = 500


def kinds_of(graph: Graph | None, outputs: dict[str, Any]) -> dict[str, Kind]:
    """From the outputs for one feed, and the graph if there is one.

    A selection, such as the boxes that are left after NMS, cannot be compared value by value.
    """
    selections: set[str] = set()
    if graph:
        selecting = [node for node in graph.nodes if node.op_type in _SELECTING_TYPES]
        chosen = [name for node in selecting for name in node.output]
        selections = graph.downstream(chosen, lambda node: True)
    return {
        name: "selection" if name in selections else _kind(graph, name, values)
        for name, values in outputs.items()
    }


def as_columns(values: Array) -> Array:
    """Rows by columns. A column is one quantity, such as a box's width or one class's score."""
    if values.ndim < 2:
        return values.reshape(-1, 1)
    axis = _column_axis(values.shape)
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _column_axis(shape: Shape) -> int:
    if _is_table(shape):
        return 1 if shape[1] < shape[2] else 2
    is_channels_last_map = len(shape) == 4 and shape[1] == shape[2] != shape[3]
    return 1 if len(shape) == 4 and not is_channels_last_map else len(shape) - 1


def _is_table(shape: Shape) -> bool:
    """A detector's many candidates, each with a box and scores, in either order of axes."""
    if len(shape) != 3:
        return False
    columns, rows = sorted(shape[1:])
    return rows >= max(_LEAST_CANDIDATES, 8 * columns) and columns > 4


def _kind(graph: Graph | None, name: str, values: Any) -> Kind:
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return "selection"
    if _is_table(values.shape):
        return "detections"
    widths = [side for side in values.shape[1:] if side > 1]
    if len(widths) != 1 or values.shape[_column_axis(values.shape)] == 1:
        return "other"
    node = _last_computing_node(graph, name) if graph else None
    if _SCORE_WORDS.search(name) or (node and "Softmax" in node.op_type):
        return "class scores"
    if EMBEDDING_WORDS.search(name) or widths[0] % _EMBEDDING_STEP == 0:
        return "embedding"
    ends_a_classifier = node and (is_layer(node) or node.op_type == "GlobalAveragePool")
    return "class scores" if ends_a_classifier or not graph else "other"


def _last_computing_node(graph: Graph, name: str) -> Node | None:
    node = graph.producers.get(name)
    while node and node.op_type in MOVING_TYPES | {"Add", "Cast"} and graph.operands(node):
        node = graph.producers.get(graph.operands(node)[0])
    return node
