"""The usual scripts give the loss and gradient of their documents run one by one, or an error."""

import pickle
import random
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline_data import RecipeError, TokenStream
from tests.integrations.support import SEQ_LEN, VOCAB_SIZE, write_chats, write_recipe

pytestmark = pytest.mark.slow
tf = pytest.importorskip("transformers")

from . import models  # noqa: E402
from .models import after_one_step, assert_step_is, small, trainer_of  # noqa: E402

RECURRENT = ["lfm2", "mamba2", "qwen3_5_text", "qwen3_next", "granitemoehybrid"]


@pytest.fixture
def chats(tmp_path):
    return write_chats(tmp_path)


def pads_and_masks(items):
    """A collator as people write them for single documents."""
    input_ids = torch.stack([item["input_ids"] for item in items])
    return {"input_ids": input_ids, "labels": input_ids.clone(), "attention_mask": input_ids != 7}


@pytest.mark.parametrize(
    "arguments",
    [
        lambda _: {},
        lambda t: {"processing_class": t},
        lambda t: {"data_collator": tf.DataCollatorForLanguageModeling(t, mlm=False)},
        lambda t: {"data_collator": tf.DataCollatorForSeq2Seq(t, pad_to_multiple_of=64)},
        lambda _: {"data_collator": tf.DataCollatorWithFlattening()},
        lambda _: {"data_collator": pads_and_masks},
        lambda t: {"data_collator": partial(tf.DataCollatorForLanguageModeling(t, mlm=False))},
    ],
    ids=["plain", "processing_class", "language", "seq2seq", "flattening", "own", "wrapped"],
)
def test_every_usual_collator_keeps_documents_apart(chats, arguments):
    trainer = trainer_of(small(), chats, **arguments(models.tokenizer()))
    assert_step_is(after_one_step(small(), chats), trainer)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "gemma3_text", "qwen3_moe"])
def test_models_that_heed_positions_are_right_also_from_model_init(chats, family):
    make = partial(small, family)
    trainer = trainer_of(None, chats, {"use_cache": True}, model_init=lambda: make())
    assert_step_is(after_one_step(make(), chats), trainer)


def test_windows_are_right_with_workers_and_the_callback(tmp_path):
    stream = write_recipe(tmp_path)
    trainer = trainer_of(small(), stream, {"dataloader_num_workers": 1})
    trainer.add_callback(trainer.train_dataset.callback())
    assert_step_is(after_one_step(small(), stream), trainer)


def test_a_model_that_returns_means_is_weighted_by_its_targets(chats):
    model = small()
    model.accepts_loss_kwargs = False
    assert_step_is(after_one_step(model, chats), trainer_of(model, chats))


@pytest.mark.parametrize("rows", [1, 4])
def test_flash_attention_gets_the_bounds(chats, rows, monkeypatch):
    flash, calls = tf.modeling_flash_attention_utils, []
    kernels = models.flash_attention, models.flash_attention_varlen, None, None, None
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: calls.append(1) or kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    model = small()
    model.config._attn_implementation = "flash_attention_2"  # noqa: SLF001
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows}
    assert_step_is(after_one_step(small(), chats), trainer_of(model, chats, settings))
    assert calls


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "qwen3_next"])
def test_recurrent_layers_with_kernels_get_the_bounds(chats, family, monkeypatch):
    model = small(family)
    expected, module = after_one_step(model, chats), sys.modules[type(model).__module__]
    for name, by_document in {
        "causal_conv1d_fn": models.convolution_by_document,
        "torch_chunk_gated_delta_rule": models.delta_rule_by_document,
    }.items():
        if hasattr(module, name):
            monkeypatch.setattr(module, name, by_document(getattr(module, name)))
    assert_step_is(expected, trainer_of(model, chats))


@pytest.mark.parametrize("family", [*RECURRENT, "mpt", "falcon_mamba"])
def test_a_model_that_would_leak_is_refused_and_its_cure_is_right(chats, family):
    for start in (tf.Trainer.train, tf.Trainer.evaluate):
        with pytest.raises(RecipeError, match="(see each other in|fails on packed).*unpack=True"):
            start(trainer_of(small(family), chats))
    cured = trainer_of(small(family), chats, options={"unpack": True})
    assert_step_is(after_one_step(small(family), chats), cured)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", RECURRENT)
