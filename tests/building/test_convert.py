import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from drawing import codes, contents, manifest_of, onnx_model, picture, save, sources_of
from PIL import Image
from prompt import words_of

import calibprep as cp
from calibprep.targets.table import PLAIN, TARGETS

OUTPUTS = [{"target": name} for name in TARGETS] + [{"format": name} for name in PLAIN]
RECIPE = cp.Recipe(
    width=20,
    height=16,
    channels="bgr",
    fill=(9, 8, 7),
    scale=1 / 255,
    mean=(0.2, 0.4, 0.6),
    std=0.5,
)

PIXELS = np.array([picture(seed, 40, 32) for seed in range(6)])
TENSORS = np.float32(PIXELS / 255).transpose(0, 3, 1, 2).copy()
UNIT = cp.Recipe(width=40, height=32, scale=1 / 255)


def data_of(folder):
    return {
        n: data for n, data in contents(folder).items() if n not in ("list.txt", "manifest.json")
    }


def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options).path
    except cp.CalibprepError as cause:
        assert cause.problem.code == "usage"
        return None


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(replace(RECIPE, width=300, height=300), marks=pytest.mark.slow),
        replace(RECIPE, layout="nhwc", dtype="float16", pad_value=0),
        replace(RECIPE, channels="gray", mean=0.5),
    ],
    ids=["float32", "float16 with a pad value", "grey"],
)
def test_every_pair_gives_the_bytes_of_a_direct_build(photos, recipe):
    built = [
        attempt(cp.build, photos, f"set{n}", recipe, count=2, **o) for n, o in enumerate(OUTPUTS)
    ]
    converted = 0
    for start in filter(None, built):
        for output, direct in zip(OUTPUTS, built, strict=True):
            result = attempt(cp.convert, start, "converted", force=True, **output)
            if result is None and direct is not None:  # only a grey set has lost something
                assert recipe.channels == "gray" and manifest_of(direct)["format"] == "ppm"
            elif result or direct:
                assert data_of(result) == data_of(direct), (start, output)
                assert manifest_of(result) == manifest_of(direct), (start, output)
                converted += 1
    assert converted > 100


def test_pixels_get_values_and_never_a_guessed_scale(photos, cli):
    cli("build", photos, "-o pixels --size 20x16")
    assert "never guessed" in cli("convert pixels -o values --for modelopt", status=2).err
    cli("convert pixels -o values --for modelopt --scale 1/255 --channels bgr")
    cli("build", photos, "-o direct --size 20x16 --for modelopt --scale 1/255 --channels bgr")
    assert contents("values") == contents("direct")
    assert "size 20x16" in cli("convert pixels -o other --size 8 --scale 1", status=1).err
    assert "built with values" in cli("convert values -o other --scale 1", status=2).err


@pytest.mark.parametrize("container", ["npy", "npz", "folder", "raw"])
def test_tensors_from_elsewhere_give_their_pixels_back(cli, container):
    pixels = np.array([picture(seed, 20, 16) for seed in range(4)])
    tensors = np.float32((pixels / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).copy()
    path = Path(f"x.{container}")
    if container == "folder":
        path.mkdir()
        for number, tensor in enumerate(tensors):
            np.save(path / f"{number}.npy", tensor)
    else:
        writers = {"npy": np.save, "npz": np.savez_compressed, "raw": lambda p, a: a.tofile(p)}
        writers[container](path, tensors)
    cli("convert", path, "-o set --for hailo --size 20x16 --scale 1/255 --mean 0.5 --std 0.25")
    assert np.array_equal(np.load("set/calibration.npy"), pixels)
    assert np.allclose(cp.BatchStream("set", 4)[0], tensors, atol=1e-6)
    if container != "raw":
        assert "cannot be recovered" in cli("convert", path, "-o other --for rknn", status=2).err
        wrong = cli("convert", path, "-o other --for rknn --scale 1/255", status=1)
        assert "cannot make from pixels" in wrong.err and not Path("other").exists()


def test_pictures_from_elsewhere_keep_their_order_and_names():
    for name in ("2", "10"):
        save(picture(int(name), 20, 16), f"in/{name}.ppm")
    cp.convert("in", "set", target="rknn")
    assert sources_of("set") == ["2.ppm", "10.ppm"]
    assert np.array_equal(Image.open("set/000001.png"), picture(10, 20, 16))


@pytest.mark.parametrize(
    "output", [{}, {"format": "raw"}, {"target": "modelopt"}, {"target": "onnx-test-data"}]
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 12, 10), "float32"),
        ((1, 12, 10), "uint16"),
        ((18, 12), "uint8"),
        ((3, 8, 12, 10), "float16"),
        ((8, 12, 10, 3), "float32"),
        ((5,), "int64"),
        ((), "float32"),
        ((12, 10), "bool"),
    ],
    ids=str,
)
def test_samples_of_any_rank_and_dtype_are_stored_exactly(shape, dtype, output):
    samples = (np.random.default_rng(0).random((6, *shape)) * 255).astype(dtype)
    samples.reshape(6, -1)[:, :6] *= np.tri(6, dtype=dtype)[
        :, : samples[0].size
    ]  # so no two masks are equal
    cp.convert(iter(samples), "set", batch_size=2, **output)
    served = np.concatenate(list(cp.BatchStream("set")))
    assert served.dtype == dtype and np.array_equal(served, samples)
    assert cp.validate("set").problems == []
    cp.convert("set", "again", target="modelopt")
    assert np.array_equal(np.load("again/calibration.npy"), samples)


