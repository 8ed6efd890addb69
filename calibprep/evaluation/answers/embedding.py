"""A feature vector, whose direction is what counts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Limits, Tally, numbers
from calibprep.evaluation.class_order import ClassNames
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array


@dataclass
class Embedding(Answer):
    vector: Array

    noun = "embeddings"
    # Vectors that share a large mean have a high cosine whatever they say, so noise counts too.
    limits = Limits(sound=0.02, broken=0.12, least_db=10)

    def tally(self, other: "Embedding", size: Size | None) -> Tally:
        wanted, found = self.vector, other.vector
        if not wanted.any():
            return Tally()
        lengths = np.linalg.norm(wanted) * np.linalg.norm(found)
        is_comparable = wanted.shape == found.shape and 0 < lengths < math.inf
        cosine = round(max(float(wanted @ found / lengths), 0), 12) if is_comparable else 0.0
        return Tally(cosine, 1 - cosine, weight=1, harm=1 - cosine, drift=math.sqrt(1 - cosine))

    def headline(self, total: Tally, samples: str) -> str:
        cosine = f"a mean cosine similarity of {self.agreement(total):.3f}"
        return f"INT8's embeddings have {cosine} to float's in {samples}."

    def change(self, other: "Embedding", tally: Tally, names: ClassNames) -> str:
        return f"has a cosine similarity of {tally.kept:.3f}"


def parsed(value: Any, size: Size | None) -> Embedding:
    return Embedding(numbers("embedding", value, "a vector", axes=1).astype(np.float64))
