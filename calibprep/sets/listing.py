"""Sets a list's lines against the data files that are there."""

import os
import re
from pathlib import Path

from calibprep.problems import DataError, Problem, error, reading, warning
from calibprep.problems.wording import some
from calibprep.sources import find_listed, has_its_folder, read_list
from calibprep.sources.source import is_hidden, path_parts
from calibprep.targets.lists import entries_of
from calibprep.targets.table import Target


def files_in(folder: Path) -> list[str]:
    """Lists the visible files of a folder and of its direct subfolders, in numeric order."""

    def refuse(cause: OSError) -> None:
        if cause.filename == str(folder):  # one further down need not be part of the set
            raise cause

    names = []
    with reading(folder):
        for top, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
            prefix = "" if top == str(folder) else f"{os.path.basename(top)}/"
            names += [prefix + name for name in files if not is_hidden(name)]
            folders[:] = [name for name in folders if not prefix and not is_hidden(name)]
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def follow_list(
    path: Path, present: list[str], suffixes: tuple[str, ...], target: Target | None, is_ours: bool
) -> tuple[dict[str, list[str]], list[Problem]]:
    """Gives each input's listed files, once each and in the list's order, and the list's faults.

    An input is called input_0, input_1 and so on, unless the list names it.
    """
    try:
        lines = read_list(path)
    except DataError as cause:
        return {"input_0": present}, [cause.problem.about(path.name)]
    known, root = set(present), os.path.abspath(path.parent)
    rows: dict[frozenset[tuple[str, str]], dict[str, str]] = {}
    problems, needs_true_paths = [], target and target.lines in ("names", "absolute")
    for line in lines:
        row = {}
        for column, written in enumerate(entries_of(line)):
            input_name, _, entry = written.rpartition(":=")  # Qualcomm's name:=path
            wanted = suffixes if is_ours or not column else (Path(entry).suffix.lower(),)
            name = _find(entry, root, known, wanted, is_ours)
            if name is None and not line.startswith(("#", "%")):
                name = entry if entry.lower().endswith(wanted) else entry + wanted[0]
                message, hint = (
                    f"is in {path.name}, but does not exist",
                    "Restore it, or delete its line.",
                )
                problems.append(error("missing-file", name[:300], message, hint))
            elif name:
                row[input_name or f"input_{column}"] = name
                if needs_true_paths and not _is_same(entry, name, root):
                    hint = "Run `calibprep relist` on the set." if is_ours else "Correct the line."
                    message = f"is listed as {entry!r}, but that path does not lead to it"
                    problems.append(error("list-path", name, message, hint))
        if frozenset(row.items()) in rows:
            first, message = next(iter(row.values())), f"is in {path.name} more than once"
            problems.append(warning("repeated-entry", first, message, "Keep one of its lines."))
        if row:
            rows[frozenset(row.items())] = row
    listed = {name for row in rows.values() for name in row.values()}
    message, hint = f"is not in {path.name}", "Tools that follow the list will not see it."
    problems += [warning("unlisted", name, message, hint) for name in present if name not in listed]
    is_whole = not any(problem.code == "missing-file" for problem in problems)
    columns, gaps = _by_input(list(rows.values()), path.name)
    return columns, problems + (gaps if is_whole else [])


def _by_input(
    rows: list[dict[str, str]], list_name: str
) -> tuple[dict[str, list[str]], list[Problem]]:
    """Groups the rows' files by input, and reports the lines that lack one."""
    if all(len(row) == 1 for row in rows):
        return {"input_0": [name for row in rows for name in row.values()]}, []
    inputs = dict.fromkeys(key for row in rows for key in row)
    gaps = []
    for row in rows:
        if lacking := [key for key in inputs if key not in row]:
            message = f"is on a line of {list_name} that has no file for {some(lacking)}"
            hint = "Give every line one file for each input."
            gaps.append(error("missing-file", next(iter(row.values())), message, hint))
    return {key: [row[key] for row in rows if key in row] for key in inputs}, gaps


def _find(
    entry: str, root: str, known: set[str], suffixes: tuple[str, ...], is_ours: bool
) -> str | None:
    if not is_ours:
        file = find_listed(entry, [root], suffixes)
        if file and file.lower().endswith(suffixes):
            return os.path.relpath(file, root).replace(os.sep, "/")
        if "/" in entry.replace("\\", "/") and has_its_folder(entry, [root]):
            return None
    # By its ending, for a list that was written before the set moved.
    endings = ["/".join(path_parts(entry)[-length:]) for length in (2, 1)]
    spellings = (ending + suffix for ending in endings for suffix in ("", *suffixes))
    return next((name for name in spellings if name in known), None)


def _is_same(one: str, other: str, root: str) -> bool:
    return len({os.path.realpath(os.path.join(root, path)) for path in (one, other)}) == 1
