"""--exclude, --shares and --like."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from drawing import (
    ROOT,
    codes,
    contents,
    manifest_of,
    onnx_model,
    picture,
    save,
    sources_of,
    write_photos,
)

import calibprep as cp

SMALL = cp.Recipe(width=8, height=8)


@pytest.fixture
def cameras():
    return [
        write_photos(name, n, 100 * at) for at, (name, n) in enumerate({"a": 6, "b": 40}.items())
    ]


def by_source(folder):
    return Counter(name[0] for name in sources_of(folder))


def test_a_second_build_that_excludes_the_first_is_held_out(photos, cli):
    cp.build(photos, "first", SMALL, count=5)
    for path in photos.iterdir():
        Path("renamed").mkdir(exist_ok=True)
        shutil.copy(path, f"renamed/x{path.name}")
    outcome = cli("build renamed -o held --size 8 --exclude first")
    names = sources_of("first") + [name[1:] for name in sources_of("held")]
    assert sorted(names) == sorted(path.name for path in photos.iterdir()) and outcome.err == ""
    assert manifest_of("held")["format_version"] == 1


def test_patterns(photos):
    cp.build(photos, "set", SMALL, exclude=["00*.jpg", "011.jpg"])
    assert sources_of("set") == ["010.jpg"]


def test_shares_hold_and_the_summary_gives_them(cameras, cli):
    Path("a/000.jpg").write_bytes(b"")
    printed = cli("build a b -o set --size 8 --shares 50,50 --count 10").out
    assert by_source("set") == {"a": 5, "b": 5} and "5 from a, 5 from b" in printed
    cli("report set -o r.html")
    assert "Sources" in Path("r.html").read_text("utf-8")


def test_a_dropped_remainder_does_not_bend_the_shares(cameras):
    cp.build(cameras, "first", SMALL, shares=[1, 100], count=4)
    options = {"shares": [1, 1], "count": 11, "batch_size": 6, "exclude": "first"}
    result = cp.build(cameras, "held", SMALL, **options)
    assert by_source("held") == {"a": 3, "b": 3} and codes(result.warnings) == ["remainder"]
    cp.build(cameras, "again", like="held")
    assert sources_of("again") == sources_of("held")


def test_a_smaller_set_with_shares_is_a_prefix(cameras):
    for count in (5, 20):
        cp.build(cameras, f"set{count}", SMALL, shares=[1, 4], count=count)
    assert by_source("set20") == {"a": 4, "b": 16} and sources_of("set5") == sources_of("set20")[:5]


def test_a_source_that_cannot_give_its_share_is_named(cameras):
    with pytest.raises(cp.CalibprepError, match="a cannot give its share"):
        cp.build(cameras, "set", SMALL, shares=[50, 50], count=20)
    result = cp.build(cameras, "set", SMALL, shares=[50, 50])
    assert by_source("set") == {"a": 6, "b": 6} and codes(result.warnings) == ["short-share"]
    with pytest.raises(cp.CalibprepError, match="3 shares for 2 sources"):
        cp.build(cameras, "other", SMALL, shares=[1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [
        "--preset yolox --size 16 --for modelopt --batch-size 2 --seed 7 --count 6 --extra s=1,2",
        "--size 16 --boxes tight --box-margin 1.2 --category car --select balanced --count 5",
        "--size 16 --tiles 200x100 --exclude *1.jpg --exclude first --count 9 --format png",
    ],
)
def test_like_gives_the_same_set_from_another_place(cli, options):
    cli("build", ROOT / "sample_data/coco", "-o first --size 8 --count 4")
    cli("build", ROOT / "sample_data/coco", "-o theirs", options)
    shutil.rmtree("first")
    cli("build", shutil.copytree(ROOT / "sample_data/coco", Path("copy")), "-o ours --like theirs")
    assert contents("ours") == contents("theirs")


@pytest.mark.parametrize(("fault", "words"), [("changed", "has changed"), ("gone", "its bytes")])
def test_like_fails_unless_the_same_images_come_out(fault, words):
    cp.build(write_photos("in", 9), "theirs", SMALL, count=4)
    path = Path("in", sources_of("theirs")[2])
    path.unlink() if fault == "gone" else save(picture(99), path)
    with pytest.raises(cp.CalibprepError, match=f"{path.name}.*{words}"):
        cp.build("in", "ours", like="theirs")
    assert not Path("ours").exists()


@pytest.mark.parametrize("option", ["--batch-size 1", "--model m.onnx"])
def test_like_gives_way_to_a_batch_size_of_one(photos, cli, option):
    onnx_model("m.onnx", {"x": [1, 3, 8, 8]})
    cli("build", photos, "-o theirs --size 8 --scale 1 --format npy --batch-size 4")
    cli("build", photos, "-o ours --like theirs", option)
    assert np.load("ours/000000.npy").shape == (1, 3, 8, 8)


def test_like_keeps_the_order_and_form_that_a_model_gave_the_inputs(photos, cli):
    onnx_model("m.onnx", {"scale": [1, 1, 2], "x": [1, 3, 8, 8], "step": ("int32", [1])})
    extra = "--extra scale=1,2 --extra step=3"
    cli("build", photos, "-o theirs --model m.onnx --input x --scale 1", extra)
    cli("build", photos, "-o ours --like theirs")
    assert contents("ours") == contents("theirs")
    cli("build", photos, "-o changed --like theirs --extra scale=4,5")
    scale, step = np.load("changed/000000_0.npy"), np.load("changed/000000_2.npy")
    assert (scale.tolist(), scale.dtype) == ([[[4, 5]]], "float32")
    assert (step.tolist(), step.dtype) == ([3], "int32")


@pytest.mark.parametrize(("image", "other", "size"), [(4, 4, 1), ("n", 1, 4)])
def test_the_batch_size_must_suit_every_input(photos, image, other, size):
    model = onnx_model("m.onnx", {"x": [image, 3, 8, 8], "scale": [other, 2]})
    recipe = cp.Recipe(width=8, height=8, scale=1)
    with pytest.raises(cp.CalibprepError, match=f"batch.size is {size}, but"):
        cp.build(photos, "set", recipe, model=model, extra={"scale": 1}, batch_size=size)


def kinds_of(folder):
    return Counter(name.partition("/")[0] for name in sources_of(folder))


@pytest.mark.parametrize(
    ("source", "favouring"), [(["d/a", "d/b"], {"shares": [9, 1]}), ("d", {"categories": "a"})]
)
def test_what_an_excluded_set_favoured_still_gets_its_part(source, favouring):
    for at, name in enumerate("ab"):
        for n in range(100):
            save(np.array([[[n, at, 9], [99, 0, 0]]], np.uint8), f"d/{name}/{n}.ppm")
    cp.build(source, "first", SMALL, count=50, **favouring)
    cp.build(source, "held", SMALL, count=30, exclude="first")
    # A third of what is left is of a, so 10 are expected.
    assert 4 <= kinds_of("held")["a"] <= 17
    assert not {*sources_of("held")} & {*sources_of("first")}
    cp.build(source, "longer", like="held", count=40)
    assert sources_of("longer")[:30] == sources_of("held")


def test_a_source_that_an_excluded_set_used_up_is_named(cameras):
    cp.build(cameras, "first", SMALL, shares=[3, 1], count=8)
    result = cp.build(cameras, "held", SMALL, exclude="first", count=10)
    assert [(p.code, p.file) for p in result.warnings] == [("unused-source", "a")]


def data_of(folder):
    return {name: data for name, data in contents(folder).items() if name != "manifest.json"}


def test_like_on_shares_that_skipped_files():
    sources = [write_photos("a", 4), write_photos("b", 4, 10)]
    for bad in ("a/002.jpg", "b/000.jpg"):
        Path(bad).write_text("x")
    cp.build(sources, "theirs", SMALL, shares=[70, 30], select="first")
    result = cp.build(sources, "ours", like="theirs")
    assert data_of("ours") == data_of("theirs")
    assert {problem.file for problem in result.skipped} == {"a/002.jpg", "b/000.jpg"}


@pytest.mark.parametrize("options", [{"shares": [1, 2]}, {"tiles": (40, 40)}])
@pytest.mark.parametrize("change", ["folder", "names", "grown", "packed"])
def test_like_finds_the_recorded_photos(cameras, change, options):
    cp.build(cameras, "theirs", SMALL, count=9, **options)
    if change == "folder":
        cameras = [cameras[1], cameras[0].rename("moved")]
    elif change == "names":
        for number, path in enumerate(sorted(Path("b").iterdir())):
            path.rename(f"b/{39 - number}.jpeg")
    elif change == "grown":
        write_photos("a/new", 30, 500)
    else:
        Path("all").mkdir()
        for folder in cameras:
            folder.rename(Path("all", folder))
        cameras = shutil.make_archive("all", "gztar", "all")
    cp.build(cameras, "ours", like="theirs")
    assert data_of("ours") == data_of("theirs")


def test_like_keeps_both_of_two_equal_photos():
    shutil.copy(write_photos("in", 3) / "000.jpg", "in/copy.jpg")
    cp.build("in", "theirs", SMALL, keep_duplicates=True)
    cp.build("in", "ours", like="theirs")
    assert contents("ours") == contents("theirs")


def test_like_takes_the_first_samples_for_a_lower_count(photos):
    cp.build(photos, "theirs", SMALL, count=6)
    cp.build(photos, "ours", like="theirs", count=4)
    assert sources_of("ours") == sources_of("theirs")[:4]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"seed": 7}, {"seed": 0}),
        ({"select": "first"}, {"select": "random"}),
        ({"min_side": 60}, {"min_side": 1}),
        ({"tiles": (30, 30), "tile_overlap": 0.5}, {"tile_overlap": 0.2}),
    ],
)
def test_like_heeds_an_option_that_has_the_default_value(photos, cli, theirs, ours):
    cp.build(photos, "theirs", SMALL, count=6, **theirs)
    ((name, value),) = ours.items()
    with pytest.raises(cp.CalibprepError, match=f"with this {name}"):
        cp.build(photos, "ours", like="theirs", **ours)
    flag = f"--{name.replace('_', '-')} {value}"
    assert name in cli("build", photos, "-o ours --like theirs", flag, status=1).err


def test_like_keeps_a_switch_that_is_not_given(cli):
    save(np.zeros((8, 8, 3), np.uint8), write_photos("in", 2) / "black.png")
    cp.build("in", "theirs", SMALL, keep_blank=True)
    cli("build in -o ours --like theirs")
    assert contents("ours") == contents("theirs")
    other = cp.build("in", "other", like="theirs", keep_blank=False)
    assert (other.count, [problem.code for problem in other.skipped]) == (2, ["blank"])


def test_like_refuses_regions_that_the_options_no_longer_give(cli):
    source = ROOT / "sample_data/coco"
    cli("build", source, "-o theirs --size 16 --boxes aspect --count 4")
    printed = cli("build", source, "-o ours --like theirs --size 16x32 --json", status=1).json
    assert printed["problems"][0]["code"] == "not-alike"


def test_like_finds_the_frames_of_a_renamed_video():
    import av

    with av.open("clip.mp4", "w") as file:
        track = file.add_stream("mpeg4", 25)
        track.codec_context.width, track.codec_context.height = 96, 64
        for seed in range(8):
            file.mux(track.encode(av.VideoFrame.from_ndarray(picture(seed), "rgb24")))
        file.mux(track.encode())
    cp.build("clip.mp4", "theirs", SMALL, count=3)
    cp.build(Path("clip.mp4").rename("other.mp4"), "ours", like="theirs")
    assert data_of("ours") == data_of("theirs")


@pytest.mark.parametrize("theirs", [{"select": "first"}, {"seed": 5, "exclude": "000.jpg"}])
def test_excluding_a_set_of_another_order_keeps_ours(photos, theirs):
    cp.build(photos, "first", SMALL, count=3, **theirs)
    cp.build(photos, "all", SMALL)
    cp.build(photos, "held", SMALL, exclude="first")
    assert sources_of("held") == [n for n in sources_of("all") if n not in sources_of("first")]
