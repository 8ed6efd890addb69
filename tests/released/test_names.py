"""Every name that a release after the first offered still holds. More may be added."""

import json
from pathlib import Path

import observing
import observing_2
import observing_3
import pytest
from observing import in_new_folder

from calibprep.problems.codes import MEANINGS

OBSERVERS = {2: observing_2, 3: observing_3}


@pytest.fixture(params=OBSERVERS)
def release(request):
    return request.param


@pytest.fixture
def released(release):
    return json.loads(Path(__file__).with_name(f"release_{release}.json").read_text())


def test_flags(released):
    for command, flags in released["flags"].items():
        assert set(flags) <= set(observing.flags(command)), command


def test_parameters(released):
    def required(found):
        return {*found["positional"], *found["keywords"]} - set(found["optional"])

    for name, then in released["parameters"].items():
        now = observing.parameters(name)
        assert now["positional"][: len(then["positional"])] == then["positional"], name
        assert set(then["keywords"]) <= {*now["keywords"], *now["positional"]}, name
        assert required(now) <= required(then), name


def test_problem_codes(released):
    assert set(released["problem codes"]) <= set(MEANINGS)


def test_names_of_presets_targets_and_tasks(released):
    for command, names in released["listed"].items():
        assert set(names) <= set(observing_2.listed(command)), command


def test_attributes(release, released):
    found = in_new_folder(OBSERVERS[release].attributes)
    for owner, names in released["attributes"].items():
        assert set(names) <= set(found[owner]), owner


def test_exit_statuses_json_keys_and_errors(release, released):
    found = in_new_folder(OBSERVERS[release].outcomes)
    for line, then in released["outcomes"].items():
        assert found[line]["status"] == then["status"], line
        assert set(then["keys"]) <= set(found[line]["keys"]), line
        assert set(then["errors"]) <= set(found[line]["errors"]), line
