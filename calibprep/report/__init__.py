"""`report`: one page, or one picture, of what a set holds."""

from pathlib import Path

from calibprep.problems import DataError, StrPath, UsageError
from calibprep.report.page import page
from calibprep.report.pictures import Viewer, contact_sheet
from calibprep.sets.inventory import Expected, Inventory
from calibprep.system.files import write_whole
from calibprep.system.workers import Progress
from calibprep.validation import Validation, examine
from calibprep.validation.contents import Watcher
from calibprep.validation.fitness import stored_values


def write_report(
    path: StrPath, output: Path, expected: Expected, progress: Progress | None
) -> Validation:
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        raise UsageError(
            "ends in neither .html nor .png", "Give -o report.html or -o sheet.png.", output
        )
    viewers: list[Viewer] = []

    def watcher(inventory: Inventory) -> Watcher:
        viewers.append(Viewer(inventory, stored_values(inventory, expected), expected.target))
        return viewers[0].watch

    validation, inventory = examine(path, expected, progress, watcher)
    if inventory is None:
        raise DataError.of(validation.problems[0], validation.problems[0].file)
    if output.resolve() in {
        file.path.resolve() for each in inventory.inputs for file in each.files
    }:
        raise UsageError("is one of the set's own files", "Give another name.", output)
    (viewer,) = viewers
    write_whole(
        output, contact_sheet(viewer) if suffix == ".png" else page(validation, viewer).encode()
    )
    return validation
