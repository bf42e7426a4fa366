"""A job's own servers on loopback: torch's key-value store, and a bucket that often fails."""

import contextlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ..servers.backends import Buckets
from ..servers.environment import only_loopback
from ..servers.proxy import FAULTS, AtRandom, Proxy
from .faults import die_with_parent
from .ranks import FORK


class Servers(NamedTuple):
    store_port: int
    pipe: Connection

    def take_count(self) -> int:
        """The answers that the bucket has spoiled since the last call."""
        self.pipe.send(None)
        return int(self.pipe.recv())


@contextlib.contextmanager
def servers(root: Path) -> Iterator[Servers]:
    """They have a process of their own, because one that forks ranks must have no threads."""
    pipe, their_end = FORK.Pipe()
    FORK.Process(target=_serve, args=[their_end, root], daemon=True).start()
    port, url = pipe.recv()
    with only_loopback(url):
        yield Servers(port, pipe)


def _serve(pipe: Connection, root: Path) -> None:
    die_with_parent()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    proxy = Proxy(Buckets(root))
    proxy.configure(AtRandom(dict.fromkeys(FAULTS, 0.001)), slow_seconds=0.05)
    pipe.send((store.port, proxy.url()))
    while pipe.recv() is None:
        pipe.send(sum(record.fault is not None for record in proxy.take_records()))
