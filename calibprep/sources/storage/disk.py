"""The machine's own folders, with everything below them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from calibprep.problems import DataError, StrPath, warning
from calibprep.sources.source import is_hidden
from calibprep.sources.storage.kinds import kind_of
from calibprep.sources.storage.tree import Listing, holds_our_set
from calibprep.system.files import Opened, open_regular

_USUAL_ENDINGS = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png")
_PERMISSIONS = "Check its permissions, and those of the folders above it."


class Disk:
    is_local, is_forkable, is_sequential = True, True, False

    def is_file(self, path: StrPath) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: StrPath) -> bool:
        return os.path.isdir(path)

    def entries(self, folder: StrPath) -> Iterable[str]:
        with suppress(OSError):  # a listing reports it
            return os.listdir(folder)
        return ()

    def listing(self, folder: StrPath) -> Listing:
        return _list_below(folder)

    def open(self, path: StrPath) -> Opened:
        return open_regular(path)

    def prefetch(self, paths: Sequence[str]) -> None:
        pass


DISK = Disk()


def is_our_set(folder: StrPath) -> bool:
    return holds_our_set(DISK, folder)


def holds_our_data(folder: str) -> bool:
    """Whether it is a set, or the `images` folder in which some targets keep a set's data."""
    parent, name = os.path.split(folder)
    return is_our_set(folder) or (name == "images" and is_our_set(parent))


def real_folders(files: Iterable[StrPath]) -> set[str]:
    """The folders that hold these files, and the files that they are links to."""
    folders = set()
    for file in files:
        folders.add(os.path.dirname(file))
        if os.path.islink(file):
            folders.add(os.path.dirname(os.path.realpath(file)))
    return set(map(os.path.realpath, folders))


def is_denied(path: StrPath) -> bool:
    """`os.path.exists` says no as well for a file in a folder that may not be entered."""
    try:
        os.stat(path)
    except (OSError, ValueError) as cause:
        return isinstance(cause, PermissionError)
    return False


def check_allowed(path: StrPath) -> None:
    if is_denied(path):
        raise DataError("unreadable", path, "cannot be reached: Permission denied", _PERMISSIONS)


def _list_below(root: StrPath) -> Listing:
    base, real_root = os.path.join(os.path.abspath(root), ""), Path(os.path.realpath(root))
    listing, seen = Listing(), set()
    # Real folders go first, so that one reached by a link too keeps its own name.
    folders, links = [""], list[str]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(links.index(min(links)))
        real = os.path.realpath(base + folder)
        leads_upward = folder and real_root.is_relative_to(real)
        if real in seen or leads_upward:
            continue
        seen.add(real)
        if folder and is_our_set(real):
            listing.sets.append(folder)
            continue
        images = listing.files["image"]
        images_before = len(images)
        try:
            with os.scandir(base + folder) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    name = folder + entry.name
                    if entry.is_file(follow_symlinks=False):
                        if name.endswith(_USUAL_ENDINGS):  # a short cut, for millions of files
                            images.append(name)
                        else:
                            _add_file(listing, name, entry, real)
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(name + "/")
                    elif os.path.isdir(entry):
                        links.append(name + "/")
                    elif os.path.isfile(entry) or not os.path.exists(entry):  # a dead link too
                        _add_file(listing, name, entry, real)
        except OSError as cause:
            message = f"this folder cannot be listed: {cause.strerror}"
            if not folder:
                raise DataError("unreadable", root, message, _PERMISSIONS) from cause
            listing.warnings.append(warning("unreadable", folder, message, _PERMISSIONS))
        if len(images) > images_before:
            listing.real_folders.add(real)
    listing.warnings.sort(key=lambda problem: problem.file)
    return listing


def _add_file(listing: Listing, name: str, entry: os.DirEntry[str], real_folder: str) -> None:
    kind = kind_of(entry.path, open_regular)
    listing.files[kind].append(name)
    if kind in ("image", "video"):
        listing.real_folders.add(real_folder)
        if entry.is_symlink():
            listing.real_folders.add(os.path.dirname(os.path.realpath(entry)))
