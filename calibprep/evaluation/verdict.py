"""The verdict and its limits, and the result that `compare`, `quantize` and `calibrate` share."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from calibprep.evaluation.agreement import Agreement
from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.layers import Drop
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.signal import OutputFigures, Signal, worst_db
from calibprep.problems import Problem, StrPath, error, warning
from calibprep.problems.wording import counted, percent, some

Verdict = Literal["sound", "cannot tell", "doubtful", "broken"]
BEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)

MEANINGS: dict[Verdict, str] = {
    "sound": "INT8 has kept the float model's accuracy.",
    "cannot tell": "There is too little evidence.",
    "doubtful": "INT8 may have lost accuracy.",
    "broken": "INT8 has lost too much. Do not ship it.",
}
OWN_SCORE = "--metric"  # its key among the scores

_LEAST_SQNR_DB = 7.0  # of an output that is read. Halving all its values gives 6 dB.
_MOST_GAIN, _LEAST_CHANGE_OF_UNITS = 1.4, 16
_MOST_FADING = 1.25  # the ratio of two models' scores
_LEAST_INVENTED = 6  # answers of one class
_NEAR_DRIFT = 0.3  # of its limit
LEAST_LABELLED = 20  # samples, before their labels count

VERDICT_CODES = ("int8-broken", "int8-doubtful")


class Evidence(NamedTuple):
    """`agreements` and `scores` go by the answers' keys."""

    signal: Signal
    unjudged: Collection[str]
    agreements: Mapping[str, Agreement]
    scores: Mapping[str, Labelled]
    names: ClassNames


class Objection(NamedTuple):
    """
    measured_by: for a doubt that labels can settle, the key of the score that can.
    most_points: how much it may cost at worst, where that is known.
    """

    verdict: Verdict
    reason: str
    measured_by: str | None = None
    most_points: float = 0
    suggests_a_large_loss: bool = False


class Decision(NamedTuple):
    """
    reasons: why the verdict is no better.
    gate: the errors under --max-loss.
    is_large_loss_likely: whether a loss of two points is.
    is_near_a_limit: whether more samples may well change the verdict.
    """

    verdict: Verdict
    reasons: list[str]
    gate: list[Problem]
    is_large_loss_likely: bool
    is_near_a_limit: bool


def decide(evidence: Evidence, max_loss: float | None, candidate: str) -> Decision:
    scores = {key: s for key, s in evidence.scores.items() if s.samples >= LEAST_LABELLED}
    objections = list(_of_the_outputs(evidence))
    for key, agreement in evidence.agreements.items():
        objections += _of_an_answer(key, agreement, evidence)
    for key, score in scores.items():
        objections += _of_a_score(key, score, max_loss)
    if not evidence.agreements and not evidence.unjudged and not _is_negligible(evidence.signal):
        reason = "The outputs are not decoded, and no score shows for sure that little is lost."
        objections.append(Objection("cannot tell", reason, OWN_SCORE))
    settled = {key for key, score in scores.items() if _is_surely_small(score, max_loss)}
    objections = [each for each in objections if each.measured_by not in settled]
    verdict = BEST_FIRST[max((BEST_FIRST.index(each.verdict) for each in objections), default=0)]
    gate = [] if max_loss is None else _gate(evidence.scores, objections, max_loss, candidate)
    are_near = [_is_near_a_limit(a) for key, a in evidence.agreements.items() if key not in settled]
    are_near += [_may_be_chance(score, max_loss) for score in scores.values()]
    return Decision(
        verdict,
        reasons=[each.reason for each in objections if each.verdict == verdict],
        gate=list(gate),
        is_large_loss_likely=any(each.suggests_a_large_loss for each in objections),
        is_near_a_limit=verdict != "broken" and any(are_near),
    )


def _of_the_outputs(evidence: Evidence) -> Iterator[Objection]:
    signal = evidence.signal
    if signal.spoilt_samples:
        samples = counted(signal.spoilt_samples, "sample")
        yield Objection(
            "broken", f"INT8 gives NaN or infinity for {samples}, where float does not."
        )
    if signal.reference_has_nan:
        yield Objection("cannot tell", "The float model itself gives NaN.")
    if stuck := [repr(name) for name, output in signal.outputs.items() if output.is_stuck]:
        yield Objection(
            "broken", f"INT8 gives the same {some(stuck)} for every sample, unlike float."
        )
    if unrelated := [repr(name) for name, output in signal.outputs.items() if output.is_unrelated]:
        yield Objection("broken", f"INT8's {some(unrelated)} has lost all relation to float's.")
    if evidence.unjudged:
        names = some(list(map(repr, evidence.unjudged)))
        reason = f"No answer reads all of {names}, and the error there is too large to ignore."
        yield Objection("cannot tell", reason)
    for name, output in signal.outputs.items():
        # A far larger factor lies between pixels and shares of the input, which we read alike.
        if (gain := output.gain) and _MOST_GAIN < max(gain, 1 / gain) < _LEAST_CHANGE_OF_UNITS:
            yield Objection("doubtful", f"INT8's {name!r} is {gain:.2f} times float's.")
    # Most of a detector's values are those of the background, where noise is harmless.
    if not any(isinstance(each.kind, Boxes) for each in evidence.agreements.values()):
        for name, figures in signal.figures().items():
            sqnr = math.inf if figures.sqnr_db is None else figures.sqnr_db
            if sqnr < _LEAST_SQNR_DB and name not in evidence.unjudged:
                reason = f"INT8's {name!r} is far from float's, with an SQNR of {sqnr:.1f} dB."
                key = name if name in evidence.agreements else next(iter(evidence.agreements), None)
                yield Objection("doubtful", reason, key or OWN_SCORE)


