"""The detectors of the YOLO family. A function gives None for outputs of another form."""

import math
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from calibprep.evaluation.answers.answer import Answers
from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.answers.instance_masks import from_prototypes
from calibprep.evaluation.answers.keypoints import Keypoints
from calibprep.evaluation.class_order import stated_in
from calibprep.evaluation.detectors import LARGEST_SHARE, in_pixels, selector
from calibprep.evaluation.overlap import as_rows, corners_of, scores_over, unsuppressed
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

_ALL_STRIDES = (4, 8, 16, 32, 64)
_STRIDES = [(8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (16, 32)]
_ROTATED_IOU = 0.6  # Ultralytics' 0.7 is for an estimate of the overlap, which runs higher
_LARGEST_OFFSET = 16  # YOLOX's offsets and log sizes stay below it, and pixels do not
_DISTRIBUTION_CHANNELS = 64  # 16 bins for the distance to each of a box's four sides


def _cells(size: Size, strides: tuple[int, ...]) -> Array:
    """Each cell's column, row and stride, grid after grid."""
    grids = []
    for stride in strides:
        width, height = (math.ceil(side / stride) for side in size)
        rows, columns = np.divmod(np.arange(width * height), width)
        grids.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(grids).astype(np.float32)


def _as_table(values: Array, axis: int) -> Array:
    """Rows by columns, sample after sample. `axis` is that of the columns."""
    floats = values.astype(np.float32, copy=False)
    return np.moveaxis(floats, axis, -1).reshape(-1, values.shape[axis])


class _Table(NamedTuple):
    """A row for each candidate, with its box first. It may be joined from several outputs."""

    of: Callable[[Outputs], Array]  # gives one sample's
    reads: Mapping[str, int]
    probed: Array  # the rows of all the probe's samples
    candidates: int
    size: Size

    def strides(self, anchors: int = 1) -> tuple[int, ...] | None:
        """Those of the grids that have as many candidates, with so many in each cell."""
        for strides in _STRIDES:
            if anchors * len(_cells(self.size, strides)) == self.candidates:
                return strides
        return None

    @property
    def has_offsets(self) -> bool:
        """Unlike sizes in pixels or shares, YOLOX's logs of sizes are small or negative."""
        boxes = self.probed[:, :4]
        is_no_share = boxes.min() < -0.25 or boxes.max() > 2
        return bool(is_no_share and boxes.max() < _LARGEST_OFFSET)

    @property
    def has_objectness(self) -> bool:
        """Behind an objectness, even the background has a likely class."""
        return bool(np.median(self.probed[:, 4 : 4 + self.scores].max(axis=1)) > 0.03)

    @property
    def scores(self) -> int:
        """How many columns after the box hold scores. Coefficients or keypoints may follow."""
        extremes = np.column_stack([self.probed.min(axis=0), self.probed.max(axis=0)])[4:]
        return len(list(takewhile(are_shares, extremes)))


def _table(probe: Probe, grids: list[dict[str, int]]) -> _Table | None:
    """Joins the outputs of each grid side by side, and the grids one below the other."""

    def of(outputs: Outputs) -> Array:
        parts = [[_as_table(outputs[name], axis) for name, axis in grid.items()] for grid in grids]
        return parts[0][0] if len(reads) == 1 else np.block(parts)

    assert probe.size
    reads = {name: axis for grid in grids for name, axis in grid.items()}
    tables = list(map(of, probe.samples()))
    table = _Table(of, reads, np.concatenate(tables), len(tables[0]), probe.size)
    return table if table.scores else None


def _table_in(probe: Probe) -> _Table | None:
    """The one output with three axes, or the parts of it in a model that is cut before them."""
    tables = probe.with_axes(3)
    if not tables or probe.size is None:
        return None
    on_grids = [len(_cells(probe.size, strides)) for strides in _STRIDES]

    def column_axis(first: int, second: int) -> int:
        """A small input can have fewer candidates than classes, so the grids decide if they can."""
        return 1 if second in on_grids or (first < second and first not in on_grids) else 2

    def place(name: str) -> int:
        """Boxes come first, then scores, then the rest."""
        return 1 if are_shares(tables[name]) else 0 if tables[name].shape[axes[name]] == 4 else 2

    axes = {name: column_axis(*values.shape[1:]) for name, values in tables.items()}
    lengths = {values.shape[3 - axes[name]] for name, values in tables.items()}
    if len(tables) > 1 and (len(lengths) > 1 or lengths.isdisjoint(on_grids)):
        return None
    return _table(probe, [{name: axes[name] for name in sorted(tables, key=place)}])


class _Extras(NamedTuple):
    """What the columns after a candidate's scores hold. `kind` is Ultralytics' word for it."""

    kind: str
    columns: int
    prototypes: Mapping[str, int] = {}  # the output that has them, with its channel axis
    per_point: int = 3

    def rows(self, corners: Array, scores: Array, classes: Array, extras: Array) -> Array:
        angles = [extras[:, 0]] if self.kind == "obb" else []
        return as_rows(corners, scores, classes, *angles)

    def answers(self, boxes: Boxes, extras: Array, outputs: Outputs, size: Size) -> Answers:
        answers: Answers = {"boxes": boxes}
        for name, axis in self.prototypes.items():
            prototypes = np.moveaxis(outputs[name], axis, 1)[0]
            answers["masks"] = from_prototypes(boxes, extras, prototypes, size)
        if self.kind == "pose":
            points = np.ones((len(extras), self.columns // self.per_point, 3), np.float32)
            given = points[..., : self.per_point]
            given[:] = extras.reshape(given.shape)
            points[..., :2] = in_pixels(points[..., :2], size)
            answers["keypoints"] = Keypoints(boxes, points)
        return answers


def _extras_in(probe: Probe, after_scores: Array) -> _Extras:
    """By the metadata, or else by the outputs. `after_scores` are the probe's remaining columns."""
    task, maps, count = probe.stated_task, probe.with_axes(4), after_scores.shape[1]
    if task in ("segment", "") and len(maps) == 1:
        [(name, values)] = maps.items()
        if axis := next((axis for axis in (1, 3) if values.shape[axis] == count), None):
            return _Extras("segment", count, {name: axis})
    if task == "obb" and count == 1:
        return _Extras("obb", 1)
    shape = stated_in(probe.metadata, "kpt_shape")
    if isinstance(shape, list) and shape[1:] == [2] and count and shape[0] * 2 == count:
        return _Extras("pose", count, per_point=2)
    has_points = count and count % 3 == 0 and are_shares(after_scores[:, 2::3])
    return _Extras("pose", count) if has_points and task in ("pose", "") else _Extras("", 0)


def _decoder(
    probe: Probe,
    table: _Table,
    classes: int | None,
    first_extra: int,
    candidates: Callable[[Array], tuple[Array, Array, Array, Array]],
    most_iou: float | None,
    family: Certainty,
) -> Decoder:
    """`candidates` gives the rows, corners, scores and classes of those that are likely objects.

    Without `most_iou`, the table is a list that needs no NMS, unless its boxes still overlap.
    """
    extras = _extras_in(probe, table.probed[:, first_extra:])

    def rows_of(outputs: Outputs) -> tuple[Array, Array]:
        values = table.of(outputs)
        places, corners, scores, kinds = candidates(values)
        more = values[places, first_extra : first_extra + extras.columns]
        return extras.rows(corners, scores, kinds, more), more

    if extras.kind == "obb" and most_iou:
        most_iou = _ROTATED_IOU
    select = selector(
        (rows_of(sample)[0] for sample in probe.samples()), table.candidates, most_iou
    )

    def decode(outputs: Outputs) -> Answers:
        rows, more = rows_of(outputs)
        kept = select(rows)
        return extras.answers(Boxes(rows[kept]), more[kept], outputs, table.size)

    unread = table.probed.shape[1] - first_extra - extras.columns
    last = list(table.reads)[-1]
    return Decoder(
        decode,
        family,
        {**table.reads, **extras.prototypes},
        classes,
        unread_columns={last: slice(-unread, None)} if unread else {},
        selections=() if most_iou else table.reads.keys(),
    )


def _is_end_to_end(probe: Probe) -> bool:
    """Whether Ultralytics' metadata says that the model gives a finished list."""
    arguments = stated_in(probe.metadata, "args")
    has_nms = isinstance(arguments, dict) and arguments.get("nms")
    return bool(stated_in(probe.metadata, "end2end") or has_nms)


def _centred_boxes(values: Array, places: Array, size: Size) -> Array:
    """A model's TFLite export gives shares of the input, and its ONNX one pixels."""
    is_in_shares = values[:, :2].max() < LARGEST_SHARE
    corners = corners_of(values[places, :4])
    return corners * np.tile(size, 2) if is_in_shares else corners


def yolov8(probe: Probe) -> Decoder | None:
    if _is_end_to_end(probe) or (table := _table_in(probe)) is None:
        return None
    classes = min(len(probe.names) or table.scores, table.scores)

    def candidates(values: Array) -> tuple[Array, Array, Array, Array]:
        places, kinds, scores = scores_over(values[:, 4 : 4 + classes], probe.least_score)
        return places, _centred_boxes(values, places, table.size), scores, kinds

    is_stated = table.strides() and probe.stated_task and len(table.reads) == 1
    is_likely = table.strides() and not (table.has_objectness or table.has_offsets)
    return _decoder(
        probe, table, classes, 4 + classes, candidates, 0.7, certainty(is_stated, is_likely)
    )


def yolov5(probe: Probe) -> Decoder | None:
    if (table := _table_in(probe)) is None or table.scores < 2:
        return None
    classes = table.scores - 1

    def candidates(values: Array) -> tuple[Array, Array, Array, Array]:
        likely = np.flatnonzero(values[:, 4] > probe.least_score)
        joint = values[likely, 4:5] * values[likely, 5 : 5 + classes]
        places, kinds, scores = scores_over(joint, probe.least_score)
        return likely[places], _centred_boxes(values, likely[places], table.size), scores, kinds

    # YOLOv6, and YOLOX with its decoding inside, have one candidate in each cell.
    is_anchor_free = table.strides() and table.has_objectness
    is_likely = (table.strides(anchors=3) or is_anchor_free) and not table.has_offsets
    most_iou = 0.65 if is_anchor_free else 0.6
    return _decoder(
        probe, table, classes, 5 + classes, candidates, most_iou, certainty(False, is_likely)
    )


def yolox(probe: Probe) -> Decoder | None:
    table = _table_in(probe) or _yolox_maps_in(probe)
    if table is None or table.scores < 2 or not (strides := table.strides()):
        return None
    classes, cells = table.scores - 1, _cells(table.size, strides)

    def candidates(values: Array) -> tuple[Array, Array, Array, Array]:
        likely = np.flatnonzero(values[:, 4] > probe.least_score)
        of_classes = values[likely, 5 : 5 + classes]
        scores, kinds = values[likely, 4] * of_classes.max(axis=1), of_classes.argmax(axis=1)
        is_kept = scores > probe.least_score
        rows, grid = values[likely[is_kept]], cells[likely[is_kept]]
        sizes = np.exp(rows[:, 2:4].clip(max=_LARGEST_OFFSET))
        corners = corners_of(np.hstack([rows[:, :2] + grid[:, :2], sizes]) * grid[:, 2:])
        return likely[is_kept], corners, scores[is_kept], kinds[is_kept]

    is_likely = table.has_offsets and table.has_objectness
    return _decoder(
        probe, table, classes, 5 + classes, candidates, 0.65, certainty(False, is_likely)
    )


def yolov10(probe: Probe) -> Decoder | None:
    tables = probe.with_axes(3)
    if len(tables) != 1 or probe.size is None:
        return None
    [(name, probed)] = tables.items()
    if probed.shape[2] < 6 or (probed[..., 5] % 1).any():
        return None
    if (table := _table(probe, [{name: 2}])) is None:
        return None
    # RT-DETR's lists, and those of rotated boxes, give a centre and a size.
    found = table.probed[table.probed[:, 4] > 0]
    are_no_corners = (found[:, 2:4] < found[:, :2] - 1e-3).sum() > 0.2 * len(found)
    is_centred = probe.stated_task == "obb" or are_no_corners

    def candidates(values: Array) -> tuple[Array, Array, Array, Array]:
        places = np.flatnonzero(values[:, 4] > probe.least_score)
        boxes = in_pixels(values[places, :4], table.size)
        corners = corners_of(boxes) if is_centred else boxes
        return places, corners, values[places, 4], values[places, 5].round()

    is_explained = probed.shape[2] == 6 + _extras_in(probe, table.probed[:, 6:]).columns
    family = certainty(_is_end_to_end(probe), is_explained)
    return _decoder(probe, table, len(probe.names) or None, 6, candidates, None, family)


# Models that are cut at their heads' maps


def _maps_by_stride(probe: Probe) -> tuple[dict[int, list[str]], int]:
    """The outputs that lie on each stride's grid, and their channel axis."""
    if probe.size is None:
        return {}, 1
    width, height = probe.size
    strides = {(math.ceil(height / s), math.ceil(width / s)): s for s in _ALL_STRIDES}
    by_axis: dict[int, dict[int, list[str]]] = {1: {}, 3: {}}
    for name, values in probe.with_axes(4).items():
        for axis, sides in ((1, values.shape[2:]), (3, values.shape[1:3])):
            if sides in strides:
                by_axis[axis].setdefault(strides[sides], []).append(name)
    # The commoner layout counts, as 80 x 80 x 80 fits both, and a list of keypoints neither.
    axis = max(by_axis, key=lambda axis: sum(map(len, by_axis[axis].values())))
    return dict(sorted(by_axis[axis].items())), axis


def _yolox_maps_in(probe: Probe) -> _Table | None:
    """For each stride, one map or three: of the boxes, the objectness and the classes."""
    maps, axis = _maps_by_stride(probe)

    def channels(name: str) -> int:
        return int(probe.outputs[name].shape[axis])

    def place(name: str) -> tuple[bool, int]:
        return are_shares(probe.outputs[name]), channels(name)

    grids = [sorted(names, key=place) for names in maps.values()]
    forms = {tuple(map(channels, names)) for names in grids}
    if tuple(maps) not in _STRIDES or len(forms) != 1:
        return None
    [form] = forms
    is_of_family = len(form) == 1 or (len(form) == 3 and form[:2] == (4, 1))
    return _table(probe, [dict.fromkeys(names, axis) for names in grids]) if is_of_family else None


class _Head(NamedTuple):
    """One stride's outputs. RKNN's exports add the scores' sum, by which cells are skipped."""

    distances: str
    scores: str
    sums: str | None

    def of(self, outputs: Outputs, axis: int) -> tuple[Array, Array]:
        """Cells by distances, and cells by class scores."""
        distances, scores = (_as_table(outputs[name], axis) for name in self[:2])
        if self.distances == self.scores:
            return distances[:, :_DISTRIBUTION_CHANNELS], scores[:, _DISTRIBUTION_CHANNELS:]
        if self.sums:
            scores = np.minimum(scores, _as_table(outputs[self.sums], axis))
        return distances, scores


def _head_of(maps: Mapping[str, Array], axis: int) -> _Head | None:
    channels = {name: values.shape[axis] for name, values in maps.items()}
    if len(maps) == 1:
        [(name, count)] = channels.items()
        return _Head(name, name, None) if count > _DISTRIBUTION_CHANNELS else None
    # Without distributions, as in YOLO26, four channels hold the distances themselves.
    fitting = [name for name in maps if channels[name] == _DISTRIBUTION_CHANNELS]
    if not (fitting := fitting or [name for name in maps if channels[name] == 4]):
        return None
    distances = max(fitting, key=lambda name: _median_logit(maps[name]))
    others = [name for name in maps if name != distances]
    # Beside the scores may lie their sums, and mask coefficients.
    scoring = [name for name in others if _are_class_scores(maps[name])] or others
    scores = max(scoring, key=channels.__getitem__)
    summed = maps[scores].sum(axis=axis, keepdims=True).clip(0, 1)
    sums = (
        n
        for n in others
        if n != scores and channels[n] == 1 and np.allclose(maps[n], summed, atol=0.02)
    )
    return _Head(distances, scores, next(sums, None))


def _median_logit(values: Array) -> float:
    """It tells distances from as many class scores, which are low as most cells are empty."""
    return -math.inf if are_shares(values) else float(np.median(values))


def _are_class_scores(values: Array) -> bool:
    return bool(np.median(values) < (0.05 if are_shares(values) else -3))


def yolov8_heads(probe: Probe) -> Decoder | None:
    maps, axis = _maps_by_stride(probe)
    heads = {
        stride: head
        for stride, names in maps.items()
        if (head := _head_of({name: probe.outputs[name] for name in names}, axis))
    }
    probed = [head.of(probe.outputs, axis) for head in heads.values()]
    if probe.size is None or len({scores.shape[1] for _, scores in probed}) != 1:
        return None
    are_logits, least = not all(are_shares(scores) for _, scores in probed), probe.least_score
    least = math.log(least / (1 - least)) if are_logits else least
    cells = {stride: _cells(probe.size, (stride,))[:, :2] + 0.5 for stride in heads}

    def decode(outputs: Outputs) -> Answers:
        found = []
        for stride, head in heads.items():
            distances, of_classes = head.of(outputs, axis)
            places, kinds, scores = scores_over(of_classes, least)
            sides, centres = _expected(distances[places]), cells[stride][places]
            corners = np.hstack([centres - sides[:, :2], centres + sides[:, 2:]]) * stride
            found.append(as_rows(corners, sigmoid(scores) if are_logits else scores, kinds))
        rows = np.concatenate(found)
        return {"boxes": Boxes(rows[unsuppressed(rows, 0.7)])}

    # The cut heads of YOLOv5 are single maps too, with class scores from the sixth channel on.
    is_likely = len(heads) > 1 and all(
        _median_logit(distances) > -3 and _are_class_scores(scores) for distances, scores in probed
    )
    reads = {name: axis for head in heads.values() for name in head if name}
    return Decoder(decode, certainty(False, is_likely), reads, probed[0][1].shape[1])


def _expected(distances: Array) -> Array:
    """The mean of each side's distribution over its bins."""
    bins = distances.shape[1] // 4
    if bins == 1:
        return distances
    return softmax(distances.reshape(-1, 4, bins)) @ np.arange(bins, dtype=np.float32)


def fastestdet(probe: Probe) -> Decoder | None:
    maps, size = probe.with_axes(4), probe.size
    if len(maps) != 1 or size is None:
        return None
    [(name, values)] = maps.items()
    _, axis = _maps_by_stride(probe)
    probed = _as_table(values, axis)
    if probed.shape[1] < 6 or not are_shares(probed[:, 0]) or not are_shares(probed[:, 5:]):
        return None
    height, width = values.shape[2:] if axis == 1 else values.shape[1:3]
    cells = _cells((width, height), (1,))[:, :2]
    # Other families multiply objectness and class. Its score is about the root of that product.
    least = math.sqrt(probe.least_score)

    def decode(outputs: Outputs) -> Answers:
        found = _as_table(outputs[name], axis)
        scores = found[:, 0].clip(0) ** 0.6 * found[:, 5:].max(axis=1).clip(0) ** 0.4
        likely = np.flatnonzero(scores > least)
        found = found[likely]
        centres = (cells[likely] + np.tanh(found[:, 1:3])) / (width, height)
        corners = corners_of(np.hstack([centres, sigmoid(found[:, 3:5])])) * np.tile(size, 2)
        rows = as_rows(corners, scores[likely], found[:, 5:].argmax(axis=1))
        return {"boxes": Boxes(rows[unsuppressed(rows, 0.45)], confident=0.65)}

    is_likely = sum_to_one(probed[:, 5:], axis=1) and not are_shares(probed[:, 1:5])
    return Decoder(decode, certainty(False, is_likely), {name: axis}, probed.shape[1] - 5)
