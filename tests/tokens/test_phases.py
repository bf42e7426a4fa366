from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import Phase, RecipeError, Source
from tests.corpora import counting_source, first_tokens, stream_of


@pytest.fixture
def sources(tmp_path):
    """Of 100, 50 and 10 windows. The thousands of a token tell its source."""
    return [
        counting_source(tmp_path, "a", [401], 0, weight=3),
        counting_source(tmp_path, "b", [201], 1000, weight=1),
        counting_source(tmp_path, "c", [41], 2000, weight=0),
    ]


def limited(source, max_passes):
    return Source(source.name, source.paths, weight=source.weight, max_passes=max_passes)


def test_a_phase_changes_the_mix_and_no_source_starts_over(sources):
    phases = [Phase(5, weights={"b": 1, "c": 1}), Phase(7, weights={"a": 1, "b": 1})]
    stream = stream_of(*sources, phases=phases)
    tokens = first_tokens(stream, range(15))
    assert tokens[:40] == first_tokens(stream_of(*sources), range(5))
    assert Counter(token // 1000 for token in tokens[40:56]) == {1: 8, 2: 8}
    assert stream.samples_before(15) == {"a": 62, "b": 50, "c": 8}
    assert len(set(tokens)) == len(tokens)


def test_a_ramp_regroups_the_same_samples(sources):
    phases = [Phase(3, global_batch_size=4), Phase(5, global_batch_size=16)]
    ramp = stream_of(*sources, global_batch_size=2, phases=phases)
    assert [ramp.batch_size(step) for step in range(7)] == [2, 2, 2, 4, 4, 16, 16]
    one_by_one = stream_of(*sources, global_batch_size=1)
    for step, samples in enumerate([(0, 2), (2, 4), (4, 6), (6, 10), (10, 14), (14, 30)]):
        assert sorted(first_tokens(ramp, [step])) == sorted(
            first_tokens(one_by_one, range(*samples))
        )


@pytest.mark.parametrize("start", [0, 4])
def test_skipped_steps_are_jumped_over_and_step_numbers_go_on(sources, start):
    plain, skipping = stream_of(*sources), stream_of(*sources, phases=[Phase(start, skip_steps=3)])
    steps = [*range(start), *range(start + 3, 11)]
    assert first_tokens(skipping, range(8)) == first_tokens(plain, steps)
    assert skipping.samples_before(start) == plain.samples_before(start + 3)


def test_a_skip_comes_before_the_other_changes_of_its_phase(sources):
    phase = Phase(2, skip_steps=1, weights={"c": 1}, global_batch_size=2)
    assert stream_of(*sources, phases=[phase]).samples_before(3) == {"a": 18, "b": 6, "c": 2}


def test_a_phase_at_step_zero_may_give_the_only_weights(sources):
    stream = stream_of(sources[2], phases=[Phase(0, weights={"c": 1})])
    assert stream.samples_before(1) == {"c": 8}


def test_a_phase_beyond_63_bits_is_refused(sources):
    with pytest.raises(RecipeError, match="Start it earlier"):
        stream_of(*sources, phases=[Phase(2**62, global_batch_size=4)])


@pytest.mark.parametrize(("max_passes", "num_steps"), [(1, 25), (2, 50), (0.3, 7)])
def test_max_passes_ends_the_stream_and_names_the_source(sources, max_passes, num_steps):
    stream = stream_of(sources[0], limited(sources[1], max_passes))
    assert stream.num_steps == num_steps
    assert stream.samples_before(num_steps)["b"] == 2 * num_steps
    with pytest.raises(IndexError, match=f"source 'b' beyond max_passes={max_passes}"):
        stream.batch(num_steps)


def test_a_stream_is_endless_if_the_limited_source_is_dropped_in_time(sources):
    a, b = sources[0], limited(sources[1], 1)
    assert stream_of(*sources).num_steps is None
    assert stream_of(a, b, phases=[Phase(25, weights={"a": 1})]).num_steps is None
    assert stream_of(a, b, phases=[Phase(25, weights={"a": 1}, skip_steps=9)]).num_steps is None
    assert stream_of(a, b, phases=[Phase(26, weights={"a": 1})]).num_steps == 25


weights = st.fixed_dictionaries(
    {"a": st.integers(1, 9), "b": st.integers(0, 9), "c": st.floats(0, 2)}
)
phases = st.lists(
    st.builds(
        Phase,
        st.integers(0, 30),
        weights=st.none() | weights,
        global_batch_size=st.none() | st.integers(1, 12),
    ),
    max_size=5,
    unique_by=lambda phase: phase.start_step,
)


@given(phases=phases)
def test_one_pass_ends_exactly_before_the_first_repeat(sources, phases):
    endless = stream_of(*sources, phases=phases)
    num_steps = stream_of(*[limited(source, 1) for source in sources], phases=phases).num_steps
    tokens = first_tokens(endless, range(num_steps))
    assert len(set(tokens)) == len(tokens)
    assert endless.locate(num_steps).pass_index.max() > 0
    counts = Counter("abc"[token // 1000] for token in tokens)
    assert Counter(endless.samples_before(num_steps)) == counts
