"""Tensors made by a plain script, with the mistakes that cost accuracy."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawing import codes, picture, save

import calibprep as cp
from calibprep.recipes.presets import PRESETS

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RESNET = cp.Recipe.preset("torchvision", width=128, height=128)
YOLOX = cp.Recipe.preset("yolox", width=128, height=128)


@pytest.fixture(scope="module", params=["drawn", "real"])
def originals(request):
    if request.param == "drawn":
        return [picture(seed, 300, 200) for seed in range(32)]
    return [
        cv2.imread(str(path))[..., ::-1] for path in request.getfixturevalue("real_photos")[:32]
    ]


@pytest.fixture(scope="module", params=["uint8", "float32"])
def pixels(originals, request):
    """Resized before or after the cast to floats, as scripts do both."""
    return np.array(
        [cv2.resize(image.astype(request.param), (128, 128)) for image in originals], "f4"
    )


def normalised(pixels):
    return (pixels / 255 - MEAN) / STD


def audit(images, recipe=None):
    np.save("x.npy", np.ascontiguousarray(images.transpose(0, 3, 1, 2), "f4"))
    return cp.validate("x.npy", recipe=recipe).problems


def letterboxed(originals, fill):
    canvases = np.full((len(originals), 128, 128, 3), fill, "f4")
    for canvas, image in zip(canvases, originals, strict=True):
        small = cv2.resize(image, [side * 128 // max(image.shape) for side in image.shape[1::-1]])
        canvas[: small.shape[0], : small.shape[1]] = small[..., ::-1]
    return canvases


@pytest.mark.parametrize(
    ("recipe", "mistake", "cause"),
    [
        (RESNET, lambda p: p, "not normalised"),
        (RESNET, lambda p: p / 255, "mean and std are missing"),
        (RESNET, lambda p: normalised(p / 255), "divided by 255 twice"),
        (RESNET, lambda p: p / 255 / 255, "divided by 255 twice"),
        (RESNET, lambda p: normalised(normalised(p) * 255), "applied twice"),
        (YOLOX, lambda p: p / 255, "divided by 255, which this recipe is not"),
        (YOLOX, normalised, "ImageNet's mean and std"),
    ],
)
def test_a_mistake_in_every_image_is_caught_with_its_cause(pixels, recipe, mistake, cause):
    errors = [p for p in audit(mistake(pixels), recipe) if p.severity == "error"]
    assert len(errors) >= 30
    assert sum(cause in problem.message for problem in errors) > len(errors) / 2


@pytest.mark.parametrize("recipe", [RESNET, None])
@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda p: p, {"out-of-range", "range-outlier"}),
        (lambda p: normalised(p / 255), {"narrow-range", "range-outlier"}),
        (lambda p: np.where(p == p.max(), 1e30, normalised(p)), {"out-of-range", "range-outlier"}),
        (lambda p: np.where(p == p.max(), np.nan, normalised(p)), {"not-finite"}),
        (lambda p: np.where(p == p.max(), -np.inf, normalised(p)), {"not-finite"}),
        (lambda p: p * 0, {"black-frame"}),
        (lambda p: normalised(p * 0), {"black-frame"}),
        (lambda p: normalised(p * 0 + 4), {"black-frame"}),
        (lambda p: normalised(p * 0 + 114), {"flat-frame"}),
    ],
)
def test_one_bad_image_in_32_is_named(pixels, recipe, spoil, expected):
    images = normalised(pixels)
    images[17] = spoil(pixels[17])
    (problem,) = audit(images, recipe)
    assert (problem.file, problem.index) == ("x.npy", 17) and problem.code in expected
    assert (problem.severity == "warning") == (problem.code == "flat-frame")


def test_padding_of_another_colour(originals):
    assert audit(letterboxed(originals, 114), YOLOX) == []
    (problem,) = audit(letterboxed(originals, 0), YOLOX)
    assert (problem.code, problem.severity) == ("padding-colour", "warning")
    assert "padded with 0, but the recipe's fill is 114" in problem.message


@pytest.mark.parametrize("recipe", [RESNET, None])
@pytest.mark.parametrize("share", [1, 16, 31, 32])
@pytest.mark.parametrize(
    "change",
    [
        lambda p: p // 10,
        lambda p: 255 - p // 8,
        lambda p: cv2.blur(p, (25, 25)),
        lambda p: p // 5 + 130,
    ],
    ids=["dark", "bright", "blurred", "foggy"],
)
def test_ordinary_photos_raise_no_error(originals, change, share, recipe):
    images = [
        cv2.resize(change(p) if n < share else p, (128, 128)) for n, p in enumerate(originals)
    ]
    assert [p for p in audit(normalised(np.array(images)), recipe) if p.severity == "error"] == []


@pytest.mark.parametrize("preset", PRESETS)
def test_real_photos_raise_nothing_under_any_preset(data, preset):
    recipe = cp.Recipe.preset(preset, width=160, height=160)
    options = {"format": "npy"} if recipe.dtype else {}
    assert cp.build(data / "coco", "set", recipe, **options).warnings == []
    assert cp.validate("set").problems == []
    Path("set/manifest.json").unlink()
    assert cp.validate("set").problems == cp.validate("set", recipe=recipe).problems == []


def test_a_wrong_layout_by_shape_and_by_reshape(pixels):
    np.save("x.npy", normalised(pixels).astype("f4"))
    assert cp.validate("x.npy").ok
    assert codes(cp.validate("x.npy", recipe=RESNET).problems) == ["wrong-layout"]
    np.save("x.npy", pixels.reshape(32, 3, 128, 128))
    assert codes(cp.validate("x.npy").problems) == ["wrong-layout"]


def test_noise_is_noticed():
    assert codes(audit(np.random.default_rng(0).random((8, 64, 64, 3)))) == ["noise"]


def test_frames_of_a_few_scenes_are_noticed_by_build_and_validate(originals):
    random = np.random.default_rng(0)
    for n in range(40):
        x, y = random.integers(0, 8, 2)
        frame = cv2.resize(originals[n % 3], (328, 248))[y : y + 240, x : x + 320]
        frame = frame * random.uniform(0.9, 1.1) + random.normal(0, 3, frame.shape)
        save(frame.clip(0, 255).astype(np.uint8), f"in/{n}.jpg")
    built = cp.build("in", "set", YOLOX, format="npy")
    assert codes(built.warnings) == codes(cp.validate("set").problems) == ["near-duplicates"]


@pytest.fixture
def sound():
    return np.array([picture(n, 20, 16).transpose(2, 0, 1) for n in range(8)], "f4") / 255


@pytest.mark.parametrize(
    ("container", "file", "index"),
    [
        ("folder", "1.npy", 1),
        ("images", "5.npy", None),
        ("npz", "x.npz:images", 5),
        ("batch", "b1.batch", 1),
        ("raw", "1.raw", 1),
    ],
)
def test_each_container_names_the_file_and_the_index(sound, container, file, index):
    sound[5] *= 255
    Path("in").mkdir()
    for n, part in enumerate(sound if container == "images" else np.split(sound, 2)):
        if container == "batch":
            Path(f"in/b{n}.batch").write_bytes(
                struct.pack("<4i", *part.shape) + part.tobytes() + bytes(16)
            )
        elif container == "raw":
            part.tofile(f"in/{n}.raw")
        elif container != "npz":
            np.save(f"in/{n}.npy", part)
    if container == "npz":
        np.savez_compressed("in/x.npz", images=sound, sizes=np.ones((8, 2)))
    (problem,) = cp.validate("in", width=20, height=16).problems
    assert (problem.code, problem.file, problem.index) == ("range-outlier", file, index)


def test_raw_files_need_a_stated_shape(sound, cli):
    sound.tofile("x.raw")
    assert "do not say their shape" in cli("validate x.raw", status=2).err
    assert "short-data" in cli("validate x.raw --size 21x16", status=1).out


@pytest.mark.parametrize(
    ("odd", "code", "is_ok"),
    [
        (lambda a: a[:1], "wrong-shape", False),
        (lambda a: a[..., :19], "wrong-shape", False),
        (lambda a: a.astype("f8"), "wrong-dtype", False),
        (lambda a: a.astype(">f4"), "wrong-dtype", False),
        (np.asfortranarray, "fortran-order", True),
        (lambda a: a[[0, 0]], "duplicate", True),
    ],
)
def test_a_file_unlike_the_rest(sound, odd, code, is_ok):
    for n, part in enumerate(np.split(sound, 4)):
        np.save(f"{n}.npy", odd(part) if n == 3 else part)
    result = cp.validate(".")
    assert [(p.code, p.file) for p in result.problems] == [(code, "3.npy")] and result.ok == is_ok


def test_counts_that_do_not_suit_the_tool(sound):
    np.save("x.npy", sound.transpose(0, 2, 3, 1).copy() * 255)
    result = cp.validate("x.npy", batch_size=3, target="hailo")
    assert result.ok and codes(result.problems) == ["few-images", "remainder"]


def test_swapped_channels_and_overshoot_get_their_own_words(originals):
    sharp = np.array([cv2.resize(image, (128, 128)) for image in originals])
    sharp[:, :8, :8], sharp[:, :8, 8:16] = 0, 255
    swapped = audit(normalised(sharp)[..., ::-1], RESNET)
    assert swapped and all("RGB and BGR are swapped" in problem.message for problem in swapped)
    cubic = [
        cv2.resize(image.astype("f4"), (90, 90), interpolation=cv2.INTER_CUBIC) for image in sharp
    ]
    assert codes(audit(np.array(cubic), cp.Recipe(width=90, height=90, scale=1))) == ["overshoot"]


def test_one_scrambled_image_is_pointed_at(pixels):
    images = pixels.copy()
    images[9] = pixels[9].reshape(3, 128, 128).transpose(1, 2, 0)
    assert [(problem.code, problem.index) for problem in audit(images)] == [("wrong-layout", 9)]


def test_float64_is_noticed_in_raw_and_in_npy(sound):
    (sound.astype("f8") / 3).tofile("x.raw")
    np.save("x.npy", sound.astype("f8"))
    assert not cp.validate("x.raw", width=20, height=16)
    assert codes(cp.validate("x.npy").problems) == ["wrong-dtype"]
    assert not cp.validate("x.npy", target="modelopt")


def test_batches_that_a_tool_cannot_feed(sound):
    np.save("stacked.npy", sound[:, None])
    sound.tofile("x.raw")
    assert codes(cp.validate("stacked.npy", target="modelopt").problems) == ["wrong-shape"]
    assert codes(cp.validate("stacked.npy", batch_size=9).problems) == ["too-few"]
    assert not cp.validate("x.raw", width=20, height=16, target="trtexec", batch_size=1)


def test_haze_is_not_blamed_on_a_mistake_that_narrows_nothing(originals):
    hazy = [cv2.resize(image.astype("f4") * 0.3 + 150, (128, 128)) for image in originals]
    (problem,) = audit(normalised(np.array(hazy)), RESNET)
    assert problem.code == "narrow-range" and "likely cause" not in problem.message


@pytest.mark.parametrize(
    "shape",
    [(64, 1, 1, 1), (64, 1, 1, 6), (64, 1, 128, 3), (64, 3, 1, 50), (64, 128, 9), (9, 1, 12, 500)],
)
def test_sensor_readings_are_not_judged_as_photos(shape):
    readings = np.random.default_rng(0).random(shape, "f4")
    readings[5], readings[6] = 0, 40
    np.save("readings.npy", readings)
    assert cp.validate("readings.npy").problems == []
    readings[7] = np.nan
    np.save("readings.npy", readings)
    assert codes(cp.validate("readings.npy").problems) == ["not-finite"]
