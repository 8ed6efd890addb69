"""How far a quantized model's outputs are from the float model's, whatever they mean."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.runtimes import Outputs
from calibprep.system.arrays import Array, Shape

_EXACT_DB = 200.0
_MOST_QUANTITIES = 128  # a longer axis counts candidates or pixels
_LEAST_ROWS = 8  # with fewer values in a column, its variance says nothing
# The noise of a clean column, as a share of its variance: 30 dB on average, and 20 dB at worst.
_CLEAN_ON_AVERAGE, _CLEAN_AT_WORST = 1e-3, 1e-2
_STEADY_VARIANCE = 1e-3  # of its energy, which stands in for a column that has no variance
_TELLING_STEP = 0.03  # of an output's peak, before it counts as changing from sample to sample
_LEAST_CORRELATION, _LEAST_SLOPE = 0.2, 0.25
_NEARLY_ONE = 0.99  # a correlation


@dataclass(frozen=True)
class OutputFigures:
    """One output of the INT8 model against the float model's. None is "does not apply".

    `sqnr_db` is the signal over the noise. `column_snr_db` weighs the noise in each column
    against that column's own variance, so that large boxes do not hide small scores.
    """

    sqnr_db: float | None = None
    column_snr_db: float | None = None


def decibels(signal: float, noise: float) -> float | None:
    """None if there is no signal to speak of. Noise that is not a number is the worst noise."""
    if not 0 < signal < math.inf:
        return None
    if not math.isfinite(noise):
        return -_EXACT_DB
    return 10 * math.log10(signal / noise) if noise else _EXACT_DB


def worst_db(outputs: Mapping[str, OutputFigures]) -> float | None:
    known = [f.column_snr_db for f in outputs.values() if f.column_snr_db is not None]
    return min(known, default=None)


def column_axes(shape: Shape) -> list[int]:
    """The axes that may hold an output's columns, the likeliest first.

    A column is one quantity, such as a box's width or one class's score.
    """
    likeliest = len(shape) - 1
    is_a_transposed_table = len(shape) == 3 and 2 < 2 * shape[1] <= shape[2]
    if is_a_transposed_table or (len(shape) == 4 and not shape[1] == shape[2] != shape[3]):
        likeliest = 1
    others = (axis for axis in range(1, len(shape)) if 1 < shape[axis] <= _MOST_QUANTITIES)
    return list(dict.fromkeys([likeliest, *others]))


class Signal:
    """Sums over the two models' outputs, sample by sample.

    A selection, such as the boxes that are left after NMS, cannot be compared value by value.
    """

    def __init__(self, selections: Collection[str], axes: Mapping[str, int]) -> None:
        self._selections, self._axes = selections, axes
        self.outputs: dict[str, OutputSignal] = {}
        self.spoilt_samples = 0  # in which only the candidate has NaN or infinity
        self.reference_has_nan = False

    def add(self, reference: Outputs, candidate: Outputs) -> None:
        is_spoilt = False
        for name, wanted in reference.items():
            if name not in self.outputs:
                self.outputs[name] = OutputSignal(name in self._selections, self._axes.get(name))
            self.outputs[name].add(wanted, candidate[name])
            if not _is_finite(found := candidate[name]):
                is_spoilt |= _is_finite(wanted) or _has_more_gaps(wanted, found)
            self.reference_has_nan |= not _is_finite(wanted) and bool(np.isnan(wanted).any())
        self.spoilt_samples += is_spoilt

    def figures(self) -> dict[str, OutputFigures]:
        return {name: output.figures() for name, output in self.outputs.items()}


def _is_float(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f"


def _is_finite(values: Any) -> bool:
    return not _is_float(values) or bool(np.isfinite(values).all())


def _has_more_gaps(reference: Array, candidate: Array) -> bool:
    """A float model may hold infinities itself, such as logits that it has masked."""
    return bool((~np.isfinite(candidate)).sum() > (~np.isfinite(reference)).sum())


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return np.array_equal(one, other)


class Columns:
    """Sums for each column of an output, along one of its axes. The batch axis gives one column."""

    def __init__(self, axis: int, reference: Array) -> None:
        self.axis, self._rows = axis, 0
        # Each column's first value is taken off it, so that float32 can hold a small variance.
        self._first_row = self._of(reference)[0].copy()
        self._sums = np.zeros((3, len(self)))  # of values, of their squares, and of squared noise

    def __len__(self) -> int:
        return len(self._first_row)

    def _of(self, values: Array) -> Array:
        if values.ndim < 2 or self.axis == 0:
            return values.reshape(-1, 1)
        return np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])

    def add(self, reference: Array, candidate: Array) -> bool:
        """Whether the sample has as many columns as the first."""
        reference, candidate = self._of(reference), self._of(candidate)
        if reference.shape[1] != len(self):
            return False
        shifted, noise = reference - self._first_row, reference - candidate
        squares = (np.einsum("ij,ij->j", part, part) for part in (shifted, noise))
        self._sums += [shifted.sum(axis=0), *squares]
        self._rows += len(reference)
        return True

    def _moments(self) -> tuple[Array, Array, Array]:
        """Each column's variance, energy and noise. A variance is 0 if it says nothing."""
        means, squares, noises = self._sums / self._rows
        with np.errstate(all="ignore"):
            variances = squares - means**2
            energies = variances + (means + self._first_row) ** 2
        varies = (variances > 1e-10 * energies) & (self._rows >= _LEAST_ROWS)
        return np.where(varies, variances, 0), energies, noises

    def figures(self) -> OutputFigures:
        variances, energies, noises = self._moments()
        ratios = noises[variances > 0] / variances[variances > 0]
        column_snr = decibels(1, float(ratios.mean())) if len(ratios) else None
        return OutputFigures(decibels(float(energies.sum()), float(noises.sum())), column_snr)

    def are_clean(self, chosen: slice | Array = slice(None)) -> bool:
        """Whether the error in these columns is too small to matter, whatever they mean."""
        variances, energies, noises = (each[chosen] for each in self._moments())
        if not len(noises):
            return True
        with np.errstate(all="ignore"):
            scales = np.where(variances > 0, variances, _STEADY_VARIANCE * energies)
            ratios = noises / scales.clip(min=1e-30)
        return bool(ratios.mean() <= _CLEAN_ON_AVERAGE and ratios.max() <= _CLEAN_AT_WORST)


