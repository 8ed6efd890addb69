"""Findings and errors, and the checks of arguments that raise them."""

import operator
import os
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from calibprep.problems.wording import nearest, visible, where

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Problem:
    """One finding. `str(problem)` says it in a line.

    Attributes:
        code: A name for its kind, which stays the same in later releases.
        severity: "error" or "warning".
        file: The file that it is about, if any.
        message, hint: What was found and expected, and what to do about it.
        index: The sample's place in a file that holds several.
    """

    code: str
    severity: Literal["error", "warning"]
    file: str
    message: str
    hint: str = ""
    index: int | None = None

    def __str__(self) -> str:
        place = where(self.file, self.index)
        return visible(f"{place}{': ' if place else ''}{self.message}. {self.hint}".rstrip())

    def about(self, file: StrPath) -> "Problem":
        """The same finding, about this file."""
        return replace(self, file=os.fspath(file))


def error(code: str, file: str, message: str, hint: str = "", index: int | None = None) -> Problem:
    return Problem(code, "error", file, message, hint, index)


def warning(
    code: str, file: str, message: str, hint: str = "", index: int | None = None
) -> Problem:
    return Problem(code, "warning", file, message, hint, index)


class CalibprepError(Exception):
    """Every error that calibprep raises on purpose. `problem` has its parts."""

    problem: Problem

    def __str__(self) -> str:
        return str(self.problem)


class DataError(CalibprepError):
    """The data is at fault."""

    def __init__(
        self, code: str, file: StrPath, message: str, hint: str = "", index: int | None = None
    ) -> None:
        super().__init__(code, file, message, hint, index)
        self.problem = error(code, os.fspath(file), message, hint, index)

    @classmethod
    def of(cls, problem: Problem, file: StrPath) -> "DataError":
        return cls(problem.code, file, problem.message, problem.hint, problem.index)


class UsageError(CalibprepError):
    """The call is at fault."""

    def __init__(self, message: str, hint: str = "", file: StrPath = "") -> None:
        super().__init__(message, hint, file)
        self.problem = error("usage", os.fspath(file), message, hint)


class WriteError(CalibprepError):
    """No image is at fault, so none is skipped for it."""

    def __init__(self, file: StrPath, reason: str) -> None:
        super().__init__(file, reason)
        hint = "Check the folder, its permissions and its free space."
        self.problem = error("write-failed", os.fspath(file), f"cannot be written: {reason}", hint)


class CalibprepWarning(UserWarning):
    """A finding from a call that has no result to put it in. `problem` has its parts."""

    problem: Problem


def warn(problem: Problem) -> None:
    raised = CalibprepWarning(str(problem))
    raised.problem = problem
    warnings.warn(raised, stacklevel=3)


@contextmanager
def reading(file: StrPath) -> Iterator[None]:
    """Turn the system's refusal to read `file` into our error."""
    try:
        yield
    except FileNotFoundError as cause:
        raise DataError("missing-file", file, "no such file", "Check the path.") from cause
    except OSError as cause:
        message = f"cannot be read: {cause.strerror or cause}"
        raise DataError("unreadable", file, message, "Check it and its permissions.") from cause


@contextmanager
def writing(file: StrPath) -> Iterator[None]:
    """Turn the system's refusal to write `file` into our error."""
    try:
        yield
    except OSError as cause:
        raise WriteError(file, str(cause.strerror or cause)) from cause


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        hint = nearest(str(value), choices)
        raise UsageError(f"{what} is {value!r}, expected one of {', '.join(choices)}", hint)
    return value


def whole_number(what: str, value: Any, low: int, high: int | None = None) -> int:
    if hasattr(value, "__index__") and not isinstance(value, bool):
        number = operator.index(value)
        if number >= low and (high is None or number <= high):
            return number
    span = f"of {low} or more" if high is None else f"from {low} to {high:,}"
    raise UsageError(f"{what} is {value!r}, expected a whole number {span}")


def boolean(what: str, value: Any) -> bool:
    """Text such as "no" would count as true."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise UsageError(f"{what} is {value!r}, expected True or False")
    return bool(value)


def checked_path(what: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise UsageError(f"{what} is {value!r}, expected a path")
    try:
        os.path.abspath(value)
    except FileNotFoundError as cause:
        message = "is relative to the working folder, which no longer exists"
        raise UsageError(message, "Change to another folder.", value) from cause
    return Path(value)


def tallied(problems: Iterable[Problem]) -> str:
    """Such as "3 blank, 1 damaged"."""
    counts = Counter(problem.code for problem in problems).most_common()
    return ", ".join(f"{count:,} {code}" for code, count in counts)


def grouped(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Findings of one kind together, in the order of each kind's first."""
    kinds: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        kinds.setdefault((problem.severity, problem.code), []).append(problem)
    return list(kinds.values())
