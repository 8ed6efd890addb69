"""Finds each sample's photo in a labelled source, and keeps its ground truth."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

from calibprep.decoding import open_picture
from calibprep.decoding.picture import Settings
from calibprep.evaluation.batches import Batches
from calibprep.formats.signatures import MAX_FILE_BYTES
from calibprep.problems import DataError, UsageError, warning
from calibprep.problems.wording import counted, some
from calibprep.sampling.regions import Size, upright_edges
from calibprep.sources import open_sources
from calibprep.sources.source import AnnotatedObject, Box, Narrowing, Source
from calibprep.system.files import checksum

LABEL_FORMS = (
    "Labels come from COCO files, YOLO labels, class folders and lists with a label column."
)
_FETCHED_AT_ONCE = 256


def with_own_labels(batches: Batches, source: Source) -> Batches:
    """For samples that were made from this source, while it is open."""
    return _labelled(batches, source, {each.source: each.source for each in batches.origins})


def with_labels_from(batches: Batches, given: Any, split: str | None) -> Batches:
    """A photo is known by its bytes where the sample records them, and else by its name."""
    source = open_sources(given, Narrowing(split=split, wants_truth=True))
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
        hint = "They are joined by name. Check that they show the same."
        problems.append(warning("labels-differ", "", message, hint))
    if missing := [str(origin) for origin in batches.origins if origin.labelled_as is None]:
        message = f"there are no labels for {counted(len(missing), 'sample')}: {some(missing)}"
        problems.append(warning("unlabelled", "", message, "They are not scored."))
    return replace(batches, problems=problems)


def _labelled(batches: Batches, source: Source, names: dict[str, str]) -> Batches:
    """`names` gives each photo's name in the source. Only their labels are kept."""
    if source.truth is None:
        return batches
    objects, labels, problems = {}, {}, list(batches.problems)
    sizes = {names[each.source]: each.size for each in batches.origins if each.source in names}
    for name, size in sizes.items():
        try:
            objects[name], labels[name] = source.truth.objects(name), source.truth.label(name)
            if size and (found := objects[name]) and _is_sideways(found[0].box, size):
                objects[name] = _turned_upright(found, _bytes_of(source, name))
        except DataError as cause:
            message = f"{cause.problem.message}, so {name} is not scored"
            problems.append(replace(cause.problem, severity="warning", message=message))
    known = {
        photo: name
        for photo, name in names.items()
        if objects.get(name) is not None or labels.get(name) is not None
    }
    return replace(
        batches,
        origins=[replace(each, labelled_as=known.get(each.source)) for each in batches.origins],
        truth=source.truth._replace(objects=objects.get, label=labels.get) if known else None,
        problems=problems,
    )


def _is_sideways(box: Box, photo: Size) -> bool:
    """Whether it was drawn on a landscape picture and the photo is a portrait, or the reverse."""
    width, height = box.frame or photo
    return (width - height) * (photo[0] - photo[1]) < 0


def _turned_upright(objects: Sequence[AnnotatedObject], photo: bytes) -> Sequence[AnnotatedObject]:
    """Some labelling tools ignore the EXIF tag by which the photo has been turned."""
    turned = []
    try:
        picture = open_picture(photo, Settings())
        size = picture.upright_size
        for each in objects:
            left, top, right, bottom = upright_edges(each.box, size, picture.orientation)
            box = Box(left, top, right - left, bottom - top, each.box.label, size)
            turned.append(each._replace(box=box))
    except DataError:  # there is no such tag, and the scoring says that they do not fit
        return objects
    return turned


def _namesakes(photos: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """For each photo the names with its stem, those with more of its folders first."""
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
    """Whether the first is the only one that comes so close."""
    return len(namesakes) == 1 or _likeness(photo, namesakes[0]) > _likeness(photo, namesakes[1])


def _with_the_same_bytes(
    photos: dict[str, str | None], namesakes: dict[str, list[str]], source: Source
) -> dict[str, str]:
    """The likeliest files are read first, and the others only while a photo is missing."""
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
    """Empty for a file that cannot be read, whose sample is then reported as not found."""
    try:
        stream, size = source.open(name)
        with stream:
            return stream.read(min(size, MAX_FILE_BYTES))
    except MemoryError:
        raise
    except Exception:  # archives and servers raise their own kinds
        return b""
