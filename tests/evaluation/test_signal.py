import numpy as np
import onnx
import pytest
from drawing import onnx_model
from networks import IMAGES

from calibprep.evaluation.output_kinds import kinds_of
from calibprep.evaluation.signal import Signal
from calibprep.models.graph import Graph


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


def test_a_small_variance_beside_a_large_mean_is_measured():
    random, signal = np.random.default_rng(0), Signal({"out": "other"})
    reference = (1000 + random.normal(0, 0.1, (50, 1, 40, 3))).astype("f4")
    candidate = reference + random.normal(0, 0.01, reference.shape).astype("f4")
    for wanted, found in zip(reference, candidate, strict=True):
        signal.add({"out": wanted}, {"out": found}, 1)
    figures = signal.figures()["out"]
    assert (figures.sqnr_db, figures.column_snr_db) == pytest.approx((100, 20), abs=0.3)
