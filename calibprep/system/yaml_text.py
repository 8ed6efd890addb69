"""YAML in which every value stays text: a class may be called `no` or `010`."""

from typing import Any

import yaml

from calibprep.problems import DataError, StrPath

MAX_DEPTH = 32


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Applies merge keys, which the base loader leaves alone."""
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if isinstance(other, dict):
                mapping = other | mapping
        return mapping


def parse_yaml(text: str, file: StrPath) -> dict[str, Any]:
    """Gives the file's top mapping, which is empty if it has none."""
    text = text.replace(":\xa0", ": ")  # as in text that was copied from a web page
    try:
        depth = 0
        for event in yaml.parse(text, _TextLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                message = f"is nested deeper than the limit of {MAX_DEPTH} levels"
                raise DataError("too-deep", file, message, "Check that it is the right file.")
        content = yaml.load(text, _TextLoader)
    except yaml.YAMLError as cause:
        message = f"is not valid YAML: {' '.join(str(cause).split())[:300]}"
        hint = "Indent with spaces, and put Windows paths in single quotes, not double ones."
        raise DataError("bad-yaml", file, message, hint) from cause
    return content if isinstance(content, dict) else {}
