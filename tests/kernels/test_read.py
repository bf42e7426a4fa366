import errno
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_data._native import kernels

from .. import oracles
from .support import (
    assembly_of,
    ends_in_time,
    evict,
    marks_of,
    outputs_for,
    plan_of,
    plan_of_windows,
    read,
    table_of,
    write_entry,
)

pytestmark = ends_in_time
DTYPES = ["u1", "i1", *(order + kind + size for order in "<>" for kind in "ui" for size in "248")]
TOKENS = np.arange(1000, dtype=np.uint16)


def limit_of(dtype, width):
    return min(np.iinfo(dtype).max + 1, 256**width)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokens.bin"


@pytest.fixture
def table(path):
    """Of one file, in which a token is its own position."""
    return table_of((write_entry(path, TOKENS),))


@pytest.mark.parametrize("width", [2, 4])
def test_files_of_all_types_give_their_windows_and_fields(tmp_path, instruction_set, width):
    rng = np.random.default_rng(width)
    runs, entries = [], []
    for i, dtype in enumerate(DTYPES):
        limit = limit_of(dtype, width)
        runs.append(rng.choice([0, limit - 1, *rng.integers(0, limit, 9)], 200))
        tokens = runs[-1].astype(dtype)
        entries.append(write_entry(tmp_path / str(i), tokens, header=b"h" * i, id_limit=limit))
    runs.append(np.zeros(200, np.int64))  # file -1

    @settings(max_examples=25)
    @given(st.integers(1, 199), st.sampled_from([1, 2, 3, 7]), st.booleans())
    def check(seq_len, num_threads, keeps_windows):
        rng = np.random.default_rng(seq_len)
        files = rng.permutation(np.arange(-1, len(DTYPES)).repeat(2))
        offsets = rng.choice([0, rng.integers(200 - seq_len), 199 - seq_len], len(files))
        expected = np.array(
            [runs[file][at : at + seq_len + 1] for file, at in zip(files, offsets, strict=True)]
        )
        windows = np.ones(expected.shape, f"u{width}")
        outputs = outputs_for(len(files), seq_len)
        assembly = assembly_of(
            len(files), seq_len, eot_token_id=0, ignore_boundary_targets=True, **outputs
        )
        kept = windows.view(np.uint8) if keeps_windows else None
        table = table_of(tuple(entries), seq_len, width)
        plan = plan_of_windows(files, offsets, seq_len)
        options = {"num_threads": num_threads, "cached_first": False}
        assert table.read(plan, assembly=assembly, tokens=kept, **options) is None
        assert not keeps_windows or np.array_equal(windows, expected)
        for name, field in oracles.fields(expected, eot=0, ignore_boundary_targets=True).items():
            assert np.array_equal(outputs[name], field), name

    check()


@given(
    lengths=st.lists(st.lists(st.integers(0, 3), max_size=3), max_size=6),
    num_threads=st.integers(1, 4),
    seed=st.integers(0, 2**32),
)
def test_a_row_is_its_pieces_end_to_end_and_then_zeros(tmp_path, lengths, num_threads, seed):
    rng = np.random.default_rng(seed)
    runs = [TOKENS.astype(dtype) + 1 for dtype in ("<u2", ">u4", "<i8")]
    table = table_of([write_entry(tmp_path / str(i), run) for i, run in enumerate(runs)])
    pieces = [
        (row, rng.integers(3), rng.integers(990), length)
        for row, own in enumerate(lengths)
        for length in own
    ]
    expected, fetched = [[] for _ in lengths], {}
    for _, file, offset, length in pieces:
        if rng.random() < 0.5:  # other tokens, which the file does not have there
            other = np.full(length, 7777, runs[file].dtype)
            fetched[int(file), int(offset) * other.itemsize, other.nbytes] = other.tobytes()
    for row, file, offset, length in pieces:
        tokens = runs[file][offset : offset + length]
        is_fetched = (file, offset * tokens.itemsize, tokens.nbytes) in fetched
        expected[row] += [7777] * length if is_fetched else tokens.tolist()
    expected = np.reshape([(row + [0] * 10)[:10] for row in expected], (-1, 10))
    ends, no_target = rng.random((2, len(lengths), 9)) < 0.3

    plan = plan_of(len(lengths), *np.reshape(pieces, (-1, 4)).T, marks_of(ends, no_target))
    outputs = outputs_for(len(lengths), 9)
    assembly = assembly_of(len(lengths), 9, **outputs)
    options = {"fetched": fetched, "num_threads": num_threads, "cached_first": False}
    assert table.read(plan, assembly=assembly, **options) is None
    for name, field in oracles.marked_fields(expected, ends, no_target).items():
        assert np.array_equal(outputs[name], field), name


