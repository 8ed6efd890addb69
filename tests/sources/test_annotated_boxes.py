"""What a source says of its boxes, files and parts."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, picture, save, write_photos

import calibprep as cp
from calibprep.problems import UsageError
from calibprep.sources import Narrowing, open_sources


def boxes_of(source, name):
    opened = open_sources(source, Narrowing(needs_boxes=True))
    with opened.resources:
        return [(*np.round(box[:4], 6).tolist(), *box[4:]) for box in opened.boxes(name)]


def write_coco(annotations, **image):
    save(picture(0, 40, 30), "d/images/a.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", **image}],
        "annotations": [{"image_id": "1", "category_id": 2, **each} for each in annotations],
        "categories": [{"id": 2, "name": "cat"}],
    }
    Path("d/instances.json").write_text(json.dumps(content))


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_coco_boxes_come_from_bbox_polygons_and_runs(packing, capsys):
    from pycocotools import mask

    filled = np.zeros((30, 40), np.uint8, order="F")
    filled[5:9, 20:33] = 1
    write_coco(
        [
            {"bbox": [1.5, 2, 3, "4"], "segmentation": [[0, 0, 9, 0, 9, 9]]},
            {"bbox": [0, 0, 9, 9], "iscrowd": 1},
            {"bbox": [7, 7, 0, 0]},
            {"segmentation": [[2, 3, 12, 3, 12, 9, 2, 9], [20, 20, 25, 20, 25, 28, 20, 28]]},
            {"segmentation": {"size": [30, 40], "counts": mask.encode(filled)["counts"].decode()}},
            {"bbox": [], "segmentation": {"size": [30, 40], "counts": [62, 5, 1133]}},
            {"segmentation": {"size": [0, 0], "counts": "x"}},
            {"segments_info": [{"category_id": 9, "bbox": [1, 1, 2, 2]}]},
            {"caption": "no box"},
        ],
        width=40,
        height=30,
    )
    source = shutil.make_archive("packed", packing, "d") if packing else "d"
    assert boxes_of(source, "a.jpg") == [
        (1.5, 2, 3, 4, "cat", (40, 30)),
        (7, 7, 0, 0, "cat", (40, 30)),
        (2, 3, 23, 25, "cat", (40, 30)),
        (20, 5, 13, 4, "cat", (40, 30)),
        (2, 2, 1, 5, "cat", (40, 30)),
        (0, 0, 0, 0, "cat", (40, 30)),
        (1, 1, 2, 2, "9", (40, 30)),
    ]
    assert capsys.readouterr().out == ""


def test_without_a_declared_size_the_frame_is_unknown():
    write_coco([{"segmentation": [[2, 3, 12, 3, 12, 9, 2, 9]]}])
    assert boxes_of("d", "a.jpg") == [(2, 3, 10, 6, "cat", None)]


def test_pycocotools_is_imported_only_for_boxes():
    write_coco([{"bbox": [1, 2, 3, 4]}])
    script = (
        "import sys; from calibprep.sources import *; open_sources('d', Narrowing());"
        "assert 'pycocotools' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "line",
    [
        "3 .4 .5 .4 .6",
        "3.0e+00 .4 .5 .4 .6 0.93",
        "3 .4 .5 .4 .6 0.93 17",
        "3 .4 .5 .4 .6 0.93 1",
        "3 .2 .2 .6 .3 .4 .8 .3 .5 .2 .4 0.93 17",
        "3 .4 .5 .4 .6 .3 .3 2 0 0 0 .5 .7 1",
        "3 .4 .5 .4 .6 .3 .3 .91 .4 .4 .52 .5 .7 .77 0.93",
        "3 .4 .5 .4 .6 .3 .3 .4 .4 .5 .7",
        "3 .2 .2 .6 .3 .4 .8",
        "3 .2 .2 .6 .2 .6 .8 .2 .8 0.93",
        "3 .2 .4 .3 .2 .5 .2 .6 .5 .4 .8",
    ],
    ids="box confidence track first-track tracked-polygon pose predicted-pose flat-pose "
    "triangle rotated polygon".split(),
)
@pytest.mark.parametrize("file", ["d/a.txt", "d/labels/a.txt"])
def test_yolo_lines_of_every_kind_give_their_box(line, file):
    save(picture(0), "d/a.jpg")
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(line + "\n")
    assert boxes_of("d", "a.jpg") == [(0.2, 0.2, 0.4, 0.6, "3", (1, 1))]


def test_a_guess_at_poses_is_said_and_kpt_shape_settles_it():
    save(picture(0), "d/images/val/a.jpg")
    Path("d/labels/val").mkdir(parents=True)
    Path("d/labels/val/a.txt").write_text("0 .4 .5 .4 .6 .3 .3 .4 .4 .5 .7")
    for extra, expected in (("", ["labels-guessed"]), ("kpt_shape: [3, 2]", [])):
        Path("d/data.yaml").write_text(f"val: images/val\nnames: [hand]\n{extra}")
        assert codes(open_sources("d", Narrowing(needs_boxes=True)).warnings) == expected
        assert boxes_of("d", "a.jpg") == [(0.2, 0.2, 0.4, 0.6, "hand", (1, 1))]


def test_no_boxes_and_a_bad_label_are_named():
    write_photos("d", 2)
    with pytest.raises(cp.CalibprepError, match="Boxes come from COCO"):
        boxes_of("d", "000.jpg")
    Path("d/000.txt").write_text("0 .5 .5 .1 .1\n0 0,5 0,5 0,1 0,1\n")
    with pytest.raises(cp.CalibprepError, match=r"000\.txt: line 2 .*decimal points"):
        boxes_of("d", "000.jpg")


@pytest.mark.parametrize(
    "line", ["0 10 20 30 40", "Car 0.00 0 -1.58 8.0 3.3 44.1 50.1 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5"]
)
def test_labels_in_pixels_are_refused(line):
    save(picture(0), "d/a.jpg")
    Path("d/a.txt").write_text(line)
    with pytest.raises(cp.CalibprepError, match=r"a\.txt: line 1 .*in pixels"):
        boxes_of("d", "a.jpg")


def test_darknet_keeps_labels_beside_jpegimages_and_one_folder_is_not_the_class():
    save(picture(0), "d/VOC/JPEGImages/a.jpg")
    Path("d/VOC/labels").mkdir()
    Path("d/VOC/labels/a.txt").write_text("3 .4 .5 .4 .6")
    assert boxes_of("d", "VOC/JPEGImages/a.jpg") == [(0.2, 0.2, 0.4, 0.6, "3", (1, 1))]
    assert open_sources("d", Narrowing(needs_classes=True)).classes == ["3"]


def test_names_know_their_part_and_their_path():
    for folder in ("y/a", "y/b", "plain"):
        write_photos(folder, 1)
    Path("y/data.yaml").write_text("val: [a, b]")
    assert open_sources("y", Narrowing()).parts == ["y"]
    source = open_sources(["y", "plain", shutil.make_archive("p", "zip", "plain")], Narrowing())
    with source.resources:
        assert source.parts == ["y", "plain", "p.zip"]
        assert [source.part_of(name) for name in source.names] == [0, 0, 1, 2]
        paths = [os.path.abspath(f"{folder}/000.jpg") for folder in ("y/a", "y/b", "plain")]
        assert [source.path_of(name) for name in source.names] == [*paths, None]


@pytest.mark.posix
@pytest.mark.parametrize("source", ["in", "in/a.ppm", "in/*.ppm", "list.txt"])
def test_force_spares_a_set_that_the_source_links_into(photos, source):
    recipe = cp.Recipe(width=8, height=8)
    cp.build(photos, "set", recipe)
    Path("in").mkdir()
    Path("in/a.ppm").symlink_to("../set/000005.ppm")
    Path("list.txt").write_text("in/a.ppm")
    with pytest.raises(UsageError):
        cp.build(source, "set", recipe, force=True)
    assert Path("in/a.ppm").exists()


@pytest.mark.parametrize(
    "box",
    [
        {"bbox": [20, 15, 10, 8, 45]},
        {"bbox": [10, 10, 30, 25], "bbox_mode": 0},
        {"bbox": [20, 15, 10, 8], "rotation": 0.5},
        {"bbox": [20, 15, 10, 8], "angle": -30},
        {"bbox": [20, 15, 10, 8], "theta": 1.2},
    ],
)
def test_boxes_of_another_form_are_not_taken_for_cocos(box):
    write_coco([box])
    with pytest.raises(cp.CalibprepError, match="expected COCO's x, y, width and height"):
        boxes_of("d", "a.jpg")
    write_coco([{"bbox": [10, 10, 20, 15], "bbox_mode": 1}])
    assert boxes_of("d", "a.jpg")[0][:4] == (10, 10, 20, 15)


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [
        (0, (10, 10, 20, 6)),
        (None, (10, 10, 20, 6)),
        (180, (10, 10, 20, 6)),
        (90, (17, 3, 6, 20)),
        ("270.0", (17, 3, 6, 20)),
        (-36.869898, (10.2, 4.6, 19.6, 16.8)),  # the angle of a 3-4-5 triangle
    ],
)
def test_a_box_that_cvat_turned_gives_the_box_around_it(degrees, expected):
    write_coco([{"bbox": [10, 10, 20, 6], "attributes": {"occluded": False, "rotation": degrees}}])
    assert boxes_of("d", "a.jpg")[0][:4] == pytest.approx(expected)


@pytest.mark.parametrize(
    "shape",
    [
        {"bbox": [0.2, 0.25, 0.5, 0.4]},
        {"bbox": {"topX": 0.2, "topY": 0.25, "bottomX": 0.7, "bottomY": 0.65}},
        {"bbox": [0, -0.01, 1.02, "0.5"]},
        {"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]]},
    ],
)
def test_coco_boxes_in_fractions_are_called_that(shape):
    write_coco([{"bbox": [0, 0, 1, 1]}, shape], width=40, height=30)
    with pytest.raises(cp.CalibprepError, match=r"instances\.json: .* fractions of the image"):
        boxes_of("d", "a.jpg")
    assert open_sources("d", Narrowing(needs_classes=True)).names == ["a.jpg"]
    write_coco([shape, {"bbox": [5, 5, 20, 10]}])
    assert len(boxes_of("d", "a.jpg")) == 2


@pytest.mark.parametrize("missing", ["-1", "-1.0", "0", "-0.000976"])
@pytest.mark.parametrize("points", [".3 .3 .5 .3 .4 .5 .3 .7 .5 .7", ".3 .3 .9 .9", None])
def test_faces_without_points_give_their_boxes(missing, points):
    save(picture(0), "d/a.jpg")
    unseen = " ".join([missing] * len(points.split()) if points else [missing] * 15)
    lines = [f"0 .4 .5 .4 .6 {rest}" for rest in (points or "", unseen, unseen)]
    Path("d/a.txt").write_text("\n".join(lines))
    assert boxes_of("d", "a.jpg") == 3 * [(0.2, 0.2, 0.4, 0.6, "0", (1, 1))]


@pytest.mark.parametrize(
    ("points", "unseen"), [(".4 .5", "-1 -1"), (".3 .3 .5 .3 .4 .5 .3 .7 .5 .7", "-1 -1 -1 -1")]
)
def test_a_line_without_points_settles_what_the_others_are(points, unseen):
    save(picture(0), "d/a.jpg")
    Path("d/a.txt").write_text(f"0 .4 .5 .4 .6 {points}\n0 .4 .5 .4 .6 {unseen}")
    assert boxes_of("d", "a.jpg") == 2 * [(0.2, 0.2, 0.4, 0.6, "0", (1, 1))]


def test_a_polygon_that_leaves_the_image_stays_a_polygon():
    save(picture(0), "d/a.jpg")
    Path("d/a.txt").write_text("0 .5 .1 .5 .6 -0.02 .6 -0.02 -0.01 .2 0")
    assert boxes_of("d", "a.jpg")[0][:4] == (-0.02, -0.01, 0.52, 0.61)
