"""Pieces of messages. Users' text stays text in them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

_FRACTIONS = {1 / 255: "1/255", 2 / 255: "2/255", 1 / 128: "1/128", 1 / 256: "1/256"}


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(choices), cutoff=cutoff)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else ""


def where(file: str, index: int | None) -> str:
    return file if index is None else f"{file}[{index}]"


def some(names: Collection[object], most: int = 5) -> str:
    shown = ", ".join(str(name) for name, _ in zip(names, range(most), strict=False))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def percent(part: float, whole: float = 1) -> str:
    """Never 100% or 0% for what is only nearly so."""
    share = part / whole
    shown = round(100 * share)
    if shown == 100 and share < 1:
        return f"{math.floor(1000 * share) / 10}%"
    return f"{math.ceil(1000 * share) / 10}%" if shown == 0 < share else f"{shown}%"


def dimensions(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape))


def visible(text: str) -> str:
    """Spell out control and invisible characters, which a terminal would act on or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spell(value: Any) -> str:
    """A field's value as its flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(spell, value[:1] if len(set(value)) == 1 else value))
    if isinstance(value, float):
        return _FRACTIONS.get(value) or repr(value).removesuffix(".0")
    return "none" if value is None else str(value).lower()
