"""What the release with `compare` added. `release_3.json` holds that release's own answers.

To record them, run this file with that release installed and tests/helpers on the path.
"""

import json
import shutil
from pathlib import Path

import observing
import observing_2
from observing import call, in_new_folder

import calibprep as cp
from calibprep.problems.codes import MEANINGS

SAMPLES = Path(__file__).resolve().parents[2] / "sample_data"
COMMANDS = [*observing_2.COMMANDS, "compare"]
CALLABLES = ["quantize", "calibrate", "compare"]
PHOTOS = "coco --preset yolov8 --count 16"
CALLS = [
    f"quantize model.onnx {PHOTOS} -o int8.onnx --float-layers 0 --task yolov8",
    f"calibrate model.onnx {PHOTOS} -o new.cache --float-layers 0 --tensorrt 8.5.2",
    f"compare model.onnx int8.onnx {PHOTOS} --max-loss 50 --report page.html",
    f"compare model.onnx blind.py:run {PHOTOS}",
    f"compare model.onnx blind.py:run {PHOTOS} --max-loss 1",
    f"compare model.onnx missing.onnx {PHOTOS}",
]
FINDING_NOTHING = """
import numpy as np

def run(inputs):
    return {"output0": np.zeros((1, 8, 125), "f4")}
"""
# Their keys are the names of tensors, or they may be empty unless the model is blind.
VARYING_KEYS = ("problems.", "scales.", "worst.", "worst_layers.")


def copy_samples():
    shutil.copytree(SAMPLES / "coco", "coco")
    shutil.copy(SAMPLES / "model.onnx", ".")
    Path("blind.py").write_text(FINDING_NOTHING)


def attributes():
    copy_samples()
    options = {"recipe": cp.Recipe.preset("yolov8", width=160, height=160), "count": 16}
    compared = cp.compare("model.onnx", "blind.py:run", "coco", **options)
    objects = {
        "calibprep": cp,
        "compared": compared,
        "labelled": compared.labelled,
        "worst sample": compared.worst[0],
        "quantized": cp.quantize("model.onnx", "coco", "int8.onnx", float_layers=0, **options),
        "calibrated": cp.calibrate(
            "model.onnx", "coco", "new.cache", tensorrt=8502, float_layers=0, **options
        ),
    }
    return {key: observing_2.names_of(value) for key, value in objects.items()}


def outcomes():
    copy_samples()
    found = {}
    for line in CALLS:
        status, printed = call(f"{line} --json")
        content = json.loads(printed)
        varying = () if "blind.py" in line else VARYING_KEYS
        keys = [key for key in observing.key_paths(content) if not key.startswith(varying)]
        errors = {p["code"] for p in content["problems"] if p["severity"] == "error"}
        found[line] = {"status": status, "keys": sorted(keys), "errors": sorted(errors)}
    return found


if __name__ == "__main__":
    answers = {
        "flags": {command: observing.flags(command) for command in COMMANDS},
        "parameters": {name: observing.parameters(name) for name in CALLABLES},
        "problem codes": sorted(MEANINGS),
        "listed": {name: observing_2.listed(name) for name in ("presets", "targets", "tasks")},
        "attributes": in_new_folder(attributes),
        "outcomes": in_new_folder(outcomes),
    }
    print(json.dumps(answers, indent=1))
