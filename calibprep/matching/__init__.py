"""The public `match`: a model's preprocessing, from the model or from a tensor that it got."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibprep.matching.evidence import PhotoAndTensor
from calibprep.matching.from_model import Ranking, rank_recipes
from calibprep.matching.from_tensor import Match, match_tensors
from calibprep.models.model import load_model
from calibprep.problems import StrPath, UsageError, checked_path
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.options import flag_of
from calibprep.sampling.resolving import size_from
from calibprep.sets import manifest
from calibprep.sources import as_list
from calibprep.system.files import check_output
from calibprep.system.workers import Progress


@dataclass(frozen=True)
class RankedMatch(Ranking):
    @property
    def ok(self) -> bool:
        return self.basis != "nothing"

    @property
    def recipe(self) -> Recipe:
        return self.candidates[0].recipe


def match(
    *files: Any,
    output: StrPath | None = None,
    against: StrPath | None = None,
    tolerance: float | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Match | RankedMatch:
    """Find a model's preprocessing, as in `match("model.onnx", "photos").recipe`.

    Args:
        files: A model and sources of photos. Or a photo and the NPY file of the tensor that your
            inference code made of it, followed by any further such pairs.
        output: A file to write the recipe to, if one is found.
        against: With tensors, a set or a recipe's file, whose `differences` the result lists.
        tolerance: With tensors, the largest error in pixel levels that counts as a fit (2).
        progress: A function that gets how many samples are done, and of how many.
        options: With a model, its `size` if it leaves that open, the `count` of photos (48),
            `task`, `decode` and `classes` as for `compare`, and `build`'s choice of photos.
    """
    options = {name: value for name, value in options.items() if value is not None}
    paths = [os.fspath(each) for each in files if isinstance(each, str | os.PathLike)]
    has_model = any(path.lower().endswith((".onnx", ".tflite")) for path in paths)
    if has_model or any(map(os.path.isdir, paths[-1:])):
        _refuse({"against": against, "tolerance": tolerance}, "a photo and its tensor")
        return _from_model(files, output, options | {"progress": progress})
    _refuse(options, "a model and its photos")
    if not files or len(files) % 2:
        raise UsageError("each photo needs its tensor", "Give IMAGE TENSOR.npy, once or more.")
    if output is not None:
        check_output(output, "recipe", [*files, against])
    pairs = [PhotoAndTensor(*files[at : at + 2]) for at in range(0, len(files), 2)]
    built = None if against is None else _recipe_of(checked_path("--against", against))
    found = match_tensors(pairs, tolerance)
    if found.fits and output is not None:
        found.recipe.save(output)
    return replace(found, differences=found.against(built)) if built else found


def _refuse(options: dict[str, Any], purpose: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise UsageError(f"{flag_of(given[0])} is only for {purpose}", "Leave it out.")


def _recipe_of(path: Path) -> Recipe:
    if not ((path / manifest.NAME).exists() or path.suffix == ".json"):
        hint = "For data made elsewhere, write -o recipe.json and run `validate --recipe` with it."
        raise UsageError("is no set with a manifest, and no recipe file", hint, path)
    return Recipe.load(path)


def _from_model(
    files: tuple[Any, ...], output: StrPath | None, options: dict[str, Any]
) -> RankedMatch:
    sources = [source for each in files[1:] for source in as_list(each)]
    if not sources:
        raise UsageError("the model needs photos to be tried on", "Give MODEL SOURCE.")
    model = load_model(files[0])
    if output is not None:
        check_output(output, "recipe", [*model.files, *sources, *options.values()])
    if "size" in options:
        options["size"] = size_from("--size", options["size"])
    if str(options.get("count")).isdecimal():
        options["count"] = int(options["count"])
    found = RankedMatch(**vars(rank_recipes(model, sources, **options)))
    if found.ok and output is not None:
        found.recipe.save(output)
    return found
