"""A text file whose lines each start with an image's path, which a label may follow."""

import csv
import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import some
from calibprep.sources.guessing.paths import (
    _folder_of,
    find_listed,
    has_its_folder,
    without_dots,
)
from calibprep.sources.source import (
    IMAGE_SUFFIXES,
    ClassId,
    Source,
    Truth,
    class_number,
    composed,
    numbered_up_to,
    path_parts,
    suffix_of,
    unused_label,
)
from calibprep.sources.storage.disk import DISK, is_denied, real_folders
from calibprep.sources.storage.tree import Tree, source_in, text_in
from calibprep.system.files import MIB, Opened
from calibprep.system.text import split_lines

MAX_LIST_BYTES = 256 * MIB  # ImageNet's list has 50 MB
_MOST_WORDS = 8  # in a path that has no suffix to show where it ends
_STEM_SUFFIXES = (".ppm", ".jpg", ".jpeg", ".png")
_SEPARATOR = re.compile(r"[\s,;|]+")
_IMAGE_SUFFIX = re.compile(rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})(?=[\s,;|\"']|$)", re.IGNORECASE)

_DELIMITERS = "\t,;|"
_LABEL_HEADING = re.compile(r"(label|class|category|target)([ _]?(id|idx|index|name))?|text")
_NUMBERS = re.compile(r"[-+\d.eE\s,;]*\d[-+\d.eE\s,;]*")
_UNLABELLED = ("", "-1", "?", "NA", "N/A", "n/a", "NaN", "nan")
_MOST_HEADER_ROWS = 20


class _Line(NamedTuple):
    path: str  # as written
    file: str | None


def read_list(path: Path, tree: Tree = DISK) -> list[str]:
    """The lines that name something."""
    text = text_in(tree, path, MAX_LIST_BYTES)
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
        table = [_Row(text, path, file and name_of(file)) for text, (path, file) in rows]
        source.truth = _truth_in(table)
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


class _Row(NamedTuple):
    text: str
    path: str  # as it stands in the text
    name: str | None  # the image's, if the row names one that exists


def _truth_in(rows: list[_Row]) -> Truth | None:
    """Numbers are the model's indices. Names and texts are numbered in the alphabet's order."""
    heading = _label_heading(rows)
    stated: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.name:
            label = _cell(row.text, *heading) if heading else _behind_path(row)
            stated[row.name] |= {label} - set(_UNLABELLED)
    # An image that is listed with several labels has no one right answer.
    label_of = {name: min(labels) for name, labels in stated.items() if len(labels) == 1}
    if 2 * len(label_of) < len(stated):
        return None
    texts = sorted(set(label_of.values()))
    id_of = {text: number for text in texts if (number := class_number(text)) is not None}
    classes: dict[ClassId, str] = numbered_up_to(id_of.values())
    if len(id_of) < len(texts):
        if all(map(_is_no_label, texts)):
            return None
        id_of, classes = {text: id for id, text in enumerate(texts)}, dict(enumerate(texts))
    return Truth("list", classes, label=lambda name: id_of.get(label_of.get(name, "")))


def _label_heading(rows: list[_Row]) -> tuple[str, int] | None:
    """The delimiter and the place of the column that a row above the images calls the label."""
    for row in takewhile(lambda row: not row.name, rows[:_MOST_HEADER_ROWS]):
        for delimiter in _DELIMITERS:
            cells = _cells(row.text, delimiter)
            for place, cell in enumerate(cells):
                if len(cells) > 1 and _LABEL_HEADING.fullmatch(cell.lower()):
                    return delimiter, place
    return None


def _cell(text: str, delimiter: str, place: int) -> str:
    cells = _cells(text, delimiter)
    return cells[place] if place < len(cells) else ""


def _behind_path(row: _Row) -> str:
    """Of several columns without a heading, none is known to be the label."""
    rest = row.text.partition(row.path)[2].lstrip("\"' ")
    if not rest or rest[0] not in _DELIMITERS:
        return rest
    cells = list(filter(None, _cells(rest, rest[0])))
    return cells[0] if len(cells) == 1 else ""


def _cells(text: str, delimiter: str) -> list[str]:
    if delimiter == "\t":  # such lists quote nothing, and a text may start with a quotation mark
        return [cell.strip() for cell in text.split("\t")]
    with suppress(csv.Error):
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _is_no_label(text: str) -> bool:
    """A mask's path, a measurement, or boxes as numbers or JSON."""
    is_path = suffix_of(text) in {*IMAGE_SUFFIXES, "txt", "xml", "json", "npy"}
    return is_path or text.startswith(("[", "{")) or _NUMBERS.fullmatch(text) is not None
