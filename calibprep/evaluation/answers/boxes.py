"""Objects as boxes, upright or rotated."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation import overlap
from calibprep.evaluation.answers.answer import (
    Answer,
    Drawing,
    Limits,
    Marks,
    Outline,
    Tally,
    scale_to_photo,
    table,
)
from calibprep.evaluation.class_order import ClassNames
from calibprep.evaluation.metrics import Detections, Labelled, mean_average_precision
from calibprep.problems.wording import counted, percent
from calibprep.sampling.regions import Origin, Size
from calibprep.sources.source import AnnotatedObject, ClassId, Truth
from calibprep.system.arrays import Array

LEAST_SCORE = 0.05  # fainter boxes play no part in agreement

_SCORE_SLACK = 0.1  # a box that falls this little below the threshold is not lost
_HARMLESS_RATIO = 0.5  # of one object's two scores
_MOST_DRAWN = 100


class Pair(NamedTuple):
    """An object that both models see: its row among the boxes of each, and how much it counts."""

    ours: int
    theirs: int
    weight: float


@dataclass
class Boxes(Answer):
    """`overlap` describes the rows. Users see those from `confident` up, but mAP counts all."""

    rows: Array
    confident: float = 0.25

    noun = "boxes"
    limits = Limits(
        sound=0.12,
        broken=0.25,
        most_drift=0.22,
        most_missed=0.06,
        most_added=0.2,
        most_unscored=0.2,
    )
    legend = "Both models have the blue boxes. Only one of them has the orange ones."
    agreement_means = "the F1 score of the objects that INT8 finds and adds"
    unscored_phrase = "Its scores for the same objects are {} off float's, on average."
    class_phrase = "{name} ({kept:.0f} of {count:.0f} found)"

    def from_score(self, least: float) -> "Boxes":
        return replace(self, rows=self.rows[self.rows[:, 4] >= least])

    def tally(self, other: "Boxes", size: Size | None) -> Tally:
        wanted, found = (boxes.from_score(LEAST_SCORE).rows for boxes in (self, other))
        first, second, overlaps = overlap.matched(wanted, found)
        lost, new = np.delete(wanted, first, axis=0), np.delete(found, second, axis=0)
        # One entry for each object that either model sees, with 0 for the model that does not.
        wanted_scores = np.concatenate([wanted[first, 4], lost[:, 4], np.zeros(len(new))])
        found_scores = np.concatenate([found[second, 4], np.zeros(len(lost)), new[:, 4]])
        classes = np.concatenate([wanted[first, 5], lost[:, 5], new[:, 5]]).astype(int)
        overlaps = np.append(overlaps, np.zeros(len(lost) + len(new)))

        is_wanted = wanted_scores >= self.confident
        is_kept = is_wanted & (found_scores >= self.confident - _SCORE_SLACK)
        is_added = (found_scores >= self.confident) & (
            wanted_scores < self.confident - _SCORE_SLACK
        )
        higher = np.maximum(wanted_scores, found_scores)
        weights, ratios = self._weights(higher), np.minimum(wanted_scores, found_scores) / higher
        kinds, counts = np.unique(classes[is_wanted], return_counts=True)
        return Tally(
            kept=int(is_kept.sum()),
            missed=int((is_wanted & ~is_kept).sum()),
            added=int(is_added.sum()),
            weight=float(weights.sum()),
            # A box that moves or vanishes costs mAP, and a score that wavers costs little.
            harm=float(weights @ (1 - overlaps * (ratios / _HARMLESS_RATIO).clip(max=1))),
            drift=float(weights @ (1 - overlaps * ratios)),
            float_level=float(weights @ wanted_scores),
            int8_level=float(weights @ found_scores),
            unscored=float(weights[: len(first)] @ (1 - ratios[: len(first)])),
            added_by_class=Counter(classes[is_added].tolist()),
            by_class={
                kind: (float(is_kept[classes == kind].sum()), count)
                for kind, count in zip(kinds.tolist(), counts.tolist(), strict=True)
            },
        )

    def _weights(self, scores: Array) -> Array:
        """Objects count by how sure a model is of them, so that no threshold makes a jump."""
        weights: Array = ((scores - self.confident) / (2 * _SCORE_SLACK) + 0.5).clip(0, 1) * scores
        return weights

    def pairs(self, other: "Boxes") -> list[Pair]:
        """The objects that both models see at about the threshold or above."""
        ours, theirs = (np.flatnonzero(self._weights(each.rows[:, 4])) for each in (self, other))
        first, second, _ = overlap.matched(self.rows[ours], other.rows[theirs])
        weights = self._weights(self.rows[ours[first], 4])
        return list(map(Pair, ours[first].tolist(), theirs[second].tolist(), weights.tolist()))

    def shown(self, other: "Boxes") -> dict[int, bool]:
        """The rows that a page shows, the best first, each with whether `other` has it too."""
        partners = {pair.ours: other.rows[pair.theirs, 4] for pair in self.pairs(other)}
        return {
            row: row in partners
            for row in overlap.best_first(self.rows, _MOST_DRAWN).tolist()
            if max(self.rows[row, 4], partners.get(row, 0)) >= self.confident
        }

    def agreement(self, tally: Tally) -> float:
        """The F1 score of INT8's objects against float's."""
        errors = (tally.missed + tally.added) / 2
        return tally.kept / (tally.kept + errors) if errors else 1.0

    def headline(self, total: Tally, samples: str) -> str:
        kept, added = percent(total.kept, total.found), percent(total.added, total.found)
        return f"INT8 finds {kept} of the objects that float finds in {samples}, and adds {added}."

    def change(self, other: "Boxes", tally: Tally, names: ClassNames) -> str:
        misses = f"misses {tally.missed:.0f} of {counted(round(tally.found), 'object')}"
        if tally.missed and tally.added:
            return f"{misses}, and adds {tally.added:.0f}"
        return misses if tally.missed else f"adds {counted(round(tally.added), 'object')}"

    def drawing(self, other: "Boxes", names: ClassNames, is_float: bool) -> Drawing:
        corners = overlap.outlines(self.rows)
        outlines = [
            Outline(
                corners[row, [0, 1, 2, 3, 0]],
                f"{names.of(int(self.rows[row, 5]))} {self.rows[row, 4]:.2f}",
                is_alone=not is_shared,
            )
            for row, is_shared in self.shown(other).items()
        ]
        return Drawing(counted(len(outlines), "object"), outlines)

    def class_scores(self) -> tuple[Array, Array]:
        return self.rows[:, 5], self.rows[:, 4]

    def marks(self, truth: Truth, origin: Origin) -> Marks | None:
        if (objects := objects_in(truth, origin)) is None:
            return None
        overlaps = self.overlaps(objects, origin)
        confident = np.flatnonzero(self.rows[:, 4] >= self.confident)
        rows, places = np.nonzero(overlaps[confident] >= overlap.SAME_OBJECT_IOU)
        votes = [
            (int(self.rows[row, 5]), objects[place].class_id)
            for row, place in zip(confident[rows].tolist(), places.tolist(), strict=True)
        ]
        return Marks(votes, Detections.of(self.rows, objects, overlaps))

    def overlaps(self, objects: Sequence[AnnotatedObject], origin: Origin) -> Array:
        """Of each box with each labelled object. In a crowd, it is the share that lies inside."""
        if overlap.is_rotated(self.rows):
            factors, offsets = scale_to_photo(origin)
            labelled = np.reshape([_four_corners(each) for each in objects], (-1, 4, 2))
            return overlap.outline_ious(overlap.outlines(self.rows) * factors + offsets, labelled)
        boxes, labelled = origin.to_photo(self.rows[:, :4])[:, None], edges_of(objects)
        is_crowd = [each.is_crowd for each in objects]
        return np.where(
            is_crowd, overlap.share_inside(boxes, labelled), overlap.iou(boxes, labelled)
        )

    def score(
        self, reference: list[Any], candidate: list[Any], classes: Mapping[int, ClassId]
    ) -> Labelled | None:
        return mean_average_precision("mAP", reference, candidate, classes)


def objects_in(truth: Truth, origin: Origin) -> Sequence[AnnotatedObject] | None:
    """None unless the photo has labelled objects, and it is known where it lies in the input."""
    return truth.objects(str(origin.labelled_as)) if origin.placement else None


def edges_of(objects: Sequence[AnnotatedObject]) -> Array:
    boxes = (each.box for each in objects)
    return np.reshape([(b.x, b.y, b.x + b.width, b.y + b.height) for b in boxes], (-1, 4))


def _four_corners(labelled: AnnotatedObject) -> Array:
    polygons = labelled.outline if isinstance(labelled.outline, list) else []
    if [len(polygon) for polygon in polygons] == [8]:
        return np.reshape(polygons, (4, 2))
    corners: Array = overlap.outlines(edges_of([labelled]))[0]
    return corners


def parsed(value: Any, size: Size | None) -> Boxes:
    expected = "N x 6: left, top, right, bottom, score, class. A seventh column is an angle"
    rows = table("boxes", value, (6, 7), expected)
    if (rows[:, 5] % 1).any() or (rows[:, 5] < 0).any():
        raise ValueError("returned boxes whose sixth column is no class index")
    return Boxes(overlap.as_rows(rows))
