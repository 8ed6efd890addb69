"""`build` says where to cut a head, and `compare` judges the cut model against the whole one."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import codes, onnx_model, write_photos
from pairs import outputs_of, paired, random_images

import calibprep as cp
from calibprep.models import heads
from calibprep.models.model import load_model

IMAGES = random_images()


def detector(path="float.onnx", boxes="pixels"):
    """Its two last layers have results of one shape. The boxes are "pixels", or raw "offsets"."""
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(4, 3, 1, 1)).astype("f4") for name in ("wb", "ws")}
    nodes = [
        ("Conv", ["images", "wb"], "offsets", {}),
        ("Conv", ["images", "ws"], "logits", {}),
        ("Mul", ["offsets", "stride"], "pixels", {}),
        ("Sigmoid", ["logits"], "scores", {}),
        ("Concat", [boxes, "scores"], "out", {"axis": 1}),
    ]
    return onnx_model(path, {"images": [1, 3, 8, 8]}, nodes, weights | {"stride": np.float32(32)})


def cut(*ends):
    onnx.utils.extract_model(str(detector()), "cut.onnx", ["images"], list(ends))
    return "cut.onnx"


def warnings_of(target, model):
    write_photos(Path("photos"), 2)
    result = cp.build("photos", "set", target=target, model=model, scale=1 / 255)
    return [problem for problem in result.warnings if problem.code == "mixed-output"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("hailo", "--end-node-names to_offsets to_logits"),
        ("rknn", "outputs=['offsets', 'logits']"),
        ("onnx2tf", "-onimc offsets logits"),
        ("qnn", "--out_node offsets --out_node logits"),
        ("qairt", "--out_tensor_node offsets --out_tensor_node logits"),
        ("tpu-mlir", "--output_names offsets,logits"),
    ],
)
def test_build_says_where_to_cut(target, words):
    (problem,) = warnings_of(target, detector())
    assert words in problem.hint


def test_the_printed_call_writes_a_model_that_compare_takes():
    (problem,) = warnings_of("pulsar2", detector())
    exec(re.findall("`(onnx.*)`", problem.hint)[0])
    paired("float.onnx", "cut.onnx", IMAGES).assert_equal(1e-4)


@pytest.mark.parametrize(("target", "boxes"), [("rknn", "offsets"), ("tensorrt", "pixels")])
def test_small_offsets_and_tools_that_keep_a_head_in_float_get_no_warning(target, boxes):
    assert warnings_of(target, detector(boxes=boxes)) == []


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("yolo11n", [f"cv{b}.{s}/cv{b}.{s}.2" for b in "23" for s in "012"]),
        ("yolo11n_pose", [f"cv{b}.{s}/cv{b}.{s}.2" for b in "234" for s in "012"]),
        ("yolov5n", ["m.0", "m.1", "m.2"]),
        ("yolox_nano", []),
        ("mobilenet_v1", []),
    ],
)
def test_real_heads_are_cut_where_hailo_cuts_them(data, name, layers):
    graph = load_model(data / f"models/{name}.onnx").structure
    joins = heads.mixing_joins(graph)
    ends = heads.ends_before(graph, joins) if joins else []
    assert sorted(re.sub(r"^/model.\d+/|/Conv_output_0$", "", end) for end in ends) == layers


@pytest.mark.parametrize("ends", [("offsets", "logits"), ("scores", "pixels")])
@pytest.mark.parametrize("form", ["file", "function", "saved"])
def test_a_cut_is_found_by_names_or_by_values(ends, form):
    second, results = cut(*ends), outputs_of("cut.onnx", IMAGES)
    if form == "function":
        calls = iter(results)

        def second(feed):
            pairs = enumerate(next(calls).values())
            return {f"conv{number}": values.transpose(0, 2, 3, 1) for number, values in pairs}

    elif form == "saved":
        (second := Path("outputs")).mkdir()
        for sample, outputs in enumerate(results):
            for number, values in enumerate(outputs.values()):
                values.tofile(second / f"{sample}_{'ab'[number]}.raw")
    result = paired("float.onnx", second, IMAGES)
    result.assert_equal(1e-4)
    assert "ends early" in result.notes


def test_damage_before_the_cut_reaches_the_outputs():
    calls = iter(outputs_of(cut("offsets", "logits"), IMAGES))
    result = paired(
        "float.onnx", lambda _: next(calls) | {"logits": np.zeros((1, 4, 8, 8))}, IMAGES
    )
    assert all((each["out"][:, 4:] == 0.5).all() for each in result.candidate)


def test_float_never_fills_in_for_a_part_that_is_missing():
    with pytest.raises(cp.CalibprepError) as raised:
        paired(detector(), cut("logits"), IMAGES)
    assert codes([raised.value.problem]) == ["unpaired-outputs"]
