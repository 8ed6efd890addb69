"""The few fields that we need from a COCO file in any of its dialects, and its classes."""

import mmap
import re
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from calibprep.problems import DataError, Problem, StrPath, reading, warning
from calibprep.problems.wording import some
from calibprep.sources.storage.tree import Tree
from calibprep.system.files import MIB, check_size
from calibprep.system.text import decode_text, json_error, parse_json

MAX_BYTES = 4096 * MIB  # COCO train2017 has 450 MB

Id = int | float | str | None

_ABSENT = msgspec.Raw()


class CocoImage(msgspec.Struct, gc=False):
    id: Id = None
    file_name: str | None = None
    coco_url: str | None = None
    width: Any = None
    height: Any = None
    license: Any = None


class Segment(msgspec.Struct, gc=False):
    category_id: Id = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id = None
    category_id: Id = None
    segments_info: list[Segment] | None = None  # panoptic


class PlacedAnnotation(msgspec.Struct, gc=False):
    """An annotation with its place in the image, for when boxes are needed."""

    image_id: Id = None
    category_id: Id = None
    segments_info: "list[PlacedAnnotation] | None" = None
    iscrowd: Any = None
    area: Any = None
    # Odd forms count as empty boxes. A tuple costs the garbage collector less than a list.
    bbox: tuple[Any, ...] | dict[str, Any] | str | float | None = None
    bbox_mode: Any = None  # Detectron2's
    attributes: Any = None  # CVAT's, with the box's rotation
    rotation: Any = None
    angle: Any = None
    theta: Any = None
    segmentation: msgspec.Raw = _ABSENT  # not parsed, as it makes up most of a file


class WholeAnnotation(PlacedAnnotation, gc=False):
    """An annotation for scoring a model. Its mask is parsed when its image is asked for."""

    keypoints: msgspec.Raw = _ABSENT


class Category(msgspec.Struct, gc=False):
    id: Id = None
    name: Id = None


AnyAnnotation = TypeVar("AnyAnnotation")
Detail = type[Annotation] | type[PlacedAnnotation]  # how much of each annotation is read


class Dataset(msgspec.Struct, Generic[AnyAnnotation]):
    images: list[CocoImage]
    annotations: list[AnyAnnotation] | None = None
    categories: list[Category] | None = None


def read_dataset(tree: Tree, path: Path, detail: Detail) -> Dataset[Any]:
    with reading(path):
        stream, size = tree.open(path)
        with stream:
            check_size(path, size, MAX_BYTES)
            if not size:
                parse_json("", path)
            if not tree.is_local:
                return _parse(stream.read(), path, detail)
            # Mapped, so that a bad file is refused without being read to its end.
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(data, path, detail)


def from_objects(dataset: Any, file: StrPath, detail: Detail) -> Dataset[Any]:
    """Reads parsed JSON, or a `COCO` object's data, in which ids are often NumPy's."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        if detail is not Annotation:
            dataset = _with_text_counts(dataset)
        text = msgspec.json.encode(dataset, enc_hook=plain)
        return _decode(text, detail)
    except (msgspec.MsgspecError, TypeError, ValueError) as cause:
        raise _not_coco(cause, file) from cause


def _with_text_counts(dataset: Any) -> Any:
    """pycocotools keeps a mask's runs as bytes, which would be written in Base64."""

    def with_text(annotation: Any) -> Any:
        runs = annotation.get("segmentation") if isinstance(annotation, dict) else None
        if isinstance(runs, dict) and isinstance(runs.get("counts"), bytes):
            return annotation | {"segmentation": runs | {"counts": runs["counts"].decode()}}
        return annotation

    if not isinstance(dataset, dict) or not isinstance(dataset.get("annotations"), list):
        return dataset
    return dataset | {"annotations": list(map(with_text, dataset["annotations"]))}


def _decode(text: Any, detail: Detail) -> Dataset[Any]:
    """An unparsed field points into the text, so it is copied if it is needed, or dropped."""
    dataset: Dataset[Any] = msgspec.json.decode(text, type=Dataset[detail])  # type: ignore[valid-type]
    if detail is Annotation:
        return dataset
    for annotation in dataset.annotations or ():
        for shape in (annotation, *(annotation.segments_info or ())):
            if isinstance(shape, WholeAnnotation):
                shape.segmentation = shape.segmentation.copy()
                shape.keypoints = shape.keypoints.copy()
            else:  # a mask only stands in for a missing box
                shape.segmentation = _ABSENT if shape.bbox else shape.segmentation.copy()
    return dataset