def test_state_that_crosses_documents_in_silence_is_found(chats, family, dtype):
    """As in a release of transformers whose layers pass over the bounds."""
    model = small(family, initializer_range=0.1).to(dtype)  # or the layers add less than rounding
    ignored = {"seq_idx", "cu_seq_lens_q"}
    model.register_forward_pre_hook(
        lambda _, a, k: (a, {name: k[name] for name in k.keys() - ignored}), with_kwargs=True
    )
    with pytest.raises(RecipeError, match="see each other in"):
        trainer_of(model, chats).train()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [0.02, 0.3])
def test_rounding_and_dropout_are_no_leak(chats, dtype, scale):
    sizes = {"num_hidden_layers": 6, "hidden_size": 128, "moe_intermediate_size": 96}
    model = small("qwen3_moe", **sizes, initializer_range=scale, attention_dropout=0.1).to(dtype)
    assert trainer_of(model, chats).train().global_step == 1


def test_a_model_that_sees_later_documents_is_refused(chats):
    def masks_nothing(items):
        length = len(items[0]["input_ids"])
        return {"attention_mask": torch.ones(len(items), 1, length, length, dtype=torch.bool)}

    with pytest.raises(RecipeError, match="see each other in Llama"):
        trainer_of(small(), chats, data_collator=masks_nothing).train()


class DropsPositions(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = {"labels": inputs["labels"], "num_items_in_batch": num_items_in_batch}
        return model(input_ids=inputs["input_ids"], **labels).loss


def counts_through(items):
    return {"position_ids": torch.arange(len(items[0]["input_ids"])).repeat(len(items), 1)}


class RunsTwice(DropsPositions):
    def compute_loss(self, model, inputs, **keywords):
        model(**inputs)
        return super().compute_loss(model, inputs, **keywords)


@pytest.mark.parametrize(
    "culprit", [{"kind": DropsPositions}, {"kind": RunsTwice}, {"data_collator": counts_through}]
)
def test_a_leak_in_the_users_own_code_is_found_unless_allowed(chats, culprit):
    with pytest.raises(RecipeError, match='see each other in Llama.*allow=."leaky_model"'):
        trainer_of(small(), chats, **culprit).train()
    allowed = TokenStream(replace(chats.recipe, allow=["leaky_model"]))
    assert trainer_of(small(), allowed, **culprit).train().global_step == 1


def test_a_collator_may_take_targets_away_but_not_change_tokens(chats):
    def drops_some(items):
        input_ids = torch.stack([item["input_ids"] for item in items])
        return {"labels": input_ids.masked_fill(input_ids < 20, -100)}

    model, seen = small(), []
    model.register_forward_pre_hook(
        lambda _, a, k: seen.append(k["shift_labels"]), with_kwargs=True
    )
    trainer_of(model, chats, data_collator=drops_some).train()
    targets = chats.batch(0).targets
    assert ((targets >= 0) & (targets < 20)).any()
    assert torch.cat(seen[-2:]).tolist() == np.where(targets < 20, -100, targets).tolist()
    with pytest.raises(RecipeError, match="data_collator changes input_ids"):
        trainer_of(model, chats, data_collator=lambda items: pads_and_masks(items[:1])).train()


def test_the_proof_disturbs_no_weight_buffer_or_random_state(chats):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1 + random.random() + np.random.random()
            return x

    def train(allow):
        model = small(attention_dropout=0.5)
        model.model.norm = torch.nn.Sequential(model.model.norm, Counts())
        stream = TokenStream(replace(chats.recipe, allow=allow))
        trainer_of(model, stream, {"max_steps": 2}).train()
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train([]), train(["leaky_model"]), rtol=0, atol=0)


def test_with_cross_document_attention_a_row_is_one_text(chats):
    batch, model = chats.batch(0), small("lfm2")
    logits = model(torch.tensor(batch.input_ids)).logits
    expected = F.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.targets).flatten())
    trainer = trainer_of(model, chats, options={"cross_document_attention": True})
    assert trainer.train_dataset[0]["position_ids"].tolist() == list(range(SEQ_LEN))
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 4, 64])
def test_eval_loss_is_the_mean_over_targets_at_any_batch_size(chats, rows, unpack):
    def metrics(prediction):
        logits, labels = map(torch.tensor, (prediction.predictions, prediction.label_ids))
        return {"again": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item()}

    model, settings = small(initializer_range=0.3), {"per_device_eval_batch_size": rows}
    trainer = trainer_of(model, chats, settings, {"unpack": unpack}, compute_metrics=metrics)
    found, expected = trainer.evaluate(), models.held_out_loss(model, chats)
    logged = trainer.state.log_history[-1]["eval_loss"]
    assert [found["eval_loss"], found["eval_again"], logged] == pytest.approx([expected] * 3, 1e-5)


