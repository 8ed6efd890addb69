"""The labels in a list of images: `cat/1.jpg 281`, or a table's column."""

import csv
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from calibprep.sources.source import (
    IMAGE_SUFFIXES,
    ClassId,
    Truth,
    class_number,
    numbered_up_to,
    suffix_of,
)

_DELIMITERS = "\t,;|"
_LABEL_HEADING = re.compile(r"(label|class|category|target)([ _]?(id|idx|index|name))?|text")
_NUMBERS = re.compile(r"[-+\d.eE\s,;]*\d[-+\d.eE\s,;]*")
_UNLABELLED = ("", "-1")


class Row(NamedTuple):
    text: str
    path: str  # as it stands in the text
    name: str | None  # the image's, if the row names one that exists


def truth_in(rows: list[Row]) -> Truth | None:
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


def _label_heading(rows: list[Row]) -> tuple[str, int] | None:
    """The delimiter and the place of the column that the first row calls the label."""
    for delimiter in _DELIMITERS if not rows[0].name else "":
        for place, cell in enumerate(_cells(rows[0].text, delimiter)):
            if _LABEL_HEADING.fullmatch(cell.lower()):
                return delimiter, place
    return None


def _cell(text: str, delimiter: str, place: int) -> str:
    cells = _cells(text, delimiter)
    return cells[place] if place < len(cells) else ""


def _behind_path(row: Row) -> str:
    """Of several columns without a heading, none is known to be the label."""
    rest = row.text.partition(row.path)[2].lstrip("\"' ")
    if not rest or rest[0] not in _DELIMITERS:
        return rest
    cells = list(filter(None, _cells(rest, rest[0])))
    return cells[0] if len(cells) == 1 else ""


def _cells(text: str, delimiter: str) -> list[str]:
    quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    with suppress(csv.Error):
        cells = next(
            csv.reader([text], delimiter=delimiter, quoting=quoting, skipinitialspace=True)
        )
        return [cell.strip() for cell in cells]
    return []


def _is_no_label(text: str) -> bool:
    """A mask's path, a measurement, or boxes as numbers or JSON."""
    is_path = suffix_of(text) in {*IMAGE_SUFFIXES, "txt", "xml", "json", "npy"}
    return is_path or text.startswith(("[", "{")) or _NUMBERS.fullmatch(text) is not None
