"""Seconds to open a stream from images and read it, at one number of workers.

python scaling.py PHOTOS WORKERS calibprep|loop
"""

import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OPENCV_FOR_THREADS_NUM"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import cv2
import simplejpeg

from calibprep import BatchStream, Recipe

photos, workers, subject = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def bare(path):
    cv2.resize(simplejpeg.decode_jpeg(path.read_bytes()), (300, 300))


warnings.simplefilter("ignore")
start = time.perf_counter()
if subject == "loop":
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(bare, Path(photos).iterdir()))
else:
    recipe = Recipe(width=300, height=300, filter="opencv-linear")
    for _ in BatchStream.from_images(photos, recipe, 8, count="all", workers=workers):
        pass
print(time.perf_counter() - start)
