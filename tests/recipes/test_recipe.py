import hashlib
import json
import platform
from dataclasses import replace

import numpy as np
import pytest
from drawing import HAS_PILLOW_13, picture, save
from PIL import Image

import calibprep as cp
from calibprep.recipes import canvas as resampling
from calibprep.recipes.description import differences
from calibprep.recipes.presets import PRESETS, doubts
from calibprep.recipes.recipe import plain_pixels, values_of


def test_the_default_is_a_centred_bilinear_letterbox_on_black():
    pixels, expected = picture(0, 40, 20), Image.new("RGB", (60, 50))
    expected.paste(Image.fromarray(pixels).resize((60, 30), Image.BILINEAR), (0, 10))
    tensor = cp.Recipe(width=60, height=50).apply(pixels)
    assert tensor.dtype == np.uint8
    assert np.array_equal(tensor, np.asarray(expected).transpose(2, 0, 1))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 1e-6), ("float16", 4e-3)])
def test_values_follow_the_formula_in_the_channels_order(layout, dtype, allowed):
    pixels, mean, std = picture(1, 20, 10), (0.1, 0.2, 0.3), (0.5, 0.4, 0.3)
    values = {"scale": "1/255", "mean": mean, "std": std, "dtype": dtype}
    tensor = cp.Recipe(width=20, height=10, channels="bgr", layout=layout, **values).apply(pixels)
    expected = (pixels[..., ::-1] / 255 - mean) / std
    assert tensor.dtype == dtype and tensor.flags.c_contiguous
    assert (
        np.abs((tensor.transpose(1, 2, 0) if layout == "nchw" else tensor) - expected).max()
        < allowed
    )


def test_grey_is_pillows():
    pixels = picture(2, 20, 10)
    tensor = cp.Recipe(width=20, height=10, channels="gray").apply(pixels)
    assert np.array_equal(tensor, [np.asarray(Image.fromarray(pixels).convert("L"))])


def test_one_fill_number_is_grey_not_dark_red():
    tensor = cp.Recipe(width=50, height=50, fill=114).apply(picture(0))
    assert tensor[:, 0, 0].tolist() == [114, 114, 114]


def test_draft_decodes_a_jpeg_at_a_smaller_scale():
    path = save(picture(3, 800, 400), "large.jpg")
    with Image.open(path) as image:
        full = np.asarray(image.resize((100, 50), Image.BILINEAR))
    with Image.open(path) as image:
        image.draft("RGB", (100, 50))
        eighth = np.asarray(image)
    recipe = cp.Recipe(width=100, height=50, layout="nhwc")
    assert np.array_equal(recipe.apply(path), eighth)
    assert np.array_equal(replace(recipe, draft=False).apply(path), full)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dtype": "float32"}, "never guessed"),
        ({"mean": 0.5}, "never guessed"),
        ({"dtype": "uint8", "scale": 0.5}, "plain pixels"),
        ({"width": 0}, "from 1 to 16,384"),
        ({"height": 16_385}, "from 1 to 16,384"),
        ({"width": 3.5}, "whole number"),
        ({"fit": "leterbox"}, "Did you mean 'letterbox'"),
        ({"fill": 256}, "0 to 255"),
        ({"scale": "1/0"}, "expected a number"),
        ({"scale": float("nan")}, "expected a number"),
        ({"scale": 1, "std": 0}, "above 0"),
        ({"scale": 1, "mean": (1, 2)}, "1 or 3"),
        ({"scale": 1000, "dtype": "float16"}, "cannot hold"),
        ({"source_range": (5, 1)}, "LOW below HIGH"),
    ],
)
def test_bad_fields_are_refused(fields, words):
    with pytest.raises(cp.CalibprepError, match=words):
        cp.Recipe(**{"width": 8, "height": 8, **fields})


@pytest.mark.parametrize(
    "image", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), None, "no.jpg"]
)
def test_apply_refuses_what_is_no_image(image):
    with pytest.raises(cp.CalibprepError):
        cp.Recipe(width=8, height=8).apply(image)


@pytest.mark.parametrize("name", PRESETS)
def test_a_saved_recipe_loads_equal_and_raises_no_doubt(name):
    recipe = cp.Recipe.preset(name, width=64, height=48)
    recipe.save("recipe.json")
    assert cp.Recipe.load("recipe.json") == recipe
    assert not doubts(values_of(recipe))


