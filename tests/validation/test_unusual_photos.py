"""Sound photos that look like mistakes raise no error, and the mistakes still do."""

import cv2
import numpy as np
import pytest
from drawing import picture

import calibprep as cp
from calibprep.recipes.presets import PRESETS
from calibprep.recipes.recipe import values_of
from calibprep.validation.audit import judge, judge_structure, measure

COUNT, SIDE = 4, 160


def grey(plane):
    return np.repeat(np.clip(plane, 0, 255).astype(np.uint8)[..., None], 3, axis=2)


def stars(seed, width, height):
    random = np.random.default_rng(seed)
    sky = grey(random.integers(0, 1 + seed % 4, (height, width)) + 5 * (seed % 2))
    for x, y in random.integers(0, (width, height), (25, 2)).tolist():
        cv2.circle(sky, (x, y), 2, [int(random.integers(90, 256))] * 3, -1)
    return sky


def page(seed, width, height, paper=(255, 255, 255), ink=(0, 0, 0)):
    sheet, random = np.full((height, width, 3), paper, np.uint8), np.random.default_rng(seed)
    for line in range(1 + seed % 4):
        words = "".join(random.choice(list("abcdefgh ijklmnop "), 60))
        corner = 10, 30 + 11 * seed + 24 * line
        cv2.putText(sheet, words, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.5, ink, 1)
    return sheet


def ruled(seed, width, height):
    sheet = np.full((height, width, 3), 250, np.uint8)
    for top in range(20 + 3 * seed, 200, 40):
        sheet[top : top + 6, 10 : width - 10] = 20
    return sheet


KINDS = {
    "hazy": lambda *form: np.uint8(picture(*form) * 0.45 + 120),
    "foggy": lambda *form: picture(*form) // 5 + 130,
    "snowy": lambda *form: 255 - picture(*form) // 4,
    "thermal": lambda *form: grey(picture(*form)[..., 0] // 8 + 125),
    "stars": stars,
    "text": page,
    "blue ink": lambda *form: page(*form, paper=(250, 245, 225), ink=(20, 30, 140)),
    "ruled": ruled,
}
RESIZERS = [
    ("uint8", cv2.INTER_LINEAR),
    ("uint8", cv2.INTER_AREA),
    ("float32", cv2.INTER_LINEAR),
    ("float32", cv2.INTER_AREA),
    ("float32", cv2.INTER_CUBIC),
]
MODELS = [name for name, preset in PRESETS.items() if preset.fields]


def resized(originals, dtype, filter):
    return np.array(
        [
            cv2.resize(image.astype(dtype), (SIDE, SIDE), interpolation=filter)
            for image in originals
        ],
        "f4",
    )


def errors(values, recipe, is_stated=True):
    """`values` are N x H x W x C."""
    values = values.transpose(0, 3, 1, 2) if recipe.layout == "nchw" else values
    tensors = np.ascontiguousarray(values, "f4")
    measures = [measure(("x", n), tensor, recipe.layout) for n, tensor in enumerate(tensors)]
    problems = judge(measures, values_of(recipe) if is_stated else None, None)
    problems += judge_structure(measures, recipe.layout, problems)
    return [problem for problem in problems if problem.severity == "error"]


def normalised(pixels, recipe):
    pixels = pixels[..., ::-1] if recipe.channels == "bgr" else pixels
    return (pixels * np.float32(recipe.scale) - np.float32(recipe.mean)) / np.float32(recipe.std)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(320, 320), (437, 301)], ids=["halved", "odd"])
def test_sound_photos_raise_no_error_under_any_preset(kind, size):
    originals = [KINDS[kind](seed, *size) for seed in range(COUNT)]
    for resizer in RESIZERS:
        pixels = resized(originals, *resizer)
        for preset in MODELS:
            recipe = cp.Recipe.preset(preset, width=SIDE, height=SIDE)
            assert errors(normalised(pixels, recipe), recipe) == [], (preset, resizer)
        assert errors(normalised(pixels, recipe), recipe, is_stated=False) == [], resizer


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("preset", "mistake"),
    [
        ("keras-tf", lambda pixels: pixels / 255),
        ("keras-tf", lambda pixels: pixels / 255 - 0.5),
        ("clip", lambda pixels: pixels / 255),
        ("clip", lambda pixels: pixels / 127.5 - 1),
        ("torchvision", lambda pixels: pixels / 255 - (0.485, 0.456, 0.406)),
        ("rtmdet", lambda pixels: pixels / 255),
        ("keras-caffe", lambda pixels: pixels / 127.5 - 1),
        ("ultralytics", lambda pixels: pixels / 255 / 255),
    ],
)
def test_mistakes_that_stay_inside_the_recipes_range_are_errors(preset, mistake, dtype):
    originals = [picture(seed, 437, 301) for seed in range(COUNT)]
    recipe = cp.Recipe.preset(preset, width=SIDE, height=SIDE)
    found = errors(mistake(resized(originals, dtype, cv2.INTER_LINEAR)), recipe)
    assert [problem.code for problem in found] == ["narrow-range"] * COUNT


def test_a_narrow_set_gets_one_warning():
    originals = [KINDS["hazy"](seed, 437, 301) for seed in range(COUNT)]
    recipe = cp.Recipe.preset("keras-tf", width=SIDE, height=SIDE)
    np.save("x.npy", normalised(resized(originals, "float32", cv2.INTER_LINEAR), recipe))
    (problem,) = cp.validate("x.npy", recipe=recipe).problems
    assert (problem.code, problem.severity) == ("narrow-range", "warning")
