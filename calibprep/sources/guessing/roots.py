"""Recognises a data set's root by the annotation files in it."""

import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path

from calibprep.problems import Problem, warning
from calibprep.problems.wording import some
from calibprep.sources.guessing.layout import choose_split, split_kind
from calibprep.sources.source import Narrowing, is_hidden
from calibprep.sources.storage.tree import Listing, Tree, head_of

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
