"""`calibprep report`."""

from pathlib import Path

from calibprep.cli import terminal
from calibprep.cli.options import CONSUMER, QUIET, RECIPE, output
from calibprep.cli.parsing import Command, Given


def _report(options: Given) -> int:
    """Look at a set: its problems, and what the model will see.

    It takes whatever `validate` takes. The page is one file that needs no network.

      calibprep report calib -o report.html
      calibprep report tensors/ -o sheet.png --preset yolox --size 416
    """
    from calibprep.cli.recipe_options import expectation, model_of
    from calibprep.report import write_report

    expected = expectation(options, model_of(options))
    with terminal.progress_bar(options) as progress:
        validation = write_report(options["path"], Path(options["output"]), expected, progress)
    if not options["quiet"]:
        terminal.say(f"Wrote {options['output']}", validation.verdict)
    return 0


_OUTPUT = output("FILE", "An .html page, or a .png of the contact sheet alone.")
REPORT = Command(_report, {"path": "SET"}, {"Output": [_OUTPUT, QUIET], **CONSUMER, **RECIPE})
