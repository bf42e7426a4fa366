"""One stretch of prefetching: the ranks meet, connect, and then load step after step."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .._devices import SideStream
from ..errors import ExchangeError, PipelineDataError
from ..ranks.exchange import Exchange
from ..ranks.group_store import Patience
from ..ranks.rendezvous import Meeting, Rendezvous
from ..ranks.settings import Settings
from .prefetch import Prefetcher

log = logging.getLogger(__name__)

_VERDICT_SECONDS = 5  # for a meeting whose time is up to find out who has not come
_SLOW_SECONDS = 10  # a longer wait for a step is logged


class _Activity(Enum):
    MEETING = "waiting for other ranks to start their loops"
    CONNECTING = "connecting to the other PP ranks"
    LOADING = "loading its own data"


_CURES = {
    _Activity.MEETING: "Look for an error in the log of rank 0, which may host the job's store.",
    _Activity.CONNECTING: "If none has died, set GLOO_SOCKET_IFNAME on every node to an interface "
    "that joins the nodes.",
    _Activity.LOADING: "Look at its storage, or raise timeout.",
}


class Loaded(NamedTuple):
    """One step, ready for the trainer."""

    value: Any
    tensors: Sequence[torch.Tensor]
    counts: Mapping[str, int]  # added to the statistics when the trainer takes the step
    snapshot: Any = None  # becomes that of the loop's state then
    ends_round: bool = True  # or else the next step has been made with it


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
        feeder: Prefetcher[Any] | None = None,
    ) -> None:
        self._settings, self._rendezvous, self._serves = settings, rendezvous, serves
        depth = 1 if serves else settings.prefetch
        self._set_up_thread = side_stream.thread_set_up() if depth else lambda: None
        self._waits = _Waits(Patience(settings.timeout))
        self._activity, self._loading_since = _Activity.MEETING, 0.0
        items = self._items(meeting, steps)
        self.prefetcher = Prefetcher(
            self._served(items) if serves else items,
            depth,
            self._waits.interrupt,
            feeder,
            attrgetter("ends_round"),
        )

    def get(self, step: int) -> Loaded | None:
        """The next step, or None after the last. `timeout` counts from now."""
        timeout, start_time = self._waits.patience.start().timeout, time.monotonic()
        slow = min(_SLOW_SECONDS, timeout / 2)
        if self.prefetcher.wait(slow):
            loaded = self.prefetcher.get()
            if not self._settings.prefetch and (seconds := time.monotonic() - start_time) > slow:
                log.warning("Step %d took %.1f s, mostly %s.", step, seconds, self._past(seconds))
            return loaded
        log.warning("Step %d has not come in %g s. This rank is %s.", step, slow, self._present())
        if self.prefetcher.wait(timeout - slow) or (
            self._activity is not _Activity.LOADING and self.prefetcher.wait(_VERDICT_SECONDS)
        ):
            return self.prefetcher.get()
        blame = self._waits.exchange and self._waits.exchange.blame()
        own = f"this rank is still {self._activity.value}. {_CURES[self._activity]}"
        raise ExchangeError(f"Step {step:,} has not come in {timeout:g} s: {blame or own}")

    def _present(self) -> str:
        peer = self._waits.exchange.awaited if self._waits.exchange else None
        if self._activity is _Activity.MEETING:
            alone = "A loader that one rank uses alone, as for validation, needs Topology()"
            return f"{self._activity.value}, as all of its topology must. {alone}"
        return self._activity.value if peer is None else f"waiting for PP rank {peer}"

    def _past(self, seconds: float) -> str:
        """What a step that was loaded in the trainer's own thread has spent `seconds` on."""
        waits = self._waits.exchange.waits if self._waits.exchange else Counter()
        if time.monotonic() - self._loading_since < seconds / 2:
            return _Activity.MEETING.value
        if waits.total() / 1000 > seconds / 2:
            return f"waiting for PP rank {waits.most_common(1)[0][0]}"
        return _Activity.LOADING.value

    def _items(self, meeting: Meeting, steps: Callable[[Exchange | None], Steps]) -> Steps:
        self._set_up_thread()
        if self._settings.exchanges:
            self._meet_and_connect(meeting)
        else:
            self._rendezvous.meet(meeting, self._waits.patience)
        self._activity, self._loading_since = _Activity.LOADING, time.monotonic()
        if not self._waits.patience.is_cancelled:
            yield from steps(self._waits.exchange)

    def _meet_and_connect(self, meeting: Meeting) -> None:
        # Nothing can cancel gloo's connecting. So the PP ranks first promise to go through with
        # it. A rank that has failed or is being stopped refuses, and then its peers do not wait.
        name, patience = f"{meeting.name}-connect", self._waits.patience
        promise = Meeting(name, meeting.purpose, {}, awaits_other_pipelines=False)
        try:
            self._rendezvous.meet(meeting, patience)
        except ExchangeError:
            patience.is_cancelled = True
            with contextlib.suppress(ExchangeError):
                self._rendezvous.meet(promise, patience)
            raise
        store = self._rendezvous.pipeline_store(name)
        self._rendezvous.meet(promise, patience)
        self._activity = _Activity.CONNECTING
        self._waits.exchange = Exchange(store, self._settings, patience, serves=self._serves)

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
        yield from ()  # makes this a generator, which `Prefetcher` needs
