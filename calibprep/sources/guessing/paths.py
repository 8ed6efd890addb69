"""Finds the files that annotations name, however the machine that wrote them spelt the paths.

A COCO file's paths are matched against a listing, so that none leaves the image folder. Those of a
data.yaml or a list may lead anywhere, so their likely spellings are tried from likely folders.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from calibprep.problems import Problem, StrPath, warning
from calibprep.sources.guessing.layout import (
    YAML_NAMES,
    is_image_folder,
    split_kind,
    split_of_annotations,
)
from calibprep.sources.source import IMAGE_SUFFIXES, composed, path_parts, suffix_of
from calibprep.sources.storage.tree import DISK, Tree, is_denied

_Parts = tuple[str, ...]
_MAX_LINE = 4096
_MOST_WORDS = 8  # in a path that has no suffix to show where it ends
SEPARATOR = re.compile(r"[\s,;|]+")
IMAGE_SUFFIX = re.compile(rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})(?=[\s,;|\"']|$)", re.IGNORECASE)


def _endings(parts: list[str], shortest: int) -> list[str]:
    """A path from another machine without its first folders. It keeps a split that is near its end:
    val/images/a.jpg is not images/a.jpg."""
    endings = []
    for start in range(1, len(parts) - shortest + 1):
        if split_kind(parts[start - 1]) and len(parts) - start <= 2:
            break
        endings.append("/".join(parts[start:]))
    return endings


def likely_image_roots(tree: Tree, file: Path, first_path: str) -> list[Path]:
    """The folders in which a COCO file's paths may start, the likeliest first."""
    folder = Path(os.path.abspath(file)).parent
    top = folder.parent if folder.name.lower() == "annotations" else folder
    split = split_of_annotations(file)
    # A split's own folder comes first: other splits can hold other images under the same names.
    roots = [*_split_folders(tree, top, split), *_split_folders(tree, top / "images", split)]
    roots += [top / "images", top / "data", top]
    if len(parts := path_parts(first_path)) > 1:
        roots.sort(key=lambda root: not tree.is_file(root.joinpath(*parts)))
    return list(filter(tree.is_folder, roots))


def _split_folders(tree: Tree, parent: Path, split: str) -> list[Path]:
    """For val.json, the folder may be called valid or val2017."""
    kind = split_kind(split)
    if not kind or tree.is_folder(parent / split):
        return [parent / split]
    alike = [name for name in tree.entries(parent) if split_kind(name) == kind]
    return [parent / alike[0]] if len(alike) == 1 else []


def locate(declared: list[str], existing: list[str]) -> dict[str, list[str]]:
    """For each declared path, the existing names that share the longest ending with it."""
    exact = set(existing)
    found = {path: [path] for path in declared if path in exact}
    if len(found) == len(declared):
        return found
    index = _NamesByEnding(declared, existing)
    claims: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for path in declared:
        score, found[path] = (1e9, found[path]) if path in found else index.best(path)
        if len(found[path]) == 1:
            claims[found[path][0]].append((score, path))
    # b/x.jpg must not pass for a/x.jpg, when that is declared as well.
    for rivals in claims.values():
        best = max(rivals)[0]
        found |= {path: [] for score, path in rivals if score < best}
    return found


class _NamesByEnding:
    def __init__(self, declared: list[str], existing: list[str]) -> None:
        self._by_ending: dict[_Parts, list[str]] = defaultdict(list)
        self._folders_here: set[str] = set()
        for name in sorted(existing):
            parts = _folded(name)
            self._folders_here.update(parts[:-1])
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(name)
        self._folders_declared = {part for path in declared for part in _folded(path)[:-1]}

    def best(self, path: str) -> tuple[float, list[str]]:
        # As written; as a URL; without the prefix that COCO's 2014 files had.
        for spelling in (path, unquote(path.split("?")[0]), re.sub(r"COCO_[a-z]+\d{4}_", "", path)):
            parts = _folded(spelling)
            for length in range(len(parts), 0, -1):
                if names := self._by_ending.get(parts[-length:]):
                    if len(names) == 1 and self._contradicts(parts, _folded(names[0]), length):
                        return 0, []
                    ending = composed("/".join(path_parts(spelling)[-length:]))
                    same_case = [name for name in names[:100] if composed(name).endswith(ending)]
                    return (length, same_case) if same_case else (length - 0.1, names[:100])
        return 0, []

    def _contradicts(self, ours: _Parts, theirs: _Parts, shared: int) -> bool:
        """Whether the folders in front of the shared ending are both of this data set."""
        if shared in (len(ours), len(theirs)):
            return False
        sides = (
            (ours[-shared - 1], self._folders_here),
            (theirs[-shared - 1], self._folders_declared),
        )
        return any(folder in known and not is_image_folder(folder) for folder, known in sides)


