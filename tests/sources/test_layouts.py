"""Data sets as they are published and packed, and what is said of the files that are not used."""

import errno
import functools
import http.server
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from drawing import codes, contents, picture, save, sources_of, write_photos

import calibprep as cp
from calibprep.sources import Narrowing, open_sources

SMALL = cp.Recipe(width=8, height=8)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def build(source, **options):
    return cp.build(source, "set", SMALL, force=True, **options)


def said(result):
    return "\n".join(map(str, result.warnings))


@pytest.mark.parametrize(
    "text",
    [
        "path: ../sets/birds\nval: images",
        "val: ../sets/birds/images",
        "base: &base {path: ../sets/birds}\n<<: *base\nval: images",
        "path: ../sets/birds\nval: {images: images, labels: labels}",
    ],
    ids=["v5", "v6", "merged", "mapping"],
)
def test_a_yaml_in_a_repository_starts_from_its_root_and_says_so(text):
    write_photos("repo/data/images", 2)
    write_photos("sets/birds/images", 3)
    write("repo/data/birds.yaml", text)
    result = build("repo/data/birds.yaml")
    assert result.count == 3 and "../../sets/birds/images" in said(result).replace("\\\\", "/")
    shutil.rmtree("sets")
    with pytest.raises(cp.CalibprepError, match="not found"):
        build("repo/data/birds.yaml")


@pytest.mark.parametrize("absent", ["val/rgb/images", "night/rgb/images", "../valid/images"])
def test_another_splits_images_never_stand_in_without_a_word(absent):
    write_photos("d/rgb/images", 2)
    write("d/data.yaml", f"train: rgb/images\nval: {absent}")
    assert "not found; train is used" in said(build("d"))
    with pytest.raises(cp.CalibprepError, match="--split that is there: train"):
        build("d", split="val")
    assert build("d", split="train").warnings == []


