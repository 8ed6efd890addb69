"""The one object that says which samples are taken from the user's data, and how they are made."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from xxhash import xxh3_64_intdigest

from calibprep.decoding import MAX_PIXELS
from calibprep.models.model import SHORT_HASH, Model, load_model, optional_model
from calibprep.problems import StrPath, UsageError, boolean, checked_path, one_of, whole_number
from calibprep.problems.wording import nearest
from calibprep.recipes.fields import number
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.order import SELECTIONS
from calibprep.sampling.resolving import (
    NO_RECIPE,
    RECIPE_OPTIONS,
    RecipeRequest,
    asked_recipe,
    batch_size_for,
    size_from,
)
from calibprep.sets import manifest
from calibprep.sources import Narrowing, as_list
from calibprep.system.shell import shell_word
from calibprep.system.user_code import load_function
from calibprep.system.workers import Progress, check_progress, usable_cores

DEFAULT_COUNT = 512
MAX_COUNT = 1_000_000  # file names have six digits
MAX_WORKERS = 256

_INTERNAL = {"like", "reshuffled", "excluded_hashes", "default_count", "runs_model", "wants_labels"}
_FLAGS = {"categories": "category", "licenses": "license"}  # where the name is not the flag
_FAVOURING = ("select", "categories", "licenses", "exclude", "shares")  # some images over others


@dataclass(kw_only=True)
class _Choice:
    """The options that choose images. A manifest keeps those that differ from the default."""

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
    """The checked options for opening data. `build` describes those that users can give."""

    count: int | str | None = None
    seed: int = 0
    images: StrPath | None = None
    strict: bool = False
    recipe: Recipe | RecipeRequest = NO_RECIPE
    transform: Callable[[Any], Any] | None = None
    model: Model | None = None
    input: str | None = None
    extra: Any = None
    batch_size: int | None = None
    workers: int = min(usable_cores(), MAX_WORKERS)
    progress: Progress | None = None
    like: manifest.Manifest | None = None  # a set whose inputs and constants these samples share
    excluded_hashes: frozenset[str] = frozenset()  # of the photos of the sets in `exclude`
    default_count: int = DEFAULT_COUNT  # "up to" so many, where no count is given
    runs_model: bool = False  # so the samples must be all that it needs, and a set is validated
    wants_labels: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any], like: manifest.Manifest | None = None) -> "Options":
        """Takes a public function's options. None stands for that of `like`, or the default."""
        names = {each.name for each in fields(cls)} - _INTERNAL
        check_known(keywords, names | RECIPE_OPTIONS)
        given: dict[str, Any] = {name: keywords.get(name) for name in names}
        if callable(given["recipe"]) and not isinstance(given["recipe"], type):
            given["recipe"], given["transform"] = given["transform"], given["recipe"]
        given["recipe"] = asked_recipe(given["recipe"], keywords)
        given["model"] = optional_model(given["model"])
        given["batch_size"] = batch_size_for(given["model"], given["batch_size"])
        given = {name: value for name, value in given.items() if value is not None}
        if like is None:
            return cls(**given)
        theirs: dict[str, Any] = {"count": len(like.images), "seed": like.seed}
        theirs |= {"batch_size": like.batch_size, **like.choice}
        check_known(theirs, {*names, "reshuffled"})
        given["exclude"] = [*as_list(theirs.get("exclude")), *as_list(given.get("exclude"))]
        result = cls(**theirs | given, like=like, excluded_hashes=frozenset(like.excluded))
        result.reshuffled = "reshuffled" in like.choice
        return result

    def __post_init__(self) -> None:
        check_progress(self.progress)
        if self.batch_size is not None:
            self.batch_size = whole_number("the batch size", self.batch_size, 1, MAX_COUNT)
        if isinstance(self.count, str) and self.count.isdecimal():
            self.count = int(self.count[:30])
        if self.count not in (None, "all"):
            self.count = whole_number("the count, unless it is 'all',", self.count, 1, MAX_COUNT)
        if self.count and self.most < self.per_batch:
            message = f"the count is {self.most:,}, less than one batch of {self.per_batch:,}"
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
        if not isinstance(self.extra, Mapping | None):
            raise UsageError(
                f"extra is a {type(self.extra).__name__}, expected a dict by input name"
            )
        if isinstance(self.transform, str):
            self.transform = load_function(self.transform, "--transform", "transform-failed")
        if not (self.transform is None or callable(self.transform)):
            raise UsageError(f"transform is {self.transform!r}, expected a function")

    def _check_regions(self) -> None:
        if self.boxes is not None:
            one_of("boxes", self.boxes, ("tight", "aspect"))
        if self.tiles is not None:
            self.tiles = list(size_from("--tiles", self.tiles))
        if self.boxes and self.tiles:
            raise UsageError("both boxes and tiles are asked for", "Build a set of each.")
        self.min_box = whole_number("min_box", self.min_box, 0)
        self.box_margin = number("box_margin", self.box_margin)
        self.tile_overlap = number("tile_overlap", self.tile_overlap)
        if not 0.1 <= self.box_margin <= 8:
            message = f"box_margin is {self.box_margin:g}, expected a factor from 0.1 to 8"
            raise UsageError(message, "1 is the box itself, and 1.25 is a quarter larger.")
        if not 0 <= self.tile_overlap < 1:
            raise UsageError(f"tile_overlap is {self.tile_overlap:g}, expected 0 to under 1")
        needs = {"box_margin": "boxes", "min_box": "boxes", "tile_overlap": "tiles"}
        for name, needed in needs.items():
            if getattr(self, name) != getattr(Options, name) and not getattr(self, needed):
                raise UsageError(f"{name} is given without {needed}", f"Add --{needed}.")

    def _read_exclusions(self) -> None:
        patterns, sets = [], []
        for each in as_list(self.exclude):
            path = checked_path("what to exclude", each)
            folder = path.parent if path.name == manifest.NAME else path
            if path.suffix.lower() == ".onnx" and os.path.isfile(path):
                if not (hashes := load_model(path).calibration_photos):
                    hint = "Give the set that calibrated it."
                    raise UsageError("does not record which photos calibrated it", hint, each)
                self.excluded_hashes |= hashes
                continue
            if not os.path.isfile(folder / manifest.NAME):
                patterns.append(os.fspath(each))
                continue
            sets.append(manifest.read(folder))
            hashes = frozenset(image.source_hash for image in sets[-1].images)
            if "" in hashes:
                raise UsageError("records no photos that could be excluded", "", each)
            self.excluded_hashes |= hashes
        self.exclude = list(dict.fromkeys(patterns))
        self.reshuffled |= any(self._favours_others_than(content) for content in sets)

    def _favours_others_than(self, content: manifest.Manifest) -> bool:
        """Whether a set went through the same shuffled order, but preferred other images."""
        theirs = content.choice
        if "first" in (theirs.get("select"), self.select) or content.seed != self.seed:
            return False
        return any(theirs[name] != getattr(self, name) for name in _FAVOURING if name in theirs)

    @property
    def most(self) -> int:
        """How many images are taken, if the source has them."""
        default = max(self.per_batch, self.default_count)
        return MAX_COUNT if self.count == "all" else int(self.count or default)

    @property
    def per_batch(self) -> int:
        return self.batch_size or 1

    def excludes(self, source_hash: str) -> bool:
        return not self.excluded_hashes.isdisjoint((source_hash, source_hash[:SHORT_HASH]))

    @property
    def for_photos_only(self) -> list[str]:
        """The flags that are given, and that cannot apply to finished samples."""
        given = self.choice | {"images": self.images, "transform": self.transform}
        given["select"], given["reshuffled"] = self.select == "balanced" or None, None
        return [flag_of(name) for name, value in given.items() if value is not None]

    @property
    def order_seed(self) -> int:
        """The seed of the order in which images are tried.

        A set that favoured some images took them from the start of its order. A set that excludes
        it therefore needs another order, or it would get none of their kind.
        """
        if not self.reshuffled:
            return self.seed
        return xxh3_64_intdigest("".join(sorted(self.excluded_hashes)).encode(), self.seed)

    @property
    def cuts_regions(self) -> bool:
        return bool(self.boxes or self.tiles)

    @property
    def choice(self) -> dict[str, Any]:
        """The options that, with the count and the seed, choose the same images again."""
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
            wants_truth=self.wants_labels,
        )


def check_known(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = nearest(name, known) or f"The options are {', '.join(sorted(known))}."
            raise UsageError(f"there is no option {name!r}", hint)


def flag_of(name: str) -> str:
    return "--" + _FLAGS.get(name, name).replace("_", "-")


def as_arguments(options: Mapping[str, Any]) -> Iterator[str]:
    """Spells options as the words of a printed command. Those that are None are left out."""
    for name, setting in options.items():
        flag = flag_of(name)
        if name in ("tiles", "shares") and isinstance(setting, list):
            setting = ("x" if name == "tiles" else ",").join(map(str, setting))
        for value in as_list(setting):
            if isinstance(value, bool):
                yield flag if value else flag.replace("--", "--no-")
            elif str(value).startswith("-"):
                yield shell_word(f"{flag}={value}")
            else:
                yield f"{flag} {shell_word(str(value))}"


def _plain(value: float) -> float:
    return int(value) if value.is_integer() else value
