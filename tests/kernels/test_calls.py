"""What holds for every kernel: it releases the GIL, and survives whatever it is given."""

import contextlib
import itertools
import pickle
import sys
import threading
from functools import partial

import numpy as np
import pytest

from pipeline_data._native import kernels
from pipeline_data.rows.plan import Plan

from .support import (
    FIELDS,
    assembly_of,
    ends_in_time,
    int64,
    outputs_for,
    plan_of_windows,
    table_of,
    words_of,
    write_entry,
)

pytestmark = ends_in_time
SEQ_LEN = 43
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, BufferError)
EXTREMES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 255, 2**31 - 1, 2**32, 2**62, 2**63 - 1]
KERNELS = [
    "permute",
    "mixture_draws",
    "mixture_counts",
    "draws",
    "pieces",
    "pcg64_permutation",
    "pcg64_draws",
    "bounds",
    "steps",
    "fill",
    "read",
    "packed",
    "windows",
    "around",
    "lay_out_rows",
    "passes",
    "texts",
    "edit",
]


# Each of these makes an object of the extension and calls it, so that it looks like one function.


def draws(step, rows, start_step, first_sample, batch_size, tree, leaves, **schedule):
    intervals = ((start_step, first_sample, batch_size, tree, leaves),)
    schedule = kernels.Schedule(intervals=intervals, **schedule)
    schedule.row_numbers(step=step, rows=rows)
    schedule.draws(step=step, rows=rows)


def bounds(marks, seq_len, min_segments, **counted):
    outputs = kernels.StepOutputs(assembly_of(len(marks), seq_len, marks=marks), **counted)
    outputs.count()
    outputs.bounds(min_segments)


def steps(
    reader, firsts, first_windows, spans, step, rows, sources, tokens, marks, num_threads, owned
):
    intervals = ((0, 0, 2**20, int64([(-1, -1, 1, 1)]), int64([(0, 7, 2, 2, 1, 0)])),)
    kernel = kernels.Steps(
        kernels.Schedule(1, intervals, 3, 2**62), reader, assembly_of(0, SEQ_LEN)
    )
    filler = kernels.MiddleFiller(1, 1, 0.5, 0, 0, (1, 2, 3))
    edits = kernels.Edits((exclusion_of(int64([1])), filler, kernels.RepeatMasker(2, 2)), firsts)
    kernel.set_finder((0,), kernels.WindowFinder(first_windows, spans, SEQ_LEN, None, False))
    assembly = assembly_of(len(rows), SEQ_LEN, **outputs_for(len(rows), SEQ_LEN))
    outputs = (kernels.StepOutputs(assembly, np.ones(6, np.uint8), 1),) * 2
    kernel.fill(step, rows, None, assembly)
    kernel.read(step, rows, edits, sources, num_threads, outputs, None, None)
    kernel.read(step, rows, edits, sources, num_threads, None, tokens, marks)
    kernel.assemble(step, rows, sources, outputs, [(owned, tokens, marks)])
    kernels.count_sources(sources[0], ("one",))


def pieces(sources, numbers, **table):
    finder = kernels.WindowFinder(**table, indexes=None, ignore_boundary_targets=False)
    finder.search(sources=sources, passes=sources, numbers=numbers, marks=None).pieces()


def fill(rows, tokens, given_marks, **assembly):
    kernels.Assembly(**assembly).fill(rows=rows, tokens=tokens, marks=given_marks)


def read(table, source, row, file, offset, length, given_marks, tokens, num_threads, **assembly):
    plan = Plan(source, source, row, file, offset, length, given_marks)
    options = {"tokens": tokens, "num_threads": num_threads, "cached_first": False}
    table.read(plan, assembly=kernels.Assembly(**assembly), **options)


def finished(search, num_threads):
    search.run(fetched={}, num_threads=num_threads, cached_first=False)
    return search.pieces(), search.costs(), search.stats()


def indexes_of(table, memory):
    return kernels.Indexes(files=kernels.Files(()), table=table, memories=(memory, memory))


def packed(table, memory, first_rows, groups, seq_len, num_threads, sources, numbers, marks):
    finder = kernels.GroupFinder(indexes_of(table, memory), first_rows, groups, seq_len)
    finished(finder.search(sources, sources, numbers, marks), num_threads)


