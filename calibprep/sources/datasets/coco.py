"""A COCO data set. Only files inside the image root are read, and no URL is fetched."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from calibprep.problems import DataError, Problem, StrPath, UsageError, warning
from calibprep.problems.wording import counted, some
from calibprep.sources.datasets.coco_file import (
    Annotation,
    CocoImage,
    Dataset,
    Detail,
    Id,
    PlacedAnnotation,
    WholeAnnotation,
    class_names,
    from_objects,
    plain_id,
    read_dataset,
    read_labels,
)
from calibprep.sources.guessing.layout import mask_folders, split_kind, split_of_annotations
from calibprep.sources.guessing.paths import likely_image_roots, locate
from calibprep.sources.source import (
    AnnotatedObject,
    Box,
    ClassId,
    Narrowing,
    Source,
    Truth,
    bounds_of_polygon,
    listed_twice,
    path_parts,
    unused_label,
)
from calibprep.sources.storage.tree import Tree, images_in
from calibprep.system.files import Opened

_Frame = tuple[float, float] | None
_Bounds = tuple[float, float, float, float]

_EMPTY = (0.0, 0.0, 0.0, 0.0)
_MALFORMED = (TypeError, ValueError, KeyError, OverflowError, msgspec.DecodeError)
_DETECTRON_XYWH = 1
_LONGEST_SIDE = 60_000  # pycocotools counts a mask's pixels in 32 bits
_MOST_FRACTION = 1.1  # a box may reach a little outside the image


def open_coco(
    tree: Tree, given: Path | dict[str, Any], images: Source | None, narrowing: Narrowing
) -> Source:
    """Opens a COCO file or a `COCO` object's data. `images` is the root, if the user gave one."""
    file = given if isinstance(given, Path) else None
    label = file or "the COCO object"
    detail: Detail = PlacedAnnotation if narrowing.needs_boxes else Annotation
    if narrowing.wants_truth:
        detail = WholeAnnotation
    dataset = read_dataset(tree, file, detail) if file else from_objects(given, label, detail)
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
            message = f"fits several files equally well: {some(absent[name])}"
            raise DataError("ambiguous-path", name, message, "Give its folder with --images.")
        if name in absent:
            message = "is in the annotations, but not in the folder of images"
            raise DataError("missing-file", name, message, "Fetch it, or check --images.")
        return root.open(name)

    def prefetch(names: Sequence[str]) -> None:
        if root.prefetch:
            root.prefetch([name for name in names if name not in absent])

    classes, labels, notes = read_labels(dataset, ids_of)
    notes += _other_split(file, found) if file and not images else []
    if twice := [name for name, ids in ids_of.items() if len(ids) > 1]:
        notes.append(listed_twice(twice))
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
    if detail is Annotation:
        return source
    annotations = _Annotations(dataset, label, ids_of, sizes)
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
            hint = "Give the links' target folder as --images, or this folder as the source."
            raise DataError("outside-root", name, "is a link out of the image folder", hint)
        return source.open(name)

    return replace(
        source,
        open=open_inside,
        path_of=lambda name: source.path_of(name) if is_inside(name) else None,
    )


def _likely_roots(tree: Tree, file: Path | None, declared: list[str]) -> Iterator[Source]:
    if file is None:
        raise UsageError("a COCO object does not say where its images are", "Pass images=FOLDER.")
    roots = likely_image_roots(tree, file, next(filter(None, declared)))
    return (confined_folder(tree, root) for root in roots)


def _find_images(
    declared: list[str], roots: Iterable[Source], label: StrPath
) -> tuple[Source, dict[str, list[str]]]:
    distinct = list(dict.fromkeys(declared))
    unreadable = []
    for root in roots:
        source = _without_masks(root, distinct)
        unreadable += [note for note in root.warnings if note.code == "unreadable"]
        found = locate(distinct, source.names)
        if any(found.values()):
            return source, found
    if unreadable:
        raise DataError.of(unreadable[0], unreadable[0].file)
    message = f"none of its {counted(len(distinct), 'image')} was found, such as {distinct[0]!r}"
    hint = "Give their folder with --images, or choose another --split."
    raise DataError("no-images", label, message, hint)


