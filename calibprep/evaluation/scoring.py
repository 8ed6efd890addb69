"""Tallies one kind of answer over a run: how far the two models agree, and how both score."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Answers, Marks, Tally
from calibprep.evaluation.class_order import ClassNames, ClassOrder, Vote, class_order
from calibprep.evaluation.metrics import Labelled
from calibprep.problems import Problem, warning
from calibprep.problems.wording import counted, percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import Truth
from calibprep.stream.samples import Batches

_LEAST_OF_A_CLASS = 5  # answers, before it is named
_CLEARLY_BEHIND = 0.3
_MOST_CLASSES_NAMED = 3

_NEAR_NOTHING = 5.0  # points. A float model that scores less has nothing to lose.


# How far one of the INT8 model's answers is the float model's, over a run. It needs no labels.


class Agreement:
    """`kind` is any answer of its kind, and `total` the sum of the samples' tallies."""

    def __init__(self, kind: Answer, size: Size | None) -> None:
        self.kind, self.total, self._size = kind, Tally(), size
        self._tallies: list[tuple[float, float]] = []  # each sample's harm and weight
        self._answered = 0
        self._is_varied = False

    def add(self, reference: Answer, candidate: Answer) -> Tally:
        with np.errstate(all="ignore"):
            tally = reference.tally(candidate, self._size)
        self.total.add(tally)
        self._tallies.append((tally.harm, tally.weight))
        self._answered += bool(tally.found or tally.added)
        self._is_varied = self._is_varied or bool(tally.missed) or not reference.repeats(self.kind)
        return tally

    @property
    def samples(self) -> int:
        return len(self._tallies)

    @property
    def answered(self) -> int:
        """In how many samples either model finds something.

        A model that has stopped working can give one label for all samples, so that counts once.
        """
        return self._answered if self._is_varied else min(1, self._answered)

    @property
    def share(self) -> float:
        return self.kind.agreement(self.total)

    def mean(self, total: float) -> float:
        return total / (self.total.weight or 1)

    @property
    def harm_error(self) -> float:
        """The standard error of the mean harm."""
        harms, weights = np.array(self._tallies, float).T
        return self.mean(float(np.linalg.norm(harms - self.mean(self.total.harm) * weights)))

    def sentences(self, names: ClassNames) -> Iterator[str]:
        samples = counted(self.samples, "sample")
        if not self.total.found:
            other = "but INT8 does" if self.total.added else "and neither does INT8"
            yield f"The float model finds nothing in {samples}, {other}."
            return
        yield self.kind.headline(self.total, samples)
        if suffering := [self.class_phrase(kind, names) for kind in self._suffering()]:
            yield f"It differs most on {', '.join(suffering)}."

    def class_phrase(self, kind: int, names: ClassNames) -> str:
        kept, count = self.total.by_class[kind]
        facts = {"index": kind, "kept": kept, "count": count, "share": percent(kept, count)}
        return self.kind.class_phrase.format(name=names.of(kind), **facts)

    def _suffering(self) -> list[int]:
        """The classes that lose most, of those that do worse than the whole."""
        classes = self.total.by_class
        kept_in_all, count_in_all = np.reshape(list(classes.values()), (-1, 2)).sum(axis=0)
        # The root keeps both a small class with one loss and a large, average one off the list.
        behind = {
            kind: (count * kept_in_all / count_in_all - kept) / math.sqrt(count)
            for kind, (kept, count) in classes.items()
            if count >= _LEAST_OF_A_CLASS
        }
        ranked = sorted(behind, key=lambda kind: -behind[kind])
        return [kind for kind in ranked if behind[kind] > _CLEARLY_BEHIND][:_MOST_CLASSES_NAMED]


# Joins two models' answers to a data set's labels, and scores them.


@dataclass
class Scores:
    """`names` are the model's own, and those that the labels give its other classes.

    `unfit` has the scores by labels that the float model's answers do not bear out.
    """

    names: ClassNames
    by_answer: dict[str, Labelled] = field(default_factory=dict)
    unfit: dict[str, Labelled] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def marks_of(answers: Answers, truth: Truth | None, origin: Origin) -> dict[str, Marks]:
    """Labels are for whole photos, so a tile or a box gets none."""
    if truth is None or origin.labelled_as is None or origin.region is not None:
        return {}
    marks = {key: answer.marks(truth, origin) for key, answer in answers.items()}
    return {key: each for key, each in marks.items() if each}


