"""Reads text files as Windows and editors save them, within limits."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from calibprep.problems import DataError, StrPath
from calibprep.system.files import read_bytes

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# Any bytes pass for Windows-1252, but no Western word has so many accents in a row.
_GARBLED = re.compile(r"[^\x00-\x7f\xa0\u2000-\u206f]{3}")


def decode_text(data: bytes, file: StrPath) -> str:
    """Decodes UTF-8, -16 or -32, with or without a byte order mark, or Windows-1252."""
    is_wide = 0 in data[:200]
    with suppress(UnicodeDecodeError):  # the detector takes some short UTF-8 lists for UTF-16
        if not is_wide:
            return data.decode().lstrip("\ufeff").rstrip("\x1a")  # `copy` ends files with Ctrl-Z
    from charset_normalizer import from_bytes

    # Lists and numbers look like noise to it, so it may refuse nothing for its looks.
    found = from_bytes(data, cp_isolation=_WIDE if is_wide else ["cp1252"], threshold=100).best()
    if found is None or (not is_wide and _GARBLED.search(str(found))):
        message = "is binary, or text in another encoding than UTF-8, -16, -32 or Windows-1252"
        hint = "If it is text, as in GBK or Shift JIS, save it again as UTF-8."
        raise DataError("unknown-encoding", file, message, hint)
    return str(found).lstrip("\ufeff").rstrip("\x1a")


def read_text(path: StrPath, limit: int) -> str:
    return decode_text(read_bytes(path, limit), path)


def split_lines(text: str) -> list[str]:
    """Splits at CR and LF only. `str.splitlines` splits at characters that a name may hold."""
    return re.split(r"\r\n|\r|\n", text)


def parse_json(text: str, file: StrPath) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise DataError("bad-json", file, f"has the key {key!r} twice", "Remove one of them.")
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as cause:
        raise json_error(cause, file) from cause


def json_error(cause: Exception, file: StrPath) -> DataError:
    if isinstance(cause, RecursionError):
        message = "is JSON nested deeper than Python's recursion limit, expected a few levels"
        return DataError("too-deep", file, message, "Check that it is the right file.")
    message = f"is not valid JSON: {cause}"
    if isinstance(cause, json.JSONDecodeError):
        near = cause.doc[max(0, cause.pos - 20) : cause.pos + 20]
        message = f"{message}, near {near!r}" if near.strip() else "is empty, expected JSON"
    hint = "It may be cut short. JSON has no comments, trailing commas, or single or curly quotes."
    return DataError("bad-json", file, message, hint)
