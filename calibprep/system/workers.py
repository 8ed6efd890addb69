"""The one scheduler: work on threads or forked processes, with results in order."""

import math
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import c_int64
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from calibprep.problems import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], object]  # gets how many are done, and of how many

_LEAST_FOR_A_PROCESS = 32  # items for each worker. Fewer do not pay for starting it.

_may_fork = False


def allow_processes() -> None:
    """Lets workers be forks. Inside another program, forking is that program's decision."""
    global _may_fork
    _may_fork = sys.platform == "linux"


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = math.inf
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            allowed, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if allowed > 0:
                quota = math.ceil(allowed / period)
    return int(min(cores or 1, quota))


def check_progress(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise UsageError(f"progress is {progress!r}, expected a function of (done, total)")


class Workers:
    """Runs jobs side by side. Their memory stays bounded through `budget`."""

    def __init__(self, count: int, forkable_jobs: int = 0) -> None:
        """`forkable_jobs` is about how many jobs there will be, if they can run in a fork."""
        self.count = count
        self._forks = self._pay_for_processes(forkable_jobs) and _shared_condition() is not None

    @contextmanager
    def in_order(
        self, work: Callable[[Item], Result], items: Iterable[Item], ahead: int, together: int = 1
    ) -> Iterator[Iterator[Result]]:
        """Like `map`, with at most `ahead` items started and not yet taken.

        Each run of `together` items goes to one worker, if that leaves enough runs to share out.
        No job is running any more once the block has ended.
        """
        total = len(items) if isinstance(items, list | range) else sys.maxsize
        if min(self.count, total) <= 1:
            yield map(work, items)
            return
        # Items go out several at a time, as each hand-over costs about as much as a small job.
        size = max(1, min(ahead, total) // (4 * self.count))
        if size > together:
            size -= size % together
        remaining, most = iter(items), max(1, ahead // size)
        parcels = iter(lambda: list(islice(remaining, size)), [])
        if self._forks and self._pay_for_processes(total):
            from calibprep.system.forking import forked_results

            jobs = [partial(_work_through, work, parcel) for parcel in parcels]
            with forked_results(jobs, self.count, most) as outcomes:
                yield _unpacked(outcomes)
            return
        pool = ThreadPoolExecutor(self.count, thread_name_prefix="calibprep")
        try:
            futures = (_submitted(pool, partial(_work_through, work, each)) for each in parcels)
            yield _unpacked(_awaited(futures, most))
        finally:
            pool.shutdown(cancel_futures=True)

    def budget(self, total: int) -> "Budget":
        changed = _shared_condition() if self._forks else threading.Condition()
        free = c_int64.from_buffer(mmap.mmap(-1, 8))  # which forks share
        free.value = total
        return Budget(total, self.count, changed, free)

    def _pay_for_processes(self, jobs: int) -> bool:
        return _may_fork and self.count > 1 and jobs >= _LEAST_FOR_A_PROCESS * self.count


@contextmanager
def meanwhile(job: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Runs a job on another thread. It has ended once the block has."""
    with ThreadPoolExecutor(1, thread_name_prefix="calibprep") as pool:
        yield _submitted(pool, job)


class Budget:
    """Bytes that workers may hold at once. Work that needs more than the whole runs alone."""

    def __init__(self, total: int, workers: int, changed: Any, free: Any) -> None:
        self._total, self._changed, self._free = total, changed, free
        self._negligible = total // workers // 4  # all of these together add a quarter at most
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="calibprep-large")

    def run(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs the part of a job that takes the memory which the job is holding.

        Freed memory stays with its thread, so this reuses the few that the budget admits at once.
        """
        if size <= self._negligible or threading.current_thread() is threading.main_thread():
            return work()
        return _submitted(self._threads, work).result()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        if size <= self._negligible:
            yield
            return
        size = min(size, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free.value >= size)
            self._free.value -= size
        try:
            yield
        finally:
            with self._changed:
                self._free.value += size
                self._changed.notify_all()


def _submitted(pool: ThreadPoolExecutor, job: Callable[[], Result]) -> Future[Result]:
    try:
        return pool.submit(job)
    except RuntimeError as cause:
        if "start new thread" not in str(cause):
            raise
        raise MemoryError("the system has no room for another thread") from cause


def _awaited(futures: Iterator[Future[Result]], most: int) -> Iterator[Result]:
    """Gives results in order, with `most` jobs started. Taking a future starts its job."""
    started = deque(islice(futures, most))
    while started:
        yield started.popleft().result()
        started.extend(islice(futures, 1))


def _work_through(
    work: Callable[[Item], Result], items: list[Item]
) -> tuple[list[Result], Exception | None]:
    results = []
    try:
        for item in items:
            results.append(work(item))
    except Exception as cause:  # raised in its turn
        return results, cause
    return results, None


def _unpacked(outcomes: Iterator[tuple[list[Result], Exception | None]]) -> Iterator[Result]:
    for results, failure in outcomes:
        yield from results
        if failure:
            raise failure


def _shared_condition() -> Any:
    """Gives a condition that forks share, or None if the system has none."""
    from multiprocessing import get_context

    try:
        return get_context("fork").Condition()
    except (OSError, ImportError):  # some containers have no shared memory for locks
        return None


# Tells a progress display which part of a long job is running.


def announce(progress: object, stage: str, stages: Sequence[str]) -> None:
    """A plain progress function only counts samples. One with a method `begin` hears more."""
    if begin := getattr(progress, "begin", None):
        begin(f"Step {stages.index(stage) + 1} of {len(stages)}, {stage}")
