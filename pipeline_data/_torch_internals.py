"""Every private or version-bound call to torch, so that a new release breaks one file at most."""

import os
import uuid
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def flattened(mesh: "DeviceMesh") -> "DeviceMesh":
    """The same ranks as a mesh of one dimension. Every rank must make this call."""
    return mesh._flatten()


def root_of(mesh: "DeviceMesh") -> "DeviceMesh":
    """The mesh that `mesh` is a slice of, or `mesh` itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)  # older releases, such as 2.6


def job_has_store() -> bool:
    """Under the "fake" backend of dry runs, and under MPI, the job's store does nothing."""
    return dist.get_backend() not in ("fake", "mpi")


def connect_to_job_store() -> dist.Store:
    """The store through which the job's ranks found each other, over a connection of its own.

    On torch's connection, a request would queue behind the trainer's wait for another rank, as
    when NCCL sets up. That rank may in turn be waiting for the request.
    """
    store = _job_store()
    if isinstance(store, dist.TCPStore):
        store = dist.TCPStore(store.host, store.port)
    # Jobs may share a server under prefixes, which torch does not tell. A name stands in for them.
    prefixed = dist.distributed_c10d._get_default_store()
    name = prefixed.compare_set("pipeline_data/job", "", uuid.uuid4().hex[:12])
    return dist.PrefixStore(name.decode(), store)


def job_store_host() -> str | None:
    store = _job_store()
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def gloo_device(interface: str, address: str) -> Any:
    """What gloo listens on: the interface if one is named, and else the address."""
    where = {"interface": interface} if interface else {"hostname": address}
    # Connecting lazily would need the store's keys after they are deleted.
    create: Any = dist.ProcessGroupGloo.create_device
    return create(**where, lazy_init=False) if "lazy_init" in create.__doc__ else create(**where)


def gloo_group(store: dist.Store, rank: int, size: int, device: Any, timeout: float) -> Any:
    """A group that is registered nowhere, so it ends with its last reference."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timedelta(seconds=timeout), 1
    return gloo(store, rank, size, options)


def _job_store() -> dist.Store:
    store: dist.Store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
