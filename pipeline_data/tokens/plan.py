"""The value that stands between the order and the reading."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..order.schedule import Numbers
from .marks import Marks, blank_marks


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

    def first_pieces(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The file and the offset of each row's first piece, or -1 if it has none."""
        file, offset = np.full((2, len(self.source)), -1, np.int64)
        rows, firsts = np.unique(self.row, return_index=True)
        file[rows], offset[rows] = np.take(self.file, firsts), np.take(self.offset, firsts)
        return file, offset


def merge(parts: Sequence[tuple[NDArray[np.int64], Plan]], seq_len: int) -> Plan:
    """One plan out of several. Each comes with the numbers that its rows have in the whole."""
    num_rows = sum(len(rows) for rows, _ in parts)
    source, pass_index = np.empty((2, num_rows), np.int64)
    marks = None
    for rows, plan in parts:
        source[rows], pass_index[rows] = plan.source, plan.pass_index
        if plan.marks is not None:
            marks = blank_marks(num_rows, seq_len) if marks is None else marks
            marks[rows] = plan.marks
    pieces = np.hstack(
        [np.array([rows.take(p.row), p.file, p.offset, p.length, p.columns()]) for rows, p in parts]
    )
    row, file, offset, length, column = pieces.take(np.argsort(pieces[0], kind="stable"), axis=1)
    return Plan(source, pass_index, row, file, offset, length, marks, column)