def windows(table, memory, num_threads, sources, numbers, marks, **spans):
    finder = kernels.WindowFinder(indexes=indexes_of(table, memory), **spans)
    finished(finder.search(sources, sources, numbers, marks), num_threads)


def around(table, memory, num_threads, **wanted):
    finished(indexes_of(table, memory).around(**wanted), num_threads)


def passes(bounds, stride, file_starts, seq_len, kept, multiple, num_rows, numbers, marks, wanted):
    selection = kernels.Selection(bounds, stride, file_starts, first_file=0)
    made = [kernels.WindowPass(selection, 1, seq_len, True)]
    made += [kernels.PackedPass(selection, 1, seq_len, kept, multiple, num_rows, c) for c in (0, 1)]
    for own in made:
        own.rows_of(wanted)
        zeros = np.zeros(len(marks), np.int64)
        kernels.PassFinder({(0, 0): own}, (), seq_len).search(zeros, zeros, numbers, marks).pieces()


def texts(token_starts, text_starts, leads, ids):
    kernels.TextFinder(b"abbcd", token_starts, b"bbcdab", text_starts, leads).find(ids)


def edit(tokens, marks, seq_len, listed, pieces, triples, cuts, min_count, max_period, token):
    editor = kernels.RowEditor(tokens, marks, seq_len)
    filler = kernels.MiddleFiller(1, 1, 0.5, token, token, (1, 2, token))
    editor.rearrange(editor.choose(filler, triples), 1, 2, token)
    editor.rearrange(cuts, 1, 2, 3)
    editor.apply(filler, triples)
    editor.apply(kernels.RepeatMasker(min_count, max_period), triples)
    exclusion = exclusion_of(listed)
    search = exclusion.search(pieces)
    search.run({}, 1, True)
    editor.apply(exclusion, triples, search)


def exclusion_of(listed):
    indexes = indexes_of(int64([(-1, 0, 3, 100, 0, -1, 0)]), int64([3, 50, 60]))
    return kernels.Exclusion(indexes, 0, int64([0]), listed)


@pytest.fixture
def entry(tmp_path):
    return write_entry(tmp_path / "tokens.bin", np.arange(100, dtype=np.uint16))


