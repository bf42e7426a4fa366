"""One rank of the manual's example for transformers: a run, and a resumption from its middle."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from tests.integrations.support import VOCAB_SIZE, example

SETTINGS = {
    "use_cpu": True,
    "max_steps": 5,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "save_steps": 3,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "report_to": [],
    "disable_tqdm": True,
}


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=1, **sizes))


def train(checkpoint, **settings):
    model, seen = small_llama(), []
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    names = {"TrainingArguments": TrainingArguments, "Trainer": Trainer, "model": model}
    names |= {"settings": SETTINGS | settings, "checkpoint": checkpoint}
    exec(example("transformers.md"), names)
    trainer = names["trainer"]
    return {
        "rows": list(seen),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": model.state_dict(),
        "eval_loss": trainer.evaluate()["eval_loss"],
    }


if __name__ == "__main__":
    whole = train(None, output_dir="whole", ddp_backend="gloo")
    resumed = train("whole/checkpoint-3", output_dir="resumed", ddp_backend="gloo")
    torch.save([whole, resumed], f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
