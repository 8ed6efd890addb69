"""The facts that the report shows. `page.html` lays them out."""

import base64
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from PIL import Image

from calibprep.pages.pictures import Viewer, contact_sheet, encoded
from calibprep.problems import DataError, Problem, StrPath, UsageError, grouped
from calibprep.problems.codes import MEANINGS
from calibprep.problems.wording import counted, dimensions, some, visible, where
from calibprep.recipes.description import canvas_in_words, formula, values_in_words
from calibprep.sets.inventory import Expected, Inventory
from calibprep.sets.manifest import Manifest
from calibprep.system.arrays import Array
from calibprep.system.files import check_output, write_whole
from calibprep.system.workers import Progress
from calibprep.validation import Validation, Watcher, examine
from calibprep.validation.fitness import stored_values

_MOST_PICTURED = 6
_MOST_CHARACTERS = 400
_BINS = 64
_CHANNEL_NAMES = {"rgb": "red green blue", "bgr": "blue green red", "gray": "grey"}


class _Section(NamedTuple):
    title: str
    note: str
    bars: Sequence[tuple[str, int]] = ()
    rows: Sequence[Sequence[str]] = ()


def write_report(
    path: StrPath, output: Path, expected: Expected, progress: Progress | None
) -> Validation:
    suffix = output.suffix.lower()
    if suffix not in (".html", ".htm", ".png"):
        hint = "Give -o report.html or -o sheet.png."
        raise UsageError("ends in neither .html nor .png", hint, output)
    viewers: list[Viewer] = []

    def watcher(inventory: Inventory) -> Watcher:
        viewers.append(Viewer(inventory, stored_values(inventory, expected), expected.target))
        return viewers[0].watch

    validation, inventory = examine(path, expected, progress, watcher)
    if inventory is None:
        raise DataError.of(validation.problems[0], validation.problems[0].file)
    inputs = [file.path for file in inventory.all_files]
    inputs += expected.model.files if expected.model else []
    check_output(output, "PNG picture" if suffix == ".png" else "HTML page", [path, *inputs])
    (viewer,) = viewers
    write_whole(
        output, contact_sheet(viewer) if suffix == ".png" else _page(validation, viewer).encode()
    )
    return validation


def _page(validation: Validation, viewer: Viewer) -> str:
    inventory, content = viewer.inventory, viewer.inventory.manifest
    templates = Environment(
        loader=PackageLoader("calibprep.pages", "."), autoescape=True, finalize=_shortened
    )
    templates.globals |= {"most_rows": 200, "meanings": MEANINGS}
    templates.filters |= {"data_url": _data_url, "counted": counted, "number": "{:,}".format}
    templates.filters["whole"] = lambda text: escape(visible(text))
    images = counted(sum(file.apparent_count for file in inventory.main.files), "image")
    # The inventory's own form is the expected one, which no file need have.
    shapes = {file.shape for file in inventory.main.files if file.shape and all(file.shape)}
    if shapes == {inventory.form.shape}:
        images += f" of {inventory.form}"
    elif shapes:
        images += f" of {some(sorted(map(dimensions, shapes)), 2)}"
    return (
        templates.get_template("page.html")
        .render(
            name=os.path.basename(os.path.abspath(inventory.root)),
            summary=f"{images}, in {inventory.main.format.upper()} files",
            validation=validation,
            findings=[_finding(alike, viewer) for alike in grouped(validation.problems)],
            sheet=viewer.sheet(),
            buffer_size=viewer.buffer_size,
            knows_values=viewer.values is not None,
            recipe=list(_recipe(viewer)),
            histograms=list(_histograms(viewer)),
            sections=list(_origins(content)) if content else [],
        )
        .lstrip()
    )


