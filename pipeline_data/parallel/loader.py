"""What both loaders share: meetings, the life of the prefetcher, timeouts and statistics."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

from .. import _checks
from .._devices import SideStream, checked_device
from ..errors import ExchangeError
from ..ownership import mpipe_owned_micros
from .exchange import Bytes, Exchange
from .meeting import Claims, MeetingPlace, Occasion
from .prefetch import Prefetcher
from .topology import Topology, checked_topology

T = TypeVar("T")

_LONGEST_TIMEOUT = 10**8  # seconds; the clocks of gloo and of Python's locks overflow near 10**10
_JOIN_SECONDS = 10


class Loaded(NamedTuple):
    """One step, ready for the trainer."""

    value: Any
    tensors: Sequence[torch.Tensor]
    counts: Mapping[str, int]  # added to the statistics when the step is consumed


Steps = Generator[Loaded, None, None]


class Ownership(NamedTuple):
    """Who loads what in one pipeline."""

    mode: str
    pp_rank: int
    pp_size: int

    @property
    def exchanges(self) -> bool:
        return self.mode != "replicated" and self.pp_size > 1

    def micros_of(self, pp_rank: int, micro_batch_num: int) -> list[int]:
        if self.mode == "replicated":
            return list(range(micro_batch_num))
        return sorted(mpipe_owned_micros(self.pp_size, micro_batch_num, pp_rank, self.mode))

    def traffic(self, sent: Sequence[Bytes], received: Sequence[Bytes]) -> dict[str, int]:
        """The bytes of one round, without those that this rank keeps."""
        return {
            name: sum(part.nbytes for part in parts) - parts[self.pp_rank].nbytes
            for name, parts in (("bytes_sent", sent), ("bytes_received", received))
        }


class Loader(Generic[T]):
    """Hands the trainer the steps that a subclass loads."""

    def __init__(
        self,
        topology: Topology | None,
        ownership: str,
        device: str | int | torch.device,
        prefetch: int,
        timeout: float,
    ) -> None:
        self.topology = checked_topology(topology)
        self.ownership = _checks.one_of("ownership", ownership, ("full", "min", "replicated"))
        self.device = checked_device(device)
        self.prefetch = _checks.integer("prefetch", prefetch)
        self.timeout = _checks.amount("timeout", timeout)
        if not 0.001 <= self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be from 0.001 to 10**8 seconds, not {timeout}.")
        self._owners = Ownership(ownership, self.topology.pp_rank, self.topology.pp_size)
        if self._owners.exchanges and self.topology.pp_group is None:
            raise ValueError(
                f"With ownership={ownership!r} the PP ranks exchange data, so the topology needs "
                'its pp_group. Pass that, or ownership="replicated".'
            )
        self._side_stream = SideStream(self.device)
        self._places: dict[str, MeetingPlace] = {}
        self._twins: list[MeetingPlace] = []  # with the ranks that get the same data
        self._totals = Counter(dict.fromkeys(("steps", "bytes_sent", "bytes_received"), 0))
        self._wait_seconds = 0.0
        self._step = 0
        self._run: _Run | None = None
        self._is_closed = False

    @property
    def stats(self) -> dict[str, float]:
        """This rank's totals over the steps that the trainer has taken from this loader."""
        return {**self._totals, "wait_seconds": self._wait_seconds}

    def close(self) -> None:
        """End the background thread and the connections. The state and the statistics stay."""
        self._is_closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> Callable[[Exchange | None], Steps]:
        """Get ready to load from `self._step` on. What is returned must not refer to `self`."""
        raise NotImplementedError

    def _claims_at_start(self) -> Claims:
        """What the ranks of a pipeline compare beside the step."""
        return {}

    def _introduce(self, claims: Claims, pipeline_claims: Claims) -> None:
        """Find the same loader on the other ranks of the topology's groups, and compare."""
        topology = self.topology
        for axis in ("PP", "DP", "CP"):
            group = getattr(topology, f"{axis.lower()}_group")
            if group is not None and group.size() > 1:
                self._places[axis] = MeetingPlace(axis, group)
        self._twins = [MeetingPlace("TP", group) for group in topology.same_data_groups]
        sizes = {f"{axis}_size": getattr(topology, f"{axis}_size") for axis in ("dp", "cp")}
        ranks = {f"{axis}_rank": getattr(topology, f"{axis}_rank") for axis in ("dp", "cp")}
        self._meet(
            "make this loader",
            "Give every rank the same arguments, and every node the same files.",
            {"the loader": type(self).__name__, **sizes, **claims},
            {"ownership": self.ownership, **ranks},
            pipeline_claims,
        )

    def _meet(self, purpose: str, cure: str, claims: Claims, *pipeline_claims: Claims) -> None:
        """What one group objects to is carried into the next, so that all ranks hear of it."""
        occasion = Occasion(purpose, cure, self.timeout, time.monotonic() + self.timeout)
        # No one waits for these: in many trainers only the first of them has a loader.
        objections = [place.compare(occasion, [claims]) for place in self._twins]
        objection = next(filter(None, objections), None)
        for axis, place in self._places.items():
            own = [claims, *pipeline_claims] if axis == "PP" else [claims]
            objection = place.meet(occasion, own, objection)
        if objection:
            raise ExchangeError(objection)

    def _next(self, *, opens_loop: bool) -> T | None:
        """The next step, or None after the last."""
        self._check_open()
        start_time = time.perf_counter()
        try:
            if opens_loop and self._run:  # or a rank that alone took a look would be a step ahead
                self._meet_at_step()
            loaded = (self._run or self._launch()).get(self._step)
            if loaded is None:
                self._stop()
                return None
            self._side_stream.hand_over(loaded.tensors)
            self._totals.update(loaded.counts, steps=1)
            self._step += 1
        except BaseException:
            self._stop(patience=1)  # the thread may be the very thing that is stuck
            raise
        finally:
            self._wait_seconds += time.perf_counter() - start_time
        value: T = loaded.value
        return value

    def _meet_at_step(self) -> None:
        goes_on = self._run is not None
        self._meet(
            f"start step {self._step:,}",
            "Load the same checkpoint on every rank, and set the same epoch if there are epochs.",
            {"the next step": self._step, "the loop": "going on" if goes_on else "new"},
            {} if goes_on else self._claims_at_start(),
        )

    def _launch(self) -> "_Run":
        steps_over = self._start()  # first, so that workers which it forks inherit no connection
        self._meet_at_step()
        exchange = None
        if self._owners.exchanges:
            exchange = Exchange(
                self._places["PP"].store("exchange"),
                self._owners.pp_rank,
                self._owners.pp_size,
                self.timeout,
                in_background=self.prefetch > 0,
            )
        self._run = _Run(self, steps_over(exchange), exchange)
        return self._run

    def _stop(self, patience: float = _JOIN_SECONDS) -> None:
        """Drop what is prefetched."""
        run, self._run = self._run, None
        if run:
            run.stop(patience)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ValueError("This loader is closed. Make a new one, and load this one's state.")


class _Run:
    """A prefetcher and its exchange, which also end when their loader is dropped, or at exit."""

    def __init__(self, loader: Loader[Any], steps: Steps, exchange: Exchange | None) -> None:
        self._exchange = exchange
        interrupt = exchange.close if exchange else lambda: None
        self._timeout = loader.timeout
        self._prefetcher = Prefetcher(steps, loader.prefetch, interrupt, loader.device)
        self._finalizer = weakref.finalize(loader, self._prefetcher.finish, loader.timeout)

    def get(self, step: int) -> Loaded | None:
        return self._prefetcher.get(self._timeout, lambda: self._lateness(step))

    def stop(self, patience: float) -> None:
        if self._prefetcher.stop(patience):
            self._finalizer.detach()

    def _lateness(self, step: int) -> ExchangeError:
        blame = self._exchange and self._exchange.blame()
        own = "this rank is still loading its own data. Look at its storage, or raise timeout."
        return ExchangeError(f"Step {step:,} has not come in {self._timeout:g} s: {blame or own}")
