"""Finds the files that annotations name, however the machine that wrote them spelt the paths."""

import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from urllib.parse import unquote


def path_parts(path: str) -> list[str]:
    return [part for part in re.split(r"[\\/]|\?d=", path) if part not in ("", ".", "..")]


def locate(declared: list[str], existing: list[str]) -> dict[str, list[str]]:
    """For each declared path, the existing names that share the longest ending with it."""
    exact = set(existing)
    found = {path: [path] for path in declared if path in exact}
    if len(found) == len(declared):
        return found
    by_file_name = defaultdict(list)
    for name in existing:
        by_file_name[_folded(name.rpartition("/")[2])].append(name)
    claims: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for path in declared:
        score, found[path] = (1e9, found[path]) if path in found else _best(path, by_file_name)
        if len(found[path]) == 1:
            claims[found[path][0]].append((score, path))
    # b/x.jpg must not pass for a/x.jpg, when that is declared as well.
    for rivals in claims.values():
        best = max(rivals)[0]
        found |= {path: [] for score, path in rivals if score < best}
    return found


def _best(path: str, by_file_name: dict[str, list[str]]) -> tuple[float, list[str]]:
    # As written; as a URL; without the prefix that COCO's 2014 files had.
    for spelling in (path, unquote(path.split("?")[0]), re.sub(r"COCO_[a-z]+\d{4}_", "", path)):
        parts = path_parts(spelling)
        if parts and (names := by_file_name.get(_folded(parts[-1]))):
            scores = [_shared_ending(parts, name.split("/")) for name in names]
            best = max(scores)
            return best, sorted(n for n, score in zip(names, scores, strict=True) if score == best)
    return 0, []


def _shared_ending(ours: list[str], theirs: list[str]) -> float:
    """The number of shared last parts; a difference in letter case costs a little."""
    score = 0.0
    for one, other in zip(reversed(ours), reversed(theirs), strict=False):
        if _folded(one) != _folded(other):
            break
        score += 1 if composed(one) == composed(other) else 0.99
    return score


def composed(text: str) -> str:
    """One spelling: macOS splits accents off, and an ASCII locale leaves UTF-8 as escapes."""
    if text.isascii():
        return text
    with suppress(UnicodeError):
        text = text.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", text)


def _folded(text: str) -> str:
    return composed(text).casefold()
