"""What a data set's file and folder names say: its root, splits, classes and masks."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from calibprep.problems import Problem, UsageError, warning
from calibprep.problems.wording import nearest, some
from calibprep.sources.source import ClassId, Narrowing, Source, Truth, class_number, is_hidden
from calibprep.sources.storage.tree import Listing, Tree, head_of

_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:-dev)?\d*", re.IGNORECASE)
_IMAGES = re.compile(r"(jpeg|jpg|rgb)?(images?|imgs?)(_dir)?|leftimg8bit", re.IGNORECASE)
_ONLY_FOR_MASKS = r"segmentation(class|object)\w*|annotationsvisualization|gtfine|gtcoarse"
_MASKS = re.compile(
    r"(?P<prefix>.*?)_?(masks?|labels?|annot|annotations?|ann_dir|ground_?truth|gt|segmentations?"
    rf"|{_ONLY_FOR_MASKS})",
    re.IGNORECASE,
)

YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_KINDS = re.compile(
    r"(instances|lvis_v[\d.]+|panoptic|stuff|person_keypoints|captions|image_info)_(.+)"
)
_COCO_NAMES = re.compile(
    r"(instances|person_keypoints|_annotations\.coco)(_.+)?|captions_(train|val)\d+"
)
_SUGGESTIVE = re.compile(r"coco|instances|annotations|labels|keypoints|captions|lvis|panoptic")
_HEAD_BYTES = 1 << 20
_MOST_FILES = 40  # more JSON files than this are sidecars, one an image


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


# Recognises a data set's root by the annotation files in it.


def find_index(tree: Tree, root: Path, narrowing: Narrowing) -> tuple[Path | None, list[Problem]]:
    """The data.yaml or the COCO file that describes the data set in `root`, if there is one."""
    needs_more_than_images = narrowing.needs_classes or narrowing.split
    for name in (*YAML_NAMES, "obj.data") if needs_more_than_images else YAML_NAMES:
        if tree.is_file(root / name):
            return root / name, []
    return _find_coco(tree, root, narrowing.split)


def folders_with_annotations(listing: Listing) -> list[tuple[str, bool]]:
    """Inner folders that may be a data set's root, and whether each holds all of the images."""
    files = [name for name in listing.files["notes"] if not name.endswith(".txt")]
    folders = {posixpath.dirname(name) for name in files}
    folders |= {posixpath.dirname(folder) for folder in folders}  # as for annotations/a.json
    nearest = sorted(folders - {""}, key=lambda folder: (folder.count("/"), folder))[:_MOST_FILES]
    images = listing.files["image"]
    found = [(folder, all(name.startswith(f"{folder}/") for name in images)) for folder in nearest]
    return sorted(found, key=lambda pair: not pair[1])


def _find_coco(tree: Tree, root: Path, split: str | None) -> tuple[Path | None, list[Problem]]:
    files = [root / "_annotations.coco.json", root / "result.json"]
    for path in _json_files_and_splits(tree, root, split):
        is_json = path.suffix.lower() == ".json"
        files += [path] if is_json else _json_files_and_splits(tree, path, None)
    files = [file for file in set(files) if tree.is_file(file)]
    tree.prefetch(list(map(str, files)))
    by_split = defaultdict(list)
    for file in sorted(files, key=_preference):
        if _looks_like_coco(tree, file):
            by_split[split_of_annotations(file)].append(file)
    if not by_split:
        return None, []
    chosen, notes = choose_split(by_split, split)
    used, *others = by_split[chosen]
    # A split's captions and keypoints are of the same images. Other files may list others.
    if unused := [file.name for file in others if not _KINDS.fullmatch(file.stem)]:
        message = f"the images of {used.name} are used, and not those of {some(unused)}"
        hint = "To choose, give one or several of these files as the source."
        notes.append(warning("annotations-unused", "", message, hint))
    return used, notes


def split_of_annotations(file: Path) -> str:
    if known := _KINDS.fullmatch(file.stem):
        return known[2]
    folder = Path(os.path.abspath(file)).parent.name
    words = [*re.split(r"[_. ]|-(?!dev)", file.stem), folder]
    fallback = folder if file.stem in ("_annotations.coco", "labels") else "default"
    return next((word for word in words if split_kind(word)), fallback)


def _preference(file: Path) -> tuple[bool, bool, str]:
    has_no_classes = file.name.startswith(("captions", "image_info", "person_keypoints"))
    return not file.name.startswith("instances"), has_no_classes, str(file)


def _json_files_and_splits(tree: Tree, folder: Path, split: str | None) -> list[Path]:
    """Lists a folder's JSON files. Of many, only those named like a whole data set count."""
    likely, others = list[str](), list[str]()
    for name in tree.entries(folder):
        if name[-5:].lower() == ".json":
            is_suggestive = _SUGGESTIVE.search(name) and len(likely) < 10 * _MOST_FILES
            (likely if is_suggestive else others).append(name)
        elif "." not in name and (
            name == split or name.lower() == "annotations" or split_kind(name)
        ):
            likely.append(name)
    names = likely + (others if len(others) <= _MOST_FILES else [])
    return [folder / name for name in names if not is_hidden(name)]


def _looks_like_coco(tree: Tree, file: Path) -> bool:
    if _COCO_NAMES.fullmatch(file.stem):  # even if damaged, or masks could slip in unannounced
        return True
    head = head_of(tree, file, _HEAD_BYTES)
    text = head.replace(b"\0", b"")  # UTF-16 too
    if re.search(rb'"images"\s*:\s*\[', text):
        return b'"file_name"' in text or b'"coco_url"' in text
    # In a large file, the annotations may come before the images.
    return len(head) == _HEAD_BYTES and b'"annotations"' in text and b'"image_id"' in text
