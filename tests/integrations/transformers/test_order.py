"""transformers' own Trainer takes the stream's steps, on any layout."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from pipeline_data import Phase, PipelineLoader, RecipeError, StateError, TokenStream
from pipeline_data.integrations.transformers import StreamDataset, settings
from tests.integrations.support import SEQ_LEN, torchrun, write_chats, write_recipe

pytestmark = pytest.mark.slow
tf = pytest.importorskip("transformers")

from . import job, models  # noqa: E402


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder of a job on two ranks, its stream, and what each rank has found."""
    folder = tmp_path_factory.mktemp("two_ranks")
    stream = write_chats(folder)
    models.small().save_pretrained(folder / "model")
    torchrun(folder, job.__name__)
    return folder, stream, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def rows_of(stream, steps):
    return np.concatenate([stream.batch(step).input_ids for step in steps])


@pytest.mark.parametrize("page_example", ["train.py", "sft.py"])
def test_two_ranks_train_on_the_streams_steps_and_one_resumes(two_ranks, page_example, monkeypatch):
    folder, stream, ranks = two_ranks
    for rank, found in enumerate(ranks):
        share = rows_of(stream, range(5)).reshape(-1, 2, 2, SEQ_LEN)[:, rank]
        assert found[page_example]["rows"] == share.reshape(-1, SEQ_LEN).tolist()
    whole, model = ranks[0][page_example], models.small()
    assert whole["losses"][0] == pytest.approx(models.alone(model, stream, [0]).item(), rel=1e-4)
    model.load_state_dict(whole["weights"])
    assert whole["eval_loss"] == pytest.approx(models.held_out_loss(model, stream), rel=1e-5)

    monkeypatch.chdir(folder)
    checkpoint = f"{page_example}.out/checkpoint-3"
    resumed = job.train(checkpoint, page_example, per_device_train_batch_size=4)
    assert resumed["rows"] == rows_of(stream, [3, 4]).tolist()
    torch.testing.assert_close(resumed["weights"], whole["weights"])


@pytest.mark.parametrize("layout", ["dp", "dp, a model that returns means", "tp", "fsdp"])
def test_two_ranks_give_the_gradient_of_documents_run_one_by_one(two_ranks, layout):
    _, stream, ranks = two_ranks
    expected = models.after_one_step(models.small(), stream)
    torch.testing.assert_close(ranks[0][layout], expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("tp counted as dp", "is 2 * 2 * 1, but must be the recipe's global_batch_size, 8"),
        ("too few rows", "is 1 * 2 * 2, but must be the recipe's global_batch_size, 8"),
        ("cp", "accelerate drops the mask"),
        ("a leak", "see each other in Mpt"),
    ],
)
def test_a_mistake_stops_both_ranks_at_the_start(two_ranks, mistake, message):
    assert all(message in found[mistake] for found in two_ranks[2])


