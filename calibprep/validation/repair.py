"""The command that turns a faulty set into a sound one. It never touches the faulty one."""

import glob
import os
from collections import Counter
from itertools import count
from pathlib import Path

from calibprep import manifest
from calibprep.formats import FORMATS
from calibprep.inventory.contents import Expected, Inventory
from calibprep.inventory.listing import files_in
from calibprep.problems import Problem, shell_path
from calibprep.recipes.description import as_flags
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.targets.table import PLAIN, TARGETS
from calibprep.validation.fitness import intended_recipe

_LIST_CODES = ("list-", "missing-list")


def repair_command(inventory: Inventory, expected: Expected, problems: list[Problem]) -> str:
    content = inventory.manifest
    errors = [problem for problem in problems if problem.severity == "error"]
    if content and all(problem.code.startswith(_LIST_CODES) for problem in errors):
        return f"calibprep relist {shell_path(inventory.root)}"
    is_convertible = FORMATS[inventory.format].is_picture and not content
    words = ["calibprep build", shell_path(_pictures_in(inventory)) if is_convertible else "SOURCE"]
    words += ["-o", shell_path(_free_name(inventory.root))]
    target = next((name for name, row in TARGETS.items() if row == expected.target), None)
    target = target or (content.target if content else None)
    format = inventory.format if inventory.format in PLAIN else "npy"
    if content and not expected.fields and not expected.target:
        words += ["--recipe", shell_path(inventory.root / manifest.NAME)]
    else:
        recipe = intended_recipe(inventory, expected._replace(fields=_with_size(expected)))
        words.append(as_flags(recipe) if all(inventory.size) else "--size WxH")
        if (
            recipe.dtype is None
            and (TARGETS[target] if target else PLAIN[format]).normalises == "data"
        ):
            words.append("--preset NAME")
    words += ["--for", target] if target else ["--format", format] if format != "ppm" else []
    if batch_size := expected.batch_size or (content and content.batch_size):
        words += [f"--batch-size {batch_size}"] if batch_size > 1 else []
    if content:
        words.append(
            f"--count {len(content.images)} --seed {content.seed} --select {content.select}"
        )
    return " ".join([*words, "--count all"] if is_convertible else words)


def _with_size(expected: Expected) -> dict[str, object]:
    return {**expected.fields, **dict(zip(("width", "height"), expected.size or (), strict=False))}


def _pictures_in(inventory: Inventory) -> str:
    """The folder; but if the originals lie beside their conversions, only the originals."""
    names = files_in(inventory.root)
    counts = Counter(name.rpartition(".")[2] for name in names if suffix_of(name) in IMAGE_SUFFIXES)
    if not counts and inventory.list_file:
        return str(inventory.list_file)
    if {suffix.lower() for suffix in counts} <= {inventory.format} or any(
        "/" in f.name for f in inventory.files
    ):
        return str(inventory.root)
    at_top = Counter(name.rpartition(".")[2] for name in names if "/" not in name)
    suffix = max(counts, key=lambda suffix: (at_top[suffix], suffix.lower() != inventory.format))
    return os.path.join(inventory.root, f"*.{glob.escape(suffix)}")


def _free_name(root: Path) -> Path:
    base = root if root.name not in ("", "..") else Path(os.path.abspath(root))
    names = (Path(f"{base}-fixed{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
