"""The arguments that both loaders take, checked."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import torch

from .. import _checks, _torch_internals
from .._devices import checked_device
from ..ownership import mpipe_owned_micros
from .topology import Topology, checked_topology

_MOST_PREFETCHED = 1024  # steps, each of which is held in memory
_LONGEST_TIMEOUT = 10**8  # seconds; the clocks of gloo and of Python's locks overflow near 10**10


@dataclass(frozen=True)
class Settings:
    topology: Topology
    ownership: str
    device: torch.device
    prefetch: int
    timeout: float

    @classmethod
    def checked(
        cls,
        topology: Topology | None,
        ownership: str,
        device: str | int | torch.device,
        prefetch: int,
        timeout: float,
        *,
        can_replicate: bool = True,
    ) -> Self:
        settings = cls(
            checked_topology(topology),
            _checks.one_of("ownership", ownership, ("full", "min", "replicated")),
            checked_device(device),
            _checks.integer("prefetch", prefetch, 0, _MOST_PREFETCHED),
            _checks.amount("timeout", timeout),
        )
        if not 0.001 <= settings.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be from 0.001 to 10**8 seconds, not {timeout}.")
        if settings.exchanges and settings.topology.pp_group is None:
            raise ValueError(
                f"With ownership={ownership!r} the PP ranks exchange data, so the topology needs "
                'its pp_group. Pass that, or ownership="replicated".'
            )
        if settings.exchanges and not _torch_internals.job_has_store():
            if not can_replicate:
                raise ValueError(
                    'The PP ranks cannot find each other under the "fake" and "mpi" backends. Use '
                    'another, or load all micro-batches on every rank with ownership="replicated".'
                )
            warnings.warn(
                'The PP ranks cannot find each other under the "fake" and "mpi" backends, so each '
                'reads all its rows. Pass ownership="replicated" to say so.',
                stacklevel=3,
            )
            return replace(settings, ownership="replicated")
        return settings

    @property
    def exchanges(self) -> bool:
        return self.ownership != "replicated" and self.topology.pp_size > 1

    def micros_of(self, pp_rank: int, micro_batch_num: int) -> list[int]:
        """The micro-batches of a step that `pp_rank` owns."""
        if self.ownership == "replicated":
            return list(range(micro_batch_num))
        pp_size = self.topology.pp_size
        return sorted(mpipe_owned_micros(pp_size, micro_batch_num, pp_rank, self.ownership))