@pytest.mark.parametrize("lengths", [[11, 0], [10, 1], [4, 7], [3, -1]])
def test_pieces_that_overfill_their_row_are_refused(table, lengths):
    with pytest.raises(IndexError, match="do not fit in their row"):
        table.read(plan_of(1, [0, 0], [0, 0], [0, 0], lengths), assembly=assembly_of(1, 9))


@pytest.mark.parametrize("rows", [[1, 0], [-1, 0], [0, 2]])
def test_pieces_out_of_the_order_of_their_rows_are_refused(table, rows):
    with pytest.raises(ValueError, match="order of their rows"):
        table.read(plan_of(2, rows, [0, 0], [0, 0], [1, 1]))


@pytest.mark.parametrize("data", [None, bytes(19), bytearray(20), bytes(21)])
def test_a_file_without_a_path_is_missed_unless_its_very_bytes_are_fetched(path, data):
    table = table_of([write_entry(path, TOKENS)._replace(path=None)])
    plan = plan_of_windows([0], [5], 9)
    assert table.read(plan, fetched={(0, 10, 20): data}) == (0, "no path", 0, 0, 0)
    assert table.read(plan, fetched={(0, 10, 20): bytes(20)}) is None


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_bad_id_is_reported_with_its_place(path, instruction_set, dtype, width):
    info = np.iinfo(dtype)
    for limit in (100, limit_of(dtype, width)):
        for bad in (limit, info.max, info.min, -1, 2**16 + 1, 2**32 + 1):
            if 0 <= bad < limit or not info.min <= bad <= info.max:
                continue
            tokens = np.full(200, limit - 1, dtype)
            tokens[[130, 140]] = bad
            table = table_of((write_entry(path, tokens, id_limit=limit),), 70, width)
            for offset in (60, 99, 129):
                failure, _ = read(table, [0, 0], [59, offset], seq_len=70, width=width)
                assert failure == (1, "id", 130 - offset)


@pytest.mark.parametrize("delimiter", ["eot_token_id", "bos_token_id"])
@pytest.mark.parametrize("seq_len", [5, 64, 70])
@pytest.mark.parametrize(("dtype", "bad"), [("u2", 100), ("i2", -1), ("u4", 100), ("i4", -1)])
def test_assembly_finds_a_bad_id_at_every_place_of_its_window_and_no_other(
    path, instruction_set, dtype, bad, seq_len, delimiter
):
    tokens = np.full(200, 99, dtype)
    tokens[100] = bad
    table = table_of((write_entry(path, tokens, id_limit=100),), seq_len, tokens.itemsize)
    for outputs in (outputs_for(1, seq_len), {}):
        assembly = assembly_of(1, seq_len, **{delimiter: 0}, **outputs)
        for place in range(-1, seq_len + 2):
            failure = table.read(plan_of_windows([0], [100 - place], seq_len), assembly=assembly)
            assert failure == ((0, "id", place, 0, 0) if 0 <= place <= seq_len else None)


@pytest.mark.parametrize("num_threads", [1, 2, 5, 300, 2**31 - 1])
def test_any_number_of_threads_reads_every_row(table, num_threads):
    offsets = np.arange(301) * 3
    failure, windows = read(table, [0] * 301, offsets, seq_len=9, num_threads=num_threads)
    assert failure is None
    assert np.array_equal(windows, offsets[:, None] + np.arange(10))


@pytest.mark.parametrize("cached_first", [False, True])
@pytest.mark.parametrize("num_threads", [1, 2, 4, 12])
def test_the_first_row_that_fails_is_reported_whatever_the_threads(path, num_threads, cached_first):
    table = table_of((write_entry(path, TOKENS, id_limit=500),))
    for row in range(12):
        offsets = [0] * row + [495] + [600] * (11 - row)
        plan = plan_of_windows([0] * 12, offsets, 9)
        failure = table.read(plan, num_threads=num_threads, cached_first=cached_first)
        assert failure == (row, "id", 5, 0, row)


