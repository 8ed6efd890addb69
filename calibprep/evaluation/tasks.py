"""The table of tasks: how each kind of model is recognised, and how its outputs are decoded."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from calibprep.evaluation import detectors, yolo
from calibprep.evaluation.answers.answer import Answer, Answers
from calibprep.evaluation.answers.depth import Depth
from calibprep.evaluation.answers.embedding import Embedding
from calibprep.evaluation.answers.label import Label, Text
from calibprep.evaluation.answers.mask import Mask
from calibprep.evaluation.answers.picture import PictureAnswer
from calibprep.evaluation.answers.tags import Tags
from calibprep.evaluation.probe import (
    Certainty,
    Decoder,
    Probe,
    are_shares,
    certainty,
    sigmoid,
    softmax,
    sum_to_one,
)
from calibprep.problems import UsageError, one_of
from calibprep.problems.wording import dimensions, some
from calibprep.runtimes.runner import Outputs
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_IMAGENET_WIDTHS = (1000, 1001)
_MASK_WORDS = re.compile("mask|seg|logit", re.IGNORECASE)
_EMBEDDING_WORDS = re.compile("embed|feat|pool|hidden|descriptor", re.IGNORECASE)
_CERTAINTIES: list[Certainty] = ["certain", "likely", "possible"]


class _Reader(NamedTuple):
    """How one output becomes one answer."""

    answer: Callable[[Array], Answer]  # takes one sample's values, with a batch axis
    certainty: Certainty
    axis: int = -1  # of its columns
    classes: int | None = None
    note: str = ""


def _each_output(
    reader_for: Callable[[Probe, str, Array], _Reader | None],
) -> Callable[[Probe], Decoder | None]:
    """A task that reads every output of its form, such as each head of a classifier."""

    def decoder_for(probe: Probe) -> Decoder | None:
        readers = {
            name: reader
            for name, values in probe.batched.items()
            if values.size and (reader := reader_for(probe, name, values))
        }
        if not readers:
            return None

        # Beside a softmax, a row of other numbers may as well be a box.
        surest = min((each.certainty for each in readers.values()), key=_CERTAINTIES.index)
        if surest == "certain":
            readers = {name: each for name, each in readers.items() if each.certainty == surest}

        def decode(outputs: Outputs) -> Answers:
            return {name: reader.answer(outputs[name]) for name, reader in readers.items()}

        first, *others = readers.values()
        least_sure = max((each.certainty for each in readers.values()), key=_CERTAINTIES.index)
        return Decoder(
            decode,
            least_sure if len(readers) == len(probe.outputs) else "possible",
            {name: reader.axis for name, reader in readers.items()},
            first.classes if all(each.classes == first.classes for each in others) else None,
            note=first.note,
        )

    return decoder_for


def _as_vectors(values: Array) -> Array | None:
    """One row of numbers for each sample, if that is what the output is."""
    is_one_row = math.prod(values.shape[1:]) == max(values.shape[1:], default=1)
    return values.reshape(len(values), -1) if is_one_row and values.dtype.kind == "f" else None


def _longest_axis(values: Array) -> int:
    return 1 + int(np.argmax(values.shape[1:])) if values.ndim > 1 else -1


def _class_scores(probe: Probe, name: str, probed: Array) -> _Reader | None:
    if (vectors := _as_vectors(probed)) is None:
        return None
    width, are_logits = vectors.shape[1], not are_shares(vectors)

    def answer(values: Array) -> Label:
        row = values.reshape(1, -1).astype(np.float32)
        if width == 1:  # the probability of the second of two classes
            second = sigmoid(row) if are_logits else row
            row = np.hstack([1 - second, second])
        elif are_logits:
            row = softmax(row)
        return Label(int(row.argmax()), row)

    # Other logits may as well be tags or measurements, until labels bear them out.
    is_certain = width > 1 and (
        probe.stated_task == "classify"
        or sum_to_one(vectors, axis=1)
        or (are_logits and width in (*_IMAGENET_WIDTHS, len(probe.names)))
    )
    classes = max(width, 2)
    family = certainty(is_certain, classes == probe.labelled_classes)
    return _Reader(answer, family, _longest_axis(probed), classes)


def _tags(probe: Probe, name: str, probed: Array) -> _Reader | None:
    if (vectors := _as_vectors(probed)) is None:
        return None
    if vectors.shape[1] == 1 and probe.labelled_classes == 2:  # one tag tells two classes apart
        return _class_scores(probe, name, probed)
    are_logits = not are_shares(vectors)

    def answer(values: Array) -> Tags:
        row = values.ravel().astype(np.float32)
        return Tags(sigmoid(row) if are_logits else row)

    return _Reader(answer, "possible", _longest_axis(probed), vectors.shape[1])


def _embedding(probe: Probe, name: str, probed: Array) -> _Reader | None:
    if probed.dtype.kind != "f" or probed[0].size < 2:
        return None

    def answer(values: Array) -> Embedding:
        return Embedding(values.ravel().astype(np.float64))

    is_certain = False
    if (vectors := _as_vectors(probed)) is not None:
        has_length_one = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-2)
        is_certain = has_length_one and not sum_to_one(vectors, axis=1)
    has_a_vector = any(_as_vectors(values) is not None for values in probe.batched.values())
    is_named = has_a_vector and _EMBEDDING_WORDS.search(name)
    axis = -1 if vectors is None else _longest_axis(probed)
    return _Reader(answer, certainty(is_certain or is_named), axis)


def _ctc(probe: Probe, name: str, probed: Array) -> _Reader | None:
    if probed.ndim != 3 or min(probed.shape[1:]) < 2 or probed.dtype.kind != "f":
        return None
    classes, are_logits = probed.shape[2], not are_shares(probed)
    # The blank is the commonest class, and is the first or, as in TensorFlow, the last.
    counts = np.bincount(probed.argmax(axis=2).ravel(), minlength=classes)
    blank = 0 if counts[0] >= counts[-1] else classes - 1
    # PaddleOCR lists its letters between the blank and the space.
    letters = ["", *str(probe.metadata.get("character", "")).splitlines(), " "]
    has_letters = "character" in probe.metadata and len(letters) - classes in (0, 1)

    def answer(values: Array) -> Text:
        scores = values[0].astype(np.float32, copy=False)
        path = scores.argmax(axis=1)
        read = path[(path != blank) & (np.diff(path, prepend=-1) != 0)]
        text = "".join(letters[index] if has_letters else f"[{index}]" for index in read)
        return Text(text.strip(), softmax(scores) if are_logits else scores)

    is_wide = probe.size is not None and probe.size[0] >= 2 * probe.size[1]
    is_mostly_blank = counts[blank] > 0.3 * counts.sum()
    is_a_line = is_wide and is_mostly_blank and _is_decided(probed, axis=2)
    note = "" if has_letters else "The model names no letters, so texts are shown as class numbers."
    return _Reader(answer, certainty(has_letters or is_a_line), 2, None, note)


def _is_decided(scores: Array, axis: int) -> bool:
    """Whether one class is nearly sure in most places. Depths, features and pictures are not."""
    if scores.shape[axis] == 1:
        best = 0.5 + np.abs((scores if are_shares(scores) else sigmoid(scores)) - 0.5)
        return bool((best > 0.98).mean() > 0.6)
    if are_shares(scores):
        return sum_to_one(scores, axis)
    return bool((softmax(scores.astype(np.float32), axis).max(axis=axis) > 0.8).mean() > 0.5)


def _channel_axis(maps: Array, size: Size | None) -> int | None:
    """For outputs with four axes: 1 or 3, as the other two have the input's proportions."""
    if maps.ndim != 4:
        return None
    width, height = size or (1, 1)

    def distortion(rows: int, columns: int) -> float:
        return abs(math.log(rows * width / (columns * height)))

    return 1 if distortion(*maps.shape[2:]) <= distortion(*maps.shape[1:3]) else 3


