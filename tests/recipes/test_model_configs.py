"""DeepStream's kinds of config, and the less usual settings of timm and Hugging Face."""

import json
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawing import picture
from PIL import Image
from saving import every_saved_form

import calibprep as cp
from calibprep.recipes import canvas
from calibprep.recipes.configs import read_config
from calibprep.recipes.recipe import format_version_of

PREPROCESS = """[property]
  network-input-order=1
network-input-shape= 8;48;64;3
network-color-format=1  # BGR
[user-configs]
pixel-normalization-factor=0.0078125
offsets=128;127;126
"""
PREPROCESS_YAML = """shared: &shared
  network-color-format: 1
property:
  <<: *shared
  network-input-order: 1
  network-input-shape: 8;48;64;3
user-configs: {pixel-normalization-factor: 0.0078125, offsets: [128, 127, 126]}
"""
NVINFER = "[property]\nnet-scale-factor=1\ninfer-dims=3;8;8\n"


def load(content, name="config"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp.CalibprepWarning)
        return cp.Recipe.load(name)


@every_saved_form
@pytest.mark.parametrize("text", [PREPROCESS, PREPROCESS_YAML], ids=["key file", "yaml"])
def test_nvdspreprocess_gives_its_own_scale(saved, text):
    Path("config").write_bytes(saved(text))
    with pytest.warns(cp.CalibprepWarning, match="scaler"):
        tensor = cp.Recipe.load("config").apply(np.full((9, 9, 3), (10, 20, 30), np.uint8))
    assert tensor.shape == (48, 64, 3)
    assert (tensor[0, 0] * 128).tolist() == [30 - 128, 20 - 127, 10 - 126]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[property]\nenable=1\nconfig-width=1280\n", "names no model and no preprocessing"),
        ("property:\n  output-width: 960\n", "names no model and no preprocessing"),
        ("[application]\n[primary-gie]\nconfig-file=yolo.txt\n", "deepstream-app.*yolo.txt"),
        ("primary-gie:\n  config-file-path: yolo.yml\n", "deepstream-app.*yolo.yml"),
        ("# Triton\ninfer_config {\n  unique_id: 1\n}\n", "nvinferserver"),
        ("[property]\nnetwork-input-shape=1;3;8;8\n", "no pixel-normalization-factor"),
        (PREPROCESS.replace("8;48", "8;16;48"), "one image"),
        (NVINFER + "model-color-format=2", "count of 1, as the colour format is gray"),
        (NVINFER.replace("3;8", "1;8"), "count of 3, as the colour format is rgb"),
        (NVINFER + "offsets 1;2;3\n", "expected key=value"),
        ("[net]\nwidth=416\n", "holds no recipe"),
        ("hello there", "holds no recipe"),
    ],
    ids=lambda text: text[:24],
)
def test_other_kinds_are_refused_by_name(text, words):
    with pytest.raises(cp.CalibprepError, match=words):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        NVINFER + "process-mode=2\n",
        PREPROCESS.replace("[property]", "[property]\nprocess-on-frame=0"),
        PREPROCESS + "[group-0]\nprocess-on-roi=1\n",
    ],
    ids=["secondary", "objects", "regions"],
)
def test_a_model_that_sees_crops_is_said_to(text):
    Path("config").write_text(text)
    assert "--boxes" in str(read_config("config")[1][-1])


def test_old_mac_line_ends_and_no_break_spaces_do_not_matter():
    pasted = PREPROCESS_YAML.replace(": ", ":\xa0")
    Path("pasted").write_bytes(pasted.encode())
    Path("mac").write_bytes(PREPROCESS.replace("\n", "\r").encode())
    assert read_config("pasted")[0] == read_config("mac")[0]


@pytest.mark.parametrize("number", range(7))
def test_every_scaling_filter_is_read(number):
    assert load(f"{NVINFER}scaling-filter={number}").shape == (3, 8, 8)


def test_a_processor_config_is_preferred_as_transformers_5_does():
    Path("model").mkdir()
    Path("model/preprocessor_config.json").write_text('{"image_mean": 0.5}')
    nested = {"image_processor": {"image_processor_type": "CLIPImageProcessor"}}
    assert load(nested, "model/processor_config.json") == cp.Recipe.preset("clip")
    assert cp.Recipe.load("model") == cp.Recipe.preset("clip")


def test_clip_with_use_square_size_stretches():
    config = {"image_processor_type": "CLIPImageProcessor", "use_square_size": True}
    assert load(config).fit == "stretch"


def test_rt_detr_pads_nothing_at_a_fixed_size():
    config = {"image_processor_type": "RTDetrImageProcessor", "do_pad": True, "pad_size": None}
    assert load(config) == cp.Recipe.preset("rtdetr")
    with pytest.raises(cp.CalibprepError, match="do_pad"):
        load(config | {"pad_size": {"height": 800, "width": 800}})


def test_a_crop_pct_over_1_pads_as_torchvision_does():
    """The short side becomes floor(64 / 1.15) = 55, and the centre crop pads it with 4 and 5."""
    recipe = load({"input_size": [3, 64, 64], "crop_pct": 1.15, "mean": [0] * 3, "std": [1] * 3})
    photo, expected = picture(0, 200, 100), np.zeros((64, 64, 3))
    expected[4:59] = np.asarray(Image.fromarray(photo).resize((110, 55), Image.BICUBIC))[:, 23:87]
    assert np.allclose(recipe.apply(photo).transpose(1, 2, 0) * 255, expected, atol=1e-3)
    assert format_version_of(recipe) == 2


@pytest.mark.parametrize(("name", "code"), [("cubic", cv2.INTER_CUBIC), ("area", cv2.INTER_AREA)])
def test_opencv_filters_are_opencvs_own(name, code, monkeypatch):
    recipe = cp.Recipe(width=40, height=30, fit="stretch", layout="nhwc", filter=f"opencv-{name}")
    for photo in (picture(0, 211, 131), picture(0, 20, 17)):
        assert np.array_equal(recipe.apply(photo), cv2.resize(photo, (40, 30), interpolation=code))
    recipe.save("r.json")
    assert json.loads(Path("r.json").read_text())["format_version"] == 2
    assert cp.Recipe.load("r.json") == recipe
    monkeypatch.setattr(canvas, "opencv", lambda: None)
    with pytest.raises(cp.CalibprepError, match=r"needs cv2.*opencv-python-headless"):
        recipe.apply(photo)
