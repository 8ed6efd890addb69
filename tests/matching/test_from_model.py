"""What a float model shows of its own recipe: to `match`, and as `recipe-doubtful`."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import codes, onnx_model, picture, save

import calibprep as cp

COLOURS = np.array(list(itertools.permutations((60, 130, 200))), "f4")  # RGB, one for each class
WRONG_SCALE = "--fit stretch --scale 1/255"


@pytest.fixture(autouse=True)
def colour_model(in_own_folder):
    """It names the nearest colour of a photo in RGB and 0..255. Each class has a folder of four."""
    for number in range(24):
        tint = COLOURS[number % 6] + (picture(number, 64, 48) - 128.0) / 3
        save(tint.clip(0, 255).astype(np.uint8), f"classes/{number % 6}/{number}.png")
        save(tint.clip(0, 255).astype(np.uint8), f"photos/{number}.png")
    nodes = [
        ("GlobalAveragePool", ["images"], "mean", {}),
        ("Flatten", ["mean"], "row", {}),
        ("Gemm", ["row", "weights", "bias"], "logits", {}),
        ("Softmax", ["logits"], "out", {}),
    ]
    weights = {"weights": 2 * COLOURS.T / 2000, "bias": -(COLOURS**2).sum(axis=1) / 2000}
    onnx_model("m.onnx", {"images": [1, 3, 32, 32]}, nodes, weights)


def values_of(candidate):
    return tuple(candidate["recipe"][name] for name in ("channels", "scale", "mean", "std"))


RIGHT = ("rgb", 1, [0, 0, 0], [1, 1, 1])


def test_without_labels_it_gives_evidence_and_says_so(cli):
    candidates = cli("match m.onnx photos --json").json["candidates"]
    assert RIGHT in [values_of(each) for each in candidates if each["tied"]]
    assert all(each["recipe"]["scale"] == 1 for each in candidates if each["tied"])
    scores = [each["score"] for each in candidates]
    assert len(scores) == 10 and scores == sorted(scores, reverse=True)
    text = cli("match m.onnx photos -o recipe.json").out
    assert "evidence and not proof" in text and "was assumed" in text and "cannot tell" in text
    assert cp.Recipe.load("recipe.json").shape == (3, 32, 32)


def test_labels_settle_the_order_of_channels_and_try_each_fit(cli):
    found = cli("match m.onnx classes --json").json
    best, *others = found["candidates"]
    assert (found["metric"], best["score"], values_of(best)) == ("top-1", 100, RIGHT)
    assert {each["recipe"]["fit"] for each in others} == {"letterbox", "stretch", "crop"}
    assert not any(each["tied"] for each in others if each["recipe"]["channels"] == "bgr")


def test_a_count_under_the_batch_size_takes_one_batch(cli):
    model = onnx.load("m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    model.graph.output[0].ClearField("type")
    onnx.save(model, "m.onnx")
    assert cli("match m.onnx classes --count 2 --json").json["samples"] == 4


def test_the_next_step_is_named_and_a_recipe_may_be_written_again(cli):
    assert "Next: add -o recipe.json" in cli("match m.onnx classes --count 6").out
    for _ in range(2):
        assert "--recipe" in cli("match m.onnx classes --count 6 -o classes/recipe.json").out


def test_labels_of_other_classes_are_said_to_be_unused(cli):
    Path("list.txt").write_text("".join(f"photos/{number}.png 50\n" for number in range(24)))
    found = cli("match m.onnx list.txt --json").json
    assert found["basis"] == "consistency"
    assert [each["code"] for each in found["problems"]] == ["labels-unused"]


def test_metadata_comes_first(cli):
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "classify"})
    onnx.save(model, "m.onnx")
    assert "metadata settles" in cli("match m.onnx photos -o recipe.json").out
    expected = cp.Recipe.preset("ultralytics-classify", width=32, height=32)
    assert cp.Recipe.load("recipe.json") == expected


def test_one_scene_shows_nothing(cli):
    for number in range(12):
        save(picture(0, 64, 48) // 2 + 8 * number, f"scene/{number}.png")
    assert "No recipe stands out" in cli("match m.onnx scene -o recipe.json", status=1).out
    assert not Path("recipe.json").exists()
    assert "recipe-doubtful" not in cli("compare m.onnx m.onnx scene", WRONG_SCALE).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("m.onnx", "needs photos"),
        ("m.onnx photos --against calib", "only for a photo and its tensor"),
        ("photos/0.png t.npy --size 32", "only for a model"),
        ("m.onnx photos --size 64", "the model's is 32x32"),
        ("m.onnx photos --task embedding", "match PHOTO TENSOR"),
        ("m.onnx photos -o m.onnx", "is an input"),
        ("m.onnx photos -o photos/0.png", "not replaced"),
        ("m.pt photos", "ONNX"),
        ("photos m.onnx", "no such model file"),
        ("free.onnx photos", "Give --size"),
        ("free.onnx photos --size 16", "--decode"),
    ],
)
def test_a_mistaken_call_says_why(cli, arguments, words):
    onnx_model("free.onnx", {"images": [1, 3, "height", "width"]})
    Path("m.pt").write_text("weights")
    assert words in cli("match", arguments, status=2).err


@pytest.mark.parametrize(
    "command",
    [
        "compare m.onnx m.onnx photos",
        "quantize m.onnx photos -o int8.onnx",
        "calibrate m.onnx photos -o m.cache --tensorrt 8.5.2",
    ],
)
def test_each_command_doubts_wrong_values_and_names_better_ones(cli, command):
    problems = cli(command, WRONG_SCALE, "--json").json["problems"]
    (doubt,) = [each for each in problems if each["code"] == "recipe-doubtful"]
    assert "--scale 1 " in doubt["message"].partition(" than ")[0]
    assert not [p for p in problems[: problems.index(doubt)] if p["code"].startswith("int8-")]
    outcome = cli(command, "--fit stretch --scale 1")
    assert "recipe-doubtful" not in outcome.err and "wrong recipe" not in outcome.out


def test_the_recipe_is_never_changed_and_a_transform_is_not_doubted(cli):
    cli("calibrate m.onnx photos -o m.cache --tensorrt 8.5.2 --float-layers 0", WRONG_SCALE)
    scale = Path("m.cache").read_text().partition("images: ")[2][:8]
    assert 127 * np.frombuffer(bytes.fromhex(scale), ">f4")[0] <= 1

    def transform(image):
        return np.asarray(image.resize((32, 32)), "f4").transpose(2, 0, 1) / 255

    result = cp.compare("m.onnx", "m.onnx", "photos", transform=transform)
    assert "recipe-doubtful" not in codes(result.problems)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "photos", "right", "wrong", "named"),
    [
        ("yolox_nano", "coco/images", "--preset yolox", "--preset yolov8", "--scale 1 "),
        ("mobilenet_v1", "imagenet/images", "--scale 2/255 --mean 1", "--scale 1", "/255 "),
    ],
)
def test_real_models_give_a_mistake_of_scale_away(cli, data, name, photos, right, wrong, named):
    command = ["compare", *[data / f"models/{name}.onnx"] * 2, data / photos, "--count 32"]
    assert "recipe-doubtful" not in cli(*command, right).err
    assert named in cli(*command, wrong).err.partition("[recipe-doubtful]")[2].partition("than")[0]
