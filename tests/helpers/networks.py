"""Small ONNX models with the shapes of graph that real ones have."""

import struct
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from drawing import onnx_model

IMAGES = {"images": [1, 3, 32, 32]}


def random_weights(**sizes):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.2, size).astype("f4") for name, size in sizes.items()}


def residual(path, inputs=IMAGES):
    """Five layers: a stem, a residual block with a batch norm, one with SiLU, and a classifier."""
    kernel, padded = (8, 8, 3, 3), {"pads": [1, 1, 1, 1]}
    weights = random_weights(w0=(8, 3, 3, 3), b0=8, w1=kernel, w2=kernel, w3=kernel)
    weights |= random_weights(w4=(10, 8), b4=10, gain=8, shift=8, mean=8)
    weights |= {"variance": np.full(8, 0.05, "f4")}
    nodes = [
        ("Conv", ["images", "w0", "b0"], "stem", {}),
        ("Relu", ["stem"], "start", {}),
        ("MaxPool", ["start"], "small", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Conv", ["small", "w1"], "one", padded),
        ("Relu", ["one"], "active", {}),
        ("Identity", ["w2"], "hidden_weight", {}),
        ("Conv", ["active", "hidden_weight"], "two", padded),
        ("BatchNormalization", ["two", "gain", "shift", "mean", "variance"], "normed", {}),
        ("Add", ["small", "normed"], "sum", {}),
        ("Conv", ["sum", "w3"], "three", {}),
        ("Sigmoid", ["three"], "gate", {}),
        ("Mul", ["three", "gate"], "gated", {}),
        ("GlobalAveragePool", ["gated"], "pooled", {}),
        ("Flatten", ["pooled"], "flat", {}),
        ("Gemm", ["flat", "w4", "b4"], "out", {"transB": 1}),
    ]
    return onnx_model(path, inputs, nodes, weights)


def detector(path):
    """As YOLOv8 does, it gives boxes in pixels and scores from 0 to 1 in one output."""
    weights = random_weights(w0=(8, 3, 1, 1), wb=(4, 8, 1, 1), ws=(3, 8, 1, 1))
    weights |= {"stride": np.float32(2000), "rows": np.int64([1, 7, -1])}
    nodes = [
        ("Conv", ["images", "w0"], "stem", {}),
        ("Conv", ["stem", "wb"], "offsets", {}),
        ("Mul", ["offsets", "stride"], "boxes", {}),
        ("Conv", ["stem", "ws"], "logits", {}),
        ("Sigmoid", ["logits"], "scores", {}),
        ("Concat", ["boxes", "scores"], "joined", {"axis": 1}),
        ("Reshape", ["joined", "rows"], "out", {}),
    ]
    return onnx_model(path, IMAGES, nodes, weights)


def softmax_head(path):
    """As YOLOv8 does, it makes a box's side by weighing the shares of four bins."""
    weights = random_weights(wb=(4, 3, 1, 1), ws=(2, 3, 1, 1)) | {"stride": np.float32(32)}
    weights |= {"bins": np.arange(4, dtype="f4").reshape(1, 4, 1, 1)}
    nodes = [
        ("Conv", ["images", "wb"], "sides", {}),
        ("Conv", ["images", "ws"], "logits", {}),
        ("Softmax", ["sides"], "shares", {"axis": 1}),
        ("Conv", ["shares", "bins"], "distances", {}),
        ("Mul", ["distances", "stride"], "boxes", {}),
        ("Sigmoid", ["logits"], "scores", {}),
        ("Concat", ["boxes", "scores"], "out", {"axis": 1}),
    ]
    return onnx_model(path, IMAGES, nodes, weights)


def fragile_chain(path, layers, fragile):
    """Each fragile layer's first channel is a thousand times the others. The next undoes that."""
    random = np.random.default_rng(0)
    turns = [np.linalg.qr(random.normal(size=(3, 3)))[0] for _ in range(layers)]
    weights = {f"w{n}": np.float32(turn).reshape(3, 3, 1, 1) for n, turn in enumerate(turns)}
    for n in fragile:
        weights[f"w{n}"][0] *= 1000
        weights[f"w{n + 1}"][:, 0] /= 1000
    names = ["images", *(f"t{n}" for n in range(layers - 1)), "out"]
    nodes = [("Conv", [names[n], f"w{n}"], names[n + 1], {}) for n in range(layers)]
    return onnx_model(path, IMAGES, nodes, weights)


def attention(path):
    """One block of a transformer, which ends in an embedding."""
    weights = random_weights(wq=(64, 64), bq=64, wv=(64, 64), bv=64, wo=(64, 64), bo=64)
    nodes = [
        ("Reshape", ["images", "shape"], "tokens", {}),
        ("MatMul", ["tokens", "wq"], "q0", {}),
        ("Add", ["bq", "q0"], "q", {}),
        ("MatMul", ["tokens", "wv"], "v0", {}),
        ("Add", ["bv", "v0"], "v", {}),
        ("Transpose", ["q"], "k", {"perm": [0, 2, 1]}),
        ("MatMul", ["q", "k"], "alike", {}),
        ("Softmax", ["alike"], "shares", {}),
        ("MatMul", ["shares", "v"], "mixed", {}),
        ("MatMul", ["mixed", "wo"], "o0", {}),
        ("Add", ["bo", "o0"], "o", {}),
        ("ReduceMean", ["o"], "out", {"axes": [1], "keepdims": 0}),
    ]
    return onnx_model(path, IMAGES, nodes, weights | {"shape": np.int64([1, 48, 64])})


def perceptron(path):
    """Two matrix products, each with its bias in an Add, as exporters write a transformer's."""
    weights = random_weights(w0=(64, 32), b0=32, w1=(32, 16), b1=16)
    nodes = [
        ("Reshape", ["images", "shape"], "tokens", {}),
        ("MatMul", ["tokens", "w0"], "product", {}),
        ("Add", ["b0", "product"], "hidden", {}),
        ("Relu", ["hidden"], "active", {}),
        ("MatMul", ["active", "w1"], "last", {}),
        ("Add", ["b1", "last"], "out", {}),
    ]
    return onnx_model(path, IMAGES, nodes, weights | {"shape": np.int64([1, 48, 64])})


def attention_on_maps(path, inputs=IMAGES):
    """As YOLO11 does, it attends over the places of a map, between convolutions."""
    weights = random_weights(w0=(32, 3, 4, 4), wq=(96, 32, 1, 1), wp=(32, 1, 3, 3))
    weights |= random_weights(wo=(32, 32, 1, 1), w1=(32, 32, 3, 3), w2=(16, 32, 3, 3))
    weights |= {"heads": np.int64([1, 2, 48, -1]), "factor": np.float32(0.25)}
    weights |= {f"at_{place}": np.int64([place]) for place in (0, 2, 16, 32, 48)}
    nodes = [
        ("Conv", ["images", "w0"], "stem", {"strides": [4, 4]}),
        ("Shape", ["stem"], "sides", {}),
        ("Conv", ["stem", "wq"], "qkv", {}),
        ("Reshape", ["qkv", "heads"], "split", {}),
        ("Slice", ["split", "at_0", "at_16", "at_2"], "q", {}),
        ("Slice", ["split", "at_16", "at_32", "at_2"], "k", {}),
        ("Slice", ["split", "at_32", "at_48", "at_2"], "v", {}),
        ("Transpose", ["q"], "queries", {"perm": [0, 1, 3, 2]}),
        ("MatMul", ["queries", "k"], "alike", {}),
        ("Mul", ["alike", "factor"], "scaled", {}),
        ("Softmax", ["scaled"], "shares", {}),
        ("Transpose", ["shares"], "turned", {"perm": [0, 1, 3, 2]}),
        ("MatMul", ["v", "turned"], "mixed", {}),
        ("Reshape", ["mixed", "sides"], "mixed_map", {}),
        ("Reshape", ["v", "sides"], "v_map", {}),
        ("Conv", ["v_map", "wp"], "places", {"group": 32, "pads": [1, 1, 1, 1]}),
        ("Add", ["mixed_map", "places"], "placed", {}),
        ("Conv", ["placed", "wo"], "projected", {}),
        ("Add", ["stem", "projected"], "sum", {}),
        ("Conv", ["sum", "w1"], "one", {}),
        ("Relu", ["one"], "active", {}),
        ("Conv", ["active", "w2"], "out", {}),
    ]
    return onnx_model(path, inputs, nodes, weights)


def results(model, feeds, setting="x64quantprecision"):
    """The first output, free of this processor's saturation."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # its warnings crash wine
    options.add_session_config_entry(f"session.{setting}", "1")
    session = onnxruntime.InferenceSession(model, options)
    named = (feed if isinstance(feed, dict) else {"images": feed} for feed in feeds)
    return np.concatenate([session.run(None, feed)[0] for feed in named]).astype("f8")


def sqnr(exact_model, rough_model, feeds):
    exact, rough = results(exact_model, feeds), results(rough_model, feeds)
    return 10 * np.log10((exact**2).sum() / ((exact - rough) ** 2).sum())


def kernels(model):
    """The operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(model, options)
    return Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)


def read_cache(path):
    header, *lines = Path(path).read_text().splitlines()
    pairs = (line.rsplit(": ", 1) for line in lines)
    scales = {name: struct.unpack(">f", bytes.fromhex(bits.zfill(8)))[0] for name, bits in pairs}
    return header, scales
