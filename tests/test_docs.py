"""The commands and examples in the README and the docs, run as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from drawing import ROOT, contents, onnx_model

import calibprep as cp
from calibprep.problems.codes import MEANINGS
from calibprep.targets.table import TARGETS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# By name, as a reader of the manual leaves results in sample_data.
SAMPLE_FOLDERS = ("photos", "coco", "broken_ppm")


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", text_of(page))


def commands_of(page):
    lines = [line.strip() for block in blocks(page, "sh") for line in block.splitlines()]
    assert lines
    return lines


@pytest.fixture(autouse=True)
def in_sample_data(in_own_folder):
    for name in SAMPLE_FOLDERS:
        shutil.copytree(ROOT / "sample_data" / name, name)
    shutil.copy(ROOT / "sample_data/model.onnx", "model.onnx")


@pytest.fixture
def users_files():
    """Those that the manual asks its reader to bring."""
    shutil.copy("photos/02.jpg", "dog.jpg")
    np.save("tensor.npy", cp.Recipe.preset("yolov8", width=160, height=160).apply("dog.jpg"))
    Path("preprocess.py").write_text(blocks("docs/own-code.md", "python")[0])
    onnx_model("rtdetr.onnx", {"images": [1, 3, 64, 64], "orig_target_sizes": ("int64", [1, 2])})


@pytest.fixture
def run(cli):
    def run_lines(*lines):
        printed = ""
        for line in lines:
            program, *words = shlex.split(line, comments=True)
            assert program == "calibprep"
            printed += cli(words, status=1 if "# exits 1" in line else 0).out
        return printed

    return run_lines


def openings(text):
    """Each line's first words. Figures differ a little between processors and library versions."""
    lines = re.sub(r"\d+", "N", text).splitlines()
    return {" ".join(line.split()[:3]) for line in lines}


def test_the_readme_shows_what_its_commands_print(run):
    (session,) = blocks("README.md", "console")
    steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session.replace("\n\n", "\n"))
    assert steps
    for command, shown in steps:
        printed = run(command)
        assert openings(shown) - {"..."} <= openings(printed), printed


def test_the_readmes_table_of_commands(run, users_files):
    commands = re.findall(r"\| `(calibprep .+)` \|", text_of("README.md"))
    assert commands
    run(*commands)


def test_the_toy_detector_finds_the_drawn_things():
    recipe = cp.Recipe.preset("yolov8", width=160, height=160)
    assert cp.compare("model.onnx", "model.onnx", "coco", recipe=recipe).labelled.float > 40


@pytest.mark.parametrize("page", ["quantize", "npus", "quantizers", "recipes", "validation"])
def test_commands(page, run, users_files):
    run(*commands_of(f"docs/{page}.md"))


def test_the_guide_to_building(run):
    run(*commands_of("docs/build.md"))
    assert cp.BatchStream("crops").shape == (1, 3, 256, 192)
    assert contents("mixed_again") == contents("mixed")


def test_the_guide_to_tensorrt(run):
    for line in commands_of("docs/tensorrt.md"):
        if " outputs " in line:
            save_outputs_as_trtexec_does()
        run(line)


def save_outputs_as_trtexec_does():
    """ONNX Runtime stands in for the engine."""
    session = onnxruntime.InferenceSession("int8.onnx")
    Path("outputs").mkdir()
    for name in Path("check/list.txt").read_text().split():
        images = np.fromfile(Path("check", name), np.float32).reshape(1, 3, 160, 160)
        (values,) = session.run(None, {"images": images})
        dimensions = "x".join(map(str, values.shape))
        output = {"name": "output0", "dimensions": dimensions, "values": values.ravel().tolist()}
        Path("outputs", f"{name}.json").write_text(json.dumps([output]))


def test_the_commands_for_your_own_code(run, users_files):
    run(*commands_of("docs/own-code.md"))
    assert cp.BatchStream("equalized").shape == (1, 3, 96, 96)
    assert cp.BatchStream("calib_rtdetr")[0]["orig_target_sizes"].tolist() == [[640, 640]]


def test_the_pages_can_be_followed_in_one_folder():
    """A set is replaced only with --force."""
    guides = [block for page in PAGES[1:] for block in blocks(page, "sh")]
    commands = "".join([text_of("README.md"), *guides])
    names = re.findall(r"calibprep (?:build|convert) .*? -o (\w+)\b(?!.*--force)", commands)
    assert names and len(names) == len(set(names)), names


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/own-code.md"])
def test_python_examples(page):
    examples = [text for text in blocks(page, "python") if "import tensorrt" not in text]
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", text_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text_of(target).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_every_page_target_and_public_name_is_documented():
    readme, quantizers, python = map(text_of, ["README.md", "docs/quantizers.md", "docs/python.md"])
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in TARGETS if f"--for {name}`" not in quantizers] == []
    assert [name for name in cp.__all__ if f"cp.{name}" not in python] == ["__version__"]


def test_the_page_of_problem_codes_is_the_table():
    assert dict(re.findall(r"(?m)^\| `(.+?)` \| (.+) \|$", text_of("docs/problems.md"))) == MEANINGS


def test_the_sample_data_stays_small():
    assert sum(path.stat().st_size for path in Path().rglob("*.*")) < 1_000_000
