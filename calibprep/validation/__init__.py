"""`validate`: every problem of a set, ours or made elsewhere."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from calibprep.problems import DataError, Problem, StrPath
from calibprep.problems.wording import counted, dimensions
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.manifest import NAME
from calibprep.sets.opening import take_inventory
from calibprep.system.workers import Progress, check_progress
from calibprep.targets.rules import check_size
from calibprep.validation.contents import Watcher, content_problems
from calibprep.validation.fitness import fitness_problems, stored_values
from calibprep.validation.repair import blind_rebuild, repair_command


@dataclass(frozen=True)
class Validation:
    """Every finding, errors first. `repair` is the command that mends the errors, if any."""

    problems: list[Problem]
    repair: str | None = None
    is_strict: bool = field(default=False, repr=False)
    scope: tuple[str, ...] = field(default=(), repr=False, compare=False)  # what was checked

    @property
    def ok(self) -> bool:
        """Whether there is no error and, if the check was strict, no warning either."""
        if self.is_strict:
            return not self.problems
        return all(problem.severity != "error" for problem in self.problems)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        """The result in one line."""
        errors = [problem for problem in self.problems if problem.severity == "error"]
        warnings = counted(len(self.problems) - len(errors), "warning")
        if not errors and not self.ok:
            return f"Not accepted, as the check is strict: {warnings}"
        if not errors:
            return f"OK, with {warnings}" if self.problems else "OK: no problem found"
        files = {problem.file for problem in errors} - {""}
        others = f", and {warnings}" if len(errors) < len(self.problems) else ""
        where = f" in {counted(len(files), 'file')}" if files else ""
        return f"Not usable: {counted(len(errors), 'error')}{where}{others}"


class UnusableSet(DataError):
    """The set's first error. `validation` has them all, and the repair."""

    def __init__(self, validation: Validation, path: Path) -> None:
        first = validation.problems[0]
        hint = f"{first.hint} `calibprep validate` lists every problem, and the repair.".strip()
        super().__init__(first.code, first.file or path, first.message, hint, first.index)
        self.args = (validation, path)  # for pickle
        self.validation = validation


def examine(
    path: StrPath,
    expected: Expected,
    progress: Progress | None = None,
    watcher: Callable[[Inventory], Watcher] | None = None,
) -> tuple[Validation, Inventory | None]:
    check_progress(progress)
    if expected.target and expected.size:
        check_size(expected.target, expected.size)
    try:
        inventory = take_inventory(path, expected)
    except DataError as cause:
        is_damaged = (
            os.path.basename(cause.problem.file) == NAME and cause.problem.code != "newer-format"
        )
        repair = blind_rebuild(Path(path)) if is_damaged else None
        return Validation([cause.problem], repair), None
    problems = inventory.problems + fitness_problems(inventory, expected)
    problems += content_problems(
        inventory, expected, progress, watcher(inventory) if watcher else None
    )
    problems.sort(key=lambda problem: problem.severity != "error")
    found = Validation(problems, scope=tuple(_scope(path, inventory, expected)))
    if found.ok:
        return found, inventory
    return replace(found, repair=repair_command(inventory, expected, problems)), inventory


def _scope(path: StrPath, inventory: Inventory, expected: Expected) -> Iterator[str]:
    noun = "image" if inventory.form.layout and not inventory.others else "sample"
    samples = counted(sum(file.apparent_count for file in inventory.main.files), noun)
    files = inventory.all_files
    formats = "/".join(sorted({file.format.upper() for file in files}))
    size = dimensions(inventory.form.size if inventory.form.layout else inventory.form.shape)
    where = f"{counted(len(files), f'{formats} file')} of {path}"
    yield f"Checked {samples} in {where} against {size} ({inventory.main.size_from})"
    if inventory.form.channels in (1, 3) and stored_values(inventory, expected) is None:
        yield "The values were only compared with each other. Give --preset to check more."
