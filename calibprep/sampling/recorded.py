"""`like`: a set's recorded samples, found again in a source by the bytes of their photos."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from calibprep.problems import DataError, Problem, StrPath, UsageError, checked_path
from calibprep.recipes.recipe import Recipe
from calibprep.sampling.loading import Loader
from calibprep.sampling.options import Options
from calibprep.sampling.regions import Origin
from calibprep.sets import manifest
from calibprep.sources.source import Source
from calibprep.system.workers import Workers

_SEARCHED_AT_ONCE = 512  # files. A source that is read front to back takes a pass for each lot.


class RecordedSet:
    def __init__(self, like: StrPath) -> None:
        folder = manifest.folder_of(checked_path("like", like))
        if not (folder / manifest.NAME).is_file():
            hint = "Give --like a set that calibprep built."
            raise UsageError("is no set with a manifest", hint, like)
        self._path, self.content = like, manifest.read(folder)
        self._origins = [Origin.of_entry(*each) for each in enumerate(self.content.images)]
        if not self._origins[0].source_hash:
            raise UsageError("was not built from photos, so --like cannot build it again", "", like)

    def options(self, keywords: dict[str, Any]) -> Options:
        """Gives the recorded set's options, overridden by those that the user gave."""
        options, content = Options.of(keywords, self.content), self.content
        if not (content.recipe or options.transform or isinstance(options.recipe, Recipe)):
            message = f"was made by the transform {content.transform}, and a set never runs code"
            raise UsageError(message, "Give that function with --transform.", self._path)
        if self._drops_blanks(options) and keywords.get("count") is None:
            options.count, options.default_count = None, len(content.images)
        return options

    def is_chosen_by(self, options: Options) -> bool:
        """Whether the options ask for the recorded samples, or the first of them, and no others."""
        return not self._changed(options) and options.most <= len(self.content.images)

    def origins_in(self, loader: Loader) -> list[Origin]:
        """Gives the recorded samples, under the names that their photos have now."""
        wanted = self._origins[: loader.options.most]
        names = self._present_names(loader, {each.source: str(each.source_hash) for each in wanted})
        return [Origin(0, names[each.source], each.region) for each in wanted]

    def skipped_in(self, source: Source) -> list[Problem]:
        """Gives the files that the recorded set skipped, as far as the source still has them."""
        names = set(source.names)
        return [note.as_warning() for note in self.content.skipped if note.source in names]

    def check_alike(self, ours: list[Origin], options: Options, skipped: list[Problem]) -> None:
        """Refuses samples that differ from the recorded ones, as far as both sets go."""
        only_blanks_are_gone = all(problem.code == "blank" for problem in skipped)
        if self._drops_blanks(options) and self.is_chosen_by(options) and only_blanks_are_gone:
            return
        marks = [(each.source_hash, each.region) for each in ours]
        for place, theirs in enumerate(self._origins[: options.most]):
            if marks[place : place + 1] == [(theirs.source_hash, theirs.region)]:
                continue
            if changed := self._changed(options):
                why = f"is not chosen with this {' and '.join(changed)}"
                self._refuse(theirs.source, why, "Leave that option out, or build without --like.")
            reason = next((p.message for p in skipped if p.file == theirs.source), None)
            why = f"cannot be used now: it {reason}" if reason else "is not chosen now"
            hint = "Give the same images, annotations and options as for that set."
            self._refuse(theirs.source, why, hint)

    def _drops_blanks(self, options: Options) -> bool:
        return "keep_blank" in self.content.choice and not options.keep_blank

    def _changed(self, options: Options) -> list[str]:
        """Names the options that choose other images than the recorded set's did."""
        own = Options.of({"keep_blank": False} if self._drops_blanks(options) else {}, self.content)
        theirs, ours = ({"seed": each.seed, **each.choice} for each in (own, options))
        return [name for name in theirs | ours if theirs.get(name) != ours.get(name)]

    def _present_names(self, loader: Loader, hashes: dict[str, str]) -> dict[str, str]:
        """Finds the name that each recorded photo has in this source."""
        missing: dict[str, list[str]] = {}  # by hash; several if duplicates were kept
        for name, source_hash in hashes.items():
            missing.setdefault(source_hash, []).append(name)
        found: dict[str, str] = {}
        faults: dict[str, str] = {}
        for name, result in _hashes(loader, _likeliest_first(loader.source, set(hashes))):
            if isinstance(result, Problem):
                faults[name] = result.message
            elif waiting := missing.get(result):
                found[waiting.pop(waiting.index(name) if name in waiting else 0)] = name
                if len(found) == len(hashes):
                    return found
        lost = next(name for name in hashes if name not in found)
        if lost in faults:
            why = f"cannot be used now: it {faults[lost]}"
        elif lost in loader.source.names:
            why = "its file has changed since that set was built"
        else:
            why = "no image of the source has its bytes"
        hint = f"Give sources that hold all {len(hashes):,} photos; {len(found):,} were found."
        self._refuse(lost, why, hint)

    def _refuse(self, name: str, why: str, hint: str) -> NoReturn:
        raise DataError("not-alike", name, f"is in {self._path}, but {why}", hint)


def _likeliest_first(source: Source, recorded: set[str]) -> list[list[str]]:
    """Groups a source's names: the recorded ones, those that may have moved, and the rest.

    A video's other frames are not searched, as each would have to be decoded and kept.
    """
    last_parts = {_last_part(name) for name in recorded}
    frames = {place for clip in source.clips for place in clip}
    same, moved, others = list[str](), list[str](), list[str]()
    for place, name in enumerate(source.names):
        if name in recorded:
            same.append(name)
        elif _last_part(name) in last_parts:
            moved.append(name)
        elif place not in frames:
            others.append(name)
    return [same, moved, others]


def _last_part(name: str) -> str:
    """Gives a file's own name, or a frame's number."""
    return re.split("[/#]", name)[-1]


def _hashes(loader: Loader, groups: list[list[str]]) -> Iterator[tuple[str, str | Problem]]:
    """Gives each name with its file's hash, or with why it is unusable. Nothing is decoded."""

    def hash_of(name: str) -> str | Problem:
        try:
            with loader.header(name) as (_, source_hash):
                return source_hash
        except DataError as cause:
            return cause.problem

    readers = Workers(loader.workers.count)
    for names in groups:
        for start in range(0, len(names), _SEARCHED_AT_ONCE):
            lot = names[start : start + _SEARCHED_AT_ONCE]
            if loader.source.prefetch:
                loader.source.prefetch(lot)
            with readers.in_order(hash_of, lot, len(lot)) as results:
                hashes = list(results)
            yield from zip(lot, hashes, strict=True)
