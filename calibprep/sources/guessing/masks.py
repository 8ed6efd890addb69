"""Masks, depth maps and copies with labels drawn on, which lie among the photos of a data set.

A file is left out only if the data set's layout says so, or if its name says label, its content
is a label map, and a photo of its size shares its stem. Anything less gets one warning.
"""

import glob
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import filterfalse
from typing import Literal

from calibprep.problems import warning
from calibprep.problems.wording import some
from calibprep.sources.guessing.layout import is_image_folder, mask_folders
from calibprep.sources.guessing.looks import Look, is_marked_copy, look_at
from calibprep.sources.source import Source, suffix_of
from calibprep.system.shell import shell_word

# What speaks against a file before it is opened. `derived` is a word such as depth.
_Sign = Literal["layout", "label", "derived", "namesake"]

_LABEL_WORDS = frozenset(
    "mask masks label labels labelids seg segs segm segmap segmentation segmentations semantic "
    "semantics instance instances panoptic trimap trimaps gt gtfine groundtruth truth annot "
    "annotation annotations".split()
)
_DERIVED_WORDS = frozenset(
    "depth depths disp disparity normals flow parts viz visualization visualisation overlay "
    "overlays drawn bbox bboxes pred preds prediction predictions".split()
)
_TELLING_WORDS = _LABEL_WORDS | _DERIVED_WORDS
_ROLE_WORDS = _TELLING_WORDS | {"img", "image", "rgb", "color", "colour", "ground", "ids"}
_CLASS_WORDS = frozenset({"with", "without", "no"})  # as in with_mask
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_SEPARATOR = re.compile(r"[-_. ]")
_NO_DIGITS = str.maketrans("", "", "0123456789")

_PIECE = 4096
_MOST_FAMILIES = 24
_MOST_NAMESAKES = 12  # more files of one name than this are in class folders
_FIRST_NAMES = 200
_SAMPLES = 3
_MOST_PROVEN = 64


@dataclass
class _Family:
    """Files that one --exclude pattern matches, each with the other files that share its stem."""

    pattern: str
    sign: _Sign
    namesakes: dict[str, list[str]] = field(default_factory=dict)

    def nearest_namesakes(self, name: str) -> list[str]:
        folders = set(name.split("/")[:-1])

        def distance(other: str) -> tuple[int, str]:
            return len(folders ^ set(other.split("/")[:-1])), other

        return heapq.nsmallest(_SAMPLES, self.namesakes[name], key=distance)

    def with_namesakes(self, names: Iterable[str]) -> list[str]:
        return [each for name in names for each in (name, *self.nearest_namesakes(name))]


def only_photos(source: Source) -> Source:
    judge = _Judge(source)
    judge.weigh(_named_families(source.names))
    judge.weigh(_unnamed_families(filterfalse(judge.spoken_for.__contains__, source.names)))
    return judge.result()


def without_mask_folders(source: Source) -> Source:
    """For a folder that a data set calls its images, in which only the layout can say otherwise."""
    judge = _Judge(source)
    if mask_folders(source.names):
        judge.weigh([family for family in _named_families(source.names) if family.sign == "layout"])
    return judge.result()


