"""Where the error grows, in models from ONNX Runtime's own quantizer."""

import numpy as np
import onnx
import pytest
from drawing import onnx_model
from onnxruntime import quantization
from pairs import random_images

from calibprep.evaluation.layers import sqnr_by_layer, worst_layers
from calibprep.models.model import load_model

FEEDS = [{"images": image[None]} for image in random_images(4, (3, 16, 16))]
FORMS = [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator]


def chain(path="float.onnx", spoilt=None, opset=13):
    """Four convolutions with Relu, and a Gemm. One layer's weights can be spoilt by noise."""
    random = np.random.default_rng(0)
    sizes = [(8, 3, 3, 3), (8, 8, 3, 3), (8, 8, 3, 3), (8, 8, 3, 3), (8, 10)]
    weights = {f"w{n}": random.normal(0, 0.2, size).astype("f4") for n, size in enumerate(sizes)}
    if spoilt is not None:
        weights[f"w{spoilt}"] += random.normal(0, 0.1, sizes[spoilt]).astype("f4")
    nodes, last = [], "images"
    for n in range(4):
        nodes += [("Conv", [last, f"w{n}"], f"conv{n}", {}), ("Relu", [f"conv{n}"], f"relu{n}", {})]
        last = f"relu{n}"
    nodes += [
        ("GlobalAveragePool", [last], "pooled", {}),
        ("Flatten", ["pooled"], "flat", {}),
        ("Gemm", ["flat", "w4", "bias"], "out", {}),
    ]
    weights["bias"] = np.zeros(10, "f4")
    return onnx_model(path, {"images": [1, 3, "height", "width"]}, nodes, weights, opset=opset)


def quantized(model, form, steps=quantization.QuantType.QUInt8):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter(FEEDS)

        def get_next(self):
            return next(self.feeds, None)

    options = {"UseQDQContribOps": steps == quantization.QuantType.QUInt16}
    quantization.quantize_static(
        model, "int8.onnx", Reader(), form, activation_type=steps, extra_options=options
    )
    return load_model("int8.onnx").graph


@pytest.mark.parametrize(
    ("form", "steps"),
    [("QDQ", "QUInt8"), ("QOperator", "QUInt8"), ("QDQ", "QInt8"), ("QDQ", "QUInt16")],
)
def test_every_layer_of_a_sound_model_is_traced_and_clean(form, steps):
    candidate = quantized(chain(), quantization.QuantFormat[form], quantization.QuantType[steps])
    found = sqnr_by_layer(load_model("float.onnx").graph, candidate, FEEDS)
    assert list(found) == ["to_conv0", "to_conv1", "to_conv2", "to_conv3", "to_out"]
    assert all(28 < sqnr < 60 for sqnr in found.values()), found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spoilt", [0, 2])
def test_the_spoilt_layer_comes_first(form, spoilt):
    candidate = quantized(chain("spoilt.onnx", spoilt), form)
    worst = worst_layers(load_model(chain()).graph, candidate, FEEDS)[0]
    assert worst.layer == f"to_conv{spoilt}"
    assert worst.after_db < 15 and worst.before_db > 28


@pytest.mark.parametrize(("side", "opset"), [(16, 13), (300, 13), (300, 9)])
def test_a_known_error_is_measured_in_small_and_in_thinned_tensors(side, opset):
    model = onnx.load(chain(opset=opset))
    weights = model.graph.initializer[0]
    larger = onnx.numpy_helper.to_array(weights) * np.float32(1.1)
    weights.CopyFrom(onnx.numpy_helper.from_array(larger, weights.name))
    feeds = [{"images": random_images(1, (3, side, side))}]
    (drop,) = worst_layers(load_model("float.onnx").graph, model, feeds)
    assert (drop.layer, drop.after_db) == ("to_conv0", pytest.approx(20, abs=0.01))


def test_a_model_that_lists_its_weights_as_inputs_is_traced():
    model = onnx.load(chain(opset=8))
    model.ir_version = 3
    for tensor in model.graph.initializer:
        value = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(value)
    onnx.save(model, "float.onnx")
    graph = load_model("float.onnx").graph
    assert min(sqnr_by_layer(graph, graph, FEEDS).values()) > 100


def test_models_that_share_no_names_have_no_layers_to_name():
    renamed = onnx.compose.add_prefix(onnx.load(chain("spoilt.onnx", 1)), "x_", rename_inputs=False)
    assert worst_layers(load_model(chain()).graph, renamed, FEEDS) == []
