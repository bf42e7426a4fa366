"""Runs long jobs on several files at once, with one progress bar, and ends them on Ctrl-C."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
Advance = Callable[[int], object]

_THREADS = 8  # shared storage answers several requests in about the time of one


def run_jobs(
    work: Callable[[Job, Advance], Result], jobs: Sequence[Job], bar: Advance
) -> list[Result]:
    lock, is_over = threading.Lock(), threading.Event()

    def advance(amount: int) -> None:
        if is_over.is_set():  # else Ctrl-C would wait for the end of a large file
            raise CancelledError
        with lock:
            bar(amount)

    with ThreadPoolExecutor(_THREADS) as threads:
        try:
            return list(threads.map(lambda job: work(job, advance), jobs))
        finally:
            is_over.set()
