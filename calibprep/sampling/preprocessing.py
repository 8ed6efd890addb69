"""How samples are made: by a recipe, a transform or the user, with constants, all of one form."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from calibprep.formats import axes
from calibprep.formats.tensor_files import ONNX_DTYPES
from calibprep.models.model import Model
from calibprep.models.tensors import TensorSpec
from calibprep.problems import DataError, Problem, UsageError, one_of, warn, warning
from calibprep.problems.wording import dimensions, some
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.options import Options
from calibprep.sampling.resolving import NO_RECIPE, RecipeRequest, recipe_to_build, with_implied
from calibprep.sets.manifest import Manifest, input_of
from calibprep.system.arrays import UNNAMED, Array, Input, Sample
from calibprep.system.user_code import user_function

_IMAGE_NAME = "images"  # beside constants, where neither the user nor a model names it
_CALLED_TWICE = 8  # images, as a random flip leaves every other one alone
_OWN_RECIPE = "If your preprocessing differs, give --preset, --recipe or --scale."


class SampleSpec:
    """The names, shapes and dtypes that all samples must have. The first sample fixes them.

    `extra` holds the constants for other inputs, and `name` is that of an unnamed array.
    `like` is a set that is being built again. Without a model, it gives the inputs' order and form.
    """

    def __init__(
        self,
        extra: Any,
        model: Model | None,
        name: str | None,
        like: Manifest | None = None,
    ) -> None:
        self.model = model
        self._known = {each.name: each for each in (model.inputs if model else _inputs_of(like))}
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
        """Settles the inputs, which are the made ones and the constants, in the model's order."""
        if twice := [each.name for each in made if each.name in self.constants]:
            raise UsageError(
                f"the input {twice[0]!r} has both samples and a constant", "Give only one."
            )
        inputs = [*made, *(_form_of(name, array) for name, array in self.constants.items())]
        self.warnings += self.model.check_fit(inputs, by_recipe) if self.model else []
        if doubles := [each.name or "the samples" for each in inputs if each.dtype == "float64"]:
            message = f"float64 is stored for {some(doubles)}, but models take float32"
            self.warnings.append(warning("wrong-dtype", "", message, "Cast them with astype."))
        inputs = [each if each.name == by_recipe else self._as_known(each) for each in inputs]
        places = {name: place for place, name in enumerate(self._known)}
        self.inputs = sorted(inputs, key=lambda each: places.get(each.name, len(places)))

    def layout_warnings(self, wanted: str | None) -> list[Problem]:
        """Warns of arrays whose layout is only a guess, if a target wants a certain layout."""
        guessed = [
            form
            for form in self.inputs
            if form.layout and not axes.looks_like_an_image(form.shape)
            if not self._known_layout(form.name)
        ]
        return [_layout_warning(form, wanted) for form in guessed] if wanted else []

    def check_batch_size(self, size: int) -> None:
        if self.model:
            self.model.check_batch_size(self.inputs, size, self.constants)

    def sample(self, given: Any, origin: str) -> Sample:
        """Checks what the user gave, and makes a sample of it. Errors call it `origin`."""
        named = dict(given) if isinstance(given, Mapping) else {self.name: given}
        if not named or not all(isinstance(name, str) for name in named):
            raise _bad_sample(origin, f"has the keys {list(named)}, expected the inputs' names")
        arrays = self._unbatched({name: _numbers(named[name], origin) for name in named})
        found = {(name, array.shape, array.dtype.name) for name, array in arrays.items()}
        if not self.inputs:
            self._first = found
            self.fix([_form_of(name, array) for name, array in arrays.items()])
        if found != self._first:
            message = f"gives {_in_words(found)}, but the first sample is {_in_words(self._first)}"
            raise _bad_sample(origin, message)
        for name, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                message = f"gives NaN or infinity{f' for {name}' if name else ''}"
                raise DataError("not-finite", origin, message, "Look for a division by zero.")
        return arrays | self.constants

    def _spec(self, name: str) -> TensorSpec | None:
        return self.model.input_named(name) if self.model else self._known.get(name)

    def _known_layout(self, name: str) -> str | None:
        spec = self._spec(name)
        return spec.layout if spec else None

    def _as_known(self, form: Input) -> Input:
        """Names a form's layout as the model does. No axis moves."""
        return form._replace(layout=form.layout and (self._known_layout(form.name) or form.layout))

    def _unbatched(self, arrays: Sample) -> Sample:
        shows_a_batch = axes.shows_a_batch([array.shape for array in arrays.values()])

        def unbatched(name: str, array: Array) -> Array:
            spec = self._spec(name)
            rank = spec.sample_rank if spec else None
            return (
                array[0, ...] if axes.is_batch_of_one(array.shape, rank, shows_a_batch) else array
            )

        return {name: unbatched(name, array) for name, array in arrays.items()}

    def _constant(self, name: str, value: Any) -> Array:
        try:
            array = _numbers(value, name)
        except DataError as cause:
            raise UsageError(f"the extra input {name!r} {cause.problem.message}") from cause
        if not np.isfinite(array).all():
            raise UsageError(f"the extra input {name!r} holds NaN or infinity")
        if self.model or name in self._known:
            return self._filling(self._known[one_of("the extra input", name, self._known)], array)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        return array[0] if array.ndim > 1 and len(array) == 1 else array

    def _filling(self, wanted: TensorSpec, numbers: Array) -> Array:
        """Shapes a constant as one sample of a model's input, which need not have a batch axis."""
        batch_size = self.model.batch_size if self.model else None
        lacks_batch_axis = batch_size and wanted.batch_size not in (None, batch_size)
        for sides in [wanted.shape] if lacks_batch_axis else [wanted.shape[1:], wanted.shape]:
            if (array := _in_form(numbers, sides, wanted.dtype)) is not None:
                return array
        message = f"the {wanted}, which {some(numbers.ravel().tolist(), 8)} cannot fill"
        raise UsageError(message, "Give one sample's numbers.", self.model or "")


