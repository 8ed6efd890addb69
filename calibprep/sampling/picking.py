"""Takes usable samples from a source in order, and keeps account of the others."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from xxhash import xxh3_64_intdigest

from calibprep.problems import DataError, Problem, UsageError, tallied, warning
from calibprep.problems.wording import counted
from calibprep.sampling import order
from calibprep.sampling.loading import IN_A_REGION, Loader, PhotoJob, Store, Stored, results_of
from calibprep.sampling.options import MAX_COUNT, Options
from calibprep.sampling.regions import (
    BOX_CODES,
    Origin,
    Region,
    check_tiles,
    margin_warnings,
    region_of_box,
    tiles_of,
)
from calibprep.sources.source import Source

ROUTINE_SKIPS = ("blank", "duplicate", *BOX_CODES)  # sound files have these too


class Picker:
    """Decides which samples are used. It alone does, so the result does not depend on the workers.

    With `only`, it takes those items in their order, and no others in their place.
    """

    def __init__(self, loader: Loader, only: list[Origin] | None = None) -> None:
        self._loader, options = loader, loader.options
        self._options, self._account = options, _UsedAndSkipped(options)
        self.used, self.skipped = self._account.used, self._account.skipped
        self.warnings = [*loader.source.warnings, *_checked_regions(loader)]
        self._first_with: dict[str | None, str] = {}  # by source hash
        self._known_blank: dict[Origin, Problem] = {}
        self._regions = _Regions(loader, self._account)
        self._queue = _Queue(loader, self._account, self._regions, only)
        takes_names_as_they_come = not (options.cuts_regions or options.shares or only)
        if takes_names_as_they_come:
            self._check_enough(len(self._queue.names), "the source has")
        one_too_many = 1 if options.count == "all" else 0  # which shows a source over the limit
        self._upcoming = self._queue.take(options.most + one_too_many)
        available = len(self._queue.names) if takes_names_as_they_come else len(self._upcoming)
        if options.count == "all" and available > MAX_COUNT:
            message = f"the source has more samples than the limit of {MAX_COUNT:,}"
            raise DataError("too-many", "", message, "Give a --count.")
        self.wanted = min(options.most, available)
        if self._queue.has_shares and self.wanted % options.per_batch:
            self._queue.put_back(self._upcoming)
            self._upcoming = self._next_round()

    def pick(
        self,
        store: Store[Stored],
        keep: Callable[[Origin, Stored], object],
        together: int = 1,
    ) -> None:
        """Workers `store` each sample in a slot. Those that are used go to `keep`, in order.

        Where it can, one worker stores each run of `together` slots.
        """
        progress = self._options.progress
        while self._upcoming:
            next_slot, waiting = len(self.used), {}
            with results_of(self._loader, store, self._jobs(), together) as results:
                for done in results:
                    waiting.update(done.by_slot)
                    self._known_blank.update(done.blank_spares)
                    while result := waiting.pop(next_slot, None):
                        next_slot += 1
                        if isinstance(result, Problem):
                            self._account.skip(result)
                            continue
                        origin, notes, stored = result
                        if self._admit(origin, notes):
                            keep(origin, stored)
                            if progress:
                                progress(len(self.used), self.wanted)
            self._upcoming = self._next_round()

    def finish(self) -> list[Origin]:
        """Checks the choice, and gives those of the picked samples that make whole batches."""
        self._check_source_is_there()
        count, batch_size = len(self.used), self._options.per_batch
        self._check_enough(count, "found")
        if self._queue.short_part:
            self._check_shares(count)
        if remainder := count % batch_size:
            self.warnings.append(remainder_warning(count, batch_size))
        if self._options.excluded_hashes:
            self._note_unused_sources(self.used[: count - remainder])
        return self.used[: count - remainder]

    def _next_round(self) -> list[Origin]:
        """Takes only as many items as are still missing, so that nothing is decoded in vain."""
        goal, in_batches = self.wanted, self.wanted - self.wanted % self._options.per_batch
        if self._queue.has_shares and len(self.used) < in_batches:
            goal = in_batches  # or a skipped file's replacement would be dropped with the remainder
        items: list[Origin] = []
        to_take = goal - len(self.used)
        while to_take:
            taken, to_take = self._queue.take(to_take, besides=items), 0
            for item in taken:
                if item in self._known_blank:
                    self._account.skip(self._known_blank[item])
                    to_take += 1
                else:
                    items.append(item)
        return items

    def _jobs(self) -> list[PhotoJob]:
        """Makes one job for each photo of the upcoming round."""
        wanted: dict[str, list[tuple[int, Origin]]] = {}
        for slot, item in enumerate(self._upcoming, len(self.used)):
            wanted.setdefault(item.source, []).append((slot, item))
        regions = self._regions
        regions.settled.update(self._upcoming, self._known_blank)
        return [
            PhotoJob(name, items, regions.spares(name), regions.hashes.get(name))
            for name, items in wanted.items()
        ]

    def _admit(self, origin: Origin, notes: list[Problem]) -> bool:
        name = origin.source
        original = self._first_with.setdefault(origin.source_hash, name)
        if original != name and not self._options.keep_duplicates:
            message, hint = f"has the same bytes as {original}", "--keep-duplicates keeps it."
            self._account.skip(warning("duplicate", name, message, hint))
            return False
        self.used.append(replace(origin, place=len(self.used)))
        self.warnings += [note for note in notes if self._account.is_news(note)]
        return True

    def _check_shares(self, count: int) -> None:
        allowed = self._queue.in_their_shares()
        message = f"{self._queue.short_part} ran out, so the shares allow only {allowed:,} samples"
        if allowed < count:  # it lost images after the others had given theirs
            hint = f"Give --count {allowed}, or add" if allowed else "Add"
            raise DataError("too-few", "", message, f"{hint} usable images to it.")
        self.warnings.append(
            warning("short-share", "", message, "Add images to that source, or lower its share.")
        )

    def _note_unused_sources(self, items: list[Origin]) -> None:
        source = self._loader.source
        giving = {source.part_of(item.source) for item in items}
        message = "gave no sample, once the images of the excluded sets were left out"
        hint = "Give --shares to take some of each source, or add images to this one."
        for at, part in enumerate(source.parts):
            if at not in giving:
                self.warnings.append(warning("unused-source", part, message, hint))

    def _check_source_is_there(self) -> None:
        """A drive that is unplugged halfway must not pass for a run of bad files."""
        lost = {_top(p.file) for p in self.skipped if p.code in ("missing-file", "unreadable")}
        names = [item.source for item in self.used]
        witnesses = list({_top(n): n for n in reversed(names) if _top(n) in lost}.values())
        if lost and not witnesses:
            witnesses = names[:1]
        for name in witnesses:
            try:
                with self._loader.header(name):
                    pass
            except DataError as cause:
                message = "could be read earlier but not now, so the source has gone away"
                raise DataError(
                    "source-vanished", name, message, "Connect it again, and start again."
                ) from cause

    def _check_enough(self, count: int, verb: str) -> None:
        options = self._options
        is_explicit = isinstance(options.count, int)
        if count >= (options.most if is_explicit else options.per_batch):
            return
        need = (
            f"a count of {options.most:,}" if is_explicit else f"a batch of {options.per_batch:,}"
        )
        noun = "region" if options.cuts_regions else "image"
        noun = f"usable {noun}" if self._account.failed else noun
        message = f"{verb} {counted(count, noun)}, too few for {need}"
        hint = "Add images" + (", or lower --count or --batch-size." if count else ".")
        if self._queue.short_part:
            message += f", as {self._queue.short_part} cannot give its share"
        if options.excluded_hashes and self._account.failed:
            message += ", without those of the excluded sets"
        if self.skipped:
            message += f"; skipped: {tallied(self.skipped)}"
            hint += f" The first skipped is {self.skipped[0]}"
        raise DataError("too-few", "", message, hint)


class _UsedAndSkipped:
    """What has become of the items that were tried."""

    def __init__(self, options: Options) -> None:
        self.used: list[Origin] = []
        self.skipped: list[Problem] = []
        self.failed: set[str] = set()  # the names, with those of the excluded sets
        self._is_strict, self._reported = options.strict, set[Problem]()

    def skip(self, problem: Problem) -> None:
        self.failed.add(problem.file)
        if problem.code == "excluded":
            return
        if self._is_strict and problem.code not in ROUTINE_SKIPS:
            raise DataError.of(problem, problem.file)
        if problem.code in BOX_CODES or self.is_news(problem):
            self.skipped.append(replace(problem, severity="warning"))

    def is_news(self, problem: Problem) -> bool:
        """A photo's fault is said once for all its regions, and the depth once for all photos."""
        key = problem.about("") if problem.code == "eight-bits" else problem
        is_news = key not in self._reported
        self._reported.add(key)
        return is_news


