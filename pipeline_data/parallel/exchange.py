"""One round of messages for each step, among the PP ranks of a pipeline.

It has a gloo group of its own, because traffic from a background thread on the pipeline's group
would deadlock with the schedule's. A round is three transfers between every two ranks:

1. a header: the step, a status and the size of what follows;
2. the bytes, which after a failure are its message;
3. a receipt. Closing a connection discards what the peer has not yet read, so without one a rank
   that ends its loop could take the last step away from a slower one.

A lost connection wakes a gloo receive that has not begun, but no transfer that is under way. So
only receives of one packet are awaited. A send never is: the receipt shows that it has arrived.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ..errors import ExchangeError

Bytes = NDArray[np.uint8]

_HEADER, _BYTES, _RECEIPT, _NEVER_SENT = range(4)  # tags
_ONE_PACKET_BYTES = 1024
_FOREVER = timedelta(days=3650)


class _Status(IntEnum):
    OK = 0
    END = 1
    SHARED_ERROR = 2
    OWN_ERROR = 3


class Exchange:
    """Connections to the other PP ranks, all of which must make theirs now, with the same keys.

    In the background a header is awaited for ever: its sender's trainer may be evaluating.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, *, in_background: bool
    ) -> None:
        self._rank, self._size = rank, size
        self._timeout = timedelta(milliseconds=round(1000 * timeout))  # gloo's unit
        self._header_timeout = _FOREVER if in_background else self._timeout
        self._peers = [peer for peer in range(size) if peer != rank]
        self._lost: set[int] = set()
        self._awaited: int | None = None
        self._has_timed_out = False
        self._sends: list[Any] = []  # dropping one would cancel it
        try:
            self._group: Any = dist.ProcessGroupGloo(store, rank, size, self._timeout)
        except RuntimeError as error:
            raise ExchangeError(
                f"PP rank {rank} could not connect to the other PP ranks over gloo: {error} "
                "Set GLOO_SOCKET_IFNAME to a network interface that joins the nodes."
            ) from None

    def share(
        self,
        step: int,
        load: Callable[[], Sequence[Bytes] | None],
        shared_error: type[Exception] | None = None,
    ) -> list[Bytes] | None:
        """Send `load()[r]` to each rank `r`, and return what each has for this one.

        None if any rank's `load` gives None. If one raises, so does every rank: a `shared_error`
        as itself, and anything else as an `ExchangeError` on the other ranks.
        """
        own_error = None
        try:
            parts = load()
            status = _Status.END if parts is None else _Status.OK
            parts = parts or [np.empty(0, np.uint8)] * self._size
        except Exception as error:
            own_error = error
            is_shared = shared_error is not None and isinstance(error, shared_error)
            status = _Status.SHARED_ERROR if is_shared else _Status.OWN_ERROR
            message = str(error) if is_shared else f"{type(error).__name__}: {error}"
            parts = [np.array(bytearray(message.encode(errors="backslashreplace")))] * self._size
        headers, received = self._round(step, status, parts)
        if own_error:
            raise own_error
        for peer, (peer_step, peer_status, _) in headers.items():
            if peer_step != step:
                raise ExchangeError(
                    f"PP rank {peer} is at step {peer_step:,}, but PP rank {self._rank} is at step "
                    f"{step:,}. Load the same state on every rank."
                )
            if peer_status in (_Status.SHARED_ERROR, _Status.OWN_ERROR) and peer in received:
                message = received[peer].tobytes().decode()
                if peer_status == _Status.SHARED_ERROR and shared_error:
                    raise shared_error(message)
                raise ExchangeError(f"PP rank {peer} failed to load step {step:,}. {message}")
        if len(received) < len(self._peers):
            raise ExchangeError(f"PP rank {self._rank} cannot get step {step:,}: {self.blame()}")
        if _Status.END in (status, *(header[1] for header in headers.values())):
            return None
        return [received.get(rank, parts[rank]) for rank in range(self._size)]

    def blame(self) -> str | None:
        """Which rank keeps this one waiting, and what to do. None if it is no other."""
        if self._lost:
            return (
                f"PP rank {', '.join(map(str, sorted(self._lost)))} has died, or has closed or "
                "rewound its loader. Look for the first error in its log."
            )
        if self._awaited is None:
            return None
        return (
            f"PP rank {self._awaited} has not answered within the timeout. It is stopped, slow to "
            "load, or has left its loop. Look at its log, or raise timeout."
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
        self, step: int, status: int, parts: Sequence[Bytes]
    ) -> tuple[dict[int, list[int]], dict[int, Bytes]]:
        """The headers and the bytes that have arrived. It goes on with the ranks that are left."""
        own = {p: np.array([step, status, parts[p].nbytes], "<i8") for p in self._peers}
        outgoing = {peer: header.view(np.uint8) for peer, header in own.items()}
        arrived = self._transfer(_HEADER, outgoing, dict.fromkeys(own, 24), self._header_timeout)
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
                receives = [group.recv([piece], peer, tag) for piece in _pieces(incoming[peer])]
                self._sends += [group.send([p], peer, tag) for p in _pieces(outgoing[peer])]
                works[peer] = receives[::-1]
            except RuntimeError:
                self._lost.add(peer)
        return {peer: incoming[peer] for peer in works if self._wait(peer, works[peer], timeout)}

    def _wait(self, peer: int, works: Sequence[Any], timeout: timedelta) -> bool:
        if self._has_timed_out:  # which has closed every connection, through no fault of this peer
            return False
        self._awaited, start_time = peer, time.monotonic()
        try:
            for work in works:
                work.wait(timeout)
        except RuntimeError:
            self._has_timed_out = time.monotonic() - start_time >= timeout.total_seconds()
            if not self._has_timed_out:
                self._lost.add(peer)
            return False
        self._awaited = None
        return True


def _pieces(data: Bytes) -> list[torch.Tensor]:
    """The last byte of a large message goes on its own, after the rest, and is awaited first."""
    pieces = [data[:-1], data[-1:]] if len(data) > _ONE_PACKET_BYTES else [data]
    return [torch.from_numpy(piece) for piece in pieces if len(piece)]
