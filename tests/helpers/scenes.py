"""Labelled scenes, and for every task the outputs of a model that is right about each of them.

A model looks its outputs up by the photo's brightness, so any layout can be written with NumPy.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from drawing import save
from onnx import helper, numpy_helper

import calibprep as cp

SIZE, COUNT, CLASSES = (96, 64), 30, 3
RECIPE = cp.Recipe(width=96, height=64, scale=1)
GRIDS = {8: (8, 12), 16: (4, 6), 32: (2, 3)}
CELLS = np.array([(x, y, s) for s, (h, w) in GRIDS.items() for y in range(h) for x in range(w)])
DARKEST = 40  # the brightest pixel of the first scene
SIDES = np.tile(SIZE, 2)


class Scene(NamedTuple):
    """Three objects, one of each class, and one on each stride's grid."""

    places: np.ndarray  # among the cells
    centred: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    points: np.ndarray
    angles: np.ndarray
    random: np.random.Generator

    @property
    def corners(self):
        centres, halves = self.centred[:, :2], self.centred[:, 2:] / 2
        return np.hstack([centres - halves, centres + halves])

    @property
    def label_map(self):
        labels = np.zeros(SIZE[::-1], np.uint8)
        for (left, top, right, bottom), kind in zip(self.corners.astype(int), self.classes):  # noqa: B905
            labels[top:bottom, left:right] = kind + 1
        return labels


def scene(number):
    random = np.random.default_rng(number)
    centres = (CELLS[:, :2] + 0.5) * CELLS[:, 2:]
    is_inside = ((centres >= 16) & (centres <= np.subtract(SIZE, 16))).all(axis=1)
    places = np.array(
        [random.choice(np.flatnonzero(is_inside & (CELLS[:, 2] == s))) for s in GRIDS]
    )
    shifts = random.choice([-3, 3], (3, 2))
    sizes = np.column_stack([random.choice([20, 24, 26], 3), random.choice([10, 12, 14], 3)])
    centred = np.hstack([centres[places] + shifts, sizes])
    points = centred[:, None, :2] + random.uniform(-4, 4, (3, 17, 2))
    visibility = random.choice([0.05, 0.95], (3, 17, 1), p=[0.3, 0.7])
    scores, angles = random.uniform(0.3, 0.95, 3), random.uniform(0.8, 1.5, 3)
    points = np.dstack([points, visibility])
    return Scene(places, centred, random.permutation(3), scores, points, angles, random)


def logit(shares):
    return np.log(shares / (1 - shares))


def candidates(s, width, low, high, objects):
    """A row for each cell, with noise in the background."""
    table = s.random.uniform(low, high, (len(CELLS), width))
    table[s.places] = objects
    return table


def boxes(s):
    return candidates(s, 4, 8, 60, s.centred)


def class_scores(s):
    return candidates(s, 3, 1e-4, 5e-4, 1e-4 + np.eye(3)[s.classes] * s.scores[:, None])


def with_objectness(s, first):
    classes = candidates(s, 3, 0.1, 0.5, 0.01 + 0.98 * np.eye(3)[s.classes])
    return np.hstack([first, candidates(s, 1, 1e-4, 5e-4, s.scores[:, None]), classes])


def yolox(s):
    cells = CELLS[s.places]
    scaled = s.centred / cells[:, 2:]
    offsets = np.hstack([scaled[:, :2] - cells[:, :2], np.log(scaled[:, 2:])])
    return with_objectness(s, candidates(s, 4, -1, 1, offsets))


def maps(table, name):
    return {f"{name}{k}": table[CELLS[:, 2] == k].T.reshape(-1, *grid) for k, grid in GRIDS.items()}


def heads(s):
    cells = CELLS[s.places]
    sides = np.abs(s.corners / cells[:, 2:] - np.tile(cells[:, :2] + 0.5, 2))
    # Two neighbouring bins share each side's probability, so that its mean is the distance.
    bins = np.log((1 - np.abs(sides[..., None] - np.arange(16))).clip(min=1e-7)) + 8
    scores = class_scores(s)
    sums = scores.sum(axis=1, keepdims=True)
    distances = candidates(s, 64, 0, 3, bins.reshape(3, 64))
    return maps(distances, "sides") | maps(scores, "scores") | maps(sums, "sums")


def fastestdet(s):
    table = np.hstack(
        [np.zeros((96, 1)), s.random.uniform(-1, 1, (96, 4)), np.full((96, 3), 1 / 3)]
    )
    for row, (centred, kind) in enumerate(zip(s.centred, s.classes, strict=True)):
        place = centred[:2] / 8
        cell = np.clip(np.add(place.astype(int), [0, row % 2]), 0, [11, 7])
        box = [*np.arctanh((place - cell).clip(-0.99, 0.99)), *logit(centred[2:] / SIZE)]
        table[cell[1] * 12 + cell[0]] = [s.scores[row], *box, *np.eye(3)[kind]]
    return table.T.reshape(8, 8, 12)


