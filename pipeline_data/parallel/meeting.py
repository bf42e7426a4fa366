"""Ranks compare what they are about to do, through their groups' key-value stores.

A store serves every backend and needs no device, and a meeting costs each rank a few requests
however large the group is.
"""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _checks
from ..errors import ExchangeError

Claims = Mapping[str, Any]

_AGREED = "agreed"
_LONGEST_PAUSE_SECONDS = 0.05


class Occasion(NamedTuple):
    purpose: str  # completes "ranks meet to ..."
    cure: str  # for a disagreement
    timeout: float
    deadline: float  # on the clock of `time.monotonic`


class MeetingPlace:
    """One loader's corner of a group's store. Ranks must make their loaders in the same order."""

    def __init__(self, axis: str, group: dist.ProcessGroup) -> None:
        self._axis, self._rank, self._size = axis, group.rank(), group.size()
        self._name = f"{axis} rank {self._rank}"
        if self._size < dist.get_world_size():
            self._name += f" (rank {dist.get_rank()} of the world)"
        self._num_meetings = 0
        # Groups that were split off together may share a store.
        prefix = f"pipeline_data/{axis}/{dist.get_global_rank(group, 0)}"
        store = dist.PrefixStore(prefix, group.get_group_store())
        self._store = dist.PrefixStore(str(store.add(f"loaders/{self._rank}", 1)), store)

    def store(self, purpose: str) -> dist.Store:
        """Keys that are new with each meeting, and shared by the ranks that came to it."""
        return dist.PrefixStore(f"{self._num_meetings}/{purpose}", self._store)

    def meet(
        self, occasion: Occasion, topics: Sequence[Claims], objection: str | None
    ) -> str | None:
        """Wait for all ranks. Each gets the same objection, brought or found here, or None."""
        objection = self.compare(occasion, topics) or objection
        store = self.store("meeting")
        try:
            if objection:
                store.compare_set("objection", "", objection)
            store.append("present", f"{self._rank} ")  # type: ignore[attr-defined]
            if store.add("arrivals", 1) == self._size:
                outcome = store.compare_set("objection", "", _AGREED)
                store.compare_set("verdict", "", outcome.decode())
            # Not `store.wait`, which would hold back signals and every other user of the store.
            pause = 0.0005
            while not store.check(["verdict"]):
                if time.monotonic() > occasion.deadline:  # a latecomer then learns this at once
                    store.compare_set("verdict", "", objection or self._absence(occasion))
                time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
            verdict = store.get("verdict").decode()
        except RuntimeError as error:
            raise self._broken(occasion, error) from None
        return None if verdict == _AGREED else verdict

    def compare(self, occasion: Occasion, topics: Sequence[Claims]) -> str | None:
        """How each topic differs from that of the first rank to come. It waits for no one.

        A rank that has no claim on a topic stays out of it.
        """
        self._num_meetings += 1
        try:
            differences = [
                difference
                for number, claims in enumerate(topics)
                if claims
                for difference in self._differences(f"first/{number}", claims)
            ]
        except RuntimeError as error:
            raise self._broken(occasion, error) from None
        if not differences:
            return None
        return f"The ranks disagree: {_checks.listed(differences, '; ')}. {occasion.cure}"

    def _differences(self, store_key: str, claims: Claims) -> list[str]:
        mine = json.dumps([self._name, claims])
        name, first = json.loads(self.store("meeting").compare_set(store_key, "", mine))
        own = json.loads(mine)[1]
        return [
            f"{key} is {first.get(key, 'absent')} on {name}, "
            f"but {own.get(key, 'absent')} on {self._name}"
            for key in first | own
            if first.get(key) != own.get(key)
        ]

    def _absence(self, occasion: Occasion) -> str:
        present = set(self.store("meeting").get("present").decode().split())
        absent = [rank for rank in map(str, range(self._size)) if rank not in present]
        return (
            f"{self._axis} rank {_checks.listed(absent, ', ') or '?'} did not come to "
            f"{occasion.purpose} within {occasion.timeout:g} s. Look for an error in its log. "
            "All ranks must make their loaders, loop over them and rewind them in the same order. "
            "If one has done so alone, even to look at a batch, mend that and restart the job."
        )

    def _broken(self, occasion: Occasion, error: RuntimeError) -> ExchangeError:
        return ExchangeError(
            f"The store of the {self._axis} group failed when ranks met to {occasion.purpose}: "
            f"{error} Look for an error in the log of rank 0, which may host it."
        )
