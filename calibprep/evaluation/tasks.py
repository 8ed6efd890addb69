"""The table of tasks: how each kind of model is recognised, and how its outputs are decoded."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibprep.evaluation import detectors
from calibprep.evaluation.answers import Embedding, Label, Mask
from calibprep.evaluation.output_kinds import EMBEDDING_WORDS, Kind
from calibprep.evaluation.probe import Decoder, Probe, are_shares, softmax, sum_to_one
from calibprep.problems import UsageError, one_of
from calibprep.problems.wording import dimensions, some
from calibprep.runtimes.runner import Outputs
from calibprep.system.arrays import Array

_IMAGENET_WIDTHS = (1000, 1001)
_MASK_WORDS = re.compile("mask|seg|logit", re.IGNORECASE)


def _vectors_in(probe: Probe) -> dict[str, Array]:
    """The outputs that are one row of numbers for each sample."""
    return {
        name: values.reshape(len(values), -1)
        for name, values in probe.batched.items()
        if values.dtype.kind == "f" and 1 < math.prod(values.shape[1:]) == max(values.shape[1:])
    }


def _class_scores(probe: Probe) -> Decoder | None:
    vectors = _vectors_in(probe)
    if not vectors:
        return None
    name = next((name for name in vectors if probe.kinds.get(name) == "class scores"), None)
    name = name or next(iter(vectors))
    probed, classes = vectors[name], vectors[name].shape[1]
    are_logits = not are_shares(probed)

    def decode(outputs: Outputs) -> Label:
        values = outputs[name].reshape(1, -1).astype(np.float32)
        probabilities = softmax(values) if are_logits else values
        best = int(values.argmax())
        return Label(best, float(probabilities[0, best]), probabilities)

    # Coordinates, and the scores of a model with several labels for a photo, are never negative.
    ends_a_classifier = probe.kinds.get(name) == "class scores" and probed.min() < 0
    is_certain = (
        probe.metadata.get("task") == "classify"
        or sum_to_one(probed, axis=1)
        or classes in (*_IMAGENET_WIDTHS, probe.labelled_classes)
        or ends_a_classifier
    )
    return Decoder(decode, is_certain and len(probe.outputs) == 1, classes)


def _embedding(probe: Probe) -> Decoder | None:
    vectors = _vectors_in(probe)
    if not vectors:
        return None
    name = next(filter(EMBEDDING_WORDS.search, vectors), next(iter(vectors)))

    def decode(outputs: Outputs) -> Embedding:
        return Embedding(outputs[name].ravel().astype(np.float64))

    has_length_one = np.allclose(np.linalg.norm(vectors[name], axis=1), 1, atol=1e-2)
    is_normalised = has_length_one and not sum_to_one(vectors[name], axis=1)
    is_named = all(map(EMBEDDING_WORDS.search, probe.outputs))
    is_alone = len(probe.outputs) == 1
    return Decoder(decode, len(vectors) == 1 and (is_named or (is_alone and is_normalised)))


def _ctc(probe: Probe) -> Decoder | None:
    tables = probe.with_axes(3)
    if len(tables) != 1:
        return None
    [(name, probed)] = tables.items()
    classes = probed.shape[2]
    if min(probed.shape[1:]) < 2:
        return None
    are_logits = not are_shares(probed)
    # The blank is the commonest class, and is the first or, as in TensorFlow, the last.
    counts = np.bincount(probed.argmax(axis=2).ravel(), minlength=classes)
    blank = 0 if counts[0] >= counts[-1] else classes - 1
    # PaddleOCR lists its letters between the blank and the space.
    letters = ["", *str(probe.metadata.get("character", "")).splitlines(), " "]
    has_letters = "character" in probe.metadata and len(letters) - classes in (0, 1)

    def decode(outputs: Outputs) -> Label:
        values = outputs[name][0].astype(np.float32, copy=False)
        probabilities = softmax(values) if are_logits else values
        path = values.argmax(axis=1)
        steps = np.flatnonzero((path != blank) & (np.diff(path, prepend=-1) != 0))
        if has_letters:
            text = "".join(letters[index] for index in path[steps]).strip()
        else:
            text = "".join(f"[{index}]" for index in path[steps])
        confidence = float(probabilities[steps, path[steps]].mean()) if len(steps) else None
        return Label(text, confidence, probabilities)

    is_wide = probe.size is not None and probe.size[0] >= 2 * probe.size[1]
    is_mostly_blank = counts[blank] > 0.3 * counts.sum()
    reads_a_line = is_wide and is_mostly_blank and (are_logits or sum_to_one(probed, axis=2))
    note = "" if has_letters else "The model names no letters, so texts are shown as class numbers."
    return Decoder(decode, (has_letters or reads_a_line) and len(probe.outputs) == 1, None, note)


def _mask(probe: Probe) -> Decoder | None:
    maps = probe.with_axes(4) or probe.with_axes(3)
    if not maps:
        return None
    name, probed = next(iter(maps.items()))  # any further maps are a model's auxiliary heads
    class_axis = _class_axis(probed, probe.size)
    classes = probed.shape[class_axis] if class_axis else 1
    holds_indices = classes == 1 and not (probed % 1).any() and not are_shares(probed)
    threshold = 0.5 if are_shares(probed) else 0.0

    def decode(outputs: Outputs) -> Mask:
        values = outputs[name]
        if classes > 1:
            return Mask(values.argmax(axis=class_axis)[0].astype(np.int32))
        plane = (values.squeeze(class_axis) if class_axis else values)[0]
        return Mask((plane.round() if holds_indices else plane > threshold).astype(np.int32))

    sides = [side for axis, side in enumerate(probed.shape) if axis not in (0, class_axis)]
    covers_the_input = probe.size is not None and tuple(reversed(sides)) == probe.size
    if classes == 1:
        # A depth map or a restored picture is not nearly all 0 and 1.
        is_decided = are_shares(probed) and (np.abs(probed - 0.5) > 0.48).mean() > 0.6
        is_a_mask = is_decided or (holds_indices and probed.dtype.kind in "iu")
    else:
        is_no_picture = classes > 4 and not are_shares(probed) and probed.min() < -1
        is_a_mask = is_no_picture or sum_to_one(probed, axis=class_axis or 1)
    is_named = _MASK_WORDS.search(name) is not None and probed.ndim == 4
    is_certain = (is_a_mask and (covers_the_input or is_named)) or (is_named and covers_the_input)
    are_alike = all(values.shape == probed.shape for values in probe.outputs.values())
    return Decoder(decode, is_certain and are_alike, max(classes, 2))


def _class_axis(maps: Array, size: tuple[int, int] | None) -> int | None:
    """The other two have the input's proportions."""
    if maps.ndim == 3:
        return None
    width, height = size or (1, 1)

    def distortion(rows: int, columns: int) -> float:
        return float(abs(np.log(max(rows, 1) * width / (max(columns, 1) * height))))

    return 1 if distortion(*maps.shape[2:]) <= distortion(*maps.shape[1:3]) else 3


