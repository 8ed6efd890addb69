"""The result that `compare`, `quantize` and `calibrate` share."""

import os
from dataclasses import dataclass

from calibprep.evaluation.layers import Drop
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.signal import OutputFigures
from calibprep.evaluation.verdict import Verdict
from calibprep.problems import Problem, StrPath, error, warning

VERDICT_CODES = ("int8-broken", "int8-doubtful")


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
