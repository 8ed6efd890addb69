"""Build and check INT8 calibration sets, quantize a model, and see what it has lost."""

from importlib import import_module
from typing import TYPE_CHECKING

from calibprep.problems import CalibprepError, CalibprepWarning, Problem
from calibprep.version import __version__

if TYPE_CHECKING:
    from calibprep.building.from_images import build
    from calibprep.building.from_samples import convert
    from calibprep.checking import report, validate
    from calibprep.comparison import compare
    from calibprep.matching import match
    from calibprep.quantization.quantizing import quantize
    from calibprep.recipes.geometry import Placement
    from calibprep.recipes.recipe import Recipe
    from calibprep.stream import BatchStream
    from calibprep.tensorrt.calibrating import calibrate
    from calibprep.tensorrt.calibrator import Calibrator

__all__ = [
    "BatchStream",
    "CalibprepError",
    "CalibprepWarning",
    "Calibrator",
    "Placement",
    "Problem",
    "Recipe",
    "__version__",
    "build",
    "calibrate",
    "compare",
    "convert",
    "match",
    "quantize",
    "report",
    "validate",
]

# Imported on first use, so that `calibprep --help` does not wait for NumPy.
_HOMES = {
    "BatchStream": "stream",
    "Calibrator": "tensorrt.calibrator",
    "Placement": "recipes.geometry",
    "Recipe": "recipes.recipe",
    "build": "building.from_images",
    "calibrate": "tensorrt.calibrating",
    "compare": "comparison",
    "convert": "building.from_samples",
    "match": "matching",
    "quantize": "quantization.quantizing",
    "report": "checking",
    "validate": "checking",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'calibprep' has no attribute {name!r}")
    return getattr(import_module(f"calibprep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
