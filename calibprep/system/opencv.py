"""OpenCV is optional, as its wheel would overwrite the one that a user or JetPack has."""

import io
import sys
import threading
from contextlib import redirect_stderr
from functools import cache
from typing import Any

_IMPORTING = threading.Lock()  # two threads would put back each other's sys.stderr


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
