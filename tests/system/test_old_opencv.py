"""A real cv2 that was built for NumPy 1, as JetPack 6's is, under NumPy 2."""

import os
import subprocess
import sys

import numpy as np
import pytest
from downloading import download
from drawing import contents

pytestmark = pytest.mark.tools

AFTERWARDS = """
import sys
from calibprep.system.libraries import opencv
path, stderr = list(sys.path), sys.stderr
assert opencv() is None
assert sys.path == path and sys.stderr is stderr
import cv2
"""


def test_it_is_passed_over_in_silence(photos, cli, tmp_path):
    if np.__version__.startswith("1."):
        pytest.skip("this needs NumPy 2")
    download("old", "opencv-python-headless==4.8.1.78")
    search_path = os.pathsep.join([str(tmp_path / "old"), *sys.path])

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": search_path}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    build = ["build", str(photos), "--preset=yolov8", "--size=32", "--format=npy", "--workers=4"]
    done = python("-m", "calibprep", *build, "-o", "set")
    assert done.returncode == 0 and done.stderr == cli(build, "-o expected").err
    assert contents("set")["000000.npy"] == contents("expected")["000000.npy"]

    # The user's own import still fails for the true reason.
    last_line = python("-c", AFTERWARDS).stderr.splitlines()[-1]
    assert last_line == "ImportError: numpy.core.multiarray failed to import"
