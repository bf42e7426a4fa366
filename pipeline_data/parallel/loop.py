"""The trainer's loop over a loader: where it stands, and the thread that works ahead of it."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from .._devices import SideStream
from ..errors import ExchangeError
from .exchange import Exchange
from .prefetch import Prefetcher
from .rendezvous import Claims, Meeting, Rendezvous
from .settings import Settings

_JOIN_SECONDS = 10


class Loaded(NamedTuple):
    """One step, ready for the trainer."""

    value: Any
    tensors: Sequence[torch.Tensor]
    counts: Mapping[str, int]  # added to the statistics when the trainer takes the step
    snapshot: Any = None  # becomes that of the loop's state then


Steps = Generator[Loaded, None, None]


class Stage(Enum):
    IDLE = auto()  # no thread runs: the loader is new, or its last loop came to the end
    LOADED = auto()  # no thread runs: a state has just been loaded
    RUNNING = auto()  # steps are being prefetched
    FAILED = auto()  # no thread runs: the trainer got an error in place of a step
    CLOSED = auto()


class LoopState(NamedTuple):
    """All that the trainer's progress changes. Prefetched steps leave no trace in it."""

    stage: Stage
    step: int  # the next that the trainer gets
    snapshot: Any = None  # what else the loader needs to go on from that step


class Loop:
    """Joins a rendezvous, an exchange and a prefetcher, and hands the trainer one step at a time.

    Making it is collective: the ranks compare `claims`, and the PP ranks `pipeline_claims` too.
    """

    def __init__(
        self,
        settings: Settings,
        claims: Claims,
        pipeline_claims: Claims,
        *,
        step: int = 0,
        counters: Iterable[str] = (),
        awaits_other_pipelines: bool = True,
    ) -> None:
        self.settings = settings
        self.state = LoopState(Stage.IDLE, step)
        self.side_stream = SideStream(settings.device)
        self._awaits_other_pipelines = awaits_other_pipelines
        self._totals = Counter(
            dict.fromkeys(["steps", "bytes_sent", "bytes_received", *counters], 0)
        )
        self._wait_seconds = 0.0
        self._run: _Run | None = None
        self._rendezvous = Rendezvous(settings.topology, settings.timeout)
        self._rendezvous.meet(_introduction(settings, claims, pipeline_claims))

    @property
    def stats(self) -> dict[str, float]:
        return {**self._totals, "wait_seconds": self._wait_seconds}

    @property
    def is_running(self) -> bool:
        return self.state.stage is Stage.RUNNING

    def start(
        self, steps: Callable[[Exchange | None], Steps], claims: Claims | None = None
    ) -> None:
        """Meet the other ranks, and start to prefetch `steps` from the present step on.

        `steps` must hold no reference to the loader or to this loop. The thread would keep them
        from being collected, and would itself never end.
        """
        self.check_open()
        with self._trainer_waits():
            self._meet_at_step("new", claims or {})
            exchange = None
            if self.settings.exchanges:
                exchange = Exchange(self._rendezvous.pipeline_store(), self.settings)
            self._run = _Run(self, steps(exchange), exchange)
            self.state = self.state._replace(stage=Stage.RUNNING)

    def rejoin(self) -> None:
        """Begin a new `for` loop over steps that are already being prefetched.

        This too is collective. Otherwise a rank that calls next(iter(loader)) on its own would run
        one step ahead of its peers.
        """
        if self.is_running:
            with self._trainer_waits():
                self._meet_at_step("going on", {})

    def take(self) -> Loaded | None:
        """The next step, or None after the last."""
        assert self._run
        with self._trainer_waits():
            loaded = self._run.get(self.state.step)
            if loaded is None:
                self.stop(Stage.IDLE)
                return None
            self.side_stream.hand_over(loaded.tensors)
            self._totals.update(loaded.counts, steps=1)
        self.state = LoopState(Stage.RUNNING, self.state.step + 1, loaded.snapshot)
        return loaded

    def move(self, stage: Stage, step: int, snapshot: Any = None) -> None:
        """Make the next loop start at `step`."""
        self.stop(stage)
        self.state = self.state._replace(step=step, snapshot=snapshot)

    def stop(self, stage: Stage, patience: float = _JOIN_SECONDS) -> None:
        """Drop what is prefetched, and wait up to `patience` seconds for the thread to end."""
        if self.state.stage is not Stage.CLOSED:
            self.state = self.state._replace(stage=stage)
        run, self._run = self._run, None
        if run:
            run.stop(patience)

    def check_open(self) -> None:
        if self.state.stage is Stage.CLOSED:
            raise ValueError("This loader is closed. Make a new one, and load this one's state.")

    @contextmanager
    def _trainer_waits(self) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        except BaseException:
            self.stop(Stage.FAILED, patience=1)  # briefly: a stuck thread may be the cause
            raise
        finally:
            self._wait_seconds += time.perf_counter() - start_time

    def _meet_at_step(self, kind_of_loop: str, pipeline_claims: Claims) -> None:
        step = self.state.step
        meeting = Meeting(
            f"start step {step:,}",
            "Load the same checkpoint on every rank, and set the same epoch if there are epochs.",
            {"the next step": step, "the loop": kind_of_loop},
            [pipeline_claims],
            self._awaits_other_pipelines,
        )
        self._rendezvous.meet(meeting)


def _introduction(settings: Settings, claims: Claims, pipeline_claims: Claims) -> Meeting:
    topology = settings.topology
    pipeline = {"dp_rank": topology.dp_rank, "cp_rank": topology.cp_rank}
    return Meeting(
        "make this loader",
        "Give every rank the same arguments, and every node the same files.",
        {"dp_size": topology.dp_size, "cp_size": topology.cp_size, **claims},
        [{"ownership": settings.ownership, **pipeline}, pipeline_claims],
    )


class _Run:
    """A prefetcher and its exchange. They also end when their loop is collected, or at exit."""

    def __init__(self, loop: Loop, steps: Steps, exchange: Exchange | None) -> None:
        settings = loop.settings
        self._exchange, self._timeout = exchange, settings.timeout
        interrupt = exchange.close if exchange else lambda: None
        self._prefetcher = Prefetcher(steps, settings.prefetch, interrupt, settings.device)
        self._finalizer = weakref.finalize(loop, self._prefetcher.finish, settings.timeout)

    def get(self, step: int) -> Loaded | None:
        return self._prefetcher.get(self._timeout, lambda: self._timeout_error(step))

    def stop(self, patience: float) -> None:
        if self._prefetcher.stop(patience):
            self._finalizer.detach()

    def _timeout_error(self, step: int) -> ExchangeError:
        blame = self._exchange and self._exchange.blame()
        own = "this rank is still loading its own data. Look at its storage, or raise timeout."
        return ExchangeError(f"Step {step:,} has not come in {self._timeout:g} s: {blame or own}")
