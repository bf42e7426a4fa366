"""The PP transpose for any data: each PP rank loads its own micro-batches, and all get all."""

import base64
import copy
import io
import itertools
import json
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import _checks, _states
from .._devices import SideStream
from ..errors import ExchangeError, StateError
from . import inspection, packing
from .exchange import Bytes, Exchange
from .loader import Loaded, Loader, Ownership, Steps
from .meeting import Claims
from .topology import Topology

MicroBatches = list[dict[str, Any]]

STATE_VERSION = 1


class TransposedLoader(Loader[tuple[MicroBatches, Any]]):
    """Yields, for each step, its `micro_batch_num` dicts in order.

    `owned_micro_batches` yields this rank's own, in order. After a `break` the next iteration goes
    on; after the end or `set_epoch` it starts a new pass. docs/transposed.md has the details.
    """

    def __init__(
        self,
        owned_micro_batches: Iterable[Mapping[str, Any]],
        topology: Topology | None,
        *,
        micro_batch_num: int,
        ownership: str = "full",
        routes: Mapping[str, int | Iterable[int]] | None = None,
        device: str | int | torch.device = "cpu",
        prefetch: int = 2,
        timeout: float = 600,
    ) -> None:
        super().__init__(topology, ownership, device, prefetch, timeout)
        self.micro_batch_num = _checks.integer("micro_batch_num", micro_batch_num, 1)
        self.routes = _checked_routes(routes or {}, self.topology.pp_size)
        owned = self._owners.micros_of(self.topology.pp_rank, self.micro_batch_num)
        self._is_idle = not owned
        self._given = owned_micro_batches  # an idle rank too must see its epoch change
        self._source: Any = () if self._is_idle else owned_micro_batches
        if not isinstance(self._source, Iterable):
            raise TypeError(f"owned_micro_batches must be iterable, not {owned_micro_batches!r}.")
        self._pass: _Pass | None = None
        self._epochs: list[int] | None = None  # at the first step of the pass
        self._has_failed = False
        # The iterable's state after the last consumed step, while it has run ahead of that.
        self._snapshot: Any = None
        # Another owner ended the last pass, and left this rank's iterable in the middle of it.
        self._was_cut_short = self._resumes_cut_short = False
        claims = {"micro_batch_num": self.micro_batch_num, "routes": self.routes}
        self._introduce(claims, inspection.base_claims(self._source))
        # The passes of different pipelines may end at different steps.
        self._places = {axis: place for axis, place in self._places.items() if axis == "PP"}
        inspection.check_layout(self._given, owned, self.micro_batch_num, self.ownership)

    def __iter__(self) -> Iterator[MicroBatches]:
        self._check_open()
        return self._steps()

    def state_dict(self) -> dict[str, str]:
        """One string, under a key that names the rank. It counts consumed steps only."""
        state = self._describe()
        if not self._is_idle:
            self._check_stateful()
            snapshot = self._source.state_dict() if self._snapshot is None else self._snapshot
            state["iterable"] = _as_text(snapshot)
        return {self._key(): json.dumps(state)}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Go on from `state`, on the layout that saved it, also in the middle of an iteration."""
        step, was_cut_short, snapshot = self._parsed(state)
        if not self._is_idle:
            self._check_stateful()
        self._drop_pass()
        if not self._is_idle:
            self._source.load_state_dict(copy.deepcopy(snapshot))
        self._step, self._snapshot, self._has_failed = step, snapshot, False
        self._was_cut_short = self._resumes_cut_short = was_cut_short

    def _steps(self) -> Iterator[MicroBatches]:
        if self._run and self._epochs != inspection.epochs(self._given):
            self._drop_pass()
        for taken in itertools.count():
            if self._has_failed:
                raise ExchangeError(
                    "This loader has failed, and lost its place in the iterable. "
                    "Load a state on every rank, or make a new loader."
                )
            try:
                loaded = self._next(opens_loop=taken == 0)
            except BaseException:
                self._has_failed = True
                raise
            if loaded is None:
                self._snapshot = None
                self._was_cut_short = self._pass is not None and not self._pass.has_ended
                self._pass = None
                return
            if self._epochs is None:  # not earlier: a sampler that resumes sets its own epoch
                self._epochs = inspection.epochs(self._given)
            micro_batches, self._snapshot = loaded
            yield micro_batches

    def _start(self) -> Callable[[Exchange | None], Steps]:
        if self._resumes_cut_short:
            iter(self._source)  # takes up the loaded place, which the unbroken run also abandoned
        self._was_cut_short = self._resumes_cut_short = False
        self._epochs = None
        self._pass = _Pass(
            self._source,
            iter(self._source),
            self._step,
            self._owners,
            self.micro_batch_num,
            self.routes,
            self._side_stream,
        )
        self._snapshot = self._pass.snapshot()
        return self._pass.steps

    def _claims_at_start(self) -> Claims:
        return inspection.base_claims(self._source, "epoch")

    def _key(self) -> str:
        return f"dp{self.topology.dp_rank}-pp{self.topology.pp_rank}-cp{self.topology.cp_rank}"

    def _describe(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            **{name: getattr(self.topology, name) for name in ("dp_size", "pp_size", "cp_size")},
            "micro_batch_num": self.micro_batch_num,
            "ownership": self.ownership,
            "step": self._step,
            "was_cut_short": self._was_cut_short,
            "iterable": None,
        }

    def _drop_pass(self) -> None:
        self._stop(self.timeout)
        if self._pass and self._pass.is_loading:
            raise ExchangeError("The iterable is still busy with an earlier step. Make a new one.")

    def _check_stateful(self) -> None:
        if not hasattr(self._source, "state_dict"):
            raise StateError(
                f"A {type(self._source).__name__} has no state_dict, so this loader has no state. "
                "Use torchdata's StatefulDataLoader, or add state_dict and load_state_dict."
            )

    def _parsed(self, state: Mapping[str, str]) -> tuple[int, bool, Any]:
        if not isinstance(state, Mapping) or self._key() not in state:
            found = list(state) if isinstance(state, Mapping) else state
            raise StateError(
                f"This rank's state has the key {self._key()!r}, but it was given {found!r}. "
                "Save the state of every rank, and resume on the same layout."
            )
        try:
            saved = json.loads(state[self._key()])
        except (TypeError, ValueError) as error:
            raise StateError(f"This state is damaged ({error}). Load an earlier one.") from None
        layout = ("dp_size", "pp_size", "cp_size", "micro_batch_num", "ownership")
        _states.check(self, saved, self._describe(), same=layout, cure="Resume on the same layout.")
        snapshot = None if self._is_idle else _from_text(saved["iterable"])
        return _states.count(saved, "step"), saved["was_cut_short"], snapshot


@dataclass
class _Pass:
    """One iteration of the iterable, as the prefetcher runs it."""

    source: Any
    iterator: Iterator[Any]
    first_step: int
    owners: Ownership
    micro_batch_num: int
    routes: dict[str, list[int]]
    side_stream: SideStream
    has_ended: bool = False
    is_loading: bool = False

    def snapshot(self) -> Any:
        has_state = hasattr(self.source, "state_dict")
        return copy.deepcopy(self.source.state_dict()) if has_state else None

    def steps(self, exchange: Exchange | None) -> Steps:
        for step in itertools.count(self.first_step):
            loaded = self._load(step, exchange)
            if loaded is None:
                return
            yield loaded

    def _load(self, step: int, exchange: Exchange | None) -> Loaded | None:
        ranks = range(self.owners.pp_size) if exchange else [self.owners.pp_rank]
        sent, snapshot = None, None

        def load_own() -> list[Bytes] | None:
            nonlocal sent, snapshot
            self.is_loading = True
            try:
                sent, snapshot = self._packed_for(ranks), self.snapshot()
            finally:
                self.is_loading = False
            return sent

        received = exchange.share(step, load_own) if exchange else load_own()
        if sent is None or received is None:
            return None
        tensors: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append(self.side_stream.move(tensor))
            return tensors[-1]

        by_number: dict[int, dict[str, Any]] = {}
        for rank, data in zip(ranks, received, strict=True):
            numbers = self.owners.micros_of(rank, self.micro_batch_num)
            by_number.update(zip(numbers, packing.unpack(data, place), strict=True))
        self.side_stream.wait()
        if step == self.first_step and tensors:
            self._warn_of_copies(received)
        micro_batches = [by_number[number] for number in range(self.micro_batch_num)]
        counts = self.owners.traffic(sent, received) if exchange else {}
        return Loaded((micro_batches, snapshot), tensors, counts)

    def _warn_of_copies(self, parts: list[Bytes]) -> None:
        """A few bytes, such as the labels that `routes` leaves, may be equal by chance."""
        of_owners = parts[: self.micro_batch_num]
        telling = [part.tobytes() for part in of_owners if len(part) > 1024 or not self.routes]
        if len(set(telling)) < len(telling):
            warnings.warn(
                f"Two PP ranks have loaded the same micro-batches for step {self.first_step:,}. "
                "Each must yield only its own: wrap the sampler in PPRankOwnedSampler.",
                stacklevel=1,
            )

    def _packed_for(self, ranks: Iterable[int]) -> list[Bytes] | None:
        """This rank's next micro-batches, as each of `ranks` gets them, or None at the end."""
        count = len(self.owners.micros_of(self.owners.pp_rank, self.micro_batch_num))
        own = [packing.freeze(micro) for micro in itertools.islice(self.iterator, count)]
        if len(own) < count:
            self.has_ended = True
            return None
        withheld = [
            frozenset(name for name, route in self.routes.items() if rank not in route)
            for rank in ranks
        ]
        packed = {
            names: packing.pack([{k: v for k, v in m.items() if k not in names} for m in own])
            for names in set(withheld)
        }
        return [packed[names] for names in withheld]


def _checked_routes(routes: Any, pp_size: int) -> dict[str, list[int]]:
    if not isinstance(routes, Mapping) or not all(isinstance(name, str) for name in routes):
        raise TypeError(f"routes must map the names of fields to PP ranks, not {routes!r}.")
    return {
        name: sorted(
            {
                _checks.integer(f"A PP rank in routes[{name!r}]", rank, -pp_size, pp_size - 1)
                % pp_size
                for rank in (ranks if isinstance(ranks, Iterable) else [ranks])
            }
        )
        for name, ranks in routes.items()
    }


def _as_text(snapshot: Any) -> str:
    """One string, because `torch.distributed.checkpoint` takes nested values apart, and loads only
    the keys that a fresh loader's state has too."""
    buffer = io.BytesIO()
    torch.save(snapshot, buffer)
    text = base64.b64encode(buffer.getvalue()).decode()
    try:
        _from_text(text)
    except pickle.UnpicklingError:
        buffer.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
        raise StateError(
            f"The iterable's state holds {unsafe}, which could not be loaded again. Use tensors "
            "and plain Python values, or allow these with torch.serialization.add_safe_globals."
        ) from None
    return text


def _from_text(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
