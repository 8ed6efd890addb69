import os
from collections import Counter
from pathlib import Path

import pytest
from drawing import codes, contents, picture, save, sources_of, write_photos

import calibprep as cp

SMALL = cp.Recipe(width=8, height=8)


def fill(*names):
    for seed, name in enumerate(names):
        save(picture(seed), name, format="JPEG")


@pytest.mark.posix
def test_any_case_script_and_depth():
    names = [
        "A.JPG",
        "deep/er/b.JpEg",
        "写真 1.jpg",
        "no extension",
        "new\nline.jpg",
        os.fsdecode(b"\xff.jpg"),
    ]
    fill(*(f"in/{name}" for name in names))
    before = contents("in")
    cp.build("in", "set", SMALL)
    assert sorted(sources_of("set")) == sorted(names)
    assert cp.validate("set").ok and contents("in") == before


@pytest.mark.posix
def test_clutter_and_our_own_output_are_ignored():
    fill("in/a.jpg", "in/.b.jpg", "in/.cache/c.jpg", "in/__MACOSX/d.jpg")
    Path("in/notes.txt").write_text("hello")
    Path("in/Thumbs.db").write_bytes(b"\xd0\xcf")
    os.mkfifo("in/pipe.jpg")
    Path("in/loop").symlink_to(".")
    Path("in/up").symlink_to("..")
    Path("in/self").symlink_to("self")
    for output in ("in/first", "in/second"):
        assert cp.build("in", output, SMALL).skipped == []
        assert sources_of(output) == ["a.jpg"]


@pytest.mark.posix
def test_links_are_followed_and_dead_ones_reported():
    fill("elsewhere/a.jpg")
    Path("in").mkdir()
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/dead.jpg").symlink_to("gone.jpg")
    assert codes(cp.build("in", "set", SMALL).skipped) == ["missing-file"]
    assert sources_of("set") == ["linked/a.jpg"]


def test_masks_stay_out_and_validation_is_taken():
    fill("in/images/train/a.jpg", "in/images/val/b.jpg", "in/masks/val/b.png")
    assert codes(cp.build("in", "val", SMALL).warnings) == ["masks-ignored", "split-chosen"]
    cp.build("in", "train", SMALL, split="train")
    assert sources_of("val") + sources_of("train") == ["images/val/b.jpg", "images/train/a.jpg"]


def test_balanced_over_class_folders():
    for seed, (name, count) in enumerate({"cat": 20, "dog": 4, "eel": 2}.items()):
        write_photos(f"in/{name}", count, first_seed=100 * seed)
    Path("in/eel/000.jpg").write_bytes(b"")
    for seed in range(4):
        result = cp.build("in", "set", SMALL, select="balanced", count=3, seed=seed, force=True)
        assert result.classes == {"cat": 1, "dog": 1, "eel": 1}
    cp.build("in", "more", SMALL, select="balanced", count=7, seed=3)
    assert Counter(name[:3] for name in sources_of("more")) == {"cat": 3, "dog": 3, "eel": 1}
    assert sources_of("more")[:3] == sources_of("set")


def test_balanced_needs_classes(photos):
    with pytest.raises(cp.CalibprepError, match="needs classes"):
        cp.build(photos, "set", SMALL, select="balanced")


def test_several_sources_keep_like_names_apart():
    fill("day/a.jpg", "night/a.jpg", "other/day/a.jpg")
    cp.build(["day", "night", "other/day"], "set", SMALL)
    assert sorted(sources_of("set")) == ["day/a.jpg", "day~3/a.jpg", "night/a.jpg"]


def test_a_pattern_takes_some_of_a_folder():
    fill("in/a.jpg", "in/a.png", "in/sub/b.jpg")
    cp.build("in/*.jpg", "set", SMALL)
    assert sources_of("set") == ["a.jpg"]


def test_a_missing_source_is_the_calls_fault_and_an_empty_one_the_datas(cli):
    assert "no such file" in cli("build in -o set --size 8", status=2).err
    Path("in").mkdir()
    assert "holds no images" in cli("build in -o set --size 8", status=1).err


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/a.jpg", "train_labels/a.png"),
        ("train/a.jpg", "trainannot/a.png"),
        ("train_images/a.jpg", "train_masks/a.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
    ],
)
def test_layouts_of_masks(image, mask):
    fill(f"in/{image}", f"in/{mask}")
    assert codes(cp.build("in", "set", SMALL).warnings) == ["masks-ignored"]
    assert sources_of("set") == [image]


def test_train_and_mask_can_be_classes():
    fill("in/val/bus/a.jpg", "in/val/train/a.jpg", "in/val/mask/a.jpg")
    assert cp.build("in", "set", SMALL, select="balanced").classes == {
        "bus": 1,
        "mask": 1,
        "train": 1,
    }


@pytest.mark.parametrize("pattern", ["*/*.jpg", "**/*.jpg", "00?.jpg"])
def test_a_pattern_that_is_not_supported_says_which_are(photos, pattern):
    with pytest.raises(cp.CalibprepError, match="files of one folder"):
        cp.build(photos / pattern, "set", SMALL)
