"""Where images come from: names and bytes, and what a data set says of them.

`storage` finds bytes, `datasets` reads annotations, and `guessing` has all that is inferred from
names and looks. Other parts import from here and from `source`.
"""

from typing import Any

from calibprep.sources.datasets.lists import MAX_LIST_BYTES, read_list
from calibprep.sources.guessing.paths import find_listed, has_its_folder
from calibprep.sources.source import Narrowing, Source
from calibprep.sources.storage.tree import is_our_set

__all__ = [
    "MAX_LIST_BYTES",
    "Narrowing",
    "as_list",
    "find_listed",
    "has_its_folder",
    "is_our_set",
    "open_sources",
    "read_list",
]


def open_sources(given: Any, narrowing: Narrowing) -> Source:
    """Opens one source or several: paths, URLs or pycocotools `COCO` objects."""
    from calibprep.sources.opening import open_all  # reading a stored set needs none of it

    return open_all(as_list(given), narrowing)


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    is_one = isinstance(given, str | bytes | dict) or not hasattr(given, "__iter__")
    return [given] if is_one else list(given)
