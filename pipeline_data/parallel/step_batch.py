"""One DP rank's share of a step, and its parts."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .. import _checks
from ..tokens.batch import FIELDS


class MicroFacts(NamedTuple):
    """Kept on the host, so that cutting a batch never waits for the device."""

    num_targets: int
    num_segments: int
    max_seqlen: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StepBatch:
    """Tensors of the shape [micro_batch_num * micro_batch_size, seq_len / cp_size].

    A field that was not asked for is None. The tensors are the trainer's to keep.
    """

    step: int
    input_ids: torch.Tensor | None = None
    targets: torch.Tensor | None = None
    segment_ids: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None
    source_ids: torch.Tensor
    """For each row, an index in `recipe.sources`, or -1 if the row is padding."""
    cu_seqlens: torch.Tensor
    """For each micro-batch of whole rows, flattened: 0, each segment's end, the total repeated."""
    _facts: tuple[MicroFacts, ...] = field(repr=False)

    @property
    def micro_batch_num(self) -> int:
        return len(self._facts)

    @property
    def num_targets(self) -> int:
        """The targets of this rank that are not -100, whether or not it asked for `targets`."""
        return sum(facts.num_targets for facts in self._facts)

    @property
    def max_seqlen(self) -> int:
        """The length of the longest segment."""
        return max(facts.max_seqlen for facts in self._facts)

    def split(self, n: int) -> list["StepBatch"]:
        """Views of `n` micro-batches each, for a schedule whose count is fixed."""
        n = _checks.integer("n", n, 1)
        if self.micro_batch_num % n:
            raise ValueError(
                f"Step {self.step:,} has {self.micro_batch_num} micro-batches, which is not a "
                f"multiple of {n}. Make every global_batch_size of the recipe a multiple of "
                f"dp_size * micro_batch_size * {n}."
            )
        return [self._part(start, start + n) for start in range(0, self.micro_batch_num, n)]

    def micro(self, m: int) -> "StepBatch":
        """A view of micro-batch `m`, whose `cu_seqlens` has one dimension and no padding."""
        m = _checks.index("m", m, self.micro_batch_num, error=IndexError)
        part = self._part(m, m + 1)
        return replace(part, cu_seqlens=part.cu_seqlens[0, : self._facts[m].num_segments + 1])

    def _part(self, start: int, stop: int) -> "StepBatch":
        size = len(self.source_ids) // self.micro_batch_num
        tensors = {name: getattr(self, name) for name in (*FIELDS, "source_ids")}
        return StepBatch(
            step=self.step,
            **{name: t[start * size : stop * size] for name, t in tensors.items() if t is not None},
            cu_seqlens=torch.atleast_2d(self.cu_seqlens)[start:stop],
            _facts=self._facts[start:stop],
        )
