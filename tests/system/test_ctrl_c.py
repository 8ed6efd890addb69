"""Ctrl-C, pressed twice."""

import subprocess
import sys

import pytest

TRANSFORM = """
import pathlib, signal, time

def prepare(image):
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        later = time.monotonic() + {seconds}
        time.monotonic = lambda: later
        signal.raise_signal(signal.SIGINT)
        pathlib.Path("tidied").touch()
"""
# A test runner in the background hands down an ignored SIGINT.
MAIN = """
import signal, calibprep.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
calibprep.cli.main()
"""


@pytest.mark.posix
@pytest.mark.parametrize(("seconds", "is_tidied"), [(-60, True), (60, False)])
def test_only_a_late_second_press_cuts_the_tidying_short(photos, tmp_path, seconds, is_tidied):
    (tmp_path / "own.py").write_text(TRANSFORM.format(seconds=seconds))
    words = ["build", photos, "-o", "set", "--workers", "1", "--transform", "own.py:prepare"]
    done = subprocess.run([sys.executable, "-c", MAIN, *words], capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "tidied").exists()) == (130, is_tidied)
    assert "Traceback" not in done.stderr