def test_a_leading_one_is_a_batch_only_where_the_form_shows_it():
    cp.convert([np.ones((1, 3, 8, 8), "f4")], "batch")
    cp.convert([np.ones((1, 8, 8), "f4")], "grey")
    assert [cp.BatchStream(name).shape for name in ("batch", "grey")] == [
        (1, 3, 8, 8),
        (1, 1, 8, 8),
    ]


def test_an_array_of_clips_is_not_taken_for_images(cli):
    clips = np.random.default_rng(0).random((2, 3, 8, 16, 16), "f4")
    np.save("clips.npy", clips)
    assert np.array_equal(list(cp.BatchStream("clips.npy")), clips[:, None])
    assert "Checked 2 samples" in cli("validate clips.npy").out
    np.save("frames_first.npy", clips.swapaxes(1, 2).copy())
    assert "ambiguous-axes" in codes(cp.validate("frames_first.npy").problems)
    assert cp.convert("frames_first.npy", "set").shape == (1, 8, 3, 16, 16)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "gives no sample"),
        ([np.ones(3), np.ones(4)], "sample 1: gives 4 float64"),
        ([np.ones(3), np.full(3, np.inf)], "sample 1: gives NaN or infinity"),
        (["photo.jpg"], "expected an array of numbers"),
        ({"x": np.ones(3)}, "a dict for each sample"),
    ],
)
def test_bad_samples_leave_no_set(data, words):
    with pytest.raises(cp.CalibprepError, match=words):
        cp.convert(data, "set")
    assert os.listdir() == []


def test_a_damaged_set_is_not_converted_and_a_source_is_never_replaced(photos):
    cp.build(photos, "set", RECIPE)
    with pytest.raises(cp.CalibprepError, match="holds the source"):
        cp.convert("set", "set", force=True)
    path = Path("set/000005.ppm")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(cp.CalibprepError, match=r"000005\.ppm: has changed"):
        cp.convert("set", "other")


def test_a_stream_is_converted_sample_by_sample(photos):
    stream = cp.BatchStream.from_images(photos, RECIPE, 4)
    assert cp.convert(stream, "set", target="modelopt").count == 12
    assert np.array_equal(np.load("set/calibration.npy"), np.concatenate(list(stream)))


@pytest.mark.parametrize("format", ["ppm", "npy"])
def test_a_pad_value_is_exact_whatever_is_stored(cli, format):
    save(picture(0, 20, 10), "in/a.png")
    cli(
        "build in -o set --size 20 --scale 1 --mean 123.675 --std 58 --pad-value 0 --format", format
    )
    expected = np.zeros((20, 20, 3), "f4")
    expected[5:15] = (picture(0, 20, 10) - 123.675) / 58
    served = cp.BatchStream("set")[0][0].transpose(1, 2, 0)
    assert np.allclose(served, expected, atol=1e-6) and not served[:5].any()
    assert manifest_of("set")["format_version"] == 2
    assert "nearest colour" in cli("convert set -o other --for hailo").err


@pytest.mark.parametrize("target", ["rknn", "hailo", "d-robotics", "qnn"])
def test_a_set_without_a_recipe_is_converted_from_its_samples_as_they_were_given(target, cli):
    given = TENSORS if target == "qnn" else PIXELS.transpose(0, 3, 1, 2)
    cp.convert(given, "set", target=target)
    cli("convert set -o plain --for modelopt")
    cli("convert set -o values --for modelopt --scale 1/255")
    assert np.array_equal(np.load("plain/calibration.npy"), given)
    assert np.allclose(np.load("values/calibration.npy"), TENSORS)


