"""The user's own preprocessing, in place of a recipe."""

from collections.abc import Callable
from typing import Any

import numpy as np

from calibprep.problems import DataError, Problem, UsageError, warning
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.sample_spec import SampleSpec
from calibprep.sets.manifest import input_of
from calibprep.system.arrays import Array, Sample
from calibprep.system.user_code import user_function

_CALLED_TWICE = 8  # images, as a random flip leaves every other one alone


class Transform:
    """Only ever called from the caller's own thread, one image after the other."""

    def __init__(self, function: Callable[[Any], Any], spec: SampleSpec) -> None:
        self._function, self._spec = user_function(function), spec
        self.name = self._function.name
        self._repeats_left = _CALLED_TWICE
        self.warnings: list[Problem] = []

    def __call__(self, pixels: Array, origin: str) -> Sample:
        sample = self._once(pixels, origin)
        if self._repeats_left:
            self._repeats_left -= 1
            again = self._once(pixels, origin)
            if not all(np.array_equal(sample[name], again[name]) for name in sample):
                message = "gave two different results when the transform was called twice"
                hint = (
                    "Calibrate with the preprocessing of inference, without random augmentations."
                )
                self.warnings.append(warning("random-transform", origin, message, hint))
                self._repeats_left = 0
        return sample

    def _once(self, pixels: Array, origin: str) -> Sample:
        from PIL import Image

        try:
            result = self._function(Image.fromarray(pixels))
        except MemoryError:
            raise
        except (Exception, SystemExit) as cause:
            message = f"the transform raised {type(cause).__name__}: {cause}"
            hint = "It gets an upright RGB PIL image. Nothing was written."
            raise DataError("transform-failed", origin, message, hint) from cause
        return self._spec.sample(result, origin)


def recipe_or_transform(given: object, spec: SampleSpec) -> tuple[Recipe | None, Transform | None]:
    """One of the two. A recipe's form is known at once, so it is fixed here."""
    if isinstance(given, Recipe):
        spec.fix([input_of(given, spec.name)], by_recipe=spec.name)
        return given, None
    if not callable(given) or isinstance(given, type):
        hint = "Give Recipe(...), Recipe.preset(name), Recipe.load(path), or your own function."
        raise UsageError(f"recipe is {given!r}, expected a Recipe or a transform", hint)
    return None, Transform(given, spec)
