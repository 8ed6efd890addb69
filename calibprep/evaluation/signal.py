"""How far a quantized model's outputs are from the float model's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.output_kinds import Kind, as_columns
from calibprep.runtimes import Outputs
from calibprep.system.arrays import Array

_EXACT_DB = 200.0
_LEAST_ROWS = 8  # with fewer values in a column, its variance says nothing


@dataclass(frozen=True)
class OutputFigures:
    """One output of the INT8 model against the float model's. None is "does not apply".

    `sqnr_db` is the signal over the noise. `column_snr_db` weighs the noise in each column
    against that column's own variance, so that large boxes do not hide small scores.
    """

    kind: Kind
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


class Signal:
    """Sums over the two models' outputs, batch by batch."""

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._sums = {name: _Sums(kind) for name, kind in kinds.items()}
        self.candidate_not_finite = 0  # samples, for which the reference is finite
        self.reference_has_nan = False
        self._reference, self._candidate = _Variation(), _Variation()

    def add(self, reference: Outputs, candidate: Outputs, samples: int) -> None:
        is_spoilt = np.zeros(samples, bool)
        for name, sums in self._sums.items():
            sums.add(reference[name], candidate[name])
            wanted, found = (_not_finite(each[name], samples) for each in (reference, candidate))
            is_spoilt |= found & ~wanted
            self.reference_has_nan |= bool(wanted.any() and np.isnan(reference[name]).any())
        self.candidate_not_finite += int(is_spoilt.sum())
        self._reference.add(reference)
        self._candidate.add(candidate)

    @property
    def is_stuck(self) -> bool:
        """Whether the candidate alone gives the same for every batch."""
        return self._reference.varies and not self._candidate.varies

    def figures(self) -> dict[str, OutputFigures]:
        return {name: sums.figures() for name, sums in self._sums.items()}


def _not_finite(values: Any, samples: int) -> Array:
    """For each sample."""
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f" or not values.size:
        return np.zeros(samples, bool)
    rows = samples if values.shape[:1] == (samples,) else 1
    return np.broadcast_to(~np.isfinite(values).reshape(rows, -1).all(axis=1), samples)


class _Variation:
    def __init__(self) -> None:
        self.varies = False
        self._first: Outputs | None = None

    def add(self, outputs: Outputs) -> None:
        first = self._first = self._first or outputs
        self.varies = self.varies or not all(
            isinstance(values, np.ndarray) and np.array_equal(values, first[name])
            for name, values in outputs.items()
        )


class _Sums:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._rows = 0
        # Each column's first value is taken off it, so that float32 can hold a small variance.
        self._first_row: Any = None
        self._columns: Any = 0  # each column's sum, sum of squares and sum of squared noise

    def add(self, reference: Array, candidate: Array) -> None:
        if self._kind == "selection" or reference.shape != candidate.shape:
            self._kind = "selection"
            return
        if not reference.size:
            return
        dtype = np.promote_types(reference.dtype, np.float32)
        with np.errstate(all="ignore"):
            self._add(*(as_columns(v).astype(dtype, copy=False) for v in (reference, candidate)))

    def _add(self, reference: Array, candidate: Array) -> None:
        if self._first_row is None:
            self._first_row = reference[0].copy()
        if len(self._first_row) != reference.shape[1]:
            self._kind = "selection"
            return
        shifted, noise = reference - self._first_row, reference - candidate
        squares = (np.einsum("ij,ij->j", part, part) for part in (shifted, noise))
        self._columns += np.stack([shifted.sum(axis=0), *squares], dtype=np.float64)
        self._rows += len(reference)

    def figures(self) -> OutputFigures:
        if self._kind == "selection" or not self._rows:
            return OutputFigures(self._kind)
        means, squares, noises = self._columns / self._rows
        with np.errstate(all="ignore"):
            variances = squares - means**2
            energies = variances + (means + self._first_row) ** 2
        varies = variances > 1e-10 * energies
        column_snr = None
        if varies.any() and self._rows >= _LEAST_ROWS:
            column_snr = decibels(1, float((noises[varies] / variances[varies]).mean()))
        return OutputFigures(
            self._kind,
            decibels(float(energies.sum()), float(noises.sum())),
            column_snr,
        )
