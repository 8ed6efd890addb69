"""Data and options that could give a wrong set without a word."""

import numpy as np
import onnx
import pytest
from drawing import codes, manifest_of, picture, save
from onnx import TensorProto, helper, numpy_helper

import calibprep as cp

SHAPE = (3, 32, 32)
YOLO = cp.Recipe.preset("yolov8", width=32, height=32)


def frames(count=6):
    return [np.asarray(picture(seed, 32, 32)) for seed in range(count)]


def tensors(count=6):
    return np.stack(frames(count)).transpose(0, 3, 1, 2).astype("float32") / 255


def photos(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        save(picture(seed, 40, 32), folder / f"{seed}.png")
    return folder


def model_with(path, batch=1, **shapes):
    def tensor(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *shape])

    inputs = [tensor(name, shape) for name, shape in shapes.items()]
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in shapes]
    outputs = [tensor(f"{name}_out", shape) for name, shape in shapes.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "net", inputs, outputs)), path)
    return path


def pairs(folder, line_of, suffix="npy"):
    """Left images as they are, and right ones mirrored."""
    folder.mkdir()
    for at, left in enumerate(tensors()):
        for name, array in ((f"l{at}", left), (f"r{at}", left[..., ::-1].copy())):
            file = folder / f"{name}.{suffix}"
            np.save(file, array) if suffix == "npy" else array.tofile(file)
    (folder / "list.txt").write_text("".join(line_of(at) + "\n" for at in range(6)))
    return folder


def assert_are_the_pairs(path, left="left", right="right"):
    batches = list(cp.BatchStream(path))
    assert np.array_equal(np.concatenate([batch[left] for batch in batches]), tensors())
    assert np.array_equal(np.concatenate([b[right] for b in batches]), tensors()[..., ::-1])


def test_a_list_that_names_its_inputs_may_change_their_order(tmp_path):
    def line_of(at):
        return " ".join([f"left:=l{at}.npy", f"right:=r{at}.npy"][:: 1 if at % 2 else -1])

    assert_are_the_pairs(cp.convert(pairs(tmp_path / "in", line_of), tmp_path / "out").path)


def test_unnamed_inputs_are_in_the_models_order(tmp_path):
    model = model_with(tmp_path / "net.onnx", left=SHAPE, right=SHAPE)
    folder = pairs(tmp_path / "in", lambda at: f"l{at}.npy r{at}.npy")
    assert_are_the_pairs(cp.convert(folder, tmp_path / "out", model=model).path)


def test_a_line_that_lacks_an_input_is_an_error(tmp_path):
    folder = pairs(tmp_path / "in", lambda at: f"l{at}.npy" + f" r{at}.npy" * (at != 3))
    first = cp.validate(folder).problems[0]
    assert (first.severity, first.code, first.file) == ("error", "missing-file", "l3.npy")


def test_a_second_raw_input_is_neither_dropped_nor_trusted(tmp_path):
    folder = pairs(tmp_path / "in", lambda at: f"l{at}.raw r{at}.raw", "raw")
    with pytest.raises(cp.CalibprepError, match="does not say its shape"):
        cp.convert(folder, tmp_path / "out", YOLO)
    (folder / "r3.raw").write_bytes(b"12")
    errors = [p for p in cp.validate(folder, recipe=YOLO).problems if p.severity == "error"]
    assert [(p.code, p.file) for p in errors] == [("wrong-size", "r3.raw")]


def test_onnx_test_data_with_two_inputs(tmp_path):
    for at, left in enumerate(tensors()):
        folder = tmp_path / "in" / f"test_data_set_{at}"
        folder.mkdir(parents=True)
        for number, array in enumerate((left, left[..., ::-1])):
            onnx.save_tensor(numpy_helper.from_array(array[None]), folder / f"input_{number}.pb")
    assert cp.validate(tmp_path / "in", target="onnx-test-data").ok
    assert_are_the_pairs(cp.convert(tmp_path / "in", tmp_path / "out").path, "input_0", "input_1")


def test_pictures_with_a_second_input_in_the_folders_own_list(tmp_path):
    folder = photos(tmp_path / "in", range(4))
    for at in range(4):
        np.save(folder / f"{at}_size.npy", np.float32([[40, 32]]))
    lines = "".join(f"{at}.png {at}_size.npy\n" for at in range(4))
    (folder / "list.txt").write_text(lines, newline="\n")
    assert cp.validate(folder, target="rknn").ok


