import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, contents, manifest_of, picture, save, sources_of, write_photos
from PIL import Image
from xxhash import xxh3_128_hexdigest

import calibprep as cp
from calibprep.sampling.loading import Loader
from calibprep.system.workers import usable_cores

SMALL = cp.Recipe(width=32, height=24)
VALUES = cp.Recipe(width=32, height=24, scale=1 / 255)


def test_a_ppm_set_is_as_documented(photos):
    result = cp.build(photos, "set", SMALL, count=3, select="first")
    files = contents("set")
    assert sorted(files) == ["000000.ppm", "000001.ppm", "000002.ppm", "list.txt", "manifest.json"]
    assert files["list.txt"] == b"000000\n000001\n000002\n"
    assert files["000001.ppm"][:13] == b"P6\n32 24\n255\n" and len(files["000001.ppm"]) == 2317
    content = manifest_of("set")
    image = content["images"][1]
    assert (content["format_version"], content["format"], content["seed"]) == (1, "ppm", 0)
    assert [image[key] for key in ("source", "width", "height", "file")] == [
        "001.jpg",
        64,
        96,
        "000001.ppm",
    ]
    assert image["placement"] == {"x": 8, "y": 0, "width": 16, "height": 24}
    assert image["source_hash"] == xxh3_128_hexdigest((photos / "001.jpg").read_bytes())
    assert content["files"][1]["checksum"] == xxh3_128_hexdigest(files["000001.ppm"])
    assert str(photos.parent).encode() not in files["manifest.json"]
    assert (result.count, result.shape, result.dtype) == (3, (24, 32, 3), "uint8")


def test_an_npy_set_drops_the_remainder_and_says_so(photos):
    result = cp.build(photos, "set", VALUES, format="npy", batch_size=5)
    arrays = [np.load(f"set/{name}") for name in Path("set/list.txt").read_text().split()]
    assert [(a.shape, a.dtype, a.flags.c_contiguous) for a in arrays] == [
        ((5, 3, 24, 32), "f4", True)
    ] * 2
    assert len(os.listdir("set")) == 4 and len(sources_of("set")) == 10
    assert "2 images of 12 dropped" in result.warnings[0].message
    assert result.value_range == pytest.approx((np.min(arrays), np.max(arrays)))


def test_the_value_range_is_the_measured_one():
    save(picture(0).clip(30, 200), "in/a.png")
    recipe = cp.Recipe(width=96, height=64, scale=0.5)
    assert cp.build("in", "set", recipe, format="npy").value_range == (15, 100)


@pytest.mark.parametrize(
    "options", [{}, {"format": "npy", "batch_size": 11}, {"target": "modelopt"}]
)
def test_the_bytes_do_not_depend_on_the_workers(options):
    write_photos("in", 40)
    Path("in/005.jpg").write_bytes(b"\xff\xd8 broken")
    shutil.copy("in/007.jpg", "in/copy.jpg")
    for workers in (1, 2, 16):
        cp.build("in", f"set{workers}", VALUES, workers=workers, count=33, **options)
    assert contents("set1") == contents("set2") == contents("set16")
    assert cp.validate("set16").ok


def test_a_bad_file_is_skipped_and_the_next_takes_its_place():
    write_photos("in", 5)
    Path("in/001.jpg").write_bytes(b"")
    result = cp.build("in", "set", SMALL, count=3, select="first")
    assert sources_of("set") == ["000.jpg", "002.jpg", "003.jpg"]
    assert [(p.file, p.code) for p in result.skipped] == [("001.jpg", "not-an-image")]
    assert manifest_of("set")["skipped"][0]["source"] == "001.jpg"
    with pytest.raises(cp.CalibprepError, match=r"001\.jpg: is empty"):
        cp.build("in", "strict", SMALL, strict=True)
    with pytest.raises(cp.CalibprepError, match="4 usable images, too few for a count of 5"):
        cp.build("in", "few", SMALL, count=5)
    assert sorted(os.listdir()) == ["in", "set"]


def test_less_than_a_batch_is_an_error(photos):
    with pytest.raises(cp.CalibprepError, match="12 images, too few for a batch of 16"):
        cp.build(photos, "set", SMALL, batch_size=16)


