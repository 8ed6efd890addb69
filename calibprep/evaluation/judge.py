"""The one path from two runners' outputs to a verdict."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation import scoring
from calibprep.evaluation.agreement import Agreement
from calibprep.evaluation.answers.answer import Answers, Marks, Tally
from calibprep.evaluation.answers.boxes import LEAST_SCORE
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.coverage import Coverage
from calibprep.evaluation.interpretation import Judging, finite, interpretation_of, samples_of
from calibprep.evaluation.labelling import LABEL_FORMS
from calibprep.evaluation.own_code import OwnMetric
from calibprep.evaluation.pairing import Results, take_probes
from calibprep.evaluation.signal import Signal, worst_db
from calibprep.evaluation.verdict import (
    LEAST_LABELLED,
    OWN_SCORE,
    Evidence,
    Findings,
    WorstSample,
    decide,
)
from calibprep.models.model import Model
from calibprep.problems import Problem, UsageError, warning
from calibprep.runtimes import Outputs, Runner, open_runner
from calibprep.runtimes.runner import bytes_of
from calibprep.sampling.regions import Origin
from calibprep.stream.samples import Batch, Batches
from calibprep.system.files import MIB
from calibprep.system.workers import Workers, usable_cores

AT_ONCE = 2  # batches, as one batch of a small model cannot keep the cores busy

_MOST_AHEAD, _MOST_BYTES_AHEAD = 32, 64 * MIB  # with many ahead, the threads seldom interrupt us
_MOST_KEPT_BYTES = 96 * MIB  # enough for 32 samples of YOLOv8 at 640x640
_MOST_WORST, _MOST_TELLING = 12, 4  # samples
_LEAST_SCORE_FOR_MAP = 0.001
_LEAST_DRIFT = 1e-10
_NOISY_BELOW_DB = 10.0  # of column SNR


class Difference(NamedTuple):
    """A sample on which the answers differ."""

    origin: Origin
    tallies: dict[str, Tally]
    reference: Answers
    candidate: Answers


@dataclass(frozen=True)
class Judgement:
    """The findings, and what the search for float layers and the page need besides.

    score: in decibels. It rises smoothly as the candidate nears the reference.
    differences: one for each of the findings' worst samples.
    """

    findings: Findings
    score: float | None
    is_large_loss_likely: bool
    is_near_a_limit: bool
    class_names: ClassNames
    differences: list[Difference]


class _Best:
    """Keeps the few things of the highest ranks. No two ranks may be equal."""

    def __init__(self, most: int) -> None:
        self._most, self._heap = most, list[tuple[Any, Any]]()

    def add(self, rank: tuple[float, ...], thing: Any) -> None:
        keeping = heapq.heappush if len(self._heap) < self._most else heapq.heappushpop
        keeping(self._heap, (rank, thing))

    def best_first(self) -> list[Any]:
        return [thing for _, thing in sorted(self._heap, reverse=True)]


@dataclass
class _Run:
    """What is kept of one candidate's pass over the samples."""

    signal: Signal
    scoring: scoring.Scoring | None
    metric: OwnMetric | None
    agreements: dict[str, Agreement] = field(default_factory=dict)
    worst: _Best = field(default_factory=lambda: _Best(_MOST_WORST))
    # The float model's outputs, with their origins, for the samples in which it finds most.
    telling: _Best = field(default_factory=lambda: _Best(_MOST_TELLING))


