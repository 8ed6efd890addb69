"""Masks, depth maps and copies with labels drawn on, which lie among the photos of a data set.

A file is left out only if the data set's layout says so, or if its name says label, its content
is a label map, and a photo of its size shares its stem. Anything less gets one warning.
"""

import glob
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain, groupby, permutations
from pathlib import Path
from posixpath import basename, dirname, splitext
from typing import NamedTuple

import numpy as np

from calibprep.decoding import open_picture, read_index_mask
from calibprep.decoding.picture import DecodingSettings
from calibprep.formats.picture_files import MAX_FILE_BYTES
from calibprep.problems import DataError, Problem, reading, warning
from calibprep.problems.wording import some
from calibprep.sources.guessing.layout import is_image_folder, is_only_for_masks, mask_folders
from calibprep.sources.source import Source, Truth
from calibprep.system.arrays import Array
from calibprep.system.files import MIB, Opened, naming
from calibprep.system.shell import shell_word

_LABELS = (
    "mask label labelid labeltrainid instance instanceid seg segm segmap segmentation semantic "
    "panoptic trimap gt gtfine groundtruth truth annot annotation"
).split()
_WORDS = _LABELS + "depth disparity viz visualization overlay prediction".split()
_ROLES = {word + end for word in [*_WORDS, "img", "image", "rgb", "color"] for end in ("", "s")}
_TELLING = re.compile(  # with_mask and no_label are classes
    rf"(?<![a-z])(?<!with.)(?<!without.)(?<!no.)({'|'.join(_WORDS)})s?(?![a-z])", re.I | re.ASCII
)
_NOT_OF_CLASSES = re.compile(r"instance|segmentationobject|panoptic|colou?r\.|visuali[sz]", re.I)
_OF_TRAINED_CLASSES = re.compile(r"trainid|segmentationclass/", re.I)  # Cityscapes' and VOC's
_SPLITS = {"train", "val", "test"}
_SEPARATORS = tuple("-_. ")
_FEW = 3
_MOST_OPENED = 48  # by each search, as thousands would take minutes

_THUMBNAIL_SIDE = 64  # and the number of rows that are read
_LARGEST_FILE = 64 * MIB
_MOST_PIXELS = 25_000_000
_FLAT_SHARE = 0.75
_FEW_COLOURS = 8
_MOST_COLOURS = 256


def only_photos(source: Source, root: Path) -> tuple[Source, set[str]]:
    """Leaves the masks out. Also gives their names, with those that are judged when opened."""
    folders = _borne_out(mask_folders(source.names), source)
    masks = set(chain(*folders.values()))
    source = _without(source, masks)

    pattern_of = _telling_patterns(source.names)
    proof = _MaskProof(source, pattern_of)
    first = _spread(proof.paired, _MOST_OPENED)
    proof.prefetch(first)
    proven = set(filter(proof.is_mask, first))
    patterns = sorted({pattern_of[name] for name in proven})
    later = {name for name in proof.paired if pattern_of[name] in patterns}.difference(first)
    masks |= proven | later

    rest = _without(source, proven | later)
    source = _noting_masks(_without(source, proven), [*folders, *patterns])
    source = _noting_doubts(source, _doubted(rest, pattern_of))
    source = source.noting(*_if_only_masks(rest, root))
    return proof.applied_on_opening(source, later), masks


def without_mask_folders(source: Source) -> Source:
    """Leaves out only whole mask folders, in a folder that a data set calls its images."""
    folders = mask_folders(source.names)
    return _noting_masks(_without(source, set(chain(*folders.values()))), folders)


def with_mask_truth(source: Source, files: Source, masks: set[str], photos: list[str]) -> Source:
    """Adds each photo's index mask. `files` opens the masks, and `photos` has every split."""
    if source.truth and source.truth.kind != "folders":
        return source
    mask_of = _mask_of_each(photos, masks)
    if not (masked := sorted(name for name in source.names if name in mask_of)):
        return source

    def mask(name: str) -> Array | None:
        if name not in mask_of:
            return None
        with naming(mask_of[name]), reading(mask_of[name]):
            stream, size = files.open(mask_of[name])
            with stream:
                return read_index_mask(stream.read(min(size, MAX_FILE_BYTES)))

    def prefetch(names: Sequence[str]) -> None:
        _fetch(source, [*names, *(mask_of[name] for name in names if name in mask_of)])

    # Several are tried, since a colour mask that shows only the background is grey too.
    tried = _spread(masked, 2 * _FEW)
    prefetch(tried)
    for name in tried:
        try:
            mask(name)
        except DataError as cause:
            if cause.problem.code == "annotations-unused":  # a damaged file costs only its photo
                return source.without_truth(cause.problem)
    truth = (source.truth or Truth("masks", {}))._replace(kind="masks", mask=mask)
    return replace(source, truth=truth, prefetch=prefetch if source.prefetch else None)


