"""list.txt in the form that each tool reads. Their readers forgive nothing."""

import codecs
import os
from pathlib import Path

from calibprep.problems import Problem, UsageError, error
from calibprep.targets.table import Target

NAME = "list.txt"
_STEM_LENGTH = 6


def list_lines(target: Target, folder: Path, names: list[str]) -> list[str]:
    if target.lines == "absolute":
        return [os.path.join(os.path.realpath(folder), name) for name in names]
    return [name.rpartition(".")[0] for name in names] if target.lines == "stems" else names


def encode_list(target: Target, folder: Path, names: list[str]) -> bytes:
    lines = [os.fsencode(line) for line in list_lines(target, folder, names)]
    if faults := _line_faults(target, lines[0]):
        message = f"the list would name {os.fsdecode(lines[0])!r}, which {faults[0][1]}"
        raise UsageError(message, "Keep the set under a short path without spaces.", folder)
    return b"".join(line + b"\n" for line in lines)


def list_problems(target: Target, data: bytes, file: str) -> list[Problem]:
    """Every place where the tool would misread this list."""
    hint = "The tool reads the list byte for byte: one name a line, LF, no BOM, no blank line."
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        return [error("list-encoding", file, "is UTF-16, expected plain UTF-8", hint)]
    problems = []
    if data.startswith(codecs.BOM_UTF8):
        message = r"starts with a byte order mark (\xef\xbb\xbf)"
        problems.append(error("list-bom", file, message, hint))
    lines = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")
    for number, line in enumerate(lines, 1):
        shown = repr(os.fsdecode(line[:300]))
        faults = [("list-cr", "holds a carriage return")] if b"\r" in line else []
        faults += _line_faults(target, line.removesuffix(b"\r"))
        problems += [error(c, file, f"line {number}, {shown}, {text}", hint) for c, text in faults]
    return problems


def _line_faults(target: Target, line: bytes) -> list[tuple[str, str]]:
    if not line.strip():
        return [("list-blank-line", "is blank")]
    faults = []
    if target.lines == "stems" and len(line) != _STEM_LENGTH:
        expected = f"expected {_STEM_LENGTH}: the reader jumps {_STEM_LENGTH + 1} bytes an image"
        faults.append(("list-name-length", f"is {len(line)} bytes long, {expected}"))
    if target.lines == "stems" and line.lower().endswith(b".ppm"):
        faults.append(("list-suffix", "ends in .ppm, which the reader adds itself"))
    if target.lines == "absolute" and not os.path.isabs(line.rpartition(b":=")[2]):
        faults.append(("list-path", "is no absolute path, so it depends on the working folder"))
    if line != line.strip() or b"\n" in line or (target.splits_at_spaces and len(line.split()) > 1):
        faults.append(("list-space", "holds white space that the tool misreads"))
    if target.longest_line and len(line) > target.longest_line:
        faults.append(("list-name-length", f"is over the tool's {target.longest_line} bytes"))
    return faults
