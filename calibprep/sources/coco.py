"""A COCO data set. Only files inside the image root are read, and no URL is fetched."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calibprep.problems import DataError, Problem, StrPath, UsageError, warning
from calibprep.problems.wording import counted, some
from calibprep.sources.coco_file import Id, Image, from_objects, read_dataset
from calibprep.sources.coco_labels import plain_id, read_labels
from calibprep.sources.layout import split_kind, without_mask_folders
from calibprep.sources.locating import locate, path_parts, unused_label
from calibprep.sources.roots import split_of_annotations
from calibprep.sources.source import Narrowing, Source
from calibprep.sources.tree import Tree, images_in
from calibprep.system.files import Opened


def open_coco(
    tree: Tree, given: Path | dict[str, Any], images: Source | None, narrowing: Narrowing
) -> Source:
    """`given` is a file or a `COCO` object's data. `images` is the root, if the user gave one."""
    file = given if isinstance(given, Path) else None
    label = file or "the COCO object"
    needs_shapes = narrowing.needs_boxes or narrowing.wants_truth
    if file:
        dataset = read_dataset(tree, file, needs_shapes)
    else:
        dataset = from_objects(given, label, needs_shapes)
    is_licensed = _license_filter(dataset.images, narrowing.licenses)
    declared = [_declared_path(image) for image in dataset.images]
    if not any(declared):
        message = "lists no image with a file_name or a coco_url"
        raise DataError("no-images", label, message, "Check that it is the right file.")
    roots = [images] if images else _likely_roots(tree, file, declared)
    root, found = _find_images(declared, roots, label)

    ids_of: dict[str, list[Id]] = {}
    absent: dict[str, list[str]] = {}
    sizes, present = {}, set(root.names)
    for image, path in zip(dataset.images, declared, strict=True):
        if not is_licensed(image):
            continue
        if len(matches := found[path]) == 1:
            name = matches[0]
        else:
            name = unused_label(_name_of_absent(path, image), present, absent)
            absent[name] = matches
        ids_of.setdefault(name, []).append(plain_id(image.id))
        if size := _declared_size(image):
            sizes[name] = size

    def open_image(name: str) -> Opened:
        if absent.get(name):
            message = f"could be any of {some(absent[name])}"
            raise DataError("ambiguous-path", name, message, "Narrow the root with --images.")
        if name in absent:
            message = "is in the annotations, but not inside the image root"
            raise DataError("missing-file", name, message, "Fetch it, or check --images.")
        return root.open(name)

    def prefetch(names: Sequence[str]) -> None:
        if root.prefetch:
            root.prefetch([name for name in names if name not in absent])

    classes, labels, notes = read_labels(dataset, ids_of)
    notes += _other_split(file, found) if file and not images else []
    if twice := [name for name, ids in ids_of.items() if len(ids) > 1]:
        notes.append(warning("repeated-entry", "", f"listed twice, used once: {some(twice)}"))
    notes += [note for note in root.warnings if absent and note.code == "unreadable"]
    source = replace(
        root,
        names=list(ids_of),
        open=open_image,
        prefetch=prefetch if root.prefetch else None,
        path_of=lambda name: None if name in absent else root.path_of(name),
        warnings=notes,
        classes=classes,
        labels=labels,
        declared_sizes=sizes,
    )
    if not needs_shapes:
        return source
    from calibprep.sources.coco_boxes import Annotations

    annotations = Annotations(dataset, label, ids_of, sizes)
    if narrowing.needs_boxes:
        source.boxes = annotations.boxes(narrowing.categories)
    try:
        return replace(source, truth=annotations.truth() if narrowing.wants_truth else None)
    except DataError as cause:
        return source.without_truth(cause.problem)


