"""What stands between the order and the reading: the pieces of some rows, and their marks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..order.balance import Costs
from ..order.schedule import Draws, Numbers

# A row's marks: where its segments end and which positions have no target, as bits.
#
# A plain window needs none, because its delimiters say both. csrc/marks.pxi has their layout.

Marks = NDArray[np.uint8]  # [rows, marks_bytes(seq_len)]


def marks_bytes(seq_len: int) -> int:
    return 2 * _plane_bytes(seq_len) + 1


def blank_marks(num_rows: int, seq_len: int) -> Marks:
    """Marks that change nothing."""
    return np.zeros((num_rows, marks_bytes(seq_len)), np.uint8)


def segment_ends(marks: Marks, seq_len: int) -> NDArray[np.uint8]:
    """[rows, seq_len]: 1 where the next token starts a segment."""
    return np.unpackbits(marks, axis=1, count=seq_len, bitorder="little")


def no_targets(marks: Marks, seq_len: int) -> NDArray[np.uint8]:
    """[rows, seq_len]: 1 where a position has no target."""
    return segment_ends(marks[:, _plane_bytes(seq_len) :], seq_len)


def bit_plane(flags: NDArray[Any]) -> NDArray[np.uint8]:
    return np.packbits(flags, axis=-1, bitorder="little")


def _plane_bytes(seq_len: int) -> int:
    return -(-seq_len // 8)


class Plan(NamedTuple):
    """Some rows of one step, as integers: all that is needed to read them.

    A row has `seq_len + 1` tokens: its pieces, and zeros wherever none is. A window is a row of
    one piece, and padding is a row of none. With `seq_len` 4, a window of file 7 and a row of
    padding are:

        Plan(source=[0, -1], pass_index=[0, -1], row=[0], file=[7], offset=[8], length=[5], ...)
    """

    # For each row:
    source: Numbers
    pass_index: Numbers
    # For each piece, by rising row:
    row: Numbers  # an index into the arrays above
    file: Numbers
    offset: Numbers  # in tokens
    length: Numbers

    marks: Marks | None = None  # for each row, unless delimiters say everything
    column: "Numbers | None" = None  # where each piece starts in its row, if not end to end

    def columns(self) -> NDArray[np.int64]:
        if self.column is not None:
            return np.asarray(self.column)
        starts = np.cumsum(self.length) - self.length
        columns: NDArray[np.int64] = starts - starts[np.searchsorted(self.row, self.row)]
        return columns

    def inputs(self, seq_len: int) -> NDArray[np.int64]:
        """The row, file, offset, length and column of each piece, without a row's last target."""
        columns = self.columns()
        length = np.minimum(self.length, seq_len - columns)
        return np.array([self.row, self.file, self.offset, length, columns])[:, length > 0]

    def first_pieces(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The file and the offset of each row's first piece, or -1 if it has none."""
        file, offset = np.full((2, len(self.source)), -1, np.int64)
        rows, firsts = np.unique(self.row, return_index=True)
        file[rows], offset[rows] = np.take(self.file, firsts), np.take(self.offset, firsts)
        return file, offset


def ranges(starts: Numbers, stops: Numbers) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The numbers of several ranges, end to end, each with its range: (ranges, numbers)."""
    sizes = np.subtract(stops, starts)
    which = np.repeat(np.arange(len(sizes)), sizes)
    return which, np.arange(len(which)) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


def plan_of(draws: Draws, found: "kernels.Search", marks: Marks | None) -> Plan:
    row, file, offset, length, column = found.pieces()
    return Plan(draws[0], draws[1], row, file, offset, length, marks, column)


def plan_of_segments(
    draws: Draws,
    row: Numbers,
    file: Numbers,
    offset: Numbers,
    length: Numbers,
    *,
    seq_len: int,
) -> tuple[Plan, Costs]:
    """For rows in which each piece is a segment, and the rest is padding. Also gives their costs.

    A piece's last token has no target, unless the piece has `seq_len + 1` tokens.
    """
    marks = np.empty((len(draws[0]), marks_bytes(seq_len)), np.uint8)
    column, costs = kernels.lay_out_rows(row, length, seq_len, marks)
    return Plan(draws[0], draws[1], row, file, offset, length, marks, column), np.asarray(costs)


def merge(shares: Sequence[tuple[list[int], Plan]], seq_len: int) -> Plan:
    """One plan out of several. Each comes with the numbers that its rows have in the whole."""
    if len(shares) == 1:
        return shares[0][1]
    num_rows = sum(len(rows) for rows, _ in shares)
    source, pass_index = np.empty((2, num_rows), np.int64)
    marks = None
    for rows, plan in shares:
        source[rows], pass_index[rows] = plan.source, plan.pass_index
        if plan.marks is not None:
            marks = blank_marks(num_rows, seq_len) if marks is None else marks
            marks[rows] = plan.marks
    pieces = np.hstack(
        [np.array([np.take(rows, p.row), *p[3:6], p.columns()]) for rows, p in shares]
    )
    row, file, offset, length, column = pieces.take(np.argsort(pieces[0], kind="stable"), axis=1)
    return Plan(source, pass_index, row, file, offset, length, marks, column)
