"""What holds for every kernel: it releases the GIL, and survives whatever it is given."""

import contextlib
import itertools
import pickle
import sys
import threading

import numpy as np
import pytest

from pipeline_data._native import kernels

from .support import ends_in_time, int64, outputs_for, words_of, write_entry

pytestmark = ends_in_time
SEQ_LEN = 43
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, BufferError)
EXTREMES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 255, 2**31 - 1, 2**32, 2**62, 2**63 - 1]
KERNELS = [
    "permute",
    "mixture_draws",
    "mixture_counts",
    "locate",
    "pcg64_permutation",
    "pcg64_draws",
    "segment_bounds",
    "fill",
    "read",
]


def locate(
    sources, files, seq_len, key, tree, carried, first_sample, size, start, stop, total, *call
):
    stretches = ((start, first_sample, size, tree, carried),)
    kernels.Order(sources, files, seq_len, key, stretches, stop, total).locate(*call)


def fill(*arguments):
    kernels.Assembly(*arguments[:10]).fill(*arguments[10:])


@pytest.fixture
def entry(tmp_path):
    return write_entry(tmp_path / "tokens.bin", np.arange(100, dtype=np.uint16))


@pytest.fixture
def sound_call(entry):
    """Makes a kernel's function, with fresh and sound arguments for `n` items."""
    table = kernels.FileTable((entry,), SEQ_LEN, 2)

    def read(*arguments):
        table.read(*arguments[10:13], kernels.Assembly(*arguments[:10]), arguments[13], False)

    def make(name, n=4):
        def zeros():
            return np.zeros(n, np.int64)

        rows = np.arange(n, dtype=np.int64)
        tree = int64([(i - 1, ~(1 + i % 2), i + 1, i + 2) for i in range(n)])
        sources, files = int64([(7, 0, 5), (8, 5, 5), (9, 10, 1)]), int64([(0, 0), (5, 0), (10, 0)])
        step = [SEQ_LEN, 1, tree[:3].copy(), int64([0, 0, 0]), 5, n]
        assembly = [n, SEQ_LEN, 0, False, True, *outputs_for(n, SEQ_LEN).values()]
        windows = np.zeros((n, SEQ_LEN + 1), np.uint16).view(np.uint8)
        ends = np.full((n, 6), 0x11, np.uint8)
        small = np.zeros(n, np.int32)
        arguments = {
            "permute": [n, 1, rows],
            "mixture_draws": [tree[:3].copy(), 5, 3, zeros(), zeros()],
            "mixture_counts": [tree, 100, int64([0, 0, 0]), zeros()],
            "locate": [sources, files, *step, 0, 3, 3 * n, 1, range(n)],
            "pcg64_permutation": [words_of(0), small],
            "pcg64_draws": [words_of(0), np.array([0.5, 1]), 5, int64([0, 0]), small, zeros()],
            "segment_bounds": [ends, np.ones(SEQ_LEN, np.uint8), 1, np.zeros((n, 5), np.int32)],
            "fill": [*assembly, windows, rows],
            "read": [*assembly, zeros(), rows % 50, windows, 2],
        }
        function = {"locate": locate, "fill": fill, "read": read}.get(name) or getattr(
            kernels, name
        )
        return function, arguments[name]

    return make


def arrays_in(arguments):
    return [i for i, argument in enumerate(arguments) if isinstance(argument, np.ndarray)]


def replaced(arguments, index, value):
    return [*arguments[:index], value, *arguments[index + 1 :]]


