"""Begins steps early, so that the requests of several to a remote store are in flight at once."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from ...batch.reader import Edits, TokenFiles
from ...rows.plan import Plan
from ...storage.ranges import ReadOptions, cancel
from ...tokens.stream import TokenStream
from .shares import RowShare

_STEPS_AHEAD = range(4, 33)
_MOST_BYTES_AHEAD = 2**28
_PIECE_BYTES, _REQUEST_BYTES = 256, 4096  # what Python takes to keep track of one


class Begun(NamedTuple):
    """A step whose rows are dealt and planned, and whose remote pieces have been asked for."""

    share: RowShare
    plan: Plan  # of the rows that this rank reads
    options: ReadOptions
    counts: Counter[str]
    edits: Edits
    index_bytes: int  # that were fetched to plan it


def look_ahead(
    steps: Iterable[int], begin: Callable[[int], Begun], stream: TokenStream
) -> Iterator[tuple[int, Callable[[], Begun]]]:
    """Each step, with a function that waits for its `begin`. Several steps run at once.

    Each has a thread, because finding packed rows takes a few requests one after the other.
    The first step runs alone, so that no other's requests come before its own.
    """

    def tokens_of(step: int) -> int:
        return stream.batch_size(step) * stream.seq_len_at(step)

    files, max_requests = stream.token_files, stream.max_requests
    waiting: deque[tuple[int, Future[Begun]]] = deque()
    tokens_ahead, most_tokens = 0, 1  # in tokens, so that a phase with larger steps has fewer ahead
    try:
        for step in steps:
            future = Future[Begun]()
            waiting.append((step, future))
            name = "pipeline_data look-ahead"
            threading.Thread(
                target=_run, args=(begin, step, future), name=name, daemon=True
            ).start()
            tokens_ahead += tokens_of(step)
            while tokens_ahead >= most_tokens or len(waiting) >= _STEPS_AHEAD[-1]:
                yield waiting[0][0], waiting[0][1].result
                taken, begun = waiting.popleft()
                tokens_ahead -= tokens_of(taken)
                most_tokens = tokens_of(taken) * _depth_after(begun.result(), files, max_requests)
        while waiting:
            yield waiting[0][0], waiting[0][1].result
            waiting.popleft()
    finally:
        for _, future in waiting:
            future.add_done_callback(_abandon)


def _depth_after(begun: Begun, files: TokenFiles, max_requests: int) -> int:
    """Enough steps like this one to keep twice as many requests waiting as may be in flight."""
    num_requests = max(1, len(begun.options.requests or ()))
    wanted = min(max(2 * max_requests // num_requests + 1, _STEPS_AHEAD[0]), _STEPS_AHEAD[-1])
    held = _PIECE_BYTES * len(begun.plan.row) + _REQUEST_BYTES * num_requests
    held += files.stored_bytes(begun.plan) + begun.index_bytes
    return min(wanted, max(2, _MOST_BYTES_AHEAD // held))


def _abandon(future: Future[Begun]) -> None:
    if not future.exception():
        cancel(future.result().options.requests)


def _run(begin: Callable[[int], Begun], step: int, future: Future[Begun]) -> None:
    try:
        future.set_result(begin(step))
    except BaseException as error:
        future.set_exception(error)
