"""Deals the rows of a step to the DP ranks, so that none keeps the others waiting."""

import heapq

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.int64]

_MOST_SWAPS = 32


def deal(costs: Costs, dp_size: int) -> NDArray[np.int64]:
    """[dp_size, rows of a rank]: each rank's rows, costliest first, with nearly equal sums.

    Since every rank starts with its costliest rows, micro-batches that run at the same time are
    alike too. With costs 9 1 5 5, two ranks get the rows 0 1 and 2 3. All is in integers and ties
    go by row number, so every rank computes the same deal.
    """
    by_cost = np.argsort(-costs, kind="stable")
    sorted_costs = costs[by_cost]
    rows_by_rank = _costliest_to_least_loaded(sorted_costs.tolist(), dp_size)
    for _ in range(_MOST_SWAPS):
        if not _relieve_slowest(rows_by_rank, sorted_costs):
            break
    return by_cost[np.sort(rows_by_rank)]


def in_plain_order(num_rows: int, dp_size: int, micro_batch_size: int) -> NDArray[np.int64]:
    """The deal without `balance`: micro-batch `m` of rank `r` is number `m * dp_size + r`."""
    by_micro_batch = np.arange(num_rows).reshape(-1, dp_size, micro_batch_size)
    return by_micro_batch.swapaxes(0, 1).reshape(dp_size, -1)


def slowest(costs: Costs, rows_by_rank: NDArray[np.int64]) -> int:
    return int(costs[rows_by_rank].sum(axis=1).max())


def _costliest_to_least_loaded(costs: list[int], dp_size: int) -> NDArray[np.int64]:
    rows_by_rank: list[list[int]] = [[] for _ in range(dp_size)]
    loads = [(0, rank) for rank in range(dp_size)]  # of the ranks that have room
    for row, cost in enumerate(costs):
        load, rank = heapq.heappop(loads)
        rows_by_rank[rank].append(row)
        if len(rows_by_rank[rank]) < len(costs) // dp_size:
            heapq.heappush(loads, (load + cost, rank))
    return np.array(rows_by_rank, np.int64)


def _relieve_slowest(rows_by_rank: NDArray[np.int64], costs: Costs) -> bool:
    """Swap a row of the slowest rank for a cheaper one, if that leaves both ranks quicker."""
    held = costs[rows_by_rank]
    loads = held.sum(axis=1)
    rank = int(loads.argmax())
    lead = (loads[rank] - loads)[:, None]
    # For each row of another rank, the best partner costs half of the lead more.
    own = np.argsort(held[rank], kind="stable")
    partners = own[np.searchsorted(held[rank, own], held + lead // 2).clip(max=len(own) - 1)]
    moved = held[rank, partners] - held
    gains = np.minimum(moved, lead - moved)
    other = np.unravel_index(gains.argmax(), gains.shape)
    if gains[other] <= 0:
        return False
    partner = rank, partners[other]
    rows_by_rank[other], rows_by_rank[partner] = rows_by_rank[partner], rows_by_rank[other]
    return True
