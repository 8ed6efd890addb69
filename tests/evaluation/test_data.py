"""From a model and a set, tensors or photos, to batches that know their origin."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from drawing import classifier, codes, onnx_model, picture, save, sources_of, write_photos

import calibprep as cp
from calibprep.evaluation.data import UnusableSet, open_batches, open_calibration
from calibprep.models.model import load_model
from calibprep.sampling.resolving import RecipeRequest
from calibprep.sets.opening import first_look

UNIT = cp.Recipe(width=32, height=32, scale=1 / 255)


@pytest.fixture
def model():
    return load_model(classifier("m.onnx"))


def tensors(batches):
    return np.concatenate([feed["images"] for feed in batches.feeds()])


def names(batches):
    return [origin.source for origin in batches.origins]


def hashes(batches):
    return {origin.source_hash for origin in batches.origins}


def pictures(folder, count, suffix="png", side=32):
    for seed in range(count):
        save(picture(seed, side, side), f"{folder}/{seed}.{suffix}")
    return folder


def class_folders():
    for seed in range(6):
        save(picture(seed, 40, 30), f"pets/{['cat', 'dog'][seed % 2]}/{seed // 2}.png")
    return "pets"


def labels_of(batches):
    truth = batches.truth
    return [o.labelled_as and truth.classes[truth.label(o.labelled_as)] for o in batches.origins]


def test_photos_and_their_set_give_the_same_batches_and_origins(model, photos):
    cp.build(photos, "set", UNIT)
    stored, live = open_batches(model, "set"), open_batches(model, photos, recipe=UNIT)
    assert (stored.set_size, live.set_size) == (12, None)
    assert list(stored.origins) == list(live.origins) and names(live) == sources_of("set")
    for batches in (stored, live, live):
        for feed, (origin,) in batches:
            tensor, placement = UNIT.apply_with_placement(photos / origin.source)
            assert np.array_equal(feed["images"], [tensor]) and origin.placement == placement
    assert stored.fingerprint == cp.BatchStream("set").fingerprint


def test_a_box_on_a_tile_is_mapped_into_its_photo(model):
    save(picture(0, 128, 64), "in/a.png")
    cp.build("in", "set", UNIT, tiles=(64, 64), tile_overlap=0, select="first")
    right = open_batches(model, "set").origins[1]
    assert right.size == (128, 64)
    assert right.to_photo(np.array([[0, 8, 16, 32]])).tolist() == [[64, 16, 96, 64]]


@pytest.mark.parametrize("form", [{"channels": "bgr", "mean": (1, 2, 3)}, {"layout": "nhwc"}])
def test_the_picture_is_what_the_model_saw(form):
    recipe = cp.Recipe(width=32, height=32, scale=1, std=7, **form)
    model = load_model(onnx_model("m.onnx", {"x": [2, *recipe.shape]}))
    batches = open_batches(model, pictures("in", 4), recipe=recipe)
    assert np.array_equal(batches.picture(batches.origins[3]), picture(3, 32, 32))


def test_at_most_takes_whole_batches_from_all_over(photos):
    model = load_model(classifier("m.onnx", (2, 3, 32, 32)))
    seen = []
    batches = open_batches(model, photos, recipe=UNIT, progress=lambda *step: seen.append(step))
    seen.clear()
    places = [[origin.place for origin in batch.origins] for batch in batches.at_most(5)]
    assert places == [[0, 1], [6, 7]] and seen == [(2, 4), (4, 4)]


def test_a_remainder_is_said_once(calib):
    batches = open_batches(load_model(classifier("m.onnx", (5, 3, 32, 32))), calib)
    (problem,) = batches.problems
    assert "2 images of 12 dropped" in problem.message and batches.samples == 10


def test_flat_rows_are_read_as_the_model_takes_them():
    rows = np.random.default_rng(0).random((10, 784), "f4")
    np.save("rows.npy", rows)
    batches = open_batches(load_model(onnx_model("m.onnx", {"images": ["n", 784]})), "rows.npy")
    assert np.array_equal(tensors(batches), rows) and batches.picture(batches.origins[0]) is None
    assert names(batches)[3] == "rows.npy[3]"


@pytest.mark.parametrize("suffix", ["png", "ppm", "jpg"])
def test_pictures_at_the_models_size_stay_a_set(model, suffix):
    data = open_calibration(model, pictures("in", 12, suffix), recipe=UNIT)
    assert names(data.calibration) == [f"{number}.{suffix}" for number in range(12)]
    assert data.is_checked_on_the_set and data.calibration.set_size


@pytest.mark.parametrize("fault", ["size", "damage", "stray tensor"])
def test_photos_that_are_no_set_are_a_source(model, fault):
    pictures("in", 12)
    if fault == "size":
        save(picture(99, 48, 40), "in/99.png")
    elif fault == "damage":
        Path("in/99.png").write_bytes(Path("in/0.png").read_bytes()[:200])
    else:
        np.save("in/mean.npy", np.float32([1, 2, 3]))
    batches = open_batches(model, "in", recipe=UNIT)
    assert not batches.set_size and batches.samples == 12 + (fault == "size")
    said = {"size": [], "damage": ["skipped"], "stray tensor": ["passed-over"]}
    assert codes(batches.problems) == said[fault]


@pytest.mark.parametrize("odd", ["0", "99"])
def test_a_ppm_of_another_size_is_a_fault_of_its_set(model, odd):
    save(picture(99, 48, 40), f"{pictures('in', 12, 'ppm')}/{odd}.ppm")
    with pytest.raises(UnusableSet, match=f"{odd}.ppm"):
        open_batches(model, "in", recipe=UNIT)


@pytest.mark.parametrize("label", ["", " 3"])
def test_a_first_look_shows_that_a_list_names_photos(model, label):
    pictures("in", 20, side=40)
    Path("all.txt").write_text("".join(f"in/{number}.png{label}\n" for number in range(20)))
    assert not open_batches(model, "all.txt", recipe=UNIT).set_size
    assert first_look("all.txt").picture_sizes == {(40, 40)}


def test_headerless_files_are_told_their_suffix(model):
    Path("in").mkdir()
    UNIT.apply(picture(0)).tofile("in/0.bin")
    with pytest.raises(UnusableSet, match=r"must end in \.raw"):
        open_batches(model, "in", recipe=UNIT)


def test_faulty_tensors_are_not_replaced_by_the_photos_beside_them(model):
    for seed in range(4):
        save(picture(seed, 40, 40), f"in/{seed}.jpg")
        np.save(f"in/{seed}.npy", UNIT.apply(f"in/{seed}.jpg") * (255 if seed == 2 else 1))
    with pytest.raises(UnusableSet, match=r"2\.npy"):
        open_batches(model, "in", recipe=UNIT)


def test_metadata_settles_the_recipe_unless_the_user_does(photos):
    proto = onnx.load(classifier("m.onnx"))
    onnx.helper.set_model_props(proto, {"author": "Ultralytics", "task": "detect"})
    onnx.save(proto, "m.onnx")
    model, preset = load_model("m.onnx"), cp.Recipe.preset("yolov8", width=32, height=32)
    for data in (photos, pictures("fitting", 3)):
        batches = open_batches(model, data)
        assert batches.recipe == preset and "--preset ultralytics" in batches.notes[0]
    cp.build(photos, "set", UNIT)
    for data, recipe in [("set", None), (photos, UNIT)]:
        batches = open_batches(model, data, recipe=recipe)
        assert (batches.recipe, batches.notes) == (UNIT, [])


@pytest.mark.parametrize("recipe", [None, cp.Recipe(width=32, height=32), RecipeRequest({})])
def test_the_scale_for_photos_is_never_guessed(model, photos, recipe):
    with pytest.raises(cp.CalibprepError, match=r"--preset"):
        open_batches(model, photos, recipe=recipe)


def test_a_transform_makes_every_input_and_a_recipe_only_one(photos):
    model = load_model(onnx_model("m.onnx", {"images": [1, 3, 32, 32], "gain": []}))

    def transform(image):
        return {"images": UNIT.apply(np.array(image)), "gain": np.float32(2)}

    feed = open_batches(model, photos, transform=transform)[0].feed
    assert (feed["images"].shape, feed["gain"].shape) == ((1, 3, 32, 32), ())
    with pytest.raises(cp.CalibprepError, match=r"--extra.*--transform"):
        open_batches(model, photos, recipe=UNIT)
    with pytest.raises(cp.CalibprepError, match="both a recipe and --transform"):
        open_batches(model, photos, recipe=UNIT, transform=transform)


@pytest.mark.parametrize(
    ("options", "calibrating", "checking"),
    [
        ({}, 8, 4),
        ({"most_checked": 2}, 10, 2),
        ({"count": 5, "most_checked": 3}, 5, 3),
        ({"count": 11}, 11, 1),
    ],
)
def test_some_photos_calibrate_and_others_check(model, photos, options, calibrating, checking):
    data = open_calibration(model, photos, recipe=UNIT, **options)
    cp.build(photos, "set", UNIT, count=calibrating)
    assert np.array_equal(tensors(data.calibration), np.concatenate(list(cp.BatchStream("set"))))
    assert data.check.samples == checking and not data.is_checked_on_the_set
    assert hashes(data.check).isdisjoint(hashes(data.calibration))


@pytest.mark.parametrize("count", [12, "all"])
def test_a_count_may_leave_no_photo_to_check_on(model, photos, count):
    data = open_calibration(model, photos, recipe=UNIT, count=count)
    assert data.is_checked_on_the_set and data.calibration.samples == 12


def test_a_count_is_met_or_refused(model, photos, calib):
    assert names(open_batches(model, calib, count=3)) == sources_of(calib)[:3]
    for data, recipe in [(calib, None), (photos, UNIT)]:
        for open_data in (open_batches, open_calibration):
            with pytest.raises(cp.CalibprepError, match="too few for a count of 13"):
                open_data(model, data, recipe=recipe, count=13)


@pytest.mark.parametrize("check", ["in", "all tiles"])
def test_whole_photos_are_held_out(model, check):
    tiles = {"tiles": (40, 40), "tile_overlap": 0.5}
    pictures("in", 3, side=80)
    cp.build("in", "set", UNIT, count=3, **tiles)
    cp.build("in", "all tiles", UNIT, **tiles)
    data = open_calibration(model, "set", check=check)
    assert data.is_checked_on_the_set and "check-overlaps" in codes(data.problems)
    shutil.copy("in/0.png", "in/renamed.png")
    save(picture(9, 80, 80), "in/new.png")
    cp.build("in", "all tiles", UNIT, force=True, **tiles)
    data = open_calibration(model, "set", check=check)
    assert names(data.check) == ["new.png"] * 9 and not data.is_checked_on_the_set


def test_only_the_photos_that_check_are_prepared(model):
    prepared = set()

    def transform(image):
        prepared.add(image.tobytes())
        return UNIT.apply(np.array(image))

    cp.build(pictures("in", 20, side=40), "set", transform, count=10)
    prepared.clear()
    data = open_calibration(model, "set", check="in", transform=transform, most_checked=3)
    assert len(prepared) == data.check.samples == 3


def test_tensors_from_elsewhere_are_held_out_by_their_values(model, photos):
    everything = np.concatenate(list(cp.BatchStream.from_images(photos, UNIT)))
    np.save("used.npy", everything[:8])
    np.save("all.npy", everything)
    for check in (photos, "all.npy"):
        data = open_calibration(model, "used.npy", check=check, recipe=UNIT, most_checked=4)
        assert np.array_equal(tensors(data.check), everything[8:])


def test_a_set_to_check_on_must_have_the_same_values(model, photos):
    cp.build(photos, "set", UNIT, count=4)
    cp.build(photos, "other", cp.Recipe(width=32, height=32, scale=1), format="npy")
    with pytest.raises(UnusableSet, match="was built with values"):
        open_calibration(model, "set", check="other")


def test_the_split_is_that_of_the_check(model):
    write_photos("used", 3)
    for seed in range(6):
        save(picture(50 + seed, 40, 30), f"data/{['train', 'val'][seed % 2]}/{seed}.png")
    data = open_calibration(model, "used", check="data", split="val", recipe=UNIT)
    assert sorted(Path(name).stem for name in names(data.check)) == ["1", "3", "5"]


def test_a_sources_labels_outlive_its_archive(model):
    with zipfile.ZipFile("data.zip", "w") as archive:
        for seed in range(3):
            archive.write(save(picture(seed, 40, 30), f"{seed}.png"), f"images/{seed}.png")
            archive.writestr(f"labels/{seed}.txt", f"{seed} 0.5 0.5 0.2 0.2\n")
    batches = open_batches(model, "data.zip", recipe=UNIT, with_truth=True)
    for origin in batches.origins:
        (found,) = batches.truth.objects(origin.labelled_as)
        assert found.class_id == int(Path(origin.source).stem)
    assert open_batches(model, "data.zip", recipe=UNIT).truth is None


def test_a_set_finds_its_labels_by_the_photos_bytes(model):
    cp.build(class_folders(), "set", UNIT)
    expected = [name.split("/")[0] for name in sources_of("set")]
    assert labels_of(open_batches(model, "set", labels="pets")) == expected
    Path("pets/cat/0.png").rename("swap")
    Path("pets/cat/1.png").rename("pets/dog/new name.png")
    Path("pets/dog/0.png").unlink()
    Path("swap").rename("pets/dog/0.png")
    batches = open_batches(model, "set", labels="pets")
    found = dict(zip(names(batches), labels_of(batches), strict=True))
    assert (found["cat/0.png"], found["cat/1.png"], found["cat/2.png"]) == ("dog", "dog", "cat")
    assert codes(batches.problems) == ["labels-differ"]


def test_tensors_find_their_labels_by_name_but_never_by_a_guess(model):
    class_folders()
    save(picture(9, 40, 30), "pets/dog/only.png")
    Path("in").mkdir()
    for seed, name in enumerate(["0", "only"]):
        np.save(f"in/{name}.npy", UNIT.apply(picture(seed)))
    batches = open_batches(model, "in", labels="pets")
    assert labels_of(batches) == [None, "dog"] and "unlabelled" in codes(batches.problems)


def test_labels_that_are_not_the_sets_are_refused(model, photos, calib):
    with pytest.raises(cp.CalibprepError, match="no labels for any"):
        open_batches(model, calib, labels=class_folders())
    with pytest.raises(cp.CalibprepError, match="class folders"):
        open_batches(model, calib, labels=photos)


@pytest.mark.parametrize("labels", [None, "in/annotations.json"])
def test_pictures_that_pass_as_a_set_keep_their_labels(model, labels):
    pictures("in/images", 3)
    content = {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 32, "height": 32} for n in range(3)],
        "annotations": [{"id": 1, "image_id": 2, "category_id": 7, "bbox": [1, 2, 8, 8]}],
        "categories": [{"id": 7, "name": "cup"}],
    }
    Path("in/annotations.json").write_text(json.dumps(content))
    batches = open_batches(model, "in", recipe=UNIT, labels=labels, with_truth=True)
    last = batches.origins[2]
    assert batches.set_size and batches.truth.objects(last.labelled_as)[0].class_id == 7
    assert last.to_photo(np.array([[1, 2, 9, 10]])).tolist() == [[1, 2, 9, 10]]


def test_a_count_draws_from_all_of_a_sorted_set(model):
    cp.build(pictures("in", 40), "set", UNIT, select="first")
    few, more = (open_batches(model, "set", count=count).origins for count in (10, 20))
    assert set(few) < set(more) and {each.place // 10 for each in more} == {0, 1, 2, 3}
    first = open_batches(model, "set", count=10, select="first")
    assert [each.place for each in first.origins] == list(range(10))


def test_a_set_is_held_out_of_another_and_refuses_options_for_photos(model, photos, calib):
    cp.build(photos, "used", UNIT, count=5)
    assert names(open_batches(model, calib, exclude="used")) == sources_of(calib)[5:]
    for option in ({"categories": "cat"}, {"tiles": 32}, {"exclude": "*.jpg"}, {"split": "val"}):
        with pytest.raises(cp.CalibprepError, match="only for photos"):
            open_batches(model, calib, **option)
    with pytest.raises(cp.CalibprepError, match="only for photos"):
        open_calibration(model, "used", check=calib, categories="cat")
    np.save("bare.npy", tensors(open_batches(model, calib)))
    with pytest.raises(cp.CalibprepError, match="none can be excluded"):
        open_batches(model, "bare.npy", exclude="used")


def test_a_list_with_labels_stays_a_source_beside_a_set(model):
    pictures("in", 4, side=40)
    Path("val.txt").write_text("".join(f"{number}.png {number % 2}\n" for number in range(4)))
    cp.build("in", "set", UNIT, format="npy")
    batches = open_batches(model, "val.txt", recipe=UNIT, images="in", with_truth=True)
    assert sorted(labels_of(batches)) == ["0", "0", "1", "1"]


def test_a_check_has_the_sets_classes_if_it_can(model):
    cp.build(class_folders(), "set", UNIT, categories="cat", count=1)
    assert labels_of(open_calibration(model, "set", check="pets").check) == ["cat", "cat"]
    assert open_calibration(model, "set", check=write_photos("plain", 3)).check.samples == 3


def test_tiles_of_one_photo_never_both_calibrate_and_check(model):
    data = open_calibration(model, pictures("in", 6, side=80), recipe=UNIT, tiles=40)
    assert (len(hashes(data.calibration)), len(hashes(data.check))) == (4, 2)
    assert hashes(data.calibration).isdisjoint(hashes(data.check))


@pytest.mark.parametrize("check", [None, "in", "all"])
def test_a_larger_check_goes_on_from_the_check(model, check):
    cp.build(pictures("in", 20, side=40), "all", UNIT, select="first")
    cp.build("in", "set", UNIT, count=6)
    given = ("set", {"check": check}) if check else ("in", {"count": 6, "recipe": UNIT})
    data = open_calibration(model, given[0], **given[1], most_checked=4)
    for most, expected in [(9, 9), (100, 14)]:
        larger = data.larger_check(most)
        assert larger.samples == expected and names(larger)[:4] == names(data.check)
        assert hashes(larger).isdisjoint(hashes(data.calibration))
        assert np.array_equal(tensors(larger)[:4], tensors(data.check))
    assert data.larger_check(4) is data.check


def test_both_parts_have_their_labels(model):
    divided = open_calibration(model, class_folders(), recipe=UNIT)
    cp.build("pets", "set", UNIT, count=3)
    cp.build("pets", "held", UNIT, exclude="set")
    on_the_set = open_calibration(model, "set", labels="pets")
    held_out = open_calibration(model, "set", check="held", labels="pets")
    for batches in (divided.calibration, divided.check, on_the_set.check, held_out.check):
        assert labels_of(batches) == [name.split("/")[0] for name in names(batches)] != []
