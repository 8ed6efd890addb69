"""Measures the tables in docs/accuracy.md, on Linux.

python scripts/accuracy.py peers|tensorrt|thresholds|mistakes PHOTOS MODEL.onnx ...

PHOTOS is COCO's `images` folder, with `annotations/instances.json` beside it. A model is known by
its file's name: see scoring/tasks.py. For each seed, 32 photos calibrate and the others are scored.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scoring import cache_simulation, damage, tools
from scoring.tasks import TASKS, outputs, session

import calibprep as cp
from calibprep.evaluation.signal import worst_db
from calibprep.evaluation.verdict import verdict_of

FOR_TENSORRT = [name for name in tools.TOOLS if "tensorrt" in name or "calibrate" in name]
FOR_PROCESSORS = [name for name in tools.TOOLS if name not in FOR_TENSORRT]


class Run(NamedTuple):
    """One model with one seed's photos."""

    model: Path
    seed: int
    photos: list[Path]
    work: Path

    @property
    def set(self):
        return self.work / f"{self.model.stem}-{self.seed}"

    def stored(self, kind, photo):
        return self.work / f"{self.model.stem}-{photo.stem}-{kind}.npy"

    def written_by(self, tool):
        return Path(f"{self.set}-{list(tools.TOOLS).index(tool)}.onnx")

    def score(self, running):
        """On the photos that are not in the set. Without a session, the float model's own."""
        used = {i["source"] for i in json.loads((self.set / "manifest.json").read_text())["images"]}
        photos = [photo for photo in self.photos if photo.name not in used]
        found = exact = np.concatenate([np.load(self.stored("out", photo)) for photo in photos])
        if running:
            found = np.concatenate(
                [outputs(running, np.load(self.stored("in", p))) for p in photos]
            )
        return TASKS[self.model.stem].score(found, exact, photos)


def store_float_outputs(run, photos):
    running = session(run.model)
    for photo in photos:
        tensors = np.stack(TASKS[run.model.stem].tensors(photo))
        np.save(run.stored("in", photo), tensors)
        np.save(run.stored("out", photo), outputs(running, tensors))


def with_tool(run, tool):
    if tool == "float":
        return [(run, tool, {"score": run.score(None)})]
    output = run.written_by(tool)
    command = [sys.executable, tools.__file__, tool, run.model, run.set, output]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        return [(run, tool, {"remark": f"failed: {process.stderr[-200:]!r}"})]
    if tool.startswith("calibrate"):
        simulation = cache_simulation.simulated(run.model, output).SerializeToString()
        running = session(simulation, disable_quant_qdq="1")
    else:
        running = session(output, disable_quant_qdq=str(int(tool in FOR_TENSORRT)))
    return [
        (run, tool, {"score": run.score(running), **json.loads(process.stdout.splitlines()[-1])})
    ]


def with_damage(run, table):
    tensors, rows = cp.BatchStream(run.set, 32)[0], []
    if table == "mistakes":
        recipe, file = TASKS[run.model.stem].recipe, Path(f"{run.set}.npy")
        models = [
            (n, m, {"remark": r}) for n, m, r in damage.mistaken(run.model, tensors, recipe, file)
        ]
    else:
        models = (
            (name, model, {"column SNR": worst_db(found), "remark": verdict_of(found)})
            for name, model, found in damage.graded(run.model, tensors)
        )
    for name, model, figures in models:
        running = session(model.SerializeToString(), x64quantprecision="1")
        rows.append((run, name, {"score": run.score(running), **figures}))
    return rows


def time_over_floats(run, tool):
    """The ratio of median processor times, over 15 rounds in which the two take turns."""
    sessions = [session(run.model), session(run.written_by(tool))]
    tensors, times = np.load(run.stored("in", run.photos[0]))[:1], np.zeros((16, 2))
    for round_, which in np.ndindex(times.shape):
        start = time.thread_time()
        outputs(sessions[which], tensors)
        times[round_, which] = time.thread_time() - start
    exact, rough = np.median(times[1:], axis=0)
    return rough / exact


def take_one_core(cores):
    os.sched_setaffinity(0, {cores.get()})


def measure(table, runs, chosen):
    context, usable = get_context("spawn"), os.sched_getaffinity(0)
    cores = context.SimpleQueue()
    for core in usable:
        cores.put(core)
    with context.Pool(len(usable), take_one_core, [cores]) as pool:
        shares = [runs[0].photos[start :: len(usable)] for start in range(len(usable))]
        pool.starmap(store_float_outputs, product([r for r in runs if r.seed == 0], shares), 1)
        if table in ("thresholds", "mistakes"):
            results = pool.starmap(with_damage, product(runs, [table]), 1)
        else:
            names = FOR_PROCESSORS if table == "peers" else FOR_TENSORRT
            names = ["float", *(name for name in names if not chosen or name in chosen)]
            results = pool.starmap(with_tool, product(runs, names), 1)
    rows = [row for result in results for row in result]
    for run, tool, figures in rows:  # only now is the machine quiet
        if tool in FOR_PROCESSORS and "score" in figures:
            figures["time"] = time_over_floats(run, tool)
    return rows


def show(rows):
    table = {}
    for run, name, figures in rows:
        for column, value in figures.items():
            table.setdefault((run.model.stem, name), {}).setdefault(column, []).append(value)
    for names, columns in table.items():
        cells = [
            "; ".join(dict.fromkeys(values))
            if column == "remark"
            else f"{column} {np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"
            for column, values in columns.items()
        ]
        print("|", " | ".join([*names, *cells]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["peers", "tensorrt", "thresholds", "mistakes"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tool", action="append", choices=tools.TOOLS, help="only these")
    given = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as work:
        photos = sorted(given.photos.iterdir())[:532]
        runs = [Run(m, s, photos, Path(work)) for m in given.models for s in range(given.seeds)]
        for run in runs:
            cp.build(given.photos, run.set, TASKS[run.model.stem].recipe, count=32, seed=run.seed)
        show(measure(given.table, runs, given.tool))


if __name__ == "__main__":
    main()
