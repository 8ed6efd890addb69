"""Finds each sample's photo in a labelled source, and keeps its ground truth."""

import io
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, cast

import numpy as np

from calibprep.decoding import MAX_PIXELS, open_picture
from calibprep.decoding.picture import DecodingSettings, turned_upright
from calibprep.formats.picture_files import MAX_FILE_BYTES
from calibprep.problems import DataError, UsageError, warning
from calibprep.problems.wording import counted, dimensions, some
from calibprep.sampling.regions import Size, upright_edges
from calibprep.sources import open_sources
from calibprep.sources.source import AnnotatedObject, Box, Narrowing, Source
from calibprep.stream.samples import Batches
from calibprep.system.arrays import Array
from calibprep.system.files import checksum

LABEL_FORMS = (
    "Labels come from COCO files, YOLO labels, index masks, class folders and lists with labels."
)
_FETCHED_AT_ONCE = 256


def with_own_labels(batches: Batches, source: Source) -> Batches:
    """Adds the labels of the source that the samples were made from, while it is open."""
    return _labelled(batches, source, {each.source: each.source for each in batches.origins})


def with_labels_from(batches: Batches, given: Any, narrowing: Narrowing) -> Batches:
    """Adds another source's labels. A photo is found by its bytes, or else by its name."""
    source = open_sources(given, narrowing._replace(wants_truth=True))
    with source.resources:
        if source.truth is None:
            unused = (str(note) for note in source.warnings if note.code == "annotations-unused")
            raise UsageError("--labels has no labels", next(unused, LABEL_FORMS))
        photos = {origin.source: origin.source_hash for origin in batches.origins}
        namesakes = _namesakes(photos, source.names)
        names = _with_the_same_bytes(photos, namesakes, source)
        by_name = {photo: found[0] for photo, found in namesakes.items() if _is_plain(photo, found)}
        batches = _labelled(batches, source, by_name | names)
    if batches.truth is None:
        message = f"--labels has no labels for any of the samples, such as {batches.origins[0]}"
        raise UsageError(message, "Give the labelled source that the set was built from.")
    problems = list(batches.problems)
    if changed := [photo for photo in by_name if photos[photo] and photo not in names]:
        number = counted(len(changed), "photo")
        message = f"the labelled file has other bytes than the set's for {number}: {some(changed)}"
        hint = "The labels are matched by name. Check that they are for the same pictures."
        problems.append(warning("labels-differ", "", message, hint))
    if missing := [str(origin) for origin in batches.origins if origin.labelled_as is None]:
        message = f"there are no labels for {counted(len(missing), 'sample')}: {some(missing)}"
        problems.append(warning("unlabelled", "", message, "They are not scored."))
    return replace(batches, problems=problems)


def _labelled(batches: Batches, source: Source, names: dict[str, str]) -> Batches:
    """Keeps the labels of these photos, placed in their upright pixels.

    `names` gives each photo's name in the source.
    """
    if (truth := source.truth) is None:
        return batches
    objects, labels, masks = {}, {}, _PackedMasks()
    problems, notes = list(batches.problems), list(batches.notes)
    photos = {
        names[origin.source]: _LabelPlacer(source, names[origin.source], origin.size)
        for origin in batches.origins
        if origin.source in names
    }
    known = set()
    for name, photo in photos.items():
        try:
            found, label, mask = truth.objects(name), truth.label(name), truth.mask(name)
            objects[name], labels[name] = found and list(map(photo.placed, found)), label
            if mask is not None:
                masks.add(name, photo.turned(mask), photo.size)
        except DataError as cause:
            fault = cause.problem
            message = f"{fault.message}, so {name if fault.file else 'it'} is not scored"
            code = "labels-unused" if fault.code == "unplaced-box" else fault.code
            problems.append(warning(code, fault.file or name, message, fault.hint))
            continue
        if found is not None or label is not None or mask is not None:
            known.add(name)
    if masks.are_black_and_white:
        notes.append("The masks hold only 0 and 255, so 255 is read as the class 1.")
    origins = [
        replace(origin, labelled_as=name, size=photos[name].known_size)
        if (name := names.get(origin.source, "")) in known
        else replace(origin, labelled_as=None)
        for origin in batches.origins
    ]
    kept = truth._replace(objects=objects.get, label=labels.get, mask=masks.get) if known else None
    return replace(batches, origins=origins, truth=kept, problems=problems, notes=notes)


