"""Waiting for storage: side by side where it is slow, and between attempts where it fails."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 64
_PATIENCE_SECONDS = 0.01

_this_thread = threading.local()  # a job that has jobs of its own gets its share of the threads
_jitter = random.Random()  # the trainer's seeded generator must not be advanced


class Backoff:
    """The pauses between the attempts at one operation. Each is about twice as long as the last.

    They vary, so that ranks which have failed together do not all come back together.
    """

    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._seconds, self._longest_seconds = first_seconds, longest_seconds
        self._start_time = time.monotonic()

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._start_time

    def pause(self, retry_seconds: float, failure: str | None) -> bool:
        """Log `failure`, and wait for the next attempt. False if `retry_seconds` are spent."""
        if (seconds_left := retry_seconds - self.seconds_spent) <= 0:
            return False
        if failure:
            log.warning("%s. Trying again for up to %.0f s.", failure, seconds_left)
        time.sleep(min(_jitter.uniform(self._seconds / 2, self._seconds), seconds_left))
        self._seconds = min(2 * self._seconds, self._longest_seconds)
        return True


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
