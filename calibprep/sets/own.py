"""A set with our manifest."""

import math
import struct
import zipfile
from pathlib import Path

import numpy as np

from calibprep.formats.axes import shape_of
from calibprep.formats.header import Header
from calibprep.problems import Problem, error, warning
from calibprep.problems.wording import dimensions
from calibprep.sets import manifest
from calibprep.sets.header_checks import header_problems
from calibprep.sets.inventory import DataFile, Expected, Inventory, with_others
from calibprep.sets.listing import files_in, follow_list
from calibprep.system.files import open_regular
from calibprep.targets import lists
from calibprep.targets.storage import Column, member_name
from calibprep.targets.table import Target


def own_inventory(folder: Path, expected: Expected) -> Inventory:
    content = manifest.read(folder)
    columns = content.columns
    spans = _member_spans(folder / content.archive) if content.archive else {}
    inputs = [
        _one_input(folder, content, column, content.files[at :: len(columns)], spans)
        for at, column in enumerate(columns)
    ]
    by_recipe = next((at for at, column in enumerate(columns) if column.by_recipe), None)
    named = next((at for at, each in enumerate(inputs) if each.name == expected.input_name), None)
    inventory = with_others(inputs, named if by_recipe is None else by_recipe)
    if inventory.layout and expected.size not in (None, inventory.size):
        inventory.problems += _size_problems(inventory, expected)
    return inventory


def _size_problems(inventory: Inventory, expected: Expected) -> list[Problem]:
    """One for the set, and the code that such files get when they were made elsewhere."""
    assert expected.size and inventory.layout
    message = f"the set was built with size {dimensions(inventory.size)}, "
    message += f"expected {dimensions(expected.size)} ({expected.size_from})"
    hint = "Build it again at that size, which --model takes from the model."
    problems = [error("wrong-size", "", message, hint)]
    if not inventory.is_picture:
        wanted = shape_of(expected.size, inventory.channels, inventory.layout)
        message = f"the samples are {dimensions(inventory.shape)}, expected {dimensions(wanted)}"
        problems.append(error("wrong-shape", "", message))
    elif math.prod(inventory.size) > math.prod(expected.size):
        problems.append(error("oversized", "", "the pictures are larger than a reader expects"))
    return problems


def _one_input(
    folder: Path,
    content: manifest.Manifest,
    column: Column,
    entries: list[manifest.File],
    spans: dict[str, tuple[int, int]],
) -> Inventory:
    name, shape, dtype, layout = column.stored
    files = [DataFile(e.name, folder / e.name, column.format, checksum=e.checksum) for e in entries]
    inventory = Inventory(
        folder, column.format, files, shape, layout, dtype, "as the manifest says", content
    )
    inventory.name, inventory.list_file = name, folder / lists.NAME
    for file in files:
        if archive := content.archive:
            file.member = member_name(archive, file.name, name)
            file.name, file.path = f"{archive}:{file.member}", folder / archive
            file.span = spans.get(file.member)
        inventory.problems += file.inspect(
            Header(shape, np.dtype(dtype), 0), lambda sides: sides[1:]
        )
        inventory.problems += header_problems(file, inventory, len(content.images) // len(files))
    return inventory


def _member_spans(path: Path) -> dict[str, tuple[int, int]]:
    """Where each uncompressed member lies, as zipfile would read up to a sample to reach it."""
    spans = {}
    try:
        with open_regular(path)[0] as stream:
            for member in zipfile.ZipFile(stream).infolist():
                stream.seek(member.header_offset + 26)  # to the lengths of its name and its extras
                start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                if member.compress_type == zipfile.ZIP_STORED:
                    spans[member.filename] = start, member.file_size
    except (OSError, ValueError, NotImplementedError, struct.error, zipfile.BadZipFile):
        return {}  # reading a member will say what is wrong
    return spans


def surrounding_problems(inventory: Inventory, target: Target) -> list[Problem]:
    """The list, and strays. A stream goes by the manifest, but other tools go by these."""
    assert inventory.manifest
    names, listing = inventory.manifest.names_on_disk, inventory.root / lists.NAME
    suffixes = tuple({Path(name).suffix: None for name in names})
    if listing.exists():
        problems = follow_list(listing, names, suffixes, target, is_ours=True)[1]
    else:
        problems = [error("missing-list", lists.NAME, "is missing", "Run `calibprep relist`.")]
    strays = {name for name in files_in(inventory.root) if name.endswith(suffixes)} - set(names)
    hint = "Remove it: some tools read every file in the folder."
    return problems + [
        warning("unlisted", name, "is not part of the set", hint) for name in sorted(strays)
    ]
