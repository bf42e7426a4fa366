"""The ranks of the whole job."""

import os

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def size() -> int:
    """Also before there is a process group, if a launcher has announced one."""
    return dist.get_world_size() if has_group() else int(os.getenv("WORLD_SIZE") or 1)


def rank(other_cure: str = "") -> int:
    if has_group():
        return dist.get_rank()
    if size() > 1:
        raise ValueError(
            f"WORLD_SIZE is {size()}, but there is no process group yet, so every rank would read "
            f"everything. Call torch.distributed.init_process_group first{other_cure}."
        )
    return 0
