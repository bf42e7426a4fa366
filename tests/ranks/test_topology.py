"""Meshes and groups as trainers build them."""

import warnings

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pipeline_data import PipelineLoader, Topology, TransposedLoader
from tests.loaders.expected import steps_of
from tests.ranks.world import Ranks, mesh_of

pytestmark = pytest.mark.slow
needs_unflatten = pytest.mark.skipif(
    not hasattr(DeviceMesh, "_unflatten"), reason="this torch is too old for torchtitan's meshes"
)


def place(topology):
    return [
        getattr(topology, f"{a}_{what}") for a in ("pp", "dp", "cp") for what in ("rank", "size")
    ]


def load(stream, topology):
    with PipelineLoader(stream, topology, micro_batch_size=2, context_layout="whole") as loader:
        assert steps_of(loader, 4) == [0, 1, 2, 3]
        dist.barrier()
        return place(topology), loader.stats["bytes_received"] > 0


def load_from_groups(stream, axes):
    mesh = mesh_of(outer=2, inner=2)
    groups = dict(zip(axes, map(mesh.get_group, ("outer", "inner")), strict=True))
    with warnings.catch_warnings(action="error"):
        return load(stream, Topology.from_groups(**groups))


def test_groups_give_each_rank_its_place(ranks, stream):
    assert ranks.run(load_from_groups, stream, ["pp", "dp"]) == [
        ([rank // 2, 2, rank % 2, 2, 0, 1], True) for rank in range(4)
    ]
    assert ranks.run(load_from_groups, stream, ["cp", "same_data"]) == [
        ([0, 1, 0, 1, rank // 2, 2], False) for rank in range(4)
    ]


def give_wrong_groups():
    inner = mesh_of(outer=2, inner=2).get_group("inner")
    with pytest.raises(ValueError, match="dp and cp share the ranks .* leaves out the CP ranks"):
        Topology.from_groups(dp=dist.group.WORLD, cp=inner)
    with pytest.raises(ValueError, match="span 2 of the world's 4 ranks"):
        Topology.from_groups(dp=inner)
    with pytest.raises(TypeError, match="pp must be a process group"):
        Topology.from_groups(pp=[0, 1])
    with pytest.raises(TypeError, match="same_data must be a process group"):
        Topology.from_groups(same_data=[3])


def test_groups_that_are_no_grid_are_refused(ranks):
    ranks.run(give_wrong_groups)


def titan_mesh(**sizes):
    """Unflattened from the world, with the fake backend for each dimension of one rank."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    world = init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
    fakes = {name: "fake" for name, size in sizes.items() if size == 1}
    return world._unflatten(0, tuple(sizes.values()), tuple(sizes), fakes)  # noqa: SLF001


def load_from_titan_meshes(stream):
    mesh = titan_mesh(pp=2, batch=2, cp=1, tp=1)
    with_tp = titan_mesh(pp=1, batch=2, cp=1, tp=2)
    return [load(stream, Topology.from_mesh(m)) for m in (mesh, with_tp["pp", "batch", "cp"])]


@needs_unflatten
def test_torchtitans_mesh_serves_whole_and_as_a_slice_without_tp(ranks, stream):
    assert ranks.run(load_from_titan_meshes, stream) == [
        [([rank // 2, 2, rank % 2, 2, 0, 1], True), ([0, 1, rank // 2, 2, 0, 1], False)]
        for rank in range(4)
    ]


def give_slices_that_lose_an_axis():
    for mesh in mesh_of(pp=2, batch=2), titan_mesh(pp=2, batch=2):
        with pytest.raises(ValueError, match="other slices would get the same rows"):
            Topology.from_mesh(mesh["pp"])


@needs_unflatten
def test_a_slice_without_the_dp_ranks_is_refused(ranks):
    ranks.run(give_slices_that_lose_an_axis)


def give_fsdp():
    mesh = mesh_of(pp=2, fsdp=2)
    with pytest.raises(ValueError, match="'fsdp' is named in no role"):
        Topology.from_mesh(mesh)
    assert Topology.from_mesh(mesh, dp="fsdp").dp_size == 2


def test_fsdp_is_not_taken_for_dp_without_a_word(ranks):
    ranks.run(give_fsdp)


def dry_run(stream):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    topology = Topology.from_mesh(mesh_of(pp=2, batch=2, tp=2))
    with pytest.warns(UserWarning, match='"fake" and "mpi" backends, so each reads all its rows'):
        found = load(stream, topology)
    with pytest.raises(ValueError, match='ownership="replicated"'):
        TransposedLoader([], topology, micro_batch_num=2)
    return found


def test_a_dry_run_under_the_fake_backend_gets_its_ranks_rows(stream):
    with Ranks(1, join=False) as alone:
        assert alone.run(dry_run, stream) == [([1, 2, 0, 2, 0, 1], False)]
