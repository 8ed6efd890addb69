"""Damage that a mean, a guess or the first few samples could hide, and what must raise no alarm."""

import numpy as np
import pytest
import scenes
from drawing import codes
from scenes import COUNT, FORMS, RECIPE, all_outputs, giving, looking_up

import calibprep as cp

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return scenes.write_data(tmp_path_factory.mktemp("plain"), None)


def compared(data, reference, changes, metadata=None, **options):
    model = looking_up("float.onnx", reference, metadata)
    second = giving(reference | changes)
    return cp.compare(model, second, data, recipe=RECIPE, report="page.html", **options)


def noise(*shape, high=1.0):
    return RANDOM.uniform(0, high, (COUNT, *shape)).astype("f4")


@pytest.mark.parametrize("shape", [(1, 17, 3), (6, 57), (8, 12, 3)])
@pytest.mark.parametrize("decode", [None, lambda o: {"points": o["out"].reshape(-1, 3)[:, :2]}])
def test_pixels_do_not_hide_dead_scores_in_any_layout(photos, shape, decode):
    is_score = np.arange(shape[-1]) % 3 == 2
    points = np.where(is_score, noise(*shape), noise(*shape, high=900))
    result = compared(photos, {"out": points}, {"out": points * ~is_score}, decode=decode)
    assert (result.verdict, result.unjudged) == ("cannot tell", ["out"])


def test_a_box_beside_a_softmax_is_not_read_as_classes(photos):
    reference = all_outputs(FORMS["classes"]) | {
        "box": noise(4, high=9) + np.float32([90, 40, 9, 9])
    }
    result = compared(photos, reference, {"box": reference["box"] + 9}, task="classes")
    assert (result.verdict, result.unjudged) == ("cannot tell", ["box"])


def test_a_mask_of_indices_may_begin_with_only_two_classes(photos):
    classes = np.zeros((COUNT, 64, 96), "f4")
    classes[:, :20] = 1
    first = {each.split(".")[0] for each in sorted(p.name for p in photos.glob("*/*"))[:8]}
    classes[[n for n in range(COUNT) if str(n) not in first], 40:] = 3
    result = compared(
        photos, {"out": classes}, {"out": classes.clip(max=1)}, task="mask", select="first"
    )
    assert (result.task, result.verdict) == ("mask", "broken")


def test_a_metric_with_too_few_labels_speaks_for_no_output(photos):
    def metric(outputs, name):
        return outputs["age"].item() if int(name.split("/")[-1].split(".")[0]) < 19 else None

    reference = all_outputs(FORMS["classes"]) | {"age": noise(1, high=80)}
    changes = {"age": reference["age"] - 9}
    assert compared(photos, reference, changes, task="classes", metric=metric).unjudged == ["age"]


def test_nan_in_what_a_decode_function_returns_does_not_make_it_read_more(photos):
    def decode(outputs):
        return {"points": np.vstack([outputs["out"][0], [np.nan, np.nan]])}

    reference = {"out": noise(5, 2, high=60), "other": noise(9)}
    changes = {"other": reference["other"] + 0.1}
    assert compared(photos, reference, changes, decode=decode).unjudged == ["other"]


def test_nan_counts_beside_a_masked_logit(photos):
    logits = np.hstack([noise(3, high=9), np.full((COUNT, 1), -np.inf, "f4")])
    spoilt = np.where(logits < 2, np.where(logits > 0, np.nan, logits), logits)
    assert compared(photos, {"out": logits}, {"out": spoilt}, task="classes").verdict == "broken"


@pytest.mark.parametrize(
    "change",
    [lambda d: d * np.tile([1.3, 1 / 1.3], COUNT // 2)[:, None, None, None], lambda d: d.clip(0)],
)
def test_depth_whose_scale_wavers_or_whose_negative_part_is_lost(photos, change):
    depth = all_outputs(FORMS["depth"])["out"] - 0.3
    changes = {"out": np.float32(change(depth))}
    assert compared(photos, {"out": depth}, changes, task="depth").verdict != "sound"


def test_one_faint_box_does_not_make_a_lists_count_stuck(photos):
    steady = all_outputs(FORMS["ssd"])
    reference = {name: values.copy() for name, values in steady.items()}
    reference["count"][5], reference["c"][5, 3] = 4, 0.06
    assert compared(photos, reference, steady).verdict == "sound"


def test_the_head_that_suits_the_labels_is_the_one_that_is_scored():
    folders, kinds = scenes.write_data("data", "folders"), all_outputs(FORMS["classes"])["out"]
    coarse = np.column_stack([kinds[:, 0], 1 - kinds[:, 0]])
    [score] = compared(folders, {"coarse": coarse, "kind": kinds}, {}).scores
    assert score.float == 100


def test_keypoints_that_do_not_fit_their_labels_are_said():
    form, data = FORMS["keypoints"], scenes.write_data("data", "coco")
    table = all_outputs(form)["out"]
    table[:, 7::3] += 40
    result = compared(data, {"out": table}, {}, form.metadata)
    assert result.labelled.metric == "mAP" and "float-scores-low" in codes(result.problems)


@pytest.mark.parametrize("name", ["masks", "keypoints", "ctc"])
@pytest.mark.parametrize("value", [0, 3e38])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_outputs_that_hold_nothing_or_anything_are_broken_in_true_words(photos, name, value):
    reference = all_outputs(FORMS[name])
    changes = {key: np.full_like(values, value) for key, values in reference.items()}
    result = compared(photos, reference, changes, FORMS[name].metadata)
    assert result.verdict == "broken" and "finds nothing" not in " ".join(result.summary)


@pytest.mark.parametrize("key", ["depth", "picture", "mask"])
def test_an_empty_map_is_drawn_as_nothing(photos, key):
    def decode(outputs):
        plane = outputs["out"][0]
        return {key: plane.round()[: 9 * (plane.max() > 0)]}

    assert compared(photos, {"out": noise(9, 9)}, {"out": -noise(9, 9)}, decode=decode).worst