class Judge:
    """Holds one float model and its samples, against which any number of candidates are judged.

    With `keep`, the float model's outputs and answers are kept for the next candidate, if they fit.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        judging: Judging,
        reference: Runner | None = None,
        keep: bool = True,
    ) -> None:
        self.batches, self.judging = batches, judging
        self.reference = reference or open_runner(model)
        firsts = (batches[number] for number in range(len(batches)))
        probes = take_probes((batch, _run(self.reference, batch), {}) for batch in firsts)
        self._outputs = {number: outputs for number, (_, outputs, _) in enumerate(probes)}
        batch, outputs, _ = probes[0]
        self._keeps = keep and bytes_of(outputs) * len(batches) <= _MOST_KEPT_BYTES
        batch_bytes = bytes_of(batch.feed) + 2 * bytes_of(outputs)
        self._ahead = min(_MOST_AHEAD, AT_ONCE + _MOST_BYTES_AHEAD // max(1, batch_bytes))
        least_score = _LEAST_SCORE_FOR_MAP if batches.truth else LEAST_SCORE
        probed = list(self._outputs.values())
        self.interpretation = interpretation_of(model, batches, probed, judging, least_score)
        # What is learnt of the float model serves every candidate.
        self._answers: dict[int, Answers] = {}  # by the sample's place
        self._marks: dict[int, dict[str, Marks]] = {}
        self._coverage = Coverage(self.interpretation, batches, self.reference)

    def check_gate(self) -> None:
        """Refuses --max-loss before the work, if nothing could measure a loss."""
        judging = self.judging
        if judging.max_loss is None or judging.metric is not None:
            return
        if self.batches.truth is None:
            hint = f"{LABEL_FORMS} For a set, give them with --labels SOURCE. Or give --metric."
            raise UsageError("--max-loss needs labels, and there are none", hint)
        if self.interpretation.decoder is None:
            message = "--max-loss needs labels that can score this model's answers"
            raise UsageError(message, str(self.interpretation.request))

    def judge(
        self,
        candidate: Runner,
        aligned: Callable[[Iterable[Results]], Iterable[Results]] = iter,
        runs_ahead: bool = False,
    ) -> Judgement:
        """`aligned` brings the candidate's outputs into the reference's form.

        With `runs_ahead`, the candidate runs on other threads, so that no core waits while we
        decode. The user's code must stay on this thread, to which a GPU's context may belong.
        """
        reading, truth, metric = self.interpretation, self.batches.truth, self.judging.metric
        run = _Run(
            Signal(reading.selections, reading.decoder.reads if reading.decoder else {}),
            scoring.Scoring(truth, reading.names, reading.classes, self.batches.name)
            if truth
            else None,
            OwnMetric(metric) if metric else None,
        )
        for batch, wanted, found in aligned(self._results(candidate, runs_ahead)):
            references, candidates = (samples_of(o, len(batch.origins)) for o in (wanted, found))
            for sample in zip(batch.origins, references, candidates, strict=True):
                self._add(run, *sample)
        return self._judgement(run, candidate.name)

    def _results(self, candidate: Runner, runs_ahead: bool) -> Iterator[Results]:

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

    def _add(self, run: _Run, origin: Origin, wanted: Outputs, found: Outputs) -> None:
        reading, place = self.interpretation, origin.place
        run.signal.add(wanted, found)
        reference = self._answers.get(place) or reading.answers(wanted, origin)
        candidate = reading.answers(found, origin)
        if self._keeps:
            self._answers[place] = reference
        if not run.agreements:
            run.agreements = {key: Agreement(kind, reading.size) for key, kind in reference.items()}
        tallies = {k: each.add(reference[k], candidate[k]) for k, each in run.agreements.items()}
        if run.scoring:
            truth = self.batches.truth
            if place not in self._marks:
                self._marks[place] = scoring.marks_of(reference, truth, origin)
            run.scoring.add(self._marks[place], scoring.marks_of(candidate, truth, origin))
        is_scored = bool(run.metric and run.metric.add(finite(wanted), finite(found), origin))
        found_by_float = sum(tally.found for tally in tallies.values())
        run.telling.add((is_scored, found_by_float, -place), (wanted, origin))
        # Missing one faint object of one is less telling than missing five clear ones of six.
        losses = ((1 - reference[k].agreement(t)) * math.sqrt(t.weight) for k, t in tallies.items())
        if lost := sum(losses):
            harm = sum(tally.harm for tally in tallies.values())
            run.worst.add(
                (lost, harm, -place),
                Difference(origin, tallies, *map(_lean, (reference, candidate))),
            )

    def _judgement(self, run: _Run, candidate: str) -> Judgement:
        reading = self.interpretation
        kinds = {key: agreement.kind for key, agreement in run.agreements.items()}
        scored = run.scoring.scores(kinds) if run.scoring else scoring.Scores(reading.names)
        telling = run.telling.best_first()
        is_decoded = self._coverage.is_borne_out(telling, has_fitting_labels=bool(scored.by_answer))
        agreements = run.agreements if is_decoded else {}
        differences = run.worst.best_first() if is_decoded else []
        # Where masks or keypoints are scored, theirs is the main score, and the boxes come after.
        scores = dict(sorted(scored.by_answer.items(), key=lambda pair: pair[0] == "boxes"))
        if own_score := run.metric and run.metric.score():
            scores[OWN_SCORE] = own_score
        metric = run.metric if own_score and own_score.samples >= LEAST_LABELLED else None
        unjudged = self._coverage.unjudged(run.signal, telling, is_decoded, metric)
        evidence = Evidence(run.signal, unjudged, agreements, scores, scored.names)
        decision = decide(evidence, self.judging.max_loss, candidate)

        notes, problems = scored.notes, scored.problems
        if is_decoded:
            notes = reading.notes + notes
            problems += scoring.unusable_label_problems(self.batches)
        elif unjudged:
            problems += [reading.request, *_noise_problems(run.signal, candidate)]
        elif not own_score:  # an unknown task has not stood in the way
            notes.append(str(reading.request))
        summary = [*_sentences(agreements, scored.names), *scoring.sentences(list(scores.values()))]
        findings = Findings(
            verdict=decision.verdict,
            reasons=decision.reasons,
            task=reading.task if is_decoded else None,
            samples=self.batches.samples,
            agreement=min((each.share for each in agreements.values()), default=None),
            labelled=next(iter(scores.values()), None),
            scores=list(scores.values()),
            unjudged=unjudged,
            summary=summary + decision.reasons,
            notes=notes,
            worst=[_worst_sample(each, scored.names) for each in differences],
            outputs=run.signal.figures(),
            worst_layers=[],
            problems=problems + decision.gate,
            strict=self.judging.strict,
        )
        score = _score(run.signal, list(agreements.values()))
        return Judgement(
            findings,
            score,
            decision.is_large_loss_likely,
            decision.is_near_a_limit,
            scored.names,
            differences,
        )


def _run(runner: Runner, batch: Batch) -> Outputs:
    return runner.run(batch.feed, batch.places)


def _lean(answers: Answers) -> Answers:
    return {key: answer.lean() for key, answer in answers.items()}


def _worst_sample(difference: Difference, names: ClassNames) -> WorstSample:
    origin, tallies, reference, candidate = difference
    shares = {key: reference[key].agreement(tally) for key, tally in tallies.items()}
    changes = [
        reference[key].change(candidate[key], tallies[key], names)
        for key, share in shares.items()
        if share < 1
    ]
    return WorstSample(origin.source, origin.place, min(shares.values()), "; ".join(changes))


def _sentences(agreements: dict[str, Agreement], names: ClassNames) -> Iterator[str]:
    nouns = [each.kind.noun for each in agreements.values()]
    for place, (key, agreement) in enumerate(agreements.items()):
        # Masks and keypoints have nothing to say where no boxes are paired.
        if agreement.total.found or place == 0:
            head = f"In {key!r}: " if nouns.count(agreement.kind.noun) > 1 else ""
            yield from (head + sentence for sentence in agreement.sentences(names))


def _score(signal: Signal, agreements: list[Agreement]) -> float | None:
    """Each answer's drift counts against its own limit, so that none hides another."""
    graded = [each for each in agreements if each.kind.is_graded and each.total.weight]
    if signal.spoilt_samples or not graded:
        return worst_db(signal.figures())
    drifts = [each.mean(each.total.drift) / each.kind.limits.sound for each in graded]
    drift = graded[0].kind.limits.sound * float(np.mean(drifts))
    return -20 * math.log10(max(drift, _LEAST_DRIFT))


def _noise_problems(signal: Signal, candidate: str) -> list[Problem]:
    noise_db = worst_db(signal.figures())
    if noise_db is None or noise_db >= _NOISY_BELOW_DB:
        return []
    message = f"has much noise in its outputs, with a column SNR of {noise_db:.1f} dB"
    return [warning("int8-noisy", candidate, message, "Check its answers before you ship it.")]
