"""Times calibprep as a whole process, in turn with its peers, on any folder of JPEG photos.

It needs Linux and opencv-python-headless, and prints Markdown. The other peers in bench/peers.py
(libvips, mogrify) are timed with --more-peers. On two cores a run takes about 15 minutes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import median
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HELPERS = ROOT / "scripts/bench"
PYTHON = sys.executable
CALIBPREP = [PYTHON, "-m", "calibprep"]
STREAM = "import calibprep, sys\nfor batch in calibprep.BatchStream(sys.argv[1]): pass"
YOLOX_BATCHES = "--preset yolox --format npy --batch-size 8"


class Program(NamedTuple):
    words: list
    package: Path = ROOT  # the checkout whose calibprep it imports
    times_itself: bool = False  # it prints its seconds, which leave out its imports


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    printed: str


class Bench:
    def __init__(self, given):
        self.given, self.work = given, given.work
        self.output = self.work / "output"

    def corpus(self, kind, count):
        folder = self.work / f"{kind}-{count}"
        if not folder.exists():
            self.run(
                Program([PYTHON, HELPERS / "corpus.py", self.given.photos, folder, kind, count])
            )
        return folder

    def warmed(self, kind, count):
        """The corpus, read once so that no program pays for the disk."""
        folder = self.corpus(kind, count)
        for path in folder.iterdir():
            path.read_bytes()
        return folder

    def build(self, source, options):
        return [*CALIBPREP, "build", source, "-o", self.output, *options.split()]

    def keep_output(self, folder):
        """The next run would delete it."""
        shutil.rmtree(folder, ignore_errors=True)
        self.output.rename(folder)

    def releases(self, words, **fields):
        """The same words for this checkout and for the baseline."""
        programs = {"calibprep": Program(words, **fields)}
        if self.given.baseline:
            programs["baseline"] = Program(words, self.given.baseline, **fields)
        return programs

    def against_peers(self, work, source, side, kind, options, peers):
        programs = self.releases(self.build(source, f"--size {side} --format {kind} {options}"))
        for peer in [*peers, *self.given.more_peers]:
            words = [PYTHON, HELPERS / "peers.py", peer, source, self.output, side, kind]
            programs[peer] = Program(words)
        self.time(work, programs)

    def time(self, work, programs, most_runs=sys.maxsize):
        """A row for each program, against the first."""
        results = {name: [] for name in programs}
        turns = deque(programs)
        for _ in range(min(self.given.runs, most_runs)):
            for name in turns:
                results[name].append(self.run(programs[name]))
            turns.rotate()  # a program's time depends on the memory that the one before has freed
        first = None
        for name, runs in results.items():
            times = [run.seconds for run in runs]
            seconds, cpu = median(times), median(run.cpu_seconds for run in runs)
            ratio = f"{first / seconds:.2f}" if first else ""
            spread = f"{min(times):.2f} to {max(times):.2f}" if runs[1:] else "one run"
            memory = max(run.megabytes for run in runs)
            cells = [f"{seconds:.2f}", spread, f"{cpu:.2f}", f"{memory:,.0f}", ratio]
            print(f"| {' | '.join(['' if first else work, name, *cells])} |", flush=True)
            first = first or seconds

    def run(self, program):
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        settings = {**os.environ, "PYTHONPATH": str(program.package), "ORT_DISABLE_TELEMETRY": "1"}
        words = [str(word) for word in program.words]
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            start = time.perf_counter()
            process = subprocess.Popen(words, stdout=out, stderr=err, cwd=self.work, env=settings)
            summed = peak_with_workers(process.pid)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            out.seek(0)
            err.seek(0)
            if status:
                sys.exit(f"{' '.join(words)} failed:\n{err.read().decode()}")
            printed = out.read().decode()
        seconds = float(printed) if program.times_itself else seconds
        peak = max(summed, usage.ru_maxrss * 1024)
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6, printed)


def peak_with_workers(pid):
    """Waits for the process to end. It looks seldom, as looking slows the process down."""
    peak, next_look = 0, time.monotonic()
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() > next_look:
            peak, next_look = max(peak, shared_out_bytes(pid)), time.monotonic() + 0.4
        time.sleep(0.005)
    return peak


def shared_out_bytes(pid):
    """The memory of a process and its children, with each shared page counted once."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    except OSError:
        return 0
    return (int(own[1]) * 1024 if own else 0) + sum(map(shared_out_bytes, children))


def start(bench):
    source = bench.warmed("copies", 512)
    bench.time("`--help`", bench.releases([*CALIBPREP, "--help"]))
    bench.time("2 photos", bench.releases(bench.build(source, "--size 300 --count 2")))


def ppm(bench):
    for count, peers in {512: ["pillow"], 1024: [], 2048: ["pillow-draft"]}.items():
        work = f"{count:,} photos to 300x300 PPM"
        bench.against_peers(work, bench.warmed("copies", count), 300, "ppm", "--count all", peers)


def opencv(bench):
    work, options = "1,024 photos with `opencv-linear`", "--count all --filter opencv-linear"
    bench.against_peers(work, bench.warmed("copies", 1024), 300, "ppm", options, ["opencv"])


