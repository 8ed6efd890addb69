import os
import subprocess
import sys
from pathlib import Path

import pytest
from drawing import write_photos

from calibprep.cli import COMMANDS
from calibprep.recipes.presets import PRESETS


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_and_loads_nothing_heavy(name):
    command = [sys.executable, "-X", "importtime", "-m", "calibprep", name, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "\n  calibprep " in done.stdout
    assert "numpy" not in done.stderr and "PIL" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("biuld", "Did you mean 'build'"),
        ("build in", "-o/--output"),
        ("build in -o set", "size is not known"),
        ("build in -o set --sise 8", "Did you mean '--size'"),
        ("build in -o set --size 8by8", "WIDTHxHEIGHT"),
        ("build in -o set --size 0", "from 1 to 16,384"),
        ("build in -o set --size 8 --count 0", "count"),
        ("build in -o set --size 8 --count many", "'many'"),
        ("build in -o set --size 8 --count 2 --batch-size 3", "less than one batch of 3"),
        ("build in -o set --size 8 --batch-size 0", "batch size"),
        ("build in -o set --size 8 --seed -1", "seed"),
        ("build in -o set --size 8 --workers x", "--workers"),
        ("build in -o set --preset yolo", "Did you mean"),
        ("build in -o set --preset yolox --recipe r.json", "one of them"),
        ("build in -o set --recipe r.json", "no such recipe file"),
        ("build in -o in/000.jpg --size 8", "not a set"),
        ("validate nowhere", "no such file"),
        ("validate in --fit squash", "letterbox, stretch, crop"),
        ("match in/000.jpg t.npy", "no such file"),
        ("validate in --for tensorrt-ppm --size 416", "reads only 300x300"),
        ("relist nowhere", "no such folder"),
        ("build in -o set --size 8 --scale 1 --mean 0.485 0.456 0.406", "--mean 0.485,0.456,0.406"),
        ("validate in --std 0.2, 0.3, 0.4", "--std 0.2,0.3,0.4"),
        ("build in -o set --size 640 480", "--size 640x480"),
        ("build in -o set --size 8 --scale 1 --fill 1 --pad-value 0", "one of them"),
    ],
)
def test_a_mistaken_call_exits_with_2_and_says_why(cli, arguments, words):
    write_photos("in", 1)
    outcome = cli(arguments, status=2)
    assert words in outcome.err and outcome.out == ""
    assert not Path("set").exists()


def test_sources_and_options_mix_in_any_order(cli):
    write_photos("a", 1)
    write_photos("b", 2, first_seed=5)
    assert cli("build a --size 8 b -o set --scale 2/255 --mean -1,0,1 --json").json["count"] == 3


@pytest.mark.posix
def test_a_file_name_cannot_drive_the_terminal(cli):
    write_photos("in", 1)
    Path("in/\x1b[2J\u202e.jpg").touch()
    assert r"\x1b[2J\u202e.jpg: is empty" in cli("build in -o set --size 8").err


def test_a_failure_is_json_too(cli):
    outcome = cli("validate nowhere --json", status=2)
    assert outcome.json["ok"] is False and outcome.json["problems"][0]["file"] == "nowhere"


def test_presets_are_listed_with_what_they_do(cli):
    printed = cli("presets").out
    assert all(f"\n{name}: " in f"\n{printed}" for name in PRESETS)
    assert "top-left, padded with 114" in printed and "x86-64 only" in printed


def test_an_output_that_is_named_like_a_file_is_said_to_be_a_folder(photos, cli):
    assert "is a folder of PPM data" in cli("build", photos, "-o calib.npy --size 8").err


@pytest.mark.posix
def test_the_shell_gets_completions():
    settings = {"_CALIBPREP_COMPLETE": "complete_bash", "COMP_WORDS": "calibprep build --tile"}
    settings = {**os.environ, **settings, "COMP_CWORD": "2"}
    printed = subprocess.check_output([sys.executable, "-m", "calibprep"], env=settings, text=True)
    assert printed.split() == ["--tiles", "--tile-overlap"]


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_shows_no_type_for_a_flag_and_rare_options_last(cli, name):
    text = cli(name, "--help").out
    assert "--help" in text and "<bool>" not in text
    titles = [line for line in text.splitlines() if line.startswith(("╭", "┌", "+-"))]
    assert all("Rarely needed" not in title for title in titles[:-1])


def test_a_run_of_like_problems_is_one_line_and_json_has_them_all(cli):
    write_photos("in", 1)
    for number in range(5):
        Path(f"in/empty{number}.jpg").touch()
    (line,) = [line for line in cli("build in -o a --size 8").err.splitlines() if "empty" in line]
    assert "5 times" in line and "is empty" in line
    assert len(cli("build in -o b --size 8 --json").json["skipped"]) == 5
