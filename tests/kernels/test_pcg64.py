import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline_data._native import kernels

from .support import words_of

seeds = st.integers(0, 2**70)
weight_lists = st.lists(st.just(0.0) | st.floats(1e-3, 1e3), min_size=1, max_size=40).filter(any)
needs_numpy_2 = pytest.mark.skipif(
    not np.__version__.startswith("2."), reason="only NumPy 2's methods define the order"
)


def permutation(seed, n):
    table = np.empty(n, np.int32)
    kernels.pcg64_permutation(words_of(seed), table)
    return table.tolist()


def plain_permutation(seed, n):
    def halves(stream):
        while True:
            yield from reversed(divmod(stream.random_raw(), 2**32))

    table, stream = list(range(n)), halves(np.random.PCG64(seed))
    for i in range(n - 1, 0, -1):
        partner = next(j for half in stream if (j := half % 2 ** i.bit_length()) <= i)
        table[i], table[partner] = table[partner], table[i]
    return table


def cumulative_of(weights):
    cumulative = np.cumsum(np.array(weights) / np.sum(weights))
    return cumulative / cumulative[-1]


def uniforms(seed, first_draw, count):
    raw = np.random.PCG64(seed).advance(first_draw).random_raw(count)
    return (raw >> np.uint64(11)) * 2.0**-53


def draws(seed, cumulative, first_draw, count, counts=None):
    counts = np.zeros(len(cumulative), np.int64) if counts is None else counts
    choices, earlier = np.empty(count, np.int32), np.empty(count, np.int64)
    kernels.pcg64_draws(words_of(seed), cumulative, first_draw, counts, choices, earlier)
    return choices.tolist(), earlier.tolist()


@given(seeds, st.integers(0, 600))
@example(0, 0)
@example(0, 1)
@example(1, 256)
@example(1, 257)
def test_a_table_is_fisher_yates_over_the_raw_stream(seed, n):
    assert permutation(seed, n) == plain_permutation(seed, n)


@needs_numpy_2
@pytest.mark.parametrize("n", [0, 1, 2, 3, 1000, 2**16, 2**16 + 1, 300_001])
def test_a_table_is_numpys_permutation(n):
    assert permutation(2234, n) == np.random.default_rng(2234).permutation(n).tolist()


@given(seeds, weight_lists, st.integers(0, 2**64 - 1))
@example(0, [0.0, 1.0, 0.0, 0.0, 1.0, 0.0], 2**64 - 1)
def test_draws_search_the_raw_stream_from_any_place(seed, weights, first_draw):
    cumulative = cumulative_of(weights)
    expected = np.searchsorted(cumulative, uniforms(seed, first_draw, 100), "right").tolist()
    choices, earlier = draws(seed, cumulative, first_draw, 100)
    assert choices == expected
    assert earlier == [expected[:i].count(choice) for i, choice in enumerate(expected)]


@needs_numpy_2
@given(seeds, weight_lists)
def test_draws_are_numpys_choice(seed, weights):
    shares = np.array(weights) / np.sum(weights)
    expected = np.random.default_rng(seed).choice(len(weights), 500, p=shares)
    assert draws(seed, cumulative_of(weights), 0, 500)[0] == expected.tolist()


def test_a_draw_exactly_on_a_boundary_goes_to_the_right():
    (uniform,) = uniforms(3, 0, 1)
    assert draws(3, np.array([uniform, 1.0]), 0, 1)[0] == [1]
    assert draws(3, np.array([np.nextafter(uniform, 1), 1.0]), 0, 1)[0] == [0]


def test_draws_in_two_parts_equal_draws_in_one():
    cumulative, counts = cumulative_of([3, 1, 2]), np.zeros(3, np.int64)
    first, second = draws(5, cumulative, 0, 37, counts), draws(5, cumulative, 37, 63, counts)
    choices, earlier = draws(5, cumulative, 0, 100)
    assert (first[0] + second[0], first[1] + second[1]) == (choices, earlier)
    assert counts.tolist() == np.bincount(choices).tolist()