def _parse(data: mmap.mmap | bytes, path: Path, detail: Detail) -> Dataset[Any]:
    try:
        if 0 in data[:4]:  # UTF-16 or UTF-32
            return _decode(decode_text(data[:], path), detail)
        start = len(BOM_UTF8) if data[:3] == BOM_UTF8 else 0
        with memoryview(data) as whole, whole[start:] as body:
            return _decode(body, detail)
    except msgspec.ValidationError as cause:
        raise _not_coco(cause, path) from cause
    except RecursionError as cause:
        raise json_error(cause, path) from cause
    except (msgspec.DecodeError, ValueError) as cause:
        # The slow parser takes NaN and Windows-1252, and says where a small file goes wrong.
        at = re.search(r"byte (\d+)", str(cause))
        is_nan = at and re.search(rb"NaN|Infinity", data[max(0, int(at[1]) - 2) : int(at[1]) + 9])
        if len(data) > 8 * MIB and not is_nan and not isinstance(cause, UnicodeError):
            raise json_error(cause, path) from cause
    return from_objects(parse_json(decode_text(data[:], path), path), path, detail)


def _not_coco(cause: Exception, file: StrPath) -> DataError:
    hint = "Give an annotation file with a list of `images`, not results or another kind of JSON."
    return DataError("not-coco", file, f"is not a COCO annotation file ({cause})", hint)


def plain_id(value: Id) -> Id:
    """7, 7.0 and "7" are one id. "007" is another."""
    if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]{0,28}", value):
        return int(value)
    return value


def class_names(dataset: Dataset[Any]) -> dict[Id, str]:
    listed = ((plain_id(category.id), category.name) for category in dataset.categories or ())
    return {id: str(id if name is None else name).strip() for id, name in listed}


def read_labels(
    dataset: Dataset[Any], ids_of: dict[str, list[Id]]
) -> tuple[list[str], Callable[[str], Collection[str]], list[Problem]]:
    as_written: dict[Id, list[Id]] = defaultdict(list)
    for annotation in dataset.annotations or ():
        categories = as_written[annotation.image_id]
        categories.append(annotation.category_id)
        if annotation.segments_info:
            categories += [segment.category_id for segment in annotation.segments_info]
    categories_of: dict[Id, list[Id]] = defaultdict(list)
    for image_id, categories in as_written.items():
        categories_of[plain_id(image_id)] += categories
    plain_ids = {category: plain_id(category) for category in set().union(*as_written.values())}
    used = set(plain_ids.values()) - {None}
    listed = Counter(plain_id(category.id) for category in dataset.categories or ())
    name_of = class_names(dataset)
    label_of = {category: name_of.get(id, str(id)) for category, id in plain_ids.items()}
    uses = Counter(plain_id(image.id) for image in dataset.images if image.id is not None)
    repeated_images = [id for id, count in uses.items() if count > 1]
    repeated_categories = [id for id, count in listed.items() if count > 1]
    unknown_images = categories_of.keys() - uses.keys()
    unknown_categories = used - name_of.keys() if listed else ()
    faults = [
        ("duplicate-id", "these image ids are used twice", repeated_images),
        ("duplicate-id", "these category ids are used twice", repeated_categories),
        ("dangling-id", "annotations name image ids that no image has", unknown_images),
        ("dangling-id", "annotations name category ids that are not listed", unknown_categories),
    ]
    hint = "Every image is still used, but some may get the wrong classes or boxes."
    notes = [
        warning(code, "", f"{what}: {some(sorted(map(str, ids)))}", hint)
        for code, what, ids in faults
        if ids
    ]

    def labels(name: str) -> set[str]:
        shown = (category for id in ids_of[name] for category in categories_of.get(id, ()))
        return {label_of[category] for category in shown if category is not None}

    return sorted({*name_of.values(), *(str(id) for id in used - name_of.keys())}), labels, notes
