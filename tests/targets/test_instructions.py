"""The printed lines, read as a shell and then as each tool would read them."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from drawing import classifier, onnx_model
from PIL import Image
from prompt import words_of

import calibprep as cp
from calibprep.targets.table import TARGETS

SIZE = "--size 20x16 --scale 1/255"
RAW = Path("set/000000.raw")


@pytest.fixture
def printed(photos, cli):
    def build(target, options=SIZE, inputs=None, folder="set"):
        model = ["--model", onnx_model("m.onnx", inputs)] if inputs else []
        outcome = cli("build", photos, ["-o", folder], "--json --for", target, options, model)
        return outcome.json["next"]

    return build


def command(lines, program):
    return next(words_of(line) for line in lines if line.startswith(program))


def after(words, option, count=1):
    start = words.index(option) + 1
    return words[start : start + count]


def test_deepstream_yolo_is_told_all_that_its_calibrator_needs(printed):
    lines = printed("deepstream-yolo")
    assert "int8-calib-file=calib.table" in lines and "network-mode=1" in lines
    assert "make -C nvdsinfer_custom_impl_Yolo OPENCV=1" in lines
    assert any("Delete" in line and "calib.table" in line and "engine" in line for line in lines)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"fill": 114}, "pads with 0"),
        ({"fill": (0, 0, 1)}, "pads with 0"),
        ({"fit": "crop"}, "cannot crop"),
        ({}, None),
        ({"anchor": "top-left"}, None),
        ({"fit": "stretch", "fill": 114}, None),
    ],
)
def test_a_canvas_that_nvinfer_cannot_make_is_warned_of(photos, fields, words):
    recipe = cp.Recipe(width=20, height=16, scale=1 / 255, **fields)
    built = cp.build(photos, "set", recipe, target="deepstream-yolo")
    for problems in (built.warnings, cp.validate("set").problems):
        found = [problem.message for problem in problems if problem.code == "target-canvas"]
        assert [words in message for message in found] == ([True] if words else [])


def test_hailo_is_told_to_use_every_image(printed):
    lines = printed("hailo", f"{SIZE} --count 7")
    assert "model_optimization_config(calibration, calibset_size=7)" in lines


@pytest.mark.parametrize(
    ("name", "shape", "renamed", "rest"),
    [
        ("images", [1, 3, 16, 20], "images", []),
        ("input:0", [1, 16, 20, 3], "input__0", ["-kat", "input__0"]),
        ("/model/in", ["n", 3, "h", "w"], "wa/model/in", ["-ois", "/model/in:1,3,16,20"]),
    ],
)
def test_onnx2tf_is_told_the_name_layout_and_shape(printed, name, shape, renamed, rest):
    words = command(printed("onnx2tf", inputs={name: shape}), "onnx2tf")
    data = [renamed, str(Path("set/calibration.npy")), "[[[[0,0,0]]]]", "[[[[1,1,1]]]]"]
    assert words == ["onnx2tf", "-i", "m.onnx", "-oiqt", "-cind", *data, *rest]


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("x", [2, 3, 16, 20], [f"--loadInputs=x:{RAW}"]),
        ("x", ["n", 3, 16, 20], [f"--loadInputs=x:{RAW}", "--shapes=x:2x3x16x20"]),
        ("x:0", [2, 3, "h", "w"], [f"--loadInputs='x:0':{RAW}", "--shapes='x:0':2x3x16x20"]),
    ],
)
def test_trtexec_gets_shapes_only_for_a_dynamic_model(printed, name, shape, expected):
    lines = printed("trtexec", f"{SIZE} --batch-size 2", {name: shape})
    assert command(lines, "trtexec") == ["trtexec", "--onnx=m.onnx", *expected]


def test_trtexec_is_reminded_of_shapes_when_the_model_is_unknown(printed):
    line, remark, *_ = printed("trtexec")
    assert "--shapes" not in line and remark.endswith("--shapes=INPUT_NAME:1x3x16x20")


def test_qualcomm_is_told_of_a_layout_or_shape_that_it_cannot_see(printed):
    plain = command(printed("qnn", inputs={"x": [1, 3, 16, 20]}), "qnn")
    assert "--input_layout" not in plain and "--input_dim" not in plain
    words = command(printed("qnn", inputs={"x": [1, "h", "w", 3]}, folder="other"), "qnn")
    assert after(words, "--input_layout", 2) == ["x", "NHWC"]
    assert after(words, "--input_dim", 2) == ["x", "1,16,20,3"]


def test_the_docs_give_qualcomms_layouts_as_known():
    rows = (Path(__file__).parents[2] / "docs/quantizers.md").read_text().splitlines()
    qnn, qairt = (
        next(row for row in rows if f"`--for {name}` |" in row) for name in ("qnn", "qairt")
    )
    assert "NHWC" in qnn and "model's layout" in qairt and "unconfirmed" not in qnn + qairt


def test_the_tensorrt_steps_run_as_printed(photos, cli):
    classifier("my model.onnx")
    options = "--for tensorrt --scale 1/255 --json --model"
    lines = cli("build", photos, ["-o", "my set"], options, ["my model.onnx"]).json["next"]
    for line in lines:
        if not line.startswith("#"):
            cli(words_of(line.replace("VERSION", "8.5.2"))[1:])
    assert Path("model.cache").read_text().startswith("TRT-8502-") and Path("int8.onnx").exists()


@pytest.mark.parametrize("target", ["tensorrt", "modelopt", "onnx2tf", "hailo", "tpu-mlir"])
def test_a_path_stays_one_word(printed, target):
    folder = "it's a $set; (new)"
    lines = printed(target, folder=folder)
    words = words_of(next(line for line in lines if "(new)" in line))
    assert {folder, str(Path(folder, "calibration.npy"))} & set(words)


@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"tensorrt-ppm"}))
def test_no_command_for_windows_has_single_quotes(printed, monkeypatch, target):
    monkeypatch.setattr("calibprep.system.shell.sys", type("Windows", (), {"platform": "win32"}))
    python = ("rknn.", "onnx.")
    lines = printed(target, inputs={"x": ["n", 3, 16, 20]})
    assert not [line for line in lines if "'" in line and not line.startswith(("#", *python))]


def pairs():
    random = np.random.default_rng(0)
    for _ in range(3):
        image = random.uniform(0, 255, (3, 16, 20)).astype("f4")
        yield {"sizes": np.float32([16, 20]), "in:0": image}


@pytest.fixture
def printed_for_two(cli):
    """For samples whose inputs come in another order than the model's."""

    def convert(target):
        cp.convert(pairs(), "made")
        onnx_model("m.onnx", {"in:0": ["n", 3, 16, 20], "sizes": [1, 2]})
        return cli("convert made -o set --json --model m.onnx --for", target).json["next"]

    return convert


