"""The time and memory that every tensor's entropy range takes, ours and ONNX Runtime's.

python scripts/bench/ranges.py YOLOX.onnx PHOTOS ranges|calibrate|onnxruntime COUNT

`ranges` is the passes over the set and the searches. `calibrate` is all that the command does.
The photos are mirrored and cropped until there are COUNT different ones.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import calibprep as cp
from calibprep import feeders


def write_set(photos, count, work):
    (work / "photos").mkdir()
    for number in range(count):
        round_, index = divmod(number, len(photos))
        pixels = np.asarray(Image.open(photos[index]).convert("RGB"))[8 * round_ :, 8 * round_ :]
        Image.fromarray(pixels[:, :: (-1) ** round_]).save(
            work / f"photos/{number}.jpg", quality=95
        )
    recipe = cp.Recipe.preset("yolox", width=416, height=416)
    cp.build(work / "photos", work / "set", recipe, count=count)


def ranges(model, work):
    from calibprep.models.graph import float_graph
    from calibprep.quantization.observing import observe
    from calibprep.tensorrt.calibrating import cache_ranges

    graph = float_graph(model)
    feeds = feeders.feed_dicts(cp.BatchStream(work / "set"), "images")
    cache_ranges(graph, observe(graph, feeds), "entropy")


def calibrate(model, work):
    cp.calibrate(model, work / "set", work / "model.cache", tensorrt="8.5.2")


def onnxruntime(model, work):
    from onnxruntime.quantization import CalibrationMethod, create_calibrator

    calibrator = create_calibrator(
        model,
        augmented_model_path=work / "augmented.onnx",
        calibrate_method=CalibrationMethod.Entropy,
        extra_options={"num_bins": 2048, "num_quantized_bins": 128, "symmetric": True},
    )
    calibrator.collect_data(feeders.onnxruntime_reader(cp.BatchStream(work / "set"), "images"))
    calibrator.compute_data()


def main(model, photos, name, count):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    job = {"ranges": ranges, "calibrate": calibrate, "onnxruntime": onnxruntime}[name]
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        write_set(sorted(Path(photos).iterdir()), int(count), work)
        private = work / "model.onnx"  # ONNX Runtime's calibrator writes beside its input
        private.write_bytes(Path(model).read_bytes())
        wall, cpu = time.perf_counter(), time.process_time()
        job(private, work)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    cores = len(os.sched_getaffinity(0))
    print(f"{name}, {count} images, {cores} cores: {wall:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
