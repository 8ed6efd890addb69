"""What a model's outputs mean for one sample. Each kind of answer is one module."""

from collections.abc import Callable, Mapping
from typing import Any

from calibprep.evaluation.answers import (
    boxes,
    depth,
    embedding,
    instance_masks,
    keypoints,
    label,
    mask,
    picture,
    points,
    tags,
)
from calibprep.evaluation.answers.answer import Answer, Answers
from calibprep.problems.wording import some
from calibprep.sampling.regions import Size

_ALONE: dict[str, Callable[[Any, Size | None], Answer]] = {
    "label": label.parsed,
    "tags": tags.parsed,
    "boxes": boxes.parsed,
    "mask": mask.parsed,
    "points": points.parsed,
    "depth": depth.parsed,
    "picture": picture.parsed,
    "embedding": embedding.parsed,
}
_FOR_EACH_BOX: dict[str, Callable[[Any, Any, Size | None], Answer]] = {
    "masks": instance_masks.parsed,
    "keypoints": keypoints.parsed,
}
KEYS = [*_ALONE, *_FOR_EACH_BOX]


def answers_from(returned: Any, size: Size | None) -> Answers:
    """Parses what a decode function returned. A ValueError says what is wrong with it."""
    expected = f"a dict with some of the keys {', '.join(KEYS)}"
    if not isinstance(returned, Mapping):
        raise ValueError(f"returned {type(returned).__name__}, expected {expected}")
    if not returned or not set(returned) <= set(KEYS):
        raise ValueError(f"returned the keys [{some(returned)}], expected {expected}")
    answers = {key: parse(returned[key], size) for key, parse in _ALONE.items() if key in returned}
    for key in filter(returned.__contains__, _FOR_EACH_BOX):
        if "boxes" not in answers:
            raise ValueError(f"returned {key} without the boxes that they belong to")
        answers[key] = _FOR_EACH_BOX[key](returned[key], answers["boxes"], size)
    return answers
