"""Models that are damaged on purpose, which takes a way around `quantize`'s own checks."""

import numpy as np

import calibprep as cp
from calibprep.models.graph import float_graph
from calibprep.quantization import placing
from calibprep.quantization.observing import observe
from calibprep.quantization.preparing import prepared
from calibprep.quantization.qdq import Scheme
from calibprep.quantization.quantizing import ranges_for
from calibprep.quantization.samples import Batches
from calibprep.quantization.study import Study

MEAN, STD = np.float32([[0.406, 0.456, 0.485], [0.225, 0.224, 0.229]])[..., None, None]


def graded(model, tensors):
    """Each model's name, the model, and `quantize`'s comparison of it with float."""
    graph, feeds, observed = _observed(model, tensors)
    first = [layer.name for layer in graph.layers[:4]]
    variants = [("squared-error", bits, first) for bits in (8, 7, 6, 5, 4)]
    variants += [("minmax", 8, first), ("squared-error", 8, []), ("minmax", 8, [])]
    for method, bits, in_float in variants:
        study = _study(graph, observed, method, bits)
        quantized = study.quantized(in_float)
        name = f"{method}, {bits} bits, {len(in_float)} in float"
        yield name, quantized, study.compare(quantized, feeds)


def mistaken(model, tensors, recipe, file):
    """For each mistake in YOLOX's data: its name, the model, and what `validate` says."""
    black_frame = np.concatenate([tensors[:1] * 0, tensors[1:]])
    mistakes = {
        "none": tensors,
        "divided by 255": tensors / 255,
        "ImageNet's mean and std": (tensors / 255 - MEAN) / STD,
        "black padding": np.stack([_with_black_padding(tensor) for tensor in tensors]),
        "one black frame": black_frame,
    }
    for name, spoilt in mistakes.items():
        graph, _, observed = _observed(model, spoilt)
        first = [layer.name for layer in graph.layers[:4]]
        np.save(file, spoilt)
        codes = sorted({problem.code for problem in cp.validate(file, recipe=recipe).problems})
        yield name, _study(graph, observed, "squared-error", 8).quantized(first), "/".join(codes)


def _with_black_padding(tensor):
    is_grey = (tensor == 114).all(axis=0)
    return np.where(is_grey.all(axis=0) | is_grey.all(axis=1, keepdims=True), 0, tensor)


def _observed(model, tensors):
    graph = prepared(float_graph(model), model)
    (name,) = graph.inputs
    feeds = Batches(lambda number: {name: tensors[number, None]}, len(tensors), 1, None)
    return graph, feeds, observe(graph, feeds)


def _study(graph, observed, method, weight_bits):
    scheme = Scheme(is_tensorrt=False, weight_bits=weight_bits)
    ranges = ranges_for(graph, observed, method, scheme)

    def place(in_float):
        return placing.for_onnxruntime(graph, ranges, in_float)

    return Study(graph, observed, ranges, scheme, place)