def _mask_of_each(photos: list[str], masks: set[str]) -> dict[str, str]:
    """A mask has its photo's stem, and lies in no folder that is named after other photos."""
    by_stem = defaultdict(list)
    of_classes = [mask for mask in masks if not _NOT_OF_CLASSES.search(mask)]
    for mask in list(filter(_OF_TRAINED_CLASSES.search, of_classes)) or of_classes:
        by_stem[_stem(mask)].append(mask)
    of_photos = _SPLITS.union(*map(_folder_words, set(map(dirname, photos)))) - _ROLES
    mask_of = {}
    for photo in photos if by_stem else ():
        own = _folder_words(dirname(photo))
        ranked = sorted(
            (len(words ^ own), mask)
            for mask in by_stem.get(_stem(photo), ())
            if (words := _folder_words(dirname(mask))) & of_photos <= own
        )
        # Masks that fit equally well may each show one class.
        if len(ranked) == 1 or (ranked and ranked[0][0] < ranked[1][0]):
            mask_of[photo] = ranked[0][1]
    return mask_of


@lru_cache
def _folder_words(folder: str) -> frozenset[str]:
    """Both validation and valannot hold the word val."""
    return frozenset(re.findall(r"train|val|test|[^\W_]+", folder.lower()))


def _borne_out(folders: dict[str, list[str]], source: Source) -> dict[str, list[str]]:
    """A few files must agree with the layout, as `images` and `labels` can both hold photos."""

    def agrees(name: str) -> bool:
        look = look_at(source, name)
        if look and look.is_label_map:
            return True
        stem, suffix = splitext(basename(name))
        twins = (other for other in source.names if f"/{stem}." in other and other != name)
        if not look or look.is_plain:
            return any(twins)
        # Cameras repeat their file names too, but never as a PNG beside another format.
        return suffix == ".png" and any(not twin.endswith(suffix) for twin in twins)

    samples = {folder: heapq.nsmallest(_FEW, files) for folder, files in folders.items()}
    _fetch(source, chain(*samples.values()))
    return {f: folders[f] for f in folders if is_only_for_masks(f) or all(map(agrees, samples[f]))}


class _MaskProof:
    """Proves files to be masks, one at a time. The `paired` ones have the name and the stem."""

    def __init__(self, source: Source, pattern_of: dict[str, str]) -> None:
        self._source, self._pattern_of = source, pattern_of
        labels = [name for name, pattern in pattern_of.items() if _says_label(pattern)]
        self._stem_of = {name: _stem(name) for name in source.names} if labels else {}
        self._sharing = defaultdict(list)
        for name, stem in self._stem_of.items():
            self._sharing[stem].append(name)
        self.paired = [name for name in labels if any(self._namesakes(name))]

    def is_mask(self, name: str) -> bool:
        look = look_at(self._source, name)
        if not look or not look.is_label_map:
            return False
        photos = (look_at(self._source, other) for other in _nearest(name, self._namesakes(name)))
        return any(photo and photo.size == look.size and not photo.is_label_map for photo in photos)

    def prefetch(self, names: Sequence[str]) -> None:
        photos = (_nearest(n, self._namesakes(n)) for n in names if n in self._pattern_of)
        _fetch(self._source, chain(names, chain.from_iterable(photos)))

    def applied_on_opening(self, source: Source, names: set[str]) -> Source:
        def open_photo(name: str) -> Opened:
            if name in names and self.is_mask(name):
                raise DataError("excluded", name, "is the mask of another image")
            return source.open(name)

        prefetch = self.prefetch if source.prefetch else None
        return replace(source, open=open_photo, prefetch=prefetch) if names else source

    def _namesakes(self, name: str) -> Iterable[str]:
        own = self._pattern_of[name]
        return (n for n in self._sharing[self._stem_of[name]] if self._pattern_of.get(n) != own)


def _telling_patterns(names: list[str]) -> dict[str, str]:
    """For each name that has a telling word, its --exclude pattern. Like ones are together."""
    text = "/".join(names).lower()
    if not any(word in text for word in _WORDS):  # quick, as there may be millions
        return {}
    found = sorted((pattern, name) for name in names if (pattern := _telling_pattern(name)))
    return {name: pattern for pattern, name in found}


