"""The processes of one attempt. They are forked, which spares each the import of torch."""

import multiprocessing
import os
import signal
import time
from collections.abc import Collection, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from . import trainer
from .faults import ReadErrors
from .scenario import Layout
from .trainer import Report, Run

FORK = multiprocessing.get_context("fork")
HANG_SECONDS = 90


class Failure(Exception):
    """A wrong batch, a wrong state, an error without a cause, or a hang."""


class Ranks:
    def __init__(self, store: tuple[int, str], layout: Layout, run: Run) -> None:
        self._pipes, self._processes = [], []
        for rank in range(layout.size):
            pipe, their_end = FORK.Pipe()
            arguments = their_end, store, rank, layout, run
            self._processes.append(FORK.Process(target=trainer.serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(pipe)
            their_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def call(
        self, rank: int, method: str, arguments: Sequence[Any], errors: ReadErrors | None
    ) -> None:
        """Start a method of the rank's `Trainer`."""
        self._pipes[rank].send((method, arguments, errors))

    def report(self, rank: int) -> Report:
        if not self._pipes[rank].poll(HANG_SECONDS):
            raise self._hang(rank)
        try:
            report: Report = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join(HANG_SECONDS)
            raise Failure(f"Rank {rank} has died: {self._processes[rank].exitcode}.") from None
        if report.failure:
            raise Failure(f"Rank {rank} has failed.\n{report.failure}")
        return report

    def still_busy(self, ranks: Collection[int], seconds: float) -> list[int]:
        """Those that have not answered after this time."""
        deadline = time.monotonic() + seconds
        return [r for r in ranks if not self._pipes[r].poll(max(0, deadline - time.monotonic()))]

    def is_struck(self, rank: int) -> bool:
        """Wait until the rank is killed or stopped. False if it answers first."""
        flags = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        deadline = time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline:
            is_ready = wait([self._pipes[rank]], 0.01)
            if is_ready:
                self._processes[rank].join(0.5)  # a dying process closes its pipe first
            if self._processes[rank].exitcode is not None:
                return self._processes[rank].exitcode == -signal.SIGKILL
            if status := os.waitid(os.P_PID, self._processes[rank].pid or 0, flags):
                return status.si_status in (signal.SIGKILL, signal.SIGSTOP)
            if is_ready:
                return False
        raise self._hang(rank)

    def signal(self, rank: int, number: signal.Signals) -> None:
        if (pid := self._processes[rank].pid) and self._processes[rank].is_alive():
            os.kill(pid, number)

    def _hang(self, rank: int) -> Failure:
        for each in range(len(self._processes)):
            self.signal(each, signal.SIGUSR1)
            time.sleep(0.5)
        return Failure(f"Rank {rank} has hung for {HANG_SECONDS} s. The ranks' stacks are above.")
