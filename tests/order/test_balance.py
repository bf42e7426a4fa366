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
