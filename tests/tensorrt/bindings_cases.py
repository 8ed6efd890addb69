"""Run by test_bindings.py, once for each version of the bindings, in a process of its own."""

import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from drawing import ROOT
from tensorrt_driver import installed
from tensorrt_rig import Builder, load

import calibprep as cp
from calibprep.feeders import tensorrt_calibrator
from calibprep.tensorrt.calibrator import WEIGHTS

trt = load(os.environ["BINDINGS"])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    yield from installed(monkeypatch)


@pytest.fixture
def stream(photos):
    cp.build(photos, "set", cp.Recipe(width=8, height=6, scale=1), format="npy", batch_size=4)
    return cp.BatchStream("set")


def network(is_implicit=False, layers=(), dtypes=None, **shapes):
    """A stand-in for INetworkDefinition."""
    inputs = [
        SimpleNamespace(name=name, shape=shape, dtype=(dtypes or {}).get(name, trt.float32))
        for name, shape in shapes.items()
    ]
    return SimpleNamespace(
        num_inputs=len(inputs),
        get_input=inputs.__getitem__,
        has_implicit_batch_dimension=is_implicit,
        num_layers=len(layers),
        get_layer=layers.__getitem__,
    )


def profile(usual):
    return SimpleNamespace(get_shape=lambda name: [(1, 3, 6, 8), usual, (16, 3, 6, 8)])


def test_version_11_is_refused_with_the_route_that_works(stream):
    with pytest.raises(cp.CalibprepError, match=r"TensorRT 11.*calibprep quantize.*--for tensorrt"):
        tensorrt_calibrator(stream)


@pytest.mark.parametrize(
    ("options", "base"),
    [
        ({}, "EntropyCalibrator2"),
        ({"method": "entropy"}, "EntropyCalibrator"),
        ({"method": "minmax"}, "MinMaxCalibrator"),
    ],
)
def test_every_batch_arrives_and_the_cache_is_used_next_time(stream, cuda, options, base):
    with tensorrt_calibrator(stream, "m.cache", **options) as calibrator:
        builder = Builder(calibrator)
        assert isinstance(calibrator, getattr(trt, f"IInt8{base}"))
        assert builder.batch_size() == 4 and builder.read_cache() is None
        for number in range(3):
            (address,) = builder.batch("x")
            assert cuda.held[address].raw == np.load(f"set/00000{number}.npy").tobytes()
        assert builder.batch("x") is None and cuda.allocations == 1
        builder.write_cache(b"scales")
    with tensorrt_calibrator(stream, "m.cache", **options) as calibrator:
        assert Builder(calibrator).read_cache() == b"scales"


def test_extra_inputs_go_by_name(stream, cuda):
    size = np.array([8, 6], "f4")
    with tensorrt_calibrator(stream, extra={"size": size}) as calibrator:
        while addresses := Builder(calibrator).batch("size", "x"):
            assert cuda.held[addresses[0]].raw == size.tobytes()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("file", "000001.npy"),
        ("copy", "cuMemcpyHtoD failed"),
        ("name", "inputs are y"),
        ("early end", "1 of 3 batches"),
    ],
)
@pytest.mark.filterwarnings("ignore::calibprep.CalibprepWarning")
def test_a_fault_is_kept_for_the_end_and_leaves_no_cache(stream, cuda, capfd, fault, words):
    with pytest.raises(cp.CalibprepError, match=words):  # noqa: SIM117
        with tensorrt_calibrator(stream, "m.cache", input_name="x") as calibrator:
            builder = Builder(calibrator)
            assert builder.batch("x")
            if fault == "file":
                Path("set/000001.npy").unlink()
            cuda.copy_status = int(fault == "copy")
            if fault != "early end":
                assert builder.batch("y" if fault == "name" else "x") is None
            builder.write_cache(b"scales")
    assert not Path("m.cache").exists() and capfd.readouterr().err == ""


def test_ctrl_c_in_a_callback_is_not_the_end_of_the_data(stream, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), tensorrt_calibrator(stream) as calibrator:
        monkeypatch.setattr(cp.BatchStream, "__getitem__", interrupt)
        with pytest.warns(cp.CalibprepWarning, match="do not use the engine"):
            assert Builder(calibrator).batch("x") is None


def test_a_calibrator_that_was_never_asked_says_so(stream):
    with pytest.raises(cp.CalibprepError, match="0 of 3 batches"), tensorrt_calibrator(stream):
        pass


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [
        ({"network": network(x=(4, 3, 6, 8))}, 1),
        ({"network": network(x=(-1, 3, 6, 8)), "profile": profile((4, 3, 6, 8))}, 1),
        ({"network": network(is_implicit=True, x=(3, 6, 8))}, 4),
    ],
)
def test_the_batch_size_follows_the_networks_kind(stream, options, batch_size):
    with tensorrt_calibrator(stream, **options) as calibrator:
        builder = Builder(calibrator)
        assert builder.batch_size() == batch_size
        assert len(list(iter(lambda: builder.batch("x"), None))) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"network": network(x=(1, 3, 6, 8))}, "read 1x3x6x8 for 'x', but gets 4x3x6x8"),
        ({"network": network(x=(-1, 3, 6, 8))}, "no profile has it"),
        ({"input_name": "x", "profile": profile((8, 3, 6, 8))}, "read 8x3x6x8"),
        ({"network": network(x=(4, 3, 6, 8), size=(2,))}, "extra="),
        ({"network": network(x=(4, 3, 6, 8)), "input_name": "y"}, "inputs are x"),
    ],
)
def test_a_network_that_would_misread_the_batch_is_refused(stream, options, words):
    with pytest.raises(cp.CalibprepError, match=words):
        tensorrt_calibrator(stream, **options)


