"""Whether an INT8 model is sound. docs/measurements.md has the evidence for the limits."""

import math
import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.signal import OutputFigures, worst_db
from calibprep.problems import Problem, StrPath, warning

Verdict = Literal["sound", "cannot tell", "doubtful", "broken"]

MEANINGS: dict[Verdict, str] = {
    "sound": "INT8 has kept the float model's accuracy.",
    "doubtful": "INT8 may have lost accuracy.",
    "broken": "INT8 has lost too much. Do not ship it.",
    "cannot tell": "There is no evidence either way.",
}

NOISY_BELOW_DB = 10.0  # of column SNR
_NEGLIGIBLE_DB = 30.0  # of column SNR
_NEGLIGIBLE_SQNR_DB = 60.0  # for an output with too few values to have a column SNR
_LEAST_LABELLED = 20  # samples, before their labels can decide
_SMALL_LOSS, _LARGE_LOSS = 1.0, 2.0  # points


class Limits(NamedTuple):
    """For one kind of answer. `agreement.Tally` explains harm and drift."""

    sound: float  # the most harm of a sound model
    broken: float  # the most harm of one that is not broken
    most_drift: float = math.inf
    most_missed: float = 1.0
    least_db: float = -math.inf  # of column SNR
    least_answered: int = 8  # samples, before their answers can clear a model


class Evidence(NamedTuple):
    """What the decoded answers show."""

    harm: float
    harm_error: float
    drift: float
    missed: float  # a share of the float model's answers
    loses_a_class: bool  # which a mean over all answers can hide
    answered: int  # the samples in which either model finds something
    samples: int
    limits: Limits


def is_negligible(outputs: Mapping[str, OutputFigures]) -> bool:
    """Whether the error is too small to matter, whatever the outputs mean."""

    def is_clean(figures: OutputFigures) -> bool:
        if figures.column_snr_db is not None:
            return figures.column_snr_db >= _NEGLIGIBLE_DB
        return figures.sqnr_db is not None and figures.sqnr_db >= _NEGLIGIBLE_SQNR_DB

    return all(map(is_clean, outputs.values()))


def by_answers(evidence: Evidence | None, outputs: Mapping[str, OutputFigures]) -> Verdict:
    # A stray answer or two among many empty samples say nothing.
    if evidence and evidence.answered >= min(evidence.limits.least_answered, evidence.samples / 2):
        harm, limits = evidence.harm, evidence.limits
        is_surely_harmed = evidence.answered > 1 and harm - 2 * evidence.harm_error > limits.sound
        if harm > limits.broken and is_surely_harmed:
            return "broken"
        if harm > limits.sound or evidence.missed > limits.most_missed or evidence.loses_a_class:
            return "doubtful"
        if evidence.answered >= limits.least_answered:
            noise_db = worst_db(outputs)
            is_noisy = noise_db is not None and noise_db < limits.least_db
            return "doubtful" if is_noisy or evidence.drift > limits.most_drift else "sound"
    return "sound" if is_negligible(outputs) else "cannot tell"


def with_labels(verdict: Verdict, labelled: Labelled) -> Verdict:
    """The labels overrule the answers where their interval is narrow enough."""
    if labelled.samples < _LEAST_LABELLED:
        return verdict
    least, most = labelled.interval
    if least > _LARGE_LOSS:
        return "broken"
    if labelled.loss <= _SMALL_LOSS and most <= _LARGE_LOSS:
        return "sound"
    if labelled.loss > _SMALL_LOSS and least > 0 and verdict != "broken":
        return "doubtful"
    return verdict


def verdict_problems(verdict: Verdict, file: StrPath, remedy: str) -> list[Problem]:
    if verdict == "broken":
        message = "is BROKEN: its answers are far from the float model's"
        return [warning("int8-broken", os.fspath(file), message, remedy)]
    if verdict == "doubtful":
        message = "is doubtful: it may have lost some accuracy"
        return [warning("int8-doubtful", os.fspath(file), message, remedy)]
    return []
