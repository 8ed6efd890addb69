"""Data files keep their bytes, and caches that a release has stored stay valid.

Every digest and fingerprint here was written by a release. None may be changed.
"""

import hashlib
import shutil
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_driver
from drawing import ROOT, codes, contents, manifest_of
from PIL import Image

import calibprep as cp
from calibprep import feeders

CACHED = ROOT / "tests/format_v2/cache"  # a model, its set, and their cache with its record
RECIPE = cp.Recipe(width=12, height=8, filter="nearest", channels="bgr", scale=1 / 255, mean=0.5)
VALUES = "--filter nearest --fill 9,8,7 --channels bgr --scale 1/255 --mean 0.25,0.5,0.75 --std 0.5"
# By the options of `build`: the format version, the files' digest and the stream's fingerprint.
SETS = {
    "--format ppm --batch-size 2": (1, "082b679b9ac3", "bcd846f1bcf1"),
    "--format png --batch-size 2": (1, "cbb7ced641f1", "bcd846f1bcf1"),
    "--format npy --batch-size 2": (1, "3634525e253d", "376d318975e6"),
    "--format raw --batch-size 2": (1, "ce2f3db6613c", "376d318975e6"),
    "--for tensorrt-ppm --size 300": (1, "c878f5b36510", "ab09fe1038c6"),
    "--for tensorrt --batch-size 2": (2, "3634525e253d", "376d318975e6"),
    "--for modelopt --batch-size 2": (1, "30ced5d2f1a1", "376d318975e6"),
    "--for onnx2tf --batch-size 2": (1, "5a5933ac7582", "658a4243dbb7"),
    "--for hailo --batch-size 2": (1, "fd683fc32cd0", "442089a1ecc3"),
    "--for rknn --batch-size 2": (1, "cbb7ced641f1", "bcd846f1bcf1"),
    "--for ncnn --batch-size 2": (1, "091aae0c24d4", "bcd846f1bcf1"),
    "--for deepstream-yolo --batch-size 2": (1, "091aae0c24d4", "bcd846f1bcf1"),
    "--for tensorrt-batch --batch-size 2": (1, "3cfc23a1841d", "376d318975e6"),
    "--for trtexec --batch-size 2": (1, "ce2f3db6613c", "376d318975e6"),
    "--for onnx-test-data --batch-size 2": (1, "ec5940076e52", "376d318975e6"),
    "--for qnn": (1, "52291a9e135f", "10b14e8efe8a"),
    "--for qairt": (1, "52383d8c56eb", "7112f70033cd"),
    "--for pulsar2": (2, "84f31379068a", "80f08cb5adf3"),
    "--for tpu-mlir": (2, "6cfc390d06d6", "80f08cb5adf3"),
    "--for mnn": (2, "a438793d76cb", "80f08cb5adf3"),
    "--for d-robotics": (2, "64946c458a30", "7020b38c67c3"),
    "--format npy --tiles 12x8 --count 9": (2, "0dfc6386cf05", "a21e95f76e7f"),
    "--format raw --pad-value -3": (2, "343655335253", "0843f93c4c93"),
    "--format npy --input images --extra size=12,8": (2, "5f2c76e22f89", "8c2e25288608"),
}


@pytest.fixture(autouse=True)
def sources(in_own_folder):
    Path("in").mkdir()
    for number in range(7):
        width, height = (24, 12) if number % 2 else (16, 32)
        noise = hashlib.shake_128(b"%d" % number).digest(width * height * 3)
        Path(f"in/{number}.ppm").write_bytes(b"P6\n%d %d\n255\n" % (width, height) + noise)


def digest_of(folder):
    """Covers the files' names and data, but not how they are packed or where the set lies."""
    for archive in list(folder.glob("*.zip")):
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder / "unpacked")
    digest = hashlib.sha256()
    for name, data in sorted(contents(folder).items()):
        if name.endswith(".png"):
            with Image.open(folder / name) as image:
                data = image.tobytes()
        if not name.endswith((".zip", ".json")):
            digest.update(name.encode() + data.replace(bytes(Path.cwd()), b""))
    return digest.hexdigest()[:12]


