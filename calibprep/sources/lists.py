"""A text file whose lines each start with an image's path."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from calibprep.problems import DataError, Problem, StrPath, warning
from calibprep.problems.wording import some
from calibprep.sources.folder import DISK, is_denied, real_folders
from calibprep.sources.label_column import Row, truth_in
from calibprep.sources.layout import split_kind
from calibprep.sources.locating import composed, path_endings, path_parts, unused_label
from calibprep.sources.source import IMAGE_SUFFIXES, Source
from calibprep.sources.tree import Tree, source_in, text_in
from calibprep.system.files import MIB, Opened
from calibprep.system.text import split_lines

MAX_BYTES = 256 * MIB  # ImageNet's list has 50 MB
_MAX_LINE = 4096
_MOST_WORDS = 8  # in a path that has no suffix to show where it ends
_STEM_SUFFIXES = (".ppm", ".jpg", ".jpeg", ".png")
_SEPARATOR = re.compile(r"[\s,;|]+")
_IMAGE_SUFFIX = re.compile(rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})(?=[\s,;|\"']|$)", re.IGNORECASE)


class _Line(NamedTuple):
    path: str  # as written
    file: str | None


def read_list(path: Path, tree: Tree = DISK) -> list[str]:
    """The lines that name something."""
    text = text_in(tree, path, MAX_BYTES)
    if "\0" in text:
        hint = "Give a folder, an archive, a video, a COCO file, a data.yaml or a text list."
        raise DataError("bad-list", path, "holds binary data, expected one path a line", hint)
    return [line for full in split_lines(text) if (line := full.strip().strip("\ufeff\u200b"))]


def open_list(tree: Tree, path: Path, roots: list[Path], wants_truth: bool) -> tuple[Source, Path]:
    """The source and its root. Lines start from `roots`, the list's or the working folder."""
    bases = [*map(os.path.abspath, roots), os.path.dirname(os.path.abspath(path))]
    with suppress(FileNotFoundError):  # the working folder may have been deleted
        bases.append(os.getcwd())
    bases = list(dict.fromkeys(bases))
    texts = read_list(path, tree)
    lines = [_understood(text, bases, tree) for text in texts]
    if 2 * _count_found(lines) < len(lines):
        by_column = [_understood(_from_image_column(text), bases, tree) for text in texts]
        lines = max(lines, by_column, key=_count_found)
    rows = list(zip(texts, lines, strict=True)) if wants_truth else []
    lines = [line for line in lines if line.file or not _is_remark(line.path)]
    files = [line.file for line in lines if line.file]
    if not files:
        likeliest = sorted(lines[:100], key=lambda line: not _IMAGE_SUFFIX.search(line.path))
        example = f", such as {likeliest[0].path[:200]!r}" if lines else ""
        hint = "A line starts with a path: absolute, from the list's folder, or from --images."
        raise DataError("no-images", path, f"names no file that exists{example}", hint)
    top = os.path.commonpath({os.path.dirname(file) for file in files})
    root = os.path.join(bases[0] if Path(top).is_relative_to(bases[0]) else top, "")

    def name_of(file: str) -> str:
        return file[len(root) :].replace(os.sep, "/")

    uses = Counter(map(name_of, files))
    absent: set[str] = set()
    names = list(uses)
    for text in dict.fromkeys(line.path for line in _below_header(lines) if not line.file):
        names.append(unused_label("/".join(path_parts(text)[-2:]) or text, uses, absent))
        absent.add(names[-1])
    present = source_in(tree, root, names)

    def open_file(name: str) -> Opened:
        if name in absent:
            message = "is in the list, but not found"
            raise DataError("missing-file", name, message, "Check the line.")
        return present.open(name)

    source = replace(
        present,
        open=open_file,
        path_of=lambda name: None if name in absent else present.path_of(name),
        folders=real_folders(files) if tree.is_local else set(),
    )
    if wants_truth:
        table = [Row(text, path, file and name_of(file)) for text, (path, file) in rows]
        source.truth = truth_in(table)
    if repeated := [name for name, count in uses.items() if count > 1]:
        message = f"listed twice, used once: {some(repeated)}"
        source = source.noting(warning("repeated-entry", "", message))
    return source.noting(*_replaced(lines, bases, tree, path)), Path(root)


