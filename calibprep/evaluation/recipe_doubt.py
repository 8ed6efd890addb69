"""Notices that other values suit a float model far better than the recipe's own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibprep.evaluation import consistency
from calibprep.evaluation.consistency import SCALES, Rehearsal, Views, in_order, is_wide
from calibprep.evaluation.interpretation import Interpretation
from calibprep.evaluation.judge import Judge
from calibprep.problems import Problem, warning
from calibprep.recipes.description import values_as_flags
from calibprep.recipes.recipe import values_of
from calibprep.recipes.values import Values

_FIRST_LOOK, _CLOSE_LOOK = 6, 32  # photos. A right recipe seldom needs more than the first look.
_SCENES_SEEN = 12
_CONVINCING_CORRELATION = 0.85
_LEAST_LIVELY = 0.01  # of consistency. Below it, the model may see only black.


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
    if not consistency.has_classes(answers) or not rehearsal.shows_many_scenes(_SCENES_SEEN):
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
        share = consistency.SHARE_OF_TOO_NARROW
    else:
        share = 0.35
    return views(given).consistency < share * views(rival).consistency