class _Regions:
    """Each photo's boxes or tiles. They come from its header, so one decoding serves them all."""

    def __init__(self, loader: Loader, account: _UsedAndSkipped) -> None:
        self._loader, self._account = loader, account
        self._items: dict[str, list[Origin]] = {}
        self.hashes: dict[str, str] = {}
        self.settled: set[Origin] = set()  # tried, or known to be blank

    def of(self, name: str) -> list[Origin]:
        if name not in self._items:
            first_at: dict[Region | None, Origin] = {}  # a box may be there under several classes
            for item in self._survey(name):
                first_at.setdefault(item.region, item)
            items = self._items[name] = list(first_at.values())
            if self._loader.options.select != "first":
                seed = self._loader.options.seed
                items.sort(key=lambda item: xxh3_64_intdigest(_order_key(item), seed))
        return self._items[name]

    def spares(self, name: str) -> list[Origin]:
        return [item for item in self._items.get(name, ()) if item not in self.settled]

    def _survey(self, name: str) -> Iterator[Origin]:
        options, source, recipe = self._loader.options, self._loader.source, self._loader.recipe
        boxes = source.boxes(name) if options.boxes and source.boxes else ()
        boxes = [box for box in boxes if not options.categories or box.label in options.categories]
        if options.boxes and not boxes:
            return
        try:
            with self._loader.header(name) as (picture, source_hash):
                size, orientation = picture.upright_size, picture.orientation
        except DataError as cause:
            self._account.skip(cause.problem)
            return
        self.hashes[name] = source_hash
        whole = Region(0, 0, *size)
        for tile in tiles_of(size, options.tiles, options.tile_overlap) if options.tiles else ():
            yield Origin(0, name, None if tile == whole else tile)
        canvas = (recipe.width, recipe.height) if recipe and options.boxes == "aspect" else None
        for box in boxes:
            try:
                limits = options.box_margin, options.min_box
                region = region_of_box(box, size, orientation, *limits, canvas)
                yield Origin(0, name, None if region == whole else region, box_class=box.label)
            except DataError as cause:
                self._account.skip(cause.problem.about(name))


