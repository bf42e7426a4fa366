"""Chooses the network interface on which a rank meets the other PP ranks.

Left to itself, gloo takes the address that the host's name resolves to, which is often loopback,
and ignores what the job has told NCCL.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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
