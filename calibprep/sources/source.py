"""The one interface to where images come from, and the ways to join and to narrow sources."""

import fnmatch
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from calibprep.problems import Problem, StrPath, warning
from calibprep.problems.wording import some
from calibprep.system.arrays import Array
from calibprep.system.files import Opened

IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif mpo png apng tif tiff webp bmp dib gif avif heic heif hif "
    "ppm pgm pbm pnm pam".split()
)
_MOST_CLASSES = 1_000_000
_SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot"}
    | {"$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information", "lost+found"}
)


ClassId = int | str  # a text in lists, and in COCO files that have such ids


class Narrowing(NamedTuple):
    """The options that say which part of a data set is meant."""

    images: StrPath | None = None
    split: str | None = None
    licenses: Sequence[str] = ()
    needs_classes: bool = False
    needs_boxes: bool = False
    exclude: Sequence[str] = ()
    categories: Sequence[str] = ()  # the boxes of others need not be read
    wants_truth: bool = False  # it changes no name, and a source without labels is no error


class Box(NamedTuple):
    """An annotated object, from its top left corner. It may be empty, or lie outside the image."""

    x: float
    y: float
    width: float
    height: float
    label: str
    # The width and height of the picture that the numbers refer to, if the labels say.
    frame: tuple[float, float] | None


class AnnotatedObject(NamedTuple):
    box: Box
    class_id: ClassId
    is_crowd: bool = False
    # The rest is in the units of the box's frame, and None unless the labels have it.
    area: float | None = None  # of its mask
    outline: Any = None  # in COCO's form: a list of polygons, or compressed run lengths
    keypoints: Sequence[float] | None = None  # x, y and visibility for each point


class Truth(NamedTuple):
    """A data set's labels, whole, for scoring a model.

    `classes` names the ids of `objects` and `label`, in the order in which training code numbers
    them. YOLO's ids are the model's own indices, and a class without a name goes by its id. The
    names of a list or of folders are the labels exactly as they are written.

    A mask holds the model's own indices, and `classes` does not name them: it is empty, or names
    the class folders in which the photos lie as well.

    The three functions give None for an image that is not labelled in that way. They read label
    files when called, and raise a `DataError` for a damaged one.
    """

    kind: Literal["coco", "yolo", "folders", "list", "masks"]
    classes: dict[ClassId, str]
    objects: Callable[[str], Sequence[AnnotatedObject] | None] = lambda name: None
    label: Callable[[str], ClassId | None] = lambda name: None
    mask: Callable[[str], Array | None] = lambda name: None  # H x W class indices, 255 is ignored


@dataclass
class Source:
    """A source's images by name. Names are relative to its root, with forward slashes."""

    names: list[str]
    open: Callable[[str], Opened]
    warnings: list[Problem] = field(default_factory=list)
    # Every class, and those of one image, if the source has labels.
    classes: Collection[str] = ()
    labels: Callable[[str], Collection[str]] = lambda name: ()
    # An image's boxes. They are loaded only for `Narrowing.needs_boxes`.
    boxes: Callable[[str], Sequence[Box]] | None = None
    # None without labels, or unless `Narrowing.wants_truth`.
    truth: Truth | None = None
    declared_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Runs of names in time order, which the choice spreads over evenly.
    clips: list[range] = field(default_factory=list)
    # For sources that can only be read front to back: the names that will be opened next.
    prefetch: Callable[[Sequence[str]], None] | None = None
    # The absolute path of a name that is a plain local file.
    path_of: Callable[[str], str | None] = lambda name: None
    # The real folders that its files lie in, behind any links.
    folders: set[str] = field(default_factory=set)
    # The labels of the sources that the user gave, and the one that a name belongs to.
    parts: list[str] = field(default_factory=list)
    part_of: Callable[[str], int] = lambda name: 0
    # Whether `open` works in a forked process.
    is_forkable: bool = True
    resources: ExitStack = field(default_factory=ExitStack)

    def noting(self, *notes: Problem) -> "Source":
        return replace(self, warnings=[*self.warnings, *notes])

    def without_truth(self, fault: Problem) -> "Source":
        """Warns that damaged labels are not used. The images can still be used."""
        message = f"{fault.message}, so the labels are not used"
        return self.noting(warning("annotations-unused", fault.file, message, fault.hint))

    def keeping(self, is_kept: Callable[[str], object]) -> "Source":
        """The same source with only some of its names."""
        verdicts = [bool(is_kept(name)) for name in self.names]
        names = [name for name, kept in zip(self.names, verdicts, strict=True) if kept]
        new_place = [0, *accumulate(verdicts)] if self.clips else []
        clips = [range(new_place[clip.start], new_place[clip.stop]) for clip in self.clips]
        return replace(self, names=names, clips=clips)


def bounds_of_polygon(points: Sequence[float]) -> tuple[float, float, float, float]:
    """The x, y, width and height of the box around x, y, x, y and so on."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def class_number(text: str) -> int | None:
    """Parses a class's number, which NumPy saves as 3.000000000000000000e+00."""
    with suppress(ValueError):
        if float(text).is_integer() and 0 <= float(text) < _MOST_CLASSES:
            return int(float(text))
    return None


def listed_twice(names: Collection[str]) -> Problem:
    message = f"these images are listed twice, and each is used once: {some(names)}"
    return warning("repeated-entry", "", message)


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot and "/" not in suffix else ""


