"""A row's marks: where its segments end and which positions have no target, as bits.

A plain window needs none, because its delimiters say both. csrc/marks.pxi reads this layout.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Marks = NDArray[np.uint8]  # [rows, marks_bytes(seq_len)]


def marks_bytes(seq_len: int) -> int:
    return 2 * _plane_bytes(seq_len) + 1


def blank_marks(num_rows: int, seq_len: int) -> Marks:
    """Marks that change nothing."""
    return np.zeros((num_rows, marks_bytes(seq_len)), np.uint8)


def pack_marks(ends: NDArray[np.bool_], no_target: NDArray[np.bool_]) -> Marks:
    """From two arrays [rows, seq_len]. `ends` decides the segments, in place of the delimiter."""
    has_ends = np.ones((len(ends), 1), np.uint8)
    return np.hstack([bit_plane(ends), bit_plane(no_target), has_ends])


def segment_ends(marks: Marks, seq_len: int) -> NDArray[np.uint8]:
    """[rows, seq_len]: 1 where the next token starts a segment."""
    return np.unpackbits(marks, axis=1, count=seq_len, bitorder="little")


def bit_plane(flags: NDArray[Any]) -> NDArray[np.uint8]:
    return np.packbits(flags, axis=-1, bitorder="little")


def _plane_bytes(seq_len: int) -> int:
    return -(-seq_len // 8)
