"""The options with which `compare`, `quantize`, `calibrate` and `match` judge a model."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from calibprep.evaluation.tasks import check_task
from calibprep.problems import UsageError, boolean, checked_path
from calibprep.sources.datasets.lists import read_class_names
from calibprep.system.user_code import UserFunction, load_function, user_function


@dataclass(kw_only=True)
class Judging:
    """`compare` describes each field. They are checked at once, as the work may take minutes."""

    task: str | None = None
    decode: Any = None
    classes: Any = None
    metric: Any = None
    max_loss: float | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        check_task(self.task, self.decode)
        self.strict = boolean("strict", self.strict)
        self._check_max_loss()
        self.classes = _class_names(self.classes)
        self.decode = _function("--decode", self.decode, "decode-failed")
        self.metric = _function("--metric", self.metric, "function-failed")

    def _check_max_loss(self) -> None:
        most = 100 if self.metric is None else math.inf  # the user's metric has its own units
        is_in_range = isinstance(self.max_loss, Real) and 0 <= float(self.max_loss) <= most
        if self.max_loss is not None and (not is_in_range or isinstance(self.max_loss, bool)):
            raise UsageError(f"--max-loss is {self.max_loss!r}, expected points from 0 to 100")


def _class_names(given: object) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable):
        if not os.path.isfile(path := checked_path("--classes", given)):
            raise UsageError(
                "no such file", "Give --classes a file with a name on each line.", path
            )
        return read_class_names(path)
    return [str(name) for name in given]


def _function(flag: str, given: Any, code: str) -> UserFunction | None:
    if isinstance(given, str):
        return load_function(given, flag, code)
    if given is not None and not callable(given):
        raise UsageError(f"{flag} is {given!r}, expected a function or 'FILE.py:FUNCTION'")
    return None if given is None else user_function(given)
