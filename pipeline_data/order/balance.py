"""Deals the rows of a step to the DP ranks, so that none keeps the others waiting."""

import numpy as np
from numpy.typing import NDArray

from .._native import kernels

Costs = NDArray[np.int64]
Rows = NDArray[np.int64]


def deal(costs: Costs, dp_size: int) -> Rows:
    """[dp_size, rows of a rank]: each rank's rows, costliest first, with nearly equal sums.

    Since every rank starts with its costliest rows, micro-batches that run at the same time are
    alike too. With costs 9 1 5 5, two ranks get the rows 0 1 and 2 3. All is in integers and ties
    go by row number, so every rank computes the same deal.
    """
    keys = costs.max() - costs
    # NumPy sorts narrow integers by their digits, which is ten times as fast.
    by_cost = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
    return by_cost.take(kernels.deal(costs.take(by_cost), dp_size)).reshape(dp_size, -1)


def for_pipeline(rows: Rows, costs: Costs, micro_batch_size: int, pp_size: int) -> Rows:
    """One rank's `rows` as even micro-batches, with the cheapest at both ends.

    While a pipeline fills and drains, most stages wait for those. Between them the costs rise.
    """
    if pp_size == 1:
        return rows
    micros = rows[deal(costs[rows], len(rows) // micro_batch_size)]
    micros = micros[np.argsort(costs[micros].sum(axis=1), kind="stable")]
    ends = 2 * min(pp_size - 1, len(micros) // 2)
    return np.concatenate([micros[:ends:2], micros[ends:], micros[1:ends:2][::-1]]).ravel()


def in_plain_order(num_rows: int, dp_size: int, micro_batch_size: int) -> Rows:
    """The deal without `balance`: micro-batch `m` of rank `r` is number `m * dp_size + r`."""
    by_micro_batch = np.arange(num_rows).reshape(-1, dp_size, micro_batch_size)
    return by_micro_batch.swapaxes(0, 1).reshape(dp_size, -1)


def slowest(costs: Costs, rows_by_rank: Rows) -> int:
    return int(costs[rows_by_rank].sum(axis=1).max())


def pipeline_time(work: NDArray[np.float64], pp_size: int) -> float:
    """Of a step under 1F1B, if `work` [dp_size, micro-batches] is spread evenly over the stages.

    A backward pass takes twice as long as a forward pass, and sending takes no time.
    """
    forward, count = work.T / (3 * pp_size), work.shape[1]
    # When each stage has finished its last pass. The outer two stand for no stage.
    done, stages = np.zeros((pp_size + 2, len(work))), np.arange(pp_size)
    forward_done, backward_done = done.copy(), done.copy()
    for tick in range(2 * (count + pp_size - 1)):  # in the order of equal micro-batches
        for first_ticks, factor, finished, source in (
            (stages, 1, forward_done, -1),
            (2 * pp_size - 1 - stages, 2, backward_done, 1),
        ):
            micros, is_between = np.divmod(tick - first_ticks, 2)
            (busy,) = np.nonzero((is_between == 0) & (micros >= 0) & (micros < count))
            start = np.maximum(done[busy + 1], finished[busy + 1 + source])
            done[busy + 1] = finished[busy + 1] = start + factor * forward[micros[busy]]
    return float(done.max())
