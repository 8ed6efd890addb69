"""The command line. It parses, calls and prints; each command imports its job when it runs."""

import gc
import os
import sys
import warnings

import typer

from calibprep.cli import build, listings, match, quantize, report, terminal, validate
from calibprep.cli.options import GroupedHelp
from calibprep.problems import CalibprepError, CalibprepWarning, UsageError
from calibprep.version import __version__

_ABOUT = """Build, check and stream INT8 calibration sets.

\b
  calibprep build photos/ -o calib --preset ultralytics --format npy
  calibprep validate old_ppms/ --size 300x300

Exit 0: fine, warnings included. 1: the data is at fault. 2: the call is.
"""
_COMMANDS = (
    build.build,
    validate.validate,
    report.report,
    match.match,
    quantize.quantize,
    listings.presets,
    listings.targets,
    build.relist,
)


def main() -> None:
    _prepare_process()
    try:
        _app()(prog_name="calibprep")
    except CalibprepError as cause:
        terminal.show_failure(cause.problem, as_json="--json" in sys.argv)
        sys.exit(2 if isinstance(cause, UsageError) else 1)
    except MemoryError:
        terminal.note("error: out of memory. Lower --workers, --batch-size or --size.")
        sys.exit(1)
    finally:
        gc.freeze()  # or Python spends its exit collecting objects that are about to go anyway


def _app() -> typer.Typer:
    app = typer.Typer(
        help=_ABOUT,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,  # importing rich takes longer than the rest of --help
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in _COMMANDS:
        app.command(cls=GroupedHelp)(command)

    @app.callback()
    def _(
        version: bool = typer.Option(
            False, "--version", callback=_version, help="Show the version."
        ),
    ) -> None: ...

    return app


def _version(is_wanted: bool) -> None:
    if is_wanted:
        terminal.say(f"calibprep {__version__}")
        raise typer.Exit


def _prepare_process() -> None:
    """Settings that a library must leave to its host program."""
    # Their threads would only compete with ours.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    warnings.filterwarnings("ignore", module="PIL")  # odd metadata
    warnings.simplefilter("always", CalibprepWarning)
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
