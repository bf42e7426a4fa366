"""One pass of `TransposedLoader` over the user's iterable, as the background threads run it."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._allow import way_round
from ..._devices import SideStream
from ...batch.assembly import Bytes
from ...ranks.exchange import Exchange
from ...ranks.settings import Settings
from ..prefetch import Prefetcher
from ..run import Loaded, Steps
from . import serialization


class Snapshot(NamedTuple):
    """Where the iterable stood after the last step that the trainer took."""

    iterable_state: Any = None  # None: the iterable has not moved since, so ask it
    # Another owner ran out first, so the last pass left this iterable in the middle.
    was_cut_short: bool = False


class _Drawn(NamedTuple):
    """This rank's own part of one step."""

    micro_batches: list[dict[str, serialization.Field]] | None  # None: the iterable has run out
    snapshot: Snapshot


@dataclass
class Drawing:
    """Takes this rank's own micro-batches from the iterable, `count` for each step."""

    source: Any
    iterator: Iterator[Any]
    count: int
    has_run_out: bool = False
    is_loading: bool = False
    is_stopped: bool = False

    def snapshot(self) -> Snapshot:
        has_state = hasattr(self.source, "state_dict")
        return Snapshot(copy.deepcopy(self.source.state_dict()) if has_state else None)

    def stop(self) -> None:
        self.is_stopped = True

    def steps(
        self, side_stream: SideStream, set_up_thread: Callable[[], None] = lambda: None
    ) -> Generator[_Drawn, None, None]:
        set_up_thread()
        while not (self.is_stopped or self.has_run_out):
            self.is_loading = True
            try:
                with side_stream.unpaused(iterating=True):
                    micro_batches = itertools.islice(self.iterator, self.count)
                    own, snapshot = [*map(serialization.freeze, micro_batches)], self.snapshot()
            finally:
                self.is_loading = False
            self.has_run_out = len(own) < self.count
            yield _Drawn(None if self.has_run_out else own, snapshot)


@dataclass
class Pass:
    """With an exchange in the background, the `feeder` draws the next step while one is sent."""

    drawing: Drawing
    first_step: int
    settings: Settings
    micro_batch_num: int
    routes: dict[str, list[int]]
    side_stream: SideStream
    allows_copies: bool
    epochs: list[int] | None = None  # of the iterable's samplers, at the pass's first step
    feeder: Prefetcher[_Drawn] | None = None

    def __post_init__(self) -> None:
        if self.settings.prefetch and self.settings.exchanges:
            draws = self.drawing.steps(self.side_stream, self.side_stream.thread_set_up())
            self.feeder = Prefetcher(draws, 1, self.drawing.stop)
        else:
            self._draws = self.drawing.steps(self.side_stream)

    def steps(self, exchange: Exchange | None) -> Steps:
        for step in itertools.count(self.first_step):
            loaded = self._load(step, exchange)
            if loaded is None:
                return
            yield loaded

    def _load(self, step: int, exchange: Exchange | None) -> Loaded | None:
        topology = self.settings.topology
        ranks = range(topology.pp_size) if exchange else [topology.pp_rank]
        with exchange.reporting_errors(step) if exchange else contextlib.nullcontext():
            drawn = self._next_drawn()
            if drawn is None:  # the loader is being stopped, which peers must not take for the end
                return None
            own, snapshot = drawn
            sent = None if own is None else self._serialized(own, ranks)
        received = exchange.send_and_receive(step, sent) if exchange else sent
        if received is None:
            if own is not None and self.feeder:
                # Let the draw that has begun finish, so that chance does not decide where the
                # iterable is left.
                self.feeder.wait(None)
            return None
        tensors: list[torch.Tensor] = []

        def to_device(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(self.side_stream.move(tensor))
            return tensors[-1]

        by_number: dict[int, dict[str, Any]] = {}
        with self.side_stream.unpaused():
            for rank, data in zip(ranks, received, strict=True):
                numbers = self.settings.micros_of(rank, self.micro_batch_num)
                micro_batches = serialization.from_bytes(data, to_device)
                by_number.update(zip(numbers, micro_batches, strict=True))
            self.side_stream.wait()
        if step == self.first_step and tensors and not self.allows_copies:
            self._refuse_copies(received)
        micro_batches = [by_number[number] for number in range(self.micro_batch_num)]
        counts = exchange.traffic if exchange else {}
        return Loaded(micro_batches, tensors, counts, snapshot)

    def _refuse_copies(self, parts: list[Bytes]) -> None:
        """Small parts are not compared under `routes`: a few labels may be equal by chance."""
        of_owners = parts[: self.micro_batch_num]
        telling = [part.tobytes() for part in of_owners if len(part) > 1024 or not self.routes]
        if len(set(telling)) < len(telling):
            raise ValueError(
                f"Two PP ranks have loaded the same micro-batches for step {self.first_step:,}. "
                "Each must yield only its own: wrap the sampler in PPRankOwnedSampler. "
                + way_round("same_micro_batches")
            )

    def _next_drawn(self) -> _Drawn | None:
        if self.feeder is None:
            return next(self._draws)
        self.feeder.wait(None)
        return self.feeder.get()

    def _serialized(
        self, own: list[dict[str, serialization.Field]], ranks: Iterable[int]
    ) -> list[Bytes]:
        """This rank's micro-batches, as each of `ranks` gets them."""
        withheld = [
            frozenset(name for name, route in self.routes.items() if rank not in route)
            for rank in ranks
        ]
        serialized = {
            names: serialization.to_bytes(
                [{k: v for k, v in m.items() if k not in names} for m in own]
            )
            for names in set(withheld)
        }
        return [serialized[names] for names in withheld]
