"""The index samplers beside torch's, as rank 0 of 8."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from pipeline_data import DistributedSamplerChunkByNode, StatelessResumableDistributedSampler

from ..checks import require
from ..processes import cost_cases
from ..results import Case
from ..setting import Setting
from ..timing import Cost, cost_of, in_turns

_REPLICAS = 8
_TORCH, _CHUNKS = "torch's DistributedSampler", "DistributedSamplerChunkByNode"
_TABLE, _KEYED = 'permutation="torch"', 'permutation="keyed"'

Maker = Callable[[Any], Iterable[int]]


def cases(setting: Setting) -> Iterator[Case]:
    makers: dict[str, Maker] = {
        _TORCH: partial(DistributedSampler, num_replicas=_REPLICAS, rank=0),
        _TABLE: partial(_resumable, permutation="torch"),
        _KEYED: partial(_resumable, permutation="keyed"),
        _CHUNKS: _by_node,
    }
    items = range(setting.size(10_000_000, 1_000_000))
    turns = in_turns(
        makers, setting.size(3, 1), lambda make, _: setting.apart(partial(_measure, make, items))
    )
    title = f"Samplers, {len(items):,} items"
    first = Case(f"{title}, first index", "ms", {n: [t[0] for t in turns[n]] for n in turns})
    epoch, memory = cost_cases(f"{title}, an epoch", {n: [t[1] for t in turns[n]] for n in turns})
    memory.compare(_TABLE, _TORCH, "fraction", at_most=1 / 4)
    for name in (_KEYED, _CHUNKS):
        first.compare(name, _TORCH, "fraction", at_most=1 / 100)
        epoch.compare(name, _TORCH, "fraction", at_most=1)
        memory.compare(name, _TORCH, "fraction", at_most=1 / 20)
    yield from (first, epoch, memory)


def _resumable(items: range, permutation: str) -> Iterable[int]:
    return StatelessResumableDistributedSampler(
        items, _REPLICAS, 0, len(items), permutation=permutation
    )


def _by_node(items: range) -> Iterable[int]:
    """Two nodes, with a fifth of the items shared and the rest in four chunks."""
    parts, is_chunk = [range(len(items) // 5)] * 5, [False, True, True, True, True]
    return DistributedSamplerChunkByNode(
        items, parts, is_chunk, _REPLICAS, 0, node_number=2, process_num_per_node=_REPLICAS // 2
    )


def _measure(make: Maker, items: range) -> tuple[float, Cost]:
    """Milliseconds to the first index, and the cost of the epoch with its start."""

    def epoch() -> float:
        start = time.perf_counter()
        indices = iter(make(items))
        next(indices)
        milliseconds = (time.perf_counter() - start) * 1e3
        collections.deque(indices, maxlen=0)
        return milliseconds

    cost, first = cost_of(epoch)
    share = list(make(items))
    require(len(share) == len(set(share)) == len(items) // _REPLICAS, "a share is not an eighth")
    require(min(share) >= 0 and max(share) < len(items), "an index is out of range")
    return first, cost
