"""What takes a cache to an engine: trtexec's command, and the lines for DeepStream."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from drawing import onnx_model, picture

import calibprep as cp
from calibprep.models.model import load_model
from calibprep.targets import tensorrt

FED = {"images": (1, 3, 16, 20), "sizes": (1, 2), "gain": ()}


def command(version="8.5.2", images=FED["images"]):
    inputs = {name: list(shape) for name, shape in (FED | {"images": images}).items()}
    shapes = tensorrt.dynamic_shapes(load_model(onnx_model("m.onnx", inputs)).graph, FED)
    number = tensorrt.version_number(version)
    return shlex.split(tensorrt.command_for_cache("m.onnx", "m.cache", shapes, number))


def test_shapes_are_given_for_every_input_or_for_none():
    every = "--shapes=images:1x3x16x20,sizes:1x2,gain:scalar"
    assert every in command(images=(1, 3, "h", "w"))
    assert not [word for word in command() if word.startswith("--shapes")]


@pytest.mark.parametrize(
    ("version", "is_given"),
    [("7.1.3", True), ("8.0.1", True), ("8.2.1", True), ("8.4.1", False), ("10.3.0", False)],
)
def test_old_versions_get_a_workspace(version, is_given):
    assert ("--workspace=1024" in command(version)) == is_given


def lines_for(recipe, batch_size=1):
    return tensorrt.config_lines("a/m.onnx", "b/m.cache", (batch_size, *recipe.shape), recipe)


def settings(lines):
    return dict(line.split("=") for line in lines if not line.startswith("#"))


def test_the_config_is_complete():
    recipe = cp.Recipe(width=20, height=16, channels="bgr", scale=2 / 255, mean=(1, 0.5, 0))
    assert settings(lines_for(recipe, batch_size=4)) == {
        "onnx-file": "m.onnx",
        "int8-calib-file": "m.cache",
        "network-mode": "1",
        "model-engine-file": "m.engine",
        "batch-size": "4",
        "infer-dims": "3;16;20",
        "net-scale-factor": "0.00784313725",
        "offsets": "127.5;63.75;0.0",
        "model-color-format": "1",
        "maintain-aspect-ratio": "1",
        "symmetric-padding": "1",
    }
    assert "--saveEngine=m.engine" in command()


@pytest.mark.parametrize(
    "fields",
    [{"anchor": "top-left"}, {"fit": "stretch", "layout": "nhwc"}, {"channels": "gray"}],
)
def test_the_config_reads_back_as_the_recipe(fields):
    recipe = cp.Recipe(width=20, height=16, scale=1 / 255, mean=0.4, std=0.2, **fields)
    Path("config.txt").write_text("\n".join(["[property]", *lines_for(recipe)]))
    with pytest.warns(cp.CalibprepWarning, match="scaler"):
        read = cp.Recipe.load("config.txt", filter=recipe.filter)
    photo = picture(0, 40, 20)
    assert np.allclose(read.apply(photo), recipe.apply(photo), atol=1e-5)


def test_the_target_prints_the_same_preprocessing(photos, cli):
    lines = cli("build", photos, "-o set --for deepstream-yolo --preset yolox --json").json["next"]
    own = lines_for(cp.Recipe.load("set"))
    shared = [line for line in own[own.index("batch-size=1") + 1 :] if not line.startswith("#")]
    assert len(shared) == 6 and set(shared) <= set(lines)


@pytest.mark.parametrize(
    ("preset", "words", "has_scale"),
    [("torchvision", "one scale for all channels", False), ("ultralytics", "pads with 0", True)],
)
def test_what_nvinfer_cannot_do_is_said(preset, words, has_scale):
    lines = lines_for(cp.Recipe.preset(preset))
    assert any(line.startswith("#") and words in line for line in lines)
    assert ("net-scale-factor" in settings(lines)) == has_scale


def test_values_that_are_not_known_are_not_guessed():
    lines = tensorrt.config_lines("m.onnx", "m.cache", (1, 16, 20, 3), None)
    assert settings(lines)["infer-dims"] == "3;16;20" and "net-scale-factor" in lines[-1]
    assert "net-scale-factor" not in settings(lines)
    assert "infer-dims" not in settings(tensorrt.config_lines("m.onnx", "m.cache", (1, 9), None))
