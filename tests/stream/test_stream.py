import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from drawing import picture, ppm_bytes, save, sources_of, write_photos

import calibprep as cp
from calibprep.decoding.picture import Picture
from calibprep.stream import samples
from calibprep.targets.table import TARGETS

RECIPE = cp.Recipe(
    width=40, height=24, channels="bgr", fill=(9, 8, 7), scale=1 / 255, mean=(0.1, 0.2, 0.3)
)


def batches(stream):
    return np.array(list(stream))


@pytest.mark.parametrize(
    "fields", [{}, {"layout": "nhwc", "dtype": "float16"}, {"channels": "gray", "mean": 0}]
)
@pytest.mark.parametrize("format", ["ppm", "npy", "png", "raw"])
def test_sets_and_from_images_give_equal_batches(photos, format, fields):
    recipe = replace(RECIPE, **fields)
    cp.build(photos, "set", recipe, format=format, batch_size=3)
    expected = np.array([recipe.apply(photos / name) for name in sources_of("set")])
    for size in (1, 3, 4, 12):
        for stream in (
            cp.BatchStream("set", size),
            cp.BatchStream.from_images(photos, recipe, size),
        ):
            assert batches(stream).dtype == stream.dtype == expected.dtype
            assert np.array_equal(batches(stream), expected.reshape(len(stream), *stream.shape))
    assert cp.BatchStream("set").batch_size == 3


@pytest.mark.parametrize("target", TARGETS)
def test_a_stream_opens_every_targets_set(photos, target):
    recipe = replace(RECIPE, width=300, height=300)
    cp.build(photos, "set", recipe, target=target, count=4)
    shutil.move("set", "moved")
    expected = batches(cp.BatchStream.from_images(photos, recipe, 2, count=4))
    assert np.array_equal(batches(cp.BatchStream("moved", 2)), expected)


def test_batches_are_new_whole_and_in_bounds(photos):
    cp.build(photos, "set", RECIPE)
    with pytest.warns(cp.CalibprepWarning, match="2 images of 12 dropped"):
        stream = cp.BatchStream("set", 5)
    assert len(stream) == 2 and np.array_equal(stream[-1], stream[1])
    stream[0][:] = 99
    assert stream[0].max() < 1 and stream[0].flags.c_contiguous and stream[0].flags.owndata
    for index in (2, -3):
        with pytest.raises(IndexError):
            stream[index]
    for size, words in ((13, "too few for a batch of 13"), (0, "1 or more")):
        with pytest.raises(cp.CalibprepError, match=words):
            cp.BatchStream("set", size)


def test_pixels_stay_pixels_until_a_recipe_gives_values(photos):
    cp.build(photos, "set", cp.Recipe(width=8, height=8))
    pixels = cp.BatchStream("set")[0]
    assert pixels.dtype == np.uint8
    halved = cp.Recipe(width=8, height=8, scale=0.5)
    assert np.array_equal(cp.BatchStream("set", recipe=halved)[0], pixels / 2)
    with pytest.warns(cp.CalibprepWarning, match="fill 0, but the given recipe has 114"):
        cp.BatchStream("set", recipe=replace(halved, fill=114))
    with pytest.raises(cp.CalibprepError, match="size 8x8, but the given recipe has 9x8"):
        cp.BatchStream("set", recipe=replace(halved, width=9))


def test_values_are_not_applied_twice_or_swapped(photos):
    cp.build(photos, "set", RECIPE, format="npy")
    assert np.array_equal(cp.BatchStream("set", recipe=RECIPE)[0], np.load("set/000000.npy"))
    with pytest.raises(cp.CalibprepError, match="was built with values"):
        cp.BatchStream("set", recipe=replace(RECIPE, scale=1))


@pytest.mark.parametrize("format", ["ppm", "npy", "raw"])
def test_every_file_is_checked_on_opening_and_on_reading(photos, format):
    cp.build(photos, "set", RECIPE, format=format)
    stream, path = cp.BatchStream("set", 4), Path(f"set/000011.{format}")
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole + b"\0", whole + whole, None):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        with pytest.raises(cp.CalibprepError, match="000011"):
            cp.BatchStream("set")
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-1]):
        path.write_bytes(damaged)
        assert stream[1].shape == stream.shape
        with pytest.raises(cp.CalibprepError, match="000011"):
            stream[2]


