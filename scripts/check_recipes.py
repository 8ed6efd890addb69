"""Measures how well a float model shows its recipe, to `recipe-doubtful` and to `match`.

python scripts/check_recipes.py DATA HUB WORK [MODEL ...] [--cost]

DATA is the third-party test data, and HUB the folder that export_models.py has filled. WORK keeps
the draws of photos, and the small outputs of slow models, so that a second run is quick.
"""

import argparse
import json
import os
import random
import shelve
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

import calibprep as cp
from calibprep import comparison
from calibprep.evaluation.consistency import SCALES, check_recipe, in_order, is_wide, with_values
from calibprep.evaluation.data import open_photos
from calibprep.evaluation.interpretation import Judging
from calibprep.evaluation.judge import Judge
from calibprep.matching.from_model import rank_recipes
from calibprep.models.model import load_model
from calibprep.quantization import pipeline
from calibprep.recipes.recipe import values_of
from calibprep.runtimes.model_file import ModelRunner
from calibprep.system.files import checksum
from calibprep.system.workers import meanwhile

PHOTOS, DRAWS = 24, 3
IMAGENET = "ImageNet's mean and std"
CANVASES = {
    "imagenet": {"fit": "crop", "crop_fraction": 0.875, "draft": False},
    "coco": {"fit": "letterbox", "fill": 114, "draft": False},
}
# Each model's folder, photos, size, and right values.
MODELS = {
    "yolox_nano": ("data", "coco", 416, "0..255", "bgr"),
    "yolo11n": ("data", "coco", 320, "0..1", "rgb"),
    "fastestdet": ("data", "coco", 352, "0..1", "bgr"),
    "mobilenet_v1": ("data", "imagenet", 128, "-1..1", "rgb"),
    "efficientnet_lite0": ("data", "imagenet", 224, "-1..1", "rgb"),
    "resnet50": ("hub", "imagenet", 224, IMAGENET, "rgb"),
    "vit": ("hub", "imagenet", 224, "-1..1", "rgb"),
    "detr": ("hub", "coco", 320, IMAGENET, "rgb"),
}
COLUMNS = {
    "false alarm": "False alarms",
    "gross": "Mistakes to or from 0..255 found",
    "other": "Other scales found",
    "first": "`match`: first",
    "tied": "first or tied",
    "labelled first": "With labels: first",
    "labelled tied": "first or tied",
    "odd": "False alarms on odd photos",
}


def draws(data, kind, work):
    """Disjoint ones, each as a plain list and with its labels."""
    coco = json.loads((data / "coco/annotations/instances.json").read_text())
    if kind == "coco":
        rows = [(data / "coco/images" / each["file_name"], each) for each in coco["images"]]
    else:
        lines = (data / "imagenet/labels.txt").read_text().splitlines()
        rows = [(data / "imagenet" / name, label) for name, label in map(str.split, lines)]
    random.Random(0).shuffle(rows)
    for number in range(DRAWS):
        drawn, folder = rows[number * PHOTOS :][:PHOTOS], work / f"{kind}{number}"
        (folder / "images").mkdir(parents=True, exist_ok=True)
        for path, _ in drawn:
            (folder / "images" / path.name).write_bytes(path.read_bytes())
        if kind == "coco":
            images = [image for _, image in drawn]
            ids = {image["id"] for image in images}
            objects = [each for each in coco["annotations"] if each["image_id"] in ids]
            labels = folder / "instances.json"
            labels.write_text(json.dumps(coco | {"images": images, "annotations": objects}))
        else:
            labels = folder / "labels.txt"
            labels.write_text("".join(f"images/{path.name} {label}\n" for path, label in drawn))
        yield folder / "images", labels


def odd_photos(data, work):
    """Lines of text, blurs of colour, and one scene from a still, shaking or turning camera."""
    rng, photos = np.random.default_rng(0), sorted((data / "coco/images").iterdir())
    for name, shift in {"still": 0.02, "shaking": 0.1, "turning": 0.4, "blurs": None}.items():
        (work / name).mkdir(exist_ok=True)
        scene = Image.open(rng.choice(photos)).convert("RGB")
        for number in range(PHOTOS):
            if shift is None:
                frame = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(
                    (320, 240)
                )
            else:
                corner = rng.uniform(0, shift, 2) * scene.size
                frame = scene.crop((*corner, *(corner + (1 - shift) * np.array(scene.size))))
            lit = np.asarray(frame) * rng.uniform(0.7, 1.1) + rng.normal(
                0, 3, (*frame.size[::-1], 3)
            )
            Image.fromarray(lit.clip(0, 255).astype(np.uint8)).save(work / name / f"{number}.jpg")
        yield work / name
    yield data / "lines/images"


