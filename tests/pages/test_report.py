import shutil
from pathlib import Path

import numpy as np
import pytest
from drawing import ROOT, picture, ppm_bytes, save
from PIL import Image

NAME = "<img src=x onerror=console.error(1)>\"'&.png"


@pytest.fixture
def browser(program):
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


def opened(browser, **options):
    page, trouble = browser.new_page(**options), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
    page.goto(Path("r.html").resolve().as_uri())
    assert trouble == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


@pytest.mark.slow
def test_the_page_in_a_browser(browser, cli):
    shutil.copytree(ROOT / "sample_data/coco", "coco")
    save(picture(0), f"more/{NAME}")
    Path(f"more/bad {NAME}").touch()
    cli("build coco more -o set --preset yolov8 --size 64")
    cli("report set -o r.html")
    backgrounds = set()
    for width, scheme in ((1280, "light"), (360, "dark")):
        page = opened(browser, viewport={"width": width, "height": 800}, color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        text = page.inner_text("main")
        assert page.locator("img").count() == 33 and page.locator("svg").count() == 3
        assert f"more/{NAME}" in text and f"more/bad {NAME}" in text
        for words in (
            "OK: no problem found",
            "padded with 114",
            "640x480",
            "4 of 4 classes",
            "of the canvas",
        ):
            assert words in text
    assert len(backgrounds) == 2


@pytest.mark.slow
def test_problems_come_first_with_their_pictures(browser, cli):
    cli("report", ROOT / "sample_data/broken_ppm", "-o r.html")
    page = opened(browser, viewport={"width": 360, "height": 800})
    assert page.locator(".verdict").inner_text().startswith("Not usable")
    assert page.locator("article img[title='too_large.ppm']").count() == 1
    assert page.inner_text("main").index("calibprep build") < page.inner_text("main").index(
        "What the model"
    )


@pytest.mark.slow
def test_five_thousand_faulty_images_make_a_small_page(cli):
    np.save("x.npy", np.random.default_rng(0).random((5000, 3, 16, 16), "f4") * 255)
    assert "5,000 errors" in cli("report x.npy -o r.html --scale 1/255").out
    assert Path("r.html").stat().st_size < 1_000_000


def test_the_contact_sheet_shows_true_colours(cli):
    save(picture(0, 40, 40), "in/a.png")
    cli("build in -o set --preset rtmdet --size 40 --format npy")
    cli("report set -o sheet.png")
    assert np.array_equal(np.asarray(Image.open("sheet.png"))[4:-4, 4:-4], picture(0, 40, 40))
    assert "neither .html nor .png" in cli("report set -o set/manifest.json", status=2).err


def sheet_for_the_sample(cli, content):
    Path("in").mkdir()
    Path("in/000000.ppm").write_bytes(content)
    cli("report in -o sheet.png --for tensorrt-ppm")
    return np.asarray(Image.open("sheet.png"))[4:-4, 4:-4].astype(int)


def test_the_samples_reader_gets_black_from_a_header_with_a_comment(cli):
    white = np.full((300, 300, 3), 255, np.uint8)
    assert sheet_for_the_sample(cli, ppm_bytes(white, b"P6\n# made by\n%d %d\n255\n")).max() == 0


def test_the_samples_reader_fills_only_the_top_from_a_small_file(cli):
    shown = sheet_for_the_sample(cli, ppm_bytes(np.full((150, 150, 3), 255, np.uint8)))
    assert shown.shape == (160, 160, 3)
    assert shown[:37].min() > 240 and shown[43:].max() < 15  # a quarter of the bytes


def test_the_samples_reader_folds_the_rows_of_a_wide_file(cli):
    wide = np.zeros((300, 600, 3), np.uint8)
    wide[:150, :, 0], wide[150:, :, 2] = 255, 255  # the blue half never reaches the buffer
    assert sheet_for_the_sample(cli, ppm_bytes(wide)).max(axis=(0, 1)).tolist() == [255, 0, 0]


def test_the_samples_reader_rotates_the_channels_after_cr_lf(cli):
    red = np.full((300, 300, 3), (255, 0, 0), np.uint8)
    shown = sheet_for_the_sample(cli, ppm_bytes(red, b"P6\r\n%d %d\r\n255\r\n"))
    assert shown[80, 80].tolist() == [0, 255, 0]
