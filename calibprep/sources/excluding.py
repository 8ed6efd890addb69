"""The patterns of --exclude."""

import fnmatch
import re
from collections.abc import Sequence

from calibprep.problems import Problem, warning
from calibprep.sources.source import Source, composed


class Exclusion:
    """A pattern is tried on a name, on its last part, and on each of its folders."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._matchers = {pattern: _compiled(pattern) for pattern in patterns}
        self._used: set[str] = set()

    def matches(self, name: str) -> bool:
        parts = composed(name).split("/")
        texts = [*parts, *("/".join(parts[:end]) for end in range(2, len(parts) + 1))]
        found = {pattern for pattern, rule in self._matchers.items() if any(map(rule.match, texts))}
        self._used |= found
        return bool(found)

    def applied(self, source: Source) -> Source:
        if not self._matchers:
            return source
        if source.clips:  # a video's own name stands for its frames
            return source.keeping(
                lambda name: not (self.matches(name) or self.matches(name.rpartition("#")[0]))
            )
        return source.keeping(lambda name: not self.matches(name))

    def warnings(self) -> list[Problem]:
        hint = "A pattern is tried on each file's path inside the source, its name and its folders."
        return [
            warning("exclude-unused", "", f"--exclude {pattern!r} matches no image or set", hint)
            for pattern in self._matchers
            if pattern not in self._used
        ]


def _compiled(pattern: str) -> re.Pattern[str]:
    """A name such as photo[1].jpg matches itself too."""
    plain = composed(pattern).removeprefix("./").rstrip("/")
    return re.compile(rf"{fnmatch.translate(plain)}|{re.escape(plain)}\Z")
