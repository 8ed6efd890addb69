"""What the released manual shows keeps working. Names may be added, but none of these may go."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from drawing import ROOT, manifest_of

import calibprep as cp
from calibprep import feeders
from calibprep.problems.codes import MEANINGS

RECIPE_FLAGS = """
--preset --recipe --size --fit --anchor --fill --pad-value --filter --draft --no-draft --rounding
--crop-fraction --crop-rounding --source-range --channels --layout --scale --mean --std --dtype
"""
SET_FLAGS = f"{RECIPE_FLAGS} --for --model --input --batch-size"
JUDGING_FLAGS = f"{RECIPE_FLAGS} --transform --count --split --task --decode --strict --json"
FLAGS = {
    "build": f"""{SET_FLAGS} -o --format --force --json --extra --transform --like --count --seed
        --select --shares --category --license --exclude --images --split --strict --keep-blank
        --keep-duplicates --max-pixels --min-side --boxes --box-margin --min-box --tiles
        --tile-overlap""",
    "convert": f"{SET_FLAGS} -o --format --force --json --extra",
    "validate": f"{SET_FLAGS} --tensorrt --against --strict --json",
    "report": f"{SET_FLAGS} -o",
    "match": "-o --against --size --tolerance --count --task --decode --json",
    "quantize": f"{JUDGING_FLAGS} -o --method --float-layers --exclude --check --for --weight-bits",
    "calibrate": f"{JUDGING_FLAGS} -o --method --float-layers --exclude --check --tensorrt",
    "compare": f"{JUDGING_FLAGS} --labels --max-loss --report",
    "relist": "",
}
LISTED = {
    "presets": """letterbox uff-ssd ultralytics ultralytics-classify yolox rtmdet efficientdet
        rtdetr torchvision clip keras-caffe keras-tf""",
    "targets": """tensorrt tensorrt-ppm modelopt onnx2tf hailo rknn qnn qairt ncnn deepstream-yolo
        tensorrt-batch trtexec onnx-test-data pulsar2 tpu-mlir mnn d-robotics""",
    "tasks": """embedding classes yolov8 yolov8-heads yolov5 yolox yolov10 detr rt-detr
        fastestdet ctc mask""",
}
PROBLEM_CODES = """
ambiguous-axes ambiguous-cmyk ambiguous-path annotations-unused assumed-order bad-archive
bad-header bad-json bad-label bad-list bad-manifest bad-maxval bad-outputs bad-sample bad-video
bad-yaml black-frame blank cache-algorithm cache-clips cache-clips-at-padding cache-empty
cache-encoding cache-foreign-names cache-input-range cache-input-unknown cache-line
cache-missing-names cache-network-unknown cache-other-model cache-ranges cache-record cache-repeats
cache-scale cache-version check-overlaps checksum-mismatch crlf-header cuda damaged dangling-id
decode-failed duplicate duplicate-id eight-bits entropy-clips exclude-unused excluded few-images
file-names first-frame flat-frame float-scores-low fortran-order function-failed hdr-video
header-comment implausible-values implied-preset incomplete-calibration inexact-scaler inner-layers
input-clipped int8-broken int8-doubtful int8-noisy jpeg-oddity labels-differ labels-guessed
labels-unused left-behind list-blank-line list-bom list-cr list-encoding list-name-length list-path
list-space list-suffix loss-too-large margin-cropped masks-ignored maybe-masks missing-extra
missing-file missing-list mixed-output model-failed model-quantized model-sees-crops narrow-range
near-duplicates needs-pillow-13 newer-format no-data no-images no-pixels no-space no-values noise
normalised-twice not-a-cache not-alike not-an-image not-coco not-finite not-p6 other-inputs
out-of-range output-busy output-name outputs-out-of-order outputs-unrelated outside-box
outside-root overshoot oversized padding-colour passed-over path-replaced quantize-failed
random-transform range-outlier recipe-assumed recipe-doubtful recipe-mismatch recipe-overruled
remainder repeated-entry scale-fitted set-as-source short-data short-share size-mismatch skipped
source-vanished split-chosen split-mismatch stale-cache surplus-data surplus-outputs target-canvas
target-values task-unknown tiny-box tiny-tiles too-deep too-few too-few-outputs too-large too-many
too-small transform-failed unchecked-input unfilled-input unknown-encoding unknown-range unlabelled
unlisted unpaired-outputs unplaced-box unreadable unused-source usage weights-saturate worker-died
write-failed wrong-dtype wrong-format wrong-key wrong-layout wrong-shape wrong-size zero-box
zero-size
"""
SET_FIELDS = "path format count files classes skipped warnings shape dtype value_range"
JUDGED_FIELDS = "verdict task agreement outputs worst_layers problems summary notes labelled"
MANIFEST_KEYS = """
generator format_version fingerprint format target batch_size seed choice recipe stored libraries
files images classes skipped warnings
"""
RECIPE = cp.Recipe.preset("yolov8", width=160, height=160)
MODEL, COCO = ROOT / "sample_data/model.onnx", ROOT / "sample_data/coco"
JUDGING = {"recipe": RECIPE, "transform": None, "count": 8, "split": None}
JUDGING |= {"task": "yolov8", "decode": None, "progress": lambda done, total: None}


def absent(names, owner):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    text = re.sub(r"\x1b\[[\d;]*m", "", cli(command, "--help").out)
    option_lines = " ".join(re.findall(r"(?m)^[\s\u2502|*]+(-.*)", text))
    assert set(FLAGS[command].split()) <= set(re.findall(r"--?[a-z][a-z-]*", option_lines))


@pytest.mark.parametrize("command", LISTED)
def test_presets_targets_and_tasks(cli, command):
    assert set(LISTED[command].split()) <= set(re.findall(r"(?m)^(\S+): ", cli(command).out))


def test_problem_codes():
    assert set(PROBLEM_CODES.split()) <= MEANINGS.keys()


def test_building_and_checking_a_set():
    choice = {"count": 4, "seed": 1, "select": "first", "keep_duplicates": True, "keep_blank": True}
    choice |= {"images": None, "split": None, "categories": [], "licenses": [], "exclude": []}
    choice |= {"strict": False, "max_pixels": 10**6, "min_side": 2, "shares": None, "boxes": None}
    choice |= dict.fromkeys(["box_margin", "min_box", "tiles", "tile_overlap", "workers"])
    common = {"model": MODEL, "input": "images", "batch_size": 1, "progress": None}
    writing = {"format": "npy", "target": None, "force": True, "extra": None, **common}
    assert not absent(SET_FIELDS, cp.build(COCO, "set", RECIPE, like=None, **choice, **writing))
    assert not absent(SET_FIELDS, cp.convert("set", "again", RECIPE, **writing))
    assert len(cp.BatchStream.from_images(COCO, RECIPE, **choice, **common)) == 4
    assert set(MANIFEST_KEYS.split()) <= manifest_of("set").keys()
    checks = {"target": None, "tensorrt": None, "against": None, "strict": False}
    validation = cp.validate("set", recipe=RECIPE, **checks, **common)
    assert validation.ok and not absent("problems verdict repair", validation)


def test_judging_a_model():
    search = {"method": "minmax", "float_layers": 0, "exclude": [], "check": None, **JUDGING}
    quantized = cp.quantize(MODEL, COCO, "int8.onnx", target="tensorrt", weight_bits=8, **search)
    sizes_and_times = "float_bytes int8_bytes float_ms int8_ms"
    assert not absent(f"{JUDGED_FIELDS} float_layers trtexec {sizes_and_times}", quantized)
    calibrated = cp.calibrate(MODEL, COCO, "model.cache", tensorrt="8.5.2", **search)
    assert not absent(f"{JUDGED_FIELDS} float_layers scales trtexec nvinfer", calibrated)
    gate = {"labels": None, "max_loss": None, "report": "page.html", "strict": False}
    compared = cp.compare(MODEL, "int8.onnx", COCO, **gate, **JUDGING)
    assert not absent(f"{JUDGED_FIELDS} ok samples worst", compared)
    assert not absent("metric float int8 loss interval", compared.labelled)


def test_recipes_streams_and_feeders(calib):
    assert not absent("load save apply apply_with_placement", cp.Recipe)
    assert not absent("to_source", cp.Placement)
    assert not absent("tensorrt_calibrator", feeders)
    stream = cp.BatchStream(calib, batch_size=2, recipe=None)
    assert not absent("shape dtype batch_size recipe fingerprint skipped", stream)
    calibrator = cp.Calibrator(stream, "own.cache")
    assert not absent("get_batch read_calibration_cache write_calibration_cache", calibrator)
    options = {"extra": {"size": np.ones((2, 2), "f4")}, "uint8_input": False}
    assert feeders.feed_dicts(stream, "images", **options)[0].keys() == {"images", "size"}
    assert len(list(feeders.representative_dataset(stream)())) == len(stream)
    reader = feeders.onnxruntime_reader(stream, "images", **options)
    assert not absent("get_next get_first rewind set_range", reader)  # which its callers use


def test_errors_and_warnings():
    with pytest.raises(cp.CalibprepError) as raised:
        cp.BatchStream("nowhere")
    assert isinstance(raised.value.problem, cp.Problem)
    assert not absent("code severity file message hint index", raised.value.problem)
    assert issubclass(cp.CalibprepWarning, Warning)


@pytest.mark.parametrize(
    ("line", "status", "error"),
    [
        ("validate set", 0, None),
        ("validate set --size 9", 1, "wrong-size"),
        ("validate nowhere", 2, "usage"),
        ("validate model.cache --tensorrt 10.3.0", 1, "cache-version"),
        ("build coco -o few --size 8 --count 999", 1, "too-few"),
        ("quantize model.onnx set -o model.onnx", 2, "usage"),
        ("compare model.onnx missing.onnx set", 2, "usage"),
    ],
)
def test_exit_statuses_and_json(cli, line, status, error):
    shutil.copytree(ROOT / "tests/format_v2/cache", ".", dirs_exist_ok=True)
    shutil.copytree(COCO, "coco")
    printed = cli(line, "--json", status=status).json
    errors = {each["code"] for each in printed["problems"] if each["severity"] == "error"}
    assert printed["ok"] == (error is None)
    assert error in errors if error else not errors


def test_the_gate_fails_a_model_that_finds_nothing(cli):
    code = "import numpy\ndef run(inputs): return {'output0': numpy.zeros((1, 8, 125), 'f4')}"
    Path("blind.py").write_text(code)
    line = "--preset yolov8 --max-loss 1 --json"
    printed = cli("compare", MODEL, "blind.py:run", COCO, line, status=1).json
    assert (printed["ok"], printed["verdict"]) == (False, "broken")
