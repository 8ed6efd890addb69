"""The test models: their photos, how each is fed, and how its outputs become answers."""

import json
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
from PIL import Image
from pycocotools import mask as coco_masks
from scoring import metrics

import calibprep as cp

LEAST_SCORE, NMS_IOU, MOST_BOXES = 0.01, 0.65, 100
LEAST_PERSON_HEIGHT = 100


class Photo(NamedTuple):
    path: Path
    truth: object
    scene: str  # crops of one photo share it, so that they never both calibrate and score


def coco_photos(data, work, folder="coco", labels="instances"):
    images = json.loads((data / folder / f"annotations/{labels}.json").read_text())["images"]
    return [
        Photo(data / folder / "images" / i["file_name"], i["id"], i["file_name"]) for i in images
    ]


def imagenet_photos(data, work):
    rows = map(str.split, (data / "imagenet/labels.txt").read_text().splitlines())
    return [Photo(data / "imagenet" / name, int(label), name) for name, label in rows]


def text_lines(data, work):
    """Spaces do not count, as in PaddleOCR's own metric."""
    rows = (row.split("\t") for row in (data / "lines/texts.txt").read_text().splitlines())
    return [Photo(data / "lines" / name, text.replace(" ", ""), name) for name, text in rows]


def people(data, work):
    """A square around each of COCO's larger upright people, written into `work`."""
    content = json.loads((data / "coco/annotations/instances.json").read_text())
    names = {image["id"]: image["file_name"] for image in content["images"]}
    photos = []
    for each in content["annotations"]:
        left, top, width, height = each["bbox"]
        is_person = each["category_id"] == 1 and not each["iscrowd"]
        if not is_person or height < max(LEAST_PERSON_HEIGHT, width):
            continue
        path, scene = work / f"person-{each['id']}.png", names[each["image_id"]]
        if not path.exists():
            x, y, reach = left + width / 2, top + height / 2, height * 0.625
            with Image.open(data / "coco/images" / scene) as image:
                image.convert("RGB").crop((x - reach, y - reach, x + reach, y + reach)).save(path)
        photos.append(Photo(path, None, scene))
    return photos


def best_class(output, placement, session):
    return int(output.argmax())


def as_it_is(output, placement, session):
    return output


def tags_given(output, placement, session):
    return output > 0.5


def as_tagger(detector):
    """YOLO11n as a multi-label classifier: each class's best score in the photo."""
    [table] = detector.graph.output
    for name, value in {"starts": [4], "ends": [84], "axes": [1]}.items():
        detector.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(value), name))
    make = onnx.helper.make_node
    detector.graph.node.extend(
        [
            make("Slice", [table.name, "starts", "ends", "axes"], ["scores"], "scores"),
            make("GlobalMaxPool", ["scores"], ["best"], "best"),
            make("Flatten", ["best"], ["tags"], "tags"),
        ]
    )
    table.CopyFrom(
        onnx.helper.make_tensor_value_info("tags", onnx.TensorProto.FLOAT, ["batch", 80])
    )
    del detector.metadata_props[:]
    return detector


def class_map(output, placement, session):
    return output.argmax(axis=-1).astype(np.uint8)


def ctc_text(output, placement, session):
    letters = _letters(session)
    return "".join(letters[index] for index, _ in groupby(output.argmax(axis=1)))


@cache
def _letters(session):
    """Class 0 is the blank, and the last one is the space."""
    return ["", *session.get_modelmeta().custom_metadata_map["character"].splitlines(), ""]


def body_points(output, placement=None, session=None):
    return output.reshape(39, 5)[:33, :2]


def decode_body_points(outputs):
    """The same, in the form that `--decode` takes."""
    return {"points": body_points(outputs["Identity"])}


def yolo11_boxes(output, placement, session):
    rows = output.T
    return _best_boxes(rows[:, :2], rows[:, 2:4], rows[:, 4:], placement)