def _folded(path: str) -> _Parts:
    return tuple(path_parts(composed(path).casefold()))


class YamlFinder:
    """Finds the paths that a data.yaml states, wherever its author meant them to start."""

    def __init__(self, tree: Tree, file: Path, stated_root: str, given_root: Any) -> None:
        self.tree, self.file, self._stated_root = tree, file, stated_root
        here = Path(os.path.abspath(file)).parent
        self._plain_root = Path(os.path.abspath(given_root)) if given_root else here / stated_root
        self.bases = [self._plain_root] if given_root else self._likely_bases(here)

    def find(self, entry: str) -> Path | None:
        return next(filter(self._exists, self._candidates(entry)), None)

    def as_stated(self, entry: str) -> Path:
        return self._plain(self._plain_root / entry)

    def remarks(self, entry: str, place: Path) -> list[Problem]:
        if place == self.as_stated(entry):
            return []
        stated = os.path.join(self._stated_root, entry).replace(os.sep, "/")
        return [_replaced(self.file, stated, place)]

    def _likely_bases(self, here: Path) -> list[Path]:
        # YOLOv5, v6 and v7 keep the file in data/, and start its paths from the repository.
        scripts = ("train.py", "tools/train.py")
        is_in_repository = any(self.tree.is_file(here.parent / script) for script in scripts)
        starts = [here.parent, here] if is_in_repository else [here, here.parent]
        bases = [start / self._stated_root for start in starts]
        bases += [start / "datasets" / self._stated_root for start in starts]
        return [*bases, here] if self._is_data_sets_folder(here) else bases

    def _is_data_sets_folder(self, here: Path) -> bool:
        """A repository's data/ folder has images too, but those are its demo pictures."""
        if self.file.name in YAML_NAMES or [here.name] == path_parts(self._stated_root)[-1:]:
            return True
        return here.name != "data" or self.tree.is_folder(here / "labels")

    def _candidates(self, entry: str) -> Iterator[Path]:
        # Roboflow writes ../train/images for train/images; others write another machine's path.
        parts = path_parts(entry)
        is_telling = bool(parts) and ("." in parts[-1] or split_kind(parts[-1]) is not None)
        endings = ["/".join(parts), *_endings(parts, shortest=1 if is_telling else 2)]
        inside = Path(os.path.abspath(self.file)).parent
        yield self._plain(self.bases[0] / entry)
        if entry.startswith("../") and self.file.name in YAML_NAMES and inside in self.bases:
            yield inside / endings[0]
        for spelling in [entry, *filter(None, endings)]:
            yield from (self._plain(base / spelling) for base in self.bases)

    def _plain(self, path: Path) -> Path:
        return Path(_without_dots(path) if self.tree.is_local else os.path.abspath(path))

    def _exists(self, path: Path) -> bool:
        return self.tree.is_folder(path) or self.tree.is_file(path)


class ListedPath(NamedTuple):
    path: str  # as written
    file: str | None


