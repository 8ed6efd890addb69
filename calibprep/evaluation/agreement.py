"""How far one of the INT8 model's answers is the float model's, over a run. It needs no labels."""

import math
from collections.abc import Iterator

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Tally
from calibprep.evaluation.class_order import ClassNames
from calibprep.problems.wording import counted, percent
from calibprep.sampling.regions import Size

_LEAST_OF_A_CLASS = 5  # answers, before it is named
_CLEARLY_BEHIND = 0.3
_MOST_CLASSES_NAMED = 3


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
