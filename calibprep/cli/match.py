"""`calibprep match`."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from calibprep.cli import terminal
from calibprep.cli.judging import DecodingFlags
from calibprep.cli.options import Json, Text, argument, common, option
from calibprep.problems import CalibprepError, UsageError
from calibprep.problems.wording import counted

if TYPE_CHECKING:
    from calibprep.matching import Match
    from calibprep.matching.from_model import Ranking

_for_model = partial(option, "For a model and its photos")
_for_tensor = partial(option, "For a photo and its tensor")
_HEADINGS = {
    "metadata": "The model's metadata settles its recipe:",
    "labels": "This recipe scores best on {photos} with labels:",
    "consistency": "The model answers most alike for {photos} and their mirror images with:",
    "nothing": "The {photos} show no recipe. Give varied photos of things that the model knows.",
}
_ADVICE = {
    "fill": "a photo of another shape than the tensor shows the padding",
    "fit": "a photo of another shape than the tensor decides it",
    "anchor": "a photo of another shape than the tensor decides it",
    "channels": "a colour photo decides it",
    "filter": "a photo larger than the tensor decides it",
}
_FACTS = ("recipe", "fits", "largest_error", "mean_error", "preset", "undecided", "notes")
_ONE_PIXEL = "this moves an edge by a pixel at most, on some photos"


def match(
    *,
    files: Annotated[
        list[str], argument("FILES", "A model and its photos, or a photo and its tensor.")
    ],
    output: Annotated[
        Text, common("-o --output", "FILE", "Write the recipe, for `--recipe`.")
    ] = None,
    size: Annotated[Text, _for_model("--size", "WxH", "If the model leaves it open.")] = None,
    count: Annotated[int | None, _for_model("--count", "N", "The photos to use (48).")] = None,
    decoding: DecodingFlags,
    against: Annotated[
        Text, _for_tensor("--against", "SET", "List where this set's recipe differs.")
    ] = None,
    tolerance: Annotated[
        Text, _for_tensor("--tolerance", "LEVELS", "The error that still counts as a fit (2).")
    ] = None,
    json: Json = False,
) -> int:
    """Find a model's preprocessing, from the model or from your inference code's own tensor.

    Given a model and photos, it ranks the usual value scales by the model's answers. With
    labelled photos it ranks them by the real score, and tries the usual fits too.

    A tensor gives the exact recipe. In your code, np.save what the model gets for a colour photo
    that is larger than the tensor and of another shape. Further pairs settle what one cannot.

    The exit status is 1 if no recipe is found.

    \b
     calibprep match model.onnx photos/ -o recipe.json
     calibprep match dog.jpg tensor.npy -o recipe.json
    """
    if output and Path(output).resolve() in [Path(file).resolve() for file in files]:
        raise UsageError("is an input, which is never changed", "Give -o recipe.json.", output)
    names_a_model = any(file.lower().endswith((".onnx", ".tflite")) for file in files)
    if names_a_model or os.path.isdir(files[-1]):
        _refuse({"--against": against, "--tolerance": tolerance}, "a photo and its tensor")
        return _from_model(files[0], files[1:], output, size, count, decoding, json)
    for_model = {"--size": size, "--count": count, "--task": decoding.task}
    _refuse(for_model | {"--decode": decoding.decode}, "a model and its photos")
    return _from_tensors(files, output, against, tolerance, json)


def _refuse(options: dict[str, Any], purpose: str) -> None:
    if given := [flag for flag, value in options.items() if value is not None]:
        raise UsageError(f"{given[0]} is only for {purpose}", "Leave it out.")


def _from_model(
    model: str,
    sources: list[str],
    output: str | None,
    size: str | None,
    count: int | None,
    decoding: DecodingFlags,
    json: bool,
) -> int:
    from calibprep.decoding import lift_pillow_limit
    from calibprep.matching.from_model import rank_recipes
    from calibprep.recipes.description import as_flags
    from calibprep.recipes.recipe import fields_of
    from calibprep.sampling.resolving import size_from

    if not sources:
        raise UsageError("the model needs photos to answer for", "Give MODEL SOURCE.")
    if output:
        _keep_sources_whole(output, sources)
    lift_pillow_limit()
    with terminal.progress_bar(quiet=False) as progress, terminal.users_code():
        ranking = rank_recipes(
            model,
            sources,
            size=None if size is None else size_from("--size", size),
            count=count,
            task=decoding.task,
            decode=decoding.decode,
            progress=progress,
        )
    is_found = ranking.basis != "nothing"
    if is_found and output:
        ranking.candidates[0].recipe.save(output)
    terminal.note(*terminal.problem_lines(ranking.problems))
    if json:
        candidates = [
            {"recipe": fields_of(recipe), "flags": as_flags(recipe), "score": score, "tied": tied}
            for recipe, score, tied in ranking.candidates
        ]
        terminal.say_json({"ok": is_found, **vars(ranking), "candidates": candidates})
    else:
        terminal.say(*_ranking_lines(ranking))
        if is_found and output:
            terminal.say(f"Wrote {output}", "Next: give it to build or quantize with --recipe.")
        elif is_found:
            terminal.say(
                "Next: add -o recipe.json, and give that to build or quantize with --recipe."
            )
        elif output:
            terminal.say(f"{output} was not written.")
    return 0 if is_found else 1


def _keep_sources_whole(output: str, sources: list[str]) -> None:
    """Within a source, only an earlier recipe may be replaced, and not its labels."""
    from calibprep.recipes.recipe import Recipe

    folders = Path(output).resolve().parents
    if os.path.isfile(output) and any(Path(source).resolve() in folders for source in sources):
        try:
            Recipe.load(output)
        except CalibprepError:
            message = "is a file of the source, which is never changed"
            raise UsageError(message, "Give -o another name.", output) from None


def _ranking_lines(ranking: "Ranking") -> Iterator[str]:
    from calibprep.evaluation.consistency import values_name
    from calibprep.recipes.description import as_flags
    from calibprep.recipes.recipe import values_of

    best, photos = ranking.candidates[0].recipe, counted(ranking.samples, "photo")
    yield _HEADINGS[ranking.basis].format(photos=photos)
    if ranking.basis == "nothing":
        return
    yield f"  {as_flags(best)}"
    if ranking.basis == "metadata":
        return
    yield f"{ranking.metric or 'Consistency, as a share of the best'}:"
    decimals = 1 if ranking.metric else 2
    for recipe, score, is_tied in ranking.candidates:
        fit = f", {recipe.fit}" if ranking.metric else ""
        mark = "*" if is_tied and recipe is not best else " "
        yield f"{mark} {score:6.{decimals}f}  {values_name(values_of(recipe))}{fit}"
    if any(each.is_tied for each in ranking.candidates[1:]):
        yield "* These photos cannot tell these apart from the first."
    if ranking.basis == "consistency":
        yield f"This is evidence and not proof, and the fit ({best.fit}) was assumed."
        yield "Labelled photos settle more, and a tensor from your inference code settles all."


def _from_tensors(
    files: list[str], output: str | None, against: str | None, tolerance: str | None, json: bool
) -> int:
    from calibprep import matching
    from calibprep.matching.evidence import Evidence
    from calibprep.recipes.description import as_flags
    from calibprep.recipes.recipe import Recipe, fields_of
    from calibprep.sets import manifest

    if len(files) % 2:
        raise UsageError("each photo needs its tensor", "Give IMAGE TENSOR.npy, once or more.")
    evidence = [Evidence(*files[at : at + 2]) for at in range(0, len(files), 2)]
    if against is not None and not (
        Path(against, manifest.NAME).exists() or against.endswith(".json")
    ):
        hint = "For data made elsewhere, write -o recipe.json and run `validate --recipe` with it."
        raise UsageError("is no set with a manifest, and no recipe file", hint, against)
    built = Recipe.load(against) if against is not None else None
    found = matching.match(evidence, tolerance)
    departures = found.against(built) if built else []
    if found.fits and output:
        found.recipe.save(output)
    is_fine = found.fits and not departures
    if json:
        facts = {key: getattr(found, key) for key in _FACTS}
        facts |= {"recipe": fields_of(found.recipe), "flags": as_flags(found.recipe)}
        facts["differences"] = [{"aspect": a, "set": s, "inference": i} for a, s, i in departures]
        terminal.say_json({"ok": is_fine, **facts})
    else:
        terminal.say(*_lines(found))
        if output:
            terminal.say(f"Wrote {output}" if found.fits else f"{output} was not written.")
        if departures:
            terminal.say(f"{against} differs from {'inference' if found.fits else 'the nearest'}:")
            terminal.say(*(f"  {a}: the set has {s}, inference has {i}" for a, s, i in departures))
        elif built and found.fits:
            terminal.say(
                f"The recipe of {against} gives this tensor, as far as the photo can tell."
            )
    return 0 if is_fine else 1


def _lines(found: "Match") -> Iterator[str]:
    from calibprep.recipes.description import as_flags, canvas_in_words, values_in_words

    recipe = found.recipe
    yield "This recipe gives your tensor:" if found.fits else "No recipe fits. The nearest is:"
    yield f"  canvas  {canvas_in_words(recipe)}"
    yield f"  values  {values_in_words(recipe)}"
    yield f"  flags   {as_flags(recipe)}"
    if found.preset:
        yield f"  preset  {found.preset}"
    yield f"  error   at most {found.largest_error:.3f} pixel levels, mean {found.mean_error:.3f}"
    if found.undecided:
        yield "Undecided, until you add another photo and its tensor:"
    for aspect, values in found.undecided.items():
        advice = _ADVICE.get(aspect, _ONE_PIXEL if "rounding" in aspect else _ADVICE["fit"])
        yield f"  {aspect}: {' or '.join(values)} ({advice})"
    yield from found.notes
