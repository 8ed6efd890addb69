"""A classifier and a detector of colours, with labelled photos on which both are always right."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from drawing import onnx_model, picture, save

import calibprep as cp

COLOURS = ["red", "green", "blue"]
RECIPE = cp.Recipe(width=64, height=64, scale="1/255")
FLAGS = "--scale 1/255"


def with_metadata(path, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def classifier(path, batch=1, order=(0, 1, 2)):
    nodes = [
        ("GlobalAveragePool", ["images"], "means", {}),
        ("Flatten", ["means"], "flat", {}),
        ("MatMul", ["flat", "w"], "sums", {}),
        ("Softmax", ["sums"], "out", {}),
    ]
    weights = {"w": 30 * np.eye(3, dtype="f4")[:, order]}
    return onnx_model(path, {"images": [batch, 3, 64, 64]}, nodes, weights)


def class_folders(root, count=30, names=("0", "1", "2")):
    """Photo N is mostly of colour N % 3."""
    for number in range(count):
        pixels = picture(number, 64, 64) // 4
        pixels[..., number % 3] += 150
        save(pixels, Path(root, names[number % 3], f"{number:03d}.jpg"))
    return Path(root)


def detector(path):
    """In YOLOv8's form. It finds each cell of stride 16 that is full of one colour."""
    rows, columns = np.divmod(np.arange(16), 4)
    boxes = np.full((1, 4, 84), 8, "f4")
    boxes[0, :, 64:80] = [16 * columns + 8, 16 * rows + 8, [16] * 16, [16] * 16]
    weights = {"boxes": boxes, "shape": np.int64([1, 3, 16]), "half": np.float32(0.6)}
    weights |= {"gain": np.float32(20), "fine": np.zeros((1, 3, 64), "f4")}
    weights |= {"coarse": np.zeros((1, 3, 4), "f4")}
    nodes = [
        ("AveragePool", ["images"], "cells", {"kernel_shape": [16, 16], "strides": [16, 16]}),
        ("Reshape", ["cells", "shape"], "flat", {}),
        ("Sub", ["flat", "half"], "over", {}),
        ("Mul", ["over", "gain"], "logits", {}),
        ("Sigmoid", ["logits"], "middle", {}),
        ("Concat", ["fine", "middle", "coarse"], "scores", {"axis": 2}),
        ("Concat", ["boxes", "scores"], "out", {"axis": 1}),
    ]
    return onnx_model(path, {"images": [1, 3, 64, 64]}, nodes, weights)


def squares(count):
    """128x64 photos, which a letterbox halves and moves down. Each has a square of each colour."""
    for number in range(count):
        pixels, boxes = picture(number, 128, 64) // 8, []
        for colour, cell in enumerate(np.random.default_rng(number).permutation(8)[:3].tolist()):
            x, y = 32 * (cell % 4), 32 * (cell // 4)
            pixels[y : y + 32, x : x + 32, colour] += 215
            boxes.append((colour, x, y))
        yield f"{number:03d}", pixels, boxes


def coco(root, count=24, ids=(1, 2, 3), names=COLOURS):
    images, annotations = [], []
    for number, (stem, pixels, boxes) in enumerate(squares(count)):
        save(pixels, Path(root, "images", f"{stem}.jpg"))
        images.append({"id": number, "file_name": f"{stem}.jpg", "width": 128, "height": 64})
        annotations += [
            {"id": 3 * number + colour, "image_id": number, "category_id": ids[colour]}
            | {"bbox": [x, y, 32, 32]}
            for colour, x, y in boxes
        ]
    categories = [{"id": id, "name": name} for id, name in zip(ids, names, strict=True)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    Path(root, "annotations").mkdir()
    Path(root, "annotations/instances.json").write_text(json.dumps(content))
    return Path(root)


def yolo(root, count=24):
    Path(root, "labels").mkdir(parents=True)
    for stem, pixels, boxes in squares(count):
        save(pixels, Path(root, "images", f"{stem}.jpg"))
        lines = [f"{colour} {(x + 16) / 128} {(y + 16) / 64} 0.25 0.5" for colour, x, y in boxes]
        Path(root, "labels", f"{stem}.txt").write_text("\n".join(lines))
    Path(root, "data.yaml").write_text(f"val: images\nnames: {COLOURS}\n")
    return Path(root, "data.yaml")


def changed(model, change=lambda out, number: out):
    """A second model as a function: the first, with the output of each call changed."""
    session, calls = onnxruntime.InferenceSession(model), []

    def run(inputs):
        calls.append(None)
        return {"out": change(session.run(None, inputs)[0], len(calls) - 1)}

    return run
