import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from drawing import ROOT, codes, picture, save, sources_of
from saving import every_saved_form

import calibprep as cp

SMALL = cp.Recipe(width=8, height=8)
CLASSES = [{"id": 1, "name": "car"}, {"id": 3, "name": "carrot"}, {"id": 7, "name": "dog"}]


def dataset(names=("a.jpg", "b.jpg", "c.jpg"), **changes):
    images = [{"id": n, "file_name": name, "license": n} for n, name in enumerate(names)]
    annotations = [{"id": n, "image_id": n, "category_id": id} for n, id in enumerate((1, 3, 7))]
    return {"images": images, "annotations": annotations, "categories": CLASSES, **changes}


def lay_out(content, file="d/annotations/instances.json", images="d/images", names="abc"):
    for name in names:
        save(picture(sum(map(ord, images + name))), f"{images}/{name}.jpg")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(content))


def taken(source="d", **options):
    cp.build(source, "set", SMALL, force=True, **options)
    return sorted(name.rpartition("/")[2][:-4] for name in sources_of("set"))


DIALECTS = {
    "official": (dataset(), "d/annotations/instances_val2017.json", "d/val2017"),
    "roboflow": (dataset(), "d/valid/_annotations.coco.json", "d/valid"),
    "cvat": (dataset(), "d/annotations/instances_default.json", "d/images/default"),
    "label studio": (
        dataset(["images\\a.jpg", "/data/upload/1/b.jpg", "..\\..\\x\\images\\c.jpg"]),
        "d/result.json",
        "d/images",
    ),
    "server paths": (
        dataset(
            ["C:\\Users\\x\\a.JPG", "/data/local-files/?d=x/b.jpg", "http://host.invalid/c.jpg?v=1"]
        ),
    ),
    "keypoints": (dataset(), "d/annotations/person_keypoints_val2017.json", "d/val2017"),
    "mixed ids": (dataset(annotations=[{"image_id": "1", "category_id": "3"}]),),
    "string ids": (
        dataset(
            images=[{"id": n, "file_name": f"{n}.jpg", "width": None} for n in "abc"],
            annotations=[{"image_id": "b", "category_id": 3}],
        ),
    ),
    "panoptic": (
        dataset(
            annotations=[
                {"image_id": 1, "file_name": "b.png", "segments_info": [{"category_id": 3}]}
            ]
        ),
        "d/annotations/panoptic_val2017.json",
        "d/val2017",
    ),
    "lvis": (
        dataset(
            images=[
                {"id": n, "coco_url": f"http://host.invalid/train2017/{c}.jpg"}
                for n, c in enumerate("abc")
            ]
        ),
        "d/lvis_v1_val.json",
        "d/train2017",
    ),
    "lvis 0.5": (dataset([f"COCO_val2014_{name}.jpg" for name in "abc"]),),
    "nan": (dataset(info={"mean": float("nan")}),),
}


@pytest.mark.parametrize("layout", DIALECTS.values(), ids=DIALECTS)
def test_dialects(layout):
    lay_out(*layout)
    save(picture(9), "d/annotations/panoptic_val2017/b.png")
    assert taken() == ["a", "b", "c"]
    assert taken(categories="carrot") == ["b"]


