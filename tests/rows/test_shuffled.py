"""Sources with shuffle="documents", beside docs/order.md and what must hold for any lengths."""

import itertools
import multiprocessing
import pickle
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline_data import Phase, PipelineLoader, Source, StateError
from pipeline_data.rows import shuffled
from tests.corpora import stream_of, write_megatron, write_raw
from tests.specification import documents_of, packed_fields
from tools.specification import ORDER

LENGTHS = st.lists(st.integers(0, 9) | st.integers(0, 40), min_size=1, max_size=25)
FILES = st.lists(LENGTHS.map(lambda lengths: [3, *lengths]), min_size=1, max_size=3)
PACKINGS = [
    {"packing": "best_fit"},
    {"packing": "whole", "overlong": "split"},
    {"packing": "whole", "overlong": "truncate", "pad_to_multiple": 4},
    {"packing": "whole", "overlong": "drop"},
]


def source_of(folder, files, *, is_masked=False, **options):
    """Each token is one more than its place among all."""
    first = 1
    for number, lengths in enumerate(files):
        tokens = first + np.arange(sum(lengths))
        path = write_megatron(folder / str(number), tokens, "int32", lengths=lengths)
        if is_masked:
            write_raw(f"{path}.loss", tokens % 3 > 0, "uint8")
        first += len(tokens)
    return Source("a", folder, shuffle="documents", **options)


def passes_of(source, seq_len, **options):
    """A stream with a pass in each step."""
    num_rows = stream_of(source, seq_len=seq_len, **options).num_windows["a"]
    return stream_of(source, seq_len=seq_len, global_batch_size=num_rows, **options)


def fields_of(batch):
    rows = zip(*(getattr(batch, name).tolist() for name in batch.fields), strict=True)
    return sorted(map(list, rows))


@given(FILES, st.sampled_from(PACKINGS), st.sampled_from([4, 12, 16]), st.integers(0, 9))
def test_packed_rows_are_those_of_the_specification(
    tmp_path_factory, files, options, seq_len, step
):
    source = source_of(tmp_path_factory.mktemp("a"), files, is_masked=True, **options)
    documents = documents_of([*itertools.chain(*files)])
    tokens, multiple = 1 + np.arange(documents[-1][1]), source.pad_to_multiple
    rows = ORDER.shuffled_rows(
        documents, 5, "a", step, seq_len, source.packing, source.overlong, multiple
    )
    ends, mask = {end for _, end in documents}, tokens % 3 > 0
    expected = [packed_fields(row, tokens, ends, seq_len, multiple, mask) for row in rows]
    batch = passes_of(source, seq_len, seed=5).batch(step)
    assert fields_of(batch) == sorted([*fields.values()] for fields in expected)
    if source.overlong in (None, "split"):
        assert sorted(batch.input_ids[batch.input_ids > 0]) == tokens.tolist()
    if source.packing == "whole":
        pieces = set(itertools.chain(*rows))
        assert all((a, b - a) in pieces for a, b in documents if 0 < b - a <= seq_len)


@given(FILES, st.integers(1, 12), st.integers(1, 3), st.integers(0, 9), st.booleans())
def test_windows_are_those_of_the_specification(
    tmp_path_factory, files, seq_len, unit_rows, step, ignores
):
    documents, unit = documents_of([*itertools.chain(*files)]), seq_len * unit_rows
    assume(documents[-1][1] > unit)
    source = source_of(tmp_path_factory.mktemp("a"), files, is_masked=True)
    stream = passes_of(source, seq_len, max_seq_len=unit, ignore_boundary_targets=ignores)
    expected = []
    for row in 1 + np.array(ORDER.shuffled_windows(documents, 0, "a", step, seq_len, unit)):
        ends = np.isin(row[:-1], [end for _, end in documents])
        targets = np.where((row[1:] % 3 == 0) | (ends & ignores), -100, row[1:])
        segments = np.cumsum(ends) - ends
        positions = np.arange(seq_len) - np.searchsorted(segments, segments)
        expected.append([field.tolist() for field in (row[:-1], targets, segments, positions)])
    batch = stream.batch(step)
    assert fields_of(batch) == sorted(expected)
    assert len(np.unique(batch.input_ids)) == batch.input_ids.size >= documents[-1][1] - unit


