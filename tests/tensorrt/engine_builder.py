"""Builds ONNX files with TensorRT for RTX, on the processor, in a process of its own.

python engine_builder.py LIBRARIES MODEL.onnx prints each engine layer's ONNX nodes and input types.
"""

import json
import re
import sys
from importlib import import_module

sys.path.insert(0, sys.argv[1])
trt = import_module("tensorrt_rtx_bindings")

FREE_SIDE = 32


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.lines = []

    def log(self, severity, message):
        self.lines += message.splitlines()
        if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
            print(message, file=sys.stderr)


def build(path, log):
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        sys.exit(f"not parsed: {parser.get_error(0)}")
    config.num_compute_capabilities = 1  # so that no GPU is asked for its own
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        shape = [FREE_SIDE if side < 0 else side for side in tensor.shape]
        profile.set_shape(tensor.name, shape, shape, shape)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        sys.exit("not built")


def described(line):
    inputs = line.partition("Inputs: ")[2].partition("Outputs: ")[0]
    return {
        "kind": re.search(r"LayerType: (\w+)", line)[1],
        "nodes": re.findall(r"\[ONNX Layer: (.*?)\]", line),
        "types": re.findall(r"Datatype: (\w+)", inputs),
    }


# An engine cannot be opened without a GPU, but the builder logs the same layer information.
log = Log()
build(sys.argv[2], log)
print(json.dumps([described(line) for line in log.lines if re.match("Name: .*LayerType", line)]))
