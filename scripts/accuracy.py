"""Measures what INT8 models lose, with scoring of its own, and prints Markdown. For Linux.

quantizers  `quantize` and `calibrate`, beside ONNX Runtime's best setting and NNCF
verdicts    what `compare` says without labels, beside the true loss
mistakes    what a mistake in the calibration data costs, and what `validate` says of it
counts      what 4 to 500 calibration photos give, with `quantize` and with min-max ranges
rknn, qnn, openvino
            `quantize --for` that tool, run in it, beside its own quantizer. Use a Python that has
            the tool: check_quantizers.py makes those of the first two.

For each seed, 32 photos calibrate and the others are scored. Every result is kept in the cache, so
a run can be stopped and taken up again. After a change of calibprep, give --run a new name.
"""

import argparse
import os
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scoring import npus, tools
from scoring.measuring import Bench, Variant
from scoring.models import ENLARGER, MODELS

import calibprep as cp

JUDGED_MODELS = "yolo11n fastestdet yolox_nano mobilenet_v1 efficientnet_lite0 ppocr4_rec".split()
# These get more variants, among them some with one branch damaged.
OTHER_KINDS = "yolo11n_seg yolo11n_pose deeplabv3_mnv2 yolo11n_tags rlfn_x4 rtmonodepth_s".split()
NPU_MODELS = "yolo11n yolo11n_pose yolox_nano efficientnet_lite0 deeplabv3_mnv2".split()
JUDGED_TOOLS = [  # with the seed
    ("quantize", 0),
    ("quantize", 1),
    ("NNCF", 0),
    ("NNCF", 1),
    ("ONNX Runtime, per channel", 0),
    ("ONNX Runtime, layers only, percentile", 0),
    *((name, 0) for name in tools.DAMAGE),
]
FOR_OTHER_KINDS = [
    ("quantize", 0),
    ("quantize --float-layers 0", 0),
    ("NNCF", 0),
    ("ONNX Runtime, per channel", 0),
    ("ONNX Runtime, layers only", 0),
    *((name, 0) for name in tools.DAMAGE | tools.MORE_DAMAGE),
]
COUNTS = [4, 16, 64, 500]
VERDICTS = ["sound", "doubtful", "broken", "cannot tell"]


def quantizers(bench, models, seeds, chosen, measure):
    rows = {
        model: [Variant(model, 0, tool) for tool in chosen or ["quantize", "calibrate"]]
        for model in models
    }
    for model in models if bench.baseline else ():
        rows[model] += [row._replace(is_baseline=True) for row in rows[model]]
    if not chosen:
        tried = measure([Variant(model, 0, tool) for model in models for tool in tools.ONNXRUNTIME])
        for model in models:
            settings = [variant for variant in tried if variant.model == model]
            rows[model] += sorted(settings, key=lambda variant: tried[variant]["loss"])[:1]
            rows[model].append(Variant(model, 0, "NNCF"))

    def with_seeds(row):
        return [row._replace(seed=seed) for seed in seeds]

    found = measure([variant for m in models for row in rows[m] for variant in with_seeds(row)])
    seconds = {}
    for model in models:
        metrics = list(MODELS[model].kind.metrics)
        floats = [bench.float_scores(model, seed) for seed in seeds]
        lines = [["float", *(spread([each[name][0] for each in floats]) for name in metrics)]]
        for row in rows[model]:
            runs = [found.get(variant) for variant in with_seeds(row)]
            if not all(runs):
                lines.append([row.title, "failed"])
                continue
            seconds[model, row.title] = np.mean([run["CPU s"] for run in runs])
            lines.append([row.title, *quantizer_cells(runs, metrics)])
        costs = ["Verdicts", "In float", "CPU s", "Peak MB"]
        print_table([MODELS[model].title, *metrics, "Lost", *costs], lines)
    timed = [m for m in models if (m, "quantize") in seconds and (m, "NNCF") in seconds]
    if ratios := [seconds[model, "quantize"] / seconds[model, "NNCF"] for model in timed]:
        print(
            f"`quantize` takes {np.median(ratios):.2f} times NNCF's CPU time at the median "
            f"({min(ratios):.2f} to {max(ratios):.2f})."
        )


