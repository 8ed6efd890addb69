"""`match MODEL SOURCE`: the recipes that suit a float model best, by its answers for photos."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from calibprep.evaluation import consistency
from calibprep.evaluation.answers.answer import Answers, Marks
from calibprep.evaluation.consistency import SHARE_OF_TOO_NARROW, Rehearsal, is_wide, with_values
from calibprep.evaluation.data import open_photos
from calibprep.evaluation.interpretation import Interpretation, Judging, interpretation_of
from calibprep.evaluation.metrics import Labelled
from calibprep.evaluation.scoring import Scoring, marks_of
from calibprep.models.model import Model, load_model
from calibprep.problems import Problem, StrPath, UsageError, warning, whole_number
from calibprep.recipes.fields import PartialRecipe
from calibprep.recipes.recipe import Recipe, values_of
from calibprep.recipes.values import Values, pixel_values
from calibprep.runtimes import open_runner
from calibprep.sampling.resolving import RecipeRequest, implied_request, recipe_to_build
from calibprep.system.workers import Progress

DEFAULT_COUNT = 48
MOST_COUNT = 2000  # their canvases are kept in memory

_FITS: dict[str, dict[str, Any]] = {
    "letterbox": {"fit": "letterbox", "fill": 114, "crop_fraction": 1},
    "stretch": {"fit": "stretch", "fill": 0, "crop_fraction": 1},
    "crop": {"fit": "crop", "fill": 0, "crop_fraction": 0.875},
}
_HOPELESS_SHARE = 0.5  # of the best score. Such values are tried with one fit only.
_LEAST_BOX_SCORE = 0.01
_PROBED_BATCHES = 2  # with each of the values


class RankedRecipe(NamedTuple):
    recipe: Recipe
    score: float | None  # in the metric's points, or else its consistency as a share of the best
    is_tied: bool = True  # whether the photos cannot tell it from the first


@dataclass(frozen=True)
class Ranking:
    """`basis` says what put the first candidate first. `metric` is None without labels."""

    basis: Literal["metadata", "labels", "consistency", "nothing"]
    candidates: list[RankedRecipe]
    task: str | None
    samples: int
    metric: str | None
    problems: list[Problem]


def rank_recipes(
    model: StrPath,
    source: Any,
    *,
    size: tuple[int, int] | None = None,
    count: int | None = None,
    task: str | None = None,
    decode: Any = None,
    classes: Any = None,
    progress: Progress | None = None,
    **choice: Any,
) -> Ranking:
    """`size` is for a model that leaves its own open, and `count` the most photos to use."""
    count = DEFAULT_COUNT if count is None else whole_number("--count", count, 2, MOST_COUNT)
    search = _RecipeSearch(load_model(model), source, size, count, progress, choice)
    search.interpret(Judging(task=task, decode=decode, classes=classes))
    metric = None
    if labelled := search.by_labels():
        metric, candidates = labelled
    else:
        candidates = search.by_consistency()
    batches = search.rehearsal(search.start).batches
    ranking = Ranking(
        "nothing", candidates, search.interpretation.task, batches.samples, metric, batches.problems
    )
    if settled := search.settled:
        score = next((each.score for each in candidates if each.recipe == settled), None)
        others = [each._replace(is_tied=False) for each in candidates if each.recipe != settled]
        return replace(
            ranking, basis="metadata", candidates=[RankedRecipe(settled, score), *others]
        )
    if not candidates:
        raise search.refusal()
    if metric:
        return replace(ranking, basis="labels")
    if batches.truth and batches.truth.kind != "folders":  # which need not be classes at all
        message = "its labels fit the model's answers under no recipe, so they are not used"
        unused = warning("labels-unused", batches.name, message, "Check their classes.")
        ranking = replace(ranking, problems=[*ranking.problems, unused])
    return replace(ranking, basis="consistency") if search.has_evidence else ranking


class _RecipeSearch:
    interpretation: Interpretation

    def __init__(
        self,
        model: Model,
        source: Any,
        size: tuple[int, int] | None,
        count: int,
        progress: Progress | None,
        choice: dict[str, Any],
    ) -> None:
        self._choice = choice
        self._model, self._source, self._count, self._progress = model, source, count, progress
        self._runner = open_runner(model)
        self._rehearsals: dict[Recipe, Rehearsal] = {}  # by a recipe that stands for the canvas
        self.has_evidence = self._do_labels_fit = False
        fields = PartialRecipe(width=size[0], height=size[1]) if size else PartialRecipe()
        if implied := implied_request(model):
            request = implied._replace(fields=implied.fields | fields)
        else:
            takes_pixels = model.image_input().dtype == "uint8"
            fields |= {"draft": False, "fit": "stretch", "scale": None if takes_pixels else 1}
            request = RecipeRequest(fields)
        self.start = recipe_to_build(request, model)[0]
        self.settled = self.start if implied else None
        self._values = list(_usual_values(self.start))

    def rehearsal(self, recipe: Recipe) -> Rehearsal:
        canvas = with_values(recipe, self._values[0])
        if canvas not in self._rehearsals:
            batches = open_photos(self._model, self._source, canvas, self._count, **self._choice)
            self._rehearsals[canvas] = Rehearsal(batches, self._runner)
        return self._rehearsals[canvas]

    def interpret(self, judging: Judging) -> None:
        """Settle how outputs are read, and with that the usual fit of such a model."""
        rehearsal = self.rehearsal(self.start)
        numbers = range(min(_PROBED_BATCHES, len(rehearsal.batches)))
        probed = [
            rehearsal.outputs(values, number) for values in self._values for number in numbers
        ]
        self.interpretation = interpretation_of(
            self._model, rehearsal.batches, probed, judging, _LEAST_BOX_SCORE
        )
        if self.interpretation.task and not self.settled:
            usual_fit = "letterbox" if "boxes" in self._first_answers() else "crop"
            is_square = self.start.width == self.start.height  # unlike a line of text or a person
            self.start = replace(self.start, **_FITS[usual_fit if is_square else "stretch"])

    def by_labels(self) -> tuple[str, list[RankedRecipe]] | None:
        """The metric and the candidates, if the source has labels that the model can earn."""
        if not self.interpretation.task or self.rehearsal(self.start).batches.truth is None:
            return None
        scores = self._scores([with_values(self.start, values) for values in self._values])
        if not scores:
            return None
        leader = _best_first(scores)[0]
        least = _HOPELESS_SHARE * scores[leader].float
        hopeful = [recipe for recipe, labelled in scores.items() if labelled.float >= least]
        scores |= self._scores([replace(leader, **fit) for fit in _FITS.values()])
        if not self._do_labels_fit:
            return None
        # A wrong fit can blur the order of the values, so they meet again under the best one.
        best_fit = _FITS[_best_first(scores)[0].fit]
        scores |= self._scores([replace(recipe, **best_fit) for recipe in hopeful])
        best, *others = _best_first(scores)
        candidates = [RankedRecipe(best, scores[best].float)]
        for recipe in others:
            paired = self._paired(best, recipe)
            is_tied = paired is None or paired.interval[0] <= 0
            candidates.append(RankedRecipe(recipe, scores[recipe].float, is_tied))
        return scores[best].metric, candidates

    def by_consistency(self) -> list[RankedRecipe]:
        """Empty if the model's answers are of a kind that it says nothing about."""
        if not self.interpretation.task or not consistency.has_classes(self._first_answers()):
            return []
        rehearsal, views = self.rehearsal(self.start), {}
        for values in self._counted(self._values):
            views[values] = rehearsal.views(self.interpretation, values, self._count)
        first = max(views, key=lambda values: views[values].consistency)
        best = views[first]
        # A model that is made for 0..255 sees only black in narrow values.
        narrow = [each.consistency for values, each in views.items() if not is_wide(values)]
        is_nonsense = (
            is_wide(first) and max(narrow, default=0) > SHARE_OF_TOO_NARROW * best.consistency
        )
        self.has_evidence = (
            rehearsal.shows_many_scenes(self._count) and best.is_evidence and not is_nonsense
        )
        candidates = [
            RankedRecipe(
                with_values(self.start, values),
                each.consistency / (best.consistency or 1),
                not (self.has_evidence and best.is_better_than(each)),
            )
            for values, each in views.items()
        ]
        return sorted(candidates, key=lambda each: each.score or 0, reverse=True)

    def refusal(self) -> UsageError:
        if self.interpretation.task is None:
            unknown = self.interpretation.request
            return UsageError(unknown.message, unknown.hint, self._model.path)
        message = "gives neither classes nor boxes, so photos without labels cannot show its recipe"
        hint = "Save one tensor from your inference code, and run `calibprep match PHOTO TENSOR`."
        return UsageError(message, hint, self._model.path)

    def _first_answers(self) -> Answers:
        return self.rehearsal(self.start).answers(self.interpretation, self._values[0], 1)[0]

    def _scores(self, recipes: list[Recipe]) -> dict[Recipe, Labelled]:
        scored = ((recipe, self._paired(recipe, recipe)) for recipe in self._counted(recipes))
        return {recipe: labelled for recipe, labelled in scored if labelled}

    def _paired(self, first: Recipe, second: Recipe) -> Labelled | None:
        """Both recipes' scores, and how sure their difference is."""
        batches, reading = self.rehearsal(first).batches, self.interpretation
        assert batches.truth
        scoring = Scoring(batches.truth, reading.names, reading.classes, batches.name)
        seconds = self._marks(second)
        for place, marks in self._marks(first).items():
            scoring.add(marks, seconds.get(place, {}))
        # Another order of the classes could make up for a wrong order of the channels.
        scores = scoring.scores(self._first_answers(), may_reorder=False)
        self._do_labels_fit |= bool(scores.by_answer)
        return next(iter((scores.by_answer | scores.unfit).values()), None)

    def _marks(self, recipe: Recipe) -> dict[str, dict[str, Marks]]:
        """By the photo's name. Only the first answer is scored, as a box's mask says no more."""
        rehearsal = self.rehearsal(recipe)
        batches = rehearsal.batches
        answers = rehearsal.answers(self.interpretation, values_of(recipe), batches.samples)
        return {
            origin.source: marks_of(dict(list(found.items())[:1]), batches.truth, origin)
            for origin, found in zip(batches.origins, answers, strict=True)
        }

    def _counted(self, steps: list[Any]) -> Iterator[Any]:
        for done, step in enumerate(steps, 1):
            yield step
            if self._progress:
                self._progress(done * self._count, len(steps) * self._count)


def _best_first(scores: dict[Recipe, Labelled]) -> list[Recipe]:
    return sorted(scores, key=lambda recipe: scores[recipe].float, reverse=True)


def _usual_values(start: Recipe) -> Iterator[Values]:
    orders = ["gray"] if start.channels == "gray" else ["rgb", "bgr"]
    if start.dtype == "uint8":  # such a model scales the pixels itself
        return map(pixel_values, orders)
    scales = consistency.SCALES.values()
    return (consistency.in_order(values, order) for values in scales for order in orders)