def remember_outputs(store):
    """The same canvas is run with the same values many times here."""
    run = ModelRunner.run

    def remembered(self, feed, indices):
        key = Path(self.name).name + "".join(map(checksum, feed.values()))
        if key in store:
            return store[key]
        outputs = run(self, feed, indices)
        if sum(each.nbytes for each in outputs.values()) < 200_000:
            store[key] = outputs
        return outputs

    ModelRunner.run = remembered


def is_doubted(model, photos, recipe):
    batches = open_photos(model, photos, recipe, PHOTOS)
    return bool(check_recipe(Judge(model, batches, Judging())).problems)


def opened(name, data, hub):
    """The model, and its right recipe."""
    place, kind, side, scale, channels = MODELS[name]
    model = load_model((hub if place == "hub" else data / "models") / f"{name}.onnx")
    model.metadata["description"] = model.metadata["author"] = ""  # which would tell the recipe
    layout = model.recipe_fields(model.inputs[0])["layout"]
    canvas = cp.Recipe(width=side, height=side, layout=layout, scale=1, **CANVASES[kind])
    return model, with_values(canvas, in_order(SCALES[scale], channels))


def print_costs(names, data, hub, work):
    """The CPU time that the check adds to each function, with the right recipe."""
    spent = []

    def timed(*arguments, **options):
        start = time.process_time()
        found = check_recipe(*arguments, **options)
        spent.append(time.process_time() - start)
        return found

    def beforehand(job):
        """Or the CPU time of the job that runs beside the check would count as the check's."""
        with meanwhile(job) as finished:
            return nullcontext(finished)

    comparison.check_recipe = pipeline.check_recipe = timed
    comparison.meanwhile = beforehand
    jobs = [(cp.quantize, 32), (cp.compare, 48), (cp.compare, 96)]  # each with its count
    print(f"| Model | {' | '.join(f'`{job.__name__}`, {count}' for job, count in jobs)} |")
    print("|---" * (len(jobs) + 1) + "|")
    for name in names:
        (model, recipe), int8 = opened(name, data, hub), work / "int8.onnx"
        photos, shares = data / MODELS[name][1] / "images", []
        for job, count in jobs:
            start = time.process_time()
            files = (photos, int8) if job is cp.quantize else (int8, photos)
            job(model, *files, recipe=recipe, count=count)
            shares.append(f"{spent[-1] / (time.process_time() - start - spent[-1]):.0%}")
        print(f"| {name} | {' | '.join(shares)} |", flush=True)


def outcomes(name, data, hub, work):
    _, kind, side, scale, channels = MODELS[name]
    model, canvas = opened(name, data, hub)
    right = values_of(canvas)
    for photos, labels in draws(data, kind, work):
        yield "false alarm", is_doubted(model, photos, with_values(canvas, right))
        for other in list(SCALES.values())[:4]:
            is_gross = is_wide(other) != is_wide(right)
            for order in (
                ("rgb", "bgr") if is_gross else [channels] if other != SCALES[scale] else ()
            ):
                wrong = with_values(canvas, in_order(other, order))
                yield "gross" if is_gross else "other", is_doubted(model, photos, wrong)
        for prefix, source in {"": photos, "labelled ": labels}.items():
            ranking = rank_recipes(model, source, size=(side, side))
            assert ranking.basis in ("labels" if prefix else "consistency", "nothing"), (
                ranking.basis
            )
            own = [each for each in ranking.candidates if values_of(each.recipe) == right]
            is_found = ranking.basis != "nothing"
            yield f"{prefix}first", is_found and own[0] is ranking.candidates[0]
            yield f"{prefix}tied", is_found and any(each.is_tied for each in own)
    for photos in odd_photos(data, work):
        yield "odd", is_doubted(model, photos, with_values(canvas, right))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("data", "hub", "work"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--cost", action="store_true", help="time the check instead")
    given = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    given.work.mkdir(parents=True, exist_ok=True)
    if given.cost:
        print_costs(given.models, given.data, given.hub, given.work)
        return
    print(f"| Model | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}")
    with shelve.open(str(given.work / "outputs")) as store:
        remember_outputs(store)
        for name in given.models:
            counts = Counter(outcomes(name, given.data, given.hub, given.work))
            cells = (
                f"{counts[key, True]} of {counts[key, True] + counts[key, False]}"
                for key in COLUMNS
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
