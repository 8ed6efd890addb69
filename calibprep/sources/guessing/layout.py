"""What a data set's folder names say: which split, which class, and which hold masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from calibprep.problems import Problem, UsageError, warning
from calibprep.problems.wording import nearest, some
from calibprep.sources.source import ClassId, Source, Truth, class_number

_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:-dev)?\d*", re.IGNORECASE)
_IMAGES = re.compile(r"(jpeg|jpg|rgb)?(images?|imgs?)(_dir)?|leftimg8bit", re.IGNORECASE)
_ONLY_FOR_MASKS = r"segmentation(class|object)\w*|annotationsvisualization|gtfine|gtcoarse"
_MASKS = re.compile(
    r"(?P<prefix>.*?)_?(masks?|labels?|annot|annotations?|ann_dir|ground_?truth|gt|segmentations?"
    rf"|{_ONLY_FOR_MASKS})",
    re.IGNORECASE,
)


def is_image_folder(name: str) -> bool:
    """Whether a folder is named like images, JPEGImages or train_imgs."""
    return any(map(_IMAGES.fullmatch, (name, name.rpartition("_")[2])))


def split_kind(name: str) -> str | None:
    """Gives train, val or test for a name such as val2017 or validation."""
    found = _SPLIT.fullmatch(name)
    return found[1].lower() if found else None


def choose_split(splits: Collection[str], wanted: str | None) -> tuple[str, list[Problem]]:
    """Chooses the split that is asked for, or else validation, with a warning that says so."""
    ordered = sorted(splits)
    if wanted is not None:
        alike = [name for name in ordered if split_kind(name) == (split_kind(wanted) or wanted)]
        if wanted in splits or (len(alike) == 1 and wanted.isalpha()):
            return (wanted if wanted in splits else alike[0]), []
        message = f"there is no split {wanted!r}; the source has {some(ordered, 10) or 'none'}"
        raise UsageError(message, nearest(wanted, ordered))
    chosen = min(ordered, key=lambda name: {"val": 0, "train": 1}.get(split_kind(name) or "", 2))
    if len(ordered) == 1:
        return chosen, []
    message = f"the data set has the splits {some(ordered, 10)}; {chosen} is used"
    return chosen, [warning("split-chosen", "", message, "Choose another with --split NAME.")]


def mask_folders(names: list[str]) -> dict[str, list[str]]:
    """The files that a known layout keeps as labels, by the name of their folder."""
    folders = _folders(names)
    below = {parent: _masks_among(beside) for parent, beside in _children(folders).items()}
    mask_folder_of = {
        folder: name
        for folder, parts in folders.items()
        for at, name in enumerate(parts)
        if name in below[tuple(parts[:at])]
    }
    files = defaultdict(list)
    for name in names if mask_folder_of else ():
        if mask_folder := mask_folder_of.get(name.rpartition("/")[0]):
            files[mask_folder].append(name)
    return dict(sorted(files.items()))


def is_only_for_masks(name: str) -> bool:
    """Whether it is a name from Pascal VOC, LabelMe or Cityscapes, which no class would have."""
    return re.fullmatch(_ONLY_FOR_MASKS, name, re.IGNORECASE) is not None


def _masks_among(beside: set[str]) -> set[str]:
    """Finds the mask folders among siblings: masks beside images, train_masks beside train."""
    masks = set(filter(_is_for_splits, beside))
    others = beside - masks
    has_images = any(map(_IMAGES.fullmatch, others))
    if not all(_IMAGES.fullmatch(name) or split_kind(name.partition("_")[0]) for name in others):
        # Beside `images` and `cats`, `labels` may be a class.
        return set(filter(is_only_for_masks, masks)) if has_images else set()
    if has_images or len(others) > 1:
        return masks
    return {name for name in masks for split in others if name.startswith(split.partition("_")[0])}


def one_split(source: Source, wanted: str | None) -> Source:
    """Keep one split, if every image lies in one and validation is among them."""
    split_of = {
        folder: next((part for part in parts if part == wanted or split_kind(part)), "")
        for folder, parts in _folders(source.names).items()
    }
    splits = set(split_of.values())
    if wanted is None and ("" in splits or "val" not in map(split_kind, splits)):
        return source
    chosen, notes = choose_split(splits - {""}, wanted)
    return source.keeping(lambda name: split_of[name.rpartition("/")[0]] == chosen).noting(*notes)


def with_folder_classes(source: Source) -> Source:
    """Take each image's class from its folder's name."""
    class_of = _class_by_folder(source.names)

    def labels(name: str) -> list[str]:
        folder = name.rpartition("/")[0]
        return [class_of[folder]] if folder in class_of else []

    return replace(source, classes=sorted(set(class_of.values())), labels=labels)


def with_folder_truth(source: Source, every_name: list[str], stated: Sequence[str] = ()) -> Source:
    """A class's id is its place among the stated names, else its number, else its sorted place.

    `every_name` has the other splits and the excluded images too, so that no class moves up.
    """
    if source.truth:  # labels say more than folders do
        return source
    class_of = _class_by_folder(every_name)
    names = sorted(set(class_of.values()))
    if len(names) < 2:
        return source
    numbers = {number: name for name in names if (number := class_number(name)) is not None}
    classes: dict[ClassId, str] = dict(enumerate(stated if set(names) <= set(stated) else names))
    if len(numbers) == len(names) and not stated:
        classes = dict(numbers.items())
    id_of = {name: id for id, name in classes.items()}

    def label(name: str) -> ClassId | None:
        return id_of.get(class_of.get(name.rpartition("/")[0], ""))

    return replace(source, truth=Truth("folders", classes, label=label))


def _class_by_folder(names: list[str]) -> dict[str, str]:
    folders, class_of = _folders(names), {}
    children = _children(folders)
    for folder, parts in folders.items():
        for at, name in enumerate(parts):  # the last one counts
            if not is_image_folder(name) and not _are_splits(children[tuple(parts[:at])]):
                class_of[folder] = name
    return class_of


def _folders(names: list[str]) -> dict[str, list[str]]:
    folders = {name.rpartition("/")[0] for name in names}
    return {folder: folder.split("/") if folder else [] for folder in folders}


def _children(folders: dict[str, list[str]]) -> dict[tuple[str, ...], set[str]]:
    children = defaultdict(set)
    for parts in folders.values():
        for at, name in enumerate(parts):
            children[tuple(parts[:at])].add(name)
    return children


def _are_splits(names: set[str]) -> bool:
    """Whether sibling folders are splits. Beside `bus` and `car`, `train` is a class."""
    others = [name for name in names if not _is_for_splits(name)]
    return bool(others) and all(map(split_kind, others))


def _is_for_splits(name: str) -> bool:
    """Whether a folder is named like masks or val_labels, but not like with_mask."""
    found = _MASKS.fullmatch(name)
    return found is not None and (not found["prefix"] or split_kind(found["prefix"]) is not None)
