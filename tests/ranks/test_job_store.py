"""The job's store is none of the user's concern: not its size, nor what a restart leaves in it."""

import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from pipeline_data import PipelineLoader, Topology
from tests.corpora import counting_source
from tests.loaders.expected import steps_of
from tests.ranks.world import Ranks, topology_of

pytestmark = pytest.mark.slow


def use_loaders(stream, layout, count):
    for _ in range(count):
        with PipelineLoader(stream, topology_of(**layout), micro_batch_size=2) as loader:
            assert steps_of(loader, 1) + steps_of(loader, 1) == [0, 1]
            dist.barrier()
            micro_batches = loader.micro_batches()
            loader.load_state_dict(stream.state_at(5))  # while the ranks are still meeting
            assert next(micro_batches).step == 5
            dist.barrier()


@pytest.mark.parametrize(("layout", "warm_up"), [({"pp": 2, "dp": 2}, 1), ({"pp": 2, "tp": 2}, 8)])
def test_loaders_and_loops_leave_no_keys_behind(ranks, stream, layout, warm_up):
    ranks.run(use_loaders, stream, layout, warm_up)
    before = ranks.store.num_keys()
    ranks.run(use_loaders, stream, layout, 4)
    assert ranks.store.num_keys() == before


def load_in_one_of_two_jobs(stream, port):
    job, rank = divmod(int(os.environ["RANK"]), 2)
    store = dist.PrefixStore(f"job {job}", dist.TCPStore("127.0.0.1", port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    topology = Topology.from_groups(pp=dist.group.WORLD)
    for _ in range(5):
        store.underlying_store.add("arrivals", 1)
        while store.underlying_store.add("arrivals", 0) < 4 * (_ + 1):
            os.sched_yield()
        with PipelineLoader(
            stream, topology, micro_batch_size=2, start_step=job, timeout=20
        ) as loader:
            assert steps_of(loader, 1) == [job]
            dist.barrier()


def test_two_jobs_may_share_a_store_under_prefixes(stream):
    with Ranks(4, join=False) as ranks:
        ranks.run(load_in_one_of_two_jobs, stream, ranks.store.port)


def close_with_two_interfaces(stream):
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo,lo"),
        PipelineLoader(stream, topology_of(pp=4), micro_batch_size=2) as loader,
    ):
        before = set(threading.enumerate())
        steps_of(loader, 1 + 3 * (dist.get_rank() == 0) // 2)  # rank 0's thread waits for the rest
        dist.barrier()
        if dist.get_rank() == 0:
            loader.close()
            assert set(threading.enumerate()) <= before
        dist.barrier()


def test_close_ends_the_thread_although_gloo_is_given_several_interfaces(ranks, stream):
    ranks.run(close_with_two_interfaces, stream)


RESTARTED = """
import os, signal, time
import torch.distributed as dist
from pipeline_data import *

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
# gloo's own keys need a prefix to survive a restart. The loader's are given none.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
store = dist.PrefixStore(f"{attempt}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
dist.distributed_c10d._get_default_store().set("pipeline_data/job", "the same in every attempt")

stream = TokenStream(Recipe([Source("a", "a")], seq_len=4, global_batch_size=8, seed=attempt))
topology = Topology.from_groups(pp=dist.group.WORLD)
loader = PipelineLoader(stream, topology, micro_batch_size=2, start_step=10 * attempt, timeout=60)
steps = [batch.step for _, batch in zip(range(3), loader)]
dist.barrier()
if attempt == 0 and rank == 1:  # it dies while rank 0 is making a second loader
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)
PipelineLoader(stream, topology, micro_batch_size=2, timeout=60)
os.write(1, f"{attempt} {steps}\\n".encode())
dist.barrier()
"""


def test_a_job_that_torchrun_restarts_ignores_the_keys_of_the_attempt_before(tmp_path):
    counting_source(tmp_path, "a", [1000])
    (tmp_path / "train.py").write_text(RESTARTED)
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    options += " --run-path --start-method fork"  # the ranks need not import torch again
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "train.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=200, text=True)
    assert output.count("1 [10, 11, 12]\n") == 2
