"""Which values suit a float model, judged by how alike it answers for a photo and its mirror image.

Confidence does not show that: values of 0..255 make most models sure of nonsense.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.interpretation import Interpretation, samples_of
from calibprep.evaluation.judge import Judge
from calibprep.problems import Problem, warning
from calibprep.recipes.description import values_as_flags
from calibprep.recipes.presets import IMAGENET
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.recipes.values import Values
from calibprep.runtimes import Feed, Outputs, Runner
from calibprep.sampling.regions import Origin
from calibprep.stream.samples import Batches
from calibprep.system.arrays import Array

# For RGB. The last is Caffe's.
SCALES = {
    "0..255": Values("rgb", 1.0),
    "0..1": Values("rgb", 1 / 255),
    "-1..1": Values("rgb", 2 / 255, (1.0, 1.0, 1.0)),
    "ImageNet's mean and std": Values("rgb", 1 / 255, IMAGENET["mean"], IMAGENET["std"]),
    "0..255 less ImageNet's mean": Values("rgb", 1.0, (123.68, 116.779, 103.939)),
}
LEAST_PHOTOS = 8
SHARE_OF_TOO_NARROW = 0.05  # the most consistency that a model for 0..255 keeps with 0..1

_CLEAR_SCORE = 0.2
_LEAST_CLASSES = 3
_LEAST_CONSISTENCY = 0.04
_LEAST_CORRELATION = 0.6
_SURE_CORRELATION = 0.85
_LEAST_VARIANCE = 0.002
_ONE_SCENE = 0.7
_TIED_SHARE = 0.6
_DRAWS = 200

_FIRST_LOOK, _CLOSE_LOOK = 6, 32  # photos. A right recipe seldom needs more than the first look.
_SCENES_SEEN = 12
_CONVINCING_CORRELATION = 0.85
_LEAST_LIVELY = 0.01  # of consistency. Below it, the model may see only black.


def in_order(values: Values, channels: str) -> Values:
    """The same normalising for another order of channels, or for grey."""
    if channels == "gray":
        mean, std = (round(float(np.mean(each)), 3) for each in (values.mean, values.std))
        return Values(channels, values.scale, (mean,), (std,))
    if channels == values.channels:
        return values
    return Values(channels, values.scale, values.mean[::-1], values.std[::-1])


def is_wide(values: Values) -> bool:
    """From black to white, the usual values span either 1 to 5, or 255."""
    low, high = values.limits
    return high - low > 32


def with_values(recipe: Recipe, values: Values) -> Recipe:
    return replace(recipe, **values._asdict(), pad_value=None)


def values_name(values: Values) -> str:
    """Such as "0..1, RGB"."""
    names = (name for name, each in SCALES.items() if in_order(each, values.channels) == values)
    return f"{next(names, 'pixels')}, {values.channels.upper()}"


class Views(NamedTuple):
    """The classes' scores, with a row for each photo: as it is, and mirrored."""

    whole: Array
    mirrored: Array

    @property
    def covariance(self) -> float:
        whole, mirrored = (table - table.mean(axis=0) for table in self)
        return max(0.0, float((whole * mirrored).sum()) / len(whole))

    @property
    def correlation(self) -> float:
        return self.covariance / (math.sqrt(_variance(self.whole) * _variance(self.mirrored)) or 1)

    @property
    def consistency(self) -> float:
        """High if the answers differ from photo to photo, but not between a photo's two views."""
        return self.covariance * self.correlation

    @property
    def is_evidence(self) -> bool:
        """Nonsense is consistent by chance at times, but it keeps to one or two classes."""
        best, also_best = (table.argmax(axis=1) for table in self)
        is_clear = np.minimum(*(table.max(axis=1) for table in self)) > _CLEAR_SCORE
        found = len(set(best[(best == also_best) & is_clear]))
        seen = int((self.whole > _CLEAR_SCORE).any(axis=0).sum())
        has_few_classes = (
            0 < seen == found < _LEAST_CLASSES and self.correlation > _SURE_CORRELATION
        )
        is_varied = found >= _LEAST_CLASSES or has_few_classes
        is_strong = self.consistency > _LEAST_CONSISTENCY and self.correlation > _LEAST_CORRELATION
        return is_varied and is_strong

    def is_better_than(self, other: "Views") -> bool:
        """By far, and in nearly every draw from the same photos."""
        count = len(self.whole)
        draws = np.random.default_rng(0).integers(count, size=(_DRAWS, count))
        wins = [self._of(draw).consistency > other._of(draw).consistency for draw in draws]
        return other.consistency < _TIED_SHARE * self.consistency and sum(wins) > 0.95 * _DRAWS

    def _of(self, photos: Array) -> "Views":
        return Views(self.whole[photos], self.mirrored[photos])


