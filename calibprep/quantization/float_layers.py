"""Searches for the few layers that are better left in float."""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from calibprep.evaluation.judge import Judge, Judgement
from calibprep.models.graph import Node
from calibprep.problems import UsageError, whole_number
from calibprep.problems.wording import percent
from calibprep.quantization.quantizer import Quantizer
from calibprep.runtimes.onnx_runtime import Session
from calibprep.system.linux import release_freed_memory

_COUNT_WHEN_BLIND = 4  # for a model whose outputs cannot be compared
_WORTHWHILE_DB = 1.0
_GOOD_ENOUGH_DB = 28.0  # for a sound model: its answers drift by 4%
_STEPS_WHEN_DOUBTFUL = 2  # that are tried beyond the search's own choice
# The shares of the layers that are tried in float. Their number is the same for every model.
_STEPS = (0.02, 0.045, 0.09, 0.18, 0.27, 0.36, 0.53, 0.71, 1.0)


class Grade(IntEnum):
    """How much reason there is to search on."""

    GOOD = 0
    UNKNOWN = 1
    DOUBTFUL = 2
    TOO_LOSSY = 3  # a loss of two points is likely, or --max-loss is not met
    BROKEN = 4

    @property
    def most_share(self) -> float:
        """Of the multiply-adds, and of the layers, that may stay in float to improve it."""
        return (0.2, 1 / 3, 0.6, 1.0, 1.0)[self]


class Trial(NamedTuple):
    quantizer: Quantizer
    layers: list[str]  # in float
    judgement: Judgement
    has_a_gate: bool  # whether it was held to --max-loss

    @property
    def score(self) -> float:
        return -math.inf if self.judgement.score is None else self.judgement.score

    @property
    def grade(self) -> Grade:
        verdict = self.judgement.findings.verdict
        codes = {problem.code for problem in self.judgement.findings.problems}
        if verdict == "broken":
            return Grade.BROKEN
        if "loss-too-large" in codes:
            return Grade.TOO_LOSSY
        if self.has_a_gate and "loss-unmeasured" not in codes:
            return Grade.GOOD
        if self.judgement.is_large_loss_likely:
            return Grade.TOO_LOSSY
        # Much noise is reason enough to go on, where the answers cannot be seen.
        if verdict == "doubtful" or "int8-noisy" in codes:
            return Grade.DOUBTFUL
        return Grade.GOOD if verdict == "sound" else Grade.UNKNOWN

    @property
    def is_bad(self) -> bool:
        return self.grade >= Grade.DOUBTFUL and self.judgement.findings.verdict != "cannot tell"

    @property
    def is_good_enough(self) -> bool:
        """Under --max-loss, the user has said what is enough."""
        return self.grade == Grade.GOOD and (self.has_a_gate or self.score >= _GOOD_ENOUGH_DB)


class Trials:
    """Judges each choice of float layers once.

    While a verdict is near a limit, the next of the `larger` judges takes over, with more samples.
    """

    def __init__(
        self, quantizer: Quantizer, judge: Judge, name: str, larger: Iterable[Judge] = ()
    ) -> None:
        self.quantizer, self.judge, self._name, self._larger = quantizer, judge, name, iter(larger)
        self._made: dict[frozenset[str], Trial] = {}

    def of(self, layers: list[str]) -> Trial:
        key = frozenset(layers)
        if key not in self._made:
            release_freed_memory()  # of the session before
            session = Session(self.quantizer.quantized(layers), self.quantizer.scheme.settings)
            session.name = self._name
            judgement = self.judge.judge(session)
            while judgement.is_near_a_limit and (larger := next(self._larger, None)):
                self.judge, judgement = larger, larger.judge(session)
            has_a_gate = self.judge.judging.max_loss is not None
            self._made[key] = Trial(self.quantizer, layers, judgement, has_a_gate)
        return self._made[key]

    def with_int8_head(self) -> "Trials":
        return Trials(self.quantizer.with_int8_head(), self.judge, self._name, self._larger)


def checked(
    layers: list[str], count: int | None, search: "Search", checking: Trials
) -> tuple[Trial, str]:
    """The float layers as they are judged on the check's samples, and advice that was seen to help.

    The tuning samples gave the ranges, and so flatter a model. Where the check shows that, an
    automatic search goes on.
    """
    asked = checking.with_int8_head() if count == 0 else checking
    best = asked.of(layers)
    for value, layers in search.alternatives(best, count is None) if best.is_bad else ():
        other = checking.of(layers)
        if other.grade >= best.grade:
            continue
        if count is not None or not search.is_affordable(layers, best.grade.most_share):
            share = percent(checking.quantizer.float_share(layers))
            return best, (
                f"With --float-layers {value} the verdict is '{other.judgement.findings.verdict}', "
                f"and {share} of the multiply-adds are in float."
            )
        best = other
        if not best.is_bad:
            break
    return best, "More layers in float did not mend it. Keep it in FP16, or train it for INT8."


