"""An ONNX or TFLite file as a runner. It takes the float model's feeds, and gives floats."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from calibprep.models.graph import MOVING_TYPES, Graph, Node
from calibprep.models.model import Model, tflite_tensors
from calibprep.models.tensors import TensorSpec
from calibprep.problems import DataError
from calibprep.problems.wording import some
from calibprep.runtimes import onnx_runtime
from calibprep.runtimes.runner import (
    Candidate,
    Feed,
    Outputs,
    calling,
    described,
    one_by_one,
    running,
)
from calibprep.system.arrays import Array, Shape
from calibprep.system.libraries import require
from calibprep.system.workers import usable_cores

Axes = Shape | None  # how an array is transposed, if at all

_LAYOUTS: dict[Axes, str] = {(0, 2, 3, 1): "channels last", (0, 3, 1, 2): "channels first"}


class ModelRunner(Candidate):
    """Any thread may call it. It runs up to `at_once` batches side by side, and the others wait.

    If an ONNX file is `simulated`, its Q/DQ nodes only round, and all else runs in float.
    """

    model: Model

    def __init__(
        self,
        model: Model,
        like: Model | None = None,
        at_once: int = 1,
        no_saturation: bool = False,
        simulated: bool = False,
    ) -> None:
        self.model, self.name = model, str(model)
        self.notes: list[str] = []
        self._like = like
        self._inputs, self._outputs = model.inputs, model.outputs
        if like and model.format == "onnx":
            self._inputs, self._outputs = _with_own_scales(model, like)
        self._sources: dict[str, tuple[str, Axes]] | None = None
        self._bookkeeping = threading.Lock()
        self._infer: Callable[[Feed], Outputs]
        with self._running():
            if simulated:
                self._infer = onnx_runtime.Session(model.graph.model, onnx_runtime.SIMULATED)
            elif model.format == "onnx":
                # Each caller is one of the threads, and they share the rest.
                threads = max(1, usable_cores() - at_once + 1)
                self._infer = onnx_runtime.session_for(model.graph, threads, no_saturation)
            else:  # an interpreter holds the tensors of one batch
                self._infer, at_once = Interpreter(model.path), 1
        self._turn = threading.Semaphore(at_once)
        if any(each.quantization for each in [*self._inputs, *self._outputs]):
            self.notes.append(
                "Integer inputs and outputs were converted by the model's own scales."
            )

    def run(self, feed: Feed, indices: Sequence[int]) -> Outputs:
        if self._like and self.model.batch_size == 1:
            return one_by_one(lambda sample, _: self._run(sample), feed, indices, self.name)
        return self._run(feed)

    def input_steps(self) -> dict[str, Array]:
        steps = {}
        for each in self._inputs:
            rounded = each if each.quantization else _rounded_inside(self.model, each)
            if self._sources and rounded.stored_dtype in ("int8", "uint8", "int16", "uint16"):
                limits = np.iinfo(rounded.stored_dtype)
                integers = np.arange(limits.min, limits.max + 1)
                steps[self._sources[each.name][0]] = _dequantized(integers, rounded)
        return steps

    def _run(self, feed: Feed) -> Outputs:
        with self._bookkeeping:
            feed = self._adapted(feed) if self._like else feed
        stored = {each.name: _as_stored(feed[each.name], each) for each in self._inputs}
        with self._turn, self._running():
            outputs = self._infer(stored)
        return {each.name: _dequantized(outputs[each.name], each) for each in self._outputs}

    def _running(self) -> AbstractContextManager[None]:
        hint = "Check that it runs in that runtime."
        if self._like:
            hint += " If it needs another, give FILE.py:FUNCTION that runs it, or saved outputs."
        return running(self.model, "model-failed", hint)

    def _adapted(self, feed: Feed) -> Feed:
        if self._sources is None:
            self._sources = self._matched_inputs(feed)
        return {
            name: feed[source].transpose(axes) if axes else feed[source]
            for name, (source, axes) in self._sources.items()
        }

    def _matched_inputs(self, feed: Feed) -> dict[str, tuple[str, Axes]]:
        """For each input, the feed's array and how its axes move. By name, or else by form."""
        if len(feed) != len(self._inputs):
            raise self._other_inputs(feed)
        names = {each.name for each in self._inputs}
        left = [name for name in feed if name not in names]
        sources = {}
        for each in self._inputs:
            # Converters keep a name inside their own, as in "serving_default_left:0".
            alike_first = sorted(left, key=lambda name: -len(name) if name in each.name else 0)
            fits = [
                (name, axes)
                for name in ([each.name] if each.name in feed else alike_first)
                for axes in (None, *_LAYOUTS)
                if _takes(each, feed[name], axes)
            ]
            if not fits:
                raise self._other_inputs(feed)
            source, axes = sources[each.name] = fits[0]
            left = [name for name in left if name != source]
            if axes:
                self.notes.append(f"The input {source!r} was transposed to {_LAYOUTS[axes]}.")
        renamed = [
            f"{source!r} to {name!r}" for name, (source, _) in sources.items() if source != name
        ]
        if renamed and len(feed) > 1:
            self.notes.append(f"Inputs with other names were fed by their form: {some(renamed)}.")
        return sources

    def _other_inputs(self, feed: Feed) -> DataError:
        message = f"its {some(self._inputs, 10)}, but the float model gets {described(feed)}"
        hint = (
            "If the float model takes any size, give the INT8 model's size with --size. Otherwise "
            "export both with the same inputs. If the INT8 model takes other values, such as raw "
            "pixels, give FILE.py:FUNCTION that converts them and runs it."
        )
        return DataError("other-inputs", self.model, message, hint)


