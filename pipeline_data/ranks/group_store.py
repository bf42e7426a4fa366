"""A loader's own keys in the job's key-value store, and how the ranks of a group wait on them."""

import contextlib
import hashlib
import math
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from .. import _checks, _world
from ..errors import ExchangeError

_LONGEST_PAUSE_SECONDS = 0.05
_POLLS_PER_SECOND = 10_000  # of all ranks together, which one server must answer


@dataclass
class Patience:
    """How long to wait for other ranks. The trainer's thread may change it during the wait."""

    timeout: float  # for the message
    deadline: float = math.inf  # on the clock of `time.monotonic`
    is_cancelled: bool = False

    def start(self) -> "Patience":
        self.deadline = time.monotonic() + self.timeout
        return self

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or time.monotonic() > self.deadline


def polls() -> Iterator[None]:
    """An endless loop with growing pauses. `store.wait` is no substitute: nothing interrupts it."""
    pause, longest = 0.0003, max(_LONGEST_PAUSE_SECONDS, _world.size() / _POLLS_PER_SECOND)
    while True:
        yield
        time.sleep(pause := min(1.5 * pause, longest))


class GroupStore:
    """The keys of one process group."""

    def __init__(self, job_store: dist.Store, axis: str, group: dist.ProcessGroup) -> None:
        self.axis, self.rank, self.size = axis, group.rank(), group.size()
        self.name = f"{axis} rank {self.rank}"
        if self.size < dist.get_world_size():
            self.name += f" (rank {dist.get_rank()} of the world)"
        members = hashlib.sha256(str(dist.get_process_group_ranks(group)).encode()).hexdigest()
        self.prefix = f"pipeline_data/{axis}/{members[:16]}"
        self.store = dist.PrefixStore(self.prefix, job_store)

    def open_session(self, patience: Patience, purpose: str = "make this loader") -> None:
        """Wait for all ranks, and then move to keys that no one has used before.

        After `torchrun` has restarted a job, the store still holds the keys of the processes that
        died. So rank 0 makes up a name for the session, and confirms it with a list of the guests'
        own random names. No key from an earlier attempt can have those.
        """
        store, guest = self.store, f"{self.rank}:{uuid.uuid4().hex[:12]}"
        session = None
        if self.rank == 0:
            store.set("session", uuid.uuid4().hex)
        for _ in polls():
            # Read this first: rank 0 may confirm one session and offer the next at any moment.
            offered = self.read("session")
            if session and guest in self.read(f"{session}/confirmed").split():
                break
            if offered and offered != session:
                session = offered
                store.append(f"{session}/guests", f"{guest} ")  # type: ignore[attr-defined]
            if self.rank == 0 and len(self._ranks_in(f"{session}/guests")) == self.size:
                store.delete_key("session")
                store.set(f"{session}/confirmed", self.read(f"{session}/guests"))
                break
            if patience.is_over:
                if self.rank == 0:
                    store.delete_key("session")
                raise ExchangeError(self.absence(f"{session}/guests", purpose, patience))
        self.leave(f"{session}", ["guests", "confirmed"])
        self.store = dist.PrefixStore(f"{session}", store)

    def read(self, key: str) -> str:
        """The value, or "" if there is none. Unlike `store.get`, it never waits."""
        return self.store.compare_set(key, "absent", "absent").decode().removeprefix("absent")

    def leave(self, folder: str, keys: list[str]) -> None:
        """This rank is done with these keys. The last rank to say so deletes them."""
        with contextlib.suppress(RuntimeError):  # the store's host may have finished and gone
            if self.store.add(f"{folder}/departures", 1) == self.size:
                for key in (*keys, "departures"):
                    self.store.delete_key(f"{folder}/{key}")

    def absence(self, key: str, purpose: str, patience: Patience) -> str:
        """The message for the ranks that the list under `key` lacks."""
        present = self._ranks_in(key)
        absent = [rank for rank in map(str, range(self.size)) if rank not in present]
        named = _checks.listed(absent, ", ") if present and absent else "0"
        return (
            f"{self.axis} rank {named} did not come to {purpose} within {patience.timeout:g} s. "
            "Look for an error in its log. All ranks must make their loaders, loop over them and "
            "rewind them in the same order."
        )

    def _ranks_in(self, key: str) -> set[str]:
        return {entry.partition(":")[0] for entry in self.read(key).split()}
