"""Boxes and tiles, against crops that are made here with Pillow."""

import json
import math
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, contents, manifest_of, picture, save, sources_of
from PIL import Image, ImageOps

import calibprep as cp
from calibprep.decoding.picture import Picture

STRETCH = cp.Recipe(width=24, height=32, fit="stretch", layout="nhwc")


def regions_of(folder):
    images = manifest_of(folder)["images"]
    whole = [{"x": 0, "y": 0, "width": i["width"], "height": i["height"]} for i in images]
    pairs = zip(images, whole, strict=True)
    return [(image["source"], *image.get("region", all_).values()) for image, all_ in pairs]


def assert_crops(folder, root):
    for batch, (name, x, y, width, height) in zip(
        cp.BatchStream(folder), regions_of(folder), strict=True
    ):
        photo = ImageOps.exif_transpose(Image.open(Path(root, name))).convert("RGB")
        crop = photo.crop((x, y, x + width, y + height)).resize((24, 32), Image.BILINEAR)
        assert np.array_equal(batch[0], crop), name


def outward(box, margin=1, shape=None, size=None):
    """In exact fractions."""
    x, y, width, height = (Fraction(str(number)) for number in box)
    across, down = width, height
    if shape:
        across, down = max(width, height * shape), max(height, width / shape)
    across, down = across * Fraction(str(margin)) / 2, down * Fraction(str(margin)) / 2
    left, right = math.floor(x + width / 2 - across), math.ceil(x + width / 2 + across)
    top, bottom = math.floor(y + height / 2 - down), math.ceil(y + height / 2 + down)
    if size:
        left, top, right, bottom = (
            max(left, 0),
            max(top, 0),
            min(right, size[0]),
            min(bottom, size[1]),
        )
    return left, top, right - left, bottom - top


def coco(boxes, size=(96, 64), declared=None, names=("a",), **saving):
    """`boxes` are (image, class, bbox)."""
    width, height = declared or size
    for seed, name in enumerate(names):
        save(picture(seed, *size), f"d/images/{name}.jpg", **saving)
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": width, "height": height} for n in names
        ],
        "annotations": [
            {"id": id, "image_id": name, "category_id": kind, "bbox": box}
            for id, (name, kind, box) in enumerate(boxes)
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "dog"}],
    }
    Path("d/instances.json").write_text(json.dumps(content))


@pytest.mark.parametrize(("boxes", "margin"), [("tight", 1), ("tight", 1.5), ("aspect", 1.25)])
def test_person_crops_of_real_photos(data, boxes, margin):
    content = json.loads((data / "coco/annotations/instances.json").read_text())
    images = {image["id"]: image for image in content["images"]}
    wanted = set()
    for a in content["annotations"]:
        if a["category_id"] == 1 and not a["iscrowd"] and min(a["bbox"][2:]) >= 16:
            image = images[a["image_id"]]
            size = (image["width"], image["height"]) if boxes == "tight" else None
            shape = Fraction(24, 32) if boxes == "aspect" else None
            wanted.add((image["file_name"], *outward(a["bbox"], margin, shape, size)))
    options = {"boxes": boxes, "box_margin": margin, "categories": "person", "count": "all"}
    result = cp.build(data / "coco", "set", STRETCH, **options)
    assert set(regions_of("set")) == wanted and result.classes["person"] == len(wanted) > 200
    assert_crops("set", data / "coco/images")


def test_tiles_of_real_photos(data):
    cp.build(data / "coco", "set", STRETCH, tiles=(300, 200), count=150)
    assert len(set(sources_of("set"))) == 123
    assert_crops("set", data / "coco/images")


def test_boxes_from_yolo_labels(cli):
    save(picture(0, 200, 100), "d/images/val/a.png")
    Path("d/labels/val").mkdir(parents=True)
    Path("d/labels/val/a.txt").write_text("0 0.25 0.5 0.1 0.4\n1 0.9 0.1 0.3 0.33 0.87\n")
    Path("d/data.yaml").write_text("val: images/val\nnames: [cat, dog]\n")
    printed = cli("build d -o set --boxes tight --size 24x32 --fit stretch --layout nhwc").out
    assert sorted(regions_of("set")) == [("a.png", 40, 30, 20, 40), ("a.png", 150, 0, 50, 27)]
    assert_crops("set", "d/images/val")
    assert "boxes, cut from 1 photo" in printed


