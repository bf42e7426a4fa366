"""The arguments that both loaders take, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from .. import _checks
from .._devices import checked_device
from ..ownership import mpipe_owned_micros
from ..tokens.compact import Bytes
from .topology import Topology, checked_topology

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
    ) -> Self:
        settings = cls(
            checked_topology(topology),
            _checks.one_of("ownership", ownership, ("full", "min", "replicated")),
            checked_device(device),
            _checks.integer("prefetch", prefetch),
            _checks.amount("timeout", timeout),
        )
        if not 0.001 <= settings.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be from 0.001 to 10**8 seconds, not {timeout}.")
        if settings.exchanges and settings.topology.pp_group is None:
            raise ValueError(
                f"With ownership={ownership!r} the PP ranks exchange data, so the topology needs "
                'its pp_group. Pass that, or ownership="replicated".'
            )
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

    def traffic(self, sent: Sequence[Bytes], received: Sequence[Bytes]) -> dict[str, int]:
        """The statistics of one exchange. What a rank gives to itself does not count."""
        return {
            name: sum(part.nbytes for part in parts) - parts[self.topology.pp_rank].nbytes
            for name, parts in (("bytes_sent", sent), ("bytes_received", received))
        }
