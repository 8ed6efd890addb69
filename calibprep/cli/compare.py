"""`calibprep compare` and `calibprep tasks`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

from calibprep.cli import terminal
from calibprep.cli.judging import JudgingFlags, OutputFlags, findings_lines, run_and_show
from calibprep.cli.options import CompareDataFlags, Text, argument, common, rare

if TYPE_CHECKING:
    from calibprep.evaluation.findings import Findings


def compare(
    *,
    float_model: Annotated[str, argument("FLOAT", "An ONNX or TFLite file.")],
    int8: Annotated[
        str, argument("INT8", "Another such file, FILE.py:FUNCTION, or a folder of saved outputs.")
    ],
    data: Annotated[list[str], argument("DATA", "A set, or photos with or without labels.")],
    report: Annotated[
        Text, common("--report", "PAGE.html", "Write a page with the worst photos.")
    ] = None,
    judging: JudgingFlags,
    samples: CompareDataFlags,
    no_saturation: Annotated[
        bool, rare("--no-saturation", None, "Judge as on Arm or an NPU, which do not saturate.")
    ] = False,
    output: OutputFlags,
) -> int:
    """Say what an INT8 model has lost against its float model, whoever made it.

    It compares their answers, and with labels it gives the points of mAP or top-1 that are lost.

    \b
     calibprep compare float.onnx int8.onnx coco/ --preset yolov8
     calibprep compare float.onnx outputs/ set/ --labels coco/ --max-loss 1
    """
    import calibprep as cp

    def lines(result: "Findings") -> Iterator[str]:
        yield from findings_lines(result)
        if report:
            yield f"Wrote {report}"

    given = data if len(data) > 1 else data[0]
    job = partial(cp.compare, float_model, int8, given, report=report, no_saturation=no_saturation)
    return run_and_show(job, samples, judging, output, lines)


def tasks() -> int:
    """List the ways in which a model's outputs can be decoded.

    Most are recognised. Name one where `compare` or `quantize` cannot tell:

    \b
     calibprep compare float.onnx int8.onnx set/ --task yolox
    """
    from calibprep.evaluation.answers import KEYS
    from calibprep.evaluation.tasks import TASKS

    for name, row in TASKS.items():
        terminal.say(f"{name}: {row.about}", f"  {row.outputs}")
    terminal.say(
        "",
        "N is the number of candidates, and C that of the classes.",
        "For any other model, --decode FILE.py:FUNCTION gets one sample's outputs, and returns",
        f"a dict with some of the keys {', '.join(KEYS)}.",
    )
    return 0