def _is_negligible(signal: Signal) -> bool:
    """Whether the error is too small to matter, whatever the outputs mean."""
    has_figures = any(figures.sqnr_db is not None for figures in signal.figures().values())
    return has_figures and all(output.is_clean for output in signal.outputs.values())


def _of_an_answer(key: str, agreement: Agreement, evidence: Evidence) -> Iterator[Objection]:
    total, limits, noun = agreement.total, agreement.kind.limits, agreement.kind.noun
    if agreement.answered < limits.least_answered and not _is_negligible(evidence.signal):
        reason = (
            f"The {noun} are too few or too alike, as a verdict needs them in "
            f"{limits.least_answered} samples. Check the recipe, or give more and varied samples."
        )
        yield Objection("cannot tell", reason)
    if agreement.answered < min(limits.least_answered, agreement.samples / 2):
        return  # a stray answer or two among many empty samples say nothing

    harm = agreement.mean(total.harm)
    is_surely_harmed = agreement.answered > 1 and harm - 2 * agreement.harm_error > limits.sound
    if harm > limits.broken and is_surely_harmed:
        yield Objection("broken", f"Its {noun} are far from float's.")
    elif total.missed > limits.most_missed * total.found:
        missed = f"{percent(total.missed, total.found)} of float's {noun}"
        reason = f"It loses {missed}, and a sound model at most {percent(limits.most_missed)}."
        yield Objection("doubtful", reason, key, 100 * total.missed / total.found, True)
    elif harm > limits.sound or agreement.mean(total.drift) > limits.most_drift:
        reason = f"Its {noun} are further from float's than a sound model's."
        yield Objection("doubtful", reason, key, 100 * harm, limits.is_doubt_costly)
    elif (noise := worst_db(evidence.signal.figures())) is not None and noise < limits.least_db:
        yield Objection("doubtful", f"Its {noun} have a column SNR of only {noise:.1f} dB.")

    for kind, (kept, count) in total.by_class.items():
        if lost := _loss_of_a_class(kept, count):
            yield Objection(lost, f"It loses {agreement.class_phrase(kind, evidence.names)}.")
    # Like faded scores, faint ghosts and objects of a class without labels cost no mAP.
    if total.added > limits.most_added * total.found and total.added >= _LEAST_INVENTED:
        yield Objection(
            "doubtful", f"It adds {total.added:.0f} {noun} to float's {total.found:.0f}."
        )
    for kind, added in total.added_by_class.items():
        if added >= max(_LEAST_INVENTED, total.by_class.get(kind, (0, 0))[1]):
            yield Objection("doubtful", f"It adds {added} {noun} of {evidence.names.of(kind)}.")
    lower, higher = sorted([total.float_level, total.int8_level])
    if total.float_level > 0 and higher > _MOST_FADING * lower:
        level = percent(max(0, total.int8_level), total.float_level)
        yield Objection("doubtful", f"The values behind its {noun} are {level} of float's.")
    if (unscored := agreement.mean(total.unscored)) > limits.most_unscored:
        yield Objection("doubtful", agreement.kind.unscored_phrase.format(percent(unscored)))


def _loss_of_a_class(kept: float, count: float) -> Verdict | None:
    """A mean over all answers can hide it."""
    if count >= 10 and kept <= count / 10:
        return "broken"
    is_lost = (count >= 6 and kept < count / 2) or (count >= 3 and kept <= count / 10)
    return "doubtful" if is_lost else None


def _is_near_a_limit(agreement: Agreement) -> bool:
    total, limits = agreement.total, agreement.kind.limits
    if agreement.answered < limits.least_answered:
        return True
    if abs(agreement.mean(total.drift) / limits.most_drift - 1) < _NEAR_DRIFT:
        return True
    missed = total.missed / (total.found or 1)
    missed_error = math.sqrt(missed * (1 - missed) / (total.found or 1))
    may_miss = limits.most_missed < 1 and abs(missed - limits.most_missed) < 2 * missed_error
    return may_miss or abs(agreement.mean(total.harm) - limits.sound) < 2 * agreement.harm_error


def _point(score: Labelled) -> float:
    """For the user's own metric, a point is a hundredth of the float model's score."""
    return 1.0 if score.in_points else abs(score.float) / 100


def _allowance(score: Labelled, max_loss: float | None) -> tuple[float, float]:
    """The loss that is allowed, and the one that is clearly too large: a point more."""
    allowed = _point(score) if max_loss is None else max_loss
    return allowed, allowed + _point(score)


