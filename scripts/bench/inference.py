"""Seconds for ONNX Runtime to run each of two models COUNT times on one input, on all cores.

python inference.py FLOAT.onnx INT8.onnx COUNT
"""

import sys
import time

import numpy as np
import onnxruntime

*models, count = sys.argv[1:]
start = time.perf_counter()
for model in models:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (image,) = session.get_inputs()
    shape = [side if isinstance(side, int) else 1 for side in image.shape]
    feed = {image.name: np.random.default_rng(0).random(shape, np.float32)}
    for _ in range(int(count)):
        session.run(None, feed)
print(time.perf_counter() - start)
