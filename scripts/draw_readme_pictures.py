"""Makes the pictures in docs/pictures/ from sample_data/. It needs chromium on the PATH."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import calibprep as cp

ROOT = Path(__file__).resolve().parent.parent
SAMPLES, PICTURES = ROOT / "sample_data", ROOT / "docs/pictures"
WIDTH, HEIGHTS = 1060, {"compare": 1160, "report": 1060}


def calibprep(words):
    subprocess.run([sys.executable, "-m", "calibprep", *words.split()], check=True)


def write_comparison():
    """With the README's three commands, and a coarser model, so that some photos differ."""
    calibprep("build photos/ -o calib --model model.onnx --preset yolov8 --format npy --force")
    calibprep("quantize model.onnx calib -o int8.onnx --float-layers 0 --weight-bits 7")
    calibprep("compare model.onnx int8.onnx coco/ --preset yolov8 --report compare.html")


def write_report():
    """Of a script's tensors, one of them not normalised and one a failed decode."""
    tensors = cp.BatchStream.from_images("coco", cp.Recipe.preset("yolov8"), 18, count=18)[0]
    tensors[4] *= 255
    tensors[11] = 0
    os.mkdir("my_tensors")
    np.save("my_tensors/calibration.npy", tensors)
    calibprep("report my_tensors -o report.html --preset yolov8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, sync_playwright() as playwright:
        os.chdir(shutil.copytree(SAMPLES, Path(work, "samples")))
        write_comparison()
        write_report()
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for name, height in HEIGHTS.items():
            page = browser.new_page(viewport={"width": WIDTH, "height": height})
            page.goto(Path(f"{name}.html").resolve().as_uri())
            picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
            picture.save(PICTURES / f"{name}.webp", quality=90)
