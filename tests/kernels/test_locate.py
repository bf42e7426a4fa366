import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data._native import kernels
from pipeline_data.order.mixture import Mixture

from .. import oracles
from .support import int64

SEED, SEQ_LEN = 11, 7
window_counts = st.lists(st.integers(0, 5) | st.integers(0, 2**40), min_size=1, max_size=5).filter(
    any
)


@given(
    sources=st.lists(
        st.tuples(st.integers(0, 9), window_counts, st.integers(0, 1000)), min_size=1, max_size=4
    ).filter(lambda sources: any(weight for weight, _, _ in sources)),
    first_sample=st.integers(0, 100) | st.integers(0, 2**62),
    num_samples=st.integers(1, 20) | st.integers(1, 10**6),
    rows=st.lists(st.integers(0, 22), max_size=8),
)
def test_rows_are_located_as_the_oracles_say(sources, first_sample, num_samples, rows):
    weights = {f"s{i}": weight for i, (weight, _, _) in enumerate(sources)}
    source_table, file_table, files_of, total = [], [], [], 0
    for name, (_, counts, _) in zip(weights, sources, strict=True):
        source_table.append((oracles.key_of((SEED, name)), total, sum(counts)))
        files_of.append(list(enumerate(counts, len(file_table))))
        for count in counts:
            file_table.append((total, 3 * len(file_table)))
            total += count

    def plainly(row):
        if row >= num_samples:
            return [-1] * 4
        sample = first_sample + oracles.permuted(num_samples, (SEED, first_sample), row)
        name, earlier = oracles.mixture_draw(weights, sample)
        source = list(weights).index(name)
        _, counts, carried = sources[source]
        pass_index, index = divmod(earlier + carried, sum(counts))
        window = oracles.permuted(sum(counts), (SEED, name, pass_index), index)
        for file, count in files_of[source]:
            if window < count:
                return [source, file, 3 * file + window * SEQ_LEN, pass_index]
            window -= count
        raise AssertionError("the window is in no file")

    tree, carried = Mixture(weights).tree, int64([carried for _, _, carried in sources])
    # Step 2 is the one that is asked for, and the last. It may be short of samples.
    order = kernels.Order(
        np.array(source_table, np.uint64).view(np.int64),
        int64(file_table),
        SEQ_LEN,
        oracles.key_of(SEED),
        ((0, 0, 1, tree, carried + 1), (2, first_sample, max(23, num_samples), tree, carried)),
        3,
        first_sample + num_samples,
    )
    places = order.locate(2, rows)
    assert np.transpose(places).tolist() == [plainly(row) for row in rows]


@pytest.fixture
def order():
    """Five steps of eight rows."""
    stretch = (0, 0, 8, Mixture({"a": 1}).tree, int64([0]))
    return kernels.Order(int64([(1, 0, 40)]), int64([(0, 0)]), SEQ_LEN, 1, (stretch,), 5, 40)


@pytest.mark.parametrize("rows", [slice(2, 8), range(3), range(5, 2), slice(8, 8, 1)])
def test_a_run_of_rows_is_the_list_of_them(order, rows):
    listed = list(range(8)[rows.start : rows.stop])
    assert order.locate(4, rows) == order.locate(4, listed)
    assert order.locate(4, rows)[2].tolist() == [order.locate(4, None)[2][row] for row in listed]


def test_what_is_unusual_or_out_of_range_is_left_to_the_caller(order):
    for step in (-1, 5, 2**64, True, 1.0, np.int64(1), None):
        assert order.locate(step, None) is None
    runs = [
        slice(0, 9),
        slice(-1, 3),
        slice(None, 3),
        slice(0, 4, 2),
        slice(0, 4, 1.0),
        range(2**70),
    ]
    for rows in (*runs, [8], [-1], [True], [1.0], [2**64], (1,), int64([1]), 1):
        assert order.locate(0, rows) is None
