"""A distributed sampler for data that is too large to copy to every node."""

import hashlib
import itertools
import warnings
from collections.abc import Iterable, Sized
from dataclasses import dataclass

import numpy as np

from .. import _checks, _world
from ..order.permutation import Key, Permutation, as_array
from .seekable import EpochOrder, IndexStream, Indices, Runs, SeekableSampler, size_of


@dataclass(frozen=True)
class _Draw:
    """`count` entries of `pool` from `start` on, wrapping around. `key` shuffles the pool first."""

    pool: Runs
    start: int
    count: int
    key: Key | None

    def indices(self, numbers: Indices) -> Indices:
        positions = (numbers + self.start % self.pool.size) % self.pool.size
        if self.key is not None:
            positions = Permutation(self.pool.size, self.key)[positions]
        return self.pool[positions]


class DistributedSamplerChunkByNode(SeekableSampler):
    """Gives a rank indices of its own node's chunks and of the parts that all nodes share.

    All nodes have the same quota of indices in an epoch. A node fills it from its chunks, then
    with shared items that no other node gets, and then, if those run out, with repeats.

    Args:
        dataset: `all_datasets`, end to end.
        all_datasets: Its parts. Every node must know the length of each.
        chunk_or_not: For each part, whether it is a chunk: a part that only one node has.
        num_replicas, rank: The DP size and rank. By default those of `torch.distributed`.
        shuffle, seed, drop_last: As for torch's `DistributedSampler`.
        node_rank, node_number: This node's number, and how many nodes there are.
        process_num_per_node, rank_within_local_node: The DP ranks of a node, and which is this.

    Example:
        >>> parts, are_chunks = [range(4), range(4)], [True, True]
        >>> nodes = {"node_rank": 1, "node_number": 2}
        >>> sorted(DistributedSamplerChunkByNode(range(8), parts, are_chunks, **nodes))
        [4, 5, 6, 7]
    """

    def __init__(
        self,
        dataset: Sized,
        all_datasets: Iterable[Sized],
        chunk_or_not: Iterable[bool],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        node_rank: int = 0,
        node_number: int = 1,
        process_num_per_node: int = 1,
        rank_within_local_node: int = 0,
    ) -> None:
        self.dataset = dataset
        self.all_datasets = list(all_datasets)
        self.chunk_or_not = [_checks.flag("An entry of chunk_or_not", f) for f in chunk_or_not]
        self.shuffle = _checks.flag("shuffle", shuffle)
        self.seed = _checks.integer("seed", seed, None)
        self.drop_last = _checks.flag("drop_last", drop_last)
        self.node_number = _checks.integer("node_number", node_number, 1)
        self.node_rank = _checks.index("node_rank", node_rank, self.node_number)
        self.process_num_per_node = _checks.integer("process_num_per_node", process_num_per_node, 1)
        self.rank_within_local_node = _checks.index(
            "rank_within_local_node", rank_within_local_node, self.process_num_per_node
        )
        self.num_replicas, self.rank = self._size_and_rank(num_replicas, rank)

        parts = self._parts()
        padding = 0 if self.drop_last else self.num_replicas - 1
        self.num_samples = (len(dataset) + padding) // self.num_replicas
        self.total_size = self.num_samples * self.num_replicas
        self._quota = self.num_samples * self.process_num_per_node

        chunks_by_node = _deal_chunks(self.chunk_or_not, self.node_number)
        self.node_chunks = chunks_by_node[self.node_rank]
        shared = [i for i, is_chunk in enumerate(self.chunk_or_not) if not is_chunk]
        self._own, self._shared, self._readable = (
            Runs((parts[i], 1) for i in sorted(numbers))
            for numbers in (self.node_chunks, shared, self.node_chunks + shared)
        )
        self.normal_dataset_size = self._shared.size
        chunk_items = [sum(len(parts[i]) for i in chunks) for chunks in chunks_by_node]
        self._gaps = [max(0, self._quota - items) for items in chunk_items]
        self._is_uneven = self._check_balance(chunk_items)

        layout = repr((list(map(len, parts)), self.chunk_or_not)).encode()
        names = ("node_number", "process_num_per_node", "shuffle", "seed", "drop_last")
        settings = {name: getattr(self, name) for name in names}
        settings["parts_digest"] = hashlib.sha256(layout).hexdigest()[:16]
        super().__init__(IndexStream(self.num_samples, self._order, self._positions), settings)

    def _size_and_rank(self, num_replicas: int | None, rank: int | None) -> tuple[int, int]:
        if _world.has_group():
            num_replicas = _world.size() if num_replicas is None else num_replicas
            rank = _world.rank() if rank is None else rank
        size = self.node_number * self.process_num_per_node
        if num_replicas is not None and _checks.integer("num_replicas", num_replicas) != size:
            raise ValueError(
                "num_replicas, by default the size of the process group, must be node_number * "
                f"process_num_per_node = {size}, not {num_replicas}."
            )
        own_rank = self.node_rank * self.process_num_per_node + self.rank_within_local_node
        if rank is not None and _checks.integer("rank", rank) != own_rank:
            raise ValueError(
                "rank, by default that in the process group, must be node_rank * "
                f"process_num_per_node + rank_within_local_node = {own_rank}, not {rank}."
            )
        return size, own_rank

    def _parts(self) -> list[range]:
        sizes = [size_of("Each of all_datasets", part) for part in self.all_datasets]
        if len(self.chunk_or_not) != len(sizes):
            raise ValueError(
                f"chunk_or_not must have a flag for each of the {len(sizes)} parts of "
                f"all_datasets, not {len(self.chunk_or_not)}."
            )
        if size_of("dataset", self.dataset) != sum(sizes):
            raise ValueError(
                f"dataset must be all_datasets end to end, with {sum(sizes):,} items, "
                f"not {len(self.dataset):,}."
            )
        bounds = [0, *itertools.accumulate(sizes)]
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def _check_balance(self, chunk_items: list[int]) -> bool:
        """Warn, and return True, if nodes are so unequal that items are both repeated and lost."""
        if not self._shared.size and 0 in chunk_items:
            raise ValueError(
                f"Node {chunk_items.index(0)} has nothing to read: its chunks are empty and no "
                "item is shared. Give it data, or use fewer nodes."
            )
        repeats = max(0, sum(self._gaps) - self._shared.size)
        left_out = len(self.dataset) - (self.total_size - repeats)
        if not (repeats and left_out):
            return False
        warnings.warn(
            f"Each node yields {self._quota:,} indices an epoch, but the nodes' chunks hold from "
            f"{min(chunk_items):,} to {max(chunk_items):,} items, and {self._shared.size:,} shared "
            f"items cannot even that out. Each epoch leaves out {left_out:,} items and has "
            f"{repeats:,} repeats. Make the chunks more equal, or share more of the data.",
            stacklevel=3,
        )
        return True

    def _positions(self, epoch: int) -> range:
        return range(epoch * self.num_samples, (epoch + 1) * self.num_samples)

    def _draws(self, epoch: int) -> list[_Draw]:
        """What this node's ranks yield together in `epoch`. The counts add up to the quota."""
        seed, node, gaps = self.seed, self.node_rank, self._gaps
        # A node's gap is its quota less its chunks. If the shared items cannot fill all gaps, each
        # gap gets the same fraction.
        supply = min(self._shared.size, sum(gaps))
        first, end = (sum(gaps[:n]) * supply // max(1, sum(gaps)) for n in (node, node + 1))
        num_own, num_repeats = self._quota - gaps[node], gaps[node] - (end - first)
        # If a node has more items than its quota, each epoch goes on where the last one stopped.
        turn = epoch if self.shuffle or self._is_uneven else 0
        own_key = (seed, "chunks", node) if num_own < self._own.size else None
        draws = (
            _Draw(self._own, turn * num_own, num_own, own_key),
            _Draw(self._shared, first, end - first, (seed, "shared", epoch)),
            _Draw(self._readable, turn * num_repeats, num_repeats, (seed, "repeats", node)),
        )
        return [draw for draw in draws if draw.count]

    def _order(self, epoch: int) -> EpochOrder:
        draws = self._draws(epoch)
        rank, stride = self.rank_within_local_node, self.process_num_per_node

        def slots(start: int, stop: int) -> Indices:
            return as_array(range(start * stride + rank, stop * stride, stride))

        if not self.shuffle:
            rising = Runs.merged(run for d in draws for run in d.pool.around(d.start, d.count))
            return lambda start, stop: rising[slots(start, stop)]
        deal = Permutation(self._quota, (self.seed, "node", self.node_rank, epoch))
        return lambda start, stop: _look_up(draws, deal[slots(start, stop)])


def _look_up(draws: list[_Draw], numbers: Indices) -> Indices:
    """The entries with these `numbers` in the list that is all `draws` end to end."""
    indices, before = np.empty_like(numbers), 0
    for draw in draws:
        [inside] = np.nonzero((before <= numbers) & (numbers < before + draw.count))
        indices[inside] = draw.indices(numbers[inside] - before)
        before += draw.count
    return indices


def _deal_chunks(chunk_or_not: list[bool], num_nodes: int) -> list[list[int]]:
    """Each node's chunks. Of 5 chunks, 2 nodes get the 1st, 2nd and 5th, and the 3rd and 4th."""
    chunks = [i for i, is_chunk in enumerate(chunk_or_not) if is_chunk]
    each = len(chunks) // num_nodes
    if not each:
        raise ValueError(
            f"chunk_or_not must flag at least one chunk for each of the {num_nodes} nodes, "
            f"not {len(chunks)} in all."
        )
    leftovers = chunks[each * num_nodes :]
    return [chunks[j * each : (j + 1) * each] + leftovers[j : j + 1] for j in range(num_nodes)]