@given(FILES, st.integers(1, 12), st.booleans(), st.integers(0, 2**32))
def test_no_held_out_document_is_trained_on(tmp_path_factory, files, num_tokens, selects, seed):
    documents = documents_of([*itertools.chain(*files)])
    assume(num_tokens < documents[-1][1])
    random, whole = np.random.default_rng(seed), {n for n, (a, b) in enumerate(documents) if a < b}
    select = random.permutation(len(documents))[: 1 + 2 * len(documents) // 3] if selects else None
    chosen = whole if select is None else whole & set(select.tolist())
    held_out = set(ORDER.held_out(documents, num_tokens))
    assume(chosen & held_out and chosen - held_out)
    options = {"validation_tokens": num_tokens, "select": select, **PACKINGS[1]}
    source = source_of(tmp_path_factory.mktemp("a"), files, **options)
    for split, expected in [("train", chosen - held_out), ("validation", chosen & held_out)]:
        stream = passes_of(source, 8, split=split, seed=seed)
        assert set(stream.documents(0).document.tolist()) == expected
        inputs = stream.batch(0).input_ids
        assert sorted(inputs[inputs > 0]) == [
            t + 1 for n in sorted(expected) for t in range(*documents[n])
        ]


def log_normal(median, count, most=2**20):
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(median), 1, count))
    return np.minimum(lengths, most).astype(int).tolist()


@pytest.mark.slow
def test_chats_seldom_meet_again_and_leave_little_padding(tmp_path):
    lengths = log_normal(300, 30_000, 4096)
    stream = passes_of(source_of(tmp_path, [lengths], packing="whole"), 4096)

    def pairs(step):
        found = stream.documents(step)
        rows = np.split(found.document, np.flatnonzero(np.diff(found.row)) + 1)
        return {pair for row in rows for pair in itertools.combinations(sorted(row), 2)}

    assert len(pairs(0) & pairs(1)) < 0.02 * len(pairs(0))
    assert sum(lengths) > 0.99 * 4096 * stream.num_windows["a"]


@pytest.mark.slow
def test_best_fit_cuts_few_documents_of_the_web(tmp_path):
    lengths = log_normal(550, 30_000)
    stream = passes_of(source_of(tmp_path, [lengths], packing="best_fit"), 4096)
    pieces = Counter(stream.documents(0).document.tolist())
    assert np.mean([pieces[n] > 1 for n, length in enumerate(lengths) if length <= 4096]) < 0.01


def test_a_pass_that_takes_more_rows_tries_other_keys_and_then_a_fixed_one(tmp_path, monkeypatch):
    lengths = np.random.default_rng(3).integers(1, 9, 40).tolist()
    source = source_of(tmp_path, [lengths], packing="whole")
    made, make = [], shuffled.ShuffledWhole.packed
    monkeypatch.setattr(
        shuffled.ShuffledWhole,
        "packed",
        lambda self, key, num_rows: made.append(key) or make(self, key, num_rows * (len(made) > 8)),
    )
    stream = passes_of(source, 16)
    made.clear()
    rows = stream.rows.of(0, 16)
    assert rows.make_pass(6).num_rows == rows.num_rows
    keys = [(0, "a", "documents", 6, attempt) for attempt in range(8)]
    assert made == [*map(ORDER.hashed, [*keys, ("count", 2)])]


@pytest.mark.parametrize("options", [{}, *PACKINGS[:2]])
def test_a_resume_is_exact_with_phases_and_balance(tmp_path, options):
    source = source_of(tmp_path, [log_normal(5, 90), log_normal(9, 40)], is_masked=True, **options)
    phases = [Phase(3, seq_len=8), Phase(5, skip_steps=2), Phase(9, seq_len=32)]
    stream = stream_of(source, seq_len=16, global_batch_size=24, phases=phases)
    state = stream.state_at(4)
    again = pickle.loads(pickle.dumps(stream))
    with PipelineLoader(again, micro_batch_size=3, balance=True, end_step=14) as loader:
        loader.load_state_dict(state)
        batches = list(loader)
    assert [batch.step for batch in batches] == [*range(4, 14)]
    for batch in batches:
        assert np.array_equal(batch.targets, stream.batch(batch.step).targets[batch.rows])
    with pytest.raises(StateError, match="had the shuffle 'documents' and now has 'rows'"):
        changed = replace(source, shuffle="rows", boundaries="delimiter")
        stream_of(changed, seq_len=16, phases=phases, allow="cut_chats").resume_step(state)


def test_the_next_pass_is_made_in_the_background_and_a_fork_does_not_wait_for_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(shuffled, "_MANY_DOCUMENTS", 10)
    source = source_of(tmp_path, [[5] * 64 + [1]])
    expected = stream_of(source).batch(10).input_ids.tolist()
    makers, go_on, make = {}, threading.Event(), shuffled.ShuffledWindows.make_pass

    def watched(self, pass_index):
        makers[pass_index] = threading.current_thread().name
        assert makers[pass_index] == "MainThread" or go_on.wait(30)
        return make(self, pass_index)

    monkeypatch.setattr(shuffled.ShuffledWindows, "make_pass", watched)
    stream = stream_of(source)  # ten steps a pass
    stream.batch(4)
    assert makers == {0: "MainThread"}
    stream.batch(5)
    check = lambda: np.testing.assert_array_equal(stream.batch(10).input_ids, expected)  # noqa: E731
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(30)
    go_on.set()
    check()
    assert (child.exitcode, makers[1]) == (0, "pipeline_data pass")
