"""Ranks meet to compare what they are about to do, through their groups' key-value stores.

A store works with every backend and needs no device, and a meeting costs each rank a few requests
however large the group is.
"""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _checks
from ..errors import ExchangeError
from .topology import Topology

Claims = Mapping[str, Any]  # what a rank says about itself, in words and values fit for a message

_AGREED = "agreed"
_LONGEST_PAUSE_SECONDS = 0.05


class Meeting(NamedTuple):
    purpose: str  # completes "the ranks meet to ..."
    cure: str  # for a mismatch
    claims: Claims  # all ranks must agree on these
    pipeline_claims: Sequence[Claims] = ()  # the PP ranks that give one of these must agree on it
    awaits_other_pipelines: bool = True


class Rendezvous:
    """Where a loader meets the same loader on the other ranks of its topology's groups.

    Loaders are matched by the order in which they are made, and so are their meetings.
    """

    def __init__(self, topology: Topology, timeout: float) -> None:
        self._timeout = timeout
        groups = {"PP": topology.pp_group, "DP": topology.dp_group, "CP": topology.cp_group}
        self._groups = {
            axis: _Group(axis, group)
            for axis, group in groups.items()
            if group is not None and group.size() > 1
        }
        self._tp_peers = [_Group("TP", group) for group in topology.same_data_groups]
        self._num_meetings = 0

    def meet(self, meeting: Meeting) -> None:
        """Wait for the other ranks. If one differs or stays away, all raise an `ExchangeError`."""
        self._num_meetings += 1
        number, deadline = self._num_meetings, time.monotonic() + self._timeout
        # Tensor-parallel peers are compared but not awaited, because many trainers make a loader
        # only on TP rank 0.
        mismatches = [peers.compare(number, meeting, [meeting.claims]) for peers in self._tp_peers]
        mismatch = next(filter(None, mismatches), None)
        # A mismatch in one group is carried into the next, so that all ranks hear of it.
        for axis, group in self._groups.items():
            if axis == "PP" or meeting.awaits_other_pipelines:
                topics = [meeting.claims, *(meeting.pipeline_claims if axis == "PP" else ())]
                mismatch = group.compare(number, meeting, topics) or mismatch
                mismatch = group.await_all(number, meeting, mismatch, deadline, self._timeout)
        if mismatch:
            raise ExchangeError(mismatch)

    def pipeline_store(self) -> dist.Store:
        """Keys that the PP ranks share, and that are new since their last meeting."""
        return self._groups["PP"].store(self._num_meetings, "exchange")


class _Group:
    """One loader's keys in the store of one process group."""

    def __init__(self, axis: str, group: dist.ProcessGroup) -> None:
        self._axis, self._rank, self._size = axis, group.rank(), group.size()
        self._name = f"{axis} rank {self._rank}"
        if self._size < dist.get_world_size():
            self._name += f" (rank {dist.get_rank()} of the world)"
        # Groups that were split off together may share a store, so the prefix names the group.
        prefix = f"pipeline_data/{axis}/{dist.get_global_rank(group, 0)}"
        store = dist.PrefixStore(prefix, group.get_group_store())
        self._store = dist.PrefixStore(str(store.add(f"loaders/{self._rank}", 1)), store)

    def store(self, number: int, use: str = "meeting") -> dist.Store:
        return dist.PrefixStore(f"{number}/{use}", self._store)

    def compare(self, number: int, meeting: Meeting, topics: Sequence[Claims]) -> str | None:
        """How this rank differs from the first rank to arrive, if it does. It waits for no one."""
        try:
            differences = [
                difference
                for topic, claims in enumerate(topics)
                if claims
                for difference in self._differences(self.store(number), f"first/{topic}", claims)
            ]
        except RuntimeError as error:
            raise self._broken(meeting, error) from None
        if not differences:
            return None
        return f"The ranks disagree: {_checks.listed(differences, '; ')}. {meeting.cure}"

    def await_all(
        self, number: int, meeting: Meeting, mismatch: str | None, deadline: float, timeout: float
    ) -> str | None:
        """Wait for all ranks. Each then gets the first mismatch that any has brought, or None."""
        store = self.store(number)
        try:
            if mismatch:
                store.compare_set("mismatch", "", mismatch)
            store.append("present", f"{self._rank} ")  # type: ignore[attr-defined]
            if store.add("arrivals", 1) == self._size:
                outcome = store.compare_set("mismatch", "", _AGREED)
                store.compare_set("verdict", "", outcome.decode())
            # It polls, because `store.wait` would block signals and every other user of the store.
            pause = 0.0005
            while not store.check(["verdict"]):
                if time.monotonic() > deadline:  # a rank that comes later then fails at once
                    absence = self._absence(store, meeting, timeout)
                    store.compare_set("verdict", "", mismatch or absence)
                time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
            verdict = store.get("verdict").decode()
        except RuntimeError as error:
            raise self._broken(meeting, error) from None
        return None if verdict == _AGREED else verdict

    def _differences(self, store: dist.Store, store_key: str, claims: Claims) -> list[str]:
        mine = json.dumps([self._name, claims])
        name, first = json.loads(store.compare_set(store_key, "", mine))
        own = json.loads(mine)[1]
        return [
            f"{key} is {first.get(key, 'absent')} on {name}, "
            f"but {own.get(key, 'absent')} on {self._name}"
            for key in first | own
            if first.get(key) != own.get(key)
        ]

    def _absence(self, store: dist.Store, meeting: Meeting, timeout: float) -> str:
        present = set(store.get("present").decode().split())
        absent = [rank for rank in map(str, range(self._size)) if rank not in present]
        return (
            f"{self._axis} rank {_checks.listed(absent, ', ') or '?'} did not come to "
            f"{meeting.purpose} within {timeout:g} s. Look for an error in its log. "
            "All ranks must make their loaders, loop over them and rewind them in the same order. "
            "If one has done so alone, even to look at a batch, mend that and restart the job."
        )

    def _broken(self, meeting: Meeting, error: RuntimeError) -> ExchangeError:
        return ExchangeError(
            f"The store of the {self._axis} group failed when ranks met to {meeting.purpose}: "
            f"{error} Look for an error in the log of rank 0, which may host it."
        )
