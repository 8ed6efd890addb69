"""The ground truth that a source gives for scoring a model."""

import json
import shutil
from pathlib import Path

import pytest
from drawing import codes, picture, save

import calibprep as cp
from calibprep.sources import Narrowing, open_sources
from calibprep.sources.datasets.lists import read_class_names


def opened(given, **options):
    return open_sources(given, Narrowing(wants_truth=True, **options))


def write(files):
    for name, text in files.items():
        if text is None:
            save(picture(0, 40, 30), name)
        else:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)


def write_coco(annotations, folder="coco"):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 40, "height": 30} for n in (1, 2)]
    categories = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}, {"id": 7, "name": "bus"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write({f"{folder}/1.jpg": None, f"{folder}/2.jpg": None})
    write({f"{folder}/instances.json": json.dumps(content)})


def labels_of(source):
    return {name: source.truth.label(name) for name in source.names}


def test_coco_keeps_its_ids_crowds_areas_and_empty_images():
    write_coco(
        [
            {"image_id": 1, "category_id": 18, "bbox": [1, 2, 3, 4], "area": 7.5},
            {"image_id": "1", "category_id": "3", "bbox": [0, 0, 9, 9], "iscrowd": 1},
        ]
    )
    truth = opened("coco", categories=["car"]).truth
    assert list(truth.classes.items()) == [(3, "car"), (7, "bus"), (18, "dog")]
    assert truth.objects("1.jpg") == [
        ((1, 2, 3, 4, "dog", (40, 30)), 18, False, 7.5, None, None),
        ((0, 0, 9, 9, "car", (40, 30)), 3, True, None, None, None),
    ]
    assert truth.objects("2.jpg") == []
    assert truth.label("1.jpg") is None
    assert open_sources("coco", Narrowing()).truth is None


def test_real_coco_gives_what_pycocotools_reads(data):
    from pycocotools.coco import COCO

    coco, truth = COCO(data / "coco/annotations/instances.json"), opened(data / "coco").truth
    assert list(truth.classes) == sorted(coco.getCatIds())
    for id, image in coco.imgs.items():
        found = truth.objects(image["file_name"])
        assert [(list(o.box[:4]), o.class_id, o.is_crowd, o.area) for o in found] == [
            (a["bbox"], a["category_id"], a["iscrowd"], a["area"]) for a in coco.imgToAnns[id]
        ]


def test_coco_without_boxes_gives_labels_or_nothing():
    write_coco([{"image_id": 1, "category_id": 7}])
    assert labels_of(opened("coco")) == {"1.jpg": 7, "2.jpg": None}
    for annotations in ([], [{"image_id": 1, "caption": "a bus"}]):
        write_coco(annotations)
        assert opened("coco").truth is None


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    ("config", "names"),
    [("val: images\nnames: [ant, bee, cow, doe]", "ant bee cow doe"), (None, "0 1 2")],
)
def test_yolo_labels_give_objects_and_a_missing_file_is_background(config, names, is_zipped):
    write({"d/images/a.jpg": None, "d/images/b.jpg": None, "d/labels/a.txt": "2 .5 .5 .5 .25"})
    write({"d/data.yaml": config} if config else {})
    source = opened(shutil.make_archive("z", "zip", "d") if is_zipped else "d")
    with source.resources:
        assert source.truth.classes == dict(enumerate(names.split()))
        box = (0.25, 0.375, 0.5, 0.25, names.split()[2], (1, 1))
        found = [source.truth.objects(name) for name in sorted(source.names)]
        assert found == [[(box, 2, False, None, None, None)], []]


def test_damaged_labels_cost_no_image_and_are_named():
    write({"d/a.jpg": None, "d/a.txt": "0 10 20 30 40"})
    source = opened("d")
    assert (source.names, source.truth) == (["a.jpg"], None)
    assert codes(source.warnings) == ["annotations-unused"]
    write({"d/a.txt": "5 .5 .5 .1 .1", "d/data.yaml": "val: .\nnames: [ant, bee]"})
    with pytest.raises(cp.CalibprepError, match="class '5', expected one from 0 to 1"):
        opened("d").truth.objects("a.jpg")


def test_photos_with_captions_or_in_one_folder_have_no_truth():
    write({"d/day/a.jpg": None, "d/day/a.txt": "a dog on a lawn"})
    source = opened("d")
    assert (source.truth, source.warnings) == (None, [])


def test_class_folders_keep_their_places_whatever_is_left_out():
    folders = "train/ant train/bee train/cow train/doe val/bee val/doe"
    write({f"d/{folder}/1.jpg": None for folder in folders.split()})
    source = opened("d", exclude=["bee"])
    assert source.truth.classes == {0: "ant", 1: "bee", 2: "cow", 3: "doe"}
    assert labels_of(source) == {"val/doe/1.jpg": 3}