def unusable_label_problems(batches: Batches) -> list[Problem]:
    if batches.truth is None:
        return []
    is_of_places = batches.truth.kind not in ("folders", "list")
    if all(origin.region for origin in batches.origins):
        reason = "are for whole photos, and the samples are tiles or boxes"
    elif is_of_places and not any(origin.placement for origin in batches.origins):
        reason = "cannot be placed without a recipe, which says where a photo lies in the input"
    else:
        return []
    return [warning("labels-unused", batches.name, f"its labels {reason}, so they are not used")]


class Scoring:
    """Keeps the marks of the labelled samples, until all of them can settle the classes' order."""

    def __init__(self, truth: Truth, names: ClassNames, classes: int | None, data: str) -> None:
        self._truth, self._names, self._data = truth, names, data
        self._classes = classes or len(names) or None
        self._marks: dict[str, list[tuple[Marks, Marks]]] = defaultdict(list)

    def add(self, reference: dict[str, Marks], candidate: dict[str, Marks]) -> None:
        for key in filter(candidate.__contains__, reference):
            self._marks[key].append((reference[key], candidate[key]))

    def scores(self, kinds: Answers, may_reorder: bool = True) -> Scores:
        """`kinds` are the answers of any one sample."""
        result = Scores(self._names)
        for key, marks in self._marks.items():
            labels = kinds[key].label_names(self._truth)
            votes = Counter(vote for reference, _ in marks for vote in reference.votes)
            order = class_order(labels, self._names, self._classes, votes, may_reorder)
            reference, candidate = ([pair[side].details for pair in marks] for side in (0, 1))
            if (labelled := kinds[key].score(reference, candidate, order.labels)) is None:
                continue
            fits = labelled.float >= _NEAR_NOTHING and (not votes or order.fits(votes))
            (result.by_answer if fits else result.unfit)[key] = labelled
            if fits and votes and not result.notes:  # texts have no classes, and so no votes
                result.notes = list(_notes(order, votes))
                named = {index: labels[label] for index, label in order.labels.items()}
                worded = {index: name for index, name in named.items() if not name.isdecimal()}
                result.names = ClassNames(worded | self._names)
        if result.unfit and not result.by_answer:
            self._say_unfit(next(iter(result.unfit.values())), result)
        return result

    def _say_unfit(self, labelled: Labelled, result: Scores) -> None:
        count = len(self._truth.classes)
        if self._truth.kind == "folders" and count != self._classes:  # such as day/ and night/
            result.notes.append(
                "The folders do not fit the model's classes, so they are no labels."
            )
            return
        message = (
            f"its labels are not used, as the float model itself scores {labelled.float:.1f} "
            f"{labelled.metric} on them, which is little better than chance"
        )
        hint = "Check the recipe with `calibprep match`, and the classes with --classes."
        result.problems.append(warning("float-scores-low", self._data, message, hint))


def _notes(order: ClassOrder, votes: Counter[Vote]) -> Iterator[str]:
    yield f"The model's classes are matched to the labels {order.how}."
    if lacking := {label for _, label in votes} - set(order.labels.values()):
        yield f"The model has no class for {counted(len(lacking), 'label')}."


def sentences(scores: list[Labelled]) -> Iterator[str]:
    for labelled in scores:
        digits, unit = (".1f", " points") if labelled.in_points else (".4g", "")
        reference, candidate = (format(each, digits) for each in (labelled.float, labelled.int8))
        loss = float(reference) - float(candidate)
        change, sign = ("gains", -1) if loss < 0 else ("loses", 1)
        low, high = sorted(float(format(sign * end, digits)) + 0.0 for end in labelled.interval)
        sentence = (
            f"On {counted(labelled.samples, 'labelled sample')}, {labelled.metric} is {reference} "
            f"in float and {candidate} in INT8. INT8 {change} {abs(loss):{digits}}{unit} "
            f"(95% interval {low:{digits}} to {high:{digits}})."
        )
        if low < 0 < high:
            most_lost = format(labelled.interval[1], digits)
            sentence += f" That may be chance, and the true loss may be up to {most_lost}."
        yield sentence
