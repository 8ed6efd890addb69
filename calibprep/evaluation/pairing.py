"""Gives a candidate's outputs the names, layout and units of the reference's.

Names and shapes say how an output is to be read. The values of the first samples decide what they
leave open, and overrule them only where another reading is clearly closer to the reference.
If the candidate was cut before its head, the float model's remaining nodes finish its outputs.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, permutations
from typing import Any, NamedTuple

import numpy as np

from calibprep.evaluation.saved_order import OrderCheck
from calibprep.models import heads
from calibprep.models.graph import Graph
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import counted, dimensions, some
from calibprep.runtimes.onnx_runtime import Session
from calibprep.runtimes.runner import RAW, Candidate, Outputs, bytes_of, described, form_of, running
from calibprep.stream.samples import Batch
from calibprep.system.arrays import Array, Shape
from calibprep.system.files import MIB

Results = tuple[Batch, Outputs, Outputs]  # with the reference's outputs, then the candidate's

_PROBED_SAMPLES = 8
_MOST_PROBED_BYTES = 32 * MIB
_MOST_PROBED_VALUES = 30_000  # of one output in one batch
_MOST_PERMUTED_AXES = 5
_CONVINCING_CORRELATION = 0.5
_CLEARLY_CLOSER = 0.7  # of the first reading's distance from a correlation of 1
_LEAST_SIGNIFICANCE = 2.65  # in standard deviations of a correlation that is due to chance
_MOST_ERROR_AT_A_CUT = 0.25  # of a tensor's variance, if only its values show that it is an end
_RAW_DTYPES = "float32 float16 uint8 int8 uint16 int16 int32 int64 float64".split()
_COUNTING_TYPES = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique")


class _Reading(NamedTuple):
    """One way to read one of the candidate's outputs as one of the reference's."""

    source: str
    raw_dtype: str | None = None
    order: Shape | None = None  # the reference's axes as they are stored; None if lengths vary
    correlation: float = 0.0
    quantization: tuple[float, int] | None = None

    def arranged(self, values: Any, reference: Any) -> Any:
        """In the reference's layout, or None if they do not fit it."""
        if not isinstance(reference, np.ndarray) or not isinstance(values, np.ndarray):
            return values if type(values) is type(reference) else None
        if (values.dtype == RAW) != bool(self.raw_dtype):
            return None
        if self.order is None:
            return values if _differ_in_length_at_most(values.shape, reference.shape) else None
        if self.raw_dtype:
            is_whole = values.size == reference.size * np.dtype(self.raw_dtype).itemsize
            values = values.view(self.raw_dtype) if is_whole else None
        if values is None or values.size != reference.size or len(self.order) != reference.ndim:
            return None
        stored = values.reshape(_reordered(reference.shape, self.order))
        return stored.transpose(np.argsort(self.order))


