"""The user's own functions: a transform, a decoder, or a model behind a function."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from calibprep.problems import DataError, UsageError
from calibprep.problems.wording import nearest


class UserFunction:
    """A function that may change the working folder for itself, but never for us."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        owner = function if hasattr(function, "__qualname__") else type(function)
        self.name = name or f"{owner.__module__}:{owner.__qualname__}"
        self._function = function
        self._folder: str | None = None  # the one that it has changed to

    def __call__(self, *arguments: Any) -> Any:
        with self._in_own_folder():
            return self._function(*arguments)

    @contextmanager
    def _in_own_folder(self) -> Iterator[None]:
        ours = os.getcwd()
        if self._folder and os.path.isdir(self._folder):
            os.chdir(self._folder)
        try:
            yield
        finally:
            theirs = None
            with suppress(FileNotFoundError):  # it has removed the folder that it worked in
                theirs = os.getcwd()
            if theirs != ours:
                self._folder = theirs
                os.chdir(ours)


def user_function(function: Callable[..., Any]) -> UserFunction:
    return function if isinstance(function, UserFunction) else UserFunction(function)


def load_function(text: str, flag: str, code: str = "function-failed") -> UserFunction:
    """Import FILE.py:FUNCTION or MODULE:FUNCTION. Its folder is added to `sys.path`.

    `flag` is what the user gave it as, and `code` that of the problem if it does not import.
    """
    place, _, name = text.rpartition(":")
    if not place or not name.isidentifier():
        message = f"{flag} is {text!r}, expected FILE.py:FUNCTION or MODULE:FUNCTION"
        raise UsageError(message, "For example, my_code.py:my_function.")
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError("no such file", f"Check the path in {flag}.", place)
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    loaded = UserFunction(_run_file if is_file else import_module, f"{Path(place).name}:{name}")
    try:
        module = loaded(os.path.abspath(place) if is_file else place)
    except (Exception, SystemExit) as cause:
        message = f"cannot be imported: {type(cause).__name__}: {cause}"
        if getattr(cause, "name", None) == place:
            raise UsageError(message, f"Check the module's name in {flag}.", place) from cause
        hint = "Check that it runs in the Python environment in which calibprep is installed."
        raise DataError(code, place, message, hint) from cause
    if not callable(function := getattr(module, name, None)):
        raise UsageError(f"has no function {name!r}", nearest(name, dir(module)), place)
    loaded._function = function  # which runs in the folder that its import has changed to
    return loaded


def _run_file(path: str) -> ModuleType:
    name = f"calibprep_user_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
