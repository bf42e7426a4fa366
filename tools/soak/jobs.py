"""A job takes one recipe after another through several attempts, each on a new layout."""

import contextlib
import gc
import itertools
import os
import signal
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from random import Random
from typing import Any, Self

import torch.distributed as dist

from .attempt import Attempt
from .ranks import FORK, Failure, Ranks
from .reference import specification
from .scenario import random_layout, random_scenario
from .trainer import State

_MOST_ATTEMPTS = 8  # of one recipe


class Jobs:
    """Iterating gives the counts of each attempt, and raises the first `Failure`.

    Several run at once, because each spends much of its time waiting for timeouts.
    """

    def __init__(self, seed: int, count: int, folder: Path) -> None:
        specification()
        gc.freeze()  # or each rank's collector would copy all of torch's pages
        self._is_over = FORK.Event()
        self._pipes: list[Any] = []
        self._processes = []
        for number in range(count):
            pipe, their_end = FORK.Pipe()
            arguments = their_end, self._is_over, f"{seed}/{number}", folder
            self._processes.append(FORK.Process(target=_job, args=arguments))
            self._processes[-1].start()
            self._pipes.append(pipe)
            their_end.close()

    def __iter__(self) -> Iterator[Counter[str]]:
        while self._pipes:
            pipe: Any = wait(self._pipes)[0]
            if (message := pipe.recv()) is None:
                self._pipes.remove(pipe)
            elif isinstance(message, str):
                raise Failure(message)
            else:
                yield message

    def wind_down(self) -> None:
        """The attempts that have begun are finished."""
        self._is_over.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()  # first, in case it has not made its process group yet
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()


def _job(pipe: Connection, is_over: Any, name: str, folder: Path) -> None:
    os.setpgid(0, 0)  # so that all its ranks can be ended at once
    port_pipe, their_end = FORK.Pipe()
    FORK.Process(target=_host_store, args=[their_end], daemon=True).start()
    port = port_pipe.recv()
    try:
        for number in itertools.count():
            with tempfile.TemporaryDirectory(dir=folder) as corpus:
                for counts in _run(f"{name}/{number}", Path(corpus), port):
                    pipe.send(counts)
                    if is_over.is_set():
                        pipe.send(None)
                        return
    except Exception:
        pipe.send(traceback.format_exc())


def _host_store(pipe: Connection) -> None:
    """In a process of its own, because one that forks must have no threads."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    signal.pause()


def _run(name: str, folder: Path, port: int) -> Iterator[Counter[str]]:
    random = Random(name)
    scenario, checkpoints = random_scenario(random, folder), list[State]()
    for number in range(_MOST_ATTEMPTS):
        random = Random(f"{name}/{number}")
        layout = random_layout(random)
        with Ranks((port, f"{name}/{number}"), layout, scenario) as ranks:
            attempt = Attempt(random, ranks, layout, checkpoints)
            try:
                attempt.run()
            except Failure as failure:
                story = [f"Attempt {name}/{number}", scenario.recipe, layout, *attempt.diary]
                failure.add_note("\n".join(map(str, story)))
                raise
        yield attempt.counts + Counter(recipes=number == 0)
