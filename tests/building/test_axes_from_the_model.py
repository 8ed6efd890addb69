"""Where a model knows what an array's axes mean, they are not guessed."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from drawing import codes, onnx_model, picture

import calibprep as cp
from calibprep.evaluation.data import open_batches
from calibprep.models.model import load_model

IMAGE = np.float32(picture(0, 16, 16) / 255).transpose(2, 0, 1)


def ones(*shape):
    return np.ones(shape, "f4")


def model_with_state(shape, layout):
    order = [0, 1, 2, 3] if layout == "nchw" else [0, 3, 1, 2]
    nodes = [("Transpose", ["state"], "a", {"perm": order}), ("Conv", ["a", "w"], "out", {})]
    weights = {"w": ones(2, shape[0 if layout == "nchw" else 2], 1, 1)}
    return onnx_model("m.onnx", {"image": [1, 3, 16, 16], "state": [1, *shape]}, nodes, weights)


@pytest.mark.parametrize("door", ["transform", "iterable", "npz", "set", "constant"])
@pytest.mark.parametrize(
    ("shape", "layout"), [((16, 5, 8), "nchw"), ((8, 5, 4), "nchw"), ((3, 8, 16), "nhwc")]
)
def test_a_second_input_is_stored_in_the_targets_layout(photos, door, shape, layout):
    state = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    sample = {"image": IMAGE, "state": state}
    options = {"model": model_with_state(shape, layout), "target": "qnn"}
    if door == "transform":
        result = cp.build(photos, "out", lambda image: sample, count=1, **options)
    elif door == "constant":
        result = cp.convert([IMAGE], "out", extra={"state": state}, **options)
    else:
        np.savez("in.npz", image=[IMAGE], state=[state])
        cp.convert([sample], "set")
        data = {"iterable": [sample], "npz": "in.npz", "set": "set"}[door]
        result = cp.convert(data, "out", **options)
    channels_last = state.transpose(1, 2, 0) if layout == "nchw" else state
    assert np.array_equal(np.fromfile("out/000000_1.raw", "f4"), channels_last.ravel())
    assert np.array_equal(cp.BatchStream("out")[0]["state"], [state])
    assert "ambiguous-axes" not in codes(result.warnings)


def test_a_layout_that_nothing_shows_is_named_as_a_guess():
    sample = {"image": IMAGE, "state": ones(16, 5, 8)}
    assert "ambiguous-axes" not in codes(cp.convert([sample], "plain").warnings)
    warnings = cp.convert([sample], "out", target="qnn").warnings
    (guess,) = (problem for problem in warnings if problem.code == "ambiguous-axes")
    assert "state is 16x5x8" in guess.message and "taken for NHWC" in guess.message


@pytest.mark.parametrize("door", ["recipe", "transform", "files", "photos"])
@pytest.mark.parametrize("shape", [[3, 16, 16], [16, 16, 3], ["h", "w", 3], [1, 16, 16]], ids=str)
def test_an_image_with_no_batch_axis(photos, cli, door, shape):
    is_last, channels = shape[2] == 3, 1 if shape[0] == 1 else 3
    nodes = [
        ("Unsqueeze", ["x", "at"], "a", {}),
        ("Transpose", ["a"], "b", {"perm": [0, 3, 1, 2] if is_last else [0, 1, 2, 3]}),
        ("Conv", ["b", "w"], "out", {}),
    ]
    onnx_model("m.onnx", {"x": shape}, nodes, {"at": np.int64([0]), "w": ones(2, channels, 1, 1)})
    form = {"layout": "nhwc" if is_last else "nchw", "channels": "rgb" if channels == 3 else "gray"}
    recipe = cp.Recipe(width=16, height=16, scale=1, **form)
    expected = [recipe.apply(path) for path in sorted(photos.iterdir())]
    if door == "recipe":
        cli("build", photos, "-o set --model m.onnx --size 16 --scale 1 --select first")
    elif door == "transform":
        turns = iter(expected[n] for n in range(12) for _ in range(2 if n < 8 else 1))
        cp.build(photos, "set", lambda image: next(turns), model="m.onnx", select="first")
    elif door == "files":
        Path("set").mkdir()
        for number, tensor in enumerate(expected):
            np.save(f"set/{number}.npy", tensor)
    data, given = (photos, recipe) if door == "photos" else ("set", None)
    fed = [feed["x"] for feed in open_batches(load_model("m.onnx"), data, recipe=given).feeds()]
    assert {each.shape for each in fed} == {recipe.shape}
    assert sorted(each.tobytes() for each in fed) == sorted(each.tobytes() for each in expected)


@pytest.mark.parametrize("batch", [1, 2, 4, "n"])
@pytest.mark.parametrize(("shape", "given"), [([], 0.5), ([1], 0.5), ([2], (0.5, 2))], ids=str)
def test_a_constant_with_no_batch_axis(photos, batch, shape, given):
    nodes = [("ReduceSum", ["extra"], "sum", {"keepdims": 0}), ("Mul", ["x", "sum"], "out", {})]
    model = onnx_model("m.onnx", {"x": [batch, 3, 16, 16], "extra": shape}, nodes)
    recipe = cp.Recipe(width=16, height=16, scale=1)
    cp.build(photos, "set", recipe, model=model, extra={"extra": given})
    cp.convert("set", "again", model=model)
    assert cp.validate("again", model=model).ok
    feed = open_batches(load_model(model), "again")[0].feed
    (out,) = onnxruntime.InferenceSession(str(model)).run(None, feed)
    assert np.allclose(out, feed["x"] * np.sum(given))


def test_grey_tensors_do_not_suit_a_colour_model_of_any_size():
    np.save("in.npy", IMAGE[:, None])
    model = onnx_model("m.onnx", {"x": ["n", 3, "h", "w"]})
    assert "wrong-shape" in codes(cp.validate("in.npy", model=model).problems)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("{}.npy", "convert out -o set --scale 1/255"),
        ("{}.npy", "convert out -o set --model m.onnx"),
        ("{}.npy", "validate out --model m.onnx"),
        ("Result_{}/scores.raw", "validate out"),
        ("Result_{}/scores.raw", "convert out -o set --preset yolov8"),
    ],
)
def test_saved_outputs_are_refused_as_calibration_data(cli, name, command):
    nodes = [("Flatten", ["x"], "out", {})]
    onnx_model("m.onnx", {"x": [1, 3, 16, 16]}, nodes)
    for number, scores in enumerate(np.random.default_rng(0).random((4, 1, 768), "f4")):
        path = Path("out", name.format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, scores) if path.suffix == ".npy" else scores.tofile(path)
    status, out, err = cli(command, status=None)
    assert status and "gray" not in out + err


def test_a_stack_of_grey_images_is_still_told_how_to_get_values(cli):
    np.save("in.npy", [picture(seed, 20, 16)[..., 0] for seed in range(6)])
    assert "--channels gray" in cli("convert in.npy -o set --scale 1/255", status=2).err


@pytest.mark.parametrize(
    "inputs",
    [
        {"left": [1, 3, 16, 16], "right": [1, 3, 16, 16]},
        {"pair": [1, 6, 16, 16]},
        {"rgbd": [1, 16, 16, 4]},
        {"y": ("uint8", [1, 16, 16, 1]), "uv": ("uint8", [1, 8, 8, 2])},
        {"nv12": ("uint8", [1, 384])},
    ],
    ids=" ".join,
)
def test_a_model_that_no_recipe_feeds_is_sent_to_convert(photos, cli, inputs):
    onnx_model("m.onnx", inputs)
    printed = cli("build", photos, "-o set --model m.onnx --scale 1", status=2).err
    assert "`calibprep convert`" in printed
