"""The user's own function in place of a recipe."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from drawing import (
    codes,
    contents,
    manifest_of,
    onnx_model,
    picture,
    save,
    sources_of,
    write_photos,
)
from PIL import Image

import calibprep as cp
from calibprep import feeders

SCRIPT = """
import numpy as np

def prepare(image):
    print("noise on stdout")
    return np.asarray(image.resize((12, 8)), np.float32).transpose(2, 0, 1) / 255

def broken(image):
    return image.no_such_method()
"""


def prepare(image):
    return np.asarray(image.resize((12, 8)), np.float32).transpose(2, 0, 1) / 255


def with_size(image):
    return {"images": prepare(image)[None], "size": np.array([image.size])}


def expected(folder, photos, function=prepare):
    return [function(Image.open(photos / name)) for name in sources_of(folder)]


@pytest.mark.parametrize("target", [None, "modelopt", "onnx2tf", "qnn", "onnx-test-data"])
def test_the_tensors_are_the_functions_own(photos, target):
    assert codes(cp.build(photos, "set", prepare, target=target).warnings) in ([], ["few-images"])
    wanted = np.array(expected("set", photos))
    assert np.array_equal(cp.BatchStream("set", 12)[0], wanted)
    assert np.array_equal(cp.BatchStream.from_images(photos, prepare, 12)[0], wanted)
    assert cp.validate("set").ok
    if target == "qnn":
        assert Path("set/000003.raw").read_bytes() == wanted[3].transpose(1, 2, 0).tobytes()


def test_it_gets_an_upright_rgb_image_on_the_callers_thread():
    exif, seen = Image.Exif(), []
    exif[0x0112] = 6
    for seed in range(12):
        save(picture(seed, 60, 40)[..., 0], f"in/{seed}.jpg", exif=exif)

    def note(image):
        seen.append((image.mode, image.size, threading.get_ident()))
        return prepare(image)

    cp.build("in", "set", note, workers=8)
    assert set(seen) == {("RGB", (40, 60), threading.get_ident())}


def test_a_buffer_that_is_used_again_does_no_harm(photos):
    buffer = np.empty((3, 8, 12), "f4")

    def into_buffer(image):
        buffer[...] = prepare(image)
        return buffer

    ours, plain = (cp.BatchStream.from_images(photos, f, 12) for f in (into_buffer, prepare))
    assert np.array_equal(ours[0], plain[0])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[:, :4], "gives 3x4x12 float32, but the first sample is 3x8x12 float32"),
        (lambda x: x.astype("f2"), "float16"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: {"other": x}, "other 3x8x12"),
        (lambda x: None, "gives NoneType"),
        (lambda x: [x, 3], "no array"),
        (lambda x: open("absent"), "raised FileNotFoundError"),  # noqa: SIM115
    ],
)
def test_a_later_result_that_differs_names_its_image(photos, spoil, words):
    def function(image):
        return spoil(prepare(image)) if image.size == (131, 57) else prepare(image)

    with pytest.raises(cp.CalibprepError, match=rf"003\.jpg: .*{words}"):
        cp.build(photos, "set", function, select="first")
    assert os.listdir() == []


def test_random_augmentations_are_noticed(photos):
    coin = random.Random(0)

    def flipping(image):
        return prepare(image)[..., :: coin.choice([1, -1])]

    assert codes(cp.build(photos, "set", flipping).warnings) == ["random-transform"]
    with pytest.warns(cp.CalibprepWarning, match="random augmentations"):
        cp.BatchStream.from_images(photos, flipping)


def test_pixels_go_to_a_tool_that_normalises_and_values_do_not(photos):
    cp.build(photos, "set", lambda image: image.resize((12, 8)), target="rknn", count=1)
    wanted = Image.open(photos / sources_of("set")[0]).resize((12, 8))
    assert Image.open("set/000000.png").tobytes() == wanted.tobytes()
    with pytest.raises(cp.CalibprepError, match="pixels cannot be recovered"):
        cp.build(photos, "values", prepare, target="hailo")


def test_the_command_line_runs_a_file_and_a_set_never_does(photos, cli):
    Path("mine.py").write_text(SCRIPT)
    assert cli("build", photos, "-o set --transform mine.py:prepare --json").json["count"] == 12
    assert manifest_of("set")["transform"] == "mine.py:prepare"
    cli("build", photos, "-o by-module --transform mine:prepare")
    assert np.array_equal(np.load("by-module/000000.npy"), [expected("set", photos)[0]])
    Path("mine.py").write_text("open('ran', 'w')")
    for command in ("validate set", "report set -o r.html", "convert set -o c --for modelopt"):
        cli(command)
    assert "--transform" in cli("build", photos, "-o again --like set", status=2).err
    assert not Path("ran").exists() and "mine.py:prepare" in Path("r.html").read_text("utf-8")


def test_a_file_that_the_transform_leaves_open_is_written_out(photos):
    Path("mine.py").write_text(SCRIPT + "\nlog = open('log.txt', 'w')\nlog.write('loaded')\n")
    command = ["build", photos, "-o", "set", "--transform=mine.py:prepare"]
    subprocess.run([sys.executable, "-m", "calibprep", *command], check=True, capture_output=True)
    assert Path("log.txt").read_text() == "loaded"


def test_the_users_own_traceback_is_shown(photos, cli):
    Path("mine.py").write_text(SCRIPT)
    printed = cli("build", photos, "-o set --transform mine.py:broken --select first", status=1).err
    assert "image.no_such_method()" in printed and "000.jpg: the transform raised" in printed
    assert "transform.py" not in printed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--transform mine.py", "FILE.py:FUNCTION"),
        ("--transform gone.py:prepare", "no such file"),
        ("--transform no_such_module:prepare", "cannot be imported"),
        ("--transform mine.py:prepar", "Did you mean 'prepare'"),
        ("--transform mine.py:prepare --preset yolox", "both a recipe and --transform"),
        ("--transform mine.py:prepare --format ppm", "8-bit pixels"),
        ("--transform mine.py:prepare --model m.onnx", "but a sample is 3x8x12 float32"),
    ],
)
def test_mistaken_calls(photos, cli, options, words):
    Path("mine.py").write_text(SCRIPT)
    onnx_model("m.onnx", {"x": [1, 3, 9, 9]})
    assert words in cli("build", photos, "-o set", options, status=2).err


def test_a_dict_gives_named_inputs_without_their_batch_axis(photos):
    cp.build(photos, "set", with_size, batch_size=4)
    sizes = [sample["size"][0].tolist() for sample in expected("set", photos, with_size)]
    for stream in (cp.BatchStream("set"), cp.BatchStream.from_images(photos, with_size, 4)):
        assert stream.shape == {"images": (4, 3, 8, 12), "size": (4, 2)}
        feeds = list(feeders.feed_dicts(stream))
        assert np.concatenate([feed["size"] for feed in feeds]).tolist() == sizes


def test_one_named_input_needs_no_name_in_a_feeder(photos):
    cp.build(photos, "set", lambda image: {"pixel_values": [prepare(image)]})
    stream = cp.BatchStream("set")
    assert stream[0].shape == (1, 3, 8, 12)
    assert list(feeders.onnxruntime_reader(stream).get_next()) == ["pixel_values"]


def test_the_bytes_and_the_fingerprint_follow_the_results_alone(photos):
    for workers in (1, 8):
        cp.build(photos, f"set{workers}", prepare, workers=workers, batch_size=3)
    assert contents("set1") == contents("set8")
    functions = prepare, lambda image: prepare(image), lambda image: prepare(image) * 2
    one, same, other = (cp.BatchStream.from_images(photos, f).fingerprint for f in functions)
    assert one == same != other
    assert json.loads(Path("set1/manifest.json").read_text())["format_version"] == 2


def test_a_transform_that_changes_folder_loses_no_photo_and_moves_no_set():
    write_photos("in", 24)
    Path("elsewhere").mkdir()
    elsewhere = Path("elsewhere").resolve()

    def wandering(image):
        os.chdir(elsewhere)
        time.sleep(0.005)  # while the workers read the next photos
        return prepare(image)

    result = cp.build("in", "set", wandering, workers=3)
    assert (result.count, result.skipped) == (24, [])
    assert cp.validate("set").ok and not any(elsewhere.iterdir())


@pytest.mark.posix
def test_a_transform_may_work_in_a_folder_that_it_removes(photos):
    here = Path.cwd()

    def tidy(image):
        Path("scratch").mkdir()
        os.chdir("scratch")
        (here / "scratch").rmdir()
        return prepare(image)

    assert cp.build(photos, "set", tidy, count=3).count == 3
    assert Path.cwd() == here
