"""Work on threads with bounded memory, and results in order."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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


@contextmanager
def thread_pool(workers: int) -> Iterator[Executor]:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="calibprep")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_order(
    pool: Executor,
    work: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: Callable[[], int],
) -> Generator[Result, None, None]:
    """Like `pool.map`, with at most `ahead()` items started and not yet taken."""
    waiting: deque[Future[Result]] = deque()
    remaining = iter(items)
    while True:
        for _, item in zip(range(ahead() - len(waiting)), remaining, strict=False):
            waiting.append(pool.submit(work, item))
        if not waiting:
            return
        if not waiting[0].done():  # sleep through several results: each waking stalls a worker
            waiting[len(waiting) // 2].exception()
        yield waiting.popleft().result()


class Budget:
    """Bytes that threads may hold at once. A claim larger than the whole runs alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, size: int) -> Iterator[None]:
        size = min(size, self._total)
        with self._changed:
            while self._free < size:
                self._changed.wait()
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
