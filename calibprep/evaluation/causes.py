"""Why an INT8 model has lost accuracy. A cause is named only if the first samples prove it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice

import numpy as np

from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.interpretation import finite, samples_of
from calibprep.evaluation.pairing import Pairing, Results
from calibprep.evaluation.probe import are_shares, sigmoid, softmax
from calibprep.evaluation.signal import column_axes
from calibprep.models.graph import Graph, Node
from calibprep.models.heads import COARSEST_FOR_SCORES, LEAST_COORDINATE
from calibprep.models.model import Model
from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import counted, percent, some
from calibprep.recipes.values import Values
from calibprep.runtimes import Candidate, Feed, Outputs, Runner, onnx_runtime
from calibprep.runtimes.model_file import ModelRunner
from calibprep.system.arrays import Array

Change = Callable[[Array], Array]

# An error is a sum of squares. The spread is the error of the samples' own mean.
_MOST_ERROR_LEFT = 0.5  # as a share of the error, once the cause is allowed for
_LEAST_PART = 0.25  # of the error, that a cause must account for
_MOST_ERROR_OF_UNITS = 0.3  # as a share of the spread, once the units are converted
_NEGLIGIBLE = 1e-3  # an error, as a share of the spread
_LEAST_CLIPPED, _LEAST_RANGE_USED = 0.02, 0.25  # shares of an input's values, and of its range
_CLIPPING_MARGIN = 0.02  # of an input's range, by which rounding may have moved it
_CUT_OFF = "that is cut off below 0 and above 1"
_CALIBRATE_AGAIN = "Find the right recipe, and calibrate on samples that are made with it."


@dataclass(frozen=True)
class Case:
    """Two models, and their paired results for a few samples.

    selections: the outputs that cannot be compared value by value.
    axes: the axis of each output's columns, where a task has settled it.
    values: how the pixels of the input `image` were normalised.
    """

    model: Model
    reference: Runner
    candidate: Candidate
    results: list[Results]
    selections: Collection[str] = ()
    axes: Mapping[str, int] = field(default_factory=dict)
    image: str | None = None
    values: Values | None = None

    @cached_property
    def names(self) -> list[str]:
        """The outputs that have floats of one shape, in both models and for all samples."""
        first, both = self.results[0][1], [each for _, *pair in self.results for each in pair]
        return [
            name
            for name, values in first.items()
            if name not in self.selections and isinstance(values, np.ndarray)
            if values.dtype.kind == "f" and values.size
            if all(each[name].shape == values.shape for each in both)
        ]

    @cached_property
    def wanted(self) -> Array:
        return self._rows(reference for _, reference, _ in self.results)

    @cached_property
    def found(self) -> Array:
        return self._rows(candidate for _, _, candidate in self.results)

    def tables(self) -> Iterator[tuple[str, Array, Array]]:
        """Each output's name, and both models' values with a column for each quantity."""
        for name in self.names:
            pairs = np.nan_to_num([[each[name] for each in pair] for _, *pair in self.results])
            if pairs.ndim > 3:
                axis = self.axes.get(name) or column_axes(pairs.shape[2:])[0]
                pairs = np.moveaxis(pairs.astype(np.float32), 2 + axis, -1)
                wanted, found = pairs.swapaxes(0, 1).reshape(2, -1, pairs.shape[-1])
                yield name, wanted, found

    def float_model_fed(self, name: str, change: Change) -> Array:
        """The float model's outputs when one of its inputs is changed."""

        def changed(feed: Feed) -> Feed:
            return feed | {name: np.asarray(change(feed[name]), feed[name].dtype, "C")}

        return self._rows(self.reference.run(changed(b.feed), b.places) for b, *_ in self.results)

    def outputs_of(self, runner: Candidate) -> Array:
        results = ((b, wanted, runner.run(b.feed, b.places)) for b, wanted, _ in self.results)
        return self._rows(found for *_, found in Pairing(self.model, runner).aligned(results))

    def is_large_part(self, error: float) -> bool:
        """Whether so much error matters, and is much of what the INT8 model has."""
        whole = _error(self.wanted, self.found)
        return error > max(_LEAST_PART * whole, _NEGLIGIBLE * _spread(self.wanted))

    def problem(self, code: str, message: str, hint: str) -> Problem:
        return warning(code, self.candidate.name, message, hint)

    def _rows(self, batches: Iterable[Outputs]) -> Array:
        """One row for each sample, with all its values."""
        count = len(self.results[0][0].origins)
        samples = [finite(each) for outputs in batches for each in samples_of(outputs, count)]
        rows = [np.concatenate([each[name].ravel() for name in self.names]) for each in samples]
        return np.array(rows, np.float32)


