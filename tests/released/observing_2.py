"""What the second release added for its users. `release_2.json` holds that release's own answers.

To record them, run this file with that release installed and tests/helpers on the path.
"""

import hashlib
import json
import re
import shutil
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import observing
import pytest
import tensorrt_driver
from observing import RECIPE, VALUES, call, in_new_folder
from PIL import Image

import calibprep as cp
from calibprep import feeders
from calibprep.problems.codes import MEANINGS

# A model of ours, a set, and the cache and record that the release wrote for them.
CACHED = Path(__file__).resolve().parent.parent / "format_v2/cache"
COMMANDS = [*observing.COMMANDS, "convert", "calibrate"]
CALLABLES = [*observing.CALLABLES, "convert", "quantize", "calibrate"]
CALLS = [
    "build in -o built --model model.onnx --scale 1/255 --json",
    "build in -o tiles --size 8 --tiles 8x8 --count 4 --json",
    "build in -o again --like built --json",
    "build in -o other --size 8 --exclude built --json",
    "convert set -o converted --for qnn --json",
    "convert set -o converted --force --json",
    "convert nowhere -o converted --json",
    "validate set --model model.onnx --json",
    "validate set --size 9 --json",
    "validate model.cache --model model.onnx --tensorrt 8.5.2 --json",
    "validate model.cache --tensorrt 10.3.0 --json",
    "quantize model.onnx set -o int8.onnx --json",
    "quantize model.onnx set -o int8.onnx --for tensorrt --method percentile --json",
    "quantize model.onnx set -o int8.onnx --float-layers 1 --exclude last --weight-bits 7 --json",
    "quantize model.onnx set -o int8.onnx --check in --json",
    "quantize model.onnx set -o model.onnx --json",
    "quantize int8.onnx set -o twice.onnx --json",
    "calibrate model.onnx set -o new.cache --tensorrt 8.5.2 --json",
    "calibrate model.onnx set -o new.cache --tensorrt 10.3.0 --method entropy --check in --json",
    "calibrate model.onnx set -o new.cache --json",
]
BUILD = f"build in -o set --size 12x8 {VALUES}"
WRITES = {
    **{name: [f"{BUILD} --for {name}"] for name in "pulsar2 tpu-mlir mnn d-robotics".split()},
    "tensorrt": [f"{BUILD} --for tensorrt --batch-size 2"],
    "tiles": [f"{BUILD} --format npy --tiles 12x8 --count 9"],
    "pad value": [
        "build in -o set --size 12x8 --filter nearest --scale 1 --pad-value -3 --format raw"
    ],
    "constant": [f"{BUILD} --format npy --input images --extra size=12,8"],
    "converted": [f"{BUILD} -o pixels", "convert pixels -o set --for onnx2tf"],
}
# Their keys are the names of tensors, or they are empty when all is well.
VARYING_KEYS = ("scales.", "problems.", "worst_layers.")


def copy_cached():
    shutil.copytree(CACHED, ".", dirs_exist_ok=True)


def names_of(value):
    return [name for name in dir(value) if name[0] != "_"]


def attributes():
    copy_cached()
    quantized = cp.quantize("model.onnx", "set", "int8.onnx", float_layers=0)
    objects = {
        "calibprep": cp,
        "feeders": SimpleNamespace(**dict.fromkeys(feeders.__all__)),
        "built": cp.build("in", "built", RECIPE),
        "converted": cp.convert([np.ones(3, "f4"), np.zeros(3, "f4")], "converted"),
        "validation": cp.validate("model.cache"),
        "recipe": RECIPE,
        "stream": cp.BatchStream("set"),
        "quantized": quantized,
        "output figures": quantized.outputs["y"],
        "worst layer": quantized.worst_layers[0],
        "calibrated": cp.calibrate("model.onnx", "set", "new.cache", tensorrt=8502),
    }
    return {key: names_of(value) for key, value in objects.items()}


def outcomes():
    copy_cached()
    found = {}
    for line in CALLS:
        status, printed = call(line)
        content = json.loads(printed)
        keys = [key for key in observing.key_paths(content) if not key.startswith(VARYING_KEYS)]
        errors = {p["code"] for p in content.get("problems", ()) if p["severity"] == "error"}
        found[line] = {"status": status, "keys": sorted(keys), "errors": sorted(errors)}
    return found


def written(name):
    """Digests of a set's data, less what depends on the libraries' versions or on its place."""
    for line in WRITES[name]:
        assert call(line)[0] == 0, line
    fingerprint = cp.BatchStream("set").fingerprint
    manifest = json.loads(Path("set/manifest.json").read_text())
    if "archive" in manifest:
        with zipfile.ZipFile(Path("set", manifest["archive"])) as archive:
            archive.extractall("set/unpacked")
    files = {"images": json.dumps(manifest["images"]).encode()}
    for path in sorted(Path("set").rglob("*.*")):
        if path.suffix == ".png":
            with Image.open(path) as image:
                files[path.as_posix()] = image.tobytes()
        elif path.suffix not in (".zip", ".json"):
            files[path.as_posix()] = path.read_bytes().replace(bytes(Path.cwd()), b"")
    return {
        "files": {name: hashlib.sha256(data).hexdigest()[:16] for name, data in files.items()},
        "stream": fingerprint,
        "format version": manifest["format_version"],
    }


def cache_record():
    """What a new record says of the same model and set, and its keys."""
    copy_cached()
    cp.calibrate("model.onnx", "set", "new.cache", tensorrt="8.5.2", method="minmax")
    record = json.loads(Path("new.cache.calibprep.json").read_text())
    stable = "model model_checksum set set_fingerprint method".split()
    first_line = Path("new.cache").read_text().splitlines()[0]
    return {"keys": list(record), "first line": first_line, **{key: record[key] for key in stable}}


def network_fingerprint():
    """The files beside a calibrator's cache, with stand-ins for TensorRT and for the driver."""

    class Layer:
        type, num_inputs, num_outputs = SimpleNamespace(name="CONVOLUTION"), 1, 1
        kernel, bias = np.arange(3, dtype="f4"), np.ones(1, "f4")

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
    with pytest.MonkeyPatch.context() as patch, contextmanager(tensorrt_driver.installed)(patch):
        patch.setitem(sys.modules, "tensorrt", tensorrt)
        with feeders.tensorrt_calibrator(stream, "model.cache", network=network) as calibrator:
            while calibrator.get_batch(["x"]):
                pass
            calibrator.write_calibration_cache(b"scales")
    return {kind: Path(f"model.cache.{kind}").read_text() for kind in ("fingerprint", "network")}


def listed(command):
    """The names that `presets`, `targets` or `tasks` lists."""
    return re.findall(r"(?m)^(\S+): ", call(command)[1])


if __name__ == "__main__":
    answers = {
        "flags": {command: observing.flags(command) for command in COMMANDS},
        "parameters": {name: observing.parameters(name) for name in CALLABLES},
        "problem codes": sorted(MEANINGS),
        "listed": {command: listed(command) for command in ("presets", "targets")},
        "attributes": in_new_folder(attributes),
        "outcomes": in_new_folder(outcomes),
        "written": {name: in_new_folder(written, name) for name in WRITES},
        "cache record": in_new_folder(cache_record),
        "network fingerprint": in_new_folder(network_fingerprint),
    }
    print(json.dumps(answers, indent=1))
