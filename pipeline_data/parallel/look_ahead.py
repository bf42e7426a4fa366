"""Begins coming steps early, so that their requests to object storage are in flight together."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Begun = TypeVar("Begun")


def look_ahead(
    steps: Iterable[int],
    begin: Callable[[int], Begun],
    abandon: Callable[[Begun], None],
    depth_at: Callable[[int], int],
) -> Iterator[tuple[int, Callable[[], Begun]]]:
    """Each step, with a function that waits for its `begin`. `depth_at(step)` steps run at once.

    Each has a thread, because finding packed rows takes a few requests one after the other.
    The first step runs alone, so that no other's requests come before its own.
    """
    waiting: deque[tuple[int, Future[Begun]]] = deque()
    try:
        for number, step in enumerate(steps):
            future = Future[Begun]()
            waiting.append((step, future))
            name = "pipeline_data look-ahead"
            threading.Thread(
                target=_run, args=(begin, step, future), name=name, daemon=True
            ).start()
            while len(waiting) >= (depth_at(step) if number else 1):
                yield waiting[0][0], waiting[0][1].result
                waiting.popleft()
        while waiting:
            yield waiting[0][0], waiting[0][1].result
            waiting.popleft()
    finally:
        for _, future in waiting:
            future.add_done_callback(lambda f: None if f.exception() else abandon(f.result()))


def _run(begin: Callable[[int], Begun], step: int, future: Future[Begun]) -> None:
    try:
        future.set_result(begin(step))
    except BaseException as error:
        future.set_exception(error)