class Task(NamedTuple):
    about: str
    outputs: str
    decoder_for: Callable[[Probe], Decoder | None]
    kind: Kind | None = None  # of a model's only output, where its shape alone could mislead


# Where several are certain, the first counts.
TASKS = {
    "embedding": Task("a feature vector", "1xD", _embedding, "embedding"),
    "classes": Task("class scores", "1xC logits or probabilities", _class_scores, "class scores"),
    "yolov8": Task(
        "boxes of YOLOv8, 9, 11 and 12",
        "1x(4+C)xN, with any masks, keypoints or angle after the scores",
        detectors.yolov8,
    ),
    "yolov8-heads": Task(
        "boxes of YOLOv8 and its kin, cut at the head's maps for RKNN or Hailo",
        "for each stride, 64 channels of box distributions and C of class scores",
        detectors.yolov8_heads,
    ),
    "yolov5": Task("boxes of YOLOv5, 6 and 7", "1xNx(5+C), with objectness", detectors.yolov5),
    "yolox": Task("boxes of YOLOX", "1xNx(5+C), with offsets and log sizes", detectors.yolox),
    "yolov10": Task(
        "boxes of YOLOv10, YOLO26 and exports with NMS",
        "1xNx6: corners, score and class",
        detectors.yolov10,
    ),
    "detr": Task(
        "boxes of DETR",
        "1xNx(C+1) logits whose last class is 'no object', and 1xNx4 boxes",
        detectors.detr,
    ),
    "rt-detr": Task(
        "boxes of RT-DETR and its kin",
        "1xNxC sigmoid scores and 1xNx4 boxes, apart or joined, or labels, boxes and scores",
        detectors.rt_detr,
    ),
    "fastestdet": Task("boxes of FastestDet", "one 1x(5+C)xHxW map", detectors.fastestdet),
    "ctc": Task("a line of text", "1xTxC, with the blank first or last", _ctc, "other"),
    "mask": Task("segmentation", "1xCxHxW or 1xHxWxC scores, or one map", _mask),
}


def check_task(task: str | None, decode: object) -> None:
    if task is not None and decode is not None:
        raise UsageError("--task and --decode both say how to read the outputs", "Give only one.")
    if task is not None:
        one_of("--task", task, TASKS)


def recognised(probe: Probe) -> tuple[str, Decoder] | None:
    """The task about which the outputs leave no doubt."""
    for name, task in TASKS.items():
        if (decoder := task.decoder_for(probe)) and decoder.is_certain:
            return name, decoder
    return None


def stated(task: str, probe: Probe, model: str) -> Decoder:
    if decoder := TASKS[task].decoder_for(probe):
        return decoder
    message = f"gives {shapes_of(probe)}, but --task {task} expects {TASKS[task].outputs}"
    raise UsageError(message, "See `calibprep tasks`, or give --decode FILE.py:FUNCTION.", model)


def shapes_of(probe: Probe) -> str:
    shapes = {name: (1, *values.shape[1:]) for name, values in probe.outputs.items()}
    shapes |= probe.unbatched
    return some([f"{name} ({dimensions(shape)})" for name, shape in shapes.items()]) or "no arrays"
