"""passes, fraction, when_spent, groups, start_tokens and transitions."""

import itertools
import json
import math
import pickle
import re
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import (
    Exclude,
    Phase,
    PipelineLoader,
    Recipe,
    RecipeError,
    Source,
    StateError,
    TokenStream,
)
from tests.cli.conftest import cli
from tests.corpora import counting_source, first_tokens, stream_of, write_megatron
from tools.specification import ORDER

__all__ = ["cli"]

SIZES = {"a": 40, "b": 7, "code/c": 13, "code/d/e": 26}  # in windows of 4
RAMP = {"start": 2, "increment": 2, "samples": 30}
SHARES = st.fixed_dictionaries({name: st.integers(0, 9) for name in SIZES}).filter(
    lambda weights: any(weights.values())
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The first token of a window, divided by 1000, is its source's index."""
    folder = tmp_path_factory.mktemp("sources")
    return [
        counting_source(folder, name, [4 * size + 1], 1000 * number + 1)
        for number, (name, size) in enumerate(SIZES.items())
    ]


def each(sources, **options):
    """`options` has a list of values for each key."""
    return [replace(s, **{k: v[n] for k, v in options.items()}) for n, s in enumerate(sources)]


def rows_in(stream, steps):
    return Counter(token for token in first_tokens(stream, steps) if token)


@given(
    passes=st.lists(st.sampled_from([0, 1, 1, 2, 3, 0.5, 2.3]), min_size=4, max_size=4).filter(any),
    batch_size=st.sampled_from([4, 6, 300]),
    has_ramp=st.booleans(),
)
def test_with_passes_every_row_comes_exactly_that_often(sources, passes, batch_size, has_ramp):
    options = {"global_batch_size": batch_size, "batch_size_ramp": RAMP if has_ramp else None}
    stream = stream_of(*each(sources, passes=passes), **options)
    seen = rows_in(stream, range(stream.num_steps))
    for number, (count, size) in enumerate(zip(passes, SIZES.values(), strict=True)):
        own = [seen[1000 * number + 1 + 4 * row] for row in range(size)]
        assert sum(own) == math.floor(Fraction(str(count)) * size)
        assert set(own) <= {math.floor(count), math.ceil(count)}
    assert sum(stream.samples_before(stream.num_steps).values()) == seen.total()
    last = stream.batch(stream.num_steps - 1)
    is_padding = stream.locate(stream.num_steps - 1).source < 0
    assert not is_padding.all() and (last.targets[is_padding] == -100).all()
    assert all((stream.locate(step).source >= 0).all() for step in range(stream.num_steps - 1))


def test_one_more_epoch(sources):
    once = stream_of(*each(sources, passes=[1, 2, 1, 0]))  # 67 rows, so 9 steps
    with PipelineLoader(once, micro_batch_size=2) as loader:
        assert [batch.num_targets for batch in loader] == [32] * 8 + [12]
    twice = stream_of(*each(sources, passes=[2, 4, 2, 0]))
    assert (twice.resume_step(loader.state_dict()), twice.num_steps) == (9, 17)
    assert first_tokens(twice, range(8)) == first_tokens(once, range(8))
    phases = [Phase(9, weights={"code": 1}, seq_len=2)]
    going_on = stream_of(
        *each(sources, passes=[1, 2, 1, 0], max_passes=[1, 2, 9, 9]), phases=phases
    )
    assert going_on.resume_step(loader.state_dict()) == 9 < going_on.num_steps
    assert first_tokens(going_on, range(9)) == first_tokens(once, range(9))
    assert min(first_tokens(going_on, [9, 10])) > 2000
    with pytest.raises(StateError, match="the weights at step 0 differ"):
        stream_of(*each(sources, passes=[2, 2, 1, 0])).resume_step(loader.state_dict())


@pytest.mark.parametrize(
    ("before", "after"),
    [((3, 0.2), (6, 0.4)), ((2, 1), (3, 1.5)), ((1, 0.5), (2, 1)), ((1, 1), (1.2, 1.2))],
)
def test_passes_that_round_to_another_mix_are_told_the_next_that_do_not(sources, before, after):
    def stream(passes):
        return stream_of(*each([sources[0], sources[2]], passes=passes))

    first = stream(before)
    state = first.state_at(first.num_steps)
    with pytest.raises(StateError, match="The next that do so") as refusal:
        stream(after).resume_step(state)
    advised = [float(word) for word in re.findall(r"([\d.]+) for '", str(refusal.value))]
    assert advised == pytest.approx(after, rel=0.7)
    assert stream(advised).resume_step(state) == first.num_steps < stream(advised).num_steps


def test_skipped_rows_count_as_drawn(sources):
    counted = each(sources, passes=[1, 2, 1, 0])
    plain, skipping = stream_of(*counted), stream_of(*counted, phases=[Phase(2, skip_steps=3)])
    assert first_tokens(skipping, range(skipping.num_steps)) == first_tokens(
        plain, [0, 1, 5, 6, 7, 8]
    )


@given(
    fractions=st.lists(st.sampled_from([0.01, 0.07, 0.3, 0.5, 0.99, 1]), min_size=2, max_size=2),
    options=st.sampled_from(
        [{}, {"packing": "best_fit"}, {"packing": "whole", "shuffle": "documents"}]
    ),
    seed=st.integers(0, 9),
)
def test_a_fraction_is_the_same_in_every_pass_and_within_a_larger_one(
    tmp_path_factory, fractions, options, seed
):
    path = write_megatron(tmp_path_factory.mktemp("a") / "a", 1 + np.arange(440), lengths=[4] * 110)
    source, found = Source("a", path, passes=3, validation_tokens=39, **options), []
    for fraction, own_seed in zip(sorted(fractions), (seed, 0), strict=True):
        stream = stream_of(replace(source, fraction=fraction), seed=own_seed)
        seen = rows_in(stream, range(stream.num_steps))
        assert set(seen.values()) == {3} and len(seen) == math.ceil(round(100 * fraction, 6))
        found.append(set(seen))
        for number in (0, 50, 99):
            steps = stream.steps_of("a", number, end_step=999)
            assert [stream.batch(s, [r]).input_ids[0, 0] for s, r in steps] == [
                4 * number + 1
            ] * seen[4 * number + 1]
        held_out = TokenStream(stream.recipe, split="validation")
        assert held_out.num_windows["a"] >= 9 and not set(rows_in(held_out, [0, 1])) & set(seen)
    assert found[0] <= found[1]
    if not options:
        assert found[0] == {
            1 + 4 * ORDER.permuted(100, ("fraction",), n) for n in range(len(found[0]))
        }


PHASES = [
    Phase(3, skip_steps=1),
    Phase(5, weights={"b": 5, "code": 1}, transition_steps=9),
    Phase(start_tokens=250, seq_len=2),
    Phase(20, weights={"a": 1, "b": 1}),
]


@given(
    weights=SHARES,
    limits=st.lists(st.sampled_from([1.5, 2, 3.2]), min_size=4, max_size=4),
    phases=st.sets(st.sampled_from(PHASES)),
)
def test_no_source_passes_its_limit_and_the_stream_ends_with_the_last(
    sources, weights, limits, phases
):
    dropping = each(sources, max_passes=limits, when_spent=["drop"] * 4)
    stream = stream_of(*dropping, weights=weights, phases=phases, global_batch_size=6)
    batches = [stream.batch(step).input_ids for step in range(stream.num_steps)]
    tokens = Counter(np.concatenate([batch.ravel() // 1000 for batch in batches]).tolist())
    for number, (limit, size) in enumerate(zip(limits, SIZES.values(), strict=True)):
        assert tokens[number] <= 4 * size * limit
        if weights[sources[number].name] and not phases:
            assert tokens[number] > 4 * (size * limit - 6 - 1)
    again = pickle.loads(pickle.dumps(stream))
    assert all(again.resume_step(stream.state_at(step)) == step for step in range(stream.num_steps))


def test_a_limit_may_be_raised_until_its_source_has_left(sources):
    def stream(limit):
        return stream_of(sources[0], replace(sources[1], max_passes=limit, when_spent="drop"))

    assert stream(1).num_steps is None and min(first_tokens(stream(1), range(7, 30))) < 1000
    assert max(first_tokens(stream(1), range(7, 30))) < 1000
    assert stream(2).resume_step(stream(1).state_at(5)) == 5
    with pytest.raises(StateError, match="the weights at step . differ"):
        stream(2).resume_step(stream(1).state_at(9))


def test_a_group_divides_its_share_by_weights_or_by_size(sources):
    def drawn(members, weights):
        return stream_of(*members, weights=weights, global_batch_size=100).samples_before(120)

    assert drawn(sources, {"a": 3, "code": 1}) == {
        "a": 9000,
        "b": 0,
        "code/c": 1000,
        "code/d/e": 2000,
    }
    weighted = each(sources, weight=[None, None, 4, 1])
    assert list(drawn(weighted, {"b": 1, "code": 5}).values()) == [0, 2000, 8000, 2000]
    assert list(drawn(sources, {"code/c": 1, "code/d": 2}).values()) == [0, 0, 4000, 8000]


def test_a_group_is_divided_by_the_sizes_at_the_length_of_its_phase(sources, tmp_path):
    paths = {
        n: write_megatron(tmp_path / str(n), [1] * (16 * n), lengths=[n] * 16) for n in (4, 12)
    }
    members = [Source(f"long/{n}", path, packing="whole") for n, path in paths.items()]
    phases = [Phase(5, seq_len=16, weights={"long": 1})]
    stream = stream_of(sources[0], *members, weights={"a": 1}, phases=phases)
    assert stream.samples_before(15) == {"a": 40, "long/4": 16, "long/12": 64}


@given(st.integers(0, 3000), st.booleans())
def test_a_phase_starts_at_the_first_step_with_its_tokens(sources, tokens, has_ramp):
    options = {"weights": {"a": 1}, "batch_size_ramp": RAMP if has_ramp else None}
    phases = [
        Phase(4, skip_steps=2),
        Phase(13, seq_len=8),
        Phase(start_tokens=1000, global_batch_size=2),
    ]
    step = stream_of(*sources, phases=phases, **options).step_at(tokens=tokens)
    phases.append(Phase(start_tokens=tokens, weights={"b": 1}))
    try:
        stream = stream_of(*sources, phases=phases, **options)
    except RecipeError as error:
        others = stream_of(*sources, phases=phases[:-1], **options)
        assert "Merge them" in str(error) and step in (4, 13, others.step_at(tokens=1000))
    else:
        assert stream.samples_before(step)["b"] == 0
        assert stream.samples_before(step + 1)["a"] == stream.samples_before(step)["a"]


@given(SHARES, SHARES, st.integers(1, 20) | st.integers(1, 10**6), st.integers(1, 50))
def test_each_stair_is_within_4_samples_of_a_straight_line(sources, old, new, length, batch_size):
    phases = [Phase(3, weights=new, transition_steps=length)]
    stream = stream_of(*sources, weights=old, phases=phases, global_batch_size=batch_size)
    stairs = ORDER.stairs(old, new, 3, length)
    written = [Phase(step, weights=weights) for step, weights in stairs]
    plain = stream_of(*sources, weights=old, phases=written, global_batch_size=batch_size)
    steps = [step for step, _ in stairs]
    assert first_tokens(stream, steps[::30]) == first_tokens(plain, steps[::30])
    for number, (start, stop) in list(enumerate(itertools.pairwise(steps)))[::17]:
        before, after, done = (
            *map(stream.samples_before, (start, stop)),
            (number + 0.5) / min(length, 256),
        )
        for name in SIZES:
            share = (1 - done) * old[name] / sum(old.values()) + done * new[name] / sum(
                new.values()
            )
            assert abs(after[name] - before[name] - share * (stop - start) * batch_size) < 4


def test_the_future_of_a_transition_may_change_and_its_past_may_not(sources):
    def stream(*later, **changes):
        phase = Phase(10, **{"weights": {"b": 1}, "transition_steps": 100} | changes)
        return stream_of(*sources, weights={"a": 1}, phases=[phase, *later], global_batch_size=100)

    state = stream().state_at(60)
    assert stream(transition_steps=7).resume_step(stream().state_at(10)) == 10
    skipping, ending = (
        stream(Phase(60, skip_steps=9)),
        stream(Phase(60, weights={"code": 1}, transition_steps=2)),
    )
    assert skipping.resume_step(state) == ending.resume_step(state) == 60
    assert np.bincount(skipping.locate(85).source).tolist() == pytest.approx([24.5, 75.5], abs=2)
    assert np.bincount(ending.locate(60).source)[:2].tolist() == pytest.approx([37.9, 37.1], abs=3)
    for other in (
        stream(transition_steps=101),
        stream(weights={"b": 9, "a": 1}),
        stream(transition_steps=0),
    ):
        with pytest.raises(StateError, match="transition of the weights at step 10"):
            other.resume_step(state)
    for other in (skipping, ending):
        with pytest.raises(StateError, match="at step 60"):
            other.resume_step(stream().state_at(61))


def test_a_transition_that_was_held_at_a_stair_is_another_past(sources):
    moving = [Phase(10, weights={"b": 1}, transition_steps=25)]
    streams = [
        stream_of(*sources, weights={"a": 1}, phases=phases)
        for phases in (moving, [*moving, Phase(23, weights={"a": 1, "b": 1})])
    ]
    for one, other in itertools.permutations(streams):
        assert one.resume_step(other.state_at(23)) == 23
        with pytest.raises(StateError, match="at step 23"):
            one.resume_step(other.state_at(34))


def test_the_state_of_a_long_transition_is_small(sources):
    many = [replace(sources[0], name=f"domain-{n % 6}/source-{n}") for n in range(60)]
    weights = [{s.name: (1 + n) ** power for n, s in enumerate(many)} for power in (0.5, -0.5)]
    phases = [Phase(5, weights=weights[1], transition_steps=10**6)]
    stream = stream_of(*many, weights=weights[0], phases=phases)
    assert len(json.dumps(stream.state_at(2 * 10**6))) < 20_000


@pytest.mark.parametrize(
    ("of_sources", "options", "message"),
    [
        (
            {"passes": [1, 1, 1, None], "weight": [None, None, None, 2]},
            {},
            "take the place of weights",
        ),
        ({"passes": [1, 1, 1, 1]}, {"weights": {"a": 1}}, "take the place of weights"),
        ({"passes": [1, 1, 1, None]}, {}, "Give every source its passes"),
        ({"passes": [1, 0.1, 1, 1]}, {}, "less than one row"),
        ({"passes": [1, 1, 1, 1]}, {"phases": [Phase(3, seq_len=8)]}, "changes seq_len"),
        ({}, {"weights": {"cod": 1}}, "nor a group with a member.*Did you mean 'code'"),
        ({}, {"weights": {"code": 1, "code/c": 1}}, "which both have source 'code/c'"),
        ({"weight": [None, None, 1, None]}, {"weights": {"code": 1}}, "source of the group 'code'"),
        ({"weight": [3, None, None, None]}, {"weights": {"a": 1}}, "would not count"),
        ({"max_passes": [0.01] * 4}, {}, "has no step.*passes=1"),
        ({"when_spent": ["drop"] * 4}, {}, "no max_passes"),
        ({"fraction": [50] * 4}, {}, "at most 1"),
        (
            {"max_passes": [None, 1, None, None], "when_spent": ["end", "drop", "end", "end"]},
            {"weights": {"a": 1, "b": 1}, "global_batch_size": 16},
            "'b' would never be trained on",
        ),
        (
            {"passes": [1, 0, 0, 0]},
            {"phases": [Phase(6, weights={"b": 1})]},
            "step 6 would never come. Start it at step 5",
        ),
    ],
)
def test_what_is_refused(sources, of_sources, options, message):
    with pytest.raises(RecipeError, match=message):
        stream_of(*each(sources, **of_sources), **options)


def test_a_recipes_file_and_its_plan(sources, cli):
    own = each(sources, max_passes=[None, 2, None, None], when_spent=["end", "drop", "end", "end"])
    phases = [Phase(start_tokens=320, weights={"code": 1}, transition_steps=1000)]
    recipe = Recipe(own, seq_len=4, global_batch_size=8, weights={"a": 1, "b": 1}, phases=phases)
    Path("recipe.toml").write_text(recipe.to_toml())
    assert Recipe.from_toml("recipe.toml") == recipe
    report = cli.json("plan", "recipe.toml", "--steps", 2000, "--plot", "plan.png")
    assert [(p["start_step"], p["is_transition"]) for p in report["phases"]] == [
        *((0, False), (3, False), (10, True), (1010, False))
    ]
    drawn = TokenStream(recipe).samples_before(2000)
    assert [s["tokens_drawn"] for s in report["sources"]] == [4 * n for n in drawn.values()]
    assert [s["spent_step"] for s in report["sources"]] == [None, 3, None, None]
    code = (drawn["code/c"] + drawn["code/d/e"]) / 16_000
    assert (
        report["groups"][0]["row_share"]
        == pytest.approx(code)
        == report["groups"][0]["target_share"]
    )
    assert [note[:3] for note in report["notes"]] == ["'a'", "'co", "'co"]
    text = cli.ok("plan", "recipe.toml", "--steps", 2000)
    assert "in a transition" in text and "code/*" in text and "'b' is spent at step 3." in text


def plan_of(cli, stream, steps):
    Path("recipe.toml").write_text(stream.recipe.to_toml())
    return cli.json("plan", "recipe.toml", "--steps", steps)


def test_plan_keeps_a_skip_at_which_a_source_leaves(sources, cli):
    leaving = replace(sources[1], max_passes=1, when_spent="drop")
    stream = stream_of(
        sources[0], leaving, weights={"a": 6, "b": 1}, phases=[Phase(4, skip_steps=5)]
    )
    phases = plan_of(cli, stream, 9)["phases"]
    assert [(p["start_step"], p["skip_steps"], p["sources"][1]["weight"]) for p in phases] == [
        *((0, 0, 1 / 7), (4, 5, 0))
    ]


def test_plan_points_out_more_passes_than_were_said_and_a_source_that_is_never_drawn(sources, cli):
    counted = each(sources[:3], passes=[1, 5, 0])
    stream = stream_of(*counted, phases=[Phase(10, weights={"a": 1})])
    assert [note[:24] for note in plan_of(cli, stream, 50)["notes"]] == [
        *("'a' is read 9.1 times. I", "'code/c' is never drawn:")
    ]


def test_plan_counts_a_transform_only_from_its_start(sources, cli, tmp_path):
    path = write_megatron(tmp_path / "w", np.tile([1, 2, 3, 4], 9), lengths=[4] * 9)
    excluded = Source("w", path, packing="whole", transforms=[Exclude(range(9), start_step=90)])
    stream = stream_of(sources[0], excluded, weights={"a": 1, "w": 1})
    shares = [source["target_share"] for source in plan_of(cli, stream, 100)["sources"]]
    assert shares == pytest.approx(np.divide([100 * 4, 90 * 3], 670))