def test_no_rows_are_no_failure(table):
    assert read(table, [], [], seq_len=9)[0] is None


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot empty the page cache")
@pytest.mark.parametrize("num_threads", [1, 7])
@pytest.mark.parametrize("cached_bytes", [0, 2**18, 2**20 + 2**19])
def test_windows_that_are_partly_cached_or_not_at_all_are_read_whole(
    path, num_threads, cached_bytes
):
    tokens = np.arange(2**19, dtype=np.uint32)
    table = table_of((write_entry(path, tokens, id_limit=2**32),), 1500, 4)
    evict(path)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), cached_bytes, 0)
    offsets = np.arange(300) * 1500
    # Each window is two pieces, so that a miss can come in the middle of a row.
    starts, lengths = np.add.outer(offsets, [0, 1100]).ravel(), [1100, 401] * 300
    plan = plan_of(300, np.arange(300).repeat(2), [0] * 600, starts, lengths)
    windows = np.zeros((300, 1501), np.uint32)
    assert table.read(plan, tokens=windows.view(np.uint8), num_threads=num_threads) is None
    assert np.array_equal(windows, offsets[:, None] + np.arange(1501))


def test_a_window_past_2_to_the_32_tokens_is_read(path):
    entry = write_entry(path, np.zeros(64, np.uint8))
    try:
        with path.open("r+b") as file:
            file.seek(2**32 + 5)
            file.write(bytes(range(10)))
        table = table_of([entry._replace(size_bytes=2**32 + 15)])
        failure, windows = read(table, [0], [2**32 + 5], seq_len=9)
    finally:
        path.unlink()
    assert (failure, windows.tolist()) == (None, [list(range(10))])


@pytest.mark.parametrize(
    ("file", "offset"), [(1, 0), (-2, 0), (2**32, 0), (0, -1), (0, 991), (0, 2**63 - 1)]
)
def test_a_place_with_no_window_is_an_index_error(table, file, offset):
    with pytest.raises(IndexError, match=f"10 tokens at {offset} are not in file {file}"):
        read(table, [0, file], [990, offset], seq_len=9)


@pytest.mark.parametrize("size_bytes", [0, 1000, 1019])
def test_a_file_truncated_while_open_is_short(path, table, size_bytes):
    assert read(table, [0], [500], seq_len=9)[0] is None
    os.truncate(path, size_bytes)
    assert read(table, [-1, 0], [0, 500], seq_len=9)[0] == (0, "short", 0)


@pytest.mark.parametrize(
    "tokens",
    [
        TOKENS[:-1],
        np.append(TOKENS, TOKENS[:1]),
        np.where(TOKENS == 63, 0, TOKENS),
        TOKENS[[1, 0, *range(2, 1000)]],
    ],
    ids=["shorter", "longer", "one token", "two swapped"],
)
def test_a_file_that_differs_when_opened_is_changed_until_it_is_restored(path, table, tokens):
    path.write_bytes(tokens.astype(np.uint16).tobytes())
    for _ in range(2):
        assert read(table, [0], [500], seq_len=9)[0] == (0, "changed", 0)
    path.write_bytes(TOKENS.tobytes())
    assert read(table, [0], [500], seq_len=9)[0] is None


def test_a_missing_file_gives_its_errno(path, table):
    path.unlink()
    assert read(table, [0], [0], seq_len=9)[0] == (0, "errno", errno.ENOENT)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_pipe_or_a_folder_in_a_files_place_fails_and_does_not_hang(path, table, make):
    path.unlink()
    make(path)
    assert read(table, [0], [0], seq_len=9)[0] == (0, "changed", 0)


def test_a_path_is_not_cut_at_a_nul(path):
    entry = write_entry(path, TOKENS)
    with pytest.raises(ValueError, match="NUL"):
        table_of([entry._replace(path=entry.path + b"\0.other")])


def test_an_assembly_of_another_shape_is_refused(table):
    for num_rows, seq_len in [(1, 9), (2, 8)]:
        assembly = assembly_of(num_rows, seq_len, **outputs_for(num_rows, seq_len))
        with pytest.raises(ValueError, match="these rows and this seq_len"):
            table.read(plan_of_windows([0, 0], [0, 0], 9), assembly=assembly)


@given(st.binary(max_size=512))
def test_the_checksum_equals_its_plain_statement(data):
    terms = (oracles.mix(oracles.GAMMA * (256 * i + byte)) for i, byte in enumerate(data))
    assert kernels.checksum(data) == sum(terms) % 2**64
