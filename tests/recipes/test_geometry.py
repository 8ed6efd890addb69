import cv2
import numpy as np
import pytest
from drawing import picture
from hypothesis import given
from hypothesis import strategies as st

import calibprep as cp
from calibprep.recipes.canvas import FILTERS, linear_in_numpy
from calibprep.recipes.geometry import ROUNDINGS, place
from calibprep.recipes.recipe import geometry_of

sides = st.integers(1, 5000)
roundings = st.sampled_from(list(ROUNDINGS))


@pytest.mark.parametrize(
    ("preset", "side", "source", "expected"),
    [  # what each family's own code gives: x, y, width, height
        ("ultralytics", 640, (1280, 721), (0, 140, 640, 360)),
        ("ultralytics", 640, (1280, 723), (0, 139, 640, 362)),
        ("ultralytics", 640, (4000, 3), (0, 319, 640, 1)),
        ("yolox", 640, (1280, 723), (0, 0, 640, 361)),
        ("yolox", 640, (1077, 480), (0, 0, 639, 285)),
        ("rtmdet", 640, (1280, 721), (0, 0, 640, 361)),
        ("torchvision", 224, (640, 427), (-80, -16, 383, 256)),
        ("ultralytics-classify", 224, (640, 427), (-56, 0, 335, 224)),
        ("clip", 224, (640, 427), (-55, 0, 335, 224)),
    ],
)
def test_placements_of_the_model_families(preset, side, source, expected):
    at = place(geometry_of(cp.Recipe.preset(preset, width=side, height=side)), *source)
    assert (at.x, at.y, at.width, at.height) == expected


@given(sides, sides, sides, sides, roundings)
def test_a_letterbox_fits_inside_centred_and_keeps_the_shape(width, height, w, h, rounding):
    at = place(geometry_of(cp.Recipe(width=width, height=height, rounding=rounding)), w, h)
    ratio = min(width / w, height / h)
    assert 1 <= at.width <= width and 1 <= at.height <= height
    assert abs(at.width - w * ratio) <= 1.001 and abs(at.height - h * ratio) <= 1.001
    assert width - at.width - 2 * at.x in (0, 1) and height - at.height - 2 * at.y in (0, 1)


@given(sides, sides, sides, sides, roundings, st.floats(0.25, 1))
def test_a_crop_covers_the_canvas(width, height, w, h, rounding, fraction):
    fields = {"fit": "crop", "rounding": rounding, "crop_fraction": fraction}
    at = place(geometry_of(cp.Recipe(width=width, height=height, **fields)), w, h)
    assert at.x <= 0 and at.y <= 0 and at.x + at.width >= width and at.y + at.height >= height


@given(st.lists(st.integers(1, 90), min_size=4, max_size=4), st.integers(0, 99))
def test_the_numpy_filter_equals_opencv(lengths, seed):
    height, width, *size = lengths
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    ours = linear_in_numpy(pixels, tuple(size), slice(0, size[1]), slice(0, size[0]))
    # OpenCV's Arm builds round in another way.
    allowed = 0 if "x86_64" in cv2.getBuildInformation() else 2
    assert np.abs(ours.astype(int) - cv2.resize(pixels, size)).max() <= allowed


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("fit", ["letterbox", "crop"])
def test_a_sliver_keeps_its_pixels(fit, filter):
    recipe = cp.Recipe(width=300, height=300, fit=fit, filter=filter)
    tensor = recipe.apply(np.full((2, 20_000, 3), 200, np.uint8))
    assert (tensor == 200).sum() == 3 * 300 * (1 if fit == "letterbox" else 300)


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
def test_boxes_map_back_to_the_source(fit):
    pixels = np.zeros((300, 500, 3), np.uint8)
    pixels[100:180, 220:300] = 255
    tensor, placement = cp.Recipe(width=200, height=160, fit=fit).apply_with_placement(pixels)
    rows, columns = np.nonzero(tensor[0] > 127)
    box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert np.abs(placement.to_source([box]) - [220, 100, 300, 180]).max() < 2


def test_detections_with_scores_are_refused():
    _, placement = cp.Recipe(width=8, height=8).apply_with_placement(picture(0))
    with pytest.raises(cp.CalibprepError, match="last axis of 4 or 2"):
        placement.to_source(np.zeros((3, 6)))