class OutputSignal:
    """`views` has its columns along each axis that may hold them, and none for a selection."""

    def __init__(self, is_a_selection: bool, axis: int | None) -> None:
        self.views: list[Columns] = []
        self.is_identical = True
        self._is_a_selection, self._axis = is_a_selection, axis
        self._samples = self._reference_changes = 0
        self._candidate_varies = False
        self._last: tuple[Any, Any] | None = None
        # Of the steps from one sample to the next: float's squared, INT8's squared, and products.
        self._steps = np.zeros(3)

    def add(self, reference: Any, candidate: Any) -> None:
        self._samples += 1
        self.is_identical = self.is_identical and _are_equal(reference, candidate)
        self._is_a_selection |= not _is_float(reference) or reference.shape != candidate.shape
        with np.errstate(all="ignore"):
            if self._is_a_selection:
                self.views = []
            elif reference.size:
                dtype = np.promote_types(reference.dtype, np.float32)
                reference, candidate = (v.astype(dtype, copy=False) for v in (reference, candidate))
                self._add_columns(reference, candidate)
            if self._last:
                self._add_step(reference, candidate, *self._last)
        self._last = reference, candidate

    def _add_columns(self, reference: Array, candidate: Array) -> None:
        if not self.views:
            axes = column_axes(reference.shape) if self._axis is None else [self._axis]
            self.views = [Columns(axis, reference) for axis in axes]
        self.views = [view for view in self.views if view.add(reference, candidate)]
        self._is_a_selection = not self.views

    def _add_step(self, reference: Any, candidate: Any, before: Any, candidate_before: Any) -> None:
        """Steps leave out what is the same in all samples, such as the place of each anchor."""
        if not self._candidate_varies:
            self._candidate_varies = not _are_equal(candidate, candidate_before)
        if self._is_a_selection or reference.shape != before.shape or not reference.size:
            self._reference_changes += not _are_equal(reference, before)
            return
        ours, theirs = (reference - before).ravel(), (candidate - candidate_before).ravel()
        self._steps += ours @ ours, theirs @ theirs, ours @ theirs
        if not self._reference_changes:
            # Scores that all lie near 0 are rightly rounded to it.
            peak = max(float(np.abs(reference).max()), 1.0 if reference.min() >= 0 else 0.0)
            self._reference_changes += bool(np.abs(ours).max() > _TELLING_STEP * peak)

    @property
    def is_stuck(self) -> bool:
        """Whether INT8 alone gives the same for every sample."""
        # One faint box more or less changes a list, so a list must change often.
        least_changes = max(_LEAST_ROWS, self._samples / 2) if self._is_a_selection else 1
        return self._reference_changes >= least_changes and not self._candidate_varies

    @property
    def is_unrelated(self) -> bool:
        """Whether INT8 does not follow float from one sample to the next.

        Noise alone lowers the correlation, and other units alone the slope, so both must be low.
        """
        if not self.views or self._samples < _LEAST_ROWS or not self._reference_changes:
            return False
        ours, theirs, products = self._steps.tolist()
        least = min(_LEAST_CORRELATION * math.sqrt(ours * theirs), _LEAST_SLOPE * ours)
        return bool(products < least)

    @property
    def gain(self) -> float | None:
        """The factor by which INT8's values are float's, if that is all that sets them apart."""
        ours, theirs, products = self._steps.tolist()
        is_a_copy = self._reference_changes and products > _NEARLY_ONE * math.sqrt(ours * theirs)
        return products / ours if is_a_copy and self.views else None

    @property
    def is_clean(self) -> bool:
        """Whether its error is too small to matter, whatever it means."""
        return self.is_identical or bool(self.views and all(v.are_clean() for v in self.views))

    def figures(self) -> OutputFigures:
        return self.views[0].figures() if self.views else OutputFigures()
