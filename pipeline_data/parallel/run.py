"""One stretch of prefetching: the ranks meet, connect, and then load step after step."""

import logging
import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._devices import SideStream
from ..errors import ExchangeError, PipelineDataError
from .exchange import Exchange
from .group_store import Patience
from .prefetch import Prefetcher
from .rendezvous import Meeting, Rendezvous
from .settings import Settings

log = logging.getLogger(__name__)

_VERDICT_SECONDS = 5  # for a meeting whose time is up to find out who has not come


class Loaded(NamedTuple):
    """One step, ready for the trainer."""

    value: Any
    tensors: Sequence[torch.Tensor]
    counts: Mapping[str, int]  # added to the statistics when the trainer takes the step
    snapshot: Any = None  # becomes that of the loop's state then


Steps = Generator[Loaded, None, None]


@dataclass
class _Waits:
    """What the thread can be blocked in. Kept apart from `Run`, to avoid a reference cycle."""

    patience: Patience
    exchange: Exchange | None = None

    def interrupt(self) -> None:
        self.patience.is_cancelled = True
        if self.exchange:
            self.exchange.close()


class Run:
    """All of it happens in the prefetch thread, so starting it waits for no other rank.

    `steps` must hold no reference to the loader. The thread would keep the loader from being
    collected, and would itself never end. A run that `serves` drops its steps, and needs no taker.
    """

    def __init__(
        self,
        settings: Settings,
        rendezvous: Rendezvous,
        meeting: Meeting,
        steps: Callable[[Exchange | None], Steps],
        side_stream: SideStream,
        *,
        serves: bool = False,
    ) -> None:
        self._settings, self._rendezvous, self._side_stream = settings, rendezvous, side_stream
        self._serves = serves
        self._waits = _Waits(Patience(settings.timeout))
        self._has_met = False
        items = self._items(meeting, steps)
        self.prefetcher = Prefetcher(
            self._served(items) if serves else items,
            depth=1 if serves else settings.prefetch,
            interrupt=self._waits.interrupt,
        )

    def get(self, step: int) -> Loaded | None:
        """The next step, or None after the last. `timeout` counts from now."""
        timeout = self._waits.patience.start().timeout
        try:
            try:
                return self.prefetcher.get(timeout)
            except queue.Empty:
                if self._has_met:
                    raise
                return self.prefetcher.get(_VERDICT_SECONDS)
        except queue.Empty:
            blame = self._waits.exchange and self._waits.exchange.blame()
            own = "this rank is still loading its own data. Look at its storage, or raise timeout."
            message = f"Step {step:,} has not come in {timeout:g} s: {blame or own}"
            raise ExchangeError(message) from None

    def _items(self, meeting: Meeting, steps: Callable[[Exchange | None], Steps]) -> Steps:
        self._side_stream.enter_thread()
        self._rendezvous.meet(meeting, self._waits.patience)
        if self._settings.exchanges:
            # Nothing can cancel gloo's connecting. So the PP ranks first promise to go through
            # with it, which a rank that is being stopped does not.
            name = f"{meeting.name}-connect"
            promise = Meeting(name, meeting.purpose, {}, awaits_other_pipelines=False)
            self._rendezvous.meet(promise, self._waits.patience)
            self._waits.exchange = Exchange(
                self._rendezvous.pipeline_store(name), self._settings, serves=self._serves
            )
        self._has_met = True
        if not self._waits.patience.is_cancelled:
            yield from steps(self._waits.exchange)

    def _served(self, items: Steps) -> Steps:
        """No trainer gets an error from here, so it is logged. The peers raise it too."""
        try:
            for _ in items:
                if self._waits.patience.is_cancelled:
                    break
        except PipelineDataError as error:
            # The peers' closing of their loaders is the usual end of serving.
            level = logging.INFO if isinstance(error, ExchangeError) else logging.ERROR
            log.log(level, "This rank has stopped serving. %s", error)
        except Exception:
            log.exception("This rank has stopped serving.")
        yield from ()
