"""Quick forms of the measurements in docs/measurements.md."""

import json
import sys

import numpy as np
import pytest
from drawing import ROOT
from networks import read_cache

import calibprep as cp

sys.path.append(str(ROOT / "scripts"))
from scoring.metrics import mean_average_precision
from scoring.models import MODELS, coco_photos, open_session

pytestmark = pytest.mark.slow


def test_yolox_nano_keeps_its_accuracy_and_is_called_broken_when_it_does_not(data):
    yolox, model = MODELS["yolox_nano"], data / "models/yolox_nano.onnx"
    photos, others = coco_photos(data, None)[:48], coco_photos(data, None)[-12:]
    cp.build([photo.path for photo in others], "set", yolox.recipe)

    def score(model):
        found = yolox.answers(open_session(model), photos)
        return mean_average_precision(found, None, photos, np.ones((1, 48)))[0]

    assert cp.quantize(model, "set", "q.onnx").verdict == "sound"
    assert score("q.onnx") > score(model) - 3  # so few photos move it by a point or two
    assert cp.quantize(model, "set", "plain.onnx", float_layers=0).verdict == "broken"


def test_the_ranges_are_near_real_tensorrts_and_those_of_minmax_are_not(data):
    content = json.loads((data / "coco/annotations/instances.json").read_text())
    with_people = {box["image_id"] for box in content["annotations"] if box["category_id"] == 1}
    photos = [
        data / "coco/images" / i["file_name"] for i in content["images"] if i["id"] in with_people
    ]
    cp.build(photos, "set", cp.Recipe(width=320, height=320, fit="stretch", scale=1))
    real = read_cache(data / "caches/5102-entropy2-retinaface.cache")[1]

    def factors(method):
        model = data / "models/retinaface_mnet.onnx"
        ours = cp.calibrate(model, "set", "c", tensorrt=5102, method=method, float_layers=0).scales
        assert len(ours.keys() & real.keys()) == 201
        found = [max(ours[n] / real[n], real[n] / ours[n]) for n in ours if n in real]
        return np.percentile(found, [50, 90])

    assert (factors("entropy") < [1.25, 1.6]).all() and (factors("minmax") > [1.25, 1.6]).any()
