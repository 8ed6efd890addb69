"""What the checks share: dark images with one bright one, our printed lines, and the verdicts."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/helpers"), str(ROOT / "scripts")]

from drawing import classifier, input_scale, onnx_model  # noqa: E402, F401
from outliers import COUNT, write_images  # noqa: E402

# Every channel differs, so that a wrong order or a second normalisation shows.
VALUES = "--channels bgr --scale 1/255 --mean 0.1,0.2,0.3 --std 0.5,0.4,0.25"
# Its inputs come in the wrong order for the model, which calibprep must put right.
PAIRS = """
import numpy as np

def pair(image):
    planes = np.asarray(image, np.float32).transpose(2, 0, 1)
    return {"right": planes[..., ::-1] / -100, "left": planes / 255}
"""


def values_of(pixels):
    """What VALUES must give, as NCHW, computed without calibprep."""
    values = (pixels[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.4, 0.25]
    return values.transpose(0, 3, 1, 2).astype(np.float32)


def run(check, brights=(None, 0, COUNT - 1)):
    """Calls `check` with the pixels of the images in "in", once for each bright image."""
    for bright in brights:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"CHECK {check.__name__}, bright image: {bright}", flush=True)
            check(write_images("in", bright))


def two_input_model():
    """Writes model.onnx, and the transform "pairs.py:pair" that feeds it."""
    weights = {"w": np.random.default_rng(0).normal(0, 0.3, (16, 3, 3, 3)).astype("f4")}
    layers = [
        ("Conv", ["left", "w"], "first", {}),
        ("Conv", ["right", "w"], "second", {}),
        ("Sub", ["first", "second"], "out", {}),
    ]
    onnx_model("model.onnx", {"left": [1, 3, 32, 32], "right": [1, 3, 32, 32]}, layers, weights)
    Path("pairs.py").write_text(PAIRS)


def pairs_of(pixels):
    """What PAIRS must give."""
    planes = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    return {"left": planes / 255, "right": planes[..., ::-1] / -100}


def calibprep(arguments):
    """Runs a command, and gives its JSON. A broken model's exit status is 1."""
    command = [sys.executable, "-m", "calibprep", *arguments.split(), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    assert done.returncode == (result.get("verdict") == "broken"), result
    return result


def build(options):
    """Builds the set "calib", and gives the lines that calibprep prints for the tool."""
    lines = calibprep(f"build in -o calib --force --select first {options}")["next"]
    return [line for line in lines if not line.startswith(("#", "calibprep compare"))]


def check_our_models(tool):
    """`quantize --for` the tool, then the printed lines, then the tool's own account of them."""
    import networks
    from printed import follow_printed_steps
    from scoring import npus

    def check(pixels):
        build(f"--format npy --size 32 {VALUES}")
        dynamic = {"images": ["batch", 3, "height", "width"]}
        for make, least_share in [
            (lambda path: networks.residual(path, dynamic), 0.99),
            (lambda path: networks.attention_on_maps(path, dynamic), 0.5),
            (networks.perceptron, 0.99),
            (networks.softmax_head, 0.7),
        ]:
            make("model.onnx")
            path, options = Path("int8.onnx").resolve(), f"--for {tool} --float-layers 0"
            made = calibprep(f"quantize model.onnx calib -o {path} {options}")
            compared = follow_printed_steps(f"model.onnx calib -o int8.onnx {options}")
            _, share, on_the_cpu = npus.run_in(tool, path, made["script"])
            ours, theirs = (result["outputs"]["out"]["sqnr_db"] for result in (made, compared))
            print(
                f"CHECK   {ours:.1f} dB by us, {theirs:.1f} there, {share:.0%} in INT8", on_the_cpu
            )
            assert theirs > min(ours - 3, 30) and share >= least_share
            assert set(on_the_cpu) <= {"QuantizeLinear", "DequantizeLinear"}

    run(check, brights=[None])


def shell(line):
    subprocess.run(line, shell=True, check=True)


def documented(heading, **names):
    """Runs the example under a heading of the docs on the set "calib". Gives its variables."""
    page = _page_with(f"# {heading}\n")
    for section in ("From Python", heading):
        exec(re.search(rf"(?s)# {re.escape(section)}\n.*?```python\n(.*?)```", page)[1], names)
    return names


def example_with(words):
    """The one Python example in the docs that holds these words."""
    examples = re.findall(r"(?s)```python\n(.*?)```", _page_with(words))
    (example,) = (text for text in examples if words in text)
    return example


def _page_with(words):
    pages = (path.read_text() for path in sorted((ROOT / "docs").rglob("*.md")))
    return next((page for page in pages if words in page), None) or sys.exit(
        f"No page has {words!r}"
    )


@contextlib.contextmanager
def watching(owner, method, what):
    """Lets a tool's method work as usual, and collects `what(its arguments)` from each call."""
    real, seen = getattr(owner, method), []

    def watched(*arguments, **options):
        seen.append(what(*arguments, **options))
        return real(*arguments, **options)

    with mock.patch.object(owner, method, watched):
        yield seen


def watching_onnxruntime():
    from onnxruntime import InferenceSession

    def feed(session, output_names, input_feed, *rest, **options):
        return {name: np.array(array) for name, array in input_feed.items()}

    return watching(InferenceSession, "run", feed)


def expect(what, found, expected, tolerance=1e-4):
    print(f"CHECK   {what}: found {found:.5f}, expected {expected:.5f}", flush=True)
    assert abs(found - expected) <= tolerance


def expect_arrivals(what, batches, samples, times=1):
    """Each sample is in the batches that often. Tools also run made-up data, to trace a model."""
    seen = [row for batch in batches for row in np.asarray(batch)]
    counts = [sum(np.allclose(row, sample, atol=1e-5) for row in seen) for sample in samples]
    print(f"CHECK   {what}: the samples arrived {counts} times", flush=True)
    assert counts == [times] * len(samples)
