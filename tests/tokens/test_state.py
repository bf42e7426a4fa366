import dataclasses
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pipeline_data import Phase, Source, StateError, TokenStream
from tests.corpora import counting_source, first_tokens, stream_of, write_megatron, write_npy

PHASES = (Phase(3, weights={"a": 1, "b": 1}), Phase(6, global_batch_size=4))


@pytest.fixture
def stream(tmp_path):
    a = counting_source(tmp_path, "a", [400, 300], 0, weight=3, validation_tokens=50)
    b = counting_source(tmp_path, "b", [400], 1000, weight=1)
    later = counting_source(tmp_path, "later", [100], 2000, weight=0)
    return stream_of(a, b, later, phases=PHASES)


def changed(stream, **changes):
    return TokenStream(replace(stream.recipe, **changes))


def test_a_state_is_three_plain_values_without_a_path(stream, tmp_path):
    state = stream.state_at(10)
    assert {key: type(value) for key, value in state.items()} == {
        "version": int,
        "step": int,
        "history": str,
    }
    assert tmp_path.name not in state["history"]
    assert stream.resume_step(json.loads(json.dumps(state))) == 10


def test_a_source_and_weights_for_a_future_step_are_accepted(stream, tmp_path):
    new = counting_source(tmp_path, "anneal", [400], 3000, weight=0)
    phase = Phase(10, weights={"a": 1, "b": 1, "anneal": 2})
    longer = changed(stream, sources=[new, *stream.recipe.sources], phases=[*PHASES, phase])
    assert longer.resume_step(stream.state_at(10)) == 10
    tokens = first_tokens(stream, range(10)) + first_tokens(longer, range(10, 40))
    assert len(set(tokens)) == len(tokens)
    assert longer.samples_before(40)["anneal"] == 60


def test_what_has_not_decided_the_past_may_change(stream, tmp_path):
    state, (a, b, _) = stream.state_at(10), stream.recipe.sources
    write_npy(tmp_path / "later/more.npy", np.arange(50))
    for changes in [
        {},
        {"sources": [b, a]},
        {"sources": [replace(a, weight=6, max_passes=9), replace(b, weight=2.0)]},
        {"phases": [*PHASES, Phase(8, weights={"a": 5, "b": 5}), Phase(10, skip_steps=5)]},
        {"eot_token_id": 3, "vocab_size": 5000},
    ]:
        assert changed(stream, **changes).resume_step(state) == 10


def test_a_moved_and_converted_corpus_gives_the_same_batches(stream, tmp_path):
    state, expected = stream.state_at(10), first_tokens(stream, range(10, 20))
    sources = []
    for source in stream.recipe.sources:
        for number, path in enumerate(sorted((tmp_path / source.name).iterdir())):
            write_megatron(tmp_path / "moved" / source.name / f"part-{number}", np.load(path))
        shutil.rmtree(tmp_path / source.name)
        sources.append(replace(source, paths=tmp_path / "moved" / source.name))
    moved = changed(stream, sources=sources)
    assert moved.resume_step(state) == 10
    assert first_tokens(moved, range(10, 20)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"global_batch_size": 16}, "global_batch_size at step 0 was 8 and is now 16"),
        ({"phases": PHASES[:1]}, "global_batch_size at step 6 was 4 and is now 8"),
        (
            {"phases": PHASES[1:]},
            "weights at step 3 differ .'a' had a share of 0.5 and now has 0.75",
        ),
        ({"phases": [*PHASES, Phase(9, skip_steps=2)]}, "skip_steps at step 9 was 0 and is now 2"),
    ],
)
def test_another_recipe_for_the_past_is_an_error_or_a_warning_that_says_what(
    stream, changes, message
):
    other, state = changed(stream, **changes), stream.state_at(10)
    with pytest.raises(StateError, match=message):
        other.resume_step(state)
    with pytest.warns(UserWarning, match=message):
        assert other.resume_step(state, strict=False) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda folder: write_npy(folder / "b/added.npy", np.arange(50)),
            r"'b' had 1 files with 400 tokens, and now has 2 with 450 .*added\.npy",
        ),
        (lambda folder: (folder / "a/0000.npy").unlink(), "'a' had 2 files .* now has 1"),
        (
            lambda folder: write_npy(folder / "b/0000.npy", np.arange(400)),
            r"'b' has other tokens .*b/0000\.npy",
        ),
    ],
)
def test_other_files_in_a_source_that_was_drawn_from_are_named(stream, tmp_path, change, message):
    change(tmp_path)
    with pytest.raises(StateError, match=message):
        changed(stream).resume_step(stream.state_at(10))


def test_files_that_now_sort_in_another_order_are_an_error(tmp_path):
    stream = stream_of(counting_source(tmp_path, "a", [50, 50]))
    (tmp_path / "a/0000.npy").rename(tmp_path / "a/0002.npy")
    with pytest.raises(StateError, match="'a' has files whose names sort in another order"):
        changed(stream).resume_step(stream.state_at(1))


def test_a_renamed_source_or_another_validation_cut_is_an_error(stream):
    state, (a, b, _) = stream.state_at(2), stream.recipe.sources
    with pytest.raises(StateError, match="'b' was drawn from and is now missing"):
        changed(stream, sources=[a, replace(b, name="c")], phases=()).resume_step(state)
    with pytest.raises(StateError, match="650 tokens, and now has 2 with 640"):
        changed(stream, sources=[replace(a, validation_tokens=60), b]).resume_step(state)


def test_the_state_of_the_other_split_is_an_error(stream):
    with pytest.raises(StateError, match="split was 'train' and is now 'validation'"):
        TokenStream(stream.recipe, split="validation").resume_step(stream.state_at(1))


def test_another_seq_len_is_an_error_even_when_not_strict(stream):
    with pytest.raises(StateError, match="seq_len was 4 and is now 8"):
        changed(stream, seq_len=8).resume_step(stream.state_at(10), strict=False)


def test_a_state_beyond_max_passes_is_an_error(stream):
    a, b, _ = stream.recipe.sources
    short = changed(stream, sources=[a, Source("b", b.paths, weight=1, max_passes=0.1)])
    with pytest.raises(StateError, match="at step 10, but .* 'b' beyond max_passes"):
        short.resume_step(stream.state_at(10))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state | {"version": 4}, "format version 4.*Update pipeline_data"),
        (lambda state: {"version": 7}, "format version 7"),
        (lambda state: {"loader": state}, r"not the keys \['loader'\]"),
        (lambda state: None, "not NoneType"),
        (lambda state: state | {"step": -1}, "damaged"),
        (lambda state: state | {"step": 2.5}, "damaged"),
        (lambda state: {"version": 1, "step": 3}, "damaged"),
        (lambda state: state | {"history": state["history"][:-5]}, "damaged"),
        (lambda state: state | {"history": "[]"}, "damaged"),
        (lambda state: state | {"history": None}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_clearly(stream, damage, message):
    with pytest.raises(StateError, match=message):
        stream.resume_step(damage(stream.state_at(10)), strict=False)


def test_a_new_option_of_a_source_is_in_the_state_without_a_word_elsewhere(tmp_path):
    @dataclasses.dataclass(frozen=True, init=False)
    class Newer(Source):
        flavour: str = "plain"

    path = write_npy(tmp_path / "a.npy", range(100))
    state, source = stream_of(Source("a", path)).state_at(1), Newer("a", path)
    assert stream_of(source).state_at(1) == state
    vars(source)["flavour"] = "sour"
    with pytest.raises(StateError, match="had the flavour .* and now has 'sour'"):
        stream_of(source).resume_step(state)
