"""The training loop of one rank. This is the file to copy."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from pipeline_data import PipelineLoader, Recipe, TokenStream, Topology

from .model import Stage
from .report import Report

MICRO_BATCH_SIZE = 2
MICRO_BATCH_NUM = 4  # in one run of the schedule; a larger step accumulates gradients over several


def train(
    recipe: Recipe, pp_size: int, end_step: int, checkpoint: Path, checkpoint_step: int
) -> Report:
    """Train up to `end_step`. Resume from `checkpoint` if it exists, else save it on the way."""
    device = join_the_world()
    dp_size = dist.get_world_size() // pp_size
    mesh = init_device_mesh(device.type, (pp_size, dp_size), mesh_dim_names=("pp", "dp"))
    topology = Topology.from_mesh(mesh)
    loader = PipelineLoader(
        TokenStream(recipe),
        topology,
        micro_batch_size=MICRO_BATCH_SIZE,
        device=device,
        end_step=end_step,
    )

    assert recipe.vocab_size
    model = Stage(recipe.vocab_size, topology.pp_rank, pp_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    stage = PipelineStage(model, topology.pp_rank, pp_size, device, group=topology.pp_group)
    schedule = Schedule1F1B(stage, MICRO_BATCH_NUM, summed_loss, scale_grads=False)
    state = {"model": Training(model, optimizer), "loader": loader}
    if checkpoint.exists():
        dcp.load(state, checkpoint_id=checkpoint)

    report = Report()
    for batch in loader:
        losses: list[torch.Tensor] = []
        for part in batch.split(MICRO_BATCH_NUM):
            part_losses: list[torch.Tensor] = []
            schedule.step(
                *[part.input_ids] if stage.is_first else [],
                target=part.targets,
                losses=part_losses,
                return_outputs=False,
                segment_ids=part.segment_ids,
                position_ids=part.position_ids,
            )
            losses += part_losses

        # A sum over the whole step, divided by all its targets, is the same on every layout.
        num_targets = torch.tensor(batch.num_targets, device=device)
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        for tensor in (num_targets, *gradients):
            dist.all_reduce(tensor, group=topology.dp_group)
        num_targets.clamp_(min=1)  # loss masks can leave a step without any
        for gradient in gradients:
            gradient /= num_targets
        optimizer.step()
        optimizer.zero_grad()

        report.add(loader, batch, sum(loss.item() for loss in losses) / int(num_targets))
        if batch.step + 1 == checkpoint_step:
            dcp.save(state, checkpoint_id=checkpoint)

    loader.close()
    dist.destroy_process_group()
    return report


def join_the_world() -> torch.device:
    """Over NCCL if each rank of this node can have a GPU, and else over gloo."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def summed_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


class Training:
    """Model and optimizer, under keys that do not depend on the layout."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._parts = model, optimizer
        self._options = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = state_dict.get_state_dict(*self._parts, options=self._options)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state_dict.set_state_dict(*self._parts, **state, options=self._options)
