"""One set of points for a sample, such as a face's landmarks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.answers.answer import Answer, Drawing, Limits, Outline, Tally, table
from calibprep.evaluation.class_order import ClassNames
from calibprep.problems.wording import percent
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_NEAR = 0.05  # of the input's longer side
_LARGEST_SHARE = 2  # a point that is given in shares of the input can lie beyond it
_MOST_DRAWN = 500


@dataclass
class Points(Answer):
    points: Array  # K x 2, in the input's pixels

    noun = "points"
    limits = Limits(sound=0.25, broken=0.55)
    class_phrase = "point {index} (near in {share} of the samples)"
    legend = "An orange line leads from INT8's point to float's."

    def tally(self, other: "Points", size: Size | None) -> Tally:
        wanted, found = self.points, other.points
        if wanted.shape != found.shape:
            added = max(0, len(found) - len(wanted))
            return Tally(missed=len(wanted), added=added, weight=1, harm=1, drift=1)
        if not len(wanted):
            return Tally()
        # For a model that takes no picture, the points' own extent stands in for its side.
        side = max(size) if size else float(np.ptp(wanted, axis=0).max()) or 1.0
        distances = np.linalg.norm(wanted - found, axis=1) / (_NEAR * side)
        kept = int((distances <= 1).sum())
        harm, drift = float(distances.clip(max=1).mean()), float(np.log1p(distances).mean())
        by_point = {point: (float(each <= 1), 1.0) for point, each in enumerate(distances)}
        return Tally(kept, len(wanted) - kept, weight=1, harm=harm, drift=drift, by_class=by_point)

    def headline(self, total: Tally, samples: str) -> str:
        kept = percent(total.kept, total.found)
        return f"INT8 puts {kept} of the points near float's, within 5% of the input, in {samples}."

    def change(self, other: "Points", tally: Tally, names: ClassNames) -> str:
        return f"moves {tally.missed:.0f} of {tally.found:.0f} points"

    def drawing(self, other: "Points", names: ClassNames, is_float: bool) -> Drawing:
        points, lines = self.points[:_MOST_DRAWN], []
        if not is_float and other.points.shape == self.points.shape:
            ends = np.stack([points, other.points[:_MOST_DRAWN]], axis=1)
            lines = [Outline(each, is_alone=True) for each in ends]
        return Drawing(outlines=lines, dots=points.tolist())


def are_in_shares(points: Array) -> bool:
    """Whether they all lie within a pixel or two, as points do that were never scaled."""
    return bool(np.abs(points).max(initial=0) < _LARGEST_SHARE)


def parsed(value: Any, size: Size | None) -> Points:
    points = table("points", value, (2,), "K x 2: x and y")
    return Points(points * size if size and are_in_shares(points) else points)
