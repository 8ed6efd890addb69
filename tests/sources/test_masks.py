"""Proven masks stay out, what may be one gets a warning, and photos lose nothing."""

import re
import shlex
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawing import codes, picture, save, sources_of
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

import calibprep as cp
from calibprep.sources import Narrowing, open_sources
from calibprep.sources.guessing import masks

PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 64], [200, 200, 0]], np.uint8)


def photo(seed):
    return picture(seed, 160, 120)


def mask(seed):
    return PALETTE[cv2.blur(photo(seed)[..., 0], (25, 25)) // 64]


def depth(seed):
    return np.add.outer(np.arange(120) * 300, np.arange(160) * (seed + 1)).astype(np.uint16)


def drawn_on(seed):
    return cv2.rectangle(photo(seed).copy(), (20, 20), (90, 80), (0, 255, 0), 2)


def other_photo(seed):
    return photo(seed + 100)


def lay_out(files, stems=("0001", "0002", "0003")):
    for pattern, draw in files.items():
        for seed, stem in enumerate(stems):
            save(draw(seed), "in/" + pattern.format(stem))


def opened(source="in", **options):
    found = open_sources(source, Narrowing(**options))
    found.resources.close()
    return found


def suggested(problem):
    return shlex.split(re.search(r"--exclude .*(?=\.$)", problem.hint)[0])[1::2]


@pytest.mark.parametrize(
    "files",
    [
        {"{}.jpg": photo, "{}_seg.png": mask},
        {"{}.tif": lambda seed: photo(seed)[..., 0] * np.uint16(200), "{}_mask.png": mask},
        {"{}.jpg": photo, "Mask-{}.bmp": mask},
        {"t/image_2/{}_10.png": photo, "t/semantic_rgb/{}_10.png": mask},
        {"RGB/{}.png": photo, "GT/COLOR/{}.png": mask},
        {"{}/img.png": photo, "{}/label.png": mask},
        {"photos/images/{}.jpg": photo, "more/deep/masks/{}.png": mask},
        {"segmentation/{}.jpg": photo, "segmentation/{}_labelIds.png": mask},
        {"leftImg8bit/a/{}_leftImg8bit.png": photo, "gtFine/a/{}_gtFine_color.png": mask},
        {"JPEGImages/{}.jpg": photo, "AnnotationsVisualization/{}.jpg": drawn_on},
        {"left/a/{}_leftImg8bit.png": photo, "gtFine/a/{}_gtFine_color.png": mask},
        {"x/leftImg8bit/a/{}_leftImg8bit.png": photo, "y/gtFine/a/{}_gtFine_color.png": mask},
        {"images/{}.jpg": photo, "masks/{}.jpg": mask},
        {"train/{}.jpg": photo, "train_masks/{}_mask.gif": mask},
        {"{}/images/a.png": photo, "{}/masks/b.png": mask},
    ],
    ids=lambda files: " ".join(files),
)
@pytest.mark.parametrize("stems", [("0001", "0002", "0003"), ("ant", "bee", "cow")])
def test_what_is_made_from_the_photos_stays_out(files, stems):
    lay_out(files, stems)
    source = opened()
    assert sorted(source.names) == [next(iter(files)).format(stem) for stem in stems]
    assert codes(source.warnings) == ["masks-ignored"]


def test_an_archive_is_judged_as_its_folder():
    lay_out({"{}.jpg": photo, "{}-mask.png": mask})
    assert sorted(opened(shutil.make_archive("a", "gztar", "in")).names) == sorted(opened().names)
    assert len(opened().names) == 3


@pytest.mark.parametrize(
    "files",
    [
        {"a/{}.jpg": photo, "b/{}.png": mask},
        {"a/{}.jpg": photo, "b/{}.jpg": mask},
        {"a/{}.jpg": photo, "depth/{}.png": other_photo},
        {"a/{}.jpg": photo, "shown/{}.jpg": lambda seed: photo(seed) // 2 + np.uint8([99, 0, 0])},
        {"a/{}.jpg": photo, "a_out/{}.jpg": drawn_on},
        {"{}.jpg": photo, "{} out.jpg": drawn_on},
        {"{}.jpg": photo, "{}_parts_1.png": mask},
        {"{}.jpg": photo, "{}.png": mask},
        {"segmentation/{}.jpg": photo, "segmentation/{}.png": mask},
        {"{}.jpg": photo, "{}-x.png": mask},
        {"t/image_2/{}_10.png": photo, "t/d/{}_10.png": depth},
        {"RGB/{}.png": photo, "Depth/{}.png": depth},
        {"{}/img.png": photo, "{}/label_viz.png": drawn_on},
        {"JPEGImages/{}.jpg": photo, "Shown/{}.jpg": drawn_on},
        {"frame-{}.color.png": photo, "frame-{}.depth.png": depth},
        {"rgb_{}.png": photo, "depth_{}.png": depth},
        {"{}_sat.jpg": photo, "{}_mask.png": mask},
        {"depth_v2/rgb/{}.png": photo, "depth_v2/depth/{}.png": depth},
        # Each lacks one proof: the name, the content, the size or the stem.
        {"bare/{}.png": photo, "with_mask/{}.png": mask},
        {"{}.jpg": photo, "{}_mask.png": drawn_on},
        {"{}.jpg": photo, "{}_mask.png": lambda seed: mask(seed)[:-1]},
        {"cat_{}.jpg": photo, "mask_{}.png": mask},
    ],
    ids=lambda files: " ".join(files),
)
def test_what_is_unclear_is_kept_until_the_suggested_exclude_is_given(files):
    lay_out(files)
    (problem,) = (source := opened()).warnings
    assert (problem.code, len(source.names)) == ("maybe-masks", 6)
    source = opened(exclude=suggested(problem))
    assert source.warnings == []
    assert sorted(source.names) == [next(iter(files)).format(f"000{n}") for n in (1, 2, 3)]


@pytest.mark.parametrize(
    "files",
    [
        {"cat/{}.jpg": photo, "dog/{}.jpg": other_photo},
        {"with_mask/{}.png": photo, "bare/{}.png": other_photo},
        {"street/images/{}.jpg": photo, "faces/mask/{}.jpg": other_photo},
        {"circle/{}.png": mask, "square/{}.png": lambda seed: mask(seed + 100)},
        {"cat_{}.jpg": photo, "mask_{}.jpg": other_photo},
        {"{}.jpg": photo, "{}_2.jpg": other_photo},
        {"{}.jpg": photo, "{}_mask.png": other_photo},
        {"normal_images/{}.jpg": photo, "with_mask/{}.jpg": other_photo},
        {"train/{}.jpg": photo, "mask/{}.jpg": other_photo},
        {"images/{}.jpg": photo, "labels/wine-{}.jpg": other_photo},
        {"images/IMG_{}.JPG": photo, "labels/IMG_{}.JPG": other_photo},
        {"images/{}.JPG": photo, "labels/{}.jpeg": other_photo},
        {"images/{}.png": photo, "masks/{}.png": other_photo},
        {"train/{}.jpg": photo, "mask/{}.png": other_photo},
        {"image_2/{}.png": photo, "image_3/{}.png": lambda seed: np.roll(photo(seed), 9, axis=1)},
    ],
    ids=lambda files: " ".join(files),
)
def test_photos_that_are_numbered_alike_lose_nothing(files):
    lay_out(files)
    source = opened()
    assert len(source.names) == 6 and source.warnings == []


def test_several_doubts_make_one_warning_beside_what_is_proven():
    lay_out({"{}.jpg": photo, "{}_seg.png": mask, "{}_depth.png": depth, "{}-x.png": mask})
    source = opened()
    assert [problem.code for problem in source.warnings] == ["masks-ignored", "maybe-masks"]
    assert len(source.names) == 9
    assert suggested(source.warnings[1]) == ["*_depth.png", "*-x.png"]


def built(source="in", **options):
    recipe = cp.Recipe(width=8, height=8)
    result = cp.build(source, "set", recipe, force=True, keep_duplicates=True, **options)
    return result, set(sources_of("set"))


@pytest.mark.parametrize("count", [4, 100])
@pytest.mark.parametrize("packing", [None, "gztar"])
def test_every_file_that_is_left_out_has_all_three_proofs(count, packing):
    unproven = {
        "1_mask.png": on_white(0),
        "2_mask.png": mask(0)[:-1],
        "3_mask.png": other_photo(0),
        "lone_mask.png": mask(0),
    }
    maps = dict.fromkeys((f"{number}_mask.png" for number in range(count)), mask(0))
    photos = dict.fromkeys((f"{number}.jpg" for number in range(count)), photo(0))
    for name, pixels in (photos | maps | unproven).items():
        save(pixels, f"in/{name}", compress_level=1)
    result, used = built(shutil.make_archive("a", packing, "in") if packing else "in", strict=True)
    assert used == photos.keys() | unproven.keys()
    assert "masks-ignored" in codes(result.warnings) and result.skipped == []


def test_of_many_masks_only_the_chosen_are_opened_and_their_folder_is_no_class(monkeypatch):
    for name, draw in (("rgb/cat", photo), ("rgb/dog", other_photo), ("gt", mask)):
        original = save(draw(0), "original.png")
        Path("in", name).mkdir(parents=True)
        for number in {"rgb/cat": range(500), "rgb/dog": range(500, 1000)}.get(name, range(1000)):
            shutil.copy(original, f"in/{name}/{number}.png")
    looked_at, look_at = [], masks.look_at
    monkeypatch.setattr(masks, "look_at", lambda *given: looked_at.append(1) or look_at(*given))
    result, used = built(count=10, workers=1)
    assert len(used) == 10 and all(name.startswith("rgb/") for name in used)
    assert "masks-ignored" in codes(result.warnings) and len(looked_at) < 200
    assert built(count=10, select="balanced")[0].classes == {"cat": 5, "dog": 5}
    assert opened(wants_truth=True).truth.classes == {0: "cat", 1: "dog"}


@pytest.mark.parametrize("name", ["masks", "labels", "gt"])
@pytest.mark.parametrize("others", [("images", "cats"), ("images", "cat_images"), ("train", "bus")])
def test_a_class_beside_other_classes_is_no_layout(name, others):
    lay_out({f"{other}/{{}}.jpg": photo for other in others} | {f"{name}/{{}}.png": on_white})
    assert len(opened().names) == 9


def on_white(seed):
    pixels = np.full((120, 160, 3), 255, np.uint8)
    pixels[50:64, 70:90] = photo(seed)[:14, :20, :1]
    return pixels


PHOTOS = [
    photo,
    drawn_on,
    on_white,
    lambda seed: photo(seed)[..., 0],
    lambda seed: np.random.default_rng(seed).integers(0, 4, (120, 160), np.uint8),  # at night
    lambda seed: photo(seed)[..., 0].astype(np.uint16) + 7000,  # thermal
]
WORDS = (
    "images image img rgb train mask masks label labels gt seg parts depth normals flow viz "
    "with missing cartoons thermal annotations semantic boxes 1 2"
).split()
PLACES = st.builds(str.join, st.sampled_from("_-. "), st.lists(st.sampled_from(WORDS), max_size=2))


def is_a_layout(folders):
    """Such as masks beside images, and train_labels beside train, with no class beside them."""
    labels = {f for f in folders if re.fullmatch("(train_)?(masks?|labels?|gt|annotations)", f)}
    others = folders - labels - {""}
    return labels and others and all(re.fullmatch("images?|img|train(_.*)?", f) for f in others)


@given(st.lists(st.tuples(PLACES, PLACES, PLACES, st.sampled_from(PHOTOS)), min_size=2, max_size=4))
def test_photos_lose_nothing_whatever_they_are_called(groups):
    assume(not is_a_layout({folder for folder, *_ in groups}))
    with tempfile.TemporaryDirectory() as root:
        for folder, start, end, draw in groups:
            for number in (1, 2):
                file = "_".join(filter(None, [start, f"00{number}", end]))
                save(draw(number), Path(root, folder, f"{file}.png"), compress_level=0)
        source = opened(root)
        assert len(source.names) == len(list(Path(root).rglob("*.png")))
    assert [problem.code for problem in source.warnings] in ([], ["maybe-masks"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' own
def test_real_photos_stay_and_their_real_masks_go(data):
    from pycocotools.coco import COCO

    coco = COCO(data / "coco/annotations/instances.json")
    Path("in").mkdir()
    images = [image for image in coco.imgs.values() if coco.imgToAnns[image["id"]]][:30]
    for number, image in enumerate(images):
        shutil.copy(data / "coco/images" / image["file_name"], f"in/{number}.jpg")
        Image.open(f"in/{number}.jpg").convert("L").save(f"in/{number}_gt.bmp")
        objects = [coco.annToMask(a) * a["category_id"] for a in coco.imgToAnns[image["id"]]]
        save(np.max(objects, axis=0).astype(np.uint8), f"in/{number}_label.png")
    names = built()[1]
    assert len(names) == 60 and not any("label" in name for name in names)


@pytest.mark.parametrize(
    "pattern", ["night", "night/", "a/night/*", "*_n.jpg", "a/n*", "in/a/night"]
)
def test_a_pattern_is_tried_on_the_path_the_name_and_the_folders(pattern):
    for seed, name in enumerate(["in/a/night/1_n.jpg", "in/a/day/2.jpg", "in/a/night/3_n.jpg"]):
        save(photo(seed), name)
    save(photo(9), "more/4.jpg")
    source = opened(["in", "more"], exclude=[pattern])
    assert (source.names, source.warnings) == (["in/a/day/2.jpg", "more/4.jpg"], [])


def test_a_pattern_that_matches_nothing_or_everything_is_said(photos):
    assert codes(opened(photos, exclude=["*.png"]).warnings) == ["exclude-unused"]
    with pytest.raises(cp.CalibprepError, match="--exclude"):
        opened(photos, exclude=["*.jpg"])
