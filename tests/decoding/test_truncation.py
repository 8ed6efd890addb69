"""Pillow's LOAD_TRUNCATED_IMAGES, which many libraries set, must not let damaged files in."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, picture, save, sources_of
from PIL import ImageFile

import calibprep as cp
from calibprep.system.libraries import strictly


@pytest.fixture(autouse=True)
def setting_is_put_back(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)


@pytest.mark.parametrize("when", ["before", "in the transform"])
def test_cut_and_garbled_files_are_skipped(when):
    save(picture(0), "in/a.png")
    for seed, suffix in enumerate(["png", "bmp", "gif", "tiff"] * 3, 1):
        path = save(picture(seed), f"in/cut{seed}.{suffix}")
        os.truncate(path, path.stat().st_size // 2)
    data = save(picture(20), "in/garbled.png").read_bytes()
    Path("in/garbled.png").write_bytes(data[:43] + b"\xff" * 200 + data[243:])

    def transform(image):
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        return np.asarray(image)

    ImageFile.LOAD_TRUNCATED_IMAGES = when == "before"
    result = cp.build("in", "set", transform, select="first", workers=2)
    assert sources_of("set") == ["a.png"] and codes(result.skipped) == ["damaged"]
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_other_threads_keep_their_setting():
    ImageFile.LOAD_TRUNCATED_IMAGES, seen = True, []

    def look():
        seen.append(bool(ImageFile.LOAD_TRUNCATED_IMAGES))

    def decode():
        look()
        other = threading.Thread(target=look)
        other.start()
        other.join()

    strictly(decode)
    assert seen == [False, True]


def test_what_was_decoded_while_the_setting_was_made_is_decoded_again():
    def decode():
        if ImageFile.LOAD_TRUNCATED_IMAGES is False:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
        return "lenient" if ImageFile.LOAD_TRUNCATED_IMAGES else "strict"

    assert strictly(decode) == "strict"
