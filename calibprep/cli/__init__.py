"""The command line. It parses, calls and prints; each command imports its job when it runs."""

import gc
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any

import typer

from calibprep.cli import build, compare, match, quantize, terminal, validate
from calibprep.cli.build import presets, targets
from calibprep.cli.options import RARE, with_groups
from calibprep.problems import CalibprepError, CalibprepWarning, UsageError, one_of
from calibprep.problems.wording import nearest
from calibprep.system import linux
from calibprep.system.workers import allow_processes
from calibprep.version import __version__

COMMANDS: dict[str, Callable[..., int]] = {
    "build": build.build,
    "convert": build.convert,
    "validate": validate.validate,
    "report": validate.report,
    "match": match.match,
    "quantize": quantize.quantize,
    "calibrate": quantize.calibrate,
    "compare": compare.compare,
    "presets": presets,
    "targets": targets,
    "tasks": compare.tasks,
    "relist": build.relist,
}
_ParseError: Any = typer.BadParameter.__base__  # click's UsageError, which typer does not export
_SECONDS_TO_TIDY_UP = 2
_TAKING_NUMBERS = "--mean --std --fill --source-range --size --tiles --shares".split()


def main() -> None:
    _prepare_process()
    status = run(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # or Python would try again on its way out, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    with suppress(OSError):  # a user's code may print at the exit, or a C library flush then
        os.dup2(2, 1)
    # Collecting every module's objects at the exit takes a tenth of a second, and only a user's own
    # code needs it, as that may have left a file open. It is always named with a colon.
    if not any(":" in word for word in sys.argv[1:]):
        gc.freeze()
    sys.exit(status)


def run(words: list[str]) -> int:
    """The exit status."""
    terminal.warned.clear()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # odd metadata
            warnings.simplefilter("always", CalibprepWarning)
            warnings.showwarning = terminal.show_warning
            status = _dispatch(words)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except CalibprepError as cause:
        with suppress(OSError):
            terminal.show_failure(cause, as_json="--json" in words)
        return 2 if isinstance(cause, UsageError) else 1
    except KeyboardInterrupt:
        terminal.note("Stopped.")
        return 130
    except BrokenPipeError:  # as under `| head`
        return 141
    except MemoryError:
        terminal.note("error: out of memory. Lower --workers, --batch-size or --size.")
    except OSError as cause:
        terminal.note(f"error: {cause.filename or 'the system says'}: {cause.strerror or cause}.")
    return 1


def _top(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Build and check INT8 calibration sets, quantize a model, and see what it has lost.

    \b
     calibprep build photos/ -o calib --preset ultralytics --format npy
     calibprep quantize model.onnx calib -o int8.onnx
     calibprep compare model.onnx int8.onnx val/ --preset ultralytics

    The exit status is 0 if all is well, 1 if the data is at fault, and 2 if the call is.
    """


def _dispatch(words: list[str]) -> int:
    name = words[0] if words else ""
    if name == "--version":
        terminal.say(f"calibprep {__version__}")
        return 0
    is_command = bool(name) and not name.startswith("-")
    app = typer.Typer(
        rich_markup_mode="rich", context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_top)
    # Setting a command up takes time, so only the one that is asked for is.
    for each in [one_of("the command", name, COMMANDS)] if is_command else COMMANDS:
        app.command(each)(with_groups(COMMANDS[each]))
    _check_commas(words)
    group = typer.main.get_command(app)
    _tidy_own_flags(group)
    try:
        if not words:  # the shell asks for completions this way too
            group.main(["--help"], "calibprep", standalone_mode=False)
            return 2
        # Not through `main`, which would take over Ctrl-C and a closed pipe.
        with group.make_context("calibprep", list(words)) as context:
            return int(group.invoke(context))
    except typer.Exit as finished:
        return finished.exit_code
    except _ParseError as cause:
        raise _usage_error(cause, name if is_command else "") from cause


def _tidy_own_flags(group: Any) -> None:
    """typer would show <bool> beside its own, and --help before the common options."""
    for command in [group, *group.commands.values()]:
        context = command.context_class(command, **group.context_settings)
        for parameter in command.get_params(context):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
            if command is not group and "--help" in parameter.opts:
                parameter.rich_help_panel = RARE


def _usage_error(cause: Any, command: str) -> UsageError:
    see_help = f"See `{f'calibprep {command}'.strip()} --help`."
    if hasattr(cause, "possibilities"):
        unknown = cause.option_name
        hint = nearest(unknown, cause.possibilities or ()) or see_help
        return UsageError(f"{command or 'calibprep'} does not take {unknown!r}", hint)
    return UsageError(cause.format_message().replace("' / '", "/").rstrip("."), see_help)


def _check_commas(words: list[str]) -> None:
    """The later numbers of `--mean 0.485 0.456 0.406` would be taken for paths."""

    def is_number(word: str) -> bool:
        return re.fullmatch(r"\[?-?[\d.]*,?\]?", word) is not None

    for place, flag in enumerate(words):
        numbers = list(takewhile(is_number, words[place + 1 :])) if flag in _TAKING_NUMBERS else []
        if len(numbers) > 1 and not os.path.exists(numbers[1]):
            separator = "x" if flag in ("--size", "--tiles") else ","
            joined = separator.join(filter(None, (number.strip("[,]") for number in numbers)))
            raise UsageError(f"{flag} takes one word, with no spaces", f"Write {flag} {joined}")


def _prepare_process() -> None:
    """Settings that a library must leave to its host program."""
    # Their threads would only compete with ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    allow_processes()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_ctrl_c)
    linux.keep_freed_memory(8 << 20)  # or each image is faulted in anew, page by page
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def _on_ctrl_c(*_: object) -> None:
    """Only the first press raises, and one that comes seconds later ends the process at once.

    A second exception would cut short the wait for our threads, and a runtime aborts the process
    if Python shuts down while one of them is still inside it.
    """
    first = time.monotonic()

    def on_further_press(*_: object) -> None:
        if time.monotonic() - first > _SECONDS_TO_TIDY_UP:
            os._exit(130)

    signal.signal(signal.SIGINT, on_further_press)
    raise KeyboardInterrupt
