"""A model's head: where it joins scores with coordinates, and how it is cut off."""

from collections.abc import Collection, Mapping

from calibprep.models.graph import MOVING_TYPES, Graph, Node, copy_of, onnx
from calibprep.system.arrays import Array

COARSEST_FOR_SCORES = 0.1  # a step that leaves eleven values from 0 to 1
LEAST_COORDINATE = 10.0  # that the largest must exceed, before a step for them can harm scores

_SCORING_TYPES = ("Sigmoid", "Softmax")
# These hand on values of any of their inputs.
JOINING_TYPES = frozenset("Concat Max Min Scatter ScatterElements ScatterND Where".split())
# These hand on values of their first input. The others are places, counts or shapes.
_PICKING_TYPES = MOVING_TYPES | frozenset(
    "Cast Clip Compress Expand Gather GatherElements GatherND Pad Pow ReduceMax ReduceMean Sqrt "
    "Tile TopK".split()
)


def mixing_joins(graph: Graph) -> list[str]:
    """The tensors in which a head joins scores with coordinates.

    Coordinates have been multiplied up to pixels. A layer's raw offsets are small, and do no harm.
    """
    head, scores = graph.after_the_layers(), holding_scores(graph)
    products = [name for name in head - scores if _type_of_maker(graph, name) in ("Mul", "Exp")]
    scaled = graph.downstream(products, lambda node: True) - scores

    def is_coordinates(name: str) -> bool:
        if name in graph.weights and not graph.weights[name].external_data:
            return bool(graph.constant(name).max(initial=0) > LEAST_COORDINATE)
        return name in scaled

    return [
        node.output[0]
        for node in graph.nodes
        if node.op_type == "Concat"
        and node.output[0] in head & scores
        and any(map(is_coordinates, node.input))
    ]


def ends_before(graph: Graph, joins: Collection[str]) -> list[str]:
    """The outputs that a model should get in place of these joins: those of its last layers."""
    mixed = graph.downstream(joins, lambda node: True)
    outputs = mixed.intersection(graph.outputs)
    ends = _layer_outputs(graph)
    if not _values_behind(graph, outputs, ends).isdisjoint(graph.image_inputs):
        ends = graph.varying.keys() - mixed  # some part has passed no layer
    ends = (ends & _values_behind(graph, outputs, ends)) | (set(graph.outputs) - mixed)
    return [name for name in graph.varying if name in ends and name not in graph.inputs]


def head_of(graph: Graph) -> set[str]:
    """The last layers' outputs, and the values that are made of them."""
    reached = _values_behind(graph, graph.outputs, _layer_outputs(graph))
    return reached & graph.varying.keys() - graph.inputs.keys()


def is_whole_cut(graph: Graph, ends: set[str], input: str) -> bool:
    """Whether every way from this input to an output leads through one of the ends."""
    return input not in _values_behind(graph, graph.outputs, ends)


def remainder(graph: Graph, ends: Mapping[str, Array]) -> Graph:
    """The nodes that are left after a cut. They take such arrays beside the model's own inputs."""

    def is_left(node: Node) -> bool:
        return not ends.keys() >= set(node.output)

    needed, model, helper = (
        graph.upstream(graph.outputs, is_left),
        copy_of(graph.model),
        onnx().helper,
    )
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(n for n in graph.nodes if is_left(n) and needed.intersection(n.output))
    for name, array in ends.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    return Graph(model)


def _layer_outputs(graph: Graph) -> set[str]:
    """A layer that only weighs a softmax, as YOLO's does for a box's sides, is part of the head."""
    scores = holding_scores(graph)
    return {each.output[0] for each in graph.layers if not scores.issuperset(graph.operands(each))}


def _values_behind(graph: Graph, names: Collection[str], ends: set[str]) -> set[str]:
    """What these tensors' values are made of, back to the ends. A shape carries no values."""
    return graph.upstream(names, lambda n: n.op_type != "Shape" and not ends.issuperset(n.output))


def _type_of_maker(graph: Graph, name: str) -> str | None:
    return graph.producers[name].op_type if name in graph.producers else None


def holding_scores(graph: Graph) -> set[str]:
    """The tensors of which some values have come through a sigmoid or a softmax."""
    holding: set[str] = set()
    for node in graph.nodes:
        if _gives_scores(graph, node, holding):
            # TopK's second result is the places of the values.
            holding.update(node.output[:1] if node.op_type == "TopK" else node.output)
    return holding


def _gives_scores(graph: Graph, node: Node, holding: set[str]) -> bool:
    if node.op_type in JOINING_TYPES:
        return not holding.isdisjoint(node.input)
    if node.op_type in _PICKING_TYPES:
        return node.input[0] in holding
    if node.op_type == "Mul":  # of an object's score and its class's, or of a score and a mask
        others = [name for name in node.input if name not in holding]
        return len(others) < 2 and all(_is_mask(graph, name) for name in others)
    return node.op_type in _SCORING_TYPES


def _is_mask(graph: Graph, name: str) -> bool:
    """Whether a tensor is the outcome of a comparison, as numbers."""
    node = graph.producers.get(name)
    while node is not None and node.op_type in _PICKING_TYPES:
        node = graph.producers.get(node.input[0])
    return node is not None and node.op_type.startswith(("Greater", "Less"))