class _Queue:
    """The items that wait to be tried: whole images or regions, from each source in its share."""

    def __init__(
        self, loader: Loader, account: _UsedAndSkipped, regions: _Regions, only: list[Origin] | None
    ) -> None:
        self._source, self._options = loader.source, loader.options
        self._account, self._regions = account, regions
        self.names = order.eligible(self._source, self._options.categories)
        if only:
            self._runs = [iter([self._planned_ones(only)])]
        else:
            self._runs = [self._runs_of(*part) for part in self._parts()]
        self._current: list[Iterator[Origin]] = [iter(()) for _ in self._runs]
        self.has_shares = len(self._runs) > 1
        self.short_part: str | None = None  # the source that could not give its share

    def take(self, count: int, besides: Iterable[Origin] = ()) -> list[Origin]:
        """Takes up to `count` items beyond the used ones and `besides`. No items means the end."""
        if not self.has_shares:
            return self._take_from(0, count)
        have, items = self._by_part(chain(self._account.used, besides)), list[Origin]()
        while len(items) < count:
            furthest_behind = self._furthest_behind(have)
            if not (taken := self._take_from(furthest_behind, 1)):
                self.short_part = self._source.parts[furthest_behind]
                break
            items += taken
            have[furthest_behind] += 1
        return items

    def put_back(self, items: list[Origin]) -> None:
        """Returns items to the front of the queue."""
        for part, rest in enumerate(self._current):
            own = [item for item in items if self._source.part_of(item.source) == part]
            self._current[part] = chain(own, rest)

    def in_their_shares(self) -> int:
        """How many of the used samples could be kept with each source in its share."""
        available, have = self._by_part(self._account.used), Counter[int]()
        while have[part := self._furthest_behind(have)] < available[part]:
            have[part] += 1
        return have.total()

    def _by_part(self, items: Iterable[Origin]) -> Counter[int]:
        return Counter(self._source.part_of(item.source) for item in items)

    def _furthest_behind(self, have: Counter[int]) -> int:
        shares = self._options.shares
        return min(range(len(shares)), key=lambda at: (have[at] + 0.5) / shares[at])

    def _take_from(self, part: int, count: int) -> list[Origin]:
        while not (items := list(islice(self._current[part], count))):
            if (run := next(self._runs[part], None)) is None:
                break
            self._current[part] = run
        return items

    def _parts(self) -> list[tuple[Source, list[str]]]:
        """Gives each share's source, with its eligible names."""
        source, shares = self._source, self._options.shares
        if shares and len(shares) != max(1, len(source.parts)):
            found = f"{counted(len(shares), 'share')} for {counted(len(source.parts), 'source')}"
            hint = "Give one for each source, in the same order, as in --shares 70,30."
            raise UsageError(f"--shares has {found}", hint)
        if len(shares) > 1:
            return [_one_part(source, set(self.names), at) for at in range(len(shares))]
        return [(source, self.names)]

    def _planned_ones(self, items: list[Origin]) -> Iterator[Origin]:
        """Gives those recorded items that the options still produce, each with its box's class."""
        if not self._options.cuts_regions:
            yield from (item for item in items if item.region is None)
            return
        names = dict.fromkeys(item.source for item in items)
        planned = {(name, each.region): each for name in names for each in self._regions.of(name)}
        wanted = [(item.source, item.region) for item in items]
        yield from (planned[each] for each in wanted if each in planned)

    def _runs_of(self, source: Source, names: list[str]) -> Iterator[Iterator[Origin]]:
        select = self._options.select
        by_box_class = select == "balanced" and self._options.boxes
        how = "random" if by_box_class else select
        runs = order.rounds(source, names, how, self._options.order_seed, self._account.failed)
        if not self._options.cuts_regions:
            yield from ((Origin(0, name) for name in self._prefetched(run)) for run in runs)
        elif by_box_class:
            yield self._by_class(source, list(chain.from_iterable(runs)))
        else:
            photos = map(self._regions.of, self._prefetched(chain.from_iterable(runs)))
            yield chain.from_iterable(photos) if select == "first" else _spread(photos)

    def _by_class(self, source: Source, names: list[str]) -> Iterator[Origin]:
        """Gives boxes of each class in turn, the rarest class first."""
        showing: dict[str, list[str]] = {}
        for name in names:
            for label in source.labels(name):
                showing.setdefault(label, []).append(name)

        def of_class(label: str) -> Iterator[Origin]:
            photos = map(self._regions.of, self._prefetched(showing[label]))
            return _spread([item for item in items if item.box_class == label] for items in photos)

        rarest_first = sorted(showing, key=lambda label: (len(showing[label]), label))
        wanted = self._options.categories or rarest_first
        return _in_turn([of_class(label) for label in rarest_first if label in wanted])

    def _prefetched(self, names: Iterable[str]) -> Iterator[str]:
        remaining, prefetch = iter(names), self._source.prefetch
        while prefetch and (upcoming := list(islice(remaining, self._worth_fetching()))):
            prefetch(upcoming)
            yield from upcoming
        yield from remaining

    def _worth_fetching(self) -> int:
        spares = len(self._account.failed) + 8  # as each pass over a source that needs this is slow
        return self._options.most - len(self._account.used) + spares


