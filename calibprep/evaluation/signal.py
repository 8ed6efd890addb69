"""How far a quantized model's outputs are from the float model's, whatever they mean."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.runtimes import Outputs
from calibprep.system.arrays import Array, Shape

_EXACT_DB = 200.0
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


def column_axis(shape: Shape) -> int:
    """A column is one quantity, such as a box's width or one class's score."""
    if len(shape) == 3:  # a table has many more rows than columns
        return 1 if 2 < 2 * shape[1] <= shape[2] else 2
    is_channels_last_map = len(shape) == 4 and shape[1] == shape[2] != shape[3]
    return 1 if len(shape) == 4 and not is_channels_last_map else len(shape) - 1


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
            if _is_finite(wanted):
                is_spoilt |= not _is_finite(candidate[name])
            else:
                self.reference_has_nan |= bool(np.isnan(wanted).any())
        self.spoilt_samples += is_spoilt

    def figures(self) -> dict[str, OutputFigures]:
        return {name: output.figures() for name, output in self.outputs.items()}


def _is_float(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f"


def _is_finite(values: Any) -> bool:
    return not _is_float(values) or bool(np.isfinite(values).all())


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return np.array_equal(one, other)


class OutputSignal:
    def __init__(self, is_a_selection: bool, axis: int | None) -> None:
        self.is_a_selection, self.axis = is_a_selection, axis
        self._samples = self._rows = 0
        self._is_identical, self._candidate_varies, self._reference_varies = True, False, False
        self._last: tuple[Any, Any] | None = None
        # Each column's first value is taken off it, so that float32 can hold a small variance.
        self._first_row: Any = None
        self._columns: Any = 0  # each column's sum, sum of squares and sum of squared noise
        # Of the steps from one sample to the next: float's squared, INT8's squared, and products.
        self._steps = np.zeros(3)

    def add(self, reference: Any, candidate: Any) -> None:
        self._samples += 1
        self._is_identical = self._is_identical and _are_equal(reference, candidate)
        self.is_a_selection |= not _is_float(reference) or reference.shape != candidate.shape
        with np.errstate(all="ignore"):
            if not self.is_a_selection and reference.size:
                dtype = np.promote_types(reference.dtype, np.float32)
                reference, candidate = (v.astype(dtype, copy=False) for v in (reference, candidate))
                self._add_columns(self._as_columns(reference), self._as_columns(candidate))
            if self._last:
                self._add_step(reference, candidate, *self._last)
        self._last = reference, candidate

    def _as_columns(self, values: Array) -> Array:
        if self.axis is None:
            self.axis = column_axis(values.shape)
        if values.ndim < 2 or self.axis == 0:  # the batch axis, along which there is one column
            return values.reshape(-1, 1)
        return np.moveaxis(values, self.axis, -1).reshape(-1, values.shape[self.axis])

    def _add_columns(self, reference: Array, candidate: Array) -> None:
        if self._first_row is None:
            self._first_row = reference[0].copy()
        if len(self._first_row) != reference.shape[1]:
            self.is_a_selection = True
            return
        shifted, noise = reference - self._first_row, reference - candidate
        squares = (np.einsum("ij,ij->j", part, part) for part in (shifted, noise))
        self._columns += np.stack([shifted.sum(axis=0), *squares], dtype=np.float64)
        self._rows += len(reference)

    def _add_step(self, reference: Any, candidate: Any, before: Any, candidate_before: Any) -> None:
        """Steps leave out what is the same in all samples, such as the place of each anchor."""
        self._candidate_varies = self._candidate_varies or not _are_equal(
            candidate, candidate_before
        )
        if self.is_a_selection or reference.shape != before.shape or not reference.size:
            self._reference_varies = self._reference_varies or not _are_equal(reference, before)
            return
        ours, theirs = (reference - before).ravel(), (candidate - candidate_before).ravel()
        self._steps += ours @ ours, theirs @ theirs, ours @ theirs
        if not self._reference_varies:
            # Scores that all lie near 0 are rightly rounded to it.
            peak = max(float(np.abs(reference).max()), 1.0 if reference.min() >= 0 else 0.0)
            self._reference_varies = bool(np.abs(ours).max() > _TELLING_STEP * peak)

    @property
    def is_stuck(self) -> bool:
        """Whether INT8 alone gives the same for every sample."""
        is_telling = self._samples >= _LEAST_ROWS or not self.is_a_selection
        return is_telling and self._reference_varies and not self._candidate_varies

    @property
    def is_unrelated(self) -> bool:
        """Whether INT8 does not follow float from one sample to the next.

        Noise alone lowers the correlation, and other units alone the slope, so both must be low.
        """
        if self.is_a_selection or self._samples < _LEAST_ROWS or not self._reference_varies:
            return False
        ours, theirs, products = self._steps.tolist()
        least = min(_LEAST_CORRELATION * math.sqrt(ours * theirs), _LEAST_SLOPE * ours)
        return bool(products < least)

    @property
    def gain(self) -> float | None:
        """The factor by which INT8's values are float's, if that is all that sets them apart."""
        ours, theirs, products = self._steps.tolist()
        is_a_copy = self._reference_varies and products > _NEARLY_ONE * math.sqrt(ours * theirs)
        return products / ours if is_a_copy and not self.is_a_selection else None

    def _moments(self) -> tuple[Array, Array, Array]:
        """Each column's variance, energy and noise. A variance is 0 if it says nothing."""
        means, squares, noises = self._columns / self._rows
        with np.errstate(all="ignore"):
            variances = squares - means**2
            energies = variances + (means + self._first_row) ** 2
        varies = (variances > 1e-10 * energies) & (self._rows >= _LEAST_ROWS)
        return np.where(varies, variances, 0), energies, noises

    def figures(self) -> OutputFigures:
        if self.is_a_selection or not self._rows:
            return OutputFigures()
        variances, energies, noises = self._moments()
        ratios = noises[variances > 0] / variances[variances > 0]
        column_snr = decibels(1, float(ratios.mean())) if len(ratios) else None
        return OutputFigures(decibels(float(energies.sum()), float(noises.sum())), column_snr)

    @property
    def columns(self) -> int:
        """A selection counts as one."""
        return 1 if self.is_a_selection or not self._rows else len(self._first_row)

    def is_clean(self, columns: slice | Array) -> bool:
        """Whether the error in these columns is too small to matter, whatever they mean."""
        if not np.arange(self.columns)[columns].size:
            return True
        if self._is_identical or self.is_a_selection or not self._rows:
            return self._is_identical
        variances, energies, noises = (each[columns] for each in self._moments())
        scales = np.where(variances > 0, variances, _STEADY_VARIANCE * energies)
        ratios = noises / scales.clip(min=1e-30)
        return bool(ratios.mean() <= _CLEAN_ON_AVERAGE and ratios.max() <= _CLEAN_AT_WORST)
