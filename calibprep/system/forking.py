"""Worker processes that are forked, and so inherit their work instead of unpickling it.

`ProcessPoolExecutor` would do, but it hangs when Ctrl-C meets its start, or when one of its own
threads cannot start. Here the parent has no threads.
"""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from calibprep.problems import DataError
from calibprep.system import linux

Result = TypeVar("Result")

_JOBS_IN_HAND = 2  # so that a worker has its next job while the parent is busy


@contextmanager
def forked_results(
    jobs: Sequence[Callable[[], Result]], workers: int, ahead: int
) -> Iterator[Iterator[Result]]:
    """Gives results in order, with at most `ahead` jobs waiting. Call it on the main thread."""
    processes: dict[Connection, BaseProcess] = {}
    try:
        with _ctrl_c_put_off():
            for _ in range(workers):
                ours, theirs = get_context("fork").Pipe()
                # A daemon, or the exit would wait for it if a second Ctrl-C cut the clean-up short.
                process = get_context("fork").Process(
                    target=_serve, args=(jobs, theirs, os.getpid()), daemon=True
                )
                process.start()
                processes[ours] = process
                theirs.close()
        yield _in_order(list(processes), len(jobs), ahead)
    finally:
        with _ctrl_c_put_off():
            for worker in processes.values():
                worker.kill()
            for pipe, worker in processes.items():
                worker.join()
                pipe.close()


def _in_order(pipes: list[Connection], total: int, ahead: int) -> Iterator[Any]:
    free_hands = pipes * _JOBS_IN_HAND
    finished: dict[int, Any] = {}
    handed_out = 0
    for turn in range(total):
        try:
            while turn not in finished:
                while free_hands and handed_out < min(total, turn + ahead):
                    free_hands.pop(0).send(handed_out)
                    handed_out += 1
                answering = wait(pipes)
                for pipe in (each for each in pipes if each in answering):
                    number, result = pipe.recv()
                    finished[number] = result
                    free_hands.append(pipe)
        except (EOFError, OSError) as cause:
            hint = "If the system ran out of memory, lower --workers. Nothing was written."
            raise DataError("worker-died", "", "a worker process was killed", hint) from cause
        yield finished.pop(turn)


def _serve(jobs: Sequence[Callable[[], object]], pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    linux.die_with_parent()
    if os.getppid() != parent:  # it died before we asked
        return
    while True:
        number = pipe.recv()
        pipe.send((number, jobs[number]()))


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """Holds Ctrl-C back. Around a fork, Python would drop it, or raise it in the child too."""
    presses = []
    usual = signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if presses:
        signal.raise_signal(signal.SIGINT)
