"""Each small input under cases/ in the test data gives the result that its case.json states."""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from drawing import manifest_of, sources_of
from PIL import Image

from calibprep.cli import run

P0_TO_P2 = ["p0.jpg", "p1.jpg", "p2.jpg"]
PARTS = ["p0_parts_1.png", "p1_parts_1.png", "p2_parts_1.png"]
ON_ARM = platform.machine() == "aarch64"
RED, GREEN = (200, 40, 40), (40, 200, 40)

# For each case: the exit status, words that are said, and the file names that the set is made of.
EXPECTED = {
    "annotations-in-zip-category": (0, "", ["p2.jpg"]),
    "annotations-one-folder-down": (0, "", P0_TO_P2),
    "coco-gbk": (1, "encoding", None),
    "ds-analytics-as-recipe": (2, "names no model and no preprocessing", None),
    "ds-preprocess-scale": (0, "", P0_TO_P2),
    "folder-nas-recycle": (0, "", P0_TO_P2),
    "folder-unsupported-pictures": (0, "3 pictures passed over", ["overview.png"]),
    "hf-processor-config": (0, "", P0_TO_P2),
    "hf-rtdetr-do-pad": (0, "", P0_TO_P2),
    "list-boxes": (0, "", P0_TO_P2),
    "list-csv-names": (0, "", P0_TO_P2),
    "masks-labelme-label-png": (0, "label.png", 2 * ["img.png"] + 2 * ["label_viz.png"]),
    "masks-labelme-voc-drawn": (0, "AnnotationsVisualization", P0_TO_P2),
    "masks-seg-suffix": (0, "masks-ignored", sorted(P0_TO_P2 + PARTS)),
    "match-arm-opencv": (0, "at most 0.000" if ON_ARM else "differs by up to 1 pixel level", None),
    "message-darknet-data": (0, "", P0_TO_P2),
    "message-inferserver": (2, "nvinferserver", None),
    "message-video-no-frames": (1, "cut short", None),
    "message-yaml-no-valid": (0, "train is used", P0_TO_P2),
    "validate-jpeg-ignored": (1, "p1.jpg", None),
    "validate-jpeg-list": (0, "Checked 3", None),
    "validate-qnn-header-line": (1, "line 2", None),
    "validate-rknn-two-inputs": (0, "Checked 2", None),
    "video-3gp": (0, "", [f"clip.3gp#00000{n}" for n in range(4)]),
    "video-bt709-old-av": (0, "", ["clip.mp4#000000"]),
    "video-full-range-old-av": (0, "", ["clip.mkv#000000"]),
    "video-hdr-no-warning": (0, "not tone-mapped", ["clip.mov#000000"]),
    "video-mirrored": (0, "", ["clip.mp4#000000"]),
    "video-mjpeg-one-frame": (0, "", [f"cam.mjpeg#00000{n}" for n in range(4)]),
    "voc-split": (0, "", ["p1.jpg", "p2.jpg"]),
    "yaml-class-folders": (0, "", None),
    "yaml-repo-v5": (0, "datasets/birds/images/val", P0_TO_P2),
    "yaml-repo-wrong-images": (0, "datasets/pens/images", [*P0_TO_P2, "p3.jpg"]),
}


def shows(*colours):
    frame = Image.open("out/000000.ppm")
    return all(np.allclose(frame.getpixel(at), colour, atol=3) for at, colour in colours)


def recipe_has(**fields):
    return fields.items() <= manifest_of("out")["recipe"].items()


FURTHER = {
    "annotations-one-folder-down": lambda said: "Visualization" not in str(sources_of("out")),
    "ds-preprocess-scale": lambda said: 0.5 < np.load("out/000000.npy").max() <= 1,
    "hf-processor-config": lambda said: recipe_has(
        width=32, height=32, fit="crop", filter="bicubic", mean=[0.5] * 3, std=[0.5] * 3
    ),
    "hf-rtdetr-do-pad": lambda said: recipe_has(
        width=40, height=24, fit="stretch", scale=1 / 255, mean=[0] * 3
    ),
    "list-csv-names": lambda said: "missing-file" not in said,
    "masks-labelme-label-png": lambda said: "*_viz.png" in said.partition("--exclude")[2],
    "masks-seg-suffix": lambda said: "*_parts_1.png" in said.partition("--exclude")[2],
    "masks-labelme-voc-drawn": lambda said: all("JPEGImages/" in n for n in sources_of("out")),
    "match-arm-opencv": lambda said: "preset  ultralytics" in said and "320x320" in said,
    "message-inferserver": lambda said: "JSON" not in said,
    "validate-qnn-header-line": lambda said: "line 1" not in said,
    "validate-rknn-two-inputs": lambda said: "missing-file" not in said,
    "video-bt709-old-av": lambda said: shows(((8, 8), RED), ((88, 8), GREEN)),
    "video-full-range-old-av": lambda said: shows(((8, 8), RED), ((8, 56), (20, 20, 20))),
    "video-mirrored": lambda said: shows(((8, 8), GREEN), ((88, 8), RED)),
    "yaml-class-folders": lambda said: sorted(n[:4] for n in sources_of("out")) == ["ant/", "bee/"],
}


def test_every_case_has_an_expected_result(data):
    assert {path.parent.name for path in data.glob("cases/*/case.json")} == set(EXPECTED)


@pytest.mark.parametrize("case", EXPECTED)
def test_a_case(data, case, capsys, monkeypatch):
    folder = data / "cases" / case
    command = json.loads((folder / "case.json").read_bytes())["command"]
    monkeypatch.chdir(folder if command[0] == "match" else shutil.copytree(folder, "copy"))
    status, words, files = EXPECTED[case]
    found = run(command)
    said = "".join(capsys.readouterr())
    assert found == status and words in said, said
    if files:
        assert sorted(Path(name).name for name in sources_of("out")) == files
    if case in FURTHER:
        assert FURTHER[case](said), said
