"""A loss or a step of the user's own is right, or an error before the first update."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from pipeline_data import RecipeError, TokenStream
from tests.integrations.support import write_chats, write_recipe

pytestmark = pytest.mark.slow
tf = pytest.importorskip("transformers")

from .models import after_one_step, assert_step_is, small, tokenizer, trainer_of  # noqa: E402


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path)


def shifted(outputs, labels, num_items_in_batch=None):
    total = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


class TakesMeans(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


@pytest.mark.parametrize("cure", ["model_accepts_loss_kwargs", "loss_is_scaled_for_ga"])
def test_means_are_not_added_up(chats, cure):
    trainer = trainer_of(small(), chats, kind=TakesMeans)
    with pytest.raises(RecipeError, match="not divide by num_items.*accepts_loss_kwargs = False"):
        trainer.train()
    setattr(trainer, cure, False)
    assert_step_is(after_one_step(small(), chats), trainer)


@pytest.mark.parametrize(
    ("settings", "more"),
    [({"label_smoothing_factor": 1e-7}, {}), ({}, {"compute_loss_func": shifted})],
)
def test_a_target_that_the_loss_does_not_read_is_not_counted(tmp_path, settings, more):
    """The model knows no token better than another, so that is the mean over any targets."""
    model = small()
    torch.nn.init.zeros_(model.lm_head.weight)
    trainer = trainer_of(model, write_recipe(tmp_path), settings, **more)
    losses = [trainer.evaluate()["eval_loss"], trainer.train().training_loss]
    assert losses == pytest.approx([torch.tensor(model.vocab_size).log().item()] * 2, rel=1e-5)


def test_a_model_that_does_not_shift_is_refused_and_its_cure_is_right(chats):
    with pytest.raises(RecipeError, match="learn to copy its input.*compute_loss_func"):
        trainer_of(small("bart"), chats, options={"unpack": True}).train()
    cured = trainer_of(small("bart"), chats, options={"unpack": True}, compute_loss_func=shifted)
    assert_step_is(after_one_step(small("bart"), chats), cured)


def test_a_fused_loss_is_right(chats):
    class Fused(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets, _ = inputs.pop("shift_labels"), inputs.pop("labels")
            logits = model.lm_head(model.model(**inputs).last_hidden_state)
            return F.cross_entropy(logits.mT, targets, reduction="sum") / num_items_in_batch

    assert_step_is(after_one_step(small(), chats), trainer_of(small(), chats, kind=Fused))


def test_a_module_gets_only_the_inputs_that_it_takes(chats):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = small()

        def forward(self, input_ids, position_ids, labels):
            return self.inner(input_ids, position_ids=position_ids, labels=labels, use_cache=False)

    loss, weights = after_one_step(small(), chats)
    expected = loss, {f"inner.{name}": weight for name, weight in weights.items()}
    assert_step_is(expected, trainer_of(Own(), chats))


@pytest.mark.parametrize("name", ["training_step", "prediction_step"])
def test_a_step_that_goes_round_compute_loss_is_refused(chats, name):
    kind = type("Own", (tf.Trainer,), {name: lambda _, model, inputs, *__: model(**inputs).loss})
    trainer = trainer_of(small(), chats, {"eval_strategy": "epoch"}, kind=kind)
    with pytest.raises(RecipeError, match=f"{name} runs the model without compute_loss"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("num_rows", [1, 5])
def test_a_last_step_that_is_padded_has_the_loss_of_its_rows(tmp_path, num_rows):
    stream = write_chats(tmp_path, num_rows=num_rows)
    trainer = trainer_of(small(), stream, settings={"max_steps": -1, "num_train_epochs": 1})
    assert_step_is(after_one_step(small(), stream), trainer)


@pytest.mark.parametrize("takes_means", [False, True])
def test_a_step_without_a_target_changes_no_weight(chats, takes_means):
    class Multiplies(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs["shift_labels"]
            each = F.cross_entropy(model(**inputs).logits.mT, targets.clamp(0), reduction="none")
            count = (targets >= 0).sum().clamp(min=1) if takes_means else num_items_in_batch
            return (each * (targets >= 0)).sum() / count

    def no_targets(row):
        row.is_target[:] = False

    sources = [replace(source, transforms=[no_targets]) for source in chats.recipe.sources]
    trainer = trainer_of(
        small(), TokenStream(replace(chats.recipe, sources=sources)), kind=Multiplies
    )
    trainer.model_accepts_loss_kwargs = not takes_means
    assert_step_is((0.0, small().state_dict()), trainer)


def test_trl_trains_a_mixture_of_experts_with_its_balancing_loss(chats):
    trl = pytest.importorskip("trl")
    more = {"kind": trl.SFTTrainer, "config": trl.SFTConfig, "processing_class": tokenizer()}
    trainer = trainer_of(small("qwen3_moe"), chats, {"bf16": False}, **more)
    right, _ = after_one_step(small("qwen3_moe"), chats)
    assert trainer.train().training_loss == pytest.approx(right, abs=0.01)
