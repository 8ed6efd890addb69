"""Outlines, keypoints and masks, as they reach the scoring: in the upright photo's pixels."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, picture, save
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from calibprep.evaluation.labelling import with_own_labels
from calibprep.sampling.regions import Origin
from calibprep.sources import Narrowing, open_sources
from calibprep.stream.samples import Batches

pytestmark = pytest.mark.filterwarnings("ignore:__array__")  # pycocotools' own, under NumPy 2


def labelled(given, size=(40, 30), **options):
    """Every photo as a sample of that upright size. With None, its file has to say."""
    source = open_sources(given, Narrowing(wants_truth=True, **options))
    with source.resources:
        origins = [Origin(at, name, size=size) for at, name in enumerate(sorted(source.names))]
        unused = dict.fromkeys(field.name for field in fields(Batches))
        used = {"origins": origins, "problems": source.warnings, "notes": []}
        return with_own_labels(Batches(**unused | used), source)


def photo(path, orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(picture(0, 40, 30), path, exif=exif)


def write_coco(*annotations, size=(40, 30), orientation=1):
    photo("d/a.jpg", orientation)
    image = {"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}
    common = {"image_id": 1, "category_id": 1, "bbox": [4, 2, 16, 8]}
    content = {"images": [image], "annotations": [common | each for each in annotations]}
    Path("d/instances.json").write_text(json.dumps(content))


def pixels_of(found):
    width, height = found.box.frame
    if isinstance(found.outline, dict):
        return coco_mask.decode(found.outline)
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(found.outline, height, width)))


def blocks(*values):
    """A 40x30 mask with a stripe for each of four values."""
    return np.tile(np.repeat(np.uint8(values), 10), (30, 1))


@pytest.mark.parametrize("file", ["coco/*/instances.json", "people/*/person_keypoints.json"])
def test_real_masks_and_keypoints_are_those_of_pycocotools(data, file):
    coco = COCO(path := next(data.glob(file)))
    truth = labelled(path, size=None).truth
    for id, image in coco.imgs.items():
        for found, stated in zip(
            truth.objects(image["file_name"]), coco.imgToAnns[id], strict=True
        ):
            assert found.box.frame == (image["width"], image["height"])
            assert np.array_equal(pixels_of(found), coco.annToMask(stated))
            assert (found.keypoints, found.area) == (stated.get("keypoints"), stated["area"])


@pytest.mark.parametrize("form", ["polygon", "flat", "compressed", "counts"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_labels_of_a_half_size_unturned_copy_are_placed(form, orientation):
    drawn = np.zeros((15, 20), np.uint8, order="F")
    drawn[1:5, 2:10] = 1
    polygon = [2, 1, 10, 1, 10, 5, 2, 5]
    outline = {
        "polygon": [[0, 0, 1, 1], polygon],
        "flat": polygon,
        "compressed": {"size": [15, 20], "counts": coco_mask.encode(drawn)["counts"].decode()},
        "counts": {"size": [15, 20], "counts": [31, *[4, 11] * 7, 4, 160]},
    }[form]
    stated = {"bbox": [2, 1, 8, 4], "area": 32, "segmentation": outline, "keypoints": [3, 2, 1]}
    write_coco(stated, size=(20, 15), orientation=orientation)
    [found] = labelled("d", size=None).truth.objects("a.jpg")
    expected = np.kron(drawn, np.ones((2, 2)))
    if orientation == 6:  # a quarter turn clockwise
        assert (found.box[:4], found.keypoints) == ((20, 4, 8, 16), [26, 6, 1])
        expected = np.rot90(expected, -1)
    else:
        assert (found.box[:4], found.keypoints) == ((4, 2, 16, 8), [6, 4, 1])
    assert found.area == 128
    assert np.array_equal(pixels_of(found), expected)


@pytest.mark.parametrize(
    ("stated", "size"),
    [
        ({}, (30, 40)),
        ({}, (40, 10)),
        ({"segmentation": {"size": [10, 40], "counts": [400]}}, (40, 30)),
        ({"segmentation": {"size": [30, 40], "counts": [5, 5000]}}, (40, 30)),
    ],
)
def test_a_photo_whose_labels_do_not_fit_is_left_unlabelled(stated, size):
    write_coco(stated, size=size)
    batches = labelled("d")
    assert (batches.truth, batches.origins[0].labelled_as) == (None, None)
    assert [(p.severity, p.file) for p in batches.problems] == [("warning", "a.jpg")]


def test_malformed_parts_count_as_absent():
    odd = [{"segmentation": s, "keypoints": s} for s in ([], None, "x", [[1, 2]], {"size": 3}, 7)]
    write_coco({"category_id": None}, *odd)
    found = labelled("d").truth.objects("a.jpg")
    assert [(each.class_id, each.outline, each.keypoints) for each in found] == [
        (1, None, None)
    ] * 6


def test_a_box_that_cvat_has_rotated_gives_its_corners():
    write_coco({"attributes": {"rotation": 90}})
    [found] = labelled("d").truth.objects("a.jpg")
    assert found.outline[0] == pytest.approx([16, -2, 16, 14, 8, 14, 8, -2])


@pytest.mark.parametrize(
    ("shape", "line", "outline", "area", "keypoints"),
    [
        ("", ".5 .5 .5 .2", None, None, None),
        ("", ".1 .1 .5 .1 .1 .9", [4, 3, 20, 3, 4, 27], 192, None),
        ("", ".5 .1 .9 .5 .5 .9 .1 .5 0.87", [20, 3, 36, 15, 20, 27, 4, 15], 384, None),
        ("", ".5 .5 .8 .8 .2 .3 2 0 0 0 .8 .7 2", None, None, [8, 9, 2, 0, 0, 0, 32, 21, 2]),
        ("", ".5 .5 .8 .8 .2 .3 .5 .5 .8 .7", None, None, [8, 9, 2, 20, 15, 2, 32, 21, 2]),
        ("[2, 3]", ".5 .5 .8 .8 .2 .3 1 .5 .5 2", None, None, [8, 9, 1, 20, 15, 2]),
        ("[3, 2]", ".5 .5 .8 .8 .2 .3 0 0 .5 .5", None, None, [8, 9, 2, 0, 0, 0, 20, 15, 2]),
    ],
)
def test_yolo_polygons_and_poses(shape, line, outline, area, keypoints):
    photo("d/images/a.jpg")
    Path("d/images/a.txt").write_text(f"0 {line}")
    Path("d/data.yaml").write_text(f"val: images\nnames: [ant]\nkpt_shape: {shape}")
    [found] = labelled("d").truth.objects("a.jpg")
    assert found.box.frame == (40, 30)
    assert found.outline == (outline and [pytest.approx(outline)])
    assert (found.area, found.keypoints) == (pytest.approx(area), pytest.approx(keypoints))


@pytest.mark.parametrize(
    ("photos", "masks", "decoys"),
    [
        ("images/{}/1.jpg", "masks/{}/1.png", []),
        ("{}/images/1.jpg", "{}/labels/1.png", []),
        ("{}_images/1.jpg", "{}_masks/1.png", []),
        ("{}/1.jpg", "{}annot/1.png", []),
        ("{}/1.jpg", "{}/1_mask.png", []),
        ("{}/JPEGImages/1.jpg", "{}/SegmentationClass/1.png", ["val/SegmentationObject/1.png"]),
        (
            "leftImg8bit/{}/ulm/ulm_1_leftImg8bit.png",
            "gtFine/{}/ulm/ulm_1_gtFine_labelTrainIds.png",
            [f"gtFine/val/ulm/ulm_1_gtFine_{end}.png" for end in ("color", "labelIds")],
        ),
    ],
)
def test_each_photo_gets_the_index_mask_of_its_own_split(photos, masks, decoys):
    for split, mask in {"train": blocks(9, 9, 8, 8), "val": blocks(0, 1, 255, 7)}.items():
        photo(f"d/{photos.format(split)}")
        save(mask, f"d/{masks.format(split)}")
    for decoy in decoys:
        save(blocks(5, 5, 6, 6), f"d/{decoy}")
    batches = labelled(shutil.make_archive("z", "gztar", "d"))
    origin = batches.origins[-1]
    assert batches.truth.kind == "masks"
    assert np.array_equal(batches.truth.mask(origin.labelled_as), blocks(0, 1, 255, 7))
    Path("d", masks.format("val")).unlink()
    assert labelled("d").origins[-1].labelled_as is None


@pytest.mark.parametrize("form", ["palette", "rgb", "deep", "half", "unturned", "white", "1-bit"])
def test_the_forms_of_an_index_mask(form):
    photo("d/images/a.jpg", orientation=8 if form == "unturned" else 1)
    expected = blocks(0, 1, 1, 0) if form in ("white", "1-bit") else blocks(0, 3, 255, 1)
    forms = {
        "rgb": np.dstack([expected] * 3),
        "deep": expected.astype(np.uint16),
        "half": expected[::2, ::2],
        "white": expected * 255,
        "1-bit": expected > 0,
    }
    image = Image.fromarray(forms.get(form, expected))
    if form == "palette":
        image.putpalette(np.random.default_rng(0).bytes(768))
    Path("d/masks").mkdir()
    image.save("d/masks/a.png")
    found = labelled("d", size=None).truth.mask("images/a.jpg")
    assert np.array_equal(found, np.rot90(expected) if form == "unturned" else expected)


def test_masks_in_colours_are_not_used():
    photo("d/images/a.jpg")
    save(
        np.dstack([blocks(0, 128, 0, 0), blocks(0, 0, 128, 0), blocks(0, 0, 0, 0)]), "d/masks/a.png"
    )
    batches = labelled("d")
    assert batches.truth is None
    assert codes(batches.problems) == ["annotations-unused", "masks-ignored"]


def test_class_folders_still_give_labels_beside_masks():
    for kind in ("benign", "malignant"):
        photo(f"d/{kind}/1.jpg")
        save(blocks(0, len(kind), 0, 0), f"d/{kind}/1_mask.png")
    truth = labelled("d").truth
    assert truth.classes[truth.label("malignant/1.jpg")] == "malignant"
    assert truth.mask("malignant/1.jpg").max() == len("malignant")


@pytest.mark.parametrize("given", ["d", "d/masks", "d/masks/val"])
def test_a_folder_of_only_masks_is_used_with_a_warning(given):
    for number in range(3):
        save(blocks(0, number, 7, 7), f"d/masks/val/{number}.png")
    source = open_sources(given, Narrowing())
    assert (len(source.names), codes(source.warnings)) == (3, ["maybe-masks"])
