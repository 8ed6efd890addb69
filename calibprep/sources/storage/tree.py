"""Files in folders, wherever they are kept, so that an archive gives what its folder gives.

A path in an archive is spelt as if the archive were a folder: /data/export.zip/valid/a.jpg.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from calibprep.problems import Problem, StrPath, reading
from calibprep.sources.source import Source
from calibprep.sources.storage.kinds import Kind
from calibprep.system.files import Opened, check_size
from calibprep.system.text import decode_text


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