def test_a_resume_with_another_past_is_refused_without_being_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path)
    job.train(None, gradient_accumulation_steps=4)
    write_recipe(tmp_path, seed=1)
    with pytest.raises(StateError, match="seed was 0"):
        job.train("train.py.out/checkpoint-3", gradient_accumulation_steps=4)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("train_sampling_strategy", "random"),
        ("remove_unused_columns", True),
        ("ignore_data_skip", True),
        ("auto_find_batch_size", True),
        ("max_steps", -1),
        ("gradient_accumulation_steps", 3),
        ("accelerator_config", {"split_batches": True}),
    ],
)
def test_a_setting_that_would_break_the_order_is_named(tmp_path, setting, value):
    stream = write_recipe(tmp_path, global_batch_size=4)
    right = job.SETTINGS | {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    assert len(StreamDataset(stream, tf.TrainingArguments(tmp_path, **right))) == 20
    with pytest.raises(RecipeError, match=setting):
        StreamDataset(stream, tf.TrainingArguments(tmp_path, **right | {setting: value}))
    growing = TokenStream(replace(stream.recipe, phases=[Phase(2, global_batch_size=8)]))
    with pytest.raises(RecipeError, match="one batch size"):
        StreamDataset(growing, tf.TrainingArguments(tmp_path, **right))


def test_a_trainer_with_a_sampler_that_shuffles_is_refused(tmp_path):
    class Shuffles(tf.Trainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.RandomSampler(dataset)

    trainer = models.trainer_of(
        models.small(), write_chats(tmp_path), {"max_steps": 9}, kind=Shuffles
    )
    with pytest.raises(RecipeError, match="does not take the rows in order"):
        trainer.train()


def test_a_wrapped_loader_as_train_dataset_is_refused(tmp_path):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            for batch in PipelineLoader(write_recipe(tmp_path), micro_batch_size=2):
                yield from ({"input_ids": row, "labels": row} for row in batch.input_ids)

    args = tf.TrainingArguments(tmp_path, **job.SETTINGS | {"max_steps": 1})
    with pytest.raises(ValueError, match="use a StreamDataset"):
        tf.Trainer(models.small(), args, train_dataset=Wrapped()).train()


def test_items_follow_a_change_of_length(tmp_path):
    stream = write_recipe(tmp_path, global_batch_size=4, phases=[Phase(2, seq_len=2 * SEQ_LEN)])
    right = job.SETTINGS | {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    dataset = StreamDataset(stream, tf.TrainingArguments(tmp_path, **right))
    expected = [row for step in range(5) for row in stream.batch(step).targets.tolist()]
    assert [dataset[i]["shift_labels"].tolist() for i in range(20)] == expected


def test_a_raised_max_steps_goes_on_with_new_rows(tmp_path):
    stream = write_recipe(tmp_path)
    trainer, seen = models.trainer_of(models.small(), stream, {"save_strategy": "epoch"}), []
    trainer.train()
    step = trainer.training_step
    trainer.training_step = lambda m, batch, *a: (
        seen.append(batch["input_ids"]) or step(m, batch, *a)
    )
    trainer.args.max_steps = 3
    trainer.train(resume_from_checkpoint=True)
    assert torch.cat(seen).tolist() == rows_of(stream, [1, 2]).tolist()


def test_a_wrapper_that_is_too_short_is_refused(tmp_path):
    trainer = models.trainer_of(models.small(), write_recipe(tmp_path))
    trainer.add_callback((rows := trainer.train_dataset).callback())
    trainer.train_dataset, trainer.args.max_steps = torch.utils.data.Subset(rows, range(8)), 3
    with pytest.raises(RecipeError, match="8 rows, too few for 3 steps"):
        trainer.train()


def test_a_split_in_the_wrong_place_is_refused(tmp_path):
    trainer = models.trainer_of(models.small(), write_recipe(tmp_path))
    rows, held_out = trainer.train_dataset, trainer.eval_dataset
    trainer.train_dataset, trainer.eval_dataset = held_out, rows
    with pytest.raises(RecipeError, match="train_dataset is the validation split"):
        trainer.train()
    trainer.train_dataset = rows
    with pytest.raises(RecipeError, match="eval_dataset has the rows that are trained on"):
        trainer.train()
    trainer.eval_dataset = {"held_out": held_out, "trained": rows}
    assert trainer.train().global_step == 1 and "eval_trained_loss" in trainer.evaluate()


def test_a_mean_of_the_ranks_means_is_refused(tmp_path):
    args = tf.TrainingArguments(tmp_path, **models.ONE_STEP | {"gradient_accumulation_steps": 1})
    args.average_tokens_across_devices = False
    with mock.patch.object(type(args), "world_size", 2):
        settings.check(write_recipe(tmp_path, allow="mean_of_means"), args, 2)
        with pytest.raises(RecipeError, match="Set average_tokens_across_devices=True"):
            settings.check(write_recipe(tmp_path), args, 2)
