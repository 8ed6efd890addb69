"""A text file with one image path a line."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from calibprep.files import Opened, open_regular
from calibprep.problems import DataError, some, warning
from calibprep.sources.locating import composed, path_parts
from calibprep.sources.source import Source
from calibprep.text import MIB, read_text, split_lines

MAX_BYTES = 256 * MIB  # ImageNet's list has 50 MB
_MAX_LINE = 4096
_STEM_SUFFIXES = (".ppm", ".jpg", ".jpeg", ".png")


def read_list(path: Path) -> list[str]:
    """The lines that name something."""
    text = read_text(path, MAX_BYTES)
    if "\0" in text:
        hint = "Give a folder, an archive, a video, a COCO file, a data.yaml or a text list."
        raise DataError("bad-list", path, "holds binary data, expected one path a line", hint)
    return [line for full in split_lines(text) if (line := full.strip().strip("\ufeff\u200b"))]


def open_list(path: Path, roots: list[Path]) -> tuple[Source, Path]:
    """The source and its root. Lines start from `roots`, the list's or the working folder."""
    folder = os.path.dirname(os.path.abspath(path))
    bases = [*map(os.path.abspath, roots), folder, os.getcwd()]
    lines = [(line, find_listed(line, bases, _STEM_SUFFIXES)) for line in read_list(path)]
    lines = [(line, file) for line, file in lines if file or not line.startswith("#")]
    files = [file for _, file in lines if file]
    if not files:
        example = f", such as {lines[0][0][:200]!r}" if lines else ""
        hint = "A line is one image's path: absolute, from the list's folder, or from --images."
        raise DataError("no-images", path, f"names no file that exists{example}", hint)
    top = os.path.commonpath([os.path.dirname(file) for file in files])
    root = os.path.join(bases[0] if Path(top).is_relative_to(bases[0]) else top, "")
    file_of: dict[str, str | None] = {}
    repeated = []
    for line, file in lines:
        name = file[len(root) :].replace(os.sep, "/") if file else (path_parts(line) or [line])[-1]
        if file and file_of.get(name):
            repeated.append(name)
        while name in file_of and file_of[name] != file:  # a missing file's name is only a label
            name += " (again)"
        file_of[name] = file

    def open_file(name: str) -> Opened:
        if file := file_of[name]:
            return open_regular(file)
        raise DataError("missing-file", name, "is in the list, but not found", "Check the line.")

    note = warning("repeated-entry", "", f"listed twice, used once: {some(repeated)}")
    return Source(list(file_of), open_file, [note] if repeated else []), Path(root)


def find_listed(line: str, bases: list[str], suffixes: Sequence[str]) -> str | None:
    for spelling in _spellings(line, suffixes) if len(line) < _MAX_LINE else ():
        for base in bases:
            if os.path.isfile(file := os.path.join(base, spelling)):
                return os.path.normpath(file)
    return None


def _spellings(line: str, suffixes: Sequence[str]) -> Iterator[str]:
    """The whole line first: a path may hold spaces, and end in a number."""
    yield line
    unlabelled = re.sub(r"[\s,;]+[-\d]*[\s,;]*$", "", line)
    for text in dict.fromkeys([line, unlabelled]):
        text = text.strip("\"'").replace("\\", "/")
        yield from (text, composed(text), unicodedata.normalize("NFD", text))
        yield os.fsdecode(text.encode(errors="replace"))  # under a locale that is not UTF-8
        yield from (text + suffix for suffix in suffixes)
        # Written on another machine. The last folder must agree: splits often share file names.
        parts = path_parts(text)
        yield from ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
        if len(parts) > 1:
            yield f"../{parts[-2]}/{parts[-1]}"
