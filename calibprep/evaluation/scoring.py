"""Joins the two models' answers to a data set's labels, and scores them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from operator import eq
from typing import NamedTuple

import numpy as np

from calibprep.evaluation.answers import Answer, Boxes, ClassNames, Label, essence
from calibprep.evaluation.batches import Origin
from calibprep.evaluation.metrics import Labelled, mean_average_precision, share_right
from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import counted
from calibprep.sampling.regions import upright_edges
from calibprep.sources.source import ClassId, Truth
from calibprep.system.arrays import Array

_OF_NO_CLASS = -1
_BY_NAME, _BY_ORDER = "by name", "by order"
_COCO_IDS = [id for id in range(1, 91) if id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class Answered(NamedTuple):
    origin: Origin
    reference: Answer
    candidate: Answer


class ClassMatch(NamedTuple):
    """Which of the data set's classes each of the model's is."""

    how: str
    ids: Mapping[int, ClassId]


class Scoring:
    """Keeps the answers of the labelled samples. The other fields are filled by `score`."""

    def __init__(self, truth: Truth, names: ClassNames, classes: int | None, data: str) -> None:
        self._truth, self._data = truth, data
        self._classes = classes or len(names) or None
        self._answered: list[Answered] = []
        self.names = names  # the model's own, or else those that the labels give its classes
        self.notes: list[str] = []
        self.problems: list[Problem] = []

    def add(self, origin: Origin, reference: Answer, candidate: Answer) -> None:
        if origin.labelled_as is not None and isinstance(reference, Label | Boxes):
            self._answered.append(Answered(origin, _lean(reference), _lean(candidate)))

    def score(self) -> Labelled | None:
        if not self._answered:
            return None
        whole = [each for each in self._answered if each.origin.region is None]
        if not whole:
            self._say_unused("are for whole photos, and the samples are tiles or boxes")
            return None
        is_detector = isinstance(whole[0].reference, Boxes)
        labelled = self._boxes_scored(whole) if is_detector else self._labels_scored(whole)
        if labelled and not labelled.is_meaningful:
            message = (
                f"the float model itself scores only {labelled.float:.1f} {labelled.metric}, "
                "so the recipe or the classes do not fit it"
            )
            hint = "Check that these are the model's classes, and try `calibprep match`."
            self.problems.append(warning("float-scores-low", self._data, message, hint))
        return labelled

    def _say_unused(self, reason: str, hint: str = "") -> None:
        message = f"its labels {reason}, so they are not used"
        self.problems.append(warning("labels-unused", self._data, message, hint))

    def _labels_scored(self, answered: list[Answered]) -> Labelled | None:
        labels = [(self._truth.label(str(each.origin.labelled_as)), each) for each in answered]
        rows = [
            (label, each.reference.value, each.candidate.value)
            for label, each in labels
            if label is not None
            and isinstance(each.reference, Label)
            and isinstance(each.candidate, Label)
        ]
        if not rows:
            return None
        wanted, reference, candidate = map(list, zip(*rows, strict=True))
        match = None
        if isinstance(reference[0], str):
            wanted = [essence(self._truth.classes[label]) for label in wanted]
            is_related = not set(wanted).isdisjoint(reference)
        else:
            match = self._best_match([[each] for each in reference], [{each} for each in wanted])
            is_related = self._folders_are_classes(match)
            reference = [match.ids.get(index) for index in reference]
            candidate = [match.ids.get(index) for index in candidate]
        if self._truth.kind == "folders" and not is_related:  # such as day/ and night/
            self.notes.append("The folders do not fit the model's classes, so they are no labels.")
            return None
        if match:
            self._adopt(match)
        metric = "top-1" if match else "exact text"
        return share_right(
            metric, list(map(eq, reference, wanted)), list(map(eq, candidate, wanted))
        )

    def _folders_are_classes(self, match: ClassMatch) -> bool:
        count = len(self._truth.classes)
        return match.how != _BY_ORDER or self._classes in (None, count)

    def _boxes_scored(self, answered: list[Answered]) -> Labelled | None:
        if not (placed := [each for each in answered if each.origin.placement]):
            if any(self._truth.objects(str(each.origin.labelled_as)) for each in answered):
                hint = "Give the photos with a recipe, which says where each lies in the input."
                self._say_unused("cannot be placed in these samples", hint)
            return None
        order = list(self._truth.classes)
        places = {class_id: place for place, class_id in enumerate(order)}
        photos = list(self._with_objects(placed, places))
        truth = [objects for _, objects in photos]
        confident = [_confident_classes(each.reference) for each, _ in photos]
        present = [{order[int(place)] for place in objects[:, 5]} for objects in truth]
        match = self._best_match(confident, present)
        to_place = {index: places[class_id] for index, class_id in match.ids.items()}
        if match.how == _BY_NAME and (unknown := len(places) - len(set(to_place.values()))):
            self.notes.append(f"The score leaves out {counted(unknown, 'class')} the model lacks.")
            truth = [objects[np.isin(objects[:, 5], list(to_place.values()))] for objects in truth]
        if not any((objects[:, 4] == 0).any() for objects in truth):
            return None
        self._adopt(match)
        reference = [_in_photo(each.reference, each.origin, to_place) for each, _ in photos]
        candidate = [_in_photo(each.candidate, each.origin, to_place) for each, _ in photos]
        return mean_average_precision(truth, reference, candidate)

    def _with_objects(
        self, answered: list[Answered], places: dict[ClassId, int]
    ) -> Iterator[tuple[Answered, Array]]:
        """Each labelled sample with its objects: corners, whether it is a crowd, and class."""
        for each in answered:
            origin = each.origin
            assert origin.placement and origin.labelled_as
            size = origin.placement.source_width, origin.placement.source_height
            objects = self._truth.objects(origin.labelled_as)
            try:
                rows = [
                    (*upright_edges(one.box, size, 1), one.is_crowd, places[one.class_id])
                    for one in objects or ()
                ]
            except DataError as cause:
                fault = cause.problem
                message = f"{fault.message}, so it is left out of the score"
                self.problems.append(warning("labels-unused", origin.source, message, fault.hint))
                continue
            if objects is not None:
                yield each, np.array(rows, np.float64).reshape(-1, 6)

    def _best_match(self, found: Sequence[list[int]], present: list[set[ClassId]]) -> ClassMatch:
        """The likeliest, unless the float model's answers fit another far better."""

        def hits(match: ClassMatch) -> int:
            photos = zip(found, present, strict=True)
            return sum(match.ids.get(index) in ids for indices, ids in photos for index in indices)

        matches = class_matches(self._truth, self.names, self._classes)
        best = max(matches, key=hits)
        answers = sum(map(len, found))
        is_convincing = hits(best) > max(1.5 * hits(matches[0]) + 2, 0.2 * answers)
        return best if is_convincing else matches[0]

    def _adopt(self, match: ClassMatch) -> None:
        self.notes.append(f"The model's classes are matched to the labels {match.how}.")
        named = {index: self._truth.classes[class_id] for index, class_id in match.ids.items()}
        worded = {index: name for index, name in named.items() if not name.isdecimal()}
        self.names = ClassNames(worded | self.names)


