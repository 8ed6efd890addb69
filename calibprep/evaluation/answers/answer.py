"""What every kind of answer can do: be set against float's, be scored with labels, be drawn."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.class_order import ClassNames, Vote
from calibprep.evaluation.metrics import Labelled
from calibprep.problems.wording import dimensions
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import ClassId, Truth
from calibprep.system.arrays import Array

_SUMMED = "kept missed added weight harm drift float_level int8_level unscored".split()


@dataclass
class Tally:
    """How INT8's answer differs from float's, in one sample or summed over many.

    kept, missed, added: counts of answers, objects, pixels or points, for people to read.
    harm: divided by `weight`, it stands in for the accuracy that is lost.
    drift: like `harm`, but it also grows with noise that has not yet changed an answer.
    float_level, int8_level: sums of scores. Labels do not notice when they all fade or swell.
    unscored: like `harm`, for what no labelled score reads, such as a keypoint's visibility.
    by_class: for each class or point, how many of float's answers were kept, and of how many.
    """

    kept: float = 0
    missed: float = 0
    added: float = 0
    weight: float = 0
    harm: float = 0
    drift: float = 0
    float_level: float = 0
    int8_level: float = 0
    unscored: float = 0
    by_class: dict[int, tuple[float, float]] = field(default_factory=dict)
    added_by_class: Counter[int] = field(default_factory=Counter)

    @property
    def found(self) -> float:
        """How many answers the float model gave."""
        return self.kept + self.missed

    def add(self, other: "Tally") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.added_by_class.update(other.added_by_class)
        for kind, (kept, count) in other.by_class.items():
            kept_before, count_before = self.by_class.get(kind, (0, 0))
            self.by_class[kind] = (kept_before + kept, count_before + count)


class Limits(NamedTuple):
    """What a sound model may do to one kind of answer. docs/measurements.md has the evidence."""

    sound: float  # the most harm of a sound model
    broken: float  # the most harm of one that is not broken
    most_drift: float = math.inf
    most_missed: float = 1.0  # as a share of float's answers
    most_added: float = math.inf  # the same
    most_unscored: float = math.inf
    least_db: float = -math.inf  # of column SNR
    is_doubt_costly: bool = False  # whether models just over these limits lose two points
    least_answered: int = 8  # samples, before their answers can clear a model


class Marks(NamedTuple):
    """One model's answer beside one photo's labels, before the order of the classes is known."""

    votes: Sequence[Vote]
    details: Any  # whatever the kind's own `score` needs


class Outline(NamedTuple):
    points: Array  # K x 2
    caption: str = ""
    is_alone: bool = False  # the other model has nothing like it


class Drawing(NamedTuple):
    """One model's answer for one sample. Places are in the input's pixels, and maps cover it."""

    caption: str = ""
    outlines: Sequence[Outline] = ()
    dots: Sequence[Sequence[float]] = ()
    regions: Array | None = None  # H x W numbers that each get a colour, with 0 for none
    picture: Array | None = None  # H x W x 3 from 0 to 1, shown in place of the photo
    difference: Array | None = None  # H x W, from 0 to 1


class Answer:
    """A kind overrides what applies to it. `self` is float's answer, and `other` INT8's."""

    noun: str  # in the plural
    limits: Limits
    legend = ""  # of its drawings, if it has any
    agreement_means = ""  # where the headline does not show that figure itself
    class_phrase = "{name} ({kept:.0f} of {count:.0f} kept)"
    unscored_phrase = ""
    is_graded = True  # whether its drift shows small changes

    def tally(self, other: Any, size: Size | None) -> Tally:
        raise NotImplementedError

    def repeats(self, earlier: Any) -> bool:
        """Whether it is the very label that an earlier sample got."""
        return False

    def lean(self) -> "Answer":
        """The same, without what only `tally` needs."""
        return self

    def agreement(self, tally: Tally) -> float:
        """From 0 to 1. Two models that both find nothing agree."""
        errors = tally.missed + tally.added
        return tally.kept / (tally.kept + errors) if errors else 1.0

    def headline(self, total: Tally, samples: str) -> str:
        raise NotImplementedError

    def change(self, other: Any, tally: Tally, names: ClassNames) -> str:
        """What INT8 does differently in this sample, as words that follow "INT8"."""
        raise NotImplementedError

    def drawing(self, other: Any, names: ClassNames, is_float: bool) -> Drawing:
        """Here `self` may be either model's answer."""
        return Drawing()

    def class_scores(self) -> tuple[Array, Array] | None:
        """The classes that it names and their scores, if a mirror image would keep them."""
        return None

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        """None if the photo has no labels for this kind of answer."""
        return None

    def label_names(self, truth: Truth) -> Mapping[ClassId, str]:
        return truth.classes

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled | None:
        """Takes the details of both models' marks, and the label of each of the model's classes."""
        return None


Answers = dict[str, Answer]  # of one sample


def numbers(key: str, value: Any, expected: str, axes: int | None = None) -> Array:
    """What a decode function returned under a key, without a batch axis that was left on."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"returned {type(value).__name__} as its {key}, expected {expected}")
    while axes and array.ndim > axes and len(array) == 1:
        array = array[0]
    if axes and not array.size:
        array = array.reshape((0,) * axes)
    if axes and array.ndim != axes:
        raise wrong_shape(key, array, expected)
    finite: Array = np.nan_to_num(array, posinf=0, neginf=0)
    return finite


def table(key: str, value: Any, widths: tuple[int, ...], expected: str) -> Array:
    array = numbers(key, value, expected)
    width = next((each for each in widths if array.shape[-1:] == (each,)), None)
    if array.size and (width is None or max(array.shape[:-2], default=1) > 1):
        raise wrong_shape(key, array, expected)
    return array.reshape(-1, width or widths[0]).astype(np.float32)


def wrong_shape(key: str, array: Array, expected: str) -> ValueError:
    shape = dimensions(array.shape) or "()"
    return ValueError(f"returned {key} of shape {shape}, expected {expected}")


def scale_to_photo(origin: Origin) -> tuple[Array, Array]:
    """The factors and offsets that take x and y from the input's pixels to the photo's."""
    placement = origin.placement
    assert placement
    factors = np.divide(
        (placement.source_width, placement.source_height), (placement.width, placement.height)
    )
    return factors, -factors * (placement.x, placement.y)
