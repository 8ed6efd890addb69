"""Optional packages: a missing one is reported with its install command."""

from importlib import import_module
from typing import Any

from calibprep.problems import UsageError

PACKAGES = {
    "heif": "pillow-heif",
    "litert": "ai-edge-litert",
    "onnx": "onnx onnxruntime",
    "remote": "fsspec s3fs",
    "video": "av",
}


def install_hint(extra: str) -> str:
    return f"Run `pip install {PACKAGES[extra]}`, or install the extra calibprep[{extra}]."


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as cause:
        message = f"{purpose} needs {module}, which does not import ({cause})"
        raise UsageError(message, install_hint(extra)) from cause
