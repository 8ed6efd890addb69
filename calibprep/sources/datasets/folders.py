"""A folder that has no annotation file: its photos, or else its videos."""

import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath

from calibprep.problems import DataError, Problem, warning
from calibprep.problems.wording import some
from calibprep.sources.datasets.lists import read_list
from calibprep.sources.guessing import layout
from calibprep.sources.guessing.masks import only_photos, with_mask_truth
from calibprep.sources.source import Exclusion, Narrowing, Source, composed
from calibprep.sources.storage.tree import (
    PASSED_OVER,
    FileKind,
    Listing,
    Tree,
    holds_our_set,
    images_in,
    passed_over,
)

KINDS_HINT = "Give a folder, a COCO file, a data.yaml, a list, an archive, a video or a URL."
CONVERT_HINT = "`calibprep convert` gives a set another target or format, and keeps its pixels."

_VOC_LIST = re.compile(r"(?P<top>(?:.*/)?)ImageSets/(?:(?P<task>[^/]+)/)?(?P<split>[^/]+)\.txt")


def open_plain(
    tree: Tree,
    root: Path,
    listing: Listing,
    shown: Path,
    narrowing: Narrowing,
    exclusion: Exclusion,
    resources: ExitStack,
) -> Source:
    every_image = images_in(tree, root, listing)
    source = exclusion.applied(every_image)
    others = {
        kind: sorted(name for name in listing.files[kind] if not exclusion.matches(name))
        for kind in PASSED_OVER
    }
    if source.names:
        source, masks = only_photos(source, root)
        source = source.noting(*passed_over(others, "video", "unread"))
    elif others["video"]:
        from calibprep.sources.storage.video import open_videos

        videos = layout.one_split(replace(source, names=others["video"]), narrowing.split)
        source = open_videos(videos, resources).noting(*passed_over(others, "unread"))
        return layout.with_folder_classes(source) if narrowing.needs_classes else source
    elif every_image.names:
        return every_image  # the caller says that --exclude leaves nothing
    else:
        raise _no_images(shown, listing, others, holds_our_set(tree, root))
    every_split = source.names
    listed = _one_voc_split(source, tree, root, listing, narrowing.split)
    source = listed or layout.one_split(source, narrowing.split)
    if not narrowing.wants_truth and not narrowing.needs_classes:
        return source
    # A folder of masks is no class, even while some of them wait to be judged.
    photos = source.keeping(lambda name: name not in masks)
    every_photo = [name for name in every_image.names if name not in masks]
    photos = with_labels(photos, tree, root, narrowing, every_photo)
    if narrowing.wants_truth:
        unmasked = [name for name in every_split if name not in masks]
        photos = with_mask_truth(photos, every_image, masks, unmasked)
        photos = photos.noting(*_unread_labels(photos, listing))
    return replace(photos, names=source.names)


def _unread_labels(photos: Source, listing: Listing) -> list[Problem]:
    """Says so if the only labels are in a form that is not read, or in a table."""
    if photos.truth and photos.truth.kind != "folders":
        return []
    files = sorted([*listing.files["other"], *listing.files["notes"]])
    stems = {PurePosixPath(name).stem for name in photos.names} if files else set()
    for file in map(PurePosixPath, files):
        suffix = file.suffix.lower()
        if suffix in (".xml", ".json") and file.stem in stems:
            message = f"labels in one {suffix[1:].upper()} file for each photo are not read"
            hint = "To score a model by them, convert them to COCO or YOLO labels."
        elif suffix == ".csv" and not photos.truth:
            message = "a table among the photos is not read"
            hint = "If it holds their labels, give it as the source."
        else:
            continue
        return [warning("annotations-unused", str(file), message, hint)]
    return []


def with_labels(
    source: Source, tree: Tree, root: Path, narrowing: Narrowing, every_name: list[str]
) -> Source:
    """Adds classes from the folders' names, and boxes or missing classes from label files."""
    if not narrowing.wants_truth and not narrowing.needs_classes:
        return source
    from calibprep.sources.datasets.yolo import LabelFiles

    labels = LabelFiles(tree, root)
    if narrowing.wants_truth:
        source = labels.with_truth(source, {})
        source = layout.with_folder_truth(source, every_name)
    if not narrowing.needs_classes:
        return source
    by_folder = layout.with_folder_classes(source)
    # A single folder, such as obj_train_data, says less than label files do.
    if len(by_folder.classes) > 1 and not narrowing.needs_boxes:
        return by_folder
    classes = labels.numbered_classes(source.names)
    if not classes and not narrowing.needs_boxes:
        return by_folder
    return labels.added_to(source, classes, narrowing.needs_boxes)


def _no_images(
    shown: Path, listing: Listing, others: dict[FileKind, list[str]], is_set: bool
) -> DataError:
    if is_set or listing.sets:
        return DataError("no-images", shown, "holds a set, but no photos", CONVERT_HINT)
    for cause in [*listing.warnings, *passed_over(others, "unread", "archive")]:
        place = f"{cause.file}: " if cause.file else ""
        return DataError("no-images", shown, f"holds no images; {place}{cause.message}", cause.hint)
    return DataError("no-images", shown, "holds no images", KINDS_HINT)


def _one_voc_split(
    source: Source, tree: Tree, root: Path, listing: Listing, wanted: str | None
) -> Source | None:
    """Keeps the split that a list such as ImageSets/Main/val.txt names. None if there is none."""
    lists: dict[str, dict[str, str]] = defaultdict(dict)  # by split, and by data set
    notes = listing.files["notes"]
    found = [
        match for name in notes if "ImageSets/" in name and (match := _VOC_LIST.fullmatch(name))
    ]
    for match in sorted(found, key=lambda m: (m["task"] != "Main", m["task"] != "Segmentation")):
        split, images = match["split"], f"{match['top']}JPEGImages/"
        is_split = layout.split_kind(split) or split in ("trainval", wanted)
        if is_split and tree.is_folder(root / images):
            lists[split].setdefault(images, match[0])
    if not lists or (wanted is None and "val" not in map(layout.split_kind, lists)):
        return None
    chosen, remarks = layout.choose_split(lists, wanted)
    # Of all the images, so that an excluded one is not called missing. A photo goes before a mask.
    names = [*listing.files["image"], *source.names]
    name_of = {composed(name.rpartition(".")[0]): name for name in names}
    kept, absent = set(), []
    for images, file in lists[chosen].items():
        for line in read_list(root / file, tree):
            stem, *flags = line.split() or [""]
            if flags == ["-1"]:  # in a class's own list, an image without that class
                continue
            spellings = (line, stem, line.rpartition(".")[0])
            matches = (name_of.get(composed(images + spelling)) for spelling in spellings)
            if name := next(filter(None, matches), None):
                kept.add(name)
            else:
                absent.append(stem)
    if not kept:  # DAVIS has these folders too, but lists clips
        message = "names none of the images in JPEGImages"
        if wanted:
            raise DataError("no-images", root / file, message, "Choose another --split, or none.")
        return source.noting(
            warning("annotations-unused", file, f"{message}, so every image is used")
        )
    if absent:
        message = f"these images are listed for {chosen}, but were not found: {some(absent)}"
        remarks.append(warning("missing-file", "", message))
    return source.keeping(kept.__contains__).noting(*remarks)
