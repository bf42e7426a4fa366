"""Converts chunks in several processes, in order and in bounded memory.

Threads would not do, because parsing and rendering hold the GIL. The workers are forked, so that
each has the tokenizer and the template without loading them again.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from ...errors import PipelineDataError
from ..console import CommandError
from .batches import Batch, BatchMaker, Documents
from .reading.chunks import Chunk

Job = list[Chunk]

_JOBS_A_WORKER = 4

_make_batch: BatchMaker  # in a worker


class Workers(NamedTuple):
    start: Callable[[Job, bool], Callable[[], Batch]]  # gives a function that waits for the batch
    most_jobs: int


@contextlib.contextmanager
def running_workers(make_batch: BatchMaker, count: int) -> Iterator[Workers]:
    """A single worker is this process itself."""
    if count == 1:
        yield Workers(lambda *arguments: partial(make_batch, *arguments), 1)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (make_batch,))
    try:
        pool.submit(int).result()  # they are forked now, before a lock is held or a file is open
        yield Workers(
            lambda *arguments: pool.submit(_work, *arguments).result, _JOBS_A_WORKER * count
        )
    except BrokenExecutor:
        raise CommandError(
            "A worker was killed, perhaps for want of memory. Run the command again, with fewer "
            "--workers if so. It keeps the finished shards."
        ) from None
    except RecursionError:  # from pickling
        raise CommandError("A record is nested too deeply. --workers 1 will name it.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(make_batch: BatchMaker) -> None:
    global _make_batch
    _make_batch = make_batch
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(job: Job, with_tokens: bool) -> Batch:
    return _make_batch(job, with_tokens)


class _Started(NamedTuple):
    job: Job
    with_tokens: bool
    wait: Callable[[], Batch]


class DocumentQueue:
    """The documents of some jobs, in order. While they are only compared, no tokens are made."""

    def __init__(
        self, jobs: Iterable[Job], workers: Workers, report: Callable[[Batch], None]
    ) -> None:
        self._jobs, self._workers, self._report = iter(jobs), workers, report
        self._started: deque[_Started] = deque()
        self._reading_error: PipelineDataError | None = None
        # Of the current job:
        self._job: Job = []
        self._rest = Documents([0], [b""], [], None)
        self._num_taken = 0
        self._error: PipelineDataError | None = None

    def peek(self, with_tokens: bool) -> Documents | None:
        """Some of the next documents, or None at the end. An error comes at its place."""
        while self._rest.is_empty:
            if self._error:
                raise self._error
            self._start_jobs(with_tokens)
            if not self._started:
                if self._reading_error:
                    raise self._reading_error
                return None
            self._job, _, wait = self._started.popleft()
            self._report(batch := wait())
            self._rest, self._num_taken, self._error = batch.documents, 0, batch.error
        if with_tokens and not self._rest.tokenized:
            whole = self._workers.start(self._job, True)().documents
            self._rest = whole.split(self._num_taken)[1] if self._num_taken else whole
        return self._rest

    def take(self, count: int | None) -> Documents:
        """The first `count` of those that `peek` gave, or all."""
        if count is None:
            taken, self._rest = self._rest, Documents([0], [b""], [], None)
        else:
            taken, self._rest = self._rest.split(count)
        self._num_taken += taken.count
        return taken

    def _start_jobs(self, with_tokens: bool) -> None:
        for index, (job, has_tokens, _) in enumerate(list(self._started) if with_tokens else ()):
            if not has_tokens:
                self._started[index] = _Started(job, True, self._workers.start(job, True))
        try:
            while len(self._started) < self._workers.most_jobs and (job := next(self._jobs, [])):
                self._started.append(
                    _Started(job, with_tokens, self._workers.start(job, with_tokens))
                )
        except PipelineDataError as error:
            self._reading_error = error