def _without_masks(root: Source, declared: list[str]) -> Source:
    """A mask must not stand in for the photo of its name, unless the file asks for that folder."""
    folders = mask_folders(root.names)
    asked_for = {part for path in declared for part in path_parts(path)[:-1]} if folders else set()
    masks = {name for folder in folders.keys() - asked_for for name in folders[folder]}
    return root.keeping(lambda name: name not in masks) if masks else root


def _declared_path(image: CocoImage) -> str:
    return image.file_name or "/".join(path_parts(image.coco_url or "")[-2:])  # LVIS


def _name_of_absent(path: str, image: CocoImage) -> str:
    """A name for the manifest, which holds no absolute paths."""
    parts = path_parts(path) or [f"image {image.id}"]
    return "/".join(parts[-1:] if path.startswith(("/", "\\")) or ":" in path else parts)


def _declared_size(image: CocoImage) -> tuple[int, int] | None:
    try:
        size = int(image.width), int(image.height)
    except (TypeError, ValueError):
        return None
    return size if min(size) > 0 else None


def _license_filter(
    images: list[CocoImage], licenses: Sequence[str]
) -> Callable[[CocoImage], bool]:
    wanted = set(licenses)
    present = {str(image.license) for image in images if wanted and image.license is not None}
    if wanted and wanted.isdisjoint(present):
        message = f"no image has the license {some(licenses)}"
        raise UsageError(message, f"The ids in use are: {some(sorted(present), 20) or 'none'}.")
    return lambda image: not wanted or str(image.license) in wanted


def _other_split(file: Path, found: dict[str, list[str]]) -> list[Problem]:
    """Warns if the images were found in another split's folder, where names may repeat."""
    own = split_kind(split_of_annotations(file))
    for path, names in found.items():
        for folder in names[0].split("/")[:-1] if own and len(names) == 1 else ():
            if split_kind(folder) not in (None, own) and folder not in path:
                message = f"the annotations are for {own}, but their images were found in {folder}"
                hint = "If those are other images of the same names, give --images."
                return [warning("split-mismatch", "", message, hint)]
    return []


