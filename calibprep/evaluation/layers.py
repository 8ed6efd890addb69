"""Finds the layers at which the quantization error grows most."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.signal import decibels
from calibprep.models.graph import Graph
from calibprep.runtimes.onnx_runtime import Feed, Session

_MOST_NAMED = 5
_CLEAN_DB = 48.0  # what 8 bits can hold
_LEAST_DROP_DB = 2.0


class Drop(NamedTuple):
    layer: str
    before_db: float  # the lowest SQNR of any layer that feeds it
    after_db: float


def worst_layers(
    graph: Graph, quantized: Any, int8_layers: Collection[str], feeds: Iterable[Feed]
) -> list[Drop]:
    """SQNR rises and falls from layer to layer, so only a fall to a new low counts."""
    found = _sqnr_by_layer([graph, Graph(quantized)], feeds)
    lowest: dict[str, float] = {}
    drops = []
    for node in graph.nodes:
        before = after = min((lowest.get(n, _CLEAN_DB) for n in node.input), default=_CLEAN_DB)
        if (sqnr := found.get(node.name)) is not None:
            if node.name in int8_layers and before - sqnr >= _LEAST_DROP_DB:
                drops.append(Drop(node.name, before, sqnr))
            after = min(before, sqnr)
        lowest |= dict.fromkeys(node.output, after)
    return sorted(drops, key=lambda drop: drop.after_db - drop.before_db)[:_MOST_NAMED]


def _sqnr_by_layer(graphs: list[Graph], feeds: Iterable[Feed]) -> dict[str, float | None]:
    sessions = [Session(g.model, exposed=[layer.output[0] for layer in g.layers]) for g in graphs]
    energies = {layer.name: np.zeros(2) for layer in graphs[0].layers}  # of signal and of noise
    for feed in feeds:
        results = (session(feed).values() for session in sessions)
        for sums, exact, rough in zip(energies.values(), *results, strict=True):
            if exact.shape == rough.shape:
                sums += [np.square(part, dtype=np.float64).sum() for part in (exact, exact - rough)]
    return {name: decibels(*sums) for name, sums in energies.items()}