def test_folders_go_by_their_numbers_or_by_a_yamls_names():
    write({f"d/val/{folder}/1.jpg": None for folder in ("2", "10")})
    assert labels_of(opened("d/val")) == {"2/1.jpg": 2, "10/1.jpg": 10}
    write({"d/data.yaml": "val: val\nnames: ['2', '7', '10']"})
    assert labels_of(opened("d")) == {"2/1.jpg": 0, "10/1.jpg": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1.jpg 4\nb.jpg 0", ["4", "0"]),
        ("a 1.jpg\t4.0\r\nb.jpg\t-1\r\n", ["4.0", None]),
        ('"a 1.jpg","dog, small"\n"b.jpg",cat', ["dog, small", "cat"]),
        ('a 1.jpg\tNo. 5, "A"\nb.jpg\t007', ['No. 5, "A"', "007"]),
        ("id;file;width;Label\n1;a 1.jpg;40;4\n2;b.jpg;40;2", ["4", "2"]),
        ("My photos\n\nfile,width,label\na 1.jpg,40,4\nb.jpg,40,NaN", ["4", None]),
        ("label,file\ndog,a 1.jpg\ncat,b.jpg", ["dog", "cat"]),
        ("a 1.jpg 4\nb.jpg 0\nb.jpg 1", ["4", None]),
        ("a 1.jpg\nb.jpg", None),
        ("a 1.jpg masks/a.png\nb.jpg masks/b.png", None),
        ("a 1.jpg 1,2,30,20,0\nb.jpg 5,5,9,9,1 1,1,4,4,0", None),
        ("a 1.jpg,40,30,1\nb.jpg,40,30,0", None),
        ("a 1.jpg\t00472\nb.jpg\t12.50", ["00472", "12.50"]),
        ("a 1.jpg\t7\nb.jpg\t007", ["7", "007"]),
        ('a 1.jpg "great tit"\nb.jpg cat', ["great tit", "cat"]),
        ("a 1,3\nb 12", ["3", "12"]),
        ("gone.jpg,1\na 1.jpg,4\nb.jpg,0", ["4", "0"]),
        ("file,category,label\na 1.jpg,plant,4\nb.jpg,animal,0", ["4", "0"]),
        ("id,breed\na 1,pug\nb,collie", ["pug", "collie"]),
        ("filename, ant, bee, cow\na 1.jpg, 0, 0, 1\nb.jpg, 1, 0, 0", ["cow", "ant"]),
        ("filename,0,1\na 1.jpg,0,1\nb.jpg,1,1", ["1", None]),
        ("file,ant,bee\na 1.jpg,1.0e+00,0.0e+00\nb.jpg,n/a,1", ["ant", None]),
        ("file,label\na 1.jpg,\nb.jpg,", None),
        ("file,width,height\na 1.jpg,40,30\nb.jpg,40,30", None),
        ("file,fold\na 1.jpg,1\nb.jpg,0", None),
        ("a 1.jpg train\nb.jpg val", None),
    ],
)
def test_a_lists_label_column(text, expected):
    write({"a 1.jpg": None, "b.jpg": None, "list.txt": text})
    source = opened("list.txt")
    assert source.names[:2] == ["a 1.jpg", "b.jpg"]
    found = source.truth and [*map(source.truth.classes.get, labels_of(source).values())][:2]
    assert found == expected
    is_passed_over = expected is None and text != "a 1.jpg\nb.jpg"
    assert ("annotations-unused" in codes(source.warnings)) == is_passed_over


def test_a_label_column_before_absolute_paths():
    rows = [f"{label},{Path(name).resolve()}" for label, name in [(3, "d/a.jpg"), (1, "d/b.jpg")]]
    write({"d/a.jpg": None, "d/b.jpg": None, "list.csv": "\n".join(["label,path", *rows])})
    source = opened("list.csv")
    assert (labels_of(source), source.warnings) == ({"d/a.jpg": 3, "d/b.jpg": 1}, [])


def test_a_lists_numbers_are_ids_and_go_before_its_folders():
    write({"x/a.jpg": None, "y/b.jpg": None, "list.txt": "x/a.jpg 3\ny/b.jpg 1"})
    source = opened("list.txt")
    assert list(source.truth.classes) == [1, 3]
    assert labels_of(source) == {"x/a.jpg": 3, "y/b.jpg": 1}


@pytest.mark.parametrize("file", ["Annotations/a.xml", "a.json", "_classes.csv"])
def test_labels_in_a_form_that_is_not_read_are_named(file):
    write({"d/a.jpg": None, f"d/{file}": "{}"})
    assert [(w.code, w.file) for w in opened("d").warnings] == [("annotations-unused", file)]
    assert open_sources("d", Narrowing()).warnings == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_class_names_are_whole_lines_that_keep_their_places(encoding):
    text = "0 café \r\n\r\nn01440764 tench, Tinca\r\n007\r\n \r\n\r\n"
    Path("labels.txt").write_bytes(text.encode(encoding))
    assert read_class_names("labels.txt") == ["0 café", "", "n01440764 tench, Tinca", "007"]


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.txt", b""), ("a.txt", b" \n"), ("a.bin", bytes(range(256))), ("a.yaml", b"names: [a]")],
)
def test_a_file_that_holds_no_class_names_is_refused(name, data):
    Path(name).write_bytes(data)
    with pytest.raises(cp.CalibprepError) as raised:
        read_class_names(name)
    assert raised.value.problem.file == name


def test_sources_are_joined_only_if_their_classes_agree():
    for folder in ("one", "two"):
        write_coco([{"image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]}], folder)
    write({"plain/a.jpg": None, "yolo/a.jpg": None, "yolo/a.txt": "0 .5 .5 .1 .1"})
    objects = opened(["one", "plain", "two"]).truth.objects
    assert [found.class_id for found in objects("two/1.jpg")] == [7]
    assert (objects("one/2.jpg"), objects("plain/a.jpg")) == ([], None)
    mixed = opened(["one", "yolo"])
    assert (mixed.truth, codes(mixed.warnings)) == (None, ["annotations-unused"])