def _telling_pattern(name: str) -> str | None:
    """*_seg.png for 17_seg.png, depth_*.png for depth_17.png, and gt for gt/17.png."""
    path, suffix = splitext(name)
    if not (words := list(_TELLING.finditer(path))):
        return None
    word = words[-1]
    before, after = basename(path[: word.start()]), path[word.end() :]
    if "/" in after:
        return glob.escape(before + word[0] + after.partition("/")[0])
    start = before and "*" + (before[-1] if before.endswith(_SEPARATORS) else "")
    end = after and (after[0] if after.startswith(_SEPARATORS) else "") + "*"
    return start + word[0] + end + glob.escape(suffix)


@lru_cache
def _says_label(pattern: str) -> bool:
    return any(word.lower() in _LABELS for word in _TELLING.findall(pattern))


def _stem(name: str) -> str:
    """What 17.jpg, rgb_17.png and 17_mask.png share. img.png and label.png share their folder."""
    folder, _, file = name.lower().replace("_leftimg8bit", "").rpartition("/")
    words = re.findall(r"\d+|[^\W\d_]+", file.rpartition(".")[0] or file)
    return " ".join([word for word in words if word not in _ROLES]) or f"{folder}/"


def _doubted(source: Source, pattern_of: dict[str, str]) -> list[str]:
    """The patterns of files that have a telling word and look plain, or that repeat a photo."""

    def is_odd(name: str) -> bool:
        look, pattern = look_at(source, name), pattern_of[name]
        is_derived = not _says_label(pattern) and ("*" in pattern or pattern.lower() in _WORDS)
        return not look or look.is_plain or is_derived

    kept = set(source.names) if pattern_of else set()
    samples = _spread([name for name in pattern_of if name in kept], _MOST_OPENED)
    families = {key: _spread(list(names), _FEW) for key, names in groupby(samples, pattern_of.get)}
    _fetch(source, chain(*families.values()))
    doubted = [
        pattern for pattern, names in families.items() if pattern and all(map(is_odd, names))
    ]
    if others := [name for name in source.names if pattern_of.get(name) not in doubted]:
        return list(dict.fromkeys(doubted + _repeating(source, others)))
    return []  # there is nothing else to use


def _if_only_masks(source: Source, root: Path) -> list[Problem]:
    """Warns if the paths say label and the files are label maps, with no photo among them."""
    folders = "/".join(Path(os.path.abspath(root)).parts[-2:])
    if not source.names or not _says_label(f"{folders}/{min(source.names)}"):
        return []
    tried = _spread(sorted(source.names), 2 * _FEW)
    _fetch(source, tried)
    if not all((look := look_at(source, name)) and look.is_label_map for name in tried):
        return []
    message = f"the files are used as photos, but they look like masks, such as {tried[0]}"
    return [warning("maybe-masks", "", message, "Give the photos that these masks label.")]


def _repeating(source: Source, names: list[str]) -> list[str]:
    """Finds plain or marked files that repeat a photo's stem, elsewhere or with an ending."""
    first = sorted(heapq.nsmallest(_MOST_OPENED, names, key=lambda name: name.rpartition("/")[2]))
    starts = {n: tuple(splitext(basename(n))[0] + each for each in _SEPARATORS) for n in first}
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, other in permutations(first, 2):
        if name.startswith(starts[other], name.rfind("/") + 1):
            families[_pattern_apart(name, other)][name].append(other)
    _fetch(source, first if families else ())
    look_of = cache(partial(look_at, source))

    def is_made_from(name: str, other: str) -> bool:
        look, photo = look_of(name), look_of(other)
        if not look or not photo or photo.is_plain or look.size != photo.size:
            return False
        return look.is_plain or (_rank(other) < _rank(name) and _is_marked_copy(look, photo))

    def is_made(name: str, twins: list[str]) -> bool:
        return any(is_made_from(name, twin) for twin in _nearest(name, twins))

    return [
        pattern
        for pattern, twins in families.items()
        if pattern and len(twins) > 1  # one plain picture among class folders is chance
        if all(is_made(name, twins[name]) for name in list(twins)[:_FEW])
    ]


def _pattern_apart(name: str, other: str) -> str:
    """Gives a pattern that matches only the first name: its own folder, or else its ending."""
    if own := [part for part in name.split("/")[:-1] if part not in other.split("/")]:
        return glob.escape(own[-1])
    ending = basename(name).removeprefix(splitext(basename(other))[0])
    return "" if other.endswith(ending) else "*" + glob.escape(ending)


