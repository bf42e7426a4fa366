"""Ranks compare what they are about to do, through their groups' key-value stores.

A store serves every backend and needs no device, and a meeting costs each rank a few requests
however large the group is.
"""

import contextlib
import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..errors import ExchangeError

Claims = Mapping[str, Any]

_AGREED = "agreed"
_MOST_LISTED = 5


class MeetingPlace:
    """One loader's corner of a group's store. Ranks must make their loaders in the same order."""

    def __init__(self, axis: str, group: dist.ProcessGroup, timeout: float) -> None:
        self._axis, self._rank, self._size = axis, group.rank(), group.size()
        self._timeout = timeout
        self._num_meetings = 0
        # Groups that were split off together may share a store.
        prefix = f"pipeline_data/{axis}/{dist.get_global_rank(group, 0)}"
        store = dist.PrefixStore(prefix, group.get_group_store())
        self._store = dist.PrefixStore(str(store.add(f"loaders/{self._rank}", 1)), store)

    def store(self, purpose: str = "meeting") -> dist.Store:
        """Keys that are new with each meeting, and shared by the ranks that came to it."""
        return dist.PrefixStore(f"{self._num_meetings}/{purpose}", self._store)

    def meet(self, occasion: str, claims: Claims, objection: str | None) -> str | None:
        """Wait for all ranks. Each gets one rank's `objection`, a difference in claims, or None."""
        self._num_meetings += 1
        store, me = self.store(), f"{self._axis} rank {self._rank}"
        if self._size < dist.get_world_size():
            me += f" (rank {dist.get_rank()} of the world)"
        try:
            store.set(f"here/{self._rank}", "")
            mine = json.dumps([me, claims])
            first = store.compare_set("first", "", mine)
            objection = objection or _difference(*json.loads(first), *json.loads(mine))
            if objection:
                store.compare_set("objection", "", objection)
            if store.add("arrivals", 1) == self._size:
                store.set("verdict", store.compare_set("objection", "", _AGREED).decode())
            store.wait(["verdict"], timedelta(seconds=self._timeout))
            verdict = store.get("verdict").decode()
        except RuntimeError as error:
            raise ExchangeError(self._failure(occasion, error)) from None
        return None if verdict == _AGREED else verdict

    def _failure(self, occasion: str, error: RuntimeError) -> str:
        store = self.store()
        with contextlib.suppress(RuntimeError):
            if absent := [r for r in range(self._size) if not store.check([f"here/{r}"])]:
                return (
                    f"{self._axis} rank {', '.join(map(str, absent[:_MOST_LISTED]))} did not come "
                    f"to {occasion} within {self._timeout:g} s. Look for an error in its log. "
                    "All ranks must make, start and rewind their loaders in the same order."
                )
        return (
            f"The store of the {self._axis} group failed when ranks met to {occasion}: {error} "
            "Look for an error in the log of rank 0, which may host it."
        )


def _difference(name: str, claims: Claims, other_name: str, other_claims: Claims) -> str | None:
    differences = [
        f"{key} is {claims.get(key, 'absent')} on {name}, "
        f"but {other_claims.get(key, 'absent')} on {other_name}"
        for key in {**claims, **other_claims}
        if claims.get(key) != other_claims.get(key)
    ]
    return "; ".join(differences[:_MOST_LISTED]) or None
