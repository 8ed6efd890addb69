"""Makes samples of one form from whatever a transform or an iterable gives, and of constants."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from calibprep.formats.onnx_tensor import DTYPES
from calibprep.models.model import ModelInput, inputs_at
from calibprep.problems import (
    DataError,
    Problem,
    StrPath,
    UsageError,
    error,
    one_of,
    warning,
    whole_number,
)
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.values import layout_of
from calibprep.sets.manifest import Manifest
from calibprep.system.arrays import UNNAMED, Array, Input, Sample

_IMAGE_NAME = "images"  # beside constants, where neither the user nor a model names it


class Shaping:
    """The first sample fixes the names, shapes and dtypes of all.

    `extra` holds the constants for other inputs, and `name` is that of an unnamed array.
    `like` is a set that is being built again. Without a model, it gives the inputs' order and form.
    """

    def __init__(
        self,
        extra: Any,
        model: Sequence[ModelInput],
        name: str | None,
        like: Manifest | None = None,
    ) -> None:
        if not isinstance(extra, Mapping | None):
            raise UsageError(f"extra is a {type(extra).__name__}, expected a dict by input name")
        self.model, self._known = model, {each.name: each for each in model or _inputs_of(like)}
        extra = {**(like.constants if like else {}), **(extra or {})}
        self.constants = {key: self._constant(key, value) for key, value in extra.items()}
        unfilled = [each for each in self._known if each not in self.constants]
        if name is None and len(unfilled) == 1:
            name = unfilled[0]
        self.asked_name = name  # which the user or the model gives to the image's input
        has_default_name = self.constants and (not model or _IMAGE_NAME in unfilled)
        self.name = name or (_IMAGE_NAME if has_default_name else UNNAMED)
        self.inputs: list[Input] = []
        self._first: set[tuple[str, tuple[int, ...], str]] = set()
        self.warnings: list[Problem] = []

    def fix(self, made: list[Input], by_recipe: str | None = None) -> None:
        """Settle the inputs: these and the constants, in the model's order."""
        if twice := [each.name for each in made if each.name in self.constants]:
            raise UsageError(f"the input {twice[0]!r} has both samples and a constant", "Drop one.")
        inputs = [*made, *(form_of(name, array) for name, array in self.constants.items())]
        for problem in model_problems(inputs, self.model, by_recipe):
            if problem.severity == "error":
                raise UsageError(problem.message, problem.hint, problem.file)
            self.warnings.append(problem)
        if doubles := [each.name or "the samples" for each in inputs if each.dtype == "float64"]:
            message = f"float64 is stored for {some(doubles)}, but models take float32"
            self.warnings.append(warning("wrong-dtype", "", message, "Cast with astype."))
        places = {name: place for place, name in enumerate(self._known)}
        self.inputs = sorted(inputs, key=lambda each: places.get(each.name, len(places)))

    def check_batch_size(self, size: int) -> None:
        """Once the inputs are fixed. Another input may fix what the image's leaves open."""
        filled = {each.name for each in self.inputs}
        for each in self.model:
            if each.name in filled and each.batch_size not in (None, size):
                message = f"the batch size is {size}, but its {each}"
                raise UsageError(message, f"Give --batch-size {each.batch_size}.", each.model)

    def sample(self, given: Any, origin: str) -> Sample:
        """`origin` is what an error calls it."""
        named = dict(given) if isinstance(given, Mapping) else {self.name: given}
        if not named or not all(isinstance(name, str) for name in named):
            raise _bad_sample(origin, f"has the keys {list(named)}, expected the inputs' names")
        arrays = self._unbatched({name: _numbers(named[name], origin) for name in named})
        found = {form_of(name, array)[:3] for name, array in arrays.items()}
        if not self.inputs:
            self._first = found
            self.fix([form_of(name, array) for name, array in arrays.items()])
        if found != self._first:
            message = f"gives {_in_words(found)}, but the first sample is {_in_words(self._first)}"
            raise _bad_sample(origin, message)
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                message = f"gives NaN or infinity{f' for {name}' if name else ''}"
                raise DataError("not-finite", origin, message, "Look for a division by zero.")
        return arrays | self.constants

    def _unbatched(self, arrays: Sample) -> Sample:
        """An image with a fourth axis of 1 shows that all the arrays are a batch of one."""
        shows_a_batch = any(a.ndim > 3 and len(a) == 1 for a in arrays.values())

        def is_a_batch(name: str, array: Array) -> bool:
            if array.shape[:1] != (1,):
                return False
            known = self._known.get(name)
            return array.ndim == len(known.shape) if known else shows_a_batch

        return {n: array[0, ...] if is_a_batch(n, array) else array for n, array in arrays.items()}

    def _constant(self, name: str, value: Any) -> Array:
        try:
            array = _numbers(value, name)
        except DataError as cause:
            raise UsageError(f"the extra input {name!r} {cause.problem.message}") from cause
        if not np.isfinite(array).all():
            raise UsageError(f"the extra input {name!r} holds NaN or infinity")
        if self.model or name in self._known:
            return _in_form_of(self._known[one_of("the extra input", name, self._known)], array)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        return array[0] if array.ndim > 1 and len(array) == 1 else array


