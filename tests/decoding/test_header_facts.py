"""What a decoder says of a picture beside its pixels."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
from drawing import picture
from PIL import Image

from calibprep.decoding import open_picture
from calibprep.decoding.picture import DecodingSettings


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_the_upright_size_is_known_from_the_header(format):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(picture(0, 40, 30)).save(file, format, exif=exif)
    opened = open_picture(file.getvalue(), DecodingSettings())
    assert opened.upright_size == (30, 40) and opened.pixels().shape == (40, 30, 3)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("channels", [0, slice(None)], ids=["grey", "colour"])
@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("uint16", 257)])
def test_more_than_8_bits_are_told(suffix, channels, dtype, factor):
    samples = np.ascontiguousarray(picture(0)[..., channels], dtype) * factor
    opened = open_picture(cv2.imencode(suffix, samples)[1].tobytes(), DecodingSettings())
    opened.pixels()
    assert opened.is_deep == (dtype == "uint16")


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
@pytest.mark.parametrize("lossless", [False, True])
def test_a_webp_that_does_not_fit_in_memory_is_not_called_damaged(lossless):
    Image.new("RGB", (3000, 3000)).save("a.webp", lossless=lossless, method=0)
    script = """
import resource
from PIL import WebPImagePlugin
from calibprep.decoding import DecodingSettings, open_picture, pillow
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 20_000_000,) * 2)
open_picture(open("a.webp", "rb").read(), DecodingSettings()).pixels()
"""
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert outcome.stderr.splitlines()[-1].startswith("MemoryError")
