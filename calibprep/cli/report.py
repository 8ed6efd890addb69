"""`calibprep report`."""

from pathlib import Path
from typing import Any

from calibprep.cli import terminal
from calibprep.cli.options import CONSUMER, PRINTING, RECIPE, argument, output_option, taking


@taking(CONSUMER, RECIPE, {"quiet": PRINTING["quiet"]})
def report(
    path: str = argument("SET"),
    output: str = output_option("FILE", "An .html page, or a .png of the contact sheet alone."),
    **options: Any,
) -> None:
    """Look at a set: its problems, and what the model will see.

    It takes whatever `validate` takes. The page is one file that needs no network.

    \b
      calibprep report calib -o report.html
      calibprep report tensors/ -o sheet.png --preset yolox --size 416
    """
    from calibprep.cli.recipe_options import expectation, model_of
    from calibprep.report import write_report

    expected = expectation(options, model_of(options))
    with terminal.progress_bar(options) as progress:
        validation = write_report(path, Path(output), expected, progress)
    if not options["quiet"]:
        terminal.say(f"Wrote {output}", validation.verdict)
