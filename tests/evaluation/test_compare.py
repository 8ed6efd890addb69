"""`compare` from end to end, on models whose right answers are known by construction."""

import json
import shutil
import threading
from pathlib import Path

import colours
import numpy as np
import onnx
import pytest
from colours import COLOURS, FLAGS, RECIPE, changed, with_metadata
from drawing import codes, onnx_model
from networks import random_weights
from PIL import Image

import calibprep as cp
from calibprep.evaluation.tasks import TASKS
from calibprep.runtimes import open_runner


@pytest.fixture
def detector():
    return colours.detector("float.onnx")


@pytest.fixture
def classifier():
    return colours.classifier("float.onnx")


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return colours.coco(tmp_path_factory.mktemp("labelled") / "coco")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return colours.class_folders(tmp_path_factory.mktemp("labelled") / "folders")


def without_blue(out, number):
    out[:, 6] = 0
    return out


def wrong_for(count):
    return lambda out, number: np.roll(out, 1, axis=1) if number < count else out


def undecodable(path="float.onnx"):
    nodes = [("Conv", ["images", "w"], "out", {"strides": [8, 8]})]
    return onnx_model(path, {"images": [1, 3, 64, 64]}, nodes, random_weights(w=(4, 3, 8, 8)))


def test_a_model_agrees_with_itself(detector, coco):
    result = cp.compare(detector, detector, coco, recipe=RECIPE, strict=True)
    assert (result.task, result.samples, result.agreement) == ("yolov8", 24, 1)
    assert (result.verdict, result.worst, result.problems, result.ok) == ("sound", [], [], True)
    labelled = result.labelled
    assert (labelled.metric, labelled.loss, labelled.interval) == ("mAP", 0, (0, 0))
    assert labelled.float == pytest.approx(100)


def test_a_lost_class_is_named_and_costs_its_share(detector, coco):
    result = cp.compare(detector, changed(detector, without_blue), coco, recipe=RECIPE)
    assert result.summary[:2] == [
        "INT8 finds 67% of the objects that float finds in 24 samples, and adds 0%.",
        "It differs most on blue (0 of 24 found).",
    ]
    assert result.agreement == pytest.approx(0.8)  # the F1 of a recall of two thirds
    assert result.labelled.loss == pytest.approx(100 / 3)
    assert (result.verdict, codes(result.problems), result.ok) == ("broken", ["int8-broken"], False)


def test_the_samples_that_suffer_are_named_worst_first(detector, coco):
    cp.build(coco, "set", RECIPE, format="npy")
    sources = [
        image["source"] for image in json.loads(Path("set/manifest.json").read_text())["images"]
    ]

    def change(out, number):
        out[:, {5: 4, 9: 6}.get(number, 7) :] = 0
        return out

    result = cp.compare(detector, changed(detector, change), "set")
    assert [(each.index, each.source) for each in result.worst] == [
        (5, sources[5]),
        (9, sources[9]),
    ]
    assert [each.agreement for each in result.worst] == pytest.approx([0, 0.8])
    assert result.worst[1].change == "misses 1 of 3 objects"


def test_the_labels_of_a_set_and_yolo_labels_give_the_same_score(detector, coco):
    cp.build(coco, "set", RECIPE)
    for data, options in [("set", {"labels": coco}), (colours.yolo("yolo"), {"recipe": RECIPE})]:
        labelled = cp.compare(detector, changed(detector, without_blue), data, **options).labelled
        assert (labelled.float, labelled.int8) == pytest.approx((100, 200 / 3))
    assert cp.compare(detector, detector, "set").labelled is None


@pytest.mark.parametrize(
    ("ids", "names", "how"),
    [
        ((5, 7, 90), None, "by order"),
        ((3, 1, 2), ["Red", "GREEN", "blue"], "by name"),
        ((1, 2, 3), ["rot", "grün", "blau"], "by order"),
    ],
)
def test_classes_are_matched_by_name_or_else_by_order(detector, ids, names, how):
    if names:
        with_metadata(detector, names=dict(enumerate(names)))
    result = cp.compare(detector, detector, colours.coco("coco", 9, ids), recipe=RECIPE)
    assert result.labelled.float == pytest.approx(100)
    assert f"The model's classes are matched to the labels {how}." in result.notes


