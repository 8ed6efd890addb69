"""Parses the options that describe the model's preprocessing."""

import re
from collections.abc import Callable
from typing import Any

from calibprep.cli.options import DataFlags, NamedRecipe
from calibprep.problems import UsageError, whole_number
from calibprep.recipes.fields import MAX_SIDE, PartialRecipe, number, parsed
from calibprep.sampling.resolving import RecipeRequest
from calibprep.system.shell import shell_word
from calibprep.system.user_code import load_function


def request_from(options: NamedRecipe) -> RecipeRequest:
    given = {
        name: value
        for name, value in vars(options).items()
        if name in PartialRecipe.__annotations__ and value is not None
    }
    if options.preset is not None and options.recipe is not None:
        raise UsageError("--preset and --recipe are both given", "Give one of them.")
    if "fill" in given and "pad_value" in given:
        raise UsageError("--fill and --pad-value are both given", "Give one of them.")
    if options.size is not None:
        given["width"], given["height"] = size_from("--size", options.size)
    return RecipeRequest(parsed(given), options.preset, options.recipe)


def transform_from(text: str | None) -> Callable[[Any], Any] | None:
    """Call it inside `terminal.users_code`, as an import may print."""
    return load_function(text, "--transform", "transform-failed") if text else None


def data_keywords(flags: DataFlags) -> dict[str, Any]:
    """As the public functions take them. Call it inside `terminal.users_code`."""
    return {
        "recipe": request_from(flags),
        "transform": transform_from(flags.transform),
        "count": int(flags.count) if flags.count and flags.count.isdecimal() else flags.count,
        "split": flags.split,
        "labels": flags.labels,
    }


def compare_command(
    models: list[str], data: str, check: list[str], flags: DataFlags, judging: dict[str, Any]
) -> str:
    """The command that shows what `quantize` has judged, with the options that it was given."""
    from calibprep.sets.opening import glance_at

    given = vars(flags) | judging | {"count": None, "split": None}
    seen = glance_at(data)
    if seen and not seen.may_be_photos:  # beside a set, it was for --check
        given["transform"] = None
    words = ["calibprep", "compare", *models, data]
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return " ".join(map(shell_word, [*words, "--report", "report.html"]))


def constants_from(settings: list[str] | None) -> dict[str, list[float]]:
    """From each NAME=V,V of --extra. Whole numbers stay whole, for lack of a model's dtype."""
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


def size_from(flag: str, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX\u00d7]\s*(\d{1,9}))?\s*", text)
    if not found:
        raise UsageError(
            f"{flag} is {text!r}, expected WIDTHxHEIGHT such as 640x384, or one number"
        )
    width, height = (
        whole_number(f"a side of {flag}", int(side), 1, MAX_SIDE) for side in found.groups(found[1])
    )
    return width, height
