"""Real processes in a gloo world on loopback, which run the functions that a test hands them."""

import contextlib
import functools
import logging.handlers
import multiprocessing.connection
import os
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pipeline_data import Topology

CONTEXT = multiprocessing.get_context("forkserver")  # torch is imported once for all ranks
CONTEXT.set_forkserver_preload([__name__, "torch.distributed.pipelining", "pytest"])


class Ranks:
    def __init__(self, size, *, join=True):
        """Without `join`, they are in no process group yet."""
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, self.processes = [], []
        for rank in range(size):
            pipe, their_end = CONTEXT.Pipe()
            port = self.store.port if join else None
            process = CONTEXT.Process(target=_serve, args=(their_end, port, rank, size))
            process.start()
            their_end.close()
            self._pipes.append(pipe)
            self.processes.append(process)

    def run(self, function, *arguments, answering=None, timeout=120):
        """What `function` returns on each rank in `answering`. A failure ends all ranks."""
        deadline = time.monotonic() + timeout
        ranks, results = answering or range(len(self._pipes)), {}
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            while awaited := {self._pipes[rank]: rank for rank in ranks if rank not in results}:
                ready = multiprocessing.connection.wait(awaited, deadline - time.monotonic())
                assert ready, f"the ranks {list(awaited.values())} hang"
                results[awaited[ready[0]]], failure = ready[0].recv()
                assert not failure, f"rank {awaited[ready[0]]} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.keep(0)

    def keep(self, count):
        """Ends all ranks but the first ones."""
        del self._pipes[count:]
        while len(self.processes) > count:
            process = self.processes.pop()
            process.kill()
            process.join()


def _serve(pipe, port, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    os.environ["RANK"] = str(rank)
    if port:
        store = dist.TCPStore("127.0.0.1", port)
        timeout = timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def topology_of(**sizes):
    return Topology.from_mesh(mesh_of(**sizes))


@contextlib.contextmanager
def logged():
    """Gives a function that lists the package's messages so far. A rank has no `caplog`."""
    logger, handler = logging.getLogger("pipeline_data"), logging.handlers.BufferingHandler(1000)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lambda: [record.getMessage() for record in handler.buffer]
    finally:
        logger.removeHandler(handler)