def test_boxes_follow_a_photo_that_its_exif_tag_turns(detector):
    for path in colours.coco("coco", 9).glob("images/*.jpg"):
        with Image.open(path) as photo:
            exif = photo.getexif()
            exif[0x0112] = 5 + int(path.stem) % 4
            photo.copy().save(path, exif=exif, quality=95)
    cp.build("coco", "set", RECIPE)
    for data, options in [("coco", {"recipe": RECIPE}), ("set", {"labels": "coco"})]:
        labelled = cp.compare(detector, detector, data, **options).labelled
        assert (labelled.samples, labelled.float) == (9, pytest.approx(100))


def test_boxes_in_shares_of_the_input_are_the_same_boxes(detector, coco):
    def as_in_a_tflite_export(out, number):
        out[:, :4] /= 64
        return out

    result = cp.compare(detector, changed(detector, as_in_a_tflite_export), coco, recipe=RECIPE)
    assert (result.verdict, result.agreement, result.labelled.loss) == ("sound", 1, 0)


def test_labels_that_were_asked_for_are_never_dropped_in_silence(classifier, coco):
    cp.build(coco, "set", RECIPE)
    for model in (classifier, undecodable("other.onnx")):
        assert "labels-unused" in codes(cp.compare(model, model, "set", labels=coco).problems)
        assert "labels-unused" not in codes(cp.compare(model, model, coco, recipe=RECIPE).problems)


def test_the_steps_of_a_text_are_not_taken_for_samples_of_a_classifier(coco):
    nodes = [("Reshape", ["images", "shape"], "steps", {}), ("MatMul", ["steps", "w"], "out", {})]
    weights = {"shape": np.int64([16, 1, 768]), **random_weights(w=(768, 37))}
    model = onnx_model("float.onnx", {"images": [1, 3, 64, 64]}, nodes, weights)
    result = cp.compare(model, model, coco, recipe=RECIPE)
    assert result.task is None and "gives out (16x1x37)" in " ".join(result.notes)


def test_a_parent_category_before_the_classes_is_passed_over(detector):
    path = colours.coco("coco", 9) / "annotations/instances.json"
    content = json.loads(path.read_text())
    content["categories"].insert(0, {"id": 0, "name": "squares"})
    path.write_text(json.dumps(content))
    assert cp.compare(detector, detector, "coco", recipe=RECIPE).labelled.float > 99


def test_a_class_for_the_background_is_noticed(classifier, folders):
    def decode(outputs):
        return {"label": outputs["out"].argmax() + 1}

    result = cp.compare(classifier, classifier, folders, recipe=RECIPE, decode=decode)
    assert result.labelled.float == 100 and "1 higher" in " ".join(result.notes)


def test_a_class_with_another_name_is_found_and_one_that_the_model_lacks_is_left_out(detector):
    with_metadata(detector, names=["red", "green", "violet"])
    path = colours.coco("coco") / "annotations/instances.json"
    content = json.loads(path.read_text())
    content["categories"].append({"id": 4, "name": "shadow"})
    content["annotations"].append({"id": 99, "image_id": 0, "category_id": 4, "bbox": [0, 0, 5, 5]})
    path.write_text(json.dumps(content))
    assert cp.compare(detector, detector, "coco", recipe=RECIPE).labelled.float == pytest.approx(
        100
    )
    second = changed(detector, without_blue)
    assert cp.compare(detector, second, "coco", recipe=RECIPE).labelled.loss == pytest.approx(
        100 / 3
    )


def test_a_float_model_that_scores_nothing_is_said_and_fails_the_gate(detector, coco):
    swapped = cp.Recipe(width=64, height=64, scale="1/25500")
    result = cp.compare(detector, detector, coco, recipe=swapped)
    assert "float-scores-low" in codes(result.problems) and result.ok
    assert not cp.compare(detector, detector, coco, recipe=swapped, max_loss=1).ok


