"""Ranks meet to compare what they are about to do, through the job's key-value store.

A store works with every backend and needs no device, and a meeting costs each rank a few requests
however large the group is.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _checks, _torch_internals
from ..errors import ExchangeError
from .group_store import GroupStore, Patience, polls
from .topology import Topology

Claims = Mapping[str, Any]  # what a rank says about itself, in words and values fit for a message

_AGREED = "agreed"
_TP_SLOTS = 8

# For each group of tensor-parallel peers: which of this rank's processes this is, if the job has
# been restarted, and a counter of its loaders.
_tp_counters: dict[str, tuple[int, Iterator[int]]] = {}


class Meeting(NamedTuple):
    name: str  # the same on all ranks, and never used twice by one loader
    purpose: str  # completes "the ranks meet to ..."
    claims: Claims  # all ranks must agree on these
    pipeline_claims: Sequence[Claims] = ()  # the PP ranks that give one of these must agree on it
    mismatch_cure: str = ""
    absence_cure: str = ""
    awaits_other_pipelines: bool = True


class Rendezvous:
    """Where a loader meets the same loader on the other ranks of its topology's groups.

    Making it is collective. Loaders are matched by the order in which they are made.
    """

    def __init__(self, topology: Topology, patience: Patience) -> None:
        axes = {"PP": topology.pp_group, "DP": topology.dp_group, "CP": topology.cp_group}
        groups = {axis: g for axis, g in axes.items() if g is not None and g.size() > 1}
        self._groups: dict[str, GroupStore] = {}
        self._tp_peers: list[_TensorParallelPeers] = []
        if (groups or topology.same_data_groups) and _torch_internals.job_has_store():
            with explaining("make this loader"):
                store = _torch_internals.connect_to_job_store()
                self._groups = {axis: GroupStore(store, axis, g) for axis, g in groups.items()}
                self._tp_peers = [_TensorParallelPeers(store, g) for g in topology.same_data_groups]
                for group in self._groups.values():
                    group.open_session(patience)

    @property
    def has_peers(self) -> bool:
        return bool(self._groups or self._tp_peers)

    def close(self) -> None:
        """Let go of the connection to the store."""
        self._groups, self._tp_peers = {}, []

    def meet(self, meeting: Meeting, patience: Patience) -> None:
        """Wait for the other ranks. If one differs or stays away, all raise an `ExchangeError`."""
        with explaining(meeting.purpose):
            differences = [found for peers in self._tp_peers for found in peers.compare(meeting)]
            failure = _mismatch(differences, meeting)
            # A failure in one group is carried into the next, so that all ranks hear of it.
            for axis, group in self._groups.items():
                if axis == "PP" or meeting.awaits_other_pipelines:
                    failure = attend(group, meeting, failure, patience)
        if failure:
            raise ExchangeError(failure)

    def pipeline_store(self, name: str) -> dist.Store:
        """Keys that the PP ranks share. Whoever sets one deletes it."""
        return dist.PrefixStore(name, self._groups["PP"].store)


def attend(
    group: GroupStore, meeting: Meeting, failure: str | None, patience: Patience
) -> str | None:
    """All ranks of `group` get the same verdict: the first failure that any brings, or None."""
    store = dist.PrefixStore(meeting.name, group.store)
    topics = [meeting.claims, *(meeting.pipeline_claims if group.axis == "PP" else ())]
    differences = []
    for topic, claims in enumerate(topics):
        if claims:  # each rank compares itself with the first to arrive
            own = json.dumps([group.name, claims])
            differences += _differences(store.compare_set(f"first/{topic}", "", own), own)
    if failure := _mismatch(differences, meeting) or failure:
        store.compare_set("failure", "", failure)
    if not patience.is_cancelled:
        store.append("present", f"{group.rank} ")  # type: ignore[attr-defined]
        if store.add("arrivals", 1) == group.size:
            store.compare_set("verdict", "", store.compare_set("failure", "", _AGREED).decode())
    for _ in polls():
        if patience.is_over:  # a rank that comes later then fails at once
            store.compare_set("verdict", "", failure or _why_given_up(group, meeting, patience))
        if verdict := group.read(f"{meeting.name}/verdict"):
            break
    firsts = [f"first/{topic}" for topic in range(len(topics))]
    group.leave(meeting.name, [*firsts, "failure", "present", "arrivals", "verdict"])
    return None if verdict == _AGREED else verdict


def _why_given_up(group: GroupStore, meeting: Meeting, patience: Patience) -> str:
    if patience.is_cancelled:
        return (
            f"{group.name} has closed or rewound its loader, or has failed, before the ranks met "
            f"to {meeting.purpose}. Look for the first error in its log."
        )
    absence = group.absence(f"{meeting.name}/present", meeting.purpose, patience)
    return f"{absence} {meeting.absence_cure}".rstrip()


class _TensorParallelPeers:
    """They are compared but not awaited, because many trainers make a loader only on TP rank 0.

    So no rank knows when its claims have been read, and none can delete them. Each overwrites a
    few keys of its own in turn.
    """

    def __init__(self, job_store: dist.Store, group: dist.ProcessGroup) -> None:
        self._group = own = GroupStore(job_store, "TP", group)
        if own.prefix not in _tp_counters:
            _tp_counters[own.prefix] = own.store.add(f"attempts/{own.rank}", 1), itertools.count()
        attempt, loaders = _tp_counters[own.prefix]
        number = next(loaders)
        self._loader, self._slot = f"{attempt}/{number}", number % _TP_SLOTS

    def compare(self, meeting: Meeting) -> list[str]:
        if not meeting.claims:
            return []
        group, label = self._group, f"{self._loader}/{meeting.name}="
        slot = f"{self._slot}/{'introduction' if meeting.name == 'introduction' else 'loop'}"
        own = json.dumps([group.name, meeting.claims])
        group.store.set(f"{slot}/{group.rank}", label + own)
        records = (group.read(f"{slot}/{rank}") for rank in range(group.size))
        others = (record.removeprefix(label) for record in records if record.startswith(label))
        return next(filter(None, (_differences(other, own) for other in others)), [])


def _differences(first: str | bytes, second: str) -> list[str]:
    """Between two ranks' records, each of which is its name and its claims as JSON."""
    (name, claims), (own_name, own) = json.loads(first), json.loads(second)
    return [
        f"{key} is {claims.get(key, 'absent')} on {name}, "
        f"but {own.get(key, 'absent')} on {own_name}"
        for key in claims | own
        if claims.get(key) != own.get(key)
    ]


def _mismatch(differences: list[str], meeting: Meeting) -> str | None:
    if not differences:
        return None
    return f"The ranks disagree: {_checks.listed(differences, '; ')}. {meeting.mismatch_cure}"


@contextlib.contextmanager
def explaining(purpose: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ExchangeError(
            f"The job's store failed when the ranks met to {purpose}: {error} "
            "Look for an error in the log of rank 0, which may host it."
        ) from None