def quantizer_cells(runs, metrics):
    def column(name):
        return [run[name] for run in runs if name in run]

    shares = column("float share")
    return [
        *(spread(column(name)) for name in [*metrics, "loss"]),
        ", ".join(column("verdict")),
        f"{np.mean(shares):.0%}" if shares else "",
        f"{np.mean(column('CPU s')):.0f}",
        f"{max(column('peak MB')):,.0f}",
    ]


def verdicts(bench, models, seeds, chosen, measure):
    variants = [
        Variant(model, seed, tool)
        for model in models
        for tool, seed in (FOR_OTHER_KINDS if model in OTHER_KINDS else JUDGED_TOOLS)
        if seed in seeds and (not chosen or tool in chosen)
    ]
    found = measure(variants, bench.judge)
    lines = [
        [
            MODELS[variant.model].title,
            f"{variant.title}, seed {variant.seed}",
            loss_with_interval(figures),
            "" if figures["agreement"] is None else f"{figures['agreement']:.1%}",
            figures["verdict"],
            " ".join(figures["causes"]),
        ]
        for variant, figures in found.items()
    ]
    print_table(["Model", "Variant", "Lost (95% interval)", "Agreement", "Verdict", ""], lines)
    # Half a decibel counts as two points. Depth has no labels here, and so no true loss.
    in_points = [
        each | {key: 4 * each[key] for key in ("loss", "least loss")}
        if MODELS[variant.model].kind is ENLARGER
        else each
        for variant, each in found.items()
        if MODELS[variant.model].kind.has_labels
    ]
    print_table(["True loss", "Variants", *VERDICTS], verdict_counts(in_points))


def verdict_counts(judged):
    groups = {
        "under 0.5": [each for each in judged if each["loss"] < 0.5],
        "under 1": [each for each in judged if each["loss"] < 1],
        "over 2, with 95% confidence": [each for each in judged if each["least loss"] > 2],
        "any": list(judged),
    }
    return [
        [name, len(group), *(sum(each["verdict"] == word for each in group) for word in VERDICTS)]
        for name, group in groups.items()
    ]


def mistakes(bench, models, seeds, chosen, measure):
    names = [tools.WITHOUT_MISTAKE, *(chosen or tools.MISTAKES)]
    found = measure([Variant(model, 0, name) for model in models for name in names])
    lines = []
    for variant, figures in found.items():
        model = MODELS[variant.model]
        if variant.tool == tools.WITHOUT_MISTAKE:
            mistake, data = "none", bench.seed_folder(variant.model, 0) / "set"
        else:
            mistake, data = variant.tool, bench.output_of(variant).with_suffix(".npy")
        codes = {problem.code for problem in cp.validate(data, recipe=model.recipe).problems}
        metric, *_ = model.kind.metrics
        score, said = f"{figures[metric]:.1f}", ", ".join(f"`{code}`" for code in sorted(codes))
        lines.append([model.title, mistake, score, loss_with_interval(figures), said])
    print_table(["Model", "Mistake", "Score", "Lost (95% interval)", "`validate` says"], lines)


def counts(bench, models, seeds, chosen, measure):
    names, columns = chosen or ["quantize", tools.WITHOUT_MISTAKE], []
    rows = [(model, name) for model in models for name in names]
    for count in COUNTS:
        own = bench._replace(cache=bench.cache / f"count-{count}", count=count)
        draws = seeds if count < COUNTS[-1] else seeds[:1]  # the last takes every photo
        for model in models:
            own.prepare(model, draws)
        variants = [Variant(model, seed, name) for model, name in rows for seed in draws]
        found = measure(variants, own.measure)
        losses = [[found[v]["loss"] for v in found if (v.model, v.tool) == row] for row in rows]
        columns.append([spread(each) if each else "failed" for each in losses])
    titles = [(MODELS[model].title, name) for model, name in rows]
    lines = [[*title, *cells] for title, *cells in zip(titles, *columns, strict=True)]
    print_table(["Model", "Tool", *map(str, COUNTS)], lines)


def in_tool(tool, bench, models, seeds, chosen, measure):
    names = chosen or [f"quantize --for {tool}", npus.DEFAULTS[tool]]
    variants = [Variant(model, seed, name) for model in models for name in names for seed in seeds]
    found = measure(variants, partial(bench.measure_in, tool))
    lines = [
        [
            MODELS[variant.model].title,
            f"{variant.title}, seed {variant.seed}",
            figures["photos"],
            loss_with_interval(figures),
            f"{figures['INT8 share']:.0%}",
            figures.get("verdict", ""),
            ", ".join(figures["on the CPU"]),
        ]
        for variant, figures in found.items()
    ]
    head = ["Model", "Variant", "Photos", "Lost (95% interval)", "In INT8", "Verdict", "On the CPU"]
    print_table(head, lines)
    if tool == "openvino" and not chosen:
        openvino_times(bench, models, names)