def test_boxes_are_not_scored_on_tiles_or_behind_a_transform(detector, coco):
    cp.build(coco, "tiles", RECIPE, tiles=(64, 64))
    tiled = cp.compare(detector, detector, "tiles", labels=coco)
    transformed = cp.compare(
        detector, detector, coco, transform=lambda image: RECIPE.apply(np.asarray(image))
    )
    for result in (tiled, transformed):
        assert result.labelled is None and "labels-unused" in codes(result.problems)
        assert result.agreement == 1


@pytest.mark.parametrize("batch", [1, 5, "free"])
def test_top_1_from_class_folders(folders, batch):
    model = colours.classifier("float.onnx", batch)
    single = changed(colours.classifier("single.onnx"), wrong_for(6))
    result = cp.compare(model, single, folders, recipe=RECIPE)
    assert (result.task, result.agreement, result.labelled.metric) == ("classes", 0.8, "top-1")
    assert (result.labelled.float, result.labelled.int8, len(result.worst)) == (100, 80, 6)
    assert result.summary[0] == "INT8 gives the same class as float for 80% of 30 samples."


def test_named_folders_go_by_the_models_names_or_by_their_order(classifier):
    colours.class_folders("photos", 9, COLOURS)
    in_their_order = colours.classifier("sorted.onnx", order=(2, 1, 0))
    for model in (in_their_order, with_metadata(classifier, names=COLOURS)):
        assert cp.compare(model, model, "photos", recipe=RECIPE).labelled.float == 100


def test_a_list_with_a_label_column(classifier, folders):
    lines = [f"{path} {path.parent.name}" for path in sorted(folders.glob("*/*.jpg"))]
    lines[0] = lines[0][:-1] + "2"
    Path("list.txt").write_text("\n".join(lines[:20]))
    assert cp.compare(classifier, classifier, "list.txt", recipe=RECIPE).labelled.float == 95


def test_folders_that_are_no_classes_are_no_labels(classifier):
    colours.class_folders("photos", 9, ("day", "night", "night"))
    result = cp.compare(classifier, classifier, "photos", recipe=RECIPE)
    assert (result.labelled, result.problems) == (None, [])


def test_max_loss_is_the_gate(classifier, folders):
    def gated(most):
        second = changed(classifier, wrong_for(3))
        return cp.compare(classifier, second, folders, recipe=RECIPE, max_loss=most)

    assert gated(10).ok
    assert not (failed := gated(9.9)).ok and "loss-too-large" in codes(failed.problems)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_sample_that_is_not_finite_breaks_the_model(detector, coco, value):
    second = changed(
        detector, lambda out, number: np.full_like(out, value) if number == 20 else out
    )
    result = cp.compare(detector, second, coco, recipe=RECIPE)
    assert result.verdict == "broken" and "for 1 sample," in result.reasons[0]
    json.dumps([vars(figures) for figures in result.outputs.values()], allow_nan=False)


@pytest.mark.parametrize(
    ("noise", "verdict", "expected"),
    [
        (0.027, "sound", []),
        (0.036, "cannot tell", ["task-unknown"]),
        (0.28, "cannot tell", ["task-unknown"]),
        (0.36, "cannot tell", ["int8-noisy", "task-unknown"]),
    ],
)
def test_outputs_that_are_not_decoded_clear_a_model_only_if_hardly_changed(
    photos, noise, verdict, expected
):
    model, random = undecodable(), np.random.default_rng(0)
    recipe = cp.Recipe(width=64, height=64, scale="1/255", fit="stretch")
    run = changed(model)
    outputs = [run({"images": x})["out"] for x in cp.BatchStream.from_images(photos, recipe)]
    spread = noise * np.concatenate(outputs).std(axis=(0, 2, 3), keepdims=True)
    second = changed(model, lambda out, _: out + spread * random.standard_normal(out.shape, "f4"))
    result = cp.compare(model, second, photos, recipe=recipe)
    assert (result.task, result.agreement) == (None, None)
    assert sum("--task NAME" in str(each) for each in result.notes + result.problems) == 1
    assert (result.verdict, codes(result.problems)) == (verdict, expected)
    assert result.outputs["out"].column_snr_db == pytest.approx(-20 * np.log10(noise), abs=0.5)


