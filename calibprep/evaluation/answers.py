"""What a model's outputs mean for one sample: a label, boxes, a mask, points or an embedding."""

import ast
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from calibprep.problems.wording import dimensions, some
from calibprep.system.arrays import Array


class Label(NamedTuple):
    """A class or a text. `probabilities` has a row for each step of a text, or one for a class."""

    value: int | str
    confidence: float | None = None
    probabilities: Array | None = None


class Boxes(NamedTuple):
    """N x 6: left, top, right and bottom in the input's pixels, score and class.

    Users see the boxes from `confident` up. The fainter ones count for mAP.
    """

    rows: Array
    confident: float = 0.25

    def from_score(self, least: float) -> "Boxes":
        return self._replace(rows=self.rows[self.rows[:, 4] >= least])


class Mask(NamedTuple):
    classes: Array  # H x W, with 0 for the background


class Points(NamedTuple):
    points: Array  # K x 2, in the input's pixels


class Embedding(NamedTuple):
    vector: Array


Answer = Label | Boxes | Mask | Points | Embedding


def essence(label: int | str) -> int | str:
    """What is compared. Spaces in a text do not count, as in PaddleOCR's own metric."""
    return "".join(label.split()) if isinstance(label, str) else label


class ClassNames(dict[int, str]):
    def of(self, value: int | str) -> str:
        return value if isinstance(value, str) else self.get(value, f"class {value}")


def names_in(metadata: Mapping[str, Any]) -> ClassNames:
    """Ultralytics' exports hold them as the text of a Python dict or list."""
    names = metadata.get("names")
    if isinstance(names, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            names = ast.literal_eval(names)
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(index).isdecimal() for index in names):
        return ClassNames()
    return ClassNames({int(index): str(name) for index, name in names.items()})


def answer_from(returned: Any) -> Answer:
    """What a decode function returned. A ValueError says how it differs from the five forms."""
    expected = f"a dict with one of the keys {', '.join(_FORMS)}"
    if not isinstance(returned, Mapping):
        raise ValueError(f"returned {type(returned).__name__}, expected {expected}")
    if len(returned) != 1 or next(iter(returned)) not in _FORMS:
        raise ValueError(f"returned the keys [{some(returned)}], expected {expected}")
    [(key, value)] = returned.items()
    return _FORMS[key](value)


def _label(value: Any) -> Label:
    if isinstance(value, str):
        return Label(str(value))
    expected = "a class index or a text"
    index = _numbers("label", value, expected)
    if index.size != 1 or index.item() % 1:
        raise ValueError(f"returned the label {str(value)[:60]}, expected {expected}")
    return Label(int(index.item()))


def _boxes(value: Any) -> Boxes:
    rows = _table("boxes", value, 6, "N x 6: left, top, right, bottom, score, class")
    if (rows[:, 5] % 1).any() or (rows[:, 5] < 0).any():
        raise ValueError("returned boxes whose last column is no class index")
    return Boxes(rows)


def _mask(value: Any) -> Mask:
    expected = "H x W class indices"
    classes = _numbers("mask", value, expected, axes=2)
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(f"returned a mask of fractions, expected {expected}, such as `map > 0.5`")
    return Mask(classes.astype(np.int32))


def _points(value: Any) -> Points:
    return Points(_table("points", value, 2, "K x 2: x and y"))


def _embedding(value: Any) -> Embedding:
    return Embedding(_numbers("embedding", value, "a vector", axes=1).astype(np.float64))


def _table(key: str, value: Any, columns: int, expected: str) -> Array:
    array = _numbers(key, value, expected)
    if array.size and (array.shape[-1:] != (columns,) or max(array.shape[:-2], default=1) > 1):
        raise ValueError(f"returned {key} of shape {dimensions(array.shape)}, expected {expected}")
    return array.reshape(-1, columns).astype(np.float32)


def _numbers(key: str, value: Any, expected: str, axes: int | None = None) -> Array:
    """A batch axis that was left on is taken off."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"returned {type(value).__name__} as its {key}, expected {expected}")
    while axes and array.ndim > axes and len(array) == 1:
        array = array[0]
    if axes and array.ndim != axes:
        shape = dimensions(array.shape) or "()"
        raise ValueError(f"returned {key} of shape {shape}, expected {expected}")
    finite: Array = np.nan_to_num(array, posinf=0, neginf=0)
    return finite


_FORMS: dict[str, Callable[[Any], Answer]] = {
    "label": _label,
    "boxes": _boxes,
    "mask": _mask,
    "points": _points,
    "embedding": _embedding,
}
