"""The trainer's loop over a loader: where it stands, and the run that works ahead of it."""

import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple, Self, TypeVar

from .._devices import SideStream
from ..errors import ExchangeError
from ..ranks.exchange import Exchange
from ..ranks.group_store import Patience
from ..ranks.rendezvous import Claims, Meeting, Rendezvous
from ..ranks.settings import Settings
from .prefetch import Prefetcher
from .run import Loaded, Run, Steps

T = TypeVar("T")

_JOIN_SECONDS = 10


class Stage(Enum):
    IDLE = auto()  # no thread runs: the loader is new, or its last loop came to the end
    LOADED = auto()  # no thread runs: a state has just been loaded
    RUNNING = auto()  # steps are being prefetched
    FAILED = auto()  # the trainer got an error in place of a step
    CLOSED = auto()


class LoopState(NamedTuple):
    """All that the trainer's progress changes. Prefetched steps leave no trace in it.

    It is replaced in one assignment, as the last thing before the trainer gets its batch. So
    neither Ctrl-C nor a signal handler that saves a checkpoint can find it half changed.
    """

    stage: Stage
    step: int  # the next that the trainer gets, or the one whose micro-batches it is getting
    snapshot: Any = None  # what else the loader needs to go on from that step
    current: Loaded | None = None  # that step, once it has been fetched
    micro: int = 0  # how many of its micro-batches the trainer has


class Loop:
    """Joins a rendezvous and a run of prefetching, and hands the trainer one step at a time.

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
        absence_cure: str = "",
    ) -> None:
        self.settings = settings
        self.state = LoopState(Stage.IDLE, step)
        self.side_stream = SideStream(settings.device)
        self._awaits_other_pipelines, self._absence_cure = awaits_other_pipelines, absence_cure
        names = ["steps", "bytes_sent", "bytes_received", *counters]
        self._totals = dict.fromkeys(names, 0)
        self._wait_seconds = 0.0
        self._run: Run | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._pid = os.getpid()
        self._meeting_numbers = itertools.count()
        patience = Patience(settings.timeout).start()
        self._rendezvous = Rendezvous(settings.topology, patience)
        self._rendezvous.meet(_introduction(settings, claims, pipeline_claims), patience)

    @property
    def stats(self) -> dict[str, float]:
        return {**self._totals, "wait_seconds": self._wait_seconds}

    @property
    def is_running(self) -> bool:
        return self.state.stage is Stage.RUNNING

    def start(
        self,
        steps: Callable[[Exchange | None], Steps],
        pipeline_claims: Claims | None = None,
        *,
        claims: Claims | None = None,
        serves: bool = False,
        feeder: Prefetcher[Any] | None = None,
    ) -> None:
        """Start to prefetch `steps`, from the present step on. It does not wait for other ranks."""
        self.check_usable()
        self.move(Stage.FAILED, self.state.step, self.state.snapshot)  # until it has started
        meeting = self._meeting_at_step("new", pipeline_claims or {}, claims)
        self._pid = os.getpid()
        self._run = Run(
            self.settings,
            self._rendezvous,
            meeting,
            steps,
            self.side_stream,
            serves=serves,
            feeder=feeder,
        )
        # The run also ends when this loop is collected, or at exit.
        self._finalizer = weakref.finalize(self, self._run.prefetcher.finish, self.settings.timeout)
        self._run.prefetcher.start()
        self.state = self.state._replace(stage=Stage.RUNNING)

    def rejoin(self) -> None:
        """Begin a new `for` loop over steps that are already being prefetched.

        This too is collective. Otherwise a rank that calls next(iter(loader)) on its own would run
        one step ahead of its peers.
        """
        if self.is_running:
            meeting = self._meeting_at_step("going on", {})
            self._waiting(self._rendezvous.meet, meeting, Patience(self.settings.timeout).start())

    def fetch(self) -> Loaded | None:
        """The step at which the loop stands, or None after the last. `advance` moves on."""
        stage, step, snapshot, loaded, micro = self.state
        if loaded is not None:
            return loaded
        run, totals = self._run, self._totals
        assert run
        if os.getpid() != self._pid:
            self.check_usable()
        # The loop counts as failed while it waits. If Ctrl-C strikes after a step has left the
        # queue, the next call thus starts the run again, and does not skip that step.
        self.state = LoopState(Stage.FAILED, step, snapshot, None, micro)
        if not (loaded := run.prefetcher.get_if_ready()):
            with self.side_stream.pause_lifted():
                loaded = self._waiting(run.get, step)
        if self._run is not run:
            raise ExchangeError("The loader was closed or rewound while the trainer waited for it.")
        if loaded is None:
            self.stop(Stage.IDLE)
            return None
        self.side_stream.hand_over(loaded.tensors)
        totals["steps"] += 1
        for name, count in loaded.counts.items():
            totals[name] = totals.get(name, 0) + count
        self.state = LoopState(stage, step, snapshot, loaded, micro)
        return loaded

    def advance(self, loaded: Loaded, next_step: int) -> None:
        """Count `loaded` as taken. Yield it at once, or Ctrl-C could come between the two."""
        self.state = LoopState(self.state.stage, next_step, loaded.snapshot)

    def advance_micro(self) -> None:
        """The same for a micro-batch that is not its step's last."""
        self.state = LoopState(*self.state[:4], self.state.micro + 1)

    def move(self, stage: Stage, step: int, snapshot: Any = None) -> None:
        """Make the next loop start at `step`."""
        self.stop(stage)
        self.state = LoopState(self.state.stage, step, snapshot)

    def stop(self, stage: Stage, patience: float = _JOIN_SECONDS) -> None:
        """Drop what is prefetched, and wait up to `patience` seconds for the thread to end."""
        stage = Stage.CLOSED if self.state.stage is Stage.CLOSED else stage
        self.state = self.state._replace(stage=stage, current=None)
        if self._run:
            if os.getpid() != self._pid:
                self.side_stream.forget_pauses()
            with self.side_stream.pause_lifted():
                if self._run.prefetcher.stop(patience) and self._finalizer:
                    self._finalizer.detach()
            self._run = None

    def close(self) -> None:
        self.stop(Stage.CLOSED)
        self._rendezvous.close()

    def check_usable(self) -> None:
        if self.state.stage is Stage.CLOSED:
            raise ValueError("This loader is closed. Make a new one, and load this one's state.")
        is_tied = self._rendezvous.has_peers or (self._run and self.settings.prefetch)
        if is_tied and os.getpid() != self._pid:
            raise ExchangeError(
                "This loader belongs to the process from which this one was forked, and its "
                "thread and connections stayed there. Make a new loader in this process. Under a "
                "DataLoader use num_workers=0: the loader prefetches by itself."
            )

    def _waiting(self, wait: Callable[..., T], *arguments: Any) -> T:
        """Count the time that the trainer spends in `wait`, and end the run if that fails."""
        start_time = time.perf_counter()
        try:
            return wait(*arguments)
        except BaseException:
            self.stop(Stage.FAILED, patience=1)  # briefly: a stuck thread may be the cause
            raise
        finally:
            self._wait_seconds += time.perf_counter() - start_time

    def _meeting_at_step(
        self, kind_of_loop: str, pipeline_claims: Claims, claims: Claims | None = None
    ) -> Meeting:
        return Meeting(
            name=f"loop{next(self._meeting_numbers)}",
            purpose=f"start step {self.state.step:,}",
            claims={"the next step": self.state.step, "the loop": kind_of_loop, **(claims or {})},
            pipeline_claims=[pipeline_claims],
            mismatch_cure="Load the same checkpoint on every rank, and set the same epoch if there "
            "are epochs.",
            absence_cure="If one has done so alone, even to look at a batch, mend that and restart "
            f"the job. {self._absence_cure}",
            awaits_other_pipelines=self._awaits_other_pipelines,
        )


