"""Chooses the few layers that stay in float, and tells what they cost."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from calibprep.evaluation.signal import Comparison, worst_db
from calibprep.evaluation.verdict import Verdict, verdict_of
from calibprep.models.graph import Graph, Node, attribute
from calibprep.problems import UsageError, whole_number
from calibprep.problems.wording import nearest, some
from calibprep.quantization.observing import Observed
from calibprep.quantization.ranges import Range

_COUNTS = (2, 4, 8, 16, 32)
_COUNT_WHEN_BLIND = 4  # for a model whose outputs cannot be compared
_WORTHWHILE_DB = 1.0
_MOST_SHARE = 0.2  # of the multiply-adds, that may go to float to improve a sound model


class Trial(NamedTuple):
    layers: list[str]
    comparison: Comparison

    @property
    def score(self) -> float:
        score = worst_db(self.comparison)
        return -math.inf if score is None else score

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.comparison)


def checked_count(float_layers: object) -> int | None:
    """None for "auto"."""
    if isinstance(float_layers, str):
        if float_layers == "auto":
            return None
        if not float_layers.isdecimal():
            raise UsageError(f"--float-layers is {float_layers!r}, expected auto or a number")
        float_layers = int(float_layers)
    return whole_number("--float-layers", float_layers, 0)


def excluded_nodes(graph: Graph, exclude: str | Iterable[str]) -> list[str]:
    """Each entry is a node's name, a pattern such as `/head/*`, or several with commas between."""
    known = [node.name for node in graph.nodes]
    found = []
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    for entry in map(str, [exclude] if is_one else exclude):
        for part in [entry] if entry in known else entry.split(","):
            matches = [part] if part in known else [n for n in known if fnmatchcase(n, part)]
            if not matches:
                layers = some([layer.name for layer in graph.layers])
                hint = nearest(part, known) or f"The first layers are {layers}."
                raise UsageError(f"--exclude names {part!r}, which matches no node", hint)
            found += matches
    if {layer.name for layer in graph.layers} <= set(found):
        raise UsageError("--exclude names every layer, so nothing is left to quantize")
    return list(dict.fromkeys(found))


def choose(
    count: int | None,
    orders: list[list[str]],
    compare: Callable[[list[str]], Comparison],
    shares: Mapping[str, float],
) -> list[str]:
    """The first layers of whichever order does best. Without a count, as many as are worth it."""

    def best_of(size: int) -> Trial:
        options = {frozenset(order[:size]): order[:size] for order in orders}
        trials = (Trial(layers, compare(layers)) for layers in options.values())
        return max(trials, key=lambda trial: trial.score)

    if count is not None:
        return best_of(count).layers if count else []
    most = len(orders[0]) // 3
    best = best_of(0)
    if worst_db(best.comparison) is None:
        return orders[0][: min(_COUNT_WHEN_BLIND, most)]
    for size in (size for size in _COUNTS if size <= most):
        trial = best_of(size)
        is_bad = best.verdict in ("doubtful", "broken")
        share = sum(shares[name] for name in trial.layers)
        is_affordable = share <= _MOST_SHARE or best.verdict != "sound"
        if is_affordable and trial.score >= best.score + _WORTHWHILE_DB:
            best = trial
        elif not is_bad:
            break
    return best.layers


def by_fragility(
    layers: Collection[Node], observed: Observed, ranges: Mapping[str, Range]
) -> list[str]:
    """First the layers around which one step is largest beside the channels' own peaks."""

    def coarseness(name: str) -> float:
        if name not in ranges:
            return 0.0
        step = (ranges[name].high - ranges[name].low) / 255
        peaks = observed.channel_peaks[name]
        alive = peaks[peaks > step / 1000]  # training switches some channels off
        return float((step / alive).clip(max=1).mean()) if alive.size else 0.0

    scores = {n.name: coarseness(n.input[0]) + coarseness(n.output[0]) for n in layers}
    return sorted(scores, key=lambda name: -scores[name])


def work_shares(graph: Graph, observed: Observed) -> dict[str, float]:
    """Each layer's share of the model's multiply-adds."""
    shapes = {name: tuple(t.dims) for name, t in graph.weights.items()} | observed.shapes

    def multiply_adds(layer: Node) -> int:
        data, weight, result = (shapes.get(n, (1,)) for n in [*layer.input[:2], layer.output[0]])
        if layer.op_type == "Conv":
            return math.prod(result) * math.prod(weight[1:])
        if layer.op_type == "ConvTranspose":
            return math.prod(data) * math.prod(weight[1:])
        return math.prod(result) * data[0 if attribute(layer, "transA", 0) else -1]

    work = {layer.name: multiply_adds(layer) for layer in graph.layers}
    total = sum(work.values()) or 1
    return {name: amount / total for name, amount in work.items()}
