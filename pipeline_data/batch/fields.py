"""The fields of a batch: their names, their dtypes and their memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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
    """Rows of a step, as `TokenStream.batch` returns them.

    Each field is an array of the shape [rows, seq_len], or None if it was not asked for.

    Attributes:
        input_ids: The tokens.
        targets: The next token at each position, or -100 where there is no loss. They are already
            shifted.
        segment_ids: The number of each token's segment, from 0 in each row.
        position_ids: Each token's position, from 0 in each segment.

    Example:
        >>> batch = TokenStream(recipe).batch(0, fields=["input_ids", "targets"])
        >>> batch.fields, batch.segment_ids
        (('input_ids', 'targets'), None)
    """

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
    """All fields lie in one aligned block, which the allocator can reuse without page faults."""
    starts, num_bytes = _layout(num_rows * seq_len, fields)
    try:
        block = allocate(num_bytes + _CACHE_LINE)
    except MemoryError:
        raise MemoryError(
            f"{num_rows:,} rows of {seq_len:,} tokens take {num_bytes / 2**30:,.0f} GiB. Ask for "
            "fewer rows at once. If global_batch_size was meant in tokens, give it in rows."
        ) from None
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
