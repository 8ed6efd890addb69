"""Each task, on outputs that were written to hold a known answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools.mask import iou

from calibprep.evaluation.class_order import names_in
from calibprep.evaluation.overlap import ious, matched, unsuppressed
from calibprep.evaluation.probe import Probe
from calibprep.evaluation.tasks import TASKS, recognised

SIZE = (96, 64)
GRIDS = {8: (8, 12), 16: (4, 6), 32: (2, 3)}
CELLS = 96 + 24 + 6
PLACE = 96 + 2 * 6 + 3  # of the cell of stride 16 whose centre is at 56, 40
CORNERS, CENTRED = [24, 24, 72, 56], [48, 40, 48, 32]
OBJECT = [*CORNERS, 0.8, 2]
SHARES = np.divide(CENTRED, SIZE * 2)
LOGIT = np.log(0.8 / 0.2)


def noise(*shape, low=0.0, high=1.0):
    return np.random.default_rng(0).uniform(low, high, shape).astype("f4")


def yolov8(classes=5, extra=0, unit=(1, 1)):
    table = np.hstack([noise(CELLS, 4, low=8, high=60), noise(CELLS, classes, high=0.001)])
    table[PLACE, :4], table[PLACE, 6] = CENTRED, 0.8
    table[PLACE + 1, :4], table[PLACE + 1, 6] = np.add(CENTRED, 1), 0.7  # to be suppressed
    table[:, :4] /= unit * 2
    return np.hstack([table, noise(CELLS, extra, low=-2, high=2)]).T[None]


def with_objectness(boxes, box):
    table = np.hstack([boxes, noise(len(boxes), 1, high=0.01), noise(len(boxes), 5, high=0.25)])
    table[PLACE, :5], table[PLACE, 7] = [*box, 0.8 / 0.9], 0.9
    return table[None]


def heads(form):
    outputs = {}
    for stride, grid in GRIDS.items():
        bins, logits = noise(4, 16, *grid, high=3), noise(5, *grid, low=-12, high=-8)
        if stride == 16:
            bins[range(4), [2, 1, 1, 1], 2, 3], logits[2, 2, 3] = 50, LOGIT
        bins, scores = bins.reshape(64, *grid), 1 / (1 + np.exp(-logits))
        distances = bins.reshape(4, 16, *grid).argmax(axis=1).astype("f4")
        maps = {
            "apart": [bins, logits],
            "joined": [np.concatenate([bins, logits])],
            "with sums": [bins, scores, scores.sum(axis=0, keepdims=True).clip(0, 1)],
            "channels last": [scores.transpose(1, 2, 0), bins.transpose(1, 2, 0)],
            "with coefficients": [bins, noise(32, *grid, low=-2, high=2), scores],
            "distances": [distances, logits],
        }[form]
        outputs |= {f"{stride}/{number}": each[None] for number, each in enumerate(maps)}
    return outputs


def listed(box):
    rows = np.zeros((1, 300, 6), "f4")
    rows[0, 0] = [*box, 0.8, 2]
    return rows


def queries(classes, last=-9.0):
    logits, boxes = np.full((1, 20, classes), -9, "f4"), noise(1, 20, 4)
    logits[..., -1] = last
    logits[0, 7, 2], boxes[0, 7] = LOGIT + max(last, 0), SHARES
    return logits, boxes


def fastestdet():
    maps = np.concatenate([np.zeros((1, 4, 6)), noise(4, 4, 6, low=-2), np.full((5, 4, 6), 0.2)])
    maps[:, 2, 3] = [0.8 ** (1 / 0.6), 0, np.arctanh(0.5), 0, 0, 0, 0, 1, 0, 0]
    return maps[None].astype("f4")


def yolox_maps(spans):
    table = with_objectness(noise(CELLS, 4, low=-1, high=3), OFFSETS)[0]
    grids = zip(GRIDS.items(), np.split(table, [96, 120]), strict=True)
    maps = {stride: rows.T.reshape(1, -1, *grid) for (stride, grid), rows in grids}
    return {f"{s}/{n}": each[:, span] for s, each in maps.items() for n, span in enumerate(spans)}


DUPLICATES = np.float32([[*np.add(CORNERS, n / 10), 0.8 - n / 100, 2] for n in range(9)])
AI_HUB = DUPLICATES[None, :, :4], DUPLICATES[None, :, 4], DUPLICATES[None, :, 5].astype("u1")
YXYX = [24 / 64, 24 / 96, 56 / 64, 72 / 96]
NAMES = {"task": "detect", "names": str(dict(enumerate("abcde")))}
PIXELS = noise(3 * CELLS, 4, low=8, high=60)
OFFSETS = [0, 0.5, np.log(3), np.log(2)]
SIGMOIDS = 1 / (1 + np.exp(-queries(5)[0]))
DETECTORS = [
    ("yolov8", {"o": yolov8()}, {}),
    ("yolov8", {"scores": yolov8()[:, 4:], "boxes": yolov8()[:, :4]}, {}),
    ("yolov8", {"o": yolov8(classes=1203)}, {}),
    ("yolov8", {"o": yolov8().transpose(0, 2, 1)}, {}),
    ("yolov8", {"o": yolov8().astype("f2")}, {}),
    ("yolov8", {"o": yolov8(unit=SIZE)}, NAMES),
    ("yolov8", {"o": yolov8(extra=32), "p": noise(1, 32, 16, 24)}, {}),
    ("yolov8", {"o": yolov8(extra=51)}, NAMES | {"task": "pose"}),
    *[
        ("yolov8-heads", heads(form), {})
        for form in "apart,joined,with sums,channels last,with coefficients,distances".split(",")
    ],
    ("yolov8-heads", heads("joined") | {"keypoints": noise(1, 17, 3, CELLS)}, {}),
    ("yolov5", {"o": with_objectness(PIXELS, CENTRED)}, {}),
    ("yolov5", {"o": with_objectness(PIXELS / (SIZE * 2), SHARES)}, {}),
    ("yolov5", {"o": with_objectness(PIXELS[:CELLS], CENTRED)}, {}),
    ("yolov5", {"o": with_objectness(PIXELS, CENTRED), "p3": noise(1, 3, 8, 12, 10)}, {}),
    ("yolox", {"o": with_objectness(noise(CELLS, 4, low=-1, high=3), OFFSETS)}, {}),
    ("yolox", yolox_maps([slice(None)]), {}),
    ("yolox", yolox_maps([slice(5, None), slice(4), slice(4, 5)]), {}),
    ("yolov10", {"o": listed(CORNERS)}, {}),
    ("yolov10", {"o": DUPLICATES[None]}, {}),
    ("yolov10", {"o": listed(CORNERS)[:, :CELLS]}, NAMES | {"end2end": "True"}),
    ("ssd", {"a": [[0.8, 0.7]], "b": [[YXYX, YXYX]], "c": [1.0], "d": [[2.0, 0.0]]}, {}),
    ("rt-detr", dict(zip(["boxes", "scores", "class_idx"], AI_HUB, strict=True)), {}),
    ("yolov10", {"o": listed(np.divide(CORNERS, SIZE * 2))}, NAMES),
    ("yolov10", {"o": listed(SHARES)}, NAMES | {"head": "RTDETRDecoder"}),
    ("detr", dict(zip("ab", queries(6, last=5), strict=True)), {}),
    ("rt-detr", dict(zip("ab", queries(5), strict=True)), {}),
    ("rt-detr", {"boxes": queries(5)[1], "scores": SIGMOIDS}, {}),
    ("rt-detr", {"o": np.dstack([queries(5)[1], SIGMOIDS])}, NAMES),
    ("rt-detr", {"labels": [[2]], "boxes": np.float32([[CORNERS]]), "scores": [[0.8]]}, {}),
    ("fastestdet", {"o": fastestdet()}, {}),
    ("fastestdet", {"o": fastestdet().transpose(0, 2, 3, 1)}, {}),
]


def probe_of(outputs, size=SIZE, metadata=None, **facts):
    outputs = {name: np.asarray(values) for name, values in outputs.items()}
    return Probe(outputs, size, metadata or {}, names_in(metadata or {}), **facts)


def decoded(outputs, size=SIZE, **facts):
    """The task that is recognised, and the first answer."""
    probe = probe_of(outputs, size, **facts)
    task, decoder = recognised(probe) or (None, None)
    return task, decoder and next(iter(decoder.decode(probe.outputs).values()))


@pytest.mark.parametrize(("task", "outputs", "metadata"), DETECTORS)
def test_each_family_is_recognised_and_gives_its_one_object(task, outputs, metadata):
    found, boxes = decoded(outputs, metadata=metadata)
    assert found == task
    assert boxes.from_score(0.25).rows.tolist() == [pytest.approx(OBJECT, abs=0.01)]


@pytest.mark.parametrize(("product", "boxes"), [(0.055, 2), (0.045, 1)])
def test_fastestdet_leaves_out_what_other_families_would(product, boxes):
    maps = fastestdet()
    maps[0, 0, 0, 0] = product**0.5
    maps[0, 5:, 0, 0] = [product**0.5, *[(1 - product**0.5) / 4] * 4]
    assert len(decoded({"o": maps}, least_score=0.05)[1].rows) == boxes


def test_a_rotated_box_keeps_its_angle_and_is_suppressed_by_its_own_outline():
    table = yolov8(extra=1)
    table[0, -1] = 0.5
    _, boxes = decoded({"o": table}, metadata=NAMES | {"task": "obb"})
    assert boxes.from_score(0.25).rows.tolist() == [pytest.approx([*OBJECT, 0.5])]
    table[0, -1, PLACE + 1] += np.pi / 2
    _, boxes = decoded({"o": table}, metadata=NAMES | {"task": "obb"})
    assert len(boxes.from_score(0.25).rows) == 2


def test_the_overlap_of_rotated_boxes_is_opencvs():
    import cv2

    rows = np.column_stack([noise(40, 2, high=20), noise(40, 5, low=0, high=3)[::-1]])
    rows[:, 2:4] = rows[:, :2] + 5 + 8 * rows[:, 2:4]
    rects = [((r[:2] + r[2:4]) / 2, r[2:4] - r[:2], np.degrees(r[6])) for r in rows.astype(float)]

    def by_opencv(one, other):
        _, points = cv2.rotatedRectangleIntersection(one, other)
        shared = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
        return shared / (one[1].prod() + other[1].prod() - shared)

    expected = [[by_opencv(one, other) for other in rects] for one in rects]
    assert ious(rows, rows) == pytest.approx(np.array(expected), abs=1e-3)


def test_each_of_thousands_of_boxes_is_matched_with_its_twin():
    corners = noise(3000, 2, high=5000)
    rows = np.column_stack([corners, corners + 9, noise(3000), np.zeros(3000)])
    first, second, _ = matched(rows, rows[::-1])
    assert len(first) == 3000 and np.array_equal(np.add(first, second), np.full(3000, 2999))


@pytest.mark.parametrize(("per_point", "unit"), [(3, (1, 1)), (2, (1, 1)), (3, SIZE)])
def test_keypoints_follow_their_box(per_point, unit):
    points = np.float32([[30, 40, 0.9], [50, 45, 0.2]])
    table = np.concatenate([yolov8(unit=unit), np.zeros((1, 2 * per_point, CELLS), "f4")], axis=1)
    table[0, 9:, PLACE] = (points / (*unit, 1))[:, :per_point].ravel()
    probe = probe_of(
        {"o": table}, metadata=NAMES | {"task": "pose", "kpt_shape": f"[2, {per_point}]"}
    )
    found = recognised(probe)[1].decode(probe.outputs)["keypoints"].points[0]
    assert found[:, :per_point] == pytest.approx(points[:, :per_point])


def test_columns_that_nothing_explains_are_marked_as_unread():
    _, decoder = recognised(probe_of({"o": yolov8(extra=7)}))
    assert decoder.unread_columns == {"o": slice(-7, None)}


def background(*shape):
    return noise(*shape, low=-9, high=-3)


@pytest.mark.parametrize(
    ("what", "outputs"),
    [
        ("128 classes or features", {"o": noise(1, 128, low=-3, high=3)}),
        ("landmarks", {"o": noise(1, 136)}),
        ("landmarks and a score", {"a": noise(1, 195, high=256), "b": noise(1, 1)}),
        ("two heads", {"age": noise(1, 1000), "sex": noise(1, 2)}),
        ("depth", {"o": noise(1, 1, 64, 96, high=20)}),
        ("disparity", {"o": noise(1, 1, 64, 96)}),
        ("a restored picture", {"o": noise(1, 3, 64, 96)}),
        ("optical flow", {"o": noise(1, 2, 64, 96, low=-9, high=9)}),
        ("heatmaps", {"o": noise(1, 17, 16, 24, high=0.01)}),
        ("features", {"o": noise(1, 256, 4, 6, low=-3, high=3)}),
        ("tokens", {"o": noise(1, 197, 384, low=-3, high=3)}),
        ("SSD", {"scores": noise(1, 3000, 21, high=0.1), "boxes": noise(1, 3000, 4)}),
        ("YOLOv5's maps", {f"p{s}": background(1, 255, *grid) for s, grid in GRIDS.items()}),
        ("YOLOX's maps", {f"p{s}": noise(1, 85, *grid, high=0.02) for s, grid in GRIDS.items()}),
        ("ten logits, tags or angles", {"o": noise(1, 10, low=-9, high=9)}),
        ("a depth that is called logits", {"logits": noise(1, 1, 64, 96, low=1, high=20)}),
    ],
)
def test_outputs_that_leave_a_doubt_are_not_decoded(what, outputs):
    assert decoded(outputs)[0] is None


@pytest.mark.parametrize(
    ("values", "facts"),
    [
        ([[0.1, 0.8, 0.1]], {}),
        (np.log([[0.1, 0.8, 0.1]]).reshape(1, 3, 1, 1), {"metadata": {"names": "['a', 'b', 'c']"}}),
        ([[0.8]], {"labelled_classes": 2}),
        (np.log([[10, 80, 10]]), {"labelled_classes": 3}),
        (np.log([[10, 80, 10]]), {"metadata": {"task": "classify"}}),
        (np.log([[1, 999 * 4] + [1] * 998]), {}),
    ],
)
def test_class_scores(values, facts):
    task, label = decoded({"o": values}, **facts)
    assert (task, label.value, label.probabilities.max()) == ("classes", 1, pytest.approx(0.8))


def test_an_embedding_is_known_by_its_name_or_its_length():
    vector = noise(1, 100, low=-1)
    for outputs in (
        {"image_embeds": vector},
        {"pooler_output": vector, "last_hidden_state": noise(1, 7, 100)},
        {"o": vector / np.linalg.norm(vector)},
    ):
        task, answer = decoded(outputs)
        assert task == "embedding" and np.corrcoef(answer.vector, vector[0])[0, 1] > 0.999


@pytest.mark.parametrize(
    ("path", "metadata", "text"),
    [
        ([0, 2, 2, 0, 2, 4, 1, 1, 0, 0], {"character": "a\nb\nc"}, "bb a"),
        ([0, 2, 2, 0, 2, 4, 1, 1, 0, 0], {}, "[2][2][4][1]"),
        ([4, 0, 0, 4, 3, 4, 4], {}, "[0][3]"),
    ],
)
def test_ctc_joins_repeats_and_drops_blanks(path, metadata, text):
    for scores in (np.eye(5)[path], 9 * np.eye(5)[path] - 4):
        task, label = decoded({"o": scores[None]}, (320, 48), metadata=metadata)
        assert (task, label.value) == ("ctc", text)


def test_masks_in_each_form():
    classes = (noise(64, 96) * 7).astype(int)
    logits, is_high = 9 * np.eye(7)[classes][None] - 4, classes > 3
    for values, expected in [
        (logits, classes),
        (logits.transpose(0, 3, 1, 2), classes),
        (classes[None], classes),
        (is_high[None, None] * 0.999, is_high),
        (np.eye(2)[None, is_high * 1], is_high),
    ]:
        task, mask = decoded({"out": values, "aux": values})
        assert task == "mask" and (mask.classes == expected).all()
    task, mask = decoded({"logits": logits[:, ::4, ::4]})
    assert task == "mask" and (mask.classes == classes[::4, ::4]).all()


@given(
    st.lists(
        arrays(
            "f4",
            array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7),
            fill=st.sampled_from([0, 0.5, 1, -3, 40]),
        ),
        max_size=3,
    ),
    st.sampled_from([None, (16, 16), (64, 8)]),
)
def test_a_task_that_takes_some_outputs_can_decode_them(samples, size):
    outputs = {f"o{n}": np.nan_to_num(values)[None] for n, values in enumerate(samples)}
    for task in TASKS.values():
        with np.errstate(all="ignore"):
            decoder = task.decoder_for(Probe(outputs, size))
            for answer in decoder.decode(outputs).values() if decoder else ():
                assert np.isfinite(answer.tally(answer, size).harm)


@pytest.mark.parametrize("most_iou", [0.3, 0.7])
def test_suppression_keeps_what_a_plain_loop_keeps(most_iou):
    corners = noise(600, 6, low=-20, high=60)
    corners[:, 2:4] = corners[:, :2] + 20 + np.abs(corners[:, 2:4])
    rows = np.column_stack([corners[:, :5], np.arange(600) % 3])
    sized = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    overlaps, kept = iou(sized, sized, [0] * 600), []
    for n in np.argsort(-rows[:, 4]):
        if all(overlaps[n, m] <= most_iou for m in kept if rows[m, 5] == rows[n, 5]):
            kept.append(n)
    assert np.array_equal(unsuppressed(rows, most_iou), kept[:300])


@pytest.mark.parametrize("names", ["{0: 'a', 1: 'b'}", "['a', 'b']", '{"0": "a", "1": "b"}'])
def test_class_names_in_metadata(names):
    assert names_in({"names": names}) == {0: "a", 1: "b"}
    assert names_in({"names": names[:-3]}) == names_in({"names": "exit()"}) == {}
