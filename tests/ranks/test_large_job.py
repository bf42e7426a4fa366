"""A job of 32 processes on four hosts, which are network namespaces around a bridge."""

import contextlib
import ctypes
import os
import shutil
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pipeline_data import (
    ExchangeError,
    PipelineLoader,
    Recipe,
    Source,
    TokenStream,
    Topology,
    shared_stream,
)
from tests.corpora import documents, write_megatron
from tests.ranks.test_hosts import CLONE_NEWNET, ip, leave_the_network
from tests.ranks.world import Ranks
from tools.servers.backends import Buckets
from tools.servers.environment import only_loopback
from tools.servers.proxy import Proxy

HUB, PER_HOST = "10.1.0.254", 8

kept = {}  # in each process, from one call to the next


def recipe_under(root):
    options = {"storage_options": {"hedge_seconds": 1000, "stall_seconds": 100}}
    sources = [
        Source("a", f"{root}/a", **options),
        Source("b", f"{root}/b", packing="best_fit", **options),
    ]
    return Recipe(sources, seq_len=32, global_batch_size=32, eot_token_id=0)


def start_the_hub(root, pids):
    ip(
        # A bridge without an address takes a port's, and changes it when that host is lost.
        "link add hub address 02:00:00:00:00:01 type bridge",
        f"address add {HUB}/24 dev hub",
        "link set hub up",
        "link set lo up",
    )
    for number, pid in enumerate(pids):
        cable = f"link add host{number} type veth peer name eth0 netns {pid}"
        ip(cable, f"link set host{number} master hub up")
    kept["proxy"] = Proxy(Buckets(root), host=HUB)
    kept["store"] = dist.TCPStore(HUB, 29500, is_master=True, wait_for_workers=False)
    with only_loopback(kept["proxy"].url()):
        shared_stream(recipe_under("s3://bucket"), balance=True)
    return kept["proxy"].url()


def count_requests():
    return len(kept["proxy"].take_records())


def move_to_a_host(pids):
    host, place = divmod(int(os.environ["RANK"]), PER_HOST)
    with open(f"/proc/{pids[host]}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    if not place:
        ip(f"address add 10.1.0.{host + 1}/24 dev eth0", "link set eth0 up", "link set lo up")


def start(url, size):
    rank = int(os.environ["RANK"])
    kept.setdefault("environment", contextlib.ExitStack()).enter_context(only_loopback(url))
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = dist.PrefixStore(f"{size}", dist.TCPStore(HUB, 29500))
    dist.init_process_group("gloo", None, timedelta(seconds=200), size, rank, store)
    kept["stream"] = shared_stream(recipe_under("s3://bucket"), balance=True)


def train(sizes, state, loses_a_host):
    """Each step's rows and their targets, the state after three steps, and whether it failed."""
    mesh = dist.device_mesh.init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "dp"))
    topology, steps = Topology.from_mesh(mesh), []
    options = {"micro_batch_size": 1, "balance": True, "end_step": 99 if loses_a_host else 6}
    try:
        with PipelineLoader(kept["stream"], topology, timeout=100, **options) as loader:
            loader.load_state_dict(state)
            for batch in loader:
                steps.append((batch.step, batch.rows.tolist(), batch.targets.tolist()))
                if batch.step < 3 or not loses_a_host:
                    dist.all_reduce(count := torch.tensor(len(batch.rows)), group=topology.dp_group)
                    assert count == 32
                    state = loader.state_dict()
                if batch.step == 2:
                    dist.barrier()
                if batch.step == 3 and loses_a_host and dist.get_rank() >= 3 * PER_HOST:
                    os.kill(os.getpid(), signal.SIGKILL)
    except ExchangeError:
        return steps, state, True
    finally:
        dist.destroy_process_group()
    return steps, state, False


def leave_if_first():
    return int(os.environ["RANK"]) % PER_HOST or leave_the_network()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_opens_once_trains_loses_a_host_and_resumes_on_half(tmp_path):
    for number, name in enumerate(["a/0", "a/1", "b/0", "b/1"]):
        write_megatron(tmp_path / "bucket" / name, documents(20_000, number))
    local = TokenStream(recipe_under(tmp_path / "bucket"))
    with Ranks(1, join=False) as hub:
        if not (shutil.which("ip") and all(hub.run(leave_the_network))):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        with Ranks(32, join=False) as ranks:
            assert all(ranks.run(leave_if_first))
            pids = [process.pid for process in ranks.processes[::PER_HOST]]
            (url,) = hub.run(start_the_hub, tmp_path, pids)
            of_one_process = hub.run(count_requests)
            ranks.run(move_to_a_host, pids)
            ranks.run(start, url, 32, timeout=250)
            assert hub.run(count_requests) == of_one_process != [0]
            # Each pipeline has a stage on every host.
            before = ranks.run(
                train, (4, 8), local.state_at(0), True, answering=range(24), timeout=250
            )
            assert all(has_failed and state["step"] == 3 for _, state, has_failed in before)
            ranks.keep(16)
            ranks.run(start, url, 16)
            after = ranks.run(train, (2, 8), before[0][1], False)
    assert all(state == local.state_at(6) and not has_failed for _, state, has_failed in after)
    for results, steps in ((before, range(3)), (after, range(3, 6))):
        for step in steps:
            shares = [own[1:] for taken, *_ in results for own in taken if own[0] == step]
            assert sorted(row for rows, _ in shares[:8] for row in rows) == [*range(32)]
            assert all(
                targets == local.batch(step, rows).targets.tolist() for rows, targets in shares
            )
