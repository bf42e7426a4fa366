import enum
import functools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data.order.permutation import Permutation, hash_key

from .. import oracles

integers = st.integers(-(2**70), 2**70)
keys = integers | st.lists(integers | st.text("a0-é語", max_size=5), max_size=4).map(tuple)
sizes = st.integers(1, 63).flatmap(lambda bits: st.integers(2 ** (bits - 1), 2**bits - 1))


@pytest.mark.parametrize(
    ("n", "key", "start"),
    [
        (10, 0, [2, 1, 6, 5, 4, 9, 8, 3, 7, 0]),
        (257, (), [120, 234, 86, 124, 188, 136]),
        (1000, (7, "web", 3), [591, 597, 889, 550, 165, 661]),
        (10**12, (-1, 2**64, "é"), [81399656332, 435801136523, 330566647386]),
        (2**63 - 1, 1, [6961338479951132236, 2495312000206251986]),
    ],
)
def test_the_order_that_checkpoints_rely_on_never_changes(n, key, start):
    assert Permutation(n, key)[: len(start)].tolist() == start


@given(sizes, keys, st.data())
def test_entries_equal_the_oracle(n, key, data):
    indices = [0, n - 1, data.draw(st.integers(0, n - 1))]
    assert hash_key(key) == oracles.key_of(key)
    assert Permutation(n, key)[indices].tolist() == [oracles.permuted(n, key, i) for i in indices]


@pytest.mark.parametrize("bits", range(18))
def test_it_is_a_bijection_around_every_power_of_two(bits):
    for n in (2**bits - 1, 2**bits, 2**bits + 1):
        assert np.array_equal(np.sort(Permutation(n, bits)[:]), np.arange(n))


def test_keys_that_look_alike_differ():
    alike = [(), 0, (0, 0), 1, "1", -1, "-1", 2**64 - 1, 2**64, (1, 2), (2, 1), (0, 3), (3, 0)]
    alike += ["", "ab", ("a", "b"), ("ab", ""), "\udc80", "\udc81"]
    assert len({hash_key(key) for key in alike}) == len(alike)


def test_a_key_counts_by_its_value_not_by_its_type():
    names = enum.Enum("Names", {"WEB": "web"}, type=str)
    assert hash_key(7) == hash_key((7,)) == hash_key(np.uint8(7))
    assert hash_key((np.int64(-1), names.WEB)) == hash_key((-1, "web"))


def test_all_ways_of_reading_agree():
    permutation = Permutation(5000, (1, "a"))
    whole = permutation[:]
    assert (len(permutation), whole.dtype) == (5000, np.int64)
    assert list(permutation) == whole.tolist()
    assert type(permutation[np.int32(17)]) is int and permutation[17] == whole[17]
    assert np.array_equal(pickle.loads(pickle.dumps(permutation))[:], whole)
    grid = np.arange(12).reshape(3, 4)
    for indices in ([], [4, 4], range(3), grid, grid.T, grid.astype(">u2"), grid.astype(np.uint64)):
        assert np.array_equal(permutation[indices], whole[indices])
    assert np.array_equal(grid.ravel(), np.arange(12))


@given(st.slices(20))
def test_a_slice_is_that_of_a_list(part):
    permutation = Permutation(20, 3)
    assert permutation[part].tolist() == list(permutation)[part]


@pytest.mark.parametrize("step", [2**61 + 1, -(2**61) - 1, 2**63, 10**30, -(10**30)])
def test_a_long_stride_is_exact(step):
    permutation = Permutation(2**63 - 1, 3)
    assert permutation[::step].tolist() == [permutation[i] for i in range(2**63 - 1)[::step]]


@pytest.mark.parametrize("bad", [-1, 10, 2**63, 2**64 - 1])
def test_an_index_out_of_range_is_named(bad):
    for index in (bad, [bad]):
        with pytest.raises(IndexError, match=f" {bad}"):
            Permutation(10, 0)[index]


@pytest.mark.parametrize("index", [2.0, True, "1", None, [0.5], [True, False]])
def test_an_index_that_is_no_integer_is_refused(index):
    with pytest.raises(TypeError, match="integer"):
        Permutation(10, 0)[index]


@pytest.mark.parametrize(
    ("n", "key", "error"),
    [(-1, 0, ValueError), (2**63, 0, ValueError), (2.0, 0, TypeError)]
    + [(5, key, TypeError) for key in (None, 1.0, True, [1], b"a", ((1,),))],
)
def test_a_bad_size_or_key_is_refused(n, key, error):
    with pytest.raises(error, match="must be"):
        Permutation(n, key)


# Each statistic takes orders [keys, n] and gives about a standard normal for true shuffles.


def chi_square(counts):
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return (statistic - freedom) / math.sqrt(2 * freedom)


def frequency_of_orders(orders):
    n = orders.shape[1]
    _, counts = np.unique(orders @ n ** np.arange(n), return_counts=True)
    return chi_square(np.pad(counts, (0, math.factorial(n) - len(counts))))


