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
def test_rows_are_drawn_and_their_windows_found_as_the_oracles_say(
    sources, first_sample, num_samples, rows
):
    weights = {f"s{i}": weight for i, (weight, _, _) in enumerate(sources)}
    source_table, first_windows, spans, files_of, total = [], [], [], [], 0
    for name, (_, counts, _) in zip(weights, sources, strict=True):
        source_table.append((oracles.key_of((SEED, name)), sum(counts)))
        first_windows.append(total)
        files_of.append(list(enumerate(counts, len(spans))))
        for count in counts:
            spans.append((total, len(spans), 3 * len(spans)))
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

    tree, table = Mixture(weights).tree, np.array(source_table, np.uint64).view(np.int64)
    ones, carried = [1] * len(sources), [carried for _, _, carried in sources]
    leaves = np.column_stack([range(len(sources)), table, table[:, 1], ones, carried])
    # Step 2 is the one that is asked for, and the last. It may be short of samples.
    last = (2, first_sample, max(23, num_samples), tree, leaves)
    schedule = kernels.Schedule(
        rows_key=oracles.key_of(SEED),
        intervals=((0, 0, 1, tree, leaves + 1), last),
        num_steps=3,
        num_samples=first_sample + num_samples,
    )
    spans = np.column_stack([int64(spans), [-1] * len(spans)])
    windows = kernels.WindowFinder(int64(first_windows), spans, SEQ_LEN, None, False)
    source, pass_index, number = draws = np.array(schedule.draws(step=2, rows=int64(rows)))
    is_drawn = source >= 0
    row, file, offset, length, _ = windows.search(*draws[:, is_drawn].copy(), None).pieces()
    places = np.array([source, number, number, pass_index])  # -1 throughout where nothing is drawn
    places[1:3, is_drawn] = file, offset
    assert places.T.tolist() == [plainly(row) for row in rows]
    assert (list(row), list(length)) == ([*range(len(file))], [SEQ_LEN + 1] * len(file))


@pytest.fixture
def schedule():
    """Five steps of eight rows."""
    interval = (0, 0, 8, Mixture({"a": 1}).tree, int64([(0, 1, 40, 40, 1, 0)]))
    return kernels.Schedule(rows_key=1, intervals=(interval,), num_steps=5, num_samples=40)


@pytest.mark.parametrize("rows", [slice(2, 8), range(3), range(5, 2), slice(8, 8, 1)])
def test_a_run_of_rows_is_the_list_of_them(schedule, rows):
    listed = list(range(8)[rows.start : rows.stop])
    assert schedule.row_numbers(4, rows).tolist() == listed
    assert schedule.row_numbers(4, listed).tolist() == listed
    assert schedule.row_numbers(4, None).tolist() == [*range(8)]


def test_what_is_unusual_or_out_of_range_is_left_to_the_caller(schedule):
    for step in (-1, 5, 2**64, True, 1.0, np.int64(1), None):
        assert schedule.row_numbers(step, None) is None
    runs = [
        slice(0, 9),
        slice(-1, 3),
        slice(None, 3),
        slice(0, 4, 2),
        slice(0, 4, 1.0),
        range(2**70),
    ]
    for rows in (*runs, [8], [-1], [True], [1.0], [2**64], (1,), int64([1]), 1):
        assert schedule.row_numbers(0, rows) is None