def test_modelopt_is_given_every_input(printed_for_two):
    words = command(printed_for_two("modelopt"), "python")
    assert after(words, "--calibration_shapes") == ["in:0:1x3x16x20,sizes:1x2"]
    with np.load(*after(words, "--calibration_data_path")) as arrays:
        assert np.array_equal(arrays["in:0"], [sample["in:0"] for sample in pairs()])


def test_onnx2tf_is_given_every_input(printed_for_two):
    words = command(printed_for_two("onnx2tf"), "onnx2tf")
    found = [words[at + 1 : at + 5] for at, word in enumerate(words) if word == "-cind"]
    assert [(name, np.load(file).shape, mean, std) for name, file, mean, std in found] == [
        ("in__0", (3, 16, 20, 3), "[[[[0,0,0]]]]", "[[[[1,1,1]]]]"),
        ("sizes", (3, 2), "0", "1"),
    ]


def test_trtexec_is_given_every_input(printed_for_two):
    *_, files, shapes = command(printed_for_two("trtexec"), "trtexec")
    image, sizes = files.removeprefix("--loadInputs=").split(",")
    assert np.fromfile(sizes.removeprefix("sizes:"), "f4").tolist() == [16, 20]
    assert Path(image.removeprefix("'in:0':")).read_bytes() == next(pairs())["in:0"].tobytes()
    assert shapes == "--shapes='in:0':1x3x16x20"


def test_onnx_loads_every_input_as_printed(printed_for_two):
    import onnx

    lines = [line for line in printed_for_two("onnx-test-data") if line.startswith("onnx.")]
    assert [eval(line, {"onnx": onnx}).shape for line in lines] == [(1, 3, 16, 20), (1, 2)]


def test_rknn_does_not_normalise_finished_values(printed_for_two):
    assert printed_for_two("rknn")[0] == "rknn.config(target_platform='rk3588')"


def test_rknn_normalises_only_the_image(printed):
    options = f"{SIZE} --channels bgr --extra sizes=16,20"
    configure, *_ = printed("rknn", options, {"sizes": [1, 2], "x": [1, 3, 16, 20]})
    settings = eval(configure.replace("rknn.config", "dict"))
    assert (settings["mean_values"], settings["std_values"]) == ([[], [0] * 3], [[], [255] * 3])
    assert settings["quant_img_RGB2BGR"] == [False, True]
    assert [Path(name).suffix for name in Path("set/list.txt").read_text().split()[:2]] == [
        ".npy",
        ".png",
    ]


@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"tensorrt-ppm"}))
def test_a_transforms_set_gets_instructions(printed, target):
    takes_pixels = TARGETS[target].normalises == "tool"
    dtype = "uint8" if takes_pixels else "float32"
    body = f"np.asarray(image.resize((20, 16)), '{dtype}').transpose(2, 0, 1)"
    Path("mine.py").write_text(f"import numpy as np\ndef prepare(image): return {body}")
    text = "\n".join(printed(target, "--transform mine.py:prepare"))
    assert ("MEAN" in text) == takes_pixels and "--preset" not in text
    assert "BGR" not in text.replace("RGB2BGR=False", "")


