"""The command line and Python are one implementation."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import classifier, contents, manifest_of

import calibprep as cp

FITTING = {"width": 32, "height": 32, "scale": 1 / 255}
CONTRADICTIONS = {
    "width 32 in place of 48": {"width": 48},
    "layout nchw in place of nhwc": {"layout": "nhwc"},
    "dtype float32 in place of float16": {"dtype": "float16"},
}


@pytest.fixture(autouse=True)
def model(in_own_folder):
    classifier("m.onnx")


def test_both_write_the_same_sets_and_find_the_same_problems(cli, photos):
    recipe = cp.Recipe(**FITTING)
    recipe.save("r.json")
    assert "overruled" not in cli("build", photos, "-o a --recipe r.json --model m.onnx").err
    cp.build(photos, "b", recipe, model="m.onnx")
    assert contents("a") == contents("b")
    cli("convert a -o c --model m.onnx --for modelopt")
    cp.convert("a", "d", model="m.onnx", target="modelopt")
    assert contents("c") == contents("d")
    Path("a/000003.ppm").unlink()
    printed = cli("validate a --recipe r.json --model m.onnx --json", status=1).json
    found = cp.validate("a", recipe=recipe, model="m.onnx")
    assert [p["code"] for p in printed["problems"]] == [p.code for p in found.problems] != []
    assert printed["repair"] == found.repair


@pytest.mark.parametrize(("words", "fields"), CONTRADICTIONS.items())
def test_the_model_overrules_a_recipe_file_and_says_so(cli, photos, words, fields):
    cp.Recipe(**FITTING | fields).save("r.json")
    for command in (
        ["build", photos, "-o set --format npy --model m.onnx"],
        ["validate set --model m.onnx"],
        ["convert set -o other --model m.onnx"],
        ["quantize m.onnx set -o int8.onnx --float-layers 0"],
    ):
        outcome = cli(*command, "--recipe r.json --json")
        assert outcome.err.count("[recipe-overruled] r.json") == 1 and words in outcome.err
        assert "recipe-overruled" in outcome.out
    stored = manifest_of("set")["recipe"]
    assert (stored["width"], stored["layout"], stored["dtype"]) == (32, "nchw", "float32")


@pytest.mark.parametrize("fields", CONTRADICTIONS.values(), ids=CONTRADICTIONS)
def test_a_recipe_object_that_contradicts_the_model_is_an_error(photos, calib, fields):
    recipe = cp.Recipe(**FITTING | fields, fit="stretch")
    with pytest.raises(cp.CalibprepError):
        cp.build(photos, "set", recipe, model="m.onnx")
    with pytest.raises(cp.CalibprepError) as raised:
        cp.quantize("m.onnx", calib, "int8.onnx", recipe=recipe)
    assert "48x32 (the model's input)" not in str(raised.value)
    with pytest.raises(cp.CalibprepError) as raised:
        cp.validate(calib, recipe=recipe, model="m.onnx")
    assert (raised.value.problem.code, raised.value.problem.file) == ("usage", "m.onnx")


def test_a_presets_usual_size_gives_way_without_a_word(cli, photos):
    assert "overruled" not in cli("build", photos, "-o set --preset yolov8 --model m.onnx").err


def test_each_command_parses_its_model_once(cli, photos, monkeypatch):
    parsed, load = [], onnx.load
    monkeypatch.setattr(onnx, "load", lambda path, **how: parsed.append(path) or load(path, **how))
    for command in (
        ["build", photos, "-o set --scale 1/255 --model m.onnx"],
        ["convert set -o other --model m.onnx --for qnn"],
        ["validate set --model m.onnx"],
        ["report set -o sheet.png --model m.onnx"],
        ["quantize m.onnx set -o int8.onnx"],
        ["calibrate m.onnx set -o m.cache --tensorrt 8.5.2"],
        ["validate m.cache --model m.onnx --against set"],
    ):
        parsed.clear()
        cli(*command)
        assert [Path(path).name for path in parsed] == ["m.onnx"], command


@pytest.mark.parametrize(
    "side_effect",
    [
        "os.chdir(os.path.dirname(os.path.abspath(__file__)))",
        "os.write(1, b'from a C library')",
        "print('chatter', file=sys.__stdout__)",
        "atexit.register(print, 'goodbye')",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stderr = io.TextIOWrapper(sys.stderr.buffer)",
    ],
)
@pytest.mark.parametrize("indent", ["", "    "], ids=["at import", "in the call"])
def test_a_users_code_neither_moves_the_set_nor_spoils_json(photos, side_effect, indent):
    lines = ["import atexit, io, os, sys, numpy", "def prepare(image):"]
    lines.insert(2 if indent else 1, indent + side_effect)
    lines.append("    return numpy.asarray(image.resize((8, 8)))")
    Path("repo").mkdir()
    Path("repo/mine.py").write_text("\n".join(lines))
    options = "-o set --count 3 --transform repo/mine.py:prepare --json".split()
    command = [sys.executable, "-m", "calibprep", "build", photos, *options]
    assert json.loads(subprocess.check_output(command))["count"] == 3
    assert cp.validate("set").ok


def test_python_takes_the_commands_options(cli, photos):
    cli("build", photos, "-o a --preset yolov8 --size 32 --fill 7 --tiles 48x40 --count 5")
    cp.build(photos, "b", preset="yolov8", size=32, fill=7, tiles="48x40", count=5)
    assert contents("a") == contents("b")
    assert cp.validate("b", preset="yolov8", size=32, fill=7).ok
    assert not cp.validate("b", preset="torchvision", size=32).ok
    with pytest.raises(cp.CalibprepError, match="Did you mean 'preset'"):
        cp.build(photos, "c", presets="yolov8")
    with pytest.raises(cp.CalibprepError, match="beside a Recipe"):
        cp.build(photos, "c", cp.Recipe(**FITTING), fit="stretch")


def test_a_transform_may_be_given_under_either_name(photos):
    def prepare(image):
        return cp.Recipe(**FITTING).apply(np.array(image))

    cp.build(photos, "a", transform=prepare)
    cp.build(photos, "b", prepare)
    assert contents("a") == contents("b")
    for name in ("recipe", "transform"):
        assert cp.compare("m.onnx", "m.onnx", photos, **{name: prepare}).samples == 12
    strict = cp.quantize("m.onnx", "a", "q.onnx", float_layers=0, strict=True)
    assert strict.ok == (not strict.problems)


def test_match_and_report_are_functions(cli, photos, calib):
    recipe = cp.Recipe.preset("yolov8", width=32, height=32)
    np.save("t.npy", recipe.apply(photos / "000.jpg"))
    found = cp.match(photos / "000.jpg", "t.npy", output="r.json", against=calib)
    assert found.recipe == cp.Recipe.load("r.json") == recipe
    assert found.fits and not found.ok and found.differences
    cli("report", calib, "-o a.html")
    assert cp.report(calib, "b.html").ok
    assert Path("a.html").read_text("utf-8") == Path("b.html").read_text("utf-8")


def test_metadata_settles_the_recipe_for_build(cli, photos):
    proto = onnx.load("m.onnx")
    onnx.helper.set_model_props(proto, {"author": "Ultralytics", "task": "detect"})
    onnx.save(proto, "m.onnx")
    assert "implied-preset" in cli("build", photos, "-o a --model m.onnx --format npy").err
    cli("build", photos, "-o b --model m.onnx --format npy --preset ultralytics")
    assert contents("a") == contents("b")
    assert "implied" not in cli("build", photos, "-o c --model m.onnx --format npy --scale 1").err
