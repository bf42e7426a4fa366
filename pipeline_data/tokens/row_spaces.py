"""The second station of a step: from draws to a plan. Each kind of row is one class here."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .._native import kernels
from ..order.schedule import Numbers
from .corpus import Span
from .marks import pack_marks
from .plan import Plan, merge

PADDING = -1  # the source of a row of padding


class RowSpace(Protocol):
    """Cuts some sources into numbered rows.

    One object serves all sources of its kind, so that a step costs one call however many sources
    it draws from.
    """

    num_rows: Mapping[int, int]  # in one pass, for the index of each source that it serves

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers) -> Plan:
        """The plan whose row `i` is row `number[i]` of `source[i]`."""


class Windows:
    """Row `n` of a span is its `seq_len + 1` tokens from `n * seq_len` on."""

    def __init__(self, spans: Mapping[int, Sequence[Span]], seq_len: int) -> None:
        self._spans, self._seq_len = spans, seq_len
        self.num_rows: Mapping[int, int] = {
            source: sum(span.num_windows(seq_len) for span in own) for source, own in spans.items()
        }
        first_windows, table, window = np.zeros(max(spans) + 1, np.int64), [], 0
        for source, own in spans.items():
            first_windows[source] = window
            for span in own:
                table.append((window, span.file_index, span.first_token))
                window += span.num_windows(seq_len)
        # A stream without any span is refused, but only once its rows have been counted.
        rows = np.array(table or [(0, 0, 0)], np.int64)
        self.kernel = kernels.WindowTable(first_windows, rows, seq_len)

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._spans, self._seq_len)

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers) -> Plan:
        return Plan(source, pass_index, *self.kernel.pieces(source, number))


class Padding:
    """Rows that fill the last step of validation: no piece, one segment and no target."""

    def __init__(self, seq_len: int) -> None:
        self.num_rows: Mapping[int, int] = {PADDING: 1}
        self._marks = pack_marks(np.zeros((1, seq_len), bool), np.ones((1, seq_len), bool))

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers) -> Plan:
        none = np.empty(0, np.int64)
        return Plan(source, pass_index, none, none, none, none, self._marks.repeat(len(source), 0))


class Combined:
    """Several row spaces as one. Each row is planned by the space that serves its source."""

    def __init__(self, spaces: Sequence[RowSpace], seq_len: int) -> None:
        self._spaces, self._seq_len = spaces, seq_len
        self.num_rows: Mapping[int, int] = {
            source: count for space in spaces for source, count in space.num_rows.items()
        }
        self._space_of = {s: number for number, space in enumerate(spaces) for s in space.num_rows}

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers) -> Plan:
        space_of_row = [self._space_of[index] for index in source.tolist()]
        used = sorted(set(space_of_row)) or [0]
        if len(used) == 1:
            return self._spaces[used[0]].plan(source, pass_index, number)
        draws, parts = np.array([source, pass_index, number]), []
        for space in used:
            rows = np.flatnonzero(np.equal(space_of_row, space))
            parts.append((rows, self._spaces[space].plan(*draws.take(rows, axis=1))))
        return merge(parts, self._seq_len)
