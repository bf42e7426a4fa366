"""Makes requests from threads: a bounded number at once, with retries and with hedging.

To *hedge* is to make a slow request a second time, and take whichever answer comes first. An
object store answers a few requests in a hundred many times slower than the rest, and a step
needs all of its rows.
"""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..local import RETRY_SECONDS
from ..urls import Options
from ..waiting import Backoff
from .failures import Cause, Failure

Value = TypeVar("Value")

_PAUSES = 0.05, 10  # the first and the longest, in seconds
_BRIEF_RETRY_SECONDS = 2
_LASTING = Cause.REPLACED, Cause.PAST_THE_END
_QUIET_SECONDS = 10  # after a retry is logged, because a store that throttles fails thousands
_IDLE_SECONDS = 10  # after which a thread ends

_TICK_SECONDS = 0.05
_SLOW_FACTOR = 4  # a request is slow once it has taken this many times the recent median
_SLOW_BYTES_PER_SECOND = 2e6  # and, on top of that, its bytes at this rate
_MOST_HEDGES = 3  # of one request
# A store that is slow for all must not get twice the load. So hedges are earned by answers.
_HEDGES_PER_ANSWER, _MOST_SAVED_HEDGES = 0.1, 16.0

_lock = threading.Lock()  # one for all pools, because several may count in one tally


@dataclass(eq=False, slots=True)
class _Job:
    path: str
    attempt: Callable[[], tuple[Any, int]]
    explain: Callable[[Failure, float], Exception]
    tally: Counter[str]
    num_bytes: int  # if it is not 0, they are of a file that has been opened
    hedges_left: int
    future: Future[Any] = field(default_factory=Future)
    attempts: int = 0
    backoff: Backoff = field(init=False)  # from its first attempt on
    waited_seconds: float = 0  # for its latest attempt, as the watcher has counted them
    is_settled: bool = False


