"""`--metric`: the user's own score, for outputs that no task reads."""

from pathlib import Path

import numpy as np
import pytest
import scenes
from drawing import codes
from scenes import COUNT, RECIPE, giving, looking_up

import calibprep as cp

AGES = np.random.default_rng(0).permutation(np.linspace(20, 70, COUNT, dtype="f4"))[:, None]
ERRORS = np.tile(np.float32([2, -2]), COUNT // 2)[:, None]
OUTPUTS = {"age": AGES + ERRORS}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return scenes.write_data(tmp_path_factory.mktemp("people"), None)


def closeness(outputs, name):
    number = int(Path(name).stem)
    return None if number < 2 else -np.abs(outputs["age"] - AGES[number])


def compared(photos, candidate, reference=OUTPUTS, metric=closeness, **options):
    model = looking_up("float.onnx", reference)
    return cp.compare(model, giving(candidate), photos, recipe=RECIPE, metric=metric, **options)


def test_the_score_is_the_mean_in_its_own_units_with_a_paired_interval(photos):
    extra = np.random.default_rng(0).uniform(0, 2, (COUNT, 1)).astype("f4")
    result = compared(photos, {"age": AGES + ERRORS + np.sign(ERRORS) * extra})
    [score], losses = result.scores, extra[2:]
    margin = 1.96 * losses.std(ddof=1) / np.sqrt(len(losses))
    assert (score.metric, score.samples, result.labelled) == ("closeness", COUNT - 2, score)
    assert (score.float, score.loss) == pytest.approx((-2, losses.mean()), abs=1e-4)
    assert score.interval == pytest.approx((score.loss - margin, score.loss + margin), abs=1e-4)
    assert (result.verdict, result.unjudged) == ("broken", [])


@pytest.mark.parametrize(("max_loss", "ok"), [(0.9, False), (1.1, True), (200, True)])
def test_it_is_held_to_max_loss(photos, max_loss, ok):
    assert compared(photos, {"age": AGES + 1.5 * ERRORS}, max_loss=max_loss).ok == ok


def test_it_does_not_speak_for_an_output_that_it_does_not_read(photos):
    reference = OUTPUTS | {"mood": np.sin(AGES)}
    result = compared(photos, reference | {"mood": np.sin(AGES + 0.2)}, reference, max_loss=1)
    assert (result.verdict, result.unjudged) == ("cannot tell", ["mood"])
    assert "loss-unmeasured" in codes(result.problems)


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        (lambda outputs, name: outputs["sex"], "raised KeyError"),
        (lambda outputs: 1, "raised TypeError"),
        (lambda outputs, name: "good", "returned 'good'"),
        (lambda outputs, name: [1, 2], "returned [1, 2]"),
        (lambda outputs, name: np.nan, "returned nan"),
        (lambda outputs, name: 1 if outputs["age"] > 0 else None, "None for the other"),
    ],
)
def test_a_function_that_fails_or_returns_another_form(photos, metric, words):
    with pytest.raises(cp.CalibprepError) as caught:
        compared(photos, {"age": -AGES}, metric=metric)
    assert caught.value.problem.code == "function-failed"
    assert words in str(caught.value) and ".png" in str(caught.value)


def test_the_command_takes_it_from_a_file(cli, photos):
    looking_up("float.onnx", OUTPUTS)
    Path("mine.py").write_text("def age(outputs, name):\n    return outputs['age'].item()\n")
    words = "--scale 1 --metric mine.py:age --max-loss 0"
    assert "age is 45 in float" in cli("compare float.onnx float.onnx", photos, words).out
