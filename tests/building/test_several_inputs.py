from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import codes, input_scale, manifest_of, onnx_model, picture, sources_of
from PIL import Image

import calibprep as cp
from calibprep import feeders

LEFT = np.float32([picture(seed, 12, 8).transpose(2, 0, 1) for seed in range(6)]) / 255
RIGHT = LEFT[..., ::-1] / 2
PAIRS = [{"left": left, "right/in:0": right} for left, right in zip(LEFT, RIGHT, strict=True)]


@pytest.fixture
def detector():
    return onnx_model("m.onnx", {"sizes": ("int32", [1, 2]), "x": [1, 3, 8, 12]})


def lines():
    return [line.split(" ") for line in Path("set/list.txt").read_text().splitlines()]


@pytest.mark.parametrize(
    "target", [None, "modelopt", "onnx2tf", "rknn", "qnn", "qairt", "trtexec", "onnx-test-data"]
)
def test_each_form_streams_back_and_validates(target):
    cp.convert(PAIRS, "set", target=target)
    (batch,) = cp.BatchStream("set", 6)
    assert list(batch) == ["left", "right/in:0"] and cp.validate("set").ok
    assert np.array_equal(batch["left"], LEFT) and np.array_equal(batch["right/in:0"], RIGHT)
    last = sorted(p for p in Path("set").rglob("*.*") if p.stem not in ("list", "manifest"))[-1]
    damaged = bytearray(last.read_bytes())
    damaged[len(damaged) * 3 // 4] ^= 1
    last.write_bytes(damaged)
    assert "checksum-mismatch" in codes(cp.validate("set").problems)
    with pytest.raises(cp.CalibprepError, match="changed since"):
        list(cp.BatchStream("set"))


def test_modelopt_gets_one_npz_which_converts_back():
    cp.convert(PAIRS, "set", target="modelopt")
    arrays = dict(np.load("set/calibration.npz"))
    assert np.array_equal(arrays["left"], LEFT) and np.array_equal(arrays["right/in:0"], RIGHT)
    np.savez_compressed("theirs.npz", left=LEFT, sizes=np.arange(12).reshape(6, 2))
    cp.convert("theirs.npz", "set", force=True)
    assert cp.BatchStream("set", 2)[1]["sizes"].tolist() == [[4, 5], [6, 7]]


def test_qualcomm_and_onnx_test_data():
    cp.convert(PAIRS, "set", target="qnn")
    name, path = lines()[4][1].split(":=")
    assert name == "right/in:0" and Path(path).read_bytes() == RIGHT[4].transpose(1, 2, 0).tobytes()
    cp.convert(PAIRS, "pb", target="onnx-test-data")
    stored = onnx.numpy_helper.to_array(onnx.load_tensor("pb/test_data_set_2/input_1.pb"))
    assert np.array_equal(stored, RIGHT[2:3])


def test_constants_take_their_form_and_their_place_from_the_model(photos, detector, cli):
    cli("build", photos, "-o set --model m.onnx --scale 1/255 --extra sizes=8,12 --for rknn")
    sizes, image = lines()[0]
    assert np.load(f"set/{sizes}").dtype == "int32" and np.load(f"set/{sizes}").tolist() == [
        [8, 12]
    ]
    assert Image.open(f"set/{image}").size == (12, 8)
    feed = feeders.onnxruntime_reader(cp.BatchStream("set")).get_next()
    recipe = cp.Recipe(width=12, height=8, scale=1 / 255)
    assert np.array_equal(feed["x"], [recipe.apply(photos / sources_of("set")[0])])
    assert codes(cp.validate("set", model=detector).problems) == ["few-images"]
    listing = Path("set/list.txt").read_bytes()
    cli("relist set")
    assert Path("set/list.txt").read_bytes() == listing


def test_an_unfilled_input_is_a_warning(photos, detector, cli):
    outcome = cli("build", photos, "-o set --model m.onnx --input x --scale 1 --format npy")
    assert "does not fill: sizes" in outcome.err and manifest_of("set")["format_version"] == 1
    assert codes(cp.validate("set", model=detector).problems) == ["unfilled-input"]
    cli("convert set -o both --model m.onnx --extra sizes=8,12")
    assert cp.BatchStream("both").shape == {"sizes": (1, 2), "x": (1, 3, 8, 12)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--extra sizes=1,2,3", "cannot fill"),
        ("--extra sizes=1.5,2", "cannot fill"),
        ("--extra size=1,2 --input x", "Did you mean 'sizes'"),
        ("--extra sizes", "NAME=V,V"),
        ("--extra sizes=1,2 --for hailo", "takes one input"),
        ("--extra sizes=1,2 --format ppm", "takes one input"),
    ],
)
def test_mistaken_calls(photos, detector, cli, options, words):
    assert words in cli("build", photos, "-o set --model m.onnx --scale 1", options, status=2).err


