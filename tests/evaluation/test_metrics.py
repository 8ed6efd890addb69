import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calibprep.evaluation import metrics
from calibprep.evaluation.answers.boxes import Boxes
from calibprep.evaluation.answers.keypoints import Keypoints
from calibprep.evaluation.metrics import Detections, share_right
from calibprep.evaluation.overlap import iou, share_inside
from calibprep.recipes.geometry import Placement
from calibprep.sampling.regions import Origin
from calibprep.sources.source import AnnotatedObject, Box, Truth


def detections(objects, rows):
    boxes, is_crowd = rows[:, None], objects[:, 4] > 0
    overlaps = np.where(is_crowd, share_inside(boxes, objects), iou(boxes, objects))
    labelled = [AnnotatedObject(None, int(kind), bool(crowd)) for *_, crowd, kind in objects]
    return Detections.of(rows, labelled, overlaps)


def mean_average_precision(truth, reference, candidate):
    both = (list(map(detections, truth, found)) for found in (reference, candidate))
    return metrics.mean_average_precision("mAP", *both, {kind: kind for kind in range(4)})


def scene(random, photos=25, noise=3.0):
    """Objects, some of them crowds, and detections: near ones, doubles and strays."""
    truth, found = [], []
    for _ in range(photos):
        count = random.integers(0, 7)
        corners = random.uniform(0, 100, (count + 6, 2))
        boxes = np.hstack([corners, corners + random.uniform(25, 60, corners.shape)])
        classes = random.integers(0, 4, count + 6)
        truth.append(np.column_stack([boxes, random.random(count + 6) < 0.15, classes])[:count])
        rows = np.column_stack([boxes, boxes[:, 0], classes])
        rows = rows[random.integers(0, count + 6, random.integers(0, 20))]
        rows[:, :4] += random.normal(0, noise, (len(rows), 4))
        rows[:, 4] = random.random(len(rows))
        found.append(rows)
    return truth, found


