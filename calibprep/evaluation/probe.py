"""What a task is shown of a float model, and the decoder that it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.class_order import ClassNames
from calibprep.runtimes.runner import Outputs
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array, Shape

# Why outputs are read in some way. "certain": the model or the user says so, or the values can mean
# nothing else. "likely": the float model has yet to bear it out. "possible": only on request.
Certainty = Literal["certain", "likely", "possible"]


@dataclass(frozen=True)
class Probe:
    """The float model's outputs for a few samples, and what else is known of it.

    How outputs are read, such as logits or probabilities, is settled here, once.
    The INT8 model's are then read in the same way, whatever they hold.
    """

    outputs: dict[str, Array]  # with the samples along the first axis
    size: Size | None = None  # of the input picture
    metadata: Mapping[str, Any] = field(default_factory=dict)
    names: ClassNames = field(default_factory=ClassNames)
    labelled_classes: int = 0  # how many classes the data set has, if each photo has one label
    least_score: float = 0.001  # of the boxes that are wanted
    # One sample's shape, of the outputs that do not begin with a batch axis, such as T x 1 x C.
    unbatched: Mapping[str, Shape] = field(default_factory=dict)

    @property
    def stated_task(self) -> str:
        """Ultralytics' word for what the model does."""
        return str(self.metadata.get("task", ""))

    @property
    def batched(self) -> dict[str, Array]:
        return {name: v for name, v in self.outputs.items() if name not in self.unbatched}

    def with_axes(self, count: int) -> dict[str, Array]:
        """The outputs that have so many axes, the samples' included, and are not empty."""
        return {name: v for name, v in self.batched.items() if v.ndim == count and v.size}

    def samples(self) -> list[Outputs]:
        count = min(map(len, self.batched.values()), default=0)
        return [{name: v[at : at + 1] for name, v in self.batched.items()} for at in range(count)]


class Decoder(NamedTuple):
    """
    decode: takes one sample's outputs, with a batch axis.
    reads: the outputs that the answers come from, each with the axis of its columns.
    unread_columns: for some of those, the columns that no answer comes from.
    selections: those that are lists, in which a place means nothing.
    """

    decode: Callable[[Outputs], Answers]
    certainty: Certainty
    reads: Mapping[str, int]
    classes: int | None = None
    unread_columns: Mapping[str, slice] = {}
    selections: Collection[str] = ()
    note: str = ""


def certainty(is_certain: object = False, is_likely: object = False) -> Certainty:
    return "certain" if is_certain else "likely" if is_likely else "possible"


def are_shares(values: Array) -> bool:
    """Whether all lie from 0 to 1, as after a sigmoid or a softmax."""
    return bool(values.min(initial=0) >= -1e-3 and values.max(initial=0) <= 1 + 1e-3)


def sum_to_one(values: Array, axis: int) -> bool:
    return are_shares(values) and bool(np.allclose(values.sum(axis=axis), 1, atol=0.02))


def sigmoid(logits: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-logits.clip(-60, 60)))
    return result


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True))
    result: Array = powers / powers.sum(axis=axis, keepdims=True)
    return result