def test_converting_hides_neither_a_scramble_nor_an_outlier(cli):
    np.float32(PIXELS / 255).tofile("nhwc.raw")
    assert "wrong-layout" in cli("convert nhwc.raw -o set --size 40x32").err
    assert codes(cp.validate("set").problems) == ["wrong-layout"]
    assert "NHWC order" in cli("convert nhwc.raw -o no --size 40x32 --scale 1/255", status=1).err
    (problem,) = cp.convert([*TENSORS[1:], TENSORS[0] * 255], "other").warnings
    assert (problem.code, problem.file) == ("range-outlier", "sample 5")


def test_a_recipe_makes_the_image_for_a_model_and_says_what_it_leaves():
    model = onnx_model("m.onnx", {"size": ("int64", [1, 2]), "x": [1, 3, 32, 40]})
    samples = [{"size": np.int64([40, 32]), "x": pixels} for pixels in PIXELS]
    assert cp.convert(samples, "set", UNIT, model=model).warnings == []
    assert np.allclose(cp.BatchStream("set", 6)[0]["x"], TENSORS)
    np.savez("pairs.npz", left=PIXELS, right=PIXELS[::-1])
    for data in ("pairs.npz", [{"left": pixels, "right": pixels} for pixels in PIXELS]):
        (problem,) = cp.convert(data, "pairs", UNIT, input="right", force=True).warnings
        assert problem.message.endswith("only to right, and not to left")
        with pytest.raises(cp.CalibprepError, match="'rihgt'"):
            cp.convert(data, "other", UNIT, input="rihgt")


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--extra size=1", ["data", "size"]),
        ("--extra size=1 --input x", ["x", "size"]),
        ("--model m.onnx", ["x"]),
    ],
)
def test_an_only_array_takes_the_name_that_is_asked_for(cli, options, names):
    np.savez("in.npz", data=TENSORS)
    onnx_model("m.onnx", {"x": [1, 3, 32, 40]})
    cli("convert in.npz -o set", options)
    assert [each["name"] for each in manifest_of("set")["inputs"]] == names
    np.savez("samples.npz", *TENSORS)
    assert "Wrote 6 samples" in cli("convert samples.npz -o other", options).out


@pytest.mark.parametrize("option", ["--channels bgr --model m.onnx", "--std 2"])
def test_an_option_that_cannot_be_applied_is_refused(cli, option):
    np.save("in.npy", TENSORS)
    onnx_model("m.onnx", {"x": [1, 3, 32, 40]})
    assert "cannot be applied" in cli("convert in.npy -o set", option, status=2).err


def test_the_repair_of_a_converted_set_passes(cli):
    for number, pixels in enumerate([*PIXELS, PIXELS[0] * 0]):
        save(pixels, f"photos/{number}.png")
    cp.build("photos", "built", UNIT, keep_blank=True)
    cp.convert("built", "blank", target="hailo")
    np.save("tensors.npy", TENSORS)
    cp.convert("tensors.npy", "cut", UNIT, target="hailo")
    os.truncate("cut/calibration.npy", 500)
    for name, source in (("blank", "photos"), ("cut", "tensors.npy")):
        cli(words_of(cp.validate(name).repair.replace("SOURCE", source))[1:])
        assert cp.validate(f"{name}-fixed").ok


def test_a_set_is_not_converted_into_itself():
    cp.convert(TENSORS, "set")
    before = contents("set")
    with pytest.raises(cp.CalibprepError, match="inside the set"):
        cp.convert("set", "set/again")
    assert contents("set") == before


def test_an_npzs_only_array_is_renamed_beside_a_constant(cli):
    np.savez("a.npz", x=TENSORS)
    cli("convert a.npz -o set --input images --extra s=1")
    assert list(cp.BatchStream("set")[0]) == ["images", "s"]


def test_one_number_is_no_data():
    with pytest.raises(cp.CalibprepError, match="iterable of samples"):
        cp.convert(np.array(1.0), "set")


def test_counts_by_source_do_not_outlive_dropped_samples():
    for seed in range(3):
        save(picture(seed, 40, 32), f"{'ab'[seed % 2]}/{seed}.png")
    cp.build(["a", "b"], "set", UNIT, format="npy")
    cp.convert("set", "whole")
    cp.convert("set", "fewer", batch_size=2)
    assert manifest_of("whole")["sources"] == {"a": 2, "b": 1}
    assert not manifest_of("fewer").get("sources")


def test_a_scale_for_an_iterable_is_never_passed_over():
    with pytest.raises(cp.CalibprepError, match="--size"):
        cp.convert(iter(PIXELS), "out", scale=1 / 255)
    cp.convert(iter(PIXELS), "out", scale=1 / 255, size="40x32", layout="nhwc")
    assert np.allclose(cp.BatchStream("out")[0][0], PIXELS[0] / 255)