def _rank(name: str) -> tuple[bool, int, str]:
    """Of two like pictures, the original is the one among the images, or with the shorter name."""
    return not any(map(is_image_folder, name.split("/"))), len(name), name


def _noting_masks(source: Source, patterns: Collection[str]) -> Source:
    message = f"the masks in {some(patterns)} are left out, as they label other images"
    hint = "To use such files, give them as the source."
    return source.noting(warning("masks-ignored", "", message, hint)) if patterns else source


def _noting_doubts(source: Source, patterns: list[str]) -> Source:
    message = f"these are used as photos, but may be masks, depth maps or copies: {some(patterns)}"
    hint = f"If so, add {' '.join(f'--exclude {shell_word(each)}' for each in patterns)}."
    return source.noting(warning("maybe-masks", "", message, hint)) if patterns else source


def _nearest(name: str, others: Iterable[str]) -> list[str]:
    folders = set(name.split("/")[:-1])
    return heapq.nsmallest(_FEW, others, lambda n: (len(folders ^ set(n.split("/")[:-1])), n))


def _spread(names: list[str], most: int) -> list[str]:
    return names[:: len(names) // (most + 1) + 1]


def _without(source: Source, masks: set[str]) -> Source:
    return replace(source, names=[n for n in source.names if n not in masks]) if masks else source


def _fetch(source: Source, names: Iterable[str]) -> None:
    if source.prefetch:
        source.prefetch(list(names))


class _Appearance(NamedTuple):
    size: tuple[int, int]
    is_label_map: bool
    is_plain: bool  # that, or depth, or a map after JPEG compression, but some photos too
    thumbnail: Array


def look_at(source: Source, name: str) -> _Appearance | None:
    """Measures how a picture looks. A damaged file gives None, and is reported if it is chosen."""
    from PIL import Image

    try:
        stream, size = source.open(name)
        with stream:
            data = stream.read(size) if size <= _LARGEST_FILE else b""
        # Any range will do for float samples, as they are only told from 8-bit ones.
        picture = open_picture(data, DecodingSettings(source_range=(0, 65535)), _MOST_PIXELS)
        pixels = picture.pixels(cover=(4 * _THUMBNAIL_SIDE, 4 * _THUMBNAIL_SIDE))
    except (DataError, OSError):
        return None
    rows = pixels[:: max(1, len(pixels) // _THUMBNAIL_SIDE)].astype(np.int32)
    is_deep = picture.is_deep and not np.ptp(rows, axis=2).any()
    # JPEG cannot keep labels, and 8 bits of a deep picture look flat whatever it shows.
    is_label_map = picture.kind != "JPEG" and not picture.is_deep and _is_label_map(rows)
    is_plain = is_label_map or is_deep or _is_nearly_flat(rows)
    thumbnail = np.asarray(
        Image.fromarray(pixels).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
    )
    return _Appearance(picture.upright_size, is_label_map, is_plain, thumbnail.astype(np.int16))


def _is_marked_copy(look: _Appearance, photo: _Appearance) -> bool:
    """Whether a picture is a copy of the photo that has been drawn on or tinted."""
    slopes, others = (np.diff(each.thumbnail.sum(axis=2)) for each in (look, photo))
    has_detail = np.abs(others) > 6
    if has_detail.mean() < 0.25 or np.abs(look.thumbnail - photo.thumbnail).max() < 40:
        return False
    return bool((slopes * others > 0)[has_detail].mean() >= 0.85)


def _is_label_map(rows: Array) -> bool:
    """Whether a picture is flat areas of a few colours, which no photo's subject is."""
    colours = _packed(rows)
    values, counts = np.unique(colours, return_counts=True)
    is_flat = np.diff(colours, append=colours[:, -1:]) == 0
    if is_flat.mean() < _FLAT_SHARE or len(values) > _MOST_COLOURS:
        return False
    is_subject = colours != values[counts.argmax()]
    return len(values) <= _FEW_COLOURS or bool(is_flat[is_subject].mean() >= _FLAT_SHARE)


def _is_nearly_flat(rows: Array) -> bool:
    steps = np.abs(np.diff(rows, axis=1, append=rows[:, -1:])).max(axis=2)
    counts = np.unique(_packed((rows + 16) // 32), return_counts=True)[1]
    return bool((steps <= 2).mean() >= 0.4 and np.sort(counts)[-6:].sum() >= 0.8 * counts.sum())


def _packed(pixels: Array) -> Array:
    """Packs each colour into one number."""
    colours: Array = pixels @ [1 << 16, 1 << 8, 1]
    return colours