def test_a_stray_jpeg_among_pngs_is_passed_over(tmp_path):
    folder = photos(tmp_path / "in", range(4))
    save(picture(9), folder / "preview.jpg")
    assert codes(cp.validate(folder).problems) == ["unlisted"]
    with pytest.warns(UserWarning, match="preview.jpg"):
        assert len(cp.BatchStream(folder)) == 4


def test_labels_in_an_npz_are_left_out(tmp_path):
    np.savez(tmp_path / "in.npz", images=tensors(), labels=np.arange(6))
    model = model_with(tmp_path / "net.onnx", images=SHAPE)
    result = cp.convert(tmp_path / "in.npz", tmp_path / "out", model=model)
    assert "unchecked-input" in codes(result.warnings)
    assert np.array_equal(np.concatenate(list(cp.BatchStream(result.path))), tensors())


@pytest.mark.parametrize("is_a_file", [True, False])
def test_a_recipe_that_the_values_contradict_is_refused(tmp_path, is_a_file):
    np.save(tmp_path / "in.npy", tensors() * 255)
    with pytest.raises(cp.CalibprepError, match="the recipe that made the samples"):
        cp.convert(tmp_path / "in.npy" if is_a_file else tensors() * 255, tmp_path / "out", YOLO)
    assert not (tmp_path / "out").exists()


def test_pixels_from_an_iterable_get_the_recipes_values(tmp_path):
    result = cp.convert(frames(), tmp_path / "out", YOLO)
    assert np.allclose(np.concatenate(list(cp.BatchStream(result.path))), tensors())
    bgr = cp.Recipe.preset("yolox", width=32, height=32)
    assert "assumed-order" in codes(cp.convert(frames(), tmp_path / "bgr", bgr).warnings)


def test_options_that_cannot_be_applied_are_refused(tmp_path):
    np.save(tmp_path / "in.npy", tensors())
    with pytest.raises(cp.CalibprepError, match="--layout cannot be applied"):
        cp.convert(
            tmp_path / "in.npy", tmp_path / "out", cp.Recipe(width=32, height=32, layout="nhwc")
        )


def test_python_takes_the_models_batch_size(tmp_path):
    model = model_with(tmp_path / "net.onnx", 4, images=SHAPE)
    folder = photos(tmp_path / "in", range(8))
    built = cp.build(folder, tmp_path / "a", YOLO, model=model, format="npy")
    converted = cp.convert(tensors(8), tmp_path / "b", model=model)
    assert built.shape == converted.shape == (4, *SHAPE)


def test_shares_hold_when_a_source_loses_images(tmp_path):
    sources = [photos(tmp_path / "a", range(12)), photos(tmp_path / "b", range(20, 26))]
    for number in range(10):
        (tmp_path / "b" / f"bad{number}.png").write_bytes(b"\x89PNG%d" % number)
    with pytest.raises(cp.CalibprepError, match="--count 13"):
        cp.build(sources, tmp_path / "out", YOLO, shares=[50, 50])
    result = cp.build(sources, tmp_path / "out", YOLO, shares=[50, 50], count=13)
    assert sorted(manifest_of(result.path)["sources"].values()) == [6, 7]


def as_floats(image):
    return np.asarray(image, "float32").transpose(2, 0, 1) / 127.5 - 1


def test_a_transforms_input_keeps_its_name_and_suits_its_target(tmp_path):
    folder, options = photos(tmp_path / "in", range(4)), {"extra": {"size": [40, 32]}}
    first = cp.build(folder, tmp_path / "a", as_floats, input="pixels", target="rknn", **options)
    assert cp.validate(first.path, target="rknn").ok
    again = cp.build(folder, tmp_path / "b", as_floats, like=first.path)
    assert set(cp.BatchStream(again.path)[0]) == {"pixels", "size"}


def test_the_repair_does_not_propose_a_transform_that_gave_the_fault(tmp_path):
    result = cp.build(photos(tmp_path / "in", range(4)), tmp_path / "out", as_floats)
    assert "as_floats" not in cp.validate(result.path, recipe=YOLO).repair


def test_depth_maps_may_differ_in_range(tmp_path):
    scales = [1, 1, 1, 1, 1, 80]
    maps = [tensor[:1] * scale for tensor, scale in zip(tensors(), scales, strict=True)]
    assert cp.validate(cp.convert(maps, tmp_path / "out").path).ok


def test_one_array_is_not_taken_for_batches():
    with pytest.raises(cp.CalibprepError, match="expected a BatchStream"):
        cp.Calibrator(tensors())
