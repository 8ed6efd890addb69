"""How each tool is told to end a model early, before scores and coordinates are joined."""

from collections.abc import Callable
from typing import NamedTuple

from calibprep.models import heads
from calibprep.models.model import Model
from calibprep.problems import Problem, warning
from calibprep.system.shell import shell_path, shell_word


class Cut(NamedTuple):
    model: str
    inputs: list[str]
    tensors: list[str]
    nodes: list[str]  # those that make the tensors


def head_warnings(model: Model, in_its_words: Callable[[Cut], str]) -> list[Problem]:
    if model.format != "onnx" or model.structure.is_quantized:
        return []
    graph = model.structure
    if not (joins := heads.mixing_joins(graph)):
        return []
    tensors = heads.ends_before(graph, joins)
    nodes = list(dict.fromkeys(graph.producers[name].name for name in tensors))
    cut = Cut(str(model), list(graph.inputs), tensors, nodes)
    message = (
        f"joins scores from 0 to 1 with coordinates in {joins[0]!r}. If the tool gives them one "
        "INT8 scale, the scores are rounded away"
    )
    hint = (
        "Cut the head off, and compute it in float in your program. `calibprep compare` takes the "
        f"cut model. To cut it, use {in_its_words(cut)}"
    )
    return [warning("mixed-output", str(model), message, hint)]


def with_onnx(cut: Cut) -> str:
    """For any tool, as this writes a new file."""
    return f"`onnx.utils.extract_model({cut.model!r}, 'cut.onnx', {cut.inputs}, {cut.tensors})`"


def hailo(cut: Cut) -> str:
    return f"`hailo parser onnx {shell_path(cut.model)} --end-node-names {_words(cut.nodes)}`"


def rknn(cut: Cut) -> str:
    return f"`rknn.load_onnx(model={cut.model!r}, outputs={cut.tensors})`"


def onnx2tf(cut: Cut) -> str:
    return f"onnx2tf's `-onimc {_words(cut.tensors)}`"


def qnn(cut: Cut) -> str:
    return f"qnn-onnx-converter's `{_words(cut.tensors, '--out_node ')}`"


def qairt(cut: Cut) -> str:
    return f"qairt-converter's `{_words(cut.tensors, '--out_tensor_node ')}`"


def tpu_mlir(cut: Cut) -> str:
    return f"model_transform's `--output_names {shell_word(','.join(cut.tensors))}`"


def _words(names: list[str], flag: str = "") -> str:
    return " ".join(flag + shell_word(name) for name in names)