def places(orders):
    return chi_square(np.bincount(orders[:, 0], minlength=orders.shape[1]))


def gaps(orders):
    """The worst of the strides that change one bit of an index."""
    n = orders.shape[1]
    scores = []
    for stride in 2 ** np.arange((n // 2).bit_length()):
        steps = (orders[:, stride:] - orders[:, :-stride]) % n
        scores.append(chi_square(np.bincount(steps.ravel(), minlength=n)[1:]))
    return max(scores, key=abs)


def neighbour_correlation(orders):
    """By its spread over keys, since correlations of both signs would cancel in a mean."""
    n = orders.shape[1]
    centred = (orders - (n - 1) / 2) / np.arange(n).std()
    scores = (centred[:, 1:] * centred[:, :-1]).sum(axis=1) / math.sqrt(n)
    return ((scores**2).mean() - 1) * math.sqrt(len(orders) / 2)


def parity(orders):
    n = orders.shape[1]
    least_in_cycle, jump = np.broadcast_to(np.arange(n), orders.shape), orders
    for _ in range(n.bit_length()):
        least_in_cycle = np.minimum(least_in_cycle, np.take_along_axis(least_in_cycle, jump, 1))
        jump = np.take_along_axis(jump, jump, 1)
    num_cycles = (least_in_cycle == np.arange(n)).sum(axis=1)
    return (2 * (num_cycles % 2) - 1).sum() / math.sqrt(len(orders))


def agreement_of_passes(orders):
    """Two true shuffles agree in one place on average."""
    agreements = (orders[1:] == orders[:-1]).sum(axis=1)
    return (agreements.mean() - 1) * math.sqrt(len(agreements))


@functools.lru_cache(maxsize=1)
def keyed(n, num_keys):
    return np.array([Permutation(n, (0, pass_index))[:] for pass_index in range(num_keys)])


def true_shuffles(n, num_keys):
    return np.random.default_rng(0).random((num_keys, n)).argsort(axis=1)


def feistel(n, num_keys, *, rounds=12, min_bits=8, combine=np.add, shared_keys=1):
    """A network with perfect round functions, to be weakened in one way at a time."""
    bits = max(min_bits, (n - 1).bit_length())
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    rng = np.random.default_rng(0)
    high, low = np.divmod(np.tile(np.arange(2**bits), (num_keys // shared_keys, 1)), lows)
    for _ in range(rounds // 2):
        functions = rng.integers(0, highs, (2, len(low), highs))
        high = combine(high, np.take_along_axis(functions[0], low, 1)) % highs
        low = combine(low, np.take_along_axis(functions[1], high, 1)) % lows
    network = high * lows + low
    orders = network[:, :n]
    while (orders >= n).any():
        orders = np.where(orders < n, orders, np.take_along_axis(network, orders, 1))
    return orders.repeat(shared_keys, axis=0)


THRESHOLD = 4.5


@pytest.mark.parametrize("shuffles", [keyed, true_shuffles])
@pytest.mark.parametrize("num_keys", [3000, pytest.param(60_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("n", [3, 4, 5])
def test_all_orders_of_a_few_items_are_equally_frequent(n, num_keys, shuffles):
    assert abs(frequency_of_orders(shuffles(n, num_keys))) < THRESHOLD


@pytest.mark.parametrize("shuffles", [keyed, true_shuffles])
@pytest.mark.parametrize(
    "n", [100, 256, *(pytest.param(n, marks=pytest.mark.slow) for n in (257, 512, 1000, 4096))]
)
def test_it_looks_like_a_true_shuffle(n, shuffles):
    for statistic in (places, gaps, neighbour_correlation, parity, agreement_of_passes):
        assert abs(statistic(shuffles(n, 1000))) < THRESHOLD, statistic.__name__


@pytest.mark.parametrize(
    ("statistic", "n", "num_keys", "weakness"),
    [
        (frequency_of_orders, 5, 3000, {"min_bits": 2, "rounds": 4}),
        (frequency_of_orders, 4, 3000, {"min_bits": 2, "rounds": 2}),
        (places, 256, 1000, {"shared_keys": 2}),
        (gaps, 256, 1000, {"rounds": 4}),
        (neighbour_correlation, 256, 1000, {"rounds": 2}),
        (parity, 256, 1000, {"combine": np.bitwise_xor}),
        (agreement_of_passes, 256, 1000, {"shared_keys": 2}),
    ],
)
def test_a_weaker_network_fails_these_statistics(statistic, n, num_keys, weakness):
    assert abs(statistic(feistel(n, num_keys, **weakness))) > THRESHOLD


@pytest.mark.parametrize("n", [250_000_000, 2**40, 2**62 + 2**61])
def test_a_stretch_of_a_huge_order_is_spread_evenly(n):
    entries = Permutation(n, 0)[n // 2 : n // 2 + 50_000]
    for bins in (entries % 16, entries // (n // 16)):
        assert abs(chi_square(np.bincount(16 * bins[::2] + bins[1::2], minlength=256))) < THRESHOLD
