"""One rank of the manual's example for torchtitan, on a CPU. It records what the model gets."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.integrations.support import example

RECORD = {"inputs": [], "labels": [], "losses": {}, "validation": {}}


def shim_the_gpu():
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()  # it imports triton
    with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
        from torchtitan.tools import utils

    utils.device_module = mock.Mock(
        get_device_name=lambda _: "cpu",
        current_device=lambda: 0,
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
        synchronize=torch.cpu.synchronize,
    )
    # gloo cannot multiply as it sums. torchtitan's factor is 1, so a plain sum is the same.
    torch.distributed.ReduceOp.PREMUL_SUM = lambda _: torch.distributed.ReduceOp.SUM


def record(*, runs_model):
    from torchtitan.components.metrics import MetricsProcessor
    from torchtitan.train import Trainer

    prepare = Trainer.post_dataloading_process

    def recording(trainer, *arguments):
        inputs, labels, *rest = prepare(trainer, *arguments)
        RECORD["inputs"] += inputs.tolist()
        RECORD["labels"] += labels.tolist()
        return inputs, labels, *rest

    def without_the_model(trainer, *, input_dict, labels, **_):
        trainer.post_dataloading_process(input_dict, labels)
        for parameter in trainer.model_parts[0].parameters():
            parameter.grad = torch.zeros_like(parameter)
        return torch.zeros(())

    Trainer.post_dataloading_process = recording
    if not runs_model:
        Trainer.forward_backward_step = without_the_model
    MetricsProcessor.log = lambda _, step, loss, *a, **k: RECORD["losses"].update({step: loss})
    MetricsProcessor.log_validation = lambda _, loss, step: RECORD["validation"].update(
        {step: float(loss)}
    )


if __name__ == "__main__":
    name = sys.argv.pop(1)
    shim_the_gpu()
    record(runs_model=name != "cp")
    exec(example("torchtitan.md"))
    Path(f"{name}{os.environ['RANK']}.json").write_text(json.dumps(RECORD))
