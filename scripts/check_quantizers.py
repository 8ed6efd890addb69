"""Runs real quantizers on our sets, each in an environment of its own, on the CPU.

python scripts/check_quantizers.py FOLDER_FOR_THE_ENVIRONMENTS [TOOL ...]

It needs uv and x86-64 Linux. Set UV_TORCH_BACKEND=cpu, or uv fetches a CUDA build of torch. An
environment that is already in the folder is used again. Each tool's check is in quantizers/.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
SECONDS_FOR_A_TOOL = 15 * 60


class Environment(NamedTuple):
    packages: str
    # Installed without its own requirements, which would bring CUDA builds.
    bare_package: str = ""
    python: str = "3.11"


# MNN and tpu-mlir are absent: docs/measurements.md says why.
TOOLS = {
    "aimet": Environment(
        f"{TORCH} bokeh hvplot jinja2 jsonschema onnx onnx-ir onnxruntime onnxscript osqp pandas "
        "psutil pybind11 scikit-learn scipy",
        "aimet-onnx==2.42.0",
    ),
    "esp-ppq": Environment(f"{TORCH} esp-ppq==1.3.12"),
    "litert": Environment("tensorflow-cpu==2.22.0"),
    "mct": Environment(f"{TORCH} torchvision==0.28.* model-compression-toolkit==2.6.1 onnx"),
    "modelopt": Environment(
        f"{TORCH} onnx==1.21.* onnxruntime==1.30.* onnx-graphsurgeon onnxconverter-common "
        "onnxscript onnxslim polygraphy lief cppimport ninja nvidia-ml-py omegaconf pulp<4 "
        "pydantic regex rich safetensors scipy setuptools>=80",
        "nvidia-modelopt==0.49.0",
    ),
    "onnx2tf": Environment("onnx2tf==2.6.9", python="3.12"),
    "qnn": Environment("onnxruntime-qnn==2.7.0 onnx opencv-python-headless"),
    "quark": Environment(f"{TORCH} amd-quark==0.13 onnxruntime<=1.28.0"),
    "rknn": Environment(
        f"{TORCH} numpy==1.26.4 onnx==1.18.* onnxruntime==1.26.* protobuf==4.25.4 "
        "opencv-python-headless scipy psutil ruamel.yaml fast-histogram setuptools<80",
        "rknn-toolkit2==2.5.0",
    ),
    "torchao": Environment(f"{TORCH} torchao==0.18.*"),
}


def install(environment, folder):
    if not folder.exists():
        subprocess.run(["uv", "venv", "--python", environment.python, folder], check=True)
    pip = ["uv", "pip", "install", "--quiet", "--python", folder / "bin/python"]
    subprocess.run([*pip, *environment.packages.split(), "--editable", ROOT], check=True)
    if environment.bare_package:
        subprocess.run([*pip, "--no-deps", environment.bare_package], check=True)


def check(name, folder):
    python = folder / "bin/python"
    script = ROOT / "scripts/quantizers" / f"check_{name.replace('-', '_')}.py"
    settings = {
        **os.environ,
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    subprocess.run([python, script], env=settings, check=True, timeout=SECONDS_FOR_A_TOOL)


def main(folder, *names):
    if unknown := set(names) - set(TOOLS):
        sys.exit(f"There is no check for {', '.join(unknown)}. The tools are {', '.join(TOOLS)}.")
    outcomes = {}
    for name in names or TOOLS:
        try:
            install(TOOLS[name], Path(folder, name).resolve())
            check(name, Path(folder, name).resolve())
            outcomes[name] = "passed"
        except subprocess.SubprocessError as failure:
            outcomes[name] = f"FAILED: {failure}"
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
