"""Finds outputs that put large and small numbers under one scale, as boxes and scores do."""

from collections.abc import Iterator, Mapping

from calibprep.models.graph import MOVING_TYPES, Graph
from calibprep.problems import Problem, warning
from calibprep.system.shell import shell_word

_JOINING_TYPES = MOVING_TYPES | {"Concat"}
_SCORING_TYPES = ("Sigmoid", "Softmax")
_COARSEST_FOR_SCORES = 0.25  # a step that leaves five values from 0 to 1


def mixed_output_problems(graph: Graph, scales: Mapping[str, float], file: str) -> list[Problem]:
    problems = []
    for name in _with_coarse_scores(graph, scales):
        message = (
            f"output {name!r} holds scores from 0 to 1 beside far larger numbers, such as "
            f"boxes. Its one step of {scales[name]:.3g} rounds the scores away wherever "
            f"it is computed in INT8, as on DLA"
        )
        flags = " ".join(f"--exclude {shell_word(node)}" for node in _joining_nodes(graph, name))
        hint = f"Export them as separate outputs, or keep it in float with `calibrate {flags}`."
        problems.append(warning("mixed-output", file, message, hint))
    return problems


def _with_coarse_scores(graph: Graph, scales: Mapping[str, float]) -> Iterator[str]:
    scores = [node.output[0] for node in graph.nodes if node.op_type in _SCORING_TYPES]
    # Some detectors multiply two scores, such as an object's and its class's.
    factors = _carried(graph, scores)
    products = [n for n in graph.nodes if n.op_type == "Mul" and set(n.input) <= factors]
    holding_scores = _carried(graph, [*scores, *(node.output[0] for node in products)])
    for name in graph.outputs:
        if name in holding_scores and scales.get(name, 0) > _COARSEST_FOR_SCORES:
            yield name


def _carried(graph: Graph, names: list[str]) -> set[str]:
    return graph.downstream(names, lambda node: node.op_type in _JOINING_TYPES)


def _joining_nodes(graph: Graph, name: str) -> list[str]:
    """The nodes that only put an output together, and so work on the mixed numbers."""
    parts = (
        graph.upstream([name], lambda node: node.op_type in _JOINING_TYPES) & graph.varying.keys()
    )
    return [
        n.name
        for n in graph.nodes
        if n.op_type in _JOINING_TYPES and not parts.isdisjoint(n.output)
    ]