@pytest.fixture
def sound_call(entry):
    """Makes a kernel's function, with fresh and sound arguments for `n` items, by name."""
    table = table_of([entry], SEQ_LEN)
    functions = {"draws": draws, "pieces": pieces, "fill": fill, "read": partial(read, table)}
    functions |= {"packed": packed, "windows": windows, "around": around}
    functions |= {"passes": passes, "texts": texts, "edit": edit}
    functions |= {"bounds": bounds, "steps": partial(steps, table)}

    def make(name, n=4):
        def zeros(dtype=np.int64):
            return np.zeros(n, dtype)

        rows = np.arange(n, dtype=np.int64)
        tree = int64([(i - 1, ~(1 + i % 2), i + 1, i + 2) for i in range(n)])
        marks = np.full((n, 13), 0x11, np.uint8)
        marks[::2, -1] = 0
        assembly = {
            "num_rows": n,
            "seq_len": SEQ_LEN,
            "eot_token_id": 0,
            "bos_token_id": 0,
            "ignore_boundary_targets": True,
            "tokens": np.zeros((n, SEQ_LEN + 1), np.uint16).view(np.uint8),
            "given_marks": marks,
            **outputs_for(n, SEQ_LEN),
        }
        indexes = {
            "memory": int64([3, 3, 50, 60, 200, 201]),
            "table": int64([(-1, 0, 6, 300, 0, -1, 0)] * 2),
            "num_threads": 2,
        }
        arguments = {
            "permute": {"size": n, "key": 1, "indices": rows},
            "mixture_draws": {
                "tree": tree[:3].copy(),
                "first_sample": 5,
                "num_sources": 3,
                "sources": zeros(),
                "earlier": zeros(),
            },
            "mixture_counts": {
                "tree": tree,
                "num_samples": 100,
                "source_counts": int64([0, 0, 0]),
                "node_counts": zeros(),
            },
            "draws": {
                "rows_key": 1,
                "tree": tree[:3].copy(),
                "leaves": int64([(0, 7, 5, 9, 1, 0), (1, 8, 6, 8, 2, 0), (2, 9, 1, 1, 1, 0)]),
                "start_step": 0,
                "first_sample": 5,
                "batch_size": n,
                "num_steps": 3,
                "num_samples": 3 * n,
                "step": 1,
                "rows": rows,
            },
            "pieces": {
                "first_windows": int64([0, 5, 10]),
                "spans": int64([(0, 0, 0, 0), (5, 1, 0, 0), (10, 2, 0, 0)]),
                "seq_len": SEQ_LEN,
                "sources": rows % 3,
                "numbers": zeros(),
            },
            "pcg64_permutation": {"words": words_of(0), "table": zeros(np.int32)},
            "pcg64_draws": {
                "words": words_of(0),
                "cumulative": np.array([0.5, 1]),
                "first_draw": 5,
                "counts": int64([0, 0]),
                "choices": zeros(np.int32),
                "earlier": zeros(),
            },
            "bounds": {
                "marks": marks,
                "seq_len": SEQ_LEN,
                "columns": np.ones(6, np.uint8),
                "micro_batch_size": 1,
                "min_segments": 5,
            },
            "steps": {
                "firsts": int64([0, 3]),
                "first_windows": int64([0, 2]),
                "spans": int64([(0, 0, 0, 0), (1, 0, 50, 0)]),
                "step": 1,
                "rows": rows,
                "owned": rows.copy(),
                "sources": np.zeros((2, n), np.int64),
                "tokens": np.zeros((2 * n, SEQ_LEN + 1), np.uint16).view(np.uint8),
                "marks": np.zeros((2 * n, 13), np.uint8),
                "num_threads": 2,
            },
            "packed": {
                **indexes,
                "groups": int64(
                    [(0, 0, 0, 0, 300, 7, 1, 999, 1)]
                    + [(7 + i, 1, 1, 0, 300, 1, 0, kept, 1) for i, kept in enumerate((999, 43, 0))]
                ),
                "seq_len": SEQ_LEN,
                "first_rows": int64([0, 7]),
                "sources": zeros(),
                "numbers": rows % 10,
                "marks": marks,
            },
            "windows": {
                **indexes,
                "first_windows": int64([0, 5]),
                "spans": int64([(0, 0, 0, 0), (5, 1, 9, 1)]),
                "sources": rows % 2,
                "numbers": rows % 5,
                "seq_len": SEQ_LEN,
                "ignore_boundary_targets": True,
                "marks": marks,
            },
            "around": {
                **indexes,
                "places": rows % 2,
                "offsets": rows % 200,
                "lengths": 1 + rows % 99,
            },
            "passes": {
                "bounds": int64([0, 3, 3, 50, 60, 200, 201, 300]),
                "stride": 1,
                "file_starts": int64([0, 60]),
                "seq_len": SEQ_LEN,
                "kept": 999,
                "multiple": 1,
                "num_rows": 9,
                "numbers": rows % 6,
                "marks": marks,
                "wanted": int64([1, 2, 6]),
            },
            "edit": {
                "tokens": np.full((n, SEQ_LEN + 1), 7, np.uint16).view(np.uint8),
                "marks": np.full((n, 13), 0x80, np.uint8),
                "seq_len": SEQ_LEN,
                "listed": int64([1, 3]),
                "pieces": int64([0, 0, 2, 30, 0, 1, 0, 40, 40, 3]),
                "triples": np.column_stack([rows, rows % 9, rows % 60]).ravel(),
                "cuts": int64([1, 0, SEQ_LEN + 1, 3, 9, 0, 1, 0, 0]),
                "min_count": 3,
                "max_period": 2,
                "token": 3,
            },
            "texts": {
                "token_starts": int64([0, 2, 3, 5]),
                "text_starts": int64([0, 4, 6]),
                "leads": int64([(0, 1, 0), (1, 0, 1)]),
                "ids": (rows % 4).astype(np.uint32),
            },
            "lay_out_rows": {
                "rows": rows // 2,
                "lengths": 1 + rows % 20,
                "seq_len": SEQ_LEN,
                "marks": marks,
            },
            "fill": {**assembly, "rows": rows},
            "read": {
                **assembly,
                "source": range(n),
                "row": rows,
                "file": zeros(),
                "offset": rows % 50,
                "length": SEQ_LEN + 1 - rows % 2,
                "num_threads": 2,
            },
        }
        return functions.get(name) or getattr(kernels, name), arguments[name]

    return make