@pytest.mark.parametrize("size", [1, 3e38])
def test_a_detector_that_gives_anything_is_broken(detector, coco, size):
    random = np.random.default_rng(0)
    second = changed(detector, lambda out, _: size * random.uniform(-1, 1, out.shape).astype("f4"))
    result = cp.compare(detector, second, coco, recipe=RECIPE, report="page.html")
    assert (result.verdict, result.agreement) == ("broken", 0)
    assert result.labelled.int8 < 0.01  # of 100: a random box can hit an object


def test_a_verdict_that_the_headline_does_not_explain_gets_its_reason(detector, coco):
    def moved(out, number):
        out[:, 0] += 1.5
        return out

    result = cp.compare(detector, changed(detector, moved), [*coco.glob("*/*.jpg")], recipe=RECIPE)
    assert (result.agreement, result.verdict) == (1, "doubtful")
    assert "boxes are further" in result.reasons[0]


def test_outputs_that_never_change_are_broken_whatever_they_mean(photos):
    model = undecodable()
    result = cp.compare(model, changed(model, lambda out, _: out * 0), photos, recipe=RECIPE)
    assert (result.task, result.verdict) == (None, "broken")


def test_one_class_for_every_sample_is_no_evidence(classifier, folders):
    second = changed(classifier, lambda out, _: np.float32([[0.99, 0.005, 0.005]]))
    result = cp.compare(classifier, second, folders / "0", recipe=RECIPE)
    assert (result.agreement, result.verdict) == (1, "cannot tell")


@pytest.mark.parametrize(
    "decode",
    [
        lambda outputs: {"label": outputs["out"].sum(axis=(2, 3)).argmin(axis=1)},
        lambda outputs: {"label": f"{outputs['out'].max():.3f}"},
        lambda outputs: {"boxes": [[0, 0, *(10 + 50 * outputs["out"].ravel()[:2] ** 2), 0.9, 1]]},
        lambda outputs: {"mask": outputs["out"].argmax(axis=1)},
        lambda outputs: {"points": 50 * outputs["out"].reshape(-1, 2)},
        lambda outputs: {"embedding": outputs["out"].reshape(1, -1)},
    ],
)
def test_each_form_that_a_decode_function_may_return(photos, decode):
    model = undecodable()
    same = cp.compare(model, model, photos, recipe=RECIPE, decode=decode)
    assert (same.task, same.verdict) == ("custom", "sound")
    assert (same.agreement, same.worst) == (1, [])
    other = changed(model, lambda out, _: 1 - 3 * out)
    damaged = cp.compare(model, other, photos, recipe=RECIPE, decode=decode)
    assert damaged.verdict == "broken" and damaged.agreement < 0.5 and damaged.worst


def test_a_decode_function_may_work_in_place_and_find_nothing(photos):
    def decode(outputs):
        outputs["out"] *= 0
        return {"boxes": []}

    model = undecodable()
    second = changed(model, lambda out, _: out * 0.9)
    result = cp.compare(model, second, photos, recipe=RECIPE, decode=decode)
    assert result.verdict == "cannot tell" and "finds nothing" in result.summary[0]
    assert result.outputs["out"].sqnr_db == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (None, "returned NoneType, expected a dict"),
        ({"labels": 1}, "the keys [labels]"),
        ({"label": 1, "box": 2}, "the keys [label, box]"),
        ({"masks": np.ones((1, 4, 4))}, "without the boxes"),
        ({"boxes": [], "keypoints": np.ones((1, 4, 3))}, "each of the 0 boxes"),
        ({"picture": np.ones((3, 9, 9))}, "9 channels"),
        ({"depth": [1, 2]}, "expected H x W"),
        ({"label": 0.5}, "the label 0.5"),
        ({"label": None}, "NoneType as its label"),
        ({"boxes": np.ones((3, 4))}, "shape 3x4, expected N x 6"),
        ({"boxes": [[1, 2], [3]]}, "list as its boxes"),
        ({"boxes": [[0, 0, 9, 9, 3, 0.9]]}, "no class index"),
        ({"mask": np.full((4, 4), 0.3)}, "fractions"),
        ({"mask": np.ones((2, 4, 4))}, "shape 2x4x4, expected H x W"),
        ({"points": np.ones((5, 3))}, "expected K x 2"),
        ({"embedding": 3}, "expected a vector"),
    ],
)
def test_a_decode_function_that_returns_another_form(classifier, photos, returned, words):
    with pytest.raises(cp.CalibprepError) as caught:
        cp.compare(classifier, classifier, photos, recipe=RECIPE, decode=lambda _: returned)
    assert caught.value.problem.code == "decode-failed"
    assert words in str(caught.value) and ".jpg" in str(caught.value)


