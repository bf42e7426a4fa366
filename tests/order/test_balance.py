import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data.order import balance


def test_the_worked_example():
    assert balance.deal(np.array([9, 1, 5, 5]), 2).tolist() == [[0, 1], [2, 3]]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 2**32), st.sampled_from([1, 3, 2**34]))
def test_a_deal_has_every_row_once_costliest_first_and_nearly_equal_sums(dp_size, each, seed, most):
    costs = np.random.default_rng(seed).integers(1, most + 1, dp_size * each)
    rows_by_rank = balance.deal(costs, dp_size)
    assert rows_by_rank.shape == (dp_size, each) and sorted(rows_by_rank.flat) == [
        *range(len(costs))
    ]
    assert (np.diff(costs[rows_by_rank]) <= 0).all()
    assert np.ptp(costs[rows_by_rank].sum(axis=1)) <= np.ptp(costs)


def test_a_swap_mends_what_dealing_costliest_first_leaves():
    costs = np.array([8, 7, 6, 5, 4, 0])  # costliest first gives 8 5 4 and 7 6 0
    assert balance.slowest(costs, balance.deal(costs, 2)) == 15


def plain_deal(costs, dp_size):
    each, order = len(costs) // dp_size, np.argsort(-costs, kind="stable")
    costs, ranks = costs[order].tolist(), [[] for _ in range(dp_size)]

    def load(rows):
        return sum(costs[row] for row in rows)

    for row in range(len(costs)):
        min((rows for rows in ranks if len(rows) < each), key=load).append(row)
    for _ in range(32):
        slowest, swaps = max(ranks, key=load), []
        for rows in ranks:
            lead = load(slowest) - load(rows)
            for row in rows:
                fit = [own for own in slowest if costs[own] >= costs[row] + lead // 2]
                moved = costs[partner := max(fit, default=slowest[0])] - costs[row]
                swaps.append((min(moved, lead - moved), rows, row, partner))
        gain, rows, row, partner = max(swaps, key=lambda swap: swap[0])
        if gain > 0:
            rows[:], slowest[:] = (
                sorted({*rows} ^ {row, partner}),
                sorted({*slowest} ^ {row, partner}),
            )
    return order[ranks]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 2**32), st.sampled_from([3, 2**16]))
def test_the_kernel_deals_as_plain_python_does(dp_size, each, seed, most):
    costs = np.random.default_rng(seed).integers(1, most, dp_size * each)
    assert balance.deal(costs, dp_size).tolist() == plain_deal(costs, dp_size).tolist()


def test_a_pipeline_gets_even_micro_batches_with_the_cheapest_at_both_ends():
    rows, costs = np.arange(8)[::-1], np.arange(8)
    assert balance.for_pipeline(rows, costs, 1, 3).tolist() == [0, 2, 4, 5, 6, 7, 3, 1]
    assert balance.for_pipeline(rows, costs, 2, 3).reshape(4, 2).sum(axis=1).tolist() == [7] * 4
    assert balance.for_pipeline(rows, costs, 2, 1).tolist() == rows.tolist()


def test_the_time_of_a_pipeline():
    assert balance.pipeline_time(np.full((2, 16), 12.0), 4) == (16 + 3) * 3
    assert balance.pipeline_time(np.array([[3.0, 9], [6, 3]]), 1) == 12
    # The first stage runs 1 and 3 forward, and waits until 13 for the last backward pass, of 6.
    assert balance.pipeline_time(np.array([[6.0, 18]]), 2) == 19