class Pairing:
    """`notes`, `problems` and `firsts` are whole once `aligned` has been gone through.

    firsts: the paired results of the first few samples.
    """

    def __init__(self, reference: Model, candidate: Candidate) -> None:
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.firsts: list[Results] = []
        self._reference, self._candidate = reference, candidate
        self._varying = _outputs_of_varying_length(reference)

    def aligned(self, results: Iterable[Results]) -> Iterator[Results]:
        rest = iter(results)
        probes = take_probes(rest)
        if not probes:
            return
        with self._running():
            pair = self._pairing_function(probes)
        order = OrderCheck(self._candidate) if self._candidate.saved_files else None
        for each in chain(probes, rest):
            batch, reference, _ = each
            paired = pair(each)
            if len(self.firsts) < len(probes):
                self.firsts.append((batch, reference, paired))
            if order:
                order.add(batch.places, reference, paired)
            yield batch, reference, paired
        if order:
            self.problems += order.problems()

    def _pairing_function(self, probes: list[Results]) -> Callable[[Results], Outputs]:
        readings = self._chosen_readings(probes)
        if ends := self._ends_of_a_cut(probes, readings):
            return self._finishing_function(*ends)
        self._check_whole(readings, probes[0])
        return self._reading_function({name: readings[name] for name in probes[0][1]}, probes)

    def _reading_function(
        self, chosen: dict[str, _Reading], probes: list[Results]
    ) -> Callable[[Results], Outputs]:
        readings = {name: _with_fitted_scale(each, name, probes) for name, each in chosen.items()}
        first = probes[0]
        self.notes = [*self._candidate.notes, *_notes(readings, *first[1:])]
        self.problems = self._fitted_scale_problems(readings)
        return lambda results: {
            name: self._read(name, reading, results, first) for name, reading in readings.items()
        }

    def _finishing_function(
        self, readings: dict[str, _Reading], probes: list[Results]
    ) -> Callable[[Results], Outputs]:
        """In these probes, the float model's inner tensors stand in place of its outputs."""
        read = self._reading_function(readings, probes)
        forms = {name: probes[0][1][name] for name in readings}
        remainder = heads.remainder(self._reference.graph, forms)
        session, ends = Session(remainder.model), some(list(map(repr, readings)), 3)
        self.notes.append(
            f"The INT8 model ends early, at {ends}. The float model's remaining "
            f"{counted(len(remainder.nodes), 'node')} finished its outputs."
        )

        def finished(results: Results) -> Outputs:
            batch, _, candidate = results
            found = read((batch, forms, candidate))
            feed = {name: np.asarray(found[name], forms[name].dtype, "C") for name in forms}
            with self._running():
                return session(batch.feed | feed)

        return finished

    def _running(self) -> AbstractContextManager[None]:
        hint = "It was cut where the INT8 model ends. Give an INT8 model with the same outputs."
        return running(self._reference, "model-failed", hint)

    def _ends_of_a_cut(
        self, probes: list[Results], paired: dict[str, _Reading]
    ) -> tuple[dict[str, _Reading], list[Results]] | None:
        """The inner tensors that the candidate gives, if they settle all of the outputs."""
        if self._reference.format != "onnx":
            return None
        graph, (_, reference, candidate) = self._reference.graph, probes[0]
        named = {name for name in candidate if name in graph.producers and name in graph.varying}
        has_inner_names = bool(named - reference.keys() and reference.keys() - named)
        if paired.keys() == reference.keys() and not has_inner_names:
            return None
        possible = (named | heads.head_of(graph)) - self._varying
        inner = _with_inner_tensors(graph, [n for n in graph.varying if n in possible], probes)
        ends = dict(filter(None, (_inner_reading(source, inner) for source in candidate)))
        is_a_cut = len(ends) == len(candidate) and bool(ends.keys() - reference.keys())
        if is_a_cut and heads.is_whole_cut(graph, set(ends), self._reference.main_input.name):
            return ends, inner
        return None

    def _chosen_readings(self, probes: list[Results]) -> dict[str, _Reading]:
        """Equal names pair first. The other outputs go by size, and the closest pairs first."""
        _, reference, candidate = probes[0]

        def best(name: str, source: str) -> _Reading | None:
            return _best_reading(name, source, probes, name in self._varying)

        chosen = {name: found for name in reference if (found := best(name, name))}
        pairs = [
            (_closeness(name, reading, abs(place - source_place)), name, reading)
            for place, name in enumerate(reference)
            for source_place, source in enumerate(candidate)
            if name not in chosen and source not in chosen and (reading := best(name, source))
        ]
        for _, name, reading in sorted(pairs, key=lambda pair: pair[0], reverse=True):
            is_taken = any(each.source == reading.source for each in chosen.values())
            if name not in chosen and not is_taken:
                chosen[name] = reading
        return chosen

    def _check_whole(self, chosen: dict[str, _Reading], first: Results) -> None:
        batch, reference, candidate = first
        if missing := [repr(name) for name in reference if name not in chosen]:
            message = (
                f"has no output that pairs with {some(missing)}. It gives {described(candidate)}, "
                f"and the float model gives {described(reference)}"
            )
            hint = (
                "Both must be made for the same input size. A model that was cut must give all "
                "the tensors at the cut, best under the float model's names."
            )
            if self._candidate.saved_files:
                hint += " Check that the files are whole, and numbered in the set's order."
            raise DataError("unpaired-outputs", self._place(batch), message, hint)

    def _read(self, name: str, reading: _Reading, results: Results, first: Results) -> Any:
        batch, references, candidates = results
        _, first_references, first_candidates = first
        reference, given = references[name], candidates.get(reading.source)
        values = reading.arranged(given, reference)
        must_keep_form = (
            reading.order is not None and reference.shape == first_references[name].shape
        )
        has_changed = must_keep_form and form_of(given) != form_of(first_candidates[reading.source])
        if values is None or has_changed:
            if given is not None:  # the other outputs would only hide it
                candidates = {reading.source: given}
                first_candidates = {reading.source: first_candidates[reading.source]}
            message = (
                f"gives {described(candidates)} for {batch.origins[0]}, "
                f"but {described(first_candidates)} for the first sample"
            )
            hint = "Outputs must have one form for all samples."
            if self._candidate.saved_files:
                hint += " A file may be cut short or written twice."
            raise DataError("unpaired-outputs", self._place(batch), message, hint)
        return _in_units_of(reference, values, reading.quantization)

    def _place(self, batch: Batch) -> str:
        if files := self._candidate.saved_files:
            return os.fspath(files[batch.origins[0].place])
        return self._candidate.name

    def _fitted_scale_problems(self, readings: dict[str, _Reading]) -> list[Problem]:
        fitted = [
            f"{name!r} (scale {reading.quantization[0]:.4g}, zero point {reading.quantization[1]})"
            for name, reading in readings.items()
            if reading.quantization
        ]
        if not fitted:
            return []
        message = f"gives integers without a scale, so a scale was estimated for {some(fitted)}"
        hint = "An estimate can hide or add some loss. Convert them with the model's own scales."
        return [warning("scale-fitted", self._candidate.name, message, hint)]


