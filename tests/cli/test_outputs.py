"""No output replaces an input, or a file of another kind."""

import os
from pathlib import Path

import onnx
import pytest
from drawing import classifier, contents, write_photos

import calibprep as cp
from calibprep.system.files import check_output

UNIT = cp.Recipe(width=32, height=32, scale=1 / 255)


def test_each_kind_replaces_only_its_own(calib):
    classifier("m.onnx")
    UNIT.save("r.json")
    cp.report(calib, "page.html")
    cp.report(calib, "sheet.png")
    Path("m.cache").write_text("TRT-8502-EntropyCalibration2\nimages: 3c010a14\n")
    Path("labels.json").write_text('{"images": [], "annotations": []}')
    Path("own.py").write_text("def prepare(image): ...\n")
    own = {
        "ONNX model": "m.onnx",
        "TensorRT cache": "m.cache",
        "recipe": "r.json",
        "HTML page": "page.html",
        "PNG picture": "sheet.png",
    }
    for kind, name in own.items():
        assert check_output(name, kind) == Path(name)
        for other in [*set(os.listdir()) - {name}, calib, calib / "manifest.json", f"{name}/x"]:
            with pytest.raises(cp.CalibprepError) as raised:
                check_output(other, kind)
            assert raised.value.problem.file == str(other)
        with pytest.raises(cp.CalibprepError, match="input"):
            check_output(name, kind, [None, print, Path(name).absolute()])


def test_an_empty_file_is_replaced_unless_a_source_holds_it():
    Path("data/labels").mkdir(parents=True)
    Path("data/labels/empty.txt").touch()
    assert check_output("data/labels/empty.txt", "recipe")
    with pytest.raises(cp.CalibprepError):
        check_output("data/labels/empty.txt", "recipe", ["data"])


def test_match_and_report_leave_what_they_read(cli):
    write_photos("in", 3)
    onnx.save(
        onnx.load(classifier("m.onnx")),
        "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    cp.build("in", "set", UNIT, format="png")
    UNIT.save("r.json")
    Path("notes.html").write_text("my notes")
    before = contents(".")
    cli("match m.onnx in -o m.data", status=2)
    cli("match in/000.jpg t.npy --against r.json -o r.json", status=2)
    cli("report set -o set/000000.png", status=2)
    cli("report set -o notes.html", status=2)
    assert contents(".") == before


@pytest.mark.parametrize("command", ["quantize", "calibrate --tensorrt 8.5.2"])
def test_a_model_or_a_cache_replaces_no_other_file(cli, photos, command):
    UNIT.save("r.json")
    classifier("m.onnx")
    Path("labels.json").write_text('{"images": [], "annotations": []}')
    before = contents(".")
    for output in ("r.json", "labels.json", "m.onnx"):
        cli(command, "m.onnx", photos, "--recipe r.json -o", output, status=2)
    assert contents(".") == before
