"""Joins two models' answers to a data set's labels, and scores them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from calibprep.evaluation.answers.answer import Answer, Answers, Marks
from calibprep.evaluation.class_order import ClassNames, ClassOrder, Vote, class_order
from calibprep.evaluation.metrics import Labelled
from calibprep.problems import Problem, warning
from calibprep.problems.wording import counted
from calibprep.sampling.regions import Origin
from calibprep.sources.source import Truth
from calibprep.stream.samples import Batches

_NEAR_NOTHING = 5.0  # points. A float model that scores less has nothing to lose.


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


class _Scored(NamedTuple):
    key: str  # of the answer
    labelled: Labelled
    votes: Counter[Vote]
    order: ClassOrder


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
        result, best = Scores(self._names), dict[str, _Scored]()
        for key, marks in self._marks.items():
            if (scored := self._scored(key, kinds[key], marks, may_reorder)) is None:
                continue
            # Labels of one kind are for one of a model's heads: the one that suits them best.
            rival = best.get(scored.labelled.metric)
            if rival is None or scored.labelled.float > rival.labelled.float:
                best[scored.labelled.metric] = scored
        for key, labelled, votes, order in best.values():
            if labelled.float < _NEAR_NOTHING or (votes and not order.fits(votes)):
                result.unfit[key] = labelled
                self._say_unfit(labelled, result)
                continue
            result.by_answer[key] = labelled
            if votes and len(result.by_answer) == 1:  # texts have no classes, and so no votes
                result.notes += _notes(order, votes)
                labels = kinds[key].label_names(self._truth)
                named = {index: labels[label] for index, label in order.labels.items()}
                worded = {index: name for index, name in named.items() if not name.isdecimal()}
                result.names = ClassNames(worded | self._names)
        return result

    def _scored(
        self, key: str, kind: Answer, marks: list[tuple[Marks, Marks]], may_reorder: bool
    ) -> _Scored | None:
        votes = Counter(vote for reference, _ in marks for vote in reference.votes)
        labels = kind.label_names(self._truth)
        order = class_order(labels, self._names, self._classes, votes, may_reorder)
        reference, candidate = ([pair[side].details for pair in marks] for side in (0, 1))
        labelled = kind.score(reference, candidate, order.labels)
        return _Scored(key, labelled, votes, order) if labelled else None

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
