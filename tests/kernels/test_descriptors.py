"""The ring of open files."""

import contextlib
import errno
import multiprocessing
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from .support import ends_in_time, read, table_of, write_entry

pytestmark = [ends_in_time, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]
NUM_FILES, LIMIT = 300, 128


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """Token `i` of file `f` is `100 * f + i`, so a read from the wrong descriptor shows."""
    folder = tmp_path_factory.mktemp("ring")
    tokens = np.arange(100 * NUM_FILES, dtype=np.uint16).reshape(NUM_FILES, 100)
    return tuple(write_entry(folder / str(file), tokens[file]) for file in range(NUM_FILES))


def open_among(entries):
    """The descriptors that this process has of these files."""
    paths, found = {os.path.realpath(os.fsdecode(entry.path)) for entry in entries}, []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}") in paths:
                found.append(int(descriptor))
    return found


@contextlib.contextmanager
def ulimit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def descriptors_left(count):
    """Use up all but `count` descriptors, as a trainer with many sockets does."""
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


def check_reads(table, seed, *, num_files=NUM_FILES, num_rows=400, num_threads=1):
    rng = np.random.default_rng(seed)
    files, offsets = rng.integers(0, num_files, num_rows), rng.integers(0, 91, num_rows)
    failure, windows = read(table, files, offsets, seq_len=9, num_threads=num_threads)
    assert failure is None
    assert np.array_equal(windows, (100 * files + offsets)[:, None] + np.arange(10))


def test_files_are_opened_on_demand_and_closed_with_their_table(entries):
    table = table_of(entries)
    assert not open_among(entries)
    check_reads(table, 0, num_files=3)
    assert [os.get_inheritable(descriptor) for descriptor in open_among(entries)] == [False] * 3
    del table
    assert not open_among(entries)


def test_reads_wait_for_a_slow_file_system(entries):
    table = table_of(entries)
    check_reads(table, 0, num_files=1)
    assert [os.get_blocking(descriptor) for descriptor in open_among(entries)] == [True]


def test_all_tables_together_keep_a_quarter_of_the_limit(entries):
    with ulimit(LIMIT):
        tables = [table_of(entries) for _ in range(3)]
        for seed, table in enumerate(tables):
            check_reads(table, seed)
            assert len(open_among(entries)) == LIMIT // 4


def test_a_new_table_fits_the_ring_to_a_lowered_limit(entries):
    table = table_of(entries)
    check_reads(table, 0)
    assert len(open_among(entries)) > LIMIT // 4
    with ulimit(LIMIT):
        table_of(())
    assert len(open_among(entries)) <= LIMIT // 4
    check_reads(table, 1)


@pytest.mark.parametrize("num_threads", [1, 3])
def test_the_ring_gives_way_when_the_process_runs_out_of_descriptors(entries, num_threads):
    with ulimit(LIMIT):
        table = table_of(entries)
        with descriptors_left(12):
            check_reads(table, 0, num_threads=num_threads)
        assert len(open_among(entries)) < 12


def test_no_descriptor_at_all_is_an_error_that_passes(entries):
    with ulimit(LIMIT):
        table = table_of(entries)
        with descriptors_left(0):
            assert read(table, [0], [0], seq_len=9)[0] == (0, "errno", errno.EMFILE)
        check_reads(table, 0)


def test_a_file_replaced_after_it_left_the_ring_is_changed(entries, tmp_path):
    entry = write_entry(tmp_path / "replaced", np.arange(100, dtype=np.uint16))
    with ulimit(LIMIT):
        table = table_of((*entries, entry))
    assert read(table, [NUM_FILES], [0], seq_len=9)[0] is None
    (tmp_path / "new").write_bytes(bytes(200))
    (tmp_path / "new").replace(tmp_path / "replaced")
    check_reads(table, 0)
    assert read(table, [NUM_FILES], [0], seq_len=9)[0] == (0, "changed", 0)
    assert not open_among([entry])


@pytest.mark.parametrize(("ring_size", "num_files"), [(1, 3), (4, 6), (32, NUM_FILES)])
def test_no_thread_closes_a_file_that_another_reads(entries, ring_size, num_files):
    def work(seed):
        # Other tables come and go, and move files out of the ring.
        mine = table if seed % 3 else tables.pop()
        check_reads(mine, seed, num_files=num_files, num_rows=2000, num_threads=3)

    with ulimit(4 * ring_size):
        tables = [table_of(entries) for _ in range(9)]
    table = tables.pop()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))
    assert len(open_among(entries)) <= ring_size
    table = None
    assert not open_among(entries)


def test_a_child_forked_amid_reads_can_read(entries):
    with ulimit(16):
        table = table_of(entries)
    is_done = threading.Event()

    def keep_reading():
        while not is_done.is_set():
            check_reads(table, 0, num_rows=3000, num_threads=2)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(keep_reading)
        try:
            for seed in range(10):
                child = multiprocessing.get_context("fork").Process(
                    target=check_reads, args=(table, seed)
                )
                child.start()
                child.join(30)
                exit_code = child.exitcode
                child.kill()
                assert exit_code == 0
        finally:
            is_done.set()
        reading.result()