def coco(root):
    write_photos(f"{root}/images", 4)
    images = [{"id": n, "file_name": f"00{n}.jpg"} for n in range(3)]
    annotations = [{"image_id": n, "category_id": n % 2} for n in range(3)]
    categories = [{"id": 0, "name": "ant"}, {"id": 1, "name": "bee"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write(f"{root}/annotations/all.json", json.dumps(content))


def yolo(root):
    write_photos(f"{root}/valid/images", 3)
    write(f"{root}/valid/labels/001.txt", "1 .5 .5 .1 .1")
    write(f"{root}/data.yaml", "val: ../valid/images\nnames: [ant, bee]")


def darknet(root):
    write_photos(f"{root}/obj_train_data", 3)
    write(f"{root}/obj_train_data/001.txt", "1 .5 .5 .1 .1")
    write(f"{root}/train.txt", "".join(f"data/obj_train_data/00{n}.jpg\n" for n in range(3)))
    write(f"{root}/obj.names", "ant\nbee\n")
    write(f"{root}/obj.data", "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\n")


def yaml_of_class_folders(root):
    save(picture(0), f"{root}/val/ant/000.jpg")
    save(picture(1), f"{root}/val/bee/001.jpg")
    write(f"{root}/data.yaml", "val: val\nnames: [ant, bee]")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Python's own web server on loopback, which cannot send a part of a file."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("lay_out", [coco, yolo, darknet, yaml_of_class_folders])
def test_a_data_set_gives_the_same_however_it_is_packed(lay_out, server):
    lay_out("download/export")
    build("download/export", categories="bee")
    expected = contents("set")
    assert [Path(name).name for name in sources_of("set")] == ["001.jpg"]
    archives = [shutil.make_archive("a", kind, "download") for kind in ("zip", "tar", "gztar")]
    urls = [f"{server}/a.zip", f"{server}/a.tar.gz", Path("download").resolve().as_uri()]
    for source in ["download", *archives, *urls]:
        build(source, categories="bee")
        assert contents("set") == expected, source


def test_annotations_for_only_some_of_the_images_are_named():
    coco("d/export")
    write_photos("d/more", 1, first_seed=50)
    result = build("d")
    assert result.count == 5 and "export/annotations/all.json: is not used" in said(result)


def test_voc_splits():
    write_photos("kit/VOC2012/JPEGImages", 4)
    write("kit/VOC2012/ImageSets/Main/train.txt", "000\n")
    write("kit/VOC2012/ImageSets/Main/val.txt", "001\r\n002\r\n009\r\n")
    write("kit/VOC2012/ImageSets/Main/cat_val.txt", "001 -1\n002  1\n")
    result = build("kit")
    assert result.count == 2 and "val is used" in said(result) and "009" in said(result)
    for split, stem in (("train", "000"), ("cat_val", "002")):
        build("kit/VOC2012", split=split)
        assert sources_of("set") == [f"JPEGImages/{stem}.jpg"]
    assert "001" not in said(build("kit", exclude=["001.jpg"]))


def test_files_that_only_share_a_name_with_annotations_do_not_stop_a_build():
    write_photos("clips/JPEGImages/480p/bear", 2)
    write("clips/ImageSets/2017/val.txt", "bear\n")
    assert "val.txt: names none of the images" in said(build("clips"))
    write_photos("captioned", 2)
    write("captioned/captions.json", '{"000.jpg": "a cat"}')
    assert build("captioned").count == 2


def test_what_a_yaml_split_passes_over_is_named():
    yolo("d")
    write("d/valid/images/raw.dng", "anything")
    assert "1 picture passed over: raw.dng" in said(build("d"))
    write_photos("d/valid/masks", 3, first_seed=10)
    write("d/data.yaml", "val: valid\ntest: valid/labels")
    result = build("d")
    assert result.count == 3 and "masks-ignored" in codes(result.warnings)
    with pytest.raises(cp.CalibprepError, match=r"labels: holds no images.*data\.yaml"):
        build("d", split="test")


@pytest.mark.parametrize(
    ("name", "mark"), [("a.7z", b"7z\xbc\xaf"), ("a.rar", b"Rar!"), ("a.tar.zst", b"(\xb5/\xfd")]
)
def test_an_archive_of_another_kind_is_to_be_unpacked(name, mark):
    Path(name).write_bytes(mark + bytes(range(256)))
    with pytest.raises(cp.CalibprepError, match="Unpack it"):
        build(name)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{}.jpg a red car"),
        ("", "{}.jpg 1,2,30,40,0 5,6,7,8,1"),
        ("", "{0}.jpg masks/{0}.png"),
        ("", "{}\tcar\t0.5"),
        ("file,kind\n", "{}.jpg,car"),
        ('Photos\n\n"file";"kind"\n;;\n', '"{}.jpg";"car; red"'),
        (",file,kind\n", "7,{}.jpg,car"),
        ("", "7 {}.jpg 640 480"),
        ("id,kind\n", "{},car"),
    ],
)
def test_anything_may_follow_a_lists_path(header, line):
    stems = ["img/a 1", "img/b", "img/c"]
    for seed, stem in enumerate(stems):
        save(picture(seed), f"{stem}.jpg")
        save(picture(seed + 9), f"masks/{stem}.png")
    save(picture(8), "masks/gone/d.png")
    write("list.csv", header + "\n".join(line.format(stem) for stem in [*stems, "gone/d"]))
    (problem,) = build("list.csv").skipped
    assert problem.code == "missing-file" and "gone/d" in problem.file
    assert sorted(sources_of("set")) == [f"{stem}.jpg" for stem in stems]


def test_a_first_column_is_not_taken_for_another_machines_folder():
    write_photos("day/img", 3)
    write_photos("img", 1, first_seed=9)
    write("list.csv", "".join(f"{n},day/img/00{n}.jpg\n" for n in range(3)))
    assert build("list.csv").warnings == []
    assert sorted(sources_of("set")) == [f"day/img/00{n}.jpg" for n in range(3)]


def test_videos_and_unread_pictures_are_named_and_the_bin_is_not_a_source():
    write_photos("in", 1)
    write_photos("in/#recycle", 1, first_seed=9)
    for name in ("a.jp2", "b.DNG", "clip.mp4", "notes.ts"):
        Path("in", name).write_text("anything")
    Path("in/scan").write_bytes(bytes(128) + b"DICM")
    result = build("in")
    assert sources_of("set") == ["000.jpg"]
    assert "1 video passed over: clip.mp4" in said(result)
    assert "3 pictures passed over: a.jp2, b.DNG, scan" in said(result)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_in_a_tar_are_followed_inside_it(photos, mode):
    links = [
        ("in/soft.jpg", tarfile.SYMTYPE, "../store/a"),
        ("in/hard.jpg", tarfile.LNKTYPE, "store/b"),
        ("in/out.jpg", tarfile.SYMTYPE, str(photos / "002.jpg")),
        ("in/folder", tarfile.SYMTYPE, str(photos)),
    ]
    with tarfile.open("a.tar", mode) as archive:
        archive.add(photos / "000.jpg", "store/a")
        archive.add(photos / "001.jpg", "store/b")
        for name, kind, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    result = build("a.tar", keep_duplicates=True)
    assert sorted(sources_of("set")) == ["in/hard.jpg", "in/soft.jpg", "store/a", "store/b"]
    assert [problem.file for problem in result.skipped] == ["in/out.jpg"]
    assert "not followed: in/folder" in said(result)


