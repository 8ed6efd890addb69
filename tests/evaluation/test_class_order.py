"""Labels count only once the float model's own answers have borne out their order."""

import shutil
from collections import Counter
from pathlib import Path

import colours
import numpy as np
import pytest
from colours import COLOURS, FLAGS, RECIPE, changed
from drawing import codes, onnx_model

import calibprep as cp
from calibprep.evaluation.class_order import ClassNames, class_order

COCO_IDS = [id for id in range(1, 91) if id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
COCO = {id: f"kind {id}" for id in COCO_IDS}
HUNDRED = {n: f"kind {n}" for n in range(100)}
NUMBERS = {text: text for text in sorted(map(str, range(0, 1000, 2)))}


@pytest.mark.parametrize(
    ("labels", "classes", "right", "each"),
    [
        (COCO, 80, dict(enumerate(COCO_IDS)), 1),
        (COCO, 91, {id: id for id in COCO_IDS}, 1),
        (COCO, 90, {id - 1: id for id in COCO_IDS}, 1),
        (COCO, None, {id - 1: id for id in COCO_IDS}, 1),
        ({1: "person", 18: "dog", 90: "brush"}, 80, {0: 1, 16: 18, 79: 90}, 3),
        (dict(enumerate(COCO.values())), 91, {id: n for n, id in enumerate(COCO_IDS)}, 3),
        (NUMBERS, 1000, {int(text): text for text in NUMBERS}, 1),
        (NUMBERS, 1001, {int(text) + 1: text for text in NUMBERS}, 1),
        (HUNDRED, 100, dict(enumerate([1, 0, *range(2, 100)])), 5),
        (HUNDRED, 100, dict(enumerate([*range(30), *range(99, 29, -1)])), 2),
        (dict(enumerate("abcdefgh")), 8, dict(enumerate([1, 0, 2, 3, 4, 5, 6, 7])), 3),
    ],
)
def test_the_order_is_found_from_the_float_models_answers(labels, classes, right, each):
    votes = Counter(dict.fromkeys(right.items(), each))
    order = class_order(labels, ClassNames(), classes, votes)
    assert order.labels.items() >= right.items() and order.fits(votes)


@pytest.mark.parametrize(("classes", "samples"), [(2, 60), (10, 100), (500, 500)])
def test_answers_that_are_unrelated_to_the_labels_fit_no_order(classes, samples):
    labels, fitting = {n: f"kind {n}" for n in range(classes)}, 0
    for seed in range(40):
        draws = np.random.default_rng(seed).integers(classes, size=(samples, 2))
        votes = Counter(map(tuple, draws.tolist()))
        fitting += class_order(labels, ClassNames(), classes, votes).fits(votes)
    assert fitting <= 1


def test_a_weak_model_keeps_the_expected_order():
    random, labels = np.random.default_rng(0), {n: f"kind {n}" for n in range(10)}
    right = random.integers(10, size=200)
    given = np.where(random.random(200) < 0.4, right, random.integers(10, size=200))
    votes = Counter(zip(given.tolist(), right.tolist(), strict=True))
    order = class_order(labels, ClassNames(), 10, votes)
    assert order.labels == {n: n for n in range(10)} and order.fits(votes)


@pytest.fixture
def named_folders():
    return colours.class_folders("photos", 30, COLOURS)


def test_folders_in_another_order_show_the_true_loss(named_folders):
    model = colours.classifier("float.onnx")
    without_red = changed(model, lambda out, _: out * [0, 1, 1] + [0, 0, 1e-3])
    result = cp.compare(model, without_red, named_folders, recipe=RECIPE)
    assert (result.labelled.float, result.labelled.int8) == pytest.approx((100, 200 / 3))
    assert "own answers" in " ".join(result.notes)


@pytest.mark.parametrize(
    "text", ["red\ngreen\nblue\n", "0 red\r\n1 Green\r\n2 blue", "n1 red, rot\nn2 green\nn3 blue"]
)
def test_classes_are_named_by_a_file(cli, named_folders, text):
    Path("labels.txt").write_text(text)
    colours.classifier("float.onnx")
    words = "compare float.onnx float.onnx photos --json --classes labels.txt"
    result = cli(words, FLAGS).json
    assert result["labelled"]["float"] == 100 and "by name" in " ".join(result["notes"])


def test_names_that_are_too_few_or_missing_are_refused(named_folders):
    model = colours.classifier("float.onnx")
    for classes, words in [(["red", "green"], "has 3 classes"), ("absent.txt", "no such file")]:
        with pytest.raises(cp.CalibprepError, match=words):
            cp.compare(model, model, named_folders, recipe=RECIPE, classes=classes)


def test_logits_are_classes_only_once_labels_or_the_user_say_so(named_folders):
    nodes = [
        ("ReduceMean", ["images"], "means", {"axes": [2, 3], "keepdims": 0}),
        ("MatMul", ["means", "w"], "out", {}),
    ]
    weights = {"w": 30 * np.eye(3, dtype="f4") - 10}
    model = onnx_model("float.onnx", {"images": [1, 3, 64, 64]}, nodes, weights)
    photos = [shutil.copy(path, path.name) for path in sorted(named_folders.glob("*/*.jpg"))]
    Path("mixed.txt").write_text("".join(f"{p} {n % 3}\n" for n, p in enumerate(photos)))
    Path("bare.txt").write_text("".join(f"{p}\n" for p in photos))

    def judged(data, **options):
        noisy = changed(model, lambda out, number: out + (-1) ** number)
        result = cp.compare(model, noisy, data, recipe=RECIPE, **options)
        return (
            result.task,
            result.verdict,
            result.unjudged,
            "task-unknown" in codes(result.problems),
        )

    for proof in (judged(named_folders), judged("bare.txt", task="classes")):
        assert proof == ("classes", "sound", [], False)
    assert judged("bare.txt") == judged("mixed.txt") == (None, "cannot tell", ["out"], True)
