"""Words of the commands that we print: for cmd on Windows, and for sh everywhere else.

Whatever a user's text holds, it arrives as one argument and the shell runs none of it.
"""

import os
import re
import shlex
import sys
import unicodedata


def shell_word(text: str) -> str:
    """Quotes text as one harmless word of a suggested command."""
    return _for_cmd(text) if sys.platform == "win32" else sh_word(text)


def shell_path(path: str | os.PathLike[str]) -> str:
    """Quotes a path as one harmless word, which no program takes for an option."""
    text = os.fspath(path)
    return shell_word(os.path.join(os.curdir, text) if text.startswith("-") else text)


def sh_word(text: str) -> str:
    """Quotes text for a command that is run on a Linux board, whichever system prints it."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def _for_cmd(text: str) -> str:
    if re.fullmatch(r"[\w+=:,./\\-]+", text):
        return text
    # cmd expands %NAME% even between quotes. With each percent sign outside them, it looks for
    # %"NAME"%, finds no such variable, and leaves the text alone.
    pieces = "".join(map(_typable, text)).split("%")
    return "%".join(_in_double_quotes(piece) if piece else "" for piece in pieces) or '""'


def _in_double_quotes(text: str) -> str:
    """A quote inside is doubled, and so is every backslash that comes to stand before a quote."""
    escaped = re.sub(r'\\+(?="|$)', r"\g<0>\g<0>", text).replace('"', '""')
    return f'"{escaped}"'


def _typable(character: str) -> str:
    """cmd has no escape for a control character, so it is spelt out and the user must mend it."""
    is_space = unicodedata.category(character) == "Zs"
    return character if character.isprintable() or is_space else ascii(character)[1:-1]
