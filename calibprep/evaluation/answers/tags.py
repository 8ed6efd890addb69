"""Any number of tags for a sample, each with its own probability."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Drawing, Limits, Tally, numbers
from calibprep.evaluation.class_order import ClassNames
from calibprep.problems.wording import percent, some
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_THRESHOLD = 0.5


@dataclass
class Tags(Answer):
    probabilities: Array

    noun = "tags"
    agreement_means = "of the tags that either model gives"
    limits = Limits(sound=0.07, broken=0.35, most_drift=0.125)

    @property
    def is_given(self) -> Array:
        return self.probabilities > _THRESHOLD

    def tally(self, other: "Tags", size: Size | None) -> Tally:
        if self.probabilities.shape != other.probabilities.shape:
            other = Tags(np.zeros_like(self.probabilities))
        wanted, found = self.is_given, other.is_given
        either, changes = wanted | found, np.abs(self.probabilities - other.probabilities)
        return Tally(
            kept=int((wanted & found).sum()),
            missed=int((wanted & ~found).sum()),
            added=int((found & ~wanted).sum()),
            weight=int(either.sum()),
            harm=int((wanted != found).sum()),
            drift=float(changes[either].sum()),
            float_level=float(self.probabilities[either].sum()),
            int8_level=float(other.probabilities[either].sum()),
            by_class={int(tag): (float(found[tag]), 1) for tag in np.flatnonzero(wanted)},
        )

    def headline(self, total: Tally, samples: str) -> str:
        kept, added = percent(total.kept, total.found), percent(total.added, total.found)
        return f"INT8 gives {kept} of the tags that float gives in {samples}, and adds {added}."

    def change(self, other: "Tags", tally: Tally, names: ClassNames) -> str:
        return f"gives {other._worded(names)} for {self._worded(names)}"

    def drawing(self, other: "Tags", names: ClassNames, is_float: bool) -> Drawing:
        return Drawing(self._worded(names))

    def _worded(self, names: ClassNames) -> str:
        return some([names.of(int(tag)) for tag in np.flatnonzero(self.is_given)]) or "no tag"


def parsed(value: Any, size: Size | None) -> Tags:
    expected = "a probability for each tag"
    if np.isscalar(value):
        value = [value]
    return Tags(numbers("tags", value, expected, axes=1).astype(np.float32))