def segments(s):
    """Each object's prototype is positive on the left two thirds of it."""
    prototypes = np.full((4, *SIZE[::-1]), -4.0) + s.random.uniform(0, 1, (4, *SIZE[::-1]))
    for kind, (left, top, right, bottom) in zip(s.classes, outlines(s).astype(int), strict=True):
        prototypes[kind, top:bottom, left:right] = 4
    coefficients = candidates(s, 4, -1, 1, np.eye(4)[s.classes] + [0, 0, 0, 0.1])
    return {"out": np.hstack([boxes(s), class_scores(s), coefficients]).T, "protos": prototypes}


def outlines(s):
    return s.corners - [0, 0, 8, 0]


def poses(s):
    points = candidates(s, 51, 0, 1, s.points.reshape(3, 51))
    return {"out": np.hstack([boxes(s), class_scores(s), points]).T}


def listed(s, first):
    return np.vstack([np.column_stack([first, s.scores, s.classes]), np.zeros((7, 6))])


def queries(s, no_object):
    logits = logit(class_scores(s))
    if no_object:
        logits = np.hstack([logits, np.zeros((len(CELLS), 1))]) + 5
    return {"logits": logits, "boxes": boxes(s) / SIDES}


def smooth(s, channels):
    return np.kron(s.random.uniform(0.1, 0.9, (channels, 4, 6)), np.ones((16, 16)))


def probabilities(kind, s):
    return np.roll([0.8, 0.15, 0.05] + s.random.uniform(0, 0.04) * np.array([1, -1, 0]), kind)


def lists(rows, **names):
    spans = {"boxes": slice(4), "scores": 4, "classes": 5}
    return {names.get(key, key): rows[:, span] for key, span in spans.items()}


def ssd(s):
    rows = listed(s, (s.corners / SIDES)[:, [1, 0, 3, 2]])
    return lists(rows, boxes="a", classes="b", scores="c") | {"count": np.float32(3)}


def only_boxes(outputs):
    table = outputs["out"][0].T
    rows = table[table[:, 4:7].max(axis=1) > 0.01]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return {"boxes": np.c_[corners, rows[:, 4:7].max(axis=1), rows[:, 4:7].argmax(axis=1)]}


class Form(NamedTuple):
    """`groups` gives, for some outputs, the axis of their columns and each group's span."""

    task: object
    outputs: object
    labels: str | None
    groups: dict = {}  # noqa: RUF012
    metadata: dict = {}  # noqa: RUF012


def table_groups(axis, *more, objectness=0):
    first = 4 + objectness
    spans = [slice(0, 2), slice(2, 4), slice(4, first), slice(first, first + 3), *more]
    return {"out": (axis, [span for span in spans if span.start != span.stop])}


NAMED = {"names": "['a', 'b', 'c']"}
POINTS = [slice(7, None), slice(7, None, 3), slice(9, None, 3), slice(40, 42)]
FORMS = {
    "yolov8": Form(
        "yolov8",
        lambda s: {"out": np.hstack([boxes(s), class_scores(s)]).T},
        "coco",
        table_groups(1),
    ),
    "yolov8, cut": Form("yolov8", lambda s: {"s": class_scores(s).T, "b": boxes(s).T}, "coco"),
    "masks": Form(
        "yolov8", segments, "coco", table_groups(1, slice(7, None)), NAMED | {"task": "segment"}
    ),
    "keypoints": Form("yolov8", poses, "coco", table_groups(1, *POINTS), NAMED | {"task": "pose"}),
    "rotated": Form(
        "yolov8",
        lambda s: {
            "out": np.hstack(
                [boxes(s), class_scores(s), candidates(s, 1, 0, 2, s.angles[:, None])]
            ).T
        },
        "rotated",
        table_groups(1, slice(7, 8)),
        NAMED | {"task": "obb"},
    ),
    "yolov5": Form(
        "yolov5",
        lambda s: {"out": with_objectness(s, boxes(s))},
        "coco",
        table_groups(2, objectness=1),
    ),
    "yolox": Form("yolox", lambda s: {"out": yolox(s)}, "coco", table_groups(2, objectness=1)),
    "yolox, cut": Form("yolox", lambda s: maps(yolox(s), "map"), "coco"),
    "yolov8-heads": Form("yolov8-heads", heads, "coco"),
    "fastestdet": Form(
        "fastestdet",
        lambda s: {"out": fastestdet(s)},
        "coco",
        {"out": (1, [slice(1), slice(1, 3), slice(3, 5), slice(5, 8)])},
    ),
    "yolov10": Form(
        "yolov10",
        lambda s: {"out": listed(s, s.corners)},
        "coco",
        {"out": (2, [slice(4), slice(4, 5), slice(5, 6)])},
    ),
    "ssd": Form("ssd", ssd, "coco"),
    "detr": Form("detr", lambda s: queries(s, no_object=True), "coco"),
    "rt-detr": Form("rt-detr", lambda s: queries(s, no_object=False), "coco"),
    "rt-detr, listed": Form("rt-detr", lambda s: lists(listed(s, s.corners)), "coco"),
    "classes": Form("classes", lambda s: {"out": probabilities(s.classes[0], s)}, "folders"),
    "two heads": Form(
        "classes",
        lambda s: {
            "a": probabilities(s.classes[0], s),
            "b": probabilities(s.classes[1], s),
        },
        "folders",
    ),
    "tags": Form("tags", lambda s: {"out": logit(s.points[0, :8, 2])}, None),
    "embedding": Form("embedding", lambda s: {"out": s.random.normal(size=32)}, None),
    "ctc": Form(
        "ctc",
        lambda s: {"out": 0.02 + 0.92 * np.eye(4)[np.kron(s.classes + 1, [1, 0, 0])]},
        "texts",
        metadata={"character": "a\nb\nc"},
    ),
    "mask": Form("mask", lambda s: {"out": 8 * np.eye(4)[s.label_map] - 3}, "masks"),
    "depth": Form("depth", lambda s: {"out": smooth(s, 1)}, None),
    "picture": Form("picture", lambda s: {"out": smooth(s, 3)}, None),
    "a decode function that reads a part": Form(
        only_boxes, poses, "coco", table_groups(1, *POINTS)
    ),
    "points": Form(
        lambda outputs: {"points": outputs["out"][0]},
        lambda s: {"out": s.points[0, :, :2]},
        None,
        {"out": (1, [slice(None), slice(1), slice(9, 17)])},
    ),
}


