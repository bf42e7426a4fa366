"""The fields of a batch: their arrays, and the rule that fills them from windows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._native import kernels

IGNORED_TARGET = -100
FIELDS: dict[str, np.dtype[Any]] = {
    "input_ids": np.dtype(np.int64),
    "targets": np.dtype(np.int64),
    "segment_ids": np.dtype(np.int32),
    "position_ids": np.dtype(np.int64),
}

_CACHE_LINE = 64


@dataclass(slots=True, eq=False)
class Batch:
    """Arrays of the shape [rows, seq_len]. A field that was not asked for is None."""

    input_ids: NDArray[np.int64] | None = None
    targets: NDArray[np.int64] | None = None
    segment_ids: NDArray[np.int32] | None = None
    position_ids: NDArray[np.int64] | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the arrays that it has."""
        return tuple([name for name in FIELDS if getattr(self, name) is not None])


def checked_fields(fields: Iterable[str] | None) -> tuple[str, ...]:
    """The names in `fields`, in the order of `FIELDS`. None is all of them."""
    if fields is None:
        return tuple(FIELDS)
    return _in_order((fields,) if isinstance(fields, str) else tuple(fields))


@lru_cache
def _in_order(wanted: tuple[str, ...]) -> tuple[str, ...]:
    for name in wanted:
        if name not in FIELDS:
            _checks.one_of("A field", name, FIELDS)
    return tuple([name for name in FIELDS if name in wanted])


def _fresh_bytes(num_bytes: int) -> NDArray[np.uint8]:
    return np.empty(num_bytes, np.uint8)


def empty_batch(
    num_rows: int,
    seq_len: int,
    fields: tuple[str, ...],
    allocate: Callable[[int], NDArray[np.uint8]] = _fresh_bytes,
) -> Batch:
    """Arrays in one aligned block, which the allocator can hand out again without page faults."""
    starts, num_bytes = _layout(num_rows * seq_len, fields)
    block = allocate(num_bytes + _CACHE_LINE)
    first = kernels.bytes_to_cache_line(block)
    batch, shape = Batch(), (num_rows, seq_len)
    for name, start in starts:
        setattr(batch, name, np.ndarray(shape, FIELDS[name], block, first + start))
    return batch


@lru_cache
def _layout(num_tokens: int, fields: tuple[str, ...]) -> tuple[list[tuple[str, int]], int]:
    """Where in a block each field starts, and the size of the block."""
    starts, num_bytes = [], 0
    for name in fields:
        starts.append((name, num_bytes))
        num_bytes += num_tokens * FIELDS[name].itemsize
        num_bytes += -num_bytes % _CACHE_LINE
    return starts, num_bytes


class RowRule(NamedTuple):
    """How a window of `seq_len + 1` tokens becomes a row."""

    seq_len: int
    delimiter: int  # -1: a row is one segment
    delimiter_opens: bool
    ignore_boundary_targets: bool

    def assembly(
        self, batch: Batch, num_rows: int, segment_ends: NDArray[np.uint8] | None = None
    ) -> "kernels.Assembly":
        """What the kernels fill `batch` through."""
        seq_len, delimiter, delimiter_opens, ignore_boundary_targets = self
        try:
            return kernels.Assembly(
                num_rows,
                seq_len,
                delimiter,
                delimiter_opens,
                ignore_boundary_targets,
                batch.input_ids,
                batch.targets,
                batch.segment_ids,
                batch.position_ids,
                segment_ends,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"out must be an earlier Batch of {num_rows} rows of {seq_len} tokens: {error}"
            ) from None


def mark_padding(batch: Batch, rows: NDArray[Any]) -> None:
    """Make rows that were assembled from zeros one segment without a target, even if 0 delimits."""
    if batch.targets is not None:
        batch.targets[rows] = IGNORED_TARGET
    if batch.segment_ids is not None:
        batch.segment_ids[rows] = 0
    if batch.position_ids is not None:
        batch.position_ids[rows] = np.arange(batch.position_ids.shape[1])
