import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from drawing import classifier, codes, onnx_model, write_photos
from networks import IMAGES, detector, fragile_chain, random_weights, results, sqnr

import calibprep as cp

RECIPE = cp.Recipe(width=32, height=32, scale="1/255")


def test_column_snr_is_the_noise_over_each_columns_variance(calib):
    figures = cp.quantize(detector("m.onnx"), calib, "q.onnx").outputs["out"]
    exact, rough = (results(model, cp.BatchStream(calib)) for model in ("m.onnx", "q.onnx"))
    ratios = ((exact - rough) ** 2).mean(axis=(0, 2)) / exact.var(axis=(0, 2))
    assert figures.column_snr_db == pytest.approx(-10 * np.log10(ratios.mean()), abs=0.01)


@pytest.mark.parametrize("command", ["quantize", "calibrate --tensorrt 8.5.2"])
def test_a_broken_model_is_written_and_is_an_error(calib, cli, command):
    """All that the output needs lies in a channel that is rounded to zero."""
    weights = random_weights(w=(2, 3, 1, 1)) | {"v": np.float32([0, 1]).reshape(1, 2, 1, 1)}
    weights["w"][0] *= 1e5
    nodes = [("Conv", ["images", "w"], "maps", {}), ("Conv", ["maps", "v"], "out", {})]
    onnx_model("m.onnx", IMAGES, nodes, weights)
    printed = cli(command, "m.onnx", calib, "-o written", status=1)
    assert "Verdict: BROKEN" in printed.out and "to_out: SQNR falls" in printed.out
    assert "did not mend it" in printed.err and "--float-layers" not in printed.err
    assert "error [int8-broken]" in printed.err and not printed.err.rstrip().endswith("..")
    failed = cli(command, "m.onnx", calib, "-o written --json", status=1).json
    assert (failed["ok"], failed["verdict"]) == (False, "broken") and Path("written").exists()


def brightest_channel(outputs):
    return {"mask": outputs["out"][0].argmax(axis=0)}


def test_the_search_goes_on_while_the_model_is_broken(calib):
    """No step helps before all three pairs of layers, which are most of the model, are in float."""
    model = fragile_chain("m.onnx", layers=12, fragile=[2, 5, 8])
    result = cp.quantize(model, calib, "q.onnx", decode=brightest_channel)
    assert {f"to_t{n}" for n in (2, 3, 5, 6, 8, 9)} <= set(result.float_layers)
    assert result.verdict == "sound" and sqnr(model, "q.onnx", cp.BatchStream(calib)) > 25


@pytest.mark.parametrize(("kind", "shape"), [("MatMul", [1, 384, 8]), ("Gemm", [384, 8])])
def test_an_outlier_channel_between_matrix_products_is_found(calib, kind, shape):
    random = np.random.default_rng(0)
    weights = {f"w{n}": np.float32(np.linalg.qr(random.normal(size=(8, 8)))[0]) for n in range(12)}
    weights["w5"][:, 0] *= 1000
    weights["w6"][0] /= 1000
    names = ["rows", *(f"t{n}" for n in range(11)), "out"]
    nodes = [("Reshape", ["images", "shape"], "rows", {})]
    nodes += [(kind, [names[n], f"w{n}"], names[n + 1], {}) for n in range(12)]
    model = onnx_model("m.onnx", IMAGES, nodes, weights | {"shape": np.int64(shape)})
    assert cp.quantize(model, calib, "q.onnx", float_layers=2).float_layers == ["to_t5", "to_t6"]
    assert sqnr(model, "q.onnx", cp.BatchStream(calib)) > 25


@pytest.mark.parametrize("command", ["quantize", "calibrate --tensorrt 8.5.2"])
def test_the_printed_advice_gives_the_verdict_that_it_promises(calib, cli, command):
    Path("answers.py").write_text(inspect.getsource(brightest_channel))
    fragile_chain("m.onnx", layers=12, fragile=[5])
    command += f" m.onnx {calib} -o written --json --decode answers.py:brightest_channel"
    found = cli(command, "--float-layers 0", status=1).json
    (hint,) = [problem["hint"] for problem in found["problems"] if problem["code"] == "int8-broken"]
    option, verdict = re.search(r"With (--float-layers \w+) the verdict is '(.+)'", hint).groups()
    assert cli(command, option).json["verdict"] == verdict == "sound"


@pytest.fixture
def gated(tmp_path):
    """A fragile model, 60 photos, and a metric that scores how near an output is to float's."""
    model, photos = fragile_chain("m.onnx", layers=12, fragile=[5]), write_photos("in", 60)
    recipe = cp.Recipe(width=32, height=32, scale="1/255", fit="stretch")
    exact = {p.name: results(model, [recipe.apply(p)[None]]) for p in photos.iterdir()}

    def nearness(outputs, name):
        return 100 - 100 * np.abs(outputs["out"] - exact[name]).mean() / np.abs(exact[name]).mean()

    options = {"recipe": recipe, "metric": nearness}
    return lambda max_loss: cp.quantize(model, photos, "q.onnx", max_loss=max_loss, **options)


def test_the_search_stops_at_the_least_float_work_that_meets_max_loss(gated):
    loose, tight = gated(10), gated(1.5)
    assert loose.ok and tight.ok and 0 < loose.float_share < tight.float_share
    assert loose.labelled.loss <= 10 and tight.labelled.loss <= 1.5


def test_a_max_loss_that_nothing_meets_is_an_error_and_the_model_is_written(gated):
    result = gated(0)
    assert not result.ok and "loss-too-large" in codes(result.problems) and Path("q.onnx").exists()


def test_max_loss_without_labels_is_refused_before_the_work(calib):
    with pytest.raises(cp.CalibprepError, match="needs labels"):
        cp.quantize(detector("m.onnx"), calib, "q.onnx", max_loss=1)


def test_a_check_near_a_limit_takes_more_photos():
    model, options = classifier("m.onnx"), {"recipe": RECIPE, "count": 8}
    write_photos("in", 100)

    def rarely(outputs):
        """An object in few samples, so that 64 of them are too few."""
        return {"boxes": [[0, 0, 9, 9, 0.9, 0]] * int(outputs["out"].max() > 1e9)}

    assert cp.quantize(model, "in", "q.onnx", decode=rarely, **options).samples == 92
    assert cp.quantize(model, "in", "q.onnx", task="embedding", **options).samples == 64


def test_outputs_that_cannot_be_decoded_ask_for_a_task_and_pass_strict(calib, cli):
    nodes = [("Conv", ["images", "w"], "maps", {}), ("NonZero", ["maps"], "out", {})]
    onnx_model("m.onnx", IMAGES, nodes, random_weights(w=(7, 3, 1, 1)))
    printed = cli("calibrate m.onnx", calib, "-o m.cache --tensorrt 8.5.2 --strict").out
    assert "Verdict: cannot tell" in printed and "--decode" in printed
