"""The pictures and the facts that a set's report shows. `page.html` lays them out."""

import base64
import io
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from PIL import Image

from calibprep.decoding import open_picture
from calibprep.decoding.picture import DecodingSettings
from calibprep.formats import FORMATS
from calibprep.formats.picture_files import MAX_FILE_BYTES, MAX_PPM_HEADER_BYTES
from calibprep.problems import DataError, Problem, StrPath, UsageError, grouped, reading
from calibprep.problems.codes import MEANINGS
from calibprep.problems.wording import counted, dimensions, some, visible, where
from calibprep.recipes.description import canvas_in_words, formula, values_in_words
from calibprep.recipes.values import Values, as_rgb, channels_last
from calibprep.sampling.frames import Place, sampled
from calibprep.sets import manifest
from calibprep.sets.inventory import DataFile, Expected, Inventory
from calibprep.sets.manifest import Manifest
from calibprep.system.arrays import Array
from calibprep.system.files import check_output, open_regular, read_bytes, write_whole
from calibprep.system.workers import Progress
from calibprep.targets.table import Target
from calibprep.validation import Validation, Watcher, examine, layout_in
from calibprep.validation.fitness import stored_values

SIDE = 160
MOST_SHOWN = 120
# Four tokens, and one byte that is skipped. Anything else in a number's place stops the reader.
_HEADER = re.compile(rb"\s*\S+\s+(\d{1,9})\s+(\d{1,9})\s+\d+.", re.DOTALL)

_MOST_PICTURED = 6
_MOST_CHARACTERS = 400
_BINS = 64
_CHANNEL_NAMES = {"rgb": "red green blue", "bgr": "blue green red", "gray": "grey"}


# Stored images as pictures that people can look at.


class Viewer:
    """Keeps an evenly spaced sample of a set's images, as the validation reads them."""

    def __init__(self, inventory: Inventory, values: Values | None, target: Target | None) -> None:
        self.inventory, self.values = inventory, values
        # The size of the buffer into which the target reads every file, if it has one.
        reads_these_ppms = target and target.format == inventory.main.format == "ppm"
        self.buffer_size = target.size if target and reads_these_ppms else None
        self._files = {file.name: file for file in inventory.main.files}
        places = [
            file.place(at) for file in inventory.main.files for at in range(file.apparent_count)
        ]
        numbers = np.linspace(0, len(places) - 1, min(len(places), MOST_SHOWN)).round().astype(int)
        captions = [where(*place) for place in places]
        if inventory.manifest and len(inventory.manifest.images) == len(places):
            captions = [_caption(image) for image in inventory.manifest.images]
        self._captions = {places[number]: captions[number] for number in numbers}
        self._kept: dict[Place, Array] = {}

    def watch(self, place: Place, image: Array) -> None:
        if place in self._captions:
            self._kept[place] = _reduced(image)

    def sheet(self) -> list[tuple[Image.Image, str]]:
        show = self._as_read if self.buffer_size else self.picture
        pictures = ((show(place), caption) for place, caption in self._captions.items())
        return [(picture, caption) for picture, caption in pictures if picture]

    def grids(self) -> list[Array]:
        """Some of each kept image's values, with a column for each channel."""
        grids = (sampled(image, 64).astype(np.float64) for image in self._kept.values())
        return [grid.reshape(-1, grid.shape[2]) for grid in grids]

    def picture(self, place: Place) -> Image.Image | None:
        if (file := self._files.get(place[0])) is None:
            return None
        with suppress(DataError):  # the validation has reported it
            picture = Image.fromarray(np.ascontiguousarray(self._pixels(file, place)))
            picture.thumbnail((SIDE, SIDE))
            return picture
        return None

    def _as_read(self, place: Place) -> Image.Image | None:
        assert self.buffer_size
        path = self._files[place[0]].path
        with suppress(DataError), reading(path), open_regular(path)[0] as file:
            data = file.read(MAX_PPM_HEADER_BYTES + 3 * math.prod(self.buffer_size))
            picture = Image.fromarray(_in_a_fixed_buffer(data, self.buffer_size))
            picture.thumbnail((SIDE, SIDE))
            return picture
        return None

    def _pixels(self, file: DataFile, place: Place) -> Array:
        if place in self._kept:
            return self._as_pixels(self._kept[place])
        if file.is_readable and (layout := layout_in(file, self.inventory)):
            image = next(file.images(place[1] or 0))
            return self._as_pixels(_reduced(channels_last(image, layout)))
        if not FORMATS[file.format].is_picture:
            raise DataError("damaged", file.name, "cannot be shown")
        # A faulty PPM is often still a picture.
        return open_picture(read_bytes(file.path, MAX_FILE_BYTES), DecodingSettings()).pixels()

    @cached_property
    def _usual_range(self) -> tuple[float, float]:
        finite = [grid for grid in self.grids() if np.isfinite(grid).all()] or [np.eye(2)]
        low, high = np.median([(grid.min(), grid.max()) for grid in finite], axis=0)
        return low, high

    def _as_pixels(self, image: Array) -> Array:
        with np.errstate(all="ignore"):
            if self.values and len(self.values.mean) == image.shape[2]:
                levels = self.values.levels(image)
            else:
                low, high = self._usual_range
                levels = (image.astype(np.float64) - low) * 255 / ((high - low) or 1)
        pixels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
        colours = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., :1]
        return as_rgb(colours, self.values.channels if self.values else "rgb")


