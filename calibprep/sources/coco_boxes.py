"""The boxes and the ground truth of a COCO data set."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask

from calibprep.problems import DataError, StrPath
from calibprep.sources.coco_file import Dataset, Id, Shape
from calibprep.sources.coco_labels import class_names, plain_id
from calibprep.sources.source import AnnotatedObject, Box, ClassId, Truth

_Frame = tuple[float, float] | None
_Bounds = tuple[float, float, float, float]

_EMPTY = (0.0, 0.0, 0.0, 0.0)
_DETECTRON_XYWH = 1
_LONGEST_SIDE = 60_000  # pycocotools counts a mask's pixels in 32 bits
_MOST_FRACTION = 1.1  # a box may reach a little outside the image


class Annotations:
    """What a file says of each image. `ids_of` and `sizes` go by the images' names."""

    def __init__(
        self,
        dataset: Dataset[Shape],
        file: StrPath,
        ids_of: dict[str, list[Id]],
        sizes: dict[str, tuple[int, int]],
    ) -> None:
        self._file, self._ids_of, self._sizes = file, ids_of, sizes
        self._class_names = class_names(dataset)
        self._plain_id = cache(plain_id)
        self._shapes_of: dict[Id, list[Shape]] = defaultdict(list)
        for annotation in dataset.annotations or ():
            shapes = annotation.segments_info or [annotation]
            self._shapes_of[plain_id(annotation.image_id)] += shapes

    def boxes(self, categories: Sequence[str]) -> Callable[[str], Sequence[Box]] | None:
        """An image's boxes but for crowds, or None if no annotation has a box or a mask."""
        if not any(map(_is_placed, self._all_shapes())):
            return None
        self._check_pixels()

        def boxes(name: str) -> list[Box]:
            return [found.box for found in self._objects(name, categories) if not found.is_crowd]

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

    def _objects(self, name: str, categories: Sequence[str] = ()) -> list[AnnotatedObject]:
        found = []
        for shape in filter(_is_placed, self._shapes(name)):
            label = self._class_name(shape.category_id)
            if categories and label not in categories:
                continue
            _check_form(shape, name)
            bounds, frame = _bounds(shape, self._sizes.get(name))
            box = Box(*_around_rotated(bounds, shape), label, frame)
            is_crowd = shape.iscrowd in (1, "1", "true")
            class_id = self._class_id(shape.category_id)
            found.append(AnnotatedObject(box, class_id, is_crowd, _number(shape.area) or None))
        return found

    def _only_class(self, name: str) -> ClassId | None:
        ids = {self._class_id(shape.category_id) for shape in self._shapes(name)}
        return ids.pop() if len(ids) == 1 else None

    def _shapes(self, name: str) -> Iterator[Shape]:
        for image_id in dict.fromkeys(self._ids_of[name]):
            yield from self._shapes_of.get(image_id, ())

    def _all_shapes(self) -> Iterator[Shape]:
        for shapes in self._shapes_of.values():
            yield from shapes

    def _class_id(self, category: Id) -> ClassId:
        id = self._plain_id(category)
        return int(id) if isinstance(id, int | float) and id % 1 == 0 else str(id)

    def _class_name(self, category: Id) -> str:
        id = self._plain_id(category)
        return self._class_names.get(id, str(id))

    def _check_pixels(self) -> None:
        """Fractions are not scaled, as nothing says whether they start at a corner or a centre."""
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


def _is_placed(shape: Shape) -> bool:
    return shape.bbox is not None or bool(shape.segmentation)


def _number(value: Any) -> float:
    """0 for what is no finite number."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return 0


def _stated_numbers(shape: Shape) -> list[float]:
    """Those of its box, or else of its first polygon."""
    numbers = shape.bbox or (shape.segmentation and msgspec.json.decode(shape.segmentation))
    if not numbers or not isinstance(numbers, tuple | list):
        return []
    return list(map(_number, numbers[0] if isinstance(numbers[0], list) else numbers))


def _check_form(shape: Shape, image: str) -> None:
    """Rotated boxes differ in their units and pivots, and Detectron2 has modes with two corners."""
    if isinstance(shape.bbox, tuple) and len(shape.bbox) > 4:
        found = f"of {len(shape.bbox)} numbers"
    elif shape.bbox_mode not in (None, _DETECTRON_XYWH):
        found = f"of bbox_mode {shape.bbox_mode!r}"
    elif shape.bbox and _number(shape.rotation):
        found = f"with a rotation of {_number(shape.rotation):g}"
    else:
        return
    message = f"has a box {found}, expected COCO's x, y, width and height"
    raise DataError("not-coco", image, message, "Convert the boxes to that form.")


def _around_rotated(bounds: _Bounds, shape: Shape) -> _Bounds:
    """CVAT writes a box as it was before it was turned about its centre, and the degrees."""
    attributes = shape.attributes if isinstance(shape.attributes, dict) else {}
    x, y, width, height = bounds
    angle = math.radians(_number(attributes.get("rotation")))
    if not angle or not shape.bbox or min(width, height) <= 0:
        return bounds
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    return x + (width - across) / 2, y + (height - down) / 2, across, down


def _bounds(shape: Shape, frame: _Frame) -> tuple[_Bounds, _Frame]:
    """What cannot be understood is an empty box, which is counted as skipped."""
    try:
        numbers: Any = shape.bbox
        if numbers and not isinstance(numbers, tuple):
            return _EMPTY, frame
        if not numbers:
            numbers, frame = _bounds_of_mask(msgspec.json.decode(shape.segmentation), frame)
        x, y, width, height = map(float, numbers)
    except (TypeError, ValueError, KeyError, OverflowError, msgspec.DecodeError):
        return _EMPTY, frame
    return ((x, y, width, height) if math.isfinite(x + y + width + height) else _EMPTY), frame


def _bounds_of_mask(segmentation: Any, frame: _Frame) -> tuple[Any, _Frame]:
    if isinstance(segmentation, dict):
        height, width = map(int, segmentation["size"])
        if not (0 < height <= _LONGEST_SIDE and 0 < width <= _LONGEST_SIDE):
            return _EMPTY, frame
        encoded: Any = {"size": [height, width], "counts": segmentation["counts"]}
        if isinstance(encoded["counts"], list):
            encoded = mask.frPyObjects(encoded, height, width)
        return mask.toBbox(encoded), (width, height)
    is_flat = bool(segmentation) and not isinstance(segmentation[0], list)
    outlines = [segmentation] if is_flat else segmentation
    polygons = [np.array(points, float).reshape(-1, 2) for points in outlines if len(points) >= 6]
    if not polygons or not np.abs(np.concatenate(polygons)).max() <= _LONGEST_SIDE:
        return _EMPTY, frame
    extent = frame or np.concatenate(polygons).max(axis=0) + 1
    width, height = (int(np.clip(side, 1, _LONGEST_SIDE)) for side in extent)
    masks = mask.frPyObjects([points.ravel().tolist() for points in polygons], height, width)
    return mask.toBbox(mask.merge(masks)), frame
