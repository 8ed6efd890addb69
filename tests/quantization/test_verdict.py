import numpy as np
import onnx
import pytest
from drawing import onnx_model
from networks import IMAGES, detector, random_weights, results

import calibprep as cp
from calibprep.evaluation.output_kinds import kinds_of
from calibprep.evaluation.signal import OutputFigures
from calibprep.evaluation.verdict import verdict_of
from calibprep.models.graph import Graph


def test_column_snr_is_the_noise_over_each_columns_variance(calib):
    figures = cp.quantize(detector("m.onnx"), calib, "q.onnx").outputs["out"]
    exact, rough = (results(model, cp.BatchStream(calib)) for model in ("m.onnx", "q.onnx"))
    ratios = ((exact - rough) ** 2).mean(axis=(0, 2)) / exact.var(axis=(0, 2))
    assert figures.column_snr_db == pytest.approx(-10 * np.log10(ratios.mean()), abs=0.01)
    assert (figures.kind, figures.top1_agreement) == ("detections", None)


@pytest.mark.parametrize(
    ("last", "name", "shape", "kind"),
    [
        ("MatMul", "out", (1, 1000), "class scores"),
        ("MatMul", "out", (1, 512), "embedding"),
        ("MatMul", "logits", (1, 512), "class scores"),
        ("MatMul", "image_embeds", (1, 100), "embedding"),
        ("Softmax", "out", (1, 64), "class scores"),
        ("Conv", "out", (1, 1000, 1, 1), "class scores"),
        ("Tanh", "out", (1, 4), "other"),
        ("MatMul", "score", (1, 1), "other"),
        ("Conv", "out", (1, 21, 64, 64), "other"),
        ("Concat", "out", (1, 84, 8400), "detections"),
        ("Concat", "out", (1, 25200, 85), "detections"),
        ("MatMul", "out", (1, 257, 384), "other"),
    ],
)
def test_kinds_of_output(last, name, shape, kind):
    model = onnx_model("m.onnx", IMAGES, [(last, ["images"] * 2, name, {})], outputs=[name])
    assert kinds_of(Graph(onnx.load(model)), {name: np.zeros(shape, "f4")}) == {name: kind}


@pytest.mark.parametrize(
    ("outputs", "verdict"),
    [
        ([OutputFigures("detections", 9, 4)], "sound"),
        ([OutputFigures("class scores", 9, 4, top1_agreement=0.4)], "broken"),
        ([OutputFigures("class scores", 40, 4, top1_agreement=1)], "doubtful"),
        ([OutputFigures("class scores", 40, None, top1_agreement=1)], "cannot tell"),
        ([OutputFigures("other", 9, 4)], "cannot tell"),
        ([OutputFigures("other", 9, 30), OutputFigures("selection")], "cannot tell"),
        ([OutputFigures("selection"), OutputFigures("detections", 9, 0)], "broken"),
    ],
)
def test_the_same_noise_means_other_things_for_other_outputs(outputs, verdict):
    assert verdict_of(dict(enumerate(outputs))) == verdict


@pytest.mark.parametrize("command", ["quantize", "calibrate --tensorrt 8.5.2"])
def test_a_broken_model_is_a_warning_and_fails_under_strict(calib, cli, command):
    """All that the output needs lies in a channel that is rounded to zero."""
    weights = random_weights(w=(2, 3, 1, 1)) | {"v": np.float32([0, 1]).reshape(1, 2, 1, 1)}
    weights["w"][0] *= 1e5
    nodes = [("Conv", ["images", "w"], "maps", {}), ("Conv", ["maps", "v"], "out", {})]
    onnx_model("m.onnx", IMAGES, nodes, weights)
    printed = cli(command, "m.onnx", calib, "-o written")
    assert "Verdict: BROKEN" in printed.out and "--exclude to_out" in printed.out
    assert "warning [int8-broken]" in printed.err
    failed = cli(command, "m.onnx", calib, "-o written --strict --json", status=1).json
    assert (failed["ok"], failed["verdict"]) == (False, "broken")