class _Judge:
    """Opens a few files of each family, and keeps what it found."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._look = cache(partial(look_at, source))
        self._masks: set[str] = set()
        self._left_out: list[str] = []  # patterns, or names where a part of a family stays
        self._suspects: list[str] = []
        self.spoken_for: set[str] = set()  # the masks and the suspects

    def weigh(self, families: list[_Family]) -> None:
        self._fetch([name for f in families for name in f.with_namesakes(_samples(f.namesakes))])
        for family in families:
            proven = self._proven_masks(family)
            rest = family.namesakes.keys() - proven
            self._masks |= proven
            self.spoken_for |= proven
            self._left_out += sorted(proven) if rest else [family.pattern]
            if rest and self._are_suspect(family, rest):
                self._suspects.append(family.pattern)
                self.spoken_for |= rest

    def result(self) -> Source:
        source = self._source
        if self._masks:
            message = f"left out as the labels of other images: {some(self._left_out)}"
            hint = "To use such files, give them as the source."
            source = source.keeping(lambda name: name not in self._masks)
            source = source.noting(warning("masks-ignored", "", message, hint))
        if patterns := list(dict.fromkeys(self._suspects)):
            message = f"used as photos, but may be masks, depth maps or copies: {some(patterns)}"
            options = " ".join(f"--exclude {shell_word(pattern)}" for pattern in patterns)
            source = source.noting(warning("maybe-masks", "", message, f"If so, add {options}."))
        return source

    def _fetch(self, names: list[str]) -> None:
        if names and self._source.prefetch:
            self._source.prefetch(names)

    def _proven_masks(self, family: _Family) -> set[str]:
        if family.sign not in ("layout", "label"):
            return set()
        paired = [name for name, namesakes in family.namesakes.items() if namesakes]
        if family.sign == "layout" and 2 * len(paired) > len(family.namesakes):
            return set(family.namesakes)
        are_maps = list(map(self._is_label_map, _samples(family.namesakes)))
        if family.sign == "layout" and all(are_maps):  # though they are named in their own way
            return set(family.namesakes)
        if not any(are_maps):
            return set()
        # Thousands would take minutes. Photos take more bytes than label maps, so they come first.
        paired.sort(key=lambda name: (-self._bytes_of(name), name))
        largest, smaller = paired[:_MOST_PROVEN], paired[_MOST_PROVEN:]
        self._fetch(family.with_namesakes(largest))
        proven = {name for name in largest if self._is_mask(name, family)}
        if not proven.issuperset(largest[_MOST_PROVEN // 2 :]):
            return proven
        suffixes = set(map(suffix_of, proven))
        return proven | {name for name in smaller if suffix_of(name) in suffixes}

    def _are_suspect(self, family: _Family, names: set[str]) -> bool:
        is_everything = len(family.namesakes) == len(self._source.names)
        return not is_everything and all(self._is_suspect(name, family) for name in _samples(names))

    def _is_mask(self, name: str, family: _Family) -> bool:
        look = self._look(name)
        if look is None or not look.is_label_map:
            return False
        return any(photo.size == look.size for _, photo in self._photos(name, family))

    def _is_suspect(self, name: str, family: _Family) -> bool:
        look = self._look(name)
        if look is None:
            return False
        if family.sign == "layout" and look.is_plain:
            return True
        if family.sign != "namesake" and (look.is_label_map or look.is_deep):
            return True
        for other, photo in self._photos(name, family):
            if not look.has_shape_of(photo):
                continue
            if (look.is_plain and not photo.is_plain) or family.sign == "derived":
                return True
            may_be_copy = family.sign != "namesake" or _rank_as_original(other) < _rank_as_original(
                name
            )
            if may_be_copy and is_marked_copy(look, photo):
                return True
        return False

    def _photos(self, name: str, family: _Family) -> Iterator[tuple[str, Look]]:
        for other in family.nearest_namesakes(name):
            if (look := self._look(other)) and not look.is_label_map:
                yield other, look

    def _is_label_map(self, name: str) -> bool:
        look = self._look(name)
        return look is not None and look.is_label_map

    def _bytes_of(self, name: str) -> int:
        """0 where it would cost a request, or a pass over an archive."""
        if self._source.is_forkable and not self._source.prefetch:
            with suppress(OSError):
                stream, size = self._source.open(name)
                stream.close()
                return size
        return 0


def _samples(names: Iterable[str]) -> list[str]:
    return heapq.nsmallest(_SAMPLES, names)


def _rank_as_original(name: str) -> tuple[bool, int, str]:
    """Of two like pictures, the original is the one among the images, or with the shorter name."""
    return not any(map(is_image_folder, name.split("/"))), len(name), name


def _named_families(names: list[str]) -> list[_Family]:
    """The files that have a telling word in their name or in a folder's."""
    families: dict[tuple[str, _Sign], _Family] = {}
    family_of = {}
    for name, key in _signs(names):
        family_of[name] = families.setdefault(key, _Family(*key))
    if not family_of:
        return []
    stem_of = {name: _bare_stem(name) for name in family_of}
    sharing: dict[tuple[str, ...], list[str]] = {stem: [] for stem in stem_of.values()}
    for name in names:
        if (stem := stem_of.get(name) or _bare_stem(name)) in sharing:
            sharing[stem].append(name)

    @cache
    def namesakes(stem: tuple[str, ...], pattern: str) -> list[str]:
        return [n for n in sharing[stem] if n not in family_of or family_of[n].pattern != pattern]

    for name, family in family_of.items():
        family.namesakes[name] = namesakes(stem_of[name], family.pattern)
    ordered = sorted(families.values(), key=lambda f: (-len(f.namesakes), f.pattern, f.sign))
    return ordered[:_MOST_FAMILIES]


