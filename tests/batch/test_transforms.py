"""Exclude, MaskRepeats and users' functions. test_fill_in_the_middle.py has the third."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import (
    Exclude,
    FillInTheMiddle,
    MaskRepeats,
    PipelineLoader,
    Recipe,
    RecipeError,
    Source,
    TokenStream,
    TransformError,
)
from tests.cli.conftest import cli
from tests.corpora import stream_of, write_megatron, write_npy, write_raw

__all__ = ["cli"]

KINDS = [{}, {"boundaries": "index"}, {"packing": "best_fit"}]
KINDS += [{"packing": "whole", "overlong": "split", "pad_to_multiple": 4}]
KINDS += [kind | {"shuffle": "documents"} for kind in KINDS[1:]]
END = 999


def documents_in(folder, lengths, *, is_masked=False, **options):
    """Each token of document `n` is `n + 1`, but for the delimiter."""
    tokens = np.repeat(1 + np.arange(len(lengths)), lengths)
    tokens[np.cumsum(lengths) - 1] = END
    path = write_megatron(folder / "a", tokens, lengths=lengths)
    if is_masked:
        write_raw(f"{path}.loss", np.arange(len(tokens)) % 3 > 0, "uint8")
    return Source("a", path, **options)


@given(
    lengths=st.lists(st.integers(2, 30), min_size=12, max_size=30),
    listed=st.sets(st.integers(0, 11)),
    options=st.sampled_from(KINDS),
    is_masked=st.booleans(),
)
def test_exclude_at_a_resume_changes_only_its_documents_from_its_step_on(
    tmp_path_factory, lengths, listed, options, is_masked
):
    source = documents_in(tmp_path_factory.mktemp("a"), lengths, is_masked=is_masked, **options)
    settings = {"seq_len": 12, "eot_token_id": END, "allow": "cut_chats"}
    before = stream_of(source, **settings)
    after = stream_of(replace(source, transforms=[Exclude(listed, start_step=2)]), **settings)
    assert after.resume_step(before.state_at(2)) == 2
    for step in range(5):
        old, new = before.batch(step), after.batch(step)
        is_listed = np.zeros_like(old.input_ids, bool)
        for row, _, number, column, length in zip(*before.documents(step), strict=True):
            is_listed[row, column : column + length] = number in listed and step >= 2
        loses_target = is_listed | (np.isin(old.targets - 1, [*listed]) & (step >= 2))
        assert np.array_equal(new.input_ids, np.where(is_listed, 0, old.input_ids))
        assert np.array_equal(new.targets, np.where(loses_target, -100, old.targets))
        assert np.array_equal(new.position_ids, old.position_ids)
        assert np.array_equal(new.segment_ids, old.segment_ids)


def test_no_excluded_token_is_moved_out_of_reach(tmp_path):
    """Without a delimiter, a window is one segment of several documents."""
    transforms = [FillInTheMiddle(100, 101, 102, rate=1), Exclude(range(0, 40, 2))]
    source = documents_in(tmp_path, [6] * 40, transforms=transforms)
    batch = stream_of(source, seq_len=30, allow="wrong_delimiter").batch(0)
    seen = np.append(batch.input_ids, batch.targets)
    assert not (seen[seen < 100] % 2).any() and 100 in seen


def test_a_list_may_have_held_out_documents_but_no_others(tmp_path):
    source = documents_in(tmp_path, [5] * 20, validation_tokens=50, boundaries="index")
    listing = replace(source, transforms=[Exclude(range(20))])
    assert not stream_of(listing).batch(0).input_ids.any()
    assert stream_of(listing, split="validation").batch(0).input_ids.all()
    for own in (source, replace(source, validation_tokens=0)):
        with pytest.raises(RecipeError, match="has the number 20, but .* from 0 to 19"):
            stream_of(replace(own, transforms=[Exclude([3, 20])]))


def longest_run(tokens, period):
    """How often some `period` tokens come in a row."""
    found = 1
    for start in range(len(tokens)):
        unit = tokens[start : start + period]
        while tokens[start : start + (found + 1) * period] == unit * (found + 1):
            found += 1
    return found


RUNS = st.tuples(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(1, 6))


@given(
    st.lists(st.lists(RUNS, max_size=4), min_size=1, max_size=6),
    st.integers(2, 6),
    st.integers(1, 5),
)
def test_mask_repeats_masks_the_segments_with_a_run(tmp_path_factory, runs, min_count, max_period):
    texts = [[token for unit, count in own for token in unit * count] + [9] for own in runs]
    path = write_npy(tmp_path_factory.mktemp("a") / "a.npy", np.concatenate(texts))
    source = Source("a", path, packing="whole", pad_to_multiple=64)  # padding is no run
    transform = MaskRepeats(min_count=min_count, max_period=max_period)
    old, new = (
        stream_of(replace(source, transforms=own), seq_len=256, eot_token_id=9).batch(0)
        for own in ([], [transform])
    )
    assert np.array_equal(new.input_ids, old.input_ids)
    for row, segment in {(r, s) for r in range(8) for s in old.segment_ids[r]}:
        own = old.segment_ids[row] == segment
        tokens = [token for token in old.input_ids[row, own].tolist() if token]
        is_junk = any(longest_run(tokens, p) >= min_count for p in range(1, max_period + 1))
        assert np.array_equal(new.targets[row, own], np.where(is_junk, -100, old.targets[row, own]))


def scramble(row):
    row.tokens[row.segment_ends[0] - 1] = 70_000 + row.random.integers(1000)
    row.is_target[-1] = row.step % 2


def test_a_function_changes_all_fields_alike_in_stream_and_loader(tmp_path):
    source = documents_in(tmp_path, [5, 3] * 20 + [1], transforms=[scramble])
    stream = pickle.loads(
        pickle.dumps(stream_of(source, seq_len=8, global_batch_size=20, eot_token_id=END))
    )
    with PipelineLoader(stream, micro_batch_size=2, balance=True, end_step=2) as loader:
        for batch in loader:
            whole = stream.batch(batch.step)
            assert np.array_equal(batch.targets, whole.targets[batch.rows])
            assert batch.num_targets == 20 * (7 + batch.step)
            assert batch.cu_seqlens[0].tolist() == [0, 5, 8, 13, 16]
            assert np.array_equal(whole.targets[:, 3], whole.input_ids[:, 4])
    assert loader.stats["scramble/a"] == 2 * 20 + 20
    drawn = [stream.batch(step).input_ids[:, 4] for step in (0, 1)]
    assert np.min(drawn) >= 70_000 and len(np.unique(drawn)) > 35


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: 1 / 0, "has raised ZeroDivisionError"),
        (lambda row: row.tokens.fill(1000), "the id 1,000, but ids run from 0 to 999"),
        (lambda row: row.tokens.fill(-100), "the id -100.* set row.is_target"),
        (lambda row: row.tokens + 1, "has returned something"),
        (lambda row: setattr(row, "tokens", row.tokens[1:]), "changed the length"),
        (lambda row: setattr(row, "tokens", row.tokens / 2), "must leave integers"),
        (lambda row: row.segment_ends.fill(1), "read-only"),
        (lambda row: setattr(row, "loss_mask", ~row.is_target), "not row.loss_mask"),
        (lambda row: setattr(row, "segment_ends", [4]), "not row.segment_ends"),
    ],
)
def test_a_function_that_is_wrong(tmp_path, function, message):
    stream = stream_of(documents_in(tmp_path, [9] * 9, transforms=[function]), vocab_size=1000)
    with pytest.raises(TransformError, match=f"of source 'a', at step 7, .*{message}"):
        stream.batch(7)


def test_the_loader_refuses_a_stream_with_a_batch_of_its_own(tmp_path):
    class Changed(TokenStream):
        def batch(self, *arguments, **options):
            return super().batch(*arguments, **options)

    with pytest.raises(TypeError, match="transforms="):
        PipelineLoader(Changed(stream_of(documents_in(tmp_path, [9])).recipe), micro_batch_size=1)


def test_transforms_in_a_recipes_file_and_in_the_commands(cli):
    Path("list.txt").write_text("0\n")
    transforms = [
        Exclude("list.txt"),
        FillInTheMiddle(7, 8, 9, rate=1, start_step=5),
        MaskRepeats(),
    ]
    source = documents_in(Path.cwd(), [10, 40, 14], packing="whole", transforms=transforms)
    recipe = Recipe([source], seq_len=64, global_batch_size=1, eot_token_id=END)
    Path("recipe.toml").write_text(recipe.to_toml())
    assert Recipe.from_toml("recipe.toml") == recipe
    shares = cli.json("plan", "recipe.toml")["sources"][0]["transforms"]
    assert (shares["exclude"], shares["fill_in_the_middle"]) == (10 / 64, (39 + 13) / 64)
    (row,) = cli.json("show", "recipe.toml", "--step", 0)["rows"]
    assert [s["transforms"] for s in row["segments"]] == [["mask_repeats"], [], ["exclude"]]
    assert row["token_ids"][:-1] == TokenStream(recipe).batch(0).input_ids[0].tolist()
    assert "changed by fill_in_the_middle" in cli.ok("show", "recipe.toml", "--step", 5)
    Path("recipe.toml").write_text(recipe.to_toml().replace('"mask_repeats"', '"os.system"'))
    assert "kind of a transform must be one of" in cli.error("plan", "recipe.toml")
    with pytest.raises(RecipeError, match="names no code"):
        replace(recipe, sources=[replace(source, transforms=[scramble])]).to_toml()
