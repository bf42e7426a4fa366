"""The PP transpose for any data: each PP rank loads its own micro-batches, and all get all."""

import base64
import contextlib
import copy
import io
import json
import logging
import numbers
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ... import _accelerate, _allow, _checks, _states
from ...errors import ExchangeError, StateError
from ...ownership import PPRankOwnedSampler
from ...ranks.settings import Settings
from ...ranks.topology import Topology
from ..loop import Loader, Loop, Stage
from .one_pass import Drawing, Pass, Snapshot

log = logging.getLogger(__name__)

MicroBatches = list[dict[str, Any]]

STATE_VERSION = 1

_NOTHING = range(0)  # the source of a rank that owns no micro-batch


class TransposedLoader(Loader):
    """Shares the loading of any data among the PP ranks. It yields each step as a list of dicts.

    After a `break` the next loop goes on. After the end, or after `set_epoch`, it starts a new
    pass over the iterable. docs/reference/other_loaders.md has the details.

    Args:
        owned_micro_batches: An iterable of this rank's own micro-batches, in order, such as a
            `DataLoader` over a `PPRankOwnedSampler`. Each is a dict of tensors and plain values.
        topology: This rank's place in the parallel layout.
        micro_batch_num: The micro-batches of a step, over all PP ranks.
        routes: For a field, the PP ranks that need it; -1 is the last. Others go to all.
        ownership, device, prefetch, timeout: As for `PipelineLoader`.
        allow: As for a `Recipe`.

    Example:
        >>> own = [{"label": n} for n in range(5)]
        >>> list(TransposedLoader(own, Topology(), micro_batch_num=2))
        [[{'label': 0}, {'label': 1}], [{'label': 2}, {'label': 3}]]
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
        allow: str | Iterable[str] = (),
    ) -> None:
        self._allows_copies = "same_micro_batches" in _allow.checked(allow)
        settings = Settings.checked(
            topology, ownership, device, prefetch, timeout, can_replicate=False
        )
        self.micro_batch_num = _checks.integer("micro_batch_num", micro_batch_num, 1)
        self.routes = _checked_routes(routes or {}, settings.topology.pp_size)
        owned = settings.micros_of(settings.topology.pp_rank, self.micro_batch_num)
        # A rank that owns nothing never iterates what it was given, but does watch its epoch.
        self._given, self._num_owned = owned_micro_batches, len(owned)
        self._source: Any = owned_micro_batches if owned else _NOTHING
        if not isinstance(self._source, Iterable):
            raise TypeError(f"owned_micro_batches must be iterable, not {owned_micro_batches!r}.")
        self._pass: Pass | None = None  # the latest
        claims = {"micro_batch_num": self.micro_batch_num, "routes": self.routes}
        self._loop = Loop(
            settings,
            {"the loader": type(self).__name__, **claims},
            _base_claims(self._source),
            awaits_other_pipelines=False,  # their passes may end at other steps
        )
        self._loop.move(Stage.IDLE, 0, Snapshot())
        super().__init__(self._loop)
        _check_layout(self._given, owned, self.micro_batch_num, self.ownership)

    def __iter__(self) -> Iterator[MicroBatches]:
        self._loop.check_usable()
        return self._steps()

    def state_dict(self) -> dict[str, str]:
        """One string, under a key that names the rank. It counts consumed steps only."""
        state, iterable_state = self._describe(), self._loop.state.snapshot.iterable_state
        if self._source is not _NOTHING:
            self._check_stateful()
            is_unmoved = iterable_state is None
            state["iterable"] = _as_text(
                self._source.state_dict() if is_unmoved else iterable_state
            )
        return {self._key(): json.dumps(state)}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Go on from `state`, on the layout that saved it, also in the middle of an iteration."""
        step, snapshot = self._parsed(state)
        if self._source is not _NOTHING:
            self._check_stateful()
        self._leave_pass()
        if self._source is not _NOTHING:
            self._source.load_state_dict(copy.deepcopy(snapshot.iterable_state))
        self._loop.move(Stage.LOADED, step, snapshot)
        log.info("Resuming at step %d.", step)

    def _steps(self) -> Iterator[MicroBatches]:
        _accelerate.refuse_loader()
        loop = self._loop
        if self._pass and loop.is_running and self._pass.epochs != _epochs(self._given):
            self._leave_pass()
        loop.rejoin()
        while True:
            current = self._pass if self._pass and loop.is_running else self._start_pass()
            loaded = loop.fetch()
            if loaded is None:
                loop.move(
                    Stage.IDLE, loop.state.step, Snapshot(None, not current.drawing.has_run_out)
                )
                return
            if current.epochs is None:  # only now, because a sampler that resumes sets its epoch
                current.epochs = _epochs(self._given)
            loop.advance(loaded, loop.state.step + 1)
            yield loaded.value

    def _start_pass(self) -> Pass:
        loop = self._loop
        loop.check_usable()
        stage, step, snapshot = loop.state[:3]
        if stage is Stage.FAILED:
            raise ExchangeError(
                "This loader has failed, and lost its place in the iterable. "
                "Load a state on every rank, or make a new loader."
            )
        # After Ctrl-C in here, a loaded state of the iterable may be used up.
        loop.stop(Stage.FAILED)
        try:
            if stage is Stage.LOADED and snapshot.was_cut_short:
                # The iterable would resume in mid-pass, where the unbroken run started a new pass.
                # An iterator that is thrown away uses up its loaded state.
                iter(self._source)
            # It is made before the exchange, so that workers it forks inherit no connection.
            iterator = iter(self._source)
        except Exception:
            loop.stop(stage)
            raise
        self._pass = Pass(
            Drawing(self._source, iterator, self._num_owned),
            step,
            loop.settings,
            self.micro_batch_num,
            self.routes,
            loop.side_stream,
            self._allows_copies,
        )
        loop.move(Stage.FAILED, step, self._pass.drawing.snapshot())
        claims = _base_claims(self._source, "epoch")
        loop.start(self._pass.steps, claims, feeder=self._pass.feeder)
        return self._pass

    def _leave_pass(self) -> None:
        # The stage is FAILED until the iterable is known to be free.
        self._loop.stop(Stage.FAILED, patience=self.timeout)
        if self._pass and self._pass.drawing.is_loading:
            raise ExchangeError("The iterable is still busy with an earlier step. Make a new one.")
        self._loop.stop(Stage.IDLE)

    def _key(self) -> str:
        return f"dp{self.topology.dp_rank}-pp{self.topology.pp_rank}-cp{self.topology.cp_rank}"

    def _describe(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            **{name: getattr(self.topology, name) for name in ("dp_size", "pp_size", "cp_size")},
            "micro_batch_num": self.micro_batch_num,
            "ownership": self.ownership,
            "step": self._loop.state.step,
            "was_cut_short": self._loop.state.snapshot.was_cut_short,
            "iterable": None,
        }

    def _check_stateful(self) -> None:
        if not hasattr(self._source, "state_dict"):
            raise StateError(
                f"A {type(self._source).__name__} has no state_dict, so this loader has no state. "
                "Use torchdata's StatefulDataLoader, or add state_dict and load_state_dict."
            )

    def _parsed(self, state: Mapping[str, str]) -> tuple[int, Snapshot]:
        if not isinstance(state, Mapping) or self._key() not in state:
            found = list(state) if isinstance(state, Mapping) else state
            raise StateError(
                f"This rank's state has the key {self._key()!r}, but it was given {found!r}. "
                "Save the state of every rank, and resume on the same layout."
            )
        with _blaming_the_state():
            saved = json.loads(state[self._key()])
        layout = ("dp_size", "pp_size", "cp_size", "micro_batch_num", "ownership")
        _states.check(self, saved, self._describe(), same=layout, cure="Resume on the same layout.")
        with _blaming_the_state():
            iterable_state = None if self._source is _NOTHING else _from_text(saved["iterable"])
        return _states.count(saved, "step"), Snapshot(iterable_state, saved["was_cut_short"])


