"""The one path from two runners' outputs to a verdict."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation import scoring, verdict
from calibprep.evaluation.agreement import LEAST_SCORE, Agreement, Tally, as_counted
from calibprep.evaluation.answers import Answer, ClassNames, names_in
from calibprep.evaluation.batches import Batch, Batches, Origin
from calibprep.evaluation.interpretation import Interpretation, interpretation_of, samples_of
from calibprep.evaluation.layers import Drop
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.pairing import MOST_PROBED_BYTES, PROBED_SAMPLES, Results
from calibprep.evaluation.signal import OutputFigures, Signal, worst_db
from calibprep.evaluation.verdict import Verdict
from calibprep.models.model import Model
from calibprep.problems import Problem, warning
from calibprep.problems.wording import counted
from calibprep.runtimes import Outputs, Runner, open_runner
from calibprep.runtimes.model_file import ModelRunner
from calibprep.runtimes.runner import bytes_of
from calibprep.system.arrays import Array
from calibprep.system.files import MIB
from calibprep.system.workers import Workers, usable_cores

AT_ONCE = 2  # batches, as one batch of a small model cannot keep the cores busy

_MOST_AHEAD, _MOST_BYTES_AHEAD = 32, 64 * MIB  # with many ahead, the threads seldom interrupt us
_MOST_KEPT_BYTES = 96 * MIB  # enough for 32 samples of YOLOv8 at 640x640
_MOST_WORST = 12
_LEAST_SCORE_FOR_MAP = 0.001
_LEAST_DRIFT = 1e-10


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


class Difference(NamedTuple):
    origin: Origin
    tally: Tally
    reference: Answer
    candidate: Answer


class Example(NamedTuple):
    """One of the worst samples, for a page."""

    source: str
    agreement: float
    change: str
    picture: Array | None
    reference: Answer
    candidate: Answer


@dataclass(frozen=True)
class Findings:
    """What a comparison of two models has found.

    task: how the outputs were decoded: a task's name, "custom" for a function, or None.
    samples: how many were compared.
    agreement: how far the INT8 model's answers are the float model's, from 0 to 1, or None.
    verdict: "sound", "doubtful", "broken" or "cannot tell".
    labelled: both models' scores and the loss, if there are labels.
    summary: these findings in sentences.
    notes: sentences on what was decided for you.
    worst: up to twelve samples on which the answers differ, the most telling first.
    outputs: each output's kind and signal figures.
    worst_layers: for two ONNX files, up to five layers at which the error grows most.
    problems: every warning and error.
    strict: whether a warning, too, makes the result not `ok`.
    """

    task: str | None
    samples: int
    agreement: float | None
    verdict: Verdict
    labelled: Labelled | None
    summary: list[str]
    notes: list[str]
    worst: list[WorstSample]
    outputs: dict[str, OutputFigures]
    worst_layers: list[Drop]
    problems: list[Problem]
    strict: bool

    @property
    def ok(self) -> bool:
        return not any(self.strict or problem.severity == "error" for problem in self.problems)


@dataclass(frozen=True)
class Judgement(Findings):
    """`score` is in decibels, and rises smoothly as the candidate nears the reference."""

    score: float | None
    class_names: ClassNames
    differences: list[Difference]  # one for each of `worst`

    @property
    def is_noisy(self) -> bool:
        return any(problem.code == "int8-noisy" for problem in self.problems)

    @property
    def findings(self) -> Findings:
        return Findings(**{field.name: getattr(self, field.name) for field in fields(Findings)})

    def examples(self, batches: Batches) -> list[Example]:
        return [
            Example(
                str(origin),
                worst.agreement,
                worst.change,
                batches.picture(origin),
                *as_counted(*answers),
            )
            for worst, (origin, _, *answers) in zip(self.worst, self.differences, strict=True)
        ]


class Judge:
    """Holds one float model and its samples, against which any number of candidates are judged.

    With `keep`, the float model's outputs and answers are kept for the next candidate, if they fit.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        task: str | None = None,
        decode: Any = None,
        reference: Runner | None = None,
        keep: bool = True,
    ) -> None:
        self.batches, self.reference = batches, reference or open_runner(model)
        self._names = names_in(model.metadata)
        self._outputs: dict[int, Outputs] = {}  # by the batch's number
        self._answers: dict[int, list[Answer]] = {}
        probed_bytes = 0
        for number in range(min(len(batches), math.ceil(PROBED_SAMPLES / batches.batch_size))):
            batch = batches[number]
            outputs = self._outputs[number] = _run(self.reference, batch)
            probed_bytes += bytes_of(outputs)
            if probed_bytes > MOST_PROBED_BYTES:
                break
        self._keeps = keep and probed_bytes / len(self._outputs) * len(batches) <= _MOST_KEPT_BYTES
        batch_bytes = bytes_of(batch.feed) + 2 * bytes_of(outputs)
        self._ahead = min(_MOST_AHEAD, AT_ONCE + _MOST_BYTES_AHEAD // max(1, batch_bytes))
        least_score = _LEAST_SCORE_FOR_MAP if batches.truth else LEAST_SCORE
        probed = list(self._outputs.values())
        self.meaning = interpretation_of(
            model, batches, batch.feed, probed, task, decode, least_score
        )

    def judge(
        self,
        candidate: Runner,
        labelled: bool = True,
        aligned: Callable[[Iterable[Results]], Iterable[Results]] = iter,
    ) -> Judgement:
        """`aligned` brings the candidate's outputs into the reference's form."""
        run = _Run(self.meaning, self._names, self.batches, labelled)
        for number, (batch, wanted, found) in enumerate(aligned(self._results(candidate))):
            run.signal.add(wanted, found, len(batch.origins))
            if self.meaning.task is None:
                continue
            references = self._answers.get(number) or self._decoded(wanted, batch)
            if number in self._outputs:
                self._answers[number] = references
            for each in zip(batch.origins, references, self._decoded(found, batch), strict=True):
                run.add(*each)
        return run.judgement(candidate.name)

    def _results(self, candidate: Runner) -> Iterator[Results]:
        """Model files run ahead on other threads, so that no core waits while we decode.

        Any other candidate stays on the caller's thread, to which a GPU's context may belong.
        """
        runs_ahead = isinstance(candidate, ModelRunner)

        def started(number: int) -> tuple[Batch, Outputs, Outputs | None]:
            batch = self.batches[number]
            if (wanted := self._outputs.get(number)) is None:
                wanted = _run(self.reference, batch)
                if self._keeps:
                    self._outputs[number] = wanted
            return batch, wanted, _run(candidate, batch) if runs_ahead else None

        workers = Workers(min(AT_ONCE, usable_cores()))
        ahead = self._ahead if runs_ahead else AT_ONCE
        with workers.in_order(started, range(len(self.batches)), ahead) as results:
            for number, (batch, wanted, found) in enumerate(results):
                yield batch, wanted, found or _run(candidate, batch)
                self.batches.report_done(number)

    def _decoded(self, outputs: Outputs, batch: Batch) -> list[Answer]:
        samples = samples_of(outputs, len(batch.origins))
        return list(map(self.meaning.answer, samples, batch.origins))


def _run(runner: Runner, batch: Batch) -> Outputs:
    return runner.run(batch.feed, [origin.place for origin in batch.origins])


class _Run:
    """What is kept of one candidate's pass over the samples."""

    def __init__(
        self, meaning: Interpretation, names: ClassNames, batches: Batches, labelled: bool
    ) -> None:
        self.signal = Signal(meaning.kinds)
        self._meaning, self._names, self._samples = meaning, names, batches.samples
        self._agreement: Agreement | None = None
        self._scoring = None
        if labelled and batches.truth:
            self._scoring = scoring.Scoring(batches.truth, names, meaning.classes, batches.name)
        self._worst: list[tuple[float, float, int, Difference]] = []  # a heap

    def add(self, origin: Origin, reference: Answer, candidate: Answer) -> None:
        self._agreement = self._agreement or Agreement(reference, self._meaning.size)
        with np.errstate(all="ignore"):
            tally = self._agreement.add(reference, candidate)
        if self._scoring:
            self._scoring.add(origin, reference, candidate)
        if lost := 1 - self._agreement.share(tally):
            difference = Difference(origin, tally, reference, candidate)
            # Missing one faint object of one is less telling than missing five clear ones of six.
            entry = (lost * math.sqrt(tally.weight), tally.harm, -origin.place, difference)
            keeping = heapq.heappush if len(self._worst) < _MOST_WORST else heapq.heappushpop
            keeping(self._worst, entry)

    def judgement(self, candidate: str) -> Judgement:
        agreement, outputs = self._agreement, self.signal.figures()
        labelled = self._scoring.score() if self._scoring else None
        names = self._scoring.names if self._scoring else self._names
        decided, reasons = self._verdict(outputs, labelled)
        summary = list(agreement.sentences(names)) if agreement else []
        summary += [scoring.sentence(labelled)] if labelled else []
        differences = [entry[-1] for entry in sorted(self._worst, reverse=True)]
        worst = [
            WorstSample(
                origin.source,
                origin.place,
                agreement.share(tally),
                agreement.change(tally, reference, candidate, names),
            )
            for origin, tally, reference, candidate in differences
            if agreement
        ]
        problems = self._scoring.problems if self._scoring else []
        notes = self._meaning.notes + (self._scoring.notes if self._scoring else [])
        if decided == "cannot tell":
            problems = problems + self._meaning.problems + _noise_problems(outputs, candidate)
        else:  # an unknown task has not stood in the way
            notes += map(str, self._meaning.problems)
        return Judgement(
            task=self._meaning.task,
            samples=self._samples,
            agreement=agreement.share(agreement.total) if agreement else None,
            verdict=decided,
            labelled=labelled,
            summary=summary + reasons,
            notes=notes,
            worst=worst,
            outputs=outputs,
            worst_layers=[],
            problems=problems,
            strict=False,
            score=self._score(outputs),
            class_names=names,
            differences=differences,
        )

    def _verdict(
        self, outputs: dict[str, OutputFigures], labelled: Labelled | None
    ) -> tuple[Verdict, list[str]]:
        """With the reason, where the answers' own sentence does not give it."""
        signal, agreement = self.signal, self._agreement
        if signal.candidate_not_finite:
            samples = counted(signal.candidate_not_finite, "sample")
            return "broken", [f"INT8 gives NaN or infinity for {samples}, where float does not."]
        if signal.reference_has_nan:
            return "cannot tell", ["The float model itself gives NaN."]
        decided = verdict.by_answers(agreement.evidence() if agreement else None, outputs)
        reason = ""
        if agreement is None:
            if decided == "sound":
                reason = "INT8's error is too small to matter."
            elif signal.is_stuck:
                return "broken", ["INT8 gives the same outputs for every sample, unlike float."]
        elif decided == "cannot tell":
            reason = "The answers are too few or too alike. Check the recipe, or vary the samples."
        elif decided != "sound" and agreement.looks_sound:
            reason = "The answers mostly match, but their scores or places differ too much."
        if labelled and labelled.is_meaningful:
            by_labels = verdict.with_labels(decided, labelled)
            if by_labels != decided:
                return by_labels, []
        return decided, [reason] if reason else []

    def _score(self, outputs: dict[str, OutputFigures]) -> float | None:
        agreement = self._agreement
        if self.signal.candidate_not_finite or not (agreement and agreement.is_graded):
            return worst_db(outputs)
        return -20 * math.log10(max(agreement.evidence().drift, _LEAST_DRIFT))


def _noise_problems(outputs: dict[str, OutputFigures], candidate: str) -> list[Problem]:
    noise_db = worst_db(outputs)
    if noise_db is None or noise_db >= verdict.NOISY_BELOW_DB:
        return []
    message = f"has much noise in its outputs, with a column SNR of {noise_db:.1f} dB"
    return [warning("int8-noisy", candidate, message, "Check its answers before you ship it.")]