@pytest.mark.parametrize(
    "values",
    [{"scale": 1 / 255, "mean": 123}, {"scale": 1, "mean": 0.485}, {"scale": 1 / 255, "std": 58}],
)
def test_implausible_values_get_a_warning(values, photos):
    result = cp.build(photos, "set", cp.Recipe(width=16, height=16, **values), count=2)
    assert [problem.code for problem in result.warnings] == ["implausible-values"]


def test_two_spellings_of_the_same_values_do_not_differ():
    one = cp.Recipe(width=8, height=8, scale=1 / 255, mean=0.5, std=0.5, fit="stretch", fill=9)
    other = cp.Recipe(width=8, height=8, scale=2 / 255, mean=1, fit="stretch")
    assert differences(one, other) == []
    assert [d.aspect for d in differences(one, replace(other, mean=0))] == ["values"]


def from_the_hub(repository):
    hub = pytest.importorskip("huggingface_hub")
    name = "config.json" if repository.startswith("timm/") else "preprocessor_config.json"
    return cp.Recipe.load(hub.hf_hub_download(repository, name))


def resize_height_first(image, size, kernel, resize=Image.Image.resize):
    return resize(resize(image, (image.width, size[1]), kernel), size, kernel)


not_on_arm = pytest.mark.skipif(
    platform.machine() in ("aarch64", "arm64"), reason="OpenCV's Arm code can be one level off"
)


@pytest.mark.filterwarnings("ignore:.*names no processor class")
@pytest.mark.parametrize("has_opencv", [pytest.param(True, marks=not_on_arm), False])
@pytest.mark.parametrize("kind", ["preset", "config"])
def test_recipes_equal_their_upstream(data, kind, has_opencv, monkeypatch):
    assert resampling.opencv()
    if not has_opencv:
        monkeypatch.setattr(resampling, "opencv", lambda: None)
    rows = [row for row in json.loads((data / "presets.json").read_text()) if kind in row]
    assert rows
    for row in rows:
        width, height = map(int, row["size"].split("x"))
        if kind == "config":
            recipe = from_the_hub(row["config"])
        else:
            recipe = cp.Recipe.preset(row["preset"], width=width, height=height)
        for key, digest in row["canvas_sha256"].items():
            w, h = map(int, key.split("x"))
            pixels = np.frombuffer(hashlib.shake_128(key.encode()).digest(w * h * 3), np.uint8)
            pixels = pixels.reshape(h, w, 3)
            plain = replace(plain_pixels(recipe), layout="nhwc", channels="rgb")
            canvas = hashed = plain.apply(pixels)
            if not HAS_PILLOW_13 and (row[kind], key) == ("google/vit-base-patch16-224", "333x500"):
                # The hashes are Pillow 13's, which here resizes the height before the width.
                with monkeypatch.context() as patch:
                    patch.setattr(Image.Image, "resize", resize_height_first)
                    hashed = plain.apply(pixels)
            assert hashlib.sha256(hashed.tobytes()).hexdigest()[:16] == digest, (row[kind], key)
            ordered = canvas[..., ::-1] if row["order"] == "bgr" else canvas
            expected = (ordered.astype(float) * row["scale"] - row["mean"]) / row["std"]
            assert np.abs(replace(recipe, layout="nhwc").apply(pixels) - expected).max() < 1e-5


def test_another_fit_drops_the_presets_crop():
    stretched = cp.Recipe.preset("torchvision", fit="stretch")
    at = stretched.apply_with_placement(picture(0))[1]
    assert (at.x, at.y, at.width, at.height) == (0, 0, 224, 224)
    with pytest.raises(cp.CalibprepError, match="Give both"):
        cp.Recipe.preset("yolov8", width=320)


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (3, 3), (40, 24)])
def test_tensors_are_the_same_with_and_without_opencv(size, channels, monkeypatch):
    recipe = cp.Recipe.preset("rtmdet", width=size[0], height=size[1], channels=channels)
    pixels = picture(0, *size)
    with_it = recipe.apply(pixels)
    monkeypatch.setattr(resampling, "opencv", lambda: None)
    assert np.array_equal(recipe.apply(pixels), with_it)
