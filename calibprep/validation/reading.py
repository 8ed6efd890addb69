"""Reads every image once: checksums, and the audit of its values."""

import numpy as np

from calibprep.audit import values
from calibprep.audit.frames import Likeness, duplicate_warnings
from calibprep.audit.measuring import Measure, measure
from calibprep.files import checksum, file_checksum
from calibprep.inventory.contents import DataFile, Inventory, layout_of
from calibprep.pipeline.picking import Progress
from calibprep.problems import DataError, Problem, error, reading
from calibprep.recipes.recipe import Recipe
from calibprep.recipes.values import channels_last


def content_problems(
    inventory: Inventory, recipe: Recipe | None, progress: Progress | None
) -> list[Problem]:
    problems = _changed_files(inventory)
    measures: list[Measure] = []
    checksums, likeness = [], Likeness()
    total = sum(file.count for file in inventory.files)
    for file in (file for file in inventory.files if file.is_readable):
        layout = layout_in(file, inventory)
        try:
            for index, image in enumerate(file.images()):
                place = file.name, index if file.count > 1 else None
                measures.append(measure(place, image, layout))
                checksums.append(checksum(image))
                likeness.add(channels_last(image, layout))
                if progress:
                    progress(len(measures), total)
        except DataError as cause:
            problems.append(DataError.of(cause.problem, file.name).problem)
    channel_count = (
        len(recipe.mean) if recipe else inventory.shape[0 if inventory.layout == "nchw" else 2]
    )
    problems += values.judge([m for m in measures if np.size(m.low) == channel_count], recipe)
    if not inventory.manifest and inventory.format not in ("ppm", "png"):
        problems += values.judge_structure(measures, inventory.layout)
    problems += duplicate_warnings([m.place for m in measures], checksums)
    return problems + likeness.warnings()


def layout_in(file: DataFile, inventory: Inventory) -> str:
    return inventory.layout if file.shape == inventory.shape else layout_of(file.shape)


def _changed_files(inventory: Inventory) -> list[Problem]:
    problems = []
    for entry in inventory.manifest.files if inventory.manifest else ():
        try:
            with reading(entry.name):
                found = file_checksum(inventory.root / entry.name)
        except DataError:  # already reported, by the reader of its header
            continue
        if found != entry.checksum:
            message = f"has the checksum {found}, but the manifest says {entry.checksum}"
            problems.append(error("checksum-mismatch", entry.name, message, "Copy it again."))
    return problems
