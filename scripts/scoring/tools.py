"""Each way to quantize or to damage a model. Run as a program, so that its cost can be measured.

python -m scoring.tools TOOL MODEL.onnx SET OUTPUT

Its last line is JSON: the processor time, the peak memory, and what the tool says of its result.
"""

import inspect
import json
import re
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from scoring.models import MODELS

import calibprep as cp
from calibprep import feeders

LAYERS = ["Conv", "Gemm", "MatMul", "Relu", "Clip"]  # with the activations that fuse into them


def ours(function, model, data, output, **options):
    job, decode = getattr(cp, function), MODELS[model.stem].decode
    if decode and "decode" in inspect.signature(job).parameters:  # a baseline may not take it
        options["decode"] = decode
    result = job(model, data, output, task=MODELS[model.stem].task, **options)
    script = getattr(result, "script", [])
    return {"verdict": result.verdict, "float share": result.float_share, "script": script}


def onnxruntime_static(model, data, output, operators=None, method="MinMax", form="QDQ"):
    """With a scale for each channel and uint8 activations, as its defaults do far worse."""
    from onnxruntime import quantization

    loaded = _at_opset_13(model)
    reader = feeders.onnxruntime_reader(cp.BatchStream(data), loaded.graph.input[0].name)
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            _folded(loaded, folder),
            output,
            reader,
            quant_format=quantization.QuantFormat[form],
            op_types_to_quantize=operators,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )


def nncf_defaults(model, data, output):
    import nncf

    loaded = _at_opset_13(model)
    feeds = list(feeders.feed_dicts(cp.BatchStream(data), loaded.graph.input[0].name))
    onnx.save(nncf.quantize(loaded, nncf.Dataset(feeds), subset_size=len(feeds)), output)


def openvino_defaults(model, data, output):
    """NNCF on OpenVINO's own form of the model, which is saved beside a copy of the float one."""
    import nncf
    import openvino

    batches = list(cp.BatchStream(data))
    loaded = openvino.Core().read_model(model)
    quantized = nncf.quantize(loaded, nncf.Dataset(batches), subset_size=len(batches))
    openvino.save_model(quantized, output.with_suffix(".xml"), compress_to_fp16=False)
    shutil.copy(model, output)


def qnn_defaults(model, data, output):
    """ONNX Runtime's own settings for Qualcomm's provider, at 8 bits."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    _at_fixed_size(model, data, output)
    name = onnx.load(output).graph.input[0].name
    reader = feeders.onnxruntime_reader(cp.BatchStream(data), name)
    quantization.quantize(output, output, get_qnn_qdq_config(output, reader))


def rknn_defaults(model, data, output):
    """RKNN quantizes as it builds, so this is the float model with a list of samples beside it."""
    _at_fixed_size(model, data, output)
    names = []
    for number, batch in enumerate(cp.BatchStream(data)):
        names.append(f"sample-{number}.npy")
        np.save(output.with_name(names[-1]), batch)
    output.with_suffix(".txt").write_text("\n".join(names))


def _at_fixed_size(model, data, output):
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    loaded, shape = _at_opset_13(model), cp.BatchStream(data)[0].shape
    make_input_shape_fixed(loaded.graph, loaded.graph.input[0].name, list(shape))
    with tempfile.TemporaryDirectory() as folder:
        folded = onnx.load(_folded(loaded, folder))
    standard = [each for each in folded.opset_import if not each.domain]
    onnx.save(onnx.helper.make_model(folded.graph, opset_imports=standard, ir_version=8), output)


def rounded_weights(model, data, output, bits, is_one_branch=False):
    """A float model whose convolutions have weights of so many bits, with a scale a channel."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = onnx.load(_folded(onnx.load(model), folder))
    layers = [node for node in loaded.graph.node if node.op_type == "Conv"]
    if is_one_branch:
        branch = MODELS[model.stem].branch
        layers = (
            [node for node in layers if re.search(branch, node.name)] if branch else layers[-3:]
        )
    names = {node.input[1] for node in layers}
    for tensor in loaded.graph.initializer:
        if tensor.name in names:
            weight = numpy_helper.to_array(tensor)
            largest = np.abs(weight).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-30)
            step = largest / (2 ** (bits - 1) - 1)
            tensor.CopyFrom(numpy_helper.from_array((weight / step).round() * step, tensor.name))
    onnx.save(loaded, output)