def _shortened(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return visible(value[:_MOST_CHARACTERS]) + ("…" if len(value) > _MOST_CHARACTERS else "")


def _data_url(picture: Image.Image) -> Markup:
    return escape(f"data:image/jpeg;base64,{base64.b64encode(encoded(picture, 'JPEG')).decode()}")


def _finding(alike: list[Problem], viewer: Viewer) -> tuple[Any, ...]:
    places = [(problem.file, problem.index) for problem in alike[:_MOST_PICTURED]]
    pictures = [(viewer.picture(place), where(*place)) for place in places]
    return alike[0], pictures, [(where(p.file, p.index), p.message) for p in alike]


def _recipe(viewer: Viewer) -> Iterator[tuple[str, str]]:
    if content := viewer.inventory.manifest:
        select = content.choice.get("select", "random")
        if content.recipe:
            yield "Canvas", canvas_in_words(content.recipe)
            yield "Values", values_in_words(content.recipe)
        if content.transform:
            yield "Transform", content.transform
        for each in content.inputs:
            yield f"Input {each.name}", f"{dimensions(each.shape)} {each.dtype}"
        yield "Choice", f"{select}, seed {content.seed}, batches of {content.batch_size}"
    elif viewer.values and viewer.values.scale:
        yield "Checked against", f"{viewer.values.channels.upper()}, {formula(viewer.values)}"


def _histograms(viewer: Viewer) -> Iterator[tuple[str, float, float, Array]]:
    """Gives each channel's histogram as square roots, or the padding's spike would flatten it."""
    if not (grids := viewer.grids()):
        return
    count = Counter(grid.shape[1] for grid in grids).most_common(1)[0][0]
    channels = np.concatenate([grid for grid in grids if grid.shape[1] == count]).T
    names = _CHANNEL_NAMES[viewer.values.channels].split() if viewer.values else []
    names = names if len(names) == count else [f"channel {n}" for n in range(min(count, 8))]
    for name, values in zip(names, channels, strict=False):
        values = values[np.isfinite(values)].clip(-1e30, 1e30)
        low, high = (values.min(), values.max()) if values.size else (0, 0)
        places = ((values - low) / ((high - low) or 1) * _BINS).astype(int).clip(0, _BINS - 1)
        counts = np.bincount(places, minlength=_BINS)
        yield name, low, high, np.sqrt(counts / (counts.max() or 1))


def _origins(content: Manifest) -> Iterator[_Section]:
    recipe, images = content.recipe, content.images
    if content.sources:
        yield _Section("Sources", "The samples from each.", list(content.sources.items()))
    parts = [image.region or image for image in images if image.source_hash]
    placed = [
        (part, image.placement)
        for part, image in zip(parts, images, strict=False)
        if image.placement
    ]
    if parts:
        sizes = Counter(f"{part.width}x{part.height}" for part in parts).most_common()
        others = [("others", sum(count for _, count in sizes[11:]))] if sizes[11:] else []
        enlarged = sum(box.width > (part.width or 0) for part, box in placed)
        note = counted(len(sizes), "size") + (
            f"; {counted(enlarged, 'image')} enlarged." if placed else "."
        )
        yield _Section("Source sizes", note, sizes[:11] + others)
    if placed:
        shown = [min(box.width, recipe.width) * min(box.height, recipe.height) for _, box in placed]
        padding = 1 - np.array(shown) / (recipe.width * recipe.height)
        note = f"{padding.mean():.0%} of the canvas on average, {padding.max():.0%} at most."
        yield _Section("Padding", note)
    if content.classes:
        present = [(name, count) for name, count in Counter(content.classes).most_common() if count]
        absent = ", ".join(name for name, count in content.classes.items() if not count)
        note = f"{len(present):,} of {counted(len(content.classes), 'class')} appear."
        yield _Section("Class coverage", note, present, [("Absent", absent)] if absent else [])
    notes_by_title = {
        "Skipped files and regions": content.skipped,
        "Notes from the build": content.warnings,
    }
    for title, notes in notes_by_title.items():
        rows = [(note.source, note.code, note.message) for note in notes]
        yield _Section(title, "" if rows else "None.", rows=rows)
