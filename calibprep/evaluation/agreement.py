"""How far the INT8 model's answers are the float model's. It needs no labels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.answers import (
    Answer,
    Boxes,
    ClassNames,
    Embedding,
    Label,
    Mask,
    Points,
    essence,
)
from calibprep.evaluation.boxes import iou
from calibprep.evaluation.verdict import Evidence, Limits
from calibprep.problems.wording import counted, percent
from calibprep.system.arrays import Array

LEAST_SCORE = 0.05  # fainter boxes play no part in agreement

_SAME_OBJECT_IOU = 0.5
_SCORE_SLACK = 0.1  # a box that falls this little below the threshold is not lost
_HARMLESS_RATIO = 0.5  # of one object's two scores
_NEAR = 0.05  # of the input's longer side, for a point
_LEAST_OF_A_CLASS, _LEAST_OF_A_LOST_CLASS = 5, 10  # answers, before it is named or raises a doubt
_CLEARLY_BEHIND = 0.3
_MOST_CLASSES_NAMED = 3


@dataclass
class Tally:
    """Of one sample, or of many.

    `kept`, `missed` and `added` count answers, objects, pixels or points, and are for people.
    `harm` over `weight` stands in for the accuracy that is lost, and decides the verdict.
    `drift` over `weight` also grows with noise that has not yet changed an answer.
    """

    kept: float = 0
    missed: float = 0
    added: float = 0
    weight: float = 0
    harm: float = 0
    drift: float = 0
    by_class: dict[int, tuple[float, float]] = field(default_factory=dict)  # kept, and in all

    @property
    def found(self) -> float:
        """By the float model."""
        return self.kept + self.missed

    def add(self, other: "Tally") -> None:
        for name in ("kept", "missed", "added", "weight", "harm", "drift"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for kind, (kept, count) in other.by_class.items():
            kept_before, count_before = self.by_class.get(kind, (0, 0))
            self.by_class[kind] = (kept_before + kept, count_before + count)


def _labels(reference: Label, candidate: Label, side: float) -> Tally:
    is_same = essence(reference.value) == essence(candidate.value)
    tally = Tally(kept=is_same, missed=not is_same, weight=1, harm=not is_same, drift=not is_same)
    if isinstance(reference.value, int):
        tally.by_class[reference.value] = (is_same, 1)
    wanted, found = reference.probabilities, candidate.probabilities
    if wanted is None or found is None or wanted.shape != found.shape:
        return tally
    tally.drift = min(1, float(np.abs(wanted - found).sum(axis=1).mean()) / 2)
    if not is_same:
        # A change costs as much as the float model thought its own answer the likelier.
        theirs = wanted[np.arange(len(wanted)), found.argmax(axis=1)]
        tally.harm = float((wanted.max(axis=1) - theirs).max())
    return tally


def _boxes(reference: Boxes, candidate: Boxes, side: float) -> Tally:
    wanted, found = (boxes.from_score(LEAST_SCORE).rows for boxes in (reference, candidate))
    first, second, overlaps = matched(wanted, found)
    alone = [np.delete(rows, places, axis=0) for rows, places in ((wanted, first), (found, second))]
    # One entry for each object that either model sees, with 0 for the model that does not.
    wanted_scores = np.concatenate([wanted[first, 4], alone[0][:, 4], np.zeros(len(alone[1]))])
    found_scores = np.concatenate([found[second, 4], np.zeros(len(alone[0])), alone[1][:, 4]])
    classes = np.concatenate([wanted[first, 5], alone[0][:, 5], alone[1][:, 5]]).astype(int)
    overlaps = np.append(overlaps, np.zeros(len(classes) - len(overlaps), overlaps.dtype))

    threshold = reference.confident
    is_wanted = wanted_scores >= threshold
    is_kept = is_wanted & (found_scores >= threshold - _SCORE_SLACK)
    is_added = (found_scores >= threshold) & (wanted_scores < threshold - _SCORE_SLACK)
    higher, lower = np.maximum(wanted_scores, found_scores), np.minimum(wanted_scores, found_scores)
    # Objects count by how sure a model is of them, so that no threshold makes a jump.
    weights = ((higher - threshold) / (2 * _SCORE_SLACK) + 0.5).clip(0, 1) * higher
    ratios = lower / higher
    drift = float(weights @ (1 - overlaps * ratios))
    # A box that moves or vanishes costs mAP, and a score that wavers costs little.
    harm = float(weights @ (1 - overlaps * (ratios / _HARMLESS_RATIO).clip(max=1)))
    by_class = {
        int(kind): (float(is_kept[classes == kind].sum()), float(count))
        for kind, count in zip(*np.unique(classes[is_wanted], return_counts=True), strict=True)
    }
    kept, added = int(is_kept.sum()), int(is_added.sum())
    missed = int(is_wanted.sum()) - kept
    return Tally(kept, missed, added, float(weights.sum()), harm, drift, by_class)


def matched(wanted: Array, found: Array) -> tuple[list[int], list[int], Array]:
    """The rows of each that show the same objects, and their IoU. Each box is used once."""
    first, second = np.nonzero(wanted[:, 5:] == found[:, 5])
    overlaps = iou(wanted.take(first, axis=0), found.take(second, axis=0))
    close = np.flatnonzero(overlaps >= _SAME_OBJECT_IOU)
    likeness = overlaps[close] * np.minimum(wanted[first[close], 4], found[second[close], 4])
    order = close[np.argsort(-likeness, kind="stable")]
    partners: dict[int, int] = {}
    taken, pairs = set(), []
    for pair, one, other in np.column_stack([order, first[order], second[order]]).tolist():
        if one not in partners and other not in taken:
            partners[one] = other
            taken.add(other)
            pairs.append(pair)
    return list(partners), list(partners.values()), overlaps[pairs]


def as_counted(reference: Answer, candidate: Answer) -> tuple[Answer, Answer]:
    """Of boxes, only the confident ones and those that count as the same objects."""
    if not (isinstance(reference, Boxes) and isinstance(candidate, Boxes)):
        return reference, candidate
    threshold = reference.confident
    wanted, found = (each.from_score(threshold - _SCORE_SLACK) for each in (reference, candidate))
    first, second, _ = matched(wanted.rows, found.rows)
    is_wanted, is_found = wanted.rows[:, 4] >= threshold, found.rows[:, 4] >= threshold
    is_wanted[first] = is_found[second] = is_wanted[first] | is_found[second]
    return wanted._replace(rows=wanted.rows[is_wanted]), found._replace(rows=found.rows[is_found])


def _masks(reference: Mask, candidate: Mask, side: float) -> Tally:
    wanted, found = reference.classes, candidate.classes
    if wanted.shape != found.shape:
        found = np.zeros_like(wanted)
    areas, found_areas, shared = (_areas(part) for part in (wanted, found, found[wanted == found]))
    tally = Tally()
    for kind in (areas.keys() | found_areas.keys()) - {0}:
        kept, area = shared.get(kind, 0), areas.get(kind, 0)
        union = area + found_areas.get(kind, 0) - kept
        tally.kept += kept
        tally.missed += area - kept
        tally.added += union - area
        # By its side and not its area, so that the road does not hide the people on it.
        weight = math.sqrt(union / wanted.size)
        tally.weight += weight
        tally.harm += weight * (1 - kept / union)
        if area:
            tally.by_class[kind] = (kept / union, 1)
    tally.drift = tally.harm
    return tally


def _areas(classes: Array) -> dict[int, int]:
    kinds, counts = np.unique(classes[classes != 0], return_counts=True)
    return dict(zip(kinds.tolist(), counts.tolist(), strict=True))


def _points(reference: Points, candidate: Points, side: float) -> Tally:
    wanted, found = reference.points, candidate.points
    if wanted.shape != found.shape:
        count = max(len(wanted), len(found))
        added = count - len(wanted)
        return Tally(missed=len(wanted), added=added, weight=1, harm=1, drift=1)
    if not len(wanted):
        return Tally()
    distances = np.linalg.norm(wanted - found, axis=1) / (_NEAR * side)
    kept = int((distances <= 1).sum())
    harm, drift = float(distances.clip(max=1).mean()), float(np.log1p(distances).mean())
    return Tally(kept, len(wanted) - kept, weight=1, harm=harm, drift=drift)


def _embeddings(reference: Embedding, candidate: Embedding, side: float) -> Tally:
    wanted, found = reference.vector, candidate.vector
    if not wanted.any():
        return Tally()
    lengths = np.linalg.norm(wanted) * np.linalg.norm(found)
    is_comparable = wanted.shape == found.shape and 0 < lengths < math.inf
    cosine = round(max(float(wanted @ found / lengths), 0), 12) if is_comparable else 0.0
    return Tally(cosine, 1 - cosine, weight=1, harm=1 - cosine, drift=math.sqrt(1 - cosine))


class Measure(NamedTuple):
    """How one kind of answer is compared, judged and put into words."""

    tally: Callable[[Any, Any, float], Tally]  # also takes the input's longer side
    limits: Limits
    headline: str
    change: str  # in one sample
    classes: str = ""
    error_weight: float = 1  # of what is missed or added. With a half, agreement is F1.


_CLASSES = Measure(
    _labels,
    Limits(sound=0.015, broken=0.06, most_drift=0.125),
    "INT8 gives the same class as float for {kept} of {samples}.",
    "gives {candidate} for {reference}",
    "{name} ({kept:.0f} of {count:.0f} kept)",
)
_TEXTS = Measure(
    _labels,
    Limits(sound=0.025, broken=0.06, least_answered=16),
    "INT8 reads the same text as float in {kept} of {samples}.",
    "reads {candidate!r} for {reference!r}",
)
# A decode function's label comes without probabilities, so each change counts in full.
_BARE_LIMITS = Limits(sound=0.03, broken=0.25, least_answered=30)
MEASURES = {
    "class": _CLASSES,
    "text": _TEXTS,
    "bare class": _CLASSES._replace(limits=_BARE_LIMITS),
    "bare text": _TEXTS._replace(limits=_BARE_LIMITS),
    "boxes": Measure(
        _boxes,
        Limits(sound=0.12, broken=0.25, most_drift=0.22, most_missed=0.06),
        "INT8 finds {kept} of the objects that float finds in {samples}, and adds {added}.",
        "{objects}",
        "{name} ({kept:.0f} of {count:.0f} found)",
        error_weight=0.5,
    ),
    "mask": Measure(
        _masks,
        Limits(sound=0.1, broken=0.22),
        "INT8's masks overlap float's by {agreement} (IoU) in {samples}.",
        "overlaps float's mask by {agreement}",
        "{name} ({share} overlap)",
    ),
    "points": Measure(
        _points,
        Limits(sound=0.25, broken=0.55),
        "INT8 puts {kept} of the points near float's, within 5% of the input, in {samples}.",
        "moves {tally.missed:.0f} of {tally.found:.0f} points",
    ),
    "embedding": Measure(
        _embeddings,
        Limits(sound=0.02, broken=0.12, least_db=14),
        "INT8's embeddings have a mean cosine similarity of {mean:.3f} to float's in {samples}.",
        "has a cosine similarity of {tally.kept:.3f}",
    ),
}


def _measure_of(answer: Answer) -> Measure:
    if not isinstance(answer, Label):
        return MEASURES[type(answer).__name__.lower()]
    kind = "text" if isinstance(answer.value, str) else "class"
    return MEASURES[f"bare {kind}" if answer.probabilities is None else kind]


class Agreement:
    """The sums over the samples of a run."""

    def __init__(self, first: Answer, size: tuple[int, int] | None) -> None:
        self.measure = _measure_of(first)
        self.total = Tally()
        self._side = max(size) if size else None
        self._harms: list[tuple[float, float]] = []  # each sample's, with its weight
        self._answered = 0
        self._labels: set[int | str] = set()

    def add(self, reference: Answer, candidate: Answer) -> Tally:
        tally = self.measure.tally(reference, candidate, self._side or _extent(reference))
        self.total.add(tally)
        self._answered += bool(tally.found or tally.added)
        self._harms.append((tally.harm, tally.weight))
        if isinstance(reference, Label):
            self._labels.add(reference.value)
        return tally

    def share(self, tally: Tally) -> float:
        """From 0 to 1. Two models that both find nothing agree."""
        errors = self.measure.error_weight * (tally.missed + tally.added)
        return tally.kept / (tally.kept + errors) if errors else 1.0

    @property
    def looks_sound(self) -> bool:
        """Whether a reader of the headline would expect no other verdict."""
        is_high = self.share(self.total) >= 1 - self.measure.limits.sound / 2
        return is_high and not self.evidence().loses_a_class

    @property
    def is_graded(self) -> bool:
        """Whether the drift shows small changes, as that of bare labels does not."""
        return self.total.weight > 0 and self.measure.limits is not _BARE_LIMITS

    def evidence(self) -> Evidence:
        harms, weights = np.array(self._harms, float).T
        whole = self.total.weight or 1
        harm = self.total.harm / whole
        error = float(np.linalg.norm(harms - harm * weights)) / whole
        # A model that has stopped working can give one label for every sample, too.
        is_monotonous = len(self._labels) == 1 and not self.total.missed
        answered = 1 if is_monotonous else self._answered
        counts = self.total.by_class.values()
        return Evidence(
            harm=harm,
            harm_error=error,
            drift=self.total.drift / whole,
            missed=self.total.missed / (self.total.found or 1),
            loses_a_class=any(n >= _LEAST_OF_A_LOST_CLASS and kept < n / 2 for kept, n in counts),
            answered=answered,
            samples=len(weights),
            limits=self.measure.limits,
        )

    def sentences(self, names: ClassNames) -> Iterator[str]:
        total, samples = self.total, counted(len(self._harms), "sample")
        if not total.found:
            other = "but INT8 does" if total.added else "and neither does INT8"
            yield f"The float model finds nothing in {samples}, {other}."
            return
        yield self.measure.headline.format(
            kept=percent(total.kept, total.found),
            added=percent(total.added, total.found),
            agreement=percent(self.share(total)),
            mean=self.share(total),
            samples=samples,
        )
        if suffering := self._suffering(names):
            yield f"It differs most on {', '.join(suffering)}."

    def change(self, tally: Tally, reference: Answer, candidate: Answer, names: ClassNames) -> str:
        """What INT8 does differently in one sample."""
        labels = {
            role: names.of(answer.value)
            for role, answer in (("reference", reference), ("candidate", candidate))
            if isinstance(answer, Label)
        }
        agreement = percent(self.share(tally))
        objects = _objects_changed(tally)
        return self.measure.change.format(
            tally=tally, agreement=agreement, objects=objects, **labels
        )

    def _suffering(self, names: ClassNames) -> list[str]:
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
        ranked = [kind for kind in ranked if behind[kind] > _CLEARLY_BEHIND]
        phrases = []
        for kind in ranked[:_MOST_CLASSES_NAMED]:
            kept, count = classes[kind]
            facts = {"kept": kept, "count": count, "share": percent(kept, count)}
            phrases.append(self.measure.classes.format(name=names.of(kind), **facts))
        return phrases


def _objects_changed(tally: Tally) -> str:
    misses = f"misses {tally.missed:.0f} of {counted(round(tally.found), 'object')}"
    if tally.missed and tally.added:
        return f"{misses}, and adds {tally.added:.0f}"
    return misses if tally.missed else f"adds {counted(round(tally.added), 'object')}"


def _extent(answer: Answer) -> float:
    """For a model that takes no picture, the points' own extent stands in for its side."""
    if isinstance(answer, Points) and len(answer.points):
        return float(np.ptp(answer.points, axis=0).max()) or 1.0
    return 1.0