class RequestPool:
    """At most `max_requests` are in flight, retries and hedges included.

    Its threads are daemons, so that a stalled request never holds up the end of the process.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._urgent: deque[_Job] = deque()
        self._ordinary: deque[_Job] = deque()
        self._tickets: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each queued job
        self._num_threads = self._num_jobs = 0  # the jobs that are queued or have a thread
        self._is_watched = self._has_answered = False
        self._hedgeable: set[_Job] = set()  # in flight, and not failed so far
        self._recent_seconds: deque[float] = deque([0], maxlen=64)
        self._saved_hedges = _MOST_SAVED_HEDGES
        self._quiet_until = 0.0

    def submit(
        self,
        path: str,
        attempt: Callable[[], tuple[Value, int]],
        explain: Callable[[Failure, float], Exception],
        tally: Counter[str],
        *,
        num_bytes: int = 0,
        is_urgent: bool = False,
        is_hedged: bool = True,
    ) -> Future[Value]:
        """`attempt` returns a value and its size in bytes, or raises a `Failure`.

        `explain` makes the error out of the last failure and the seconds that were spent.
        """
        job = _Job(path, attempt, explain, tally, num_bytes, _MOST_HEDGES * is_hedged)
        with _lock:
            self._enqueue(job, self._urgent if is_urgent else self._ordinary)
        return job.future

    def _enqueue(self, job: _Job, line: deque[_Job]) -> None:
        line.append(job)
        self._tickets.put(None)
        self._num_jobs += 1
        if not self._is_watched:
            threading.Thread(target=self._watch, name="pipeline_data hedges", daemon=True).start()
            self._is_watched = True
        if self._num_threads < min(self._num_jobs, self._options.max_requests):
            threading.Thread(target=self._work, name="pipeline_data request", daemon=True).start()
            self._num_threads += 1

    def _work(self) -> None:
        while True:
            try:
                self._tickets.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with _lock:
                    if self._num_threads > self._num_jobs:
                        self._num_threads -= 1
                        return
                continue
            self._run_next()

    def _run_next(self) -> None:
        with _lock:
            job = (self._urgent or self._ordinary).popleft()
            is_hedge = job.attempts > 0
        try:
            if is_hedge or job.future.set_running_or_notify_cancel():
                self._run(job, is_hedge)
        except BaseException as error:  # such as a panic in obstore; whoever waits must hear of it
            if self._settle(job):
                job.future.set_exception(error)
        finally:
            with _lock:
                self._num_jobs -= 1

    def _run(self, job: _Job, is_hedge: bool) -> None:
        while (start := self._begin_attempt(job)) is not None:
            try:
                value, num_bytes = job.attempt()
            except Failure as failure:
                if is_hedge:  # the first thread goes on trying
                    return
                error = self._back_off(job, failure)
            else:
                if self._settle(job, num_bytes, time.monotonic() - start):
                    job.future.set_result(value)
                return
            if error:
                raise error

    def _begin_attempt(self, job: _Job) -> float | None:
        """The time, or None if another thread has settled the job."""
        now = time.monotonic()
        with _lock:
            if job.is_settled:
                return None
            job.tally["requests"] += 1
            if job.attempts:
                job.tally["retries"] += 1
            else:
                job.backoff = Backoff(*_PAUSES)
            job.attempts += 1
            job.waited_seconds = 0
            if job.hedges_left:
                self._hedgeable.add(job)
        return now

    def _settle(self, job: _Job, num_bytes: int = 0, seconds: float | None = None) -> bool:
        """Whether this thread is the first, and so has to complete the future."""
        with _lock:
            job.tally["bytes_fetched"] += num_bytes
            if seconds is not None:
                self._has_answered = True
                self._recent_seconds.append(seconds)
                self._saved_hedges = min(
                    self._saved_hedges + _HEDGES_PER_ANSWER, _MOST_SAVED_HEDGES
                )
            self._hedgeable.discard(job)
            is_first, job.is_settled = not job.is_settled, True
        return is_first

    def _back_off(self, job: _Job, failure: Failure) -> Exception | None:
        """Waits for the next attempt, or gives the error if there is to be none.

        The thread takes no other job meanwhile, so a store that throttles gets fewer requests.
        """
        with _lock:
            self._hedgeable.discard(job)
        patience, logged = self._patience(job, failure.cause), None
        if patience and (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            logged = f"{job.path}: {failure.detail or failure.cause.name}"
        if job.backoff.pause(patience, logged):
            return None
        return job.explain(failure, job.backoff.seconds_spent)

    def _patience(self, job: _Job, cause: Cause) -> float:
        """For how many seconds a request that fails in this way is made again.

        What is a mistake at the start of a run is an outage once it has worked.
        """
        seconds = self._options.retry_seconds
        if cause is Cause.PASSING:
            return seconds
        if cause in (Cause.UNREACHABLE, Cause.NO_KEYS, Cause.LOGIN_FAILED):
            has_worked = self._has_answered or job.num_bytes  # another rank may have opened it
            return seconds if has_worked else min(_BRIEF_RETRY_SECONDS, seconds)
        if job.num_bytes and cause not in _LASTING:
            return seconds if cause is Cause.UNKNOWN else min(RETRY_SECONDS, seconds)
        if cause in (Cause.RANGE_IGNORED, Cause.NO_LENGTH, Cause.UNKNOWN):
            return min(_BRIEF_RETRY_SECONDS, seconds)
        return 0

    def _watch(self) -> None:
        """Counts ticks and not the clock, so that a pause of this process makes nothing slow."""
        while True:
            time.sleep(_TICK_SECONDS)
            with _lock:
                if not self._num_jobs:
                    self._is_watched = False
                    return
                median = sorted(self._recent_seconds)[len(self._recent_seconds) // 2]
                slow = max(self._options.hedge_seconds, _SLOW_FACTOR * median)
                for job in list(self._hedgeable):
                    is_slow = job.waited_seconds >= slow + job.num_bytes / _SLOW_BYTES_PER_SECOND
                    job.waited_seconds += _TICK_SECONDS
                    if is_slow and self._saved_hedges >= 1:
                        self._saved_hedges -= 1
                        job.hedges_left -= 1
                        self._hedgeable.remove(job)
                        self._enqueue(job, self._urgent)
