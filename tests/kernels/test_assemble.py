import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from .. import oracles
from .support import OUTPUTS, UNTOUCHED, assembly_of, int64, marks_of, outputs_for

pytestmark = pytest.mark.usefixtures("instruction_set")
both_widths = pytest.mark.parametrize("dtype", [np.uint16, np.uint32])


def at_a_cache_line(array):
    block = np.empty(array.nbytes + 64, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % 64)
    moved[...] = array
    return moved


def check(windows, delimiter, opens=False, ignore=False, wanted=OUTPUTS, marks=None, is_cold=False):
    """Assemble into every other row, so that a write outside a row shows.

    `marks` is the two planes of the rows, and for each row whether its ends count.
    """
    num_rows, seq_len = len(windows), windows.shape[1] - 1
    rule = {"bos" if opens else "eot": None if delimiter == -1 else delimiter}
    ends = oracles.fields(windows, **rule, ignore_boundary_targets=True)["targets"] == -100
    no_target = ends & ignore
    if marks:
        has_ends = marks[2][:, None]
        ends, no_target = np.where(has_ends, marks[0], ends), marks[1] | no_target & ~has_ends
    expected = oracles.marked_fields(windows, ends, no_target) | {
        "marks": marks_of(ends, no_target)
    }

    outputs = outputs_for(2 * num_rows + 1, seq_len)
    if is_cold:  # only fields that start at a cache line are streamed
        outputs = {name: at_a_cache_line(array) for name, array in outputs.items()}
    rows = int64(range(2 * num_rows - 1, 0, -2))
    assembly = assembly_of(
        2 * num_rows + 1,
        seq_len,
        **{"bos_token_id" if opens else "eot_token_id": delimiter},
        ignore_boundary_targets=ignore,
        is_cold=is_cold,
        **{name: outputs[name] for name in wanted},
    )
    assembly.fill(rows=rows, tokens=windows.view(np.uint8), marks=marks and marks_of(*marks))
    for name in wanted:
        assert np.array_equal(outputs[name][rows], expected[name]), name
        assert (outputs[name][::2] == UNTOUCHED).all(), name


def test_the_worked_example_holds_for_kernel_and_oracle():
    windows = np.array([[1, 2, 9, 3, 4, 5]], np.uint16)
    by_end = oracles.fields(windows, eot=9, ignore_boundary_targets=True)
    assert [field[0].tolist() for field in by_end.values()] == [
        [1, 2, 9, 3, 4],
        [2, 9, -100, 4, 5],
        [0, 0, 0, 1, 1],
        [0, 1, 2, 0, 1],
    ]
    by_start = oracles.fields(windows, bos=9, ignore_boundary_targets=True)
    assert [field[0].tolist() for field in by_start.values()] == [
        [1, 2, 9, 3, 4],
        [2, -100, 3, 4, 5],
        [0, 0, 1, 1, 1],
        [0, 1, 0, 1, 2],
    ]
    check(windows, 9, opens=False, ignore=True)
    check(windows, 9, opens=True, ignore=True)


@both_widths
@given(
    seq_len=st.integers(1, 300) | st.sampled_from([32, 48, 64, 256]),
    is_cold=st.booleans(),
    num_rows=st.integers(0, 4),
    density=st.sampled_from([0, 0.01, 0.1, 0.5, 1]),
    opens=st.booleans(),
    ignore=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_fields_equal_the_oracle(dtype, seq_len, is_cold, num_rows, density, opens, ignore, seed):
    rng = np.random.default_rng(seed)
    top = np.iinfo(dtype).max
    windows = rng.integers(0, top, (num_rows, seq_len + 1), dtype, endpoint=True)
    delimiter = int(rng.choice([0, 7, top // 2 + 1, top]))
    windows[rng.random(windows.shape) < density] = delimiter
    check(windows, delimiter, opens, ignore, is_cold=is_cold)
    ends, no_target = rng.random((2, num_rows, seq_len)) < rng.choice([0, 0.02, 0.5, 1], (2, 1, 1))
    marks = ends, no_target, rng.random(num_rows) < 0.5
    check(windows, delimiter, opens, ignore, marks=marks, is_cold=is_cold)


@both_widths
def test_every_subset_of_fields_gives_the_same_values(dtype):
    windows = np.random.default_rng(0).integers(0, 6, (3, 110), dtype)
    windows[:, 30:70] = 1  # long stretches within a segment take another path
    marks = windows[:, 1:] == 2, windows[:, 1:] == 3, np.array([True, False, True])
    for size in range(len(OUTPUTS) + 1):
        for wanted in itertools.combinations(OUTPUTS, size):
            for opens, ignore in itertools.product([False, True], repeat=2):
                check(windows, 0, opens, ignore, wanted)
            check(windows, 0, False, True, wanted, marks)


@both_widths
@pytest.mark.parametrize("opens", [False, True])
def test_every_pattern_of_delimiters_in_twelve_tokens_is_right(dtype, opens):
    windows = (np.arange(2**12)[:, None] >> np.arange(12) & 1).astype(dtype)
    check(windows, 1, opens, ignore=True)
    check(np.tile(windows, 6), 1, opens, ignore=True)


@both_widths
def test_a_lone_delimiter_is_found_at_every_place_of_every_length(dtype):
    for seq_len in range(1, 75):
        check(np.eye(seq_len + 1, dtype=dtype), 1, opens=False, ignore=True)
        check(np.eye(seq_len + 1, dtype=dtype), 1, opens=True, ignore=True)


@pytest.mark.parametrize(
    ("dtype", "token", "delimiter"),
    [
        (np.uint16, 2**16 - 1, -1),
        (np.uint32, 2**32 - 1, -1),
        (np.uint16, 5, 2**16 + 5),
        (np.uint16, 2**16 - 1, 2**32 - 1),
    ],
)
def test_a_delimiter_is_not_matched_by_its_low_bits(dtype, token, delimiter):
    check(np.full((1, 44), token, dtype), delimiter, ignore=True)


@both_widths
def test_segments_and_positions_count_past_16_bits(dtype):
    windows = np.zeros((2, 70_004), dtype)
    windows[1] = 1
    check(windows, 1)


@both_widths
@pytest.mark.parametrize(("eot", "bos"), [(1, 2), (1, 1), (0, 2**16 + 1)])
def test_with_both_delimiters_a_segment_ends_only_between_them(dtype, eot, bos):
    windows = np.random.default_rng(0).integers(0, 3, (50, 104), dtype)
    ends = (windows[:, :-1] == eot) & (windows[:, 1:].astype(np.int64) == bos)
    outputs = outputs_for(50, 103)
    rule = {"eot_token_id": eot, "bos_token_id": bos, "ignore_boundary_targets": True}
    assembly_of(50, 103, **rule, **outputs).fill(int64(range(50)), windows.view(np.uint8), None)
    for name, field in oracles.marked_fields(windows, ends, ends).items():
        assert np.array_equal(outputs[name], field), name
