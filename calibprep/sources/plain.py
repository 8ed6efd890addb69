"""A folder that has no annotation file: its photos, or else its videos."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from calibprep.problems import DataError
from calibprep.sources import layout
from calibprep.sources.excluding import Exclusion
from calibprep.sources.kinds import PASSED_OVER, Kind, passed_over
from calibprep.sources.source import Narrowing, Source
from calibprep.sources.tree import Listing, Tree, holds_our_set, images_in
from calibprep.sources.twins import only_photos
from calibprep.sources.voc import one_listed_split
from calibprep.sources.yolo_labels import Labels

KINDS_HINT = "Give a folder, a COCO file, a data.yaml, a list, an archive, a video or a URL."
CONVERT_HINT = "`calibprep convert` gives a set another target or format, and keeps its pixels."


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
        source = only_photos(source).noting(*passed_over(others, "video", "unread"))
    elif others["video"]:
        from calibprep.sources.video import open_videos

        videos = layout.one_split(replace(source, names=others["video"]), narrowing.split)
        source = open_videos(videos, resources).noting(*passed_over(others, "unread"))
        return layout.with_folder_classes(source) if narrowing.needs_classes else source
    elif every_image.names:
        return every_image  # the caller says that --exclude leaves nothing
    else:
        raise _no_images(shown, listing, others, holds_our_set(tree, root))
    listed = one_listed_split(source, tree, root, listing, narrowing.split)
    source = listed or layout.one_split(source, narrowing.split)
    return with_labels(source, tree, root, narrowing, every_image.names)


def with_labels(
    source: Source, tree: Tree, root: Path, narrowing: Narrowing, every_name: list[str]
) -> Source:
    """Classes from the folders' names; boxes, or classes that no folder gives, from label files."""
    if narrowing.wants_truth and not source.truth:
        source = Labels(tree, root).with_truth(source, {}, has_poses=False)
    if narrowing.wants_truth and not source.truth:
        source = layout.with_folder_truth(source, every_name)
    if not narrowing.needs_classes:
        return source
    by_folder, labels = layout.with_folder_classes(source), Labels(tree, root)
    # A single folder, such as obj_train_data, says less than label files do.
    if len(by_folder.classes) > 1 and not narrowing.needs_boxes:
        return by_folder
    classes = labels.numbered_classes(source.names)
    if not classes and not narrowing.needs_boxes:
        return by_folder
    return labels.added_to(source, classes, narrowing.needs_boxes, has_poses=False)


def _no_images(
    shown: Path, listing: Listing, others: dict[Kind, list[str]], is_set: bool
) -> DataError:
    if is_set or listing.sets:
        return DataError("no-images", shown, "holds a set, but no photos", CONVERT_HINT)
    for cause in [*listing.warnings, *passed_over(others, "unread", "archive")]:
        place = f"{cause.file}: " if cause.file else ""
        return DataError("no-images", shown, f"holds no images; {place}{cause.message}", cause.hint)
    return DataError("no-images", shown, "holds no images", KINDS_HINT)