@pytest.mark.parametrize(
    ("size", "overlap", "columns", "rows"),
    [
        ((100, 40), 0.2, [0, 32, 60], [0, 10]),
        ((80, 30), 0, [0, 40], [0]),
        ((81, 20), 0.33, [0, 27, 41], [0]),
        ((25, 20), 0.2, [0], [0]),
    ],
)
def test_the_grid_of_tiles(size, overlap, columns, rows):
    save(picture(0, *size), "in/a.png")
    cp.build("in", "set", STRETCH, tiles=(40, 30), tile_overlap=overlap, select="first")
    sides = min(40, size[0]), min(30, size[1])
    assert regions_of("set") == [("a.png", x, y, *sides) for y in rows for x in columns]
    assert_crops("set", "in")


def test_useless_boxes_are_skipped_and_counted():
    boxes = [[5, 5, 30, 30], [5, 5, 0, 30], [5, 5, 15, 40], [200, 5, 30, 30], [90, 5, 30, 30]]
    coco([("a", 1, box) for box in boxes])
    result = cp.build("d", "set", STRETCH, boxes="tight", strict=True)
    assert Counter(p.code for p in result.skipped) == {
        "zero-box": 1,
        "tiny-box": 2,
        "outside-box": 1,
    }
    assert cp.build("d", "more", STRETCH, boxes="tight", min_box=4).count == 3


def test_no_crowd_fills_the_set_and_each_photo_is_decoded_once(monkeypatch):
    crowd = [("a", 1, [n, n, 20, 20]) for n in range(40)]
    coco([*crowd, ("b", 1, [0, 0, 30, 30]), ("c", 2, [0, 0, 30, 30])], names="abc")
    decoded, pixels = [], Picture.pixels
    monkeypatch.setattr(Picture, "pixels", lambda *args: decoded.append(1) or pixels(*args))
    cp.build("d", "large", STRETCH, boxes="tight", count=20, workers=4)
    assert len(decoded) == 3 and sorted(sources_of("large")[:3]) == ["a.jpg", "b.jpg", "c.jpg"]
    cp.build("d", "small", STRETCH, boxes="tight", count=7, workers=1)
    assert regions_of("small") == regions_of("large")[:7]
    stream = cp.BatchStream.from_images("d", STRETCH, boxes="tight", count=20)
    assert np.array_equal(list(stream), list(cp.BatchStream("large")))


def test_classes_go_by_the_box():
    coco([("a", 1 + (n < 3), [n, n, 20, 20]) for n in range(30)])
    balanced = cp.build("d", "set", STRETCH, boxes="tight", select="balanced", count=6)
    assert balanced.classes == {"dog": 3, "person": 3}
    assert cp.build("d", "dogs", STRETCH, boxes="tight", categories="dog").count == 3


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_that_were_drawn_before_the_photo_was_turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    coco([("a", 1, [10, 4, 30, 20])], exif=exif)
    marked = Image.new("L", (96, 64))
    marked.paste(255, (10, 4, 40, 24))
    marked.getexif()[0x0112] = orientation
    left, top, right, bottom = ImageOps.exif_transpose(marked).getbbox()
    cp.build("d", "set", STRETCH, boxes="tight")
    assert regions_of("set") == [("a.jpg", left, top, right - left, bottom - top)]
    assert_crops("set", "d/images")


def test_boxes_for_another_size_are_scaled_or_refused():
    coco([("a", 1, [20, 10, 60, 40])], declared=(192, 128))
    assert codes(cp.build("d", "set", STRETCH, boxes="tight").warnings) == ["size-mismatch"]
    assert regions_of("set") == [("a.jpg", 10, 5, 30, 20)]
    coco([("a", 1, [20, 10, 60, 40])], declared=(100, 100))
    with pytest.raises(cp.CalibprepError, match="its boxes are for 100x100"):
        cp.build("d", "other", STRETCH, boxes="tight")


