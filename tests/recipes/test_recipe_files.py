import json
from pathlib import Path

import numpy as np
import pytest
from drawing import manifest_of, onnx_model
from saving import every_saved_form

import calibprep as cp

NVINFER = """# café
[property]
net-scale-factor=0.0078125
offsets=128;127;126
model-color-format=1
infer-dims=3;48;64
maintain-aspect-ratio=1
symmetric-padding=1

[class-attrs-all]
offsets=1
"""
TIMM = {"input_size": [3, 288, 288], "crop_pct": 0.95, "interpolation": "bicubic"}


def load(content):
    Path("config").write_text(content if isinstance(content, str) else json.dumps(content))
    return cp.Recipe.load("config")


@every_saved_form
def test_our_json_however_saved(saved):
    Path("r.json").write_bytes(saved('{\n"width": 8,\n"height": 6,\n"scale": "1/255"\n}\n'))
    assert cp.Recipe.load("r.json") == cp.Recipe(width=8, height=6, scale=1 / 255)


@every_saved_form
def test_nvinfer_however_saved(saved):
    Path("infer.txt").write_bytes(saved(NVINFER))
    with pytest.warns(cp.CalibprepWarning, match="scaler"):
        tensor = cp.Recipe.load("infer.txt").apply(np.full((10, 40, 3), (10, 20, 30), np.uint8))
    assert tensor.shape == (3, 48, 64)
    assert (tensor[:, 24, 0] * 128).tolist() == [30 - 128, 20 - 127, 10 - 126]
    assert (tensor[:, 15, 0] * 128).tolist() == [-128, -127, -126]


def test_a_recipe_comes_out_of_a_manifest(photos, cli):
    cli("build", photos, "-o one --preset rtmdet --size 32x24")
    cli("build", photos, "-o two --recipe one/manifest.json")
    assert manifest_of("one") == manifest_of("two")
    assert cp.Recipe.load("one", fill=0) == cp.Recipe.preset("rtmdet", width=32, height=24, fill=0)


@pytest.mark.parametrize(
    ("mode", "source", "expected"),
    [  # as timm places them at 224
        ({"crop_pct": 0.95}, (640, 480), (-44, -6, 313, 235)),
        ({"crop_pct": 0.95, "crop_mode": "squash"}, (640, 480), (-6, -6, 235, 235)),
        ({"crop_pct": 1.0, "crop_mode": "border"}, (448, 303), (0, 36, 224, 152)),
    ],
)
def test_timm_crop_modes(mode, source, expected):
    recipe = load({"pretrained_cfg": {"input_size": [3, 224, 224], **mode}})
    at = recipe.apply_with_placement(np.zeros((*source[::-1], 3), np.uint8))[1]
    assert (at.x, at.y, at.width, at.height) == expected


def test_hugging_face_class_defaults_fill_the_gaps():
    clip = load({"image_processor_type": "CLIPImageProcessor"})
    assert clip == cp.Recipe.preset("clip")
    detector = load({"image_processor_type": "RTDetrImageProcessor", "image_mean": [0.4] * 3})
    assert detector == cp.Recipe.preset("rtdetr")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "DetrImageProcessor"),
        ({"image_processor_type": "ViTImageProcessor", "do_pad": True}, "do_pad"),
        ({"image_processor_type": "ViTImageProcessor", "resample": 4}, "resample 4"),
        ({"model_type": "vit"}, "preprocessor_config.json"),
        ({"pretrained_cfg": {**TIMM, "interpolation": "random"}}, "interpolation"),
        ("[property]\nmean-file=mean.ppm\n", "mean-file"),
        ("[property]\nnet-scale-factor=0,0039\n", "net-scale-factor"),
        ({"width": 8, "height": 8, "scael": 1}, "Did you mean 'scale'"),
        ({"format_version": 3, "width": 8, "height": 8}, "Upgrade calibprep"),
        ('{"width": 8, "width": 9, "height": 8}', "twice"),
        ('{"width": 8, "height": 8,}', "trailing commas"),
        ("[" * 1_000_000, "nested deeper"),
        ("", "is empty"),
        ([1, 2], "holds no recipe"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_expressed_is_refused_by_name(content, words):
    with pytest.raises(cp.CalibprepError, match=words):
        load(content)


@pytest.mark.parametrize(
    ("form", "options", "shape", "dtype"),
    [
        ([4, 3, 24, 32], "--scale 1", (4, 3, 24, 32), "float32"),
        (("float16", ["n", 24, 32, 1]), "--scale 1", (1, 24, 32, 1), "float16"),
        (("uint8", [1, 24, 32, 3]), "--preset yolox", (1, 24, 32, 3), "uint8"),
        (["n", 3, "h", "w"], "--preset yolox --size 16 --batch-size 2", (2, 3, 16, 16), "float32"),
    ],
)
def test_the_model_gives_the_form(photos, cli, form, options, shape, dtype):
    onnx_model("m.onnx", {"x": form})
    cli("build", photos, "-o set --format npy --model m.onnx", options)
    array = np.load("set/000000.npy")
    assert (array.shape, array.dtype) == (shape, dtype)
    cli("validate set --model m.onnx")


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"x": [1, 3, 24, 32]}, "", "never guessed"),
        ({"x": [1, 3, 24, 32]}, "--scale 1 --size 24x32", "24x32, but the model's is 32x24"),
        ({"x": [1, 3, 24, 32]}, "--scale 1 --layout nhwc", "nhwc, but the model's is nchw"),
        ({"x": [1, 3, 24, 32]}, "--scale 1 --batch-size 2", "2, but the model's is 1"),
        ({"x": [1, 3, 24, 32]}, "--scale 1 --channels gray", "1x24x32"),
        ({"x": [1, 3, "h", "w"]}, "--preset yolox", "Give --size"),
        ({"x": [1, 3, 8, 8], "scale": [1, 2]}, "--scale 1", "--input NAME"),
        ({"x": [1, 100]}, "--scale 1", "expected four axes"),
    ],
)
def test_the_model_is_never_contradicted_or_guessed(photos, cli, inputs, options, words):
    onnx_model("m.onnx", inputs)
    assert (
        words in cli("build", photos, "-o set --format npy --model m.onnx", options, status=2).err
    )