def npy(bench):
    source, options = bench.warmed("copies", 512), "--preset ultralytics"
    bench.against_peers("512 photos to 640x640 float32", source, 640, "npy", options, ["opencv"])
    for options in (YOLOX_BATCHES, f"{YOLOX_BATCHES} --layout nhwc"):
        bench.time(f"512 photos, `{options}`", bench.releases(bench.build(source, options)))


def large(bench):
    work = "96 twelve-megapixel photos to 640x640 PPM"
    bench.against_peers(work, bench.warmed("large", 96), 640, "ppm", "", ["pillow-draft"])


def from_images(bench):
    words = [PYTHON, HELPERS / "streaming.py", bench.warmed("copies", 1024)]
    programs = bench.releases([*words, "calibprep"], times_itself=True)
    programs["a bare loop"] = Program([*words, "loop"], times_itself=True)
    bench.time("`from_images`: 1,024 photos as 320x320 floats", programs)


def large_inputs(bench):
    annotations = bench.corpus("coco", 118_287) / "instances_train2017.json"
    folder = bench.corpus("links", 1_000_000)
    # Into the system's cache, but not our memory: a child's peak starts from its parent's.
    for command in (["cat", annotations], ["ls", "-f", folder]):
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    options = "--size 300 --keep-duplicates"
    sources = {"a COCO file of train2017's size": annotations, "1,000,000 files": folder}
    for work, source in sources.items():
        bench.time(f"512 from {work}", bench.releases(bench.build(source, options)))
    options = "--size 192x256 --boxes aspect --category person --count 2000 --keep-duplicates"
    crops = Program(bench.build(annotations, options))
    bench.time("2,000 person crops from that COCO file", {"calibprep": crops}, most_runs=1)


def memory(bench):
    source, kept = bench.warmed("copies", 1280), bench.work / "kept"
    options = "--size 416 --scale 1/255 --format npy --batch-size 8"
    for count in (128, 1280):
        words = bench.build(source, f"{options} --count {count}")
        bench.time(f"{count:,} photos to 416x416 float32", bench.releases(words))
    bench.run(Program(words))
    bench.keep_output(kept)
    bench.time("streaming those 1,280", bench.releases([PYTHON, "-c", STREAM, kept]))
    convert = Program([*CALIBPREP, "convert", kept, "-o", bench.output, "--for", "modelopt"])
    bench.time("converting those 1,280 for ModelOpt", {"calibprep": convert}, most_runs=1)
    shutil.rmtree(kept)


def compare(bench):
    for place, (name, options) in enumerate(bench.given.detector):
        model, source = Path(name).resolve(), bench.warmed("copies", 5000)
        int8, sample = bench.work / "int8.onnx", bench.work / "sample"
        quantize = [*CALIBPREP, "quantize", model, bench.given.photos, "-o", int8]
        bench.run(Program([*quantize, *options.split()]))
        bench.run(Program(bench.build(source, f"{options} --format npy --count 1")))
        bench.keep_output(sample)
        ours = [*CALIBPREP, "compare", model, int8, source, *options.split(), "--count"]
        bare = [PYTHON, HELPERS / "inference.py", model, int8, *sample.glob("*.npy"), 500]
        programs = bench.releases([*ours, 500])
        programs["bare inference"] = Program(bare, times_itself=True)
        bench.time(f"`compare`: {model.stem}, 500 photos", programs)
        if place == 0:  # one is enough to show how memory grows
            many = {"calibprep": Program([*ours, 5000])}
            bench.time(f"`compare`: {model.stem}, 5,000 photos", many, most_runs=1)


def serial(bench):
    """Amdahl's law, from the CPU time of each part of a build."""
    words = bench.build(bench.warmed("copies", 2048), "--size 300 --count all --quiet")
    program = Program([PYTHON, HELPERS / "serial.py", *words[len(CALIBPREP) :], "--workers", 2])
    parts = json.loads(bench.run(program).printed)
    print("\nCPU seconds for 2,048 photos to 300x300 PPM:", end=" ")
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in parts.items()))
    alone, shared_out = parts["start"] + parts["finish"], parts["parent"] + parts["workers"]
    for cores in (2, 4, 8, 16):
        seconds = alone + max(parts["parent"], shared_out / cores)
        speed_up = (alone + shared_out) / seconds
        print(f"- calculated for {cores} cores: {seconds:.2f} s, {speed_up:.1f} times one core")


def main():
    rows = [start, ppm, opencv, npy, large, from_images, large_inputs, memory, compare, serial]
    by_name = {row.__name__: row for row in rows}

    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=path)
    parser.add_argument("--work", type=path, required=True, help="keeps the inputs, about 3 GB")
    parser.add_argument("--baseline", type=path, help="a checkout of an earlier release")
    parser.add_argument(
        "--detector",
        nargs=2,
        action="append",
        default=[],
        metavar=("MODEL", "OPTIONS"),
        help="for `compare`: a float ONNX model, and its recipe as one quoted text. Repeatable.",
    )
    parser.add_argument("--more-peers", nargs="+", default=[], help="libvips, mogrify or floor")
    parser.add_argument("--rows", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(given)
    print(
        "| Work | Program | Seconds | Range | CPU seconds | MB | Ours / its |\n" + "|---" * 7 + "|"
    )
    for name in given.rows:
        by_name[name](bench)
    shutil.rmtree(bench.output, ignore_errors=True)


if __name__ == "__main__":
    main()
