"""The scripts that calibprep replaces, as a capable user would write them.

python peers.py PEER SOURCE OUTPUT SIDE ppm|npy
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

peer, source, output, side, kind = sys.argv[1:]
side = int(side)
cores = len(os.sched_getaffinity(0))
header = b"P6\n%d %d\n255\n" % (side, side)
os.environ["OPENBLAS_NUM_THREADS"] = "1"


def fitted(width, height):
    ratio = side / max(width, height)
    width, height = max(1, round(width * ratio)), max(1, round(height * ratio))
    return width, height, (side - width) // 2, (side - height) // 2


def with_pillow():
    from PIL import Image

    def convert(path, stem):
        with Image.open(path) as image:
            width, height, x, y = fitted(*image.size)
            if peer == "pillow-draft":  # a reduced decode, as in calibprep's default recipe
                image.draft("RGB", (width, height))
            image = image if image.mode == "RGB" else image.convert("RGB")
            canvas = Image.new("RGB", (side, side))
            canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), (x, y))
        canvas.save(f"{stem}.ppm")

    return convert


def with_opencv():
    import cv2
    import numpy as np

    cv2.setNumThreads(1)
    fill = (114,) * 3 if kind == "npy" else (0,) * 3

    def convert(path, stem):
        image = cv2.imread(path)
        width, height, x, y = fitted(*image.shape[1::-1])
        if (height, width) != image.shape[:2]:
            image = cv2.resize(image, (width, height))
        borders = y, side - height - y, x, side - width - x
        image = cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=fill)
        if kind == "ppm":
            cv2.imwrite(f"{stem}.ppm", image)
        else:
            tensor = np.ascontiguousarray(image.transpose(2, 0, 1)[None, ::-1], np.float32)
            tensor /= 255
            np.save(f"{stem}.npy", tensor)

    return convert


def with_libvips():
    os.environ["VIPS_CONCURRENCY"] = "1"
    import pyvips

    pyvips.cache_set_max(0)

    def convert(path, stem):
        image = pyvips.Image.thumbnail(path, side).colourspace("srgb")
        with open(f"{stem}.ppm", "wb") as file:
            file.write(header)
            file.write(image.gravity("centre", side, side).write_to_memory())

    return convert


def floor():
    """Only a full decode, and a write of as many bytes."""
    import simplejpeg

    content = bytes(side * side * (12 if kind == "npy" else 3))

    def convert(path, stem):
        with open(path, "rb") as original, open(f"{stem}.{kind}", "wb") as file:
            simplejpeg.decode_jpeg(original.read())
            file.write(content)

    return convert


paths = sorted(entry.path for entry in os.scandir(source))
os.makedirs(output)
if peer == "mogrify":
    import subprocess

    box = f"{side}x{side}"
    command = f"mogrify -format ppm -auto-orient -strip -resize {box} -background black"
    command += f" -gravity center -extent {box} -type TrueColor -depth 8 -limit thread 1 -path"
    jobs = [subprocess.Popen([*command.split(), output, *paths[n::cores]]) for n in range(cores)]
    sys.exit(max(job.wait() for job in jobs))
makers = {"pillow": with_pillow, "opencv": with_opencv, "libvips": with_libvips, "floor": floor}
with ThreadPoolExecutor(cores) as pool:
    list(
        pool.map(
            makers[peer.removesuffix("-draft")](),
            paths,
            (f"{output}/{n:06d}" for n in range(len(paths))),
        )
    )
