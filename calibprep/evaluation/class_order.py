"""The model's class names, and which of a data set's labels each of its classes is."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from calibprep.sources.source import ClassId, class_number

Vote = tuple[int, ClassId]  # the class that the float model gave to something with this label

# The expected order is given up if so many of all votes, or of one pair's, surely go against it.
_LEAST_CONTRADICTED, _CONVINCING_PAIR = 0.1, 5
_LEAST_KAPPA, _LEAST_SIGNIFICANCE = 0.15, 3.0  # of the votes that an order explains, over chance
_MOSTLY, _NEARLY_ALL = 0.7, 0.9


class ClassNames(dict[int, str]):
    def of(self, index: int) -> str:
        return self.get(index) or f"class {index}"


def stated_in(metadata: Mapping[str, Any], key: str) -> Any:
    """Ultralytics' exports hold their settings as the text of Python values."""
    value = metadata.get(key)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def names_in(metadata: Mapping[str, Any]) -> ClassNames:
    names = stated_in(metadata, "names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(index).isdecimal() for index in names):
        return ClassNames()
    return ClassNames({int(index): str(name) for index, name in names.items()})


class ClassOrder(NamedTuple):
    how: str
    labels: dict[int, ClassId]  # by the model's class

    def hits(self, votes: Counter[Vote]) -> int:
        return sum(n for (index, label), n in votes.items() if self.labels.get(index) == label)

    def fits(self, votes: Counter[Vote]) -> bool:
        """Whether the float model's answers agree with the labels far more often than by chance."""
        hits, total = self.hits(votes), votes.total()
        if not total or hits >= _NEARLY_ALL * total:
            return bool(total)
        given, labelled = _margins(votes)
        chance = sum(n * labelled[self.labels.get(index)] for index, n in given.items()) / total
        spread = math.sqrt(chance * (1 - chance / total))
        return hits - chance > max(_LEAST_KAPPA * (total - chance), _LEAST_SIGNIFICANCE * spread)


def class_order(
    labels: Mapping[ClassId, str],
    names: ClassNames,
    classes: int | None,
    votes: Counter[Vote],
    may_reorder: bool = True,
) -> ClassOrder:
    """The expected order, unless the float model's own answers suit another far better.

    `classes` is how many the model has, if that is known.
    """
    places = {label: place for place, label in enumerate(labels)}
    numbers = _numbers_of(labels)
    are_named_by_number = all(class_number(name) is not None for name in labels.values())
    by_order, by_number = _counted(places, "order"), _counted(numbers, "their numbers")
    if by_name := _by_name(labels, names):
        expected = by_name
    elif numbers and (are_named_by_number or classes not in (None, len(labels))):
        expected = by_number
    else:
        expected = by_order
    rivals = [
        _counted(counting, how, _commonest_shift(counting, votes))
        for counting, how in ((numbers, "their numbers"), (places, "order"))
    ]
    rival = max(rivals, key=lambda order: order.hits(votes))
    best = rival if rival.hits(votes) > 1.5 * expected.hits(votes) + 2 else expected
    if may_reorder and _is_contradicted(best, votes):
        best = _by_votes(votes, best)
    own = {n: label for n, label in best.labels.items() if 0 <= n < (classes or math.inf)}
    return best._replace(labels=own)


def _numbers_of(labels: Mapping[ClassId, str]) -> dict[ClassId, int]:
    """Each label's number: its name if all names are numbers, or else its id."""
    named = {label: n for label, name in labels.items() if (n := class_number(name)) is not None}
    if len(named) == len(labels):
        return named
    return {label: label for label in labels if isinstance(label, int)}


def _counted(counting: Mapping[ClassId, int], how: str, shift: int = 0) -> ClassOrder:
    shifted = f", with the model's counting {abs(shift)} {'higher' if shift > 0 else 'lower'}"
    labels = {number + shift: label for label, number in counting.items()}
    return ClassOrder(f"by {how}{shifted if shift else ''}", labels)


def _commonest_shift(counting: Mapping[ClassId, int], votes: Counter[Vote]) -> int:
    """A class for the background, or counting from 1, shifts all classes alike."""
    shifts = Counter({0: 0})
    for (index, label), count in votes.items():
        if label in counting:
            shifts[index - counting[label]] += count
    return shifts.most_common(1)[0][0]


def _by_name(labels: Mapping[ClassId, str], names: ClassNames) -> ClassOrder | None:
    known, found = {_plain(name): label for label, name in labels.items()}, {}
    for index, name in names.items():
        if spelling := next(filter(known.__contains__, _spellings(name)), None):
            found[index] = known.pop(spelling)
    return ClassOrder("by name", found) if 2 * len(found) > min(len(names), len(labels)) else None


def _spellings(name: str) -> Iterator[str]:
    """Lines such as "0 cat" and "n01440764 tench, Tinca tinca" hold a code and several names."""
    yield _plain(name)
    if coded := re.fullmatch(r"(\w?\d+)[\s:,]+(.+)", name):
        code, words = coded.groups()
        yield from map(_plain, [words, words.split(",")[0], code])


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _margins(votes: Counter[Vote]) -> tuple[Counter[int], Counter[ClassId | None]]:
    """How many votes each class has, and each label."""
    given, labelled = Counter[int](), Counter[ClassId | None]()
    for (index, label), count in votes.items():
        given[index] += count
        labelled[label] += count
    return given, labelled


def _is_contradicted(order: ClassOrder, votes: Counter[Vote]) -> bool:
    """Whether votes go to other pairs, whose class and label seldom meet anything else."""
    given, labelled = _margins(votes)
    against = [
        count
        for (index, label), count in votes.items()
        if order.labels.get(index) != label
        and count > max(1, _MOSTLY * given[index], _MOSTLY * labelled[label])
    ]
    is_much = sum(against) > _LEAST_CONTRADICTED * votes.total()
    return is_much or max(against, default=0) >= _CONVINCING_PAIR


def _by_votes(votes: Counter[Vote], expected: ClassOrder) -> ClassOrder:
    """A class without any votes keeps its expected label, if that is still free."""
    labels: dict[int, ClassId] = {}
    taken: set[ClassId] = set()
    for index, label in [*dict(votes.most_common()), *expected.labels.items()]:
        if index not in labels and label not in taken:
            labels[index] = label
            taken.add(label)
    return ClassOrder("by the float model's own answers, which do not suit their order", labels)
