"""transformers' own Trainer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline_data import Phase, PipelineLoader, RecipeError, StateError, TokenStream
from pipeline_data.integrations.transformers import StreamDataset
from tests.integrations.support import SEQ_LEN, torchrun, write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.trainer]


@pytest.fixture
def job():
    from tests.integrations import transformers_job

    return transformers_job


def test_two_ranks_train_on_the_streams_steps_and_resume_exactly(job, tmp_path):
    stream = write_recipe(tmp_path)
    torchrun(tmp_path, job.__name__)
    rows = np.concatenate([stream.batch(step).input_ids for step in range(5)])
    for rank in range(2):
        whole, resumed = torch.load(tmp_path / f"rank{rank}.pt")
        share = rows.reshape(-1, 2, 2, SEQ_LEN)[:, rank].reshape(-1, SEQ_LEN).tolist()
        assert (whole["rows"], resumed["rows"]) == (share, share[3 * 4 :])
        torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
        assert 0 < resumed["eval_loss"] == whole["eval_loss"]

    batch = stream.batch(0)
    inputs, positions, targets = map(
        torch.tensor, (batch.input_ids, batch.position_ids, batch.targets)
    )
    logits = job.small_llama()(inputs, position_ids=positions, use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert whole["losses"][0] == pytest.approx(loss.item(), rel=1e-4)


def test_a_resume_with_another_past_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path)
    job.train(None, output_dir="run", gradient_accumulation_steps=4)
    write_recipe(tmp_path, seed=1)
    with pytest.raises(StateError, match="seed was 0"):
        job.train("run/checkpoint-3", output_dir="run", gradient_accumulation_steps=4)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("train_sampling_strategy", "random"),
        ("remove_unused_columns", True),
        ("ignore_data_skip", True),
        ("auto_find_batch_size", True),
        ("use_cache", True),
        ("max_steps", -1),
        ("gradient_accumulation_steps", 3),
        ("accelerator_config", {"split_batches": True}),
    ],
)
def test_a_setting_that_would_break_the_order_is_named(job, tmp_path, setting, value):
    stream = write_recipe(tmp_path, global_batch_size=4)
    right = job.SETTINGS | {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    assert len(StreamDataset(stream, job.TrainingArguments(tmp_path, **right))) == 20
    with pytest.raises(RecipeError, match=setting):
        StreamDataset(stream, job.TrainingArguments(tmp_path, **right | {setting: value}))
    growing = TokenStream(replace(stream.recipe, phases=[Phase(2, global_batch_size=8)]))
    with pytest.raises(RecipeError, match="one batch size"):
        StreamDataset(growing, job.TrainingArguments(tmp_path, **right))


def test_a_wrapped_loader_as_train_dataset_gets_a_warning(job, tmp_path):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            for batch in PipelineLoader(write_recipe(tmp_path), micro_batch_size=2):
                yield from ({"input_ids": row, "labels": row} for row in batch.input_ids)

    args = job.TrainingArguments(tmp_path, **job.SETTINGS | {"max_steps": 1})
    with pytest.warns(UserWarning, match="Give the Trainer a StreamDataset"):
        job.Trainer(job.small_llama(), args, train_dataset=Wrapped()).train()


def test_items_follow_a_change_of_length(job, tmp_path):
    stream = write_recipe(tmp_path, global_batch_size=4, phases=[Phase(2, seq_len=2 * SEQ_LEN)])
    right = job.SETTINGS | {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    dataset = StreamDataset(stream, job.TrainingArguments(tmp_path, **right))
    expected = [row for step in range(5) for row in stream.batch(step).targets.tolist()]
    assert [dataset[i]["shift_labels"].tolist() for i in range(20)] == expected
