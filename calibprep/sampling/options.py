"""The options that `build` and `BatchStream.from_images` share."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from calibprep.decoding import MAX_PIXELS
from calibprep.problems import StrPath, UsageError, boolean, checked_path, one_of, whole_number
from calibprep.problems.wording import nearest
from calibprep.recipes.fields import number
from calibprep.sampling.order import SELECTIONS
from calibprep.sets import manifest
from calibprep.sources import Narrowing, as_list
from calibprep.system.workers import usable_cores

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

DEFAULT_COUNT = 512
MAX_COUNT = 1_000_000  # file names have six digits
MAX_WORKERS = 256

_NO_OPTIONS = ("reshuffled", "excluded_hashes", "default_count")  # users cannot give these
_FAVOURING = ("select", "categories", "licenses", "exclude", "shares")  # some images over others


@dataclass(kw_only=True)
class _Choice:
    """The manifest keeps these fields under their names, unless they have the default."""

    select: str = "random"
    split: str | None = None
    categories: Any = ()
    licenses: Any = ()
    keep_duplicates: bool = False
    keep_blank: bool = False
    max_pixels: int = MAX_PIXELS
    min_side: int = 1
    boxes: str | None = None
    box_margin: float = 1.0
    min_box: int = 16
    tiles: Any = None
    tile_overlap: float = 0.2
    exclude: Any = ()  # patterns and sets. After the checks, only the patterns.
    shares: Any = ()
    reshuffled: bool = False  # see `order_seed`


@dataclass(kw_only=True)
class Options(_Choice):
    batch_size: int = 1
    count: int | str | None = None
    seed: int = 0
    images: StrPath | None = None
    strict: bool = False
    workers: int = min(usable_cores(), MAX_WORKERS)
    excluded_hashes: frozenset[str] = frozenset()  # those of the sets in `exclude`
    default_count: int = DEFAULT_COUNT  # "up to" so many, where no count is given

    @classmethod
    def of(
        cls,
        arguments: Mapping[str, Any],
        unknown: Iterable[str] = (),
        like: manifest.Manifest | None = None,
    ) -> "Options":
        """Those of a call's arguments that are options. None stands for `like`'s or the default."""
        known = [each.name for each in fields(cls)]
        for name in unknown:
            options = [each for each in known if each not in _NO_OPTIONS]
            hint = nearest(name, options) or f"The options are {', '.join(options)}."
            raise UsageError(f"there is no option {name!r}", hint)
        given = {name: arguments[name] for name in known if arguments.get(name) is not None}
        if like is None:
            return cls(**given)
        theirs: dict[str, Any] = {"count": len(like.images), "seed": like.seed}
        theirs |= {"batch_size": like.batch_size, **like.choice}
        exclude = [*as_list(theirs.get("exclude")), *as_list(given.get("exclude"))]
        both = {"exclude": exclude, "excluded_hashes": frozenset(like.excluded)}
        result = cls.of(theirs | given | both)
        result.reshuffled = "reshuffled" in like.choice
        return result

    def __post_init__(self) -> None:
        self.batch_size = whole_number("the batch size", self.batch_size, 1, MAX_COUNT)
        if self.count not in (None, "all"):
            self.count = whole_number("the count, unless it is 'all',", self.count, 1, MAX_COUNT)
        if self.most < self.batch_size:
            message = f"the count is {self.most:,}, less than one batch of {self.batch_size:,}"
            raise UsageError(message, "Raise --count, or use a smaller batch size.")
        self.seed = whole_number("the seed", self.seed, 0, 2**64 - 1)
        one_of("select", self.select, SELECTIONS)
        self.categories = [str(name) for name in as_list(self.categories)]
        self.licenses = [str(id) for id in as_list(self.licenses)]
        for name in ("keep_duplicates", "keep_blank", "strict"):
            setattr(self, name, boolean(name, getattr(self, name)))
        self.max_pixels = whole_number("max_pixels", self.max_pixels, 1)
        self.min_side = whole_number("min_side", self.min_side, 1)
        self.workers = whole_number("workers", self.workers, 1, MAX_WORKERS)
        self._check_regions()
        shares = self.shares.split(",") if isinstance(self.shares, str) else as_list(self.shares)
        self.shares = [_plain(number("shares", share)) for share in shares]
        if any(share <= 0 for share in self.shares):
            raise UsageError(f"shares are {self.shares}, expected numbers above 0")
        self._read_exclusions()

    def _check_regions(self) -> None:
        if self.boxes is not None:
            one_of("boxes", self.boxes, ("tight", "aspect"))
        if self.tiles is not None:
            sides = [self.tiles] * 2 if np.isscalar(self.tiles) else as_list(self.tiles)
            if len(sides) != 2:
                raise UsageError(f"tiles is {self.tiles!r}, expected a width and a height")
            self.tiles = [whole_number("a side of a tile", side, 1) for side in sides]
        if self.boxes and self.tiles:
            raise UsageError("both boxes and tiles are asked for", "Build a set of each.")
        self.min_box = whole_number("min_box", self.min_box, 0)
        self.box_margin = number("box_margin", self.box_margin)
        self.tile_overlap = number("tile_overlap", self.tile_overlap)
        if not 0.1 <= self.box_margin <= 8:
            message = f"box_margin is {self.box_margin:g}, expected a factor from 0.1 to 8"
            raise UsageError(message, "1 is the box itself, and 1.25 is a quarter larger.")
        if not 0 <= self.tile_overlap < 1:
            raise UsageError(f"tile_overlap is {self.tile_overlap:g}, expected 0 or more, under 1")
        needs = {"box_margin": "boxes", "min_box": "boxes", "tile_overlap": "tiles"}
        for name, needed in needs.items():
            if getattr(self, name) != getattr(Options, name) and not getattr(self, needed):
                raise UsageError(f"{name} is given without {needed}", f"Add --{needed}.")

    def _read_exclusions(self) -> None:
        patterns, sets = [], []
        for each in as_list(self.exclude):
            path = checked_path("what to exclude", each)
            folder = path.parent if path.name == manifest.NAME else path
            if not os.path.isfile(folder / manifest.NAME):
                patterns.append(os.fspath(each))
                continue
            sets.append(manifest.read(folder))
            hashes = {image.source_hash for image in sets[-1].images}
            if "" in hashes:
                raise UsageError("was not built from photos, so it names none to exclude", "", each)
            self.excluded_hashes |= hashes
        self.exclude = list(dict.fromkeys(patterns))
        self.reshuffled |= any(self._favours_others_than(content) for content in sets)

    def _favours_others_than(self, content: manifest.Manifest) -> bool:
        """In the shuffled order that these options have too."""
        theirs = content.choice
        if "first" in (theirs.get("select"), self.select) or content.seed != self.seed:
            return False
        return any(theirs[name] != getattr(self, name) for name in _FAVOURING if name in theirs)

    @property
    def most(self) -> int:
        """How many images are taken, if the source has them."""
        return MAX_COUNT if self.count == "all" else int(self.count or self.default_count)

    @property
    def order_seed(self) -> int:
        """A set that favoured some images has emptied the start of its order of them.

        So one that excludes it needs another order, or it would get none of their kind.
        """
        if not self.reshuffled:
            return self.seed
        return xxh3_64_intdigest("".join(sorted(self.excluded_hashes)).encode(), self.seed)

    @property
    def cuts_regions(self) -> bool:
        return bool(self.boxes or self.tiles)

    @property
    def choice(self) -> dict[str, Any]:
        """What it takes, beside the count and the seed, to choose the same images again."""
        names = [each.name for each in fields(_Choice)]
        ours, defaults = vars(self), vars(Options())
        return {name: ours[name] for name in names if ours[name] != defaults[name]}

    @property
    def narrowing(self) -> Narrowing:
        return Narrowing(
            images=self.images,
            split=self.split,
            licenses=self.licenses,
            needs_classes=bool(self.categories) or self.select == "balanced",
            needs_boxes=bool(self.boxes),
            exclude=self.exclude,
            categories=self.categories,
        )


def none_unless_given(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The signature shows the options' defaults, but the body can tell that they were not given."""
    absent = dict.fromkeys(each.name for each in fields(Options) if each.name not in _NO_OPTIONS)

    @wraps(function)
    def calling(*positional: _Arguments.args, **given: _Arguments.kwargs) -> _Result:
        with_absent: Any = absent | given
        return function(*positional, **with_absent)

    return calling


def _plain(value: float) -> float:
    return int(value) if value.is_integer() else value