class _LabelPlacer:
    """Places labels that were drawn on a resized copy, or on a photo that was not turned upright.

    Its methods raise a `DataError` for labels that are for a picture of another shape.
    """

    def __init__(self, source: Source, name: str, size: Size | None) -> None:
        self._source, self._name, self.known_size = source, name, size

    @property
    def size(self) -> Size:
        self.known_size = self.known_size or self._header[0]
        return self.known_size

    def placed(self, found: AnnotatedObject) -> AnnotatedObject:
        box, outline = found.box, found.outline
        orientation = self._orientation_for(box.frame)
        left, top, right, bottom = upright_edges(box, self.size, orientation)
        # Where three corners of a pixel land says where any point does.
        pixel = (Box(x, y, 0, 0, "", box.frame) for x, y in ((0, 0), (1, 0), (0, 1)))
        corners = np.array([upright_edges(each, self.size, orientation)[:2] for each in pixel])
        shift, matrix = corners[0], corners[1:] - corners[0]
        if isinstance(outline, dict):
            outline = self._placed_runs(outline)
        elif outline:
            parts = (np.reshape(polygon, (-1, 2)) @ matrix + shift for polygon in outline)
            outline = [points.ravel().tolist() for points in parts]
        keypoints = None
        if found.keypoints:
            points = np.array(found.keypoints, float).reshape(-1, 3)
            points[:, :2] = points[:, :2] @ matrix + shift
            keypoints = points.ravel().tolist()
        stretch = abs(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
        return found._replace(
            box=Box(left, top, right - left, bottom - top, box.label, self.size),
            area=found.area and float(found.area * stretch),
            outline=outline,
            keypoints=keypoints,
        )

    def turned(self, mask: Array) -> Array:
        """Turns a mask upright, and keeps its own resolution."""
        return turned_upright(mask, self._orientation_of_mask(mask.shape[1], mask.shape[0]))

    def _placed_runs(self, runs: dict[str, Any]) -> Any:
        """Places run lengths in the photo. It checks them, as pycocotools hangs on wrong ones."""
        from pycocotools import mask as coco

        height, width = runs["size"]
        orientation, pixels = self._orientation_of_mask(width, height), None
        with suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' own, under NumPy 2
            pixels = coco.decode(cast(Any, runs)) if width * height <= MAX_PIXELS else None
        if pixels is None or np.count_nonzero(pixels) != coco.area(cast(Any, runs)):
            message = f"has a mask whose run lengths do not fit its size of {width}x{height}"
            raise DataError("not-coco", "", message, "Export the annotations again.")
        return coco.encode(
            np.asfortranarray(_resized(turned_upright(pixels, orientation), self.size))
        )

    def _orientation_of_mask(self, width: int, height: int) -> int:
        orientation = self._orientation_for((width, height))
        try:
            upright_edges(Box(0, 0, width, height, "", (width, height)), self.size, orientation)
        except DataError as cause:
            message = f"is {dimensions(self.size)}, but its mask is {width}x{height}"
            raise DataError("labels-unused", "", message, cause.problem.hint) from cause
        return orientation

    def _orientation_for(self, frame: tuple[float, float] | None) -> int:
        """Gives the EXIF turn that a labelling tool has ignored. Only a quarter turn shows."""
        width, height = frame or self.size
        is_sideways = (width - height) * (self.size[0] - self.size[1]) < 0
        return self._header[1] if is_sideways and self._header[1] > 4 else 1

    @cached_property
    def _header(self) -> tuple[Size, int]:
        """The upright size and the EXIF orientation."""
        picture = open_picture(_bytes_of(self._source, self._name), DecodingSettings())
        return picture.upright_size, picture.orientation


class _PackedMasks:
    """Index masks, kept compressed until one is asked for."""

    def __init__(self) -> None:
        self._packed: dict[str, tuple[bytes, Size]] = {}
        self._has_white = self._has_grey = False

    @property
    def are_black_and_white(self) -> bool:
        """Whether the masks hold only 0 and 255, in which case 255 cannot mean "ignore"."""
        return self._has_white and not self._has_grey

    def add(self, name: str, mask: Array, photo: Size) -> None:
        is_white = mask == 255
        self._has_white |= bool(is_white.any())
        self._has_grey = self._has_grey or bool(mask[~is_white].any())
        stream = io.BytesIO()
        np.save(stream, mask)
        self._packed[name] = zlib.compress(stream.getvalue(), 1), photo

    def get(self, name: str) -> Array | None:
        if name not in self._packed:
            return None
        data, photo = self._packed[name]
        mask = _resized(np.load(io.BytesIO(zlib.decompress(data))), photo)
        return mask // 255 if self.are_black_and_white else mask


def _resized(mask: Array, size: Size) -> Array:
    """Resizes a mask by the nearest pixel, as classes cannot be mixed."""
    if mask.shape == size[::-1]:
        return mask
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, size[::-1], strict=True)
    )
    resized: Array = mask[np.ix_(rows, columns)]
    return resized