def confined_folder(tree: Tree, root: Path) -> Source:
    """A folder whose links may not lead outside it: a downloaded data set can bring its own."""
    source = images_in(tree, root, tree.listing(root))
    if not tree.is_local:
        return source
    inside = os.path.join(os.path.realpath(root), "")

    def is_inside(name: str) -> bool:
        return os.path.realpath(inside + name).startswith(inside)

    def open_inside(name: str) -> Opened:
        if not is_inside(name):
            hint = "Give --images the folder that the links lead to, or use this one as the source."
            raise DataError("outside-root", name, "is a link that leaves the image root", hint)
        return source.open(name)

    return replace(
        source,
        open=open_inside,
        path_of=lambda name: source.path_of(name) if is_inside(name) else None,
    )


def _likely_roots(tree: Tree, file: Path | None, declared: list[str]) -> Iterator[Source]:
    if file is None:
        raise UsageError("a COCO object does not say where its images are", "Pass images=FOLDER.")
    folder = Path(os.path.abspath(file)).parent
    top = folder.parent if folder.name.lower() == "annotations" else folder
    split = split_of_annotations(file)
    # A split's own folder comes first: other splits can hold other images under the same names.
    roots = [*_split_folders(tree, top, split), *_split_folders(tree, top / "images", split)]
    roots += [top / "images", top / "data", top]
    first = path_parts(next(path for path in declared if path))
    if len(first) > 1:
        roots.sort(key=lambda root: not tree.is_file(root.joinpath(*first)))
    return (confined_folder(tree, root) for root in roots if tree.is_folder(root))


def _split_folders(tree: Tree, parent: Path, split: str) -> list[Path]:
    """For val.json, the folder may be called valid or val2017."""
    kind = split_kind(split)
    if not kind or tree.is_folder(parent / split):
        return [parent / split]
    alike = [name for name in tree.entries(parent) if split_kind(name) == kind]
    return [parent / alike[0]] if len(alike) == 1 else []


def _find_images(
    declared: list[str], roots: Iterable[Source], label: StrPath
) -> tuple[Source, dict[str, list[str]]]:
    distinct = list(dict.fromkeys(declared))
    unreadable = []
    for root in roots:
        source, _ = without_mask_folders(root)
        unreadable += [note for note in root.warnings if note.code == "unreadable"]
        found = locate(distinct, source.names)
        if any(found.values()):
            return source, found
    if unreadable:
        raise DataError.of(unreadable[0], unreadable[0].file)
    message = f"none of its {counted(len(distinct), 'image')} was found, such as {distinct[0]!r}"
    hint = "Give their folder with --images, or choose another --split."
    raise DataError("no-images", label, message, hint)


def _declared_path(image: Image) -> str:
    return image.file_name or "/".join(path_parts(image.coco_url or "")[-2:])  # LVIS


def _name_of_absent(path: str, image: Image) -> str:
    """A name for the manifest, which holds no absolute paths."""
    parts = path_parts(path) or [f"image {image.id}"]
    return "/".join(parts[-1:] if path.startswith(("/", "\\")) or ":" in path else parts)


def _declared_size(image: Image) -> tuple[int, int] | None:
    try:
        size = int(image.width), int(image.height)
    except (TypeError, ValueError):
        return None
    return size if min(size) > 0 else None


def _license_filter(images: list[Image], licenses: Sequence[str]) -> Callable[[Image], bool]:
    wanted = set(licenses)
    present = {str(image.license) for image in images if wanted and image.license is not None}
    if wanted and wanted.isdisjoint(present):
        message = f"no image has the license {some(licenses)}"
        raise UsageError(message, f"The ids in use are: {some(sorted(present), 20) or 'none'}.")
    return lambda image: not wanted or str(image.license) in wanted


def _other_split(file: Path, found: dict[str, list[str]]) -> list[Problem]:
    """Some data sets keep all their images in train/. In others, the splits repeat file names."""
    own = split_kind(split_of_annotations(file))
    for path, names in found.items():
        for folder in names[0].split("/")[:-1] if own and len(names) == 1 else ():
            if split_kind(folder) not in (None, own) and folder not in path:
                message = f"the annotations are for {own}, but their images were found in {folder}"
                hint = "If those are other images of the same names, give --images."
                return [warning("split-mismatch", "", message, hint)]
    return []
