"""A run whose seq_len changes."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline_data import Phase, PipelineLoader, RecipeError, Source, StateError, TokenStream
from tests.corpora import counting_source, stream_of, write_megatron
from tools.specification import ORDER

SIZES = {"a": [131, 70], "b": [97]}


def sources_in(folder, **options):
    """The thousands of a token tell its source."""
    return [
        counting_source(folder, name, sizes, 1000 * n, weight=2 - n, **options)
        for n, (name, sizes) in enumerate(SIZES.items())
    ]


def phases_of(lengths):
    weights = st.sampled_from([None, {"a": 1}, {"b": 1}, {"a": 1, "b": 3}])
    changes = st.tuples(
        st.integers(1, 4), st.sampled_from([None, *lengths]), weights, st.integers(0, 2)
    )
    return st.lists(changes, max_size=6).map(
        lambda drawn: [
            Phase(
                sum(gap for gap, *_ in drawn[: n + 1]) - 1,
                seq_len=length,
                weights=own,
                skip_steps=skip,
            )
            for n, (_, length, own, skip) in enumerate(drawn)
        ]
    )


@given(phases_of([1, 2, 4, 8, 16]))
def test_with_max_seq_len_no_token_is_a_target_twice_in_a_pass(tmp_path, phases):
    stream = stream_of(*sources_in(tmp_path), global_batch_size=3, max_seq_len=16, phases=phases)
    seen = Counter()
    for step in range(40):
        targets, passes = stream.batch(step).targets, stream.locate(step).pass_index
        assert targets.shape == (3, stream.seq_len_at(step))
        seen.update(
            (n, token) for n, row in zip(passes, targets.tolist(), strict=True) for token in row
        )
    assert set(seen.values()) == {1}


@pytest.mark.slow
@settings(max_examples=60)
@given(phases_of([2, 3, 4, 8, 12]), st.sampled_from([None, 24]))
def test_the_rows_are_those_of_the_specification(tmp_path, phases, max_seq_len):
    """It follows the run sample by sample, skipped ones included."""
    stream = stream_of(
        *sources_in(tmp_path), global_batch_size=1, max_seq_len=max_seq_len, phases=phases
    )
    recipe, weights, seq_len, sample, courses = stream.recipe, {"a": 2, "b": 1}, 4, 0, {}

    def draw():
        nonlocal sample
        tree, sample = ORDER.tree_of(weights), sample + 1
        (name,) = (
            n for n in weights if ORDER.counts(tree, sample)[n] > ORDER.counts(tree, sample - 1)[n]
        )

        def num_units(unit):
            return sum((size - 1) // unit for size in SIZES[name])

        first_unit = max_seq_len or (4 if 4 % seq_len == 0 else seq_len)
        position, old_seq_len, unit = courses.get(name, (0, seq_len, first_unit))
        if old_seq_len != seq_len:
            position, unit = ORDER.change_course(
                position, (old_seq_len, unit), seq_len, num_units, False
            )
        courses[name] = position + 1, seq_len, unit
        firsts = 1000 * (name == "b") + np.cumsum([0, *SIZES[name]])
        starts = [
            first + at
            for first, size in zip(firsts, SIZES[name], strict=False)
            for at in range(0, (size - 1) // unit * unit, seq_len)
        ]
        return starts[ORDER.row_at(recipe, name, position, num_units(unit), unit // seq_len)]

    for step in range(50):
        for phase in (phase for phase in phases if phase.start_step == step):
            for _ in range(phase.skip_steps):
                draw()
            weights, seq_len = phase.weights or weights, phase.seq_len or seq_len
        assert stream.batch(step).input_ids[0].tolist() == [
            *range(first := draw(), first + seq_len)
        ]


def test_a_shorter_length_goes_on_and_a_longer_one_starts_a_new_pass(tmp_path):
    phases = [Phase(2, seq_len=2), Phase(4, seq_len=8)]
    stream = stream_of(counting_source(tmp_path, "a", [801]), global_batch_size=3, phases=phases)
    assert [stream.locate(step).pass_index[0] for step in range(6)] == [0, 0, 0, 0, 1, 1]
    assert (stream.num_windows, stream.samples_before(6)) == ({"a": 200}, {"a": 18})
    assert [stream.step_at(tokens=count) for count in (24, 25, 36, 37, 61)] == [2, 3, 4, 5, 6]


def test_max_passes_counts_tokens_and_so_allows_no_repeat(tmp_path):
    source = counting_source(tmp_path, "a", [161], max_passes=1)
    phases = [Phase(5, seq_len=16)]  # 20 tokens begin the second unit, so 8 of 10 are left
    stream = stream_of(source, global_batch_size=1, max_seq_len=16, phases=phases)
    assert (stream.num_steps, stream.locate(12).pass_index[0]) == (13, 0)
    assert stream_of(source, global_batch_size=1, phases=[Phase(20, seq_len=16)]).num_steps == 25


def test_a_source_is_checked_only_where_it_is_drawn(tmp_path):
    short = counting_source(tmp_path, "short", [9], weight=1)
    path = write_megatron(tmp_path / "long", range(1, 61), lengths=[30, 30])
    long = Source("long", path, weight=0, packing="whole", pad_to_multiple=8)
    stream = stream_of(short, long, phases=[Phase(2, seq_len=32, weights={"long": 1})])
    assert stream.pieces(2).length.tolist() == [30] * 8
    with pytest.raises(RecipeError, match="'short' has nothing to train on.* 33 tokens"):
        stream_of(short, long, phases=[Phase(2, seq_len=32)])
    with pytest.raises(RecipeError, match="max_seq_len . 1 = 17 tokens"):
        stream_of(short, max_seq_len=16)
    with pytest.raises(RecipeError, match="6 does not divide 16"):
        stream_of(short, max_seq_len=16, phases=[Phase(1, seq_len=6)])


def test_a_packed_source_starts_a_new_pass_at_another_length(tmp_path):
    path = write_megatron(tmp_path / "a", range(1, 161), lengths=[4] * 40)
    phases = [Phase(1, seq_len=4, global_batch_size=40)]
    stream = stream_of(
        Source("a", path, packing="best_fit"), seq_len=8, max_seq_len=8, phases=phases
    )
    assert sorted(stream.batch(1).input_ids.flat) == [*range(1, 161)]
    assert set(stream.locate(1).pass_index) == {1}


def test_a_phase_may_be_added_to_a_run_in_progress_and_then_is_its_past(tmp_path):
    first = stream_of(*sources_in(tmp_path))
    longer = TokenStream(replace(first.recipe, phases=[Phase(3, seq_len=16)]))
    assert longer.state_at(3) == first.state_at(3) and longer.resume_step(first.state_at(3)) == 3
    state = longer.state_at(4)
    assert json.loads(state["history"])["phases"][1]["seq_len"] == 16
    with pytest.raises(StateError, match="seq_len at step 3 was 16 and is now 4"):
        first.resume_step(state)
    with pytest.raises(StateError, match=r"in a phase: Phase\(3, seq_len=16\)"):
        TokenStream(replace(first.recipe, seq_len=16)).resume_step(first.state_at(3))
    growing = TokenStream(replace(first.recipe, max_seq_len=16))
    with pytest.raises(StateError, match="past: seq_len was 4 and is now 16. Restore"):
        TokenStream(replace(growing.recipe, seq_len=16)).resume_step(growing.state_at(3))
    with pytest.raises(StateError, match="had the max_seq_len None and now has 16"):
        TokenStream(replace(first.recipe, max_seq_len=16)).resume_step(first.state_at(3))


def test_the_loader_follows_the_length(tmp_path):
    stream = stream_of(*sources_in(tmp_path), phases=[Phase(1, seq_len=8, global_batch_size=2)])
    with PipelineLoader(stream, micro_batch_size=2, end_step=2, max_segments=2) as loader:
        shapes = [(tuple(b.targets.shape), b.max_seqlen, b.num_targets) for b in loader]
    assert shapes == [((8, 4), 4, 32), ((2, 8), 8, 16)]


def test_validation_can_be_had_at_each_length_of_the_recipe(tmp_path):
    source = counting_source(tmp_path, "a", [200], validation_tokens=65)
    phases = [Phase(9, seq_len=16, global_batch_size=2)]
    recipe = stream_of(source, max_seq_len=32, phases=phases).recipe
    for seq_len, shape in {None: (8, 4), 16: (2, 16)}.items():
        stream = TokenStream(recipe, split="validation", seq_len=seq_len)
        targets = [stream.batch(step).targets for step in range(stream.num_steps)]
        assert (targets[0].shape, sorted(np.ravel(targets))) == (shape, [*range(136, 200)])
    with pytest.raises(RecipeError, match="one of the recipe's, 4 or 16, not 8"):
        TokenStream(recipe, split="validation", seq_len=8)
    with pytest.raises(RecipeError, match="add a phase"):
        TokenStream(recipe, seq_len=16)