def _signs(names: list[str]) -> Iterator[tuple[str, tuple[str, _Sign]]]:
    """Each telling name, with its pattern and its sign."""
    in_layout = mask_folders(names)

    @cache
    def sign_of_folder(folder: str) -> tuple[str, _Sign] | None:
        if not folder:
            return None
        parent, _, last = folder.rpartition("/")
        above = sign_of_folder(parent)
        if f"{folder}/" in in_layout:
            return glob.escape(last), "layout"
        word = _telling_word(last)
        is_below_layout = above is not None and above[1] == "layout"
        return (glob.escape(last), _sign_of(word)) if word and not is_below_layout else above

    for name in names if in_layout else _maybe_telling(names):
        folder, _, file = name.rpartition("/")
        sign = sign_of_folder(folder)
        if not (sign and sign[1] == "layout"):
            sign = _sign_of_file(file) or sign
        if sign:
            yield name, sign


def _maybe_telling(names: list[str]) -> Iterator[str]:
    """A quick sieve, as there may be millions: it searches thousands of names at a time."""
    for start in range(0, len(names), _PIECE):
        piece = names[start : start + _PIECE]
        forms = set("/".join(piece).lower().translate(_NO_DIGITS).split("/"))  # mostly a few
        text = "/".join(forms)
        if any(word in text for word in _TELLING_WORDS):
            yield from piece


def _sign_of_file(file: str) -> tuple[str, _Sign] | None:
    """The pattern for 17_seg.png is *_seg.png, and for depth_17.png it is depth_*.png."""
    stem, suffix = os.path.splitext(file)
    word = _telling_word(stem)
    if not word:
        return None
    before, after = stem[: word.start()], stem[word.end() :]
    start = before and "*" + "".join(_SEPARATOR.findall(before[-1]))
    end = after and "".join(_SEPARATOR.findall(after[0])) + "*"
    return start + word[0] + end + glob.escape(suffix), _sign_of(word)


def _telling_word(text: str) -> re.Match[str] | None:
    telling = None
    for word in _WORD.finditer(text):
        if word[0].lower() in _CLASS_WORDS:
            return None
        if word[0].lower() in _TELLING_WORDS:
            telling = word
    return telling


def _sign_of(word: re.Match[str]) -> _Sign:
    return "label" if word[0].lower() in _LABEL_WORDS else "derived"


def _bare_stem(name: str) -> tuple[str, ...]:
    """What 17.jpg, rgb_17.png and 17_mask.png share. img.png and label.png share their folder."""
    folder, _, file = name.rpartition("/")
    words = map(str.lower, _WORD.findall(file.rpartition(".")[0] or file))
    return tuple(word for word in words if word not in _ROLE_WORDS) or (f"{folder}/",)


def _unnamed_families(names: Iterable[str]) -> list[_Family]:
    """Files that repeat another's stem, in another folder or with an ending of their own.

    They can only cause a warning, so the first names will do. Namesakes sort next to each other.
    """
    first = heapq.nsmallest(_FIRST_NAMES, names, key=lambda name: name.rpartition("/")[2])
    file_of = {name: name.rpartition("/")[2] for name in sorted(first)}
    if len(first) == _FIRST_NAMES:  # the last one's namesakes are cut off at random
        file_of = {name: file for name, file in file_of.items() if file != file_of[first[-1]]}
    stems = {os.path.splitext(file)[0] for file in file_of.values()}
    groups = defaultdict(list)
    for name, file in file_of.items():
        starts = (file[: found.start()] for found in _SEPARATOR.finditer(file))
        groups[next((start for start in starts if start in stems), file)].append(name)
    families: dict[str, _Family] = {}
    for stem, group in groups.items():
        for name in group if 1 < len(group) <= _MOST_NAMESAKES else ():
            others = [other for other in group if other != name]
            if pattern := _pattern_apart(name, stem, others):
                family = families.setdefault(pattern, _Family(pattern, "namesake"))
                family.namesakes[name] = others
    return list(families.values())[:_MOST_FAMILIES]


def _pattern_apart(name: str, stem: str, others: list[str]) -> str | None:
    """What sets a file apart from its namesakes: its ending in their folder, or else a folder."""
    *folders, file = name.split("/")
    beside = [other.split("/")[:-1] for other in others]
    if folders not in beside and file.rpartition(".")[0] == stem:
        nearest = min(beside, key=lambda parts: len(set(parts) ^ set(folders)))
        own = [folder for folder in folders if folder not in nearest]
        return glob.escape(own[-1]) if own else None
    return "*" + glob.escape(file[len(stem) :])
