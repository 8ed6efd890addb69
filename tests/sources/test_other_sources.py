import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, contents, picture, save, sources_of, write_photos
from saving import every_saved_form

import calibprep as cp
from calibprep.problems import UsageError
from calibprep.sources import Narrowing, open_sources

SMALL = cp.Recipe(width=8, height=8)
YAML = """# café
path: ../datasets/gone
train: ../train/images
val: valid\\images
names: [no, on, 010]
download: touch downloaded
"""


@every_saved_form
def test_yolo_however_saved(saved):
    write_photos("d/train/images", 2)
    write_photos("d/valid/images", 3, first_seed=10)
    Path("d/valid/labels").mkdir()
    Path("d/valid/labels/001.txt").write_bytes(saved("0 .5 .5 .1 .1\n2 .5 .5 .1 .1\n"))
    Path("d/data.yaml").write_bytes(saved(YAML))
    assert cp.build("d", "val", SMALL).classes == {"010": 1, "no": 1, "on": 0}
    assert cp.build("d/data.yaml", "train", SMALL, split="train").count == 2
    cp.build("d", "no", SMALL, categories="no")
    assert sources_of("no") == ["001.jpg"]
    assert not list(Path().rglob("downloaded"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('val: "data\\new\\train"', "backslash"),
        ("val:\n\t- a", "Indent with spaces"),
        ("val: gone\ndownload: http://host.invalid/a.zip", "Nothing is downloaded"),
        ("names: [a]", "names no split"),
        ("val: " + "[" * 5000, "32 levels"),
        ("#" * 2_000_000, "1 MiB"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_yaml_names_the_cause(text, words):
    Path("data.yaml").write_text(text)
    with pytest.raises(cp.CalibprepError, match=words):
        cp.build("data.yaml", "set", SMALL)


@every_saved_form
def test_a_list_however_saved(saved):
    for seed, name in enumerate(["a 1.jpg", "café.jpg", "c.jpg", "d.jpg", "e.jpg", "unlisted.jpg"]):
        save(picture(seed), f"d/img/{name}")
    lines = [
        "./img/a 1.jpg",
        "img\\café.jpg",
        "img/c.jpg 7",
        '"D:\\x\\img\\d.jpg"',
        "img/e",
        "gone.jpg",
        "img/c.jpg",
    ]
    Path("d/list.txt").write_bytes(saved("\n".join(lines) + "\n"))
    result = cp.build("d/list.txt", "set", SMALL)
    assert sorted(sources_of("set")) == [f"img/{n}.jpg" for n in ("a 1", "c", "café", "d", "e")]
    assert codes(result.skipped) == ["missing-file"]
    assert codes(result.warnings) == ["path-replaced", "repeated-entry"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_the_set_of_its_folder(photos, kind):
    shutil.copytree(photos, "in/sub")
    save(picture(99), "in/__MACOSX/._a.jpg")
    cp.build("in", "folder", SMALL, count=5)
    archive = shutil.make_archive("photos", kind, "in")
    cp.build(archive, "archive", SMALL, count=5)
    assert contents("archive") == contents("folder")
    assert np.array_equal(
        list(cp.BatchStream.from_images(archive, SMALL, count=5)), list(cp.BatchStream("folder"))
    )


def test_odd_archive_members_stay_inside_and_are_reported(photos):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(photos / "000.jpg", "good.jpg")
        archive.writestr("../up.jpg", (photos / "001.jpg").read_bytes())
        archive.writestr("damaged.jpg", b"\xff\xd8 soon wrong")
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"soon", b"gone"))
    assert codes(cp.build("a.zip", "set", SMALL).skipped) == ["unreadable"]
    assert sorted(sources_of("set")) == ["good.jpg", "up.jpg"]
    with tarfile.open("a.tar", "w") as archive:
        archive.add(photos / "000.jpg", "good.jpg")
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(photos / "001.jpg")
        archive.addfile(link)
    assert cp.build("a.tar", "tar", SMALL).count == 1
    assert sorted(os.listdir()) == ["a.tar", "a.zip", "set", "tar"]


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_a_cut_archive_is_refused(photos, kind):
    archive = Path(shutil.make_archive("photos", kind, photos))
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(cp.CalibprepError, match="cut short"):
        cp.build(archive, "set", SMALL)


def write_clip(path, frames):
    """Each frame's left half has the brightness 2 x its number."""
    import av

    with av.open(path, "w") as container:
        track = container.add_stream("mpeg4", Fraction(25), {"g": "12", "bf": "2"})
        codec = track.codec_context
        codec.width, codec.height, codec.bit_rate = 64, 48, 4_000_000
        for number in range(frames):
            pixels = picture(number, 64, 48)
            pixels[:, :32] = 2 * number
            container.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(track.encode())


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_video_frames_are_the_named_ones_and_spread_over_the_clip(suffix):
    write_clip(f"clip.{suffix}", 120)
    cp.build(f"clip.{suffix}", "set", cp.Recipe(width=64, height=48), count=8)
    numbers = [int(name.rpartition("#")[2]) for name in sources_of("set")]
    assert set(np.diff(sorted(numbers))) <= {14, 15, 16}
    brightness = [batch[0, :, :, :16].mean() for batch in cp.BatchStream("set")]
    assert np.abs(np.array(brightness) / 2 - numbers).max() < 1.5


def test_a_bad_video_and_a_missing_extra_are_clear(monkeypatch):
    Path("clip.mp4").write_text("#EXTM3U\nother.ts\n")
    with pytest.raises(cp.CalibprepError, match="cannot be read as a video"):
        cp.build("clip.mp4", "set", SMALL)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(cp.CalibprepError, match=r"pip install av.*calibprep\[video\]"):
        cp.build("clip.mp4", "set", SMALL)


@pytest.fixture
def s3(monkeypatch):
    """moto's server on loopback. Gives a function that stops it and returns its log."""
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
        settings = {"ENDPOINT_URL": next(filter(None, found))[0], "EC2_METADATA_DISABLED": "true"}
        settings |= {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
        for key, value in settings.items():
            monkeypatch.setenv(f"AWS_{key}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield lambda: server.terminate() or server.stderr.read()
        server.kill()


def test_s3_fetches_only_the_chosen_images(photos, s3):
    import s3fs

    bucket = s3fs.S3FileSystem(skip_instance_cache=True)
    bucket.mkdir("bucket")
    for path in photos.iterdir():
        bucket.pipe(f"bucket/photos/{path.name}", path.read_bytes())
    cp.build("s3://bucket/photos", "remote", SMALL, count=3)
    cp.build(photos, "local", SMALL, count=3)
    assert contents("remote") == contents("local")
    with pytest.raises(cp.CalibprepError, match="bucket does not exist"):
        cp.build("s3://other/x", "set", SMALL)
    assert sorted(re.findall(r"GET /bucket/photos/(\S+)", s3())) == sorted(sources_of("remote"))


def test_a_public_bucket_needs_no_credentials(photos, s3, tmp_path):
    import s3fs

    bucket = s3fs.S3FileSystem(skip_instance_cache=True)
    bucket.mkdir("public", acl="public-read")
    bucket.pipe("public/photos/a.jpg", (photos / "000.jpg").read_bytes(), ACL="public-read")
    kept = ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED", "NO_PROXY", "PYTHONPATH", "SYSTEMROOT")
    settings = {key: os.environ[key] for key in kept if key in os.environ}
    settings |= {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    command = [sys.executable, "-m", "calibprep", "build", "s3://public/photos", "-o", "set"]
    subprocess.run([*command, "--size=8"], env=settings, check=True)
    assert sources_of("set") == ["a.jpg"]


@pytest.mark.posix
def test_a_list_never_takes_a_namesake():
    for seed, name in enumerate(["real/images/1.jpg", "p/images/1.jpg", "real/lists/images/2.jpg"]):
        save(picture(seed), name)
    Path("real/lists/val/images").mkdir(parents=True)
    Path("real/lists/l.txt").write_text("../images/1.jpg\nval/images/2.jpg\n")
    Path("p/lists").symlink_to("../real/lists")
    assert codes(cp.build("p/lists/l.txt", "set", SMALL).skipped) == ["missing-file"]
    assert np.array_equal(list(cp.BatchStream("set")), [[SMALL.apply("real/images/1.jpg")]])


def test_a_list_of_a_sets_files_cannot_replace_that_set(photos):
    cp.build(photos, "set", SMALL)
    Path("l.txt").write_text("set/000002.ppm")
    with pytest.raises(UsageError):
        cp.build("l.txt", "set", SMALL, force=True)
    assert Path("set/000002.ppm").exists()


def test_a_damaged_member_that_is_no_image_does_not_matter(photos):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(photos / "000.jpg", "good.jpg")
        archive.writestr("LICENSE", "soon wrong")
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"soon", b"gone"))
    assert cp.build("a.zip", "set", SMALL).count == 1


@pytest.mark.parametrize("suffix", ["JPEG", "JPG", "PNG", "bmp", "tif"])
def test_a_list_may_leave_out_any_usual_suffix(suffix):
    save(picture(0), f"val_1.{suffix}")
    Path("list.csv").write_text("ImageId,PredictionString\nval_1,n01 4 4 40 40\n")
    [name] = open_sources("list.csv", Narrowing()).names
    assert name.lower() == f"val_1.{suffix.lower()}"  # Windows finds it in either case


def test_a_model_given_as_a_source_is_a_mistake_in_the_call():
    Path("third.onnx").write_bytes(bytes(range(256)))
    with pytest.raises(cp.CalibprepError) as raised:
        open_sources("third.onnx", Narrowing())
    assert raised.value.problem.code == "usage"