def arrays_in(arguments):
    return [key for key, argument in arguments.items() if isinstance(argument, np.ndarray)]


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
            function(**arguments)
            attempts -= 1
        return bool(has_run)
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_releases_the_gil(sound_call, name):
    assert lets_another_thread_run(*sound_call(name, 30_000), attempts=20_000)


def test_the_probe_notices_a_call_that_keeps_the_gil():
    assert not lets_another_thread_run(partial(sum, range(10_000)), {}, attempts=300)


@pytest.mark.parametrize("name", KERNELS)
def test_an_array_of_the_wrong_kind_is_refused(sound_call, name):
    function, arguments = sound_call(name)
    function(**arguments)
    for key in arrays_in(arguments):
        array = arguments[key]
        wrong = [array.astype(np.float32), array.astype(np.int16), array.astype(object)]
        wrong += [array[None], array[::-1], array.repeat(2, axis=-1)[..., ::2], array.tolist(), 3]
        if array.itemsize > 1:
            wrong.append(array.astype(array.dtype.newbyteorder()))
        for value in wrong:
            with pytest.raises(REFUSALS):
                function(**arguments | {key: value})


@pytest.mark.parametrize("name", KERNELS)
def test_a_read_only_array_is_never_written(sound_call, name):
    for key in arrays_in(sound_call(name)[1]):
        function, arguments = sound_call(name)
        before = arguments[key].copy()
        arguments[key].flags.writeable = False
        with contextlib.suppress(ValueError):
            function(**arguments)
        assert np.array_equal(arguments[key], before)


@pytest.mark.parametrize("name", KERNELS)
def test_an_array_of_any_size_is_not_overrun(sound_call, instruction_set, name):
    margin = 512
    for key in arrays_in(sound_call(name)[1]):
        sound = sound_call(name)[1][key]
        sizes = [(0, 1, size - 1, size, size + 1) for size in sound.shape]
        for shape in itertools.product(*sizes):
            function, arguments = sound_call(name)
            content = np.resize(sound, shape)
            memory = np.full(content.nbytes + 2 * margin, 0xA5, np.uint8)
            arguments[key] = memory[margin:-margin].view(sound.dtype).reshape(shape)
            arguments[key][...] = content
            with contextlib.suppress(*REFUSALS):
                function(**arguments)
            assert (memory[:margin] == 0xA5).all() and (memory[-margin:] == 0xA5).all()


@pytest.mark.parametrize("name", ["fill", "read"])
def test_misaligned_fields_and_windows_are_refused(sound_call, name):
    function, arguments = sound_call(name)
    for key in (*FIELDS, "tokens"):
        array = arguments[key]
        shifted = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
        with pytest.raises(ValueError, match="align"):
            function(**arguments | {key: shifted})


# The tests below fail by ending the process. AddressSanitizer makes them sharper.


@pytest.mark.parametrize("name", KERNELS)
def test_no_value_of_an_argument_crashes(sound_call, name):
    for key in sound_call(name)[1]:
        for value in [*EXTREMES, 2**64 - 1, 2**64, None, "1", b"1234", 2.5, object()]:
            function, arguments = sound_call(name)
            with contextlib.suppress(*REFUSALS):
                function(**arguments | {key: value})


@pytest.mark.parametrize("name", KERNELS)
def test_no_content_of_the_arrays_crashes(sound_call, name):
    rng = np.random.default_rng(0)
    for _ in range(500):
        function, arguments = sound_call(name)
        for key in rng.choice(arrays_in(arguments), rng.integers(1, 5)):
            numbers = arguments[key].reshape(-1)
            values = [np.nan, -np.inf, 2.0] if numbers.dtype.kind == "f" else EXTREMES
            numbers[rng.integers(len(numbers))] = rng.choice(values).astype(numbers.dtype)
        with contextlib.suppress(ValueError, IndexError):
            function(**arguments)


