"""`calibprep calibrate`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import judging, terminal
from calibprep.cli.judging import Judging, Model, Set, accuracy
from calibprep.cli.options import Json, NamedRecipe, Quiet, Strict, output
from calibprep.problems.wording import counted, some

if TYPE_CHECKING:
    from calibprep.tensorrt.calibrating import Calibrated

_VERSION = "The board's TensorRT, such as 8.5.2: see `dpkg -l | grep libnvinfer`. Required."
_METHODS = "How ranges are found: entropy (default), percentile or minmax."


def calibrate(
    *,
    model: Model,
    path: Set,
    written: Annotated[str, output("-o --output", "MODEL.cache", "The cache to write.")],
    tensorrt: Annotated[str | None, output("--tensorrt", "VERSION", _VERSION)] = None,
    method: Annotated[str, accuracy("--method", "NAME", _METHODS)] = "entropy",
    options: Judging,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    preprocessing: NamedRecipe,
) -> int:
    """Write a TensorRT calibration cache, with no TensorRT and no GPU.

    The cache is for `trtexec --calib` and DeepStream, up to TensorRT 10. Give the very ONNX file
    that will go to the board. The verdict comes from a simulation of the cache's scales.

    \b
     calibprep calibrate net.onnx calib -o net.cache --tensorrt 8.5.2 --check photos/
    """
    import calibprep as cp
    from calibprep.models.model import load_model

    loaded = load_model(model)
    job = partial(cp.calibrate, loaded, path, written, tensorrt=tensorrt, method=method)
    result = judging.run(job, model, options, preprocessing, json, quiet)
    if result is None:
        return 1
    if not json and not quiet:
        terminal.say(f"Wrote {written}, with {counted(len(result.scales), 'scale')}")
        terminal.say(*_summary(result, loaded.files[1:]))
    return judging.finish(result, {"simulated": True} if json else None, strict)


def _summary(result: "Calibrated", weight_files: list[Path]) -> Iterator[str]:
    yield from judging.layer_lines(result)
    yield from judging.verdict_lines(result, "A simulation of these scales")
    yield "TensorRT has not yet loaded a cache from calibprep, so check the engine's accuracy."
    yield "On one test model, the ranges were a factor of 1.18 from TensorRT's own at the median."
    if weights := [str(path) for path in weight_files]:
        yield f"The model's weights are in {some(weights)}, which must go wherever it goes."
    yield "Copy the model and the cache into one folder on the board, and run this in it:"
    yield f"  {result.trtexec}"
    yield "Check the --calib path. If it is mistyped, trtexec calibrates on noise and says nothing."
    yield "For DeepStream, put both files beside the nvinfer config, and these under [property]:"
    yield from (f"  {line}" for line in result.nvinfer)