def _is_over(score: Labelled, limit: float) -> bool:
    return round(score.loss, 9) > limit


def _is_surely_small(score: Labelled, max_loss: float | None) -> bool:
    allowed, too_large = _allowance(score, max_loss)
    return not _is_over(score, allowed) and score.interval[1] <= too_large


def _may_be_chance(score: Labelled, max_loss: float | None) -> bool:
    allowed, _ = _allowance(score, max_loss)
    return _is_over(score, allowed) and score.interval[0] < allowed


def _of_a_score(key: str, score: Labelled, max_loss: float | None) -> Iterator[Objection]:
    allowed, too_large = _allowance(score, max_loss)
    least, most = score.interval
    loses = f"It loses {_amount(score)}"
    is_large = _is_over(score, too_large)
    # Over our own limit, a loss counts if it is no chance. Over the user's, it always does.
    is_believed = least > 0 or max_loss is not None
    if least > too_large:
        yield Objection("broken", f"{loses}, and surely over {too_large:.3g}.", key)
    elif is_large or (is_believed and _is_over(score, allowed)):
        reason = f"{loses}, and may lose up to {_figure(most, score)}."
        yield Objection("doubtful", reason, key, suggests_a_large_loss=is_large)
    if -most > _point(score):
        reason = f"No quantizer surely gains so much {score.metric}."
        yield Objection("doubtful", f"{reason} The labels may be wrong, or the models swapped.")


def _figure(loss: float, score: Labelled) -> str:
    return f"{loss:.2f}" if score.in_points else f"{loss:.4g}"


def _amount(score: Labelled) -> str:
    unit = "points of" if score.in_points else "of"
    return f"{_figure(score.loss, score)} {unit} {score.metric}"


def _gate(
    scores: Mapping[str, Labelled], objections: list[Objection], max_loss: float, candidate: str
) -> Iterator[Problem]:
    """A gate that cannot measure must not pass."""
    for score in scores.values():
        if _is_over(score, max_loss):
            message = f"loses {_amount(score)}, and --max-loss allows {max_loss:g}"
            yield error("loss-too-large", candidate, message)
    samples = min((score.samples for score in scores.values()), default=0)
    if samples < LEAST_LABELLED:
        message = (
            f"cannot be held to --max-loss, which needs {LEAST_LABELLED} samples with labels that "
            f"score the model's answers, and has {samples or 'none'}"
        )
        yield error("loss-unmeasured", candidate, message, "Give more labelled photos.")
        return
    unmeasured = [
        each for each in objections if each.measured_by not in scores or each.most_points > max_loss
    ]
    if unmeasured and not any(_is_over(score, max_loss) for score in scores.values()):
        worst = max(unmeasured, key=lambda each: BEST_FIRST.index(each.verdict))
        message = "fails --max-loss on a finding that these labels cannot settle"
        yield error("loss-unmeasured", candidate, message, worst.reason)


# The result that `compare`, `quantize` and `calibrate` share.


@dataclass(frozen=True)
class WorstSample:
    """A sample on which the two models differ.

    Attributes:
        source: The photo's name.
        index: The sample's place in the set, or among the chosen photos.
        agreement: From 0 to 1.
        change: What INT8 does, such as "misses 2 of 5 objects".
    """

    source: str
    index: int
    agreement: float
    change: str


@dataclass(frozen=True)
class Findings:
    """What a comparison of two models has found.

    verdict: "sound", "doubtful", "broken" or "cannot tell".
    reasons: the sentences of the summary that say why the verdict is no better.
    task: how the outputs were decoded: a task's name, "custom" for a function, or None.
    samples: how many were compared.
    agreement: how far INT8's worst kind of answer is the float model's, from 0 to 1, or None.
    labelled: the task's main score for both models, and the loss, if there are labels.
    scores: every labelled score, the main one first.
    unjudged: the outputs of which some part is neither read into an answer nor clean.
    summary: these findings in sentences.
    notes: sentences on what was decided for you.
    worst: up to twelve samples on which the answers differ, the most telling first.
    outputs: each output's signal figures.
    worst_layers: for two ONNX files, up to five layers at which the error grows most.
    problems: every warning and error.
    strict: whether a warning, too, makes the result not `ok`.
    """

    verdict: Verdict
    reasons: list[str]
    task: str | None
    samples: int
    agreement: float | None
    labelled: Labelled | None
    scores: list[Labelled]
    unjudged: list[str]
    summary: list[str]
    notes: list[str]
    worst: list[WorstSample]
    outputs: dict[str, OutputFigures]
    worst_layers: list[Drop]
    problems: list[Problem]
    strict: bool

    @property
    def ok(self) -> bool:
        """False if the model is broken or fails --max-loss."""
        return not any(self.strict or problem.severity == "error" for problem in self.problems)


def verdict_problems(verdict: Verdict, file: StrPath, remedy: str) -> list[Problem]:
    if verdict == "broken":
        return [error("int8-broken", os.fspath(file), "is broken", remedy)]
    if verdict == "doubtful":
        return [warning("int8-doubtful", os.fspath(file), "may have lost accuracy", remedy)]
    return []
