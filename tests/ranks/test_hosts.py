"""Two hosts, which are two network namespaces with two cables between them."""

import ctypes
import os
import shutil
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from pipeline_data import ExchangeError, PipelineLoader, Topology
from pipeline_data.ranks import network
from tests.loaders.expected import steps_of
from tests.ranks.world import Ranks, logged

CLONE_NEWNET = 0x40000000
STORE_PORT = 29500
STORE_PORT_IN_HEX = f":{STORE_PORT:X}"
# "docker0" has a cable that leads to no other host. The store is on "eth0".
NETWORKS = {"docker0": "172.17.0", "eth0": "10.1.0", "ib0": "10.2.0"}


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def leave_the_network():
    return ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0


def lay_cables(pids):
    ip("link add docker0 type veth peer name nowhere", "link set nowhere up", "link set lo up")
    if os.getpid() == pids[1]:
        ip(*(f"link add {n} type veth peer name {n} netns {pids[0]}" for n in ("ib0", "eth0")))


def join_the_job():
    rank = int(os.environ["RANK"])
    for name, prefix in NETWORKS.items():
        ip(f"address add {prefix}.{rank + 1}/24 dev {name}", f"link set {name} up")
    # On the store's own host, its name resolves to loopback, as in Debian's /etc/hosts.
    store = dist.TCPStore(["127.0.0.1", "10.1.0.1"][rank], STORE_PORT, 2, is_master=rank == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # only for the group that stands in for NCCL's
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]


@pytest.fixture(scope="module")
def hosts():
    with Ranks(2, join=False) as ranks:
        if not (shutil.which("ip") and all(ranks.run(leave_the_network))):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        ranks.run(lay_cables, [process.pid for process in ranks.processes])
        ranks.run(join_the_job)
        yield ranks


def pipeline_of_two(stream):
    return PipelineLoader(stream, Topology.from_groups(pp=dist.group.WORLD), micro_batch_size=2)


def open_connections():
    """This host's end of each and the other's, as /proc writes them."""
    lines = Path("/proc/thread-self/net/tcp").read_text().splitlines()[1:]
    return {tuple(line.split()[1:3]) for line in lines if line.split()[3] == "01"}


def exchange_under(stream, variables):
    """The addresses of this host on which the loader has connections, and its log."""
    before = open_connections()
    with mock.patch.dict(os.environ, variables), logged() as messages:
        with pipeline_of_two(stream) as loader:
            assert steps_of(loader, 3) == [0, 1, 2]
            new = [
                own
                for own, other in open_connections() - before
                if STORE_PORT_IN_HEX not in own + other
            ]
            dist.barrier()
        assert threading.active_count() == 1
        return [".".join(map(str, bytes.fromhex(own[:8])[::-1])) for own in new], messages()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "interface", "reason"),
    [
        ({}, "eth0", "on the route to the job's store"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib0", "from NCCL_SOCKET_IFNAME"),
        ({"NCCL_SOCKET_IFNAME": "=ib0,eth"}, "ib0", "from NCCL_SOCKET_IFNAME"),
        ({"NCCL_SOCKET_IFNAME": "^docker,eth"}, "ib0", "from NCCL_SOCKET_IFNAME"),
        ({"NCCL_SOCKET_IFNAME": "^lo"}, "eth0", "from NCCL_SOCKET_IFNAME"),
        ({"NCCL_SOCKET_IFNAME": "absent"}, "eth0", "on the route to the job's store"),
        ({"NCCL_SOCKET_IFNAME": "eth", "GLOO_SOCKET_IFNAME": "ib0"}, "ib0", "from GLOO_SOCKET"),
        ({"GLOO_SOCKET_IFNAME": "ib0,eth0"}, "ib0", "from GLOO_SOCKET_IFNAME"),
    ],
)
def test_the_interface_is_the_one_that_a_user_expects(hosts, stream, variables, interface, reason):
    for rank, (addresses, messages) in enumerate(hosts.run(exchange_under, stream, variables)):
        assert addresses == [f"{NETWORKS[interface]}.{rank + 1}"]
        assert any(f"data at {addresses[0]} (" in line and reason in line for line in messages)


def fail_to_connect(stream, names):
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=names[dist.get_rank()]),
        mock.patch.object(network, "_GLOO_SECONDS", 0.3),
        pipeline_of_two(stream) as loader,
        pytest.raises(ExchangeError) as error,
    ):
        next(iter(loader))
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["lo", "lo"], ["PP rank 0 at 127.0.0.1 (lo, from", "PP rank 1 at 127.0.0.1"]),
        (["docker0"] * 2, ["PP rank 0 at 172.17.0.1 (docker0", "PP rank 1 at 172.17.0.2"]),
        (["eth0", "eth7"], ["PP rank 0 at 10.1.0.1", "PP rank 1 cannot listen there"]),
    ],
)
def test_hosts_that_cannot_connect_both_give_the_addresses_and_the_cure(
    hosts, stream, names, words
):
    for message in hosts.run(fail_to_connect, stream, names):
        assert all(word in message for word in [*words, "set GLOO_SOCKET_IFNAME"]), message


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", []),
        ("eth", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("ib, =", ["ib0"]),
        ("^eth,lo", ["ib0"]),
        ("^=eth1", ["lo", "eth10", "ib0"]),
    ],
)
def test_nccls_setting_is_read_as_nccl_reads_it(setting, allowed):
    assert network.nccl_matches(setting, ["lo", "eth1", "eth10", "ib0"]) == allowed
