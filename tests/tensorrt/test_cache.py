"""Reading a cache, and `validate` on one."""

import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import onnx_model, picture, save
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGES, detector, random_weights, residual
from prompt import words_of

import calibprep as cp
from calibprep.tensorrt.cache import MOST_BYTES, Cache, Entry, is_cache, parse_cache
from calibprep.tensorrt.cache_checks import validate_cache

HEADER = "TRT-8502-EntropyCalibration2\n"
SOUND = HEADER + "images: 3c010a14\nonnx::Mul_1: 3d000000\n"


def found(content=None, path="x.cache", **options):
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return [f"{p.severity} {p.code}" for p in validate_cache(path, **options).problems]


def text(scales):
    return HEADER + "".join(f"{n}: {struct.pack('>f', s).hex()}\n" for n, s in scales.items())


@pytest.fixture
def scales(calib):
    return cp.calibrate(
        residual("m.onnx"), calib, "own.cache", tensorrt=8502, float_layers=0
    ).scales


def test_real_caches_are_written_back_byte_for_byte(data):
    paths = sorted(data.glob("caches/*.cache"))
    assert len(paths) == 10
    for path in paths:
        assert is_cache(path) and parse_cache(path.read_bytes(), "").to_bytes() == path.read_bytes()
        is_entropy2 = "minmax" not in path.name and "legacy" not in path.name
        assert found(path=path) == ([] if is_entropy2 else ["warning cache-algorithm"])


def test_a_real_cache_suits_its_own_model_and_no_other(data):
    path = data / "caches/5102-entropy2-retinaface.cache"
    recipe = cp.Recipe(width=320, height=320, scale=1)
    own = validate_cache(path, model=data / "models/retinaface_mnet.onnx", recipe=recipe)
    assert own.ok and "cache-missing-names" not in [problem.code for problem in own.problems]
    assert found(path=path, model=data / "models/yolox_nano.onnx") == ["error cache-other-model"]
    recipe = cp.Recipe(width=8, height=8, fit="stretch", scale=1, mean=(104, 117, 123))
    assert found(path=data / "caches/7000-entropy2-tao-frcnn.cache", recipe=recipe) == []


names = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"]), min_size=1)


@given(st.lists(st.builds(Entry, names, st.integers(0, 2**32 - 1))))
def test_any_names_and_bits_come_back(entries):
    assert parse_cache(Cache(HEADER.strip(), entries).to_bytes(), "").entries == entries


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9), st.binary(max_size=4)), max_size=4)
)
def test_changed_bytes_give_problems_or_scales(edits):
    content = bytearray(SOUND.encode())
    for place, length, new in edits:
        content[place : place + length] = new
    problems = found(bytes(content), tensorrt="8.5.2", recipe=cp.Recipe.preset("ultralytics"))
    if not problems:  # then it holds just what a plain reader finds in it
        header, *lines = bytes(content).decode(errors="surrogateescape").split("\n")
        pairs = [line.rsplit(":", 1) for line in lines if line.strip()]
        entries = [(name, int(bits, 16)) for name, bits in pairs]
        assert (
            header.endswith("-EntropyCalibration2")
            and parse_cache(bytes(content), "").entries == entries
        )


@pytest.mark.parametrize(
    ("content", "problems"),
    [
        (SOUND, []),
        (SOUND + "constant: 0\n", []),
        (SOUND.replace("8502", "8XXX"), []),
        (SOUND.replace("EntropyCalibration2", "MinMaxCalibration"), ["warning cache-algorithm"]),
        (SOUND.replace("\n", "\r\n"), ["warning cache-encoding"]),
        (SOUND.encode("utf-8-sig"), ["warning cache-encoding"]),
        (SOUND.encode("utf-16"), ["error cache-encoding"]),
        (SOUND[:-4], ["warning cache-encoding"]),
        (SOUND[:-14], ["warning cache-encoding", "warning cache-line"]),
        (SOUND + "images: 3c010a14\n", ["warning cache-repeats"]),
        (SOUND + "a: 7f800000\nb: 7fc00000\nc: bf800000\n", ["error cache-scale"] * 3),
        (HEADER + "images: 0.0078\n", ["error cache-line"]),
        (HEADER, ["error cache-empty"]),
        (SOUND.removeprefix(HEADER), ["error not-a-cache"]),
        (SOUND.replace("\n", "  \n"), ["error not-a-cache"]),
        ("images 2.64\nconv1 11.5\n", ["error not-a-cache"]),
        (json.dumps({"images": [-2.1, 2.6]}, indent=2), ["error not-a-cache"]),
    ],
)
def test_a_cache_alone(content, problems):
    assert found(content) == problems and is_cache("x.cache")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.cache", "", "is empty"),
        ("calib.table", "images 255\n", "is a table of decimal ranges"),
        ("MODEL.CACHE", '{"images": [0, 255]}', "is JSON"),
    ],
)
def test_a_file_that_only_its_name_shows_to_be_a_cache(name, content, words):
    Path(name).write_text(content)
    (problem,) = cp.validate(name).problems
    assert problem.code == "not-a-cache" and words in problem.message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("conv_param_0 " + "211.5 " * 400 + "\nconv 52.25\n", "is ncnn's table"),
        ("fc_param_0 211.5 \r\nfc 52.25\r\n", "is ncnn's table"),
        ("images 0.0078 0\nconv 0.11 127\n", "another quantizer's"),
        ("# histogram bins: 2048\n\nimages 2.64 -2.1 2.64\n", "another quantizer's"),
        ("\0\1\2 engine", "is binary"),
    ],
)
def test_other_tools_files_are_named_and_their_users_are_not_sent_to_calibrate(content, words):
    Path("model.table").write_bytes(content.encode())
    (problem,) = cp.validate("model.table").problems
    assert problem.code == "not-a-cache" and words in problem.message
    assert "ONNX Runtime" not in str(problem) and "calibrate" not in str(problem)