def openvino_times(bench, models, names):
    lines, ratios = [], []
    for model in models:
        paths = [bench.tools_file(Variant(model, 0, name)) for name in names]
        batch = cp.BatchStream(bench.seed_folder(model, 0) / "set")[0]
        times = npus.openvino_milliseconds([bench.model_file(model), *paths], batch)
        ratios.append(times[1] / times[2])
        lines.append([MODELS[model].title, *(f"{ms:.2f}" for ms in times), f"{ratios[-1]:.2f}"])
    print_table(["CPU ms", "Float", *names, "Ours over NNCF's"], lines)
    print(f"At the median, our model takes {np.median(ratios):.2f} times the time of NNCF's.")


def spread(values):
    """The mean of the seeds, with their range."""
    mean, least, most = (f"{pick(values):.2f}" for pick in (np.mean, min, max))
    return mean if least == most else f"{mean} ({least} to {most})"


def loss_with_interval(figures):
    return f"{figures['loss']:.2f} ({figures['least loss']:.1f} to {figures['most loss']:.1f})"


def print_table(head, lines):
    print("|", " | ".join(head), "|")
    print("|---" * len(head) + "|")
    for cells in lines:
        print("|", " | ".join([*map(str, cells), *[""] * (len(head) - len(cells))]), "|")
    print()


def attempt(job, variant):
    """None if it fails, so that one failure does not cost the other rows."""
    name = f"{variant.model}, seed {variant.seed}, {variant.title}"
    try:
        figures = job(variant)
    except Exception as cause:
        print(f"{name}: FAILED: {cause!r}".replace("\\n", "\n"), file=sys.stderr)
        return None
    print(f"{name}: lost {loss_with_interval(figures)}", file=sys.stderr)
    return figures


TABLES = {  # with the models that each has by default
    "quantizers": (quantizers, list(MODELS)),
    "verdicts": (verdicts, JUDGED_MODELS + OTHER_KINDS),
    "mistakes": (mistakes, ["resnet18", "yolo11n"]),
    "counts": (counts, ["yolo11n", "yolox_nano"]),
    **{tool: (partial(in_tool, tool), NPU_MODELS) for tool in npus.DEFAULTS},
}


def parsed(arguments):
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("table", choices=TABLES)
    add("data", type=path, help="the folder of test data")
    add("--cache", type=path, required=True, help="the folder for models and results")
    add("--exported", type=path, default="models", help="the folder that export_models.py wrote")
    add("--baseline", type=path, help="a checkout of an earlier release, for some more rows")
    add("--run", default="current", help="the name under which this code's results are kept")
    add("--model", action="append", choices=MODELS, help="only these")
    add("--tool", action="append", choices=tools.TOOLS, metavar="TOOL", help="only these")
    add("--seeds", type=int, default=3)
    add("--photos", type=int, help="the most that a vendor's tool is scored on")
    add("--python", default=sys.executable, help="the one that quantizes, as RKNN's onnx is old")
    add("--jobs", type=int, default=2, help="processes, each with one thread")
    return parser.parse_args(arguments)


def main(arguments=None):
    given = parsed(arguments)
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    bench = Bench(given.data, given.exported, given.cache, given.run, given.baseline)
    bench = bench._replace(most_photos=given.photos, python=given.python)
    table, usual_models = TABLES[given.table]
    models, seeds, failed = given.model or usual_models, range(given.seeds), []
    if missing := [str(file) for file in map(bench.model_file, models) if not file.exists()]:
        sys.exit(f"Not found: {', '.join(missing)}. Check the test data and --exported.")
    with get_context("spawn").Pool(given.jobs, tools.use_one_thread) as pool:

        def measure(variants, job=bench.measure):
            results = pool.map(partial(attempt, job), variants, chunksize=1)
            found = {v: figures for v, figures in zip(variants, results, strict=True) if figures}
            failed.extend(variant for variant in variants if variant not in found)
            return found

        pool.map(partial(bench.prepare, seeds=seeds), models, chunksize=1)
        table(bench, models, seeds, given.tool, measure)
    return f"{len(failed)} variants failed." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
