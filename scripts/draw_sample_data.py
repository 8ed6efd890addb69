"""Draws sample_data/: photos, a COCO data set of others, and a PPM folder with the usual faults."""

import json
import random
import shutil
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

ROOT = Path(__file__).parent.parent / "sample_data"
SIZES = [(640, 480), (480, 640), (640, 360), (500, 500), (333, 500), (800, 240), (200, 150)]
SKIES = [
    ("#5aa0e6", "#e8f4ff"),
    ("#f0734b", "#ffe3a3"),
    ("#141e46", "#5a6eaa"),
    ("#8c9aa5", "#eef"),
]
GROUNDS = ["#4f9a46", "#c9a75c", "#2f6a4a", "#e6eef2", "#77706a"]
PAINTS = ["#d8433c", "#f2b632", "#2e6fd1", "#f4f1e8", "#8e4bb5", "#17a398"]


def house(pen, x, y, size, paint):
    pen.rectangle([x, y + size * 0.4, x + size, y + size], paint)
    pen.polygon([(x, y + size * 0.4), (x + size / 2, y), (x + size, y + size * 0.4)], "#6b3226")
    pen.rectangle([x + size * 0.4, y + size * 0.65, x + size * 0.6, y + size], "#33261f")


def tree(pen, x, y, size, paint):
    pen.rectangle([x + size * 0.44, y + size * 0.6, x + size * 0.56, y + size], "#5b3a1e")
    pen.ellipse([x, y, x + size, y + size * 0.75], "#1f7035")


def car(pen, x, y, size, paint):
    pen.rounded_rectangle(
        [x + size * 0.2, y + size * 0.45, x + size * 0.8, y + size * 0.8], 6, "#bde"
    )
    pen.rounded_rectangle([x, y + size * 0.65, x + size, y + size * 0.9], 6, paint)
    for left in (0.12, 0.66):
        pen.ellipse([x + size * left, y + size * 0.78, x + size * (left + 0.22), y + size], "#000")


def balloon(pen, x, y, size, paint):
    pen.line([x + size / 2, y + size * 0.7, x + size / 2, y + size], "#fff", 2)
    pen.ellipse([x + size * 0.2, y, x + size * 0.8, y + size * 0.72], paint)


THINGS = [house, tree, car, balloon]


def scene(seed, width, height):
    """The picture, and each thing's class and box."""
    draw = random.Random(seed)
    top, bottom = (Image.new("RGB", (width, height), colour) for colour in draw.choice(SKIES))
    image = Image.composite(bottom, top, Image.linear_gradient("L").resize((width, height)))
    pen, horizon = ImageDraw.Draw(image), height * draw.uniform(0.35, 0.7)
    hills = [(width * n / 5, horizon + draw.uniform(-0.15, 0.1) * height) for n in range(6)]
    pen.polygon([*hills, (width, height), (0, height)], draw.choice(GROUNDS))
    things = []
    for _ in range(draw.randint(2, 5)):
        kind, size = draw.randrange(len(THINGS)), int(min(width, height) * draw.uniform(0.2, 0.42))
        lowest = (
            0 if THINGS[kind] is balloon else max(0, min(int(horizon - size / 2), height - size))
        )
        things.append(
            (draw.randint(lowest, height - size), draw.randint(0, width - size), size, kind)
        )
    for y, x, size, kind in sorted(things):
        THINGS[kind](pen, x, y, size, draw.choice(PAINTS))
    boxes = [(kind + 1, [x, y, size, size]) for y, x, size, kind in things]
    return image.filter(ImageFilter.GaussianBlur(0.6)), boxes


def draw_photos(folder):
    folder.mkdir()
    for number in range(1, 33):
        image, _ = scene(200 + number, *SIZES[number % len(SIZES)])
        image.save(folder / f"{number:02d}.jpg", quality=75)


def draw_coco(folder):
    (folder / "images").mkdir(parents=True)
    (folder / "annotations").mkdir()
    images, annotations = [], []
    for id in range(1, 33):
        width, height = SIZES[id % len(SIZES)]
        image, boxes = scene(id, width, height)
        image.save(folder / "images" / f"{id:012d}.jpg", quality=80)
        images.append({"id": id, "file_name": f"{id:012d}.jpg", "width": width, "height": height})
        for category, box in boxes:
            entry = {"id": len(annotations) + 1, "image_id": id, "category_id": category}
            annotations.append(entry | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": n, "name": thing.__name__} for n, thing in enumerate(THINGS, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations" / "instances.json").write_text(json.dumps(content) + "\n")


def draw_broken_ppms(folder):
    def ppm(seed, width=96, height=96, header=b"P6\n%d %d\n255\n"):
        return header % (width, height) + scene(seed, width, height)[0].tobytes()

    files = {
        "good_1": ppm(101),
        "good_2": ppm(102),
        "too_large": ppm(103, 128, 96),
        "too_small": ppm(104, 96, 64),
        "comment": ppm(105, header=b"P6\n#copied from a JPEG\n%d %d\n255\n"),
        "crlf": ppm(106, header=b"P6\r\n%d %d\r\n255\r\n"),
        "cut_short": ppm(107)[:20_000],
        "zero": b"P6\n0 0\n255\n",
    }
    folder.mkdir()
    for stem, data in files.items():
        (folder / f"{stem}.ppm").write_bytes(data)


if __name__ == "__main__":
    folders = {"photos": draw_photos, "coco": draw_coco, "broken_ppm": draw_broken_ppms}
    for name, draw in folders.items():
        shutil.rmtree(ROOT / name, ignore_errors=True)
        draw(ROOT / name)