@pytest.mark.parametrize("source", ["first", "first/*.ppm", "first/list.txt", "first.zip"])
def test_a_set_as_a_source_names_convert(photos, source):
    cp.build(photos, "first", SMALL)
    shutil.make_archive("first", "zip", "first")
    assert "calibprep convert" in said(build(source))


@pytest.mark.parametrize("source", ["first", "first/images", "first/images/*.png"])
def test_a_set_with_its_data_in_a_subfolder_names_convert(photos, source):
    cp.build(photos, "first", SMALL, target="mnn")
    assert "calibprep convert" in said(build(source))


def test_a_set_of_tensors_as_a_source_names_convert(photos):
    cp.build(photos, "first", cp.Recipe(width=8, height=8, scale=1), format="npy")
    for source in ("first", "first/manifest.json"):
        with pytest.raises(cp.CalibprepError, match="calibprep convert"):
            build(source)


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_read_in_a_fork_while_a_thread_reads_it_too(photos, kind):
    import signal

    source = open_sources(os.path.relpath(shutil.make_archive("a", kind, photos)), Narrowing())
    if source.prefetch:
        source.prefetch(source.names[:6])
    expected, stop = contents(photos), threading.Event()

    def read_all():
        return {name: source.open(name)[0].read() for name in source.names}

    def keep_reading():
        while not stop.is_set():
            read_all()

    with source.resources:
        (reader := threading.Thread(target=keep_reading)).start()
        statuses = []
        for _ in range(8):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(10)
                    os.chdir("/")
                    os._exit(int(read_all() != expected))
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        reader.join()
    assert statuses == [0] * 8


@pytest.mark.parametrize("failure", [MemoryError(), ValueError("Insufficient memory (case 4)")])
def test_running_out_of_memory_is_not_the_files_fault(photos, monkeypatch, failure):
    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(simplejpeg, "decode_jpeg", fail)
    with pytest.raises((MemoryError, cp.CalibprepError), match="memory") as caught:
        build(photos)
    assert "damaged" not in str(caught.value)


def test_a_full_temporary_folder_is_named(photos, monkeypatch):
    class Full(io.BytesIO):
        """A stand-in for a file on a full disk."""

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Full())
    with pytest.raises(cp.CalibprepError, match=r"No space left.*TMPDIR"):
        build(shutil.make_archive("a", "gztar", photos))


@pytest.mark.parametrize("source", ["d/images", "d"])
def test_a_folder_that_cannot_be_listed_is_named(monkeypatch, source):
    coco("d")
    scandir = os.scandir

    def refusing(path):
        if "images" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)  # root may list any real folder
    with pytest.raises(cp.CalibprepError, match="images: this folder cannot be listed: Permission"):
        build(source)


def test_a_missing_back_end_is_named_by_its_own_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(cp.CalibprepError, match="pip install gcsfs") as caught:
        build("gs://bucket/photos")
    assert "s3fs" not in str(caught.value) and codes([caught.value.problem]) == ["usage"]


def coco_of(file, names):
    write(file, json.dumps({"images": [{"id": name, "file_name": name} for name in names]}))


@pytest.mark.parametrize("file", ["{}.json", "coco-{}.json", "annotations/instances_{}.json"])
@pytest.mark.parametrize("folder", ["valid", "images/val2017"])
def test_a_coco_split_takes_the_images_of_its_own_folder(file, folder):
    write_photos(f"d/{folder}", 2)
    write_photos("d/" + str(Path(folder).with_name("train")), 3, first_seed=10)
    coco_of("d/" + file.format("val"), ["000.jpg", "001.jpg"])
    coco_of("d/" + file.format("train"), ["000.jpg", "001.jpg", "002.jpg"])
    assert codes(build("d").warnings) == ["split-chosen"]
    assert np.array_equal(next(iter(cp.BatchStream("set")))[0], first_of(f"d/{folder}"))


def first_of(folder):
    return SMALL.apply(Path(folder, sources_of("set")[0]))


def test_annotations_in_a_splits_folder_are_used_under_any_name():
    for split in ("train", "val"):
        write_photos(f"d/{split}/images", 2)
        coco_of(f"d/{split}/annotations.json", ["001.jpg"])
    assert codes(build("d").warnings) == ["split-chosen"] and sources_of("set") == ["001.jpg"]


def test_a_second_coco_file_is_not_passed_over_in_silence():
    write_photos("d", 2)
    coco_of("d/day.json", ["000.jpg"])
    coco_of("d/night.json", ["001.jpg"])
    [note] = build("d").warnings
    assert note.code == "annotations-unused" and "night.json" in note.message
