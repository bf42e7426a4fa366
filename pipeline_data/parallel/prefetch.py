"""Runs an iterator a few items ahead of its consumer."""

import os
import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

_WATCHED_SECONDS = 2


class Prefetcher(Generic[T]):
    """Makes up to `depth` items ahead in a thread. With `depth` 0 there is no thread.

    `interrupt` must wake `items` if that is blocked.
    """

    def __init__(
        self,
        items: Generator[T, None, None],
        depth: int,
        interrupt: Callable[[], None],
        device: torch.device,
    ) -> None:
        self._items, self._interrupt = items, interrupt
        self._results: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._is_stopped = False
        self._pid = os.getpid()
        self._thread = None
        if depth:
            gpu = device.index if device.type == "cuda" else _current_gpu()
            self._thread = threading.Thread(
                target=self._run, args=(gpu,), name="pipeline_data prefetch", daemon=True
            )
            self._thread.start()

    def get(self, timeout: float, timeout_error: Callable[[], Exception]) -> T | None:
        """The next item, or None after the last. An error of `items` is raised in its turn."""
        if self._thread is None:
            return next(self._items, None)
        try:
            result = self._results.get(timeout=timeout)
        except queue.Empty:
            raise timeout_error() from None
        self._room.release()
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self, patience: float) -> bool:
        """Returns whether the thread has ended within `patience` seconds."""
        if os.getpid() != self._pid:
            return True  # a forked child must not close the connections of its parent
        self._is_stopped = True
        self._room.release()
        self._interrupt()
        if self._thread is None:
            self._items.close()
            return True
        if self._thread is not threading.current_thread():  # a finalizer may run in any thread
            self._thread.join(patience)
        return not self._thread.is_alive()

    def finish(self, timeout: float) -> None:
        """Stop when the loader is collected, or at exit.

        A thread that returns from torch while Python shuts down aborts the process. So a thread
        that is still computing is awaited. One that is only blocked is left behind.
        """
        deadline = time.monotonic() + timeout
        while True:
            computed_before = time.process_time()
            if self.stop(_WATCHED_SECONDS) or self._thread is threading.current_thread():
                return
            is_idle = time.process_time() - computed_before < _WATCHED_SECONDS / 50
            if is_idle or time.monotonic() > deadline:
                return

    def _run(self, gpu: int | None) -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # a new thread starts on GPU 0
            while self._room.acquire() and not self._is_stopped:
                self._results.put(next(self._items))
        except StopIteration:
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._interrupt()  # so that no peer waits for a step that will not come
            self._items.close()


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None
