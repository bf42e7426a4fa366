"""Runs an iterator a few items ahead of its consumer.

The consumer's side uses only `SimpleQueue`, which is written in C. The locks that `threading`
builds in Python can be left held for ever if Ctrl-C arrives at the wrong moment.
"""

import _thread
import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_WATCHED_SECONDS = 1

# Freeing a `Thread` runs a callback of `threading`, in which Python would swallow a Ctrl-C. So the
# next background thread frees those that have ended, since signals are never handled there.
_ended_threads: list[threading.Thread] = []


class Prefetcher(Generic[T]):
    """Makes up to `depth` rounds of items ahead in a thread. With `depth` 0 there is no thread.

    A round is one item, unless `ends_round` says otherwise. The thread wakes once for each.

    `interrupt` must wake `items` if that is blocked. If `items` draws on another prefetcher, that
    `feeder` is started and stopped with this one.
    """

    def __init__(
        self,
        items: Generator[T, None, None],
        depth: int,
        interrupt: Callable[[], None],
        feeder: "Prefetcher[Any] | None" = None,
        ends_round: Callable[[T], bool] = lambda _: True,
    ) -> None:
        self._feeder, self._ends_round = feeder, ends_round
        self._items, self._depth, self._interrupt = items, depth, interrupt
        self._results: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()
        # An entry for each round that is consumed. Each lets the thread make one more.
        self._taken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._next: T | BaseException | None = None
        self._is_stopped = False
        self._pid = os.getpid()
        self._clock: int | None = None  # of the thread's own processor time
        self._thread = None
        if depth:
            self._thread = threading.Thread(
                target=self._run, name="pipeline_data prefetch", daemon=True
            )

    def start(self) -> None:
        if self._feeder:
            self._feeder.start()
        if self._thread:
            # Ctrl-C within `Thread.start` can leave a lock held, so a raw thread calls it.
            outcome: queue.SimpleQueue[RuntimeError | None] = queue.SimpleQueue()
            _thread.start_new_thread(_start, (self._thread, outcome))
            if error := outcome.get():
                raise error

    def get_if_ready(self) -> T | None:
        """The next item, if it has been made. For anything else, call `wait` and `get`."""
        if self._results.empty():
            return None
        self._next = result = self._results.get()
        if result is None or isinstance(result, BaseException):
            self._results.put(result)  # it is the last, so it keeps its place
            return None
        return self.get()

    def wait(self, timeout: float | None) -> bool:
        """Whether `get` may be called, after waiting up to `timeout` seconds for the thread."""
        if self._depth:
            try:
                self._next = self._results.get(timeout=timeout)
            except queue.Empty:
                return False
        return True

    def get(self) -> T | None:
        """The next item, or None after the last. An error of `items` is raised in its turn."""
        if not self._depth:
            return next(self._items, None)
        result, self._next = self._next, None
        if isinstance(result, BaseException):
            raise result
        if result is not None and self._ends_round(result):
            self._taken.put(None)
        return result

    def stop(self, patience: float) -> bool:
        """Returns whether the threads have ended within `patience` seconds."""
        if os.getpid() != self._pid:
            return True  # a forked child must not close the connections of its parent
        self._is_stopped = True
        self._taken.put(None)
        self._results.put(None)  # a signal handler may be stopping a consumer that waits
        self._interrupt()
        has_feeder_ended = not self._feeder or self._feeder.stop(patience)
        if not self._depth:
            if not self._items.gi_running:  # type: ignore[attr-defined]
                self._items.close()
            return True
        # A finalizer may call this from any thread, even this one.
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(patience)
        if thread and not thread.is_alive():
            _ended_threads.append(thread)
            self._thread = None
        return self._thread is None and has_feeder_ended

    def finish(self, timeout: float) -> None:
        """Stop when the loader is collected, or at exit.

        A thread that returns from torch while Python shuts down aborts the process. So a thread
        that is still computing is awaited. One that is only blocked is left behind.
        """
        deadline = time.monotonic() + timeout
        while True:
            computed_before = self.processor_seconds()
            if self.stop(_WATCHED_SECONDS) or self._thread is threading.current_thread():
                return
            is_idle = abs(self.processor_seconds() - computed_before) < _WATCHED_SECONDS / 50
            if is_idle or time.monotonic() > deadline:
                return

    def processor_seconds(self) -> float:
        """Of the threads that are left, but not of the caller's."""
        seconds = self._feeder.processor_seconds() if self._feeder else 0
        with contextlib.suppress(OSError):  # the thread has ended
            if (
                self._clock is not None
                and self._thread
                and self._thread.ident != threading.get_ident()
            ):
                seconds += time.clock_gettime(self._clock)
        return seconds

    def _make_item(self) -> bool:
        """Returns whether it ends a round. No variable of the waiting thread keeps it alive."""
        self._results.put(item := next(self._items))
        return self._ends_round(item)

    def _run(self) -> None:
        try:
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
            _ended_threads.clear()
            # The first item is begun even after `stop`, so that it can tell the peers of the stop.
            for count in itertools.count(1):
                while not self._make_item():
                    pass
                if count >= self._depth:
                    self._taken.get()
                if self._is_stopped:
                    break
        except StopIteration:
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._interrupt()  # so that no peer waits for a step that will not come
            self._items.close()


def _start(thread: threading.Thread, outcome: queue.SimpleQueue[RuntimeError | None]) -> None:
    try:
        thread.start()
    except RuntimeError as error:  # the system has no thread to spare
        outcome.put(error)
    else:
        outcome.put(None)