def class_matches(truth: Truth, names: ClassNames, classes: int | None) -> list[ClassMatch]:
    """The usual ways in which a model numbers a data set's classes, the likeliest first."""
    ids, count = list(truth.classes), len(truth.classes)
    numbers = {class_id: class_id for class_id in ids if isinstance(class_id, int)}
    are_numbers = all(name.isdecimal() for name in truth.classes.values())
    is_coco = truth.kind == "coco"
    of_coco_80 = {index: id for index, id in enumerate(_COCO_IDS) if id in truth.classes}
    of_coco_91 = dict(zip(_COCO_IDS, ids, strict=False))
    ways: list[tuple[bool, str, Mapping[int, ClassId]]] = [  # each with whether it is expected
        (are_numbers and not is_coco, "by their numbers", numbers),
        (classes in (None, count) or not is_coco, _BY_ORDER, dict(enumerate(ids))),
        (classes == 80, "as COCO's 80 classes", of_coco_80),
        (classes == count - 1, "by order, without their first", dict(enumerate(ids[1:]))),
        (is_coco, "by their ids", numbers),
        (False, "by order, after a class for the background", dict(enumerate(ids, 1))),
        (False, "as COCO's 91 ids", of_coco_91 if count == 80 else {}),
    ]
    ways.sort(key=lambda way: not way[0])
    by_name = {_plain(name): class_id for class_id, name in truth.classes.items()}
    named = {n: by_name[_plain(name)] for n, name in names.items() if _plain(name) in by_name}
    if 2 * len(named) > min(len(names), count):
        ways.insert(0, (True, _BY_NAME, named))
    return [ClassMatch(how, found) for _, how, found in ways if found]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _lean(answer: Answer) -> Answer:
    return Label(essence(answer.value)) if isinstance(answer, Label) else answer


def _confident_classes(boxes: Answer) -> list[int]:
    assert isinstance(boxes, Boxes)
    return [int(kind) for kind in boxes.from_score(boxes.confident).rows[:, 5]]


def _in_photo(boxes: Answer, origin: Origin, to_place: dict[int, int]) -> Array:
    assert isinstance(boxes, Boxes)
    rows = boxes.rows.copy()
    rows[:, :4] = origin.to_photo(rows[:, :4])
    rows[:, 5] = [to_place.get(kind, _OF_NO_CLASS) for kind in rows[:, 5].astype(int).tolist()]
    return rows


def sentence(labelled: Labelled) -> str:
    reference, candidate = round(labelled.float, 1), round(labelled.int8, 1)
    scores = f"{labelled.metric} is {reference:.1f} in float and {candidate:.1f} in INT8"
    change, sign = ("gains", -1) if candidate > reference else ("loses", 1)
    low, high = sorted(round(sign * end, 1) + 0.0 for end in labelled.interval)  # never -0.0
    chance = ", which may be chance" if low <= 0 and reference != candidate else ""
    return (
        f"On {counted(labelled.samples, 'labelled sample')}, {scores}. INT8 {change} "
        f"{abs(reference - candidate):.1f} points (95% interval {low:.1f} to {high:.1f}){chance}."
    )
