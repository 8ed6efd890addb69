"""The files that the second release wrote are still written, and still read. Nothing may change.

Figures, verdicts and `calibrate`'s default method are results, which later releases may correct.
"""

import json
from pathlib import Path

import observing_2
import pytest
from observing import in_new_folder

import calibprep as cp

RELEASED = json.loads(Path(__file__).with_name("release_2.json").read_text())


def test_the_json_of_a_worst_layer_and_of_a_problem(cli):
    observing_2.copy_cached()
    content = cli("quantize model.onnx set -o int8.onnx --float-layers 0 --json").json
    assert {"layer", "before_db", "after_db"} <= content["worst_layers"][0].keys()
    problem = cli("quantize int8.onnx set -o twice.onnx --json", status=None).json["problems"][0]
    assert {"code", "severity", "file", "message", "hint"} <= problem.keys()


@pytest.mark.parametrize("name", observing_2.WRITES)
def test_the_bytes_of_each_new_target_and_option(name):
    assert in_new_folder(observing_2.written, name) == RELEASED["written"][name]


def test_a_new_record_is_one_that_the_release_reads():
    then, now = dict(RELEASED["cache record"]), in_new_folder(observing_2.cache_record)
    assert set(then.pop("keys")) <= set(now["keys"])
    assert then.items() <= now.items()


def test_a_released_record_still_ties_its_cache_to_the_model_and_the_set():
    def codes(**options):
        return {problem.code for problem in cp.validate("model.cache", **options).problems}

    observing_2.copy_cached()
    assert codes(model="model.onnx", against="set", tensorrt="8.5.2") == set()
    Path("other.onnx").write_bytes(Path("model.onnx").read_bytes().replace(b"tiny", b"tidy"))
    assert "stale-cache" in codes(model="other.onnx")
    Path("model.cache").write_bytes(Path("model.cache").read_bytes().replace(b"8502", b"8601"))
    assert "cache-record" in codes()


def test_the_fingerprint_of_a_network():
    assert in_new_folder(observing_2.network_fingerprint) == RELEASED["network fingerprint"]
