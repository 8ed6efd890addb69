"""Other people's libraries: optional packages, OpenCV, and Pillow's process-wide setting."""

import io
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from calibprep.problems import UsageError

PACKAGES = {
    "heif": "pillow-heif",
    "litert": "ai-edge-litert",
    "onnx": "onnx onnxruntime",
    "remote": "fsspec s3fs",
    "video": "av",
}

_IMPORTING = threading.Lock()  # two threads would put back each other's sys.stderr

Result = TypeVar("Result")

_lock = threading.Lock()
_decoding_threads: list[int] = []


# Optional packages: a missing one is reported with its install command.


def install_hint(extra: str) -> str:
    return f"Run `pip install {PACKAGES[extra]}`, or install the extra calibprep[{extra}]."


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as cause:
        message = f"{purpose} needs {module}, which does not import ({cause})"
        raise UsageError(message, install_hint(extra)) from cause


# OpenCV is optional, as its wheel would overwrite the one that a user or JetPack has.


@cache
def opencv() -> Any:
    """Gives the user's cv2, or None. A cv2 that does not import leaves no trace."""
    # A cv2 that was built for NumPy 1 prints a page of tracebacks under NumPy 2.
    with _IMPORTING, redirect_stderr(io.StringIO()):
        search_path = list(sys.path)
        try:
            import cv2
        except Exception:  # a broken install raises more than ImportError
            _undo_failed_import(search_path)
            return None
    return cv2 if hasattr(cv2, "resize") else None


def _undo_failed_import(search_path: list[str]) -> None:
    """OpenCV's loader tidies up only when it succeeds.

    Its folder on the path would hide a user's modules named `config`, `data` or `utils`, and its
    mark would make the user's own `import cv2` fail for a false reason.
    """
    sys.path[:] = search_path
    vars(sys).pop("OpenCV_LOADER", None)


# Keeps Pillow's LOAD_TRUNCATED_IMAGES from our own decoding.
#
# Many libraries set it for the whole process. Pillow then fills a damaged file with black.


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
