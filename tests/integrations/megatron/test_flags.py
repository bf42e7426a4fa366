"""Megatron's flags as a recipe. Only the tests marked `trainer` need Megatron itself."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline_data import Exclude, FillInTheMiddle, RecipeError, TokenStream
from pipeline_data.integrations.megatron import expectations, recipe_from_args
from tests.cli.support import write_bpe
from tests.corpora import write_megatron
from tests.integrations.support import write_recipe

# The last sequences are the long ones, so that a share of tokens is not that share of sequences.
LENGTHS = [5] * 90 + [200] * 11


@pytest.fixture
def prefixes(tmp_path):
    """Two pairs of one name, in which each token is the number of its sequence."""
    prefixes = [str(tmp_path / name / "text_document") for name in ("web", "code")]
    for prefix in prefixes:
        tokens = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
        write_megatron(prefix, tokens, lengths=LENGTHS, firsts=range(0, len(LENGTHS), 4))
    return prefixes


def recipe_of(eot_token_id=None, **flags):
    args = Namespace(**{"seq_length": 4, "global_batch_size": 2, "seed": 7} | flags)
    return recipe_from_args(args, eot_token_id=eot_token_id)


def sequences_in(recipe, split):
    stream = TokenStream(recipe, split=split)
    batches = map(stream.batch, range(stream.num_steps or sum(stream.num_windows.values())))
    return {*np.concatenate([batch.targets.ravel() for batch in batches]).tolist()} - {-100}


@pytest.mark.parametrize(("split", "first"), [("969,30,1", 98), ("90, 5, 5", 91), ("1/1", 50)])
def test_split_counts_sequences(prefixes, split, first):
    recipe = recipe_of(data_path=prefixes, split=split)
    assert sequences_in(recipe, "train") == set(range(first))
    assert sequences_in(recipe, "validation") == set(range(first, len(LENGTHS)))


@pytest.mark.slow
@pytest.mark.trainer
@pytest.mark.parametrize("split", ["969,30,1", "98,2,0", "0.5,0.25,0.25", "1,1,1", "949,50,1"])
def test_it_trains_on_the_sequences_that_megatrons_own_builder_does(prefixes, split, tmp_path):
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.tokenizers import MegatronTokenizer

    tokenizer = MegatronTokenizer.from_pretrained(
        metadata_path={"library": "null-text"}, vocab_size=200
    )
    switches = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False)
    config = GPTDatasetConfig(
        random_seed=0, sequence_length=4, blend=(prefixes[:1], None), split=split, **switches
    )
    config.tokenizer = tokenizer
    theirs = builder.BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config)
    recipe = recipe_of(data_path=prefixes[:1], split=split)
    assert sequences_in(recipe, "train") == set(theirs.build()[0].indices.tolist())


@pytest.mark.slow
@pytest.mark.trainer
@pytest.mark.parametrize("schedule", ["0:2 52:4 56:6 0.2k:12", "1K:16,0:3,7:5", "0:8"])
def test_a_schedule_of_batch_sizes_is_megatrons_at_every_step(prefixes, schedule):
    from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

    calculator, consumed = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, schedule, 4), 0
    stream = TokenStream(recipe_of(data_path=prefixes, step_batch_size_schedule=schedule))
    for step in range(99):
        calculator.update(consumed, True)
        assert stream.batch_size(step) == calculator.get_current_global_batch_size()
        consumed += stream.batch_size(step)


def test_every_way_to_name_a_blend_gives_the_same_sources(prefixes, tmp_path):
    web, code = prefixes
    words = ["0.5", web, "3", code, "0.5", web]
    (tmp_path / "blend.txt").write_text("\ufeff" + "\r\n".join(words) + "\r\n\r\n")
    (tmp_path / "blend.json").write_text(json.dumps({"train": " ".join(words), "valid": None}))
    for flags in (
        {"data_path": words, "split": "1"},
        {"data_args_path": tmp_path / "blend.txt", "split": "100,0,0"},
        {"train_data_path": words},
        {"per_split_data_args_path": tmp_path / "blend.json"},
    ):
        found = [(s.name, s.paths, s.weight, s.has_validation) for s in recipe_of(**flags).sources]
        assert found == [
            ("web/text_document", (web,), 1, False),
            ("code/text_document", (code,), 3, False),
        ]


def test_the_other_flags_carry_over(prefixes):
    recipe = recipe_of(
        eot_token_id=3,
        train_data_path=prefixes[:1],
        valid_data_path=prefixes[1:],
        eod_mask_loss=True,
        dataloader_inter_document_masking=True,
        rampup_batch_size=["1", "1", "10"],
    )
    assert (recipe.seed, recipe.eot_token_id, recipe.ignore_boundary_targets) == (7, 3, True)
    assert recipe.batch_size_ramp == {"start": 1, "increment": 1, "samples": 10}
    assert [s.validation_paths for s in recipe.sources] == [None, (prefixes[1],)]
    assert {source.boundaries for source in recipe.sources} == {"index"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sft": True}, "--sft reads JSON Lines"),
        ({"fim_data": True, "fim_no_prefix": "<x>"}, "--fim-no-prefix is not supported"),
        ({}, "name no data"),
        ({"data_path": ["nowhere"]}, "nowhere.idx does not exist"),
        ({"data_path": ["a", "a", "b"]}, "names a prefix twice"),
    ],
)
def test_flags_that_no_recipe_can_follow_are_refused(flags, message):
    with pytest.raises(RecipeError, match=message):
        recipe_of(**flags)


@pytest.mark.parametrize(
    ("release", "changes", "message"),
    [
        ((0, 16), {"pipeline_model_parallel_size": 3}, "Before 0.17.* hang the pipeline"),
        ((0, 18), {"micro_batch_size": 2}, "one row at a time"),
        ((0, 20), {"micro_batch_size": 2}, "Set variable_seq_lengths"),
        ((0, 20), {"create_attention_mask_in_dataloader": True}, "wait for ever"),
        ((0, 20), {"sft": False}, "only with --dataloader-inter-document-masking"),
    ],
)
def test_an_earlier_release_is_refused_where_it_cannot_work(
    tmp_path, monkeypatch, release, changes, message
):
    stream = write_recipe(tmp_path)
    monkeypatch.setattr(expectations, "release", lambda: release)
    check(monkeypatch, stream)
    with pytest.raises(RecipeError, match=message):
        check(monkeypatch, stream, **changes)


def check(monkeypatch, stream, **changes):
    args = {"sft": True, "micro_batch_size": 1, "train_iters": 5, "iterations_to_skip": []}
    args |= {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": None}
    args |= {"tensor_model_parallel_size": 2, "create_attention_mask_in_dataloader": False}
    args |= {"calculate_per_token_loss": False, "variable_seq_lengths": False} | changes
    variables = SimpleNamespace(_GLOBAL_ARGS=Namespace(**args))
    monkeypatch.setitem(sys.modules, "megatron.training.global_vars", variables)
    expectations.Expectations.of_this_run().check(stream, True, args["micro_batch_size"], 5)


def test_a_transform_that_takes_targets_away_needs_the_loss_by_token(tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path).recipe
    sources = [replace(source, transforms=[Exclude([0])]) for source in recipe.sources]
    stream = TokenStream(replace(recipe, sources=sources))
    monkeypatch.setattr(expectations, "release", lambda: (0, 20))
    check(monkeypatch, stream, calculate_per_token_loss=True)
    with pytest.raises(RecipeError, match="With transforms.*--calculate-per-token-loss"):
        check(monkeypatch, stream)


def test_the_flags_of_fill_in_the_middle(prefixes, tmp_path):
    tokens = {"prefix": "<p>", "middle": "<m>", "suffix": "<f>", "eod": "</s>"}
    write_bpe(path := tmp_path / "tokenizer.json", [*tokens.values()])
    ids = json.loads(path.read_text())["model"]["vocab"]
    flags = {f"fim_{part}_token": token for part, token in tokens.items()}
    flags |= {"data_path": prefixes, "fim_data": True, "fim_rate": 0.9, "fim_spm_rate": 0.1}
    with pytest.raises(RecipeError, match="needs a tokenizer.json"):
        recipe_of(**flags, tokenizer_type="GPT2BPETokenizer")
    flags |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(path)}
    recipe, sentinels = recipe_of(**flags), (ids["<p>"], ids["<m>"], ids["<f>"])
    expected = FillInTheMiddle(*sentinels, rate=0.9, spm_rate=0.1, tokenizer=path)
    assert {source.transforms for source in recipe.sources} == {(expected,)}
    assert recipe.eot_token_id == ids["</s>"]
    with pytest.raises(RecipeError, match="has no '<fim_middle>'. Name its own with --fim-middle"):
        recipe_of(**flags | {"fim_middle_token": "<fim_middle>"})
