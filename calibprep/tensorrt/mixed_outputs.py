"""Finds the tensors that put large and small numbers under one scale, as boxes and scores do."""

from collections.abc import Mapping

from calibprep.models.graph import Graph
from calibprep.models.heads import COARSEST_FOR_SCORES, JOINING_TYPES, holding_scores
from calibprep.problems import Problem, warning
from calibprep.system.shell import shell_word


def mixed_tensors(graph: Graph, scales: Mapping[str, float]) -> list[str]:
    """The tensors after the last layers that may hold scores, and whose step rounds them away."""
    suspects = holding_scores(graph) & graph.after_the_layers()
    return [
        name
        for name in graph.varying
        if name in suspects and scales.get(name, 0) > COARSEST_FOR_SCORES
    ]


def mixed_output_problems(graph: Graph, scales: Mapping[str, float], file: str) -> list[Problem]:
    mixed = mixed_tensors(graph, scales)
    # A part that is cut from such a tensor may be the boxes alone, so it raises no warning itself.
    joins = [name for name in mixed if graph.producers[name].op_type in JOINING_TYPES]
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
