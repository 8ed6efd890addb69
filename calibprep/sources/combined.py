"""Several sources as one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from calibprep.problems import warning
from calibprep.sources.source import Box, Source, Truth


def combine(labelled: list[tuple[str, Source]]) -> Source:
    """Each name gets its source's label in front, so that names stay distinct."""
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
    """The parts must number their classes alike, though some may know only a few of them."""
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
