"""The command that turns a faulty set into a sound one. It never touches the faulty one."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from calibprep.formats.axes import may_be_grey
from calibprep.problems import Problem
from calibprep.recipes.description import as_flags
from calibprep.sampling.options import as_arguments
from calibprep.sets import manifest
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.listing import files_in
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.shell import shell_path, shell_word
from calibprep.targets.table import PLAIN, TARGETS, Target
from calibprep.validation.fitness import intended_recipe

_LIST_CODES = ("list-", "missing-list")


def repair_command(inventory: Inventory, expected: Expected, problems: list[Problem]) -> str:
    """Gives the repair. Where it needs the original data, the user puts that in for SOURCE."""
    content = inventory.manifest
    is_the_list = all(p.code.startswith(_LIST_CODES) for p in problems if p.severity == "error")
    if content and is_the_list and expected.target in (None, content.tool):
        return f"calibprep relist {shell_path(inventory.root)}"
    output = _output(inventory, expected)
    if content is None and inventory.main.is_picture and _holds_one_image(inventory):
        source = shell_path(_pictures_in(inventory))  # the files themselves will do as photos
        words = [*_recipe_flags(inventory, expected, output.tool), *output.flags, "--count all"]
        return " ".join(["calibprep build", source, "-o", output.folder, *words])
    comes_from_photos = content.images[0].source_hash if content else _holds_one_image(inventory)
    if not comes_from_photos:
        own_recipe = [_own_recipe(inventory)] if inventory.recipe else []
        words = [*output.flags, *own_recipe]
        return " ".join(["calibprep convert SOURCE -o", output.folder, *words])
    words = [*_preprocessing_flags(inventory, expected, output.tool, problems), *output.flags]
    words += _choice_flags(inventory, content) if content else ()
    return " ".join(["calibprep build SOURCE -o", output.folder, *words])


class _Output(NamedTuple):
    folder: str
    tool: Target
    flags: list[str]


def _output(inventory: Inventory, expected: Expected) -> _Output:
    """The repaired set is for the tool that the user names, or else in the faulty one's form."""
    content = inventory.manifest
    target = next((name for name, row in TARGETS.items() if row == expected.target), None)
    target = target or (content.target if content else None)
    if target:
        tool, flags = TARGETS[target], [f"--for {target}"]
    else:
        nearest_format = "png" if inventory.main.is_picture else "npy"
        format = inventory.main.format if inventory.main.format in PLAIN else nearest_format
        tool, flags = PLAIN[format], [] if format == "ppm" else [f"--format {format}"]
    batch_size = expected.batch_size or (content.batch_size if content else 1)
    if batch_size > 1 and not (target and tool.per_file == "image"):
        flags.append(f"--batch-size {batch_size}")
    return _Output(shell_path(_free_name(inventory.root)), tool, flags)


def _holds_one_image(inventory: Inventory) -> bool:
    is_table = inventory.form.channels == 1 and not may_be_grey(inventory.form.size)
    return (
        bool(inventory.form.layout)
        and not inventory.others
        and (inventory.main.is_picture or not is_table)
    )


def _own_recipe(inventory: Inventory) -> str:
    return f"--recipe {shell_path(inventory.root / manifest.NAME)}"


def _preprocessing_flags(
    inventory: Inventory, expected: Expected, tool: Target, problems: list[Problem]
) -> list[str]:
    transform = inventory.manifest.transform if inventory.manifest else None
    if transform and _is_damage(problems):
        return [f"--transform {shell_word(transform)}"]
    if transform and "scale" not in expected.fields:
        return ["--transform FILE.py:CORRECTED_FUNCTION"]  # the same one would fail again
    return list(_recipe_flags(inventory, expected, tool))


def blind_rebuild(path: Path) -> str:
    """Gives the repair for a set whose manifest no longer says how it was made."""
    folder = path if path.is_dir() else path.parent
    return f"calibprep build SOURCE -o {shell_path(_free_name(folder))} --preset NAME"


def _is_damage(problems: list[Problem]) -> bool:
    """Whether the files are no longer those that were written."""
    return any(problem.code in ("checksum-mismatch", "missing-file") for problem in problems)


def _recipe_flags(inventory: Inventory, expected: Expected, target: Target) -> Iterator[str]:
    if inventory.manifest and not expected.fields and not expected.target:
        yield _own_recipe(inventory)
        return
    recipe = intended_recipe(inventory, expected)
    if expected.size:
        recipe = replace(recipe, width=expected.size[0], height=expected.size[1])
    yield as_flags(recipe) if all(inventory.form.size) else "--size WxH"
    if recipe.dtype is None and target.normalises == "data":
        yield "--preset NAME" + " --dtype float16" * (inventory.form.dtype == "float16")


def _choice_flags(inventory: Inventory, content: manifest.Manifest) -> Iterator[str]:
    has_black_frames = any(note.code == "black-frame" for note in content.warnings)
    if content.excluded or content.constants:  # which only the manifest holds
        yield f"--like {shell_path(inventory.root)}" + " --no-keep-blank" * has_black_frames
        return
    choice = {"count": len(content.images), "seed": content.seed, **content.choice}
    if has_black_frames:  # they would fail again
        blank = sum(note.code in ("black-frame", "flat-frame") for note in content.warnings)
        choice |= {"keep_blank": None, "count": max(content.batch_size, choice["count"] - blank)}
    yield from as_arguments(choice)


def _pictures_in(inventory: Inventory) -> str:
    """Gives the source of a repair: the folder, its list, or the originals in it."""
    names = files_in(inventory.root)
    counts = Counter(name.rpartition(".")[2] for name in names if suffix_of(name) in IMAGE_SUFFIXES)
    is_partial = not counts or not all(file.is_listed for file in inventory.main.files)
    if inventory.list_file and is_partial and any(file.is_listed for file in inventory.main.files):
        return str(inventory.list_file)
    checked = {suffix_of(file.name) for file in inventory.main.files}
    if {suffix.lower() for suffix in counts} <= checked or any(
        "/" in f.name for f in inventory.main.files
    ):
        return str(inventory.root)
    at_top = Counter(name.rpartition(".")[2] for name in names if "/" not in name)
    suffix = max(
        counts, key=lambda suffix: (at_top[suffix], suffix.lower() != inventory.main.format)
    )
    return os.path.join(inventory.root, f"*.{glob.escape(suffix)}")


def _free_name(root: Path) -> Path:
    base = root if root.name not in ("", "..") else Path("set")
    names = (Path(f"{base}-fixed{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
