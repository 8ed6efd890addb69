import os
import platform
import subprocess
import sys

import pytest
from downloading import download
from drawing import ROOT
from tensorrt_rig import make_empty_libraries

pytestmark = pytest.mark.tools


@pytest.mark.parametrize(
    ("requirement", "newest_python", "cases"),
    [
        ("tensorrt-bindings==8.6.1", (3, 11), "not version_11"),
        ("tensorrt-cu12-bindings==10.3.0", (3, 12), "not version_11"),
        ("tensorrt-cu12-bindings==10.16.1.11", (3, 13), "not version_11"),
        ("tensorrt-cu12-bindings==11.4.0.106", (3, 13), "version_11"),
    ],
)
def test_with_nvidias_bindings(program, tmp_path, requirement, newest_python, cases):
    is_x86_linux = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if not is_x86_linux or sys.version_info[:2] > newest_python:
        pytest.skip("NVIDIA has no such wheel for this Python")
    program("gcc")
    download(tmp_path, requirement)
    make_empty_libraries(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/tensorrt/bindings_cases.py"]
    settings = {**os.environ, "BINDINGS": str(tmp_path)}
    done = subprocess.run([*command, "-k", cases], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
