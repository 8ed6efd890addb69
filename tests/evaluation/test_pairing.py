from itertools import permutations

import numpy as np
import pytest
from drawing import codes, onnx_model
from pairs import heads, outputs_of, paired, random_images

from calibprep.problems import DataError

IMAGES = random_images()


def through(change, model="float.onnx", images=IMAGES):
    """The float model against itself, with its outputs changed."""
    outputs = iter(outputs_of(model, images))
    return paired(model, lambda inputs: change(next(outputs)), images)


def test_equal_outputs_need_no_word():
    result = through(dict, heads())
    result.assert_equal()
    assert (result.notes, result.problems) == ("", [])


@pytest.mark.parametrize("axes", list(permutations([1, 2, 3])))
@pytest.mark.parametrize("shape", [(8, 8, 8), (3, 5, 7)])
@pytest.mark.parametrize("is_flat", [False, True])
def test_any_layout_is_undone(shape, axes, is_flat):
    def change(outputs):
        moved = outputs["out"].transpose(0, *axes)
        return {"out": moved.ravel() if is_flat else moved}

    model = onnx_model("float.onnx", {"images": [1, *shape]})
    result = through(change, model, random_images(3, shape))
    result.assert_equal()
    assert ("transposed" in result.notes) == (axes != (1, 2, 3))


def test_outputs_of_one_size_pair_by_their_values_even_in_noise():
    random = np.random.default_rng(0)

    def change(outputs):
        arrays = [array + random.normal(0, 0.2, array.shape) for array in outputs.values()]
        return {f"Identity_{n}": np.moveaxis(a, 1, -1) for n, a in enumerate(reversed(arrays))}

    result = through(change, heads())
    result.assert_equal(1.1)
    assert "'Identity_3' with '/head/boxes'" in result.notes


def test_equal_names_are_believed():
    def swapped(outputs):
        return outputs | {"scores": outputs["/head/boxes"], "/head/boxes": outputs["scores"]}

    result = through(swapped, heads())
    np.testing.assert_array_equal(result.candidate[0]["scores"], result.reference[0]["/head/boxes"])


@pytest.mark.parametrize("fill", [0.0, np.nan, np.inf, None])
def test_a_broken_model_s_outputs_are_left_as_they_are(fill):
    random, given = np.random.default_rng(0), []

    def change(outputs):
        given.append({k: random.random(v.shape, "f4") for k, v in outputs.items()})
        for array in given[-1].values():
            array[:] = array if fill is None else fill
        return given[-1]

    result = through(change, heads())
    np.testing.assert_equal(list(result.candidate), given)
    assert result.notes == ""


def test_a_float_output_s_scale_is_never_mended():
    result = through(lambda outputs: {k: 2 * v for k, v in outputs.items()}, heads())
    np.testing.assert_array_equal(result.candidate[0]["best"], 2 * result.reference[0]["best"])


def test_integers_get_a_fitted_scale_and_a_warning():
    model = onnx_model("float.onnx", {"images": [1, 3, 8, 8]})
    result = through(lambda out: {"out": (np.rint(out["out"] * 250) - 128).astype("i1")}, model)
    result.assert_equal(0.003)
    assert codes(result.problems) == ["scale-fitted"]
    assert "zero point -128" in result.problems[0].message


def test_class_numbers_saved_as_floats_are_numbers_again():
    nodes = [("ArgMax", ["images"], "out", {"axis": 1, "keepdims": 0})]
    model = onnx_model("float.onnx", {"images": [1, 3, 8, 8]}, nodes)
    result = through(lambda outputs: {"out": outputs["out"].astype("f4")}, model)
    result.assert_equal()
    assert result.candidate[0]["out"].dtype == np.int64


def test_a_further_output_is_named_and_left_out():
    result = through(lambda outputs: outputs | {"debug": np.zeros(5)}, heads())
    result.assert_equal()
    assert "not used: 'debug'" in result.notes


@pytest.mark.parametrize("change", [lambda array: array[..., :2], lambda array: np.zeros(3)])
def test_what_cannot_be_paired_shows_both_sides(change):
    with pytest.raises(DataError) as caught:
        through(lambda outputs: outputs | {"small": change(outputs["small"])}, heads())
    problem = caught.value.problem
    assert problem.code == "unpaired-outputs"
    assert "'small' (1x8x4x4 float32)" in problem.message
    assert "'small' (1x8x4x2 float32)" in problem.message or "(3 float64)" in problem.message


def test_an_output_that_changes_its_form_is_refused():
    layouts = iter([(0, 1, 2, 3)] * 10 + [(0, 2, 3, 1)] * 2)
    with pytest.raises(DataError, match=r"1x4x4x8 float32.*photo10\.jpg.*1x8x4x4 float32"):
        through(lambda out: out | {"small": out["small"].transpose(next(layouts))}, heads())


@pytest.mark.parametrize("name", ["out", "renamed"])
def test_what_is_left_after_a_threshold_may_differ_in_length(name):
    nodes = [
        ("Greater", ["images", "threshold"], "kept", {}),
        ("NonZero", ["kept"], "places", {}),
        ("Transpose", ["places"], "out", {}),
    ]
    model = onnx_model(
        "float.onnx", {"images": [1, 3, 8, 8]}, nodes, {"threshold": np.float32(0.9)}
    )
    result = paired(model, lambda inputs: {name: np.argwhere(inputs["images"] > 0.99)}, IMAGES)
    for image, outputs in zip(IMAGES, result.candidate, strict=True):
        np.testing.assert_array_equal(outputs["out"], np.argwhere(image[None] > 0.99))


def test_a_single_number_and_a_sequence_pair_too():
    nodes = [
        ("ReduceMax", ["images"], "number", {"keepdims": 0}),
        ("SequenceConstruct", ["images", "images"], "sequence", {}),
    ]
    model = onnx_model("float.onnx", {"images": [1, 3, 8, 8]}, nodes, {}, ["number", "sequence"])
    result = paired(model, model, IMAGES)
    assert [outputs["number"] for outputs in result.candidate] == [each.max() for each in IMAGES]
    np.testing.assert_array_equal(result.candidate[0]["sequence"], [IMAGES[:1]] * 2)
