import io
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from drawing import (
    ROOT,
    codes,
    contents,
    manifest_of,
    picture,
    ppm_bytes,
    save,
    sources_of,
    write_photos,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from prompt import words_of

import calibprep as cp
from calibprep.sets import inventory
from calibprep.system.shell import shell_path

PIXELS = picture(0, 12, 10)
GOOD = ppm_bytes(PIXELS)


def png():
    out = io.BytesIO()
    Image.fromarray(PIXELS).save(out, "PNG")
    return out.getvalue()


def folder_of(count, side=(12, 10)):
    Path("in").mkdir()
    for n in range(count):
        Path(f"in/{n:06d}.ppm").write_bytes(ppm_bytes(picture(n + 1, *side)))


def repair(cli, outcome):
    """Runs the command that ends the output, and gives its set."""
    words = words_of(outcome.out.splitlines()[-1])
    cli(words[1:])
    return words[words.index("-o") + 1]


@pytest.mark.parametrize(
    ("data", "code", "verdict"),
    [
        (ppm_bytes(picture(0, 13, 10)), "oversized", "unsafe"),
        (ppm_bytes(picture(0, 10, 12)), "wrong-size", "unsafe"),
        (b"P6\n0 0\n255\n", "zero-size", "invalid"),
        (ppm_bytes(PIXELS, b"P6\n#\xff\n%d %d\n255\n"), "header-comment", "unsafe"),
        (ppm_bytes(PIXELS, b"P6\n%d %d\n#c\n255\n"), "header-comment", "unsafe"),
        (ppm_bytes(PIXELS // 3, b"P6\n%d %d\n100\n"), "bad-maxval", "unsafe"),
        (ppm_bytes(PIXELS.astype(">u2"), b"P6\n%d %d\n65535\n"), "bad-maxval", "unsafe"),
        (ppm_bytes(PIXELS[..., 0], b"P5\n%d %d\n255\n"), "not-p6", "unsafe"),
        (b"P3\n1 1\n255\n1 2 3\n", "not-p6", "unsafe"),
        (png(), "not-p6", "invalid"),
        (b"", "not-p6", "invalid"),
        (b"P6\n-1 5\n255\n", "bad-header", "invalid"),
        (GOOD[:-1], "short-data", "invalid"),
        (GOOD + GOOD, "surplus-data", "unsafe"),
        (ppm_bytes(PIXELS, b"P6\r\n%d %d\r\n255\r\n"), "surplus-data", "invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_of_a_ppm_with_its_verdict(data, code, verdict):
    folder_of(2)
    Path("in/bad.ppm").write_bytes(data)
    result = cp.validate("in")
    (problem,) = result.problems
    assert (result.ok, problem.file, problem.code) == (False, "bad.ppm", code)
    assert verdict in problem.message


def test_the_size_is_the_asked_one_or_else_the_commonest(cli):
    folder_of(3)
    assert "12x10 (the commonest size)" in cli("validate in").out
    assert len(cp.validate("in", width=12, height=12).problems) == 3
    assert cli("validate in --size 12x10 --json").json == {
        "ok": True,
        "problems": [],
        "repair": None,
    }


def test_a_lists_missing_repeated_and_unlisted_entries():
    folder_of(3)
    Path("in/list.txt").write_text("000000\n000001.ppm\n000000\n000009\n")
    found = [(p.severity, p.code, p.file) for p in cp.validate("in").problems]
    assert found == [
        ("error", "missing-file", "000009.ppm"),
        ("warning", "repeated-entry", "000000.ppm"),
        ("warning", "unlisted", "000002.ppm"),
    ]


@pytest.mark.parametrize(
    ("listing", "expected", "shown"),
    [
        (b"000000\n000001\n", [], ""),
        (b"000000\r\n000001\r\n", ["list-cr"], r"'000000\r'"),
        (b"\xef\xbb\xbf000000\n000001\n", ["list-bom"], r"\xef\xbb\xbf"),
        (b"000000\n\n000001\n", ["list-blank-line"], "line 2"),
        (b"000000.ppm\n000001\n", ["list-name-length", "list-suffix"], "10 bytes long"),
        (b"000000\xe2\x80\x8b\n000001\n", ["list-name-length"], r"\u200b"),
        ("000000\n000001\n".encode("utf-16"), ["list-encoding"], "UTF-16"),
        (None, ["missing-list"], "list.txt"),
    ],
)
def test_the_ssd_samples_list_rules(cli, listing, expected, shown):
    folder_of(2, (300, 300))
    if listing:
        Path("in/list.txt").write_bytes(listing)
    assert cp.validate("in").problems == []
    assert codes(cp.validate("in", target="tensorrt-ppm").problems) == ["few-images", *expected]
    outcome = cli("validate in --for tensorrt-ppm", status=1 if expected else 0)
    assert shown in outcome.out
    if expected:
        cli("validate --for tensorrt-ppm", repair(cli, outcome))


def test_our_own_set_is_held_to_its_manifest(photos, cli):
    cli(
        "build",
        photos,
        "-o set --preset yolox --size 16 --format npy --batch-size 2 --count 6 --seed 5",
    )
    sound = contents("set")
    Path("set/000000.npy").write_bytes(sound["000000.npy"][:-3] + b"\1" + sound["000000.npy"][-2:])
    Path("set/000001.npy").unlink()
    shutil.copy("set/000002.npy", "set/stray.npy")
    found = [(problem.code, problem.file) for problem in cp.validate("set").problems]
    assert sorted(found) == [
        ("checksum-mismatch", "000000.npy"),
        ("missing-file", "000001.npy"),
        ("unlisted", "stray.npy"),
    ]
    command = cli("validate set --json", status=1).json["repair"]
    cli(words_of(command.replace("SOURCE", shell_path(photos)))[1:])
    assert contents("set-fixed") == sound


def test_our_own_set_is_held_to_another_recipe(photos, cli):
    cli("build", photos, "-o set --size 32 --scale 1/255 --format npy")
    assert "padding-colour" in cli("validate set --preset ultralytics --size 32").out
    assert "values pixel * 1/255, expected pixel" in cli("validate set --scale 1", status=1).out
    assert "expected 640x640" not in cli("validate set --size 32").out


@pytest.mark.slow
def test_thousands_of_like_findings_are_grouped(cli):
    Path("in").mkdir()
    for n in range(2000):
        Path(f"in/{n}.ppm").write_bytes(GOOD)
    outcome = cli("validate in --size 30", status=1)
    assert len(outcome.out.splitlines()) < 20 and "2,000 times" in outcome.out
    problems = cli("validate in --size 30 --json", status=1).json["problems"]
    assert len(problems) == 2000
    assert list(problems[0]) == ["code", "severity", "file", "message", "hint"]


def test_the_sample_folder_is_repaired_and_left_as_it_was(cli):
    folder = shutil.copytree(ROOT / "sample_data/broken_ppm", Path("-it's $(broken)"))
    before = contents(folder)
    fixed = repair(cli, cli("validate", [f"./{folder}"], status=1))
    assert cp.validate(fixed).problems == [] and len(sources_of(fixed)) == 6
    assert contents(folder) == before


def test_a_folder_converted_in_place_is_repaired_from_its_originals(cli):
    for n in range(3):
        save(picture(n), f"in/{n}.jpg")
        save(picture(n, 30, 20), f"in/{n}.ppm")
    fixed = repair(cli, cli("validate in --size 30", status=1))
    assert sorted(sources_of(fixed)) == ["0.jpg", "1.jpg", "2.jpg"]


def test_a_folder_of_photos_is_pointed_to_build(photos, cli):
    assert "calibprep build" in cli("validate", photos, status=1).out


def test_what_mogrify_makes_of_coco(real_photos, program, cli):
    os.mkdir("in")
    options = ["-path", "in", "-format", "ppm", "-resize", "300x300"]
    subprocess.run([program("mogrify"), *options, *real_photos], check=True)
    commented = {f"{path.stem}.ppm" for path in real_photos if "comment" in Image.open(path).info}
    unusable = commented | {
        p.name for p in Path("in").iterdir() if Image.open(p).size != (300, 300)
    }
    problems = cli("validate in --size 300x300 --json", status=1).json["problems"]
    assert {problem["file"] for problem in problems} == unusable and len(unusable) == 122
    assert {p["file"] for p in problems if p["code"] == "header-comment"} == commented
    assert len(commented) == 7
    fixed = repair(cli, cli("validate in --size 300x300", status=1))
    cli("validate --for tensorrt-ppm", fixed)
    assert len(sources_of(fixed)) == 123


def test_the_repair_keeps_to_a_list_that_chooses(cli):
    folder_of(3)
    Path("in/list.txt").write_text("000000\n000002\n")
    assert sorted(sources_of(repair(cli, cli("validate in --size 20", status=1)))) == [
        "000000.ppm",
        "000002.ppm",
    ]


def test_the_repair_of_our_set_chooses_the_same_images(cli):
    source = ROOT / "sample_data/coco"
    cli("build", source, "-o set --size 8 --category car --select balanced --count 5 --keep-blank")
    sound = contents("set")
    Path("set/000001.ppm").unlink()
    command = cli("validate set --json", status=1).json["repair"]
    cli(words_of(command.replace("SOURCE", shell_path(source)))[1:])
    assert contents("set-fixed") == sound


def test_files_in_subfolders_are_not_passed_over_in_silence():
    folder_of(1)
    save(PIXELS, "in/more/a.ppm")
    (problem,) = cp.validate("in").problems
    assert "more/a.ppm" in problem.message


@pytest.mark.parametrize(
    ("built", "asked", "expected"),
    [
        ("", "--preset letterbox", []),
        ("--preset torchvision", "--dtype float32", []),
        ("--preset torchvision", "--channels gray", ["recipe-mismatch"]),
        ("--scale 1", "--preset letterbox", []),
        ("--scale 1", "--dtype float16", ["recipe-mismatch"]),
        ("--dtype uint8", "--dtype float32", ["no-values"]),
    ],
)
def test_only_what_is_stated_is_held_against_our_set(photos, cli, built, asked, expected):
    cli("build", photos, "-o set --size 16", built)
    problems = cli("validate set --json", asked, status=int(bool(expected))).json["problems"]
    assert sorted({problem["code"] for problem in problems}) == expected


def test_photos_are_checked_as_the_tools_that_read_them_need(cli):
    for seed in range(3):
        save(picture(seed, 40 + 2 * (seed == 2), 30), f"in/{seed}.jpg")
    Path("list.txt").write_text("in/0.jpg\nin/1.jpg\nin/2.jpg\n", newline="\n")
    assert "Checked 3 images" in cli("validate list.txt --for rknn").out
    Path("in/2.jpg").write_bytes(Path("in/2.jpg").read_bytes()[:-200])
    assert "[damaged] in/2.jpg" in cli("validate list.txt --for rknn", status=1).out
    save(picture(2, 40, 30), "in/2.jpg")
    save(picture(3, 40, 30), "in/3.png")
    assert cp.validate("in").problems == []
    Path("in/1.jpg").write_bytes(Path("in/1.jpg").read_bytes()[:-200])
    assert [(p.code, p.file) for p in cp.validate("in").problems] == [("damaged", "1.jpg")]
    assert len(sources_of(repair(cli, cli("validate in", status=1)))) == 3


def test_lines_with_several_inputs_and_qualcomms_header_lines():
    for seed in range(2):
        save(picture(seed, 12, 10), f"{seed}.png")
        np.save(f"side{seed}.npy", np.float32([[seed, 2, 3]]))
        np.float32(picture(seed, 12, 10) / 255).tofile(f"{seed}.bin.raw")
    Path("rknn.txt").write_text("0.png side0.npy\n1.png side1.npy\n", newline="\n")
    assert codes(cp.validate("rknn.txt", target="rknn").problems) == ["few-images"]
    np.save("side1.npy", np.float32([[np.nan, 2, 3]]))
    assert "not-finite" in codes(cp.validate("rknn.txt", target="rknn").problems)
    Path("side1.npy").unlink()
    assert "missing-file" in codes(cp.validate("rknn.txt", target="rknn").problems)
    paths = "".join(f"x:={Path(f'{seed}.bin.raw').resolve()}\n" for seed in range(2))
    Path("qnn.txt").write_text(f"#layer one\n%out other\n{paths}", newline="\n")
    assert codes(cp.validate("qnn.txt", width=12, height=10, target="qnn").problems) == [
        "few-images"
    ]


def test_strict_fails_on_a_warning(photos, cli):
    cli("build", photos, "-o set --size 8")
    cli("validate set --strict")
    cli("validate set --batch-size 5")
    assert cli("validate set --batch-size 5 --strict --json", status=1).json["ok"] is False
    assert not cp.validate("set", batch_size=5, strict=True)


def test_validate_and_report_read_each_byte_once(photos, cli, monkeypatch):
    cli("build", photos, "-o set --size 64 --scale 1 --format npy --batch-size 4")
    read = []

    class Counting(io.FileIO):
        def close(self):
            read.append(0 if self.closed else self.tell())
            super().close()

    monkeypatch.setattr(
        inventory, "open_regular", lambda path: (Counting(path), os.path.getsize(path))
    )
    monkeypatch.delattr("calibprep.validation.file_checksum")
    for command in ("validate set", "report set -o r.html"):
        read.clear()
        cli(command)
        assert 0 < sum(read) - 12 * 3 * 64 * 64 * 4 < 1000  # the headers


@settings(max_examples=60)
@given(
    output=st.sampled_from(
        [
            "",
            "--format npy",
            "--format png",
            "--for hailo",
            "--for qnn",
            "--for modelopt",
            "--for ncnn",
        ]
    ),
    choice=st.sampled_from(
        [
            "",
            "--keep-blank",
            "--keep-blank --keep-duplicates",
            "--count 3 --seed 4",
            "--tiles 50x40 --count 7",
            "--exclude 001*",
        ]
    ),
    damage=st.sampled_from(["none", "cut", "flip", "delete", "list", "no list", "no manifest"]),
    asked=st.sampled_from(
        ["", "--size 24", "--scale 1/255", "--batch-size 2", "--for rknn", "--for onnx2tf"]
    ),
)
def test_the_repair_commands_set_always_passes(cli, output, choice, damage, asked):
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(Path(name).name)
        source, built = write_photos(folder / "in", 5), folder / "set"
        save(np.zeros((40, 50, 3), np.uint8), source / "black.png")
        cli("build", source, "-o", built, "--size 16 --scale 1", output, choice)
        first = built / manifest_of(built)["files"][0]["name"]
        data = first.read_bytes()
        if damage == "flip":
            first.write_bytes(data[:-20] + bytes([data[-20] ^ 64]) + data[-19:])
        if damage == "cut":
            first.write_bytes(data[:-20])
        if damage == "no manifest":  # and so no checksum: the cut must reach a PNG's pixels
            first.write_bytes(data[:-60])
        if damage == "list":
            (built / "list.txt").write_bytes(
                (built / "list.txt").read_bytes().replace(b"\n", b"\r\n")
            )
        removed = {
            "delete": first,
            "no list": built / "list.txt",
            "no manifest": built / "manifest.json",
        }
        if damage in removed:
            removed[damage].unlink()
        if damage == "no manifest" and first.suffix == ".raw":
            asked += "" if "--size" in asked else " --size 16"
        found = json.loads(cli("validate --json", built, asked, status=None).out)
        command = found["repair"]
        assert bool(command) != found["ok"]
        # Without its list, or with CR LF in it, a set is still fine for some tools.
        assert command or damage in ("none", "list", "no list")
        if command:
            command = (
                command.replace("SOURCE", shell_path(source))
                .replace("--preset NAME", "--scale 1")
                .replace("WxH", "16")
            )
            words = words_of(command)
            cli(words[1:])
            cli("validate", Path(words[words.index("-o") + 1]) if "-o" in words else built, asked)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--layout nhwc --dtype float32", []),
        ("--layout nchw", ["wrong-layout"]),
        ("--channels gray", ["wrong-shape"]),
        ("--dtype float16", ["wrong-dtype"]),
    ],
)
def test_a_transforms_set_is_held_to_the_stated_form(photos, cli, options, expected):
    cp.build(photos, "set", lambda image: np.float32(image.resize((40, 32))) / 255)
    found = cli("validate set --json --scale 1/255", options, status=len(expected)).json
    assert [problem["code"] for problem in found["problems"]] == expected


def test_a_transform_that_reshapes_gets_a_warning(photos):
    cp.build(photos, "set", lambda image: np.float32(image.resize((40, 32))).reshape(3, 32, 40))
    (problem,) = cp.validate("set").problems
    assert (problem.code, problem.severity) == ("wrong-layout", "warning")


def test_small_matrices_beside_an_image_are_not_audited_as_photos():
    turns = np.zeros((4, 6, 3, 3), "f4")
    cp.convert([{"x": picture(seed), "turns": turns[seed]} for seed in range(4)], "set")
    assert cp.validate("set").problems == []


@pytest.mark.parametrize(("made", "asked"), [("onnx2tf", "modelopt"), ("modelopt", "onnx2tf")])
def test_only_some_tools_read_several_inputs_from_an_npz(made, asked):
    images = [np.float32(picture(seed)) for seed in range(4)]
    cp.convert([{"left": image, "right": image} for image in images], "set", target=made)
    assert codes(cp.validate("set", target=asked).problems) == ["wrong-format"]


def test_files_that_a_list_does_not_name_do_not_decide_its_size():
    for seed in range(5):
        folder, side = ("a", 64) if seed < 2 else ("b", 32)
        save(picture(seed, side, side), f"{folder}/{seed}.png")
    Path("mine.txt").write_bytes(b"a/0.png\na/1.png\n")
    assert cp.validate("mine.txt").ok
    for stray in Path("b").iterdir():
        stray.rename(Path("a", stray.name))
    faulty = {p.file for p in cp.validate("mine.txt").problems if p.severity == "error"}
    assert faulty == {"a/2.png", "a/3.png", "a/4.png"}


def test_a_tflite_file_is_called_a_model():
    Path("m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(40))
    (problem,) = cp.validate("m.tflite").problems
    assert "is a model" in problem.message and "--model" in problem.hint
