"""Runs many small jobs on files, side by side once the storage has proved slow."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 64
_PATIENCE_SECONDS = 0.01

_this_thread = threading.local()  # a job that has jobs of its own gets its share of the threads


def in_parallel(
    job: Callable[[Item], Result], items: Sequence[Item], *, is_slow: bool = False
) -> list[Result]:
    """`list(map(job, items))`. On a quick disk it starts no thread, which would only slow it."""
    results: list[Result] = []
    start_time, start_busy_time = time.monotonic(), time.thread_time()
    most_threads = getattr(_this_thread, "share", _THREADS)
    for done, item in enumerate(items):
        waited = (time.monotonic() - start_time) - (time.thread_time() - start_busy_time)
        is_slow = is_slow or waited > _PATIENCE_SECONDS
        if is_slow and (count := min(most_threads, len(items) - done)) > 1:
            return results + _in_threads(job, items[done:], count, most_threads // count)
        results.append(job(item))
    return results


def _in_threads(
    job: Callable[[Item], Result], items: Sequence[Item], count: int, share: int
) -> list[Result]:
    threads = ThreadPoolExecutor(
        count, "pipeline_data open", lambda: setattr(_this_thread, "share", share)
    )
    try:
        results = list(threads.map(job, items))
    except BaseException:
        threads.shutdown(wait=False, cancel_futures=True)  # a job may be retrying for a minute
        raise
    threads.shutdown()
    return results