def with_mistake(model, data, output, spoil):
    """Through ONNX Runtime's quantizer, which takes any data."""
    recipe = MODELS[model.stem].recipe
    tensors = np.concatenate(list(cp.BatchStream(data)))
    mean, std = (np.float32(values)[:, None, None] for values in (recipe.mean, recipe.std))
    pixels = ((tensors * std + mean) / recipe.scale).round()
    black = np.broadcast_to(-mean / std, tensors[:1].shape)
    spoilt = output.with_suffix(".npy")
    np.save(spoilt, spoil(tensors, pixels, black))
    TOOLS[WITHOUT_MISTAKE](model, spoilt, output)


def _at_opset_13(model):
    """Or later, which a scale for each channel needs."""
    loaded = onnx.load(model)
    if loaded.opset_import[0].version < 13:
        return onnx.version_converter.convert_version(loaded, 13)
    return loaded


def _folded(loaded, folder):
    """The path of the model with its constants and batch norms folded, as ONNX Runtime advises."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = f"{folder}/folded.onnx"
    onnxruntime.InferenceSession(loaded.SerializeToString(), options, ["CPUExecutionProvider"])
    return options.optimized_model_filepath


quantize = partial(ours, "quantize")
layers_only = partial(onnxruntime_static, operators=LAYERS)

OURS = {
    "quantize": quantize,
    "quantize --float-layers 0": partial(quantize, float_layers=0),
    "quantize --float-layers 32": partial(quantize, float_layers=32),
    "quantize --weight-bits 8": partial(quantize, weight_bits=8),
    "quantize --weight-bits 7": partial(quantize, weight_bits=7),
    **{
        f"quantize --for {target}": partial(quantize, target=target)
        for target in ("tensorrt", "rknn", "qnn", "openvino")
    },
    "calibrate": partial(ours, "calibrate", tensorrt="8.5.2"),
    "calibrate --method entropy": partial(ours, "calibrate", tensorrt="8.5.2", method="entropy"),
}
ONNXRUNTIME = {
    "ONNX Runtime, per channel": partial(onnxruntime_static, form="QOperator"),
    "ONNX Runtime, layers only": layers_only,
    "ONNX Runtime, layers only, percentile": partial(layers_only, method="Percentile"),
}
DAMAGE = {f"{bits}-bit weights": partial(rounded_weights, bits=bits) for bits in (8, 7, 6)}
MORE_DAMAGE = {"5-bit weights": partial(rounded_weights, bits=5)} | {
    f"{bits} bits in one branch": partial(rounded_weights, bits=bits, is_one_branch=True)
    for bits in (5, 4, 3)
}
WITHOUT_MISTAKE = "ONNX Runtime, layers only"
MISTAKES = {
    name: partial(with_mistake, spoil=spoil)
    for name, spoil in {
        "not normalised": lambda right, pixels, black: pixels,
        "one image not normalised": lambda right, pixels, black: np.vstack([pixels[:1], right[1:]]),
        "divided by 255 once more": lambda right, pixels, black: right / 255,
        "one black frame": lambda right, pixels, black: np.vstack([black, right[1:]]),
    }.items()
}
VENDORS = {
    "NNCF": nncf_defaults,
    "NNCF for OpenVINO": openvino_defaults,
    "ONNX Runtime for QNN": qnn_defaults,
    "RKNN's default": rknn_defaults,
}
TOOLS = {**OURS, **ONNXRUNTIME, **VENDORS, **DAMAGE, **MORE_DAMAGE, **MISTAKES}


def use_one_thread():
    """Idle threads spin, which would count as processor time."""

    class OneThread(onnxruntime.InferenceSession):
        def __init__(self, model, sess_options=None, *others, **keywords):
            options = sess_options or onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            super().__init__(model, options, *others, **keywords)

    onnxruntime.InferenceSession = OneThread


def main(tool, *paths):
    use_one_thread()
    said = TOOLS[tool](*map(Path, paths)) or {}
    # Not getrusage, whose peak starts from that of the parent.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps({"CPU s": time.process_time(), "peak MB": peak, **said}))


if __name__ == "__main__":
    main(*sys.argv[1:])