@pytest.mark.parametrize(
    "rest",
    [
        {},
        {"annotations": None},
        {"annotations": [{"image_id": 1, "caption": "x"}], "categories": []},
    ],
    ids=["image info", "null", "captions"],
)
def test_only_images_is_required(rest):
    lay_out({"images": [{"file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}], **rest})
    assert taken() == ["a", "b"]


@every_saved_form
def test_however_saved_and_accented(saved):
    lay_out({}, names=[unicodedata.normalize("NFD", "é"), "b", "c"])
    text = json.dumps(dataset(["é.jpg", "b.jpg", "c.jpg"]), ensure_ascii=False, indent=1)
    Path("d/annotations/instances.json").write_bytes(saved(text))
    assert taken(categories=["car"]) == [unicodedata.normalize("NFD", "é")]


def test_validation_is_taken_and_said():
    lay_out(dataset(), "d/annotations/instances_train2017.json", "d/train2017")
    lay_out(
        dataset(["x.jpg", "y.jpg", "z.jpg"]),
        "d/annotations/instances_val2017.json",
        "d/val2017",
        "xyz",
    )
    assert "val2017 is used" in cp.build("d", "set", SMALL).warnings[0].message
    assert taken() == ["x", "y", "z"] and taken(split="train") == ["a", "b", "c"]
    with pytest.raises(cp.CalibprepError, match="train2017, val2017"):
        taken(split="test")


def test_categories_are_any_of_and_whole_names():
    lay_out(dataset())
    assert taken(categories=["car", "dog"]) == ["a", "c"]
    assert taken(licenses=[1, "2"]) == ["b", "c"]
    with pytest.raises(cp.CalibprepError, match="Did you mean 'dog'"):
        taken(categories="dgo")
    with pytest.raises(cp.CalibprepError, match="ids in use are: 0, 1, 2"):
        taken(licenses=9)


def test_faulty_ids_and_sizes_are_reported_and_cost_no_image():
    images = [{"id": 1, "file_name": f"{name}.jpg", "width": 64, "height": 96} for name in "abc"]
    lay_out(dataset(images=images))
    result = cp.build("d", "set", SMALL)
    assert result.count == 3
    assert codes(result.warnings) == ["dangling-id", "duplicate-id", "size-mismatch"]


@pytest.mark.posix
def test_nothing_outside_the_image_root_is_read():
    secret = save(picture(9), "secret.jpg").resolve()
    lay_out(dataset(["a.jpg", "../../secret.jpg", str(secret), "link.jpg"]))
    Path("d/images/link.jpg").symlink_to(secret)
    assert codes(cp.build("d", "set", SMALL).skipped) == ["missing-file", "outside-root"]
    assert sources_of("set") == ["a.jpg"]
    assert str(secret) not in Path("set/manifest.json").read_text()


def test_an_ambiguous_name_is_not_guessed():
    lay_out(dataset(["a.jpg", "x.jpg", "C:/one/y.jpg"]))
    for seed, name in enumerate(["one/x", "two/x", "one/y", "two/y"]):
        save(picture(seed), f"d/images/{name}.jpg")
    assert codes(cp.build("d", "set", SMALL).skipped) == ["ambiguous-path"]
    assert sorted(sources_of("set")) == ["a.jpg", "one/y.jpg"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[{"image_id": 1}]', "not results"),
        ('{"name": "x"}', "missing required field `images`"),
        ('{"images": [{"file_name": "a.j', "cut short"),
        ('{"images": []}', "lists no image"),
        ('{"images": [{"file_name": "z.jpg"}]}', "--images"),
        ('{"x": ' + "[" * 1_000_000, "nested deeper"),
    ],
    ids=lambda text: text[:20],
)
def test_other_json_is_refused(text, words):
    Path("a.json").write_text(text)
    with pytest.raises(cp.CalibprepError, match=words):
        taken("a.json")


def test_a_pycocotools_object_is_a_source():
    from pycocotools.coco import COCO

    sample = ROOT / "sample_data/coco"
    coco = COCO(sample / "annotations/instances.json")
    expected = coco.loadImgs(coco.getImgIds(catIds=coco.getCatIds(["balloon"])))
    names = taken(coco, images=sample / "images", categories="balloon")
    assert names == sorted(image["file_name"][:-4] for image in expected)
    with pytest.raises(cp.CalibprepError, match="images=FOLDER"):
        taken(coco)


def test_balanced_covers_real_classes(data, cli):
    content = json.loads((data / "coco/annotations/instances.json").read_text())
    assert (
        "73 of 80 covered"
        in cli("build", data / "coco", "-o set --size 8 --select balanced --count 40").out
    )
    ids = {image["id"] for image in content["images"] if image["file_name"] in sources_of("set")}
    assert len({a["category_id"] for a in content["annotations"] if a["image_id"] in ids}) == 73


@pytest.mark.parametrize("source", ["d", "list.txt"])
def test_accents_under_an_ascii_locale(source):
    lay_out(dataset(["é.jpg"]), names="é")
    Path("list.txt").write_bytes("d/images/é.jpg\n".encode())
    settings = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "calibprep", "build", source, "-o", "set", "--size=8"]
    subprocess.run(command, env=settings, check=True)
    assert len(sources_of("set")) == 1


def test_an_absent_image_is_not_replaced_by_its_namesake():
    lay_out(dataset(["night/a.jpg", "day/b.jpg", "night/b.jpg"]), images="d/images/day", names="ab")
    assert [problem.file for problem in cp.build("d", "set", SMALL).skipped].count(
        "night/a.jpg"
    ) == 1
    assert sources_of("set") == ["day/b.jpg"]
    with pytest.raises(cp.CalibprepError, match="missing-file"):
        taken(licenses=2)


def test_an_absent_image_does_not_hide_a_present_one():
    lay_out(dataset(["a.jpg", "/srv/old/a.jpg", "gone.jpg"]))
    archive = shutil.make_archive("images", "tar", "d/images")
    assert taken() == taken(images=archive) == ["a"]


def test_images_found_in_another_split_are_said():
    lay_out(dataset(), "d/annotations/instances_val.json", "d/train")
    assert codes(cp.build("d", "set", SMALL).warnings) == ["split-mismatch"]


def test_annotations_are_found_among_thousands_of_files():
    lay_out(dataset(["a.jpg"], annotations=[]), "d/export.json", "d")
    for number in range(2500):
        Path(f"d/{number}.txt").touch()
    assert taken() == ["a"]


@pytest.mark.parametrize("folders", [("normal_images", "with_mask"), ("images", "masks")])
def test_a_folder_that_the_annotations_name_is_never_taken_for_masks(folders):
    names = [f"{folder}/1.jpg" for folder in folders]
    for seed, name in enumerate(names):
        save(picture(seed), f"faces/{name}")
    images = [{"id": id, "file_name": name} for id, name in enumerate(names)]
    Path("faces/instances.json").write_text(json.dumps({"images": images}))
    cp.build("faces", "set", cp.Recipe(width=8, height=8))
    assert sorted(sources_of("set")) == names