@contextlib.contextmanager
def _blaming_the_state() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `torch.load` raises many kinds
        raise StateError(f"This state is damaged ({error}). Load an earlier one.") from None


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


_SETTINGS = ("rank", "num_replicas", "seed", "shuffle", "start_global_offset_samples")


def _check_layout(source: Any, owned: list[int], micro_batch_num: int, ownership: str) -> None:
    """Refuse a `PPRankOwnedSampler` that yields other micro-batches than `owned`."""
    sampler = _owned_sampler(source)
    if sampler is None:
        return
    if (sampler.owned_micros, sampler.pp_micro_batch_num) != (owned, micro_batch_num):
        raise ValueError(
            f"The sampler yields the micro-batches {sampler.owned_micros} of "
            f"{sampler.pp_micro_batch_num}, but with ownership={ownership!r} this "
            f"rank owns {owned} of {micro_batch_num}. Give both the same layout."
        )
    batch_sampler = getattr(source, "batch_sampler", None)
    if (batch_size := getattr(batch_sampler, "batch_size", sampler.micro_bs)) != sampler.micro_bs:
        raise ValueError(
            f"The sampler's micro_batch_size is {sampler.micro_bs}, but the batch_size "
            f"of its DataLoader is {batch_size}. Make them equal."
        )


def _base_claims(source: Any, *more_settings: str) -> dict[str, int]:
    """The settings of the base of a `PPRankOwnedSampler`. All PP ranks must have the same."""
    sampler = _owned_sampler(source)
    if sampler is None:
        return {}
    values = {name: getattr(sampler.base, name, None) for name in (*_SETTINGS, *more_settings)}
    with contextlib.suppress(TypeError):
        values["length"] = len(sampler.base)
    return {
        f"the base sampler's {name}": int(value)
        for name, value in values.items()
        if isinstance(value, numbers.Integral)
    }


def _epochs(source: Any) -> list[int]:
    """What `set_epoch` has set on its sampler and its dataset."""
    owned = _owned_sampler(source)
    parts = [owned.base] if owned is not None else _samplers(source)
    parts.append(getattr(source, "dataset", None))
    values = [getattr(part, "epoch", None) for part in parts if hasattr(part, "set_epoch")]
    values.append(None if owned is None else owned.given_epoch)
    return [int(value) for value in values if isinstance(value, numbers.Integral)]


def _samplers(source: Any) -> list[Any]:
    batch_sampler = getattr(source, "batch_sampler", None)
    holder = source if batch_sampler is None else batch_sampler
    return [batch_sampler, getattr(holder, "sampler", None)]


def _owned_sampler(source: Any) -> PPRankOwnedSampler | None:
    return next((s for s in _samplers(source) if isinstance(s, PPRankOwnedSampler)), None)
