from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import Batch, Phase, RecipeError, Source, TokenStream
from tests import oracles
from tests.corpora import counting_source, documents, first_tokens, stream_of, write_npy, write_raw

FIELDS = ("input_ids", "targets", "segment_ids", "position_ids")


@pytest.fixture
def stream(tmp_path):
    return stream_of(counting_source(tmp_path, "a", [41, 3, 30]), eot_token_id=7)


@pytest.mark.parametrize(
    ("options", "targets", "segment_ids", "position_ids"),
    [
        ({}, [2, 9, 3, 4, 5], [0, 0, 0, 0, 0], [0, 1, 2, 3, 4]),
        ({"eot_token_id": 9}, [2, 9, -100, 4, 5], [0, 0, 0, 1, 1], [0, 1, 2, 0, 1]),
        ({"bos_token_id": 9}, [2, -100, 3, 4, 5], [0, 0, 1, 1, 1], [0, 1, 0, 1, 2]),
        ({"bos_token_id": 1}, [2, 9, 3, 4, 5], [0, 0, 0, 0, 0], [0, 1, 2, 3, 4]),
    ],
)
def test_the_fields_of_one_window(tmp_path, options, targets, segment_ids, position_ids):
    source = Source("a", write_npy(tmp_path / "a", [1, 2, 9, 3, 4, 5]))
    batch = stream_of(source, seq_len=5, ignore_boundary_targets=bool(options), **options).batch(
        0, [0]
    )
    expected = [[1, 2, 9, 3, 4], targets, segment_ids, position_ids]
    assert [getattr(batch, name)[0].tolist() for name in FIELDS] == expected
    assert [getattr(batch, name).dtype for name in FIELDS] == ["int64", "int64", "int32", "int64"]


@given(
    dtypes=st.lists(
        st.sampled_from(["u1", "i1", "<u2", ">i2", "<u4", ">u4", "<i8"]), min_size=1, max_size=3
    ),
    seq_len=st.integers(1, 40),
    delimiter=st.sampled_from(["eot", "bos"]),
    ignore=st.booleans(),
    step=st.integers(0, 10**12),
)
def test_a_batch_is_the_windows_that_locate_names(
    tmp_path, dtypes, seq_len, delimiter, ignore, step
):
    tokens = [documents(100 + 7 * number, number) for number in range(len(dtypes))]
    paths = [write_npy(tmp_path / str(n), tokens[n], dtype) for n, dtype in enumerate(dtypes)]
    options = {f"{delimiter}_token_id": 0, "ignore_boundary_targets": ignore}
    stream = stream_of(Source("a", paths), seq_len=seq_len, **options)
    where, batch = stream.locate(step), stream.batch(step)
    windows = [
        tokens[f][o : o + seq_len + 1] for f, o in zip(where.file, where.offset, strict=True)
    ]
    expected = oracles.fields(windows, **{delimiter: 0}, ignore_boundary_targets=ignore)
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(batch, name), expected[name])


def test_each_window_comes_once_a_pass_and_each_pass_has_a_new_order(tmp_path):
    stream = stream_of(counting_source(tmp_path, "a", [41, 3, 0, 32]), global_batch_size=1)
    windows = [*range(0, 40, 4), *range(44, 72, 4)]
    passes = [first_tokens(stream, range(17 * n, 17 * n + 17)) for n in range(4)]
    assert all(sorted(order) == windows for order in passes)
    assert len({tuple(order) for order in passes}) == 4
    assert [stream.locate(step).pass_index[0] for step in (0, 16, 17, 34)] == [0, 0, 1, 2]


def test_without_weights_the_first_samples_are_every_window_once(tmp_path):
    lengths = {"a": 4 * 7 + 1, "b": 4 * 30 + 2, "c": 4 * 3 + 1}
    sources = [counting_source(tmp_path, n, [lengths[n]], 1000 * i) for i, n in enumerate(lengths)]
    later = counting_source(tmp_path, "later", [50], 9000, weight=0)
    tokens = first_tokens(stream_of(*sources, later), range(5))
    assert sorted(tokens) == [*range(0, 28, 4), *range(1000, 1120, 4), *range(2000, 2012, 4)]


def test_every_prefix_of_the_mix_is_within_two_samples_of_its_weights(tmp_path):
    weights = {"a": 0.61, "b": 0.25, "c": 0.1, "d": 0.037, "e": 0.003}
    sources = [counting_source(tmp_path, name, [50], weight=w) for name, w in weights.items()]
    stream = stream_of(*sources, global_batch_size=1)
    drawn = np.concatenate([stream.locate(step).source for step in range(2000)])
    counts = np.cumsum(np.eye(5)[drawn], axis=0)
    assert np.abs(counts - np.outer(np.arange(1, 2001), list(weights.values()))).max() < 2
    assert list(stream.samples_before(2000).values()) == counts[-1].tolist()


def test_a_thousand_sources_stay_within_two_samples_of_their_shares(tmp_path):
    path = write_npy(tmp_path / "a", np.arange(50))
    weights = np.random.default_rng(0).lognormal(0, 2, 1000)
    stream = stream_of(*[Source(f"s{n}", path, weight=w) for n, w in enumerate(weights)])
    for step in [*range(0, 300, 7), 10**4, 10**7]:
        draws = np.array(list(stream.samples_before(step).values()))
        assert np.abs(draws - 8 * step * weights / weights.sum()).max() <= 2


