"""Folders of outputs, as boards and scripts write them."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import codes, onnx_model
from pairs import heads, outputs_of, paired, random_images

from calibprep.problems import DataError, UsageError
from calibprep.runtimes import open_runner

IMAGES = random_images()


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def channels_last(array):
    return np.moveaxis(array, 1, -1)


def as_npz(number, outputs):
    np.savez(made(f"out/{number}.npz"), **outputs)


def as_unnamed_npz(number, outputs):
    arrays = [channels_last(array)[0] for array in reversed(outputs.values())]
    np.savez_compressed(made(f"out/yolov8_int8_{number:04}.npz"), *arrays)


def as_npy_files(number, outputs):
    for place, array in enumerate(outputs.values()):
        np.save(made(f"out/output{place}_sample{number + 1}.npy"), array.astype(">f8"))


def as_named_raw_files(number, outputs):
    for name, array in outputs.items():
        array.tofile(made(f"out/{number}_{name.split('/')[-1]}.bin"))


def as_qnn(number, outputs):
    made("out/execution_metadata.yaml").write_text("graphs: []")
    made("out/qnn-profiling-data_0.log").write_text("")
    for name, array in outputs.items():
        channels_last(array).tofile(made(f"out/Result_{number}/{name.replace('/', '_')}.raw"))


def as_snpe(number, outputs):
    made(f"out/Result_{number}/.DS_Store").write_text("")
    for name, array in outputs.items():
        channels_last(array).tofile(made(f"out/Result_{number}/{name}.raw"))


def as_onnx_test_data(number, outputs):
    folder = f"out/test_data_set_{number}"
    onnx.save_tensor(onnx.numpy_helper.from_array(IMAGES[number]), made(f"{folder}/input_0.pb"))
    for place, array in enumerate(outputs.values()):
        tensor = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, array.shape, array.ravel())
        onnx.save_tensor(tensor, f"{folder}/output_{place}.pb")


def as_trtexec(number, outputs):
    entries = [
        f'  {{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, array.shape))}"\n'
        f'  , "values" : [ {", ".join(f"{value:.9g}" for value in array.ravel())} ]\n  }}\n'
        for name, array in outputs.items()
    ]
    made(f"out/{number}.json").write_text(f"[\n{', '.join(entries)}]\n")


def save(writer=as_npz, order=range(12), model=None):
    outputs = outputs_of(model or heads(), IMAGES)
    for number, sample in enumerate(order):
        writer(number, outputs[sample])


def refusal(model="float.onnx"):
    with pytest.raises(DataError) as caught:
        paired(model, "out", IMAGES)
    return caught.value.problem


WRITERS = [as_npz, as_unnamed_npz, as_npy_files, as_named_raw_files, as_qnn, as_snpe]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("writer", [*WRITERS, as_onnx_test_data, as_trtexec])
def test_every_form_gives_the_values_that_were_saved(writer, batch_size):
    save(writer)
    result = paired(heads("batched.onnx", batch_size), "out", IMAGES, batch_size)
    result.assert_equal(1e-6)
    assert result.problems == []


@pytest.mark.parametrize("form", ["one archive", "numbered arrays", "named arrays"])
def test_the_outputs_of_all_samples_may_be_stacked(form):
    each = outputs_of(heads(), IMAGES)
    stacked = [channels_last(np.concatenate([one[name] for one in each])) for name in each[0]]
    if form == "one archive":
        np.savez(made("out/results.npz"), *stacked)
    else:
        for place, array in enumerate(stacked):
            np.save(made(f"out/conv{41 + place if 'numbered' in form else 'abcd'[place]}"), array)
    paired("float.onnx", "out", IMAGES).assert_equal(1e-6)


def test_a_single_entry_is_not_taken_for_the_first_sample():
    np.save(made("out/0.npy"), np.zeros((11, 3), "f4"))
    problem = refusal(heads())
    assert problem.code == "too-few-outputs" and "--count" not in problem.hint


def test_what_was_done_is_said():
    save(as_qnn)
    made("out/summary.json").write_text("{}")
    notes = paired("float.onnx", "out", IMAGES).notes
    assert "'_head_boxes' with '/head/boxes'" in notes
    assert "Raw files were read as float32" in notes
    assert "'small' from 1x4x4x8 to 1x8x4x4" in notes
    assert "without a number were not used: summary.json" in notes


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("float16", 1, 0), ("uint8", 0.04, 130), ("int8", 0.04, -3), ("uint16", 0.001, 30000)],
)
def test_the_type_of_raw_files_is_found(dtype, scale, zero_point):
    def as_native(number, outputs):
        for name, array in outputs.items():
            stored = array if scale == 1 else np.rint(array / scale) + zero_point
            path = made(f"out/Result_{number}/{name.replace('/', '_')}_native.raw")
            channels_last(stored).astype(dtype).tofile(path)

    save(as_native)
    result = paired("float.onnx", "out", IMAGES)
    result.assert_equal(0.06)
    assert f"read as {dtype}." in result.notes
    assert codes(result.problems) == ([] if scale == 1 else ["scale-fitted"])


def test_raw_outputs_of_a_smaller_input_are_not_taken_for_bytes():
    model = onnx_model("float.onnx", {"images": [1, 3, 8, 8]})
    save(lambda n, outputs: outputs["out"][..., ::2, ::2].tofile(made(f"out/{n}.raw")), model=model)
    problem = refusal()
    assert problem.code == "unpaired-outputs"
    assert "192 bytes" in problem.message and "1x3x8x8 float32" in problem.message


ORDERS = {
    "sorted as text": sorted(range(12), key=str),
    "reversed": range(11, -1, -1),
    "shifted": [*range(1, 12), 0],
    "two swapped after the first eight": [*range(9), 11, 10, 9],
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_outputs_out_of_order_are_named(order):
    random = np.random.default_rng(0)

    def noisy(number, outputs):
        as_npz(number, {k: v + random.normal(0, 0.05, v.shape) for k, v in outputs.items()})

    save(noisy, order)
    problem = refusal()
    first = next(number for number, sample in enumerate(order) if number != sample)
    assert problem.code == "outputs-out-of-order"
    assert f"{first}.npz holds what belongs in {order[first]}.npz" in problem.message


@pytest.mark.parametrize(("step", "expected"), [(1, []), (-1, ["outputs-unrelated"])])
def test_a_few_scores_can_only_raise_a_doubt_about_their_order(step, expected):
    nodes = [("ReduceMean", ["images"], "out", {"axes": [2, 3], "keepdims": 0})]
    model = onnx_model("float.onnx", {"images": [1, 3, 8, 8]}, nodes)
    save(order=range(12)[::step], model=model)
    assert codes(paired(model, "out", IMAGES).problems) == expected


def test_outputs_of_another_set_get_a_warning():
    for number, outputs in enumerate(outputs_of(heads(), 1 - IMAGES[:, :, ::-1])):
        as_npz(number, outputs)
    assert codes(paired("float.onnx", "out", IMAGES).problems) == ["outputs-unrelated"]


@pytest.mark.parametrize("damage", [np.zeros_like, lambda a: a * np.nan, lambda a: a.round() / 2])
def test_a_broken_model_is_not_called_out_of_order(damage):
    save(lambda number, outputs: as_npz(number, {k: damage(v) for k, v in outputs.items()}))
    assert paired("float.onnx", "out", IMAGES).problems == []


def test_too_few_outputs_are_named_with_the_missing_numbers():
    save(as_qnn)
    shutil.rmtree("out/Result_3")
    problem = refusal()
    assert problem.code == "too-few-outputs"
    assert "11 samples, but the set has 12; these numbers are missing: 3" in problem.message


@pytest.mark.parametrize("writer", [as_qnn, as_npy_files])
def test_the_first_outputs_serve_for_the_first_samples(writer):
    save(writer, range(7))
    assert "--count 7" in refusal().hint
    paired("float.onnx", "out", IMAGES[:7], set_size=12).assert_equal()


def test_outputs_with_a_gap_do_not_serve_for_the_first_samples():
    save(order=range(8))
    os.remove("out/6.npz")
    with pytest.raises(DataError, match="missing: 6"):
        paired("float.onnx", "out", IMAGES[:7], set_size=12)


def test_samples_of_one_scene_are_not_called_out_of_order():
    images, random = IMAGES[0] + 0.001 * IMAGES, np.random.default_rng(0)
    for number, outputs in enumerate(outputs_of(heads(), images)):
        as_npz(number, {k: v + random.normal(0, 0.05, v.shape) for k, v in outputs.items()})
    assert paired("float.onnx", "out", images).problems == []


def test_too_many_outputs_are_refused():
    save(order=[*range(12), 0])
    assert refusal().code == "surplus-outputs"


@pytest.mark.parametrize("number", [0, 10])
@pytest.mark.parametrize("change", [lambda data: data[: len(data) // 2], lambda data: data * 2])
@pytest.mark.parametrize("suffix", ["npy", "raw", "pb", "json"])
def test_a_cut_or_overlong_file_is_named(suffix, change, number):
    def one_file(number, outputs):
        path, array = made(f"out/{number}.{suffix}"), outputs["out"]
        if suffix == "npy":
            np.save(path, array)
        elif suffix == "raw":
            array.tofile(path)
        elif suffix == "pb":
            onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
        else:
            as_trtexec(number, outputs)

    save(one_file, model=onnx_model("float.onnx", {"images": [1, 3, 8, 8]}))
    path = Path(f"out/{number}.{suffix}")
    path.write_bytes(change(path.read_bytes()))
    assert refusal().file == str(path)


def test_a_cut_archive_is_named():
    save()
    os.truncate("out/5.npz", 900)
    assert (refusal().code, refusal().file) == ("bad-outputs", str(Path("out/5.npz")))


def test_an_oversized_file_is_refused_unread():
    save()
    os.truncate("out/0.npz", 257 << 20)
    assert refusal().code == "too-large"


def test_a_small_archive_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr("calibprep.runtimes.saved.MOST_BYTES", 100_000)
    save()
    np.savez_compressed("out/0.npz", zeros=np.zeros(100_000))
    assert refusal().code == "too-large"


def test_pickles_are_never_loaded():
    save(lambda number, outputs: np.save(made(f"out/{number}.npy"), outputs))
    assert "never loaded" in refusal().message


@pytest.mark.parametrize("content", [{"out": [1]}, [[1, 2]], [{"name": "a", "values": []}]])
def test_other_json_is_refused(content):
    save(lambda number, outputs: made(f"out/{number}.json").write_text(json.dumps(content)))
    assert "--exportOutput" in refusal().hint


@pytest.mark.parametrize("word", ["nan", "-nan", "inf", "-inf", "-nan(ind)"])
def test_trtexec_s_words_for_what_is_no_number_are_read(word):
    save(as_trtexec)
    path = Path("out/2.json")
    path.write_text(re.sub(r'("values" : \[ )[^,]+', rf"\g<1>{word}", path.read_text()))
    scores = paired("float.onnx", "out", IMAGES).candidate[2]["scores"]
    assert np.isfinite(scores).ravel().tolist() == [False] + [True] * 511


def test_a_folder_without_outputs_is_refused():
    heads()
    made("out/0.txt").write_text("1 2 3")
    assert refusal().code == "bad-outputs"


def test_saved_outputs_need_their_set():
    save()
    with pytest.raises(UsageError, match="needs the set"):
        open_runner("out")


@pytest.mark.parametrize("count", [None, 5])
@pytest.mark.parametrize(("target", "axes"), [("qnn", (0, 3, 1, 2)), ("trtexec", (0, 1, 2, 3))])
def test_from_a_target_s_files_to_the_command(cli, photos, target, axes, count):
    """ONNX Runtime stands in for the board, and reads the files as the board's tool would."""
    model = heads()
    cli("build", photos, f"-o set --for {target} --model {model} --scale 1/255")
    stored_shape = (1, 8, 8, 3) if target == "qnn" else (1, 3, 8, 8)
    for number, line in enumerate(Path("set/list.txt").read_text().splitlines()):
        image = np.fromfile(Path("set", line), "f4").reshape(stored_shape).transpose(axes)
        (as_qnn if target == "qnn" else as_trtexec)(number, outputs_of(model, image)[0])
    result = cli(f"compare {model} out set --json", f"--count {count}" if count else "").json
    assert result["samples"] == (count or 12)
    assert all(output["sqnr_db"] > 100 for output in result["outputs"].values())