def _takes(input: TensorSpec, array: Array, axes: Axes) -> bool:
    if axes and array.ndim != len(axes):
        return False
    shape = array.transpose(axes).shape if axes else array.shape
    is_float = input.dtype.startswith("float")
    is_right_kind = is_float == (array.dtype.kind == "f") or input.stored_dtype == array.dtype.name
    sides = zip(input.shape, shape, strict=False)
    fits = len(input.shape) == len(shape) and all(side in (None, given) for side, given in sides)
    return is_right_kind and (fits or not input.has_rank)


def _rounded_inside(model: Model, input: TensorSpec) -> TensorSpec:
    """A float input, with the scale of the node that quantizes it before all else, if one does."""
    if model.format == "tflite":
        return _rounded_inside_tflite(model, input)
    graph = model.graph
    unchanged = graph.downstream([input.name], lambda n: n.op_type in {"Concat", *MOVING_TYPES})
    for node in graph.nodes:
        if node.op_type == "QuantizeLinear" and node.input[0] in unchanged:
            zero_points = [graph.constant(name) for name in node.input[2:] if name in graph.weights]
            dtype = zero_points[0].dtype.name if zero_points else "uint8"
            return _scaled_by(node, node.op_type, input._replace(dtype=dtype), graph)
    return input


def _rounded_inside_tflite(model: Model, input: TensorSpec) -> TensorSpec:
    module = require("ai_edge_litert.interpreter", "litert", "running a TFLite model")
    interpreter = module.Interpreter(os.fspath(model))
    tensors = {each["index"]: each for each in interpreter.get_tensor_details()}
    for node in interpreter._get_ops_details():  # it has no public list of its operators
        if node["op_name"] == "QUANTIZE" and tensors[node["inputs"][0]]["name"] == input.name:
            rounded = tensors[node["outputs"][0]]
            dtype = np.dtype(rounded["dtype"]).name
            return input._replace(quantization=rounded["quantization"], stored_dtype=dtype)
    return input


def _as_stored(array: Array, input: TensorSpec) -> Array:
    dtype = input.stored_dtype or input.dtype
    if input.quantization and array.dtype.kind == "f":
        scale, zero_point = input.quantization
        limits = np.iinfo(dtype)
        array = (np.rint(array.astype(np.float32) / scale) + zero_point).clip(
            limits.min, limits.max
        )
    return np.asarray(array, dtype, order="C")


def _dequantized(values: Array, output: TensorSpec) -> Array:
    if not output.quantization:
        return values
    scale, zero_point = output.quantization
    return (values.astype(np.float32) - zero_point) * scale


def _with_own_scales(model: Model, like: Model) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """An ONNX model for an NPU may start at a DequantizeLinear and end at a QuantizeLinear."""
    graph = model.graph
    integers = {each.name for each in like.outputs if not each.dtype.startswith("float")}
    inputs = [
        _scaled_by(next(iter(graph.readers(each.name)), None), "DequantizeLinear", each, graph)
        for each in model.inputs
    ]
    outputs = [
        _scaled_by(graph.producers.get(each.name), "QuantizeLinear", each, graph)
        if each.name not in integers
        else each
        for each in model.outputs
    ]
    return inputs, outputs


def _scaled_by(node: Node | None, op_type: str, tensor: TensorSpec, graph: Graph) -> TensorSpec:
    if not node or node.op_type != op_type or "int" not in tensor.dtype:
        return tensor
    terms = [graph.constant(name) for name in node.input[1:] if name in graph.weights]
    if len(terms) != len(node.input) - 1 or terms[0].size != 1:
        return tensor
    quantization = terms[0].item(), terms[1].item() if len(terms) > 1 else 0
    return tensor._replace(dtype="float32", quantization=quantization, stored_dtype=tensor.dtype)


# The calls into LiteRT, which runs TFLite files.


class Interpreter:
    """Takes and gives tensors in the types that the file states, by their names."""

    def __init__(self, path: Path) -> None:
        litert = require("ai_edge_litert.interpreter", "litert", "running a TFLite model")
        with calling("LiteRT"):
            self._interpreter = litert.Interpreter(os.fspath(path), num_threads=usable_cores())
            self._inputs, self._outputs = tflite_tensors(self._interpreter)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __call__(self, feed: Feed) -> Outputs:
        with calling("LiteRT"):
            return self._invoke(feed)

    def _invoke(self, feed: Feed) -> Outputs:
        interpreter = self._interpreter
        shapes = {name: array.shape for name, array in feed.items()}
        if shapes != self._shapes:
            for name, shape in shapes.items():
                interpreter.resize_tensor_input(self._inputs[name]["index"], shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, array in feed.items():
            interpreter.set_tensor(self._inputs[name]["index"], array)
        interpreter.invoke()
        return {name: interpreter.get_tensor(each["index"]) for name, each in self._outputs.items()}
