"""One DP rank's share of a step, and its parts."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _checks
from ...batch.fields import FIELDS

# A micro-batch's targets, segments (with `max_segments`, that many) and longest segment. These
# counts stay on the host, so reading them never waits for a GPU.
MicroCounts = tuple[int, int, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class StepBatch:
    """One DP rank's share of a step, as `PipelineLoader` yields it. The tensors are yours to keep.

    Attributes:
        step: The number of the step.
        rows: A NumPy array: which rows of the step's global batch these are.
        input_ids, targets, segment_ids, position_ids: As in `Batch`, with the shape
            [micro_batch_num * micro_batch_size, seq_len / cp_size], or with whole rows under
            `context_layout="whole"`. None if not asked for.
        source_ids: For each row, an index into `recipe.sources`, or -1 if the row is padding.
        cu_seqlens: For variable-length attention. It has a row for each micro-batch: 0, and the
            end of each segment when the micro-batch's whole rows are laid end to end. Shorter
            rows repeat their last entry.

    Example:
        >>> batch = next(iter(PipelineLoader(TokenStream(recipe), micro_batch_size=2)))
        >>> batch.micro_batch_num, tuple(batch.micro(0).input_ids.shape)
        (2, (2, 8))
    """

    step: int
    input_ids: torch.Tensor | None = None
    targets: torch.Tensor | None = None
    segment_ids: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None
    source_ids: torch.Tensor
    cu_seqlens: torch.Tensor
    rows: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    _counts: list[MicroCounts] = field(repr=False)

    @property
    def micro_batch_num(self) -> int:
        return len(self._counts)

    @property
    def num_targets(self) -> int:
        """The targets of this rank that are not -100, whether or not it asked for `targets`."""
        return sum(num_targets for num_targets, _, _ in self._counts)

    @property
    def max_seqlen(self) -> int:
        """The length of the longest segment, or with `max_segments` always `seq_len`."""
        return max(longest for _, _, longest in self._counts)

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
        """A view of micro-batch `m`, whose `cu_seqlens` has one dimension.

        It has no padding, unless the loader has `max_segments`.
        """
        m = _checks.index("m", m, self.micro_batch_num, error=IndexError)
        part, (_, num_segments, _) = self._part(m, m + 1), self._counts[m]
        return replace(part, cu_seqlens=part.cu_seqlens[0, : num_segments + 1])

    def _part(self, start: int, stop: int) -> "StepBatch":
        size = len(self.source_ids) // self.micro_batch_num
        tensors = {name: getattr(self, name) for name in (*FIELDS, "source_ids", "rows")}
        return StepBatch(
            step=self.step,
            **{name: t[start * size : stop * size] for name, t in tensors.items() if t is not None},
            cu_seqlens=torch.atleast_2d(self.cu_seqlens)[start:stop],
            _counts=self._counts[start:stop],
        )
