"""Printing. Results go to stdout, and progress and warnings to stderr."""

import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from calibprep.problems import CalibprepError, CalibprepWarning, Problem, grouped
from calibprep.problems.wording import visible

_LONGEST_LISTED = 3  # a longer run of like problems is folded
_OF_USERS_CODE = ("transform-failed", "function-failed", "decode-failed")
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

warned: list[Problem] = []  # during this command, so that --json has them too


def say(*lines: str) -> None:
    for line in lines:
        print(visible(line))


def note(*lines: str) -> None:
    for line in lines:
        if sys.stderr:  # else `print` would take stdout
            with suppress(OSError):  # a warning that cannot be shown must not stop the work
                print(visible(line), file=sys.stderr)


def say_json(content: dict[str, Any]) -> None:
    print(json.dumps(content | ({"notices": warned} if warned else {}), indent=2, default=_plain))


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if isinstance(message, CalibprepWarning):
        warned.append(message.problem)
        note(*problem_lines([message.problem]))
    else:
        note(f"warning: {message}")


def show_failure(cause: CalibprepError, as_json: bool) -> None:
    if cause.problem.code in _OF_USERS_CODE and (theirs := cause.__cause__):
        frames = traceback.extract_tb(theirs.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
        text = traceback.format_list(own) + traceback.format_exception_only(theirs)
        note("Traceback (most recent call last):", *"".join(text).splitlines())
    note(f"error: {cause.problem}")
    if as_json:
        say_json({"ok": False, "problems": [cause.problem]})


def problem_lines(problems: Iterable[Problem], label: str = "") -> Iterator[str]:
    for alike in grouped(problems):
        first = alike[0]
        kind = f"{label or first.severity} [{first.code}]"
        if len(alike) > _LONGEST_LISTED:
            yield f"{kind} {len(alike):,} times (--json lists all), such as {first}"
            continue
        said = set()
        for problem in alike:  # a remedy is given once
            yield f"{kind} {replace(problem, hint='') if problem.hint in said else problem}"
            said.add(problem.hint)


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    if quiet or not sys.stderr or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread of its own, as the workers are forked
    with tqdm(unit=" samples", leave=False) as bar:
        yield _Progress(bar)


class _Progress:
    """Names the stage, and counts the passes over the samples within it."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._stage, self._passes = bar, "", 0

    def begin(self, stage: str) -> None:
        self._stage, self._passes = stage, 0
        self._bar.set_description(stage, refresh=False)
        self._bar.reset()

    def __call__(self, done: int, total: int) -> None:
        bar = self._bar
        if not self._passes or total != bar.total or done < bar.n:
            self._passes += 1
            if self._passes > 1:
                named = filter(None, [self._stage, f"pass {self._passes}"])
                bar.set_description(", ".join(named), refresh=False)
            bar.reset(total)
        bar.update(done - bar.n)


@contextmanager
def users_code() -> Iterator[None]:
    """Send all that it prints to stderr, also from C, and survive what it does to the streams."""
    ours = sys.stdout, sys.stderr
    with ExitStack() as undo:
        with suppress(OSError):  # either descriptor may be closed
            kept = os.dup(1)
            undo.callback(os.close, kept)
            os.dup2(2, 1)
            undo.callback(os.dup2, kept, 1)
        sys.stdout, sys.stderr = (_stand_in(sys.stderr), _stand_in(sys.stderr))
        try:
            yield
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr, ours[0])):
                with suppress(OSError, ValueError):
                    stream.flush()
            sys.stdout, sys.stderr = ours


def _stand_in(stream: Any) -> Any:
    """Scripts wrap `sys.stdout.buffer` anew, and such a wrapper closes it when it is dropped."""

    class Forwarding(io.RawIOBase):
        def writable(self) -> bool:
            return True

        def fileno(self) -> int:
            return 2

        def close(self) -> None:
            pass

        def write(self, data: Any) -> int:
            if stream:
                stream.write(bytes(data).decode(errors="replace"))
            return len(data)

    return io.TextIOWrapper(Forwarding(), "utf-8", "replace", newline="", write_through=True)


def _plain(value: object) -> object:
    if isinstance(value, Problem):
        return {key: part for key, part in asdict(value).items() if part is not None}
    return str(value)
