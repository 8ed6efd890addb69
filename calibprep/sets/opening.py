"""What a set on disk holds, from its manifest or its list, and from its files' headers."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calibprep.formats import FORMATS, MAX_MANIFEST_BYTES
from calibprep.formats.axes import size_of
from calibprep.formats.header import Header
from calibprep.problems import (
    DataError,
    Problem,
    StrPath,
    UsageError,
    checked_path,
    error,
    reading,
    warning,
)
from calibprep.problems.wording import dimensions
from calibprep.sets import manifest
from calibprep.sets.foreign import FolderContents, contents_of, data_file, foreign_inventory
from calibprep.sets.inventory import (
    DataFile,
    Expected,
    InputFiles,
    Inventory,
    files_in,
    follow_list,
    header_problems,
)
from calibprep.sets.manifest import folder_of
from calibprep.sources import as_list, find_listed, is_our_set, read_list
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.sources.storage.archives import data_start
from calibprep.system.files import open_regular
from calibprep.system.text import parse_json, read_text
from calibprep.targets.rules import LIST_NAME, entries_of, main_column, member_name
from calibprep.targets.table import Target

_PICTURES_LOOKED_AT = 8


class FirstLook(NamedTuple):
    """What data seems to be, before it is read."""

    path: Path
    format: str = ""
    may_be_photos: bool = False  # so that it can be a source as well as a set
    picture_sizes: frozenset[tuple[int, int]] = frozenset()  # of a few, if made elsewhere
    has_recipe: bool = False
    lacks_values: bool = False  # whether it holds pixels, with no word on how to normalise them


def first_look(data: Any) -> FirstLook | None:
    """Looks at data without reading it all. Gives None for what cannot be a set."""
    given, *others = as_list(data) or [None]
    if others or not isinstance(given, str | os.PathLike) or not os.path.exists(given):
        return None
    path = Path(given)
    if _has_our_manifest(folder_of(path)):
        with suppress(DataError):  # which its validation reports
            recipe = manifest.read(folder_of(path)).recipe
            return FirstLook(
                path, has_recipe=bool(recipe), lacks_values=bool(recipe and not recipe.dtype)
            )
        return FirstLook(path)
    try:
        contents = contents_of(path)
    except DataError:
        return None
    if not contents.suffixes:  # the error for a set says how to name headerless files
        is_headerless = path.is_dir() and all(each.suffix == ".bin" for each in path.iterdir())
        return FirstLook(path) if is_headerless else None
    names, format = contents.data_names, contents.format
    if not FORMATS[format].is_picture:
        photos = [name for name in contents.names if suffix_of(name) in IMAGE_SUFFIXES]
        is_listed = contents.list_file is not None
        return FirstLook(path, format, may_be_photos=len(photos) > len(names) and not is_listed)
    files = [data_file(contents.root, name, True) for name in _first_pictures(contents)]
    sizes = frozenset(size_of(file.shape, "nhwc") for file in files if not file.inspect(None))
    return FirstLook(path, format, True, sizes, lacks_values=True)


def _first_pictures(contents: FolderContents) -> list[str]:
    """Names the first few pictures that a set would use."""
    root, list_file, _, suffixes = contents
    if list_file is None:
        names = contents.data_names
        return ([name for name in names if "/" not in name] or names)[:_PICTURES_LOOKED_AT]
    with suppress(DataError):
        entries = [entries_of(line)[0] for line in read_list(list_file)[:_PICTURES_LOOKED_AT]]
        found = (find_listed(entry, [os.path.abspath(root)], suffixes) for entry in entries)
        return [file for file in found if file and file.lower().endswith(suffixes)]
    return []


def take_inventory(given: StrPath, expected: Expected) -> Inventory:
    path = checked_path("the set", given)
    with reading(path), suppress(FileNotFoundError, NotADirectoryError):
        os.stat(path)  # which tells a folder that may not be entered from a missing one
    if not os.path.exists(path):
        raise UsageError("no such file or folder", "Give a set, or a folder of PPM or NPY.", path)
    if _has_our_manifest(folder_of(path)):
        return own_inventory(folder_of(path), expected)
    return foreign_inventory(path, expected)


def _has_our_manifest(folder: Path) -> bool:
    """Whether a folder has a manifest of ours. A damaged one counts, unlike another tool's."""
    path = folder / manifest.NAME
    if not os.path.lexists(path) or is_our_set(folder):
        return os.path.lexists(path)
    try:
        content = parse_json(read_text(path, MAX_MANIFEST_BYTES), path)
    except DataError:
        return True
    ours = {"format_version", "fingerprint", "recipe"}
    return not (isinstance(content, dict) and content and ours.isdisjoint(content))


def is_surely_a_set(data: Any) -> bool:
    look = first_look(data)
    return look is not None and not look.may_be_photos


def manifest_at(path: StrPath) -> manifest.Manifest | None:
    folder = folder_of(path)
    return manifest.read(folder) if _has_our_manifest(folder) else None


def own_inventory(folder: Path, expected: Expected) -> Inventory:
    content = manifest.read(folder)
    columns, inputs, problems = content.columns, [], []
    spans = _member_spans(folder / content.archive) if content.archive else {}
    for at, (_, form, format, _) in enumerate(columns):
        entries = content.files[at :: len(columns)]
        files = [DataFile(e.name, folder / e.name, format, checksum=e.checksum) for e in entries]
        inputs.append(InputFiles(form, format, files, "as the manifest says"))
        for file in files:
            if archive := content.archive:
                file.member = member_name(archive, file.name, form.name)
                file.name, file.path = f"{archive}:{file.member}", folder / archive
                file.span = spans.get(file.member)
            raw = Header(form.shape, np.dtype(form.dtype), 0)
            problems += file.inspect(raw, lambda sides: sides[1:])
            problems += header_problems(file, inputs[-1], len(content.images) // len(files))
    main = inputs[columns.index(main_column(columns, expected.input_name))]
    if main.form.layout and expected.size and expected.size != main.form.size:
        message = f"the set was built with size {dimensions(main.form.size)}, "
        message += f"expected {dimensions(expected.size)} ({expected.size_from})"
        hint = "Build it again at that size, which --model takes from the model."
        problems.append(error("wrong-size", "", message, hint))
    return Inventory(folder, inputs, main, problems, folder / LIST_NAME, content)


def _member_spans(path: Path) -> dict[str, tuple[int, int]]:
    """Finds where each uncompressed member lies, so that one sample can be read alone."""
    spans = {}
    try:
        with open_regular(path)[0] as stream:
            for member in zipfile.ZipFile(stream).infolist():
                if member.compress_type == zipfile.ZIP_STORED:
                    spans[member.filename] = data_start(stream, member), member.file_size
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return {}  # reading a member will say what is wrong
    return spans


def surrounding_problems(inventory: Inventory, target: Target) -> list[Problem]:
    """Checks a set's list, and looks for stray files. Other tools go by those."""
    assert inventory.manifest
    names, listing = inventory.manifest.names_on_disk, inventory.root / LIST_NAME
    suffixes = tuple({Path(name).suffix: None for name in names})
    if listing.exists():
        problems = follow_list(listing, names, suffixes, target, is_ours=True)[1]
    else:
        problems = [error("missing-list", LIST_NAME, "is missing", "Run `calibprep relist`.")]
    strays = {name for name in files_in(inventory.root) if name.endswith(suffixes)} - set(names)
    hint = "Remove it: some tools read every file in the folder."
    return problems + [
        warning("unlisted", name, "is not part of the set", hint) for name in sorted(strays)
    ]