def checked_count(float_layers: object) -> int | None:
    """None for "auto"."""
    if isinstance(float_layers, str):
        if float_layers == "auto":
            return None
        if not float_layers.isdecimal():
            raise UsageError(f"--float-layers is {float_layers!r}, expected auto or a number")
        float_layers = int(float_layers)
    return whole_number("--float-layers", float_layers, 0)


class Search:
    """Adds float layers step by step, each time from whichever order of layers gains most."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._quantizer = trials, trials.quantizer
        quantizable = self._quantizer.int8_layers([])
        layers = [layer for layer in self._quantizer.graph.layers if layer.name in quantizable]
        if not layers:
            hint = "Check that the float model runs on this set, and exclude fewer nodes."
            raise UsageError("no layer is left that can run in INT8", hint)
        self._first = [layer.name for layer in layers]
        self._fragile = _by_fragility(layers, self._quantizer)
        sizes = (min(max(2, round(step * len(layers))), len(layers) - 1) for step in _STEPS)
        self._sizes = sorted(set(sizes) - {0})

    def automatic(self) -> list[str]:
        """As many as are worth it. The worse the model, the more they may cost."""
        best = last = self._trials.of([])
        if best.judgement.score is None and best.grade == Grade.UNKNOWN:
            return self._fragile[: min(_COUNT_WHEN_BLIND, len(self._first) // 3)]
        for size in self._sizes:
            most_share = best.grade.most_share
            if best.is_good_enough or size > most_share * len(self._first):
                break
            if (step := self._step(last, size, most_share)) is None:
                break
            last = step
            if step.grade < best.grade or step.score >= best.score + _WORTHWHILE_DB:
                best = step
            elif best.grade < Grade.DOUBTFUL:
                break
        return best.layers

    def exactly(self, count: int) -> list[str]:
        if (layers := self._grown_to(count) if count else []) is None:
            message = f"with {count} in float, none of the {len(self._first)} layers is quantized"
            raise UsageError(message, "Give --float-layers a smaller number.")
        return layers

    def alternatives(self, present: Trial, is_automatic: bool) -> Iterator[tuple[str, list[str]]]:
        """Other values for --float-layers, each with the layers that it gives."""
        size = len(present.layers)
        if not is_automatic:
            layers = self.automatic()
            size = max(size, len(layers))
            yield "auto", layers
        larger = [each for each in self._sizes if each > size]
        for each in larger[:_STEPS_WHEN_DOUBTFUL] if present.grade == Grade.DOUBTFUL else larger:
            if grown := self._grown_to(each):
                yield str(each), grown

    def is_affordable(self, layers: list[str], most_share: float) -> bool:
        """In a cache, a float layer takes its neighbours with it."""
        left = self._quantizer.int8_layers(layers)
        share = sum(self._quantizer.shares[name] for name in self._first if name not in left)
        return bool(left) and share <= most_share

    def _grown_to(self, count: int) -> list[str] | None:
        """None if so many leave no layer in INT8."""
        last: Trial | None = self._trials.of([])
        for size in [*(size for size in self._sizes if size < count), count]:
            last = last and self._step(last, size, most_share=1.0)
        return last.layers if last else None

    def _step(self, last: Trial, size: int, most_share: float) -> Trial | None:
        # An early error passes through every later layer, and a late one is averaged by none.
        orders = [self._fragile, self._first]
        if last.grade != Grade.GOOD:
            orders.append(self._first[::-1])
        options = (list(dict.fromkeys(last.layers + order))[:size] for order in orders)
        affordable = (layers for layers in options if self.is_affordable(layers, most_share))
        trials = list(map(self._trials.of, affordable))
        if passing := [each for each in trials if each.has_a_gate and each.is_good_enough]:
            return min(passing, key=lambda trial: self._quantizer.float_share(trial.layers))
        return max(trials, key=lambda trial: trial.score, default=None)


def _by_fragility(layers: list[Node], quantizer: Quantizer) -> list[str]:
    """First the layers around which one step is largest beside the channels' own peaks."""

    def coarseness(name: str) -> float:
        span = quantizer.ranges[name]
        step = (span.high - span.low) / 255
        peaks = quantizer.observed.channel_peaks[name]
        alive = peaks[peaks > step / 1000]  # training switches some channels off
        return float((step / alive).clip(max=1).mean()) if alive.size else 0.0

    scores = {n.name: coarseness(n.input[0]) + coarseness(n.output[0]) for n in layers}
    return sorted(scores, key=lambda name: -scores[name])
