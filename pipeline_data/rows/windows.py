"""Windows: row `n` of a file is its `seq_len + 1` tokens from `n * seq_len` on."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import kernels
from ..corpus.documents import Documents, IndexSearch, open_ends
from ..order.balance import Costs
from ..order.schedule import Draws
from ..storage.ranges import ReadOptions
from .kinds import Finder, PackStats, Rows
from .plan import Marks, Plan, blank_marks, plan_of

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


class _Indexed(NamedTuple):
    """A kernel that also looks up the documents of the windows of some sources."""

    sources: set[int]
    search: IndexSearch
    kernel: "kernels.WindowFinder"

    def look_up(
        self, draws: Draws, marks: Marks | None, options: ReadOptions
    ) -> tuple[Plan, Costs]:
        found = self.search.run(lambda: self.kernel.search(*draws, marks), options)
        return plan_of(draws, found, marks), np.asarray(found.costs())


class _WindowFinder(Finder):
    """It needs no index and no marks, since the delimiters in a window tell its segments."""

    def __init__(self, rows: Mapping[int, Windows]) -> None:
        super().__init__(rows)
        self._first_windows, spans, window = np.zeros(max(rows) + 1, np.int64), [], 0
        for source, own in rows.items():
            self._first_windows[source] = window
            for span in own.documents.spans:
                spans.append((window, span.file_index, span.first_token, -1))
                window += own.num_rows_in(span.num_tokens)
        self._spans, self._recipe = np.array(spans, np.int64), own.recipe
        self._kernel = kernels.WindowFinder(
            self._first_windows, self._spans, self.seq_len, None, False
        )
        self._indexed: _Indexed | None = None

    def offer_to(self, steps: "kernels.Steps") -> None:
        steps.set_finder(tuple(self.rows), self._kernel)

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        return plan_of(draws, self._kernel.search(*draws, None), None)

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        indexed = self._with_indexes_of(set(draws[0].tolist()))
        if self._recipe.delimiter is None:  # a window is then one segment, whatever an index says
            return self.plan(draws, options), np.full(len(draws[0]), self.seq_len**2)
        return indexed.look_up(draws, None, options)

    def _with_indexes_of(self, sources: set[int]) -> _Indexed:
        """Other sources may have no document ends, so it opens only those that are asked for."""
        indexed = self._indexed  # which another thread may replace
        if not indexed or not sources <= indexed.sources:
            open_ends([self.rows[source].documents for source in sources], "balance=True")
            opened = {s: own.documents for s, own in self.rows.items() if own.documents.ends}
            search, spans = IndexSearch([*opened.values()]), self._spans.copy()
            spans[:, 3] = search.places_of(spans[:, 1])
            ignores = self._recipe.ignore_boundary_targets
            kernel = kernels.WindowFinder(
                self._first_windows, spans, self.seq_len, search.kernel, ignores
            )
            self._indexed = indexed = _Indexed(set(opened), search, kernel)
        return indexed


class _IndexFinder(_WindowFinder):
    """For windows whose segments are the documents of their file's index."""

    def __init__(self, rows: Mapping[int, Windows]) -> None:
        super().__init__(rows)
        _, search, self._kernel = self._all = self._with_indexes_of(set(rows))
        self.max_requests = search.table.max_requests

    def plan(self, draws: Draws, options: ReadOptions) -> Plan:
        return self.plan_with_costs(draws, options)[0]

    def plan_with_costs(self, draws: Draws, options: ReadOptions) -> tuple[Plan, Costs]:
        return self._all.look_up(draws, blank_marks(len(draws[0]), self.seq_len), options)
