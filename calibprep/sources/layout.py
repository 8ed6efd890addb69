"""What a data set's folder names say: which split, which class, and which images are masks."""

import re
from collections.abc import Collection
from dataclasses import replace

from calibprep.problems import Problem, UsageError, nearest, some, warning
from calibprep.sources.source import Source

_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:-dev)?\d*", re.IGNORECASE)
_IMAGES = re.compile(r"(jpeg|jpg|rgb)?_?(images?|imgs?)(_dir)?|leftimg8bit", re.IGNORECASE)
_MASKS = re.compile(
    r"masks?|labels?|annotations?|ann_dir|segmentation\w*|gt\w{0,6}|ground_?truth|panoptic_\w+|\w+_masks?",
    re.IGNORECASE,
)


def split_kind(name: str) -> str | None:
    """train, val or test, for a name such as val2017 or validation."""
    found = _SPLIT.fullmatch(name)
    return found[1].lower() if found else None


def choose_split(splits: Collection[str], wanted: str | None) -> tuple[str, list[Problem]]:
    """The split asked for; otherwise validation, with a word about it."""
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


def without_masks(source: Source) -> Source:
    """Leave out folders of label masks that lie beside a folder of images."""
    folders = _folders(source.names)
    steps = {(*parts[: at + 1],) for parts in folders.values() for at in range(len(parts))}
    with_images = {
        step[:-1] for step in steps if _IMAGES.fullmatch(step[-1]) or split_kind(step[-1])
    }
    masks = {step for step in steps if _MASKS.fullmatch(step[-1]) and step[:-1] in with_images}
    if not masks:
        return source
    prefixes = tuple(sorted("/".join(step) + "/" for step in masks))
    message = f"{some(prefixes)} was left out as label masks"
    note = warning("masks-ignored", "", message, "To use such a folder, give it as the source.")
    names = [name for name in source.names if not name.startswith(prefixes)]
    return replace(source, names=names, warnings=[*source.warnings, note])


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
    names = [name for name in source.names if split_of[name.rpartition("/")[0]] == chosen]
    return replace(source, names=names, warnings=[*source.warnings, *notes])


def with_folder_classes(source: Source) -> Source:
    """Take each image's class from its folder's name."""
    class_of = {
        folder: [part for part in parts if not _IMAGES.fullmatch(part) and not split_kind(part)][
            -1:
        ]
        for folder, parts in _folders(source.names).items()
    }
    classes = sorted({name for names in class_of.values() for name in names})
    return replace(source, classes=classes, labels=lambda name: class_of[name.rpartition("/")[0]])


def _folders(names: list[str]) -> dict[str, list[str]]:
    folders = {name.rpartition("/")[0] for name in names}
    return {folder: folder.split("/") if folder else [] for folder in folders}