@pytest.mark.parametrize("num_phases", [0, 100])
def test_a_tiny_source_gets_its_share_also_through_many_short_phases(tmp_path, num_phases):
    weights = {"web": 0.7, "code": 0.3 - 2e-6, "tiny": 2e-6}
    sources = [counting_source(tmp_path, name, [50], weight=w) for name, w in weights.items()]
    shifts = np.random.default_rng(0).uniform(-0.05, 0.05, num_phases)
    phases = [
        Phase(100 * n, weights=weights | {"web": 0.7 + shift, "code": 0.3 - 2e-6 - shift})
        for n, shift in enumerate(shifts)
    ]
    stream = stream_of(*sources, global_batch_size=1000, phases=phases)
    assert stream.samples_before(10_000)["tiny"] == pytest.approx(20, abs=2)


def test_no_row_sees_a_periodic_pattern_of_sources(tmp_path):
    stream = stream_of(*[counting_source(tmp_path, name, [50], weight=1) for name in "ab"])
    sources = np.array([stream.locate(step).source for step in range(1000)])
    assert (sources.sum(axis=1) == 4).all()
    assert np.abs(sources.mean(axis=0) - 0.5).max() < 0.06


def test_the_order_of_listing_has_no_effect(tmp_path):
    a = counting_source(tmp_path, "a", [30, 20, 50], weight=1)
    b = counting_source(tmp_path, "b", [40], 1000, weight=1)
    backwards = Source("a", sorted((tmp_path / "a").iterdir(), reverse=True), weight=1)
    expected = first_tokens(stream_of(a, b), range(9))
    assert first_tokens(stream_of(b, backwards), range(9)) == expected
    assert first_tokens(stream_of(a, b, seed=1), range(9)) != expected


@pytest.mark.parametrize(
    "rows",
    [
        slice(2, 6),
        slice(None, None, -3),
        slice(-2, None),
        range(7, 0, -2),
        [5, 5, 0],
        (),
        np.uint8([3]),
    ],
)
def test_any_rows_are_those_of_the_whole_batch(stream, rows):
    index = rows if isinstance(rows, slice) else list(rows)
    for name in FIELDS:
        whole = getattr(stream.batch(3), name)
        np.testing.assert_array_equal(getattr(stream.batch(3, rows), name), whole[index])
    np.testing.assert_array_equal(stream.locate(3, rows).offset, stream.locate(3).offset[index])


@pytest.mark.parametrize("rows", [[8], [-1], range(4, 9), range(-1, 2), slice(0, 9), [2**63 - 1]])
def test_a_row_out_of_range_is_an_index_error(stream, rows):
    with pytest.raises(IndexError, match="rows 0 to 7"):
        stream.batch(0, rows)


@pytest.mark.parametrize("rows", [[1.0], [True], 3, [[1]], "0", [2**64], slice(0, 2.0)])
def test_rows_that_are_no_integers_are_a_type_error(stream, rows):
    with pytest.raises(TypeError):
        stream.batch(0, rows)


@pytest.mark.parametrize(
    ("step", "error"), [(-1, IndexError), (2**60, IndexError), (1.0, TypeError), (None, TypeError)]
)
def test_a_bad_step_is_refused_by_every_method(stream, step, error):
    for method in (stream.batch, stream.locate, stream.batch_size, stream.samples_before):
        with pytest.raises(error, match="step"):
            method(step)


def test_only_the_fields_asked_for_are_made(stream):
    batch = stream.batch(np.int64(1), fields=["segment_ids", "targets"])
    assert batch.input_ids is batch.position_ids is None
    np.testing.assert_array_equal(batch.segment_ids, stream.batch(1).segment_ids)
    with pytest.raises(ValueError, match="Did you mean 'input_ids'"):
        stream.batch(1, fields=["inputs_ids"])


def test_arrays_are_the_callers_unless_given_back_as_out(stream):
    kept = stream.batch(0, fields=["targets"])
    copy = kept.targets.copy()
    expected = stream.batch(1).targets
    np.testing.assert_array_equal(kept.targets, copy)
    array = kept.targets
    assert stream.batch(1, out=kept) is kept
    np.testing.assert_array_equal(array, expected)


def test_an_out_that_does_not_fit_is_refused(stream):
    with pytest.raises(ValueError, match="Batch of 8 rows"):
        stream.batch(0, out=stream.batch(0, [1]))
    with pytest.raises(ValueError, match="Batch of 8 rows"):
        stream.batch(0, out=Batch(input_ids=np.empty((8, 4), np.int32)))
    with pytest.raises(ValueError, match="out has the fields"):
        stream.batch(0, fields=["targets"], out=stream.batch(0))
    with pytest.raises(TypeError, match="earlier Batch"):
        stream.batch(0, out=np.empty((8, 4), np.int64))


def test_a_source_too_short_for_a_window_is_an_error_once_it_has_a_weight(tmp_path):
    a = counting_source(tmp_path, "a", [50], weight=1)
    path = write_raw(tmp_path / "short.bin", [1, 2, 3, 4])
    unused = Source("b", path, dtype="uint32", weight=0)
    assert Counter(stream_of(a, unused).locate(0).source.tolist()) == {0: 8}
    with pytest.raises(RecipeError, match=r"'b' has nothing to train on.* 5 tokens.*short\.bin"):
        stream_of(a, unused, phases=[Phase(9, weights={"b": 1})])


def test_a_stream_takes_a_recipe_and_a_known_split(stream):
    with pytest.raises(TypeError, match="from_toml"):
        TokenStream("recipe.toml")
    with pytest.raises(ValueError, match="'train', 'validation'"):
        TokenStream(stream.recipe, split="val")
