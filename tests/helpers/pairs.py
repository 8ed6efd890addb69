"""Runs a float model and any second one, as `compare` does, but stops before the judging."""

from typing import NamedTuple

import numpy as np
from drawing import onnx_model

from calibprep.evaluation.causes import Case, input_range
from calibprep.evaluation.pairing import Pairing
from calibprep.models.model import load_model
from calibprep.runtimes import open_runner
from calibprep.sampling.regions import Origin
from calibprep.stream.samples import Batch


class Paired(NamedTuple):
    reference: list
    candidate: list
    notes: str
    problems: list

    def assert_equal(self, tolerance=0.0):
        assert self.reference
        for reference, candidate in zip(self.reference, self.candidate, strict=True):
            assert list(candidate) == list(reference)
            for name, values in reference.items():
                assert candidate[name].shape == values.shape
                np.testing.assert_allclose(candidate[name], values, rtol=0, atol=tolerance)


def random_images(count=12, shape=(3, 8, 8)):
    return np.random.default_rng(1).random((count, *shape), "f4")


def heads(path="float.onnx", batch_size=1):
    """Outputs that shapes cannot tell apart: two cubes, a map of a quarter their size, a row."""
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(8, 3, 1, 1)).astype("f4") for name in ("wb", "ws")}
    nodes = [
        ("Conv", ["images", "wb"], "/head/boxes", {}),
        ("Conv", ["images", "ws"], "scores", {}),
        ("MaxPool", ["scores"], "small", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("ReduceMax", ["scores"], "best", {"axes": [2, 3], "keepdims": 0}),
    ]
    outputs = ["/head/boxes", "scores", "small", "best"]
    return onnx_model(path, {"images": [batch_size, 3, 8, 8]}, nodes, weights, outputs)


def outputs_of(model, images):
    """Each image's, from ONNX Runtime itself."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    results = (session.run(None, {"images": image[None]}) for image in images)
    return [dict(zip(names, arrays, strict=True)) for arrays in results]


def paired(float_model, second, images, batch_size=1, set_size=None):
    """`images` is one array, or one for each input."""
    inputs = images if isinstance(images, dict) else {"images": images}
    count = len(next(iter(inputs.values())))
    model = load_model(float_model)
    runners = open_runner(model), open_runner(second, model, set_size or count, count)

    def results():
        for start in range(0, count, batch_size):
            places = list(range(start, start + batch_size))
            feed = {name: array[places] for name, array in inputs.items()}
            batch = Batch(feed, [Origin(place, f"photo{place}.jpg") for place in places])
            yield batch, *(runner.run(feed, places) for runner in runners)

    pairing = Pairing(model, runners[1])
    _, reference, candidate = zip(*pairing.aligned(results()), strict=True)
    problems = pairing.problems + list(input_range(Case(model, *runners, pairing.firsts)))
    return Paired(reference, candidate, " ".join(pairing.notes), problems)