def test_a_decode_function_must_keep_to_one_form(classifier, photos):
    forms = iter([{"label": 1}, {"label": "one"}])
    with pytest.raises(cp.CalibprepError, match="returned a text, but 'label' before"):
        cp.compare(classifier, classifier, photos, recipe=RECIPE, decode=lambda _: next(forms))


def test_the_command_shows_where_a_decode_function_failed(cli, classifier, photos):
    Path("mine.py").write_text(
        "def decode(outputs):\n    print('hello')\n    return outputs['x']\n"
    )
    words = "compare float.onnx float.onnx", photos, FLAGS, "--decode mine.py:decode --json"
    outcome = cli(*words, status=1)
    assert outcome.json["problems"][0]["code"] == "decode-failed"
    assert 'mine.py", line 3' in outcome.err and "KeyError" in outcome.err


def test_the_command_prints_what_python_returns(cli, classifier, folders):
    colours.classifier("int8.onnx", order=(0, 2, 1))
    result = cp.compare(classifier, "int8.onnx", folders, recipe=RECIPE, count=21)
    words = "compare float.onnx int8.onnx", folders, FLAGS, "--count 21"
    printed, content = cli(*words, status=1), cli(*words, "--json", status=1).json
    assert all(sentence in printed.out for sentence in [*result.summary, "Verdict: BROKEN."])
    assert result.worst[0].source in printed.out and "[int8-broken]" in printed.err
    assert content.keys() >= {"task", "outputs", "worst_layers", "problems"}
    assert (content["samples"], content["agreement"]) == (21, result.agreement)
    assert content["labelled"]["interval"] == list(result.labelled.interval)
    assert content["worst"][0]["source"] == result.worst[0].source
    assert not cli(*words, "--quiet", status=1).out
    assert cli(*words, "--strict --json", status=1).json["ok"] is False
    assert "[loss-too-large]" in cli(*words, "--max-loss 5", status=1).err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--task yolo8", "Did you mean 'yolov8'"),
        ("--task yolox", "gives out (1x3), but --task yolox expects 1xNx(5+C)"),
        ("--task classes --decode a.py:f", "Give only one"),
        ("--decode missing.py:f", "no such file"),
        ("--max-loss 1", "needs labels"),
        ("--max-loss nan", "expected points from 0 to 100"),
        ("--max-loss -1", "expected points from 0 to 100"),
        ("--count many", "the count"),
        ("--report float.onnx", "HTML"),
        ("--report float.onnx/page.html", "folder"),
    ],
)
def test_mistakes_in_the_call(cli, classifier, photos, options, words):
    assert words in cli("compare float.onnx float.onnx", photos, FLAGS, options, status=2).err


def test_max_loss_is_refused_where_the_labels_cannot_score_the_answers(coco):
    model = undecodable()
    with pytest.raises(cp.CalibprepError, match="--max-loss needs labels that can score"):
        cp.compare(model, model, coco, recipe=RECIPE, max_loss=1)


def test_a_damaged_set_is_shown_with_its_problems(cli, classifier, photos):
    cp.build(photos, "set", RECIPE)
    shutil.copy("set/list.txt", next(Path("set").glob("000001.*")))
    assert "000001" in cli("compare float.onnx float.onnx set", status=1).out


def test_the_layer_that_was_changed_is_named(photos):
    nodes = [("Conv", ["images", "w"], "maps", {}), ("Conv", ["maps", "v"], "out", {})]
    weights = random_weights(w=(4, 3, 3, 3), v=(4, 4, 3, 3))
    onnx_model("float.onnx", {"images": [1, 3, 64, 64]}, nodes, weights)
    onnx_model(
        "int8.onnx", {"images": [1, 3, 64, 64]}, nodes, weights | {"v": weights["v"].round(1)}
    )
    result = cp.compare("float.onnx", "int8.onnx", photos, recipe=RECIPE)
    assert [drop.layer for drop in result.worst_layers] == ["to_out"]


