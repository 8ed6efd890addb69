"""Text lists: of images with perhaps a label behind each path, or of a model's classes."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from calibprep.problems import DataError, StrPath
from calibprep.problems.wording import some
from calibprep.sources.guessing.layout import split_kind
from calibprep.sources.guessing.paths import IMAGE_SUFFIX, SEPARATOR, ListedPath, ListFinder
from calibprep.sources.source import (
    IMAGE_SUFFIXES,
    ClassId,
    Source,
    Truth,
    class_number,
    composed,
    listed_twice,
    path_parts,
    suffix_of,
    unused_label,
)
from calibprep.sources.storage.tree import DISK, Tree, real_folders, source_in, text_in
from calibprep.system.files import MIB, Opened
from calibprep.system.text import read_text, split_lines

MAX_LIST_BYTES = 256 * MIB  # ImageNet's list has 50 MB
_MAX_NAMES_BYTES = 16 * MIB
_BLANKS = " \t\r\n\xa0\ufeff\u200b"
_DELIMITERS = "\t,;|"
# The headings of a column that holds labels, the surest first.
_LABEL_WORDS = (
    "label class target groundtruth gt text transcription words species breed diagnosis category"
).split()
_LABEL_HEADING = re.compile(rf"({'|'.join(_LABEL_WORDS)})s?(id|idx|index|name)?")
_BOX_NUMBERS = re.compile(r"[-+\d.eE]+([\s,;]+[-+\d.eE]+){3,}")
_UNLABELLED = ("", "-1", "?", "NA", "N/A", "n/a", "NaN", "nan")
_MOST_HEADER_ROWS = 20


def read_list(path: Path, tree: Tree = DISK) -> list[str]:
    """Reads the lines of a list that are not empty."""
    text = text_in(tree, path, MAX_LIST_BYTES)
    if "\0" in text:
        hint = "Give a folder, an archive, a video, a COCO file, a data.yaml or a text list."
        raise DataError("bad-list", path, "holds binary data, expected one path a line", hint)
    return [line for full in split_lines(text) if (line := full.strip().strip("\ufeff\u200b"))]


def read_class_names(path: StrPath) -> list[str]:
    """Reads a model's classes, one on each line. A blank line inside the file keeps its place."""
    text = read_text(path, _MAX_NAMES_BYTES)
    names = [line.strip(_BLANKS) for line in split_lines(text.strip(_BLANKS))]
    if names == [""]:
        found = "is empty"
    elif re.search(r"[\0-\x08]", text):
        found = "holds binary data"
    elif suffix_of(os.fspath(path)) in ("json", "yaml", "yml", "pbtxt", "xml"):
        found = "is not a plain text file"
    else:
        return [composed(name) for name in names]
    hint = "Write the model's class names in its own order, as in a labels.txt."
    raise DataError("bad-list", path, f"{found}, expected one class name on each line", hint)


def open_list(tree: Tree, path: Path, roots: list[Path], wants_truth: bool) -> tuple[Source, Path]:
    """Gives the source, and the folder that its names start from."""
    finder = ListFinder(tree, path, roots)
    texts = read_list(path, tree)
    lines = [finder.find(text) for text in texts]
    # A column before the path can also pass for a folder of another machine.
    if 2 * _count_found(lines) < len(lines) or finder.remarks(lines):
        by_column = [finder.find(_from_image_column(text)) for text in texts]
        lines = max(by_column, lines, key=_count_found)
    rows = list(zip(texts, lines, strict=True)) if wants_truth else []
    lines = [line for line in lines if line.file or not _is_remark(line.path)]
    files = [line.file for line in lines if line.file]
    if not files:
        likeliest = sorted(lines[:100], key=lambda line: not IMAGE_SUFFIX.search(line.path))
        example = f", such as {likeliest[0].path[:200]!r}" if lines else ""
        hint = "Start each line with a path: absolute, or from the list's folder or --images."
        raise DataError("no-images", path, f"names no file that exists{example}", hint)
    top = os.path.commonpath({os.path.dirname(file) for file in files})
    root = os.path.join(finder.bases[0] if Path(top).is_relative_to(finder.bases[0]) else top, "")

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
            message = "is in the list, but was not found"
            raise DataError("missing-file", name, message, "Correct that line of the list.")
        return present.open(name)

    source = replace(
        present,
        open=open_file,
        path_of=lambda name: None if name in absent else present.path_of(name),
        folders=real_folders(files) if tree.is_local else set(),
    )
    if wants_truth:
        table = [_Row(text, path, file and name_of(file)) for text, (path, file) in rows]
        try:
            source.truth = _truth_in(table)
        except DataError as cause:
            source = source.noting(replace(cause.problem, file=path.name, severity="warning"))
    if repeated := [name for name, count in uses.items() if count > 1]:
        source = source.noting(listed_twice(repeated))
    return source.noting(*finder.remarks(lines)), Path(root)


def _count_found(lines: list[ListedPath]) -> int:
    return sum(line.file is not None for line in lines)


def _from_image_column(line: str) -> str:
    """Finds the path in a row whose first column is something else, such as its number."""
    found = IMAGE_SUFFIX.search(line)
    return re.split(r"[,;\t|]|^\d+ ", line[: found.end()])[-1].strip() if found else line


def _is_remark(text: str) -> bool:
    """Whether a line is a comment, or a spreadsheet's empty row."""
    return text.startswith("#") or not SEPARATOR.sub("", text).strip('"')


