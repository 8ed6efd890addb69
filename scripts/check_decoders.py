"""Checks the decoders of boxes against each family's own code.

python scripts/check_decoders.py PHOTOS [NAME ...]

It needs torch, ultralytics, transformers, timm and yolov5. DETR comes from the Hugging Face hub,
and the others have random weights. tests/evaluation has more real models.
Each task must be recognised, and give the boxes that the family's code gives for the same outputs.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_VERBOSE": "false"}
os.environ |= {"YOLO_AUTOINSTALL": "false", "YOLOv5_AUTOINSTALL": "false"}

import numpy as np
import onnxruntime
import torch
from PIL import Image

from calibprep.evaluation.class_order import names_in
from calibprep.evaluation.probe import Probe
from calibprep.evaluation.tasks import recognised

SIZE = WIDTH, HEIGHT = 320, 256
LEAST_SCORE = 0.25


def enliven(network, images, score_layers, sparse=True):
    """Fit the batch norms to the photos, and spread the scores so that a few pass the threshold."""

    def spread(layer, inputs, result):
        # Ultralytics predicts one class for a candidate, and validates with all, as we do.
        if sparse:
            layer.weight[1:-1], layer.weight[-1] = 0, -layer.weight[0]
        layer.bias.zero_()
        by_class = layer.forward(*inputs).movedim(1 if result.ndim == 4 else -1, 0).flatten(1)
        gain = 1.5 / by_class[0].std()
        layer.weight *= gain
        layer.bias -= gain * by_class.mean(dim=1) + (4.5 if sparse else 3.5)

    hooks = [layer.register_forward_hook(spread) for layer in score_layers]
    network.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        network(images)
    for hook in hooks:
        hook.remove()
    return network.eval()


def from_ultralytics(name, images, **export):
    import ultralytics

    family = ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO
    model = family(f"{name}.yaml")
    head = model.model.model[-1]
    branches = [*getattr(head, "cv3", []), *getattr(head, "one2one_cv3", [])]
    layers = [branch[-1] for branch in branches] or list(head.dec_score_head)
    enliven(model.model, images, layers)
    path = model.export(format="onnx", imgsz=(HEIGHT, WIDTH), simplify=False, opset=17, **export)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    results = [session.run(None, {"images": image[None].numpy()}) for image in images]
    outputs = dict(zip(names, map(np.concatenate, zip(*results, strict=True)), strict=True))
    exported, boxes = family(path), []
    for image in images:
        [result] = exported.predict(image[None], conf=LEAST_SCORE, verbose=False)
        if (found := result.obb) is None:
            boxes.append(np.asarray(result.boxes.data))
        else:  # our corners are those of the box before it is turned
            centres, sides, angles = np.split(np.asarray(found.xywhr), [2, 4], axis=1)
            corners = [centres - sides / 2, centres + sides / 2]
            boxes.append(np.column_stack([*corners, found.conf, found.cls, angles]))
    return outputs, session.get_modelmeta().custom_metadata_map, boxes


def from_yolov5(images):
    import yolov5
    from yolov5.models.yolo import DetectionModel
    from yolov5.utils.general import non_max_suppression

    network = DetectionModel(Path(yolov5.__file__).parent / "models/yolov5n.yaml")
    with torch.no_grad():
        table = enliven(network, images, network.model[-1].m, sparse=False)(images)[0]
    found = [non_max_suppression(t[None], LEAST_SCORE, 0.6, multi_label=True)[0] for t in table]
    return {"output0": table.numpy()}, {}, [rows.numpy() for rows in found]


def from_rt_detr(images):
    from transformers import RTDetrImageProcessor
    from transformers.models.rt_detr.modeling_rt_detr import RTDetrObjectDetectionOutput

    logits, boxes = 1.5 * torch.randn(4, 300, 80) - 6, 0.1 + 0.5 * torch.rand(4, 300, 4)
    outputs = RTDetrObjectDetectionOutput(logits=logits, pred_boxes=boxes)
    return with_their_boxes(RTDetrImageProcessor(), outputs)


def from_detr(images):
    from transformers import AutoImageProcessor, DetrForObjectDetection

    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    network = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    with torch.no_grad():
        outputs = network(
            **processor(list(images), do_resize=False, do_rescale=False, return_tensors="pt")
        )
    return with_their_boxes(processor, outputs)


def with_their_boxes(processor, outputs):
    sizes = [(HEIGHT, WIDTH)] * len(outputs.logits)
    results = processor.post_process_object_detection(outputs, LEAST_SCORE, sizes)
    found = [np.column_stack([r["boxes"], r["scores"], r["labels"]]) for r in results]
    return {name: outputs[name].numpy() for name in ("logits", "pred_boxes")}, {}, found


CASES = {  # the task that is expected, and what gives the outputs and the family's boxes
    "yolov8": ("yolov8", partial(from_ultralytics, "yolov8n")),
    "yolov8-p2": ("yolov8", partial(from_ultralytics, "yolov8n-p2")),
    "segment": ("yolov8", partial(from_ultralytics, "yolo11n-seg")),
    "pose": ("yolov8", partial(from_ultralytics, "yolo11n-pose")),
    "obb": ("yolov8", partial(from_ultralytics, "yolo11n-obb")),
    "nms": ("yolov10", partial(from_ultralytics, "yolo11n", nms=True)),
    "yolov10": ("yolov10", partial(from_ultralytics, "yolov10n", nms=False)),
    "yolo26": ("yolov10", partial(from_ultralytics, "yolo26n", nms=False)),
    "yolo26-obb": ("yolov10", partial(from_ultralytics, "yolo26n-obb", nms=False)),
    "ultralytics-rtdetr": ("yolov10", partial(from_ultralytics, "yolov8n-rtdetr")),
    "yolov5": ("yolov5", from_yolov5),
    "transformers-rtdetr": ("rt-detr", from_rt_detr),
    "detr": ("detr", from_detr),
}


def shared(ours, theirs):
    """How many of their boxes we have too. Some families cut theirs to the picture."""
    ours, theirs = (
        [*rows[:, :4].clip(0, SIZE * 2).T, *(100 * rows[:, 4:].T)] for rows in (ours, theirs)
    )
    differences = np.abs(np.transpose(theirs)[:, None] - np.transpose(ours)).max(axis=2)
    return int((differences.min(axis=1, initial=1) < 0.1).sum())


def check(name, images):
    torch.manual_seed(0)
    expected, make = CASES[name]
    outputs, metadata, theirs = make(images)
    task, decoder = recognised(Probe(outputs, SIZE, metadata, names_in(metadata))) or (None, None)
    if task != expected:
        print(f"{name}: FAILED, taken for {task}")
        return False
    samples = [{key: values[n : n + 1] for key, values in outputs.items()} for n in range(4)]
    ours = [decoder.decode(sample)["boxes"].from_score(LEAST_SCORE).rows for sample in samples]
    same, counts = sum(map(shared, ours, theirs)), [sum(map(len, each)) for each in (ours, theirs)]
    # Rotated boxes are suppressed by another measure of overlap, which leaves others.
    passes = counts[1] >= 10 and same >= (0.95 * counts[1] if name == "obb" else max(counts))
    outcome = "ok" if passes else "FAILED"
    print(f"{name}: {outcome}, {same} boxes are the same, of our {counts[0]} and their {counts[1]}")
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder, of which the first four are used")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)} (all)")
    given = parser.parse_args()
    photos = sorted(given.photos.iterdir())[:4]
    pixels = np.stack([Image.open(photo).convert("RGB").resize(SIZE) for photo in photos])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    with tempfile.TemporaryDirectory() as folder:
        os.environ["YOLO_CONFIG_DIR"] = folder
        os.chdir(folder)
        outcomes = [check(name, images) for name in given.names or CASES]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