class _Annotations:
    """What a file says of each image. `ids_of` and `sizes` go by the images' names."""

    def __init__(
        self,
        dataset: Dataset[PlacedAnnotation],
        file: StrPath,
        ids_of: dict[str, list[Id]],
        sizes: dict[str, tuple[int, int]],
    ) -> None:
        self._file, self._ids_of, self._sizes = file, ids_of, sizes
        self._class_names = class_names(dataset)
        self._plain_id = cache(plain_id)
        self._shapes_of: dict[Id, list[PlacedAnnotation]] = defaultdict(list)
        for annotation in dataset.annotations or ():
            shapes = annotation.segments_info or [annotation]
            self._shapes_of[plain_id(annotation.image_id)] += shapes

    def boxes(self, categories: Sequence[str]) -> Callable[[str], Sequence[Box]] | None:
        """An image's boxes but for crowds, or None if no annotation has a box or a mask."""
        if not any(map(_is_placed, self._all_shapes())):
            return None
        self._check_pixels()

        def boxes(name: str) -> list[Box]:
            return [
                self._box(shape, name)
                for shape in filter(_is_placed, self._shapes(name))
                if not categories or self._class_name(shape.category_id) in categories
                if not _is_crowd(shape)
            ]

        return boxes

    def truth(self) -> Truth | None:
        used = {shape.category_id for shape in self._all_shapes()} - {None}
        if not used:  # captions, or a test split
            return None
        names = {self._class_id(id): self._class_name(id) for id in [*self._class_names, *used]}
        classes = {id: names[id] for id in sorted(names, key=lambda id: (isinstance(id, str), id))}
        if not any(map(_is_placed, self._all_shapes())):
            return Truth("coco", classes, label=self._only_class)
        self._check_pixels()
        return Truth("coco", classes, objects=self._objects)

    def _box(self, shape: PlacedAnnotation, name: str) -> Box:
        _check_form(shape, name)
        bounds, frame = _bounds(shape, self._sizes.get(name))
        if corners := _rotated_corners(bounds, shape):
            bounds = bounds_of_polygon(corners)
        return Box(*bounds, self._class_name(shape.category_id), frame)

    def _objects(self, name: str) -> list[AnnotatedObject]:
        """An annotation without a class cannot be right or wrong, so it is passed over."""
        return [
            AnnotatedObject(
                self._box(shape, name),
                self._class_id(shape.category_id),
                _is_crowd(shape),
                _number(shape.area) or None,
                _outline(shape),
                _keypoints(shape),
            )
            for shape in self._shapes(name)
            if _is_placed(shape) and shape.category_id is not None
        ]

    def _only_class(self, name: str) -> ClassId | None:
        stated = {shape.category_id for shape in self._shapes(name)} - {None}
        ids = set(map(self._class_id, stated))
        return ids.pop() if len(ids) == 1 else None

    def _shapes(self, name: str) -> Iterator[PlacedAnnotation]:
        for image_id in dict.fromkeys(self._ids_of[name]):
            yield from self._shapes_of.get(image_id, ())

    def _all_shapes(self) -> Iterator[PlacedAnnotation]:
        for shapes in self._shapes_of.values():
            yield from shapes

    def _class_id(self, category: Id) -> ClassId:
        id = self._plain_id(category)
        return int(id) if isinstance(id, int | float) and id % 1 == 0 else str(id)

    def _class_name(self, category: Id) -> str:
        id = self._plain_id(category)
        return self._class_names.get(id, str(id))

    def _check_pixels(self) -> None:
        """Refuses boxes in fractions, which may start at a corner or at the centre."""
        has_fractions = False
        for shape in filter(_is_placed, self._all_shapes()):
            numbers = _stated_numbers(shape)
            if any(number > _MOST_FRACTION for number in numbers):
                return
            has_fractions |= any(0 < number < 1 for number in numbers)
        if has_fractions:
            message = "gives its boxes as fractions of the image, from 0 to 1, expected pixels"
            hint = "Multiply them by each image's width and height, or export YOLO labels."
            raise DataError("not-coco", self._file, message, hint)


def _is_placed(shape: PlacedAnnotation) -> bool:
    return shape.bbox is not None or bool(shape.segmentation)


def _is_crowd(shape: PlacedAnnotation) -> bool:
    return shape.iscrowd in (1, "1", "true")


def _number(value: Any) -> float:
    """Parses a finite number, and gives 0 for anything else."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return 0


def _stated_numbers(shape: PlacedAnnotation) -> list[float]:
    """Gives the numbers of an annotation's box, or else of its first polygon."""
    numbers = shape.bbox or (shape.segmentation and msgspec.json.decode(shape.segmentation))
    if isinstance(shape.bbox, dict):  # such as Azure's topX, topY, bottomX and bottomY
        numbers = list(shape.bbox.values())
    if not numbers or not isinstance(numbers, tuple | list):
        return []
    return list(map(_number, numbers[0] if isinstance(numbers[0], list) else numbers))


def _check_form(shape: PlacedAnnotation, image: str) -> None:
    """Refuses rotated boxes, whose units and pivots differ, and Detectron2's other modes."""
    if isinstance(shape.bbox, tuple) and len(shape.bbox) > 4:
        found = f"of {len(shape.bbox)} numbers"
    elif shape.bbox_mode not in (None, _DETECTRON_XYWH):
        found = f"of bbox_mode {shape.bbox_mode!r}"
    elif shape.bbox and (turn := _number(shape.rotation or shape.angle or shape.theta)):
        found = f"with a rotation of {turn:g}"
    else:
        return
    message = f"has a box {found}, expected COCO's x, y, width and height"
    raise DataError("not-coco", image, message, "Convert the boxes to that form.")


