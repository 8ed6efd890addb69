"""Makes the README's two pictures from sample_data/. It needs chromium on the PATH."""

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
SAMPLE, PICTURES = ROOT / "sample_data/coco", ROOT / "docs/pictures"


def report(*words):
    subprocess.run([sys.executable, "-m", "calibprep", "report", *words], check=True)


PICTURES.mkdir(exist_ok=True)
with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
    work = Path(temporary)
    cp.build(SAMPLE, work / "set", cp.Recipe.preset("uff-ssd"), count=10)
    report(work / "set", "-o", work / "set.png")

    # A script's tensors, one of them not normalised and one a failed decode.
    tensors = cp.BatchStream.from_images(SAMPLE, cp.Recipe.preset("ultralytics"), 18, count=18)[0]
    tensors[4] *= 255
    tensors[11] = 0
    (work / "my_tensors").mkdir()
    np.save(work / "my_tensors/calibration.npy", tensors)
    os.chdir(work)
    report("my_tensors", "-o", work / "report.html", "--preset", "ultralytics")
    quiet = ["--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
    page = browser.new_page(viewport={"width": 1060, "height": 1060})
    page.goto((work / "report.html").as_uri())
    page.screenshot(path=work / "report.png")
    for name in ("set", "report"):
        Image.open(work / f"{name}.png").convert("RGB").save(PICTURES / f"{name}.webp", quality=90)
