"""Runs a model in a vendor's tool, by the lines that `quantize` prints for that tool.

python -m scoring.npus TOOL JOB.pickle RESULT.pickle

It is a program of its own, since a tool may crash, and RKNN's layer table goes to stdout. A good
score proves nothing if the layers ran in float, so each tool is asked what it ran in INT8.
"""

import json
import math
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scoring.models import MODELS, open_session

# For each tool, the variant that its own quantizer makes.
DEFAULTS = {
    "rknn": "RKNN's default",
    "qnn": "ONNX Runtime for QNN",
    "openvino": "NNCF for OpenVINO",
}
# What is changed in the printed lines, so that the tool says what it ran.
LOGGING = {
    "rknn": ("RKNN()", "RKNN(verbose=True)"),
    "qnn": (
        "options.add_provider",
        "options.enable_profiling, settings['dump_json_qnn_graph'] = True, '1'\n"
        "options.add_provider",
    ),
    "openvino": ("settings = {", "settings = {'INFERENCE_NUM_THREADS': 1, "),
}
QNN_8_BIT_TYPES = (0x0308, 0x0408)  # signed and unsigned fixed point
TIMED_ROUNDS = 31


def run_in(tool, path, lines, model=None, photos=()):
    """The answers for the photos, the share of the multiply-adds in INT8, and QNN's CPU nodes.

    `lines` load the file at `path`, which is absolute. `model` is its name among the test models.
    """
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "job.pickle"), Path(folder, "result.pickle")
        job.write_bytes(pickle.dumps((path, lines, model, photos)))
        process = subprocess.run(
            [sys.executable, "-m", "scoring.npus", tool, job, result],
            cwd=Path(__file__).parent.parent,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            raise RuntimeError(f"exit status {process.returncode}\n{process.stderr[-2000:]}")
        answers, layers, on_the_cpu = pickle.loads(result.read_bytes())
    if tool == "rknn":
        layers = list(rknn_layers(process.stdout + process.stderr))
    in_int8 = sum(work for work, is_int8 in layers if is_int8)
    return answers, in_int8 / sum(work for work, _ in layers), on_the_cpu


def rknn_layers(log):
    """Each convolution's multiply-adds, and whether the NPU runs it in INT8."""
    row = r"\] \d+ +Conv\w* +(\w+) +(\w+) +\([\d,]+\),\(([\d,]+)\)\S* +\(\d+,\d+,([\d,]+)\)"
    for dtype, target, weights, places in re.findall(row, log):
        work = math.prod(map(int, f"{weights},{places}".split(",")))
        yield work, (dtype, target) == ("INT8", "NPU")


def qnn_layers():
    """From the graphs that the provider has handed to Qualcomm's library."""
    for path in Path().glob("QNN*[0-9].json"):
        graph = json.loads(path.read_text())["graph"]
        for node in graph["nodes"].values():
            if "Conv" in node["type"] or node["type"] in ("FullyConnected", "MatMul"):
                data, weights = (graph["tensors"][name] for name in node["input_names"][:2])
                sides = weights["dims"] if "Conv" in node["type"] else weights["dims"][-2:]
                places = graph["tensors"][node["output_names"][0]]["dims"][:-1]
                yield math.prod(sides + places), data["data_type"] in QNN_8_BIT_TYPES


def qnn_nodes_on_the_cpu(session):
    events = (
        event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())
    )
    return sorted({e["op_name"] for e in events if e.get("provider") == "CPUExecutionProvider"})


def openvino_layers(compiled):
    """From the graph that the CPU plugin runs, which must have a fixed size."""
    for node in compiled.get_runtime_model().get_ops():
        facts = {name: value.astype(str) for name, value in node.get_rt_info().items()}
        if facts["layerType"] in ("Convolution", "Deconvolution", "FullyConnected", "MatMul"):
            weights, result = list(node.get_input_shape(1)), list(node.get_output_shape(0))
            is_product = facts["layerType"] in ("FullyConnected", "MatMul")
            sides = weights[-2:] + result[:-1] if is_product else weights + result[2:]
            yield math.prod(sides), facts["runtimePrecision"] in ("u8", "i8")


def openvino_compiled(path, shape):
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape(list(shape))
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(model, "CPU", settings)


def openvino_milliseconds(paths, batch):
    """Each model's median processor time on one thread. They take turns, to share any load."""
    models = [openvino_compiled(path, batch.shape) for path in paths]

    def seconds(compiled):
        start = time.process_time()
        compiled(batch)
        return time.process_time() - start

    rounds = [[seconds(compiled) for compiled in models] for _ in range(TIMED_ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def main(tool, job, result):
    path, lines, model, photos = pickle.loads(Path(job).read_bytes())
    os.chdir(Path(job).parent)  # for the files that the tools leave behind
    made, answers, layers, on_the_cpu = {}, [], [], []
    exec("\n".join(lines).replace(*LOGGING[tool]), made)
    inputs = open_session(path.with_suffix(".onnx"), is_simulation=True).get_inputs()
    session = SimpleNamespace(
        get_inputs=lambda: inputs, run=lambda _, feed: list(made["run"](feed).values())
    )
    if photos:
        answers = MODELS[model].answers(session, photos)
    else:  # a profile names only the nodes that have run
        session.run(None, {each.name: np.zeros(each.shape, "f4") for each in inputs})
    if tool == "qnn":
        layers, on_the_cpu = list(qnn_layers()), qnn_nodes_on_the_cpu(made["session"])
    if tool == "openvino":
        shape = (1, *MODELS[model].recipe.shape) if model else inputs[0].shape
        layers = list(openvino_layers(openvino_compiled(path, shape)))
    Path(result).write_bytes(pickle.dumps((answers, layers, on_the_cpu)))


if __name__ == "__main__":
    main(*sys.argv[1:])
