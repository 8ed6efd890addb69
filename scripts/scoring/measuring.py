"""Makes, scores and judges one variant of a model at a time, and keeps every result on disk."""

import json
import os
import pickle
import random
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from scoring import metrics, npus, tools
from scoring.models import MODELS, imagenet_photos, open_session

import calibprep as cp
from calibprep.models.model import load_model
from calibprep.quantization.schemes import SCHEMES, Written
from calibprep.tensorrt.calibrating import simulation

CALIBRATION_PHOTOS = 32


class Variant(NamedTuple):
    """A model, as one tool makes it from one seed's photos."""

    model: str
    seed: int
    tool: str
    is_baseline: bool = False

    @property
    def is_ours(self):
        """Whether the code under test makes it."""
        return self.tool in tools.OURS and not self.is_baseline

    @property
    def is_cache(self):
        return self.tool.startswith("calibrate")

    @property
    def title(self):
        return f"baseline {self.tool}" if self.is_baseline else self.tool


class Bench(NamedTuple):
    """Where the test data lies, and where results are kept.

    What depends on the code under test is kept apart, under `runs/NAME` in the cache.
    """

    data: Path
    exported: Path
    cache: Path
    run: str = "current"
    baseline: Path | None = None  # a checkout of the release to compare with
    most_photos: int | None = None  # in a vendor's tool, as simulators are slow
    python: str = sys.executable  # which makes the variants
    count: int | None = None  # so many ImageNet photos calibrate, and all of a model's are scored

    def model_file(self, model):
        if MODELS[model].made_from:
            other, change = MODELS[model].made_from
            if not (path := _made(self.cache / model) / f"{model}.onnx").exists():
                onnx.save(change(onnx.load(self.model_file(other))), path)
            return path
        shipped = self.data / f"models/{model}.onnx"
        return shipped if shipped.exists() else self.exported / shipped.name

    def file_of(self, variant, suffix, is_of_this_run):
        top = self.cache / "runs" / self.run if is_of_this_run else self.cache
        name = re.sub(r"\W+", "-", variant.title)
        return _made(top / variant.model / f"seed-{variant.seed}") / f"{name}{suffix}"

    def output_of(self, variant):
        return self.file_of(variant, ".cache" if variant.is_cache else ".onnx", variant.is_ours)

    def tools_file(self, variant):
        """The file that a vendor's tool loads."""
        own = self.output_of(variant).with_suffix(".xml")  # OpenVINO's
        return own if own.exists() else self.output_of(variant)

    def photos(self, model):
        return MODELS[model].kind.photos(self.data, _made(self.cache / model / "photos"))

    def split(self, model, seed):
        """The photos that calibrate, and those of all other scenes, which are scored."""
        photos = pool = self.photos(model)
        if self.count:
            return random.Random(seed).sample(imagenet_photos(self.data, None), self.count), photos
        if others := MODELS[model].kind.calibration_photos:
            scored = {photo.scene for photo in photos}
            pool = [photo for photo in others(self.data, None) if photo.scene not in scored]
        scenes = sorted({photo.scene for photo in pool})
        random.Random(seed).shuffle(scenes)
        chosen = sorted(pool, key=lambda photo: scenes.index(photo.scene))[:CALIBRATION_PHOTOS]
        used = {photo.scene for photo in chosen}
        return chosen, [photo for photo in photos if photo.scene not in used]

    def seed_folder(self, model, seed):
        return _made(self.cache / model / f"seed-{seed}")

    def prepare(self, model, seeds):
        """What all variants of a model share: each seed's photos, and float's scores."""
        for seed in seeds:
            folder = self.seed_folder(model, seed)
            calibrating, scored = self.split(model, seed)
            if not (folder / "set").exists():
                (folder / "scored.txt").write_text("".join(f"{photo.path}\n" for photo in scored))
                paths = [photo.path for photo in calibrating]
                cp.build(paths, folder / "set", MODELS[model].recipe, count=len(paths))
            self.float_scores(model, seed)

    def float_answers(self, model):
        def run():
            photos = self.photos(model)
            answers = MODELS[model].answers(open_session(self.model_file(model)), photos)
            return {photo.path.name: answer for photo, answer in zip(photos, answers, strict=True)}

        return _kept(_made(self.cache / model) / "float.pickle", run)

    def float_scores(self, model, seed):
        path = self.seed_folder(model, seed) / "float.scores.pickle"
        return _kept(path, lambda: self.scores(model, seed))

    def scores(self, model, seed, session=None):
        """Each metric on the photos, and then on their resamples. Without a session, float's."""
        photos = self.split(model, seed)[1]
        return self.scores_of(model, photos, session and MODELS[model].answers(session, photos))

    def scores_of(self, model, photos, answers=None):
        by_name = self.float_answers(model)
        float_answers = [by_name[photo.path.name] for photo in photos]
        weights = metrics.bootstrap_weights(len(photos))
        return {
            name: metric(answers or float_answers, float_answers, photos, weights)
            for name, metric in MODELS[model].kind.metrics.items()
        }

    def session(self, variant):
        output = self.output_of(variant)
        if not variant.is_cache:
            return open_session(output, is_simulation="--for" in variant.tool)
        simulated = simulation(self.model_file(variant.model), _scales_in(output))
        return open_session(simulated.SerializeToString(), is_simulation=True)

    def make(self, variant):
        """The tool's cost, and what it says of its result."""
        output = self.output_of(variant)

        def run():
            data = self.seed_folder(variant.model, variant.seed) / "set"
            code = self.baseline if variant.is_baseline else Path(cp.__file__).parent.parent
            arguments = [variant.tool, self.model_file(variant.model), data, output]
            process = subprocess.run(
                [self.python, "-m", "scoring.tools", *arguments],
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"PYTHONPATH": str(code)},
                capture_output=True,
                text=True,
            )
            if process.returncode:
                raise RuntimeError(f"exit status {process.returncode}\n{process.stderr[-2000:]}")
            return json.loads(process.stdout.splitlines()[-1])

        return _kept(output.with_suffix(".made.pickle"), run)

    def measure(self, variant):
        """The figures of `make`, every metric, and the points lost with their 95% interval."""
        made, model, seed = self.make(variant), variant.model, variant.seed
        # The code under test simulates every cache, also a baseline's.
        path = self.file_of(variant, ".scores.pickle", variant.is_ours or variant.is_cache)
        scores = _kept(path, lambda: self.scores(model, seed, self.session(variant)))
        return made | _figures(model, self.float_scores(model, seed), scores)

    def measure_in(self, tool, variant):
        """The figures of `measure` in a vendor's tool, and what that tool ran in INT8."""
        made, model, output = self.make(variant), variant.model, self.tools_file(variant)
        photos = self.split(model, variant.seed)[1][: self.most_photos]

        def run():
            lines = made["script"] if variant.is_ours else self._script_for(tool, variant)
            answers, share, on_the_cpu = npus.run_in(tool, output, lines, model, photos)
            scores = self.scores_of(model, photos), self.scores_of(model, photos, answers)
            return _figures(model, *scores) | {"INT8 share": share, "on the CPU": on_the_cpu}

        path = output.with_suffix(f".{tool}-{len(photos)}.pickle")
        return made | _kept(path, run) | {"photos": len(photos)}

    def _script_for(self, tool, variant):
        """The lines that `quantize` prints, for the model of the tool's own quantizer."""
        output = self.output_of(variant)
        graph = load_model(output).graph
        lines = SCHEMES[tool].script(Written(self.tools_file(variant), graph, None, None))
        # Only RKNN's lines have this setting: it quantizes as it builds.
        calibrating = f"do_quantization=True, dataset={str(output.with_suffix('.txt'))!r}"
        return [line.replace("do_quantization=False", calibrating) for line in lines]

    def judge(self, variant):
        """The figures of `measure`, and what `compare` says on the same photos without labels."""
        figures = self.measure(variant)

        def run():
            result = cp.compare(
                self.model_file(variant.model),
                self.output_of(variant),
                self.seed_folder(variant.model, variant.seed) / "scored.txt",
                recipe=MODELS[variant.model].recipe,
                task=MODELS[variant.model].task,
            )
            assert result.labelled is None
            causes = [reason for reason in result.reasons if reason.startswith("Cause")]
            return {"verdict": result.verdict, "agreement": result.agreement, "causes": causes}

        return figures | _kept(self.file_of(variant, ".judged.pickle", is_of_this_run=True), run)


def _figures(model, float_scores, scores):
    """Every metric, and the points lost by the first, with their 95% interval."""
    metric, *_ = scores
    losses = float_scores[metric] - scores[metric]
    if not MODELS[model].kind.has_labels:
        losses = -losses
    low, high = np.percentile(losses[1:], [2.5, 97.5])
    found = {name: values[0] for name, values in scores.items()}
    return found | {"loss": losses[0], "least loss": low, "most loss": high}


def _scales_in(cache):
    pairs = (line.rsplit(": ", 1) for line in cache.read_text().splitlines()[1:])
    return {name: struct.unpack(">f", bytes.fromhex(bits.zfill(8)))[0] for name, bits in pairs}


def _made(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _kept(path, compute):
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(compute()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())