class ListFinder:
    """Finds the file of each line of a list: from `roots`, the list's folder or the working one."""

    def __init__(self, tree: Tree, file: Path, roots: list[Path]) -> None:
        self._tree, self._file = tree, file
        bases = [*map(os.path.abspath, roots), os.path.dirname(os.path.abspath(file))]
        with suppress(FileNotFoundError):  # the working folder may have been deleted
            bases.append(os.getcwd())
        self.bases = list(dict.fromkeys(bases))
        self._suffixes_in = cache(self._image_suffixes)

    def find(self, line: str) -> ListedPath:
        """The path is the start of the line that names a file. Anything may follow it."""
        tree, bases = self._tree, self.bases
        ends = [found.end() for found in islice(IMAGE_SUFFIX.finditer(line), _MOST_WORDS)]
        if ends:
            starts, longer = [line[: ends[0]]], [line[:end] for end in [*ends[1:], len(line)]]
        else:
            gaps = [found.start() for found in islice(SEPARATOR.finditer(line), _MOST_WORDS)]
            starts, longer = [line, *(line[:end] for end in reversed(gaps) if end)], []
        for start in starts:
            suffixes = () if ends else self._suffixes_in(_folder_of(start.strip("\"'")))
            if file := find_listed(start, bases, suffixes, tree):
                return ListedPath(start, file)
        # A longer start counts only as it is written: its ending may be a second path, to a mask.
        for start in [*starts[:1], *longer]:
            for file in (os.path.join(base, start) for base in bases):
                if tree.is_file(file) or (tree.is_local and is_denied(file)):
                    return ListedPath(start, _without_dots(file))
        return ListedPath(starts[0].strip("\"'"), None)

    def remarks(self, lines: list[ListedPath]) -> list[Problem]:
        """Warns if a line was found only by its ending."""
        one_a_folder = {_folder_of(text): (text.strip("\"'"), file) for text, file in lines if file}
        for text, file in one_a_folder.values():
            stated = "/".join(path_parts(text)[:-1])
            is_as_stated = composed(_folder_of(file)).endswith(composed(stated))
            if not is_as_stated and not has_its_folder(text, self.bases, self._tree):
                return [_replaced(self._file, stated, _folder_of(file))]
        return []

    def _image_suffixes(self, folder: str) -> list[str]:
        """Gives a folder's suffixes as they are spelt, with PPM first and PNG, for masks, late."""
        names = (n for base in self.bases for n in self._tree.entries(os.path.join(base, folder)))
        used = {name[name.rfind(".") :] for name in names if suffix_of(name) in IMAGE_SUFFIXES}
        return sorted(used, key=lambda it: (it != ".ppm", not it.lower().startswith(".jp"), it))


def _replaced(file: Path, stated: str, place: StrPath) -> Problem:
    used = Path(os.path.relpath(place, os.path.abspath(file.parent))).as_posix()
    message = f"names {stated!r}, but {used!r} (relative to this file) is used in its place"
    hint = "If those are other images, correct the path, or give their folder with --images."
    return warning("path-replaced", file.name, message, hint)


def find_listed(
    line: str, bases: list[str], suffixes: Sequence[str], tree: Tree = DISK
) -> str | None:
    for spelling in _spellings(line, bases, suffixes, tree) if len(line) < _MAX_LINE else ():
        for base in bases:
            if tree.is_file(file := os.path.join(base, spelling)):
                return _without_dots(file)
    return None


def _spellings(line: str, bases: list[str], suffixes: Sequence[str], tree: Tree) -> Iterator[str]:
    """The whole line first: a path may hold spaces, and end in a number."""
    yield line
    unlabelled = re.sub(r"[\s,;]+[-\d]*[\s,;]*$", "", line)
    for text in dict.fromkeys([line, unlabelled]):
        text = text.strip("\"'").replace("\\", "/")
        yield from (text, composed(text), unicodedata.normalize("NFD", text))
        yield os.fsdecode(text.encode(errors="replace"))  # under a locale that is not UTF-8
        yield from (text + suffix for suffix in suffixes)
        if not has_its_folder(text, bases, tree):
            # Written on another machine. The last folder must agree: splits share file names.
            parts = path_parts(text)
            yield from _endings(parts, shortest=2)
            if len(parts) > 1 and not (len(parts) > 2 and split_kind(parts[-3])):
                yield f"../{parts[-2]}/{parts[-1]}"


def has_its_folder(line: str, bases: list[str], tree: Tree = DISK) -> bool:
    """Whether a line's folder exists. If so, a file of that name elsewhere is another file."""
    return any(tree.is_folder(os.path.join(base, _folder_of(line))) for base in bases)


def _folder_of(line: str) -> str:
    return os.path.dirname(line.replace("\\", "/"))


def _without_dots(path: StrPath) -> str:
    """Behind a link, `..` leads to the parent of its target."""
    folder, name = os.path.split(path)
    real_folder = os.path.realpath(folder) if ".." in folder else folder
    return os.path.abspath(os.path.join(real_folder, name))