def _namesakes(photos: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Gives each photo the names with its stem, those that share more of its folders first."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[PurePosixPath(name).stem].append(name)
    found = {photo: by_stem.get(PurePosixPath(photo).stem, []) for photo in photos}
    return {
        photo: sorted(alike, key=lambda name: -_likeness(photo, name))
        for photo, alike in found.items()
        if alike
    }


def _likeness(one: str, other: str) -> int:
    """How many folders two names share, counted from the file upwards."""
    ours, theirs = (reversed(name.split("/")[:-1]) for name in (one, other))
    are_equal = (our == their for our, their in zip(ours, theirs, strict=False))
    return len(list(takewhile(bool, are_equal)))


def _is_plain(photo: str, namesakes: list[str]) -> bool:
    """Whether the first namesake shares more folders with the photo than any other does."""
    return len(namesakes) == 1 or _likeness(photo, namesakes[0]) > _likeness(photo, namesakes[1])


def _with_the_same_bytes(
    photos: dict[str, str | None], namesakes: dict[str, list[str]], source: Source
) -> dict[str, str]:
    """Finds photos by their hashes. The likeliest files are read first, until all are found."""
    hashes = {photo: found for photo, found in photos.items() if found}
    likeliest = [namesakes[photo][0] for photo in hashes if photo in namesakes]
    waiting = list(dict.fromkeys(likeliest + source.names))
    missing, name_of = set(hashes.values()), dict[str, str]()
    for at, name in enumerate(waiting):
        if not missing:
            break
        if source.prefetch and at % _FETCHED_AT_ONCE == 0:
            source.prefetch(waiting[at : at + _FETCHED_AT_ONCE])
        if (found := checksum(_bytes_of(source, name))) in missing:
            missing.remove(found)
            name_of[found] = name
    return {photo: name_of[found] for photo, found in hashes.items() if found in name_of}


def _bytes_of(source: Source, name: str) -> bytes:
    """Reads a file. One that cannot be read is empty, so its sample counts as not found."""
    try:
        stream, size = source.open(name)
        with stream:
            return stream.read(min(size, MAX_FILE_BYTES))
    except MemoryError:
        raise
    except Exception:  # archives and servers raise their own kinds
        return b""
