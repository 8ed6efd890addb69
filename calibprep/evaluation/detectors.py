"""The detectors that give queries or finished lists. A function gives None for other outputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.overlap import as_rows, best_first, corners_of, scores_over, unsuppressed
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
from calibprep.runtimes.runner import Outputs
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

LARGEST_SHARE = 4  # a box that is given in shares of the input can reach beyond it

_LONGEST_LIST = 1000  # more rows are all of a detector's candidates
_USUAL_IOU = 0.7
_LEAST_UNSUPPRESSED = 0.6  # of the confident boxes of a finished list


def in_pixels(coordinates: Array, size: Size) -> Array:
    """Points or boxes of one sample, which may be given in shares of the input."""
    if np.abs(coordinates).max(initial=0) >= LARGEST_SHARE:
        return coordinates
    scaled: Array = coordinates * np.tile(size, coordinates.shape[-1] // 2)
    return scaled


def selector(
    probed: Iterable[Array], candidates: int, most_iou: float | None = None
) -> Callable[[Array], Array]:
    """A function that gives the numbers of the rows that are a sample's objects.

    A family without NMS of its own gets one all the same if the float model's boxes still overlap.
    """
    if most_iou is None and candidates <= _LONGEST_LIST:
        confident = [rows[rows[:, 4] >= Boxes.confident] for rows in probed]
        kept = sum(len(unsuppressed(rows, _USUAL_IOU)) for rows in confident)
        if kept >= _LEAST_UNSUPPRESSED * sum(map(len, confident)):
            return best_first
    return partial(unsuppressed, most_iou=most_iou or _USUAL_IOU)


def _decoder(
    probe: Probe,
    rows_of: Callable[[Outputs], Array],
    family: Certainty,
    reads: Mapping[str, int],
    classes: int | None = None,
) -> Decoder:
    """The first of `reads` has the boxes."""
    boxes = probe.outputs[next(iter(reads))]
    candidates = boxes[0].size // boxes.shape[-1]
    select = selector(map(rows_of, probe.samples()), candidates)
    confident = 0.5 if select is best_first else Boxes.confident

    def decode(outputs: Outputs) -> Answers:
        rows = rows_of(outputs)
        rows = rows[rows[:, 4] >= probe.least_score]
        return {"boxes": Boxes(rows[select(rows)], confident)}

    return Decoder(decode, family, reads, classes)


def _queries_in(probe: Probe) -> tuple[str, str] | None:
    """The names of the boxes, which are centres and sizes as shares, and of the class scores."""

    def are_boxes(values: Array) -> bool:
        """Not every family puts them through a sigmoid, so one may be wider than the input."""
        return bool(values.shape[2] == 4 and values.min() > -0.5 and values.max() < 2)

    tables = probe.with_axes(3)
    boxes = [name for name, values in tables.items() if are_boxes(values)]
    if len(boxes) != 1:
        return None
    queries = tables.pop(boxes[0]).shape[1]
    # Exports from Transformers put the hidden states after the logits.
    scores = next((name for name, found in tables.items() if found.shape[1] == queries), None)
    return (boxes[0], scores) if scores else None


def detr(probe: Probe) -> Decoder | None:
    if (names := _queries_in(probe)) is None or (size := probe.size) is None:
        return None
    boxes_name, scores_name = names
    probed = probe.outputs[scores_name]
    if probed.shape[2] < 2:
        return None
    are_logits = not are_shares(probed)

    def rows_of(outputs: Outputs) -> Array:
        values = outputs[scores_name][0].astype(np.float32)
        scores = (softmax(values) if are_logits else values)[:, :-1]
        corners = corners_of(outputs[boxes_name][0]) * np.tile(size, 2)
        return as_rows(corners, scores.max(axis=1), scores.argmax(axis=1))

    # Most queries find no object, so under a sigmoid every class would be unlikely in most.
    ends_in_no_object = np.median(probed[..., -1]) > 0 if are_logits else sum_to_one(probed, 2)
    family = certainty(False, ends_in_no_object)
    return _decoder(probe, rows_of, family, dict.fromkeys(names, 2), probed.shape[2] - 1)


def rt_detr(probe: Probe) -> Decoder | None:
    return _named_lists(probe) or _queries_apart(probe) or _queries_joined(probe)


def _best_queries(centred: Array, of_classes: Array, probe: Probe) -> Array:
    assert probe.size
    places, kinds, scores = scores_over(of_classes.astype(np.float32), probe.least_score)
    return as_rows(corners_of(centred[places]) * np.tile(probe.size, 2), scores, kinds)


def _queries_apart(probe: Probe) -> Decoder | None:
    if (names := _queries_in(probe)) is None or probe.size is None:
        return None
    boxes_name, scores_name = names
    probed = probe.outputs[scores_name]
    are_logits = not are_shares(probed)

    def rows_of(outputs: Outputs) -> Array:
        values = outputs[scores_name][0]
        scores = sigmoid(values.astype(np.float32)) if are_logits else values
        return _best_queries(outputs[boxes_name][0], scores, probe)

    # Detectors with anchors, such as SSD, have thousands of candidates, and other boxes.
    is_background = np.median(probed, axis=(0, 1)).max() < (0 if are_logits else 0.5)
    family = certainty(False, is_background and probed.shape[1] <= _LONGEST_LIST)
    return _decoder(probe, rows_of, family, dict.fromkeys(names, 2), probed.shape[2])


def _queries_joined(probe: Probe) -> Decoder | None:
    """As Ultralytics exports it."""
    tables = probe.with_axes(3)
    if len(tables) != 1 or probe.size is None:
        return None
    [(name, table)] = tables.items()
    if table.shape[2] < 5 or not are_shares(table):
        return None

    def rows_of(outputs: Outputs) -> Array:
        return _best_queries(outputs[name][0, :, :4], outputs[name][0, :, 4:], probe)

    classes = table.shape[2] - 4
    is_stated = probe.stated_task == "detect" and classes == len(probe.names)
    return _decoder(probe, rows_of, certainty(is_stated), {name: 2}, classes)


def _lists(
    probe: Probe, names: list[str], as_corners: Callable[[Array], Array], family: Certainty
) -> Decoder:
    """`names` are those of the boxes, scores and classes. Another output may count the rows."""
    counts = [name for name, v in probe.batched.items() if v.size == len(v) and name not in names]

    def rows_of(outputs: Outputs) -> Array:
        boxes, scores, kinds = (np.asarray(outputs[name]) for name in names)
        rows = as_rows(as_corners(boxes.reshape(-1, 4)), scores.ravel(), kinds.ravel().round())
        return rows[: max(0, round(outputs[counts[0]].item()))] if counts else rows

    reads = dict.fromkeys(names + counts[:1], -1)
    return _decoder(probe, rows_of, family, reads)._replace(selections=reads.keys())


def _named_lists(probe: Probe) -> Decoder | None:
    """Outputs that are called boxes, scores and labels, with corners in the input's pixels."""
    named = [
        [name for name in probe.batched if any(word in name.lower() for word in words)]
        for words in (["box"], ["score"], ["label", "class"])
    ]
    if any(len(names) != 1 for names in named):
        return None
    names = [name for [name] in named]
    boxes, scores, labels = (probe.outputs[name] for name in names)
    if boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape:
        return None
    is_in_pixels = not boxes.any() or boxes.max() >= LARGEST_SHARE
    return _lists(probe, names, np.asarray, certainty(False, is_in_pixels))


