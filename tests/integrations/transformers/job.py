"""One of two ranks: the manual's examples, single steps on several layouts, and mistakes."""

import os
from pathlib import Path

import torch
import transformers as tf
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState

from pipeline_data import Recipe, RecipeError, TokenStream
from tests.integrations.support import SEQ_LEN, example

from . import models

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
SETTINGS |= {"max_steps": 5, "save_steps": 3, "logging_steps": 1, "optim": "sgd"}
SETTINGS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SETTINGS |= {"per_device_eval_batch_size": 4, "learning_rate": 0.1}


def train(checkpoint, name="train.py", **settings):
    model, seen = models.small(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.extend(ids[0]))
    names = {"TrainingArguments": tf.TrainingArguments, "Trainer": tf.Trainer, "model": model}
    names |= {"settings": SETTINGS | {"output_dir": f"{name}.out"} | settings}
    names |= {"checkpoint": checkpoint, "tokenizer": models.tokenizer()}
    exec(example("guide.md", name), names)
    trainer = names["trainer"]
    return {
        "rows": [row.tolist() for row in seen if len(row) == SEQ_LEN],  # not the proof's
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": model.state_dict(),
        "eval_loss": trainer.evaluate()["eval_loss"],
    }


def one_step(model, rows, **settings):
    """The loss and the whole weights after it, or the error."""
    AcceleratorState._reset_state()  # noqa: SLF001
    settings |= {"per_device_train_batch_size": rows, "ddp_backend": "gloo", "logging_steps": 1}
    trainer = models.trainer_of(model, TokenStream(Recipe.from_toml("recipe.toml")), settings)
    try:
        loss = trainer.train().training_loss
    except RecipeError as error:
        return str(error)
    weights = model.state_dict().items()
    return loss, {name: getattr(w, "full_tensor", w.clone)() for name, w in weights}


def sharded(**sizes):
    split = tf.DistributedConfig(**sizes)
    return tf.AutoModelForCausalLM.from_pretrained(Path("model"), distributed_config=split)


if __name__ == "__main__":
    found = {name: train(None, name, ddp_backend="gloo") for name in ("train.py", "sft.py")}
    ParallelismConfig._validate_accelerator = lambda *_: None  # noqa: SLF001, it demands a GPU
    returns_means = models.small()
    returns_means.accepts_loss_kwargs = False
    found |= {
        "dp": one_step(models.small(), 2),
        "dp, a model that returns means": one_step(returns_means, 2),
        "too few rows": one_step(models.small(), 1),
        "a leak": one_step(models.small("mpt"), 2),
        "tp": one_step(sharded(tp_size=2), 4),
        "tp counted as dp": one_step(sharded(tp_size=2), 2),
        "fsdp": one_step(sharded(fsdp_size=2), 2),
        "cp": one_step(models.small(), 4, parallelism_config=ParallelismConfig(cp_size=2)),
    }
    torch.save(found, f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