def by_pycocotools(truth, found):
    def entries(arrays):
        rows = [(photo, *row) for photo, array in enumerate(arrays) for row in array.tolist()]
        return [
            {"id": number + 1, "image_id": photo, "category_id": int(kind), "area": 100}
            | {"bbox": [x, y, right - x, bottom - y], "iscrowd": int(fifth), "score": fifth}
            for number, (photo, x, y, right, bottom, fifth, kind) in enumerate(rows)
        ]

    coco = COCO()
    coco.dataset = {"info": {}, "annotations": entries(truth)}
    coco.dataset["images"] = [{"id": number} for number in range(len(truth))]
    coco.dataset["categories"] = [{"id": number} for number in range(4)]
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(entries(found)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("seed", range(6))
def test_map_is_that_of_a_whole_run_of_cocoeval(seed, capsys):
    truth, found = scene(np.random.default_rng(seed))
    fewer = [rows[::2] for rows in found]
    result = mean_average_precision(truth, found, fewer)
    assert not capsys.readouterr().out
    expected = by_pycocotools(truth, found), by_pycocotools(truth, fewer)
    assert (result.float, result.int8) == pytest.approx(expected, abs=1e-3)


def test_only_the_best_hundred_of_a_class_count_in_a_photo():
    truth = [np.array([[0, 0, 10, 10, 0, 1.0]])]
    strays = np.array([[50, 50, 60, 60, 0.9, 1.0]] * 100)
    found = [np.vstack([[0, 0, 10, 10, 0.5, 1], strays])]
    result = mean_average_precision(truth, [found[0][:100]], found)
    assert (result.float, result.int8) == pytest.approx((1, by_pycocotools(truth, found)))


def test_a_model_that_finds_nothing_scores_nothing():
    truth, found = scene(np.random.default_rng(0))
    assert mean_average_precision(truth, found, [rows[:0] for rows in found]).int8 == 0


def test_a_resample_scores_as_if_its_photos_were_repeated(monkeypatch):
    random = np.random.default_rng(0)
    truth, found = scene(random)
    drawn = random.integers(0, 25, 25)
    counts = np.bincount(drawn, minlength=25) * 1.0
    monkeypatch.setattr(metrics, "_resampled", lambda photos: np.tile(counts, (3, 1)))
    score = mean_average_precision(truth, found, found).float
    expected = by_pycocotools([truth[n] for n in drawn], [found[n] for n in drawn])
    assert score == pytest.approx(expected, abs=1e-3)


def test_the_interval_of_map_is_as_wide_as_the_loss_varies_between_draws():
    random, results = np.random.default_rng(0), []
    for _ in range(25):
        truth, found = scene(random, photos=40)
        worse = [rows[random.random(len(rows)) < 0.8] for rows in found]
        results.append(mean_average_precision(truth, found, worse))
    margins = [result.interval[1] - result.loss for result in results]
    assert np.mean(margins) == pytest.approx(1.96 * np.std([r.loss for r in results]), rel=0.35)


@pytest.mark.parametrize("samples", [30, 90, 500])
def test_the_interval_of_top_1_holds_the_true_loss_19_times_in_20(samples):
    random, held = np.random.default_rng(0), 0
    for _ in range(1000):
        outcomes = random.choice(4, samples, p=[0.7, 0.05, 0.02, 0.23])
        low, high = share_right("top-1", outcomes < 2, outcomes % 2 == 0).interval
        held += low <= 3 <= high
    assert 930 <= held <= 999


def test_a_few_equal_answers_do_not_prove_that_nothing_is_lost():
    result = share_right("top-1", [True] * 10, [True] * 10)
    assert result.loss == 0 and result.interval[1] > 10


def test_keypoint_ap_is_that_of_a_whole_run_of_cocoeval():
    random, people, found, marks = np.random.default_rng(0), [], [], []
    whole = Placement(0, 0, 400, 400, 400, 400)
    for photo in range(15):
        corners = random.uniform(20, 250, (4, 1, 2))
        points = corners + random.uniform(0, 80, (4, 17, 2))
        flags = 2 * (random.random((4, 17, 1)) < [[[0.7]], [[0.7]], [[0.3]], [[0]]])
        labelled = np.dstack([points, flags]).reshape(4, -1).tolist()
        objects = [
            AnnotatedObject(Box(*xy, 80, 80, "", None), 1, False, 3000, None, each)
            for xy, each in zip(corners[:, 0].tolist(), labelled, strict=True)
        ]
        people += [
            {"id": 4 * photo + n + 1, "image_id": photo, "category_id": 1, "iscrowd": 0}
            | {"bbox": list(each.box[:4]), "area": 3000, "keypoints": each.keypoints}
            | {"num_keypoints": int(flags[n].sum())}
            for n, each in enumerate(objects)
        ]
        which = random.integers(4, size=25)
        guesses = points[which] + random.normal(0, random.uniform(1, 7, (25, 1, 1)), (25, 17, 2))
        guesses, scores = np.dstack([guesses, np.ones((25, 17))]), random.random(25)
        found += [
            {
                "image_id": photo,
                "category_id": 1,
                "score": score,
                "keypoints": each.ravel().tolist(),
            }
            for score, each in zip(scores, guesses, strict=True)
        ]
        rows = np.column_stack([corners[which, 0], corners[which, 0] + 80, scores, 0 * scores])
        answer, origin = Keypoints(Boxes(rows), guesses), Origin(photo, "", placement=whole)
        truth = Truth("coco", {1: "person"}, objects=lambda _, objects=objects: objects)
        marks.append(answer.marks(truth, origin).details)
    coco = COCO()
    coco.dataset = {"info": {}, "annotations": people, "categories": [{"id": 1}]}
    coco.dataset["images"] = [{"id": photo} for photo in range(15)]
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(found), "keypoints")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert answer.score(marks, marks, {0: 1}).float == pytest.approx(
        100 * evaluation.stats[0], 1e-4
    )
