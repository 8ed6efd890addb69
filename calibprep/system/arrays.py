"""Names for arrays, and for the sample that they make up."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Sample = dict[str, Array]  # what a model gets for one inference, by input, with no batch axis

UNNAMED = ""  # the only input of a model, whatever the model calls it

_AXES: dict[str | None, Shape] = {"nchw": (2, 0, 1), "nhwc": (1, 2, 0)}  # from the other layout


class Input(NamedTuple):
    """The form that one of the arrays has in every sample."""

    name: str
    shape: Shape
    dtype: str
    layout: str | None = None  # "nchw" or "nhwc", if it has channels, rows and columns

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape)) or 'one'} {self.dtype}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def size(self) -> tuple[int, int]:
        """An image's width and height, and otherwise zeros."""
        height, width = self.in_layout("nhwc").shape[:2] if self.layout else (0, 0)
        return width, height

    @property
    def channels(self) -> int:
        return self.in_layout("nhwc").shape[2] if self.layout else 0

    def has_form_of(self, other: "Input") -> bool:
        """Whether the two differ in their names at most."""
        return self._replace(name=other.name) == other

    def in_layout(self, layout: str | None) -> "Input":
        if self.layout is None or layout in (None, self.layout):
            return self
        return self._replace(shape=tuple(self.shape[axis] for axis in _AXES[layout]), layout=layout)

    def arranged_as(self, other: "Input", array: Array) -> Array:
        """Transposes an array of this form to the other's layout. The result may be a view."""
        return array if self.layout == other.layout else array.transpose(_AXES[other.layout])


def image_among(forms: Iterable[Input]) -> Input:
    """Takes the largest image for the main input, where no recipe, model or user names one."""
    return max(forms, key=lambda form: (form.layout is not None, math.prod(form.shape)))


def one_or_all(by_name: dict[str, Any]) -> Any:
    """Gives users a dict only where there are several inputs, and otherwise the one value."""
    return by_name if len(by_name) > 1 else next(iter(by_name.values()))
