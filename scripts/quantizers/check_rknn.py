import re
from pathlib import Path

import numpy as np
import rig
from rknn.api import RKNN
from ruamel.yaml import YAML


def loaded(configure):
    tool = RKNN()
    exec(configure, {"rknn": tool})
    assert tool.load_onnx("model.onnx") == 0
    return tool


def run_printed(configure, calibrate):
    tool = loaded(configure)
    assert eval(calibrate, {"rknn": tool}) == 0 and tool.export_rknn("model.rknn") == 0


def expect_ranges(configure, expected):
    loaded(configure).hybrid_quantization_step1(dataset="calib/list.txt")  # which writes them out
    found = YAML().load(Path("model.quantization.cfg"))["quantize_parameters"]
    for name, values in expected.items():
        rig.expect(f"the lowest of {name}", found[name]["min"][0], values.min())
        rig.expect(f"the highest of {name}", found[name]["max"][0], values.max())


def one_input(pixels):
    rig.classifier("model.onnx")
    configure, calibrate = rig.build(f"--for rknn --model model.onnx {rig.VALUES}")
    run_printed(configure, calibrate)
    expect_ranges(configure, {"images": rig.values_of(pixels)})


def two_inputs(pixels):
    rig.two_input_model()
    configure, calibrate = rig.build("--for rknn --model model.onnx --transform pairs.py:pair")
    with rig.watching(np, "load", lambda path, **_: path) as paths:
        run_printed(configure, calibrate)
    expected = rig.pairs_of(pixels)
    expect_ranges(configure, expected)
    loaded_arrays = [np.load(path) for path in paths[2:]]  # it tries the first line beforehand
    for name, values in expected.items():
        rig.expect_arrivals(name, loaded_arrays, values)


def image_and_constant(pixels):
    layers = [
        ("Conv", ["images", "w"], "features", {}),
        ("GlobalAveragePool", ["features"], "pooled", {}),
        ("Flatten", ["pooled"], "flat", {}),
        ("Add", ["flat", "sizes"], "out", {}),
    ]
    weights = {"w": np.random.default_rng(0).normal(0, 0.3, (2, 3, 3, 3)).astype("f4")}
    rig.onnx_model("model.onnx", {"sizes": [1, 2], "images": [1, 3, 32, 32]}, layers, weights)
    options = f"--for rknn --model model.onnx --extra sizes=3,7 {rig.VALUES}"
    configure, calibrate = rig.build(options)
    run_printed(configure, calibrate)
    expect_ranges(configure, {"images": rig.values_of(pixels), "sizes": np.array([3, 7])})


def compared_in_the_simulator(pixels):
    """With the docs' own function. Then with a wrong calibration, which must show."""
    rig.classifier("model.onnx")
    configure, _ = rig.build(f"--for rknn --model model.onnx {rig.VALUES}")
    example = re.sub(r"(?m)^rknn\.config\(.*$", configure, rig.example_with("rknn.inference"))

    def compared():
        Path("simulator.py").write_text(example)
        result = rig.calibprep("compare model.onnx simulator.py:run calib")
        print(f"CHECK   {result['verdict']}: {result['outputs']}", flush=True)
        assert result["samples"] == len(pixels)
        return result["verdict"], result["outputs"]["out"]["sqnr_db"]

    verdict, sqnr_db = compared()
    assert verdict != "broken" and 25 < sqnr_db < 60  # a float model would give more
    example = re.sub(r"std_values=\[\[.*?\]\]", "std_values=[[2550, 2550, 2550]]", example)
    verdict, sqnr_db = compared()
    assert verdict == "broken" and sqnr_db < 10


def our_model_takes_plain_pixels(pixels):
    """As a board is fed: the printed mean and std must make the values that calibrated it."""
    rig.classifier("model.onnx")
    made = rig.calibprep(f"quantize model.onnx in -o int8.onnx --for rknn {rig.VALUES}")
    names = {}
    exec("\n".join(made["script"]), names)
    assert any("feed BGR pixels" in line for line in made["script"])
    (found,) = names["rknn"].inference([np.ascontiguousarray(pixels[:1, :, :, ::-1])])
    expected = names["run"]({"images": rig.values_of(pixels[:1])})["out"]
    rig.expect("the largest difference", np.abs(found - expected).max(), 0, 0.02 * np.ptp(expected))


rig.run(our_model_takes_plain_pixels, brights=[None])
rig.run(compared_in_the_simulator, brights=[0])
rig.run(one_input)
rig.run(two_inputs)
rig.run(image_and_constant)
rig.check_our_models("rknn")
