"""The page of `compare`, in a real browser."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from drawing import onnx_model, picture, save
from PIL import Image
from test_report import browser, opened  # noqa: F401

import calibprep as cp

pytestmark = [pytest.mark.slow, pytest.mark.posix]

MARKUP = "<img src=x onerror=console.error(1)>\"'&"
RECIPE = cp.Recipe(width=52, height=26, scale="1/255", fit="stretch")  # drawn ten times as large


@pytest.fixture
def page_of(browser):  # noqa: F811
    """The second model's outputs are negative, by which the decode function knows them."""

    def page(key, in_float, in_int8, data="in", **options):
        for number in range(3):
            save(picture(number), f"in/{number}{MARKUP}.png")

        def answers(value):
            return {key: value} if key else value

        cp.compare(
            onnx_model("float.onnx", {"images": [1, 3, 26, 52]}),
            lambda inputs: {"out": -inputs["images"]},
            data,
            recipe=RECIPE if data == "in" else None,
            decode=lambda outputs: answers(in_int8 if outputs["out"].min() < 0 else in_float),
            report="r.html",
        )
        return opened(browser, **options)

    return page


def attributes(page, selector, name):
    return [element.get_attribute(name) for element in page.locator(selector).all()]


def test_boxes_are_drawn_side_by_side_and_the_missing_ones_stand_out(page_of):
    kept, missed, added = [2, 3, 12, 13, 0.9, 0], [30, 5, 40, 20, 0.8, 1], [20, 15, 25, 25, 0.7, 2]
    page = page_of("boxes", [kept, missed], [kept, added], viewport={"width": 1200, "height": 800})
    assert page.inner_text(".verdict").startswith("Broken")
    assert "INT8 finds 50% of the objects" in page.inner_text(".verdict")
    assert f"0{MARKUP}.png" in page.inner_text("main")
    in_float, in_int8 = page.locator(".pair").first.locator("svg").all()
    assert in_float.bounding_box()["y"] == in_int8.bounding_box()["y"]
    assert attributes(in_float, ".shared path", "d") == [
        "M20.0 30.0 120.0 30.0 120.0 130.0 20.0 130.0 20.0 30.0 "
    ]
    assert attributes(in_float, ".alone path", "d")[0].startswith(
        "M300.0 50.0 400.0 50.0 400.0 200.0"
    )
    assert in_int8.locator(".alone text").text_content() == "class 2 0.70"


def test_the_picture_is_what_the_model_saw_and_the_mask_lies_on_it(page_of):
    mask = np.zeros((13, 26), int)
    mask[:, :10] = 1
    page = page_of("mask", mask, mask[:, ::-1], viewport={"width": 360, "height": 800})
    links = attributes(page.locator(".pair").first, "image", "href")
    photo, in_float, _, in_int8, _, difference = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(link.split(",")[1])))) for link in links
    )
    number = int(page.locator(".sample b").first.inner_text()[0])
    expected = Image.fromarray(picture(number)).resize((52, 26), Image.Resampling.BILINEAR)
    assert np.abs(photo.mean(axis=(0, 1)) - np.mean(expected, axis=(0, 1))).max() < 3
    assert np.array_equal(in_float[..., 3] > 0, mask)
    assert np.array_equal(in_int8[..., 3] > 0, mask[:, ::-1])
    assert np.array_equal(difference[..., 3] > 0, mask != mask[:, ::-1])


def test_points_are_joined_to_floats(page_of):
    page = page_of("points", [[5, 5]], [[20, 10]], color_scheme="dark")
    assert attributes(page, ".pair path", "d") == ["M200.0 100.0 50.0 50.0 "] * 3


def pixels_in(page):
    links = attributes(page.locator(".pair").first, "image", "href")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(n.split(",")[1])))) for n in links]


def test_a_body_is_drawn_by_its_visible_points(page_of):
    points = np.zeros((1, 17, 3))
    points[0, [5, 7]] = [[10, 5, 1], [20, 15, 1]]  # a shoulder and its elbow
    person = {"boxes": [[2, 3, 40, 25, 0.9, 0]]}
    page = page_of(None, person | {"keypoints": points}, person | {"keypoints": points * [2, 1, 1]})
    in_float, in_int8 = page.locator(".pair").first.locator("svg").all()
    assert "M200.0 150.0 100.0 50.0 " in attributes(in_float, "path", "d")
    assert attributes(in_int8, "circle", "cx") == ["200.0", "400.0"]


def test_each_boxs_mask_is_drawn_with_where_they_differ(page_of):
    masks, thing = np.zeros((2, 1, 26, 52), bool), {"boxes": [[2, 3, 40, 25, 0.9, 0]]}
    masks[0, :, 5:20, 5:30] = masks[1, :, 5:20, 5:20] = True
    page = page_of(None, thing | {"masks": masks[0]}, thing | {"masks": masks[1]})
    _, in_float, _, _, _, difference = pixels_in(page)
    assert np.array_equal(in_float[..., 3] > 0, masks[0, 0])
    assert np.array_equal(difference[..., 3] > 0, masks[0, 0] != masks[1, 0])


@pytest.mark.parametrize("key", ["depth", "picture"])
def test_a_map_takes_the_photos_place(page_of, key):
    ramp = np.tile(np.linspace(0.2, 0.6, 52), (26, 1))
    spoilt = np.where(np.arange(52) < 45, ramp, 1)
    in_float, in_int8, _, difference = pixels_in(page_of(key, ramp, spoilt))
    assert in_float[:, :5].mean() < in_float[:, -5:].mean() <= in_int8[:, -5:].mean() + 10
    assert np.array_equal(difference[..., 3] > 128, ramp != spoilt)


def test_a_text_that_a_model_reads_stays_text(page_of):
    page = page_of("label", MARKUP, "other", viewport={"width": 360, "height": 800})
    lines = page.locator(".cards .sample").first.locator("p").all_inner_texts()
    assert [line.split(maxsplit=1) for line in lines] == [["Float", MARKUP], ["INT8", "other"]]


def test_embeddings_get_their_similarity(page_of):
    assert "cosine similarity of 0.600" in page_of("embedding", [1, 0], [3, 4]).inner_text(".cards")


def test_boxes_are_drawn_without_a_picture_and_however_wild(page_of):
    np.save("tensors.npy", np.random.default_rng(0).random((3, 3, 26, 52), "f4"))
    wild = [[-1e30, 0, 1e30, 5, 0.9, 0]] * 400
    page = page_of("boxes", [[2, 3, 12, 13, 0.9, 0]], wild, "tensors.npy")
    assert page.locator("image").count() == 0 and page.locator(".pair path").count() == 3 * 101
    assert Path("r.html").stat().st_size < 100_000


def test_outputs_that_are_not_decoded_give_their_figures(browser, calib):  # noqa: F811
    model = onnx_model("float.onnx", {"images": [1, 3, 32, 32]})
    cp.compare(model, lambda inputs: {"y": 1.1 * inputs["images"]}, calib, report="r.html")
    text = opened(browser).inner_text("main")
    assert "Cannot tell" in text and "20.0 dB" in text and "'y' with 'out'" in text
    assert "Where they differ" not in text