@pytest.mark.parametrize("name", KERNELS)
def test_no_overlap_of_two_arrays_crashes(sound_call, instruction_set, name):
    pairs = itertools.permutations(arrays_in(sound_call(name)[1]), 2)
    for pair, shift in itertools.product(pairs, (0, 8)):
        function, arguments = sound_call(name)
        memory = np.zeros(2048, np.uint8)
        for key, start in zip(pair, (0, shift), strict=True):
            array = arguments[key]
            arguments[key] = np.ndarray(array.shape, array.dtype, memory, start)
            arguments[key][...] = array
        with contextlib.suppress(ValueError, IndexError):
            function(**arguments)


def test_no_entry_of_a_file_table_crashes(entry):
    values = [*EXTREMES, 4, 8, 512, 513, 2**64, None, "path", b"", 2.5]
    entries = [entry._replace(**{key: value}) for key in entry._fields for value in values]
    sound = {"entries": (entry, entry), "seq_len": SEQ_LEN, "width": 2}
    calls = [sound | {"entries": (entry, wrong)} for wrong in [*entries, None, (), entry[1:]]]
    calls += [sound | {key: value} for key in sound for value in values]
    for arguments in calls:
        with contextlib.suppress(*REFUSALS, AttributeError):
            table = table_of(**arguments)
            table.read(plan_of_windows([1, 0], [0, 3], SEQ_LEN), num_threads=2)


@pytest.mark.parametrize(
    "root",
    [(2, -1, 1, 2), (-1, 3, 1, 2), (-4, -1, 1, 2), (0, 1, 0, 0), (0, 1, 3, 2), (0, 1, -1, 2)],
    ids=["cycle", "no such node", "no such source", "no weight", "left too heavy", "negative"],
)
@pytest.mark.parametrize("name", ["mixture_draws", "mixture_counts", "draws"])
def test_an_unsound_tree_is_refused(sound_call, name, root):
    function, arguments = sound_call(name, 3)
    arguments["tree"][-1] = root
    with pytest.raises(ValueError, match="unsound"):
        function(**arguments)


@pytest.mark.parametrize("name", ["draws", "pieces", "bounds", "fill", "read"])
def test_a_kernel_lets_go_of_its_arrays_also_when_it_refuses_one(sound_call, name):
    function, arguments = sound_call(name)
    keys = arrays_in(arguments)
    before = [sys.getrefcount(arguments[i]) for i in keys]
    function(**arguments)
    for key in keys:
        with pytest.raises(ValueError):
            function(**arguments | {key: arguments[key][None]})
    assert [sys.getrefcount(arguments[i]) for i in keys] == before


def test_a_block_is_aligned_from_any_start():
    block = np.zeros(128, np.uint8)
    for start in range(64):
        gap = kernels.bytes_to_cache_line(block[start:])
        assert gap < 64 and block[start + gap :].ctypes.data % 64 == 0


@pytest.mark.parametrize("row", [-1, 4, 2**32])
def test_assembly_refuses_a_row_out_of_range(sound_call, row):
    function, arguments = sound_call("fill")
    arguments["rows"][2] = row
    with pytest.raises(IndexError, match=f"row {row} is out of range"):
        function(**arguments)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="portable"):
        kernels.use_instruction_set("mmx")


def test_objects_that_hold_pointers_are_not_pickled(entry):
    intervals = ((0, 0, 1, int64([[0] * 4]), int64([[0] * 6])),)
    schedule = kernels.Schedule(rows_key=0, intervals=intervals, num_steps=1, num_samples=1)
    table = kernels.WindowFinder(int64([0]), int64([[0, 0, 0, 0]]), 1, None, False)
    indexes = indexes_of(int64([(-1, 0, 0, 9, 0, -1, 0)]), int64([]))
    for holder in (assembly_of(1, 1), schedule, table, table_of([entry]), indexes):
        with pytest.raises(TypeError):
            pickle.dumps(holder)