def lets_another_thread_run(function, arguments, attempts):
    """With switching off, the other thread can get the GIL only if `function` releases it."""
    gate, has_run = threading.Lock(), []
    gate.acquire()
    thread = threading.Thread(target=lambda: has_run.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        gate.release()
        while attempts and not has_run:
            function(*arguments)
            attempts -= 1
        return bool(has_run)
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_releases_the_gil(sound_call, name):
    assert lets_another_thread_run(*sound_call(name, 10_000), attempts=20_000)


def test_the_probe_notices_a_call_that_keeps_the_gil():
    assert not lets_another_thread_run(sum, [range(10_000)], attempts=300)


@pytest.mark.parametrize("name", KERNELS)
def test_an_array_of_the_wrong_kind_is_refused(sound_call, name):
    function, arguments = sound_call(name)
    function(*arguments)
    for index in arrays_in(arguments):
        array = arguments[index]
        wrong = [array.astype(np.float32), array.astype(np.int16), array.astype(object)]
        wrong += [array[None], array[::-1], array.repeat(2, axis=-1)[..., ::2], array.tolist(), 3]
        if array.itemsize > 1:
            wrong.append(array.astype(array.dtype.newbyteorder()))
        for value in wrong:
            with pytest.raises(REFUSALS):
                function(*replaced(arguments, index, value))


@pytest.mark.parametrize("name", KERNELS)
def test_a_read_only_array_is_never_written(sound_call, name):
    for index in arrays_in(sound_call(name)[1]):
        function, arguments = sound_call(name)
        before = arguments[index].copy()
        arguments[index].flags.writeable = False
        with contextlib.suppress(ValueError):
            function(*arguments)
        assert np.array_equal(arguments[index], before)


@pytest.mark.parametrize("name", KERNELS)
def test_an_array_of_any_size_is_not_overrun(sound_call, instruction_set, name):
    margin = 512
    for index in arrays_in(sound_call(name)[1]):
        sound = sound_call(name)[1][index]
        sizes = [(0, 1, size - 1, size, size + 1) for size in sound.shape]
        for shape in itertools.product(*sizes):
            function, arguments = sound_call(name)
            content = np.resize(sound, shape)
            memory = np.full(content.nbytes + 2 * margin, 0xA5, np.uint8)
            arguments[index] = memory[margin:-margin].view(sound.dtype).reshape(shape)
            arguments[index][...] = content
            with contextlib.suppress(*REFUSALS):
                function(*arguments)
            assert (memory[:margin] == 0xA5).all() and (memory[-margin:] == 0xA5).all()


@pytest.mark.parametrize("name", ["fill", "read"])
def test_misaligned_fields_and_windows_are_refused(sound_call, name):
    function, arguments = sound_call(name)
    for index in (5, 6, 7, 8, -2):
        array = arguments[index]
        shifted = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
        with pytest.raises(ValueError, match="align"):
            function(*replaced(arguments, index % len(arguments), shifted))


# The tests below fail by ending the process. AddressSanitizer makes them sharper.


@pytest.mark.parametrize("name", KERNELS)
def test_no_value_of_an_argument_crashes(sound_call, name):
    for index in range(len(sound_call(name)[1])):
        for value in [*EXTREMES, 2**64 - 1, 2**64, None, "1", b"1234", 2.5, object()]:
            function, arguments = sound_call(name)
            with contextlib.suppress(*REFUSALS):
                function(*replaced(arguments, index, value))


@pytest.mark.parametrize("name", KERNELS)
def test_no_content_of_the_arrays_crashes(sound_call, name):
    rng = np.random.default_rng(0)
    for _ in range(500):
        function, arguments = sound_call(name)
        for index in rng.choice(arrays_in(arguments), rng.integers(1, 5)):
            numbers = arguments[index].reshape(-1)
            values = [np.nan, -np.inf, 2.0] if numbers.dtype.kind == "f" else EXTREMES
            numbers[rng.integers(len(numbers))] = rng.choice(values).astype(numbers.dtype)
        with contextlib.suppress(ValueError, IndexError):
            function(*arguments)


@pytest.mark.parametrize("name", KERNELS)
def test_no_overlap_of_two_arrays_crashes(sound_call, instruction_set, name):
    pairs = itertools.permutations(arrays_in(sound_call(name)[1]), 2)
    for pair, shift in itertools.product(pairs, (0, 8)):
        function, arguments = sound_call(name)
        memory = np.zeros(2048, np.uint8)
        for index, start in zip(pair, (0, shift), strict=True):
            array = arguments[index]
            arguments[index] = np.ndarray(array.shape, array.dtype, memory, start)
            arguments[index][...] = array
        with contextlib.suppress(ValueError, IndexError):
            function(*arguments)


def test_no_entry_of_a_file_table_crashes(entry):
    values = [*EXTREMES, 4, 8, 512, 513, 2**64, None, "path", b"", 2.5]
    entries = [replaced(entry, i, value) for i in range(len(entry)) for value in values]
    calls = [((entry, wrong), SEQ_LEN, 2) for wrong in [*entries, None, (), entry[1:], entry * 2]]
    calls += [replaced([(entry, entry), SEQ_LEN, 2], i, v) for i in range(3) for v in values]
    for arguments in calls:
        with contextlib.suppress(*REFUSALS):
            kernels.FileTable(*arguments).read(int64([1, 0]), int64([0, 3]), None, None, 2, True)


@pytest.mark.parametrize(
    "root",
    [(2, -1, 1, 2), (-1, 3, 1, 2), (-4, -1, 1, 2), (0, 1, 0, 0), (0, 1, 3, 2), (0, 1, -1, 2)],
    ids=["cycle", "no such node", "no such source", "no weight", "left too heavy", "negative"],
)
@pytest.mark.parametrize(
    ("name", "index"), [("mixture_draws", 0), ("mixture_counts", 0), ("locate", 4)]
)
def test_an_unsound_tree_is_refused(sound_call, name, index, root):
    function, arguments = sound_call(name, 3)
    arguments[index][-1] = root
    with pytest.raises(ValueError, match="unsound"):
        function(*arguments)


@pytest.mark.parametrize("name", ["locate", "segment_bounds", "fill", "read"])
def test_a_kernel_lets_go_of_its_arrays_also_when_it_refuses_one(sound_call, name):
    function, arguments = sound_call(name)
    indices = arrays_in(arguments)
    before = [sys.getrefcount(arguments[i]) for i in indices]
    function(*arguments)
    for index in indices:
        with pytest.raises(ValueError):
            function(*replaced(arguments, index, arguments[index][None]))
    assert [sys.getrefcount(arguments[i]) for i in indices] == before


def test_a_block_is_aligned_from_any_start():
    block = np.zeros(128, np.uint8)
    for start in range(64):
        gap = kernels.bytes_to_cache_line(block[start:])
        assert gap < 64 and block[start + gap :].ctypes.data % 64 == 0


@pytest.mark.parametrize("row", [-1, 4, 2**32])
def test_assembly_refuses_a_row_out_of_range(sound_call, row):
    function, arguments = sound_call("fill")
    arguments[-1][2] = row
    with pytest.raises(IndexError, match=f"row {row} is out of range"):
        function(*arguments)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="portable"):
        kernels.use_instruction_set("mmx")


def test_objects_that_hold_pointers_are_not_pickled(entry):
    assembly = kernels.Assembly(1, 1, -1, False, False, *[None] * 5)
    order = kernels.Order(
        int64([[0] * 3]), int64([[0] * 2]), 1, 0, ((0, 0, 1, int64([[0] * 4]), int64([0])),), 1, 1
    )
    for holder in (assembly, order, kernels.FileTable((entry,), 1, 2)):
        with pytest.raises(TypeError):
            pickle.dumps(holder)