def _rotated_corners(bounds: _Bounds, shape: PlacedAnnotation) -> list[float] | None:
    """CVAT writes a box as it was before it was turned about its centre, and the degrees."""
    attributes = shape.attributes if isinstance(shape.attributes, dict) else {}
    x, y, width, height = bounds
    angle = math.radians(_number(attributes.get("rotation")))
    if not angle or not shape.bbox or min(width, height) <= 0:
        return None
    cos, sin = math.cos(angle), math.sin(angle)
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (width / 2, height / 2)
    corners = offsets @ [(cos, sin), (-sin, cos)] + (x + width / 2, y + height / 2)
    return list(map(float, corners.flat))


def _bounds(shape: PlacedAnnotation, frame: _Frame) -> tuple[_Bounds, _Frame]:
    """Gives an annotation's box. A malformed one is empty, and so is counted as skipped."""
    try:
        numbers: Any = shape.bbox
        if numbers and not isinstance(numbers, tuple):
            return _EMPTY, frame
        if not numbers:
            numbers, frame = _bounds_of_mask(_parsed_mask(shape), frame)
        x, y, width, height = map(float, numbers)
    except _MALFORMED:
        return _EMPTY, frame
    return ((x, y, width, height) if math.isfinite(x + y + width + height) else _EMPTY), frame


def _bounds_of_mask(outline: Any, frame: _Frame) -> tuple[Any, _Frame]:
    from pycocotools import mask

    if not outline:
        return _EMPTY, frame
    if isinstance(outline, dict):
        height, width = outline["size"]
        return mask.toBbox(outline), (width, height)
    extent = frame or np.concatenate(outline).reshape(-1, 2).max(axis=0) + 1
    width, height = (int(np.clip(side, 1, _LONGEST_SIDE)) for side in extent)
    return mask.toBbox(mask.merge(mask.frPyObjects(outline, height, width))), frame


def _parsed_mask(shape: PlacedAnnotation) -> Any:
    """Polygons of three points or more, or compressed run lengths, or None."""
    stated = msgspec.json.decode(shape.segmentation) if shape.segmentation else None
    if not stated:
        return None
    if isinstance(stated, dict):
        from pycocotools import mask

        height, width = map(int, stated["size"])
        if not (0 < height <= _LONGEST_SIDE and 0 < width <= _LONGEST_SIDE):
            return None
        runs: Any = {"size": [height, width], "counts": stated["counts"]}
        return runs if isinstance(runs["counts"], str) else mask.frPyObjects(runs, height, width)
    parts = stated if isinstance(stated[0], list) else [stated]
    polygons = [np.array(part, float).reshape(-1, 2) for part in parts if len(part) >= 6]
    if not polygons or not np.abs(np.concatenate(polygons)).max() <= _LONGEST_SIDE:
        return None
    return [points.ravel().tolist() for points in polygons]


def _outline(shape: PlacedAnnotation) -> Any:
    """Gives an annotation's mask, or else its rotated box's corners. A malformed mask is none."""
    with suppress(*_MALFORMED):
        if outline := _parsed_mask(shape):
            return outline
    corners = _rotated_corners(_bounds(shape, None)[0], shape)
    return [corners] if corners else None


def _keypoints(shape: PlacedAnnotation) -> list[float] | None:
    if isinstance(shape, WholeAnnotation) and shape.keypoints:
        with suppress(*_MALFORMED):
            points = np.array(msgspec.json.decode(shape.keypoints), float).reshape(-1, 3)
            points[~np.isfinite(points).all(axis=1)] = 0  # not labelled
            return list(map(float, points.flat)) or None
    return None