def _inputs_of(content: Manifest | None) -> list[TensorSpec]:
    """Gives the inputs of a model that this set would suit."""
    inputs = content.inputs if content else []
    return [
        TensorSpec(each.name, (None, *each.shape), each.dtype, layout=each.layout)
        for each in inputs
    ]


def _in_form(numbers: Array, sides: tuple[int | None, ...], dtype: str) -> Array | None:
    """Gives numbers this shape and dtype, or None if they do not fit. One number fills all."""
    shape = [side or -1 for side in sides]
    fills_it = numbers.size == 1 and -1 not in shape
    with suppress(ValueError, TypeError), np.errstate(all="ignore"):
        shaped = np.broadcast_to(numbers.item(), shape) if fills_it else numbers.reshape(shape)
        result: Array = shaped.astype(dtype)
        if np.allclose(result, shaped, rtol=1e-3 if result.dtype.kind == "f" else 0):
            return result
    return None


def _form_of(name: str, array: Array) -> Input:
    layout = axes.layout_of(array.shape) if array.ndim == 3 else None
    return Input(name, array.shape, array.dtype.name, layout)


def _numbers(value: Any, origin: str) -> Array:
    """Copies a value into an array, as whoever made it may use its buffer again."""
    try:
        array = np.asarray(value)
    except MemoryError:
        raise
    except Exception as cause:  # each framework's tensors raise their own kinds
        raise _bad_sample(
            origin, f"gives a {type(value).__name__} that is no array ({cause})"
        ) from cause
    if array.dtype.name not in ONNX_DTYPES.values() or not array.size:
        found = type(value).__name__ if array.size else "an empty array"
        raise _bad_sample(origin, f"gives {found}, expected an array of numbers")
    return np.array(array, array.dtype.name, order="C")


def _layout_warning(form: Input, wanted: str) -> Problem:
    done = "is stored as it is" if form.layout == wanted else f"is transposed to {wanted.upper()}"
    message = (
        f"{form.name or 'a sample'} is {dimensions(form.shape)}, which does not show its layout. "
        f"It is taken for {str(form.layout).upper()}, and {done}"
    )
    return warning("ambiguous-axes", "", message, "Give --model, whose layers may show it.")


def _bad_sample(origin: str, message: str) -> DataError:
    hint = "Each sample must be one array, or a dict of arrays, of the same shape and dtype."
    return DataError("bad-sample", origin, message, hint)


def _in_words(forms: set[tuple[str, tuple[int, ...], str]]) -> str:
    return ", ".join(
        f"{name} {dimensions(shape) or 'one'} {dtype}".strip()
        for name, shape, dtype in sorted(forms)
    )


class Transform:
    """The user's transform, which is called on the caller's thread, one image after the other."""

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
            hint = "A transform gets an upright RGB PIL image. Nothing was written."
            raise DataError("transform-failed", origin, message, hint) from cause
        return self._spec.sample(result, origin)


class Preprocessing(NamedTuple):
    """How photos become samples: by a recipe or by a transform, and never by both."""

    recipe: Recipe | None
    transform: Transform | None
    spec: SampleSpec
    notes: list[str]  # on what was decided for the user

    @classmethod
    def of(cls, options: Options, target: str | None = None) -> "Preprocessing":
        model, like, name = options.model, options.like, options.input
        constants = {*(options.extra or ()), *(like.constants if like else ())}
        made = [each.name for each in like.inputs if each.name not in constants] if like else []
        if name is None and len(made) == 1 and not model:
            name = made[0]
        if options.transform:
            if options.recipe != NO_RECIPE:
                hint = "Resize and normalise in the function, and leave the recipe's options out."
                raise UsageError("both a recipe and --transform are given", hint)
            spec = SampleSpec(options.extra, model, name, like)
            return cls(None, Transform(options.transform, spec), spec, [])
        recipe, notes = with_implied(options.recipe, None if like else model)
        if isinstance(recipe, RecipeRequest):
            earlier = like.recipe if like else None
            recipe, name = recipe_to_build(
                recipe, model, name, filled=constants, target=target, like=earlier
            )
        if model and options.runs_model:
            image = model.image_input(name, constants)
            recipe, name = _ready_to_run(recipe, model, image), image.name
        elif notes:
            warn(warning("implied-preset", str(model), notes[0].rstrip("."), _OWN_RECIPE))
        spec = SampleSpec(options.extra, model, name, like)
        spec.fix([input_of(recipe, spec.name)], by_recipe=spec.name)
        return cls(recipe, None, spec, notes)


def _ready_to_run(recipe: Recipe, model: Model, image: TensorSpec) -> Recipe:
    if recipe.scale is None and image.dtype != "uint8":
        message = f"takes {image.dtype} values, but does not say how pixels are scaled to them"
        hint = "Give --preset, --recipe, --scale or --transform. `calibprep match` can find it."
        raise UsageError(message, hint, model.path)
    return replace(recipe, dtype="float16") if image.dtype == "float16" else recipe