def yolo11_masks(output, prototypes, placement, session):
    rows = output.T
    kept, found = _suppressed(rows[:, :2], rows[:, 2:4], rows[:, 4:84], placement)
    logits = np.tensordot(rows[kept, 84:], prototypes, 1)
    # From the centres of the photo's pixels to those of the prototypes, which have a stride of 4.
    size = placement.source_width, placement.source_height
    step_x, step_y = placement.width / size[0] / 4, placement.height / size[1] / 4
    to_prototypes = np.array(
        [
            [step_x, 0, placement.x / 4 + (step_x - 1) / 2],
            [0, step_y, placement.y / 4 + (step_y - 1) / 2],
        ]
    )
    flags, answer = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, []
    for small, (left, top, width, height, score, kind) in zip(logits, found, strict=True):
        large = cv2.warpAffine(small, to_prototypes, size, None, flags, cv2.BORDER_REPLICATE)
        box = np.s_[round(top) : round(top + height), round(left) : round(left + width)]
        mask = np.zeros(large.shape, np.uint8, order="F")
        mask[box] = large[box] > 0
        answer.append([coco_masks.encode(mask), score, kind])
    return answer


def yolo11_keypoints(output, placement, session):
    rows = output.T
    kept, found = _suppressed(rows[:, :2], rows[:, 2:4], rows[:, 4:5], placement)
    points = rows[kept, 5:].reshape(-1, 17, 3)
    points[..., :2] = placement.to_source(points[..., :2])
    return np.column_stack([points.reshape(-1, 51), found[:, 4:]])


def yolov5_boxes(rows, placement, session):
    return _best_boxes(rows[:, :2], rows[:, 2:4], rows[:, 4:5] * rows[:, 5:], placement)


