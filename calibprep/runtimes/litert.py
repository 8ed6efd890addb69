"""The calls into LiteRT, which runs TFLite files."""

import os
from pathlib import Path

from calibprep.models.files import tflite_tensors
from calibprep.runtimes.runner import Feed, Outputs, calling
from calibprep.system.extras import require
from calibprep.system.workers import usable_cores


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