def test_without_a_count_512_are_taken():
    for n in range(520):
        save(np.array([[[n % 256, n // 256, 9], [99, 0, 0]]], np.uint8), f"in/{n}.ppm")
    assert cp.build("in", "some", cp.Recipe(width=2, height=1)).count == 512
    assert cp.build("in", "all", cp.Recipe(width=2, height=1), count="all").count == 520


def test_duplicates_and_blanks_go_but_dark_photos_stay():
    save(picture(0), "in/a.png")
    save(picture(0), "in/b.png")
    save(picture(1) // 64, "in/black.png")
    save(np.full((30, 50, 3), (9, 200, 40), np.uint8), "in/flat.jpg")
    save(picture(2) // 12, "in/night.png")
    result = cp.build("in", "set", SMALL, select="first")
    assert sources_of("set") == ["a.png", "night.png"]
    assert [problem.code for problem in result.skipped] == ["duplicate", "blank", "blank"]
    kept = cp.build("in", "kept", SMALL, keep_blank=True, keep_duplicates=True)
    assert kept.count == 5
    assert (
        codes(kept.warnings)
        == codes(cp.validate("kept").problems)
        == ["black-frame", "duplicate", "flat-frame"]
    )


def test_size_limits(photos):
    result = cp.build(photos, "set", SMALL, max_pixels=7000, min_side=31)
    assert (result.count, codes(result.skipped)) == (8, ["oversized", "too-small"])


def test_a_smaller_set_is_a_prefix_wherever_the_source_lies(photos):
    Path("moved").mkdir()
    for path in sorted(photos.iterdir(), reverse=True):
        shutil.copy(path, "moved")
    cp.build(photos, "large", SMALL, count=10)
    cp.build("moved", "small", SMALL, count=4)
    cp.build(photos, "other", SMALL, count=10, seed=1)
    assert sources_of("small") == sources_of("large")[:4]
    assert sources_of("other") != sources_of("large") != sorted(sources_of("large"))


def test_only_what_is_needed_is_decoded(photos, monkeypatch):
    loaded, load = [], Loader.load
    monkeypatch.setattr(Loader, "load", lambda self, name: loaded.append(name) or load(self, name))
    cp.build(photos, "set", SMALL, count=3, workers=8)
    assert sorted(loaded) == sorted(sources_of("set"))


def test_values_are_never_guessed(photos, cli):
    assert "never guessed" in cli("build", photos, "-o set --size 8 --format npy", status=2).err
    cli("build", photos, "-o set --size 8 --format npy --dtype uint8")
    assert np.load("set/000000.npy").dtype == np.uint8


def test_force_replaces_only_what_we_wrote(photos):
    cp.build(photos, "set", SMALL)
    with pytest.raises(cp.CalibprepError, match="--force"):
        cp.build(photos, "set", SMALL)
    cp.build(photos, "set", SMALL, count=2, force=True)
    assert len(os.listdir("set")) == 4
    Path("set/notes.txt").write_text("mine")
    write_photos("theirs", 1)
    before = contents(".")
    for source, output in ((photos, "set"), (photos, "theirs"), ("set", "set"), (photos, ".")):
        with pytest.raises(cp.CalibprepError):
            cp.build(source, output, SMALL, force=True)
    assert contents(".") == before


@pytest.mark.posix
def test_an_empty_folder_or_a_link_to_a_set_is_a_fine_output(photos):
    Path("set").mkdir()
    cp.build(photos, "set", SMALL)
    Path("link").symlink_to("set")
    cp.build(photos, "link", SMALL, count=1, force=True)
    assert Path("link").is_symlink() and len(sources_of("set")) == 1


def test_the_library_reports_progress_and_prints_nothing(photos, capfd):
    calls = []
    cp.build(photos, "set", SMALL, count=3, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 3), (2, 3), (3, 3)]
    assert capfd.readouterr() == ("", "")


def test_a_misspelt_option_is_named(photos):
    with pytest.raises(cp.CalibprepError, match="Did you mean 'categories'"):
        cp.build(photos, "set", SMALL, category="dog")


def test_the_summary_says_what_was_written_skipped_and_comes_next(cli):
    write_photos("in", 3)
    Path("in/bad.jpg").write_text("<html>")
    outcome = cli("build in -o set --preset uff-ssd --format npy")
    for words in ("1x3x300x300 float32, values -1 to 1", "1 file (not-an-image)", "Next:"):
        assert words in outcome.out
    assert "bad.jpg: starts with '<html>'" in outcome.err
    assert cli("build in -o quiet --size 8 --quiet").out == ""
    assert cli("build in -o json --size 8 --json").json["skipped"][0]["file"] == "bad.jpg"


@pytest.mark.posix
def test_a_bar_shows_on_a_terminal_only(photos):
    import pty

    command = [
        sys.executable,
        "-m",
        "calibprep",
        "build",
        photos,
        "-o",
        "set",
        "--size=8",
        "--force",
    ]
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=terminal, check=True)
    subprocess.run(command, stderr=terminal, check=True)
    assert b"0/12" in os.read(screen, 65536)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_a_containers_quota_limits_the_workers():
    Path("cpu.max").write_text("50000 100000\n")
    assert usable_cores(Path()) == 1


def read_as_the_ssd_sample_does(folder, batch, batch_size=10):
    """A stand-in with its logic: a 7-byte seek, four header tokens and a fixed buffer."""
    with open(folder / "list.txt", "rb") as listing:
        listing.seek(batch * batch_size * 7)
        names = [listing.readline()[:-1].decode() for _ in range(batch_size)]
    for name in names:
        data = (folder / f"{name}.ppm").read_bytes()
        _, width, height, maxval = data.split(maxsplit=4)[:4]
        start = data.index(maxval, data.index(height, 3 + len(width))) + len(maxval) + 1
        buffer = np.zeros(300 * 300 * 3, np.uint8)
        length = int(width) * int(height) * 3
        buffer[:length] = np.frombuffer(data, np.uint8, length, start)
        yield buffer.reshape(300, 300, 3)


@pytest.mark.parametrize(("decoding", "allowed"), [("", 8), ("--no-draft", 0)])
def test_the_ssd_sample_reads_every_batch_rightly(data, cli, decoding, allowed):
    assert cli("build", data / "coco", "-o set --for tensorrt-ppm --count 100", decoding).err == ""
    read = [
        image for batch in range(10) for image in read_as_the_ssd_sample_does(Path("set"), batch)
    ]
    assert len(set(sources_of("set"))) == 100
    for pixels, source in zip(read, sources_of("set"), strict=True):
        photo = Image.open(data / "coco/images" / source).convert("RGB")
        size = [round(side * (300 / max(photo.size))) for side in photo.size]
        expected = Image.new("RGB", (300, 300))
        expected.paste(photo.resize(size, Image.BILINEAR), [(300 - side) // 2 for side in size])
        assert np.abs(pixels - np.asarray(expected, float)).mean() <= allowed


@pytest.mark.parametrize("name", ["force", "strict", "keep_blank", "keep_duplicates"])
def test_a_switch_takes_no_text(photos, name):
    with pytest.raises(cp.CalibprepError, match=f"{name} is 'no', expected True or False"):
        cp.build(photos, "set", SMALL, **{name: "no"})


def test_a_class_folder_that_is_excluded_is_not_called_absent(cli):
    for seed, name in enumerate(("cat", "dog", "fox")):
        write_photos(f"in/{name}", 2, 10 * seed)
    assert "absent" not in cli("build in -o set --size 8 --exclude dog").out


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("skips", [False, True])
def test_the_checksums_of_files_hold_although_samples_moved(batch_size, skips):
    write_photos("in", 33 if skips else 32)
    if skips:
        Path("in/018.jpg").write_bytes(b"")
    options = {"format": "npy", "batch_size": batch_size, "select": "first", "workers": 2}
    cp.build("in", "set", VALUES, count=32, **options)
    for file in manifest_of("set")["files"]:
        assert file["checksum"] == xxh3_128_hexdigest(Path("set", file["name"]).read_bytes())


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("channels", ["rgb", "bgr", "gray"])
def test_the_value_range_in_each_channel_order(layout, channels):
    save((picture(0) * [0.9, 0.5, 0.2]).astype(np.uint8), "in/a.png")
    mean = 0.5 if channels == "gray" else (0.1, 0.5, 0.9)
    form = {"layout": layout, "channels": channels, "scale": 1 / 255, "mean": mean}
    result = cp.build("in", "set", cp.Recipe(width=96, height=64, **form), format="npy")
    tensor = np.load("set/000000.npy")
    assert result.value_range == pytest.approx((tensor.min(), tensor.max()), abs=1e-6)
