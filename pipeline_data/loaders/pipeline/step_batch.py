"""One DP rank's share of a step, and its parts."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _checks
from ..._devices import SideStream
from ..._native import kernels
from ...batch.fields import FIELDS, Batch
from ...errors import RecipeError
from ...order.schedule import Numbers
from ...rows.plan import Marks, bit_plane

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


class StepBatchMaker:
    """Turns whole, assembled rows into a `StepBatch`: it counts them, cuts them and moves them."""

    def __init__(
        self, seq_len: int, micro_batch_size: int, columns: list[slice], max_segments: int | None
    ) -> None:
        """`columns` are the parts of each row that this CP rank keeps."""
        most_rows = (2**31 - 1) // seq_len  # cu_seqlens is int32
        self.micro_batch_size = _checks.integer("micro_batch_size", micro_batch_size, 1, most_rows)
        self._seq_len, self._columns, self._max_segments = seq_len, columns, max_segments
        is_kept = np.zeros(seq_len, bool)
        for kept in columns:
            is_kept[kept] = True
        self._kept_plane, self._num_kept = bit_plane(is_kept), int(is_kept.sum())

    def make(
        self,
        step: int,
        rows: NDArray[np.int64],
        batch: Batch,
        marks: Marks,
        sources: Numbers,
        side_stream: SideStream,
    ) -> tuple[StepBatch, list[torch.Tensor]]:
        """The batch, and all its tensors."""
        cu_seqlens, counts = self._segments(step, marks)
        arrays = {name: self._cut(getattr(batch, name)) for name in batch.fields}
        arrays |= {"source_ids": np.asarray(sources), "cu_seqlens": cu_seqlens}
        with side_stream.unpaused():
            tensors = {name: side_stream.move(array) for name, array in arrays.items()}
            side_stream.wait()
        made = StepBatch(step=step, rows=rows.copy(), **tensors, _counts=counts)
        return made, list(tensors.values())

    def _cut(self, array: NDArray[Any]) -> NDArray[Any]:
        if self._num_kept == self._seq_len:
            return array
        return np.concatenate([array[:, kept] for kept in self._columns], axis=1)

    def _segments(self, step: int, marks: Marks) -> tuple[NDArray[np.int32], list[MicroCounts]]:
        counts, bounds = kernels.segment_bounds(
            marks, self._seq_len, self._kept_plane, self.micro_batch_size, self._max_segments or 0
        )
        most_segments = len(bounds) // len(counts) - 1
        if self._max_segments:
            if most_segments > self._max_segments:
                raise RecipeError(
                    f"A micro-batch of step {step:,} has {most_segments:,} segments, but "
                    f"max_segments is {self._max_segments:,}. Raise it to at least that, and "
                    "resume. `python -m pipeline_data plan --micro-batch-size` suggests a value."
                )
            counts = [(num_targets, most_segments, self._seq_len) for num_targets, _, _ in counts]
        return np.ndarray((len(counts), 1 + most_segments), np.int32, bounds), counts


class BlockPool:
    """Uses the memory of batches again. One thread takes blocks, and any thread may drop them.

    The C library gives such large blocks back to the system, and faulting them in again takes
    longer than filling them.

    No code runs when a block is dropped, because Python swallows a Ctrl-C that arrives in a
    finalizer. Instead `take` looks which of the last `size` blocks are free.
    """

    def __init__(self, size: int, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
        self._allocate = allocate
        self._lent: deque[tuple[NDArray[np.uint8], weakref.ref[_Loan]]] = deque(maxlen=size)

    def take(self, num_bytes: int) -> NDArray[np.uint8]:
        sizes = [0 if loan() else len(block) for block, loan in self._lent]
        free = [index for index, size in enumerate(sizes) if size == num_bytes]
        if free:
            memory, _ = self._lent[free[-1]]  # the latest, which is likeliest to be in the cache
            del self._lent[free[-1]]
        else:
            memory = self._allocate(num_bytes)
        loan = _Loan(memory)
        self._lent.append((memory, weakref.ref(loan)))
        return np.asarray(loan)


class _Loan:
    """Every array and tensor over the memory refers to this, so it is freed after the last one."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__
