"""Whichever output or group of columns is ruined, the model is not sound and fails the gate."""

import numpy as np
import pytest
import scenes
from scenes import FORMS, RECIPE, all_outputs, giving, looking_up

import calibprep as cp
from calibprep.evaluation.data import open_batches
from calibprep.evaluation.interpretation import Judging
from calibprep.evaluation.judge import Judge
from calibprep.evaluation.tasks import TASKS
from calibprep.models.model import load_model
from calibprep.runtimes import open_runner

DAMAGES = {
    "zeros": np.zeros_like,
    "a constant": lambda values: np.full_like(values, values.mean()),
    "another sample's": lambda values: np.roll(values, 1, axis=0),
    "halved": lambda values: values / 2,
}
# Only the sign of a mask's logits is read, so halving their coefficients changes no pixel.
HARMLESS = {("masks", "out[7:]", "halved")}
# For each form with classes: an output, and the places in it that give the second class.
ONE_CLASS = {
    **dict.fromkeys(["yolov8", "masks", "keypoints", "rotated"], ("out", np.s_[:, 5])),
    **dict.fromkeys(["yolov5", "yolox"], ("out", np.s_[..., 6])),
    **dict.fromkeys(["detr", "rt-detr"], ("logits", np.s_[..., 1])),
    **dict.fromkeys(["classes", "tags", "mask", "ctc"], ("out", np.s_[..., 1])),
    "a decode function that reads a part": ("out", np.s_[:, 5]),
    "yolov8, cut": ("s", np.s_[:, 1]),
    "yolox, cut": ("map", np.s_[:, 6]),
    "yolov8-heads": ("scores", np.s_[:, 1]),
    "fastestdet": ("out", np.s_[:, 6]),
    "two heads": ("b", np.s_[:, 1]),
}
# A list loses a class when the rows that have it lose their scores.
LISTS = {"ssd": ("c", "b"), "rt-detr, listed": ("scores", "classes")}


def ruined(name, outputs):
    """Each damage's description, with the outputs that it gives."""
    for output, values in outputs.items():
        axis, spans = FORMS[name].groups.get(output, (0, []))
        parts = {output: ...}
        for span in spans:
            words = ":".join(str(n or "") for n in (span.start, span.stop, span.step))
            parts[f"{output}[{words.removesuffix(':')}]"] = (slice(None),) * axis + (span,)
        for part, places in parts.items():
            for damage, change in DAMAGES.items():
                copy = values.copy()
                copy[places] = change(values[places])
                if (name, part, damage) not in HARMLESS and not np.array_equal(copy, values):
                    yield f"{part}: {damage}", outputs | {output: copy}
    copies = {output: values.copy() for output, values in outputs.items()}
    if name in ONE_CLASS:
        prefix, places = ONE_CLASS[name]
        for values in (v for output, v in copies.items() if output.startswith(prefix)):
            values[places] = min(0, values[places].min())
    elif name in LISTS:
        scores, classes = (copies[output] for output in LISTS[name])
        scores[classes == 1] = 0
    elif name == "yolov10":
        copies["out"][copies["out"][..., 5] == 1] = 0
    else:
        return
    yield "one class gone", copies


@pytest.fixture(scope="module")
def data_with(tmp_path_factory):
    made = {}

    def data(labels, order):
        if (labels, order) not in made:
            made[labels, order] = scenes.write_data(tmp_path_factory.mktemp("data"), labels, order)
        return made[labels, order]

    return data


def reading(form):
    return {"task": form.task} if isinstance(form.task, str) else {"decode": form.task}


def test_every_task_has_a_form():
    assert {form.task for form in FORMS.values()} >= set(TASKS)


@pytest.mark.parametrize("name", FORMS)
def test_a_little_noise_is_sound_and_passes_the_gate(name, data_with):
    form, random = FORMS[name], np.random.default_rng(0)
    outputs = all_outputs(form)
    model = looking_up("float.onnx", outputs, form.metadata)
    noisy = {n: v * random.uniform(0.998, 1.002, v.shape).astype("f4") for n, v in outputs.items()}
    options = reading(form) | {"recipe": RECIPE, "max_loss": 1 if form.labels else None}
    result = cp.compare(model, giving(noisy), data_with(form.labels, (0, 1, 2)), **options)
    assert (result.verdict, result.ok, result.unjudged) == ("sound", True, [])
    assert all(score.float > 80 for score in result.scores)


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["right", "in a wrong order", "none"])
@pytest.mark.parametrize("name", FORMS)
def test_no_ruined_model_is_sound(name, labels, data_with):
    form = FORMS[name]
    kind = None if labels == "none" else form.labels or "folders"
    data = data_with(kind, (1, 2, 0) if labels == "in a wrong order" else (0, 1, 2))
    outputs = all_outputs(form)
    model = load_model(looking_up("float.onnx", outputs, form.metadata))
    batches = open_batches(model, data, recipe=RECIPE, with_truth=True)
    judge = Judge(model, batches, Judging(**reading(form), max_loss=1 if kind else None))
    cleared = []
    for damage, damaged in ruined(name, outputs):
        result = judge.judge(open_runner(giving(damaged))).findings
        if result.verdict == "sound" or (kind and result.ok and result.verdict != "broken"):
            cleared.append(f"{damage}: {result.verdict}")
    assert cleared == []
