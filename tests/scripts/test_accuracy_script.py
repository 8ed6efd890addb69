"""The measurements are only as good as their scoring, so that is held against outside figures."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from drawing import ROOT

sys.path.append(str(ROOT / "scripts"))
import accuracy
from scoring import metrics
from scoring.measuring import Bench
from scoring.models import Photo


def random_boxes(generator, count):
    return generator.uniform([0, 0, 10, 10], [60, 60, 40, 40], (count, 4))


def random_scene(generator):
    """Objects as rows of box, class and crowd, and detections: most near them, some false."""
    count = generator.integers(0, 6)
    boxes, kinds = random_boxes(generator, count), generator.integers(0, 3, count)
    objects = np.column_stack([boxes, kinds, generator.random(count) < 0.15])
    found = np.vstack([boxes + generator.normal(0, 1.5, boxes.shape), random_boxes(generator, 2)])
    kinds = [*kinds, *generator.integers(0, 4, 2)]
    return objects, np.column_stack([found, generator.random(len(found)), kinds])


def written_as_coco(scenes):
    annotations = [
        {"image_id": image, "category_id": int(kind) + 1, "bbox": box, "iscrowd": int(is_crowd)}
        for image, (objects, _) in enumerate(scenes)
        for *box, kind, is_crowd in objects.tolist()
    ]
    content = {
        "info": {},
        "images": [{"id": image} for image in range(len(scenes))],
        "categories": [{"id": kind} for kind in range(1, 5)],
        "annotations": [each | {"id": n + 1, "area": 99} for n, each in enumerate(annotations)],
    }
    Path("annotations").mkdir(exist_ok=True)
    Path("annotations/instances.json").write_text(json.dumps(content))
    photos = [Photo(Path(f"images/{n}.jpg"), n, str(n)) for n in range(len(scenes))]
    return [found for _, found in scenes], photos


@pytest.mark.parametrize("seed", range(4))
def test_weighted_map_is_pycocotools_own_on_photos_repeated_that_often(seed):
    generator = np.random.default_rng(seed)
    scenes = [random_scene(generator) for _ in range(12)]
    weights = metrics.bootstrap_weights(12)[:3]
    answers, photos = written_as_coco(scenes)
    found = metrics.mean_average_precision(answers, None, photos, weights)
    for score, row in zip(found, weights, strict=True):
        repeated = [scenes[index] for index in np.repeat(range(12), row.astype(int))]
        evaluation = metrics.coco_evaluation(*written_as_coco(repeated))
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert 0 < score == pytest.approx(100 * evaluation.stats[0])


def test_the_interval_of_a_share_is_the_textbooks():
    photos = [Photo(None, 1, None)] * 400
    weights = metrics.bootstrap_weights(400)
    score, *resampled = metrics.share_right([1] * 320 + [0] * 80, None, photos, weights)
    assert score == 80  # and 1.96 * sqrt(0.8 * 0.2 / 400) is 3.9 points
    assert np.percentile(resampled, [2.5, 97.5]) == pytest.approx([76.1, 83.9], abs=0.5)


def test_verdicts_are_counted_by_the_true_loss():
    judged = [
        {"loss": loss, "least loss": least, "verdict": verdict}
        for loss, least, verdict in [
            (0.4, -1, "sound"),
            (0.9, -1, "broken"),
            (3.0, 1.9, "doubtful"),
            (3.0, 2.1, "sound"),
        ]
    ]
    assert [row[1:] for row in accuracy.verdict_counts(judged)] == [
        [1, 1, 0, 0, 0],
        [2, 1, 0, 1, 0],
        [1, 1, 0, 0, 0],
        [4, 2, 1, 1, 0],
    ]


def test_no_photo_is_both_calibrated_on_and_scored(data, tmp_path):
    bench = Bench(data, tmp_path, tmp_path)
    calibrating, scored = bench.split("blazepose", 0)
    assert len(calibrating) == 32 and len(scored) > 32
    assert not {photo.scene for photo in calibrating} & {photo.scene for photo in scored}
    assert bench.split("blazepose", 1)[0] != calibrating


@pytest.mark.slow
@pytest.mark.posix
def test_a_table_is_measured_once_and_then_read_from_the_cache(data):
    command = [sys.executable, accuracy.__file__, "verdicts", data, "--cache", "kept"]
    command += ["--model", "mobilenet_v1", "--tool", "6-bit weights", "--seeds", "1", "--jobs", "1"]

    def run():
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        return printed, {path: path.stat().st_mtime_ns for path in Path("kept").rglob("*.*")}

    printed, files = run()
    assert "| over 2, with 95% confidence | 1 | 0 | 0 | 1 | 0 |" in printed
    assert run() == (printed, files)
