"""One round of messages for each step, or for several small ones, among the PP ranks of a pipeline.

It has a gloo group of its own, because traffic from a background thread on the pipeline's group
would deadlock with the schedule's. A round is three transfers between every two ranks:

1. a header: the first step, a status, the size of what follows and how many steps that is;
2. the bytes, which after a failure are its message;
3. a receipt. Closing a connection discards what the peer has not yet read, so without one a rank
   that ends its loop could take the last step away from a slower one.

When a peer dies, gloo wakes a receive that is still waiting for its first byte, but not a transfer
that is half done. So a rank only ever waits for a receive that fits in one packet, and never for a
send: the receipt shows that a send has arrived.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..batch.assembly import Bytes
from ..errors import ExchangeError, TokenFileError
from .group_store import Patience
from .network import CONNECTING_SECONDS, connecting
from .settings import Settings

_HEADER, _BYTES, _RECEIPT, _NEVER_SENT = range(4)  # tags
_GREETING = -1  # the step of a round before the first, in which ranks say whether they serve
_ONE_PACKET_BYTES = 1024
_FOREVER = timedelta(days=3650)


class _Status(IntEnum):
    OK = 0
    END = 1
    TOKEN_FILE_ERROR = 2
    OTHER_ERROR = 3


class Exchange:
    """Connections to the other PP ranks, which must all make theirs now, with the same `store`."""

    def __init__(
        self, store: dist.Store, settings: Settings, patience: Patience, *, serves: bool = False
    ) -> None:
        """A rank that `serves` sends its parts, and is sent none."""
        self._rank, self._size = settings.topology.pp_rank, settings.topology.pp_size
        self._timeout = self._header_timeout = timedelta(seconds=CONNECTING_SECONDS)
        self._peers = [peer for peer in range(self._size) if peer != self._rank]
        self._lost: set[int] = set()
        self.awaited: int | None = None  # the peer for which this rank is waiting
        self.waits: Counter[int] = Counter()  # the milliseconds for each peer, in the last round
        self._has_timed_out = False
        self._sends: list[Any] = []  # kept until they have arrived, because dropping one cancels it
        self._servers: set[int] = set()
        self.traffic: dict[str, int] = {}  # the bytes of a step of the last round
        self.num_steps = [1] * self._size  # that each rank has sent in the last round
        with connecting(store, self._rank, self._size, patience) as self._group:
            greetings = (
                self.send_and_receive(_GREETING, [np.array([serves], np.uint8)] * self._size) or []
            )
        self._servers = {peer for peer in self._peers if greetings[peer][0]}
        # A background thread waits for a header without a limit, because the sender's trainer may
        # be evaluating for an hour. The timeout then applies to this rank's trainer instead.
        self._timeout = timedelta(milliseconds=round(1000 * settings.timeout))  # gloo's unit
        self._header_timeout = _FOREVER if settings.prefetch or serves else self._timeout

    @contextlib.contextmanager
    def reporting_errors(self, step: int, *, of_token_files: bool = False) -> Iterator[None]:
        """If this block fails to load a step, tell the peers, whose next round then raises.

        They raise an `ExchangeError`, or with `of_token_files` a `TokenFileError` as itself.
        """
        try:
            yield
        except Exception as error:
            status, message = _Status.OTHER_ERROR, f"{type(error).__name__}: {error}"
            if of_token_files and isinstance(error, TokenFileError):
                status, message = _Status.TOKEN_FILE_ERROR, str(error)
            data = np.array(bytearray(message.encode(errors="backslashreplace")))
            self._round(step, status, [data] * self._size)
            raise

    def send_and_receive(
        self, step: int, parts: Sequence[Bytes] | None, num_steps: int = 1
    ) -> list[Bytes] | None:
        """Send `parts[r]` to each rank `r`, and return what each rank has for this one.

        A rank that has run out of data passes None, and then all ranks get None. Ranks may send
        different numbers of steps, if each then goes on after the fewest.
        """
        status = _Status.END if parts is None else _Status.OK
        nothing = np.empty(0, np.uint8)
        parts = [
            nothing if not parts or r in self._servers else parts[r] for r in range(self._size)
        ]
        headers, received = self._round(step, status, parts, num_steps)
        counts = [headers[r][3] if r in headers else num_steps for r in range(self._size)]
        self.num_steps = counts
        self.traffic = {
            "bytes_sent": sum(parts[peer].nbytes for peer in self._peers) // num_steps,
            "bytes_received": sum(part.nbytes // counts[peer] for peer, part in received.items()),
        }
        for peer, (peer_step, peer_status, _, _) in headers.items():
            if peer_step != step:
                raise ExchangeError(
                    f"PP rank {peer} is at step {peer_step:,}, but PP rank {self._rank} is at step "
                    f"{step:,}. Load the same state on every rank."
                )
            if peer_status in (_Status.TOKEN_FILE_ERROR, _Status.OTHER_ERROR) and peer in received:
                message = received[peer].tobytes().decode()
                if peer_status == _Status.TOKEN_FILE_ERROR:
                    raise TokenFileError(message)
                raise ExchangeError(f"PP rank {peer} failed to load step {step:,}. {message}")
        if len(received) < len(self._peers):
            wanted = "greet its peers" if step == _GREETING else f"get step {step:,}"
            raise ExchangeError(f"PP rank {self._rank} cannot {wanted}: {self.blame()}")
        if _Status.END in (status, *(header[1] for header in headers.values())):
            return None
        return [received.get(rank, parts[rank]) for rank in range(self._size)]

    def blame(self) -> str | None:
        """Which peer this rank is waiting for, and what to do. None if it waits for none."""
        if self._lost:
            return (
                f"PP rank {', '.join(map(str, sorted(self._lost)))} has died, or has closed or "
                "rewound its loader. Look for the first error in its log."
            )
        if self.awaited is None:
            return None
        return (
            f"PP rank {self.awaited} has not answered within the timeout. It is stopped, slow to "
            "load, or has left its loop. Look at its log, or raise timeout. A stage that never "
            "asks for data must call serve()."
        )

    def close(self) -> None:
        """Cut the connections, which wakes a thread that waits on them, here and on every peer."""
        group, self._group = self._group, None
        # Nothing cancels a gloo operation, but one that times out closes every connection.
        for peer in () if group is None else self._peers:
            with contextlib.suppress(RuntimeError):
                never = torch.empty(1, dtype=torch.uint8)
                group.recv([never], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
        self._sends = []

    def _round(
        self, step: int, status: int, parts: Sequence[Bytes], num_steps: int = 1
    ) -> tuple[dict[int, list[int]], dict[int, Bytes]]:
        """The headers and the bytes that have arrived. It goes on with the ranks that are left."""
        self.waits.clear()
        own = {p: np.array([step, status, parts[p].nbytes, num_steps], "<i8") for p in self._peers}
        outgoing = {peer: header.view(np.uint8) for peer, header in own.items()}
        arrived = self._transfer(_HEADER, outgoing, dict.fromkeys(own, 32), self._header_timeout)
        headers = {peer: data.view("<i8").tolist() for peer, data in arrived.items()}
        sizes = {peer: header[2] for peer, header in headers.items()}
        received = self._transfer(_BYTES, {p: parts[p] for p in sizes}, sizes, self._timeout)
        receipts = {peer: np.zeros(1, np.uint8) for peer in received}
        sends, num_confirmed = self._sends, len(self._sends)
        self._transfer(_RECEIPT, receipts, dict.fromkeys(received, 1), self._timeout)
        del sends[:num_confirmed]  # the receipts themselves stay until the next round
        return headers, received

    def _transfer(
        self, tag: int, outgoing: Mapping[int, Bytes], sizes: Mapping[int, int], timeout: timedelta
    ) -> dict[int, Bytes]:
        """What has come from the peers that have not failed.

        It raises nothing, because a traceback would keep the group and its threads alive.
        """
        group, incoming = self._group, {p: np.empty(size, np.uint8) for p, size in sizes.items()}
        if group is None or self._has_timed_out:
            return {}
        works = {}
        for peer in incoming:
            try:
                receives = [group.recv([p], peer, tag) for p in _packets(incoming[peer])]
                self._sends += [group.send([p], peer, tag) for p in _packets(outgoing[peer])]
                works[peer] = receives[::-1]
            except RuntimeError:
                self._lost.add(peer)
        return {peer: incoming[peer] for peer in works if self._wait(peer, works[peer], timeout)}

    def _wait(self, peer: int, works: Sequence[Any], timeout: timedelta) -> bool:
        if self._has_timed_out:  # a timeout closes all connections, so do not blame this peer
            return False
        self.awaited, start_time = peer, time.monotonic()
        try:
            for work in works:
                work.wait(timeout)
        except RuntimeError:
            self._has_timed_out = time.monotonic() - start_time >= timeout.total_seconds()
            if not self._has_timed_out:
                self._lost.add(peer)
            return False
        self.awaited = None
        self.waits[peer] += round(1000 * (time.monotonic() - start_time))
        return True


def _packets(data: Bytes) -> list[torch.Tensor]:
    """Split off the last byte of a large message. Once that has come, so has all the rest."""
    packets = [data[:-1], data[-1:]] if len(data) > _ONE_PACKET_BYTES else [data]
    return [torch.from_numpy(packet) for packet in packets if len(packet)]
