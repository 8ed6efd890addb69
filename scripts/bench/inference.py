"""Seconds for ONNX Runtime to run each of two models COUNT times on one input, on all cores.

python inference.py FLOAT.onnx INT8.onnx INPUT.npy COUNT
"""

import sys
import time

import numpy as np
import onnxruntime

*models, sample, count = sys.argv[1:]
start = time.perf_counter()
for model in models:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: np.load(sample)}
    for _ in range(int(count)):
        session.run(None, feed)
print(time.perf_counter() - start)