def test_a_model_is_no_cache_and_its_bytes_are_not_shown():
    model = onnx.load(residual("m.onnx"))
    model.producer_name, model.ir_version = "commit: 3c010a14\n", 8
    onnx.save(model, "m.onnx")
    assert not is_cache("m.onnx")
    (problem,) = cp.validate("m.onnx", tensorrt="8.5.2").problems
    assert problem.message.startswith("is a model") and "--model" in problem.hint
    assert "\\x" not in str(problem)


def test_sets_and_their_files_are_no_caches(calib):
    Path("labels.txt").write_text("a.jpg 1\nb.jpg 2\n")
    Path("numbers.txt").write_text("1\n2\n")
    cp.Recipe.preset("ultralytics").save("recipe.json")
    others = [calib, *calib.iterdir(), "labels.txt", "numbers.txt", "recipe.json", "missing"]
    assert not any(map(is_cache, others))


def test_the_size_limit():
    assert found(SOUND.ljust(MOST_BYTES + 1)) == ["error too-large"]


@pytest.mark.parametrize(
    ("written", "target", "problems"),
    [
        ("8502", "8.5.2", []),
        ("8XXX", "8.4.1", []),
        ("7103", "8.5.2", ["warning cache-version"]),
        ("8600", "10.3.0", ["error cache-version"]),
        ("100001", "10.3.0", ["warning cache-version"]),
    ],
)
def test_versions(written, target, problems):
    assert found(SOUND.replace("8502", written), tensorrt=target) == problems


@pytest.mark.parametrize(
    ("limit", "problems"),
    [
        (1, []),
        (0.7, []),
        (51.4, ["error cache-input-range"]),
        (1 / 255, ["error cache-input-range"]),
        (0.1, ["warning cache-input-range"]),
        (114.1 / 255, ["warning cache-clips-at-padding"]),
    ],
)
def test_against_a_recipe(limit, problems):
    assert found(text({"images": limit / 127}), recipe=cp.Recipe.preset("ultralytics")) == problems


def test_against_a_model(scales, calib):
    internal = {"(Unnamed Layer* 3) [Constant]_output": 0, "ONNXTRT_Broadcast_1_output": 1}
    assert found(text(scales | internal), model="m.onnx") == []
    assert found(text(scales | {"gate": 0}), model="m.onnx") == ["error cache-scale"]
    scales["renamed"] = scales.pop("active")
    wanted = ["warning cache-missing-names", "warning cache-foreign-names"]
    assert found(text(scales), model="m.onnx") == wanted
    assert found(SOUND, model="m.onnx") == ["error cache-other-model"]
    assert found(SOUND + "out: 3d000000\n", model="m.onnx") == ["error cache-other-model"]
    cp.quantize("m.onnx", calib, "q.onnx")
    assert found(text(scales), model="q.onnx") == ["error model-quantized"]
    mixed = cp.calibrate(detector("d.onnx"), calib, "d.cache", tensorrt=8502, float_layers=0).scales
    assert found(text(mixed), model="d.onnx") == ["warning mixed-output"]


def test_against_a_set(scales, calib):
    assert found(text(scales), model="m.onnx", against=calib) == []
    np.save("pixels.npy", np.concatenate(list(cp.BatchStream(calib))) * 255)
    assert found(model="m.onnx", against="pixels.npy") == ["error cache-ranges"]
    wider = {name: scale * (1 if name == "images" else 1.6) for name, scale in scales.items()}
    assert found(text(wider), model="m.onnx", against=calib) == ["warning cache-ranges"]
    with pytest.raises(cp.CalibprepError, match="--model"):
        found(against=calib)


def clipped(scales, model, calib):
    Path("x.cache").write_text(text(scales))
    problems = validate_cache("x.cache", model=model, against=calib).problems
    return [p.message.split("'")[1] for p in problems if p.code == "cache-clips"]