def test_the_report_and_the_progress(cli, detector, coco):
    steps = []
    second = changed(detector, without_blue)
    options = {"report": "page.html", "progress": lambda *step: steps.append(step)}
    result = cp.compare(detector, second, coco, recipe=RECIPE, **options)
    page = Path("page.html").read_text(encoding="utf-8")
    assert result.worst[0].source in page and "finds 67%" in page and (24, 24) in steps


def test_the_users_functions_run_on_the_callers_thread(classifier, folders):
    """A GPU's context belongs to one thread."""
    threads = set()

    def noted(value):
        threads.add(threading.current_thread())
        return value

    second = changed(classifier, lambda out, _: noted(out))
    cp.compare(classifier, second, folders, recipe=RECIPE, decode=lambda _: noted({"label": 1}))
    assert threads == {threading.current_thread()}


def test_a_file_gives_what_its_function_gives_with_progress_in_order(coco):
    """The file runs ahead on other threads, and the function does not."""
    steps = []

    def progress(done, total):
        steps.append((done, threading.current_thread()))

    cp.build(coco, "set", RECIPE, format="npy")
    model = undecodable()
    cp.quantize(model, "set", "int8.onnx", float_layers=0)
    runner = open_runner("int8.onnx")
    by_file = cp.compare(model, "int8.onnx", "set", progress=progress)
    by_function = cp.compare(model, lambda feed: runner.run(feed, [0]), "set")
    assert by_file.outputs["out"].sqnr_db == pytest.approx(by_function.outputs["out"].sqnr_db)
    assert steps[-24:] == [(done, threading.current_thread()) for done in range(1, 25)]


@pytest.mark.parametrize("name", ["int8.onnx", "int8.ONNX", "int8", "outptus/"])
def test_a_mistyped_name_fails_before_any_photo_is_read(detector, coco, name):
    steps = []
    with pytest.raises(cp.CalibprepError, match=r"no such (model )?file"):
        cp.compare(detector, name, coco, recipe=RECIPE, progress=lambda *step: steps.append(step))
    assert steps == []


def test_every_task_is_listed(cli):
    listed = [line.split(":")[0] for line in cli("tasks").out.splitlines()]
    assert set(TASKS) <= set(listed)


def test_boxes_that_do_not_follow_a_mirrored_photo_are_not_taken_for_boxes(detector, coco):
    """This model's rows look like YOLOv8's, but hold each box's left and top, not its centre."""
    model, photos = onnx.load(detector), [*coco.glob("*/*.jpg")]
    [boxes] = (each for each in model.graph.initializer if each.name == "boxes")
    cornered = onnx.numpy_helper.to_array(boxes) - np.float32([[8], [8], [0], [0]])
    boxes.CopyFrom(onnx.numpy_helper.from_array(cornered, "boxes"))
    onnx.save(model, "other.onnx")
    for path, task, verdict in [(detector, "yolov8", "sound"), ("other.onnx", None, "cannot tell")]:
        result = cp.compare(path, changed(path, lambda out, _: out + 0.05), photos, recipe=RECIPE)
        assert (result.task, result.verdict) == (task, verdict)


def test_points_in_shares_of_the_input_are_scaled(photos):
    def decode(outputs):
        return {"points": np.tanh(outputs["out"].reshape(-1, 2)) / 2 + 0.5}

    model = undecodable()
    second = changed(model, lambda out, _: out + 0.2)
    assert cp.compare(model, second, photos, recipe=RECIPE, decode=decode).verdict == "broken"


def test_models_that_are_given_the_wrong_way_round_are_not_sound(classifier, folders):
    damaged = colours.classifier("damaged.onnx", order=(0, 1, 1))
    result = cp.compare(damaged, classifier, folders, recipe=RECIPE, max_loss=1)
    assert result.labelled.loss < 0 and result.verdict != "sound" and not result.ok