def test_a_foreign_folder_follows_its_list():
    images = {name: picture(seed, 6, 4) for seed, name in enumerate(["2", "10", "x"])}
    for name, pixels in images.items():
        Path(f"{name}.ppm").write_bytes(ppm_bytes(pixels))
    recipe = cp.Recipe(width=6, height=4, layout="nhwc", scale=2)
    assert np.array_equal(cp.BatchStream(".", 3, recipe)[0], np.array(list(images.values())) * 2.0)
    Path("list.txt").write_bytes(b"\xef\xbb\xbfx\r\n2.ppm\r\nx\r\n")
    with pytest.warns(cp.CalibprepWarning) as caught:
        stream = cp.BatchStream(".", 2, recipe)
    assert np.array_equal(batches(stream) / 2, [[images["x"], images["2"]]]) and len(caught) == 2
    Path("x.ppm").write_bytes(ppm_bytes(picture(0, 7, 4)))
    with pytest.raises(cp.CalibprepError, match=r"x\.ppm.*7x4, expected 6x4"):
        cp.BatchStream(".", recipe=recipe)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_foreign_array_is_served_as_it_is(order):
    array = np.random.default_rng(0).random((6, 3, 4, 5), "f4")
    np.save("a.npy", np.asarray(array, order=order))
    with pytest.warns(cp.CalibprepWarning) if order == "F" else np.errstate():
        assert np.array_equal(np.concatenate(batches(cp.BatchStream("a.npy", 2))), array)


@pytest.mark.parametrize("workers", [1, 4])
def test_from_images_tells_of_skips_and_notices_changes(workers):
    write_photos("in", 5)
    Path("in/000.jpg").write_bytes(b"")
    with pytest.warns(cp.CalibprepWarning, match=r"skipped 1 file.*000\.jpg"):
        stream = cp.BatchStream.from_images("in", RECIPE, 2, select="first", workers=workers)
    assert len(stream) == 2 and stream.skipped[0].file == "000.jpg" and os.listdir() == ["in"]
    shutil.copy("in/001.jpg", "in/004.jpg")
    served = iter(stream)
    assert next(served).shape == stream.shape
    with pytest.raises(cp.CalibprepError, match=r"004\.jpg: has changed"):
        next(served)


FORKING = """
import multiprocessing, pickle, sys, numpy as np, calibprep as cp
stream = cp.BatchStream.from_images(sys.argv[1], cp.Recipe(width=8, height=8), workers=256)
expected = list(stream)
def read(_):
    return all(np.array_equal(stream[n % 13], expected[n % 13]) for n in range(100))
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all(pool.map_async(read, range(4)).get(timeout=120))
assert np.array_equal(list(pickle.loads(pickle.dumps(stream))), expected)
"""


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.posix
def test_a_stream_works_in_other_processes(kind):
    save(picture(99, 400, 300), write_photos("in", 12) / "large.png")
    subprocess.run(
        [sys.executable, "-c", FORKING, shutil.make_archive("a", kind, "in")], check=True
    )


def test_foreign_values_that_are_plainly_wrong_are_not_served():
    recipe = cp.Recipe(width=96, height=64, scale=1 / 255, layout="nhwc")
    (picture(0) / 255).tofile("float64.raw")
    np.save("nan.npy", np.full((64, 96, 3), np.nan, "f4"))
    for path, given in (("float64.raw", recipe), ("nan.npy", None)):
        with pytest.raises(cp.CalibprepError, match="has values from"):
            cp.BatchStream(path, recipe=given)


@pytest.mark.parametrize("budget", [1 << 30, 5000], ids=["in memory", "in a temporary file"])
def test_from_images_decodes_each_image_once(monkeypatch, budget):
    write_photos("in", 8)
    expected = [[RECIPE.apply(f"in/00{n}.jpg")] for n in range(8)]
    decoded, pixels = [], Picture.pixels
    monkeypatch.setattr(Picture, "pixels", lambda *args: decoded.append(1) or pixels(*args))
    monkeypatch.setattr(samples, "MEMORY_BUDGET", budget)
    stream = cp.BatchStream.from_images("in", RECIPE, select="first")
    assert np.array_equal(batches(stream), expected) and np.array_equal(stream[5], expected[5])
    assert len(decoded) == 8


def test_streams_survive_a_change_of_folder_and_pickling(monkeypatch):
    write_photos("in", 4)
    cp.build("in", "set", RECIPE)
    paths = (path for path in sorted(Path("in").iterdir()))
    streams = [
        cp.BatchStream("set"),
        *(cp.BatchStream.from_images(s, RECIPE) for s in ("in", paths)),
    ]
    before = list(map(batches, streams))
    monkeypatch.chdir("in")
    for stream, expected in zip(streams, before, strict=True):
        assert np.array_equal(batches(stream), expected)
        assert np.array_equal(batches(pickle.loads(pickle.dumps(stream))), expected)


def test_another_source_range_is_an_error_and_lost_depth_a_warning(cli):
    save(picture(0)[..., 0].astype(np.uint16) * 16, "in/deep.png")
    recipe = cp.Recipe(width=8, height=8, scale=1, source_range=(0, 4095))
    assert [problem.code for problem in cp.build("in", "set", recipe).warnings] == ["eight-bits"]
    assert cp.build("in", "pixels", replace(recipe, scale=None, dtype=None)).warnings == []
    assert (
        "source_range 0,4095, expected 0,1023"
        in cli("validate set --source-range 0,1023", status=1).out
    )
    cli("validate set --preset letterbox")
    with pytest.raises(cp.CalibprepError, match="source_range 0,4095"):
        cp.BatchStream("set", recipe=replace(recipe, source_range=(0, 1023)))