def proved_causes(case: Case) -> list[Problem]:
    if not case.names:
        return []
    in_the_model = (input_range, mixed_output, saturation, quantized_again)
    with np.errstate(all="ignore"):
        problems = [problem for cause in in_the_model for problem in _tried(cause, case)]
        # Each of these explains all of the error, so none can stand beside another cause.
        for cause in (stuck_outputs, other_units, other_input):
            problems = problems or _tried(cause, case)
    return problems


def _tried(cause: Callable[[Case], Iterator[Problem]], case: Case) -> list[Problem]:
    try:
        return list(cause(case))
    except DataError:  # a model may fail on a changed input, which proves nothing
        return []


def input_range(case: Case) -> Iterator[Problem]:
    """The float model loses much of the same when it gets only what the INT8 input can hold."""
    for name, steps in case.candidate.input_steps().items():
        given = np.concatenate([batch.feed[name].ravel() for batch, *_ in case.results])
        low, high, step = steps[0], steps[-1], steps[1] - steps[0]
        margin = _CLIPPING_MARGIN * (high - low)
        clipped = np.mean((given < low - margin) | (given > high + margin))
        is_clipped = clipped > _LEAST_CLIPPED
        is_coarse = np.ptp(given) < _LEAST_RANGE_USED * (high - low)
        if given.dtype.kind != "f" or not (is_clipped or is_coarse):
            continue
        outputs = case.float_model_fed(name, partial(_rounded, steps=steps))
        if not case.is_large_part(_error(case.wanted, outputs)):
            continue
        holds = f"its input {name!r} holds values from {low:.3g} to {high:.3g}"
        if is_clipped:
            message = f"{holds}, which cuts off {percent(clipped)} of those that it was given"
            yield case.problem("input-clipped", message, _CALIBRATE_AGAIN)
        else:
            span = f"from {given.min():.3g} to {given.max():.3g}"
            message = f"{holds} in steps of {step:.3g}, but it was given only values {span}"
            yield case.problem("input-coarse", message, _CALIBRATE_AGAIN)


def mixed_output(case: Case) -> Iterator[Problem]:
    """Scores that are fine in float lie on the same coarse steps as some coordinates."""
    for name, wanted, found in case.tables():
        lows, highs = wanted.min(axis=0), wanted.max(axis=0)
        large = np.flatnonzero((highs > LEAST_COORDINATE) & (wanted != found).any(axis=0))
        confident = np.flatnonzero((lows >= 0) & (highs > Boxes.confident) & (highs <= 1))
        scores = [
            column
            for column in (confident if len(large) else ())
            if _step(found[:, column]) > COARSEST_FOR_SCORES > _step(wanted[:, column])
        ]
        steps = (_step(found[:, [column, *scores]]) for column in (large if scores else ()))
        if step := min((s for s in steps if COARSEST_FOR_SCORES < s < math.inf), default=None):
            message = (
                f"gives the scores in {name!r} in the same steps of {step:.3g} as the coordinates "
                "beside them, which rounds the scores away"
            )
            hint = (
                "Use `calibprep quantize`, which keeps them in float. Or cut the head off: "
                "`calibprep build --for TOOL --model FLOAT` prints where."
            )
            yield case.problem("mixed-output", message, hint)


