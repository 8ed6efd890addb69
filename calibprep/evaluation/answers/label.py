"""One class for a sample, or one line of text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Drawing, Limits, Marks, Tally, numbers
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Labelled, share_right
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import ClassId, Truth
from calibprep.system.arrays import Array

# A decode function's label comes without probabilities, so each change counts in full.
_BARE_LIMITS = Limits(sound=0.03, broken=0.25, least_answered=30)


@dataclass
class Label(Answer):
    value: int
    probabilities: Array | None = None

    noun = "classes"
    limits = Limits(sound=0.015, broken=0.12, most_drift=0.055, is_doubt_costly=True)

    def tally(self, other: "Label", size: Size | None) -> Tally:
        tally = _tally(self.value == other.value, self.probabilities, other.probabilities)
        if self.probabilities is not None:
            # As a share of float's own confidence, which label smoothing keeps low in some models.
            tally.harm /= float(self.probabilities.max()) or 1
        tally.by_class[self.value] = (tally.kept, 1)
        return tally

    def repeats(self, earlier: "Label") -> bool:
        return self.value == earlier.value

    def headline(self, total: Tally, samples: str) -> str:
        kept = percent(total.kept, total.found)
        return f"INT8 gives the same class as float for {kept} of {samples}."

    def change(self, other: "Label", tally: Tally, names: ClassNames) -> str:
        return f"gives {names.of(other.value)} for {names.of(self.value)}"

    def drawing(self, other: "Label", names: ClassNames, is_float: bool) -> Drawing:
        confidence = "" if self.probabilities is None else f" ({self.probabilities.max():.0%})"
        return Drawing(names.of(self.value) + confidence)

    def class_scores(self) -> tuple[Array, Array]:
        if self.probabilities is None:
            return np.array([self.value]), np.ones(1)
        return np.arange(self.probabilities.size), self.probabilities.ravel()

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        label = truth.label(str(origin.labelled_as))
        return None if label is None else Marks([(self.value, label)], (self.value, label))

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled:
        def rights(details: list[tuple[int, ClassId]]) -> list[bool]:
            return [classes.get(value) == label for value, label in details]

        return share_right("top-1", rights(reference), rights(candidate))


@dataclass
class Text(Answer):
    value: str
    probabilities: Array | None = None  # with a row for each step

    noun = "texts"
    # With fewer lines, a broken model can read every one as float does, by chance.
    limits = Limits(sound=0.025, broken=0.06, least_answered=50)

    def tally(self, other: "Text", size: Size | None) -> Tally:
        is_same = _letters(self.value) == _letters(other.value)
        return _tally(is_same, self.probabilities, other.probabilities)

    def repeats(self, earlier: "Text") -> bool:
        return self.value == earlier.value

    def headline(self, total: Tally, samples: str) -> str:
        kept = percent(total.kept, total.found)
        return f"INT8 reads the same text as float in {kept} of {samples}."

    def change(self, other: "Text", tally: Tally, names: ClassNames) -> str:
        return f"reads {other.value!r} for {self.value!r}"

    def drawing(self, other: "Text", names: ClassNames, is_float: bool) -> Drawing:
        return Drawing(self.value or "no text")

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        if (label := truth.label(str(origin.labelled_as))) is None:
            return None
        return Marks([], _letters(self.value) == _letters(truth.classes[label]))

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled:
        return share_right("exact text", reference, candidate)


def _letters(text: str) -> str:
    """Spaces do not count, as in PaddleOCR's own metric."""
    return "".join(text.split())


def _tally(is_same: bool, wanted: Array | None, found: Array | None) -> Tally:
    tally = Tally(kept=is_same, missed=not is_same, weight=1, harm=not is_same, drift=not is_same)
    if wanted is None or found is None or wanted.shape != found.shape:
        return tally
    tally.drift = min(1, float(np.abs(wanted - found).sum(axis=1).mean()) / 2)
    tally.float_level, tally.int8_level = (float(p.max(axis=1).mean()) for p in (wanted, found))
    if not is_same:
        # A change costs as much as the float model thought its own answer the likelier.
        theirs = wanted[np.arange(len(wanted)), found.argmax(axis=1)]
        tally.harm = float((wanted.max(axis=1) - theirs).max())
    return tally


def parsed(value: Any, size: Size | None) -> Label | Text:
    answer = Text(str(value)) if isinstance(value, str) else Label(_class_index(value))
    answer.limits, answer.is_graded = _BARE_LIMITS, False
    return answer


def _class_index(value: Any) -> int:
    expected = "a class index or a text"
    index = numbers("label", value, expected)
    if index.size != 1 or index.item() % 1:
        raise ValueError(f"returned the label {str(value)[:60]}, expected {expected}")
    return int(index.item())