def yolox_boxes(rows, placement, session):
    strides = np.concatenate([np.full((416 // s) ** 2, s) for s in (8, 16, 32)])[:, None]
    cells = np.concatenate([_cells(416 // stride) for stride in (8, 16, 32)])
    centres, sizes = (rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4].clip(max=9)) * strides
    return _best_boxes(centres, sizes, rows[:, 4:5] * rows[:, 5:], placement)


def fastestdet_boxes(output, placement, session):
    rows = output.reshape(85, -1).T
    centres = (_cells(22) + np.tanh(rows[:, 1:3])) / 22 * 352
    sizes = 352 / (1 + np.exp(-rows[:, 3:5]))
    scores = rows[:, :1].clip(min=0) ** 0.6 * rows[:, 5:].clip(min=0) ** 0.4
    return _best_boxes(centres, sizes, scores, placement)


def _cells(side):
    return np.indices((side, side))[::-1].reshape(2, -1).T


def _best_boxes(centres, sizes, scores, placement):
    return _suppressed(centres, sizes, scores, placement)[1]


def _suppressed(centres, sizes, scores, placement):
    """The candidates that NMS keeps, and for each a row of its box, its score and its class."""
    boxes = placement.to_source(np.hstack([centres - sizes / 2, centres + sizes / 2]))
    boxes[:, 2:] -= boxes[:, :2]
    best, kinds = scores.max(axis=1), scores.argmax(axis=1)
    kept = list(cv2.dnn.NMSBoxesBatched(boxes, best, kinds, LEAST_SCORE, NMS_IOU))[:MOST_BOXES]
    return kept, np.column_stack([boxes, best, kinds])[kept]


class Kind(NamedTuple):
    photos: Callable
    metrics: dict[str, Callable]  # the first is the one that counts
    has_labels: bool = True  # without them, that metric is an error, and less is better
    calibration_photos: Callable | None = None  # where its own are too few to spare any


DETECTOR = Kind(coco_photos, {"mAP": metrics.mean_average_precision})
CLASSIFIER = Kind(
    imagenet_photos, {"Top-1, %": metrics.share_right, "As float, %": metrics.share_as_float}
)
SEGMENTER = Kind(coco_photos, {"mIoU": metrics.mean_iou})
INSTANCES = Kind(coco_photos, {"Mask mAP": partial(metrics.mean_average_precision, kind="segm")})
KEYPOINTS = Kind(
    partial(coco_photos, folder="people", labels="person_keypoints"),
    {"Keypoint AP": partial(metrics.mean_average_precision, kind="keypoints")},
    calibration_photos=coco_photos,
)
TAGGER = Kind(coco_photos, {"F1 of the tags": metrics.f1_of_tags})
ENLARGER = Kind(coco_photos, {"PSNR, dB": metrics.psnr})
DEPTH = Kind(coco_photos, {"Pixels 25% off float, %": metrics.off_from_float}, has_labels=False)
READER = Kind(text_lines, {"Lines right, %": metrics.share_right})
POSE = Kind(people, {"Pixels from float": metrics.distance_from_float}, has_labels=False)


class Model(NamedTuple):
    title: str
    kind: Kind
    recipe: cp.Recipe
    answer: Callable  # from the outputs, without their batch axis
    decode: Callable | None = None  # for outputs that calibprep has no task for
    outputs: int = 1  # how many of them the answer reads
    task: str | None = None  # where calibprep cannot tell it
    branch: str = ""  # a pattern for the layers of one branch. Without one, the last three count.
    made_from: tuple[str, Callable] | None = None  # another model, and what changes it

    def answers(self, session, photos):
        name, found = session.get_inputs()[0].name, []
        for photo in photos:
            tensor, placement = self.recipe.apply_with_placement(photo.path)
            outputs = session.run(None, {name: tensor[None]})[: self.outputs]
            found.append(self.answer(*(output[0] for output in outputs), placement, session))
        return found


def open_session(model, is_simulation=False):
    """A default session on one thread. In a simulation, Q/DQ nodes only round."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if is_simulation:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _square(side, **fields):
    return cp.Recipe(width=side, height=side, **fields)


_YOLO = cp.Recipe.preset("yolov8", width=320, height=320)
_TIMM = cp.Recipe.preset("torchvision", filter="bicubic")

MODELS = {
    "yolo11n": Model("YOLO11n", DETECTOR, _YOLO, yolo11_boxes),
    "yolo11n_seg": Model(
        "YOLO11n-seg", INSTANCES, _YOLO, yolo11_masks, outputs=2, branch="cv4|proto"
    ),
    "yolo11n_pose": Model("YOLO11n-pose", KEYPOINTS, _YOLO, yolo11_keypoints, branch="cv4"),
    "yolo11n_tags": Model(
        "YOLO11n as a tagger",
        TAGGER,
        _YOLO,
        tags_given,
        task="tags",
        branch="model.23/cv3",
        made_from=("yolo11n", as_tagger),
    ),
    "rlfn_x4": Model(
        "RLFN",
        ENLARGER,
        _square(80, fit="stretch", filter="bicubic", scale=1),
        as_it_is,
        task="picture",
    ),
    "rtmonodepth_s": Model(
        "RT-MonoDepth-S",
        DEPTH,
        cp.Recipe(width=640, height=192, fit="stretch", filter="lanczos", scale=1 / 255),
        as_it_is,
        task="depth",
    ),
    "yolov5n": Model("YOLOv5n", DETECTOR, _YOLO, yolov5_boxes),
    "deeplabv3_mnv2": Model(
        "DeepLabV3",
        SEGMENTER,
        _square(257, layout="nhwc", fit="stretch", filter="opencv-linear", scale=2 / 255, mean=1),
        class_map,
    ),
    "fastestdet": Model(
        "FastestDet",
        DETECTOR,
        _square(352, fit="stretch", filter="opencv-area", channels="bgr", scale=1 / 255),
        fastestdet_boxes,
    ),
    "yolox_nano": Model(
        "YOLOX-Nano", DETECTOR, cp.Recipe.preset("yolox", width=416, height=416), yolox_boxes
    ),
    "mobilenet_v1": Model(
        "MobileNetV1",
        CLASSIFIER,
        _square(128, fit="crop", crop_fraction=0.875, scale=2 / 255, mean=1),
        best_class,
    ),
    "efficientnet_lite0": Model(
        "EfficientNet-Lite0",
        CLASSIFIER,
        cp.Recipe.preset("torchvision", scale=1, mean=127, std=128),
        best_class,
    ),
    "mobilenetv3_small": Model("MobileNetV3-Small", CLASSIFIER, _TIMM, best_class),
    "efficientnet_b0": Model("EfficientNet-B0", CLASSIFIER, _TIMM, best_class),
    "resnet18": Model("ResNet-18", CLASSIFIER, cp.Recipe.preset("torchvision"), best_class),
    "resnet50": Model("ResNet-50", CLASSIFIER, cp.Recipe.preset("torchvision"), best_class),
    "vit": Model(
        "ViT-Base", CLASSIFIER, _square(224, fit="stretch", scale=2 / 255, mean=1), best_class
    ),
    "ppocr4_rec": Model(
        "PP-OCRv4 recognition",
        READER,
        cp.Recipe(
            width=320,
            height=48,
            anchor="top-left",
            pad_value=0,
            filter="opencv-linear",
            channels="bgr",
            scale=2 / 255,
            mean=1,
        ),
        ctc_text,
    ),
    "blazepose": Model(
        "BlazePose",
        POSE,
        _square(256, fit="stretch", filter="opencv-linear", scale=1 / 255),
        body_points,
        decode_body_points,
    ),
}