def saturation(case: Case) -> Iterator[Problem]:
    """Much of the error goes when the same file runs with sums that cannot saturate."""
    model = _run_by_integer_kernels(case)
    if model is None or not onnx_runtime.saturates():
        return
    exact = case.outputs_of(ModelRunner(model, case.model, no_saturation=True))
    if case.is_large_part(_error(case.wanted, case.found) - _error(case.wanted, exact)):
        message = "has 8-bit weights whose sums saturate on this processor, which has no VNNI"
        hint = (
            "Use `calibprep quantize`, whose weights cannot saturate, or 7-bit weights "
            "(`reduce_range=True` in ONNX Runtime). For Arm or an NPU, give --no-saturation."
        )
        yield case.problem("weights-saturate", message, hint)


def quantized_again(case: Case) -> Iterator[Problem]:
    """Much of the error goes when the layers that the file leaves in float really run in float."""
    model = _run_by_integer_kernels(case)
    if model is None or not (layers := unguarded_float_layers(model.graph)):
        return
    as_run = case.outputs_of(ModelRunner(model, case.model, no_saturation=True))
    as_written = case.outputs_of(ModelRunner(model, case.model, simulated=True))
    if case.is_large_part(_error(case.wanted, as_run) - _error(case.wanted, as_written)):
        message = (
            f"leaves {counted(len(layers), 'layer')} in float between Q/DQ nodes, where ONNX "
            f"Runtime quantizes them again: {some(layers)}"
        )
        hint = "Exclude the nodes around them too, or use `calibprep quantize --exclude NAME`."
        yield case.problem("quantized-again", message, hint)


def other_units(case: Case) -> Iterator[Problem]:
    """One last step, which is missing or is one too many, brings the outputs together."""
    for name, wanted, found in case.tables():
        for what, hint in islice(_mending_steps(wanted, found), 1):
            yield case.problem("other-units", f"its output {name!r} holds {what}", hint)


def _mending_steps(wanted: Array, found: Array) -> Iterator[tuple[str, str]]:
    if (found == found.round()).all() and np.ptp(found) > 1:
        scale = wanted.std() / found.std()
        converted = (found - found.mean()) * scale + wanted.mean()
        if _converts(found, converted, wanted):
            yield "raw integer steps", "Dequantize them with the output's scale and zero point."
    are_scores = (wanted.min(axis=0) >= 0) & (wanted.max(axis=0) <= 1)
    scores, logits = wanted[:, are_scores], found[:, are_scores]
    for word, function in (("softmax", softmax), ("sigmoid", sigmoid)):
        if scores.size and not are_shares(logits) and _converts(logits, function(logits), scores):
            yield "logits in place of scores", f"Apply a {word} to them, as the float model does."
        if _converts(wanted, function(wanted), found):
            yield f"the {word} of the float model's values", f"Take that {word} out."


def other_input(case: Case) -> Iterator[Problem]:
    """The float model gives the same outputs when it is fed the image in a wrong way."""
    if case.image is None or (image := case.results[0][0].feed[case.image]).ndim != 4:
        return
    guesses = [
        (mistake, case.float_model_fed(case.image, change))
        for mistake, change in _wrong_inputs(image, case.values)
    ]
    if not guesses:
        return
    mistake, outputs = min(guesses, key=lambda each: _error(case.found, each[1]))
    if not _reproduces(case.found, outputs, case.wanted):
        return
    # One hard sample can tip the same way under any small change, so the others must agree.
    before, after = (list(map(_error, case.found, rows)) for rows in (case.wanted, outputs))
    are_others = np.arange(len(before)) != np.argmax(before)
    if np.sum(after, where=are_others) >= _MOST_ERROR_LEFT * np.sum(before, where=are_others):
        return
    message = f"gives what the float model gives for an input {mistake}"
    if mistake == _CUT_OFF:
        yield case.problem("input-clipped", message, _CALIBRATE_AGAIN)
    else:
        hint = "Fix the preprocessing in your program, or in the converter's settings."
        yield case.problem("other-preprocessing", message, hint)


