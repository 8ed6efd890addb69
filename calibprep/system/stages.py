"""Tells a progress display which part of a long job is running."""

from collections.abc import Sequence


def announce(progress: object, stage: str, stages: Sequence[str]) -> None:
    """A plain progress function only counts samples. One with a method `begin` hears more."""
    if begin := getattr(progress, "begin", None):
        begin(f"Step {stages.index(stage) + 1} of {len(stages)}, {stage}")
