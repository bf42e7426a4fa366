"""The second station of a step: from draws to a plan. Each kind of row is one class here."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .._native import kernels
from ..order.schedule import Numbers
from .corpus import Span
from .marks import pack_marks
from .plan import Plan, merge
from .reader import Reading

PADDING = -1  # the source of a row of padding


class RowSpace(Protocol):
    """Cuts some sources into numbered rows.

    One object serves all sources of its kind, so that a step costs one call however many sources
    it draws from.
    """

    sources: Collection[int]  # the indices of those that it serves

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers, how: Reading) -> Plan:
        """The plan whose row `i` is row `number[i]` of `source[i]`."""


class Windows:
    """Row `n` of a span is its `seq_len + 1` tokens from `n * seq_len` on."""

    def __init__(
        self, spans: Sequence[Sequence[Span]], seq_len: int, units: Mapping[int, int]
    ) -> None:
        """`units` has the unit of each source to serve."""
        self._arguments = spans, seq_len, units
        self.sources: Collection[int] = units
        first_windows, table, window = np.zeros(max(units) + 1, np.int64), [], 0
        for source, unit in units.items():
            first_windows[source] = window
            for span in spans[source]:
                table.append((window, span.file_index, span.first_token))
                window += span.num_windows(seq_len, unit)
        self.kernel = kernels.WindowTable(first_windows, np.array(table, np.int64), seq_len)

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, self._arguments

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers, how: Reading) -> Plan:
        return Plan(source, pass_index, *self.kernel.pieces(source, number))


class Padding:
    """Rows that fill the last step of validation: no piece, one segment and no target."""

    def __init__(self, seq_len: int) -> None:
        self.sources: Collection[int] = [PADDING]
        self._marks = pack_marks(np.zeros((1, seq_len), bool), np.ones((1, seq_len), bool))

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers, how: Reading) -> Plan:
        none = np.empty(0, np.int64)
        return Plan(source, pass_index, none, none, none, none, self._marks.repeat(len(source), 0))


class Combined:
    """Several row spaces as one. Each row is planned by the space that serves its source."""

    def __init__(self, spaces: Sequence[RowSpace], seq_len: int) -> None:
        self._spaces, self._seq_len = spaces, seq_len
        self._space_of = {s: number for number, space in enumerate(spaces) for s in space.sources}
        self.sources: Collection[int] = self._space_of

    def plan(self, source: Numbers, pass_index: Numbers, number: Numbers, how: Reading) -> Plan:
        space_of_row = [self._space_of[index] for index in source.tolist()]
        used = sorted(set(space_of_row)) or [0]
        if len(used) == 1:
            return self._spaces[used[0]].plan(source, pass_index, number, how)
        draws, parts = np.array([source, pass_index, number]), []
        for space in used:
            rows = np.flatnonzero(np.equal(space_of_row, space))
            own: tuple[Numbers, Numbers, Numbers] = tuple(draws.take(rows, axis=1))
            parts.append((rows, self._spaces[space].plan(*own, how)))
        return merge(parts, self._seq_len)
