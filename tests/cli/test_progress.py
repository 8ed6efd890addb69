"""The progress bar, on a real terminal."""

import os
import re
import struct
import subprocess
import sys

import pytest
from drawing import ROOT

pytestmark = [pytest.mark.posix, pytest.mark.slow]


def test_quantize_names_each_stage_and_says_how_many_there_are():
    import fcntl
    import pty
    import termios

    model, photos = ROOT / "sample_data/model.onnx", ROOT / "sample_data/photos"
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    words = ["quantize", model, photos, "-o", "q.onnx", "--preset", "yolov8"]
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "calibprep", *words], stderr=theirs) as process:
        os.close(theirs)
        with pytest.raises(OSError):  # when the other side has closed
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    steps = re.findall(r"Step (\d) of 4, [a-z]+", shown.decode())
    assert process.returncode == 0 and steps == sorted(steps) and set(steps) == set("1234")
