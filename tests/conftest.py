import json
import os
import re
import shutil
import sys
from functools import wraps
from pathlib import Path
from typing import NamedTuple

import pytest
from drawing import write_photos
from hypothesis import HealthCheck, settings

import calibprep as cp
from calibprep.cli import run
from calibprep.problems import Problem
from calibprep.problems.codes import MEANINGS

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CALIBPREP_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skips are not allowed: {report.longrepr}"
    return report


def pytest_collection_modifyitems(items):
    for item in items if sys.platform == "win32" else ():
        # The first release's lists of absolute paths were recorded with forward slashes.
        is_pinned = item.path.parent.name == "released"
        has_paths = is_pinned and re.search("qnn|qairt|ncnn|deepstream", item.name)
        if has_paths or item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="not for Windows"))


@pytest.fixture(scope="session")
def data():
    """Third-party photos, format files and a model: see docs/measurements.md."""
    if not os.environ.get("CALIBPREP_TEST_DATA"):
        pytest.skip("CALIBPREP_TEST_DATA is not set")
    return Path(os.environ["CALIBPREP_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def real_photos(data):
    return sorted((data / "coco/images").iterdir())


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve drawn JPEGs of mixed shapes. Tests do not change them."""
    return write_photos(tmp_path_factory.mktemp("shared") / "photos", 12)


@pytest.fixture(scope="session")
def calib(photos, tmp_path_factory):
    """Twelve 32x32 tensors from 0 to 1. Tests do not change them."""
    path = tmp_path_factory.mktemp("shared") / "calib"
    cp.build(photos, path, cp.Recipe(width=32, height=32, scale="1/255", fit="stretch"))
    return path


@pytest.fixture
def program():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(autouse=True)
def only_known_codes(monkeypatch):
    """Whatever code a test provokes must be in the table."""
    seen, make = set(), Problem.__init__

    @wraps(make)
    def noting(self, code, *arguments, **fields):
        seen.add(code)
        make(self, code, *arguments, **fields)

    monkeypatch.setattr(Problem, "__init__", noting)
    yield
    assert seen <= MEANINGS.keys()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Text is split at spaces; a path or a list is not."""

    def call(*parts, status=0):
        words = []
        for part in parts:
            words += (
                part.split()
                if isinstance(part, str)
                else part
                if isinstance(part, list)
                else [part]
            )
        capsys.readouterr()
        outcome = Outcome(run([str(word) for word in words]), *capsys.readouterr())
        assert status in (outcome.status, None), outcome
        return outcome

    return call