@pytest.mark.parametrize("bright", range(6))
def test_onnx_runtime_gets_every_pair_once(bright):
    from onnxruntime import quantization

    nodes = [("Conv", [name, "w"], f"{name}2", {}) for name in ("left", "right")]
    nodes.append(("Add", ["left2", "right2"], "out", {}))
    inputs = {"left": [2, 3, 8, 12], "right": [2, 3, 8, 12]}
    model = onnx_model("m.onnx", inputs, nodes, {"w": np.ones((2, 3, 1, 1), "f4")})
    gains = np.where(np.arange(6) == bright, 5, 1).astype("f4").reshape(6, 1, 1, 1)
    left, right = LEFT * gains, RIGHT * gains[::-1]
    pairs = ({"right": r, "left": l_} for l_, r in zip(left, right, strict=True))
    cp.convert(pairs, "set", target="modelopt", batch_size=2, model=model)
    reader, served = feeders.onnxruntime_reader(cp.BatchStream("set")), []
    next_feed = reader.get_next
    reader.get_next = lambda: served.append(next_feed()) or served[-1]
    quantization.quantize_static(
        model, "q.onnx", reader, activation_type=quantization.QuantType.QUInt8
    )
    assert np.array_equal(np.concatenate([feed["left"] for feed in served[:-1]]), left)
    for name, values in (("left", left), ("right", right)):
        assert input_scale(onnx.load("q.onnx"), name) * 255 == pytest.approx(values.max())


def test_ultralytics_metadata_gives_a_dynamic_input_its_size(photos, cli):
    model = onnx.load(onnx_model("m.onnx", {"images": ["n", 3, "h", "w"]}))
    onnx.helper.set_model_props(
        model, {"author": "Ultralytics", "task": "pose", "imgsz": "[24, 32]"}
    )
    onnx.save(model, "m.onnx")
    assert (
        "--preset ultralytics" in cli("build", photos, "-o implied --model m.onnx --format npy").err
    )
    assert cli("build", photos, "-o set --model m.onnx --preset yolov8").err == ""
    assert cp.BatchStream("set").shape == (1, 3, 24, 32)
    cp.Recipe(width=16, height=8, scale=1 / 255).save("r.json")
    for number, own_size in enumerate(["--recipe r.json", "--like set0"]):
        cli("build", photos, f"-o set{number} --model m.onnx", own_size)
        assert cp.BatchStream(f"set{number}").shape == (1, 3, 8, 16)


def test_an_array_that_could_fill_two_inputs_must_be_named(photos):
    model = onnx_model("m.onnx", {"left": [1, 3, 8, 12], "right": [1, 3, 8, 12], "gain": [1]})
    with pytest.raises(cp.CalibprepError, match=r"an array with no name.*--input"):
        cp.build(photos, "set", lambda image: LEFT[0], model=model, extra={"gain": 1})


def test_the_models_image_input_need_not_be_the_largest():
    rng = np.random.default_rng(0)
    shapes = {"state": [4, 30, 30], "images": [3, 32, 32]}
    cp.convert([{n: rng.random(s, "f4") for n, s in shapes.items()} for _ in range(4)], "set")
    onnx_model("m.onnx", {name: [1, *shape] for name, shape in shapes.items()})
    assert cp.validate("set", model="m.onnx").ok
    assert cp.validate("set", model="m.onnx", input="images").ok


@pytest.mark.parametrize(
    "option",
    [{"recipe": cp.Recipe(width=8, height=8)}, {"width": 8, "height": 8}, {"batch_size": 2}],
)
def test_validate_refuses_an_option_that_contradicts_the_model(photos, option):
    cp.build(photos, "set", cp.Recipe(width=16, height=16))
    onnx_model("m.onnx", {"images": [1, 3, 16, 16]})
    with pytest.raises(cp.CalibprepError, match="input"):
        cp.validate("set", model="m.onnx", **option)


def test_a_stream_from_images_has_the_models_batch_size(photos):
    model, recipe = (
        onnx_model("m.onnx", {"images": [4, 3, 8, 8]}),
        cp.Recipe(width=8, height=8, scale=1),
    )
    assert cp.BatchStream.from_images(photos, recipe, model=model).shape == (4, 3, 8, 8)
    with pytest.raises(cp.CalibprepError, match="the model's is 4"):
        cp.BatchStream.from_images(photos, recipe, 2, model=model)
