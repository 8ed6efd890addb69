"""Searches for the few layers that are better left in float."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from calibprep.evaluation.judge import Judge, Judgement
from calibprep.evaluation.verdict import Verdict
from calibprep.models.graph import Node
from calibprep.problems import UsageError, whole_number
from calibprep.problems.wording import percent
from calibprep.quantization.quantizer import Quantizer
from calibprep.runtimes.onnx_runtime import Session
from calibprep.system.linux import release_freed_memory

_COUNT_WHEN_BLIND = 4  # for a model whose outputs cannot be compared
_WORTHWHILE_DB = 1.0
_GOOD_ENOUGH_DB = 28.0  # for a sound model: its answers drift by 4%
_SIZES_WHEN_DOUBTFUL = 2  # that are tried beyond the search's own choice


class Effort(NamedTuple):
    """What may be spent to improve a model."""

    most_share: float  # of the multiply-adds, and of the layers
    is_persistent: bool  # whether the search goes on after a step that gains nothing


_EFFORTS: dict[Verdict, Effort] = {  # from the best verdict to the worst
    "sound": Effort(0.2, is_persistent=False),
    "cannot tell": Effort(1 / 3, is_persistent=False),
    "doubtful": Effort(0.6, is_persistent=True),
    "broken": Effort(1.0, is_persistent=True),
}


class Trial(NamedTuple):
    quantizer: Quantizer
    layers: list[str]  # in float
    judgement: Judgement

    @property
    def score(self) -> float:
        return -math.inf if self.judgement.score is None else self.judgement.score

    @property
    def verdict(self) -> Verdict:
        """Much noise is reason enough to go on, where the answers cannot be seen."""
        return "doubtful" if self.judgement.is_noisy else self.judgement.verdict

    @property
    def is_bad(self) -> bool:
        return self.judgement.verdict in ("doubtful", "broken")

    def has_better_verdict(self, other: "Trial") -> bool:
        return list(_EFFORTS).index(self.verdict) < list(_EFFORTS).index(other.verdict)


class Trials:
    """Judges each choice of float layers once, on one judge's samples."""

    def __init__(self, quantizer: Quantizer, judge: Judge, name: str, labelled: bool) -> None:
        self.quantizer, self._judge, self._name, self._labelled = quantizer, judge, name, labelled
        self._made: dict[frozenset[str], Trial] = {}

    def of(self, layers: list[str]) -> Trial:
        key = frozenset(layers)
        if key not in self._made:
            release_freed_memory()  # of the session before
            session = Session(self.quantizer.quantized(layers), self.quantizer.scheme.settings)
            session.name = self._name
            judgement = self._judge.judge(session, self._labelled)
            self._made[key] = Trial(self.quantizer, layers, judgement)
        return self._made[key]

    def with_int8_head(self) -> "Trials":
        return Trials(self.quantizer.with_int8_head(), self._judge, self._name, self._labelled)


def chosen(count: int | None, tuning: Trials, checking: Trials) -> tuple[Trial, str]:
    """The float layers as they are judged on the check's samples, and advice that was seen to help.

    The tuning samples gave the ranges, and so flatter a model. Where the check shows that, an
    automatic search goes on.
    """
    search = _Search(tuning)
    asked = checking.with_int8_head() if count == 0 else checking
    best = asked.of(search.automatic() if count is None else search.exactly(count))
    if not best.is_bad:
        return best, ""
    for value, layers in search.alternatives(best, is_automatic=count is None):
        other = checking.of(layers)
        if not other.has_better_verdict(best):
            continue
        share = tuning.quantizer.float_share(layers)
        if count is not None or not search.is_affordable(layers, _EFFORTS[best.verdict].most_share):
            return best, (
                f"With --float-layers {value} the verdict is '{other.judgement.verdict}', and "
                f"{percent(share)} of the multiply-adds are in float."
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


class _Search:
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
        self._sizes = list(_sizes_below(len(layers)))

    def automatic(self) -> list[str]:
        """As many as are worth it. The worse the model, the more they may cost."""
        best = last = self._trials.of([])
        if best.judgement.score is None and best.verdict != "broken":
            return self._fragile[: min(_COUNT_WHEN_BLIND, len(self._first) // 3)]
        for size in self._sizes:
            effort = _EFFORTS[best.verdict]
            is_good_enough = best.verdict == "sound" and best.score >= _GOOD_ENOUGH_DB
            if is_good_enough or size > effort.most_share * len(self._first):
                break
            if (step := self._step(last, size, effort.most_share)) is None:
                break
            last = step
            if step.has_better_verdict(best) or step.score >= best.score + _WORTHWHILE_DB:
                best = step
            elif not effort.is_persistent:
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
        for each in larger if present.verdict == "broken" else larger[:_SIZES_WHEN_DOUBTFUL]:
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
        if last.verdict != "sound":
            orders.append(self._first[::-1])
        options = (list(dict.fromkeys(last.layers + order))[:size] for order in orders)
        affordable = (layers for layers in options if self.is_affordable(layers, most_share))
        return max(map(self._trials.of, affordable), key=lambda trial: trial.score, default=None)


def _sizes_below(layers: int) -> Iterator[int]:
    """2, 4, 8, 16, 24, 32, 48 and so on, and last all layers but one."""
    size = 2
    while size < layers - 1:
        yield size
        size += size if size < 16 else 2 ** (size.bit_length() - 2)
    if layers > 1:
        yield layers - 1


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
