"""What a task is shown of a float model, and the decoder that it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.answers import Answer, ClassNames, names_in
from calibprep.evaluation.output_kinds import Kind
from calibprep.runtimes.runner import Outputs
from calibprep.system.arrays import Array, Shape


@dataclass(frozen=True)
class Probe:
    """The float model's outputs for a few samples, and what else is known of it.

    How outputs are read, such as logits or probabilities, is settled here, once.
    The INT8 model's are then read in the same way, whatever they hold.
    """

    outputs: dict[str, Array]  # with the samples along the first axis
    size: tuple[int, int] | None = None  # the input picture's width and height
    metadata: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    labelled_classes: int = 0  # how many classes the data set has, if each photo has one label
    least_score: float = 0.001  # of the boxes that are wanted
    # One sample's shape, of the outputs that do not begin with a batch axis, such as T x 1 x C.
    unbatched: Mapping[str, Shape] = field(default_factory=dict)

    @property
    def names(self) -> ClassNames:
        return names_in(self.metadata)

    @property
    def batched(self) -> dict[str, Array]:
        return {name: v for name, v in self.outputs.items() if name not in self.unbatched}

    def with_axes(self, count: int) -> dict[str, Array]:
        """The outputs that have so many axes, the samples' included, and are not empty."""
        return {name: v for name, v in self.batched.items() if v.ndim == count and v.size}


class Decoder(NamedTuple):
    decode: Callable[[Outputs], Answer]  # takes one sample's outputs, with a batch axis
    is_certain: bool  # whether the outputs can mean nothing else
    classes: int | None = None
    note: str = ""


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
