"""Scores of a model's answers, with none of calibprep's own evaluation.

Each metric gives one figure for each row of `weights`, which says how often every photo counts.
That is how the bootstrap draws its resamples.
"""

import io
import json
from contextlib import redirect_stdout
from functools import cache

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

RESAMPLES = 1000
# In Pascal VOC's order, under COCO's names.
VOC_CLASSES = (
    "background,airplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,dining table,dog,horse,"
    "motorcycle,person,potted plant,sheep,couch,train,tv"
).split(",")


def bootstrap_weights(count):
    """The photos as they are, and then resamples. They are the same for every model, so paired."""
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return np.vstack([np.ones(count), drawn])


def share_right(answers, float_answers, photos, weights):
    return _share_equal(answers, [photo.truth for photo in photos], weights)


def share_as_float(answers, float_answers, photos, weights):
    return _share_equal(answers, float_answers, weights)


def _share_equal(answers, expected, weights):
    is_equal = [answer == other for answer, other in zip(answers, expected, strict=True)]
    return 100 * (weights @ is_equal) / len(is_equal)


def distance_from_float(answers, float_answers, photos, weights):
    distances = np.linalg.norm(np.array(answers) - np.array(float_answers), axis=2)
    return weights @ distances.mean(axis=1) / len(distances)


def off_from_float(answers, float_answers, photos, weights):
    """100 less delta1 against the float model's depth, after median scaling."""
    shares = []
    for disparities in zip(answers, float_answers, strict=True):
        found, wanted = (1 / (0.01 + 9.99 * each) for each in disparities)
        ratios = found / np.median(found) * np.median(wanted) / wanted
        shares.append((np.maximum(ratios, 1 / ratios) >= 1.25).mean())
    return 100 * (weights @ shares) / len(shares)


def psnr(answers, float_answers, photos, weights):
    """Against the photo itself, at the size of the enlarged picture."""
    decibels = []
    for answer, photo in zip(answers, photos, strict=True):
        with Image.open(photo.path) as image:
            wanted = image.convert("RGB").resize(answer.shape[:0:-1], Image.BICUBIC)
        error = answer.transpose(1, 2, 0).clip(0, 255) - np.asarray(wanted)
        decibels.append(10 * np.log10(255**2 / np.square(error).mean()))
    return weights @ decibels / len(decibels)


def f1_of_tags(answers, float_answers, photos, weights):
    """A photo's tags are the classes of its objects."""
    coco = _annotations(photos[0], "instances")
    present = [{each["category_id"] for each in coco.imgToAnns[photo.truth]} for photo in photos]
    wanted = np.array([[id in ids for id in sorted(coco.cats)] for ids in present])
    given = np.array(answers)
    right, either = (wanted & given).sum(axis=1), wanted.sum(axis=1) + given.sum(axis=1)
    return 200 * (weights @ right) / (weights @ either)


def mean_iou(answers, float_answers, photos, weights):
    """Over the classes that the photos hold. An answer has a class of Pascal VOC for each pixel."""
    classes = len(VOC_CLASSES)
    tables = []
    for answer, photo in zip(answers, photos, strict=True):
        truth = _voc_map(photo, answer.shape)
        pairs = (truth * classes + answer)[truth >= 0]
        tables.append(np.bincount(pairs, minlength=classes**2))
    confusion = (weights @ tables).reshape(-1, classes, classes)
    shared, true = confusion.diagonal(axis1=1, axis2=2), confusion.sum(axis=2)
    ious = shared / (true + confusion.sum(axis=1) - shared).clip(min=1)
    return 100 * ious.sum(axis=1) / (true > 0).sum(axis=1)


def _voc_map(photo, shape):
    """COCO's polygons, with the smaller objects on top. A crowd is -1, and does not count."""
    coco = _annotations(photo, "instances")
    truth = np.zeros(shape, np.int64)
    for each in sorted(coco.imgToAnns[photo.truth], key=lambda each: -each["area"]):
        if (name := coco.cats[each["category_id"]]["name"]) in VOC_CLASSES:
            mask = Image.fromarray(coco.annToMask(each)).resize(shape[::-1], Image.NEAREST)
            truth[np.asarray(mask) > 0] = -1 if each["iscrowd"] else VOC_CLASSES.index(name)
    return truth


def mean_average_precision(answers, float_answers, photos, weights, kind="bbox"):
    """COCO's mAP@.5:.95. pycocotools matches the objects, but cannot weigh the photos."""
    if not any(len(found) for found in answers):
        return np.zeros(len(weights))
    evaluation = coco_evaluation(answers, photos, kind)
    evaluation.params.areaRng = evaluation.params.areaRng[:1]  # objects of all sizes
    with redirect_stdout(io.StringIO()):
        evaluation.evaluate()
    column = {photo.truth: number for number, photo in enumerate(photos)}
    by_class = {}
    for matches in filter(None, evaluation.evalImgs):
        by_class.setdefault(matches["category_id"], []).append(matches)
    precisions = [
        _average_precision(
            matches,
            weights[:, [column[each["image_id"]] for each in matches]],
            evaluation.params.recThrs,
        )
        for matches in by_class.values()
    ]
    return 100 * np.nanmean(precisions, axis=0)


def coco_evaluation(answers, photos, kind="bbox"):
    """A truth is an image's id, and `kind` is "bbox", "segm" or "keypoints".

    An answer has a row for each object: its shape, its score and its class. A shape is a box's
    left, top, width and height, a mask's RLE, or three numbers for each point.
    """
    coco = _annotations(photos[0], "person_keypoints" if kind == "keypoints" else "instances")
    classes = sorted(coco.cats)
    detections = [
        {"image_id": photo.truth, "category_id": classes[int(index)], "score": score}
        | ({"segmentation": shape[0]} if kind == "segm" else {kind: shape})
        for photo, rows in zip(photos, answers, strict=True)
        for *shape, score, index in rows
    ]
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco, coco.loadRes(detections), kind)
    evaluation.params.imgIds = [photo.truth for photo in photos]
    return evaluation


def _annotations(photo, name):
    path = photo.path.parent.parent.resolve() / f"annotations/{name}.json"
    return _parsed(path.read_text())


@cache
def _parsed(text):
    coco = COCO()
    coco.dataset = {"info": {}} | json.loads(text)
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


def _average_precision(matches, weights, recall_levels):
    """Of one class, over all IoU thresholds. NaN for a resample that has no object of it."""
    objects = weights @ [np.sum(each["gtIgnore"] == 0) for each in matches]
    scores, is_hit, is_ignored = (
        np.concatenate([each[key] for each in matches], axis=-1).astype(kind)
        for key, kind in [("dtScores", float), ("dtMatches", bool), ("dtIgnore", bool)]
    )
    best_first = np.argsort(-scores, kind="stable")
    counts = np.repeat(weights, [len(each["dtScores"]) for each in matches], axis=1)[:, best_first]
    total = np.zeros(len(weights))
    for hits_here, ignored_here in zip(
        is_hit[:, best_first], is_ignored[:, best_first], strict=True
    ):
        # Precision peaks at the hits, so the other detections need no figure of their own.
        is_peak = hits_here & ~ignored_here
        hits = np.cumsum(counts[:, is_peak], axis=1)
        detections = np.cumsum(counts * ~ignored_here, axis=1)[:, is_peak]
        precision = hits / detections.clip(min=1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(recall_levels, hits / objects.clip(min=1)[:, None], "right")
        total += (best_from_here * np.diff(reached, prepend=0)).sum(axis=1) / len(recall_levels)
    return np.where(objects > 0, total / len(is_hit), np.nan)