@pytest.mark.parametrize("values", [{}, {"scale": 1, "dtype": "float16"}])
def test_only_float32_is_taken(photos, values):
    with pytest.raises(cp.CalibprepError, match="the stream gives"):
        tensorrt_calibrator(
            cp.BatchStream.from_images(photos, cp.Recipe(width=8, height=8, **values))
        )


def test_a_second_calibration_gets_every_batch_too(stream):
    with tensorrt_calibrator(stream) as calibrator:
        builder = Builder(calibrator)
        for _ in range(2):
            assert builder.read_cache() is None
            assert len(list(iter(lambda: builder.batch("x"), None))) == 3


def test_a_cache_of_another_method_is_not_used(stream):
    for method in ("entropy2", "minmax"):
        with tensorrt_calibrator(stream, "m.cache", method=method) as calibrator:
            builder = Builder(calibrator)
            assert builder.read_cache() is None
            while builder.batch("x"):
                pass
            assert builder.read_cache() is None
            builder.write_cache(method.encode())
        assert Path("m.cache").read_text() == method


def calibrate(stream, new_cache=b"scales", **options):
    """Plays the builder's part. Gives the cache that was used, or None, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cp.CalibprepWarning)
        with tensorrt_calibrator(stream, "m.cache", **options) as calibrator:
            builder = Builder(calibrator)
            if (used := builder.read_cache()) is None:
                while builder.batch("x"):
                    pass
                builder.write_cache(new_cache)
    return used, " ".join(str(w.message) for w in caught if w.category is cp.CalibprepWarning)


class Layer:
    """A stand-in for ILayer, which shows its weights only once it is cast."""

    type, num_inputs, num_outputs = trt.LayerType.CONVOLUTION, 2, 1

    def __init__(self, output, weight):
        self.output, self.weight = output, weight

    def get_input(self, index):
        return [SimpleNamespace(name="x"), None][index]

    def get_output(self, index):
        return SimpleNamespace(name=self.output)


class Convolution(Layer):
    kernel = property(lambda self: np.full(3, self.weight, "f4"))
    bias = property(lambda self: trt.Weights())


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(trt, "IConvolutionLayer", Convolution)
    return lambda output="y", weight=1: network(x=(4, 3, 6, 8), layers=[Layer(output, weight)])


def test_the_bindings_have_the_weights_that_we_read():
    for kind, (class_name, attributes) in WEIGHTS.items():
        if kind == "FULLY_CONNECTED" and not trt.__version__.startswith("8."):
            continue
        assert getattr(trt.LayerType, kind).name == kind
        layer = trt.ILayer.__new__(trt.ILayer)
        layer.__class__ = getattr(trt, class_name)
        assert all(isinstance(getattr(type(layer), name), property) for name in attributes)
        layer.__class__ = trt.ILayer


@pytest.mark.parametrize("change", [{"output": "z"}, {"weight": 2}], ids=["renamed", "retrained"])
def test_a_cache_of_another_network_is_not_used(stream, model, change):
    first = model()
    assert calibrate(stream, b"first", network=first) == (None, "")
    assert type(first.get_layer(0)) is Layer
    assert calibrate(stream, network=model()) == (b"first", "")
    assert calibrate(stream) == (b"first", "")
    used, said = calibrate(stream, b"second", network=model(**change))
    assert used is None and "another network" in said
    assert calibrate(stream, network=model(**change)) == (b"second", "")


def test_a_cache_of_no_known_network_is_used_with_a_warning(stream, model):
    cp.Calibrator(stream, "m.cache").write_calibration_cache(b"untied")
    assert calibrate(stream) == (b"untied", "")
    used, said = calibrate(stream, network=model())
    assert used == b"untied" and "does not record for which network" in said


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, ""),
        ({"method": "minmax"}, "889534e9fd35f042c12780aecdbcd2a2"),
        ({"extra": {"size": np.array([8, 6], "f4")}}, "261ed76a68e53f538124b7033919f480"),
    ],
)
def test_fingerprints_that_the_first_release_wrote_are_accepted(options, settings):
    Path("m.cache").write_bytes(b"released")
    Path("m.cache.fingerprint").write_text(
        f"491f24ce6704c1141f3b101e8e2bed1a{settings} e72e60a215561b26771dc9c13d2a58a3\n"
    )
    stream = cp.BatchStream(ROOT / "tests/format_v1/npy")
    assert calibrate(stream, **options)[0] == b"released"
    inputs = {"x": stream.shape} | dict.fromkeys(options.get("extra", ()), (2,))
    assert calibrate(stream, network=network(**inputs), **options)[0] == b"released"


def test_the_network_of_an_earlier_cache_is_not_taken_for_this_ones(stream, model):
    calibrate(stream, b"first", network=model())
    cp.Calibrator(stream, "m.cache").write_calibration_cache(b"untied")
    assert "does not record for which network" in calibrate(stream, network=model())[1]


@pytest.mark.parametrize(
    ("fit", "method", "is_clipped"),
    [
        ("letterbox", "entropy2", True),
        ("letterbox", "entropy", True),
        ("letterbox", "minmax", False),
        ("stretch", "entropy2", False),
    ],
)
def test_grey_padding_that_entropy_would_clip_at_is_warned_of(fit, method, is_clipped):
    recipe = cp.Recipe.preset("yolov8", width=160, height=160, fit=fit)
    stream = cp.BatchStream.from_images(ROOT / "sample_data/coco", recipe, 8)
    _, said = calibrate(stream, method=method)
    if is_clipped:  # real TensorRT clips such a set at the padding: 114.1 / 255
        assert "at 0.44" in said and "calibprep calibrate" in said
    else:
        assert said == ""


@pytest.mark.filterwarnings("error")
def test_an_input_of_only_zeros_has_no_range_to_clip():
    np.save("zeros.npy", np.zeros((2, 3, 6, 8), "f4"))
    assert calibrate(cp.BatchStream("zeros.npy")) == (None, "")


def as_stream(batches, size=2):
    samples = ({name: a[row] for name, a in b.items()} for b in batches for row in range(size))
    return cp.BatchStream(cp.convert(samples, "pairs", batch_size=size).path)


def pairs():
    """Three batches of two samples, in which every value says where it belongs."""
    return [
        {"x": np.full((2, 3, 6, 8), n + 1, "f4"), "size": np.full((2, 2), n + 10, "i8")}
        for n in range(3)
    ]


def arrived(cuda, calibrator, *names):
    """The bytes of each input, for every batch."""
    builder = Builder(calibrator)
    batches = iter(lambda: builder.batch(*names), None)
    return [[cuda.held[address].raw for address in addresses] for addresses in batches]


@pytest.mark.parametrize(
    ("options", "size_dtype"),
    [
        ({}, "i8"),
        ({"network": network(size=(2, 2), x=(2, 3, 6, 8), dtypes={"size": trt.int32})}, "i4"),
        ({"profile": SimpleNamespace(get_shape={"x": [(2, 3, 6, 8)] * 3, "size": []}.get)}, "i8"),
    ],
)
def test_several_inputs_arrive_by_name_in_the_networks_dtype(cuda, options, size_dtype):
    stream = as_stream(pairs())
    with tensorrt_calibrator(stream, **options) as calibrator:
        assert arrived(cuda, calibrator, "size", "x") == [
            [batch["size"].astype(size_dtype).tobytes(), batch["x"].tobytes()] for batch in pairs()
        ]


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (
            {},
            {"network": network(x=(2, 3, 6, 8))},
            "inputs are x, but the calibrator feeds x, size",
        ),
        ({}, {"network": network(x=(2, 3, 6, 8), sizes=(2, 2))}, "inputs are x, sizes, but"),
        ({}, {"network": network(x=(2, 3, 6, 8), size=(1, 2))}, "read 1x2 for 'size'"),
        ({}, {"extra": {"size": np.zeros(2)}}, "extra has 'size'"),
        ({}, {"extra": {"gain": np.array([0.5])}}, "is float64, but TensorRT"),
        ({"size": np.zeros((2, 2), "f2")}, {}, "float16 for 'size'"),
    ],
)
def test_several_inputs_that_do_not_suit_are_refused(change, options, words):
    with pytest.raises(cp.CalibprepError, match=words):
        tensorrt_calibrator(as_stream([batch | change for batch in pairs()]), **options)


def test_values_that_the_networks_dtype_cannot_hold_are_refused(stream):
    model = network(x=(4, 3, 6, 8), size=(1,), dtypes={"size": trt.int32})
    with pytest.raises(cp.CalibprepError, match="reads size as int32, which cannot hold"):
        tensorrt_calibrator(stream, network=model, extra={"size": np.array([1 << 40])})


def test_the_input_that_entropy_would_clip_is_named():
    recipe = cp.Recipe.preset("yolov8", width=160, height=160)
    photos = cp.BatchStream.from_images(ROOT / "sample_data/coco", recipe, 8)
    batches = as_stream([{"left": b, "size": np.full((8, 2), 160, "f4")} for b in photos], 8)
    with pytest.warns(cp.CalibprepWarning) as caught, tensorrt_calibrator(batches) as calibrator:
        while Builder(calibrator).batch("left", "size"):
            pass
    (said,) = (str(w.message) for w in caught if w.category is cp.CalibprepWarning)
    assert "clip left at 0.44" in said
