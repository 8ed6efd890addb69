"""Sets that are more than one image through one recipe."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import ROOT, classifier, onnx_model, sources_of, write_photos
from networks import IMAGES, random_weights, residual, results, sqnr

import calibprep as cp

COMMANDS = ["quantize", "calibrate --tensorrt 8.5.2"]
PAIR = """
import numpy as np

def pair(image):
    print("noise that must stay out of the JSON")
    left = np.float32(image.resize((32, 32))).transpose(2, 0, 1) / 255
    return {"right": left[None, :, :, ::-1] * 4, "left": left[None], "gain": np.float32([[2]])}
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_several_inputs_from_a_transform(cli, command):
    nodes = [
        ("Conv", ["left", "w"], "a", {}),
        ("Conv", ["right", "w"], "b", {}),
        ("Add", ["a", "b"], "both", {}),
        ("Mul", ["both", "gain"], "out", {}),
    ]
    inputs = {"left": ["n", 3, 32, 32], "right": ["n", 3, 32, 32], "gain": ["n", 1]}
    onnx_model("m.onnx", inputs, nodes, random_weights(w=(4, 3, 3, 3)))
    Path("prepare.py").write_text(PAIR)
    write_photos("photos", 12)
    cli("build photos -o set --transform prepare.py:pair --count 9")
    command += " m.onnx set -o written --check photos --json"
    assert "again with --transform" in cli(command, status=2).err
    result = cli(command, "--transform prepare.py:pair").json
    assert (result["samples"], result["checked_on_the_set"], result["layers"]) == (3, False, 2)
    if "scales" in result:
        assert result["scales"]["right"] == pytest.approx(4 * result["scales"]["left"], rel=0.01)
        assert "--shapes=left:1x3x32x32,right:1x3x32x32,gain:1x1" in result["trtexec"]
    else:
        assert sqnr("m.onnx", "written", cp.BatchStream("set")) > 30


@pytest.mark.parametrize("command", COMMANDS)
def test_a_constant_input_and_a_fixed_batch(cli, photos, command):
    nodes = [
        ("Conv", ["images", "w"], "maps", {}),
        ("Cast", ["size"], "sizes", {"to": 1}),
        ("ReduceMax", ["sizes"], "side", {}),
        ("Mul", ["maps", "side"], "out", {}),
    ]
    inputs = {"size": ("int64", [2, 2]), "images": [2, 3, 32, 32]}
    onnx_model("m.onnx", inputs, nodes, random_weights(w=(4, 3, 3, 3)))
    cli("build", photos, "-o set --model m.onnx --scale 1/255 --count 8 --extra size=32,32")
    result = cli(command, "m.onnx set -o written --json --check", photos).json
    assert (result["samples"], result["verdict"]) == (4, "sound")


def test_clips_from_an_iterable():
    nodes = [("Conv", ["clip", "w"], "out", {})]
    onnx_model("m.onnx", {"clip": [1, 3, 4, 8, 8]}, nodes, random_weights(w=(2, 3, 2, 3, 3)))
    cp.convert(iter(np.random.default_rng(0).random((9, 3, 4, 8, 8), "f4")), "set")
    assert cp.quantize("m.onnx", "set", "q.onnx").layers == 1
    assert sqnr("m.onnx", "q.onnx", [{"clip": batch} for batch in cp.BatchStream("set")]) > 30


def test_a_set_of_boxes_is_checked_on_boxes():
    coco, recipe = ROOT / "sample_data/coco", cp.Recipe(width=32, height=32, scale=1)
    cp.build(coco, "set", recipe, boxes="tight", count=5)
    cp.build(coco, "all", recipe, boxes="tight", count="all")
    others = [name for name in sources_of("all") if name not in sources_of("set")]
    result = cp.quantize(classifier("m.onnx"), "set", "q.onnx", check=coco)
    assert result.samples == min(64, len(others)) and not result.checked_on_the_set
    assert cp.quantize("m.onnx", "all", "q.onnx", check=coco).checked_on_the_set


@pytest.mark.parametrize("command", COMMANDS)
def test_photos_in_place_of_a_set(cli, photos, command):
    command += f" {classifier('m.onnx')} {photos} -o written"
    assert "--preset" in cli(command, status=2).err
    result = cli(command, "--scale 1/255 --count 9 --task classes --json").json
    assert (result["calibration_samples"], result["samples"]) == (9, 3)
    assert (result["checked_on_the_set"], result["task"]) == (False, "classes")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_models_metadata_settles_the_recipe(cli, photos, command):
    model = onnx.load(classifier("m.onnx"))
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "classify"})
    onnx.save(model, "m.onnx")
    assert "--preset ultralytics-classify" in cli(command, "m.onnx", photos, "-o written").out


@pytest.mark.parametrize("command", COMMANDS)
def test_labelled_photos_give_the_points_lost(cli, calib, command):
    write_photos("more", 40, first_seed=100)
    recipe, model = cp.BatchStream(calib).recipe, classifier("m.onnx")
    photos = sorted(Path("more").iterdir())
    classes = results(model, [recipe.apply(photo)[None] for photo in photos]).argmax(axis=1)
    classes[:4] = (classes[:4] + 1) % 10
    Path("labels.txt").write_text(
        "".join(f"{p} {c}\n" for p, c in zip(photos, classes, strict=True))
    )
    command += f" m.onnx {calib} -o written --check labels.txt --task classes"
    labelled = cli(command, "--json").json["labelled"]
    assert labelled["float"] == pytest.approx(90)
    assert labelled["loss"] == pytest.approx(90 - labelled["int8"])
    assert "90.0" in cli(command).out


def test_a_set_to_check_on_gives_the_figures_of_compare(calib):
    write_photos("more", 10, first_seed=100)
    cp.build("more", "other", cp.BatchStream(calib).recipe)
    result = cp.quantize(residual("m.onnx"), calib, "q.onnx", check="other")
    compared = cp.compare("m.onnx", "q.onnx", "other")
    assert (result.samples, result.checked_on_the_set) == (10, False)
    for field in ("task", "agreement", "verdict", "outputs"):
        assert getattr(result, field) == getattr(compared, field)


def test_a_model_that_takes_bytes(photos):
    nodes = [("Cast", ["images"], "values", {"to": 1}), ("Conv", ["values", "w"], "out", {})]
    inputs = {"images": ("uint8", IMAGES["images"])}
    onnx_model("m.onnx", inputs, nodes, random_weights(w=(4, 3, 3, 3)))
    cp.build(photos, "set", cp.Recipe(width=32, height=32, dtype="uint8"), format="npy")
    assert list(cp.calibrate("m.onnx", "set", "c", tensorrt=8502).scales) == ["values", "out"]
    assert cp.quantize("m.onnx", "set", "q.onnx").verdict == "sound"


def test_the_validate_command_takes_a_cache(calib, cli):
    cp.calibrate(classifier("m.onnx"), calib, "cal.bin", tensorrt="8.6.2")
    cli("validate cal.bin --model m.onnx --tensorrt 8.6.2 --strict --against", calib)
    assert "cache-version" in cli("validate cal.bin --tensorrt 10.3.0", status=1).out


@pytest.mark.parametrize("is_a_set", [True, False])
def test_the_next_step_runs_as_it_is_printed(cli, calib, photos, is_a_set):
    data = [calib] if is_a_set else [photos, "--scale 2/255 --mean 1 --pad-value 0 --no-draft"]
    command = cli("quantize", classifier("m.onnx"), "-o q.onnx", *data).out.splitlines()[-1]
    assert "report.html" in cli([word.strip("'\"") for word in command.split()[1:]]).out