def _caption(entry: manifest.Image) -> str:
    """Names a sample. The file's own name comes first, as a long caption is cut off."""
    folder, _, name = entry.source.rpartition("/")
    region = f", {entry.region}" if entry.region else ""
    return f"{name}{region}" + (f" ({entry.source})" if folder else "")


def _reduced(image: Array) -> Array:
    stride = math.ceil(max(image.shape[:2]) / (2 * SIDE))
    return image[::stride, ::stride].copy()


def encoded(picture: Image.Image, format: str) -> bytes:
    out = io.BytesIO()
    picture.save(out, format)
    return out.getvalue()


def contact_sheet(viewer: Viewer) -> bytes:
    pictures = [picture for picture, _ in viewer.sheet()]
    if not pictures:
        message, hint = "has no image that can be shown", "An .html report gives the findings."
        raise DataError("no-data", viewer.inventory.root, message, hint)
    gap = 4
    width, height = (max(sides) + gap for sides in zip(*(p.size for p in pictures), strict=True))
    columns = min(len(pictures), math.ceil(math.sqrt(2.5 * len(pictures))))
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (gap + number % columns * width, gap + number // columns * height))
    return encoded(sheet, "PNG")


def _in_a_fixed_buffer(data: bytes, size: tuple[int, int]) -> Array:
    """The PPM reader of TensorRT's samples pours the pixels into a black buffer, unchecked."""
    buffer = np.zeros((size[1], size[0], 3), np.uint8)
    if header := _HEADER.match(data):
        length = min(3 * int(header[1]) * int(header[2]), buffer.size)
        poured = np.frombuffer(data[header.end() : header.end() + length], np.uint8)
        buffer.reshape(-1)[: len(poured)] = poured
    return buffer


# The facts that the report shows. `page.html` lays them out.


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
        loader=PackageLoader("calibprep.pages", "."), autoescape=True, finalize=shortened
    )
    templates.globals |= {"most_rows": 200, "meanings": MEANINGS}
    templates.filters |= {"data_url": data_url, "counted": counted, "number": "{:,}".format}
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


def shortened(value: Any, most: int = _MOST_CHARACTERS) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return visible(value[:most]) + ("…" if len(value) > most else "")


def data_url(picture: Image.Image) -> Markup:
    format = "PNG" if picture.mode == "RGBA" else "JPEG"
    data = base64.b64encode(encoded(picture, format)).decode()
    return Markup("data:image/{};base64,{}").format(format.lower(), data)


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
