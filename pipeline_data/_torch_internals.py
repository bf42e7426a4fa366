"""Every call to a private part of torch, so that a new release of it breaks one file at most."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def flattened(mesh: "DeviceMesh") -> "DeviceMesh":
    """The same ranks as a mesh of one dimension. Every rank must make this call."""
    return mesh._flatten()


def root_of(mesh: "DeviceMesh") -> "DeviceMesh":
    """The mesh that `mesh` is a slice of, or `mesh` itself."""
    return mesh._get_root_mesh()
