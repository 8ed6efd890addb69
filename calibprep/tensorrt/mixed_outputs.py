"""Finds the tensors that put large and small numbers under one scale, as boxes and scores do."""

from collections.abc import Mapping

from calibprep.models.graph import MOVING_TYPES, Graph, Node
from calibprep.problems import Problem, warning
from calibprep.system.shell import shell_word

_COARSEST_FOR_SCORES = 0.1  # a step that leaves eleven values from 0 to 1

_SCORING_TYPES = ("Sigmoid", "Softmax")
# These hand on values of any of their inputs.
_JOINING_TYPES = frozenset("Concat Max Min Scatter ScatterElements ScatterND Where".split())
# These hand on values of their first input. The others are places, counts or shapes.
_PICKING_TYPES = MOVING_TYPES | frozenset(
    "Cast Clip Compress Expand Gather GatherElements GatherND Pad Pow ReduceMax ReduceMean Sqrt "
    "Tile TopK".split()
)


def mixed_tensors(graph: Graph, scales: Mapping[str, float]) -> list[str]:
    """The tensors after the last layers that may hold scores, and whose step rounds them away."""
    suspects = _holding_scores(graph) & graph.after_the_layers()
    return [
        name
        for name in graph.varying
        if name in suspects and scales.get(name, 0) > _COARSEST_FOR_SCORES
    ]


def mixed_output_problems(graph: Graph, scales: Mapping[str, float], file: str) -> list[Problem]:
    mixed = mixed_tensors(graph, scales)
    # A part that is cut from such a tensor may be the boxes alone, so it raises no warning itself.
    joins = [name for name in mixed if graph.producers[name].op_type in _JOINING_TYPES]
    sure = [name for name in mixed if name in graph.outputs] + joins
    if not sure:
        return []
    message = (
        f"{sure[0]!r} holds scores from 0 to 1 beside far larger numbers, such as boxes. Its one "
        f"step of {scales[sure[0]]:.3g} rounds the scores away wherever it is computed in INT8, "
        "as on DLA"
    )
    nodes = dict.fromkeys(graph.producers[name].name for name in mixed)
    flags = " ".join(f"--exclude {shell_word(node)}" for node in nodes)
    hint = f"Export them as separate outputs, or keep them in float with `calibrate {flags}`."
    return [warning("mixed-output", file, message, hint)]


def _holding_scores(graph: Graph) -> set[str]:
    holding: set[str] = set()
    for node in graph.nodes:
        if _gives_scores(graph, node, holding):
            # TopK's second result is the places of the values.
            holding.update(node.output[:1] if node.op_type == "TopK" else node.output)
    return holding


def _gives_scores(graph: Graph, node: Node, holding: set[str]) -> bool:
    if node.op_type in _JOINING_TYPES:
        return not holding.isdisjoint(node.input)
    if node.op_type in _PICKING_TYPES:
        return node.input[0] in holding
    if node.op_type == "Mul":  # of an object's score and its class's, or of a score and a mask
        others = [name for name in node.input if name not in holding]
        return len(others) < 2 and all(_is_mask(graph, name) for name in others)
    return node.op_type in _SCORING_TYPES


def _is_mask(graph: Graph, name: str) -> bool:
    """Whether a tensor is the outcome of a comparison, as numbers."""
    node = graph.producers.get(name)
    while node is not None and node.op_type in _PICKING_TYPES:
        node = graph.producers.get(node.input[0])
    return node is not None and node.op_type.startswith(("Greater", "Less"))
