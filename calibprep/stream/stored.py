"""Images from a set on disk."""

from dataclasses import replace

import numpy as np

from calibprep.files import checksum
from calibprep.formats import FORMATS
from calibprep.formats.header import Array
from calibprep.inventory import take_inventory
from calibprep.inventory.contents import Expected, Inventory
from calibprep.manifest import Manifest
from calibprep.problems import DataError, Problem, StrPath, UsageError, grouped, shell_path, warning
from calibprep.recipes.comparing import TENSOR_ASPECTS, differences
from calibprep.recipes.recipe import Recipe, fields_of
from calibprep.recipes.values import as_rgb, channels_last, dtype_of, to_tensor
from calibprep.stream.images import Images


def stored_images(path: StrPath, given: Recipe | None) -> Images:
    inventory = take_inventory(path, Expected(fields_of(given) if given else {}))
    warnings = _only_warnings(inventory, path)
    content, recipe = inventory.manifest, given
    files = [file for file in inventory.files if file.is_listed]
    places = [(file, index) for file in files for index in range(file.count)]
    if content:
        recipe = given or content.recipe
        warnings += _departures(content, recipe, path)
        checksums = [image.checksum for image in content.images]
    elif files[0].member:
        hint = "Save its array with np.save, and open that file."
        raise UsageError("is NPZ, which cannot be read an image at a time", hint, path)
    else:
        checksums = [checksum(image) for file in files for image in file.images()]
    holds_pixels = FORMATS[inventory.format].is_picture or bool(
        content and inventory.dtype == "uint8"
    )
    if holds_pixels and not recipe:
        recipe = Recipe(width=inventory.size[0], height=inventory.size[1])
    channels = content.stored.channels if content else "rgb"

    def fill(index: int, out: Array) -> None:
        file, place = places[index]
        image = next(file.images(place))
        if checksum(image) != checksums[index]:
            message = "has changed since it was " + ("written" if content else "first read")
            at = place if file.count > 1 else None
            raise DataError("checksum-mismatch", file.path, message, "Copy or build it again.", at)
        if recipe and holds_pixels:
            to_tensor(recipe, as_rgb(channels_last(image, inventory.layout), channels), out)
        else:
            layout = recipe.layout if recipe else inventory.layout
            np.copyto(channels_last(out, layout), channels_last(image, inventory.layout))

    return Images(
        fill,
        checksums,
        conversion=repr((channels, inventory.layout, recipe)),
        shape=recipe.shape if recipe else inventory.shape,
        dtype=dtype_of(recipe) if recipe and holds_pixels else inventory.dtype,
        recipe=recipe,
        batch_size=content.batch_size if content else files[0].count if len(files) > 1 else 1,
        skipped=[warning(n.code, n.source, n.message) for n in content.skipped] if content else [],
        warnings=warnings,
    )


def _only_warnings(inventory: Inventory, path: StrPath) -> list[Problem]:
    """Raise the first error. Give one warning of each kind."""
    unserved = {file.name for file in inventory.files if not file.is_listed}
    errors = [p for p in inventory.problems if p.severity == "error" and p.file not in unserved]
    if errors:
        more = f"`calibprep validate {shell_path(path)}` lists every problem, and the repair."
        raise DataError.of(
            replace(errors[0], hint=f"{errors[0].hint} {more}"), inventory.root / errors[0].file
        )
    return [
        replace(first, file=f"{first.file} (and {len(rest):,} more)") if rest else first
        for first, *rest in grouped(p for p in inventory.problems if p.severity == "warning")
    ]


def _departures(content: Manifest, recipe: Recipe, path: StrPath) -> list[Problem]:
    """Pixels can be given other values. Nothing else can be changed afterwards."""
    warnings = []
    for aspect, ours, given in differences(content.recipe, recipe):
        message = f"was built with {aspect} {ours}, but the given recipe has {given}"
        has_no_colour = aspect == "channels" and content.stored.channels == "gray"
        if aspect not in TENSOR_ASPECTS:
            warnings.append(warning("recipe-mismatch", str(path), message, "Build it again."))
        elif has_no_colour or (content.stored.dtype != "uint8" and aspect != "layout"):
            raise UsageError(message, "Leave the recipe out, or build the set again.", path)
    return warnings
