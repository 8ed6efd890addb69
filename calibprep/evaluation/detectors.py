"""The boxes of each family of detectors. A function gives None for outputs of another form."""

import math
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from calibprep.evaluation.answers import Boxes
from calibprep.evaluation.boxes import as_rows, best_first, corners_of, scores_over, suppressed
from calibprep.evaluation.probe import Decoder, Probe, are_shares, sigmoid, softmax, sum_to_one
from calibprep.runtimes.runner import Outputs
from calibprep.sampling.regions import Size
from calibprep.system.arrays import Array

_STRIDES = [(8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (16, 32)]
_LARGEST_SHARE = 4  # a box that is given in shares of the input can reach beyond it
_LARGEST_OFFSET = 16  # YOLOX's offsets and log sizes stay below it, and pixels do not
_DISTRIBUTION_CHANNELS = 64  # 16 bins for the distance to each of a box's four sides
_NOTES = {
    "segment": "The model is judged by its boxes, and its masks are not compared.",
    "pose": "The model is judged by its boxes, and its keypoints are not compared.",
    "obb": "Each rotated box is judged by the upright box around it.",
}


class _Table(NamedTuple):
    """The output that has a row for each candidate, with its box first."""

    name: str
    is_transposed: bool
    rows: Array  # of all the probe's samples
    candidates: int
    size: Size

    def of(self, outputs: Outputs) -> Array:
        table: Array = outputs[self.name][0].astype(np.float32, copy=False)
        return table.T if self.is_transposed else table

    def pixels_per_unit(self, table: Array) -> Array:
        """Of one sample's table. A model's TFLite export gives shares, and its ONNX one pixels."""
        is_in_shares = table[:, :2].max() < _LARGEST_SHARE
        return np.array(self.size * 2 if is_in_shares else (1,) * 4, np.float32)

    def strides(self, anchors: int = 1) -> tuple[int, ...] | None:
        """Those of the grids that have as many candidates, with so many in each cell."""
        for strides in _STRIDES:
            if anchors * len(_cells(self.size, strides)) == self.candidates:
                return strides
        return None

    @property
    def has_offsets(self) -> bool:
        """Unlike sizes in pixels or shares, YOLOX's logs of sizes are small or negative."""
        boxes = self.rows[:, :4]
        is_no_share = boxes.min() < -0.25 or boxes.max() > 2
        return bool(is_no_share and boxes.max() < _LARGEST_OFFSET)

    @property
    def has_objectness(self) -> bool:
        """Behind an objectness, even the background has a likely class."""
        return bool(np.median(self.rows[:, 4 : 4 + self.scores].max(axis=1)) > 0.03)

    @property
    def scores(self) -> int:
        """How many columns after the box hold scores. Coefficients or keypoints may follow."""
        extremes = np.column_stack([self.rows.min(axis=0), self.rows.max(axis=0)])[4:]
        return len(list(takewhile(are_shares, extremes)))


def _table_in(probe: Probe) -> _Table | None:
    tables = probe.with_axes(3)
    if len(tables) != 1 or probe.size is None:
        return None
    [(name, values)] = tables.items()
    # A small input can have fewer candidates than classes, so the grids decide where they can.
    on_grids = [len(_cells(probe.size, strides)) for strides in _STRIDES]
    first, second = values.shape[1:]
    is_transposed = second in on_grids or (first < second and first not in on_grids)
    values = values.transpose(0, 2, 1) if is_transposed else values
    candidates, columns = values.shape[1:]
    if columns < 5:
        return None
    table = _Table(name, is_transposed, values.reshape(-1, columns), candidates, probe.size)
    return table if table.scores else None


def _cells(size: Size, strides: tuple[int, ...]) -> Array:
    """Each cell's column, row and stride, grid after grid."""
    grids = []
    for stride in strides:
        width, height = (math.ceil(side / stride) for side in size)
        rows, columns = np.divmod(np.arange(width * height), width)
        grids.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(grids).astype(np.float32)


def _stated_task(probe: Probe) -> str:
    """Ultralytics' word for it. Without metadata, a map of prototypes shows segmentation."""
    has_prototypes = len(probe.with_axes(4)) == 1 and len(probe.outputs) == 2
    return str(probe.metadata.get("task", "segment" if has_prototypes else ""))


def _is_all_explained(probe: Probe, spare_columns: int) -> bool:
    """Whether it is known what any further columns and outputs are."""
    if "task" in probe.metadata:
        return _stated_task(probe) in _NOTES or not spare_columns
    if _stated_task(probe) == "segment":
        [prototypes] = probe.with_axes(4).values()
        return spare_columns in prototypes.shape[1:]
    raw_maps = probe.with_axes(5)  # which older exports of YOLOv5 and 7 give as well
    return not spare_columns and len(probe.outputs) == 1 + len(raw_maps)


def yolov8(probe: Probe) -> Decoder | None:
    if (table := _table_in(probe)) is None:
        return None
    task = _stated_task(probe)
    classes = min(len(probe.names) or table.scores, table.scores)

    def decode(outputs: Outputs) -> Boxes:
        values = table.of(outputs)
        places, kinds, scores = scores_over(values[:, 4 : 4 + classes], probe.least_score)
        centred = values[places, :4] * table.pixels_per_unit(values)
        if task == "obb":
            centred = _upright(centred, values[places, -1])
        return Boxes(suppressed(as_rows(corners_of(centred), scores, kinds), 0.7))

    spare_columns = table.rows.shape[1] - 4 - classes
    # Three numbers for each keypoint, where the metadata has been lost.
    if not task and spare_columns and spare_columns % 3 == 0 and len(probe.outputs) == 1:
        task = "pose"
    is_explained = task == "pose" or _is_all_explained(probe, spare_columns)
    is_of_family = "task" in probe.metadata or not (table.has_objectness or table.has_offsets)
    is_certain = bool(table.strides()) and is_explained and is_of_family
    return Decoder(decode, is_certain, classes, _NOTES.get(task, ""))


def _upright(centred: Array, angles: Array) -> Array:
    cosines, sines = np.abs(np.cos(angles))[:, None], np.abs(np.sin(angles))[:, None]
    sizes = np.abs(centred[:, 2:4])
    return np.hstack([centred[:, :2], sizes * cosines + sizes[:, ::-1] * sines])


def yolov5(probe: Probe) -> Decoder | None:
    if (table := _table_in(probe)) is None or table.scores < 2:
        return None
    classes = table.scores - 1

    def decode(outputs: Outputs) -> Boxes:
        values = table.of(outputs)
        likely = values[values[:, 4] > probe.least_score]
        joint = likely[:, 4:5] * likely[:, 5 : 5 + classes]
        places, kinds, scores = scores_over(joint, probe.least_score)
        corners = corners_of(likely[places, :4] * table.pixels_per_unit(values))
        return Boxes(suppressed(as_rows(corners, scores, kinds), 0.6))

    # YOLOv6, and YOLOX with its decoding inside, have one candidate in each cell.
    is_anchor_free = table.strides() and table.has_objectness and "task" not in probe.metadata
    is_of_family = bool(table.strides(anchors=3) or is_anchor_free) and not table.has_offsets
    is_explained = _is_all_explained(probe, table.rows.shape[1] - 5 - classes)
    note = _NOTES.get(_stated_task(probe), "")
    return Decoder(decode, is_of_family and is_explained, classes, note)


def yolox(probe: Probe) -> Decoder | None:
    if (table := _table_in(probe)) is None or table.scores < 2 or not (strides := table.strides()):
        return None
    classes, cells = table.scores - 1, _cells(table.size, strides)

    def decode(outputs: Outputs) -> Boxes:
        values = table.of(outputs)
        likely = np.flatnonzero(values[:, 4] > probe.least_score)
        values, grid = values[likely], cells[likely]
        sizes = np.exp(values[:, 2:4].clip(max=_LARGEST_OFFSET))
        corners = corners_of(np.hstack([values[:, :2] + grid[:, :2], sizes]) * grid[:, 2:])
        of_classes = values[:, 5 : 5 + classes]
        rows = as_rows(corners, values[:, 4] * of_classes.max(axis=1), of_classes.argmax(axis=1))
        return Boxes(suppressed(rows[rows[:, 4] > probe.least_score], 0.65))

    is_explained = _is_all_explained(probe, table.rows.shape[1] - 5 - classes)
    return Decoder(decode, table.has_offsets and is_explained, classes)


def yolov10(probe: Probe) -> Decoder | None:
    tables, task, size = probe.with_axes(3), _stated_task(probe), probe.size
    if len(tables) != 1 or size is None:
        return None
    [(name, table)] = tables.items()
    if table.shape[2] < 6 or not are_shares(table[..., 4]) or (table[..., 5] % 1).any():
        return None
    # RT-DETR's lists, and those of rotated boxes, give a centre and a size.
    found = table[table[..., 4] > 0]
    is_centred = task == "obb" or (found[:, 2:4] < found[:, :2] - 1e-3).sum() > 0.2 * len(found)

    def decode(outputs: Outputs) -> Boxes:
        values = outputs[name][0].astype(np.float32)
        values = values[values[:, 4] > probe.least_score]
        boxes = values[:, :4]
        if boxes.max(initial=0) < _LARGEST_SHARE:  # the probe's lists may all be empty
            boxes = boxes * (size * 2)
        if task == "obb":
            boxes = _upright(boxes, values[:, -1])
        corners = corners_of(boxes) if is_centred else boxes
        return Boxes(best_first(as_rows(corners, values[:, 4], values[:, 5].round())))

    is_a_list = table.shape[1] <= 1000  # and no table of all candidates, with one class unseen
    is_certain = is_a_list and _is_all_explained(probe, table.shape[2] - 6)
    return Decoder(decode, is_certain, len(probe.names) or None, _NOTES.get(task, ""))


class _Channels(NamedTuple):
    """Some channels of an output that is a map."""

    name: str
    is_channels_last: bool
    span: slice

    def of(self, outputs: Outputs) -> Array:
        """Cells by channels, sample after sample."""
        values = outputs[self.name].astype(np.float32, copy=False)
        maps = values if self.is_channels_last else np.moveaxis(values, 1, -1)
        cells: Array = maps.reshape(-1, maps.shape[-1])[:, self.span]
        return cells


def _maps_at(probe: Probe, stride: int) -> list[tuple[_Channels, int]]:
    """The outputs that lie on this stride's grid, each with its number of channels."""
    assert probe.size
    grid = tuple(math.ceil(side / stride) for side in reversed(probe.size))
    maps = probe.with_axes(4)
    # The commoner layout counts, as 80 x 80 x 80 fits both, and a list of keypoints neither.
    fit_first = sum(_has_sides_of(probe.size, values.shape[2:]) for values in maps.values())
    fit_last = sum(_has_sides_of(probe.size, values.shape[1:3]) for values in maps.values())
    is_last = fit_last > fit_first
    return [
        (_Channels(name, is_last, slice(None)), values.shape[-1 if is_last else 1])
        for name, values in maps.items()
        if (values.shape[1:3] if is_last else values.shape[2:]) == grid
    ]


def _has_sides_of(size: Size, sides: tuple[int, ...]) -> bool:
    grids = [(math.ceil(size[1] / s), math.ceil(size[0] / s)) for s in (4, 8, 16, 32, 64)]
    return sides in grids


def _head_at(probe: Probe, stride: int) -> tuple[_Channels, _Channels] | None:
    """The distances to a box's sides, and the class scores."""
    maps = _maps_at(probe, stride)
    if len(maps) == 1 and maps[0][1] > _DISTRIBUTION_CHANNELS:
        joined = maps[0][0]
        return (
            joined._replace(span=slice(_DISTRIBUTION_CHANNELS)),
            joined._replace(span=slice(_DISTRIBUTION_CHANNELS, None)),
        )
    # Without distributions, as in YOLO26, four channels hold the distances themselves.
    for wanted in (_DISTRIBUTION_CHANNELS, 4):
        fitting = [channels for channels, count in maps if count == wanted]
        if len(maps) > 1 and fitting:
            distances = max(fitting, key=lambda channels: _median_logit(channels, probe))
            others = [(channels, count) for channels, count in maps if channels != distances]
            return distances, _class_map(probe, others)
    return None


def _class_map(probe: Probe, maps: list[tuple[_Channels, int]]) -> _Channels:
    """Beside it may lie a map of summed scores, and one of mask coefficients."""
    scoring = [each for each in maps if _are_class_scores(each[0].of(probe.outputs))] or maps
    return max(scoring, key=lambda each: each[1])[0]


def _median_logit(channels: _Channels, probe: Probe) -> float:
    """It tells distances from as many class scores, which are low as most cells are empty."""
    values = channels.of(probe.outputs)
    return -math.inf if are_shares(values) else float(np.median(values))


def _are_class_scores(values: Array) -> bool:
    return bool(np.median(values) < (0.05 if are_shares(values) else -3))


def yolov8_heads(probe: Probe) -> Decoder | None:
    if probe.size is None:
        return None
    heads = {stride: head for stride in (4, 8, 16, 32, 64) if (head := _head_at(probe, stride))}
    probed = [scores.of(probe.outputs) for _, scores in heads.values()]
    if len({scores.shape[1] for scores in probed}) != 1:
        return None
    are_logits = not all(map(are_shares, probed))
    least = (
        math.log(probe.least_score / (1 - probe.least_score)) if are_logits else probe.least_score
    )
    cells = {stride: _cells(probe.size, (stride,))[:, :2] + 0.5 for stride in heads}

    def decode(outputs: Outputs) -> Boxes:
        found = []
        for stride, (distances, of_classes) in heads.items():
            places, kinds, scores = scores_over(of_classes.of(outputs), least)
            sides, centres = _expected(distances.of(outputs)[places]), cells[stride][places]
            corners = np.hstack([centres - sides[:, :2], centres + sides[:, 2:]]) * stride
            found.append(as_rows(corners, sigmoid(scores) if are_logits else scores, kinds))
        return Boxes(suppressed(np.concatenate(found), 0.7))

    # The cut heads of YOLOv5 and YOLOX are single maps too, with class scores from the sixth on.
    has_distances = all(_median_logit(distances, probe) > -3 for distances, _ in heads.values())
    is_certain = len(heads) > 1 and has_distances and all(map(_are_class_scores, probed))
    has_more = len(probe.outputs) > sum(len(_maps_at(probe, stride)) for stride in heads)
    note = "The model is judged by its boxes, and not by its other outputs." if has_more else ""
    return Decoder(decode, is_certain, probed[0].shape[1], note)


def _expected(distances: Array) -> Array:
    """The mean of each side's distribution over its bins."""
    bins = distances.shape[1] // 4
    if bins == 1:
        return distances
    return softmax(distances.reshape(-1, 4, bins)) @ np.arange(bins, dtype=np.float32)


def _queries_in(probe: Probe) -> tuple[str, str] | None:
    """The names of the class scores and of the boxes, which are centres and sizes as shares."""
    tables = probe.with_axes(3)
    boxes = [name for name, found in tables.items() if found.shape[2] == 4 and are_shares(found)]
    if len(boxes) != 1:
        return None
    queries = tables.pop(boxes[0]).shape[1]
    # Exports from Transformers put the hidden states after the logits.
    scores = next((name for name, found in tables.items() if found.shape[1] == queries), None)
    return (scores, boxes[0]) if scores else None


def detr(probe: Probe) -> Decoder | None:
    if (names := _queries_in(probe)) is None or (size := probe.size) is None:
        return None
    scores_name, boxes_name = names
    probed = probe.outputs[scores_name]
    if probed.shape[2] < 2:
        return None
    are_logits = not are_shares(probed)

    def decode(outputs: Outputs) -> Boxes:
        values = outputs[scores_name][0].astype(np.float32)
        scores = (softmax(values) if are_logits else values)[:, :-1]
        corners = corners_of(outputs[boxes_name][0]) * (size * 2)
        rows = as_rows(corners, scores.max(axis=1), scores.argmax(axis=1))
        return Boxes(best_first(rows), confident=0.5).from_score(probe.least_score)

    # Most queries find no object, so under a sigmoid every class would be unlikely in most.
    ends_in_no_object = np.median(probed[..., -1]) > 0 if are_logits else sum_to_one(probed, 2)
    return Decoder(decode, bool(ends_in_no_object), probed.shape[2] - 1)


def rt_detr(probe: Probe) -> Decoder | None:
    return _listed(probe) or _queries_apart(probe) or _queries_joined(probe)


def _queries_apart(probe: Probe) -> Decoder | None:
    if (names := _queries_in(probe)) is None or (size := probe.size) is None:
        return None
    scores_name, boxes_name = names
    probed = probe.outputs[scores_name]
    are_logits = not are_shares(probed)

    def decode(outputs: Outputs) -> Boxes:
        values = outputs[scores_name][0].astype(np.float32)
        scores = sigmoid(values) if are_logits else values
        return _best_queries(outputs[boxes_name][0] * (size * 2), scores, probe)

    # Anchored detectors have thousands of candidates, which need suppression.
    is_background = np.median(probed, axis=(0, 1)).max() < (0 if are_logits else 0.5)
    return Decoder(decode, is_background and probed.shape[1] <= 1000, probed.shape[2])


def _queries_joined(probe: Probe) -> Decoder | None:
    """As Ultralytics exports it."""
    tables, size = probe.with_axes(3), probe.size
    if len(tables) != 1 or size is None:
        return None
    [(name, table)] = tables.items()
    if table.shape[2] < 5 or not are_shares(table):
        return None

    def decode(outputs: Outputs) -> Boxes:
        values = outputs[name][0].astype(np.float32)
        return _best_queries(values[:, :4] * (size * 2), values[:, 4:], probe)

    classes = table.shape[2] - 4
    is_certain = probe.metadata.get("task") == "detect" and classes == len(probe.names)
    return Decoder(decode, is_certain and table.shape[1] <= 1000, classes)


def _best_queries(centred: Array, of_classes: Array, probe: Probe) -> Boxes:
    places, kinds, scores = scores_over(of_classes, probe.least_score)
    return Boxes(best_first(as_rows(corners_of(centred[places]), scores, kinds)), confident=0.5)


def _listed(probe: Probe) -> Decoder | None:
    """Outputs that are called labels, boxes and scores, with corners in the input's pixels."""
    named = [
        [name for name in probe.outputs if any(word in name.lower() for word in words)]
        for words in (["box"], ["score"], ["label", "class"])
    ]
    if any(len(names) != 1 for names in named):
        return None
    names = [name for [name] in named]
    boxes, scores, labels = (probe.outputs[name] for name in names)
    if boxes.shape != (*scores.shape, 4) or labels.shape != scores.shape:
        return None

    def decode(outputs: Outputs) -> Boxes:
        corners, scores, kinds = (np.asarray(outputs[name]) for name in names)
        rows = as_rows(corners.reshape(-1, 4), scores.ravel(), kinds.ravel().round())
        return Boxes(best_first(rows), confident=0.5).from_score(probe.least_score)

    is_in_pixels = not boxes.any() or boxes.max() >= _LARGEST_SHARE
    return Decoder(decode, len(probe.outputs) == 3 and is_in_pixels)


def fastestdet(probe: Probe) -> Decoder | None:
    maps, size = probe.with_axes(4), probe.size
    if len(maps) != 1 or size is None:
        return None
    [(name, values)] = maps.items()
    is_last = not _has_sides_of(size, values.shape[2:])
    channels = _Channels(name, is_last, slice(None))
    probed = channels.of(probe.outputs)
    if probed.shape[1] < 6 or not are_shares(probed[:, 0]) or not are_shares(probed[:, 5:]):
        return None
    height, width = values.shape[1:3] if is_last else values.shape[2:]
    cells = _cells((width, height), (1,))[:, :2]
    # Other families multiply objectness and class. Its score is about the root of that product.
    least = math.sqrt(probe.least_score)

    def decode(outputs: Outputs) -> Boxes:
        found = channels.of(outputs)
        scores = found[:, 0].clip(0) ** 0.6 * found[:, 5:].max(axis=1).clip(0) ** 0.4
        likely = np.flatnonzero(scores > least)
        found = found[likely]
        centres = (cells[likely] + np.tanh(found[:, 1:3])) / (width, height)
        corners = corners_of(np.hstack([centres, sigmoid(found[:, 3:5])])) * (size * 2)
        rows = as_rows(corners, scores[likely], found[:, 5:].argmax(axis=1))
        return Boxes(suppressed(rows, 0.45), confident=0.65)

    is_of_family = sum_to_one(probed[:, 5:], axis=1) and not are_shares(probed[:, 1:5])
    return Decoder(decode, is_of_family and len(probe.outputs) == 1, probed.shape[1] - 5)
