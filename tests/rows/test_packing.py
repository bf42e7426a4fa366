"""Rows of whole documents, against the program in docs/order.md."""

import hashlib
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_data import RecipeError, Source
from tests.corpora import stream_of, write_megatron
from tests.specification import documents_of, packed_fields, rows_of
from tools.specification import ORDER


@st.composite
def corpora(draw):
    """A seq_len, and the lengths of the documents in each of some files."""
    seq_len = draw(st.sampled_from([2, 3, 4, 6, 12, 70]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kinds = {
        "one token": lambda n: [1] * n,
        "exactly a row": lambda n: [seq_len] * n,
        "all equal": lambda n: [int(rng.integers(1, seq_len + 2))] * n,
        "far longer": lambda n: rng.integers(1, 400 * seq_len, 1 + n // 200).tolist(),
        "with empty ones": lambda n: [1, *rng.integers(0, 2 * seq_len, n).tolist()],
        "log-normal": lambda n: (
            np.ceil(rng.lognormal(np.log(seq_len / 3), 1, n)).astype(int).tolist()
        ),
    }
    counts = st.sampled_from([1, 2, 7, 600, 1300] if seq_len < 70 else [1, 2, 7, 200])
    files = draw(st.lists(st.tuples(st.sampled_from(list(kinds)), counts), min_size=1, max_size=2))
    return seq_len, [kinds[kind](count) for kind, count in files]


def packed_stream(folder, files, seq_len, global_batch_size=None, **options):
    """Token `i` of each file is `i + 1`. By default a step is one pass."""
    paths = [
        write_megatron(folder / str(n), 1 + np.arange(sum(lengths)), "int32", lengths=lengths)
        for n, lengths in enumerate(files)
    ]
    source, settings = Source("a", paths, **options), {"seq_len": seq_len, "allow": "same_tokens"}
    size = global_batch_size or stream_of(source, **settings).num_windows["a"]
    return stream_of(source, **settings, global_batch_size=size)


def check_pass(stream, files, packing, overlong=None, multiple=1):
    seq_len, rows = stream.recipe.seq_len, rows_of(stream, 1)
    expected = [
        (file, pieces)
        for file, lengths in enumerate(files)
        for pieces in ORDER.packed_rows(
            documents_of(lengths), sum(lengths), seq_len, packing, overlong, multiple
        )
    ]
    for row in range(0, len(rows), 1 + len(rows) // 20):
        assert rows[row][:2] == expected[ORDER.place(stream.recipe, {"a": len(rows)}, 1, row)[1]]
    assert sorted(row[:2] for row in rows) == sorted(expected)
    ends = [set(np.cumsum(lengths).tolist()) for lengths in files]
    for file, pieces, fields in rows:
        assert pieces, "no row is empty"
        assert fields == packed_fields(pieces, range(1, 2**31), ends[file], seq_len, multiple)
    return rows


def inputs_of(rows):
    return Counter(
        (file, token) for file, _, fields in rows for token in fields["input_ids"] if token
    )


def every_token(files):
    return Counter((n, 1 + at) for n, lengths in enumerate(files) for at in range(sum(lengths)))


@pytest.mark.slow
@settings(max_examples=30)
@given(corpora())
def test_best_fit_gives_every_token_once_with_its_right_target(tmp_path, corpus):
    seq_len, files = corpus
    stream = packed_stream(tmp_path, files, seq_len, packing="best_fit")
    assert inputs_of(check_pass(stream, files, "best_fit")) == every_token(files)


@pytest.mark.slow
@settings(max_examples=30)
@given(corpora(), st.sampled_from(["split", "truncate", "drop"]), st.sampled_from([1, 2]))
def test_whole_cuts_no_document_that_fits(tmp_path, corpus, overlong, multiple):
    seq_len, files = corpus
    files[0].append(1)  # so that something is left if the long ones are dropped
    multiple = 1 if seq_len % multiple else multiple
    options = {"packing": "whole", "overlong": overlong, "pad_to_multiple": multiple}
    rows = check_pass(packed_stream(tmp_path, files, seq_len, **options), files, *options.values())
    pieces = {(file, *piece) for file, own, _ in rows for piece in own}
    for file, lengths in enumerate(files):
        for start, end in documents_of(lengths):
            assert ((file, start, end - start) in pieces) == (0 < end - start <= seq_len)
    assert inputs_of(rows) == every_token(files) or overlong != "split"


def test_a_worked_example(tmp_path):
    stream = packed_stream(
        tmp_path, [[3, 9, 2]], 8, packing="whole", overlong="split", pad_to_multiple=2
    )
    (*_, first), (*_, second) = sorted(rows_of(stream, 0), key=lambda row: row[1])
    assert first == {
        "input_ids": [1, 2, 3, 0, 13, 14, 12, 0],
        "targets": [2, 3, -100, -100, 14, -100, -100, -100],
        "segment_ids": [0, 0, 0, 0, 1, 1, 2, 2],
        "position_ids": [0, 1, 2, 3, 0, 1, 0, 1],
    }
    assert (second["input_ids"], second["targets"]) == ([*range(4, 12)], [*range(5, 13)])


@pytest.mark.parametrize(
    ("options", "num_rows", "digest"),
    [
        ({"packing": "best_fit"}, 1540, "3873292fb3fa2922"),
        ({"packing": "whole", "overlong": "split"}, 1538, "e9c17789637aa402"),
        (
            {"packing": "whole", "overlong": "truncate", "pad_to_multiple": 8},
            1560,
            "d1f441ea8182d36e",
        ),
        ({"packing": "whole", "overlong": "drop"}, 1019, "a3ed3cfc04ad3c5f"),
    ],
)
def test_the_order_of_packed_rows_never_changes(tmp_path, options, num_rows, digest):
    lengths = [1 + n * n * 7919 % 1009 % (17 + n % 5 * 23) for n in range(3000)]
    stream = packed_stream(tmp_path, [lengths, lengths[:40]], 64, global_batch_size=50, **options)
    pieces = np.hstack([stream.pieces(step) for step in (*range(40), 10**9)]).astype("<i8")
    found = stream.num_windows["a"], hashlib.sha256(pieces.tobytes()).hexdigest()[:16]
    assert found == (num_rows, digest)


@pytest.mark.parametrize("shape", ["even", "short then long", "one giant", "many empty"])
def test_rows_are_found_in_a_large_and_uneven_index(tmp_path, shape):
    """Here interpolation misses, so the search needs its probes and its bisection."""
    count = 400_000
    lengths = {
        "even": np.random.default_rng(0).integers(1, 9, count),
        "short then long": np.r_[np.ones(count, int), np.full(2000, 900)],
        "one giant": np.r_[np.ones(count // 2, int), 3_000_000, np.ones(count // 2, int)],
        "many empty": np.r_[np.full(900, 7), np.zeros(count, int), np.full(900, 7)],
    }[shape]
    path = write_megatron(
        tmp_path / "a", np.ones(lengths.sum(), np.uint8), "uint8", lengths=lengths
    )
    stream = stream_of(Source("a", path, boundaries="index"), seq_len=16, global_batch_size=3000)
    is_end = np.zeros(lengths.sum() + 1, bool)
    is_end[np.cumsum(lengths)] = True
    expected = is_end[stream.locate(0).offset[:, None] + np.arange(1, 16)]
    assert np.array_equal(np.diff(stream.batch(0).segment_ids), expected)


def test_sources_of_all_packings_mix_and_survive_a_pickle(tmp_path):
    lengths = [3, 8, 1, 5, 20, 2] * 9
    path = write_megatron(tmp_path / "a", 1 + np.arange(sum(lengths)), lengths=lengths)
    sources = [
        Source("windows", path),
        Source("indexed", path, boundaries="index"),
        Source("best", path, packing="best_fit"),
        Source("whole", path, packing="whole", overlong="split", pad_to_multiple=4),
    ]
    mixed = pickle.loads(pickle.dumps(stream_of(*sources, seq_len=8, global_batch_size=1)))
    size = sum(mixed.num_windows.values())
    rows = rows_of(stream_of(*sources, seq_len=8, global_batch_size=size), 0)
    assert sorted(map(str, rows)) == sorted(str(rows_of(mixed, step)[0]) for step in range(size))
    for number, source in enumerate(sources):
        alone = stream_of(source, seq_len=8, global_batch_size=mixed.num_windows[source.name])
        own = sorted(str(row[1:]) for row in rows if row[0] == number)
        assert own == sorted(str(row[1:]) for row in rows_of(alone, 0))


@pytest.mark.parametrize("packing", ["best_fit", "whole"])
def test_validation_starts_at_the_start_of_a_document(tmp_path, packing):
    path = write_megatron(tmp_path / "a", 1 + np.arange(40), lengths=[5] * 8)
    source = Source("a", path, packing=packing, validation_tokens=12)
    train = stream_of(source, seq_len=5, global_batch_size=5)
    validation = stream_of(source, seq_len=5, split="validation")
    assert sorted(train.batch(0).input_ids.flat) == [*range(1, 26)]
    assert sorted(validation.batch(0).input_ids.flat) == [0] * 25 + [*range(26, 41)]
    assert validation.pieces(0).length.tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("seq_len", "options", "message"),
    [
        (4, {"packing": "whole"}, "2 documents longer than the seq_len, 4.*overlong"),
        (1, {"packing": "best_fit"}, "needs a seq_len from 2"),
        (9, {"packing": "whole", "pad_to_multiple": 2}, "must divide the seq_len"),
        (2, {"packing": "whole", "overlong": "drop"}, "no document of at most 2 tokens"),
        (9, {"packing": "best_fit", "overlong": "drop"}, 'only packing="whole" takes'),
        (9, {"pad_to_multiple": 3}, 'only packing="whole" takes'),
        (9, {"packing": "bestfit"}, "Did you mean 'best_fit'"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, seq_len, options, message):
    with pytest.raises(RecipeError, match=message):
        packed_stream(tmp_path, [[3, 5, 4, 9]], seq_len, **options)