def _checked_regions(loader: Loader) -> list[Problem]:
    """Refuses regions that cannot suit the recipe, and warns of doubtful ones."""
    options, recipe = loader.options, loader.recipe
    if options.boxes == "aspect" and recipe is None:
        message = "--boxes aspect needs the size of a recipe, and a transform states no size"
        raise UsageError(message, "Use a recipe, or --boxes tight with --box-margin.")
    if options.boxes:
        return margin_warnings(options.boxes, options.box_margin, recipe)
    return check_tiles(options.tiles, recipe) if options.tiles else []


def _order_key(item: Origin) -> bytes:
    return ascii((item.source, item.region, item.box_class)).encode()


def _one_part(source: Source, eligible: set[str], at: int) -> tuple[Source, list[str]]:
    part = source.keeping(lambda name: name in eligible and source.part_of(name) == at)
    return part, part.names


def _spread(photos: Iterable[list[Origin]]) -> Iterator[Origin]:
    """Takes one region of each photo before a second of any, so that no crowd fills the set."""
    later = []
    for items in photos:
        yield from items[:1]
        if items[1:]:
            later.append(iter(items[1:]))
    yield from _in_turn(later)


def _in_turn(queues: list[Iterator[Origin]]) -> Iterator[Origin]:
    while queues:
        lasting = []
        for queue in queues:
            if (item := next(queue, None)) is not None:
                yield item
                lasting.append(queue)
        queues = lasting


def _top(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def remainder_warning(count: int, batch_size: int) -> Problem:
    message = (
        f"{counted(count % batch_size, 'image')} of {count:,} dropped, "
        f"as they do not fill a batch of {batch_size:,}"
    )
    return warning("remainder", "", message, "A count that the batch size divides uses them all.")


def skips_in_words(skipped: list[Problem]) -> str:
    """Counts files, boxes and regions apart: "1 file (damaged) and 9 boxes (tiny-box)"."""
    by_noun: dict[tuple[str, str], list[Problem]] = {}
    for problem in skipped:
        noun = "file", "files"
        if problem.code in BOX_CODES:
            noun = "box", "boxes"
        elif problem.code == "blank" and IN_A_REGION in problem.message:
            noun = "region", "regions"
        by_noun.setdefault(noun, []).append(problem)
    parts = []
    for (one, several), alike in by_noun.items():
        reasons = alike[0].code if len({each.code for each in alike}) == 1 else tallied(alike)
        parts.append(f"{len(alike):,} {several if alike[1:] else one} ({reasons})")
    return " and ".join(parts)