class Rehearsal:
    """Runs a float model on the canvases of some samples, with any values."""

    def __init__(self, batches: Batches, runner: Runner) -> None:
        assert batches.recipe
        self.batches, self._runner = batches, runner
        self._recipe = replace(batches.recipe, fit="stretch", crop_fraction=1, filter="bilinear")
        self._canvases: dict[int, Array] = {}
        self._answers: dict[tuple[Values, bool], list[Answers]] = {}

    def feed(self, values: Values, number: int, is_mirrored: bool = False) -> Feed:
        (feed, origins), name = self.batches[number], str(self.batches.image_input)
        recipe, canvases = with_values(self._recipe, values), map(self._canvas, origins)
        tensors = [recipe.apply(_mirrored(each) if is_mirrored else each) for each in canvases]
        return feed | {name: np.reshape(tensors, feed[name].shape).astype(feed[name].dtype)}

    def outputs(self, values: Values, number: int, is_mirrored: bool = False) -> Outputs:
        size = self.batches.batch_size
        places = range(number * size, (number + 1) * size)
        return self._runner.run(self.feed(values, number, is_mirrored), places)

    def answers(
        self, reading: Interpretation, values: Values, count: int, is_mirrored: bool = False
    ) -> list[Answers]:
        """For the first `count` samples. No sample is run twice."""
        known, size = self._answers.setdefault((values, is_mirrored), []), self.batches.batch_size
        while len(known) < min(count, self.batches.samples):
            samples = samples_of(self.outputs(values, len(known) // size, is_mirrored), size)
            known += map(reading.answers, samples, self.batches.origins[len(known) :][:size])
        return known[:count]

    def views(self, reading: Interpretation, values: Values, count: int) -> "Views":
        whole, mirrored = (self.answers(reading, values, count, flag) for flag in (False, True))
        return Views(*np.split(_class_scores([*whole, *mirrored]), 2))

    def responds(self, reading: Interpretation, values: Values, count: int) -> bool:
        """Whether the answers differ at all. To a model for 0..255, any photo in 0..1 is black."""
        return _variance(_class_scores(self.answers(reading, values, count))) > _LEAST_VARIANCE

    def shows_many_scenes(self, count: int) -> bool:
        """The frames of one scene have one answer, so that only noise would be compared."""
        planes = (self._canvas(origin) for origin in self.batches.origins[:count])
        return len(self.batches.origins) >= LEAST_PHOTOS and _likeness(planes) < _ONE_SCENE

    def _canvas(self, origin: Origin) -> Array:
        if origin.place not in self._canvases:
            canvas = self.batches.picture(origin)
            assert canvas is not None
            self._canvases[origin.place] = canvas
        return self._canvases[origin.place]


def _mirrored(canvas: Array) -> Array:
    """With an eighth cut off two sides, as many models answer alike for any mirror image."""
    height, width = canvas.shape[:2]
    return canvas[height // 8 :, width // 8 :][:, ::-1]


def _likeness(canvases: Iterable[Array]) -> float:
    """The median correlation of two pictures, at 16 x 16."""
    small = [
        Image.fromarray(each).convert("L").resize((16, 16), Image.Resampling.BOX)
        for each in canvases
    ]
    rows = np.array([np.asarray(each).ravel() for each in small], np.float64)
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9
    return float(np.median((rows @ rows.T)[np.triu_indices(len(rows), 1)]))


def has_classes(answers: Answers) -> bool:
    """Texts and points change in a mirror, and masks and embeddings give no score for a class."""
    return _classes_and_scores(answers) is not None


def _classes_and_scores(answers: Answers) -> tuple[Array, Array] | None:
    return next(filter(None, (answer.class_scores() for answer in answers.values())), None)


def _class_scores(answers: Sequence[Answers]) -> Array:
    """A row for each answer: its probabilities, or each class's best box."""
    found = list(filter(None, map(_classes_and_scores, answers)))
    classes = np.unique(np.concatenate([[0], *(classes for classes, _ in found)]))
    table = np.zeros((len(answers), len(classes)))
    for row, (own_classes, scores) in zip(table, found, strict=True):
        np.maximum.at(row, np.searchsorted(classes, own_classes), scores.clip(0, 1))
    return table


def _variance(table: Array) -> float:
    return float(table.var(axis=0).sum())


# Notices that other values suit a float model far better than the recipe's own.


class RecipeCheck(NamedTuple):
    problems: list[Problem]
    notes: list[str]


def check_recipe(judge: Judge, is_brief: bool = False) -> RecipeCheck:
    """It needs a recipe's pixels, several scenes, and answers that are classes or boxes.

    A brief check, for a short command, looks only for mistakes to or from 0..255.
    """
    batches, reading = judge.batches.at_most(_CLOSE_LOOK), judge.interpretation
    note = "The recipe was not checked. Both models get it, so they would agree on a wrong one."
    unchecked = RecipeCheck([], [note])
    if not (batches.recipe and batches.recipe.scale and batches.image_input and reading.task):
        return unchecked
    rehearsal, given = Rehearsal(batches, judge.reference), values_of(batches.recipe)
    (answers,) = rehearsal.answers(reading, given, 1)
    if not has_classes(answers) or not rehearsal.shows_many_scenes(_SCENES_SEEN):
        return unchecked
    # A classifier answers much alike on all narrow scales, so a long check would find no more.
    is_brief = is_brief or "boxes" not in answers
    if (better := _better_values(rehearsal, reading, given, is_brief)) is None:
        return RecipeCheck([], [])
    message = (
        "the float model's answers are far more consistent with "
        f"{values_as_flags(better)} than with the recipe's {values_as_flags(given)}"
    )
    hint = "Check the recipe before all else. `calibprep match` can help."
    return RecipeCheck([warning("recipe-doubtful", "", message, hint)], [])


def _better_values(
    rehearsal: Rehearsal, reading: Interpretation, given: Values, is_brief: bool
) -> Values | None:
    def views(values: Values) -> Views:
        return rehearsal.views(reading, values, _CLOSE_LOOK)

    rivals = _rivals(rehearsal, reading, given, is_brief)
    believed = [rival for rival in rivals if views(rival).is_evidence]
    if not believed:
        return None
    best = max(believed, key=lambda rival: views(rival).consistency)
    if best.channels != "gray":
        swapped = in_order(best, "bgr" if best.channels == "rgb" else "rgb")
        best = max(best, swapped, key=lambda rival: views(rival).consistency)
    return best if _is_outdone(given, best, views) else None


def _rivals(
    rehearsal: Rehearsal, reading: Interpretation, given: Values, is_brief: bool
) -> list[Values]:
    """The usual values that a first look at a few photos does not rule out."""

    def views(values: Values) -> Views:
        return rehearsal.views(reading, values, _FIRST_LOOK)

    usual = [in_order(values, given.channels) for values in SCALES.values()]
    narrow = [values for values in usual if not is_wide(values)]
    if is_wide(given):
        signed = in_order(SCALES["-1..1"], given.channels)
        return narrow if rehearsal.responds(reading, signed, _FIRST_LOOK) else []
    own = views(given)
    is_lively = own.consistency > _LEAST_LIVELY
    if is_lively and (is_brief or own.correlation > _CONVINCING_CORRELATION):
        return []
    return [
        values
        for values in (narrow if is_lively else usual)
        if not np.allclose(values.limits, given.limits) and _is_outdone(given, values, views)
    ]


def _is_outdone(given: Values, rival: Values, views: Callable[[Values], Views]) -> bool:
    """Values that are too large give confident nonsense, and too small ones give nothing at all."""
    if is_wide(given):
        share = 0.9
    elif is_wide(rival):
        share = SHARE_OF_TOO_NARROW
    else:
        share = 0.35
    return views(given).consistency < share * views(rival).consistency
