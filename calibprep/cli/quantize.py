"""`calibprep quantize`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import judging, terminal
from calibprep.cli.judging import Judging, Model, Set, accuracy
from calibprep.cli.options import Json, NamedRecipe, Quiet, Strict, output

if TYPE_CHECKING:
    from calibprep.quantization.quantizing import Quantized

_METHODS = "How ranges are found: squared-error (default), minmax, percentile or entropy."
_BITS = "8 (default), or 7 for x86 processors without VNNI."


def quantize(
    *,
    model: Model,
    path: Set,
    written: Annotated[str, output("-o --output", "INT8.onnx", "The model to write.")],
    target: Annotated[
        str, output("--for", "RUNTIME", "What will run it: onnxruntime (default) or tensorrt.")
    ] = "onnxruntime",
    method: Annotated[str, accuracy("--method", "NAME", _METHODS)] = "squared-error",
    weight_bits: Annotated[int, accuracy("--weight-bits", "8|7", _BITS)] = 8,
    options: Judging,
    strict: Strict = False,
    json: Json = False,
    quiet: Quiet = False,
    preprocessing: NamedRecipe,
) -> int:
    """Make an INT8 ONNX model, and say whether it has kept its accuracy.

    The verdict is sound, doubtful, broken or "cannot tell", and needs no labels.
    --preset or --recipe is needed only for a set that has no values of its own.

    \b
     calibprep quantize net.onnx calib -o int8.onnx --check photos/
     calibprep quantize net.onnx calib -o int8.onnx --for tensorrt --exclude '/head/*'
    """
    import calibprep as cp

    job = partial(
        cp.quantize,
        model,
        path,
        written,
        target=target,
        method=method,
        weight_bits=weight_bits,
    )
    result = judging.run(job, model, options, preprocessing, json, quiet)
    if result is None:
        return 1
    if not json and not quiet:
        terminal.say(f"Wrote {written}", *_summary(result))
    facts = {"sqnr_db": result.sqnr_db, "top1_agreement": result.top1_agreement}
    return judging.finish(result, facts if json else None, strict)


def _summary(result: "Quantized") -> Iterator[str]:
    yield from judging.layer_lines(result)
    sizes = (
        f"  {result.int8_bytes / 1e6:.2f} MB, against {result.float_bytes / 1e6:.2f} MB in float"
    )
    if result.int8_ms is None or result.float_ms is None:
        yield f"{sizes}. The weights become 8 bits in the engine, and only it can be timed."
        yield from judging.verdict_lines(result, "INT8, simulated on this processor,")
    else:
        yield sizes
        yield (
            f"  {result.int8_ms:.3g} ms, against {result.float_ms:.3g} ms in float, "
            "on one thread of this machine"
        )
        if result.int8_ms > result.float_ms:
            yield "  INT8 is slower than float here. Time both on the device before you choose."
        yield from judging.verdict_lines(result, "INT8")
    for versions, command in result.trtexec.items():
        yield f"To build the engine with TensorRT {versions}, run this in the model's folder:"
        yield f"  {command}"