def _count_found(lines: list[_Line]) -> int:
    return sum(line.file is not None for line in lines)


def _replaced(lines: list[_Line], bases: list[str], tree: Tree, path: Path) -> list[Problem]:
    """A word about a line that was found only by its ending."""
    one_a_folder = {_folder_of(text): (text, file) for text, file in lines if file}
    for text, file in one_a_folder.values():
        stated = "/".join(path_parts(text.strip("\"'"))[:-1])
        is_as_stated = composed(_folder_of(file)).endswith(composed(stated))
        if not is_as_stated and not has_its_folder(text.strip("\"'"), bases, tree):
            used = Path(os.path.relpath(_folder_of(file), os.path.abspath(path.parent))).as_posix()
            message = f"names the folder {stated!r}; seen from the list, {used!r} is used for it"
            hint = "If those are other images, correct the list's paths."
            return [warning("path-replaced", path.name, message, hint)]
    return []


def _understood(line: str, bases: list[str], tree: Tree) -> _Line:
    """The path is the start of the line that names a file. Anything may follow it."""
    ends = [found.end() for found in islice(_IMAGE_SUFFIX.finditer(line), _MOST_WORDS)]
    if ends:
        starts, longer = [line[: ends[0]]], [line[:end] for end in [*ends[1:], len(line)]]
    else:
        gaps = [found.start() for found in islice(_SEPARATOR.finditer(line), _MOST_WORDS)]
        starts, longer = [line, *(line[:end] for end in reversed(gaps) if end)], []
    for start in starts:
        if file := find_listed(start, bases, _STEM_SUFFIXES, tree):
            return _Line(start, file)
    # A longer start counts only as it is written: its ending may be a second path, to a mask.
    for start in [*starts[:1], *longer]:
        for file in (os.path.join(base, start) for base in bases):
            if tree.is_file(file) or (tree.is_local and is_denied(file)):
                return _Line(start, without_dots(file))
    return _Line(starts[0].strip("\"'"), None)


def _from_image_column(line: str) -> str:
    """For a table whose first column is something else, such as a row's number."""
    found = _IMAGE_SUFFIX.search(line)
    return re.split(r"[,;\t|]|^\d+ ", line[: found.end()])[-1].strip() if found else line


def _is_remark(text: str) -> bool:
    """A comment, or a spreadsheet's empty row."""
    return text.startswith("#") or not _SEPARATOR.sub("", text).strip('"')


def _below_header(lines: list[_Line]) -> list[_Line]:
    """The first lines are a header if they name no file, and look unlike the lines that do."""
    first_path = next(line.path for line in lines if line.file)

    def is_header(line: _Line) -> bool:
        if line.file or _IMAGE_SUFFIX.search(line.path):
            return False
        if _IMAGE_SUFFIX.search(first_path):
            return True
        telling = r"[\d/\\]"
        return bool(re.search(telling, first_path)) and not re.search(telling, line.path)

    return lines[next(place for place, line in enumerate(lines) if not is_header(line)) :]


def find_listed(
    line: str, bases: list[str], suffixes: Sequence[str], tree: Tree = DISK
) -> str | None:
    for spelling in _spellings(line, bases, suffixes, tree) if len(line) < _MAX_LINE else ():
        for base in bases:
            if tree.is_file(file := os.path.join(base, spelling)):
                return without_dots(file)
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
            yield from path_endings(parts, shortest=2)
            if len(parts) > 1 and not (len(parts) > 2 and split_kind(parts[-3])):
                yield f"../{parts[-2]}/{parts[-1]}"


def has_its_folder(line: str, bases: list[str], tree: Tree = DISK) -> bool:
    """If so, a file of that name elsewhere is another file."""
    return any(tree.is_folder(os.path.join(base, _folder_of(line))) for base in bases)


def _folder_of(line: str) -> str:
    return os.path.dirname(line.replace("\\", "/"))


def without_dots(path: StrPath) -> str:
    """Behind a link, `..` leads to the parent of its target."""
    folder, name = os.path.split(path)
    real_folder = os.path.realpath(folder) if ".." in folder else folder
    return os.path.abspath(os.path.join(real_folder, name))
