"""A job takes one recipe after another through several attempts, each on a new layout."""

import contextlib
import gc
import importlib.util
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

from .attempt import Attempt
from .faults import die_with_parent
from .hosts import Servers, servers
from .ranks import FORK, Failure, Ranks
from .rows import Rows
from .scenario import random_layout, random_scenario
from .trainer import Run, State

_MOST_ATTEMPTS = 6  # of one recipe

HAS_OBJECT_STORAGE = all(map(importlib.util.find_spec, ["obstore", "botocore"]))


class Jobs:
    """Iterating gives the counts of each attempt, and raises the first `Failure`.

    Several run at once, because each spends much of its time waiting for timeouts.
    """

    def __init__(self, seed: int, count: int, folder: Path) -> None:
        if HAS_OBJECT_STORAGE:  # once for all ranks; obstore itself does not survive a fork
            importlib.import_module("botocore.session")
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
            assert process.pid
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _job(pipe: Connection, is_over: Any, name: str, folder: Path) -> None:
    die_with_parent()
    os.setpgid(0, 0)  # so that all its ranks can be ended at once
    try:
        with servers(folder) as own:
            for number in itertools.count():
                with tempfile.TemporaryDirectory(dir=folder) as corpus:
                    for counts in _run(f"{name}/{number}", Path(corpus), own):
                        pipe.send(counts)
                        if is_over.is_set():
                            pipe.send(None)
                            return
    except Exception:
        pipe.send(traceback.format_exc())


def _run(name: str, folder: Path, own: Servers) -> Iterator[Counter[str]]:
    random = Random(name)
    is_remote = random.random() < 0.15 and HAS_OBJECT_STORAGE
    scenario, checkpoints = random_scenario(random, folder, is_remote=is_remote), list[State]()
    run = Run(scenario.recipe, Rows(scenario, "train"), Rows(scenario, "validation"))
    for number in range(_MOST_ATTEMPTS // (1 + is_remote)):
        random = Random(f"{name}/{number}")
        layout = random_layout(random)
        with Ranks((own.store_port, f"{name}/{number}"), layout, run) as ranks:
            attempt = Attempt(random, ranks, scenario, layout, checkpoints)
            try:
                attempt.run()
            except Failure as failure:
                story = [f"Attempt {name}/{number}", scenario.recipe, layout, *attempt.diary]
                failure.add_note("\n".join(map(str, story)))
                raise
        yield attempt.counts + Counter({"recipes": number == 0, "bad answers": own.take_count()})
