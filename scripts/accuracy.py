"""Reproduces the table in docs/accuracy.md: YOLOX-Nano's mAP after each calibration.

python scripts/accuracy.py yolox_nano.onnx INSTANCES.json IMAGES

For each of three seeds, 32 photos calibrate and the others (up to 500) are scored.
"""

import io
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import calibprep as cp
from calibprep.quantization import graph, runtime
from calibprep.recipes.model import load_model

RECIPE = cp.Recipe.preset("yolox", width=416, height=416)
STRIDES = np.concatenate([np.full((416 // s) ** 2, s) for s in (8, 16, 32)])[:, None]
CELLS = np.concatenate([np.indices((416 // s,) * 2)[::-1].reshape(2, -1).T for s in (8, 16, 32)])
MEAN, STD = np.float32([[0.406, 0.456, 0.485], [0.225, 0.224, 0.229]])[..., None, None]
MISTAKES = {
    "divided by 255": lambda x, black: x / 255,
    "ImageNet's mean and std": lambda x, black: (x / 255 - MEAN) / STD,
    "black padding": lambda x, black: black,
    "one black frame": lambda x, black: np.concatenate([x[:1] * 0, x[1:]]),
}


def calibprep(*words):
    command = [sys.executable, "-m", "calibprep", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


def mean_average_precision(model, coco, folder, scored):
    session, found, classes = runtime.session(load_model(model), True), [], sorted(coco.cats)
    for image in scored:
        tensor, placement = RECIPE.apply_with_placement(folder / image["file_name"])
        rows = session.run(None, {"images": tensor[None]})[0][0]
        centres, sizes = (rows[:, :2] + CELLS) * STRIDES, np.exp(rows[:, 2:4].clip(max=9)) * STRIDES
        boxes = placement.to_source(np.hstack([centres - sizes / 2, centres + sizes / 2]))
        boxes[:, 2:] -= boxes[:, :2]
        scores, kinds = rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
        for n in cv2.dnn.NMSBoxesBatched(boxes, scores, kinds, 0.01, 0.65):
            entry = {"image_id": image["id"], "category_id": classes[kinds[n]]}
            found.append(entry | {"bbox": boxes[n].tolist(), "score": float(scores[n])})
    if not found:
        return 0
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.params.imgIds = [image["id"] for image in scored]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def models(model, folder, work, seed):
    """Each row's name, model and remark."""
    result = work / "int8.onnx"
    yield "float", model, ""
    quantize = ["quantize", model, work / "set", "-o", result, "--check", folder]
    named = [drop["layer"] for drop in calibprep(*quantize)["worst_layers"]]
    excluding = [f"--exclude={name}" for name in named]
    for name, options in {
        "INT8": [],
        "--method percentile": ["--method=percentile"],
        "--exclude what it names": excluding,
        "--for tensorrt": ["--for=tensorrt"],
        "--for tensorrt, excluding": ["--for=tensorrt", *excluding],
    }.items():
        yield name, result, f"{calibprep(*quantize, *options)['sqnr_db']['output']:.1f} dB"
    # `quantize` refuses most of these, so they go around its checks.
    (work / "float.onnx").write_bytes(graph.prepared(model).SerializeToString())
    on_black = cp.Recipe.preset("yolox", width=416, height=416, fill=0)
    black = cp.BatchStream.from_images(folder, on_black, 32, count=32, seed=seed)[0]
    for name, spoil in MISTAKES.items():
        np.save(work / "x.npy", spoil(cp.BatchStream(work / "set", 32)[0], black))
        stream, paths = cp.BatchStream(work / "x.npy"), (work / "float.onnx", result)
        with runtime.driving(model):
            runtime.calibrate(*paths, stream, "images", "minmax", "onnxruntime", named, None)
        problems = cp.validate(work / "x.npy", recipe=RECIPE).problems
        yield f"excluding, {name}", result, "/".join(sorted({p.code for p in problems}))


def main(model, annotations, folder):
    coco, table = COCO(annotations), {}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as temporary:
            work = Path(temporary)
            cp.build(folder, work / "set", RECIPE, count=32, seed=seed)
            used = {
                i["source"] for i in json.loads((work / "set/manifest.json").read_text())["images"]
            }
            scored = [image for image in coco.imgs.values() if image["file_name"] not in used][:500]
            for name, path, remark in models(model, folder, work, seed):
                score = mean_average_precision(path, coco, folder, scored)
                table.setdefault(name, []).append((score, remark))
    for name, runs in table.items():
        scores, remarks = zip(*runs, strict=True)
        spread = f"{np.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"
        print(f"| {name} | {spread} | {', '.join(dict.fromkeys(remarks))} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
