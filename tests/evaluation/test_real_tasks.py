"""The decoders and the scores, on real models and against other people's code."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from drawing import save
from PIL import Image

import calibprep as cp
from calibprep.evaluation.data import open_batches
from calibprep.evaluation.interpretation import Judging
from calibprep.evaluation.judge import Judge
from calibprep.models.model import load_model

pytestmark = pytest.mark.slow

YOLO = cp.Recipe.preset("yolov8", width=320, height=320)
YOLOX = cp.Recipe.preset("yolox", width=416, height=416)
STRETCHED = {"fit": "stretch", "filter": "opencv-linear"}
FASTESTDET = cp.Recipe(
    width=352, height=352, fit="stretch", filter="opencv-area", channels="bgr", scale="1/255"
)
MOBILENET = cp.Recipe(
    width=128, height=128, fit="crop", crop_fraction=0.875, scale="2/255", mean=1, layout="nhwc"
)
DEEPLAB = cp.Recipe(width=257, height=257, layout="nhwc", scale="2/255", mean=1, **STRETCHED)
PADDLE = {"channels": "bgr", "scale": "2/255", "mean": 1}
LINES = cp.Recipe(width=320, height=48, anchor="top-left", pad_value=0, **PADDLE)


def judge_of(path, photos, recipe):
    model = load_model(path)
    return Judge(model, open_batches(model, photos, recipe=recipe), Judging())


def answers(judge):
    outputs = ((judge.reference.run(feed, [0]), origins[0]) for feed, origins in judge.batches)
    return [judge.interpretation.answers(*each)["boxes"] for each in outputs]


def test_the_map_of_yolo11n_is_that_of_ultralytics_validation(data):
    """Ultralytics 8.4.190 gave 30.80 for this file and these photos: imgsz=320, rect=False."""
    model = data / "models/yolo11n.onnx"
    result = cp.compare(model, model, data / "coco", recipe=YOLO)
    assert (result.task, result.labelled.samples) == ("yolov8", 123)
    assert result.labelled.float == pytest.approx(30.8, abs=0.5)


@pytest.mark.parametrize(
    ("name", "photos", "expected"),
    [
        ("yolo11n_seg", "coco", {"mask mAP": 24.5, "mAP": 30.9}),
        ("yolo11n_pose", "people", {"keypoint AP": 39.3, "mAP": 31.5}),
    ],
)
def test_masks_and_keypoints_score_as_in_ultralytics(data, name, photos, expected):
    """From Ultralytics 8.4.190 at imgsz=320, rect=False: its own mask mAP, and pycocotools'
    figures for the boxes and keypoints that it saves."""
    model = data / f"models/{name}.onnx"
    scores = cp.compare(model, model, data / photos, recipe=YOLO).scores
    assert [score.metric for score in scores] == list(expected)
    assert [score.float for score in scores] == pytest.approx(list(expected.values()), abs=1)


def test_the_miou_of_deeplab_is_that_of_a_plain_loop(data):
    """The labels are its answers for the mirrored photos, with a band that is ignored."""
    model, recipe = data / "models/deeplabv3_mnv2.onnx", DEEPLAB
    session, table = onnxruntime.InferenceSession(model), np.zeros((21, 21))

    def classes_of(pixels):
        [scores] = session.run(None, {session.get_inputs()[0].name: recipe.apply(pixels)[None]})
        found = Image.fromarray(scores[0].argmax(axis=2).astype(np.uint8))
        return np.array(found.resize(pixels.shape[1::-1], Image.Resampling.NEAREST))

    for path in sorted((data / "coco/images").iterdir())[:24]:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        labels = classes_of(pixels[:, ::-1].copy())[:, ::-1].copy()
        labels[100:120] = 255
        save(pixels, Path("set/images", f"{path.stem}.png"))
        save(labels, Path("set/masks", f"{path.stem}.png"))
        np.add.at(table, (labels[labels != 255], classes_of(pixels)[labels != 255]), 1)
    unions = table.sum(axis=0) + table.sum(axis=1) - table.diagonal()
    is_present = table.sum(axis=1) > 0
    expected = 100 * np.mean(table.diagonal()[is_present] / unions[is_present])
    labelled = cp.compare(model, model, "set", recipe=recipe).labelled
    assert (labelled.metric, labelled.float) == ("mIoU", pytest.approx(expected, abs=0.02))


@pytest.mark.parametrize("with_sigmoid", [False, True])
def test_yolo11n_cut_at_its_maps_gives_the_same_boxes(data, real_photos, with_sigmoid):
    whole = data / "models/yolo11n.onnx"
    model = onnx.load(whole)
    names = [f"/model.23/cv{n}.{at}/cv{n}.{at}.2/Conv_output_0" for at in range(3) for n in (2, 3)]
    for place in range(1, 6, 2) if with_sigmoid else ():
        model.graph.node.append(onnx.helper.make_node("Sigmoid", [names[place]], [f"s{place}"]))
        names[place] = f"s{place}"
    del model.graph.output[:], model.metadata_props[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, "cut.onnx")
    recipe = cp.Recipe.preset("yolov8", width=320, height=256)
    judges = [judge_of(path, real_photos[:6], recipe) for path in ("cut.onnx", whole)]
    assert judges[0].interpretation.task == "yolov8-heads"
    for ours, wanted in zip(*map(answers, judges), strict=True):
        assert len(wanted.rows) and ours.rows == pytest.approx(wanted.rows, abs=0.01)


@pytest.mark.parametrize(
    ("name", "recipe", "task", "least"),
    [("yolox_nano", YOLOX, "yolox", 25.8), ("fastestdet", FASTESTDET, "fastestdet", 13.0)],
)
def test_a_detector_reaches_the_map_that_its_makers_give(data, name, recipe, task, least):
    """They give it for val2017. These photos are easier, as some were trained on."""
    model = data / f"models/{name}.onnx"
    result = cp.compare(model, model, data / "coco", recipe=recipe, count=60)
    assert result.task == task and result.labelled.float > least


def test_top_1_of_tflite_files_is_that_of_a_plain_loop(data):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    lines = [line.split() for line in (data / "imagenet/labels.txt").read_text().splitlines()]
    tensors = [MOBILENET.apply(data / "imagenet" / name)[None] for name, _ in lines]

    def top_1(path):
        model, right = litert.Interpreter(str(path)), 0
        model.allocate_tensors()
        [input], [output] = model.get_input_details(), model.get_output_details()
        for tensor, (_, label) in zip(tensors, lines, strict=True):
            scale, zero_point = input["quantization"]
            stored = (np.rint(tensor / scale) + zero_point).clip(-128, 127) if scale else tensor
            model.set_tensor(input["index"], stored.astype(input["dtype"]))
            model.invoke()
            right += model.get_tensor(output["index"]).argmax() == int(label)
        return 100 * right / len(lines)

    files = [data / f"models/mobilenet_v1{ending}.tflite" for ending in ("", "_int8")]
    labelled = cp.compare(*files, data / "imagenet/labels.txt", recipe=MOBILENET).labelled
    assert [labelled.float, labelled.int8] == pytest.approx(list(map(top_1, files)))


def test_the_recogniser_reads_its_lines(data):
    model = data / "models/ppocr4_rec.onnx"
    result = cp.compare(model, model, data / "lines/texts.txt", recipe=LINES, count=24)
    assert (result.task, result.labelled.metric) == ("ctc", "exact text")
    assert result.labelled.float > 90


@pytest.mark.parametrize(
    ("name", "recipe", "task"),
    [
        ("selfie", cp.Recipe(width=256, height=256, scale="1/255", **STRETCHED), "mask"),
        ("ppocr4_det", cp.Recipe(width=320, height=320, **STRETCHED, **PADDLE), "mask"),
        ("efficientnet_lite0", cp.Recipe(width=224, height=224, scale="2/255", mean=1), "classes"),
        ("deeplabv3_mnv2", DEEPLAB, "mask"),
        ("rlfn_x4", cp.Recipe(width=80, height=80, scale=1), None),
        ("rtmonodepth_s", cp.Recipe(width=640, height=192, scale="1/255", **STRETCHED), None),
        ("blazepose", cp.Recipe(width=256, height=256, scale="1/255", **STRETCHED), None),
        ("retinaface_mnet", cp.Recipe(width=256, height=256, scale=1), None),
    ],
)
def test_the_task_of_other_models(data, real_photos, name, recipe, task):
    assert (
        judge_of(data / f"models/{name}.onnx", real_photos[:4], recipe).interpretation.task == task
    )
