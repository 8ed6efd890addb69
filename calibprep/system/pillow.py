"""Keeps Pillow's LOAD_TRUNCATED_IMAGES from our own decoding.

Many libraries set it for the whole process. Pillow then fills a damaged file with black.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.Lock()
_decoding_threads: list[int] = []


class _TrueForOtherThreads:
    """Stands in for True while we decode, and is still true for the program's own threads."""

    def __bool__(self) -> bool:
        return threading.get_ident() not in _decoding_threads


def strictly(decode: Callable[[], Result]) -> Result:
    """Decodes with the setting off, and again if a transform has set it in the meantime."""
    import PIL.ImageFile

    settings: Any = PIL.ImageFile
    while True:
        with _lock:
            _decoding_threads.append(threading.get_ident())
            if settings.LOAD_TRUNCATED_IMAGES:
                # A new one each time, so that the other decoding threads notice the change.
                settings.LOAD_TRUNCATED_IMAGES = _TrueForOtherThreads()
            at_the_start = settings.LOAD_TRUNCATED_IMAGES
        try:
            result = decode()
            if settings.LOAD_TRUNCATED_IMAGES is at_the_start:
                return result
        finally:
            with _lock:
                _decoding_threads.remove(threading.get_ident())
                is_stand_in = isinstance(settings.LOAD_TRUNCATED_IMAGES, _TrueForOtherThreads)
                if is_stand_in and not _decoding_threads:
                    settings.LOAD_TRUNCATED_IMAGES = True