def _outputs_of_varying_length(model: Model) -> set[str]:
    """Such as the boxes that are left after NMS, of which two models find different numbers."""
    if model.format != "onnx":
        return set()
    graph = model.graph
    counts = [name for n in graph.nodes if n.op_type in _COUNTING_TYPES for name in n.output]
    return graph.downstream(counts, lambda node: True)


def take_probes(results: Iterator[Results]) -> list[Results]:
    probes, samples, size = [], 0, 0
    for batch, reference, candidate in results:
        probes.append((batch, reference, candidate))
        samples += len(batch.origins)
        size += bytes_of(batch.feed) + bytes_of(reference)
        if samples >= _PROBED_SAMPLES or size >= _MOST_PROBED_BYTES:
            break
    return probes


def _with_inner_tensors(graph: Graph, names: list[str], probes: list[Results]) -> list[Results]:
    """In place of the float model's outputs, those of these tensors that have a fitting size."""
    session = Session(graph.model, exposed=names or graph.outputs)
    given = [values for values in probes[0][2].values() if isinstance(values, np.ndarray)]
    sizes = {each.size for each in given}
    sizes |= {each.size // width for each in given if each.dtype == RAW for width in (2, 4)}
    tensors = session(probes[0][0].feed)
    kept = [name for name, values in tensors.items() if getattr(values, "size", None) in sizes]
    results = ((batch, session(batch.feed), candidate) for batch, _, candidate in probes)
    return [(batch, {n: found[n] for n in kept}, candidate) for batch, found, candidate in results]


def _inner_reading(source: str, probes: list[Results]) -> tuple[str, _Reading] | None:
    """The float model's tensor of that name, or else the one that has nearly the same values."""
    tensors = probes[0][1]
    if source in tensors and (reading := _best_reading(source, source, probes, False)):
        return source, reading
    best, least_error = None, _MOST_ERROR_AT_A_CUT
    for name in tensors:
        reading = _best_reading(name, source, probes, False)
        if reading and reading.correlation:
            wanted, found = _probed_values(reading, name, probes)
            found = _in_units_of(
                wanted, found, _with_fitted_scale(reading, name, probes).quantization
            )
            if (error := np.mean((wanted - found) ** 2) / wanted.var()) < least_error:
                best, least_error = (name, reading), error
    return best


def _best_reading(name: str, source: str, probes: list[Results], varies: bool) -> _Reading | None:
    batch, references, candidates = probes[0]
    if source not in candidates:
        return None
    reference, values = references[name], candidates[source]
    are_arrays = isinstance(reference, np.ndarray) and isinstance(values, np.ndarray)
    as_it_is = _Reading(source)
    if (varies or not are_arrays) and as_it_is.arranged(values, reference) is not None:
        return as_it_is
    if not are_arrays:
        return None
    usual_dtypes = [reference.dtype.name, "float32"]
    raw_dtypes = dict.fromkeys(usual_dtypes + _RAW_DTYPES) if values.dtype == RAW else [None]
    orders = _orders(reference.shape, values.shape, len(batch.origins))
    readings = [_Reading(source, dtype, order) for dtype in raw_dtypes for order in orders]
    readings = [
        reading._replace(correlation=_correlation(*_probed_values(reading, name, probes)))
        for reading in readings
        if reading.arranged(values, reference) is not None
    ]
    # The bytes of a quarter of an output, or of a cut file, fit a narrower type by chance.
    readings = [
        reading
        for reading in readings
        if reading.raw_dtype in (None, *usual_dtypes)
        or reading.correlation >= _CONVINCING_CORRELATION
    ]
    if not readings:
        return None
    first, closest = readings[0], max(readings, key=lambda reading: reading.correlation)
    is_clearly_closer = 1 - closest.correlation < _CLEARLY_CLOSER * (1 - first.correlation)
    return closest if is_clearly_closer else first


def _orders(shape: Shape, stored_shape: Shape, batch_size: int) -> list[Shape]:
    """Every order in which these axes can be stored. Those that give the stored shape are first."""
    is_batched = batch_size > 1 and shape[:1] == (batch_size,)
    moving = [axis for axis in range(is_batched, len(shape)) if shape[axis] > 1]
    orders = []
    for moved in permutations(moving[:_MOST_PERMUTED_AXES]):
        places = dict(zip(moving, moved, strict=False))
        orders.append(tuple(places.get(axis, axis) for axis in range(len(shape))))
    sides = _long_sides(stored_shape)
    return sorted(orders, key=lambda order: _long_sides(_reordered(shape, order)) != sides)


def _reordered(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


def _long_sides(shape: Shape) -> Shape:
    return tuple(side for side in shape if side != 1)


def _differ_in_length_at_most(one: Shape, other: Shape) -> bool:
    if len(one) != len(other):
        return False
    return sum(ours != theirs for ours, theirs in zip(one, other, strict=True)) <= 1


def _probed_values(reading: _Reading, name: str, probes: list[Results]) -> tuple[Array, Array]:
    """The reference's and the candidate's values at the same places."""
    random = np.random.default_rng(0)
    pairs = [np.empty((2, 0))]
    for _, references, candidates in probes:
        reference = references[name]
        values = reading.arranged(candidates.get(reading.source), reference)
        if values is None or values.shape != reference.shape or values.dtype.kind not in "biuf":
            continue
        is_large = reference.size > _MOST_PROBED_VALUES
        places = random.integers(reference.size, size=_MOST_PROBED_VALUES) if is_large else ...
        with np.errstate(all="ignore"):
            pairs.append(np.array([reference.ravel()[places], values.ravel()[places]], np.float64))
    reference_values, candidate_values = np.nan_to_num(np.hstack(pairs), posinf=0, neginf=0)
    return reference_values, candidate_values


def _correlation(reference: Array, candidate: Array) -> float:
    """0 where chance could give as much."""
    if reference.size < 2:
        return 0.0
    with np.errstate(all="ignore"):
        found = float(np.corrcoef(reference, candidate)[0, 1])
    return found if found * math.sqrt(reference.size) >= _LEAST_SIGNIFICANCE else 0.0


def _closeness(name: str, reading: _Reading, places_apart: int) -> tuple[float, bool, int]:
    """By the values, then by the letters that tools keep of a name, then by the outputs' order."""
    is_convincing = reading.correlation >= _CONVINCING_CORRELATION
    is_named_alike = _letters(name) == _letters(reading.source)
    return reading.correlation if is_convincing else 0.0, is_named_alike, -places_apart


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _with_fitted_scale(reading: _Reading, name: str, probes: list[Results]) -> _Reading:
    _, references, candidates = probes[0]
    values = reading.arranged(candidates[reading.source], references[name])
    if not isinstance(values, np.ndarray):
        return reading
    if values.dtype.kind not in "iu" or references[name].dtype.kind != "f":
        return reading
    reference, steps = _probed_values(reading, name, probes)
    if not steps.size or not steps.std() or not reference.std():
        return reading
    scale = float(reference.std() / steps.std())
    return reading._replace(quantization=(scale, round(steps.mean() - reference.mean() / scale)))


def _in_units_of(reference: Any, values: Any, quantization: tuple[float, int] | None) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    if quantization:
        scale, zero_point = quantization
        return (values.astype(np.float32) - zero_point) * scale
    if values.dtype == reference.dtype:
        return values
    with np.errstate(all="ignore"):
        # Boards save class numbers as floats too.
        if reference.dtype.kind != "f" and np.isfinite(values).all():
            return values.round().astype(reference.dtype)
        return values.astype(np.float32)


def _notes(readings: dict[str, _Reading], reference: Outputs, candidate: Outputs) -> list[str]:
    """One sentence for each kind of thing that was done."""
    renamed, decoded, moved, reshaped = [], [], [], []
    for name, reading in readings.items():
        if reading.source not in (name, ""):
            renamed.append(f"{reading.source!r} with {name!r}")
        if reading.raw_dtype:
            decoded.append(reading.raw_dtype)
        if reading.order is None:
            continue
        shape, given = reference[name].shape, candidate[reading.source].shape
        if list(reading.order) != sorted(reading.order):
            stored = _reordered(shape, reading.order)
            moved.append(f"{name!r} from {dimensions(stored)} to {dimensions(shape)}")
        elif reading.raw_dtype or _long_sides(given) != _long_sides(shape):
            reshaped.append(f"{name!r} as {dimensions(shape)}")
    sources = {reading.source for reading in readings.values()}
    sentences = {
        "Outputs with other names were paired by size and values: {}.": renamed,
        "Raw files were read as {}.": list(dict.fromkeys(decoded)),
        "Outputs in another layout were transposed: {}.": moved,
        "Flat outputs were read in the float model's layout: {}.": reshaped,
        "Outputs that the float model lacks were not used: {}.": [
            repr(source) for source in candidate if source not in sources
        ],
    }
    return [sentence.format(some(parts, 3)) for sentence, parts in sentences.items() if parts]