def all_outputs(form):
    """Each output for all the scenes, along the first axis."""
    each = [form.outputs(scene(number)) for number in range(COUNT)]
    return {name: np.float32([outputs[name] for outputs in each]) for name in each[0]}


def looking_up(path, outputs, metadata=None):
    """A model that gives these outputs, for the scene whose number is the photo's brightness."""
    nodes = [
        helper.make_node("ReduceMax", ["images"], ["brightness"], axes=[1, 2, 3], keepdims=0),
        helper.make_node("Cast", ["brightness"], ["number"], to=onnx.TensorProto.INT64),
        *(helper.make_node("Gather", [f"all {name}", "number"], [name]) for name in outputs),
    ]
    graph = helper.make_graph(
        nodes,
        "scenes",
        [helper.make_tensor_value_info("images", 1, [1, 3, *SIZE[::-1]])],
        [helper.make_tensor_value_info(name, 1, [1, *v.shape[1:]]) for name, v in outputs.items()],
        [
            numpy_helper.from_array(v[np.r_[-DARKEST:COUNT] % COUNT], f"all {name}")
            for name, v in outputs.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def giving(outputs):
    """The same as a function."""
    return lambda feed: {
        name: v[[int(feed["images"].max()) - DARKEST]] for name, v in outputs.items()
    }


def write_data(root, labels, order=(0, 1, 2)):
    """Photos with labels of this kind, in which class N is called `order[N]`."""
    root, scenes = Path(root), [scene(number) for number in range(COUNT)]
    for number, s in enumerate(scenes):
        folder = "abc"[order[s.classes[0]]] if labels == "folders" else "images"
        # The brightest pixel says which scene it is.
        pixels = np.random.default_rng(number).integers(
            0, DARKEST + number + 1, (*SIZE[::-1], 3), np.uint8
        )
        save(pixels, root / folder / f"{number}.png")
        if labels == "masks":
            save(np.uint8([0, *np.add(order, 1)])[s.label_map], root / "masks" / f"{number}.png")
    if labels == "texts":
        texts = ("".join("abc"[order[kind]] for kind in s.classes) for s in scenes)
        lines = [f"images/{number}.png\t{text}" for number, text in enumerate(texts)]
        (root / "list.txt").write_text("\n".join(lines))
        return root / "list.txt"
    if labels in ("coco", "rotated"):
        images = [{"id": n, "file_name": f"images/{n}.png"} for n in range(COUNT)]
        found = [(n, s, row) for n, s in enumerate(scenes) for row in range(3)]
        annotations = [
            annotation(s, row, labels == "rotated")
            | {"id": id, "image_id": n, "category_id": order[s.classes[row]] + 1}
            for id, (n, s, row) in enumerate(found, 1)
        ]
        categories = [{"id": n + 1, "name": name} for n, name in enumerate("abc")]
        images = [image | {"width": SIZE[0], "height": SIZE[1]} for image in images]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "instances.json").write_text(json.dumps(content))
        return root / "instances.json"
    return root


def annotation(s, row, is_rotated):
    left, top, right, bottom = (s.corners if is_rotated else outlines(s))[row]
    polygon = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    if is_rotated:
        turned = (polygon - s.centred[row, :2]) @ [1, 1j] * np.exp(1j * s.angles[row])
        polygon = np.column_stack([turned.real, turned.imag]) + s.centred[row, :2]
    points = np.column_stack([s.points[row, :, :2], 2 * (s.points[row, :, 2] > 0.5)])
    return {
        "bbox": [*s.corners[row, :2].tolist(), *s.centred[row, 2:].tolist()],
        "segmentation": [polygon.ravel().tolist()],
        "keypoints": points.ravel().tolist(),
    }