def _below_header(lines: list[ListedPath]) -> list[ListedPath]:
    """The first lines are a header if they name no file, and look unlike the lines that do."""
    first_path = next(line.path for line in lines if line.file)

    def is_header(line: ListedPath) -> bool:
        if line.file or IMAGE_SUFFIX.search(line.path):
            return False
        if IMAGE_SUFFIX.search(first_path):
            return True
        telling = r"[\d/\\]"
        return bool(re.search(telling, first_path)) and not re.search(telling, line.path)

    return lines[next(place for place, line in enumerate(lines) if not is_header(line)) :]


class _Row(NamedTuple):
    text: str
    path: str  # as it stands in the text
    name: str | None  # the image's, if the row names one that exists


def _truth_in(rows: list[_Row]) -> Truth | None:
    """Reads a list's labels as text. It raises if what follows the paths is no label."""
    header = _header(rows)
    label_in = _label_reader(rows, *header) if header else _behind_path
    stated: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.name:
            stated[row.name] |= {label_in(row)} - set(_UNLABELLED)
    # An image that is listed with several labels has no one right answer.
    label_of = {name: min(labels) for name, labels in stated.items() if len(labels) == 1}
    texts = sorted(set(label_of.values()), key=lambda text: (class_number(text) or 0, text))
    if not header and not any(stated.values()):
        return None
    if 2 * len(label_of) < len(stated):
        raise _no_labels("gives most photos no label, or several")
    if all(map(_is_no_label, texts)) or (len(texts) > 1 and all(map(split_kind, texts))):
        raise _no_labels(f"has {texts[0][:40]!r} where a class or a text is expected")
    id_of: dict[str, ClassId] = {
        text: int(text) if text == str(class_number(text)) else text for text in texts
    }
    classes = {id: text for text, id in id_of.items()}
    return Truth("list", classes, label=lambda name: id_of.get(label_of.get(name, "")))


def _no_labels(found: str) -> DataError:
    hint = "To score a model, give each photo one label, in a column that is headed `label`."
    return DataError("annotations-unused", "", f"{found}, so no labels are read from it", hint)


def _label_reader(
    rows: list[_Row], delimiter: str, headings: dict[int, str]
) -> Callable[[_Row], str]:
    """In a table with headings, only they say which column holds labels."""

    def cells_of(row: _Row) -> dict[int, str]:
        return dict(enumerate(_cells(row.text, delimiter)))

    ranked = [
        (_LABEL_WORDS.index(found[1]), place)
        for place, heading in headings.items()
        if (found := _LABEL_HEADING.fullmatch(re.sub("[ _-]", "", heading.lower())))
    ]
    if ranked:
        column = min(ranked)[1]
        return lambda row: cells_of(row).get(column, "")

    def marked_class(row: _Row) -> str:
        """Roboflow and Kaggle write a column of 0 and 1 for each class."""
        cells = cells_of(row)
        marks = {heading: class_number(cells.get(at, "")) for at, heading in headings.items()}
        marked = [heading for heading, mark in marks.items() if mark != 0]
        return marked[0] if len(marked) == 1 and marks[marked[0]] == 1 else ""

    if len(headings) < 2 or not any(marked_class(row) for row in rows if row.name):
        raise _no_labels(f"has no label among its columns {some(headings.values())}")
    return marked_class


def _header(rows: list[_Row]) -> tuple[str, dict[int, str]] | None:
    """The delimiter and, by their places, the headings of the columns other than the paths."""
    first = next(row for row in rows if row.name)
    above = list(takewhile(lambda row: not row.name, rows[:_MOST_HEADER_ROWS]))
    for delimiter in _DELIMITERS:
        cells = _cells(first.text, delimiter)
        of_path = next((at for at, cell in enumerate(cells) if _bare_path(first) in cell), 0)
        for row in reversed(above):
            headings = _cells(row.text, delimiter)
            heading = headings[of_path] if of_path < len(headings) else ""
            is_missing_photo = IMAGE_SUFFIX.search(heading) or re.search(r"\d", heading)
            others = {at: text for at, text in enumerate(headings) if text and at != of_path}
            if heading and others and not is_missing_photo:
                return delimiter, others
    return None


def _bare_path(row: _Row) -> str:
    """A path without a suffix was found with whatever number followed it."""
    start, stem, _ = row.path.partition(PurePosixPath(row.name or "").stem)
    return (row.path if IMAGE_SUFFIX.search(row.path) else start + stem).strip("\"'")


def _behind_path(row: _Row) -> str:
    rest = row.text.partition(_bare_path(row))[2].lstrip("\"'").lstrip(" ")
    if not rest or rest[0] not in _DELIMITERS:
        return rest[1:-1] if re.fullmatch('"[^"]*"', rest) else rest
    cells = list(filter(None, _cells(rest, rest[0])))
    if len(cells) > 1:
        raise _no_labels("has several columns beside its paths, and no headings")
    return "".join(cells)


def _cells(text: str, delimiter: str) -> list[str]:
    if delimiter == "\t":  # such lists quote nothing, and a text may start with a quotation mark
        return [cell.strip() for cell in text.split("\t")]
    with suppress(csv.Error):
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _is_no_label(text: str) -> bool:
    """Whether a cell holds a mask's path, or boxes as numbers or JSON."""
    is_path = suffix_of(text) in {*IMAGE_SUFFIXES, "txt", "xml", "json", "npy"}
    return is_path or text.startswith(("[", "{")) or _BOX_NUMBERS.fullmatch(text) is not None
