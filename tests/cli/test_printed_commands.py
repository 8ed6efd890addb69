"""A command that calibprep prints does what it says. Each is run here as it is printed."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import classifier, manifest_of, save, sources_of, write_photos

import calibprep as cp
from calibprep.cli.options import DataFlags
from calibprep.cli.recipe_options import compare_command
from calibprep.evaluation.data import open_batches, open_calibration, overlap_problems, photo_record
from calibprep.models.model import load_model

pytestmark = pytest.mark.posix

UNIT = cp.Recipe(width=32, height=32, scale=1 / 255)


def words_in(text, start):
    line = next(line for line in text.splitlines() if line.strip().startswith(start))
    return shlex.split(line)[1:]


@pytest.mark.parametrize(
    "first", ["--count 8 --select first --keep-blank", "--count 4 --exclude black.png"]
)
def test_the_repair_of_a_held_out_set_keeps_it_held_out(cli, first):
    write_photos("in", 12)
    save(np.zeros((40, 40, 3), np.uint8), "in/black.png")
    cli("build in -o a --preset yolov8 --size 32", first)
    cli("build in -o b --preset yolov8 --size 32 --exclude a --keep-blank")
    repair = words_in(cli("validate b", status=1).out, "calibprep build")
    cli([word.replace("SOURCE", "in") for word in repair])
    assert cp.validate("b-fixed").ok
    assert sources_of("b-fixed") == [name for name in sources_of("b") if name != "black.png"]
    assert set(sources_of("b-fixed")).isdisjoint(sources_of("a"))
    assert manifest_of("b-fixed")["excluded"] == manifest_of("b")["excluded"]


@pytest.mark.parametrize(
    ("built", "check", "samples"),
    [
        ("", "photos", 4),
        ("", "held", 4),
        ("--tiles 48 --exclude 000.jpg", "photos", None),
        ("--transform own.py:prepare", "photos --transform own.py:prepare", 4),
    ],
)
def test_compare_is_suggested_for_the_photos_of_the_check(cli, built, check, samples):
    write_photos("photos", 12)
    code = "import numpy\ndef prepare(image):\n"
    code += "    return numpy.float32(image.resize((32, 32))).transpose(2, 0, 1) / 255\n"
    Path("own.py").write_text(code)
    recipe = "" if "transform" in built else "--size 32 --scale 1/255 --fit stretch"
    cli("build photos -o calib --count 8", recipe, built)
    cli("build photos -o held --exclude calib", recipe, built)
    quantize = f"quantize {classifier('m.onnx')} calib -o q.onnx --float-layers 0 --check {check}"
    command = words_in(cli(quantize).out, "calibprep compare")
    compared, checked = cli(command, "--json").json, cli(quantize, "--json").json
    assert compared["samples"] == checked["samples"] == (samples or len(sources_of("held")))
    assert compared["outputs"] == checked["outputs"]


def test_a_model_that_records_its_photos_lets_compare_notice_and_avoid_them(cli, photos):
    model = load_model(classifier("m.onnx"))
    data = open_calibration(model, photos, recipe=UNIT)
    proto = onnx.load("m.onnx")
    onnx.helper.set_model_props(proto, photo_record(data.calibration))
    onnx.save(proto, "-q.onnx")
    int8 = load_model("-q.onnx")
    (problem,) = overlap_problems(int8, open_batches(model, photos, recipe=UNIT))
    assert problem.code == "check-overlaps" and "8 of these 12" in problem.message
    assert overlap_problems(int8, data.check) == overlap_problems(model, data.calibration) == []
    command = compare_command(["m.onnx", "-q.onnx"], str(photos), [], DataFlags(scale="1/255"), {})
    assert "--exclude=-q.onnx" in command
    unseen = open_batches(model, photos, recipe=UNIT, exclude="-q.onnx")
    assert [each.source for each in unseen.origins] == [each.source for each in data.check.origins]