def test_external_weights_are_not_needed(photos, cli):
    import onnx
    from drawing import classifier

    model = onnx.load(classifier("m.onnx"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("weights").unlink()
    cli("build", photos, "-o set --model m.onnx --input images")
    assert manifest_of("set")["recipe"]["width"] == 32


def test_a_missing_or_foreign_model_is_a_clear_error(photos, cli):
    assert "no such model" in cli("build", photos, "-o set --model m.onnx", status=2).err
    outcome = cli("build", photos, "-o set --model", photos / "000.jpg", status=2)
    assert "cannot be read as an ONNX model" in outcome.err


def test_validate_holds_a_set_against_the_model(photos, cli):
    cli("build", photos, "-o set --format npy --size 32 --scale 1 --layout nhwc")
    onnx_model("m.onnx", {"x": [1, 3, 32, 32]})
    assert "wrong-layout" in cli("validate set --model m.onnx", status=1).out


def test_yolox_nano_gives_its_size(data, cli):
    model = data / "models/yolox_nano.onnx"
    cli("build", data / "coco", "-o set --preset yolox --count 2 --model", model)
    assert cp.BatchStream("set").shape == (1, 3, 416, 416)


PADDLE, MMDEPLOY = ("PaddleDetection", "calibprep match"), ("MMDeploy", "--preset rtmdet")
ULTRALYTICS = ("Ultralytics", "--preset ultralytics")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("infer_cfg.yml", "arch: PicoDet\nPreprocess:\n- type: Resize\n  interp: 2\n", PADDLE),
        ("reader.yml", "worker_num: 2\r\nTestReader:\r\n  batch_size: 1\r\n", PADDLE),
        ("ppyoloe.yml", "_BASE_: [\n  '../runtime.yml',\n]\n", PADDLE),
        ("pipeline.json", '{"pipeline": {"input": ["img"], "tasks": []}}', MMDEPLOY),
        ("deploy.json", '{"task": "Detector", "models": [], "customs": []}', MMDEPLOY),
        ("deploy.py", "_base_ = ['a.py']\ncodebase_config = dict(type='mmdet')\n", MMDEPLOY),
        ("args.yaml", "task: detect\nmode: train\nimgsz: 640\nscale: 0.5\n", ULTRALYTICS),
        ("metadata.yaml", "author: Ultralytics\nimgsz:\n- 640\n- 640\n", ULTRALYTICS),
        ("yolo11.yaml", "nc: 80\nbackbone:\n- [-1, 1, Conv, [64]]\nhead: []\n", ULTRALYTICS),
        ("data.yaml", "val: images/val\nnames:\n  0: cat\n", ULTRALYTICS),
    ],
)
def test_another_tools_config_is_named_with_the_way_on(name, text, words):
    Path(name).write_bytes(text.encode())
    with pytest.raises(cp.CalibprepError) as raised:
        cp.Recipe.load(name)
    assert words[0] in raised.value.problem.message and words[1] in raised.value.problem.hint