def _inputs_of(content: Manifest | None) -> list[ModelInput]:
    """Those of a model that a set would suit."""
    inputs = content.inputs if content else []
    return [ModelInput("", each.name, (None, *each.shape), each.dtype) for each in inputs]


def _in_form_of(wanted: ModelInput, numbers: Array) -> Array:
    """One sample's array for a model's input. A single number fills it."""
    shape = [side or -1 for side in wanted.shape[1:]]
    fills_it = numbers.size == 1 and -1 not in shape
    with suppress(ValueError, TypeError), np.errstate(all="ignore"):
        shaped = np.broadcast_to(numbers.item(), shape) if fills_it else numbers.reshape(shape)
        result: Array = shaped.astype(wanted.dtype)
        rounding = 1e-3 if result.dtype.kind == "f" else 0
        if wanted.shape and np.allclose(result, shaped, rtol=rounding):
            return result
    message = f"the {wanted}, which {some(numbers.ravel().tolist(), 8)} cannot fill"
    hint = "Give one sample's numbers. The input's first axis must be the batch."
    raise UsageError(message, hint, wanted.model)


def shaping_for(extra: Any, model: StrPath | None, name: str | None) -> Shaping:
    return Shaping(extra, inputs_at(model), name)


def batch_size_for(model: Sequence[ModelInput], size: int | None) -> int | None:
    """The given size, which must suit the model, or else the model's own."""
    if size is not None:
        size = whole_number("the batch size", size, 1)
    if image := max(model, key=lambda each: len(each.shape), default=None):
        image.check("--batch-size", size, image.batch_size)
    return size or (image.batch_size if image else None)


def form_of(name: str, array: Array) -> Input:
    layout = layout_of(array.shape) if array.ndim == 3 else None
    return Input(name, array.shape, array.dtype.name, layout)


def model_problems(
    inputs: list[Input], model: Sequence[ModelInput], by_recipe: str | None = None
) -> list[Problem]:
    """Where samples of this form do not suit a model. A recipe's pixels may get values later."""
    if not model:
        return []
    by_name, path, problems = {each.name: each for each in model}, model[0].model, []
    if len(model) == 1 and [form.name for form in inputs] == [UNNAMED]:
        inputs = [inputs[0]._replace(name=model[0].name)]
    for form in inputs:
        if (wanted := by_name.get(form.name)) is None:
            found = f"the input {form.name!r}" if form.name else "an array with no name"
            message = f"has the inputs {some(by_name, 10)}, but the samples have {found}"
            hint = "Name it after the model's input, with --input NAME or as a dict's key."
            problems.append(error("wrong-key", path, message, hint))
        elif (form.name, form.dtype) == (by_recipe, "uint8") and wanted.accepts(form.shape):
            continue
        elif not wanted.accepts(form.shape) or wanted.dtype != form.dtype:
            code = "wrong-dtype" if wanted.accepts(form.shape) else "wrong-shape"
            message = (
                f"its {wanted}, but a sample is {_in_words({(UNNAMED, form.shape, form.dtype)})}"
            )
            problems.append(error(code, path, message, "Make the samples in that form."))
    if unfilled := by_name.keys() - {form.name for form in inputs}:
        message = f"has inputs that the set does not fill: {some(sorted(unfilled))}"
        hint = "Give a constant with --extra NAME=V,V, or return it from a transform."
        problems.append(warning("unfilled-input", path, message, hint))
    return problems


def _numbers(value: Any, origin: str) -> Array:
    """A copy, as the maker may use its buffer again."""
    try:
        array = np.asarray(value)
    except MemoryError:
        raise
    except Exception as cause:  # each framework's tensors raise their own kinds
        raise _bad_sample(
            origin, f"gives a {type(value).__name__} that is no array ({cause})"
        ) from cause
    if array.dtype.name not in DTYPES.values() or not array.size:
        found = type(value).__name__ if array.size else "an empty array"
        raise _bad_sample(origin, f"gives {found}, expected an array of numbers")
    return np.array(array, array.dtype.name, order="C")


def _bad_sample(origin: str, message: str) -> DataError:
    hint = "Each sample must be one array, or a dict of arrays, of the same shape and dtype."
    return DataError("bad-sample", origin, message, hint)


def _in_words(forms: set[tuple[str, tuple[int, ...], str]]) -> str:
    return ", ".join(
        f"{name} {dimensions(shape) or 'one'} {dtype}".strip()
        for name, shape, dtype in sorted(forms)
    )
