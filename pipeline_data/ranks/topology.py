"""Where this rank stands in the parallel layout."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch.distributed as dist

from .. import _checks, _torch_internals, _world

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Names = str | Iterable[str] | None


@dataclass(frozen=True, kw_only=True)
class Topology:
    """This rank's place along data, pipeline and context parallelism.

    Most trainers use `from_mesh`, `from_groups` or `data_parallel`. Ranks that agree in all three
    ranks below, as tensor-parallel ones do, get the same data.

    Args:
        dp_rank, dp_size: Data parallelism: each rank gets other rows.
        pp_rank, pp_size: Pipeline parallelism: all stages get the same rows, and share the reading.
        cp_rank, cp_size: Context parallelism: each rank gets other columns of the same rows.
        pp_group, dp_group, cp_group: torch's process groups, of any backend. No data is sent on
            them: they tell the loader which ranks to meet. Only the exchange needs one, `pp_group`.
        same_data_groups: Groups, such as the tensor-parallel one, whose loaders are compared too.

    Example:
        >>> loader = PipelineLoader(TokenStream(recipe), Topology(dp_size=2), micro_batch_size=2)
        >>> len(next(iter(loader)).input_ids), recipe.global_batch_size
        (2, 4)
    """

    dp_rank: int = 0
    dp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    pp_group: dist.ProcessGroup | None = None
    dp_group: dist.ProcessGroup | None = None
    cp_group: dist.ProcessGroup | None = None
    same_data_groups: tuple[dist.ProcessGroup, ...] = ()

    def __post_init__(self) -> None:
        for group in self.same_data_groups:
            _place_in("Each of same_data_groups", group)
        values = vars(self)
        for axis in ("dp", "pp", "cp"):
            size = _checks.integer(f"{axis}_size", values[f"{axis}_size"], 1)
            rank = _checks.index(f"{axis}_rank", values[f"{axis}_rank"], size)
            values.update({f"{axis}_size": size, f"{axis}_rank": rank})
            group = values[f"{axis}_group"]
            if group is not None and _place_in(f"{axis}_group", group) != (rank, size):
                raise ValueError(
                    f"This is rank {group.rank()} of {group.size()} in {axis}_group, but "
                    f"{axis}_rank is {rank} and {axis}_size is {size}. Pass the group's own."
                )

    @classmethod
    def from_mesh(
        cls,
        mesh: "DeviceMesh",
        *,
        dp: Names = ("dp", "dp_replicate", "dp_shard"),
        pp: str | None = "pp",
        cp: str | None = "cp",
        same_data: Names = ("tp",),
    ) -> Self:
        """The layout of a mesh whose every dimension is named in one of the four arguments.

        `batch` counts as a DP dimension too. Several DP dimensions are joined into one
        group, so every rank must make this call.
        """
        if not getattr(mesh, "mesh_dim_names", None):
            raise ValueError(f"mesh must be a DeviceMesh with mesh_dim_names, not {mesh!r}.")
        roles = {"dp": dp, "pp": pp, "cp": cp, "same_data": same_data}
        dimensions: dict[str, list[str]] = {role: [] for role in roles}
        for name in mesh.mesh_dim_names or ():
            claims = [role for role, names in roles.items() if name in _as_tuple(names)]
            if name == "batch" and not claims:
                claims = ["dp"]
            if len(claims) != 1:
                raise ValueError(
                    f"The mesh dimension {name!r} is named in {' and '.join(claims) or 'no role'}. "
                    "Name it in exactly one: dp=(...) if its ranks train on different rows, "
                    "same_data=(...) if on the same rows, or pp or cp."
                )
            dimensions[claims[0]].append(name)
        if mesh.get_coordinate() is None:
            raise ValueError(f"This rank is not in {mesh}. Pass a mesh that holds it.")
        _refuse_part_of_a_mesh(mesh, _as_tuple(same_data))
        tp_groups = [mesh.get_group(name) for name in dimensions["same_data"]]
        places: dict[str, Any] = {"same_data_groups": tuple(g for g in tp_groups if g.size() > 1)}
        for axis in ("dp", "pp", "cp"):
            if names := dimensions[axis]:
                joined = (
                    _torch_internals.flattened(mesh[tuple(names)])
                    if len(names) > 1
                    else mesh[names[0]]
                )
                group = joined.get_group()
                places[f"{axis}_group"] = group
                places[f"{axis}_rank"], places[f"{axis}_size"] = _place_in(axis, group)
        return cls(**places)

    @classmethod
    def from_groups(
        cls,
        *,
        dp: dist.ProcessGroup | None = None,
        pp: dist.ProcessGroup | None = None,
        cp: dist.ProcessGroup | None = None,
        same_data: dist.ProcessGroup | Iterable[dist.ProcessGroup] = (),
    ) -> Self:
        """The layout of this rank's process groups. An axis without a group has the size 1.

        `dp` must not include the CP ranks. `same_data` is the groups whose ranks get the same
        rows, such as the tensor-parallel one.
        """
        places: dict[str, Any] = {}
        groups = {axis: g for axis, g in {"dp": dp, "pp": pp, "cp": cp}.items() if g is not None}
        for axis, group in groups.items():
            places[f"{axis}_group"] = group
            places[f"{axis}_rank"], places[f"{axis}_size"] = _place_in(axis, group)
        alike = list(same_data) if isinstance(same_data, Iterable) else [same_data]
        alike = [group for group in alike if _place_in("Each of same_data", group)[1] > 1]
        _check_axes([*groups.items(), *(("same_data", group) for group in alike)])
        return cls(**places, same_data_groups=tuple(alike))

    @classmethod
    def data_parallel(cls, group: dist.ProcessGroup | None = None) -> Self:
        """Every rank of `group`, by default of the world, trains on rows of its own."""
        if group is None and not _world.has_group():
            return cls(dp_rank=_world.rank(), dp_size=_world.size())
        group = dist.group.WORLD if group is None else group
        rank, size = _place_in("group", group)
        return cls(dp_rank=rank, dp_size=size, dp_group=group)


def checked_topology(topology: Topology | None) -> Topology:
    if topology is None and _world.size() > 1:
        raise ValueError(
            f"In a world of {_world.size()} ranks the loader needs a topology: a guess would give "
            "ranks the wrong data. Pass Topology.from_mesh(mesh) or Topology.data_parallel(), "
            "or Topology() for this rank to get whole batches."
        )
    if not isinstance(topology, Topology | None):
        raise TypeError(f"topology must be a Topology, not {topology!r}. See Topology.from_mesh.")
    return topology or Topology()


def _refuse_part_of_a_mesh(mesh: "DeviceMesh", same_data: tuple[str, ...]) -> None:
    """A slice may leave out only dimensions whose ranks are meant to get the same data."""
    root = _torch_internals.root_of(mesh)
    # A mesh that is unflattened from the world, as in torchtitan, has lost the names of the
    # dimensions that it leaves out. But "batch" or "dp" holds all ranks that have other rows.
    if {"batch", "dp"} & (set(mesh.mesh_dim_names or ()) - set(root.mesh_dim_names or ())):
        return
    sizes = dict(zip(root.mesh_dim_names or (), root.shape, strict=False))
    left_out = [name for name in same_data if name not in (mesh.mesh_dim_names or ())]
    if mesh.size() * math.prod(sizes.get(name, 1) for name in left_out) < root.size():
        raise ValueError(
            f"This mesh has the dimensions {mesh.mesh_dim_names} of one with {sizes}, so the ranks "
            "of its other slices would get the same rows. Pass the whole mesh, or if that is "
            "meant, name the other dimensions in same_data."
        )


def _check_axes(groups: list[tuple[str, dist.ProcessGroup]]) -> None:
    """The groups must be the axes of a grid: any two have only this rank in common."""
    members = [(axis, set(dist.get_process_group_ranks(group))) for axis, group in groups]
    for (axis, ranks), (other_axis, other_ranks) in itertools.combinations(members, 2):
        if len(common := ranks & other_ranks) > 1 and axis != "same_data":
            raise ValueError(
                f"The groups {axis} and {other_axis} share the ranks {sorted(common)}, but may "
                "share only this one. Pass the DP group that leaves out the CP ranks."
            )
    covered = math.prod(len(ranks) for _, ranks in members)
    if covered < _world.size():
        raise ValueError(
            f"These groups span {covered} of the world's {_world.size()} ranks, so other ranks get "
            "the same rows as these. Pass the group that is missing. For ranks that are meant to "
            "get the same rows, as under tensor parallelism, that is same_data."
        )


def _place_in(name: str, group: object) -> tuple[int, int]:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a process group that holds this rank, not {group!r}.")
    return group.rank(), group.size()


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())