def test_a_pad_value_does_not_hide_what_nvinfer_cannot_apply(photos):
    recipe = cp.Recipe(width=20, height=16, scale=1, std=(1, 2, 3), pad_value=0.1)
    with pytest.raises(cp.CalibprepError, match="one scale for all channels"):
        cp.build(photos, "set", recipe, target="deepstream-yolo")


def test_the_tensorrt_steps_run_for_two_inputs(photos, cli):
    layers = [
        ("Conv", ["x", "w"], "features", {}),
        ("GlobalAveragePool", ["features"], "pooled", {}),
        ("Flatten", ["pooled"], "flat", {}),
        ("Cast", ["sizes"], "sides", {"to": 1}),
        ("Mul", ["flat", "sides"], "out", {}),
    ]
    inputs = {"x": [1, 3, 16, 20], "sizes": ("int64", [1, 2])}
    onnx_model("m.onnx", inputs, layers, {"w": np.ones((2, 3, 3, 3), "f4")})
    options = "--for tensorrt --scale 1/255 --json --model m.onnx --extra sizes=16,20"
    _, calibrate, _, quantize, *_ = cli("build", photos, "-o set", options).json["next"]
    cli(words_of(calibrate.replace("VERSION", "10.3.0"))[1:])
    cli(words_of(quantize)[1:])
    assert "\nx: " in Path("model.cache").read_text() and Path("int8.onnx").exists()


@pytest.mark.parametrize("target", sorted(TARGETS))
def test_every_target_ends_with_how_to_compare(printed, target):
    *_, remark, line = printed(target, "--size 300 --scale 1/255", {"x": [1, 3, 300, 300]})
    program, verb, model, _, data = words_of(line)
    assert remark.startswith("# To see what INT8 has lost")
    assert (program, verb, model, data) == ("calibprep", "compare", "m.onnx", "set")


def test_the_comparison_names_the_tools_own_file_and_asks_for_missing_values(printed):
    lines = printed("onnx2tf", inputs={"x": [1, 3, 16, 20]})
    assert words_of(lines[-1])[3] == "saved_model/m_full_integer_quant.tflite"
    *_, making, _, comparing = printed("modelopt", folder="other")
    assert after(words_of(making), "--output_path") == [words_of(comparing)[3]]
    assert printed("rknn", "--size 20x16", folder="pixels")[-1].endswith(" pixels --preset NAME")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--size 20x16", ("nv12", None)),
        ("--size 21x16 --channels bgr", ("bgr", "NCHW")),
        ("--size 20x15", ("rgb", "NCHW")),
        ("--size 20x16 --channels gray", ("gray", "NCHW")),
    ],
)
def test_d_robotics_gets_nv12_only_at_even_sizes(printed, options, expected):
    lines = printed("d-robotics", f"{options} --scale 1/255")
    config = yaml.safe_load("\n".join(lines[: lines.index("# Then:")]))
    form = config["input_parameters"]
    assert (form["input_type_rt"], form.get("input_layout_rt")) == expected
    assert config["model_parameters"]["output_model_file_prefix"]


def test_pulsar2_gets_the_shape_of_a_dynamic_model(printed):
    fixed = command(printed("pulsar2", inputs={"x": [1, 3, 16, 20]}), "pulsar2")
    free = command(printed("pulsar2", inputs={"x": ["n", 3, "h", "w"]}, folder="other"), "pulsar2")
    assert "--input_shapes" not in fixed and after(free, "--input_shapes") == ["x:1x3x16x20"]


def test_the_comparison_for_the_uff_sample_has_its_values(photos, cli):
    onnx_model("MODEL.onnx", {"x": [1, 3, 300, 300]}, [("GlobalAveragePool", ["x"], "out", {})])
    *_, line = cli("build", photos, "-o set --for tensorrt-ppm --count 2 --json").json["next"]
    Path("OUTPUTS").mkdir()
    for number, path in enumerate(sorted(Path("set").glob("*.ppm"))):
        values = np.asarray(Image.open(path)) * (2 / 255) - 1
        np.save(f"OUTPUTS/{number}.npy", values.mean((0, 1)).astype("f4").reshape(1, 3, 1, 1))
    assert cli(words_of(line)[1:], "--json").json["verdict"] == "sound"


def test_a_set_for_a_model_ends_with_how_to_quantize(photos, cli):
    layers = [("Conv", ["x", "w"], "out", {})]
    onnx_model("m.onnx", {"x": [1, 3, 16, 20]}, layers, {"w": np.ones((2, 3, 3, 3), "f4")})
    options = "--model m.onnx --json"
    _, line, _ = cli("build", photos, "-o set --scale 1/255 --format npy", options).json["next"]
    cli(words_of(line)[1:])
    assert Path("int8.onnx").exists()
    assert "quantize" not in cli("build", photos, "-o pixels", options).out
