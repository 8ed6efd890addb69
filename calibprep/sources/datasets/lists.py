"""A text file whose lines each start with an image's path, which a label may follow."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from calibprep.problems import DataError, Problem, StrPath, warning
from calibprep.problems.wording import some
from calibprep.sources.guessing.layout import split_kind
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
    path_parts,
    suffix_of,
    unused_label,
)
from calibprep.sources.storage.disk import DISK, is_denied, real_folders
from calibprep.sources.storage.tree import Tree, source_in, text_in
from calibprep.system.files import MIB, Opened
from calibprep.system.text import read_text, split_lines

MAX_LIST_BYTES = 256 * MIB  # ImageNet's list has 50 MB
_MAX_NAMES_BYTES = 16 * MIB
_BLANKS = " \t\r\n\xa0\ufeff\u200b"
_MOST_WORDS = 8  # in a path that has no suffix to show where it ends
_USUAL_SUFFIXES = ".ppm .jpg .jpeg .png .bmp .tif .tiff .webp"
_STEM_SUFFIXES = f"{_USUAL_SUFFIXES} {_USUAL_SUFFIXES.upper()}".split()
_SEPARATOR = re.compile(r"[\s,;|]+")
_IMAGE_SUFFIX = re.compile(rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})(?=[\s,;|\"']|$)", re.IGNORECASE)

_DELIMITERS = "\t,;|"
# The headings of a column that holds labels, the surest first.
_LABEL_WORDS = (
    "label class target groundtruth gt text transcription words species breed diagnosis category"
).split()
_LABEL_HEADING = re.compile(rf"({'|'.join(_LABEL_WORDS)})s?(id|idx|index|name)?")
_BOX_NUMBERS = re.compile(r"[-+\d.eE]+([\s,;]+[-+\d.eE]+){3,}")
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
        try:
            source.truth = _truth_in(table)
        except DataError as cause:
            source = source.noting(replace(cause.problem, file=path.name, severity="warning"))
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
    """Labels stay text. Raises if something follows the paths that cannot serve as labels."""
    label_in = _label_reader(rows)
    stated: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.name:
            stated[row.name] |= {label_in(row)} - set(_UNLABELLED)
    # An image that is listed with several labels has no one right answer.
    label_of = {name: min(labels) for name, labels in stated.items() if len(labels) == 1}
    texts = sorted(set(label_of.values()), key=lambda text: (class_number(text) or 0, text))
    if not any(stated.values()):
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


def _label_reader(rows: list[_Row]) -> Callable[[_Row], str]:
    """In a table with headings, only they say which column holds labels."""
    if not (header := _header(rows)):
        return _behind_path
    delimiter, headings = header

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
    values = {cells_of(row).get(place) for row in rows if row.name for place in headings}
    if len(headings) < 2 or not values <= {"0", "1", "0.0", "1.0"}:
        raise _no_labels(f"has only the headings {some(headings.values())} beside its paths")

    def marked_class(row: _Row) -> str:
        """Roboflow and Kaggle write a column of 0 and 1 for each class."""
        cells = cells_of(row)
        marked = [heading for place, heading in headings.items() if float(cells[place])]
        return marked[0] if len(marked) == 1 else ""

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
            is_missing_photo = _IMAGE_SUFFIX.search(heading) or re.search(r"\d", heading)
            others = {at: text for at, text in enumerate(headings) if text and at != of_path}
            if heading and others and not is_missing_photo:
                return delimiter, others
    return None


def _bare_path(row: _Row) -> str:
    """A path without a suffix was found with whatever number followed it."""
    start, stem, _ = row.path.partition(PurePosixPath(row.name or "").stem)
    return (row.path if _IMAGE_SUFFIX.search(row.path) else start + stem).strip("\"'")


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
    """A mask's path, or boxes as numbers or JSON."""
    is_path = suffix_of(text) in {*IMAGE_SUFFIXES, "txt", "xml", "json", "npy"}
    return is_path or text.startswith(("[", "{")) or _BOX_NUMBERS.fullmatch(text) is not None