def ssd(probe: Probe) -> Decoder | None:
    """The four outputs of TFLite_Detection_PostProcess, whose names and order vary."""
    tables, columns, counts = (probe.with_axes(axes) for axes in (3, 2, 1))
    if (len(tables), len(columns), len(counts)) != (1, 2, 1) or (size := probe.size) is None:
        return None
    [(boxes_name, boxes)] = tables.items()
    if boxes.shape[2] != 4 or any(values.shape != boxes.shape[:2] for values in columns.values()):
        return None

    def as_corners(boxes: Array) -> Array:
        corners: Array = boxes[:, [1, 0, 3, 2]] * np.tile(size, 2)
        return corners

    def with_scores_first(outputs: Outputs) -> Outputs:
        """Only the values tell scores from classes, and a photo without objects does not."""
        first, second = (outputs[name] for name in columns)
        is_swapped = (second % 1).any() and not (first % 1).any()
        return outputs | dict(zip(columns, (second, first), strict=True)) if is_swapped else outputs

    scores, classes = (with_scores_first(probe.outputs)[name] for name in columns)
    is_certain = (
        are_shares(scores) and not (classes % 1).any() and np.abs(boxes).max() < LARGEST_SHARE
    )
    probe = replace(probe, outputs=with_scores_first(probe.outputs))
    decoder = _lists(probe, [boxes_name, *columns], as_corners, certainty(is_certain))
    return decoder._replace(decode=lambda outputs: decoder.decode(with_scores_first(outputs)))