def is_hidden(part: str) -> bool:
    return part.startswith(".") or part in _SYSTEM_FOLDERS


def is_visible(name: str) -> bool:
    return not any(is_hidden(part) for part in name.split("/") if part not in (".", ".."))


def path_parts(path: str) -> list[str]:
    return [part for part in re.split(r"[\\/]|\?d=", path) if part not in ("", ".", "..")]


def unused_label(label: str, *taken: Container[str]) -> str:
    """A name for a file that was not found, which no other file has."""
    name, number = label, 1
    while any(name in names for names in taken):
        number += 1
        name = f"{label} ({number})"
    return name


def composed(text: str) -> str:
    """Gives a name one spelling: macOS splits accents off, and an ASCII locale leaves escapes."""
    if text.isascii():
        return text
    with suppress(UnicodeError):
        text = text.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", text)


def combine(labelled: list[tuple[str, Source]]) -> Source:
    """Joins sources. Each name gets its source's label in front, so that names stay distinct."""
    if len(labelled) == 1:
        label, source = labelled[0]
        return replace(source, parts=[label], part_of=lambda name: 0)
    parts: dict[str, Source] = {}
    for number, (label, source) in enumerate(labelled, 1):
        parts[f"{label}~{number}" if label in parts or not label else label] = source
    number_of = {label: number for number, label in enumerate(parts)}

    def owner(name: str) -> Source:
        return parts[name.partition("/")[0]]

    def own_name(name: str) -> str:
        return name.partition("/")[2]

    def boxes(name: str) -> Sequence[Box]:
        own_boxes = owner(name).boxes
        return own_boxes(own_name(name)) if own_boxes else ()

    def prefetch(names: Sequence[str]) -> None:
        by_label = defaultdict(list)
        for name in names:
            by_label[name.partition("/")[0]].append(own_name(name))
        for label, own_names in by_label.items():
            if fetch := parts[label].prefetch:
                fetch(own_names)

    whole = Source(
        names=[],
        open=lambda name: owner(name).open(own_name(name)),
        classes=sorted({name for part in parts.values() for name in part.classes}),
        labels=lambda name: owner(name).labels(own_name(name)),
        boxes=boxes if any(part.boxes for part in parts.values()) else None,
        prefetch=prefetch if any(part.prefetch for part in parts.values()) else None,
        path_of=lambda name: owner(name).path_of(own_name(name)),
        parts=list(parts),
        part_of=lambda name: number_of[name.partition("/")[0]],
        is_forkable=all(part.is_forkable for part in parts.values()),
    )
    for label, part in parts.items():
        start = len(whole.names)
        whole.names += [f"{label}/{name}" for name in part.names]
        whole.clips += [range(start + clip.start, start + clip.stop) for clip in part.clips]
        whole.declared_sizes |= {f"{label}/{n}": size for n, size in part.declared_sizes.items()}
        whole.warnings += [replace(w, file=f"{label}/{w.file}".rstrip("/")) for w in part.warnings]
        whole.folders |= part.folders
    truths = {label: part.truth for label, part in parts.items() if part.truth}
    return _with_joined_truth(whole, truths) if truths else whole


def _with_joined_truth(whole: Source, truths: dict[str, Truth]) -> Source:
    """Joins the sources' labels, if they number their classes alike."""
    fullest = max(truths, key=lambda label: len(truths[label].classes))
    for label, truth in truths.items():
        if not truth.classes.items() <= truths[fullest].classes.items():
            message, hint = f"has other classes than {fullest}", "Give one data set at a time."
            return whole.without_truth(warning("annotations-unused", label, message, hint))

    def joined(field: str) -> Callable[[str], Any]:
        def look_up(name: str) -> Any:
            part, _, own_name = name.partition("/")
            return getattr(truths[part], field)(own_name) if part in truths else None

        return look_up

    kind, classes = truths[fullest].kind, truths[fullest].classes
    truth = Truth(kind, classes, joined("objects"), joined("label"), joined("mask"))
    return replace(whole, truth=truth)


class Exclusion:
    """The patterns of --exclude. Each is tried on a name, its last part and its folders."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._matchers = {pattern: _compiled(pattern) for pattern in patterns}
        self._used: set[str] = set()

    def matches(self, name: str) -> bool:
        parts = composed(name).split("/")
        texts = [*parts, *("/".join(parts[:end]) for end in range(2, len(parts) + 1))]
        found = {pattern for pattern, rule in self._matchers.items() if any(map(rule.match, texts))}
        self._used |= found
        return bool(found)

    def applied(self, source: Source) -> Source:
        if not self._matchers:
            return source
        if source.clips:  # a video's own name stands for its frames
            return source.keeping(
                lambda name: not (self.matches(name) or self.matches(name.rpartition("#")[0]))
            )
        return source.keeping(lambda name: not self.matches(name))

    def warnings(self) -> list[Problem]:
        hint = "A pattern is tried on each file's path inside the source, its name and its folders."
        return [
            warning("exclude-unused", "", f"--exclude {pattern!r} matches no image or set", hint)
            for pattern in self._matchers
            if pattern not in self._used
        ]


def _compiled(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern so that a name such as photo[1].jpg matches itself too."""
    plain = composed(pattern).removeprefix("./").rstrip("/")
    return re.compile(rf"{fnmatch.translate(plain)}|{re.escape(plain)}\Z")
