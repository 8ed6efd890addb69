"""The command line. It parses, calls and prints; each command imports its job when it runs."""

import gc
import os
import sys
import warnings

from calibprep.cli import build, listings, match, quantize, report, terminal, validate
from calibprep.cli.parsing import Command, parse
from calibprep.problems import CalibprepError, CalibprepWarning, UsageError, one_of
from calibprep.version import __version__

COMMANDS: dict[str, Command] = {
    "build": build.BUILD,
    "validate": validate.VALIDATE,
    "report": report.REPORT,
    "match": match.MATCH,
    "quantize": quantize.QUANTIZE,
    "presets": listings.PRESETS,
    "targets": listings.TARGETS,
    "relist": build.RELIST,
}
_HELP = """\
usage: calibprep COMMAND [options]

Build, check and stream INT8 calibration sets.

{commands}

  calibprep build photos/ -o calib --preset ultralytics --format npy
  calibprep validate old_ppms/ --size 300x300

`calibprep COMMAND --help` has each one's options, and `calibprep --version` the version.
Exit 0: fine, warnings included. 1: the data is at fault. 2: the call is."""


def main() -> None:
    _prepare_process()
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        terminal.note("Stopped.")
        status = 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    gc.freeze()  # or Python spends its exit collecting objects that are about to go anyway
    sys.exit(status)


def run(words: list[str]) -> int:
    """The exit status."""
    name, *rest = words or ["--help"]
    if name in ("-h", "--help", "--version"):
        lines = (f"  {name:10}{command.summary}" for name, command in COMMANDS.items())
        is_version = name == "--version"
        print(f"calibprep {__version__}" if is_version else _HELP.format(commands="\n".join(lines)))
        return 0 if words else 2
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # odd metadata
            warnings.simplefilter("always", CalibprepWarning)
            warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
            command = COMMANDS[one_of("the command", name, COMMANDS)]
            return command.run(parse(name, command, rest))
    except CalibprepError as cause:
        terminal.show_failure(cause.problem, as_json="--json" in rest)
        return 2 if isinstance(cause, UsageError) else 1
    except MemoryError:
        terminal.note("error: out of memory. Lower --workers, --batch-size or --size.")
        return 1


def _prepare_process() -> None:
    """Settings that a library must leave to its host program."""
    # Their threads would only compete with ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    gc.set_threshold(50_000)  # the imports alone would start some 150 collections
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