def test_a_trainer_that_meets_the_rows_only_in_evaluate_is_right(chats):
    model = small(initializer_range=0.3)
    given = trainer_of(model, chats)
    trainer = tf.Trainer(model, given.args, processing_class=models.tokenizer())
    found = trainer.evaluate(given.eval_dataset)["eval_loss"]
    assert found == pytest.approx(models.held_out_loss(model, chats), rel=1e-5)


def test_another_dataset_of_the_same_trainer_is_left_as_it_is(chats):
    other = [{"input_ids": ids, "labels": ids} for ids in ([3, 4, 5], [6, 5, 4])]
    trainer = trainer_of(small(), chats, processing_class=models.tokenizer())
    trainer.train()
    plain = tf.Trainer(trainer.model, trainer.args, processing_class=models.tokenizer())
    assert trainer.evaluate(other)["eval_loss"] == plain.evaluate(other)["eval_loss"]


def test_a_wrapped_dataset_needs_the_callback(chats):
    def make():
        trainer = trainer_of(small(), chats, processing_class=models.tokenizer())
        rows = trainer.train_dataset
        trainer.train_dataset = torch.utils.data.Subset(rows, range(len(rows)))
        return trainer, rows

    with pytest.raises(RecipeError, match="through another dataset.* callback()"):
        make()[0].train()
    trainer, rows = make()
    trainer.add_callback(rows.callback())
    assert_step_is(after_one_step(small(), chats), trainer)
    # That one trainer knows the rows does not help the next, nor a worker that is spawned.
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    for args in (trainer.args, replace(trainer.args, **workers)):
        with pytest.raises(RecipeError, match="through another dataset"):
            tf.Trainer(small(), args, train_dataset=trainer.train_dataset).train()


@pytest.mark.parametrize("vocab_size", [None, VOCAB_SIZE])
def test_a_vocabulary_that_is_too_small_is_named(chats, vocab_size):
    stream = TokenStream(replace(chats.recipe, vocab_size=vocab_size))
    with pytest.raises(RecipeError, match="vocabulary is too small: it has 30 tokens"):
        trainer_of(small(vocab_size=30), stream).train()


@pytest.fixture
def sft():
    trl = pytest.importorskip("trl")
    options = {"kind": trl.SFTTrainer, "processing_class": models.tokenizer()}
    return options | {"config": partial(trl.SFTConfig, bf16=False)}


@pytest.mark.parametrize(
    "settings",
    [{}, {"packing": True, "max_length": 5}, {"padding_free": True, "max_length": None}, None],
)
def test_sft_trainer_is_right_as_it_stands(chats, sft, settings):
    plain = {"config": tf.TrainingArguments} if settings is None else {}
    trainer = trainer_of(small(), chats, settings, **sft | plain)
    assert_step_is(after_one_step(small(), chats), trainer)
    assert trainer.state.log_history[-1]["num_tokens"] == 8 * SEQ_LEN  # none of the proof's
    expected = models.held_out_loss(trainer.model, chats)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    tf.Trainer.create_model_card(trainer)
    with pytest.raises(AttributeError, match="its recipe decides the rows"):
        trainer.train_dataset.shuffle()
    copy = pickle.loads(pickle.dumps(trainer.train_dataset))  # as a spawned worker gets it
    assert copy[3]["input_ids"].tolist() == chats.batch(0).input_ids[3].tolist()


def test_sft_trainer_with_lora_is_right_and_finds_a_leak(chats, sft):
    peft = pytest.importorskip("peft")
    lora = partial(peft.LoraConfig, target_modules=["q_proj", "v_proj"])
    trainer = trainer_of(small(), chats, **sft, peft_config=lora(task_type="CAUSAL_LM"))
    twin = peft.get_peft_model(small(), lora(task_type="CAUSAL_LM"))
    twin.load_state_dict(trainer.model.state_dict())
    assert_step_is(after_one_step(twin, chats), trainer)
    with pytest.raises(RecipeError, match="see each other in Mpt"):
        trainer_of(small("mpt"), chats, **sft, peft_config=lora(target_modules=["Wqkv"])).train()


def test_sft_trainers_own_masks_are_not_taken_for_granted(tmp_path, sft):
    with pytest.raises(RecipeError, match="completion_only_loss is set, but .* no loss masks"):
        trainer_of(small(), write_recipe(tmp_path), {"completion_only_loss": True}, **sft)
