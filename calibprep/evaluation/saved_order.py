"""Notices saved outputs that belong to other samples than their numbers say."""

from collections.abc import Sequence

import numpy as np

from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import some
from calibprep.runtimes.runner import Candidate, Outputs
from calibprep.system.arrays import Array

_SKETCH_LENGTH = 251  # a prime, so that no axis of an output lines up with it
_LEAST_VALUES = 8  # fewer cannot prove whose they are
_MOST_SAMPLES = 2_000
# All distances are squared.
_CLEARLY_NEAREST = 0.5  # of the distance to the next nearest
_FAR_FROM_ITS_OWN = 4.0  # times the distance to the nearest
_LEAST_RECOGNISED_SHARE = 0.8
_LEAST_UNRELATED, _LEAST_UNRELATED_SHARE = 3, 0.2  # a shuffle gives 0.5
_MOST_VARIANCE_RATIO = 2.0  # a shuffle keeps the variance, unlike noise or a stuck model


class OrderCheck:
    """Keeps a short sketch of each sample's outputs, and looks for whose they really are."""

    def __init__(self, saved: Candidate) -> None:
        self._saved = saved
        self._indices: list[int] = []
        self._sketches: list[Array] = []
        self._values = 0  # in one sample's outputs

    def add(self, indices: Sequence[int], reference: Outputs, candidate: Outputs) -> None:
        if len(self._indices) >= _MOST_SAMPLES:
            return
        count = len(indices)
        pairs = [
            np.stack([values, candidate[name]]).reshape(2, count, values.size // count)
            for name, values in reference.items()
            if isinstance(values, np.ndarray)
            and values.shape == candidate[name].shape
            and values.size >= count
            and values.size % count == 0
        ]
        if values := sum(pair.shape[2] for pair in pairs):
            self._values = max(self._values, values)
            self._indices += indices
            self._sketches.append(np.sum([_sketch(pair) for pair in pairs], axis=0))

    def problems(self) -> list[Problem]:
        """Raises where the outputs are shown to be other samples'."""
        if len(self._indices) < 2:
            return []
        sketches = np.concatenate(self._sketches, axis=1)
        reference, candidate = sketches - sketches.mean(axis=1, keepdims=True)
        distances = _distances(candidate, reference)
        hint = "Number the outputs in the order of the set's list.txt."
        if self._values >= _LEAST_VALUES and (owners := _true_owners(distances)):
            cases = [
                f"{self._path(at)} holds what belongs in {self._path(owner)}"
                for at, owner in owners.items()
            ]
            message = f"its outputs are out of order: {some(cases, 2)}"
            raise DataError("outputs-out-of-order", self._saved.name, message, hint)
        unrelated = np.count_nonzero(distances.diagonal() > np.median(distances, axis=1))
        are_many = unrelated >= max(_LEAST_UNRELATED, _LEAST_UNRELATED_SHARE * len(distances))
        lower, higher = sorted([candidate.var(), reference.var()])
        if are_many and higher < _MOST_VARIANCE_RATIO * lower:
            message = (
                "its outputs are often closer to other samples' than to their own, so they may "
                "be out of order or from another set"
            )
            return [warning("outputs-unrelated", self._saved.name, message, hint)]
        return []

    def _path(self, at: int) -> str:
        return self._saved.saved_files[self._indices[at]].name


def _sketch(values: Array) -> Array:
    """A random projection of the last axis, which keeps distances."""
    with np.errstate(all="ignore"):
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    # Roots let small scores count beside large ones.
    roots = np.copysign(np.sqrt(np.abs(values)), values)
    padded = np.pad(roots, [(0, 0), (0, 0), (0, -values.shape[2] % _SKETCH_LENGTH)])
    rows = padded.reshape(*values.shape[:2], -1, _SKETCH_LENGTH)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows.shape[2])
    sketch: Array = (signs @ rows).astype(np.float64)
    return sketch


def _distances(rows: Array, columns: Array) -> Array:
    lengths = np.square(rows).sum(axis=1)[:, None] + np.square(columns).sum(axis=1)
    distances: Array = np.maximum(lengths - 2 * rows @ columns.T, 1e-9 * lengths)
    return distances


def _true_owners(distances: Array) -> dict[int, int]:
    """The outputs that are another sample's, if nearly all can be told from each other."""
    places = np.arange(len(distances))
    nearest = distances.argmin(axis=1)
    least, next_least = np.partition(distances, 1, axis=1)[:, :2].T
    is_mutual = distances.argmin(axis=0)[nearest] == places
    is_recognised = is_mutual & (least < _CLEARLY_NEAREST * next_least)
    is_misplaced = is_recognised & (distances.diagonal() > _FAR_FROM_ITS_OWN * least)
    if is_recognised.mean() < _LEAST_RECOGNISED_SHARE or is_misplaced.sum() < 2:
        return {}
    return {int(at): int(nearest[at]) for at in places[is_misplaced]}