def _channels_last(maps: Array, axis: int | None) -> Array:
    return maps[..., None] if axis is None else np.moveaxis(maps, axis, -1)


def _mask(probe: Probe, name: str, probed: Array) -> _Reader | None:
    if probed.ndim not in (3, 4):
        return None
    axis = _channel_axis(probed, probe.size)
    maps = _channels_last(probed, axis)
    _, height, width, classes = maps.shape
    are_probabilities = are_shares(maps)
    holds_indices = classes == 1 and not (maps % 1).any()

    def answer(values: Array) -> Mask:
        scores = _channels_last(values, axis)[0]
        if holds_indices:
            return Mask(scores[..., 0].round().astype(np.int32), probe.size)
        logits = scores.astype(np.float32, copy=False)
        if are_probabilities:
            both = np.dstack([1 - logits, logits]) if classes == 1 else logits
            logits = np.log(both.clip(min=1e-9))
        elif classes == 1:
            logits = np.dstack([np.zeros_like(logits), logits])
        return Mask(logits.argmax(axis=2).astype(np.int32), probe.size, logits)

    is_named = axis is not None and _MASK_WORDS.search(name)
    if probed.dtype.kind != "f":
        looks_like_a_mask = holds_indices
    elif are_probabilities:
        looks_like_a_mask = _is_decided(maps, axis=3)
    else:  # a few channels of large numbers may be a flow or a picture, and one a depth
        has_both_signs = maps.min() < 0 < maps.max()
        looks_like_a_mask = (classes > 4 or is_named) and has_both_signs and _is_decided(maps, 3)
    lies_on_the_input = (width, height) == probe.size or is_named
    is_certain = probe.stated_task == "semantic" or (looks_like_a_mask and lies_on_the_input)
    return _Reader(
        answer, certainty(is_certain), axis or 0, None if holds_indices else max(classes, 2)
    )


def _depth(probe: Probe, name: str, probed: Array) -> _Reader | None:
    axis = _channel_axis(probed, probe.size)
    if probed.ndim not in (3, 4) or _channels_last(probed, axis).shape[3] != 1:
        return None

    def answer(values: Array) -> Depth:
        return Depth(_channels_last(values, axis)[0, ..., 0].astype(np.float32))

    return _Reader(answer, certainty(probe.stated_task == "depth"), axis or 0)


