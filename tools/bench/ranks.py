"""Runs jobs on the ranks of one group: real processes, over gloo."""

import datetime
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pipeline_data import Topology

from .processes import in_processes
from .setting import Setting

TIMEOUT_SECONDS = 120

Turns = dict[str, list[float]]
Job = Callable[[Topology], Turns]


def joined(ranks: list[Turns], join: Callable[..., Any]) -> Turns:
    return {name: join([rank[name] for rank in ranks], axis=0).tolist() for name in ranks[0]}


def on_ranks(setting: Setting, size: int, *jobs: Job, dimension: str = "pp") -> list[list[Turns]]:
    """For each job, the result of each rank."""
    with setting.scratch() as folder:
        ranks = [partial(_rank, folder / "store", r, size, dimension, jobs) for r in range(size)]
        return [list(results) for results in zip(*in_processes(ranks), strict=True)]


def _rank(store: Path, rank: int, size: int, dimension: str, jobs: Iterable[Job]) -> list[Turns]:
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    try:
        group: dict[str, Any] = {dimension: dist.group.WORLD}
        return [job(Topology.from_groups(**group)) for job in jobs]
    finally:
        dist.destroy_process_group()