def _introduction(settings: Settings, claims: Claims, pipeline_claims: Claims) -> Meeting:
    topology = settings.topology
    pipeline = {"dp_rank": topology.dp_rank, "cp_rank": topology.cp_rank}
    return Meeting(
        name="introduction",
        purpose="make this loader",
        claims={"dp_size": topology.dp_size, "cp_size": topology.cp_size, **claims},
        pipeline_claims=[{"ownership": settings.ownership, **pipeline}, pipeline_claims],
        mismatch_cure="Give every rank the same arguments, and every node the same files.",
    )


class Loader:
    """It only shows a `Loop` to the user. Each subclass makes that loop, and drives it."""

    def __init__(self, loop: Loop) -> None:
        self.__loop = loop
        self.topology = loop.settings.topology
        self.ownership = loop.settings.ownership
        self.device = loop.settings.device
        self.prefetch = loop.settings.prefetch
        self.timeout = loop.settings.timeout

    @property
    def stats(self) -> dict[str, float]:
        """This rank's totals over the steps that the trainer has taken from this loader."""
        return self.__loop.stats

    def paused(self) -> AbstractContextManager[None]:
        """Within `with loader.paused():`, the background thread does no work on the device.

        Capture CUDA graphs in such a block. If you ask for a batch in it that is not ready yet,
        the thread works until it is, so take the batch before the capture begins.
        """
        return self.__loop.side_stream.paused()

    def close(self) -> None:
        """End the background thread and the connections. The state and the statistics stay."""
        self.__loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
