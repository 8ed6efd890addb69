"""The order in which a source's images are tried. A smaller set is a prefix of a larger one."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import groupby

import numpy as np
from xxhash import xxh3_64_intdigest

from calibprep.problems import DataError, UsageError
from calibprep.problems.wording import nearest, some
from calibprep.sources.source import Source, composed
from calibprep.system.arrays import Array

SELECTIONS = ("random", "first", "balanced")
_NO_CLASSES = "Classes come from COCO annotations, YOLO labels, or one folder for each class."


def eligible(source: Source, categories: Collection[str]) -> list[str]:
    """Gives the images that show any of `categories`, or all images if none is asked for."""
    if not categories:
        return source.names
    for category in categories:
        if category not in source.classes:
            hint = nearest(category, source.classes, cutoff=0.4) if source.classes else _NO_CLASSES
            hint = hint or f"Its classes are {some(source.classes, 20)}."
            raise UsageError(f"the source has no class {category!r}", hint)
    wanted = set(categories)
    if names := [name for name in source.names if not wanted.isdisjoint(source.labels(name))]:
        return names
    raise DataError("no-images", "", f"no image shows {some(categories)}", "Choose other classes.")


def rounds(
    source: Source, names: list[str], select: str, seed: int, failed: Container[str]
) -> Iterator[Iterable[str]]:
    """Gives runs of names to try. Between runs, the caller adds the unusable ones to `failed`."""
    if select == "first":
        return iter([sorted(names, key=composed)])
    order = _shuffled(names, source.clips if names is source.names else [], seed)
    return _balanced(source, list(order), failed) if select == "balanced" else iter([order])


def _shuffled(names: list[str], clips: list[range], seed: int) -> Iterator[str]:
    texts = (composed(name).encode(errors="surrogatepass") for name in names)
    keys = np.fromiter((xxh3_64_intdigest(text, seed) for text in texts), np.uint64, len(names))
    for clip in filter(None, clips):
        places = clip.start + _evenly(len(clip), shift=int(keys[clip.start]) / 2**64)
        keys[places] = np.sort(keys[clip.start : clip.stop])
    for _, tied in groupby(np.argsort(keys), keys.__getitem__):
        yield from sorted(names[place] for place in tied)


def _evenly(count: int, shift: float) -> Array:
    """Orders 0 to count - 1 so that every prefix is spread over the whole range."""
    fractions = np.zeros(1)
    while len(fractions) < 2 * count:  # 0, 1/2, 1/4, 3/4, ...
        fractions = np.concatenate([fractions, fractions + 0.5 / len(fractions)])
    places = ((fractions + shift) * count).astype(np.intp) % count
    return places[np.sort(np.unique(places, return_index=True)[1])]


def _balanced(source: Source, order: list[str], failed: Container[str]) -> Iterator[Iterable[str]]:
    """Gives a few images that show every class, and then lets the classes take turns."""
    untried = {name: frozenset(source.labels(name)) for name in order}
    missing = set[str]().union(*untried.values())
    if not missing:
        raise UsageError("--select balanced needs classes, and the source has none", _NO_CLASSES)
    while cover := _cover(untried, missing):
        yield cover
        for name in cover:
            labels = untried.pop(name)
            if name not in failed:
                missing -= labels
    yield _in_turn(untried)


def _cover(labels_of: dict[str, frozenset[str]], missing: set[str]) -> list[str]:
    """Chooses, again and again, the image with the most classes that are not yet shown."""
    heap = [(-len(labels), rank, name) for rank, (name, labels) in enumerate(labels_of.items())]
    heapq.heapify(heap)
    cover, left = [], set(missing)
    while heap and left:
        promised, rank, name = heapq.heappop(heap)
        gain = len(labels_of[name] & left)
        if gain and gain == -promised:
            cover.append(name)
            left -= labels_of[name]
        elif gain:
            heapq.heappush(heap, (-gain, rank, name))
    return cover


def _in_turn(labels_of: dict[str, frozenset[str]]) -> Iterator[str]:
    members = defaultdict(list)
    for name, labels in labels_of.items():
        for label in labels:
            members[label].append(name)
    rarest_first = sorted(members, key=lambda label: (len(members[label]), label))
    queues, taken = [iter(members[label]) for label in rarest_first], set()
    while queues:
        for queue in list(queues):
            if (chosen := next((name for name in queue if name not in taken), None)) is None:
                queues.remove(queue)
            else:
                taken.add(chosen)
                yield chosen
    yield from (name for name in labels_of if name not in taken)
