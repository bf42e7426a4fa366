"""Connects the PP ranks of a pipeline in a gloo group of their own."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from .. import _torch_internals
from ..errors import ExchangeError
from . import interfaces
from .group_store import Patience, polls

log = logging.getLogger(__name__)

CONNECTING_SECONDS = 45
_GRACE_SECONDS = 2  # for which a rank that is being stopped still waits for a peer's key
_GLOO_SECONDS = 8  # gloo waits up to five times as long for a peer that cannot reach this rank


@contextlib.contextmanager
def connecting(store: dist.Store, rank: int, size: int, patience: Patience) -> Iterator[Any]:
    """Gives the group. Hear from every peer within the block, after which its keys are deleted."""
    keys = _OwnKeys(store, patience)
    try:
        device, choices = _listen(keys, rank, size)
        try:
            yield _torch_internals.gloo_group(keys, rank, size, device, _GLOO_SECONDS)
        except (RuntimeError, ExchangeError) as error:
            raise _unconnected(rank, choices, f"The failure was: {error}") from None
    except _Missing:
        raise ExchangeError(
            f"PP rank {rank} could not connect: another PP rank has died or stopped just as the "
            "loop started. Look for the first error in the logs."
        ) from None
    log.info("PP rank %d exchanges data at %s.", rank, choices[rank])
    keys.delete()


def _listen(keys: "_OwnKeys", rank: int, size: int) -> tuple[Any, Sequence[str]]:
    """This rank's gloo device, and where each rank listens, in words."""
    own = interfaces.this_host(_torch_internals.job_store_host())
    hosts = [interfaces.Host(*host) for host in keys.gather("host", rank, size, own)]
    choice = interfaces.choose(own, hosts)
    device, fault = None, ""
    try:
        with _new_threads_do_not_preempt():
            device = _torch_internals.gloo_device(choice.interface, choice.address)
    except RuntimeError as error:
        fault = f"PP rank {rank} cannot listen there: {error}"
    choices, faults = zip(*keys.gather("choice", rank, size, [str(choice), fault]), strict=True)
    if any(faults):
        raise _unconnected(rank, choices, " ".join(filter(None, faults)))
    return device, choices


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """Start gloo's thread as SCHED_BATCH, so that it never takes the core of a running thread.

    Otherwise it preempts a sender, and spins for a time slice on a lock that the sender holds.
    """
    is_changed = False
    with contextlib.suppress(OSError):  # some sandboxes forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _unconnected(rank: int, choices: Sequence[str], cause: str) -> ExchangeError:
    tried = "; ".join(f"PP rank {peer} at {address}" for peer, address in enumerate(choices))
    return ExchangeError(
        f"PP rank {rank} could not connect to the other PP ranks. The addresses were: {tried}. "
        "If no rank has died, set GLOO_SOCKET_IFNAME on every node to an interface that joins the "
        f'nodes, or pass ownership="replicated", which needs no connection. {cause}'
    )


class _Missing(Exception):
    """A peer's key has not come."""


class _OwnKeys(dist.Store):
    """A view of a store that remembers which keys this rank sets, since gloo deletes none."""

    def __init__(self, store: dist.Store, patience: Patience) -> None:
        super().__init__()
        self._store, self._patience, self._keys = store, patience, list[str]()
        self._deadline = time.monotonic() + CONNECTING_SECONDS

    def set(self, key: str, value: Any) -> None:
        self._keys.append(key)
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: Sequence[str], *_: Any) -> None:
        for _poll in polls():
            if self.check(list(keys)):
                return
            if self._patience.is_cancelled:
                self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() > self._deadline:
                raise _Missing

    def gather(self, name: str, rank: int, size: int, value: Any) -> list[Any]:
        """Every rank's `value`."""
        self.set(f"{name}/{rank}", json.dumps(value))
        return [json.loads(self.get(f"{name}/{peer}")) for peer in range(size)]

    def delete(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store's host may have finished and gone
            for key in self._keys:
                self._store.delete_key(key)