def _wrong_inputs(image: Array, values: Values | None) -> Iterator[tuple[str, Change]]:
    axis = 1 if image.shape[1] in (1, 3) else 3  # of the channels
    other_axis = 4 - axis
    other_shape = np.moveaxis(image, axis, other_axis).shape

    def by_channel(first: Change, then: Change) -> Change:
        return lambda x: np.moveaxis(then(first(np.moveaxis(x, axis, 3))), 3, axis)

    if image.shape[axis] == 3:
        yield "with swapped channels, RGB for BGR or the reverse", lambda x: np.flip(x, axis)
        layout = "in another layout, NHWC for NCHW or the reverse"
        yield layout, lambda x: np.moveaxis(x, axis, other_axis).reshape(x.shape)
        yield layout, lambda x: np.moveaxis(x.reshape(other_shape), other_axis, axis)
    if image.dtype.kind != "f":
        return
    if image.min() < 0:
        yield _CUT_OFF, lambda x: x.clip(0, 1)
    if values is None or values.limits == (0, 255):
        yield "that is divided by 255 once too often", lambda x: x / 255
        return
    # A board that was calibrated on the right values rounds the wrong ones to those steps.
    steps = np.linspace(*values.limits, 256)
    for held in (lambda x: x, partial(_rounded, steps=steps)):
        yield "that is normalised twice", by_channel(values.of, held)
        yield "of plain pixels that are not normalised", by_channel(values.levels, held)
    if values.normalises:
        yield "from 0 to 1, without the mean and std", by_channel(values.levels, lambda x: x / 255)


def stuck_outputs(case: Case) -> Iterator[Problem]:
    """A model file has no buffer that could be stale."""
    is_stuck = (case.found == case.found[0]).all()
    if is_stuck and case.candidate.model is None and _error(case.wanted, case.wanted[0]):
        message = f"gives the same outputs for each of the first {len(case.found)} samples"
        hint = (
            "Check that each input reaches the model, and is not normalised twice. Wait for each "
            "inference to end, and copy its outputs before the next."
        )
        yield case.problem("outputs-stuck", message, hint)


def unguarded_float_layers(graph: Graph) -> list[str]:
    """The layers with float weights that read a DQ node and feed a Q node."""

    def types(nodes: Iterable[Node | None]) -> set[str]:
        return {node.op_type for node in nodes if node}

    def feeds_a_q_node(layer: Node) -> bool:
        results = graph.downstream(layer.output, lambda node: node.op_type in ("Relu", "Clip"))
        return "QuantizeLinear" in types(node for name in results for node in graph.readers(name))

    return [
        layer.name
        for layer in graph.layers
        if layer.input[1] in graph.weights
        and types([graph.producers.get(layer.input[0])]) == {"DequantizeLinear"}
        and feeds_a_q_node(layer)
    ]


def _run_by_integer_kernels(case: Case) -> Model | None:
    """The INT8 model, if it is a file that ONNX Runtime runs in its own way."""
    model = case.candidate.model
    if model and model.format == "onnx" and not onnx_runtime.is_for_another_tool(model.graph):
        return model
    return None


def _rounded(values: Array, steps: Array) -> Array:
    places = np.rint((values - steps[0]) / (steps[1] - steps[0])).clip(0, len(steps) - 1)
    rounded: Array = steps[places.astype(int)]
    return rounded


def _step(values: Array) -> float:
    """The least gap between two of them."""
    return float(np.diff(np.unique(values)).min(initial=math.inf))


def _error(one: Array, other: Array) -> float:
    return float(np.square(one - other, dtype=np.float64).sum())


def _spread(rows: Array) -> float:
    return _error(rows, rows.mean(axis=0, dtype=np.float64))


def _converts(before: Array, after: Array, target: Array) -> bool:
    """A change of units must fit closely, as many curves look somewhat alike."""
    is_close = _error(target, after) < _MOST_ERROR_OF_UNITS * _spread(target)
    return is_close and _reproduces(target, after, before)


def _reproduces(target: Array, guess: Array, before: Array) -> bool:
    """Whether a guess is far nearer than what we had before, and than any constant could be."""
    return _error(target, guess) < min(_MOST_ERROR_LEFT * _error(target, before), _spread(target))
