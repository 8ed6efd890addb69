"""Files in folders, wherever they are kept, so that an archive gives what its folder gives.

A path in an archive is spelt as if the archive were a folder: /data/export.zip/valid/a.jpg.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from calibprep.problems import DataError, Problem, StrPath, reading, warning
from calibprep.sources.source import Source, is_hidden
from calibprep.sources.storage.kinds import Kind, kind_of
from calibprep.system.files import Opened, check_size, open_regular
from calibprep.system.text import decode_text

_USUAL_ENDINGS = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png")
_PERMISSIONS = "Check its permissions, and those of the folders above it."


@dataclass
class Listing:
    """The files below one folder, by kind and relative to it."""

    files: dict[Kind, list[str]] = field(default_factory=lambda: defaultdict(list))
    warnings: list[Problem] = field(default_factory=list)
    real_folders: set[str] = field(default_factory=set)
    # Sets of ours, which are passed over.
    sets: list[str] = field(default_factory=list)


class Tree(Protocol):
    @property
    def is_local(self) -> bool:
        """Whether its paths are real ones."""

    @property
    def is_forkable(self) -> bool: ...

    @property
    def is_sequential(self) -> bool:
        """Whether it is slow to open a file that was not prefetched."""

    def is_file(self, path: StrPath) -> bool: ...

    def is_folder(self, path: StrPath) -> bool: ...

    def entries(self, folder: StrPath) -> Iterable[str]: ...

    def listing(self, folder: StrPath) -> Listing: ...

    def open(self, path: StrPath) -> Opened: ...

    def prefetch(self, paths: Sequence[str]) -> None: ...


def source_in(tree: Tree, root: StrPath, names: list[str]) -> Source:
    base = os.path.join(os.path.abspath(root), "")

    def prefetch(wanted: Sequence[str]) -> None:
        tree.prefetch([base + name for name in wanted])

    return Source(
        names,
        lambda name: tree.open(base + name),
        prefetch=prefetch if tree.is_sequential else None,
        path_of=lambda name: base + name if tree.is_local else None,
        is_forkable=tree.is_forkable,
    )


def images_in(tree: Tree, root: StrPath, listing: Listing) -> Source:
    source = source_in(tree, root, listing.files["image"])
    source.warnings, source.folders = list(listing.warnings), set(listing.real_folders)
    return source


def text_in(tree: Tree, path: StrPath, limit: int) -> str:
    with reading(path):
        stream, size = tree.open(path)
        with stream:
            check_size(path, size, limit)
            return decode_text(stream.read(), path)


def head_of(tree: Tree, path: StrPath, length: int) -> bytes:
    """A file's first bytes, or none if it cannot be read."""
    try:
        with tree.open(path)[0] as stream:
            return stream.read(length)
    except OSError:
        return b""


def holds_our_set(tree: Tree, folder: StrPath) -> bool:
    head = head_of(tree, os.path.join(folder, "manifest.json"), 4096)
    return b'"generator":"calibprep"' in b"".join(head.split())


class Packed:
    """The files of an archive or a server, which were all listed when it was opened."""

    is_local = False

    def __init__(
        self,
        root: str,
        kinds: dict[str, Kind],
        open_name: Callable[[str], Opened],
        prefetch_names: Callable[[Sequence[str]], None] | None = None,
        warnings: Sequence[Problem] = (),
        is_forkable: bool = True,
    ) -> None:
        self.root, self.is_forkable = root, is_forkable
        self.is_sequential = prefetch_names is not None
        self._kinds, self._warnings = kinds, warnings
        self._open_name, self._prefetch_names = open_name, prefetch_names
        self._entries = _entries_by_folder(kinds)

    def is_file(self, path: StrPath) -> bool:
        return self._name(path) in self._kinds

    def is_folder(self, path: StrPath) -> bool:
        return self._name(path) in self._entries

    def entries(self, folder: StrPath) -> Iterable[str]:
        return self._entries.get(self._name(folder), ())

    def listing(self, folder: StrPath) -> Listing:
        prefix = f"{self._name(folder)}/".lstrip("/")
        below = {
            name.removeprefix(prefix): kind
            for name, kind in self._kinds.items()
            if name.startswith(prefix)
        }
        listing = Listing(warnings=list(self._warnings))
        for name in below:
            inner = name.removesuffix("manifest.json")
            if inner.endswith("/") and holds_our_set(self, os.path.join(folder, inner)):
                listing.sets.append(inner)
        sets = tuple(listing.sets)
        for name, kind in below.items():
            if not name.startswith(sets):
                listing.files[kind].append(name)
        return listing

    def open(self, path: StrPath) -> Opened:
        if (name := self._name(path)) not in self._kinds:
            raise FileNotFoundError(path)
        return self._open_name(name)

    def prefetch(self, paths: Sequence[str]) -> None:
        if self._prefetch_names:
            self._prefetch_names([self._name(path) for path in paths if self.is_file(path)])

    def _name(self, path: StrPath) -> str:
        """A path that leads outside gets a name that no file has."""
        whole, inside = os.path.join(os.path.normpath(path), ""), os.path.join(self.root, "")
        return whole[len(inside) : -1].replace(os.sep, "/") if whole.startswith(inside) else ".."


def _entries_by_folder(names: Collection[str]) -> dict[str, set[str]]:
    entries: dict[str, set[str]] = {"": set()}
    for name in names:
        while name:
            name, _, entry = name.rpartition("/")
            is_known = name in entries
            entries.setdefault(name, set()).add(entry)
            if is_known:
                break
    return entries


class Disk:
    is_local, is_forkable, is_sequential = True, True, False

    def is_file(self, path: StrPath) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: StrPath) -> bool:
        return os.path.isdir(path)

    def entries(self, folder: StrPath) -> Iterable[str]:
        with suppress(OSError, ValueError):  # a listing reports it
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
