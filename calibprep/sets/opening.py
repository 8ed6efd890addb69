"""What a set on disk holds, ours or made elsewhere, from its list and its files' headers."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from calibprep.formats import FORMATS
from calibprep.formats.axes import size_of
from calibprep.formats.versions import MAX_MANIFEST_BYTES
from calibprep.problems import DataError, StrPath, UsageError, checked_path, reading
from calibprep.sets import manifest
from calibprep.sets.foreign import Contents, contents_of, data_file, foreign_inventory
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.own import own_inventory
from calibprep.sources import as_list, find_listed, is_our_set, read_list
from calibprep.sources.source import IMAGE_SUFFIXES, suffix_of
from calibprep.system.text import parse_json, read_text
from calibprep.targets import lists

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
    """None for what cannot be a set."""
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


def _first_pictures(contents: Contents) -> list[str]:
    """Of those that a set would use."""
    root, list_file, _, suffixes = contents
    if list_file is None:
        names = contents.data_names
        return ([name for name in names if "/" not in name] or names)[:_PICTURES_LOOKED_AT]
    with suppress(DataError):
        entries = [lists.entries_of(line)[0] for line in read_list(list_file)[:_PICTURES_LOOKED_AT]]
        found = (find_listed(entry, [os.path.abspath(root)], suffixes) for entry in entries)
        return [file for file in found if file and file.lower().endswith(suffixes)]
    return []


def folder_of(given: StrPath) -> Path:
    path = Path(given)
    return path.parent if path.name in (manifest.NAME, lists.NAME) else path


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
    """Unless it is plainly another tool's: a damaged set must not pass for a bare folder."""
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