def test_a_range_that_cuts_off_much_is_reported(calib):
    """Few scores are large, so clipping them touches hardly any value, and ruins the answers."""
    pixels = np.concatenate(list(cp.BatchStream(calib))).sum(axis=1)
    weights = {"w": np.full((1, 3, 1, 1), 100, "f4"), "b": np.float32([-100 * pixels.max() + 3])}
    nodes = [
        ("Relu", ["images"], "a", {}),
        ("Relu", ["a"], "c", {}),
        ("Conv", ["c", "w", "b"], "logits", {}),
        ("Sigmoid", ["logits"], "out", {}),
    ]
    onnx_model("m.onnx", IMAGES, nodes, weights)
    scales = dict.fromkeys(["images", "a", "c", "out"], 1 / 127) | {"logits": 12 / 127}
    assert clipped(scales, "m.onnx", calib) == []  # nothing below -12 tells scores apart
    assert (pixels > pixels.max() - 0.1).mean() < 0.01
    assert clipped(scales | {"out": 0.002 / 127}, "m.onnx", calib) == ["out"]
    assert clipped(scales | {"out": 0.8 / 127}, "m.onnx", calib) == []


def test_the_worst_clipping_comes_first(scales, calib):
    cut = {"images": 0.3 / 127, "sum": scales["sum"] / 100}
    assert clipped(scales | cut, "m.onnx", calib) == ["sum", "images"]


def test_against_photos(scales, calib, photos, cli):
    recipe = cp.Recipe.load(calib)
    assert found(path="own.cache", model="m.onnx", against=photos, recipe=recipe) == []
    command = ["validate", "own.cache", "--model", "m.onnx", "--against", photos]
    assert "cache-ranges" in cli(command, "--preset yolox", status=1).out
    assert "--preset" in cli(command, status=2).err


def test_the_repair_for_a_faulty_set_has_the_given_recipe(scales, cli):
    for number in range(4):
        save(picture(number, 32, 32 if number else 40), f"old/{number}.ppm")
    command = "validate own.cache --model m.onnx --against old --preset torchvision --json"
    words = words_of(cli(command, status=1).json["repair"])
    cli(words[1:])
    repaired = cp.Recipe.load(words[words.index("-o") + 1])
    assert repaired == cp.Recipe.preset("torchvision", width=32, height=32)


def test_our_own_cache_is_tied_to_its_model_and_its_set(calib, photos):
    cp.calibrate(residual("m.onnx"), calib, "x.cache", tensorrt=8502, exclude="to_stem")
    assert found(model="m.onnx", against=calib) == []
    assert found(recipe=cp.Recipe(width=32, height=32, scale=1)) == ["error cache-input-range"]
    cp.build(photos, "fewer", cp.Recipe.load(calib), count=11)
    assert found(model="m.onnx", against="fewer") == ["warning stale-cache"]
    model = onnx.load("m.onnx")
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[4:] + bytes(4)
    onnx.save(model, "m.onnx")
    assert found(model="m.onnx") == ["error stale-cache"]
    assert found(Path("x.cache").read_text().replace("8502", "8601")) == ["warning cache-record"]
    Path("x.cache.calibprep.json").write_text("{")
    assert found() == ["warning cache-record"]


def test_the_command_takes_the_recipe_from_the_set(scales, calib, cli):
    Path("x.cache").write_text(text(scales | {"images": 255 / 127}))
    assert (
        "cache-input-range" in cli("validate x.cache --model m.onnx --against", calib, status=1).out
    )


@pytest.mark.parametrize("other", [[1, 1], [1, 8, 32, 32]])
def test_a_recipe_is_held_against_the_image_and_no_other_input(calib, other):
    nodes = [("Conv", ["images", "w"], "maps", {}), ("Mul", ["maps", "other"], "out", {})]
    onnx_model("m.onnx", {"other": other} | IMAGES, nodes, random_weights(w=(8, 3, 1, 1)))
    stream = cp.BatchStream(calib)
    cp.convert(({"other": np.full(other, 640, "f4"), "images": each} for each in stream), "set")
    cp.calibrate("m.onnx", "set", "x.cache", tensorrt=8502)
    assert found(recipe=stream.recipe) == found(recipe=stream.recipe, model="m.onnx") == []


def test_messages_name_what_is_really_wrong(calib):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(residual("m.onnx")), "m.onnx", **external)
    cp.calibrate("m.onnx", calib, "x.cache", tensorrt=8502)
    Path("weights").unlink()
    with pytest.raises(cp.CalibprepError, match="weights: no such file"):
        found(model="m.onnx")
    with pytest.raises(cp.CalibprepError, match="For a set, leave out --tensorrt"):
        cp.validate(calib, tensorrt=8502)