def test_what_lies_outside_an_aspect_box_is_the_fill():
    coco([("a", 1, [0, 0, 48, 16])])
    cp.build("d", "set", cp.Recipe(width=48, height=48, fill=(1, 2, 3)), boxes="aspect")
    (tensor,) = cp.BatchStream("set")[0]
    assert regions_of("set") == [("a.jpg", 0, -16, 48, 48)]
    assert (tensor[:, :16].T == (1, 2, 3)).all()
    assert np.array_equal(
        tensor[:, 16:].T, np.asarray(Image.open("d/images/a.jpg"))[:32, :48].swapaxes(0, 1)
    )


@pytest.mark.parametrize("options", [{}, {"format": "npy", "batch_size": 4}])
def test_blank_tiles_leave_no_gap_at_any_number_of_workers(options):
    for seed in range(5):
        pixels = picture(seed, 120, 80)
        pixels[:40, :80] = 0
        save(pixels, f"in/{seed}.png")
    recipe = cp.Recipe(width=24, height=32, fit="stretch", layout="nhwc", dtype="uint8")
    for workers in (1, 7):
        cp.build(
            "in",
            f"set{workers}",
            recipe,
            tiles=(40, 40),
            tile_overlap=0,
            count=16,
            workers=workers,
            **options,
        )
    assert contents("set1") == contents("set7") and cp.validate("set7").ok
    for image, (name, x, y, *_) in zip(cp.BatchStream("set7", 1), regions_of("set7"), strict=True):
        crop = Image.open(f"in/{name}").crop((x, y, x + 40, y + 40))
        assert np.array_equal(image[0], crop.resize((24, 32), Image.BILINEAR))


def test_a_transform_gets_the_regions_and_the_report_shows_them(cli):
    coco([("a", 1, [10, 4, 30, 20])])
    cp.build("d", "set", np.asarray, boxes="tight")
    assert np.array_equal(
        np.load("set/000000.npy")[0], np.asarray(Image.open("d/images/a.jpg"))[4:24, 10:40]
    )
    cli("report set -o r.html")
    assert "a.jpg, 30x20 at 10,4" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--boxes loose", "tight, aspect"),
        ("--boxes tight --tiles 8", "both boxes and tiles"),
        ("--box-margin 2", "without boxes"),
        ("--tiles 8 --tile-overlap 1", "under 1"),
        ("--tiles 8by8", "--tiles is"),
    ],
)
def test_mistaken_calls(photos, cli, options, words):
    assert words in cli("build", photos, "-o set --size 8", options, status=2).err


def test_a_box_with_two_classes_is_one_sample():
    coco([("a", 1, [8, 8, 40, 40]), ("a", 2, [8, 8, 40, 40])])
    result = cp.build("d/instances.json", "set", STRETCH, boxes="tight")
    assert regions_of("set") == [("a.jpg", 8, 8, 40, 40)]
    assert result.classes == {"dog": 0, "person": 1}


def test_equal_tiles_of_one_photo_get_a_warning():
    save(np.tile(picture(0, 32, 32), (1, 2, 1)), "d/a.png")
    result = cp.build("d", "set", STRETCH, tiles=(32, 32), tile_overlap=0)
    assert [(problem.code, problem.file) for problem in result.warnings] == [("duplicate", "a.png")]


@pytest.mark.parametrize("photos", [1, 3])
def test_a_mostly_blank_photo_is_decoded_at_most_three_times(monkeypatch, photos):
    for seed in range(photos):
        pixels = np.full((400, 400, 3), 255, np.uint8)
        pixels[100:200, 100:200] = picture(seed, 100, 100)
        save(pixels, f"in/{seed}.png")
    options = {"tiles": (20, 20), "tile_overlap": 0}
    cp.build("in", "all", STRETCH, count="all", **options)
    decoded, pixels = [], Picture.pixels
    monkeypatch.setattr(Picture, "pixels", lambda *args: decoded.append(1) or pixels(*args))
    cp.build("in", "some", STRETCH, count=16, **options)
    assert len(decoded) <= (2 if photos == 1 else 3 * photos)
    assert regions_of("some") == regions_of("all")[:16]
    assert_crops("some", "in")


