"""`calibprep match`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from calibprep.cli import terminal
from calibprep.cli.compare import DecodingFlags
from calibprep.cli.options import Json, PhotoFlags, Text, argument, common, option
from calibprep.problems.wording import counted

if TYPE_CHECKING:
    from calibprep.matching import RankedMatch
    from calibprep.matching.from_tensor import Match
    from calibprep.recipes.recipe import Recipe

_for_model = partial(option, "For a model and its photos")
_for_tensor = partial(option, "For a photo and its tensor")
_HEADINGS = {
    "metadata": "The model's metadata settles its recipe:",
    "labels": "This recipe scores best against the labels of {photos}:",
    "consistency": "With this recipe, the answers for {photos} and their mirror images agree best:",
    "nothing": "No recipe stands out on {photos}. Give varied photos of what the model knows.",
}
_ADVICE = {
    "fill": "a photo of another shape than the tensor shows the padding",
    "fit": "a photo of another shape than the tensor decides it",
    "anchor": "a photo of another shape than the tensor decides it",
    "channels": "a colour photo decides it",
    "filter": "a photo larger than the tensor decides it",
}
_FACTS = ("fits", "largest_error", "mean_error", "preset", "undecided", "notes")
_ONE_PIXEL = "this moves an edge by a pixel at most, on some photos"


def match(
    *,
    files: Annotated[
        list[str], argument("FILES", "A model and its photos, or a photo and its tensor.")
    ],
    output: Annotated[
        Text, common("-o --output", "FILE", "Write the recipe, for `--recipe`.")
    ] = None,
    size: Annotated[Text, _for_model("--size", "WxH", "The size, if the model has none.")] = None,
    photos: PhotoFlags,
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
    from calibprep import matching
    from calibprep.decoding import lift_pillow_limit

    lift_pillow_limit()
    options: dict[str, Any] = {"size": size, **vars(photos), **vars(decoding)}
    with terminal.progress_bar(quiet=False) as progress, terminal.users_code():
        found = matching.match(
            *files,
            output=output,
            against=against,
            tolerance=tolerance,
            progress=progress,
            **options,
        )
    if isinstance(found, matching.RankedMatch):
        _show_ranking(found, output, json)
    else:
        _show_match(found, output, against, json)
    return 0 if found.ok else 1


def _described(recipe: "Recipe") -> dict[str, Any]:
    from calibprep.recipes.description import as_flags
    from calibprep.recipes.recipe import fields_of

    return {"recipe": fields_of(recipe), "flags": as_flags(recipe)}


def _show_ranking(found: "RankedMatch", output: str | None, json: bool) -> None:
    terminal.note(*terminal.problem_lines(found.problems))
    if json:
        candidates = [
            _described(each.recipe) | {"score": each.score, "tied": each.is_tied}
            for each in found.candidates
        ]
        terminal.say_json({"ok": found.ok, **vars(found), "candidates": candidates})
        return
    terminal.say(*_ranking_lines(found))
    if found.ok and output:
        terminal.say(f"Wrote {output}", "Next: give it to build or quantize with --recipe.")
    elif found.ok:
        terminal.say("Next: add -o recipe.json, and give that to build or quantize with --recipe.")
    elif output:
        terminal.say(f"{output} was not written.")


def _ranking_lines(ranking: "RankedMatch") -> Iterator[str]:
    from calibprep.evaluation.consistency import values_name
    from calibprep.recipes.description import as_flags
    from calibprep.recipes.recipe import values_of

    best, photos = ranking.recipe, counted(ranking.samples, "photo")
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
        yield "Labelled photos show the fit too. A tensor from your code gives the exact recipe."


def _show_match(found: "Match", output: str | None, against: str | None, json: bool) -> None:
    departures = found.differences
    if json:
        facts = _described(found.recipe) | {key: getattr(found, key) for key in _FACTS}
        facts["differences"] = [{"aspect": a, "set": s, "inference": i} for a, s, i in departures]
        terminal.say_json({"ok": found.ok, **facts})
        return
    terminal.say(*_lines(found))
    if output:
        terminal.say(f"Wrote {output}" if found.fits else f"{output} was not written.")
    if departures:
        terminal.say(f"{against} differs from {'inference' if found.fits else 'the nearest'}:")
        terminal.say(*(f"  {a}: the set has {s}, inference has {i}" for a, s, i in departures))
    elif against and found.fits:
        terminal.say(f"The recipe of {against} gives this tensor, as far as the photo can tell.")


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