def _picture(probe: Probe, name: str, probed: Array) -> _Reader | None:
    axis = _channel_axis(probed, probe.size)
    if probed.ndim not in (3, 4) or _channels_last(probed, axis).shape[3] > 4:
        return None
    darkest, brightest = np.percentile(probed, [2, 98])
    black, white = (0, 255) if brightest > 4 else (-1, 1) if darkest < -0.3 else (0, 1)

    def answer(values: Array) -> PictureAnswer:
        pixels = _channels_last(values, axis)[0].astype(np.float32)
        return PictureAnswer(((pixels - black) / (white - black)).clip(0, 1))

    note = f"The pictures are read with {black} for black and {white} for white."
    return _Reader(answer, "possible", axis or 0, note=note)


class Task(NamedTuple):
    about: str
    outputs: str
    decoder_for: Callable[[Probe], Decoder | None]


_EXTRAS = "Mask coefficients, keypoints or an angle may follow"
# Where several are as sure, the first counts.
TASKS: Mapping[str, Task] = {
    "embedding": Task("a feature vector", "1xD", _each_output(_embedding)),
    "classes": Task(
        "class scores",
        "1xC logits or probabilities, or one sigmoid for two classes",
        _each_output(_class_scores),
    ),
    "tags": Task("tags", "1xC, with a logit or a sigmoid for each tag", _each_output(_tags)),
    "yolov10": Task(
        "boxes of YOLOv10, YOLO26, DeepStream-Yolo and exports with NMS",
        f"1xNx6: corners, a score from 0 to 1, and a class. {_EXTRAS}",
        yolo.yolov10,
    ),
    "yolov8": Task(
        "boxes of YOLOv8, 9, 11 and 12",
        f"1x(4+C)xN, or 1x4xN and 1xCxN, with scores from 0 to 1. {_EXTRAS}",
        yolo.yolov8,
    ),
    "yolov5": Task(
        "boxes of YOLOv5, 6 and 7",
        "1xNx(5+C), with objectness and scores from 0 to 1",
        yolo.yolov5,
    ),
    "yolox": Task(
        "boxes of YOLOX",
        "1xNx(5+C), or its maps for each stride, with offsets, log sizes and scores from 0 to 1",
        yolo.yolox,
    ),
    "yolov8-heads": Task(
        "boxes of YOLOv8 and its kin, cut at the head's maps for RKNN or Hailo",
        "for each stride, 64 channels of box distributions and C of class scores",
        yolo.yolov8_heads,
    ),
    "fastestdet": Task("boxes of FastestDet", "one 1x(5+C)xHxW map", yolo.fastestdet),
    "ssd": Task(
        "boxes of TFLite's SSD and EfficientDet",
        "1xNx4 boxes (top, left, bottom, right, as shares), 1xN classes, 1xN scores and a count",
        detectors.ssd,
    ),
    "detr": Task(
        "boxes of DETR",
        "1xNx(C+1) logits whose last class is 'no object', and 1xNx4 boxes",
        detectors.detr,
    ),
    "rt-detr": Task(
        "boxes of RT-DETR, RF-DETR and Qualcomm AI Hub's YOLOs",
        "1xNxC sigmoid scores and 1xNx4 boxes, apart or joined, or labels, boxes and scores",
        detectors.rt_detr,
    ),
    "mask": Task("segmentation", "1xCxHxW or 1xHxWxC scores, or one map", _each_output(_mask)),
    "ctc": Task("a line of text", "1xTxC, with the blank first or last", _each_output(_ctc)),
    "depth": Task("depth or disparity", "1x1xHxW or 1xHxW", _each_output(_depth)),
    "picture": Task(
        "an enlarged or restored picture", "1xCxHxW or 1xHxWxC", _each_output(_picture)
    ),
}


def check_task(task: str | None, decode: object) -> None:
    if task is not None and decode is not None:
        raise UsageError("--task and --decode both say how to read the outputs", "Give only one.")
    if task is not None:
        one_of("--task", task, TASKS)


def recognised(probe: Probe) -> tuple[str, Decoder] | None:
    """The first task that is certain, or else the first that is likely."""
    likely = None
    for name, task in TASKS.items():
        decoder = task.decoder_for(probe)
        if decoder and decoder.certainty == "certain":
            return name, decoder
        if decoder and decoder.certainty == "likely":
            likely = likely or (name, decoder)
    return likely


def stated(task: str, probe: Probe, model: str) -> Decoder:
    if decoder := TASKS[task].decoder_for(probe):
        return decoder._replace(certainty="certain")
    message = f"gives {shapes_of(probe)}, but --task {task} expects {TASKS[task].outputs}"
    raise UsageError(message, "See `calibprep tasks`, or give --decode FILE.py:FUNCTION.", model)


def shapes_of(probe: Probe) -> str:
    shapes = {name: (1, *values.shape[1:]) for name, values in probe.outputs.items()}
    shapes |= probe.unbatched
    return some([f"{name} ({dimensions(shape)})" for name, shape in shapes.items()]) or "no arrays"
