"""Starts the ranks of an example on this machine, as torchrun would."""

import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from torch.distributed.launcher.api import LaunchConfig, elastic_launch

T = TypeVar("T")


def launch(num_ranks: int, function: Callable[..., T], *arguments: Any) -> list[T]:
    """What `function(*arguments)` returns on each rank."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=num_ranks,
        run_id=function.__name__,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    results = elastic_launch(config, function)(*arguments)
    return [results[rank] for rank in range(num_ranks)]
