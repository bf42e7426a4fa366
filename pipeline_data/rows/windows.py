"""Windows: row `n` of a file is its `seq_len + 1` tokens from `n * seq_len` on."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..corpus.documents import Documents, IndexSearch, open_ends
from ..order.balance import Costs
from ..order.schedule import Draws
from ..storage.ranges import ReadOptions
from .kinds import Finder, PackStats, Rows
from .plan import Marks, Plan, blank_marks

_ROWS_A_SAMPLED_FILE = 64


class Windows(Rows):
    packing = "windows"
    noun = "windows"

    def __init__(self, documents: Documents, seq_len: int, earlier_unit: int | None) -> None:
        """A unit that several lengths divide lets `seq_len` change without repeating a token."""
        super().__init__(documents, seq_len, earlier_unit)
        unit = earlier_unit or self.recipe.max_seq_len or self.recipe.seq_len
        is_set = earlier_unit or self.recipe.max_seq_len
        if unit % seq_len == 0 and (is_set or self.longest_run > unit):
            self.unit = unit

    @property
    def longest_run(self) -> int:
        """The most tokens that windows are cut from in one go."""
        return max((span.num_tokens for span in self.documents.spans), default=0)

    @cached_property
    def num_rows(self) -> int:
        return self._first_rows[-1]

    def num_rows_in(self, num_tokens: int) -> int:
        """Only whole units count, and the last token can only be a target."""
        return max(0, num_tokens - 1) // self.unit * (self.unit // self.seq_len)

    def rows_of(self, pass_index: int, documents: NDArray[np.int64]) -> list[tuple[int, int]]:
        found, spans = [], self.documents.spans
        for which, (file, offset, length) in enumerate(documents.tolist()):
            place = file - spans[0].file_index
            own, start = (
                range(*self._first_rows[place : place + 2]),
                offset - spans[place].first_token,
            )
            rows = own[max(0, start) // self.seq_len : -(-(start + length) // self.seq_len)]
            found += [(which, row) for row in rows]
        return found

    def all_costs(self) -> Iterator[Costs]:
        """In one pass over the document ends."""
        seq_len, documents = self.seq_len, self.documents
        has_segments = self.source.needs_ends or self.recipe.delimiter is not None
        for span, ends in zip(documents.spans, documents.opened_ends(), strict=True):
            costs, done = np.zeros(self.num_rows_in(span.num_tokens), np.int64), 0
            size = len(costs) * seq_len
            blocks = (block - span.first_token for block in ends.blocks()) if has_segments else ()
            for block in itertools.chain(blocks, [np.array([size])]):
                if len(block := block[(block > done) & (block <= size)]):
                    first, stop = done // seq_len, -(-int(block[-1]) // seq_len)
                    starts = np.arange(first, stop) * seq_len
                    starts[0], done = done, int(block[-1])
                    cuts = np.sort(np.concatenate([starts, block]), kind="stable")
                    costs[first:stop] += np.add.reduceat(
                        np.diff(cuts) ** 2, np.searchsorted(cuts, starts)
                    )
            yield costs

    @cached_property
    def _first_rows(self) -> list[int]:
        counts = (self.num_rows_in(span.num_tokens) for span in self.documents.spans)
        return [0, *itertools.accumulate(counts)]

    @property
    def finder(self) -> type[Finder]:
        return _IndexFinder if self.source.needs_ends else _WindowFinder

    def why_empty(self) -> str:
        name = "seq_len" if self.unit == self.seq_len else "max_seq_len"
        needs = f"a window takes {name} + 1 = {self.unit + 1:,} tokens"
        if not self.documents.spans:
            return f"{needs}, and none is left. Add files"
        longest = max(self.documents.spans, key=lambda span: span.num_tokens)
        return (
            f"{needs}, and its longest file, {longest.file.path}, gives {longest.num_tokens:,}. "
            f"Join the files, lower {name}"
        )

    @property
    def num_tail_tokens(self) -> int:
        last_targets = sum(self.num_rows_in(s.num_tokens) > 0 for s in self.documents.spans)
        return self.documents.num_tokens - self.num_rows * self.seq_len - last_targets

    def stats(self, numbers: NDArray[np.int64], options: ReadOptions) -> PackStats:
        """From the documents in a few long runs of tokens."""
        seq_len, spans, delimiters = self.seq_len, self.documents.spans, self.recipe.delimiters
        longest = sorted(range(len(spans)), key=lambda place: -spans[place].num_tokens)
        longest, counts = longest[: len(numbers) // _ROWS_A_SAMPLED_FILE + 1], np.zeros(3, np.int64)
        for place in longest if delimiters.ids or self.source.needs_ends else ():
            size = min(spans[place].num_tokens, seq_len * len(numbers) // len(longest))
            start = (spans[place].num_tokens - size) // 2
            if self.source.needs_ends:
                ends = self.documents.opened_ends()[place].between(start, start + size)
            else:
                ends = start + delimiters.ends_in(spans[place].file.read(start, size))
            starts, stops = ends[:-1], ends[1:]
            fits, is_cut = stops - starts <= seq_len, starts // seq_len != (stops - 1) // seq_len
            counts += np.sum([stops > starts, ~fits, fits & is_cut & (stops > starts)], axis=1)
        return PackStats(len(numbers), len(numbers) * seq_len, *counts.tolist())


class _WindowFinder(Finder):
    """It needs no index and no marks, since the delimiters in a window tell its segments."""

    def __init__(self, rows: Mapping[int, Windows]) -> None:
        super().__init__(rows)
        first_windows, table, window = np.zeros(max(rows) + 1, np.int64), [], 0
        for source, own in rows.items():
            first_windows[source] = window
            for span in own.documents.spans:
                table.append((window, span.file_index, span.first_token))
                window += own.num_rows_in(span.num_tokens)
        self._table = kernels.WindowTable(first_windows, np.array(table, np.int64), self.seq_len)
        self._recipe = own.recipe
        self._search: tuple[set[int], IndexSearch] | None = None

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        source, pass_index, number = draws
        return Plan(source, pass_index, *self._table.pieces(source, number))

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        plan = self.plan(draws, options)
        search = self._search_of(set(plan.source.tolist()))
        if self._recipe.delimiter is None:  # a window is then one segment, whatever an index says
            return plan, np.full(len(plan.source), self.seq_len**2)
        return plan, self._look_up(search, plan, None, options)

    def _search_of(self, sources: set[int]) -> IndexSearch:
        """Other sources may have no document ends, so it opens only those that are asked for."""
        search = self._search  # which another thread may replace
        if not search or not sources <= search[0]:
            open_ends([self.rows[source].documents for source in sources], "balance=True")
            opened = {s: own.documents for s, own in self.rows.items() if own.documents.ends}
            self._search = search = set(opened), IndexSearch([*opened.values()])
        return search[1]

    def _look_up(
        self, search: IndexSearch, plan: Plan, marks: Marks | None, options: ReadOptions
    ) -> Costs:
        windows = search.places_of(plan.file), plan.offset, self.seq_len
        ignores = self._recipe.ignore_boundary_targets
        found = search.run(lambda: search.kernel.windows(*windows, ignores, marks), options)
        return np.asarray(found.costs())


class _IndexFinder(_WindowFinder):
    """For windows whose segments are the documents of their file's index."""

    def __init__(self, rows: Mapping[int, Windows]) -> None:
        super().__init__(rows)
        self._indexes = self._search_of(set(rows))
        self.max_requests = self._indexes.table.max_requests

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        return self.plan_with_costs(draws, options)[0]

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        plan, marks = super().plan(draws, options), blank_marks(len(draws[0]), self.seq_len)
        return plan._replace(marks=marks), self._look_up(self._indexes, plan, marks, options)