@pytest.mark.parametrize("size", [(60, 40), (96, 64)], ids=["smaller", "the same size"])
def test_a_photo_that_changes_after_its_tiles_were_planned_is_skipped(size):
    for seed in range(2):
        save(picture(seed), f"in/{seed}.png")

    def replace(done, total):
        save(picture(9, *size), "in/1.png")

    result = cp.build("in", "set", STRETCH, tiles=40, select="first", workers=1, progress=replace)
    assert set(sources_of("set")) == {"0.png"}
    assert [(p.file, p.code) for p in result.skipped] == [("1.png", "checksum-mismatch")]


@pytest.mark.parametrize(
    ("preprocessing", "tiles"),
    [(cp.Recipe(width=640, height=640), (3, 3)), (STRETCH, (2, 1)), (np.asarray, (4, 4))],
)
def test_tiles_that_are_meant_as_a_grid_are_refused(photos, preprocessing, tiles):
    with pytest.raises(cp.CalibprepError, match="not a grid"):
        cp.build(photos, "set", preprocessing, tiles=tiles)


@pytest.mark.parametrize(("side", "found"), [(20, ["tiny-tiles"]), (25, [])])
def test_tiles_that_are_much_enlarged_get_a_warning(photos, side, found):
    result = cp.build(photos, "set", cp.Recipe(width=100, height=100), tiles=side, count=2)
    assert codes(result.warnings) == found


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("tight --box-margin 1.25 --fit crop --crop-fraction 0.8", "a margin of 1.00 is left"),
        ("aspect --box-margin 1.5 --fit crop --crop-fraction 0.8", "a margin of 1.20 is left"),
        ("tight --box-margin 1.25 --fit crop", "cuts the ends off"),
        ("aspect --box-margin 1.25 --fit crop", None),
        ("tight --box-margin 1.25 --preset torchvision --fit stretch --crop-fraction 1", None),
        ("tight --fit crop --crop-fraction 0.8", None),
    ],
)
def test_a_crop_that_eats_the_margin_is_said(cli, options, words):
    coco([("a", 1, [30, 20, 30, 20])])
    printed = cli("build d -o set --size 16 --boxes", options).err
    assert words in printed if words else printed == ""


def test_the_summary_folds_routine_skips_and_leaves_out_unwanted_classes(cli):
    coco([("a", 1, [5, 5, 30, 30]), ("a", 1, [5, 5, 9, 9]), ("a", 1, [7, 7, 9, 9])])
    outcome = cli("build d -o set --size 32x24 --boxes tight --category person")
    assert outcome.err == "" and "dog" not in outcome.out
    assert (
        "2 boxes (tiny-box), such as a.jpg" in outcome.out and "PPM of 32x24 pixels" in outcome.out
    )
    assert "absent: dog" in cli("build d -o all --size 8 --boxes tight").out
    outcome = cli("build d -o json --size 8 --boxes tight --json")
    assert len(outcome.json["skipped"]) == 2 and len(outcome.err.splitlines()) == 1


def test_equal_tiles_of_two_photos_are_named_and_no_photo_is_blamed():
    shared = picture(0, 32, 32)
    save(np.hstack([shared, picture(1, 32, 32)]), "in/a.png")
    save(np.hstack([picture(2, 32, 32), shared]), "in/b.png")
    recipe = cp.Recipe(width=32, height=32)
    result = cp.build("in", "set", recipe, tiles=(32, 32), tile_overlap=0, select="first")
    (problem,) = result.warnings
    assert (problem.code, problem.file, problem.hint) == ("duplicate", "b.png", "")
    assert "32x32 at 32,0 as a.png in its region 32x32 at 0,0" in problem.message
