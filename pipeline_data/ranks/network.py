"""Connects the PP ranks of a pipeline in a gloo group of their own."""

import contextlib
import fcntl
import ipaddress
import json
import logging
import os
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _torch_internals
from ..errors import ExchangeError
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
    own = this_host(_torch_internals.job_store_host())
    hosts = [Host(*host) for host in keys.gather("host", rank, size, own)]
    choice = choose(own, hosts)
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


# Chooses the network interface on which a rank meets the other PP ranks.
#
# Left to itself, gloo takes the address that the host's name resolves to, which is often loopback,
# and ignores what the job has told NCCL.

_GET_ADDRESS, _GET_FLAGS, _IS_UP = 0x8915, 0x8913, 1  # Linux's SIOCGIFADDR, SIOCGIFFLAGS, IFF_UP


class Host(NamedTuple):
    """What each rank tells the others before it chooses."""

    network: str  # equal for ranks that share a loopback interface
    address: str  # its own, on its route to the job's store; "" if that is loopback or unknown


class Choice(NamedTuple):
    interface: str  # or "" to go by the address
    address: str
    reason: str

    def __str__(self) -> str:
        return f"{self.address or self.interface} ({self.reason})"


def this_host(store_host: str | None) -> Host:
    network = socket.gethostname()
    with contextlib.suppress(OSError):
        network += Path("/proc/sys/kernel/random/boot_id").read_text()
        network += os.readlink("/proc/self/ns/net")
    return Host(network, _own_address_towards(store_host or socket.gethostname()))


def choose(own: Host, hosts: Sequence[Host]) -> Choice:
    """By `GLOO_SOCKET_IFNAME`, else `NCCL_SOCKET_IFNAME`, else the route to the job's store."""
    addresses = {name: _address_of(name) for _, name in socket.if_nameindex() if _is_up(name)}
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        # With several, torch spreads the traffic over connections that cannot all be closed.
        name = names.split(",")[0].strip()
        return Choice(name, addresses.get(name, ""), f"{name}, from GLOO_SOCKET_IFNAME")
    # On the store's own host, its name often resolves to loopback. A peer's address is better.
    routes = (_own_address_towards(host.address) for host in hosts if host.address)
    routed = own.address or next(filter(None, routes), "")
    # The best first: the one on that route, then any other that has an address and leaves the host.
    best = sorted(addresses, key=lambda n: (addresses[n] != routed or not routed, n == "lo"))
    best = [name for name in best if addresses[name]]
    if matches := nccl_matches(os.environ.get("NCCL_SOCKET_IFNAME", ""), best):
        return Choice(matches[0], addresses[matches[0]], f"{matches[0]}, from NCCL_SOCKET_IFNAME")
    if all(host.network == own.network for host in hosts) or not (routed or best):
        return Choice("", "127.0.0.1", "loopback")
    if routed:
        return Choice("", routed, "on the route to the job's store")
    return Choice(best[0], addresses[best[0]], f"{best[0]}, the first interface")


def nccl_matches(setting: str, names: Sequence[str]) -> list[str]:
    """The `names` that a value of `NCCL_SOCKET_IFNAME` allows.

    It is a list of prefixes, or after "=" of whole names. A "^" at the start excludes them.
    """
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    is_exact = setting.startswith("=")
    entries = tuple(filter(None, map(str.strip, setting.removeprefix("=").split(","))))
    listed = {name for name in names if (name in entries if is_exact else name.startswith(entries))}
    return [name for name in names if (name in listed) != excludes]


def _own_address_towards(host: str) -> str:
    """Connecting a UDP socket sends nothing, but makes the system choose a route."""
    try:
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, target in sorted(routes, key=lambda route: route[0]):  # IPv4 first
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            address = ipaddress.ip_address(probe.getsockname()[0])
            if not (address.is_loopback or address.is_link_local):
                return str(address)
    return ""


def _address_of(interface: str) -> str:
    """Its IPv4 address, or ""."""
    answer = _ask_about(interface, _GET_ADDRESS)
    return socket.inet_ntoa(answer[20:24]) if answer else ""


def _is_up(interface: str) -> bool:
    answer = _ask_about(interface, _GET_FLAGS)
    return bool(answer and struct.unpack_from("H", answer, 16)[0] & _IS_UP)


def _ask_about(interface: str, request: int) -> bytes:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, request, struct.pack("40s", os.fsencode(interface)))
    return b""
