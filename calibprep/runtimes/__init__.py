"""What gives a model's outputs for a batch: a model file, a function, or saved outputs."""

import os
from collections.abc import Callable
from typing import Any

from calibprep.models.model import Model, load_model
from calibprep.problems import StrPath, UsageError, checked_path
from calibprep.runtimes.model_file import ModelRunner
from calibprep.runtimes.runner import Candidate, Feed, FunctionRunner, Outputs, Runner
from calibprep.runtimes.saved import SavedOutputs
from calibprep.system.user_code import load_function, user_function

__all__ = ["Candidate", "Feed", "Outputs", "Runner", "named_model", "open_runner"]

_CHOICES = (
    "Give an ONNX or a TFLite file. For any other model, give FILE.py:FUNCTION that runs it, "
    "or a folder of its saved outputs."
)


def open_runner(
    given: StrPath | Callable[[Feed], Any],
    like: Model | None = None,
    set_size: int | None = None,
    compared: int | None = None,
) -> Candidate:
    """`like` is the model for which the feeds are made, if it is another one.

    `set_size` is the number of samples in their set. Samples straight from a source have none.
    `compared` says how many of the set's first samples are run, if not all.
    """
    if model := named_model(given):
        return ModelRunner(model, like)
    if callable(given):
        return FunctionRunner(user_function(given))
    path = checked_path("the INT8 model", given)
    if not os.path.isdir(path):
        return FunctionRunner(load_function(os.fspath(given), "the INT8 model"))
    if set_size is None:
        message = "is a folder of saved outputs, which needs the set that they were made from"
        raise UsageError(message, "Give that set in place of the images.", path)
    return SavedOutputs(path, set_size, compared or set_size)


def named_model(given: StrPath | Callable[[Feed], Any]) -> Model | None:
    """None for a function, and for a folder of saved outputs."""
    if isinstance(given, Model):
        return given
    if callable(given):
        return None
    path = checked_path("the INT8 model", given)
    names_a_function = ":" in path.name and not os.path.exists(path)
    if names_a_function or path.suffix == ".py" or os.path.isdir(path):
        return None
    try:
        return load_model(path)
    except UsageError as cause:
        if path.suffix.lower() in (".onnx", ".tflite"):
            raise
        found = "is no ONNX or TFLite model" if os.path.exists(path) else "no such file or folder"
        raise UsageError(found, _CHOICES, path) from cause