@pytest.mark.parametrize("options", SETS)
def test_the_bytes_of_each_format_and_target(cli, options):
    values = VALUES.replace("--fill 9,8,7", "") if "--pad-value" in options else VALUES
    cli(f"build in -o set --size 12x8 {values} {options}")
    version, fingerprint = manifest_of("set")["format_version"], cp.BatchStream("set").fingerprint
    assert (version, digest_of(Path("set")), fingerprint[:12]) == SETS[options]


@pytest.mark.filterwarnings("ignore::calibprep.CalibprepWarning")
def test_the_fingerprints_of_other_streams():
    cp.build("in", "pixels", cp.Recipe(width=12, height=8, filter="nearest"))
    np.save("foreign.npy", np.arange(4 * 3 * 8 * 12, dtype="f4").reshape(4, 3, 8, 12) / 4096)
    streams = {
        "9455e7060fc3": cp.BatchStream.from_images("in", RECIPE, 2, seed=3, count=4),
        "43d83623aa80": cp.BatchStream.from_images("in", cp.Recipe.preset("torchvision")),
        "6398edcc3ad0": cp.BatchStream("pixels"),
        "2d8161d6093f": cp.BatchStream("pixels", 3, RECIPE),
        "67f80c8ce2a4": cp.BatchStream("foreign.npy", 2),
        "a0da0f0c2a38": cp.BatchStream("foreign.npy", 2, RECIPE),
        "5a2749149952": cp.BatchStream("in/1.ppm"),
    }
    assert [stream.fingerprint[:12] for stream in streams.values()] == list(streams)


def test_a_record_still_ties_its_cache_to_the_model_and_the_set():
    def found(**options):
        return codes(cp.validate("model.cache", **options).problems)

    shutil.copytree(CACHED, ".", dirs_exist_ok=True)
    assert found(model="model.onnx", against="set", tensorrt="8.5.2") == []
    Path("other.onnx").write_bytes(Path("model.onnx").read_bytes().replace(b"tiny", b"tidy"))
    assert "stale-cache" in found(model="other.onnx")
    Path("model.cache").write_bytes(Path("model.cache").read_bytes().replace(b"8502", b"8601"))
    assert "cache-record" in found()


@pytest.mark.filterwarnings("ignore::calibprep.CalibprepWarning")
@pytest.mark.parametrize(("first_weight", "served"), [(0, b"scales"), (1, None)])
def test_a_calibrators_cache_is_still_served_for_its_network(monkeypatch, first_weight, served):
    """TensorRT and its driver are stand-ins."""

    class Layer:
        type, num_inputs, num_outputs = SimpleNamespace(name="CONVOLUTION"), 1, 1
        kernel, bias = np.float32([first_weight, 1, 2]), np.ones(1, "f4")

        def get_input(self, index):
            return image

        def get_output(self, index):
            return SimpleNamespace(name="y")

    stream = cp.BatchStream(CACHED / "set")
    image = SimpleNamespace(name="x", shape=stream.shape, dtype=SimpleNamespace(name="FLOAT"))
    network = SimpleNamespace(
        num_inputs=1, get_input=lambda index: image, num_layers=1, get_layer=lambda index: Layer()
    )
    tensorrt = SimpleNamespace(
        __version__="8.5.2", IInt8EntropyCalibrator2=type("Base", (), {}), IConvolutionLayer=Layer
    )
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    of_cache = "88466e926aebb694196c8d979b89f29c"
    Path("old.cache").write_bytes(b"scales")
    Path("old.cache.fingerprint").write_text(f"611d75fa4f4287b49104240eeb81946f {of_cache}\n")
    Path("old.cache.network").write_text(f"d6cbf30854436faf8b0b9c44b2ac98d0 {of_cache}\n")
    with (
        contextmanager(tensorrt_driver.installed)(monkeypatch),
        feeders.tensorrt_calibrator(stream, "old.cache", network=network) as calibrator,
    ):
        assert calibrator.read_calibration_cache() == served
        while not served and calibrator.get_batch(["x"]):
            pass
