"""Runs functions in processes of their own, which have no history."""

import multiprocessing
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar
from unittest import mock

from .results import Case
from .timing import Cost, in_turns

Value = TypeVar("Value")


def in_processes(jobs: Sequence[Callable[[], Value]], **environment: str) -> list[Value]:
    """All at the same time."""
    with (
        mock.patch.dict(os.environ, environment),
        ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool,
    ):
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def in_a_process(job: Callable[[], Value], **environment: str) -> Value:
    return in_processes([job], **environment)[0]


def in_a_fork(job: Callable[[], Value]) -> Value:
    """Spares the seconds of importing torch again, but its code counts as memory that grows."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(job).result()


def costs(title: str, jobs: Mapping[str, Callable[[], Cost]], turns: int) -> tuple[Case, Case]:
    """The cases of time and of memory."""
    return cost_cases(title, in_turns(jobs, turns, lambda job, _: in_a_process(job)))


def cost_cases(title: str, turns: Mapping[str, Sequence[Cost]]) -> tuple[Case, Case]:
    times = {name: [cost.milliseconds for cost in costs] for name, costs in turns.items()}
    sizes = {name: [cost.megabytes for cost in costs] for name, costs in turns.items()}
    return Case(f"{title}: time", "ms", times), Case(f"{title}: memory", "MB", sizes)
