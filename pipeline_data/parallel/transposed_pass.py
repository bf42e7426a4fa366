"""One pass of `TransposedLoader` over the user's iterable, as the background thread runs it."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._devices import SideStream
from ..tokens.compact import Bytes
from . import serialization
from .exchange import Exchange
from .run import Loaded, Steps
from .settings import Settings


class Snapshot(NamedTuple):
    """Where the iterable stood after the last step that the trainer took."""

    iterable_state: Any = None  # None: the iterable has not moved since, so ask it
    # Another owner ran out first, so the last pass left this iterable in the middle.
    was_cut_short: bool = False


@dataclass
class Pass:
    source: Any
    iterator: Iterator[Any]
    first_step: int
    settings: Settings
    micro_batch_num: int
    routes: dict[str, list[int]]
    side_stream: SideStream
    epochs: list[int] | None = None  # of the iterable's samplers, at the pass's first step
    has_run_out: bool = False
    is_loading: bool = False

    def snapshot(self) -> Snapshot:
        has_state = hasattr(self.source, "state_dict")
        return Snapshot(copy.deepcopy(self.source.state_dict()) if has_state else None)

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
            self.is_loading = True
            try:
                with self.side_stream.unpaused():  # the iterable too may use the device
                    sent, snapshot = self._serialized_for(ranks), self.snapshot()
            finally:
                self.is_loading = False
        received = exchange.share(step, sent) if exchange else sent
        if sent is None or received is None:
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
        if step == self.first_step and tensors:
            self._warn_of_copies(received)
        micro_batches = [by_number[number] for number in range(self.micro_batch_num)]
        counts = exchange.traffic if exchange else {}
        return Loaded(micro_batches, tensors, counts, snapshot)

    def _warn_of_copies(self, parts: list[Bytes]) -> None:
        """Small parts are not compared under `routes`: a few labels may be equal by chance."""
        of_owners = parts[: self.micro_batch_num]
        telling = [part.tobytes() for part in of_owners if len(part) > 1024 or not self.routes]
        if len(set(telling)) < len(telling):
            warnings.warn(
                f"Two PP ranks have loaded the same micro-batches for step {self.first_step:,}. "
                "Each must yield only its own: wrap the sampler in PPRankOwnedSampler.",
                stacklevel=1,
            )

    def _serialized_for(self, ranks: Iterable[int]) -> list[Bytes] | None:
        """This rank's next micro-batches, as each of `ranks` gets them, or None at the end."""
        count = len(self.settings.micros_of(self.settings.topology.pp_rank, self.micro_batch_num))
        own = [serialization.freeze(micro) for micro in itertools.islice(self.iterator, count)]
        if len(own) < count:
            self.has_run_out = True
            return None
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
