"""From the commands' options to the keywords of the public functions, and back to a command."""

import re
from typing import Any

from calibprep.cli.options import DataFlags, RecipeFlags
from calibprep.problems import UsageError
from calibprep.recipes.fields import number
from calibprep.sampling.options import as_arguments
from calibprep.sampling.resolving import RECIPE_OPTIONS
from calibprep.system.shell import shell_path


def data_keywords(flags: RecipeFlags) -> dict[str, Any]:
    keywords = dict(vars(flags))
    if "extra" in keywords:
        keywords["extra"] = constants_from(keywords["extra"])
    return keywords


def compare_command(
    models: list[str],
    data: str,
    check: list[str],
    flags: DataFlags,
    judging: dict[str, Any],
    held_out: bool = True,
) -> str:
    """The command that judges on the photos that `quantize` checked on, and on any more like them.

    `held_out` is whether those were other photos than the calibration's.
    """
    from calibprep.models.model import load_model
    from calibprep.sets.opening import is_surely_a_set

    given = {name: value for name, value in vars(flags).items() if value is not None}
    sources = check if check and held_out else [data]
    if check and not held_out:  # these were meant for the check
        given |= {"split": None, "labels": None}
    if sources != [data] and is_surely_a_set(data):
        given = _beside_a_set(data, sources, given)
    else:
        given["count"] = None  # it was the calibration's
        is_from_photos = held_out and not is_surely_a_set(data)
        can_be_named = models[1].lower().endswith(".onnx")  # anything else is taken for a pattern
        if is_from_photos and can_be_named and load_model(models[1]).calibration_photos:
            given["exclude"] = models[1]
    if is_surely_a_set(sources):
        for_sets = {*RECIPE_OPTIONS, "recipe", "input", "labels", "count"}
        for_sets |= {"split"} if "labels" in given else set()
        for_sets |= {"exclude"} if _may_share_photos(data, sources[0]) else set()
        given = {name: value for name, value in given.items() if name in for_sets}
    options = as_arguments(given | judging | {"report": "report.html"})
    return " ".join(["calibprep compare", *map(shell_path, [*models, *sources]), *options])


def _beside_a_set(data: str, check: list[str], given: dict[str, Any]) -> dict[str, Any]:
    """Spells out what a check takes from the calibration's set."""
    from calibprep.evaluation.data import choice_for_check
    from calibprep.sets.manifest import NAME, folder_of
    from calibprep.sets.opening import is_surely_a_set, manifest_at

    if (content := manifest_at(data)) is None:
        return given
    taken = {} if is_surely_a_set(check) else choice_for_check(content, check)
    taken["extra"] = [
        f"{name}={','.join(str(float(number)) for number in array.flat)}"
        for name, array in content.constants.items()
    ]
    names_values = given.keys() & {"preset", "recipe", "scale", "transform"}
    if content.recipe and content.recipe.dtype and not names_values:
        taken["recipe"] = str(folder_of(data) / NAME)
    if content.images[0].source_hash:
        taken["exclude"] = [*taken.get("exclude", ()), data]
    return taken | given


def _may_share_photos(data: str, other_set: str) -> bool:
    """Whether --exclude can find any of the data's photos in that set."""
    from calibprep.sets.opening import manifest_at

    ours, theirs = manifest_at(data), manifest_at(other_set)
    hashes = {image.source_hash for image in theirs.images if image.source_hash} if theirs else ()
    return any(image.source_hash in hashes for image in ours.images) if ours else bool(hashes)


def constants_from(settings: list[str] | None) -> dict[str, list[float]]:
    """Parses each NAME=V,V of --extra. Whole numbers stay whole, as the dtype may be unknown."""
    constants: dict[str, list[float]] = {}
    for setting in settings or ():
        name, _, text = setting.rpartition("=")
        if not name or name in constants:
            message = f"--extra is {setting!r}, expected NAME=V,V once for each input"
            raise UsageError(message, "For example, --extra orig_target_sizes=640,640.")
        parts = [part.strip() for part in text.strip("[]").split(",")]
        constants[name] = [
            int(part) if re.fullmatch(r"-?\d{1,18}", part) else number("--extra", part)
            for part in parts
        ]
    return constants
