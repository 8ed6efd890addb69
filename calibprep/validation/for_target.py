"""Whether a tool will read a set rightly."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from calibprep.formats import FORMATS
from calibprep.problems import DataError, Problem, UsageError, error
from calibprep.sets.inventory import Inventory
from calibprep.sources import MAX_LIST_BYTES
from calibprep.system.files import read_bytes
from calibprep.targets import lists, rules
from calibprep.targets.table import Target


def target_problems(inventory: Inventory, target: Target) -> list[Problem]:
    hint = "Build the set --for this target."
    broken = chain(_broken_file_rules(inventory, target), _broken_value_rules(inventory, target))
    problems = [error(code, "", f"{target.about} {rule}", hint) for code, rule in broken]
    try:
        if inventory.recipe:
            problems += rules.value_warnings(target, inventory.recipe)
    except UsageError as cause:
        problems.append(replace(cause.problem, code="target-values"))
    if target.reads_whole_folder:
        problems += _stray_problems(inventory, target)
    count = sum(file.apparent_count for file in inventory.files if file.is_listed)
    return problems + rules.count_warnings(target, count) + _list_problems(inventory, target)


def _broken_file_rules(inventory: Inventory, target: Target) -> Iterator[tuple[str, str]]:
    files = [file for file in inventory.files if file.is_listed]
    if inventory.format not in (target.format, *target.also_reads):
        yield "wrong-format", f"reads {target.format}, not {inventory.format}"
    is_zipped = any(file.path.suffix == ".zip" for file in files)
    if is_zipped != bool(target.archive):
        yield "wrong-format", "reads loose files" if is_zipped else "reads only an archive"
    is_npz = any(file.path.suffix.lower() == ".npz" for file in files)
    if is_npz and "npz" not in target.also_reads:
        yield "wrong-format", "does not read NPZ"
    if inventory.others and not target.several:
        yield "wrong-format", "takes only one input"
    if inventory.others and target.several and target.several.archive and not is_npz:
        yield "wrong-format", "reads several inputs from one NPZ file"
    if target.per_file == "all" and len(files) > 1:
        yield "wrong-format", "reads one file that holds every image"
    reads_singly = target.per_file == "image" or FORMATS[target.format].is_picture
    if reads_singly and any(file.count > 1 for file in files):
        yield "wrong-shape", "reads one image from each file"
    if inventory.layout and any(file.header and len(file.header.shape) > 4 for file in files):
        yield "wrong-shape", "reads four axes: join batches with np.concatenate, not np.stack"
    numbers = [re.findall(r"\d+", re.sub(r"input_\d+", "", file.name))[-1:] for file in files]
    if "{}" in target.stem and numbers != [[str(n)] for n in range(len(files))]:
        yield "file-names", "reads files numbered from 0, with no gap or leading zero"


def _broken_value_rules(inventory: Inventory, target: Target) -> Iterator[tuple[str, str]]:
    """For a set of ours. In others, the headers and the audit show these."""
    if inventory.manifest is None:
        return
    content = inventory.manifest
    holds_pixels = content.holds_pixels if content.recipe else inventory.dtype == "uint8"
    if inventory.layout and target.layout not in (None, inventory.layout):
        yield "wrong-layout", f"reads {target.layout}"
    if target.dtype not in (None, inventory.dtype):
        yield "wrong-dtype", f"reads {target.dtype}"
    if target.normalises == "tool" and not holds_pixels and target != content.tool:
        yield "normalised-twice", "normalises by itself, but the set holds finished values"
    wants_values = content.recipe and content.recipe.dtype != "uint8"
    if target.normalises == "data" and holds_pixels and wants_values:
        yield "no-values", "needs finished values, but the set holds pixels"


def _stray_problems(inventory: Inventory, target: Target) -> list[Problem]:
    data = {file.path for file in inventory.files if file.is_listed}
    beside = {path for folder in {path.parent for path in data} for path in folder.glob("[!.]*")}
    message = f"is not part of the data, but {target.about} reads every file in the folder"
    hint = "Remove it, or build the set --for this target, which gives the data its own folder."
    return [
        error("unlisted", os.path.relpath(path, inventory.root), message, hint)
        for path in sorted(beside - data)
    ]


def _list_problems(inventory: Inventory, target: Target) -> list[Problem]:
    path = inventory.list_file
    if not target.lines or (inventory.manifest and path and not path.exists()):
        return []
    if path is None:
        message, hint = (
            f"is missing, and {target.about} needs it",
            "If it has another name, give that file.",
        )
        return [error("missing-list", lists.NAME, message, hint)]
    try:
        return lists.list_problems(target, read_bytes(path, MAX_LIST_BYTES), path.name)
    except DataError:  # already reported, by the reader of its lines
        return []
