"""How far a quantized model's outputs are from the float model's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibprep.evaluation.output_kinds import Kind, as_columns, kinds_of
from calibprep.models.graph import Graph
from calibprep.runtimes.onnx_runtime import Outputs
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
    top1_agreement: float | None = None
    cosine_similarity: float | None = None


Comparison = dict[str, OutputFigures]


def decibels(signal: float, noise: float) -> float | None:
    """None if there is no signal to speak of. Noise that is not a number is the worst noise."""
    if not 0 < signal < math.inf:
        return None
    if not math.isfinite(noise):
        return -_EXACT_DB
    return 10 * math.log10(signal / noise) if noise else _EXACT_DB


def compare(graph: Graph, results: Iterable[tuple[Outputs, Outputs]]) -> Comparison:
    """From each feed's float and quantized outputs. Only sums are kept of them."""
    sums: dict[str, _Sums] = {}
    for wanted, found in results:
        sums = sums or {name: _Sums(kind) for name, kind in kinds_of(graph, wanted).items()}
        for name, output in sums.items():
            output.add(wanted[name], found[name])
    return {name: output.figures() for name, output in sums.items()}


def worst_db(comparison: Mapping[str, OutputFigures]) -> float | None:
    known = [f.column_snr_db for f in comparison.values() if f.column_snr_db is not None]
    return min(known, default=None)


class _Sums:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._rows = self._agreed = 0
        self._cosines = 0.0
        self._columns: Any = None  # each column's sum, sum of squares and sum of squared noise

    def add(self, exact: Array, rough: Array) -> None:
        if self._kind == "selection" or exact.shape != rough.shape:
            self._kind = "selection"
            return
        if not exact.size:
            return
        exact, rough = (as_columns(values).astype(np.float64) for values in (exact, rough))
        if self._columns is not None and self._columns.shape[1] != exact.shape[1]:
            self._kind = "selection"
            return
        with np.errstate(all="ignore"):
            sums = np.stack([part.sum(axis=0) for part in (exact, exact**2, (exact - rough) ** 2)])
            self._columns = sums if self._columns is None else self._columns + sums
            self._rows += len(exact)
            if self._kind == "class scores":
                self._agreed += int((exact.argmax(axis=1) == rough.argmax(axis=1)).sum())
            if self._kind == "embedding":
                lengths = np.linalg.norm(exact, axis=1) * np.linalg.norm(rough, axis=1)
                self._cosines += float(np.nansum((exact * rough).sum(axis=1) / lengths))

    def figures(self) -> OutputFigures:
        if self._kind == "selection" or not self._rows:
            return OutputFigures(self._kind)
        means, energies, noises = self._columns / self._rows
        with np.errstate(all="ignore"):
            variances = energies - means**2
        varies = variances > 1e-10 * energies
        column_snr = None
        if varies.any() and self._rows >= _LEAST_ROWS:
            column_snr = decibels(1, float((noises[varies] / variances[varies]).mean()))
        return OutputFigures(
            self._kind,
            decibels(float(energies.sum()), float(noises.sum())),
            column_snr,
            self._agreed / self._rows if self._kind == "class scores" else None,
            self._cosines / self._rows if self._kind == "embedding" else None,
        )
