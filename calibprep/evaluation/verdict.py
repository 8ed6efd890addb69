"""Says without labels whether a quantized model is sound. docs/accuracy.md has the evidence."""

import math
from typing import Literal, NamedTuple

from calibprep.evaluation.output_kinds import Kind
from calibprep.evaluation.signal import Comparison, OutputFigures

Verdict = Literal["sound", "cannot tell", "doubtful", "broken"]

_BEST_TO_WORST: list[Verdict] = ["sound", "cannot tell", "doubtful", "broken"]


class Thresholds(NamedTuple):
    """Of `column_snr_db`."""

    broken_below: float
    sound_from: float
    between: Verdict = "doubtful"


# Most of a detector's rows are background, so it bears far more noise than a classifier.
THRESHOLDS: dict[Kind, Thresholds] = {
    "detections": Thresholds(1.5, 2.5),
    "class scores": Thresholds(8, 15),
    "embedding": Thresholds(5, 14),
    "other": Thresholds(0, 20, between="cannot tell"),
    "selection": Thresholds(-math.inf, math.inf, between="cannot tell"),
}
# Pictures of one scene have outputs that hardly vary, so that any noise looks large beside them.
_CONVINCING_AGREEMENT = 0.9
_CONVINCING_COSINE = 0.98


def verdict_of(comparison: Comparison) -> Verdict:
    """That of the worst output."""
    return max(map(_of_output, comparison.values()), key=_BEST_TO_WORST.index)


def _of_output(figures: OutputFigures) -> Verdict:
    thresholds, score = THRESHOLDS[figures.kind], figures.column_snr_db
    if score is None:
        return "cannot tell"
    if score >= thresholds.sound_from:
        return "sound"
    if score >= thresholds.broken_below:
        return thresholds.between
    agrees = (figures.top1_agreement or 0) >= _CONVINCING_AGREEMENT
    is_parallel = (figures.cosine_similarity or 0) >= _CONVINCING_COSINE
    return "doubtful" if agrees or is_parallel else "broken"
